"""Finds an engine's programs on this machine, and asks them for their version and devices."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from benchlock.manifest.engine_kinds import KINDS
from benchlock.recipes.stack import binaries_in

# Upstream's installer gives one program, which has each tool as a subcommand (app/llama.cpp).
SINGLE_PROGRAM = "llama"
SUBCOMMANDS = {
    "llama-server": "serve",
    "llama-bench": "bench",
    "llama-batched-bench": "batched-bench",
    "llama-perplexity": "perplexity",
}
_TOOL_OF_WORKLOAD = {
    "prefill": "llama-bench",
    "decode": "llama-bench",
    "batch": "llama-batched-bench",
    "quality": "llama-perplexity",
}
_PROBE_TIMEOUT_S = 30
# llama.cpp prints "version: 9222 (3c585b3)", or since 1.0 "version: 1.0.0 (build 9, commit 3c5)".
_LLAMA_VERSION = re.compile(r"version: (?:\S+ \(build )?(\d+)(?:, commit | \()(\w+)")
_GPU_DEVICE = re.compile(r"^\s+(?:CUDA|ROCm|Vulkan|SYCL|MUSA)\d+:", re.MULTILINE)


def llama_tool(workload: str) -> str:
    """Return the program of llama.cpp that runs a workload."""
    return _TOOL_OF_WORKLOAD.get(workload, "llama-server")


def parse_version(text: str) -> tuple[str | None, str | None]:
    """Return the release and the commit that `--version` of llama.cpp or Ollama has printed."""
    if match := _LLAMA_VERSION.search(text):
        # llama.cpp counts the commits of its checkout, which gives 0 or 1 without their history.
        return f"b{int(match[1])}" if int(match[1]) > 1 else None, match[2]
    versions = re.findall(r"version is (\d\S*)", text)
    return versions[-1] if versions else None, None


def _output(*words: str | Path) -> str:
    """Return what a program prints, or nothing if it does not run."""
    # `ollama --version` would otherwise give the version of a running server. Port 0 has none.
    env = {**os.environ, "OLLAMA_HOST": "127.0.0.1:0"}
    try:
        process = subprocess.run(
            words,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (process.stdout + process.stderr).decode(errors="replace")


@cache
def _output_once(*words: str | Path, changed_ns: int) -> str:
    """Run a command once for as long as the program that it asks about is not changed."""
    return _output(*words)


@dataclass(frozen=True)
class Programs:
    """The programs of one build of an engine."""

    kind: str
    folder: Path
    is_single: bool = False
    """True if the folder has llama.cpp's single program, and not its separate tools."""

    @classmethod
    def at(cls, path: Path, kind: str) -> Self | None:
        """Return the build that `path` names: one of its programs, their folder or its parent."""
        single = [SINGLE_PROGRAM] if kind == "llama.cpp" else []
        names = [*KINDS[kind].programs, *single]
        if path.is_file():
            files = [path] if path.name in names else []
        else:
            folders = (path, path / "bin", path.parent) if path.exists() else ()
            files = [folder / name for folder in folders for name in names]
        program = next(filter(Path.is_file, files), None)
        return cls(kind, program.parent, program.name in single) if program else None

    @classmethod
    def on_path(cls, kind: str) -> Self | None:
        """Return the build that comes first on the PATH, if there is one."""
        for folder in os.get_exec_path():
            for name in (*KINDS[kind].programs, SINGLE_PROGRAM):
                if not (match := shutil.which(name, path=folder or ".")):
                    continue
                # A package manager links the programs, and keeps the libraries beside the targets.
                target = Path(match).resolve()
                build = cls.at(target if target.name == name else Path(match).absolute(), kind)
                # Meta's Python package installs another program that is called llama.
                if build and (not build.is_single or build.commit):
                    return build
        return None

    @property
    def main(self) -> Path:
        """The first of the engine's programs that the build has."""
        names = [SINGLE_PROGRAM] if self.is_single else KINDS[self.kind].programs
        return next(filter(Path.is_file, (self.folder / name for name in names)))

    @property
    def is_compiled(self) -> bool:
        """Whether the programs are binaries. A script may do anything with an unknown option."""
        with self.main.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    def has(self, tool: str) -> bool:
        return self.is_single or (self.folder / tool).is_file()

    @cached_property
    def _version_and_commit(self) -> tuple[str | None, str | None]:
        # llama-bench alone has no --version.
        tools = ["llama-server", "llama-batched-bench", "llama-cli"]
        names = {"llama.cpp": [SINGLE_PROGRAM] if self.is_single else tools, "ollama": ["ollama"]}
        for program in (self.folder / name for name in names.get(self.kind, ())):
            if program.is_file():
                changed_ns = program.stat().st_ctime_ns
                return parse_version(_output_once(program, "--version", changed_ns=changed_ns))
        return None, None

    @property
    def version(self) -> str | None:
        """The build's release, such as b9222 or 0.24.0. A conda package's own comes first."""
        version, commit = self._version_and_commit
        # conda-forge's builds count the commits of their recipe, so b8224 calls itself 188.
        package = next(self.folder.parent.glob("conda-meta/llama.cpp-[0-9]*.json"), None)
        number = package.name.split("-")[1] if package and commit else ""
        return f"b{number}" if number.isdigit() else version

    @property
    def commit(self) -> str | None:
        """The abbreviated commit that the build says it is from."""
        return self._version_and_commit[1]

    @cached_property
    def files(self) -> dict[str, Path]:
        """The programs and the libraries that do the work, wherever the system keeps those."""
        patterns = KINDS[self.kind].binaries
        files = {
            name: path
            for name, path in binaries_in(self.folder).items()
            if (self.kind == "ollama" and "ollama" in Path(name).parts)
            or any(map(path.match, patterns))
        }
        known = {path.resolve() for path in files.values()}
        listing = _output_once("ldd", self.main, changed_ns=self.main.stat().st_ctime_ns)
        linked = re.findall(r"\blib(?:llama|ggml)\S* => (/.+) \(0x", listing)
        libraries = (Path(library).resolve() for library in linked)
        return files | {f"lib/{path.name}": path for path in libraries if path not in known}

    def has_gpu_support(self, backend: str) -> bool:
        """Return whether the build can compute on this machine's GPU."""
        if self.kind == "ollama":
            return any(f"ggml-{backend}" in name for name in self.files)
        subcommand = [SUBCOMMANDS["llama-bench"]] if self.is_single else []
        return bool(_GPU_DEVICE.search(_output(self.main, *subcommand, "--list-devices")))
