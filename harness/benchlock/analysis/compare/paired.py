"""Verdicts on cells that ran in pairs: the sides of an A/B, and speculation against none."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from benchlock.analysis.cell_data import CellData
from benchlock.analysis.compare.run_cell import Timed, main_metrics
from benchlock.analysis.progress import Progress
from benchlock.analysis.stats.drift_fit import COEFFICIENTS, Launches
from benchlock.analysis.stats.estimates import Estimate, Spread, holm, percent, student, total
from benchlock.manifest.params import FEWEST_LAUNCHES, describe, speculates
from benchlock.records.cell_key import plain_work
from benchlock.records.comparison import Ab, AbPlan, PairedChange, Pairing
from benchlock.records.metric import Ratio
from benchlock.records.plan import Plan
from benchlock.records.result import Against, Cell

# At most this share of A/Bs of two identical builds call any target faster or slower. At 1%,
# the default six pairs would find a 3% change at 1% of noise in under nine runs of ten.
SIGNIFICANT = 0.02
# No interval can rule out every loss, so a gate never has to rule out a smaller one than this.
GATE_RESOLUTION_PERCENT = 1
DECODE_RATE = "decode_tok_s"


def verdicts(gains: Sequence[Estimate], margin_percent: float) -> list[tuple[str, float]]:
    """Return the verdict and the Holm-corrected p-value of each gain in one family of tests."""

    def verdict(gain: Estimate, p_value: float) -> str:
        if max(map(abs, gain.percents())) <= margin_percent:
            return "unchanged"
        if p_value < SIGNIFICANT:
            return "faster" if gain.value > 0 else "slower"
        return "inconclusive"

    p_values = holm([gain.p_value for gain in gains])
    return [(verdict(gain, p), p) for gain, p in zip(gains, p_values, strict=True)]


def judge_ab(ab_plan: AbPlan, progress: Progress, cells: Sequence[Cell]) -> Ab:
    """Judge every pairing. The targets and the controls are two separate families of tests."""
    by_id = {cell.id: cell for cell in cells}
    changes = [
        _paired_change(pairing, progress, by_id, ab_plan.metric) for pairing in ab_plan.pairings
    ]
    for control in (False, True):
        family = [(row, gain) for row, gain in changes if gain and row["control"] == control]
        decided = verdicts([gain for _, gain in family], ab_plan.margin_percent)
        for (row, _), (verdict, p_value) in zip(family, decided, strict=True):
            row |= {"verdict": verdict, "p_holm": p_value}
    targets = [gain for row, gain in changes if gain and not row["control"]]
    mean = total(targets, 1 / len(targets)) if targets else None
    return Ab(
        sides=ab_plan.sides,
        margin_percent=ab_plan.margin_percent,
        cells=[PairedChange(**row) for row, _ in changes],
        geomean_percent=percent(mean.value) if mean else None,
        geomean_ci_percent=mean.percents() if mean else None,
    )


def _paired_change(
    pairing: Pairing, progress: Progress, cells: Mapping[str, Cell], metric: str | None
) -> tuple[dict[str, Any], Estimate | None]:
    """Return the fields of a pairing's PairedChange, and its gain if that can be estimated."""
    base = cells[pairing.base]
    head = cells[pairing.head]
    row: dict[str, Any] = {
        "cell": head.id,
        "base": base.id,
        "control": pairing.control,
        "pairs": len(progress.done(head.id)),
        "void": sorted({entry.launch for entry in progress.failures(head.id) if not entry.pilot}),
    }
    for side, cell in (("head", head), ("base", base)):
        if cell.status != "ok":
            subject = f"the {side} is " if cell.status == "invalid" else ""
            return row | {"reason": f"{subject}{cell.status}: {cell.reason}"}, None
    builds = progress.builds
    timed = (Timed.of(c.metrics, builds.get(c.params.engine), c.launches) for c in (base, head))
    names = main_metrics(head.params.workload, *timed)
    if metric:
        names = (metric, metric) if metric in base.metrics and metric in head.metrics else None
    if not names:
        return row | {"reason": "the two sides have no rate in common"}, None
    before = base.metrics[names[0]]
    after = head.metrics[names[1]]
    launches = progress.in_order(pairing, before.launch_means, after.launch_means)
    ratios = [b / a for a, b in zip(before.launch_means, after.launch_means, strict=True)]
    spread = Spread.of(ratios)
    row |= {"metric": names[1], "base_mean": before.mean, "head_mean": after.mean}
    row |= {"won": sum(ratio > 1 for ratio in ratios), "change_percent": percent(spread.mean)}
    if launches.pairs < FEWEST_LAUNCHES:
        return row | {"reason": f"a verdict takes {FEWEST_LAUNCHES} pairs; raise --pairs"}, None
    gain = launches.gain(head.params.launches if head.params.target_ci_percent else None)
    step = launches.step()
    row |= {
        "change_percent": percent(gain.value),
        "ci_percent": gain.percents(),
        "t": gain.t,
        "p": gain.p_value,
        "paired_stdev_percent": 100 * math.sqrt(spread.variance),
        "paired_t": spread.estimate().t,
        "paired_p": spread.estimate().p_value,
        "step_at_pair": step[0] // 2 if step else None,
        "step_percent": percent(step[1]) if step else None,
    }
    return row, gain


def gain_of(change: PairedChange) -> Estimate | None:
    """Recover the estimate behind a stored change whose number of pairs was fixed beforehand."""
    if not change.ci_percent:
        return None
    low, high = (math.log1p(bound / 100) for bound in change.ci_percent)
    degrees_of_freedom = 2 * change.pairs - COEFFICIENTS
    error = (high - low) / 2 / student(degrees_of_freedom)
    return Estimate((low + high) / 2, error, degrees_of_freedom)


def gate_failures(ab: Ab, cells: Sequence[Cell], limit_percent: float) -> Iterator[str]:
    """Yield a sentence for each test that is not shown to lose at most `limit_percent`.

    The verdicts play no part, since a wide --margin calls a real loss "unchanged". Skipped tests
    do not count, unless every test was skipped.
    """
    by_id = {cell.id: cell for cell in cells}
    changes = [
        change
        for change in ab.cells
        if "skipped" not in (by_id[change.base].status, by_id[change.cell].status)
    ]
    if not changes:
        yield "Every test was skipped, so nothing was compared."
    for change in changes:
        test = describe(by_id[change.cell].params)
        if change.ci_percent is None or change.change_percent is None or change.p_holm is None:
            yield f"{test} could not be compared: {change.reason}."
        elif change.change_percent < -limit_percent and change.p_holm < SIGNIFICANT:
            yield f"{test} is {-change.change_percent:.1f}% slower."
        elif change.ci_percent[0] < -max(limit_percent, GATE_RESOLUTION_PERCENT):
            yield (
                f"{test} is undecided: it may be up to {-change.ci_percent[0]:.1f}% slower. "
                "Raise --pairs to narrow the interval."
            )


def against_plain(plan: Plan, valid: Mapping[str, CellData]) -> dict[str, Against]:
    """Compare each valid cell that speculates with its twin that does not. The keys are ids."""
    plains = {plain_work(c.params): c.id for c in plan.cells if c.params.speculation == "none"}
    return {
        cell_id: _against_plain(data, plains.get(plain_work(data.params)), valid)
        for cell_id, data in valid.items()
        if speculates(data.params)
    }


def _against_plain(data: CellData, plain_id: str | None, valid: Mapping[str, CellData]) -> Against:
    against = partial(Against, engine=data.params.engine, cell=plain_id)
    if not plain_id:
        return against(refused='no test ran without speculation; add "none" to speculation')
    if not (plain := valid.get(plain_id)):
        return against(refused="the test without speculation gave no valid figure")
    if DECODE_RATE not in data.metrics or DECODE_RATE not in plain.metrics:
        return against(refused="the two tests have no rate in common")
    ratios = {DECODE_RATE: _paired_ratio(_rate_by_round(plain), _rate_by_round(data))}
    return against(ratios=ratios, differs=_text_differences(data, plain))


def _rate_by_round(data: CellData) -> dict[int, float]:
    means = data.metrics[DECODE_RATE].launch_means
    return {entry.launch: mean for entry, mean in zip(data.entries, means, strict=True)}


def _paired_ratio(base: dict[int, float], head: dict[int, float]) -> Ratio:
    """Return the ratio of two cells' speeds over the rounds of launches that both finished."""
    rounds = sorted(base.keys() & head.keys())
    speeds = [side[number] for number in rounds for side in (base, head)]
    if len(rounds) < FEWEST_LAUNCHES:
        # As in an A/B, too few pairs for the regression give a geometric mean and no interval.
        log_ratio = Spread.of(speeds[1::2]).mean - Spread.of(speeds[::2]).mean
        return Ratio(ratio=math.exp(log_ratio), ci95=None, interval_over="launches")
    gain = Launches(speeds, (False, True) * len(rounds), by_round=True).gain()
    low, high = map(math.exp, gain.interval())
    return Ratio(ratio=math.exp(gain.value), ci95=(low, high), interval_over="launches")


def _text_differences(data: CellData, plain: CellData) -> list[str]:
    """Say in how many tasks speculation changed the greedy text.

    Drafts are checked in a batch, whose kernels round differently from those for a single token.
    """

    def answers(side: CellData) -> list[set[str | None]]:
        repeats = [repeat for entry in side.entries for repeat in entry.repeats]
        return [{sample.answer for sample in task} for task in zip(*repeats, strict=False)]

    tasks = list(zip(answers(data), answers(plain), strict=False))
    if changed := sum(not speculated <= expected for speculated, expected in tasks):
        return [f"the greedy text is not the plain run's in {changed} of {len(tasks)} tasks"]
    return []
