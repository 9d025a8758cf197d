"""Reads git repositories, and exports llama.cpp at a commit with any unpublished changes."""

import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from benchlock import cache
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import sha256_of
from benchlock.recipes.build_inputs import pins
from benchlock.recipes.stack import Revision

log = logging.getLogger(__name__)
_FORGE = re.compile(
    r"(?:\w+://)?(?:[^@/]+@)?(github\.com|gitlab\.com|codeberg\.org)[:/]([\w./-]+?)(?:\.git)?/?"
)
# Other untracked files may be models, results or notes, which must not end in a bundle.
_SOURCE_FILE = re.compile(rb"(\.(c|cc|cpp|cu|cuh|h|hpp|inc|comp|glsl|cmake)|CMakeLists\.txt)$")
_SOURCE_FOLDERS = ("cmake", "common", "ggml", "include", "src", "tools", "vendor")
_SETTINGS = "core.splitIndex=false core.fsmonitor=false core.hooksPath=/dev/null gc.auto=0".split()
# If benchlock runs in a git hook, these variables point at another repository.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
_LONGEST_SUBJECT = 200


class GitError(BadInputError):
    """A git command failed. The message is git's own."""


@dataclass(frozen=True)
class Repository:
    """Runs git in one folder, with hooks, optional locks and garbage collection turned off."""

    folder: Path
    env: Mapping[str, str] = field(default_factory=dict)

    def raw(self, *words: str | Path, stdin: bytes = b"") -> bytes:
        """Run git and return its output, or raise GitError."""
        if not shutil.which("git"):
            raise MissingRequirementError("Building a commit needs git. Install it.")
        env = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        process = subprocess.run(
            ["git", "-C", self.folder, *settings, *words],
            env=env | {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", **self.env},
            input=stdin,
            capture_output=True,
            check=False,
        )
        if process.returncode:
            lines = process.stderr.decode(errors="replace").strip().splitlines() or ["git failed"]
            raise GitError(lines[0].removeprefix("fatal: ").removeprefix("error: ").rstrip("."))
        return process.stdout

    def ask(self, *words: str | Path) -> str:
        return os.fsdecode(self.raw(*words)).strip()

    def commit(self, name: str) -> str | None:
        try:
            return self.ask("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except GitError:
            return None

    def has_tree(self, tree: str) -> bool:
        try:
            return self.ask("cat-file", "-t", tree) == "tree"
        except GitError:
            return False

    def subject(self, commit: str) -> str:
        line = self.raw("log", "-1", "--no-show-signature", "--format=%s", commit)
        return line.decode(errors="replace").strip()[:_LONGEST_SUBJECT]

    def history(self, good: str, bad: str) -> list[str]:
        """List the commits from one end to the other, oldest first. A merge counts as one."""
        ends = []
        for flag, name in (("--good", good), ("--bad", bad)):
            if not (commit := self.commit(name)):
                raise BadInputError(f'{flag}: {self.folder} has no commit "{name}". Check it.')
            ends.append((commit, name))
        # When looking for a gain, people may call the newer commit good.
        for (old, old_name), (new, new_name) in (ends, ends[::-1]):
            if not self.ask("rev-list", "-1", "--ancestry-path", f"{old}..{new}"):
                continue
            commits = self.ask("rev-list", "--first-parent", "--reverse", f"{old}..{new}").split()
            if (fork := self.commit(f"{commits[0]}^")) == old:
                return [old, *commits]
            raise BadInputError(
                f"{old_name} is on a branch that was merged into {new_name}, so that merge would "
                "be blamed for every change made meanwhile. Start from "
                f"{(fork or commits[0])[:12]}, where the branch left the main line."
            )
        raise BadInputError(
            f"{bad} does not come after {good} on one branch. Name two commits that do; "
            "`git merge-base` finds where two branches part."
        )

    @contextmanager
    def scratch(self, commit: str) -> Iterator[Self]:
        """Yield this repository with a temporary object store, and an index of the commit."""
        objects = self.folder / self.ask("rev-parse", "--git-path", "objects")
        with tempfile.TemporaryDirectory(prefix="benchlock-") as name:
            alternates = Path(name, "objects/info/alternates")
            alternates.parent.mkdir(parents=True)
            alternates.write_bytes(bytes(objects.resolve()) + b"\n")
            env = {"GIT_INDEX_FILE": f"{name}/index", "GIT_OBJECT_DIRECTORY": f"{name}/objects"}
            scratch = replace(self, env=env)
            scratch.raw("read-tree", commit)
            yield scratch


def is_url(text: str) -> bool:
    return bool(re.match(r"\w+://|[\w.-]+@[\w.-]+:", text))


def _public_url(url: str) -> str | None:
    match = _FORGE.fullmatch(url)
    return f"https://{match[1]}/{match[2]}" if match else None


def checkout(folder: Path) -> Repository:
    """Return the checkout of llama.cpp that holds the folder."""
    try:
        top = Repository(folder.expanduser()).ask("rev-parse", "--show-toplevel")
    except GitError as error:
        raise BadInputError(f"{folder}: {error}. Name a checkout with --repo.") from error
    if not Path(top, "ggml").is_dir() or not Path(top, "CMakeLists.txt").is_file():
        raise BadInputError(f"{top} is not a checkout of llama.cpp. Name one or a URL with --repo.")
    return Repository(Path(top))


def _fetch(url: str, name: str) -> tuple[Repository, str]:
    """Fetch just enough history for a name such as HEAD~1. Return the mirror and the commit."""
    folder = cache.root() / "mirrors" / sha256_of(url)[:16]
    mirror = Repository(folder)
    cache.made(folder, lambda _: mirror.raw("init", "--bare"))
    if re.fullmatch(r"[0-9a-f]{40}", name) and mirror.commit(name):
        return mirror, name
    tip = re.split(r"[~^]", name)[0]
    back = name.removeprefix(tip)
    depth = 1 + back.count("^") + sum(int(n or 1) for n in re.findall(r"~(\d*)", back))
    log.info("Fetching %s", name)
    with cache.exclusive(folder):
        try:
            mirror.raw("fetch", "--quiet", f"--depth={depth}", "--", url, tip)
        except GitError as error:
            unknown = re.search(r"find remote ref|not our ref|unadvertised", str(error))
            advice = "Name a branch, a tag or a whole hash" if unknown else "Check URL and network"
            raise (BadInputError if unknown else MissingRequirementError)(
                f"{name} cannot be fetched: {error}. {advice}, or name a checkout with --repo."
            ) from error
        commit = mirror.commit(f"FETCH_HEAD{back}")
    if not commit:
        raise BadInputError(f"{name}: the history of {tip} is not that long. Name another commit.")
    return mirror, commit


def repository_at(where: str, commit: str) -> Repository:
    """Return the checkout in a folder, or a mirror of a URL that has the commit."""
    return _fetch(where, commit)[0] if is_url(where) else checkout(Path(where))


def _public_ancestor(repository: Repository, commit: str) -> tuple[str, str | None]:
    """Return the newest ancestor that others can fetch, and the URL to fetch it from."""
    urls = {
        remote: url
        for remote in repository.ask("remote").split()
        if (url := _public_url(repository.ask("config", "--default=", f"remote.{remote}.url")))
    }
    # Prefer the upstream repository, since a fork may be private.
    remote = min(urls, key=lambda name: urls[name] != pins().llama_cpp.repository, default=None)
    public = [f"--remotes={remote}"] if remote else []
    public += filter(None, [repository.commit(pins().llama_cpp.commit)])
    lines = repository.ask("rev-list", "--boundary", commit, "--not", *public) if public else ""
    start = next((line[1:] for line in lines.split() if line.startswith("-")), commit)
    return start, urls[remote] if remote else None


def _changed_files(repository: Repository) -> bytes:
    """Return the names of the files that may differ from HEAD, each ended by a NUL."""
    others = repository.raw("ls-files", "-z", "--others", "--exclude-standard", *_SOURCE_FOLDERS)
    new = [name for name in others.split(b"\0") if _SOURCE_FILE.search(name)]
    if new:
        log.info(
            "The build includes these untracked source files: %s", os.fsdecode(b", ".join(new))
        )
    tracked = repository.raw("diff-index", "-z", "--name-only", "HEAD")
    return tracked + b"".join(name + b"\0" for name in new)


def _patch(repository: Repository, start: str, tree: str) -> str:
    words = ("diff-tree", "--patch", "--binary", "--no-ext-diff", "--no-textconv", start, tree)
    try:
        return repository.raw(*words).decode()
    except UnicodeDecodeError:
        with tempfile.NamedTemporaryFile("w") as attributes:
            print("* -diff", file=attributes, flush=True)
            return repository.raw("-c", f"core.attributesFile={attributes.name}", *words).decode()


@dataclass(frozen=True)
class Tree:
    """A source tree of llama.cpp: a commit that others can fetch, and a patch on it."""

    revision: Revision
    patch: str
    repository: Repository | None
    """A repository that has the revision's start. If there is none, that commit is fetched."""

    @classmethod
    def find(cls, where: str, name: str, with_uncommitted: bool) -> Self:
        """Return the tree of a branch, a tag or a commit, in a checkout or at a URL."""
        if is_url(where):
            mirror, tip = _fetch(where, name)
            tree = mirror.ask("rev-parse", f"{tip}^{{tree}}")
            revision = Revision(commit=tip, tree=tree, start=tip, repository=_public_url(where))
            return cls(revision, "", mirror)
        repository = checkout(Path(where))
        if not (commit := repository.commit(name)):
            raise BadInputError(
                f'{repository.folder} has no commit "{name}". Check the name; '
                "a folder of binaries is written dir:PATH."
            )
        start, url = _public_ancestor(repository, commit)
        changed = _changed_files(repository) if with_uncommitted else b""
        with repository.scratch(commit) as scratch:
            update = "update-index", "--add", "--remove", "--replace", "-z", "--stdin"
            scratch.raw(*update, stdin=changed)
            tree = scratch.ask("write-tree")
            patch = _patch(scratch, start, tree)
        differs = tree != repository.ask("rev-parse", f"{commit}^{{tree}}")
        revision = Revision(
            commit=commit, uncommitted=differs, tree=tree, start=start, repository=url
        )
        return cls(revision, patch, repository)

    @classmethod
    def without_patch(cls, revision: Revision, repository: Repository | None) -> Self:
        """Find the source of a revision whose publisher kept the unpublished changes private."""
        if repository and repository.has_tree(revision.tree):
            return cls(revision, "", repository)
        if repository and revision.uncommitted:
            working = cls.find(str(repository.folder), "HEAD", with_uncommitted=True)
            if working.revision.tree == revision.tree:
                return working
        missing = "uncommitted changes on" if revision.uncommitted else "the unpushed commit"
        raise BadInputError(
            f"The bundle was measured with {missing} {revision.commit[:12]}, and does not hold "
            "that source. Name a checkout that has it with --repo, or ask the publisher to "
            "push the commit, or to run an A/B with --share-source."
        )

    def _write(self, folder: Path) -> None:
        revision = self.revision
        repository = self.repository
        start = revision.start
        if repository and not self.patch and repository.has_tree(revision.tree):
            start = revision.tree
        elif not repository or not repository.commit(start):
            url = revision.repository or pins().llama_cpp.repository
            repository, _ = _fetch(url, revision.start)
        with repository.scratch(start) as scratch:
            if self.patch:
                scratch.raw("apply", "--cached", "--whitespace=nowarn", stdin=self.patch.encode())
            if (tree := scratch.ask("write-tree")) != revision.tree:
                raise BadInputError(
                    f"The patch on {revision.start[:12]} does not give the tree that was measured. "
                    "If a secret was taken out of it, ask its publisher for the commit."
                )
            packed = scratch.raw("-c", "core.autocrlf=false", "archive", "--format=tar", tree)
        subprocess.run(["tar", "-x", "--no-same-owner", "-C", folder], input=packed, check=True)
        (folder / "COMMIT").write_text(revision.commit, encoding="utf-8")

    def export(self) -> Path:
        """Write the tree into the cache unless it is there, and return its folder."""
        name = f"{self.revision.commit[:12]}-{self.revision.tree}"
        return cache.made(cache.root() / "sources" / name, self._write)
