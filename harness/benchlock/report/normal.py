"""The answer to "Is this normal?". It is never stored, since the published figures change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchlock.analysis.compare.differences import CAUSES
from benchlock.analysis.compare.run_cell import RunCell
from benchlock.base.units import size_text
from benchlock.manifest.params import short_name
from benchlock.records.result import Result
from benchlock.report import published
from benchlock.report.published import Figure
from benchlock.report.tables import number

# A figure is far from the published ones below this share of the slowest, or above the fastest
# divided by it. In published.toml, two owners of an RX 7900 XTX are 10% apart in decode and 15% in
# prefill, and these allow half as much again. A build can move prefill further: see Strix Halo's.
NEAR = {"decode": 0.85, "prefill": 0.77}
# A token also costs a fixed time. An H100's published tg128 takes 3.6 ms a token, of which reading
# the weights explains 1.1 ms; in a millisecond, a card of 1,000 GB/s reads this much.
SMALL_PASS_BYTES = 1e9
_SLOWING = ("throttling", "other_programs", "release_build")
_BACKENDS = {"cuda": "CUDA", "hip": "ROCm", "vulkan": "Vulkan"}


@dataclass(frozen=True)
class _Compared:
    """A cell beside the published figures of its test."""

    run_cell: RunCell
    figures: list[Figure]

    @property
    def tok_s(self) -> float:
        return self.run_cell.cell.metrics[f"{self.run_cell.cell.params.workload}_tok_s"].mean

    @property
    def side(self) -> str | None:
        near = NEAR[self.run_cell.cell.params.workload]
        if self.tok_s < near * self.figures[0].tok_s:
            return "below"
        return "above" if self.tok_s > self.figures[-1].tok_s / near else None

    def line(self) -> str:
        ends = dict.fromkeys((self.figures[0], self.figures[-1]))
        theirs = " to ".join(f"{number(end.tok_s)} (build {end.build})" for end in ends)
        count = f"{len(self.figures)} published runs" if self.figures[1:] else "one published run"
        attention = "on" if published.flash_attention(self.run_cell) else "off"
        name = f"{_name(self.run_cell)} fa={attention}"
        text = f"{name}: {number(self.tok_s)} tok/s; {count}, {theirs}"
        if not self.side:
            return text
        nearest = self.figures[0 if self.side == "below" else -1]
        return f"{text}: {abs(self.tok_s / nearest.tok_s - 1):.0%} {self.side}"


def _name(run_cell: RunCell) -> str:
    place = [cell.id for cell in run_cell.run.cells].index(run_cell.cell.id) + 1
    return f"#{place} {short_name(run_cell.cell.params)}"


def _best(cells: Sequence[RunCell]) -> RunCell | None:
    with_share = (c for c in cells if c.cell.status == "ok" and "mbu" in c.cell.metrics)
    return max(with_share, key=lambda run_cell: run_cell.cell.metrics["mbu"].mean, default=None)


def _share(cells: Sequence[RunCell]) -> str:
    hardware = cells[0].run.environment.hardware
    if best := _best(cells):
        whose = "slice's" if any(gpu.mig for gpu in hardware.gpus) else "card's"
        return (
            f"Decode reached {best.cell.metrics['mbu'].mean:.0%} of the {whose} bandwidth "
            f"({hardware.bandwidth_gb_s or 0:.0f} GB/s), in {_name(best)}."
        )
    ok_cells = [run_cell.cell for run_cell in cells if run_cell.cell.status == "ok"]
    why = "no valid test decodes wholly on the GPU" if ok_cells else "no test on the GPU is valid"
    why = next((cell.unknown["mbu"] for cell in ok_cells if "mbu" in cell.unknown), why)
    return f"The share of the card's bandwidth is unknown: {why}."


def _causes(cells: Sequence[RunCell]) -> Iterator[str]:
    yield from filter(None, map(published.layers_on_cpu, cells))
    for gpu in cells[0].run.environment.hardware.gpus:
        yield from (text for cause in CAUSES.values() for text in cause.shortfall(gpu))
    warnings = [c for run_cell in cells for c in run_cell.cell.checks if c.outcome == "warn"]
    for name in _SLOWING:
        yield from [check.detail for check in warnings if check.name == name][:1]


def _no_cause(cells: Sequence[RunCell]) -> str:
    gpu = cells[0].run.environment.hardware.gpus[0]
    checks = (check for run_cell in cells for check in run_cell.cell.checks)
    was_read = {
        "the power limit": gpu.power_limit_w and gpu.default_power_limit_w,
        "the PCIe link": gpu.integrated or (gpu.pcie_width and gpu.card_pcie_width),
        "throttling": all(c.outcome != "unknown" for c in checks if c.name == "throttling"),
    }
    unread = ", ".join(name for name, known in was_read.items() if not known)
    gaps = f" (not read: {unread})" if unread else ""
    return f"No cause is recorded{gaps}. Builds and drivers differ, and may explain it."


def _recorded(cells: Sequence[RunCell]) -> list[str]:
    causes = "; ".join(dict.fromkeys(_causes(cells)))
    return [f"Possible causes of a slow result: {causes}."] if causes else []


def _spilled(cells: Sequence[RunCell]) -> list[str]:
    spills = ((_name(run_cell), published.layers_on_cpu(run_cell)) for run_cell in cells)
    return [f"In {name}, {text}, which is slower." for name, text in spills if text][:1]


def _against(cells: Sequence[RunCell], compared: Sequence[_Compared]) -> Iterator[str]:
    below = [one.run_cell for one in compared if one.side == "below"]
    above = any(one.side == "above" for one in compared)
    verdict = "Yes, it is near"
    if below or above:
        verdict = "No, it is well below" if below else "It is well above"
    yield f"Is this normal? {verdict} what others publish for this card. {_share(cells)}"
    yield from (one.line() for one in compared)
    yield from _spilled(cells)
    if below:
        yield from _recorded(below) or [_no_cause(below)]
    if above:
        yield "A newer build or driver, or an overclock, can put a figure well above theirs."
    urls = dict.fromkeys(figure.url for one in compared for figure in one.figures)
    yield f"The published figures are other people's, and unverified: {' and '.join(urls)}"


def _alone(cells: Sequence[RunCell], reasons: Sequence[str | None]) -> Iterator[str]:
    best = _best(cells)
    weights = best and best.run.models.get(best.cell.params.model)
    if weights and weights.shape and weights.shape.pass_bytes < SMALL_PASS_BYTES:
        yield (
            f"Is this normal? {_share(cells)} A model of {size_text(weights.shape.tensor_bytes)} "
            "is too small to use a card's bandwidth, so a low share is no fault. "
            "To compare the card with other people's figures: benchlock run standard"
        )
        yield from _spilled(cells)
        return
    why = reasons[0]
    if None in reasons:
        backend = _BACKENDS.get(str(cells[0].run.environment.stack.backend))
        why = f"benchlock has none of this test for this card on {backend}"
    yield f"Is this normal? {_share(cells)} It is not compared with published figures: {why}."
    yield from _recorded(cells)


def answer(result: Result) -> list[str]:
    """Answer "Is this normal?" for a plain run on a GPU. Other results get no answer."""
    cells = [
        RunCell(result, cell)
        for cell in result.cells
        if cell.params.device == "gpu" and cell.status != "skipped"
    ]
    on_card = result.origin == "measured" and result.environment.hardware.gpus and cells
    if result.comparison or not on_card:
        return []
    reasons = [published.other_test(run_cell) for run_cell in cells]
    compared = [
        _Compared(run_cell, figures)
        for run_cell, reason in zip(cells, reasons, strict=True)
        if not reason and (figures := published.figures_for(run_cell))
    ]
    return list(_against(cells, compared) if compared else _alone(cells, reasons))
