"""The table and the answer of a `bisect` study."""

from benchlock.bundle.study_contents import StudyResults
from benchlock.cache import cache
from benchlock.manifest.params import describe
from benchlock.records.study import BisectAnswer, BisectQuestion, Round
from benchlock.report.changes import signed, with_span
from benchlock.report.layout import Answer, Sheet
from benchlock.report.studies import rounds
from benchlock.studies.bisect import Bisecting

MOST_NAMED = 10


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
        change = with_span(answer.change_percent, answer.ci_percent)
    if answer.commit:
        return Answer(f"{name(answer.commit)}: {change} against its parent.", [whole])
    if not (commits := answer.commits):
        return Answer(whole)
    shown = commits if len(commits) <= MOST_NAMED else [commits[0], commits[-1]]
    which = f"one of these {len(commits)} commits" if commits[1:] else "this commit"
    if change:
        headline = f"The change of {change} is in {which}. Only the last could be measured."
    else:
        headline = f"The change is probably in {which}."
    if shown != commits:
        headline += " The first and the last are shown."
    return Answer(headline, [*map(name, shown), whole])


def sheet_of(whole: StudyResults, question: BisectQuestion, is_local: bool = False) -> Sheet:
    """Lay out the study. Only a local sheet shows the subjects that the study does not store."""

    def purpose(asked: Round) -> str:
        span = "..".join(question.commits[number][:8] for number in asked.commits or ())
        return f"{asked.purpose} {span}"

    answer = whole.study.answer
    skipped = sorted(Bisecting(whole.study, whole.results).skipped.items())
    return Sheet(
        heading=[],
        tables=[rounds.table_of(whole, purpose, None)],
        notes=[f"Skipped commit {question.commits[number][:12]}: {why}" for number, why in skipped],
        answers=[_answer(answer, question, is_local)] if isinstance(answer, BisectAnswer) else [],
    )
