"""From a manifest's benchmarks to its cells."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchlock.spec.errors import BadInputError, nearest
from benchlock.spec.files import sha256_of
from benchlock.spec.manifest import Benchmark, Manifest, as_list
from benchlock.spec.overrides import parse_value
from benchlock.spec.params import DEFAULTS, Params, applies

MAX_CELLS = 100_000
# llama.cpp and Ollama round a context up to a multiple of this.
CONTEXT_STEP = 256


@dataclass(frozen=True)
class MachineDefaults:
    device: str = "cpu"
    threads: int = 1
    min_measured_s: float = 0


def expand(manifest: Manifest, machine: MachineDefaults) -> dict[str, Params]:
    """The cells by id, in the manifest's order. A cell that arises twice is kept once."""
    cells: dict[str, Params] = {}
    for index, benchmark in enumerate(manifest.benchmarks):
        for values in _combinations(manifest, benchmark, index):
            params = Params.model_validate(_resolved(values, manifest, machine))
            resolved = params.model_dump()
            if not any(_matches(resolved, rule) for rule in benchmark.exclude):
                cells[f"{params.workload}-{sha256_of(resolved)[:10]}"] = params
    if not cells:
        raise BadInputError(f"{manifest.name}: exclude leaves no cell. Remove one of its tables.")
    return cells


def _combinations(manifest: Manifest, benchmark: Benchmark, index: int) -> Iterator[dict[str, Any]]:
    axes = {"engine": list(manifest.engines), "model": list(manifest.models)} | benchmark.axes()
    count = math.prod(map(len, axes.values()))
    if count > MAX_CELLS:
        raise BadInputError(
            f"{manifest.name}, benchmarks[{index}]: {count:,} cells is past the limit of "
            f"{MAX_CELLS:,}. Shorten an axis."
        )
    for workload in axes.pop("workload"):
        used = {key: values for key, values in axes.items() if applies(key, workload)}
        for values in itertools.product(*used.values()):
            yield {"workload": workload, **dict(zip(used, values, strict=True))}


def _resolved(
    given: dict[str, Any], manifest: Manifest, machine: MachineDefaults
) -> dict[str, Any]:
    values: dict[str, Any] = DEFAULTS[given["workload"]] | {
        "format": manifest.models[given["model"]].format,
        "device": machine.device,
        "threads": machine.threads,
        "min_measured_s": 0 if "repeats" in given else machine.min_measured_s,
        **given,
    }
    if "gpu_layers" in values and values["device"] == "cpu":
        values["gpu_layers"] = 0
    elif values.get("gpu_layers") == 0:
        # The first point of a sweep over offloaded layers is a CPU figure, and is named so.
        values["device"] = "cpu"
    if "context" in values and values["context"] is None:
        # A tenth to spare, since a prompt's length is only near to what was asked.
        needed = 1.1 * values["prompt_tokens"] + values["output_tokens"] + 16
        values["context"] = math.ceil(needed / CONTEXT_STEP) * CONTEXT_STEP
    return values


def _matches(cell: dict[str, Any], rule: dict[str, Any]) -> bool:
    return all(
        key in cell and cell[key] in ([wanted] if key == "args" else as_list(wanted))
        for key, wanted in rule.items()
    )


def select(cells: dict[str, Params], filters: Sequence[str]) -> dict[str, Params]:
    """The cells that pass every `--only KEY=VALUE[,VALUE]`."""
    for text in filters:
        key, equals, listed = text.partition("=")
        if not equals:
            raise BadInputError(f"--only {text}: expected KEY=VALUE, such as workload=decode.")
        if key not in Params.model_fields:
            hint = nearest(key, Params.model_fields)
            raise BadInputError(f'--only {text}: unknown key "{key}". {hint}')
        present = [getattr(params, key) for params in cells.values()]
        wanted = []
        for word in map(str.strip, listed.split(",")):
            if word not in present and parse_value(word) not in present:
                known = {str(v).lower() if isinstance(v, bool) else str(v) for v in present}
                hint = nearest(word, known - {"None"})
                raise BadInputError(f'--only {text}: no cell has {key} "{word}". {hint}')
            wanted += [word, parse_value(word)]
        cells = {name: params for name, params in cells.items() if getattr(params, key) in wanted}
    return cells
