"""The conversion of imported rows to cells, with their parameters and metrics."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PureWindowsPath
from statistics import fmean
from typing import Any

from benchlock.analysis.stats.statistics import summarize
from benchlock.base.units import SECOND
from benchlock.bundle.importers.rows import EXCERPT, OFF, ON, Row, sizes_in_name
from benchlock.manifest import matrix
from benchlock.manifest.params import Params
from benchlock.records.metric import METRICS, Metric
from benchlock.records.result import Cell, Check, Imported
from benchlock.records.samples import Sample

# A rate that differs from the row's own times by this factor was altered, as spreadsheets do.
_MAX_RATE_FACTOR = 5
# batched-bench and sweep-bench round a time by up to this, and a rate by ten times as much.
_ROUNDING = 0.0005
_UNVERIFIED = Check(
    name="verified", outcome="unknown", detail="imported, so none of benchlock's checks was made"
)
_ATTENTION = dict.fromkeys(ON, True) | dict.fromkeys(OFF, False) | {"": None}
# llama-bench's default for -fa became auto in this build, with pull request 23714. It was off.
_FIRST_AUTO_ATTENTION_BUILD = 9437
# Any field of a row that is not among these is a setting that benchlock has no key for.
_KNOWN_FIELDS = set(
    "build_commit build_number cpu_info gpu_info backends model_filename model_type model_size "
    "model_n_params size params n_threads n_ubatch type_k type_v n_gpu_layers flash_attn n_prompt "
    "n_gen n_depth test test_time avg_ns stddev_ns avg_ts stddev_ts samples_ns samples_ts "
    "pp tg pl n_kv t_pp speed_pp t_tg speed_tg t speed offloaded".split()
)
# These settings change the test unless they have one of the values that are listed here.
_USUAL_VALUES = dict.fromkeys(
    ("n_cpu_moe", "no_kv_offload", "embeddings", "repack", "is_pp_shared", "is_tg_separate"), OFF
) | {
    "tensor_buft_overrides": ("none",),
    "override_tensor": ("none",),
    "extra_args": (),
    "devices": ("auto",),
}
# A field with such a name holds an outcome of the run, and not a setting.
_MEASURED = re.compile(
    r"(?:^|[\W_])(?:speed_?up|ratio|gain|diff|delta|peak|hwm|avg|mean|std(?:d?ev)?|tps|per_sec"
    r"|elapsed|duration|ttft|time(?:stamp)?|date)(?:$|[\W_])|/s|%",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[-+]?[\d.,]+ ?(?:[x%\u00d7]|±.*)|[-+]?\d*[.,]\d+")

_Words = dict[str, str]
_Work = tuple[dict[str, Any], dict[str, Metric], list[Sample]]


@dataclass(frozen=True)
class Test:
    """One measurement of a row. A row of sweep-bench holds two, and any other row holds one."""

    row: Row
    params: Params
    metrics: dict[str, Metric]
    samples: list[Sample]


def _samples(row: Row, prompt: int, output: int) -> list[Sample]:
    lengths = row.values.get("samples_ns")
    if not isinstance(lengths, list) or not all(
        re.fullmatch(r"[1-9]\d{0,17}(\.0)?", str(n)) for n in lengths
    ):
        return []
    samples = []
    for repeat, length in enumerate(int(str(n).removesuffix(".0")) for n in lengths):
        prefill = {"prompt_tokens": prompt, "prefill_ns": length}
        decode = {"output_tokens": output, "decode_tokens": output, "decode_ns": length}
        when = {"launch": 0, "repeat": repeat, "warmup": False, "start_ns": 0, "end_ns": length}
        samples.append(Sample.model_validate(when | (prefill if prompt else decode)))
    return samples


def _check_rate(row: Row, mean: float, tokens: int, rates: list[float]) -> None:
    """Raise ValueError if a row's rate contradicts its times.

    avg_ts is a mean of rates, so one stalled repeat puts it far above the rate that avg_ns gives.
    """
    length = row.count("avg_ns")
    spread = 0.0
    if rates:
        source = "samples_ns"
        implied = fmean(rates)
    elif length:
        source = "avg_ns"
        implied = tokens * SECOND / length
        # The rates differ by cov(time, rate) / avg_ns, which the standard deviations bound.
        spread = (row.count("stddev_ns") or 0) * (row.number("stddev_ts") or 0) / length
    else:
        return
    if not implied / _MAX_RATE_FACTOR < mean < implied * _MAX_RATE_FACTOR + max(0, spread):
        raise ValueError(f"avg_ts is {mean:g}, but {source} gives {implied:g}")


def _summary(name: str, mean: float, stdev: float | None = None) -> Metric:
    kind = {"unit": METRICS[name].unit, "clock": "engine", "interval_over": "repeats"}
    summary = {"mean": mean, "stdev": stdev, "cv": stdev and stdev / mean}
    unknown = dict.fromkeys(("n", "median", "min", "max", "ci95"))
    return Metric.model_validate(kind | summary | unknown)


def _llama_bench_work(row: Row) -> _Work:
    # In ik_llama.cpp's JSON, only `test` tells -gp from -pg.
    sized = Row(row.place, row.values | sizes_in_name(str(row.values.get("test", ""))))
    prompt, output, depth = (sized.count(key) or 0 for key in ("n_prompt", "n_gen", "n_depth"))
    if not prompt and not output:
        raise ValueError("it names neither n_prompt nor n_gen")
    workload = "generate" if prompt and output else "prefill" if prompt else "decode"
    work: dict[str, Any] = {"workload": workload, "depth": depth}
    work |= {"prompt_tokens": prompt or None, "output_tokens": output or None}
    if workload == "generate":
        return work, {}, []
    name = f"{workload}_tok_s"
    samples = _samples(row, prompt, output)
    mean = row.number("avg_ts")
    stdev = row.number("stddev_ts") or None  # llama-bench prints 0 for a single repeat.
    if not mean or mean < 0:
        return work, {}, samples
    rates = [(prompt or output) * SECOND / sample.end_ns for sample in samples]
    _check_rate(row, mean, prompt or output, rates)
    metric = summarize(name, "engine", [[[rate] for rate in rates]]) if rates else None
    return work, {name: metric or _summary(name, mean, stdev)}, samples


def _rate_agrees(row: Row, phase: str, tokens: int) -> bool:
    """Tell whether a phase's rate and time agree with this many tokens, allowing for rounding."""
    rate = row.number(f"speed_{phase}")
    seconds = row.number(f"t_{phase}")
    if not rate or seconds is None:
        return True
    return abs(rate * seconds - tokens) <= 0.02 * tokens + 2 * _ROUNDING * (rate + 10 * seconds)


def _phase_metrics(row: Row, phase: str, tokens: int) -> dict[str, Metric]:
    rate = row.number(f"speed_{phase}")
    name = "prefill_tok_s" if phase == "pp" else "decode_tok_s"
    if not tokens or not rate or rate < 0:
        return {}
    if not _rate_agrees(row, phase, tokens):
        seconds = row.values[f"t_{phase}"]
        raise ValueError(f"S_{phase.upper()} is {rate:g}, but {tokens} tokens took {seconds} s")
    return {name: _summary(name, rate)}


def _batched_bench_work(row: Row) -> _Work:
    prompt, output, sequences = (row.count(key) or 0 for key in ("pp", "tg", "pl"))
    # With -pps the prompt is computed once, which its time shows if the log is missing.
    is_shared = sequences > 1 and (
        str(row.values.get("is_pp_shared")).lower() in ON
        or not _rate_agrees(row, "pp", sequences * prompt)
    )
    work = {
        "workload": "batch",
        "prompt_tokens": prompt or None,
        "output_tokens": output or None,
        "batch_size": sequences,
        "shared_prefix_tokens": prompt if is_shared else None,
    }
    prefill = _phase_metrics(row, "pp", prompt if is_shared else sequences * prompt)
    return work, prefill | _phase_metrics(row, "tg", sequences * output), []


def _sweep_bench_works(row: Row) -> list[_Work]:
    """Return the row's prefill and its decode, which both start with N_KV tokens of context."""
    prompt, output, depth = (row.count(key) for key in ("pp", "tg", "n_kv"))
    if not prompt or not output or depth is None:
        raise ValueError("it lacks PP, TG or N_KV")
    prefill = {"workload": "prefill", "prompt_tokens": prompt, "depth": depth}
    if threads := row.count("n_threads_batch"):
        prefill["threads"] = threads
    decode = {"workload": "decode", "output_tokens": output, "depth": depth}
    return [
        (prefill, _phase_metrics(row, "pp", prompt), []),
        (decode, _phase_metrics(row, "tg", output), []),
    ]


def _device(row: Row, hardware: str | None) -> str:
    """Return "cpu" or "gpu", or "server" if nothing shows which of them the row ran on."""
    # With --device none, a GPU build runs on the CPU: see pull request 10497 of llama.cpp.
    has_none = row.text("devices", "dev").lower() == "none"
    if has_none or 0 in (row.count("n_gpu_layers"), row.count("offloaded")):
        return "cpu"
    if row.backend:
        return "gpu" if row.gpu_backends else "cpu"
    # The tools print n_gpu_layers even where they were built for no GPU.
    if name := row.text("gpu_info") or (row.banner[0].title if row.banner else hardware):
        return "cpu" if name.upper().startswith("CPU") else "gpu"
    return "gpu" if "offloaded" in row.values else "server"


def _flash_attention(row: Row) -> bool | str | None:
    if "flash_attn" in row.values:
        return _ATTENTION.get(str(row.values["flash_attn"]).lower(), "auto")
    if "gpu_blas" in row.values:
        return False  # Only the builds from before flash attention have this field.
    # A table has no column for a setting that was left at its default.
    is_recent = row.is_rounded and (row.count("build_number") or 0) >= _FIRST_AUTO_ATTENTION_BUILD
    return "auto" if is_recent else None


def _settings_as_params(row: Row, hardware: str | None) -> dict[str, Any]:
    """Return the row's settings under the names of benchlock's parameters."""
    layers = row.count("n_gpu_layers") or 0
    device = _device(row, hardware)
    # People write 99 for all layers, and -1 leaves the number to llama.cpp.
    gpu_layers = "all" if layers >= 99 else layers if layers > 0 else None
    caches = (key for key in ("type_k", "type_v") if key not in row.unlisted_cache_types)
    return {
        "device": device,
        "gpu_layers": {"cpu": 0, "gpu": gpu_layers}.get(device),
        "flash_attention": _flash_attention(row),
        "threads": row.count("n_threads"),
        "ubatch": row.count("n_ubatch"),
    } | {f"cache_{key}": row.text(key).lower() for key in caches if row.text(key)}


def tests_of(row: Row, model: str, hardware: str | None) -> list[Test]:
    """Return the tests in a row, or raise ValueError if its values are impossible."""
    if "avg_ts" in row.values:
        works = [_llama_bench_work(row)]
    else:
        works = [_batched_bench_work(row)] if "pl" in row.values else _sweep_bench_works(row)
    shared = {"engine": row.engine_name, "model": model, "format": "gguf"}
    protocol = {"launches": 1, "warmup": 0, "probe": False}
    values: dict[str, Any] = shared | protocol | _settings_as_params(row, hardware)
    return [
        Test(row, Params(**values | work, repeats=len(samples) or 1), metrics, samples)
        for work, metrics, samples in works
    ]


def cell_of(test: Test, args: list[str], number: int) -> Cell:
    row = test.row
    params = test.params.model_copy(update={"args": args})
    outcome: dict[str, Any] = {"status": "ok"}
    if params.workload == "generate":
        reason = "the row has one rate for prompt and output together, which benchlock does not use"
        outcome = {"status": "skipped", "reason": reason}
    elif not test.metrics:
        outcome = {"status": "failed", "reason": "llama-bench gave no rate"}
    # The metrics are computed again from the stored row, where `test` would override its sizes.
    has_test = sizes_in_name(str(row.remarks.get("test")))
    remarks = {f"{k}'" if k == "test" and has_test else k: v for k, v in row.remarks.items()}
    file = {"model_filename": row.file_name} if row.file_name else {}
    return Cell(
        id=f"{matrix.cell_id(params)}-{number}",
        params=params,
        checks=[_UNVERIFIED],
        samples=test.samples,
        metrics=test.metrics,
        unknown={},
        imported=Imported(look=row.look, backend=row.backend, row=remarks | row.values | file),
        **outcome,
    )


def with_metrics_of_row(cell: Cell) -> Cell:
    """Return an imported cell with the metrics that its stored row gives."""
    metrics = {}
    with suppress(ValueError):
        for test in tests_of(Row("", cell.imported.row), "model", None) if cell.imported else ():
            if test.params.workload == cell.params.workload:
                metrics = test.metrics
    return cell.model_copy(update={"metrics": metrics})


def _words(values: dict[str, Any]) -> _Words:
    return {key: str(value) for key, value in values.items() if value not in (None, "")}


def _varying_keys(described: Iterable[_Words], groups: Iterable[Hashable]) -> set[str]:
    """Return the keys in which any two rows of one group differ."""
    first: dict[Hashable, _Words] = {}
    keys: set[str] = set()
    for words, group in zip(described, groups, strict=True):
        keys |= {key for key, _ in words.items() ^ first.setdefault(group, words).items()}
    return keys


def _other_settings(rows: Sequence[Row]) -> list[_Words]:
    """Return each row's unusual settings among those that benchlock has no key for."""
    seen = defaultdict(set)
    for row in rows:
        for key in row.values.keys() - _KNOWN_FIELDS:
            seen[key].add(str(row.values[key]))
    varying = {key for key, texts in seen.items() if len(texts) > 1 and not _MEASURED.search(key)}

    def is_unusual(row: Row, key: str, value: str) -> bool:
        if key in _KNOWN_FIELDS:
            return key.startswith("type_") and key in row.unlisted_cache_types
        if key == "n_threads_batch":
            return value != str(row.values.get("n_threads"))
        if row.is_rounded:
            return not _MEASURED.search(key)
        return key in varying or (key in _USUAL_VALUES and value.lower() not in _USUAL_VALUES[key])

    return [{k: v for k, v in _words(row.values).items() if is_unusual(row, k, v)} for row in rows]


def _remarks(row: Row) -> _Words:
    return {
        key: value[:EXCERPT]
        for key, value in _words(row.remarks).items()
        if not _MEASURED.search(key) and not (row.is_rounded and _FIGURE.fullmatch(value))
    }


def _join_unshared(lists: Sequence[Sequence[str]], separator: str) -> list[str]:
    """Join each list of parts, leaving out the parts that all of the lists have."""
    shared = set.intersection(*map(set, filter(None, lists))) if any(lists) else set()
    return [separator.join(part for part in parts if part not in shared) for parts in lists]


def _fallback_differences(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Return every row's value of each other field that may tell rows apart, the best first."""
    paths = (PureWindowsPath(str(row.values.get("model_filename") or "")) for row in rows)
    commands = (re.split(r" +(?=-|\S*-bench)", row.captions.get("command", "")) for row in rows)
    stated = ("gpu_info", "build_number", "n_gpu_layers", "model_size", "model_n_params", "params")
    return (
        {key: [row.values.get(key) for row in rows] for key in stated}
        | {"folder": _join_unshared([path.parts[:-1] for path in paths], "/")}
        | {key: [row.values.get(key) for row in rows] for key in _USUAL_VALUES}
        | {"heading": [row.captions.get("heading") for row in rows]}
        | {"command": _join_unshared([list(filter(None, words)) for words in commands], " ")}
        | {"table": [row.captions.get("table") for row in rows]}
    )


def distinguishing_args(rows: Sequence[Row], tests: Sequence[Hashable]) -> list[list[str]]:
    """Return the `args` that tell apart the rows whose `tests`, or parameters, are equal."""
    shown = _other_settings(rows)
    machines = [_words({"backend": r.backend, "cpu": r.values.get("cpu_info")}) for r in rows]
    mixed = {key for key in ("backend", "cpu") if len({m[key] for m in machines if key in m}) > 1}
    remarks = list(map(_remarks, rows))
    varying = _varying_keys(remarks, tests)
    for words, machine, remark in zip(shown, machines, remarks, strict=True):
        words |= {key: value for key, value in machine.items() if key in mixed}
        words |= {f"{k}'" if k in words else k: v for k, v in remark.items() if k in varying}
    for key, values in _fallback_differences(rows).items():
        if len(set(map(str, values))) > 1:
            described = [_words({key: value}) for value in values]
            if _varying_keys(described, zip(tests, map(str, shown), strict=True)):
                shown = [words | more for words, more in zip(shown, described, strict=True)]
    return [[f"{key}={value}" for key, value in sorted(words.items())] for words in shown]
