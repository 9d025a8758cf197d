"""`capacity` against simulated servers whose capacity is known: capacities.py

A server has so many slots and a queue. Its samples go through the real judge and strategy.
"""

import heapq
import math
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from benchlock.analysis.judge import METHOD, judge
from benchlock.base.units import MILLISECOND
from benchlock.manifest.params import Params
from benchlock.measure.traffic import pace_of
from benchlock.records.plan import Plan
from benchlock.records.result import Result
from benchlock.records.samples import Entry, Sample
from benchlock.records.study import CapacityAnswer, CapacityQuestion, Study
from benchlock.studies.capacity import Capacity, params_of
from benchlock.studies.strategy import concluded

TOKENS, FIRST_MS, STEP_MS = 33, 80, 10
LIFE_S = (FIRST_MS + STEP_MS * (TOKENS - 1)) / 1000
By = Literal["concurrency", "rate"]
_STACK = {"id": "0" * 64, "image": "cpu", "backend": "cpu", "files": {}, "arguments": {}}
_ENVIRONMENT = {
    "hardware": {"name": "cpu", "title": "CPU", "gpus": []},
    "host": {},
    "runtime": {"name": "native"},
    "stack": _STACK | {"engines": {}},
    "engines": {},
}


@dataclass(frozen=True)
class Server:
    slots: int
    noise: float = 0.02
    client_ms: float = 0
    """What each request under way adds to the wait of one to be sent."""

    def samples(self, params: Params, draw: random.Random) -> Iterator[Sample]:
        free_at, begun, count = [0] * self.slots, 0, params.requests or 1
        for repeat in range(params.repeats):
            for offset in pace_of(params, repeat).offsets_ns or [0] * count:
                pace = math.exp(draw.gauss(0, self.noise)) * MILLISECOND
                first = max(begun + offset, free_at[0]) + round(FIRST_MS * pace)
                last = first + round(STEP_MS * (TOKENS - 1) * pace)
                heapq.heapreplace(free_at, last)
                times = {"start_ns": begun + offset, "end_ns": last, "first_token_ns": first}
                counts = {"prompt_tokens": 64, "output_tokens": TOKENS, "chunks": TOKENS}
                wait = round(self.client_ms * (params.concurrency or 1) * MILLISECOND)
                place = {"launch": 0, "repeat": repeat, "warmup": False}
                more = {"last_token_ns": last, "wait_ns": wait, "cached_tokens": 0}
                yield Sample.model_validate(place | times | counts | more)
            begun = max(free_at)

    def run(self, params: Params, draw: random.Random) -> Result:
        now, samples = datetime.now(UTC), list(self.samples(params, draw))
        names = {"schema": 1, "run_id": "run", "created_at": now, "salt": "", "manifest": {}}
        cells = [{"id": "cell", "params": params, "given_weights": False}]
        rest = {"environment": _ENVIRONMENT, "models": {}, "cells": cells, "schedule": []}
        entry = Entry(cell="cell", launch=0, started_at=now, log="", samples=samples)
        return judge(Plan.model_validate(names | rest), [entry])


def searched(server: Server, by: By, seed: int = 0, **values: object) -> Study:
    names = {"workload": "serve", "engine": "e", "model": "m", "format": "gguf", "device": "server"}
    sizes = {"prompt_tokens": 64, "output_tokens": TOKENS, "slots": 8, "launches": 1}
    cell = Params.model_validate(names | sizes | {"max_ttft_ms": 3 * FIRST_MS} | values)
    question = CapacityQuestion(by=by, cell=cell.model_copy(update={"probe": False}))
    study = Study(
        schema=1, kind="capacity", method=METHOD, name="", budget_s=None, question=question
    )
    results, draw = list[Result](), random.Random(seed)
    while asked := Capacity(study, results).next():
        study = study.model_copy(update={"asked": [*study.asked, asked]})
        results.append(server.run(params_of(question, asked), draw))
    return concluded(study, results)


def outcome(slots: int, by: By, **values: object) -> tuple[float, int]:
    """The answer's error as a share of the truth, and the probes to spare."""
    study = searched(Server(slots), by, slots, **values)
    assert isinstance(study.answer, CapacityAnswer), study.reason
    truth = slots / LIFE_S if by == "rate" else slots
    found = study.answer.concurrency or study.answer.rate or 0
    return found / truth - 1, 2 * math.ceil(math.log2(truth)) + 4 - len(study.asked)


def main() -> None:
    loose: dict[str, object] = {"arrival": "constant", "max_ttft_ms": 60_000}
    cases: list[tuple[str, By, range, float, dict[str, object]]] = [
        ("1 to 18 streams", "concurrency", range(1, 19), 0, {}),
        ("19 to 1,000 streams", "concurrency", range(19, 1001, 49), 0.1, {}),
        ("even arrivals, TTFT limited", "rate", range(2, 100, 7), 0.1, {"arrival": "constant"}),
        ("even arrivals, only the queue tells", "rate", range(2, 100, 7), 0.1, loose),
        ("scattered, likewise", "rate", range(2, 100, 7), 0.1, loose | {"arrival": "scattered"}),
    ]
    missed = False
    for title, by, sizes, most, values in cases:
        errors, spare = zip(*(outcome(slots, by, **values) for slots in sizes), strict=True)
        wrong, long = sum(abs(each) > most for each in errors), sum(each < 0 for each in spare)
        missed |= bool(wrong or long)
        print(
            f"{title}: {len(sizes)} servers, errors {min(errors):+.1%} to {max(errors):+.1%}; "
            f"{wrong} off by over {most:.0%}, {long} took too many probes"
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
