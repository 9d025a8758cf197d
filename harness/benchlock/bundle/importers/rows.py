"""The rows that are read from an imported file, and the values that they state."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PureWindowsPath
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
ON = ("1", "1.0", "true", "on", "yes")
OFF = ("0", "0.0", "false", "off", "no")
_NO_GPU = {"CPU", "BLAS", "RPC", "ZENDNN"}
# Old builds have a true-or-false field for each of these, named in lower case.
_OLD_BACKENDS = ("CUDA", "Vulkan", "Metal", "SYCL", "OpenCL", "Kompute")
_ABSENT = {"", "-", "n/a", "none", "null", "nan", "-nan", "inf", "-nan(ind)"}
_THOUSANDS = r"[1-9]\d{0,2}([,. '\u202f])\d{3}(?:\1\d{3})*"
_GROUPED = re.compile(_THOUSANDS)
_WITH_FRACTION = re.compile(rf"{_THOUSANDS}(?:(?!\1)[.,]\d+|(?<=[ '\u202f]\d{{3}}))")
# These patterns recognize the formats that are not read, so that an error can name them.
_OTHER_FORMATS = {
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
# Only this much of a text's start, and of its end, is searched for those patterns.
_SEARCHED_CHARACTERS = 200_000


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
    """Whether the GPU is probably in the list already, through another driver."""


@dataclass
class Row:
    """One result of a benchmark tool, with what the text round it says."""

    place: str
    values: dict[str, Any]
    is_rounded: bool = False
    """Whether the row is from llama-bench's table, which rounds sizes and omits defaults."""
    remarks: dict[str, Any] = field(default_factory=dict)
    """The publisher's additions: a wrapper's fields, or the columns after the rate."""
    captions: dict[str, str] = field(default_factory=dict)
    """The heading, the command and the number of the table that the row stands under."""
    banner: list[Gpu] = field(default_factory=list)
    """The GPUs that the log above the row lists."""

    def text(self, *keys: str) -> str:
        """Return the first of these fields that the row has, or an empty string."""
        return str(next(filter(None, map(self.values.get, keys)), "")).strip()

    def number(self, key: str) -> float | None:
        """Return a field as a number, with decimal commas and marks between thousands allowed."""
        written = str(self.values.get(key)).strip()
        if written.lower() in _ABSENT:
            return None
        grouped = _WITH_FRACTION.fullmatch(written)
        digits = written.replace(grouped[1], "") if grouped else written
        with suppress(ValueError):
            value = float(digits.replace(",", "."))
            if math.isfinite(value):
                return value
        raise ValueError(f"{key} is {written[:40]}, which is no number")

    def count(self, key: str) -> int | None:
        """Return a field as a whole number. A mark before three digits separates thousands."""
        if grouped := _GROUPED.fullmatch(written := self.text(key)):
            if re.fullmatch(r"\d+[.,]000", written):
                digits = written[:-4]
                raise ValueError(f"{key} is {written}, which may be {digits} or {digits}000")
            return int(written.replace(grouped[1], ""))
        value = self.number(key)
        return None if value is None else round(value)

    @property
    def backend(self) -> str:
        """The backends that the row names, or an empty string if it names none."""
        flags = {name: str(self.values.get(name.lower())).lower() for name in _OLD_BACKENDS}
        unflagged = "CPU" if flags["CUDA"] in OFF else ""
        old = (name for name, flag in flags.items() if flag in ON)
        return str(self.values.get("backends") or next(old, unflagged))

    @property
    def gpu_backends(self) -> list[str]:
        """The row's backends that run on a GPU, in upper case."""
        return [name for name in re.findall(r"\w+", self.backend.upper()) if name not in _NO_GPU]

    @property
    def engine_name(self) -> str:
        return f"llama.cpp {self.values.get('build_commit') or ''}".strip()

    @property
    def file_name(self) -> str:
        """The name of the model's file, without the publisher's folder."""
        return PureWindowsPath(self.text("model_filename")).name

    @cached_property
    def look(self) -> Look:
        name = str(self.values.get("model_type") or self.file_name or "an unnamed model")
        if size := self.count("model_size"):
            return Look.of(name, size, self.count("model_n_params") or 0)
        parameters = self.text("params").replace(",", ".")
        return Look(name=name, size=self.text("size").replace(",", "."), parameters=parameters)

    @property
    def model_name(self) -> str:
        look = self.look
        described = f"{look.name}, {look.size}" if look.size else look.name
        return re.sub(r"(?i)\.gguf$", "", self.file_name) or described

    @property
    def unlisted_cache_types(self) -> list[str]:
        """The fields whose KV cache type benchlock lacks, as with some of ik_llama.cpp's."""
        listed = (*get_args(CacheType), "")
        return [k for k in ("type_k", "type_v") if self.text(k).lower() not in listed]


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
        """Refuse a text that is too large, by counting its delimiters before any row is parsed."""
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


def width_mismatch(values: int, headers: int) -> str:
    """Return the reason to leave out a row that is wider or narrower than its header."""
    return f"{values} values stand under {headers} headers, so the columns would shift"


def sizes_in_name(test: str) -> dict[str, str]:
    """Return the token counts in a test's name, such as `tg128 @ d512`, if the text is one."""
    match = _TEST.fullmatch(test.lower().replace(" ", ""))
    if not match or not (match[1] or match[2]):
        return {}
    return dict(zip(("n_prompt", "n_gen", "n_depth"), match.groups("0"), strict=True))


def other_format(text: str) -> str | None:
    """Name the other tool or the text format that a text comes from, if it is a known one."""
    ends = text[:_SEARCHED_CHARACTERS] + text[_SEARCHED_CHARACTERS:][-_SEARCHED_CHARACTERS:]
    return next((name for sign, name in _OTHER_FORMATS.items() if re.search(sign, ends)), None)
