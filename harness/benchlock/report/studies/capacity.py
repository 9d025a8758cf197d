"""The answer of `capacity`, with a table of the loads that it tried."""

from collections.abc import Iterator

from benchlock.bundle.study_contents import StudyResults
from benchlock.manifest.params import describe
from benchlock.records.study import CapacityAnswer, CapacityQuestion
from benchlock.report.layout import Answer, Sheet, Table
from benchlock.report.tables import number
from benchlock.studies.capacity import Capacity
from benchlock.studies.load_outcome import WITHIN_PERCENT

NAMES = {"max_ttft_ms": "TTFT", "max_itl_ms": "ITL", "max_e2e_ms": "e2e"}
_OUTCOMES = {None: "served", "errors": "requests failed", "queue": "queue grows"}
_OUTCOMES |= {key: f"{name} too high" for key, name in NAMES.items()}


def limits_of(question: CapacityQuestion) -> dict[str, float]:
    return {key: limit for key in NAMES if (limit := getattr(question.cell, key))}


def _answer(state: Capacity, question: CapacityQuestion, answer: CapacityAnswer) -> Answer:
    limits = limits_of(question)
    within = " and ".join(f"{NAMES[key]} {limit:g} ms" for key, limit in limits.items())
    overload = state.latest[answer.broke_at]
    share = f"only {overload.within} of {overload.requests} requests meet the limits"
    why = {
        "errors": f"requests fail ({overload.error}), and {share}",
        "queue": "the limits still hold, but the queue keeps growing",
    }.get(answer.limited_by, f"{answer.limited_by} is exceeded, and {share}")
    details = [f"At {question.load_text(answer.broke_at)}, {why}."]
    if not (load := answer.concurrency or answer.rate):
        return Answer(f"No load meets {within}.", details)
    if answer.output_tok_s:
        details.insert(0, f"Together they get {number(answer.output_tok_s)} tok/s.")
    headline = f"{question.load_text(load)}, with {WITHIN_PERCENT}% of requests within {within}."
    return Answer(headline, details)


def _table(names: list[str], state: Capacity, question: CapacityQuestion) -> Table:
    limits = limits_of(question)
    rows = []
    for name, (_, step, load, outcome) in zip(names, state.attempts, strict=False):
        figures = [f"{load:g}" if load else "1 stream", f"{outcome.within} of {outcome.requests}"]
        measured = outcome.output_tok_s, *map(outcome.p95_ms.get, limits)
        figures += (number(value) if value else "" for value in measured)
        verdict = "no figures" if outcome.flaw else _OUTCOMES[outcome.broke]
        rows.append([name.removeprefix("round-"), step.purpose, *figures, verdict])
    head = ["req/s" if question.by == "rate" else "streams", "within", "tok/s"]
    head += (f"p95 {NAMES[key]}" for key in limits)
    return Table(["round", "purpose", *head, "outcome"], rows, frozenset(head))


def _notes(whole: StudyResults, state: Capacity, question: CapacityQuestion) -> Iterator[str]:
    at_any_load = question.cell.model_copy(update={"concurrency": None, "rate": None})
    yield f"The test is {describe(at_any_load)}."
    builds = (result.environment.engines.get(question.cell.engine) for result in whole.results[:1])
    if any(build and not build.outside for build in builds):
        yield f"The server had {question.cell.slots} slots at every load. Latencies are in ms."
    if question.by == "concurrency":
        yield "The streams start together, which is harder on a server than a steady trickle."
    rounds_by_error: dict[str, list[str]] = {}
    for attempt in state.attempts:
        if error := attempt.outcome.flaw or attempt.outcome.error:
            rounds_by_error.setdefault(error, []).append(str(attempt.number + 1))
    for error, numbers in rounds_by_error.items():
        yield f"Round{'s' if numbers[1:] else ''} {', '.join(numbers)} met this error: {error}"


def sheet_of(whole: StudyResults, question: CapacityQuestion) -> Sheet:
    answer = whole.study.answer
    state = Capacity(whole.study, whole.results)
    return Sheet(
        heading=[],
        tables=[_table(whole.study.rounds, state, question)],
        notes=list(_notes(whole, state, question)),
        answers=[_answer(state, question, answer)] if isinstance(answer, CapacityAnswer) else [],
    )
