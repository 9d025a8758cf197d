"""The answer of `tune`, its chart, and notes on the candidates that it tried."""

from collections.abc import Iterator, Sequence

from benchlock.analysis.commands import value_text
from benchlock.manifest.params import describe
from benchlock.records.result import Result
from benchlock.report.changes import with_span
from benchlock.report.heading import machine
from benchlock.report.html import charts
from benchlock.report.html.charts import Bar, Chart
from benchlock.report.layout import Answer, Sheet
from benchlock.report.study import rounds_table
from benchlock.report.tables import number
from benchlock.studies.tune.strategy import (
    DEFAULTS,
    Settings,
    TuneAnswer,
    TuneQuestion,
    TuneStudy,
    Tuning,
)

MOST_NAMED = 5


def settings_text(settings: Settings) -> str:
    def text(value: object) -> str:
        return (" ".join(value) or "none") if isinstance(value, list) else value_text(value)

    return ", ".join(f"{key}={text(value)}" for key, value in settings.items() if value is not None)


def _answer(answer: TuneAnswer, goal: str, remarks: list[str]) -> Answer:
    unit = f"{goal.removesuffix('_tok_s')} tok/s"
    command = (answer.command or "").splitlines()
    winner = settings_text(answer.settings)
    speed = number(answer.rejected_tok_s or answer.tok_s)
    if answer.change_percent is None or answer.default_tok_s is None:
        headline = f"The defaults do not run. These settings do, at {speed} {unit}: {winner}."
        return Answer(headline, remarks, command)
    change = with_span(answer.change_percent, answer.ci_percent)
    speeds = f"{speed} against {number(answer.default_tok_s)} {unit}"
    if answer.verdict == "faster":
        headline = f"{change} over the defaults, with {winner}."
        return Answer(headline, [f"Measured again in pairs: {speeds}.", *remarks], command)
    headline = "No gain over the defaults was shown: the difference is within the noise."
    if answer.verdict == "slower":
        headline = "Keep the defaults: they are faster than the best candidate."
    which = f"The best candidate ({winner})" if winner else "The best candidate"
    detail = f"{which} was {change} when it was measured again in pairs: {speeds}."
    return Answer(headline, [detail, *remarks], command)


def _remarks(state: Tuning, question: TuneQuestion) -> list[str]:
    """Return what the reader of the answer must know about candidates that had no fair trial."""
    remarks = []
    if failed := len(state.errors.keys() - {DEFAULTS}):
        remarks.append(f"{failed} of the candidates failed, and might be faster. See the notes.")
    tried = {trial.candidate for trial in state.trials} | state.errors.keys() - {DEFAULTS}
    if len(tried | state.too_lossy) < len(question.candidates) and state.was_cut_short:
        remarks.append(
            "The budget cut the search short. A larger --budget may find better settings."
        )
    return remarks


def _notes(state: Tuning, question: TuneQuestion, is_answered: bool) -> Iterator[str]:
    ran = len({trial.candidate for trial in state.trials if trial.speed})
    yield f"{ran} of {len(question.candidates)} candidates ran: {describe(question.cell)}."
    if is_answered:
        yield "The search's own figures are not reported, because the best of many is partly luck."
    if too_large := len({trial.candidate for trial in state.trials if trial.too_large}):
        yield f"{too_large} of the candidates did not fit in memory."
    names_by_error: dict[str, list[str]] = {}
    for candidate, error in state.errors.items():
        name = settings_text(question.candidates[candidate])
        names_by_error.setdefault(error, []).append(
            "The defaults" if candidate == DEFAULTS else name
        )
    for error, names in names_by_error.items():
        more = f" and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else ""
        yield f"{'; '.join(names[:MOST_NAMED])}{more} failed: {error}"
    for types, kld in state.klds.items():
        verdict = "within" if kld <= (question.max_kld or 0) else "over"
        caches = " and ".join(map(str, types))
        yield f"The cache types {caches} add a KL divergence of {kld:.5f}, {verdict} the limit."


def sheet_of(study: TuneStudy, results: Sequence[Result], _is_local: bool) -> Sheet:
    question = study.question
    state = Tuning(study, results)
    answer = study.answer
    return Sheet(
        heading=[],
        tables=[rounds_table(study, results, question.goal)],
        notes=list(_notes(state, question, bool(answer))),
        answers=[_answer(answer, question.goal, _remarks(state, question))] if answer else [],
    )


def charts_of(study: TuneStudy, results: Sequence[Result]) -> Iterator[Chart]:
    if not (answer := study.answer):
        return
    best_tok_s = answer.rejected_tok_s or answer.tok_s
    speeds = {"the defaults": answer.default_tok_s, settings_text(answer.settings): best_tok_s}
    rows = [
        Bar(label or "the best candidate", speed, None, number(speed), series)
        for series, (label, speed) in enumerate(speeds.items())
        if speed
    ]
    title = f"The winner and the defaults, {study.question.goal.removesuffix('_tok_s')} tok/s"
    about = f"On {machine(results[-1])}, measured again after the search."
    yield charts.bars(title, about, rows, charts.reach_of(rows))
