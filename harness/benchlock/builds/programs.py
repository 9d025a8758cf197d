"""An engine's programs on this machine: finding them, and asking them what they are."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property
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
PROBE_TIMEOUT_S = 30
# llama.cpp prints "version: 9222 (3c585b3)", or since 1.0 "version: 1.0.0 (build 9, commit 3c5)".
LLAMA_VERSION = re.compile(r"version: (?:\S+ \(build )?(\d+)(?:, commit | \()(\w+)")
_GPU_DEVICE = re.compile(r"^\s+(?:CUDA|ROCm|Vulkan|SYCL|MUSA)\d+:", re.MULTILINE)


def llama_tool(workload: str) -> str:
    """Return the program of llama.cpp that runs a workload."""
    return _TOOL_OF_WORKLOAD.get(workload, "llama-server")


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
            timeout=PROBE_TIMEOUT_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (process.stdout + process.stderr).decode(errors="replace")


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
    def _program(self) -> Path:
        names = [SINGLE_PROGRAM] if self.is_single else KINDS[self.kind].programs
        return next(filter(Path.is_file, (self.folder / name for name in names)))

    @property
    def is_compiled(self) -> bool:
        """False if the programs are scripts, which may do anything with an unexpected option."""
        with self._program.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    def has(self, tool: str) -> bool:
        return self.is_single or (self.folder / tool).is_file()

    def _ask(self, tool: str, option: str) -> str:
        if self.is_single:
            subcommand = [] if option == "--version" else [SUBCOMMANDS[tool]]
            return _output(self.folder / SINGLE_PROGRAM, *subcommand, option)
        return _output(self.folder / tool, option)

    @cached_property
    def _llama_version(self) -> re.Match[str] | None:
        # llama-bench alone has no --version.
        tools = filter(self.has, ("llama-server", "llama-batched-bench", "llama-cli"))
        tool = next(tools, None) if self.kind == "llama.cpp" else None
        return LLAMA_VERSION.search(self._ask(tool, "--version")) if tool else None

    @cached_property
    def version(self) -> str | None:
        """The release that the build says it is, such as b9222 or 0.24.0."""
        if self.kind == "ollama":
            stated = re.findall(r"version is (\d\S*)", self._ask("ollama", "--version"))
            return stated[-1] if stated else None
        # llama.cpp counts the commits of its checkout, which gives 0 or 1 without their history.
        number = int(self._llama_version[1]) if self._llama_version else 0
        if number > 1:
            return f"b{number}"
        package = next(self.folder.parent.glob("conda-meta/llama.cpp-[0-9]*.json"), None)
        return f"b{package.name.split('-')[1]}" if package and self._llama_version else None

    @property
    def commit(self) -> str | None:
        """The abbreviated commit that the build says it is from."""
        return self._llama_version[2] if self._llama_version else None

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
        linked = re.findall(r"\blib(?:llama|ggml)\S* => (/.+) \(0x", _output("ldd", self._program))
        libraries = (Path(library).resolve() for library in linked)
        return files | {f"lib/{path.name}": path for path in libraries if path not in known}

    def has_gpu_support(self, backend: str) -> bool:
        """Return whether the build can compute on this machine's GPU."""
        if self.kind == "ollama":
            return any(f"ggml-{backend}" in name for name in self.files)
        tool = next(filter(self.has, ("llama-bench", "llama-server")), "llama-batched-bench")
        return bool(_GPU_DEVICE.search(self._ask(tool, "--list-devices")))
