"""What `bisect` found."""

from benchlock.bundle.study_contents import StudyResults
from benchlock.manifest.params import describe
from benchlock.records.study import BisectAnswer, BisectQuestion, Round
from benchlock.report.changes import signed, with_span
from benchlock.report.layout import Answer, Sheet
from benchlock.report.studies import rounds
from benchlock.studies.bisect import Bisecting

MOST_NAMED = 10


def _answer(found: BisectAnswer, question: BisectQuestion) -> Answer:
    subjects = zip(question.commits, question.subjects, strict=False)
    names = {commit: f"{commit[:12]} {subject}" for commit, subject in subjects}
    test = describe(question.cells[found.cell])
    whole = f"From end to end, {test} changes by {signed(found.whole_percent)}."
    change = ""
    if found.change_percent is not None:
        change = with_span(found.change_percent, found.ci_percent)
    if found.commit:
        return Answer(f"{names[found.commit]}: {change} against its parent.", [whole])
    commits = found.commits or []
    shown = commits if len(commits) <= MOST_NAMED else [commits[0], commits[-1]]
    which = f"one of these {len(commits)} commits" if commits[1:] else "this commit"
    if change:
        headline = f"It is {which}, {change} together. Only the last of them works."
    else:
        headline = f"It is likely {which}" + ("." if shown == commits else ", from first to last.")
    return Answer(headline, [*(names[each] for each in shown), whole])


def sheet_of(whole: StudyResults, question: BisectQuestion) -> Sheet:
    def purpose(asked: Round) -> str:
        ends = "..".join(question.commits[each][:8] for each in asked.commits or ())
        return f"{asked.purpose} {ends}"

    found, broken = whole.study.answer, sorted(Bisecting(whole.study, whole.results).broken.items())
    return Sheet(
        heading=[],
        tables=[rounds.table_of(whole, purpose, None)],
        notes=[f"Stepped round {question.commits[at][:12]}: {why}" for at, why in broken],
        answers=[_answer(found, question)] if isinstance(found, BisectAnswer) else [],
    )
