"""Chooses the test and the candidate settings of `tune`, and makes each round's experiment."""

import itertools
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from benchlock.base.errors import BadInputError, nearest
from benchlock.base.spelling import fixed_word
from benchlock.base.units import MIB
from benchlock.hardware.target import Target
from benchlock.manifest import datasets, matrix
from benchlock.manifest.engine import Engine
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.model_source import Lock
from benchlock.manifest.params import (
    DEFAULTS,
    PROTOCOL,
    SETTINGS,
    Params,
    applies,
    context_tokens,
    describe,
    work_of,
)
from benchlock.manifest.prompt import SAMPLE
from benchlock.manifest.workloads import DRAFT_TOKENS, WORKLOADS
from benchlock.records.comparison import StoredSide
from benchlock.records.weights import Shape
from benchlock.run import refusals
from benchlock.run.design import Design
from benchlock.run.experiment import Experiment, defaults_for
from benchlock.run.pairing import Side, paired, with_launches
from benchlock.run.request import Request
from benchlock.run.study import Rounds, first_test
from benchlock.speed import estimates
from benchlock.studies.tune.strategy import (
    Settings,
    TuneQuestion,
    TuneRound,
    TuneStudy,
    is_lossy,
    params_of,
)

log = logging.getLogger(__name__)
_GOALS = {"decode": "decode_tok_s", "prefill": "prefill_tok_s", "request": "output_tok_s"}
# For a request of one length, the shortest time is the highest rate.
_LATENCY_GOALS = {"e2e_ms": "output_tok_s", "ttft_ms": "prefill_tok_s", "itl_ms": "decode_tok_s"}
_TUNABLE = (*(key for key in SETTINGS if key != "context"), "device", "draft_model", "args")
_SCREENING_REPEATS = 2
_UBATCHES = (128, 256, 512, 1024, 2048)
# The layers are tried in about this many steps, however large the model is.
_LAYER_STEPS = 24
# A card with this much more than the weights and the cache surely holds all layers.
_MEMORY_MARGIN = 1.25
_COMPUTE_BYTES = 1024 * MIB
Axis = list[Settings]
"""The alternatives for one setting, or for several that change together."""


def _axis(key: str, values: Collection[object]) -> Axis:
    return [{key: value} for value in values]


def _is_tight(params: Params, target: Target, shape: Shape) -> bool:
    """Return whether the GPUs may be too small for all of the model's layers."""
    memory = sum(gpu.usable_mib or 0 for gpu in target.hardware.gpus) * MIB
    needed = shape.tensor_bytes + 4 * shape.kv_values * context_tokens(params)
    return params.device == "gpu" and _MEMORY_MARGIN * needed + _COMPUTE_BYTES > memory > 0


def _axes(params: Params, target: Target, shape: Shape | None, lossy: bool) -> Iterator[Axis]:
    """Yield the values that are worth trying for each setting, or group of settings."""
    is_tight = bool(shape and _is_tight(params, target, shape))
    cores = target.machine.threads
    threads = {max(1, cores // 2), cores}
    if is_tight or params.device != "gpu":
        hardware_threads = target.machine.host.threads or cores
        threads |= {max(1, cores // 4), max(1, cores * 3 // 4), hardware_threads}
    yield _axis("threads", sorted(threads))
    # A micro-batch that is longer than the prompt only takes memory.
    prompt = params.prompt_tokens or (params.context if params.prompt else 0) or _UBATCHES[2]
    yield _axis("ubatch", [size for size in _UBATCHES if size < 2 * prompt] or _UBATCHES[:1])
    if prompt > _UBATCHES[-1]:
        yield _axis("logical_batch", (_UBATCHES[-1], 4 * _UBATCHES[-1]))
    yield _axis("flash_attention", (False, True))
    if lossy:
        yield [{"cache_type_k": name, "cache_type_v": name} for name in ("f16", "q8_0", "q4_0")]
    if params.task:
        ngram = {"speculation": "ngram", "draft_tokens": DRAFT_TOKENS["ngram"]}
        yield [{"speculation": "none", "draft_tokens": None}, ngram]
    if shape and is_tight:
        steps = range(shape.layers, 0, -max(1, round(shape.layers / _LAYER_STEPS)))
        # In a mixture of experts, the experts are the cheapest part to leave on the CPU.
        if shape.expert_bytes:
            yield [{"gpu_layers": "all", "cpu_moe_layers": layers} for layers in (0, *steps)]
            # Unmapped weights are pinned, and reach the GPU faster (llama.cpp#27742).
            yield _axis("mmap", (True, False))
        yield _axis("gpu_layers", ("all", *steps))


def default_candidates(
    params: Params,
    engine: Engine,
    fixed: Collection[str],
    target: Target,
    shape: Shape | None,
    lossy: bool,
) -> list[Settings]:
    """Return every combination of the settings that reach this engine and that are not fixed."""

    def is_free(key: str) -> bool:
        row = SETTINGS[key]
        is_passed = isinstance(row.spelling(engine.kind), str) or key in engine.placeholders
        is_passed &= not engine.external or row.reaches_external(engine.kind)
        return is_passed and key not in fixed and applies(key, params.workload)

    axes = []
    taken = set[str]()
    for axis in _axes(params, target, shape, lossy):
        if len(axis) > 1 and all(map(is_free, axis[0])) and taken.isdisjoint(axis[0]):
            axes.append(axis)
            taken.update(axis[0])
    combinations = itertools.product(*axes) if axes else ()
    return [{key: value for part in parts for key, value in part.items()} for parts in combinations]


def _goal_metric(text: str) -> str:
    """Return the name of the metric that a --goal stands for."""
    known = _GOALS | {name: name for name in (*_GOALS.values(), "train_tok_s")} | _LATENCY_GOALS
    if (word := fixed_word(text, known)) not in known:
        raise BadInputError(f'--goal: unknown goal "{text}". {nearest(word, _GOALS)}')
    return known[word]


def _measures(params: Params, goal: str) -> bool:
    workload = WORKLOADS[params.workload]
    if goal == "output_tok_s":
        return params.workload in ("generate", "serve", "conversation")
    return goal == workload.main_metric or goal.removesuffix("_tok_s") in workload.phases


def _one_test(base: Experiment, goal: str | None) -> list[Params]:
    """Return the cells of the manifest's first test for the goal, which differ only in settings."""
    timed = [cell for cell in base.cells if WORKLOADS[cell.params.workload].is_timed]
    cells = [cell for cell in timed if not goal or _measures(cell.params, goal)]
    if not cells:
        raise BadInputError(
            f"{base.document.path} has no benchmark with {goal or 'a speed'}. "
            'Add one with workload = "generate", or choose another --goal.'
        )
    # Without a goal, most people mean decoding.
    cells.sort(key=lambda cell: not _measures(cell.params, goal or _GOALS["decode"]))
    return first_test(base, cells, _TUNABLE)


def _listed_candidates(cells: Sequence[Params]) -> list[Settings]:
    """Return the combinations of settings that the manifest itself lists."""
    keys = [key for key in _TUNABLE if len({repr(getattr(params, key)) for params in cells}) > 1]
    unique = {work_of(params, PROTOCOL): params for params in cells}.values()
    return [{key: getattr(params, key) for key in keys} for params in unique] if keys else []


def _model_shape(request: Request, base: Experiment, params: Params) -> Shape | None:
    """Return the model's dimensions if it runs on a GPU, where they decide what may fit."""
    if params.device != "gpu" or params.model not in base.needed_models:
        return None
    model = Design().locate_model(request, base, params.model, Lock(schema=1))
    if request.dry_run:
        return None if model.conversion() else model.shape()
    return model.fetch()[0].shape


def _with_defaults(params: Params, tuned_keys: set[str], base: Experiment) -> Params:
    """Return the test with the engine's default for each setting that is tuned."""
    engine = base.manifest.engines[params.engine]
    machine = defaults_for(base.target)
    values = DEFAULTS[params.workload] | {"args": [], "slots": params.slots}
    values |= {"device": machine.device, "threads": machine.threads}
    if engine.capabilities.uses_ggml:
        # These engines choose their own threads and layers.
        values |= {"threads": None, "gpu_layers": None}
    if machine.device == "cpu":
        values |= {"gpu_layers": 0}
    return params.model_copy(update={key: values.get(key) for key in tuned_keys})


def tune_rounds(
    request: Request, base: Experiment, goal: str | None, max_kld: float | None
) -> "_TuneRounds":
    """Return the study of the manifest's first test for the goal, with the candidates to try."""
    goal = goal and _goal_metric(goal)
    cells = _one_test(base, goal)
    first = cells[0]
    engine = base.manifest.engines[first.engine]
    can_score = "quality" in engine.capabilities.workloads and not engine.external
    shape = _model_shape(request, base, first)
    lossy = max_kld is not None and can_score
    fixed = base.manifest.keys_set_for(first.workload)
    grid = _listed_candidates(cells)
    grid = grid or default_candidates(first, engine, fixed, base.target, shape, lossy)
    cell = _with_defaults(first, {key for settings in grid for key in settings}, base)

    def why_not(settings: Settings) -> str | None:
        params = cell.model_copy(update=settings)
        if not lossy and is_lossy(params) and not is_lossy(cell):
            return "a quantized KV cache is tried only with --max-kld, on llama.cpp"
        too_large = None
        if shape and not engine.external:
            too_large = estimates.too_large(params, engine, base.target.hardware, shape)
        return too_large or refusals.reason_on_machine(base, params)

    reasons = list(map(why_not, grid))
    candidates = [settings for settings, reason in zip(grid, reasons, strict=True) if not reason]
    if left_out := list(filter(None, reasons)):
        log.info("%d combinations are left out, such as: %s.", len(left_out), left_out[0])
    if not candidates:
        raise BadInputError(
            f"{base.document.path}: there is nothing to tune in {describe(first)}. "
            "List the values to try, as in threads = [4, 8]."
        )
    goal = goal or WORKLOADS[first.workload].main_metric
    keys = ", ".join(candidates[0])
    log.info("Trying %d combinations of %s, for %s.", len(candidates), keys, goal)
    return _TuneRounds(TuneQuestion(goal=goal, cell=cell, candidates=candidates, max_kld=max_kld))


def _for_screening(params: Params) -> Params:
    """Return a quick version of a test, which neither checks the output nor measures energy."""
    cheap = {
        "repeats": min(params.repeats, _SCREENING_REPEATS),
        "probe": False,
        "min_measured_s": 0,
    }
    return with_launches(params, 1).model_copy(update=cheap)


def _quality_tests(base: Experiment, cells: Sequence[Params]) -> tuple[Manifest, list[Params]]:
    """Return tests of what each KV cache type loses, with the model itself as the reference."""
    data = base.manifest.as_written()
    keys = {"engine", "model", "cache_type_k", "cache_type_v"}
    data.setdefault("prompts", {}).setdefault(SAMPLE, datasets.shipped(SAMPLE))
    data["benchmarks"] = [
        {"workload": "quality", "reference": params.model}
        | {key: value for key, value in params.used().items() if key in keys}
        for params in cells
    ]
    manifest = Manifest.model_validate(data)
    tests = matrix.expand(manifest, defaults_for(base.target)).values()
    # Where the GPU may be too small for all the layers, quality is scored with just one on it.
    safe = {"gpu_layers": 1} if any(p.gpu_layers not in (0, "all") for p in cells) else {}
    return manifest, [params.model_copy(update=safe) for params in tests if is_lossy(params)]


@dataclass(frozen=True)
class _TuneRounds(Rounds[TuneStudy, TuneRound]):
    question: TuneQuestion

    def experiment(self, step: TuneRound, base: Experiment) -> Experiment:
        cells = [params_of(self.question, candidate) for candidate in step.candidates]
        if step.pairs:
            defaults = base.with_cells([with_launches(self.question.cell, step.pairs)])
            winner = base.with_cells([with_launches(cells[0], step.pairs)])
            base_side = Side(defaults, StoredSide(name="the defaults"))
            head_side = Side(winner, StoredSide(name="the winner"))
            return paired({"base": base_side, "head": head_side}, metric=self.question.goal)
        if step.purpose == "quality":
            manifest, quality_cells = _quality_tests(base, cells)
            return base.with_cells(quality_cells, manifest)
        if step.purpose in ("search", "check"):
            return base.with_cells(list(map(_for_screening, cells)))
        return base.with_cells([with_launches(cells[0], step.launches)])
