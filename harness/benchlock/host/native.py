"""The native runtime: the images' locks and build steps, run into the cache folder."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchlock.host import cache, hashes, steps, work
from benchlock.host.runtime import Prepared, follow
from benchlock.host.target import Target
from benchlock.spec import shipped
from benchlock.spec.catalog import catalog, pins
from benchlock.spec.errors import LackingError
from benchlock.spec.plan import Order
from benchlock.spec.recipe import (
    crate_arguments,
    crate_features,
    file_hashes,
    locked_version,
    stack_id,
)
from benchlock.spec.stack import EngineBuild, Runtime, Stack, hash_binaries

STOP_WITHIN_S = 20


def _texts(*names: str) -> dict[str, str]:
    return {f"images/{name}": (shipped.IMAGES / name).read_text(encoding="utf-8") for name in names}


class NativeCarrier:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._libraries = catalog().images[target.image].libraries
        self._backends: list[str] = list(dict.fromkeys(("cpu", target.backend)))

    def _recipe(self, backends: list[str]) -> tuple[dict[str, str], dict[str, str]]:
        """The files and arguments that llama.cpp's parts are built from."""
        names = [
            name
            for b in backends
            for name in (f"steps/backend_{b}.sh", f"locks/toolchain-{b}.json")
        ]
        arguments = {"LLAMA_CPP_COMMIT": pins().llama_cpp.commit}
        if backends != ["cpu"] and self._target.architecture:
            arguments["ARCHITECTURE"] = self._target.architecture
        return _texts("steps/compile.sh", *names), arguments

    def _part(self, backend: str) -> Path:
        return cache.root() / "compiled" / f"{backend}-{stack_id(*self._recipe([backend]))[:12]}"

    def _llama_cpp_recipe(self) -> tuple[dict[str, str], dict[str, str]]:
        files, arguments = self._recipe(self._backends)
        return files | _texts(f"locks/{self._libraries}.json"), arguments

    def _llama_cpp_prefix(self) -> Path:
        return cache.root() / "prefixes" / f"llama.cpp-{stack_id(*self._llama_cpp_recipe())[:12]}"

    def _crate_recipe(self, kind: str) -> tuple[dict[str, str], dict[str, str]]:
        names = ("steps/install_crate.sh", "locks/toolchain-rust.json")
        words = [*crate_arguments(kind), crate_features(self._target.backend)]
        return _texts(*names, f"locks/{self._libraries}.json"), {kind.upper(): " ".join(words)}

    def _crate_prefix(self, kind: str) -> Path:
        return cache.root() / "prefixes" / f"{kind}-{stack_id(*self._crate_recipe(kind))[:12]}"

    def _install_crate(self, kind: str, prefix: Path) -> None:
        steps.install(self._libraries, prefix)
        script = shipped.STEPS / "install_crate.sh"
        places = steps.installed("toolchain-rust"), prefix
        steps.run(
            ["bash", script, *crate_arguments(kind), *places, crate_features(self._target.backend)],
            f"Compiling {kind}",
            "--verbose shows all of its output.",
        )

    def pending(self, engines: set[str]) -> list[work.Work]:
        locks, todo = ["ollama"] if "ollama" in engines else [], []
        if "llama.cpp" in engines and not cache.is_made(self._llama_cpp_prefix()):
            missing = [each for each in self._backends if not cache.is_made(self._part(each))]
            locks += [self._libraries, *(f"toolchain-{each}" for each in missing)]
            todo += [work.SOURCE] * (bool(missing) and not cache.is_made(_source_folder()))
            todo += map(work.compiling, missing)
        for kind in sorted(engines & pins().crates.keys()):
            if not cache.is_made(self._crate_prefix(kind)):
                locks += [self._libraries, "toolchain-rust"]
                todo.append(work.compiling(kind))
        wanted = (lock for lock in locks if not cache.is_made(steps.prefix_of(lock)))
        return [*(work.downloading(lock, steps.download_bytes(lock)) for lock in wanted), *todo]

    def prepare(self, engines: set[str]) -> Prepared:
        files, arguments = self._llama_cpp_recipe() if "llama.cpp" in engines else ({}, {})
        installed = {}
        if "llama.cpp" in engines:
            prefix = cache.made(self._llama_cpp_prefix(), self._assemble)
            installed["llama.cpp"] = prefix / "bin", pins().llama_cpp.commit
        if "ollama" in engines:
            files |= _texts("locks/ollama.json")
            installed["ollama"] = steps.installed("ollama") / "bin", locked_version("ollama")
        for kind in sorted(engines & pins().crates.keys()):
            own_files, own_arguments = self._crate_recipe(kind)
            files, arguments = files | own_files, arguments | own_arguments
            prefix = cache.made(self._crate_prefix(kind), partial(self._install_crate, kind))
            installed[kind] = prefix / "bin", pins().crates[kind].version
        stack = Stack(
            id=stack_id(files, arguments),
            image=self._target.image,
            backend=self._target.backend,
            files=file_hashes(files),
            arguments=arguments,
            engines={kind: _engine_build(kind, *found) for kind, found in installed.items()},
        )
        programs = {kind: folder for kind, (folder, _) in installed.items()}
        return Prepared(Runtime(name="native"), stack, files, programs)

    def _assemble(self, prefix: Path) -> None:
        parts = [self._compiled(backend) for backend in self._backends]
        steps.install(self._libraries, prefix)
        for part in parts:
            shutil.copytree(part / "bin", prefix / "bin", symlinks=True, dirs_exist_ok=True)

    def _compiled(self, backend: str) -> Path:
        def make(out: Path) -> None:
            source, toolchain = (
                cache.made(_source_folder(), _fetch_source),
                steps.installed(f"toolchain-{backend}"),
            )
            compiler_cache = os.environ.get("CCACHE_DIR", cache.root() / "ccache")
            script: list[str | Path] = [
                "bash",
                shipped.STEPS / "compile.sh",
                backend,
                source,
                toolchain,
                out,
            ]
            steps.run(
                ["env", f"CCACHE_DIR={compiler_cache}", *script, self._target.architecture or ""],
                f"Compiling llama.cpp for {backend}",
                "--verbose shows all of its output; --runtime docker needs nothing of this system.",
            )

        return cache.made(self._part(backend), make)

    def call(
        self, prepared: Prepared, program: Path, arguments: list[str], file: Path, folder: Path
    ) -> None:
        steps.run([program, *arguments], f"{program.name} {arguments[0]}", "", folder)

    def execute(self, order: Order) -> None:
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "benchlock.measure"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Ctrl-C reaches the harness one way only: its stdin closes.
            start_new_session=True,
        ) as harness:
            assert harness.stdin and harness.stdout  # noqa: PT018
            try:
                with suppress(BrokenPipeError):
                    harness.stdin.write(f"{order.model_dump_json()}\n".encode())
                    harness.stdin.flush()
                follow(harness.stdout, order)
            finally:
                with suppress(subprocess.TimeoutExpired):
                    harness.communicate(timeout=STOP_WITHIN_S)
                harness.kill()


def _engine_build(kind: str, programs: Path, version: str) -> EngineBuild:
    binaries = hash_binaries(programs, hashes.sha256)
    return EngineBuild.model_validate(
        {"kind": kind, "version": version, "pinned": True, "binaries": binaries}
    )


def _source_folder() -> Path:
    return cache.root() / "sources" / pins().llama_cpp.commit


def fetch_command(folder: Path, repository: str | None = None) -> list[str | Path]:
    pin = pins().llama_cpp
    arguments = (repository or pin.repository, pin.commit, pin.fallback, pin.fallback_sha256)
    return [
        "env",
        f"PYTHON={sys.executable}",
        "bash",
        shipped.STEPS / "fetch_llama_cpp.sh",
        *arguments,
        folder,
    ]


def _fetch_source(folder: Path) -> None:
    if not shutil.which("git"):
        raise LackingError("Fetching llama.cpp needs git. Install it, or pass --runtime docker.")
    steps.run(fetch_command(folder), "Fetching llama.cpp", "Check the network.")
