"""The answer of `tune`, its chart, and notes on the candidates that it tried."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchlock.analysis.commands import value_text
from benchlock.manifest.params import describe
from benchlock.records.result import Result
from benchlock.report.changes import change_text
from benchlock.report.heading import machine
from benchlock.report.html import charts
from benchlock.report.html.charts import Bar, Chart
from benchlock.report.layout import Answer, Sheet
from benchlock.report.study import rounds_table
from benchlock.report.tables import number, phase_of
from benchlock.studies.tune.strategy import DEFAULTS, Settings, TuneAnswer, TuneStudy, Tuning

_MOST_NAMED = 5


def _settings_text(settings: Settings) -> str:
    def text(value: object) -> str:
        return (" ".join(value) or "none") if isinstance(value, list) else value_text(value)

    return ", ".join(f"{key}={text(value)}" for key, value in settings.items() if value is not None)


def _answer(answer: TuneAnswer, goal: str, remarks: list[str]) -> Answer:
    unit = f"{phase_of(goal)} tok/s"
    command = (answer.command or "").splitlines()
    winner = _settings_text(answer.settings)
    speed = number(answer.rejected_tok_s or answer.tok_s)
    if answer.change_percent is None or answer.default_tok_s is None:
        headline = f"The defaults do not run. These settings do, at {speed} {unit}: {winner}."
        return Answer(headline, remarks, command)
    change = change_text(answer.change_percent, answer.ci_percent)
    speeds = f"{speed} against {number(answer.default_tok_s)} {unit}"
    if answer.verdict == "faster":
        headline = f"{change} over the defaults, with {winner}."
        return Answer(headline, [f"Measured again in pairs: {speeds}.", *remarks], command)
    headline = "No gain over the defaults was shown: the difference is within the noise."
    if answer.verdict == "slower":
        headline = "Keep the defaults: they are faster than the best candidate."
    which = f"The best candidate ({winner})" if winner else "The best candidate"
    detail = f"{which} was {change} when it was measured again in pairs: {speeds}."
    if command and answer.verdict == "slower":
        remarks = [*remarks, "This command has the defaults:"]
    elif command:
        remarks = [*remarks, "You can keep the defaults. This command has that candidate:"]
    return Answer(headline, [detail, *remarks], command)


def _warnings(state: Tuning) -> Iterator[str]:
    """Warn that a candidate which failed or never ran might be faster than the winner."""
    failed = state.errors.keys() - {DEFAULTS}
    if failed:
        yield f"{len(failed)} of the candidates failed, and might be faster. See the notes."
    tried = {trial.candidate for trial in state.trials} | failed | state.too_lossy
    if len(tried) < len(state.question.candidates) and state.was_cut_short:
        yield "The budget cut the search short. A larger --budget may find better settings."


def _notes(state: Tuning, is_answered: bool) -> Iterator[str]:
    question = state.question
    ran = len({trial.candidate for trial in state.trials if trial.speed})
    yield f"{ran} of {len(question.candidates)} candidates ran: {describe(question.cell)}."
    if is_answered:
        yield "The search's own figures are not reported, because the best of many is partly luck."
    if too_large := len({trial.candidate for trial in state.trials if trial.too_large}):
        yield f"{too_large} of the candidates did not fit in memory."
    names_by_error = defaultdict(list)
    for candidate, error in state.errors.items():
        name = _settings_text(question.candidates[candidate])
        names_by_error[error].append("The defaults" if candidate == DEFAULTS else name)
    for error, names in names_by_error.items():
        more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
        yield f"{'; '.join(names[:_MOST_NAMED])}{more} failed: {error}"
    for types, kld in state.klds.items():
        verdict = "within" if kld <= (question.max_kld or 0) else "over"
        caches = " and ".join(map(str, types))
        yield f"The cache types {caches} add a KL divergence of {kld:.5f}, {verdict} the limit."


def sheet_of(study: TuneStudy, results: Sequence[Result], _is_local: bool) -> Sheet:
    state = Tuning(study, results)
    goal = study.question.goal
    return Sheet(
        tables=[rounds_table(study, results, goal)],
        notes=list(_notes(state, bool(study.answer))),
        answers=[_answer(study.answer, goal, list(_warnings(state)))] if study.answer else [],
    )


def charts_of(study: TuneStudy, results: Sequence[Result]) -> Iterator[Chart]:
    if not (answer := study.answer):
        return
    best_tok_s = answer.rejected_tok_s or answer.tok_s
    speeds = {"the defaults": answer.default_tok_s, _settings_text(answer.settings): best_tok_s}
    rows = [
        Bar(label or "the best candidate", speed, None, number(speed), series)
        for series, (label, speed) in enumerate(speeds.items())
        if speed
    ]
    title = f"The winner and the defaults, {phase_of(study.question.goal)} tok/s"
    about = f"On {machine(results[-1])}, measured again after the search."
    yield charts.bars(title, about, rows)
