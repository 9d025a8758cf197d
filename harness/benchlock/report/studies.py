"""A study as its answer, and a table of its rounds."""

from collections.abc import Iterator

from benchlock.analysis.commands import Locate, nowhere
from benchlock.base.units import duration_text
from benchlock.bundle.study_contents import StudyResults
from benchlock.manifest.params import describe
from benchlock.records.result import Result
from benchlock.records.study import (
    BisectAnswer,
    BisectQuestion,
    CapacityAnswer,
    CapacityQuestion,
    Settings,
    TuneAnswer,
    TuneQuestion,
)
from benchlock.report import capacity
from benchlock.report.changes import signed, with_span
from benchlock.report.heading import heading, machine
from benchlock.report.layout import Answer, Sheet, Table
from benchlock.report.tables import number

MOST_NAMED = 10


def settings_text(settings: Settings) -> str:
    def text(value: object) -> str:
        if isinstance(value, list):
            return " ".join(value) or "none"
        return str(value).lower() if isinstance(value, bool) else str(value)

    return ", ".join(f"{key}={text(each)}" for key, each in settings.items() if each is not None)


def _of_tune(answer: TuneAnswer, goal: str) -> Answer:
    rate, command = goal.removesuffix("_tok_s"), (answer.command or "").splitlines()
    winner = settings_text(answer.settings)
    if answer.change_percent is None or answer.default_tok_s is None:
        headline = (
            f"The defaults do not run. These do, at {number(answer.tok_s)} {rate} tok/s: {winner}."
        )
        return Answer(headline, [], command)
    change = with_span(answer.change_percent, answer.ci_percent)
    speeds = f"{number(answer.tok_s)} against {number(answer.default_tok_s)} {rate} tok/s"
    if answer.verdict == "faster":
        headline = f"{change} over the defaults, with {winner}."
        return Answer(headline, [f"Measured afresh, in pairs: {speeds}."], command)
    which = f"The best candidate ({winner})" if winner else "The best candidate"
    details = [f"{which} was {change} when measured afresh: {speeds}."]
    return Answer("The defaults are as good, as far as can be told.", details, command)


def _of_bisect(answer: BisectAnswer, question: BisectQuestion) -> Answer:
    def named(commit: str) -> str:
        return (
            f"{commit[:12]} {dict(zip(question.commits, question.subjects, strict=False))[commit]}"
        )

    test = describe(question.cells[answer.cell])
    whole = f"From end to end, {test} changes by {signed(answer.whole_percent)}."
    change = ""
    if answer.change_percent is not None:
        change = with_span(answer.change_percent, answer.ci_percent)
    if answer.commit:
        return Answer(f"{named(answer.commit)}: {change} against its parent.", [whole])
    commits = answer.commits or []
    shown = commits if len(commits) <= MOST_NAMED else [commits[0], commits[-1]]
    which = f"one of these {len(commits)} commits" if commits[1:] else "this commit"
    if change:
        headline = f"It is {which}, {change} together. Only the last of them works."
    else:
        headline = f"It is likely {which}" + ("." if shown == commits else ", from first to last.")
    return Answer(headline, [*map(named, shown), whole])


def _outcome(result: Result, goal: str | None) -> list[str]:
    if result.ab:
        changes = [each for each in result.ab.cells if each.change_percent is not None]
        texts = [with_span(e.change_percent or 0, e.ci_percent) for e in changes]
        return texts or [str(result.ab.cells[0].reason)]
    good = sum(cell.status == "ok" and (not goal or goal in cell.metrics) for cell in result.cells)
    return [f"{good} of {len(result.cells)} cells ok"]


def _rounds(whole: StudyResults) -> Table:
    study, rows = whole.study, []
    question = study.question
    for name, asked, result in zip(study.rounds, study.asked, whole.results, strict=False):
        what: str = asked.purpose
        goal = question.goal if isinstance(question, TuneQuestion) and what != "quality" else None
        if asked.commits and isinstance(question, BisectQuestion):
            what += " " + "..".join(question.commits[each][:8] for each in asked.commits)
        took = duration_text(asked.seconds or 0)
        rows.append([name, what, str(asked.launches), took, ", ".join(_outcome(result, goal))])
    return Table(
        ["round", "for", "launches", "took", "found"], rows, frozenset({"launches", "took"})
    )


def _notes(whole: StudyResults) -> Iterator[str]:
    from benchlock.studies.bisect import Bisecting
    from benchlock.studies.tune import Tuning

    study, question = whole.study, whole.study.question
    budget = f" of {duration_text(study.budget_s)}" if study.budget_s else ""
    launches = sum(each.launches for each in study.asked if each.seconds)
    yield f"{launches} launches took {duration_text(study.spent_s)}{budget}."
    if isinstance(question, CapacityQuestion):
        yield from capacity.notes_of(whole, question)
        return
    if isinstance(question, BisectQuestion):
        for commit, why in sorted(Bisecting(study, whole.results).broken.items()):
            yield f"Stepped round {question.commits[commit][:12]}: {why}"
        return
    tuning = Tuning(study, whole.results)
    tried = {each.candidate for each in tuning.trials}
    yield f"{len(tried)} of {len(question.candidates)} candidates ran: {describe(question.cell)}."
    yield "Their figures chose the winner, so they would flatter it, and are not reported."
    if full := len({each.candidate for each in tuning.trials if each.too_large}):
        yield f"{full} of them did not fit in memory."
    for types, kld in tuning.klds.items():
        verdict = "within" if kld <= (question.max_kld or 0) else "over"
        caches = " and ".join(map(str, types))
        yield f"The caches {caches} add a KLD of {kld:.5f}, {verdict} the limit."


def sheet_of(whole: StudyResults, locate: Locate = nowhere) -> Sheet:
    from benchlock.studies.strategy import concluded

    study, question, last = whole.study, whole.study.question, whole.results[-1:]
    lines = [f"{study.kind} {study.name}" + "".join(f" on {machine(each)}" for each in last)]
    lines += (
        line
        for each in last
        for line in list(heading(each))[1:]
        if line[:5] not in ("base:", "head:")
    )
    if study.status == "running":
        answers = [Answer("It has not ended. --resume goes on.")]
    else:
        # Derived again, so that the command has this machine's paths or none.
        study = concluded(study, whole.results, locate)
        answers = [Answer(f"Inconclusive: {study.reason}.")] if study.reason else []
    if isinstance(study.answer, TuneAnswer) and isinstance(question, TuneQuestion):
        answers.append(_of_tune(study.answer, question.goal))
    if isinstance(study.answer, BisectAnswer) and isinstance(question, BisectQuestion):
        answers.append(_of_bisect(study.answer, question))
    if isinstance(study.answer, CapacityAnswer) and isinstance(question, CapacityQuestion):
        answers.append(capacity.answer_of(whole, question, study.answer))
    table = _rounds(whole)
    if isinstance(question, CapacityQuestion):
        table = capacity.table_of(whole, question)
    return Sheet(lines, [table], list(_notes(whole)), answers=answers)
