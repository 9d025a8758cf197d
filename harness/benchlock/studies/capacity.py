"""The most load that meets the limits: bracket it, narrow it, and confirm both sides afresh."""

import math
from collections.abc import Sequence

from benchlock.analysis.commands import Locate
from benchlock.base.units import count_text
from benchlock.manifest.params import Params
from benchlock.records.result import Result
from benchlock.records.study import CapacityAnswer, CapacityQuestion, Round, Study
from benchlock.studies.probes import Probe, probe_of

SEARCH_REQUESTS = 20
CONFIRM_REQUESTS = 60
# The two sides of the edge end up this near. Under 25 streams that makes them neighbours.
NEAR = 1.04
# Four halvings bring a doubled rate within this.
NEAR_RATE = 1.05
# A queue shows its growth only over several of its requests' lives.
SHORTEST_S = 3
LIVES = 10
MOST_LOAD = 10_000
LEAST_RATE = 0.001
MOST_REQUESTS = 20_000
MOST_PROBES = 40
# A lone stream, which as a rate stands for the least load there is.
LONE = 0.0


def params_of(question: CapacityQuestion, asked: Round) -> Params:
    """Only the load changes. The server keeps its slots and its context."""
    cell, load, requests = question.cell, asked.load, asked.requests or 1
    changes: dict[str, object] = {"rate": None, "arrival": None, "warmup": min(1, cell.warmup)}
    if question.by == "rate" and load:
        changes = {"rate": load, "concurrency": None, "requests": requests, "repeats": 1}
        changes |= {"warmup": 0}
    else:
        streams = int(load or 1)
        each = streams * question.turns
        changes |= {"concurrency": streams, "requests": each, "repeats": math.ceil(requests / each)}
    # The confirmations are what check the output.
    return cell.model_copy(update=changes | {"probe": cell.probe and asked.purpose == "confirm"})


def _rounded(rate: float) -> float:
    return max(LEAST_RATE, float(f"{rate:.3g}"))


class Capacity:
    def __init__(self, study: Study, results: Sequence[Result]) -> None:
        assert isinstance(study.question, CapacityQuestion)
        self._study, self._question = study, study.question
        self._by_rate = study.question.by == "rate"
        self.probes: list[tuple[Round, Probe]] = []
        for asked, result in zip(study.asked, results, strict=False):
            [cell] = result.cells
            assert cell.params == params_of(study.question, asked)
            self.probes.append((asked, probe_of(cell)))
        # A later probe of a load overrules an earlier one.
        self.latest = {asked.load or LONE: probe for asked, probe in self.probes}
        self._confirmed = {a.load or LONE for a, _ in self.probes if a.purpose == "confirm"}
        self.above = min((load for load, p in self.latest.items() if p.broke), default=None)
        served = (load for load, probe in self.latest.items() if not probe.broke)
        self.below = max((x for x in served if self.above is None or x < self.above), default=None)

    @property
    def launches_to_come(self) -> float:
        return 3 if self.above is not None else 8

    def _life_s(self) -> float:
        """Of a request, at the highest load that was served."""
        served = self.latest.get(self.below) if self.below is not None else None
        return served.p95_ms.get("max_e2e_ms", 0) / 1000 if served else 0

    def _between(self) -> float | None:
        """The next load of the search, or null once the edge is found."""
        below, above, start = self.below, self.above, self._question.start
        if not self.probes:
            return LONE if self._by_rate else start or 1
        if above is None:
            # As much as two streams would send.
            first = start or _rounded(2 / max(self._life_s(), 1 / MOST_LOAD))
            return min(MOST_LOAD, 2 * below if below else first)
        if self._by_rate and not below:
            return _rounded(above / 2) if above else None
        if not below:
            return above // 2 or None
        if self._by_rate:
            return _rounded(math.sqrt(below * above)) if above > NEAR_RATE * below else None
        return (below + above) // 2 if above > max(below + 1, NEAR * below) else None

    def _round(self, load: float, confirms: bool) -> Round:
        requests = CONFIRM_REQUESTS if confirms else SEARCH_REQUESTS
        if self._by_rate and load:
            seconds = max(SHORTEST_S, LIVES * self._life_s()) * (2 if confirms else 1)
            requests = min(MOST_REQUESTS, max(requests, math.ceil(load * seconds)))
        return Round(
            purpose="confirm" if confirms else "search", load=load, requests=requests, launches=1
        )

    def _obstacle(self) -> str | None:
        for asked, probe in self.probes[-1:]:
            if probe.flaw:
                at = load_text(self._question, asked.load)
                return f"the run at {at} shows nothing: {probe.flaw}"
        if self.below is None and self.above is not None and self._between() is None:
            lone = self.latest[self.above]
            if lone.broke == "errors" and not lone.within:
                return "the server fails even a lone stream's requests; see the last round"
        # A slow client thins the load, and adds to the latencies. That matters near the edge.
        edge = (self.below, self.above if self._between() is None else None)
        for load in (each for each in edge if each is not None):
            if detail := self.latest[load].client:
                return (
                    f"the client is the bottleneck at {load_text(self._question, load)}: {detail}; "
                    "run benchlock on a faster or a separate machine"
                )
        if self.below == MOST_LOAD:
            return f"no limit broke at {load_text(self._question, MOST_LOAD)}; tighten the limits"
        if self._by_rate and self.above == LEAST_RATE and not self.below:
            return "a lone stream is served, but no rate is"
        return None

    def _due(self) -> Round | None:
        if (load := self._between()) is not None:
            return self._round(load, confirms=False)
        open_sides = (x for x in (self.below, self.above) if x not in (None, *self._confirmed))
        return next((self._round(x or LONE, confirms=True) for x in open_sides), None)

    def next(self) -> Round | None:
        if self._obstacle() or len(self.probes) >= MOST_PROBES or self._study.launches_left < 1:
            return None
        return self._due()

    def conclusion(self, _locate: Locate, /) -> tuple[CapacityAnswer | None, str | None]:
        if obstacle := self._obstacle():
            return None, obstacle
        if self._due():
            why = "the budget ran out; raise --budget, with --resume"
            if len(self.probes) >= MOST_PROBES:
                why = f"the edge kept moving for {MOST_PROBES} runs; is the server's speed steady?"
            return None, why
        assert self.above is not None
        below, above = self.latest.get(self.below or -1), self.latest[self.above]
        assert above.broke
        return CapacityAnswer(
            concurrency=None if self._by_rate else int(self.below or 0),
            rate=(self.below or 0) if self._by_rate else None,
            limited_by=above.broke,
            broke_at=self.above,
            output_tok_s=below.output_tok_s if below else None,
        ), None


def load_text(question: CapacityQuestion, load: float | None) -> str:
    if question.by == "rate" and load:
        return f"{load:g} requests/s"
    what = "conversation" if question.cell.workload == "conversation" else "stream"
    return count_text(round(load or 1), what)
