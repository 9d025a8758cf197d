"""The answer of `bisect`, its table and its chart."""

from collections.abc import Iterator, Sequence

from benchlock import cache
from benchlock.analysis.stats.estimates import percent
from benchlock.manifest.params import describe
from benchlock.records.result import Result
from benchlock.report.changes import change_text, signed
from benchlock.report.heading import machine
from benchlock.report.html import charts
from benchlock.report.html.charts import Bar, Chart
from benchlock.report.layout import Answer, Sheet
from benchlock.report.study import rounds_table
from benchlock.studies.bisect.strategy import BisectAnswer, Bisecting, BisectQuestion, BisectStudy

_MOST_NAMED = 10


def _answer(answer: BisectAnswer, question: BisectQuestion, is_local: bool) -> Answer:
    subjects = dict(zip(question.commits, question.subjects, strict=False))

    def name(commit: str) -> str:
        subject = subjects.get(commit, "")
        if is_local and not subject and (note := cache.note("subjects", commit)).exists():
            subject = note.read_text(encoding="utf-8")
        return f"{commit[:12]} {subject}".strip()

    test = describe(question.cells[answer.cell])
    whole = f"From end to end, {test} changes by {signed(answer.whole_percent)}."
    change = ""
    if answer.change_percent is not None:
        change = change_text(answer.change_percent, answer.ci_percent)
    if answer.commit:
        return Answer(f"{name(answer.commit)}: {change} against its parent.", [whole])
    if not (commits := answer.commits):
        return Answer(whole)
    shown = commits if len(commits) <= _MOST_NAMED else [commits[0], commits[-1]]
    which = f"one of these {len(commits)} commits" if commits[1:] else "this commit"
    if change:
        headline = f"The change of {change} is in {which}. Only the last could be measured."
    else:
        headline = f"The change is probably in {which}."
    if shown != commits:
        headline += " The first and the last are shown."
    return Answer(headline, [*map(name, shown), whole])


def sheet_of(study: BisectStudy, results: Sequence[Result], is_local: bool) -> Sheet:
    """Return the study's sheet. A local one also shows commit subjects that are not stored."""
    commits = study.question.commits
    purposes = [
        f"{step.purpose} {'..'.join(commits[number][:8] for number in step.commits)}"
        for step in study.asked
    ]
    skipped = sorted(Bisecting(study, results).skipped.items())
    return Sheet(
        tables=[rounds_table(study, results, purposes=purposes)],
        notes=[f"Skipped commit {commits[number][:12]}: {why}" for number, why in skipped],
        answers=[_answer(study.answer, study.question, is_local)] if study.answer else [],
    )


def charts_of(study: BisectStudy, results: Sequence[Result]) -> Iterator[Chart]:
    rows = []
    for ends, estimate in Bisecting(study, results).state.changes.items():
        label = " to ".join(f"{study.question.commits[at][:8]} (#{at})" for at in ends)
        change = percent(estimate.value)
        low, high = estimate.percents()
        verdict = "faster" if low > 0 else "slower" if high < 0 else "inconclusive"
        rows.append(Bar(label, change, (low, high), signed(change), charts.VERDICT_SERIES[verdict]))
    if rows:
        about = f"On {machine(results[-1])}, with 95% intervals. # numbers the commits."
        yield charts.changes("Where the speed changed", about, rows, 1)
