"""The table of known causes, and the diagnosis of a run's figures by it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchlock.analysis.cell_data import main_metric
from benchlock.analysis.compare import differences
from benchlock.diagnosis import engine_signs, machine_signs
from benchlock.diagnosis.figure import LOW_SHARE, Figure, Sign, Standing
from benchlock.records.metric import METRICS
from benchlock.records.result import Cell, Result
from benchlock.records.samples import Entry
from benchlock.speed.verdicts import Assessment, assess

# A cause is named only for figures with these standings. A surer cause is named for more of them.
_SLOW: tuple[Standing, ...] = ("slow",)
_SHORT: tuple[Standing, ...] = ("slow", "low")
_UNLESS_TYPICAL: tuple[Standing, ...] = ("slow", "low", "unknown")
_ALWAYS: tuple[Standing, ...] = ("slow", "low", "unknown", "typical")
# A comparison of two machines says this of each fact in which they differ.
_EFFECTS: dict[str | None, str] = {
    "power limit": "a lower limit lowers the clocks, in prefill most",
    "throttling": "heat or a power brake lowers the clocks",
    "BAR size": "without Resizable BAR, Vulkan can decode several times slower",
    "PCIe link": "it matters where layers are on the CPU or on several GPUs",
    "governor": "a power-saving governor slows the CPU thread that feeds the GPU",
    "ECC": "error correction takes about an eighth of GDDR memory's bandwidth",
    "IOMMU": "address translation slows an integrated GPU's memory reads",
}


@dataclass(frozen=True)
class Cause:
    """A known cause of a slow figure."""

    name: str
    find: Callable[[Figure], Sign | None]
    named_for: tuple[Standing, ...]
    floor: float = 0
    """The lowest share of a healthy speed that the cause can account for."""
    fact: str | None = None
    """The name of the fact that shows the cause when two machines are compared."""

    @property
    def effect(self) -> str | None:
        return _EFFECTS.get(self.fact)


# The causes with the surest evidence and the largest effect come first. docs/doctor.md has the
# reports that each one, and its `floor`, rests on.
CAUSES = (
    Cause("integrated GPU chosen", engine_signs.integrated_gpu, _ALWAYS),
    Cause("GPU not used", engine_signs.gpu_unused, _ALWAYS),
    Cause("too many threads", machine_signs.more_threads_than_cpus, _ALWAYS),
    Cause("partial offload", engine_signs.partial_offload, _ALWAYS),
    Cause("KV cache type without a GPU kernel", engine_signs.cache_type, _UNLESS_TYPICAL),
    Cause("other programs on the CPU", machine_signs.busy_neighbour, _UNLESS_TYPICAL),
    Cause("build without AVX2", machine_signs.no_avx2, _ALWAYS),
    Cause("debug build", machine_signs.debug_build, _UNLESS_TYPICAL),
    Cause("threads on efficiency cores", machine_signs.efficiency_cores, _UNLESS_TYPICAL),
    Cause("too many threads", machine_signs.more_threads_than_cores, _UNLESS_TYPICAL),
    Cause("spill to system memory", machine_signs.spill, _SHORT),
    Cause("power limit", machine_signs.power_limit, _UNLESS_TYPICAL, fact="power limit"),
    Cause("throttling", machine_signs.heat, _UNLESS_TYPICAL, fact="throttling"),
    Cause("GPU stuck at a low clock", machine_signs.low_clocks, _UNLESS_TYPICAL),
    Cause("other programs on the GPU", machine_signs.shared_gpu, _SHORT),
    Cause("Resizable BAR off", machine_signs.small_bar, _SHORT, fact="BAR size"),
    Cause("narrow PCIe link", machine_signs.narrow_link, _UNLESS_TYPICAL, fact="PCIe link"),
    Cause("work on the CPU despite a full offload", engine_signs.work_on_cpu, _SLOW),
    Cause("Vulkan on an NVIDIA card", engine_signs.vulkan_on_nvidia, _SLOW),
    Cause("flash attention", engine_signs.flash_attention, _SLOW),
    Cause("old or unsuited build", engine_signs.unsuited_build, _SLOW, floor=0.35),
    Cause("NUMA placement", machine_signs.numa, _SHORT, floor=0.4),
    Cause("power saving", machine_signs.power_saving, _SHORT, floor=0.35, fact="governor"),
    Cause("slow host CPU", machine_signs.slow_host, _SLOW, floor=0.6),
    Cause("ECC", machine_signs.ecc, _SHORT, floor=0.85, fact="ECC"),
    Cause("IOMMU", machine_signs.iommu, _SLOW, floor=0.94, fact="IOMMU"),
)


class Finding(NamedTuple):
    """A cause, with the sign of it in one figure."""

    cause: Cause
    sign: Sign


def _can_explain(cause: Cause, figure: Figure) -> bool:
    """Tell whether undoing the cause could make the figure normal."""
    if figure.standing not in cause.named_for:
        return False
    if figure.standing == "slow" and (expected := figure.assessment.expected):
        return figure.assessment.measured >= cause.floor * expected.low
    return figure.share is None or figure.share >= cause.floor * LOW_SHARE


def causes_of(figure: Figure) -> list[Finding]:
    """Return the causes that have evidence and can explain the figure, the likeliest first."""
    by_fix: dict[str, Finding] = {}
    for cause in CAUSES:
        if _can_explain(cause, figure) and (sign := cause.find(figure)):
            # Several signs of one fault lead to one fix, which is said once.
            by_fix.setdefault(sign.fix, Finding(cause, sign))
    return list(by_fix.values())


def _without_range(cell: Cell) -> Iterator[Assessment]:
    """Yield the main rate of a cell that has neither a prefill nor a decode speed."""
    name = main_metric(cell.params.workload, cell.metrics)
    if name and METRICS[name].better == "higher":
        reason = "the speed model covers only prefill and decode"
        yield Assessment(name, cell.metrics[name].mean, None, "unknown", reason)


def figures_of(
    result: Result, earlier: Sequence[Result] = (), journal: Sequence[Entry] = ()
) -> list[Figure]:
    """Return every speed of a result with its verdict. `earlier` are runs of the same machine."""
    entries = defaultdict(list)
    for entry in journal:
        if not entry.error and not entry.pilot:
            entries[entry.cell].append(entry)
    changed = {
        fact.what
        for run in earlier
        for fact in differences.between(run.environment, result.environment, (False, False), ())
    }
    narrowed = assess(result, earlier)
    general = assess(result) if earlier else narrowed
    figures: list[Figure] = []
    for cell, assessments, published in zip(result.cells, narrowed, general, strict=True):
        typical = {speed.metric: speed.expected.typical for speed in published if speed.expected}
        figures += (
            Figure(result, cell, speed, entries[cell.id], typical.get(speed.metric), changed)
            for speed in assessments or _without_range(cell)
        )
    return figures
