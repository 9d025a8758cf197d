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

# Further over a limit than this, a point would flatten those near it.
MOST_OVER = 4


def _of_capacity(whole: StudyResults, question: CapacityQuestion) -> Iterator[Chart]:
    search = Capacity(whole.study, whole.results)
    for key, limit in capacity.limits_of(question).items():
        points = {
            load: (probe.output_tok_s, probe.p95_ms[key], None)
            for load, probe in sorted(search.latest.items())
            if probe.output_tok_s and key in probe.p95_ms
        }
        near = {load: each for load, each in points.items() if each[1] <= MOST_OVER * limit}
        if not (points := near or points):
            continue
        lines = []
        for name, broke in (("served", False), ("too much", True)):
            if loads := [x for x in points if bool(search.latest[x].broke) == broke]:
                ends = dict.fromkeys(question.load_text(x) for x in (loads[0], loads[-1]))
                lines.append(Curve(f"{name}: {' to '.join(ends)}", [points[x] for x in loads]))
        name = capacity.NAMES[key]
        about = f"On {machine(whole.results[-1])}. A point for each load; the line is the limit."
        title = f"{name} against throughput, p95 in ms"
        yield charts.curves(title, about, "output tok/s of all streams", lines, limit=limit)


def _of_tune(whole: StudyResults, question: TuneQuestion, answer: TuneAnswer) -> Chart:
    best_tok_s = answer.rejected_tok_s or answer.tok_s
    speeds = {"the defaults": answer.default_tok_s, settings_text(answer.settings): best_tok_s}
    rows = [
        Bar(label or "the best candidate", speed, None, number(speed), series)
        for series, (label, speed) in enumerate(speeds.items())
        if speed
    ]
    title = f"The winner and the defaults, {question.goal.removesuffix('_tok_s')} tok/s"
    about = f"On {machine(whole.results[-1])}, measured afresh after the search."
    return charts.bars(title, about, rows, charts.reach_of(rows))


def _of_bisect(whole: StudyResults, question: BisectQuestion) -> Iterator[Chart]:
    rows = []
    for ends, found in Bisecting(whole.study, whole.results).state.changes.items():
        label = " to ".join(f"{question.commits[at][:8]} (#{at})" for at in ends)
        change, (low, high) = percent(found.value), found.percents()
        verdict = "faster" if low > 0 else "slower" if high < 0 else "inconclusive"
        rows.append(Bar(label, change, (low, high), signed(change), charts.VERDICT_SERIES[verdict]))
    if rows:
        about = f"On {machine(whole.results[-1])}. # counts the commits; 95% intervals."
        yield charts.changes("Where the speed changed", about, rows, 1)


def of(whole: StudyResults) -> Iterator[Chart]:
    question, answer = whole.study.question, whole.study.answer
    if isinstance(question, CapacityQuestion):
        yield from _of_capacity(whole, question)
    elif isinstance(question, BisectQuestion):
        yield from _of_bisect(whole, question)
    elif isinstance(answer, TuneAnswer):
        yield _of_tune(whole, question, answer)
