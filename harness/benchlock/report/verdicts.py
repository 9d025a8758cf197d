"""In plain sentences: what a reproduction found, and what a run can be reproduced at."""

import math
from collections import Counter
from dataclasses import dataclass

from benchlock.analysis.compare import support
from benchlock.analysis.compare.support import USUAL_PERCENT
from benchlock.manifest.params import FEWEST_LAUNCHES, describe
from benchlock.records.comparison import RepeatedChange, Reproduction
from benchlock.records.result import Result

_COUNTS = "no one two three four five six seven eight nine".split()


def _launches(count: int | None) -> str:
    word = _COUNTS[count] if count is not None and count < len(_COUNTS) else count
    return f"{word} launch{'' if count == 1 else 'es'}"


def _up(percent: float) -> str:
    """Rounded so that it still holds as a tolerance."""
    return f"{math.ceil(percent) if percent > 2 else math.ceil(10 * percent) / 10:g}%"


def _gap(change: RepeatedChange) -> str:
    name = "KLD" if change.metric == "kld" else str(change.metric).removesuffix("_tok_s")
    name = {"output": "throughput", "train": "training speed"}.get(name, name.replace("_", " "))
    if abs(percent := change.change_percent or 0) < 0.5:
        return f"Your {name} is the same."
    return f"Your {name} is {abs(percent):.0f}% {'higher' if percent > 0 else 'lower'}."


def _agreement(change: RepeatedChange, tolerance: float) -> str:
    asked, theirs, ours = f"{tolerance:g}%", *map(_launches, change.launches or (None, None))
    if change.verdict == "differs":
        return f"The runs differ by more than {asked}."
    if change.within_percent is None:
        is_ours = change.launches and change.launches[0] >= FEWEST_LAUNCHES
        whose = f"Your {ours}" if is_ours else f"The publisher's {theirs}"
        return f"{whose} cannot support any tolerance."
    agree = f"The runs agree within {_up(change.within_percent)}"
    if change.verdict == "reproduced":
        return f"{agree}, so it is reproduced."
    drift = change.drift_percent or 0
    # So much drift fills the tolerance by itself, however many launches there were.
    if (change.supported_percent or 0) > tolerance and drift <= tolerance / 2:
        return f"{agree}; the publisher's {theirs} cannot support {asked}."
    if drift > tolerance / 4:
        return f"{agree}; the speed drifted by {_up(drift)}, too much for {asked}."
    if change.more_launches:
        return f"{agree}; your {ours} cannot support {asked}."
    return f"{agree}, and the gap is too near {asked} to tell."


def _sentence(change: RepeatedChange, tolerance: float) -> str:
    if not change.metric:
        return f"There is no figure to compare: {change.reason}."
    text = " The greedy text differs from the publisher's." if change.same_text is False else ""
    return f"{_gap(change)}{text} {_agreement(change, tolerance)}"


def of_reproduction(result: Result, found: Reproduction) -> list[str]:
    """The answer, and then each cell's."""
    tolerance, places = found.tolerance_percent, {c.id: n for n, c in enumerate(result.cells, 1)}
    if len(found.cells) < 2:
        return [_sentence(each, tolerance) for each in found.cells]
    counts = Counter(each.verdict for each in found.cells)
    rest = [f"{counts[name]} {name}" for name in ("differs", "inconclusive") if counts[name]]
    headline = (
        f"{counts['reproduced']} of {len(found.cells)} cells are reproduced within {tolerance:g}%"
        + (f" ({', '.join(rest)})." if rest else ".")
    )
    return [headline, *(f"#{places[e.cell]}: {_sentence(e, tolerance)}" for e in found.cells)]


@dataclass(frozen=True)
class Supported:
    sentence: str
    advice: str | None = None
    """What would help, if it falls short of the usual tolerance."""


def _advice(cells: list[support.Support]) -> str:
    usual, needed = f"{USUAL_PERCENT}%", [each.needed for each in cells]
    which = f" Its weakest cell is {describe(cells[0].cell.params)}." if cells[1:] else ""
    if None in needed:
        return f"No number of launches would reach {usual}: the speed varies too much.{which}"
    most = max(filter(None, needed))
    return f"About {most} launches would reach {usual}: --set launches={most}.{which}"


def of_support(result: Result) -> Supported | None:
    """Null if it has no speed to reproduce."""
    if result.origin != "measured" or not (cells := support.of(result)):
        return None
    if (percent := cells[0].percent) is None:
        few = _launches(cells[0].launches)
        return Supported(f"With {few}, the run supports no tolerance.", _advice(cells))
    sentence = f"The run supports a tolerance of {_up(percent)}."
    return Supported(sentence, _advice(cells) if percent > USUAL_PERCENT else None)
