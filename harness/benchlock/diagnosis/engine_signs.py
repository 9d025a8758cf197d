"""The signs that the engine's settings or its build kept a GPU from doing the work well."""

import re

from benchlock.base.units import MIB, size_text
from benchlock.diagnosis.figure import OTHER_BUILD, Figure, Remedy, Sign
from benchlock.manifest.params import context_tokens
from benchlock.recipes.catalog import catalog
from benchlock.speed.estimates import MARGIN_BYTES, gpu_bytes
from benchlock.speed.expectation import RECENT_BUILD

# A full offload keeps one core busy, and more than this only if the CPU computes too.
_COMPUTING_CORES = 1.8
# Unless it is built with GGML_CUDA_FA_ALL_QUANTS, CUDA's flash attention has kernels for a cache
# only if K and V have the same one of these types.
_CUDA_CACHE_TYPES = {"f32", "f16", "bf16", "q8_0", "q4_0"}
# From this depth on, attention takes enough of the time for its kernel to matter.
_DEEP_TOKENS = 4096
_INTEGRATED = re.compile(
    r"(?i)\b(UHD|Iris|Radeon(\(TM\))? (\d{3}M|Graphics(?!.*(gfx1151|strix.halo)))"
    r"|RADV (RAPHAEL|RENOIR|REMBRANDT))"
)
_DISCRETE = re.compile(
    r"(?i)\b(NVIDIA|GeForce|Tesla|Quadro|Radeon (RX|PRO|AI)|Arc.{0,5}[AB]\d+)[^,]*"
)


def _fits_whole(figure: Figure) -> bool:
    """Tell whether the weights, the KV cache and the engine's buffers would fit the GPUs."""
    if not (case := figure.case) or not case.device:
        return False
    card = catalog().cards.get(case.device.name)
    listed = (card.memory_mib or 0) * case.device.count if card else 0
    memory = (sum(gpu.usable_mib or 0 for gpu in figure.gpus) or listed) * MIB
    needed = sum(gpu_bytes(case.shape, context_tokens(figure.params), case.kv_bytes))
    return needed + MARGIN_BYTES <= memory


def gpu_unused(figure: Figure) -> Sign | None:
    if figure.params.device == "cpu" or not (detail := figure.warning("device_used")):
        return None
    return Sign(detail, "Run `benchlock doctor` without a run, which tries the GPU and its driver.")


def integrated_gpu(figure: Figure) -> Sign | None:
    hardware = figure.run.environment.hardware
    if imported := figure.cell.imported:
        used = [hardware.title]
        listed = _DISCRETE.search(str(imported.row.get("gpu_info") or ""))
        card = listed[0] if listed and not _DISCRETE.search(hardware.title) else None
    else:
        used = figure.conditions.reported("devices") or []
        card = next((gpu.name for gpu in figure.gpus if not gpu.integrated), None)
    if not card or not used or not all(map(_INTEGRATED.search, used)):
        return None
    return Sign(
        f"the engine used {', '.join(used)}, and not the {card}",
        "Name the card with llama.cpp's --device, or with GGML_VK_VISIBLE_DEVICES.",
    )


def partial_offload(figure: Figure) -> Sign | None:
    """Find weights that the engine chose to leave on the CPU, or that would have fit the GPU."""
    params = figure.params
    report = figure.conditions.reported("report") or {}
    held = report.get("size_vram")
    whole = report.get("size")
    if params.device == "cpu":
        return None
    if figure.layers and 0 < figure.layers[0] < figure.layers[1]:
        evidence = f"only {figure.layers[0]} of {figure.layers[1]} layers were on the GPU"
    elif isinstance(held, int) and isinstance(whole, int) and 0 < held < whole:
        evidence = f"only {size_text(held)} of {size_text(whole)} was on the GPU"
    elif figure.case and figure.case.is_partial:
        evidence = "the experts of some layers were kept on the CPU"
    else:
        return None
    is_requested = isinstance(params.gpu_layers, int) or (figure.case and figure.case.is_partial)
    if params.gpu_layers == "all" and not is_requested:
        return Sign(evidence, "Free the card's memory, or take a smaller quant or context.")
    if _fits_whole(figure):
        settings = {"gpu_layers": "all"} | ({"cpu_moe_layers": 0} if params.cpu_moe_layers else {})
        options = " ".join(f"--set {key}={value}" for key, value in settings.items())
        fix = f"Put the whole model on the GPU: {options} (-ngl 999)."
        return Sign(f"{evidence}, though the whole model fits", fix, Remedy(settings))
    fix = "Take a smaller quant or context. `benchlock estimate` says which quants fit."
    return None if is_requested else Sign(evidence, fix)


def _busy_cores(figure: Figure) -> float | None:
    """Return the cores that the engine kept busy during a full offload, if that was recorded."""
    is_full = figure.gpus and figure.uses_ggml and not figure.has_weights_in_ram
    return figure.cpu_cores("own_cores") if is_full and not figure.is_external else None


def cache_type(figure: Figure) -> Sign | None:
    params = figure.params
    types = (params.cache_type_k or "f16", params.cache_type_v or "f16")
    if params.device != "gpu" or types == ("f16", "f16"):
        return None
    evidence = f"the KV cache is {types[0]} for K and {types[1]} for V"
    cores = _busy_cores(figure)
    has_kernel = types[0] == types[1] and types[0] in _CUDA_CACHE_TYPES
    lacks_kernel = figure.backend in ("cuda", "hip") and not has_kernel
    if cores is not None and cores >= _COMPUTING_CORES:
        evidence += f", and the engine kept {cores:.1f} CPU cores busy with all layers on the GPU"
    elif cores is not None and (params.threads or 0) > 1:
        return None  # The CPU had threads to compute attention with, and did not use them.
    elif lacks_kernel and params.flash_attention is not False:
        evidence += ", for which usual builds have no GPU kernel, so attention runs on the CPU"
    else:
        return None
    fix = "Use f16 for both K and V, or build with -DGGML_CUDA_FA_ALL_QUANTS=ON."
    return Sign(evidence, fix, Remedy({"cache_type_k": "f16", "cache_type_v": "f16"}))


def work_on_cpu(figure: Figure) -> Sign | None:
    """Find work on the CPU that the engine's log does not report."""
    cores = _busy_cores(figure) or 0
    busy = [figure.under_load(gpu, "busy_percent") for gpu in figure.gpus]
    # Threads that only spin keep cores busy too, but then the GPU is busy as well.
    load = sum(filter(None, busy))
    if cores < _COMPUTING_CORES or None in busy or load > 50 or cache_type(figure):
        return None
    return Sign(
        f"the engine kept {cores:.1f} CPU cores busy and the GPU only {load:.0f}% busy, though "
        "all layers were to be on the GPU",
        "Check the engine's log for tensors on the CPU, or take a newer build.",
        OTHER_BUILD,
    )


def vulkan_on_nvidia(figure: Figure) -> Sign | None:
    device = figure.case and figure.case.device
    if not device or figure.backend != "vulkan" or not device.family.kind.startswith("nvidia"):
        return None
    remedy = None if figure.run.environment.stack.image == "vulkan" else OTHER_BUILD
    return Sign("the engine drove an NVIDIA card through Vulkan", "Use a CUDA build.", remedy)


def unsuited_build(figure: Figure) -> Sign | None:
    """Find a build that lacks the card's fast kernels: the GPU is busy, but draws little power."""
    build = figure.case.build if figure.case and figure.case.device else None
    signs = []
    if build and build < RECENT_BUILD:
        signs.append(f"build b{build} is from before November 2025")
    for gpu in figure.gpus[:1]:
        busy = figure.under_load(gpu, "busy_percent") or 0
        watts = figure.under_load(gpu, "power_w")
        if watts and (limit := gpu.power_limit_w) and busy >= 90 and watts < limit / 2:
            signs.append(f"the GPU was {busy:.0f}% busy at {watts:.0f} W of its {limit:.0f} W")
    if not signs or not figure.uses_ggml:
        return None
    fix = f"Use a newer build: --engine {figure.kind}@latest."
    return Sign(", and ".join(signs), fix, OTHER_BUILD)


def flash_attention(figure: Figure) -> Sign | None:
    """Find a long context that ran with the slower attention kernel for its backend."""
    case = figure.case
    if not case or not case.device or case.depth < _DEEP_TOKENS:
        return None
    if not case.flash_attention:
        evidence = f"flash attention was off at a depth of {case.depth} tokens"
        return Sign(evidence, "Try --set flash_attention=on.", Remedy({"flash_attention": True}))
    origin = figure.build and figure.build.origin
    has_rocwmma = origin and re.search(r"(?i)ROCWMMA_FATTN=(on|1|true)", origin.options)
    if figure.backend != "hip":
        return None
    kernels = "rocWMMA's kernels" if has_rocwmma else "ROCm, whose rocWMMA builds are slow there"
    is_quantized = figure.params.cache_type_v not in (None, "f16", "bf16", "f32")
    return Sign(
        f"flash attention ran at a depth of {case.depth} tokens on {kernels}",
        "Build with -DGGML_HIP_ROCWMMA_FATTN=OFF, or try --set flash_attention=off.",
        # A quantized V cache cannot run without flash attention.
        OTHER_BUILD if has_rocwmma or is_quantized else Remedy({"flash_attention": False}),
    )
