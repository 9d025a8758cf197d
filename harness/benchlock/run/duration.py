"""Predict how long a run's measuring will take, for `--dry-run`."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, replace

from benchlock.base.errors import BenchlockError
from benchlock.manifest.params import Params
from benchlock.models.model import Model
from benchlock.records.weights import Shape
from benchlock.report.preview import Duration
from benchlock.run.experiment import Experiment
from benchlock.speed import cases, devices, past, shapes
from benchlock.speed.devices import Device, NoBasisError
from benchlock.speed.expectation import Observation, expect
from benchlock.speed.model import Phase
from benchlock.speed.verdicts import observations

# A launch starts the engine and loads the weights. These are assumptions for a slow disk, an
# ordinary one and the page cache, in the order of a range of speeds.
_LOADING_BYTES_S = (0.5e9, 2e9, 8e9)
_STARTING_S = (4, 1.5, 0.3)
# Weights are published in 16 bits, and a quant's scales add about half a bit to those in its name.
_SOURCE_BYTES_PER_WEIGHT = 2
_SCALE_BITS = 0.5


def _repeat(params: Params) -> tuple[float, float, float]:
    """Return one repeat's prompt tokens, its decode passes, and the least time that it can take."""
    if params.workload == "quality":
        return (params.chunks or 1) * (params.context or 0), 0, 0
    if params.workload == "train" or params.prompt:
        raise NoBasisError("training and real prompts are not predicted")
    requests = params.requests or params.batch_size or 1
    streams = params.concurrency or params.batch_size or (requests if params.rate else 1)
    prompt = params.prompt_tokens or 0
    if params.turns:
        prompt = (prompt + (params.turns - 1) * (params.turn_tokens or 0)) // params.turns
    # Requests that are under way together share their decode passes.
    passes = math.ceil(requests / streams) * (params.output_tokens or 0)
    return requests * prompt, passes, requests / params.rate if params.rate else 0


def _seconds(
    params: Params, shape: Shape, device: Device | None, earlier: Sequence[Observation]
) -> list[float]:
    """Return a cell's time at the low, the typical and the high speed."""
    prompt, passes, least_s = _repeat(params)

    def speeds(phase: Phase, tokens: float) -> tuple[float, ...]:
        case = cases.case_of(params, phase, shape, device)
        if phase == "prefill" and not params.prompt_tokens:
            case = replace(case, tokens=params.depth or params.context or 1, depth=0)
        return astuple(expect(case, earlier)) if tokens else (1, 1, 1)

    depth = params.depth or 0
    times = []
    for prefill, decode, loading, starting_s in zip(
        speeds("prefill", prompt + depth),
        speeds("decode", passes),
        _LOADING_BYTES_S,
        _STARTING_S,
        strict=True,
    ):
        repeat_s = max(least_s, prompt / prefill + passes / decode)
        measured_s = max(params.min_measured_s, params.repeats * repeat_s)
        setup_s = params.cooldown_s + starting_s + shape.tensor_bytes / loading + depth / prefill
        times.append(params.launches * (setup_s + params.warmup * repeat_s + measured_s))
    return times


def _shape(model: Model | None) -> Shape:
    """Return the model's shape, or a dense model's of its size if it is still to be converted."""
    with suppress(BenchlockError):
        if model and model.source.format == "gguf" and not model.source.is_apr_file:
            shape = model.shape()
            if shape and not model.conversion():
                return shape
            if shape or model.origin.is_safetensors:
                size = sum(piece.size for piece in model.origin.pieces)
                parameters = shape.parameters if shape else size / _SOURCE_BYTES_PER_WEIGHT
                digits = re.search(r"\d+", model.source.quant or "")
                bits = min(16, int(digits[0]) + _SCALE_BITS) if digits else 16
                return shapes.inferred("llama ", parameters * bits / 8, parameters)
    raise NoBasisError("the size of a model is not known yet")


def predict(experiment: Experiment, models: Mapping[str, Model]) -> Duration:
    """Return how long the experiment's planned launches will take, as far as that can be said."""
    target = experiment.target
    runs = [] if target.absent else past.runs_on(target.hardware, target.machine.host)
    by_engine = observations(runs)
    by_model: dict[str, Shape] = {}
    times = []
    reasons = []
    for params in experiment.runnable:
        engine = experiment.engines[params.engine]
        earlier = by_engine.get(engine.kind) or by_engine.get("llama.cpp", [])
        try:
            if engine.kind not in cases.ENGINES or engine.outside:
                raise NoBasisError("only a llama.cpp or Ollama that benchlock starts is predicted")
            device = devices.of_hardware(target.hardware) if params.device == "gpu" else None
            if not device and not earlier:
                raise NoBasisError("this CPU has no earlier run to predict it from")
            if params.model not in by_model:
                by_model[params.model] = _shape(models.get(params.model))
            times.append(_seconds(params, by_model[params.model], device, earlier))
        except NoBasisError as error:
            reasons.append(str(error))
    high, typical, low = map(sum, zip(*times, strict=True)) if times else (None, None, None)
    reason = reasons[0] if reasons else None
    return Duration(low=low, typical=typical, high=high, tests_left_out=len(reasons), reason=reason)
