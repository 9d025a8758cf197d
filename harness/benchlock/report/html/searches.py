"""The chart that shows a study's answer."""

from collections.abc import Iterator

from benchlock.analysis.stats.estimates import percent
from benchlock.bundle.study_contents import StudyResults
from benchlock.records.study import BisectQuestion, CapacityQuestion, TuneAnswer, TuneQuestion
from benchlock.report.changes import signed
from benchlock.report.heading import machine
from benchlock.report.html import charts
from benchlock.report.html.charts import Bar, Chart, Curve
from benchlock.report.studies import capacity
from benchlock.report.studies.tune import settings_text
from benchlock.report.tables import number
from benchlock.studies.bisect import Bisecting
from benchlock.studies.capacity import Capacity

# A point that is over the limit by more than this factor is left out, as it would flatten the rest.
MOST_OVER = 4


def _capacity_charts(whole: StudyResults, question: CapacityQuestion) -> Iterator[Chart]:
    state = Capacity(whole.study, whole.results)
    for key, limit in capacity.limits_of(question).items():
        points = {
            load: (outcome.output_tok_s, outcome.p95_ms[key], None)
            for load, outcome in sorted(state.latest.items())
            if outcome.output_tok_s and key in outcome.p95_ms
        }
        near = {load: point for load, point in points.items() if point[1] <= MOST_OVER * limit}
        if not (points := near or points):
            continue
        lines = []
        for name, broke in (("served", False), ("overloaded", True)):
            if loads := [x for x in points if bool(state.latest[x].broke) == broke]:
                ends = dict.fromkeys(question.load_text(x) for x in (loads[0], loads[-1]))
                lines.append(Curve(f"{name}: {' to '.join(ends)}", [points[x] for x in loads]))
        name = capacity.NAMES[key]
        about = f"On {machine(whole.results[-1])}. Each point is a load; the line is the limit."
        title = f"{name} against throughput, p95 in ms"
        yield charts.curves(title, about, "output tok/s of all streams", lines, limit=limit)


def _tune_chart(whole: StudyResults, question: TuneQuestion, answer: TuneAnswer) -> Chart:
    best_tok_s = answer.rejected_tok_s or answer.tok_s
    speeds = {"the defaults": answer.default_tok_s, settings_text(answer.settings): best_tok_s}
    rows = [
        Bar(label or "the best candidate", speed, None, number(speed), series)
        for series, (label, speed) in enumerate(speeds.items())
        if speed
    ]
    title = f"The winner and the defaults, {question.goal.removesuffix('_tok_s')} tok/s"
    about = f"On {machine(whole.results[-1])}, measured again after the search."
    return charts.bars(title, about, rows, charts.reach_of(rows))


def _bisect_charts(whole: StudyResults, question: BisectQuestion) -> Iterator[Chart]:
    rows = []
    for ends, estimate in Bisecting(whole.study, whole.results).state.changes.items():
        label = " to ".join(f"{question.commits[at][:8]} (#{at})" for at in ends)
        change = percent(estimate.value)
        low, high = estimate.percents()
        verdict = "faster" if low > 0 else "slower" if high < 0 else "inconclusive"
        rows.append(Bar(label, change, (low, high), signed(change), charts.VERDICT_SERIES[verdict]))
    if rows:
        about = f"On {machine(whole.results[-1])}, with 95% intervals. # numbers the commits."
        yield charts.changes("Where the speed changed", about, rows, 1)


def of(whole: StudyResults) -> Iterator[Chart]:
    """Yield the charts of a study of any kind."""
    question = whole.study.question
    answer = whole.study.answer
    if isinstance(question, CapacityQuestion):
        yield from _capacity_charts(whole, question)
    elif isinstance(question, BisectQuestion):
        yield from _bisect_charts(whole, question)
    elif isinstance(answer, TuneAnswer):
        yield _tune_chart(whole, question, answer)
