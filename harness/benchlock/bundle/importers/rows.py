"""The rows that are read from a file, and the engine, model and settings that each states."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, get_args

from benchlock.base import limits
from benchlock.base.errors import BadInputError
from benchlock.manifest.params import CacheType
from benchlock.records.result import LeftOut
from benchlock.records.weights import Look

DAMAGED = "it is cut off or damaged"
NO_MODEL = "it names no model"
# llama-bench prints the first of these rates, and batched-bench and sweep-bench print the others.
RATES = ("avg_ts", "speed_pp", "speed_tg")
# `tg64@pp512` is from -gp: https://github.com/ikawrakow/ik_llama.cpp/pull/278
_TEST = re.compile(r"(?:pp(\d+))?\+?(?:tg(\d+))?(?:@(?:d|pp)(\d+))?")
_ONCE_PER_ROW = (" ± ", " GiB |", " MiB |", '"avg_ts":', '"speed_tg":', "INSERT INTO ")
# A text that is stored beside a row is cut to this length. imported.txt has all of it.
EXCERPT = 200


@dataclass(frozen=True)
class Gpu:
    """A GPU as one of llama.cpp's backends lists it."""

    backend: str
    index: int
    title: str
    is_integrated: bool = False
    is_used: bool = False
    """Whether the log says that the model was loaded onto it."""
    is_second_listing: bool = False
    """Whether it is probably in the list already, through another driver."""


@dataclass
class Row:
    """One result of a benchmark tool, with what the text round it says."""

    place: str
    values: dict[str, Any]
    is_rounded: bool = False
    """Whether it is from llama-bench's table, which also omits settings that had their default."""
    remarks: dict[str, Any] = field(default_factory=dict)
    """The publisher's additions: a wrapper's fields, or the columns after the rate."""
    captions: dict[str, str] = field(default_factory=dict)
    """The heading, the command and the number of the table that the row stands under."""
    banner: list[Gpu] = field(default_factory=list)
    """The GPUs that the log above the row lists."""


@dataclass
class ParsedFile:
    """The rows that were read from a file, and those that had to be left out."""

    source: object
    rows: list[Row] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    samples: int = 0
    values: int = 0

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self.values += len(row.values) + len(row.remarks)
        if isinstance(lengths := row.values.get("samples_ns"), list):
            self.samples += len(lengths)
        self._check_counts()

    def leave_out(self, place: str, text: str, reason: str = DAMAGED) -> None:
        excerpt = " ".join(text[: 10 * EXCERPT].split())[:EXCERPT]
        self.left_out.append(LeftOut(place=place, reason=reason, text=excerpt))
        self._check_counts()

    def check_size(self, text: str) -> None:
        """Refuse a text that is too large by counting telltale marks, before any row is parsed."""
        self._check("rows", max(map(text.count, _ONCE_PER_ROW)), limits.IMPORT_ROWS)
        self._check("values", text.count("|"), limits.IMPORT_VALUES)
        self._check("lines", text.count("\n"), limits.IMPORT_LINES)
        self._check("rows", sum(map(_is_delimited, text.split("\n"))), limits.IMPORT_ROWS)

    def _check_counts(self) -> None:
        self._check("rows", len(self.rows) + len(self.left_out), limits.IMPORT_ROWS)
        self._check("samples", self.samples, limits.IMPORT_SAMPLES)
        self._check("values", self.values, limits.IMPORT_VALUES)

    def _check(self, what: str, count: int, limit: int) -> None:
        if count > limit:
            raise BadInputError(
                f"{self.source} is past the limit of {limit:,} {what}. "
                "Split it, and import each part."
            )


def _is_delimited(line: str) -> bool:
    """Tell a row from a header, which has no figure, and from a log, which has few delimiters."""
    is_wide = line.count("|") > 6 or (len(line) > 60 and max(map(line.count, ",;\t")) > 15)
    return is_wide and "." in line


def misfit(values: int, headers: int) -> str:
    """Return the reason to leave out a row that is wider or narrower than its header."""
    return f"{values} values stand under {headers} headers, so the columns would shift"


def sizes_of(test: str) -> dict[str, str]:
    """Return the sizes in a test's name, such as `tg128 @ d512`, or none if it is not one."""
    match = _TEST.fullmatch(test.lower().replace(" ", ""))
    if not match or not (match[1] or match[2]):
        return {}
    return dict(zip(("n_prompt", "n_gen", "n_depth"), match.groups("0"), strict=True))


_FILES = {
    b"PK\x03\x04": "a workbook or ZIP archive. Save its sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or plain text",
    b"\x1f\x8b": "a gzip archive. Unpack it, or open a bundle with `benchlock show`",
    b"SQLite format 3": "an SQLite database. Import what `sqlite3 FILE .dump` prints",
    b"%PDF": "a PDF. Paste its table into a text file",
    b"{\\rtf": "an RTF document. Save it as plain text",
    b"\x89PNG": "a PNG image. Ask for its text",
    b"\xff\xd8\xff": "a JPEG image. Ask for its text",
    b"GGUF": "a GGUF model. Measure it with `benchlock run`",
}
_TEXTS = {
    r'"benchlock_version"': "a result of benchlock's own (`benchlock show` opens it)",
    r"(?i)<(?:!doctype html|html|table)\b": "HTML",
    r"<\?xml": "XML",
    r"Serving Benchmark Result|\"(?:mean_ttft_ms|request_throughput)\"": (
        "the output of vLLM's or SGLang's serving benchmark"
    ),
    r"Throughput: [\d.]+ requests/s|\"requests_per_second\"": "the output of vllm bench throughput",
    r"(?m)^(?:prompt )?eval rate:|\"eval_duration\"": "the output of Ollama",
    r"Final estimate: PPL|Mean +KLD": "the output of llama-perplexity",
    r"eval time += |\"predicted_per_second\"|\[ Prompt: [\d.,]+ t/s": (
        "the timings of llama-cli or llama-server"
    ),
    r"tokens-per-sec|prompt_tps=": "the output of MLX",
    r"(?i)\blocalscore\b": "the output of LocalScore",
    r"(?i)genai-perf|aiperf|Time To First Token \(ms\)": "the output of GenAI-Perf or AIPerf",
    r"(?i)\bguidellm\b": "the output of GuideLLM",
    r"results_ttft_s": "the output of LLMPerf",
    r"runs - +[\d.]+ us/run": "the output of test-backend-ops",
    r"\| *(?:pp|tg) ?\d+ t/s *\|": "a scoreboard's summary, with a column for each test",
    r"(?m)^[- ]*avg_ts: ": "YAML",
}
# A format shows itself at a file's start or end.
_LOOKED_AT = 200_000


def kind_of_file(path: Path) -> str | None:
    """Name a binary format by its first bytes, and say what to do with such a file."""
    start = b""
    if path.is_file():  # A pipe can be read only once.
        with suppress(OSError), path.open("rb") as file:
            start = file.read(16)
    return next((name for magic, name in _FILES.items() if start.startswith(magic)), None)


def name_of(text: str) -> str | None:
    """Name the other tool or the text format that a text comes from, if it is a known one."""
    ends = text[:_LOOKED_AT] + text[_LOOKED_AT:][-_LOOKED_AT:]
    return next((name for sign, name in _TEXTS.items() if re.search(sign, ends)), None)


ON = ("1", "1.0", "true", "on", "yes")
OFF = ("0", "0.0", "false", "off", "no")
_ATTENTION = dict.fromkeys(ON, True) | dict.fromkeys(OFF, False) | {"": None}
_NO_GPU = {"CPU", "BLAS", "RPC", "ZENDNN"}
UNNAMED = "an unnamed model"
# llama-bench's default for -fa became auto in this build, with pull request 23714. It was off.
_FIRST_AUTO_ATTENTION_BUILD = 9437
# Old builds have a true-or-false field for each of these, named in lower case.
_OLD_BACKENDS = ("CUDA", "Vulkan", "Metal", "SYCL", "OpenCL", "Kompute")
_ABSENT = {"", "-", "n/a", "none", "null", "nan", "-nan", "inf", "-nan(ind)"}
_THOUSANDS = r"[1-9]\d{0,2}([,. '\u202f])\d{3}(?:\1\d{3})*"
_GROUPED = re.compile(_THOUSANDS)
_WITH_FRACTION = re.compile(rf"{_THOUSANDS}(?:(?!\1)[.,]\d+|(?<=[ '\u202f]\d{{3}}))")


def text(row: Row, *keys: str) -> str:
    """Return the first of these fields that a row has, or an empty string."""
    return str(next(filter(None, map(row.values.get, keys)), "")).strip()


def number(row: Row, key: str) -> float | None:
    """Return a field as a number, with decimal commas and marks between thousands allowed."""
    written = str(row.values.get(key)).strip()
    if written.lower() in _ABSENT:
        return None
    grouped = _WITH_FRACTION.fullmatch(written)
    with suppress(ValueError):
        value = float((written.replace(grouped[1], "") if grouped else written).replace(",", "."))
        if math.isfinite(value):
            return value
    raise ValueError(f"{key} is {written[:40]}, which is no number")


def count(row: Row, key: str) -> int | None:
    """Return a field as a whole number, in which a mark before three digits groups thousands."""
    if grouped := _GROUPED.fullmatch(written := text(row, key)):
        if re.fullmatch(r"\d+[.,]000", written):
            raise ValueError(
                f"{key} is {written}, which may be {written[:-4]} or {written[:-4]}000"
            )
        return int(written.replace(grouped[1], ""))
    value = number(row, key)
    return None if value is None else round(value)


def backend(row: Row) -> str:
    """Return the backends that a row names, or an empty string if it names none."""
    flags = {name: str(row.values.get(name.lower())).lower() for name in _OLD_BACKENDS}
    unflagged = "CPU" if flags["CUDA"] in OFF else ""
    old = (name for name, flag in flags.items() if flag in ON)
    return str(row.values.get("backends") or next(old, unflagged))


def gpu_backends(row: Row) -> list[str]:
    """Return the row's backends that run on a GPU, in upper case."""
    return [name for name in re.findall(r"\w+", backend(row).upper()) if name not in _NO_GPU]


def engine_name(row: Row) -> str:
    return f"llama.cpp {row.values.get('build_commit') or ''}".strip()


def file_name(row: Row) -> str:
    """Return the name of the model's file, without the publisher's folder."""
    return PureWindowsPath(text(row, "model_filename")).name


def look_of(row: Row) -> Look:
    name = str(row.values.get("model_type") or file_name(row) or UNNAMED)
    if size := count(row, "model_size"):
        return Look.of(name, size, count(row, "model_n_params") or 0)
    texts = (text(row, key).replace(",", ".") for key in ("size", "params"))
    return Look(name=name, size=next(texts), parameters=next(texts))


def model_name(row: Row) -> str:
    look = look_of(row)
    described = f"{look.name}, {look.size}" if look.size else look.name
    return re.sub(r"(?i)\.gguf$", "", file_name(row)) or described


def unlisted_cache_types(row: Row) -> list[str]:
    """Return the fields whose KV cache type benchlock lacks, as with some of ik_llama.cpp's."""
    listed = (*get_args(CacheType), "")
    return [k for k in ("type_k", "type_v") if text(row, k).lower() not in listed]


def _device(row: Row, named: str | None) -> str:
    """Return "cpu" or "gpu", or "server" if nothing shows which of them the row ran on."""
    # With --device none, a GPU build runs on the CPU: see pull request 10497 of llama.cpp.
    has_none = text(row, "devices", "dev").lower() == "none"
    if has_none or 0 in (count(row, "n_gpu_layers"), count(row, "offloaded")):
        return "cpu"
    if backend(row):
        return "gpu" if gpu_backends(row) else "cpu"
    # The tools print n_gpu_layers even where they were built for no GPU.
    if name := text(row, "gpu_info") or (row.banner[0].title if row.banner else named):
        return "cpu" if name.upper().startswith("CPU") else "gpu"
    return "gpu" if "offloaded" in row.values else "server"


def _flash_attention(row: Row) -> bool | str | None:
    if "flash_attn" in row.values:
        return _ATTENTION.get(str(row.values["flash_attn"]).lower(), "auto")
    if "gpu_blas" in row.values:
        return False  # Only the builds from before flash attention have this field.
    # A table has no column for a setting that was left at its default.
    is_recent = row.is_rounded and (count(row, "build_number") or 0) >= _FIRST_AUTO_ATTENTION_BUILD
    return "auto" if is_recent else None


def settings(row: Row, hardware: str | None) -> dict[str, Any]:
    """Return the row's settings under the names of benchlock's parameters."""
    layers = count(row, "n_gpu_layers") or 0
    device = _device(row, hardware)
    # People write 99 for all layers, and -1 leaves the number to llama.cpp.
    gpu_layers = "all" if layers >= 99 else layers if layers > 0 else None
    unlisted = unlisted_cache_types(row)
    return {
        "device": device,
        "gpu_layers": {"cpu": 0, "gpu": gpu_layers}.get(device),
        "flash_attention": _flash_attention(row),
        "threads": count(row, "n_threads"),
        "ubatch": count(row, "n_ubatch"),
    } | {
        f"cache_{key}": text(row, key).lower()
        for key in ("type_k", "type_v")
        if text(row, key) and key not in unlisted
    }
