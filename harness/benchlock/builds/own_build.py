"""Finds, builds and hashes an engine that the user supplies, as it is or at one of its commits."""

import logging
import mmap
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from benchlock import cache
from benchlock.base.errors import BadInputError, MissingRequirementError, OwnBuildError, StepError
from benchlock.base.files import sha256_of
from benchlock.builds import steps
from benchlock.builds.programs import Programs
from benchlock.builds.revisions import GitError, Repository
from benchlock.manifest import placeholders
from benchlock.manifest.document import Document
from benchlock.manifest.engine import Engine
from benchlock.manifest.withheld import Withholder
from benchlock.recipes.stack import EngineBuild, binaries_in
from benchlock.records.plan import EngineSite

log = logging.getLogger(__name__)
# A compiler leaves these symbols in a program that it instruments. The warnings are llama-bench's.
_MARKS = {
    "a sanitizer": (b"\0__asan_init\0", b"\0__tsan_init\0", b"\0__ubsan_handle_"),
    "coverage or profile counters": (b"\0__gcov_init\0", b"\0__llvm_profile_", b"\0mcount\0"),
    "debug build": (b"warning: debug build",),
    "asserts enabled": (b"warning: asserts enabled",),
}
# GPU kernels are most of a build's bytes, and are compiled with the same flags as the rest.
_GPU_LIBRARY = re.compile(r"libggml-(cuda|hip|vulkan|sycl|musa)\b")
_SCRIPTS = {".py", ".pyz", ".sh", ".js", ".mjs", ".jar", ".jl", ".pl", ".rb", ".wasm"}
# A path can start with /, ~ or a variable, anywhere in a shell command or an option such as -I/x.
_PATH_START = re.compile(r"(?:(?<![\w./~$}])|(?<=-[A-Za-z]))(?:/|~|\$(?!\{?(?:OLD)?PWD\b)\{?\w)")
_COMPONENT_END = re.compile(r"""[/\s"'`;:,&|()<>]|$""")
# These programs run whatever their working folder holds, as in `cargo run` or `python -m engine`.
_LAUNCHER = re.compile(r"python[\d.]*|(ba|z|da)?sh|env|uv|cargo|go|make|just|node|np[mx]|java")


def secrets(document: Document, name: str, engine: Engine) -> dict[str, str]:
    """Return the values of the engine's secret variables, by the variables' names."""
    values = {}
    for key, variable in engine.variables.items():
        values[variable] = os.environ.get(variable, "").strip()
        if not re.fullmatch(r"[ -~]+", values[variable]):
            # The name is not repeated: it may be the key itself, pasted by mistake.
            raise BadInputError(
                f"{document.path}, engines.{name}: the variable that {key} names is not set, or "
                f"holds no key. Export it; {key} takes a variable's name, not the key."
            )
    return values


@dataclass(frozen=True)
class OwnBuild:
    """A manifest's engine that has its own `path` or `command`."""

    document: Document
    name: str
    engine: Engine

    def _error(self, problem: str) -> OwnBuildError:
        return OwnBuildError(f"{self.document.path}, engines.{self.name}: {problem}")

    @property
    def _folder(self) -> Path:
        """The folder in which the user's commands run."""
        folder = self.document.resolve(self.engine.cwd or ".")
        if not folder.is_dir():
            raise self._error(f"{folder} is not a folder. Check cwd.")
        return folder

    def build(self) -> None:
        if not self.engine.build:
            return
        program, *arguments = self.engine.build
        shown = Withholder(self.document.manifest.public).arguments("build", arguments)
        log.info("Building %s: %s", self.name, shlex.join([program, *shown]))
        settings = {k: v for k, v in self.engine.env.items() if not placeholders.used([v])}
        try:
            steps.run(self.engine.build, "its build", "Fix it.", self._folder, settings)
        except MissingRequirementError as error:
            raise self._error(str(error)) from error
        except OSError as error:
            raise self._error(f"{self.engine.build[0]}: {error.strerror}. Check build.") from error

    def site(self) -> EngineSite:
        engine = self.engine
        if not engine.command:
            cwd = self._folder if engine.cwd else None
            return EngineSite(engine=engine, programs=self._programs().folder, cwd=cwd)
        command = [str(self._program(engine.command[0])), *engine.command[1:]]
        return EngineSite(engine=engine.model_copy(update={"command": command}), cwd=self._folder)

    def _programs(self) -> Programs:
        path = self.document.resolve(str(self.engine.path))
        names = self.engine.capabilities.programs
        if programs := Programs.at(path, self.engine.kind):
            return programs
        if path.is_file():
            raise self._error(f"{path} is not called {names[0]}. Name a file or link that is.")
        raise self._error(f"{path} holds no {names[0]}. Name the folder that does.")

    def _program(self, word: str) -> Path:
        path = self.document.resolve(self.engine.path) if self.engine.path else None
        wanted = word
        if path and path.is_file():
            wanted = str(path)
        elif "/" in word:
            wanted = str((path or self._folder) / Path(word).expanduser())
        search = str(path) if path else self.engine.env.get("PATH")
        if not (program := shutil.which(wanted, path=search)):
            fix = "Check command" if "/" in wanted else 'Install it, or set "path" to its folder'
            raise self._error(f"there is no program {wanted} that can be run. {fix}.")
        return Path(program).absolute()

    def record(self, site: EngineSite) -> EngineBuild:
        if not site.programs:
            # A script is as much the engine as the program that reads it.
            paths = (self._folder / word for word in site.engine.command or ())
            return record_of(self.engine.kind, {p.name: p for p in paths if _is_program(p)})
        programs = self._programs()
        files = binaries_in(site.programs)
        if programs.is_compiled or programs.is_single:
            return record_of(self.engine.kind, files, programs.version, programs.commit)
        return record_of(self.engine.kind, files)


def _is_program(path: Path) -> bool:
    runs = path.suffix in _SCRIPTS or os.access(path, os.X_OK)
    return runs and os.path.isfile(path)  # noqa: PTH113  # pathlib raises on a long word


def record_of(
    kind: str, files: Mapping[str, Path], version: str | None = None, commit: str | None = None
) -> EngineBuild:
    """Describe an unpinned build by the hashes of its files, and by any signs of a debug build."""
    paths = list(dict.fromkeys(path.resolve() for path in files.values()))
    with ThreadPoolExecutor() as threads:
        hashes = dict(zip(paths, threads.map(cache.sha256, paths), strict=True))
    binaries = {name: hashes[path.resolve()] for name, path in files.items()}
    key = sha256_of([binaries, [str(path) for path in paths], repr(_MARKS)])
    signs = cache.remembered("instruments", key, lambda: "\n".join(_debug_signs(paths)))
    return EngineBuild(
        kind=kind,
        version=version,
        commit=commit,
        pinned=False,
        binaries=binaries,
        instrumented=signs.splitlines(),
    )


def _debug_signs(paths: Iterable[Path]) -> list[str]:
    """Search ELF files for the marks of sanitizers, profilers and builds without optimization."""
    signs = set()
    for path in paths:
        with path.open("rb") as file:
            if _GPU_LIBRARY.match(path.name) or file.read(4) != b"\x7fELF":
                continue
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                for sign, marks in _MARKS.items():
                    if any(content.find(mark) >= 0 for mark in marks):
                        signs.add(sign)
        # Cargo puts a build without optimization in this folder.
        if path.parent.name == "debug":
            signs.add("debug build")
    return sorted(signs)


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
        """The manifest's engine with its paths redirected to the clone, and still with `build`."""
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
