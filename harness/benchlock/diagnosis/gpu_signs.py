"""The signs that the state of a GPU, or its place in the machine, held a figure back."""

import re
from statistics import fmean

from benchlock.analysis.checks.gpu_checks import NEARLY_FULL, THROTTLES
from benchlock.diagnosis.figure import Figure, Remedy, Sign
from benchlock.records.machine import Gpu

# A lane of PCIe 3 carries about this many GB/s, and each generation doubles that.
_LANE_GB_S = 0.985
# The speed model's range already covers a link of PCIe 3 x16, which carries 15.8 GB/s.
_NARROW_GB_S = 12
# Throttling for less than this share of the time moves a figure by a few percent at most.
_THROTTLED_SHARE = 0.2
_HOT_C = 85
_HIDE_VRAM = "GGML_VK_DISABLE_HOST_VISIBLE_VIDMEM"


def shared_gpu(figure: Figure) -> Sign | None:
    warning = figure.warning("other_programs") or ""
    if not warning.startswith("the card was also used"):
        return None
    fix = "Stop that program, and run again. `benchlock doctor` without a run names it."
    return Sign(warning.partition(";")[0], fix)


def _is_power_capped(figure: Figure, gpu: Gpu) -> bool | None:
    """Tell whether the GPU ran at its power limit, or return None if no reading says."""
    reasons = figure.readings(gpu, "throttle")
    watts = figure.under_load(gpu, "power_w")
    if reasons and fmean("power cap" in names for names in reasons) >= _THROTTLED_SHARE:
        return True
    return watts >= 0.9 * gpu.power_limit_w if watts and gpu.power_limit_w else None


def power_limit(figure: Figure) -> Sign | None:
    for gpu in figure.gpus:
        limit = gpu.power_limit_w
        default = gpu.default_power_limit_w
        if not limit or not default or limit >= 0.95 * default:
            continue
        if _is_power_capped(figure, gpu) is False:
            continue
        evidence = f"the power limit is {limit:.0f} W, where the default is {default:.0f} W"
        if watts := figure.under_load(gpu, "power_w"):
            evidence += f", and the GPU drew {watts:.0f} W"
        how = f"nvidia-smi -pl {default:.0f}" if gpu.vendor == "nvidia" else "power1_cap in hwmon"
        return Sign(evidence, f"Restore the default limit, as root: {how}.")
    return None


def heat(figure: Figure) -> Sign | None:
    fix = (
        "Improve the cooling or the power supply, or let the card cool first: --set cooldown_c=50."
    )
    warning = figure.warning("throttling") or ""
    if (share := re.search(r"(\d+)%", warning)) and int(share[1]) >= 100 * _THROTTLED_SHARE:
        return Sign(f"the GPU was {warning}", fix)
    # Some drivers give no reason for throttling, but the clock falls as the GPU gets hot.
    for gpu in figure.gpus:
        clocks = figure.readings(gpu, "clock_mhz")
        degrees = max(figure.readings(gpu, "temperature_c"), default=0)
        if not (tenth := len(clocks) // 10) or degrees < _HOT_C:
            continue
        first = fmean(clocks[:tenth])
        last = fmean(clocks[-tenth:])
        if last < 0.8 * first:
            fall = f"the GPU's clock fell from {first:.0f} to {last:.0f} MHz"
            return Sign(f"{fall}, and it reached {degrees:.0f} °C", fix)
    return None


def low_clocks(figure: Figure) -> Sign | None:
    """Find a busy GPU that stays under half of its clock, with no throttling to blame."""
    for gpu in figure.gpus:
        busy = figure.under_load(gpu, "busy_percent") or 0
        is_throttled = any(THROTTLES.intersection(r) for r in figure.readings(gpu, "throttle"))
        if busy < 80 or is_throttled or _is_power_capped(figure, gpu) or heat(figure):
            continue
        highest = {"clock": gpu.max_clock_mhz, "memory clock": gpu.max_memory_clock_mhz}
        for title, rated in highest.items():
            clock = figure.under_load(gpu, f"{title.replace(' ', '_')}_mhz")
            if clock and rated and clock < rated / 2:
                return Sign(
                    f"the GPU was {busy:.0f}% busy with its {title} at {clock:.0f} of "
                    f"{rated:.0f} MHz, and it was not throttled",
                    "Unlock the clocks (nvidia-smi -rgc and -rmc, or the performance level auto "
                    "on AMD). If none are locked, shut down and unplug the machine for a minute.",
                )
    return None


def spill(figure: Figure) -> Sign | None:
    fix = "Take a smaller context or quant, or put fewer layers on the GPU."
    if warning := figure.warning("wsl_spill"):
        return Sign(warning, fix)
    is_managed = any("UNIFIED_MEMORY" in name for name in figure.conditions.reported("env") or ())
    for gpu in figure.gpus:
        used = figure.under_load(gpu, "memory_mib") or 0
        mapped = figure.under_load(gpu, "gtt_mib") or 0
        if gpu.integrated or not gpu.memory_mib or used < NEARLY_FULL * gpu.memory_mib:
            continue
        evidence = f"{used:.0f} of the card's {gpu.memory_mib} MiB were in use"
        if is_managed:
            return Sign(f"{evidence}, and unified memory lets the rest go to system memory", fix)
        # An engine's ordinary buffers in system memory are smaller than this.
        if mapped >= 1024:
            return Sign(f"{evidence}, and the GPU mapped {mapped:.0f} MiB of system memory", fix)
    return None


def small_bar(figure: Figure) -> Sign | None:
    is_avoided = _HIDE_VRAM in (figure.conditions.reported("env") or ())
    if figure.backend != "vulkan" or not figure.is_decode or is_avoided:
        return None
    for gpu in figure.gpus:
        if not gpu.integrated and 0 < (gpu.bar_mib or 0) < (gpu.memory_mib or 2048) / 2:
            return Sign(
                f"the CPU can address only {gpu.bar_mib} MiB of the card's memory, under Vulkan",
                f"Turn on Resizable BAR and Above 4G Decoding in the BIOS, or set {_HIDE_VRAM}=1.",
                Remedy(env={_HIDE_VRAM: "1"}),
            )
    return None


def narrow_link(figure: Figure) -> Sign | None:
    """Find a narrow PCIe link in a test that uses it. A full offload to one GPU hardly does."""
    if len(figure.gpus) > 1 and figure.params.split_mode in ("row", "tensor"):
        traffic = "the GPUs exchange results over it in every layer"
        other_fix = "split by layers: --set split_mode=layer"
    elif figure.has_weights_in_ram and figure.is_prefill:
        traffic = "the weights in system memory cross it for every batch"
        other_fix = "cross it less often: --set ubatch=2048"
    else:
        return None
    links = []
    for gpu in figure.gpus:
        # An idle link slows down, so its best state under load counts.
        generation = max(figure.readings(gpu, "pcie_generation"), default=gpu.pcie_generation)
        width = max(figure.readings(gpu, "pcie_width"), default=gpu.pcie_width)
        if generation and width and not gpu.integrated:
            links.append((_LANE_GB_S * 2.0 ** (min(generation, 9) - 3) * width, generation, width))
    if not links or min(links)[0] >= _NARROW_GB_S:
        return None
    gb_s, generation, width = min(links)
    return Sign(
        f"the link ran at PCIe {generation} x{width}, about {gb_s:.0f} GB/s, and {traffic}",
        f"Use a wider slot, or {other_fix}.",
    )


def ecc(figure: Figure) -> Sign | None:
    """Find ECC that takes bandwidth from GDDR memory. HBM has separate bits for it."""
    device = figure.case and figure.case.device
    if not device or device.family.has_hbm or not figure.is_decode:
        return None
    # The expected speed of a server's card already allows for ECC.
    is_expected = "ecc" in device.features and "ECC" not in figure.changed_facts
    if is_expected or not any(gpu.ecc for gpu in figure.gpus):
        return None
    return Sign(
        "ECC is on, and takes about an eighth of the memory's bandwidth",
        "If you can do without error correction, run nvidia-smi -e 0 as root, and reboot.",
    )
