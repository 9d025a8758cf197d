"""What differs between two cells or two machines, and which differences can slow a run."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from benchlock.analysis.cell_data import UnknownError, interface_of
from benchlock.analysis.compare.run_cell import Conditions, reports
from benchlock.analysis.metrics.speed import computed_tokens
from benchlock.base.files import sha256_of
from benchlock.manifest.params import OPTIONAL, SPECULATION, is_streamed_batch, lacked_by
from benchlock.recipes.stack import EngineBuild
from benchlock.records.cell_key import SETTING_KEYS
from benchlock.records.comparison import Difference
from benchlock.records.machine import Environment, Gpu
from benchlock.records.result import Cell
from benchlock.records.samples import Launch, Sample

UNKNOWN = "unknown"
# Prompts are fitted to their length within 2%, and a BOS token may be cached.
ALIKE_PROMPTS = 0.05


def of_cells(head: Conditions, base: Conditions) -> Iterator[str]:
    """Say how the conditions of two matched cells differ, each time with the head's value first."""
    pair = head, base
    if not head.weights_sha256 or not base.weights_sha256:
        names = dict.fromkeys(side.file_name for side in pair if side.file_name)
        yield f"the weights are not known to be the same{_if_different(names)}"
    elif head.weights_sha256 != base.weights_sha256:
        formats = dict.fromkeys(side.params.format for side in pair)
        yield f"different files{_if_different(formats)}"
    ignored = {key for side in pair if side.build for key in lacked_by(side.build.kind)}
    if is_streamed_batch(head.params) != is_streamed_batch(base.params):
        streams = f"{head.params.batch_size} served streams"
        yield " against ".join(streams if is_streamed_batch(s.params) else "a batch" for s in pair)
    if (head.params.slots is None) != (base.params.slots is None):
        # A benchmark program has neither, and takes just the context that it fills.
        ignored |= {"context", "slots"}
    for key in (key for key in SETTING_KEYS if key not in ignored):
        of_head, of_base = (_setting_text(side, key) for side in pair)
        if of_head != of_base and not _is_only_unreported(key, head, base):
            yield f"{key} {of_head} against {of_base}"
    has_command = any(interface_of(side.build) == "command" for side in pair)
    if has_command and (head.reported("command") or [])[:1] != (base.reported("command") or [])[:1]:
        yield "a command engine chooses its own sampling"
    yield from gpu_libraries(head.launches, base.launches)
    if head.params.chat:
        yield from _computed_prompts(head.samples, base.samples)


def _if_different(values: Collection[str]) -> str:
    return f" ({' against '.join(values)})" if len(values) > 1 else ""


def _setting_text(side: Conditions, key: str) -> str:
    value = getattr(side.known, key)
    if key == "flash_attention" and side.reported(key) is not None:
        value = side.reported(key)
    if isinstance(value, bool):
        return "on" if value else "off"
    if key == "args":
        return " ".join(value) or "none"
    if key in SPECULATION:
        return str(value or "none")
    if value is None and key in OPTIONAL and key not in side.unset and not side.is_imported:
        return "default"
    return UNKNOWN if value in (None, "server") else str(value)


def _is_only_unreported(key: str, *pair: Conditions) -> bool:
    """Tell whether two values differ only because one side did not report its own."""
    texts = [_setting_text(side, key) for side in pair]
    if getattr(pair[0].params, key) == getattr(pair[1].params, key):
        return UNKNOWN in texts or "auto" in texts
    imported = (text for side, text in zip(pair, texts, strict=True) if side.is_imported)
    return key != "flash_attention" and UNKNOWN in imported


def gpu_libraries(head: Sequence[Launch], base: Sequence[Launch]) -> Iterator[str]:
    """Name the GPU libraries if they differ. Ollama chooses one by the driver and the GPU."""
    of_head, of_base = (
        " and ".join(sorted(set(reports(side, "gpu_library")))) for side in (head, base)
    )
    if of_head and of_base and of_head != of_base:
        yield f"GPU library {of_head} against {of_base}"


def _computed_prompts(head: Sequence[Sample], base: Sequence[Sample]) -> Iterator[str]:
    """Say if two chats computed unequal prompts, as when Ollama caches its template's start."""
    with suppress(UnknownError, statistics.StatisticsError):
        of_head, of_base = (
            statistics.median_low(computed_tokens(s) for s in side if not s.warmup and not s.error)
            for side in (head, base)
        )
        if not math.isclose(of_head, of_base, rel_tol=ALIKE_PROMPTS):
            yield f"{of_head} prompt tokens computed against {of_base}"


def throttled(cells: Sequence[Cell]) -> bool:
    checks = (check for cell in cells for check in cell.checks)
    return any(check.name == "throttling" and check.outcome == "warn" for check in checks)


def is_same_device(base: Environment, head: Environment) -> bool:
    """Tell whether the same model of card or processor did the work of two runs."""
    models = {side.host.cpu_model for side in (base, head)} - {None}
    return _device_name(base) == _device_name(head) and (
        base.hardware.name != "cpu" or len(models) < 2
    )


def _device_name(environment: Environment) -> str:
    """Return the name of the processor or card that did the work."""
    hardware = environment.hardware
    return (environment.host.cpu or UNKNOWN) if hardware.name == "cpu" else hardware.title


def machine_facts(environment: Environment, was_throttled: bool) -> dict[str, object]:
    """Describe a machine, with the likeliest causes of a gap first. Results store these names."""
    host = environment.host
    stack = environment.stack
    gpus = environment.hardware.gpus

    def per_gpu(fact: Callable[[Gpu], object]) -> str:
        return " + ".join(dict.fromkeys(str(fact(gpu) or UNKNOWN) for gpu in gpus)) or "none"

    def listed(names: Iterable[str]) -> str:
        return ", ".join(names) or "none"

    processor = {
        "processor": host.cpu,
        "processor model": host.cpu_model,
        "cores": host.cores,
        "instructions": listed(host.cpu_flags),
    }
    return {
        "card": environment.hardware.title,
        **({} if gpus else processor),
        "power limit": per_gpu(lambda gpu: gpu.power_limit_w and f"{gpu.power_limit_w:g} W"),
        "throttling": "yes" if was_throttled else "not seen",
        "ECC": " + ".join("on" if gpu.ecc else "off" for gpu in gpus if gpu.ecc is not None),
        "BAR size": " + ".join(f"{gpu.bar_mib} MiB" for gpu in gpus if gpu.bar_mib),
        "driver": per_gpu(lambda gpu: gpu.driver),
        "IOMMU": host.iommu,
        "governor": host.governor,
        "PCIe link": per_gpu(lambda g: g.pcie_width and f"gen {g.pcie_generation} x{g.pcie_width}"),
        "other programs": listed(environment.hardware.other_programs),
        "power profile": host.power_profile,
        "WSL": "yes" if host.wsl else "no",
        "card memory": per_gpu(lambda gpu: gpu.usable_mib and f"{gpu.usable_mib / 1024:.0f} GiB"),
        **processor,
        "memory": host.memory_mib and f"{host.memory_mib / 1024:.0f} GiB",
        "kernel": host.kernel,
        "kernel options": listed(host.kernel_options),
        "firmware": per_gpu(lambda gpu: listed(map(" ".join, gpu.firmware.items()))),
        "BIOS": host.bios,
        "runtime": environment.runtime.name,
        "libraries": listed(map(" ".join, stack.drivers.items())),
        "base": stack.base.image.partition("@")[0] if stack.base else host.os,
        "stack": stack.id[:12],
    }


def of_engine(base: EngineBuild, head: EngineBuild) -> Iterator[Difference]:
    """Yield how two builds of an engine differ: in their kind, their version or their files."""
    if base.kind != head.kind:
        yield Difference(what="engine", base=base.kind, head=head.kind)
    elif base.version != head.version:
        versions = [build.version or "own build" for build in (base, head)]
        yield Difference(what=base.kind, base=versions[0], head=versions[1])
    elif base.binaries and head.binaries and base.binaries != head.binaries:
        hashes = [sha256_of(build.binaries)[:12] for build in (base, head)]
        yield Difference(what=f"{base.kind}'s binaries", base=hashes[0], head=hashes[1])


def between(
    base: Environment,
    head: Environment,
    throttling: tuple[bool, bool],
    builds: Iterable[tuple[EngineBuild | None, EngineBuild | None]],
) -> list[Difference]:
    """List what differs between two runs' machines and the given pairs of engine builds."""
    before = machine_facts(base, throttling[0])
    after = machine_facts(head, throttling[1])
    if not (base.host.cpu_model and head.host.cpu_model) or base.host.cpu != head.host.cpu:
        # Older runs did not record the model, and it adds nothing where the names differ.
        del after["processor model"]
    for fact in ("ECC", "BAR size"):
        # Older runs did not record these, and some GPUs do not have them.
        if not before[fact] or not after[fact]:
            del after[fact]
    if "unknown" in (base.runtime.name, head.runtime.name):
        # An imported run records nothing else about its machine.
        after = {key: after[key] for key in ("card", "processor") if before[key] and after[key]}
    facts = [
        Difference(what=what, base=str(before[what] or UNKNOWN), head=str(after[what] or UNKNOWN))
        for what in after
        if before[what] != after[what]
    ]
    engines = dict.fromkeys(row for a, b in builds if a and b for row in of_engine(a, b))
    # Another engine or version outweighs all but the device. Another compile seldom matters.
    weighty = [row for row in engines if not row.what.endswith("binaries")]
    devices = sum(row.what in ("card", "processor", "processor model") for row in facts[:2])
    return [*facts[:devices], *weighty, *facts[devices:], *(e for e in engines if e not in weighty)]
