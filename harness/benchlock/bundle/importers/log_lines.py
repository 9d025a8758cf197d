"""The log round a table, which gives its rows their GPUs, build, model and heading."""

import re
from typing import Any

from benchlock.bundle.importers import gpus
from benchlock.bundle.importers.rows import Gpu, Row

_NO_GPU = re.compile(r"failed to initialize (?:CUDA|ROCm|MUSA)|ggml_vulkan: No devices found")
_BUILD_BELOW = re.compile(r"build: ([0-9a-f]+)(?: \((\d+)\))?(?! *\(|\w| with)")
# batched-bench and sweep-bench state these facts in their logs, and not in their rows.
_FACTS = re.compile(
    r"build(?::| =) (?P<build_number>\d+) \((?P<build_commit>[0-9a-f]{7,})\)"
    r"|loaded meta data with .{0,80}? from (?P<model_filename>.+?) \(version"
    r"|: arch +=\s(?P<arch>\S+)"
    r"|: model type +=\s(?P<type>\S+)"
    r"|: (?:file type|model ftype) +=\s(?P<quant>.+)"
    r"|: (?:file|model) size +=\s(?P<size>[\d.]+ [GM]iB)"
    r"|: model params +=\s(?P<params>[\d.]+ [BM])"
    r"|offloaded (?P<offloaded>\d+)/\d+ layers to GPU"
    r"| K \((?P<type_k>\w+)\):.{0,40} V \((?P<type_v>\w+)\):"
)
_COMMAND = re.compile(r"(?:llama|batched|sweep)-bench(?:\.exe)? +-")
_LOGGED = re.compile(r"\w*_\w*\s*:|(?:main|load|build|llama-bench|warning):|={3}|\.{3}|```|\W*$")
_MARKUP = re.compile(r"</?\w+>|^[#*\s]+|[*:\s]+$")
LONGEST_HEADING = 120


class Log:
    """What the lines that have been read so far say about the rows that come next."""

    def __init__(self) -> None:
        self._banner: dict[tuple[str, int], Gpu] = {}
        self._has_failed_backend = False
        self._is_banner_used = False
        self._captions: dict[str, str] = {}
        self._facts: dict[str, Any] = {}
        self._are_facts_used = False
        self._rows_without_build: list[Row] = []
        self._tables = 0

    def read(self, line: str) -> bool:
        """Take in a line if it is one that llama.cpp logs, and tell whether it was."""
        if (gpu := gpus.in_banner(line)) or _NO_GPU.search(line):
            if self._is_banner_used:
                self._banner = {}
                self._has_failed_backend = self._is_banner_used = False
            if gpu:
                self._banner[gpu.backend, gpu.index] = gpu
            else:
                self._has_failed_backend = True
        elif build := _BUILD_BELOW.match(line):
            for row in self._rows_without_build:
                row.values |= {"build_commit": build[1], "build_number": build[2]}
            self._rows_without_build = []
        elif "n_kv_max = " in line:
            self._learn(dict(re.findall(r"\b(\w+) = (-?\d+)", line)))
        elif fact := _FACTS.search(line):
            self._learn({key: value.strip() for key, value in fact.groupdict().items() if value})
        else:
            return False
        return True

    def note(self, line: str) -> None:
        """Take in a line that is neither a row nor a log, and so may be a heading or a command."""
        if _COMMAND.search(line):
            self._captions = self._captions | {"command": line.strip("`$!% ")}
        elif len(line) <= LONGEST_HEADING and not _LOGGED.match(line):
            self._captions = self._captions | {"heading": _MARKUP.sub("", line)}

    def begin_table(self) -> None:
        """Start a new table, which inherits neither the last one's build nor its model."""
        self._learn({})
        self._rows_without_build = []
        self._tables += 1
        self._captions = self._captions | {"table": str(self._tables)}

    def describe(self, row: Row) -> Row:
        """Give a row what the log above it says. Its build may follow, in the line below it."""
        self._is_banner_used = True
        row.captions = self._captions
        row.banner = list(self._banner.values())
        # A build whose GPU backend fails to start runs on the CPU, and still prints that backend.
        if self._has_failed_backend and not row.banner and not row.values.get("gpu_info"):
            row.values["offloaded"] = 0
        if "avg_ts" not in row.values:
            facts = dict(self._facts)
            words = [facts.pop(key) for key in ("arch", "type", "quant") if key in facts]
            row.values = facts | ({"model_type": " ".join(words)} if words else {}) | row.values
        elif row.is_rounded:
            self._rows_without_build.append(row)
        self._are_facts_used = True
        return row

    def _learn(self, facts: dict[str, str]) -> None:
        if self._are_facts_used:
            self._facts = {}
            self._are_facts_used = False
        self._facts |= facts
