"""Builds one commit of the user's own engine in a clone. The user's checkout is only read."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from benchlock.base.errors import BadInputError, StepError
from benchlock.base.files import sha256_of
from benchlock.builds.own_build import OwnBuild
from benchlock.builds.revisions import GitError, Repository
from benchlock.cache import cache
from benchlock.manifest.document import Document
from benchlock.manifest.engine import Engine

# A path can start with /, ~ or a variable, anywhere in a shell command or an option such as -I/x.
_PATH_START = re.compile(r"(?:(?<![\w./~$}])|(?<=-[A-Za-z]))(?:/|~|\$(?!\{?(?:OLD)?PWD\b)\{?\w)")
_COMPONENT_END = re.compile(r"""[/\s"'`;:,&|()<>]|$""")
# These programs run whatever their working folder holds, as in `cargo run` or `python -m engine`.
_LAUNCHER = re.compile(r"python[\d.]*|(ba|z|da)?sh|env|uv|cargo|go|make|just|node|np[mx]|java")


@dataclass(frozen=True)
class Checkout:
    """The clone in the cache where one commit is built and run."""

    repository: Repository
    commit: str
    own: OwnBuild
    scratch: Path | None = None
    """A folder to use in place of the one that the cache keeps."""

    @cached_property
    def folder(self) -> Path:
        engine = self.own.engine
        recipe = engine.model_dump(include={"build", "command", "env", "cwd", "path"})
        key = sha256_of([str(self.repository.folder), recipe])
        return self.scratch or cache.root() / "sources" / f"{self.commit[:12]}-{key[:12]}"

    def _in_clone(self, path: Path | str) -> Path | None:
        """Return the clone's counterpart of a path, if that leads into the user's checkout."""
        top = self.repository.folder.resolve()
        resolved = Path(os.path.realpath(path))
        return self.folder / resolved.relative_to(top) if resolved.is_relative_to(top) else None

    def _redirect(self, text: str) -> str:
        """Point every path into the user's checkout at the clone, however it is spelled."""
        for start in _PATH_START.finditer(text):
            for end in _COMPONENT_END.finditer(text, start.end()):
                written = text[start.start() : end.start()]
                unquoted = re.sub(r"""["']|\\(?= )""", "", written)
                path = os.path.expanduser(os.path.expandvars(unquoted))  # noqa: PTH111
                if path.startswith("/") and (moved := self._in_clone(path)):
                    open_quotes = "".join(quote * (written.count(quote) % 2) for quote in "\"'")
                    rest = self._redirect(text[end.start() :])
                    return f"{text[: start.start()]}{moved}{open_quotes}{rest}"
        return text

    @cached_property
    def _with_build(self) -> Engine:
        engine = self.own.engine
        document = self.own.document
        fields = engine.model_dump(exclude_defaults=True)
        for key in fields.keys() & {"build", "command"}:
            program, *arguments = fields[key]
            # A bare name can lead into the checkout too, through PATH.
            if "/" not in program and not (key == "command" and engine.path):
                on_path = shutil.which(program, path=engine.env.get("PATH"))
                if on_path and not _LAUNCHER.fullmatch(program) and self._in_clone(on_path):
                    program = on_path
            fields[key] = list(map(self._redirect, [program, *arguments]))
        fields["env"] = {name: self._redirect(value) for name, value in engine.env.items()}
        if engine.path:
            fields["path"] = self._redirect(str(document.resolve(engine.path).absolute()))
        cwd = self._in_clone(document.resolve(engine.cwd or ".")) or self.folder
        return Engine.model_validate(fields | {"cwd": str(cwd)})

    @property
    def engine(self) -> Engine:
        """The manifest's engine as it runs in the clone, once that is built."""
        return self._with_build.model_copy(update={"build": None})

    def build(self) -> None:
        """Clone and build the commit, unless the cache has it."""
        cache.made(self.folder, self._make)

    def build_again(self) -> None:
        """Build the commit from scratch, to see whether this machine can build at the moment."""
        with tempfile.TemporaryDirectory(prefix="benchlock-", dir=cache.root()) as folder:
            replace(self, scratch=Path(folder))._make(Path(folder))

    def _make(self, folder: Path) -> None:
        clone = Repository(folder)
        try:
            clone.raw("clone", "--quiet", "--shared", "--no-checkout", self.repository.folder, ".")
            clone.raw("checkout", "--quiet", "--detach", self.commit)
        except GitError as error:
            raise StepError(f"Cloning into {folder} failed: {error}.") from error
        own = replace(self.own, engine=self._with_build)
        own.build()
        own.site()

    def refuse_outside_program(self) -> None:
        """Refuse a command in which nothing of the built clone takes part."""
        engine = self._with_build
        command = engine.command or []
        texts = [*command, *engine.env.values(), engine.path or ""]
        if not command or any(str(self.folder) in text for text in texts):
            return
        words = re.findall(r"[^\s=;'\"]+", " ".join(command))
        if any(word[0] != "/" and os.path.lexists(f"{engine.cwd}/{word}") for word in words):
            return
        programs = [word for word in words if re.fullmatch(r"[/~].*\.(py|sh|js|jar)", word)]
        if not _LAUNCHER.fullmatch(Path(command[0]).name):
            programs.append(command[0])
        if programs:
            raise BadInputError(
                f"{self.own.document.path}, engines.{self.own.name}: every commit would run "
                f"{programs[0]}, which is outside {self.repository.folder}. Name a file inside the "
                'repository in "command", as the program or as an argument.'
            )


def leaves_repository(document: Document, engine: Engine, repository: Repository) -> str | None:
    """Return the engine's key that names a place outside the repository, if there is one."""
    key = "path" if engine.path and not engine.command else "cwd"
    place = getattr(engine, key)
    if place and not document.resolve(place).resolve().is_relative_to(repository.folder.resolve()):
        return key
    return None
