"""Check `capacity` against simulated servers whose capacity is known.

A server has so many slots and a queue. Its samples go through the real judge and strategy.
"""

import heapq
import math
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from benchlock.analysis.judge import METHOD, judge
from benchlock.analysis.study import concluded, strategy_of
from benchlock.base.units import MILLISECOND, SECOND
from benchlock.manifest.params import Params
from benchlock.measure.traffic import pace_of
from benchlock.records.plan import Plan
from benchlock.records.result import Result
from benchlock.records.samples import Entry, Sample
from benchlock.records.study import Question, Study, parse_study
from benchlock.studies.capacity.strategy import (
    CapacityAnswer,
    CapacityQuestion,
    CapacityRound,
    params_of,
)

TOKENS, FIRST_MS, STEP_MS = 33, 80, 10
LIFE_S = (FIRST_MS + STEP_MS * (TOKENS - 1)) / 1000
START_S = 0.5
NOW = datetime.now(UTC)
By = Literal["concurrency", "rate"]
_STACK = {"id": "0" * 64, "image": "cpu", "backend": "cpu", "files": {}, "arguments": {}}
_ENVIRONMENT = {
    "hardware": {"name": "cpu", "title": "CPU", "gpus": []},
    "host": {},
    "runtime": {"name": "native"},
    "stack": _STACK | {"engines": {}},
    "engines": {},
}


def judged(cells: Mapping[str, Params], journal: Sequence[Entry], **more: object) -> Result:
    """Return the result of a simulated run."""
    names = {"schema": 1, "run_id": "run", "created_at": NOW, "salt": "", "manifest": {}}
    planned = [{"id": name, "params": p, "given_weights": False} for name, p in cells.items()]
    rest = {"environment": _ENVIRONMENT, "models": {}, "cells": planned, "schedule": []}
    return judge(Plan.model_validate(names | rest | more), journal)


@dataclass
class Faults:
    """A simulation's clock, and what goes wrong as it advances. By default, nothing does."""

    outages: Sequence[tuple[float, float]] = ()
    """The seconds at which each outage begins and ends."""
    quota: float = math.inf
    """The requests that a gateway lets through in any 30 s."""
    fails_to_launch: Callable[[], bool] = lambda: False
    now_s: float = 0
    let_through: deque[float] = field(default_factory=deque)

    def refusal(self, after_s: float = 0) -> str | None:
        """Return the error of a request that is sent so long from now, if it meets one."""
        at = self.now_s + after_s
        if any(start <= at < end for start, end in self.outages):
            return "HTTP 503: Loading model"
        while self.let_through and self.let_through[0] < at - 30:
            self.let_through.popleft()
        if len(self.let_through) >= self.quota:
            return "HTTP 429: Rate limit reached"
        self.let_through.append(at)
        return None


@dataclass(frozen=True)
class Server:
    slots: int
    noise: float = 0.02
    client_ms: float = 0
    """What each request under way adds to the wait of one to be sent."""
    refuses_with: str | None = None
    """The error with which a full server refuses a request. Without one, the request waits."""

    def samples(self, params: Params, draw: random.Random, faults: Faults) -> Iterator[Sample]:
        free_at = [0] * self.slots
        begun = 0
        for repeat in range(params.repeats):
            place = {"launch": 0, "repeat": repeat, "warmup": False}
            for offset in pace_of(params, repeat).offsets_ns or [0] * (params.requests or 1):
                start = begun + offset
                error = faults.refusal(start / SECOND)
                if error := error or (self.refuses_with if free_at[0] > start else None):
                    times = {"start_ns": start, "end_ns": start + MILLISECOND}
                    yield Sample.model_validate(place | times | {"error": error})
                    continue
                pace = math.exp(draw.gauss(0, self.noise)) * MILLISECOND
                first = max(start, free_at[0]) + round(FIRST_MS * pace)
                last = first + round(STEP_MS * (TOKENS - 1) * pace)
                heapq.heapreplace(free_at, last)
                times = {"start_ns": start, "end_ns": last, "first_token_ns": first}
                counts = {"prompt_tokens": 64, "output_tokens": TOKENS, "chunks": TOKENS}
                wait = round(self.client_ms * (params.concurrency or 1) * MILLISECOND)
                more = {"last_token_ns": last, "wait_ns": wait, "cached_tokens": 0}
                yield Sample.model_validate(place | times | counts | more)
            begun = max(*free_at, begun) + 2 * MILLISECOND

    def run(self, params: Params, draw: random.Random, faults: Faults) -> Result:
        faults.now_s += START_S
        samples = []
        error: str | None = "server exited with code 1: port in use"
        if not faults.fails_to_launch():
            samples = list(self.samples(params, draw, faults))
            faults.now_s += max(sample.end_ns for sample in samples) / SECOND
            error = samples[-1].error if all(sample.error for sample in samples) else None
        entry = Entry(cell="cell", launch=0, started_at=NOW, log="", samples=samples, error=error)
        return judged({"cell": params}, [entry])


def simulated(
    study: Study, run: Callable[[Any], Result], faults: Faults, results: list[Result]
) -> Study:
    """Run a study to its end on the simulation's clock. The new rounds are added to `results`."""
    while step := strategy_of(study, results).next():
        began_s = faults.now_s
        faults.now_s += step.wait_s
        results.append(run(step))
        timed = step.model_copy(update={"seconds": faults.now_s - began_s})
        study = study.model_copy(update={"asked": [*study.asked, timed]})
    return concluded(study, results)


def new_study(question: Question, budget_s: float | None = None) -> Study:
    fields = {"schema": 1, "kind": question.kind, "method": METHOD, "name": ""}
    return parse_study(fields | {"budget_s": budget_s, "question": question}, "the simulation")


def capacity_question(by: By, **values: object) -> CapacityQuestion:
    names = {"workload": "serve", "engine": "e", "model": "m", "format": "gguf", "device": "server"}
    sizes = {"prompt_tokens": 64, "output_tokens": TOKENS, "slots": 8, "launches": 1, "warmup": 0}
    cell = Params.model_validate(names | sizes | {"max_ttft_ms": 3 * FIRST_MS} | values)
    return CapacityQuestion(by=by, cell=cell.model_copy(update={"probe": False}))


def searched(
    server: Server, by: By, seed: int = 0, faults: Faults | None = None, **values: object
) -> Study:
    question = capacity_question(by, **values)
    draw = random.Random(seed)
    clock = faults or Faults()

    def run(step: CapacityRound) -> Result:
        return server.run(params_of(question, step), draw, clock)

    return simulated(new_study(question), run, clock, [])


def outcome(slots: int, by: By, **values: object) -> tuple[float, int]:
    """Return the answer's error as a share of the truth, and the rounds to spare."""
    study = searched(Server(slots), by, slots, None, **values)
    assert isinstance(study.answer, CapacityAnswer), study.reason
    truth = slots / LIFE_S if by == "rate" else slots
    answer = study.answer.concurrency or study.answer.rate or 0
    return answer / truth - 1, 2 * math.ceil(math.log2(truth)) + 4 - len(study.asked)


def main() -> None:
    loose: dict[str, object] = {"arrival": "constant", "max_ttft_ms": 60_000}
    cases: list[tuple[str, By, range, float, dict[str, object]]] = [
        ("1 to 18 streams", "concurrency", range(1, 19), 0, {}),
        ("19 to 1,000 streams", "concurrency", range(19, 1001, 49), 0, {}),
        ("even arrivals, TTFT limited", "rate", range(2, 100, 7), 0.1, {"arrival": "constant"}),
        ("even arrivals, only the queue tells", "rate", range(2, 100, 7), 0.1, loose),
        ("scattered, likewise", "rate", range(2, 100, 7), 0.1, loose | {"arrival": "scattered"}),
    ]
    missed = False
    for title, by, sizes, most, values in cases:
        errors, spare = zip(*(outcome(slots, by, **values) for slots in sizes), strict=True)
        wrong, long = sum(abs(value) > most for value in errors), sum(value < 0 for value in spare)
        # One more round may go to ruling out a dip, or to confirming an edge that has moved.
        missed |= bool(wrong) or min(spare) < -1
        print(
            f"{title}: {len(sizes)} servers, errors {min(errors):+.1%} to {max(errors):+.1%}; "
            f"{wrong} off by over {most:.0%}, {long} took over 2 log2(N) + 4 rounds"
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
