"""Expanding a manifest's benchmarks into cells, selecting among them and labelling them."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any

from benchlock.base import shipped
from benchlock.base.errors import BadInputError, nearest
from benchlock.base.files import sha256_of
from benchlock.base.limits import CELLS, LAUNCHES
from benchlock.base.spelling import fixed_word, spelling_of
from benchlock.manifest import prompt, quants
from benchlock.manifest.manifest import Benchmark, Manifest, as_list
from benchlock.manifest.overrides import parse_value
from benchlock.manifest.params import (
    DEFAULTS,
    OPTIONAL,
    PROTOCOL,
    SETTINGS,
    SPECULATION,
    Params,
    applies,
    context_for,
    lacked_by,
    longest_of,
    manner,
    short_name,
)
from benchlock.manifest.withheld import Withholder
from benchlock.manifest.workloads import DRAFT_KINDS, WORKLOADS

# Stein's two-stage interval keeps the first stage's t: 4.3 for three launches, and 2.8 for five.
FIRST_STAGE = 5
MAX_LAUNCHES = 30
# Real tasks are chats, whose answers end by themselves. Each task is sent once in a launch.
_TASK_DEFAULTS = {"chat": True, "ignore_eos": False, "output_tokens": 512, "repeats": 1}
# The reference for quality is computed with these settings, whatever the cell's are.
LOSSLESS = {"cache_type_k": "f16", "cache_type_v": "f16", "flash_attention": "auto", "args": []}
# These keys are part of a test's name, so they are never shown as KEY=VALUE.
_IN_NAME = """workload prompt_tokens output_tokens depth batch_size sequence_length prompt_sha256
    task ignore_eos concurrency rate chat start shared_prefix_tokens spread_percent turns
    turn_tokens pause_s prompt_cache gradient_checkpointing optimizer""".split()
# These keys mostly follow from others, and are shown only where nothing else tells cells apart.
_LAST_RESORT = (
    """context slots requests gpu_layers format draft_model draft_tokens prompt reference
    chunks""".split()
    + list(PROTOCOL)
)
_QUANT_NAME = re.compile(r"(.+?-)((UD-|i1-)?([IT]?Q\d\w*|B?F(16|32))|reference)")
_SHORT_KEYS = {key: row.label for key, row in SETTINGS.items() if row.label}


@dataclass(frozen=True)
class MachineDefaults:
    """The values that a cell takes from the machine or the command, unless it sets them."""

    device: str = "cpu"
    threads: int = 1
    min_measured_s: float = 0
    launches: int = 3


def expand(manifest: Manifest, machine: MachineDefaults) -> dict[str, Params]:
    """Return the cells by id, in the manifest's order. A cell that arises twice is kept once."""
    cells = {name: params for name, params, _ in _cells(manifest, machine)}
    if not cells:
        raise BadInputError(f"{manifest.name}: exclude leaves no test. Remove one of its tables.")
    return cells


def baselines(manifest: Manifest, machine: MachineDefaults) -> dict[str, str]:
    """Return the baseline engine of each cell that has one, by the cell's id."""
    if not any(benchmark.baseline for benchmark in manifest.benchmarks):
        return {}
    cells = _cells(manifest, machine)
    return {name: benchmark.baseline for name, _, benchmark in cells if benchmark.baseline}


def controls(manifest: Manifest, machine: MachineDefaults) -> set[str]:
    """Return the ids of the cells that an A/B expects to be unaffected."""
    return {name for name, _, benchmark in _cells(manifest, machine) if benchmark.control}


def cell_id(params: Params) -> str:
    values = params.used()
    if values["args"]:
        # A plain hash would let anyone test guesses of a secret among the arguments.
        values["args"] = Withholder().arguments("args", values["args"])
    return f"{values['workload']}-{sha256_of(values)[:10]}"


def _cells(manifest: Manifest, machine: MachineDefaults) -> Iterator[tuple[str, Params, Benchmark]]:
    for benchmark, axes in _matrices(manifest):
        for values in itertools.product(*axes.values()):
            chosen = dict(zip(axes, values, strict=True))
            if chosen.get("speculation") == "mtp" and len(DRAFT_KINDS & {*axes["speculation"]}) > 1:
                chosen.pop("draft_model", None)  # The draft model is for another kind in the list.
            params = Params.model_validate(_with_defaults(chosen, manifest, machine))
            if any(_matches(params, rule) for rule in benchmark.exclude):
                continue
            workloads = manifest.engines[params.engine].capabilities.workloads
            if params.reference and "quality" in workloads:
                # Scoring the reference against itself gives the noise floor.
                floor = params.model_copy(update=LOSSLESS | {"model": params.reference})
                yield cell_id(floor), floor, benchmark
            yield cell_id(params), params, benchmark


def _prompt_axes(
    manifest: Manifest, benchmark: Benchmark, workload: str
) -> Iterator[dict[str, list[Any]]]:
    """Yield the axes `prompt` and `task` for each set of tasks, since their kinds differ."""
    names = benchmark.prompts_for(workload)
    takes_tasks = applies("task", workload)
    wanted = benchmark.axes().get("task", []) if takes_tasks else []
    sets = [name for name in names if takes_tasks and manifest.prompts[name].tasks]
    known = [kind for name in sets for kind in manifest.prompts[name].tasks]
    for kind in wanted:
        if kind not in known:
            hint = nearest(kind, known) if known else 'Name a prompt that has a "dataset".'
            raise BadInputError(f'{manifest.name}: no prompt has the task "{kind}". {hint}')
    if not sets:
        yield {"prompt": names} if names else {}
        return
    for name in names:
        kinds = [kind for kind in manifest.prompts[name].tasks if kind in (wanted or [kind])]
        yield {"prompt": [name], "task": kinds if name in sets else [None]}


def _matrices(manifest: Manifest) -> list[tuple[Benchmark, dict[str, list[Any]]]]:
    """Return the axes of each workload of each benchmark, after checking the limit on cells."""
    matrices = []
    cells = 0
    launches = 0
    default_axes = {"engine": list(manifest.engines), "model": manifest.measured_models}
    for index, benchmark in enumerate(manifest.benchmarks):
        axes: dict[str, list[Any]] = default_axes | benchmark.axes()
        for workload in dict.fromkeys(axes["workload"]):
            used = {key: values for key, values in axes.items() if applies(key, workload)}
            # These axes vary fastest, so that one task's kinds of speculation are listed together.
            last = {key: used.pop(key) for key in SPECULATION if key in used}
            for prompts in _prompt_axes(manifest, benchmark, workload):
                matrices.append((benchmark, used | prompts | last | {"workload": [workload]}))
                count = math.prod(map(len, matrices[-1][1].values()))
                cells += count
                launches += count * max(axes.get("launches", [1]) + axes.get("max_launches", []))
        for what, total, limit in [("tests", cells, CELLS), ("launches", launches, LAUNCHES)]:
            if total > limit:
                raise BadInputError(
                    f"{manifest.name}, benchmarks[{index}]: {total:,} {what} is past the limit of "
                    f"{limit:,}. Shorten an axis."
                )
    return matrices


def _with_defaults(
    chosen: dict[str, Any], manifest: Manifest, machine: MachineDefaults
) -> dict[str, Any]:
    """Return all the parameters of one cell, from the values that its benchmark chooses."""
    engine = manifest.engines[chosen["engine"]]
    workload = chosen["workload"]
    # A server on this machine is expected to use its GPU. Nothing is assumed of any other.
    external = engine.external
    is_local = not external or (external == "loopback" and machine.device == "gpu")
    is_task = chosen.get("task") or chosen.keys() >= {"prompt", "speculation"}
    values: dict[str, Any] = DEFAULTS[workload] | {
        "format": manifest.models[chosen["model"]].given_as,
        "device": machine.device if is_local else "server",
        "threads": None if external else machine.threads,
        "min_measured_s": 0 if "repeats" in chosen else machine.min_measured_s,
        **(_TASK_DEFAULTS if is_task else {}),
        **chosen,
    }
    for key in lacked_by(engine.kind):
        values.pop(key, None)
    if values.get("ignore_eos"):
        values["ignore_eos"] = None  # This is the default, so it must give the same id.
    if "target_ci_percent" in chosen:
        limit = values.setdefault("max_launches", max(MAX_LAUNCHES, chosen.get("launches", 0)))
        values.setdefault("launches", min(limit, max(FIRST_STAGE, machine.launches)))
    values.setdefault("launches", machine.launches)
    if "gpu_layers" in values and values["device"] == "cpu":
        values["gpu_layers"] = 0
    elif values.get("gpu_layers") == 0:
        # The first point of a sweep over offloaded layers is a CPU figure, and is named so.
        values["device"] = "cpu"
    # A built-in manifest's `repeats` keeps a CPU run short, and on a GPU is only a minimum. Cold
    # starts are not lengthened, since the loading between them rules out an energy figure.
    is_built_in = manifest.name in _built_in_names()
    if is_built_in and values["device"] == "gpu" and values.get("start") != "cold":
        values["min_measured_s"] = chosen.get("min_measured_s", machine.min_measured_s)
    values |= WORKLOADS[workload].complete(
        values, engine.capabilities, engine.times_itself(workload)
    )
    prompt_tokens, output_tokens = longest_of(values)
    if values.get("prompt"):
        from_prompt, prompt_tokens = prompt.derive_params(
            manifest.prompts[values["prompt"]], values, chosen
        )
        values |= from_prompt
    if "reference" in values and not values["reference"]:
        values["reference"] = quants.reference_of(manifest, chosen["model"])
    if "slots" in values and not values.get("context"):
        values["context"] = context_for(prompt_tokens, output_tokens)
    return values


@cache
def _built_in_names() -> set[str]:
    return {path.stem for path in shipped.MANIFESTS.glob("*.toml")}


def _matches(params: Params, rule: dict[str, Any]) -> bool:
    cell = params.used()
    return all(
        key in cell and cell[key] in ([wanted] if key == "args" else as_list(wanted))
        for key, wanted in rule.items()
    )


def select(cells: dict[str, Params], filters: Sequence[str]) -> dict[str, Params]:
    """Return the cells that pass every `--only KEY=VALUE[,VALUE]`."""
    for text in filters:
        key, equals, listed = text.partition("=")
        key = fixed_word(key, Params.model_fields)
        if not equals:
            raise BadInputError(f"--only {text}: expected KEY=VALUE, such as workload=decode.")
        if key not in Params.model_fields:
            hint = nearest(key, Params.model_fields)
            raise BadInputError(f'--only {text}: unknown key "{key}". {hint}')
        present = [getattr(params, key) for params in cells.values()]
        wanted = []
        _, place = spelling_of(Benchmark).at(("exclude", "0", key))
        for typed in map(str.strip, listed.split(",")):
            word = place.clean(place.lowered(typed))
            if word not in present and parse_value(word) not in present:
                known = {str(v).lower() if isinstance(v, bool) else str(v) for v in present}
                hint = nearest(word, known - {"None"})
                raise BadInputError(f'--only {text}: no test has {key} "{word}". {hint}')
            wanted += [word, parse_value(word)]
        cells = {name: params for name, params in cells.items() if getattr(params, key) in wanted}
    return cells


def labels_of(cells: Sequence[Params]) -> tuple[list[str], list[list[str]]]:
    """Return the column titles and a row of labels for each cell.

    The engine and the model have a column only where the cells differ in them.
    """
    values = _distinct_values(cells)
    varying = [key for key in values if len(values[key]) > 1]
    columns = [key for key in ("engine", "model") if key in varying]
    extra = [key for key in varying if key not in columns + _LAST_RESORT]
    if values["gpu_layers"] - {0, "all"} and "gpu_layers" in varying:
        extra.append("gpu_layers")

    tests = [" ".join([short_name(params), *manner(params)]) for params in cells]
    stem = _common_stem(list(map(str, values["model"])))
    # A default is shown only where another cell of the same test has a different value.
    unusual = {
        (test, key)
        for key in extra
        for test, params in zip(tests, cells, strict=True)
        if key not in SETTINGS or getattr(params, key) != SETTINGS[key].default
    }

    def row(test: str, params: Params) -> list[str]:
        names = {"engine": params.engine, "model": params.model.removeprefix(stem)}
        keys = [key for key in extra if (test, key) in unusual or key in _LAST_RESORT]
        return [*map(names.__getitem__, columns), " ".join([test, *_setting_words(params, keys)])]

    labels = list(map(row, tests, cells))
    for key in (name for name in _LAST_RESORT if name in varying and name not in extra):
        if (distinct := len(set(map(tuple, labels)))) == len(cells):
            break
        extra.append(key)
        longer = list(map(row, tests, cells))
        if len(set(map(tuple, longer))) > distinct:
            labels = longer
        else:
            extra.pop()
    return [*columns, "test"], labels


def _common_stem(models: Sequence[str]) -> str:
    """Return the prefix that the models' names share, if they come from one list of quants."""
    stems = {match and match[1] for match in map(_QUANT_NAME.fullmatch, models)}
    return (stems.pop() or "") if len(stems) == 1 else ""


def _distinct_values(cells: Sequence[Params]) -> dict[str, set[object]]:
    """Return the values that the cells have for each key that is not part of a test's name."""
    keys = [key for key in Params.model_fields if key not in (*_IN_NAME, "args")]
    # Most cells agree in all of these keys, so removing equal rows first saves time.
    rows = set(map(itemgetter(*keys), map(vars, cells)))
    values = {key: {row[index] for row in rows} - {None} for index, key in enumerate(keys)}
    # For an optional setting, leaving it to the engine counts as a value.
    for key in OPTIONAL:
        values[key] = {row[keys.index(key)] for row in rows}
    return values | {"args": {tuple(params.args) for params in cells}}


def _setting_words(params: Params, keys: list[str]) -> Iterator[str]:
    for key in keys:
        value = getattr(params, key)
        if isinstance(value, list):
            yield from value
        elif key == "speculation" and value:
            yield "plain" if value == "none" else value
        elif key in ("device", "arrival") and value:
            yield str(value)
        elif value is not None:
            text = ("on" if value else "off") if isinstance(value, bool) else value
            yield f"{_SHORT_KEYS.get(key, key)}={text}"
