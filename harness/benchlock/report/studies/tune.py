"""What `tune` found."""

from collections.abc import Iterator
from dataclasses import replace

from benchlock.analysis.commands import value_text
from benchlock.bundle.study_contents import StudyResults
from benchlock.manifest.params import describe
from benchlock.records.study import Settings, TuneAnswer, TuneQuestion
from benchlock.report.changes import with_span
from benchlock.report.layout import Answer, Sheet
from benchlock.report.studies import rounds
from benchlock.report.tables import number
from benchlock.studies.tune import Tuning


def settings_text(settings: Settings) -> str:
    def text(value: object) -> str:
        return (" ".join(value) or "none") if isinstance(value, list) else value_text(value)

    return ", ".join(f"{key}={text(each)}" for key, each in settings.items() if each is not None)


def _answer(found: TuneAnswer, goal: str) -> Answer:
    unit, command = f"{goal.removesuffix('_tok_s')} tok/s", (found.command or "").splitlines()
    winner, speed = settings_text(found.settings), number(found.tok_s)
    if found.change_percent is None or found.default_tok_s is None:
        headline = f"The defaults do not run. These do, at {speed} {unit}: {winner}."
        return Answer(headline, [], command)
    change = with_span(found.change_percent, found.ci_percent)
    speeds = f"{speed} against {number(found.default_tok_s)} {unit}"
    if found.verdict == "faster":
        headline = f"{change} over the defaults, with {winner}."
        return Answer(headline, [f"Measured afresh, in pairs: {speeds}."], command)
    which = f"The best candidate ({winner})" if winner else "The best candidate"
    details = [f"{which} was {change} when measured afresh: {speeds}."]
    return Answer("The defaults are as good, as far as can be told.", details, command)


def _untried(tuning: Tuning, question: TuneQuestion) -> list[str]:
    tried = len({each.candidate for each in tuning.trials})
    allowed = len(question.candidates) - len(tuning.too_lossy)
    # The defaults take one launch of the search.
    if tried < allowed and len(tuning.trials) + 1 < tuning.searches:
        return ["The budget cut the search short. A larger --budget may find better settings."]
    return []


def _notes(tuning: Tuning, question: TuneQuestion) -> Iterator[str]:
    tried = {each.candidate for each in tuning.trials}
    yield f"{len(tried)} of {len(question.candidates)} candidates ran: {describe(question.cell)}."
    yield "Their figures chose the winner, so they would flatter it, and are not reported."
    if full := len({each.candidate for each in tuning.trials if each.too_large}):
        yield f"{full} of them did not fit in memory."
    for types, kld in tuning.klds.items():
        verdict = "within" if kld <= (question.max_kld or 0) else "over"
        caches = " and ".join(map(str, types))
        yield f"The caches {caches} add a KLD of {kld:.5f}, {verdict} the limit."


def sheet_of(whole: StudyResults, question: TuneQuestion) -> Sheet:
    found, tuning = whole.study.answer, Tuning(whole.study, whole.results)
    answers = []
    if isinstance(found, TuneAnswer):
        answer = _answer(found, question.goal)
        answers = [replace(answer, details=[*answer.details, *_untried(tuning, question)])]
    return Sheet(
        heading=[],
        tables=[rounds.table_of(whole, lambda asked: asked.purpose, question.goal)],
        notes=list(_notes(tuning, question)),
        answers=answers,
    )
