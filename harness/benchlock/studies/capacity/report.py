"""The answer of `capacity`, with a table and charts of the loads that it tried."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchlock.manifest.params import describe
from benchlock.records.result import Result
from benchlock.report.heading import machine
from benchlock.report.html import charts
from benchlock.report.html.charts import Chart, Curve
from benchlock.report.layout import Answer, Sheet, Table
from benchlock.report.tables import number
from benchlock.studies.capacity.load_outcome import WITHIN_PERCENT
from benchlock.studies.capacity.strategy import Capacity, CapacityAnswer, CapacityStudy

# A point that is over the limit by more than this factor is left out, as it would flatten the rest.
_MOST_OVER = 4
_LIMIT_NAMES = {"max_ttft_ms": "TTFT", "max_itl_ms": "ITL", "max_e2e_ms": "e2e"}
_OUTCOMES = {None: "served", "errors": "requests failed", "queue": "queue grows"}
_OUTCOMES |= {key: f"{name} too high" for key, name in _LIMIT_NAMES.items()}


def _limits(state: Capacity) -> dict[str, float]:
    return {key: limit for key in _LIMIT_NAMES if (limit := getattr(state.question.cell, key))}


def _answer(state: Capacity, answer: CapacityAnswer) -> Answer:
    limits = _limits(state)
    within = " and ".join(f"{_LIMIT_NAMES[key]} {limit:g} ms" for key, limit in limits.items())
    overload = state.latest[answer.broke_at]
    share = f"only {overload.within} of {overload.requests} requests meet the limits"
    why = {
        "errors": f"requests fail ({overload.error}), and {share}",
        "queue": "the limits still hold, but the queue keeps growing",
    }.get(answer.limited_by, f"{answer.limited_by} is exceeded, and {share}")
    details = [f"At {state.question.load_text(answer.broke_at)}, {why}."]
    if not (load := answer.concurrency or answer.rate):
        return Answer(f"No load meets {within}.", details)
    if cost := state.latest[load].cost:
        details.insert(0, f"At that load, a million tokens cost {number(cost)}.")
    if answer.output_tok_s:
        details.insert(0, f"Together they get {number(answer.output_tok_s)} tok/s.")
    headline = (
        f"{state.question.load_text(load)}, with {WITHIN_PERCENT}% of requests within {within}."
    )
    return Answer(headline, details)


def _so_far(state: Capacity) -> Iterator[Answer]:
    """Say between which loads an unfinished search had the limit."""
    if state.below and state.above:
        served, too_high = map(state.question.load_text, (state.below, state.above))
        yield Answer(f"So far, and unconfirmed: {served} met the limits, and {too_high} did not.")


def _table(names: list[str], state: Capacity) -> Table:
    limits = _limits(state)
    rows = []
    for name, (_, step, load, outcome) in zip(names, state.attempts, strict=False):
        figures = [f"{load:g}" if load else "1 stream", f"{outcome.within} of {outcome.requests}"]
        measured = outcome.output_tok_s, *map(outcome.p95_ms.get, limits)
        figures += (number(value) if value else "" for value in measured)
        verdict = "no figures" if outcome.flaw else _OUTCOMES[outcome.broke]
        rows.append([name.removeprefix("round-"), step.purpose, *figures, verdict])
    head = ["req/s" if state.question.by == "rate" else "streams", "in limits", "tok/s"]
    head += (f"p95 {_LIMIT_NAMES[key]} ms" for key in limits)
    return Table(["round", "purpose", *head, "outcome"], rows, frozenset(head))


def _notes(results: Sequence[Result], state: Capacity) -> Iterator[str]:
    at_any_load = state.question.cell.model_copy(update={"concurrency": None, "rate": None})
    yield f"The test is {describe(at_any_load)}."
    build = results[0].environment.engines.get(state.question.cell.engine) if results else None
    if build and not build.outside:
        yield f"The server had {state.question.cell.slots} slots at every load."
    if state.question.by == "concurrency":
        yield "The streams start together, which is harder on a server than a steady trickle."
    rounds_by_error = defaultdict(list)
    for attempt in state.attempts:
        if error := attempt.outcome.flaw or attempt.outcome.error:
            rounds_by_error[error].append(str(attempt.number + 1))
    for error, numbers in rounds_by_error.items():
        yield f"Round{'s' if numbers[1:] else ''} {', '.join(numbers)} met this error: {error}"


def sheet_of(study: CapacityStudy, results: Sequence[Result], _is_local: bool) -> Sheet:
    state = Capacity(study, results)
    return Sheet(
        tables=[_table(study.rounds, state)],
        notes=list(_notes(results, state)),
        answers=[_answer(state, study.answer)] if study.answer else list(_so_far(state)),
    )


def charts_of(study: CapacityStudy, results: Sequence[Result]) -> Iterator[Chart]:
    state = Capacity(study, results)
    for key, limit in _limits(state).items():
        points = {
            load: (outcome.output_tok_s, outcome.p95_ms[key], None)
            for load, outcome in sorted(state.latest.items())
            if outcome.output_tok_s and key in outcome.p95_ms
        }
        near = {load: point for load, point in points.items() if point[1] <= _MOST_OVER * limit}
        if not (points := near or points):
            continue
        lines = []
        for name, broke in (("served", False), ("overloaded", True)):
            if loads := [x for x in points if bool(state.latest[x].broke) == broke]:
                ends = dict.fromkeys(study.question.load_text(x) for x in (loads[0], loads[-1]))
                lines.append(Curve(f"{name}: {' to '.join(ends)}", [points[x] for x in loads]))
        about = f"On {machine(results[-1])}. Each point is a load; the line is the limit."
        title = f"{_LIMIT_NAMES[key]} against throughput, p95 in ms"
        yield charts.curves(title, about, "output tok/s of all streams", lines, limit=limit)
