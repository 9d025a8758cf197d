"""What `capacity` found, and a table of its probes."""

from collections.abc import Iterator

from benchlock.bundle.study_contents import StudyResults
from benchlock.manifest.params import describe
from benchlock.records.study import CapacityAnswer, CapacityQuestion
from benchlock.report.layout import Answer, Sheet, Table
from benchlock.report.tables import number
from benchlock.studies.capacity import Capacity, load_text
from benchlock.studies.probes import WITHIN_PERCENT

NAMES = {"max_ttft_ms": "TTFT", "max_itl_ms": "ITL", "max_e2e_ms": "e2e"}


def limits_of(question: CapacityQuestion) -> dict[str, float]:
    return {key: limit for key in NAMES if (limit := getattr(question.cell, key))}


def _answer(search: Capacity, question: CapacityQuestion, found: CapacityAnswer) -> Answer:
    limits = limits_of(question)
    within = " and ".join(f"{NAMES[key]} {limit:g} ms" for key, limit in limits.items())
    over = search.latest[found.broke_at]
    share, broke = f"{over.within} of {over.requests} requests", found.limited_by
    why = {
        "errors": f"requests fail, and only {share} meet the limits",
        "queue": "the limits still hold, but the queue keeps growing",
    }.get(broke, f"{broke} breaks, and only {share} meet the limits")
    details = [f"At {load_text(question, found.broke_at)}, {why}."]
    if not (load := found.concurrency or found.rate):
        return Answer(f"No load meets {within}.", details)
    if found.output_tok_s:
        details.insert(0, f"Together they get {number(found.output_tok_s)} tok/s.")
    headline = f"{load_text(question, load)}, with {WITHIN_PERCENT}% of requests within {within}."
    return Answer(headline, details)


def _table(names: list[str], search: Capacity, question: CapacityQuestion) -> Table:
    limits, rows = limits_of(question), []
    for name, (asked, probe) in zip(names, search.probes, strict=False):
        load = f"{asked.load:g}" if asked.load else "lone"
        figures = [load, f"{probe.within} of {probe.requests}"]
        measured = probe.output_tok_s, *map(probe.p95_ms.get, limits)
        figures += (number(each) if each else "" for each in measured)
        found = "nothing" if probe.flaw else probe.broke or "served"
        rows.append([name.removeprefix("round-"), asked.purpose, *figures, found])
    head = ["req/s" if question.by == "rate" else "streams", "within", "tok/s"]
    head += (f"p95 {NAMES[key]}" for key in limits)
    return Table(["round", "for", *head, "found"], rows, frozenset(head))


def _notes(whole: StudyResults, question: CapacityQuestion) -> Iterator[str]:
    at_any_load = question.cell.model_copy(update={"concurrency": None, "rate": None})
    yield f"The test is {describe(at_any_load)}."
    engines = (each.environment.engines.get(question.cell.engine) for each in whole.results[:1])
    if any(each and not each.outside for each in engines):
        yield f"The server had {question.cell.slots} slots at every load. Latencies are in ms."
    if question.by == "concurrency":
        yield "The streams start together, which is harder on a server than a steady trickle."


def sheet_of(whole: StudyResults, question: CapacityQuestion) -> Sheet:
    found, search = whole.study.answer, Capacity(whole.study, whole.results)
    return Sheet(
        heading=[],
        tables=[_table(whole.study.rounds, search, question)],
        notes=list(_notes(whole, question)),
        answers=[_answer(search, question, found)] if isinstance(found, CapacityAnswer) else [],
    )
