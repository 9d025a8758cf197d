"""Sentences on what a reproduction found, and on how closely a run can be reproduced."""

import math
from collections import Counter
from dataclasses import dataclass

from benchlock.analysis.compare import support
from benchlock.analysis.compare.support import USUAL_PERCENT
from benchlock.manifest.params import FEWEST_LAUNCHES, describe
from benchlock.records.comparison import RepeatedChange, Reproduction
from benchlock.records.result import Result

_COUNTS = "no one two three four five six seven eight nine".split()


def _launches(count: int) -> str:
    word = _COUNTS[count] if count < len(_COUNTS) else count
    return f"{word} launch{'' if count == 1 else 'es'}"


def _rounded_up(percent: float) -> str:
    """Round a percentage up, so that it still holds as a tolerance."""
    return f"{math.ceil(percent) if percent > 2 else math.ceil(10 * percent) / 10:g}%"


def _gap(change: RepeatedChange) -> str:
    name = "KLD" if change.metric == "kld" else str(change.metric).removesuffix("_tok_s")
    name = {"output": "throughput", "train": "training speed"}.get(name, name.replace("_", " "))
    if abs(percent := change.change_percent or 0) < 0.5:
        return f"Your {name} is the same."
    return f"Your {name} is {abs(percent):.0f}% {'higher' if percent > 0 else 'lower'}."


def _agreement(change: RepeatedChange, tolerance: float) -> str:
    """Say how well two runs agree, and why that does or does not settle the verdict."""
    wanted = f"{tolerance:g}%"
    if change.verdict == "differs":
        return f"The runs differ by more than {wanted}."
    if not change.launches:
        # Results of method 1 do not store how near the runs came.
        return f"At a tolerance of {wanted}, the verdict is {change.verdict}."
    theirs, ours = change.launches
    if change.within_percent is None:
        whose = f"You have {_launches(ours)}"
        if theirs < FEWEST_LAUNCHES:
            whose = f"The publisher has {_launches(theirs)}"
        return f"{whose}, too few to estimate run-to-run variation."
    agree = f"The runs agree within {_rounded_up(change.within_percent)}"
    if change.verdict == "reproduced":
        return f"{agree}, so it is reproduced."
    drift = change.drift_percent or 0
    # A drift of over half the tolerance fills it, however many launches there were.
    if (change.supported_percent or 0) > tolerance and drift <= tolerance / 2:
        return f"{agree}; the publisher's {_launches(theirs)} vary too much to confirm {wanted}."
    if drift > tolerance / 4:
        return f"{agree}; the speed drifted by {_rounded_up(drift)}, too much for {wanted}."
    if change.more_launches:
        return f"{agree}; your {_launches(ours)} vary too much to confirm {wanted}."
    return f"{agree}, and the gap is too near {wanted} to tell."


def _sentence(change: RepeatedChange, tolerance: float) -> str:
    if not change.metric:
        return f"There is no figure to compare: {change.reason}."
    text = " The greedy text differs from the publisher's." if change.same_text is False else ""
    return f"{_gap(change)}{text} {_agreement(change, tolerance)}"


def of_reproduction(result: Result, reproduction: Reproduction) -> list[str]:
    """Return the verdict on a whole reproduction, followed by that on each of its tests."""
    tolerance = reproduction.tolerance_percent
    changes = reproduction.cells
    if len(changes) < 2:
        return [_sentence(change, tolerance) for change in changes]
    places = {cell.id: place for place, cell in enumerate(result.cells, 1)}
    counts = Counter(change.verdict for change in changes)
    rest = [f"{counts[name]} {name}" for name in ("differs", "inconclusive") if counts[name]]
    headline = (
        f"{counts['reproduced']} of {len(changes)} tests are reproduced within {tolerance:g}%"
        + (f" ({', '.join(rest)})." if rest else ".")
    )
    return [headline, *(f"#{places[c.cell]}: {_sentence(c, tolerance)}" for c in changes)]


@dataclass(frozen=True)
class Supported:
    """A statement of how closely others can expect to reproduce a run."""

    sentence: str
    advice: str | None = None
    """What would help, if the run falls short of the usual tolerance."""


def _advice(cells: list[support.Support]) -> str:
    usual = f"{USUAL_PERCENT}%"
    needed = [cell.needed for cell in cells]
    which = f" The noisiest test is {describe(cells[0].cell.params)}." if cells[1:] else ""
    if None in needed:
        return f"No number of launches would reach {usual}: the speed varies too much.{which}"
    most = max(filter(None, needed))
    return f"About {most} launches would reach {usual}: --set launches={most}.{which}"


def of_support(result: Result) -> Supported | None:
    """Say how closely a run can be reproduced, or return None if it measured no speed."""
    if result.origin != "measured" or not (cells := support.of(result)):
        return None
    if (percent := cells[0].percent) is None:
        few = _launches(cells[0].launches)
        return Supported(f"With {few}, run-to-run variation cannot be estimated.", _advice(cells))
    sentence = f"A reproduction can confirm these figures to within {_rounded_up(percent)}."
    if percent >= 100:
        sentence = "The launches vary too much for a reproduction to confirm these figures."
    return Supported(sentence, _advice(cells) if percent > USUAL_PERCENT else None)
