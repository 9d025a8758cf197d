"""The `args` of imported cells, which hold what else tells a file's rows apart."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import PureWindowsPath
from typing import Any

from benchlock.bundle.importers.fields import OFF, backend, unlisted_cache_types
from benchlock.bundle.importers.rows import EXCERPT, Row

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
