"""An engine that the user supplies: found, built, and hashed."""

import logging
import mmap
import os
import re
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from benchlock.base.errors import BadInputError, MissingRequirementError, OwnBuildError
from benchlock.base.files import sha256_of
from benchlock.builds import steps
from benchlock.builds.programs import Programs
from benchlock.cache import cache
from benchlock.manifest import placeholders
from benchlock.manifest.document import Document
from benchlock.manifest.engine import Engine
from benchlock.manifest.withheld import Withholder
from benchlock.recipes.stack import EngineBuild, binaries_in
from benchlock.records.plan import EngineSite

log = logging.getLogger(__name__)
# What a compiler leaves in a program that it instruments, and what llama-bench says of itself.
_MARKS = {
    "a sanitizer": (b"\0__asan_init\0", b"\0__tsan_init\0", b"\0__ubsan_handle_"),
    "coverage or profile counters": (b"\0__gcov_init\0", b"\0__llvm_profile_", b"\0mcount\0"),
    "debug build": (b"warning: debug build",),
    "asserts enabled": (b"warning: asserts enabled",),
}
_SCRIPTS = {".py", ".pyz", ".sh", ".js", ".mjs", ".jar", ".jl", ".pl", ".rb", ".wasm"}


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
    document: Document
    name: str
    engine: Engine

    def _wrong(self, problem: str) -> OwnBuildError:
        return OwnBuildError(f"{self.document.path}, engines.{self.name}: {problem}")

    @property
    def _folder(self) -> Path:
        """Where the user's commands run."""
        folder = self.document.resolve(self.engine.cwd or ".")
        if not folder.is_dir():
            raise self._wrong(f"{folder} is no folder. Check cwd.")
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
            raise self._wrong(str(error)) from error
        except OSError as error:
            raise self._wrong(f"{self.engine.build[0]}: {error.strerror}. Check build.") from error

    def site(self) -> EngineSite:
        engine = self.engine
        if not engine.command:
            cwd = self._folder if engine.cwd else None
            return EngineSite(engine=engine, programs=self._programs().folder, cwd=cwd)
        command = [str(self._program(engine.command[0])), *engine.command[1:]]
        return EngineSite(engine=engine.model_copy(update={"command": command}), cwd=self._folder)

    def _programs(self) -> Programs:
        path = self.document.resolve(str(self.engine.path))
        names = self.engine.can.programs
        if programs := Programs.at(path, self.engine.kind):
            return programs
        if path.is_file():
            raise self._wrong(f"{path} is not called {names[0]}. Name a file or link that is.")
        raise self._wrong(f"{path} holds no {names[0]}. Name the folder that does.")

    def _program(self, word: str) -> Path:
        given = self.document.resolve(self.engine.path) if self.engine.path else None
        if given and given.is_file():
            wanted, search = str(given), None
        elif "/" in word:
            wanted, search = str((given or self._folder) / Path(word).expanduser()), None
        else:
            wanted, search = word, str(given) if given else self.engine.env.get("PATH")
        if not (program := shutil.which(wanted, path=search)):
            fix = "Check command" if "/" in wanted else 'Install it, or set "path" to its folder'
            raise self._wrong(f"there is no program {wanted} that can be run. {fix}.")
        return Path(program).absolute()

    def record(self, site: EngineSite) -> EngineBuild:
        version = commit = None
        if site.programs:
            programs = self._programs()
            files = binaries_in(site.programs)
            if programs.is_compiled or programs.is_single:
                version = programs.version
                commit = programs.commit
        else:
            # A script is as much the engine as the program that reads it.
            paths = (self._folder / word for word in site.engine.command or ())
            files = {path.name: path for path in paths if _is_program(path)}
        return EngineBuild(
            kind=self.engine.kind,
            version=version,
            commit=commit,
            pinned=False,
            binaries={name: cache.sha256(path) for name, path in files.items()},
            instrumented=signs_in(files.values()),
        )


def _is_program(path: Path) -> bool:
    runs = path.suffix in _SCRIPTS or os.access(path, os.X_OK)
    return runs and os.path.isfile(path)  # noqa: PTH113  # pathlib raises on a long word


def signs_in(binaries: Iterable[Path]) -> list[str]:
    return sorted({sign for path in binaries for sign in _signs(path)})


def _signs(path: Path) -> list[str]:
    with path.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return []

        def search() -> str:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return "\n".join(
                    s for s, marks in _MARKS.items() if any(content.find(m) >= 0 for m in marks)
                )

        # A build for a GPU has hundreds of megabytes, which every run would search again.
        key = sha256_of([cache.sha256(path), repr(_MARKS)])
        signs = cache.remembered("instruments", key, search).splitlines()
    # Cargo's folder for a build without optimization.
    return [*signs, "debug build"] if path.resolve().parent.name == "debug" else signs
