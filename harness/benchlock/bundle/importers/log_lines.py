"""Reading the log round an imported table, which names its GPUs, build, model and heading."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from benchlock.base.spelling import folded
from benchlock.bundle.importers.rows import Gpu, Row
from benchlock.recipes.catalog import card_name

_NAME = r"(?P<backend>CUDA|ROCm|MUSA|Vulkan|SYCL|MTL|Metal|CANN|GPUOpenCL)(?P<index>\d{0,2})"
# Each backend lists its devices in a form of its own, which has changed over the years.
_BANNERS = [
    (backend, re.compile(pattern))
    for backend, pattern in (
        ("", rf"using device {_NAME} \((?P<title>.+?)\)(?: \((?:[\w:.]+|unknown id)\))? - \d+ MiB"),
        ("", rf"\b{_NAME} *: (?P<title>.+?) \(\d+ MiB"),
        ("Vulkan", r"Vulkan(?P<index>\d\d?): (?P<title>.+?)(?: \| |(?<=\))$)"),
        (
            "Vulkan",
            r"ggml_vulkan: (?:(?P<index>\d\d?) =|Using(?=.* \| fp16)) (?P<title>.+?)(?: \| |$)",
        ),
        ("CUDA", r"Device (?P<index>\d\d?): (?P<title>[^,]*),\s*(?P<architecture>gfx\w+)?"),
        (
            "SYCL",
            r"\| *(?P<index>\d\d?) *\| *\[(?P<api>\w+):gpu:\d+\] *\| *(?P<title>\w[^|]{3,})\|",
        ),
        ("MTL", r"(?:GPU name|default device): +(?:MTL(?P<index>\d\d?) \()?(?P<title>[^()]{5,})"),
        ("GPUOpenCL", r"ggml_opencl: (?:select\w+ )?device: '(?P<title>.+)'"),
    )
]
_MAY_BE_BANNER = re.compile(r"[Dd]evice|\d *: |ggml_vulkan|:gpu:|GPU name|Metal")
# No banner or list of GPUs is longer, and the patterns would be slow on a text that is.
_LONGEST_BANNER = 1000
_MAKER = "NVIDIA|GeForce|Tesla|Quadro|AMD|Radeon|Intel"
# Early builds joined gpu_info with slashes, which names such as "MI50/MI60" also hold.
_SEPARATOR = re.compile(rf", +(?![^()]*\))|(?<! )/(?=(?:{_MAKER}) )")
_INTEGRATED = re.compile(
    r"(?i)\b(?:UHD|Iris|Radeon(?:\(TM\))? (?:\d{3}M|80\d0S)|RADV (?:RAPHAEL|RENOIR|REMBRANDT))"
)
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
_LONGEST_HEADING = 120


def _announced_gpu(line: str) -> Gpu | None:
    """Return the GPU that a line of llama.cpp's log announces, if it announces one."""
    for backend, pattern in _BANNERS if _MAY_BE_BANNER.search(line) else ():
        if not (match := pattern.search(line, 0, _LONGEST_BANNER)):
            continue
        parts = match.groupdict()
        title = parts["title"].strip() or parts.get("architecture")
        if not title:
            return None
        family = (parts.get("backend") or backend).replace("Metal", "MTL")
        if family == "CUDA" and (parts.get("architecture") or re.search("AMD|Radeon", title)):
            family = "ROCm"
        return Gpu(
            backend="MUSA" if title.startswith("MTT ") else family,
            index=int(parts.get("index") or 0),
            title=_without_driver(title),
            is_integrated="uma: 1" in line,
            is_used="using device" in line,
            # SYCL lists a GPU once for each API that reaches it, and prefers Level Zero.
            is_second_listing=parts.get("api") == "opencl",
        )
    return None


@lru_cache
def _without_driver(title: str) -> str:
    """Remove the brackets that follow a GPU's name, unless only they tell which GPU it is."""
    match = re.fullmatch(r"(.+?)((?: \((?:[^()]|\([^()]*\))*\))*)", title.strip(), re.DOTALL)
    if not match:
        return title
    chip = re.search(r" \((?:RADV \w+|[A-Z]{2,3}\d? G\w+)\)", match[2])
    return match[1] + (chip[0] if chip and not re.search(r"\d", match[1]) else "")


@lru_cache
def _gpu_key(title: str) -> str:
    return card_name(title.removesuffix(" Graphics")) or folded(title).rstrip(".")


def gpus_key(titles: Sequence[str]) -> tuple[str, ...]:
    """Return a key that is equal for the same GPUs, however a backend or a person spells them."""
    return tuple(sorted(map(_gpu_key, titles)))


def _listed_gpus(row: Row) -> list[Gpu]:
    """Return every GPU that the program saw, from its log unless `gpu_info` contradicts that."""
    if "gpu_info" not in row.values:
        return row.banner
    gpu_info = row.text("gpu_info")[:_LONGEST_BANNER]
    texts = list(filter(str.strip, _SEPARATOR.split(gpu_info)))
    titles = list(map(_without_driver, texts))
    if gpus_key(titles) == gpus_key([gpu.title for gpu in row.banner]):
        return row.banner
    # gpu_info runs through the backends in order, and does not say where the second one begins.
    backends = row.gpu_backends
    gpus = []
    for index, (text, title) in enumerate(zip(texts, titles, strict=True)):
        is_repeat = len(backends) > 1 and _gpu_key(title) in map(_gpu_key, titles[:index])
        backend = backends[0] if len(backends) == 1 or (backends and not index) else ""
        is_integrated = backends == ["VULKAN"] and bool(_INTEGRATED.search(text))
        gpus.append(Gpu(backend, index, title, is_integrated, is_second_listing=is_repeat))
    return gpus


def _default_gpus(listed: list[Gpu]) -> list[Gpu]:
    """Return the GPUs that llama.cpp uses by default, which is each discrete one once."""
    first_backends: dict[str, str] = {}
    gpus = [
        gpu
        for gpu in [gpu for gpu in listed if not gpu.is_second_listing] or listed
        if first_backends.setdefault(_gpu_key(gpu.title), gpu.backend) == gpu.backend
    ]
    return [gpu for gpu in gpus if not gpu.is_integrated] or gpus


def _gpu_named(name: str, listed: list[Gpu]) -> Gpu:
    """Return the GPU that a name from --device, such as Vulkan1, stands for."""
    for gpu in listed:
        if name.upper() in (f"{gpu.backend}{gpu.index}".upper(), gpu.backend.upper()):
            return gpu
    if name.upper().startswith("RPC"):
        return Gpu("RPC", 0, "a remote device")
    backends = tuple(gpu.backend.upper() for gpu in listed if gpu.backend)
    are_different = len({_gpu_key(gpu.title) for gpu in listed}) > 1
    if are_different or (name.upper().startswith(backends) and len(listed) == 1):
        raise LookupError(name)
    return listed[0]


def gpu_titles(row: Row) -> list[str]:
    """Return the names of the GPUs that a row ran on, or nothing if the text names no GPU.

    Raise LookupError if the text names GPUs, but does not show which of them the row used.
    """
    if not (listed := _listed_gpus(row)):
        return []
    if used := [gpu.title for gpu in listed if gpu.is_used]:
        return used
    names = [name for name in re.split(r"[/, ]+", row.text("devices", "dev")) if name]
    is_chosen = names and names[0].lower() != "auto"
    gpus = [_gpu_named(name, listed) for name in names] if is_chosen else _default_gpus(listed)
    if row.text("split_mode", "sm").lower() == "none":
        main = row.count("main_gpu") or row.count("mg") or 0
        # Older builds numbered the integrated GPUs too.
        candidates = gpus if main < len(gpus) else listed
        if not 0 <= main < len(candidates):
            raise LookupError(f"number {main}")
        return [candidates[main].title]
    shares = [bool(re.search("[1-9]", s)) for s in row.text("tensor_split", "ts").split("/")]
    if len(shares) > len(gpus) and not is_chosen:
        gpus = listed
    in_split = [gpu for gpu, has_share in zip(gpus, shares, strict=False) if has_share]
    return [gpu.title for gpu in in_split or gpus]


class Log:
    """A reader of llama.cpp's log lines, which remembers what they say about the next rows."""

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
        """Read a line if it is one that llama.cpp logs, and return whether it was."""
        if (gpu := _announced_gpu(line)) or _NO_GPU.search(line):
            if self._is_banner_used:
                self._banner = {}
                self._has_failed_backend = False
                self._is_banner_used = False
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
        """Remember a line that is neither a row nor a log, if it is a heading or a command."""
        if _COMMAND.search(line):
            self._captions = self._captions | {"command": line.strip("`$!% ")}
        elif len(line) <= _LONGEST_HEADING and not _LOGGED.match(line):
            self._captions = self._captions | {"heading": _MARKUP.sub("", line)}

    def begin_table(self) -> None:
        """Start a new table, which inherits neither the last one's build nor its model."""
        self._learn({})
        self._rows_without_build = []
        self._tables += 1
        self._captions = self._captions | {"table": str(self._tables)}

    def annotate(self, row: Row) -> Row:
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
