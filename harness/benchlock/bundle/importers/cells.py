"""The conversion of an imported row to cells, with their metrics."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from statistics import fmean
from typing import Any

from benchlock.analysis.stats.statistics import summarize
from benchlock.base.units import SECOND
from benchlock.bundle.importers.rows import (
    EXCERPT,
    OFF,
    ON,
    Row,
    backend,
    count,
    engine_name,
    file_name,
    look_of,
    number,
    settings,
    sizes_of,
    unlisted_cache_types,
)
from benchlock.manifest import matrix
from benchlock.manifest.params import Params
from benchlock.records.metric import METRICS, Metric
from benchlock.records.result import Cell, Check, Imported
from benchlock.records.samples import Sample

# A rate that differs from the row's own times by this factor was altered, as spreadsheets do.
MAX_RATE_FACTOR = 5
# batched-bench and sweep-bench round their times to this, and their rates to ten times as much.
_ROUNDING = 0.0005
UNVERIFIED = Check(
    name="verified", outcome="unknown", detail="imported, so none of benchlock's checks was made"
)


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
    length = count(row, "avg_ns")
    spread = 0.0
    if rates:
        source = "samples_ns"
        implied = fmean(rates)
    elif length:
        source = "avg_ns"
        implied = tokens * SECOND / length
        # The gap is the covariance of time and rate over avg_ns, and their spreads bound that.
        spread = (count(row, "stddev_ns") or 0) * (number(row, "stddev_ts") or 0) / length
    else:
        return
    if not implied / MAX_RATE_FACTOR < mean < implied * MAX_RATE_FACTOR + max(0, spread):
        raise ValueError(f"avg_ts is {mean:g}, but {source} gives {implied:g}")


def _metric(row: Row, name: str, tokens: int, samples: list[Sample]) -> Metric | None:
    mean = number(row, "avg_ts")
    stdev = number(row, "stddev_ts") or None  # llama-bench prints 0 for a single repeat.
    if not mean or mean < 0:
        return None
    rates = [tokens * SECOND / sample.end_ns for sample in samples]
    _check_rate(row, mean, tokens, rates)
    if rates:
        return summarize(name, "engine", [[[rate] for rate in rates]])
    return _summary(name, mean, stdev)


def _summary(name: str, mean: float, stdev: float | None = None) -> Metric:
    kind = {"unit": METRICS[name].unit, "clock": "engine", "interval_over": "repeats"}
    summary = {"mean": mean, "stdev": stdev, "cv": stdev and stdev / mean}
    unknown = dict.fromkeys(("n", "median", "min", "max", "ci95"))
    return Metric.model_validate(kind | summary | unknown)


@dataclass(frozen=True)
class Test:
    """One measurement of a row. A row of sweep-bench holds two, and any other row holds one."""

    row: Row
    params: Params
    metrics: dict[str, Metric]
    samples: list[Sample]


_Work = tuple[dict[str, Any], dict[str, Metric], list[Sample]]


def _of_llama_bench(row: Row) -> _Work:
    # In ik_llama.cpp's JSON, only `test` tells -gp from -pg.
    sized = Row(row.place, row.values | sizes_of(str(row.values.get("test", ""))))
    prompt, output, depth = (count(sized, key) or 0 for key in ("n_prompt", "n_gen", "n_depth"))
    if not prompt and not output:
        raise ValueError("it names neither n_prompt nor n_gen")
    workload = "generate" if prompt and output else "prefill" if prompt else "decode"
    work = {"workload": workload, "depth": depth}
    sizes = {"prompt_tokens": prompt or None, "output_tokens": output or None}
    if workload == "generate":
        return work | sizes, {}, []
    name = f"{workload}_tok_s"
    samples = _samples(row, prompt, output)
    metric = _metric(row, name, prompt or output, samples)
    return work | sizes, {name: metric} if metric else {}, samples


def _rate_agrees(row: Row, phase: str, tokens: int) -> bool:
    """Tell whether a phase's rate and time agree with this many tokens, allowing for rounding."""
    rate = number(row, f"speed_{phase}")
    seconds = number(row, f"t_{phase}")
    if not rate or seconds is None:
        return True
    return abs(rate * seconds - tokens) <= 0.02 * tokens + 2 * _ROUNDING * (rate + 10 * seconds)


def _phase(row: Row, phase: str, tokens: int) -> dict[str, Metric]:
    rate = number(row, f"speed_{phase}")
    name = "prefill_tok_s" if phase == "pp" else "decode_tok_s"
    if not tokens or not rate or rate < 0:
        return {}
    if not _rate_agrees(row, phase, tokens):
        seconds = row.values[f"t_{phase}"]
        raise ValueError(f"S_{phase.upper()} is {rate:g}, but {tokens} tokens took {seconds} s")
    return {name: _summary(name, rate)}


def _of_batched_bench(row: Row) -> _Work:
    prompt, output, sequences = (count(row, key) or 0 for key in ("pp", "tg", "pl"))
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
    prefill = _phase(row, "pp", prompt if is_shared else sequences * prompt)
    return work, prefill | _phase(row, "tg", sequences * output), []


def _of_sweep_bench(row: Row) -> list[_Work]:
    """Return the row's prefill and its decode, which both start with N_KV tokens of context."""
    prompt, output, depth = (count(row, key) for key in ("pp", "tg", "n_kv"))
    if not prompt or not output or depth is None:
        raise ValueError("it lacks PP, TG or N_KV")
    prefill = {"workload": "prefill", "prompt_tokens": prompt, "depth": depth}
    if threads := count(row, "n_threads_batch"):
        prefill["threads"] = threads
    decode = {"workload": "decode", "output_tokens": output, "depth": depth}
    return [(prefill, _phase(row, "pp", prompt), []), (decode, _phase(row, "tg", output), [])]


def tests_of(row: Row, model: str, hardware: str | None) -> list[Test]:
    """Return the tests in a row, or raise ValueError if its values are impossible."""
    if "avg_ts" in row.values:
        works = [_of_llama_bench(row)]
    else:
        works = [_of_batched_bench(row)] if "pl" in row.values else _of_sweep_bench(row)
    shared = {"engine": engine_name(row), "model": model, "format": "gguf"}
    protocol = {"launches": 1, "warmup": 0, "probe": False}
    values: dict[str, Any] = shared | protocol | settings(row, hardware)
    return [
        Test(row, Params(**values | work, repeats=len(samples) or 1), metrics, samples)
        for work, metrics, samples in works
    ]


def cell_of(test: Test, args: list[str], place: int) -> Cell:
    row = test.row
    params = test.params.model_copy(update={"args": args})
    outcome: dict[str, Any] = {"status": "ok"}
    if params.workload == "generate":
        reason = "the row has one rate for prompt and output together, which benchlock does not use"
        outcome = {"status": "skipped", "reason": reason}
    elif not test.metrics:
        outcome = {"status": "failed", "reason": "llama-bench gave no rate"}
    kept = row.remarks | row.values | ({"model_filename": name} if (name := file_name(row)) else {})
    return Cell(
        id=f"{matrix.cell_id(params)}-{place}",
        params=params,
        checks=[UNVERIFIED],
        samples=test.samples,
        metrics=test.metrics,
        unknown={},
        imported=Imported(look=look_of(row), backend=backend(row), row=kept),
        **outcome,
    )


# Any field that is not among these is a setting that benchlock has no key for.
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
Words = dict[str, str]


def _words(values: dict[str, Any]) -> Words:
    return {key: str(value) for key, value in values.items() if value not in (None, "")}


def _varying(described: Iterable[Words], groups: Iterable[Hashable]) -> set[str]:
    """Return the keys in which any two rows of one group differ."""
    first: dict[Hashable, Words] = {}
    keys: set[str] = set()
    for words, group in zip(described, groups, strict=True):
        keys |= {key for key, _ in words.items() ^ first.setdefault(group, words).items()}
    return keys


def _settings(rows: Sequence[Row]) -> list[Words]:
    """Return each row's settings that benchlock has no key for, where they are not the usual."""
    seen = defaultdict(set)
    for row in rows:
        for key in row.values.keys() - _KNOWN_FIELDS:
            seen[key].add(str(row.values[key]))
    varying = {key for key, texts in seen.items() if len(texts) > 1 and not _MEASURED.search(key)}

    def is_telling(row: Row, key: str, value: str) -> bool:
        if key in _KNOWN_FIELDS:
            return key.startswith("type_") and key in unlisted_cache_types(row)
        if key == "n_threads_batch":
            return value != str(row.values.get("n_threads"))
        if row.is_rounded:
            return not _MEASURED.search(key)
        return key in varying or (key in _USUAL_VALUES and value.lower() not in _USUAL_VALUES[key])

    return [{k: v for k, v in _words(row.values).items() if is_telling(row, k, v)} for row in rows]


def _remarks(row: Row) -> Words:
    return {
        key: value[:EXCERPT]
        for key, value in _words(row.remarks).items()
        if not _MEASURED.search(key) and not (row.is_rounded and _FIGURE.fullmatch(value))
    }


def _unshared(lists: Sequence[Sequence[str]], separator: str) -> list[str]:
    """Join each list of parts, leaving out the parts that all of the lists have."""
    shared = set.intersection(*map(set, filter(None, lists))) if any(lists) else set()
    return [separator.join(part for part in parts if part not in shared) for parts in lists]


def _last_resorts(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Return what else could tell the rows apart, as each row's value by key, best key first."""
    paths = (PureWindowsPath(str(row.values.get("model_filename") or "")) for row in rows)
    commands = (re.split(r" +(?=-|\S*-bench)", row.captions.get("command", "")) for row in rows)
    stated = ("gpu_info", "build_number", "n_gpu_layers", "model_size", "model_n_params", "params")
    return (
        {key: [row.values.get(key) for row in rows] for key in stated}
        | {"folder": _unshared([path.parts[:-1] for path in paths], "/")}
        | {key: [row.values.get(key) for row in rows] for key in _USUAL_VALUES}
        | {"heading": [row.captions.get("heading") for row in rows]}
        | {"command": _unshared([list(filter(None, words)) for words in commands], " ")}
        | {"table": [row.captions.get("table") for row in rows]}
    )


def arguments(rows: Sequence[Row], tests: Sequence[Hashable]) -> list[list[str]]:
    """Return each row's `args`. `tests` are equal for rows that agree in benchlock's keys."""
    shown = _settings(rows)
    machines = [_words({"backend": backend(r), "cpu": r.values.get("cpu_info")}) for r in rows]
    mixed = {key for key in ("backend", "cpu") if len({m[key] for m in machines if key in m}) > 1}
    remarks = list(map(_remarks, rows))
    telling = _varying(remarks, tests)
    for words, machine, remark in zip(shown, machines, remarks, strict=True):
        words |= {key: value for key, value in machine.items() if key in mixed}
        words |= {f"{k}'" if k in words else k: v for k, v in remark.items() if k in telling}
    for key, values in _last_resorts(rows).items():
        if len(set(map(str, values))) > 1:
            described = [_words({key: value}) for value in values]
            if _varying(described, zip(tests, map(str, shown), strict=True)):
                shown = [words | more for words, more in zip(shown, described, strict=True)]
    return [[f"{key}={value}" for key, value in sorted(words.items())] for words in shown]
