"""The values that `tune` tries where a manifest lists none."""

import itertools
from collections.abc import Collection, Iterator

from benchlock.base.units import MIB
from benchlock.hardware.target import Target
from benchlock.manifest.engine import Engine
from benchlock.manifest.params import SETTINGS, Params, applies, context_tokens
from benchlock.manifest.workloads import DRAFT_TOKENS
from benchlock.records.weights import Shape
from benchlock.studies.tune.strategy import Settings

UBATCHES = (128, 256, 512, 1024, 2048)
LOSSY_CACHES = ("q8_0", "q4_0")
# The layers are tried in about this many steps, however large the model is.
LAYER_STEPS = 24
# A card with this much more than the weights and the cache surely holds all layers.
ROOMY = 1.25
COMPUTE_BYTES = 1024 * MIB
Axis = list[Settings]


def _axis(key: str, values: Collection[object]) -> Axis:
    return [{key: value} for value in values]


def _is_tight(params: Params, target: Target, shape: Shape) -> bool:
    """Return whether the GPUs may be too small for all of the model's layers."""
    memory = sum(gpu.usable_mib or 0 for gpu in target.hardware.gpus) * MIB
    needed = shape.tensor_bytes + 4 * shape.kv_values * context_tokens(params)
    return params.device == "gpu" and ROOMY * needed + COMPUTE_BYTES > memory > 0


def _axes(params: Params, target: Target, shape: Shape | None, lossy: bool) -> Iterator[Axis]:
    """Yield the values that are worth trying for each setting, or group of settings."""
    is_tight = bool(shape and _is_tight(params, target, shape))
    cores = target.machine.threads
    threads = {max(1, cores // 2), cores}
    if is_tight or params.device != "gpu":
        threads |= {
            max(1, cores // 4),
            max(1, cores * 3 // 4),
            target.machine.host.threads or cores,
        }
    yield _axis("threads", sorted(threads))
    # A micro-batch that is longer than the prompt only takes memory.
    prompt = params.prompt_tokens or (params.context if params.prompt else 0) or UBATCHES[2]
    yield _axis("ubatch", [size for size in UBATCHES if size < 2 * prompt] or UBATCHES[:1])
    if prompt > UBATCHES[-1]:
        yield _axis("logical_batch", (UBATCHES[-1], 4 * UBATCHES[-1]))
    yield _axis("flash_attention", (False, True))
    if lossy:
        yield [{"cache_type_k": name, "cache_type_v": name} for name in ("f16", *LOSSY_CACHES)]
    if params.task:
        ngram = {"speculation": "ngram", "draft_tokens": DRAFT_TOKENS["ngram"]}
        yield [{"speculation": "none", "draft_tokens": None}, ngram]
    if shape and is_tight:
        steps = range(shape.layers, 0, -max(1, round(shape.layers / LAYER_STEPS)))
        # In a mixture of experts, the experts are the cheapest part to leave on the CPU.
        if shape.expert_bytes:
            yield [{"gpu_layers": "all", "cpu_moe_layers": layers} for layers in (0, *steps)]
            # Unmapped weights are pinned, and reach the GPU faster (llama.cpp#27742).
            yield _axis("mmap", (True, False))
        yield _axis("gpu_layers", ("all", *steps))


def candidates(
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
        is_passed &= not engine.outside or row.reaches_outside(engine.kind)
        return is_passed and key not in fixed and applies(key, params.workload)

    axes = []
    taken = set[str]()
    for axis in _axes(params, target, shape, lossy):
        if len(axis) > 1 and all(map(is_free, axis[0])) and taken.isdisjoint(axis[0]):
            axes.append(axis)
            taken.update(axis[0])
    combinations = itertools.product(*axes) if axes else ()
    return [{key: value for part in parts for key, value in part.items()} for parts in combinations]
