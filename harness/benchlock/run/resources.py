"""What a run needs of memory, open files, disk and time, and whether that is within its limits."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import Self

from benchlock import cache
from benchlock.base import allowances, limits, system
from benchlock.base.allowances import Allowance
from benchlock.base.errors import BadInputError, BenchlockError, MissingRequirementError
from benchlock.base.units import MIB, size_text
from benchlock.engines.client.receiver import HELD_BYTES
from benchlock.manifest.params import (
    Params,
    describe,
    is_streamed_batch,
    longest_request,
    streams_of,
)
from benchlock.measure.runner import MAX_PILOTS
from benchlock.models.model import Model
from benchlock.records.folder import RunFolder
from benchlock.records.samples import Sample
from benchlock.records.weights import Shape
from benchlock.report.formats import Duration
from benchlock.run.experiment import Experiment
from benchlock.speed import cases, devices, verdicts
from benchlock.speed.devices import Device, NoBasisError
from benchlock.speed.expectation import Observation, expect
from benchlock.speed.model import Phase
from benchlock.speed.verdicts import observations

log = logging.getLogger(__name__)
# These sizes were measured on real runs, and rounded down. In a result, each field of a sample
# takes an indented line.
RESULT_SAMPLE_BYTES = sum(len(f'     "{name}": null,\n') for name in Sample.model_fields)
RESULT_LAUNCH_BYTES = 1800
RESULT_CELL_BYTES = 2200
JOURNAL_SAMPLE_BYTES = 140
JOURNAL_REQUEST_BYTES = 320
# A launch takes its journal file without the samples, and tar's padding for that and its log.
JOURNAL_LAUNCH_BYTES = 2400
TELEMETRY_BYTES_S = 10 * MIB // 3600
# The other files are the result, the plan, the manifest, the lock, the signature and the recipe.
OTHER_FILES = 50
# Memory peaks when a result is judged, validated and written, or read and signed.
SAMPLE_MEMORY = 12 << 10
LAUNCH_MEMORY = 30 << 10
# One answer at a time is read back from the disk, with an event for each token.
EVENT_MEMORY = 400
PROMPT_TOKEN_MEMORY = 6
# A prompt is also held as words, text and JSON while it is fitted to its length.
PROMPT_COPIES = 8
# The smallest run takes this much. `ulimit -v` also counts what its threads only reserve.
OWN_MEMORY = 80 * MIB
OWN_ADDRESSES = 250 * MIB
# Gemma's vocabulary stands in until a reference's own header has been read.
LARGE_VOCABULARY = 262_144
_SHRINK_ADVICE = "Lower requests, repeats or launches, or split the run with --only"
# A launch starts the engine and loads the weights. These are assumptions for a slow disk, an
# ordinary one and the page cache, in the order of a range of speeds.
_LOADING_BYTES_S = (0.5e9, 2e9, 8e9)
_STARTING_S = (4, 1.5, 0.3)
# Weights are published in 16 bits, and a quant's scales add about half a bit to those in its name.
_SOURCE_BYTES_PER_WEIGHT = 2
_SCALE_BITS = 0.5


@dataclass(frozen=True)
class Forecast:
    """An estimate of the files and bytes that a run will take, from its cells alone."""

    launches: int
    samples: int
    result_bytes: int
    bundle_bytes: int
    """The unpacked size without the logs, whose length is up to the engines."""
    memory: int
    """The bytes of memory beyond those that benchlock takes for the smallest run."""

    @property
    def files(self) -> int:
        return OTHER_FILES + 2 * self.launches

    @classmethod
    def of(cls, cells: Sequence[Params], is_paired: bool, at_most: bool = False) -> Self:
        """Count the launches that are certain, or with `at_most` all that may be needed."""
        launches = 0
        samples = 0
        journal = 0
        traffic = 0
        for params in cells:
            count = params.launches + is_paired
            if at_most:
                count += max(0, (params.max_launches or 0) - params.launches)
                count += MAX_PILOTS if params.min_measured_s and not is_paired else 0
            added = count * (params.warmup + params.repeats) * _requests(params)
            launches += count
            samples += added
            journal += added * (JOURNAL_REQUEST_BYTES if params.slots else JOURNAL_SAMPLE_BYTES)
            if params.device == "gpu":
                journal += round(count * params.min_measured_s * TELEMETRY_BYTES_S)
            traffic = max(traffic, _traffic_memory(params))
        result = samples * RESULT_SAMPLE_BYTES + launches * RESULT_LAUNCH_BYTES
        result += len(cells) * RESULT_CELL_BYTES
        bundle = result + journal + launches * JOURNAL_LAUNCH_BYTES
        held = samples * SAMPLE_MEMORY + launches * LAUNCH_MEMORY
        # While requests are under way, a sample is held once and not three times.
        return cls(launches, samples, result, bundle, max(held, held // 3 + traffic))


def _requests(params: Params) -> int:
    """Return the number of requests in one repeat. Each of them is a sample."""
    streams = streams_of(params) if is_streamed_batch(params) else 1
    return params.requests or params.chunks or streams


def _traffic_memory(params: Params) -> int:
    """Return the bytes of memory that the requests under way take."""
    if not params.slots:
        return 0
    streams = streams_of(params)
    prompt, output = longest_request(params)
    prompts = (streams + PROMPT_COPIES) * prompt * PROMPT_TOKEN_MEMORY
    # Where answers end by themselves, their limit says nothing of their length.
    tokens = 0 if params.ignore_eos is False else output
    return prompts + streams * HELD_BYTES + tokens * EVENT_MEMORY


def check_bundle(experiment: Experiment) -> None:
    """Refuse `--key` for a run whose bundle would pass the limits of a bundle."""
    cells = experiment.runnable
    is_paired = bool(experiment.partners)
    if excess := _excess_over_bundle_limits(Forecast.of(cells, is_paired)):
        raise BadInputError(f"--key: {excess}. {_SHRINK_ADVICE}, or drop --key.")
    if excess := _excess_over_bundle_limits(Forecast.of(cells, is_paired, at_most=True)):
        log.warning("--key: if all further launches are needed, %s. %s.", excess, _SHRINK_ADVICE)


def _excess_over_bundle_limits(forecast: Forecast) -> str | None:
    if forecast.files > limits.BUNDLE_MEMBERS:
        return (
            f"{forecast.launches:,} launches would make a bundle of about {forecast.files:,} "
            f"files, past the limit of {limits.BUNDLE_MEMBERS:,}"
        )
    if forecast.bundle_bytes > limits.BUNDLE_BYTES:
        return (
            f"{forecast.samples:,} samples would make a bundle of about "
            f"{size_text(forecast.bundle_bytes)}, past the limit of "
            f"{size_text(limits.BUNDLE_BYTES)}"
        )
    return None


def shortfalls(experiment: Experiment, is_child: bool) -> Iterator[str]:
    """Yield a sentence for each limit of open files, memory or size that the run would pass.

    `is_child` is true if the harness inherits this process's limit of open files. Wherever the
    harness runs, this process will hold its result.
    """
    widest = max(experiment.runnable, key=streams_of, default=None)
    if is_child and widest and (lack := allowances.lack_of_files(streams_of(widest))):
        yield f"{describe(widest)}: {lack}."
    forecast = Forecast.of(experiment.runnable, bool(experiment.partners))
    installed = Allowance(system.memory_bytes(), "this machine")
    for limit in sorted([*allowances.memory(), installed]):
        need = forecast.memory + (OWN_ADDRESSES if limit.counts_reserved else OWN_MEMORY)
        if need > limit.size:
            yield (
                f"{forecast.samples:,} samples and the requests under way would take about "
                f"{size_text(need)} of memory, and the limit of {limit.name} is "
                f"{size_text(limit.size)}. {_SHRINK_ADVICE}, or give it more memory."
            )
            break
    if forecast.result_bytes > limits.JSON_BYTES:
        yield (
            f"{forecast.samples:,} samples would make a result of about "
            f"{size_text(forecast.result_bytes)}, past the limit of "
            f"{size_text(limits.JSON_BYTES)}. {_SHRINK_ADVICE}."
        )


def _logits_bytes(cells: Sequence[Params], shapes: Mapping[str, Shape | None]) -> int:
    """Return the size of the references' logits: two bytes a token at each scored position."""
    sizes = {}
    for params in cells:
        if params.reference and params.context and params.chunks:
            shape = shapes.get(params.reference)
            vocabulary = (shape and shape.vocabulary) or LARGE_VOCABULARY
            key = params.engine, params.reference, params.prompt, params.context, params.chunks
            sizes[key] = params.chunks * (params.context // 2) * (vocabulary + 8) * 2
    return sum(sizes.values())


def logits_notes(cells: Sequence[Params]) -> list[str]:
    if not (size := _logits_bytes(cells, {})):
        return []
    return [
        f"Quality keeps the reference's logits in the run folder until it ends: {size_text(size)} "
        f"for a vocabulary of {LARGE_VOCABULARY:,} tokens, and less for a smaller one."
    ]


def require_room_for_logits(
    cells: Sequence[Params], shapes: Mapping[str, Shape | None], folder: RunFolder
) -> None:
    if not (size := _logits_bytes(cells, shapes)) or folder.logits.exists():
        return
    if (free := cache.free_bytes(folder.path)) < size + cache.SPARE_BYTES:
        raise MissingRequirementError(
            f"{folder.path}: the reference's logits need {size_text(size)}, and {size_text(free)} "
            "is free. Lower chunks, or name another disk with --out."
        )


def _work_of_repeat(params: Params) -> tuple[float, float, float]:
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
    prompt, passes, least_s = _work_of_repeat(params)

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
                return cases.inferred("llama ", parameters * bits / 8, parameters)
    raise NoBasisError("the size of a model is not known yet")


def predict_duration(experiment: Experiment, models: Mapping[str, Model]) -> Duration:
    """Return how long the experiment's planned launches will take, as far as that can be said."""
    target = experiment.target
    runs = [] if target.absent else verdicts.runs_on(target.hardware, target.machine.host)
    by_engine = observations(runs)
    by_model: dict[str, Shape] = {}
    times = []
    reasons = []
    for params in experiment.runnable:
        engine = experiment.engines[params.engine]
        earlier = by_engine.get(engine.kind) or by_engine.get("llama.cpp", [])
        try:
            if engine.kind not in cases.ENGINES or engine.external:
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
