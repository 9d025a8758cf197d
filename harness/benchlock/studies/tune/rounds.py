"""The question that `tune` takes from a manifest, and the experiment for each of its rounds."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from benchlock.base.errors import BadInputError, nearest
from benchlock.base.spelling import fixed_word
from benchlock.hardware import fit
from benchlock.manifest import matrix
from benchlock.manifest.lock import Lock
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.params import DEFAULTS, PROTOCOL, SETTINGS, Params, describe, work_of
from benchlock.manifest.prompts import datasets
from benchlock.manifest.prompts.prompt import SAMPLE
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.ab_plan import SideName, StoredSide
from benchlock.records.weights import Shape
from benchlock.run import refusals
from benchlock.run.design import Design
from benchlock.run.experiment import Experiment, defaults_for
from benchlock.run.pairing import Side, paired, with_launches
from benchlock.run.request import Request
from benchlock.run.study_session import Rounds, first_test
from benchlock.studies.tune import ranges
from benchlock.studies.tune.strategy import (
    Settings,
    TuneQuestion,
    TuneRound,
    TuneStudy,
    is_lossy,
    params_of,
)

log = logging.getLogger(__name__)
GOALS = {"decode": "decode_tok_s", "prefill": "prefill_tok_s", "request": "output_tok_s"}
# For a request of one length, the shortest time is the highest rate.
_OTHER_NAMES = {"e2e_ms": "output_tok_s", "ttft_ms": "prefill_tok_s", "itl_ms": "decode_tok_s"}
_TUNED = (*(key for key in SETTINGS if key != "context"), "device", "draft_model", "args")
SCREENING_REPEATS = 2


def _goal(text: str) -> str:
    """Return the name of the metric that a --goal stands for."""
    known = GOALS | {name: name for name in (*GOALS.values(), "train_tok_s")} | _OTHER_NAMES
    if (word := fixed_word(text, known)) not in known:
        raise BadInputError(f'--goal: unknown goal "{text}". {nearest(word, GOALS)}')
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
    cells.sort(key=lambda cell: not _measures(cell.params, goal or GOALS["decode"]))
    return first_test(base, cells, _TUNED)


def _listed_candidates(cells: Sequence[Params]) -> list[Settings]:
    """Return the combinations of settings that the manifest itself lists."""
    keys = [key for key in _TUNED if len({repr(getattr(params, key)) for params in cells}) > 1]
    unique = {work_of(params, PROTOCOL): params for params in cells}.values()
    return [{key: getattr(params, key) for key in keys} for params in unique] if keys else []


def _shape(request: Request, base: Experiment, params: Params) -> Shape | None:
    """Return the model's shape, which only a GPU's candidates depend on."""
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
    if engine.can.uses_ggml:
        # These engines choose their own threads and layers.
        values |= {"threads": None, "gpu_layers": None}
    if machine.device == "cpu":
        values |= {"gpu_layers": 0}
    return params.model_copy(update={key: values.get(key) for key in tuned_keys})


def tune_rounds(
    request: Request, base: Experiment, goal: str | None, max_kld: float | None
) -> "_TuneRounds":
    """Return the study of the manifest's first test for the goal, with the candidates to try."""
    goal = goal and _goal(goal)
    target = base.target
    manifest = base.manifest
    cells = _one_test(base, goal)
    first = cells[0]
    engine = manifest.engines[first.engine]
    can_score = "quality" in engine.can.workloads and not engine.outside
    shape = _shape(request, base, first)
    lossy = max_kld is not None and can_score
    fixed = manifest.keys_set_for(first.workload)
    grid = _listed_candidates(cells) or ranges.candidates(
        first, engine, fixed, target, shape, lossy
    )
    cell = _with_defaults(first, {key for settings in grid for key in settings}, base)

    def why_not(settings: Settings) -> str | None:
        params = cell.model_copy(update=settings)
        if not lossy and is_lossy(params) and not is_lossy(cell):
            return "a quantized KV cache is tried only with --max-kld, on llama.cpp"
        too_large = (
            shape and not engine.outside and fit.too_large(params, engine, target.hardware, shape)
        )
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
    log.info(
        "Trying %d combinations of %s, for %s.", len(candidates), ", ".join(candidates[0]), goal
    )
    question = TuneQuestion(goal=goal, cell=cell, candidates=candidates, max_kld=max_kld)
    return _TuneRounds(question)


def _screened(params: Params) -> Params:
    """Return a cheap form of a test. Only the confirmation checks output and reads energy."""
    cheap = {"repeats": min(params.repeats, SCREENING_REPEATS), "probe": False, "min_measured_s": 0}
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
    # If not all layers may fit on the GPU, one layer is sure to.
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
            sides: dict[SideName, Side] = {
                "base": Side(defaults, StoredSide(name="the defaults")),
                "head": Side(winner, StoredSide(name="the winner")),
            }
            return paired(sides, metric=self.question.goal)
        if step.purpose == "quality":
            manifest, quality_cells = _quality_tests(base, cells)
            return base.with_cells(quality_cells, manifest)
        if step.purpose in ("search", "check"):
            return base.with_cells(list(map(_screened, cells)))
        return base.with_cells([with_launches(cells[0], step.launches)])
