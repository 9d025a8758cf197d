"""Compares each cell that speculates with the plain cell that ran next to it in every round."""

import math
from collections.abc import Mapping

from benchlock.analysis.cell_data import CellData
from benchlock.analysis.stats.drift_fit import Launches
from benchlock.analysis.stats.estimates import Spread
from benchlock.manifest.params import FEWEST_LAUNCHES, speculates
from benchlock.records.metric import Ratio
from benchlock.records.plan import Plan
from benchlock.records.result import Against
from benchlock.records.same_work import plain_work

RATE = "decode_tok_s"


def against_plain(plan: Plan, sound: Mapping[str, CellData]) -> dict[str, Against]:
    """Return the comparisons by cell id. `sound` holds the data of the cells that are ok."""
    plains = {plain_work(c.params): c.id for c in plan.cells if c.params.speculation == "none"}
    comparisons = {}
    for cell_id, data in sound.items():
        if not speculates(data.params):
            continue
        plain_id = plains.get(plain_work(data.params))
        fields: dict[str, object] = {"refused": 'add "none" to speculation'}
        if plain := sound.get(plain_id or ""):
            fields = _compared(data, plain)
        elif plain_id:
            fields = {"refused": "the test without speculation gave no valid figure"}
        against = Against(engine=data.params.engine, cell=plain_id)
        comparisons[cell_id] = against.model_copy(update=fields)
    return comparisons


def _paired_launches(data: CellData, plain: CellData) -> Launches:
    """Return the launches of the rounds that both cells finished, with speculation as the head."""
    base, head = (
        dict(zip((e.launch for e in side.entries), side.metrics[RATE].launch_means, strict=True))
        for side in (plain, data)
    )
    rounds = sorted(base.keys() & head.keys())
    speeds = [side[number] for number in rounds for side in (base, head)]
    return Launches(speeds, (False, True) * len(rounds), by_round=True)


def _compared(data: CellData, plain: CellData) -> dict[str, object]:
    if RATE not in data.metrics or RATE not in plain.metrics:
        return {"refused": "the two have no rate in common"}
    launches = _paired_launches(data, plain)
    if launches.pairs >= FEWEST_LAUNCHES:
        gain = launches.gain()
        log_ratio = gain.value
        low, high = gain.interval()
        interval = math.exp(low), math.exp(high)
    else:
        # As in an A/B, too few pairs for the regression give a geometric mean and no interval.
        log_ratio = Spread.of(launches.side(True)).mean - Spread.of(launches.side(False)).mean
        interval = None
    ratio = Ratio(ratio=math.exp(log_ratio), ci95=interval, interval_over="launches")
    return {"ratios": {RATE: ratio}, "differs": _text_differences(data, plain)}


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
