"""Sentences on what a reproduction found, and on how closely a run can be reproduced."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from benchlock.analysis.compare.reproduction import Support, of, rounded_up
from benchlock.diagnosis.causes import causes_of
from benchlock.diagnosis.figure import Figure
from benchlock.manifest.params import FEWEST_LAUNCHES, describe
from benchlock.records.comparison import USUAL_PERCENT, RepeatedChange, Reproduction
from benchlock.records.result import Result
from benchlock.report.tables import phase_of
from benchlock.speed.expectation import Range
from benchlock.speed.verdicts import Assessment

_COUNTS = "no one two three four five six seven eight nine".split()
# The table above the verdicts lists every difference, so only the weightiest are named as causes.
_MOST_DIFFERENCES = 3
# Two facts are shown under other names than those that results store.
FACT_TITLES = {"stack": "build recipe", "base": "operating system"}
_UNRECORDED_OF_GPU = "what no run records, such as the card's cooling or the host's memory speed"
_UNRECORDED_OF_CPU = (
    "what no run records, such as the memory's speed, a virtual machine's neighbours, or another "
    "processor that its host shows under the same name"
)


def _launches(count: int) -> str:
    word = _COUNTS[count] if count < len(_COUNTS) else count
    return f"{word} launch{'' if count == 1 else 'es'}"


def _percent_text(percent: float) -> str:
    return f"{rounded_up(percent):g}%"


def _gap_sentence(change: RepeatedChange) -> str:
    name = "KLD" if change.metric == "kld" else phase_of(str(change.metric))
    name = {"output": "throughput", "train": "training speed"}.get(name, name.replace("_", " "))
    if abs(percent := change.change_percent or 0) < 0.5:
        return f"Your {name} is the same."
    return f"Your {name} is {abs(percent):.0f}% {'higher' if percent > 0 else 'lower'}."


def _agreement_sentence(change: RepeatedChange, tolerance: float) -> str:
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
    agree = f"The runs agree within {_percent_text(change.within_percent)}"
    if change.verdict == "reproduced":
        return f"{agree}, so it is reproduced."
    drift = change.drift_percent or 0
    # A drift of over half the tolerance fills it, however many launches there were.
    if (change.supported_percent or 0) > tolerance and drift <= tolerance / 2:
        return f"{agree}; the publisher's {_launches(theirs)} vary too much to confirm {wanted}."
    if drift > tolerance / 4:
        return f"{agree}; the speed drifted by {_percent_text(drift)}, too much for {wanted}."
    low, high = change.ci_percent or (0, 0)
    # An interval that fills most of the tolerance leaves no room for any gap.
    if change.more_launches or high - low > 1.5 * tolerance:
        return f"{agree}; your {_launches(ours)} vary too much to confirm {wanted}."
    return f"{agree}, and the gap is too near {wanted} to tell."


def _test_sentences(change: RepeatedChange, tolerance: float) -> str:
    if not change.metric:
        return f"There is no figure to compare: {change.reason}."
    text = " The greedy text differs from the publisher's." if change.same_text is False else ""
    return f"{_gap_sentence(change)}{text} {_agreement_sentence(change, tolerance)}"


def _ratio_sentence(change: RepeatedChange, places: dict[str, int]) -> str:
    """Say whether a differing test kept its ratio to a similar test, and what that implies."""
    if change.verdict != "differs" or not (relative := change.relative):
        return ""
    ratio = f" Its ratio to #{places[relative.reference]}"
    moved = f"{relative.change_percent:+.0f}%"
    if relative.points_to == "machine":
        return f"{ratio} holds ({moved}), which points to another machine, not a wrong figure."
    if relative.points_to == "figure":
        return f"{ratio} moved too ({moved}), which points to this one figure, not the machine."
    return f"{ratio} moved by {moved}, which does not tell the machine from the figure."


def _diagnosed_causes(result: Result, reproduction: Reproduction) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each cause that makes a test slower than the publisher's."""
    cells = {cell.id: cell for cell in result.cells}
    changed = {fact.what for fact in reproduction.differences}
    is_same_build = not any(fact.startswith(("llama.cpp", "ollama", "engine")) for fact in changed)
    margin = 1 + reproduction.tolerance_percent / 100
    for change in reproduction.cells:
        theirs = change.base_mean or 0
        ours = change.head_mean or 0
        if change.verdict != "differs" or change.metric == "kld" or not 0 < ours < theirs:
            continue
        expected = Range(theirs / margin, theirs, theirs * margin)
        assessment = Assessment(str(change.metric), ours, expected, "slow")
        figure = Figure(result, cells[change.cell], assessment, changed_facts=changed)
        for cause, sign in causes_of(figure):
            # What the publisher's run had too cannot explain the gap.
            is_of_build = sign.remedy and sign.remedy.needs_other_build
            if cause.fact in (None, *changed) and not (is_of_build and is_same_build):
                yield cause.name, f"{cause.name} on your machine: {sign.evidence}. {sign.fix}"


def likely_causes(result: Result, reproduction: Reproduction) -> Iterator[str]:
    """Yield what may explain the tests that differ, the likeliest first."""
    diagnosed = dict(_diagnosed_causes(result, reproduction))
    yield from diagnosed.values()
    differences = reproduction.differences[:_MOST_DIFFERENCES]
    for fact in differences:
        title = FACT_TITLES.get(fact.what, fact.what)
        if fact.what == "processor model":
            title = "another processor behind the same name"
        yield f"{title} (theirs: {fact.base}; yours: {fact.head})"
    if not diagnosed:
        differing = {change.cell for change in reproduction.cells if change.verdict == "differs"}
        checks = (check for cell in result.cells if cell.id in differing for check in cell.checks)
        warnings = {check.name: check.detail for check in checks if check.outcome == "warn"}
        yield from (f"on your machine, {detail}" for detail in warnings.values())
    if not any(fact.what in ("card", "processor", "processor model") for fact in differences):
        yield _UNRECORDED_OF_GPU if result.environment.hardware.gpus else _UNRECORDED_OF_CPU


def of_reproduction(result: Result, reproduction: Reproduction) -> list[str]:
    """Return a reproduction's overall verdict, each test's verdict, and the likely causes."""
    tolerance = reproduction.tolerance_percent
    changes = reproduction.cells
    causes = []
    if any(change.verdict == "differs" for change in changes):
        causes = ["Likely causes:", *(f"- {text}" for text in likely_causes(result, reproduction))]
    if len(changes) < 2:
        return [*(_test_sentences(change, tolerance) for change in changes), *causes]
    places = {cell.id: place for place, cell in enumerate(result.cells, 1)}
    counts = Counter(change.verdict for change in changes)
    rest = [f"{counts[name]} {name}" for name in ("differs", "inconclusive") if counts[name]]
    headline = (
        f"{counts['reproduced']} of {len(changes)} tests are reproduced within {tolerance:g}%"
        + (f" ({', '.join(rest)})." if rest else ".")
    )
    tests = [
        f"#{places[change.cell]}: {_test_sentences(change, tolerance)}"
        + _ratio_sentence(change, places)
        for change in changes
    ]
    return [headline, *tests, *causes]


@dataclass(frozen=True)
class Supported:
    """A statement of how closely others can expect to reproduce a run."""

    sentence: str
    advice: str | None = None
    """Advice for a run that is too noisy to be reproduced at the usual tolerance."""


def _advice(cells: list[Support]) -> str:
    usual = f"{USUAL_PERCENT}%"
    needed = [cell.needed for cell in cells]
    which = f" The noisiest test is {describe(cells[0].cell.params)}." if cells[1:] else ""
    if None in needed:
        return (
            f"No number of launches would reach {usual}: quieten the machine, or sign runs from "
            f"several days as one bundle.{which}"
        )
    most = max(filter(None, needed))
    return f"About {most} launches would reach {usual}: --set launches={most}.{which}"


def of_support(result: Result) -> Supported | None:
    """Say how closely a run can be reproduced, or return None if it measured no speed."""
    if result.origin != "measured" or not (cells := of(result)):
        return None
    if (percent := cells[0].percent) is None:
        few = _launches(cells[0].run.n)
        advice = _advice(cells) if cells[0].needed else "Use at least three: --set launches=3."
        return Supported(f"With {few}, run-to-run variation cannot be estimated.", advice)
    sentence = f"A reproduction can confirm these figures to within {_percent_text(percent)}."
    if runs := cells[0].run.runs:
        sentence += f" That allows for the drift between {runs} runs."
    if percent >= 100:
        sentence = "The launches vary too much for a reproduction to confirm these figures."
    return Supported(sentence, _advice(cells) if percent > USUAL_PERCENT else None)
