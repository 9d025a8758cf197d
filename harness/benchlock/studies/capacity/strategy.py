"""The strategy of `capacity`: double the load until a limit breaks, then bisect and confirm.

Errors that a full server does not explain are treated as a temporary fault. The strategy then waits
until a lighter load is served again, and blames a load only if the errors keep returning at it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from pydantic import Field

from benchlock.analysis.commands import Locate
from benchlock.analysis.study import (
    FEWEST_ATTEMPTS,
    RECURRENCES,
    Conclusion,
    Strategy,
    failure_streak,
    is_hopeless,
    pause_s,
)
from benchlock.base.units import count_text
from benchlock.base.validation import Record
from benchlock.manifest.params import Params
from benchlock.records.reasons import OUTAGES, Code
from benchlock.records.result import Result
from benchlock.records.study import Question, Round, Study
from benchlock.studies.capacity.load_outcome import WITHIN_PERCENT, LoadOutcome, outcome_of

SEARCH_REQUESTS = 20
CONFIRM_REQUESTS = 60
# Several bursts tell a stream that never gets a slot from one that was unlucky.
CONFIRM_BURSTS = 3
# Bisection ends when the two sides are within this factor. Under 25 streams, they are neighbours.
RESOLUTION = 1.04
# Four halvings bring a doubled rate within this factor.
RATE_RESOLUTION = 1.05
# Chance does not move the capacity by this factor, so rounds that disagree by more contradict.
BEYOND_CHANCE = 1.25
# A queue shows its growth only in a run that lasts as long as several requests.
SHORTEST_S = 3
REQUEST_DURATIONS = 10
MOST_LOAD = 10_000
LEAST_RATE = 0.001
MOST_REQUESTS = 20_000
MOST_ROUNDS = 40
# In a study of rates, this load stands for a single stream, which is the least load there is.
SINGLE_STREAM = 0.0
Purpose = Literal["search", "confirm", "check"]


class CapacityQuestion(Question):
    kind: Literal["capacity"] = "capacity"
    by: Literal["concurrency", "rate"]
    cell: Params
    """The test, with its latency limits and the server's settings."""
    start: float | None = None
    """The first load. If it is null, the pace of a single stream gives the first rate."""
    turns: int = Field(default=1, ge=1)
    """The fewest requests that a stream sends in one repeat."""

    def load_text(self, load: float | None) -> str:
        if self.by == "rate" and load:
            return f"{load:g} requests/s"
        noun = "conversation" if self.cell.workload == "conversation" else "stream"
        return count_text(round(load or 1), noun)


class CapacityAnswer(Record):
    concurrency: int | None = None
    rate: float | None = None
    """Either this or `concurrency` is set. It is 0 if even a single stream misses the limits."""
    limited_by: str
    """The key of the limit that broke, `errors`, or `queue` for one that kept growing."""
    broke_at: float
    output_tok_s: float | None


class CapacityRound(Round):
    load: float | None = None
    requests: int | None = None


class CapacityStudy(Study):
    answer: CapacityAnswer | None = None
    asked: Sequence[CapacityRound] = ()
    question: CapacityQuestion

    def figures(self) -> dict[str, float | None]:
        return {key: getattr(self.answer, key, None) for key in (self.question.by, "output_tok_s")}

    def last_round_text(self) -> str:
        return self.question.load_text(self.asked[-1].load)


class Attempt(NamedTuple):
    """A round of the study that has ended, with its load and its outcome."""

    number: int
    step: CapacityRound
    load: float
    outcome: LoadOutcome


def params_of(question: CapacityQuestion, step: CapacityRound) -> Params:
    """Return a round's test. Only the load changes: the server keeps its slots and its context."""
    cell = question.cell
    requests = step.requests or 1
    changes: dict[str, object]
    if question.by == "rate" and step.load:
        changes = {"rate": step.load, "concurrency": None, "requests": requests}
        changes |= {"repeats": 1, "warmup": 0}
    else:
        streams = int(step.load or 1)
        per_repeat = streams * question.turns
        changes = {"rate": None, "arrival": None, "concurrency": streams, "requests": per_repeat}
        changes |= {"repeats": math.ceil(requests / per_repeat), "warmup": min(1, cell.warmup)}
    # Only the confirmations check the engine's output.
    return cell.model_copy(update=changes | {"probe": cell.probe and step.purpose == "confirm"})


def _round_rate(rate: float) -> float:
    return max(LEAST_RATE, float(f"{rate:.3g}"))


def _bracket(latest: Mapping[float, LoadOutcome]) -> tuple[float | None, float | None]:
    """Return the highest served load below the lowest failed one, and that failed load."""
    above = min((load for load, outcome in latest.items() if outcome.broke), default=None)
    return max((load for load in latest if above is None or load < above), default=None), above


class Capacity(Strategy):
    """The state of a capacity study, derived from its rounds."""

    def __init__(self, study: CapacityStudy, results: Sequence[Result]) -> None:
        self._study = study
        self.question = study.question
        self._load_text = study.question.load_text
        self._by_rate = study.question.by == "rate"
        self._lightest = SINGLE_STREAM if self._by_rate else 1
        self.attempts: list[Attempt] = []
        for number, (step, result) in enumerate(zip(study.asked, results, strict=False)):
            [cell] = result.cells
            if cell.params != params_of(study.question, step):
                raise ValueError(f"round {number + 1} ran another test than the question's")
            self.attempts.append(Attempt(number, step, step.load or 0, outcome_of(cell)))
        # A recovery check that fails shows that the fault goes on, and says nothing of its load.
        self._evidence = [
            attempt
            for attempt in self.attempts
            if not attempt.outcome.flaw
            and not (attempt.step.purpose == "check" and attempt.outcome.broke)
        ]
        # A later round at a load overrules an earlier one.
        self.latest = {attempt.load: attempt.outcome for attempt in self._evidence}
        self._served = [attempt.load for attempt in self._evidence if not attempt.outcome.broke]
        self.below, self.above = _bracket(self.latest)
        faults = [attempt.outcome.is_fault for attempt in self.attempts]
        self._streak = failure_streak(study, faults)

    @property
    def launches_to_come(self) -> float:
        return 3 if self.above is not None else 8

    def _request_s(self) -> float:
        """Return how long a request takes at the highest load that was served."""
        served = self.latest.get(self.below) if self.below is not None else None
        return served.p95_ms.get("max_e2e_ms", 0) / 1000 if served else 0

    def _midpoint(self, below: float | None, above: float) -> float | None:
        """Return the load halfway between these two, or None if they are close enough."""
        if self._by_rate and not below:
            return _round_rate(above / 2) if above else None
        if not below:
            return above // 2 or None
        if self._by_rate:
            return (
                _round_rate(math.sqrt(below * above)) if above > RATE_RESOLUTION * below else None
            )
        return (below + above) // 2 if above > max(below + 1, RESOLUTION * below) else None

    def _next_load(self) -> float | None:
        """Return the next load to try, or None once the capacity is bracketed closely enough."""
        below = self.below
        above = self.above
        if not self.latest:
            return self._lightest if self._by_rate else self.question.start or 1
        if above is None:
            # The first rate is what two streams would send.
            first = self.question.start or _round_rate(2 / max(self._request_s(), 1 / MOST_LOAD))
            return min(MOST_LOAD, 2 * below if below else first)
        if (midpoint := self._midpoint(below, above)) is not None or not below:
            return midpoint
        if below < (admitted := self.latest[above].admitted or 0):
            return admitted
        # Bisection assumes one edge, but an engine may be slow at one batch size only.
        if not self._by_rate and above == max(self.latest) < MOST_LOAD:
            return math.floor(BEYOND_CHANCE * above) + 1
        return None

    def _round_at(self, load: float, purpose: Purpose) -> CapacityRound:
        confirms = purpose == "confirm"
        # The first check after a fault comes at once, since the load may be to blame after all.
        wait = pause_s(len(self._streak) - 1 if purpose == "check" else len(self._streak))
        requests = CONFIRM_REQUESTS if confirms else SEARCH_REQUESTS
        if self._by_rate and load:
            seconds = max(SHORTEST_S, REQUEST_DURATIONS * self._request_s()) * (1 + confirms)
            requests = min(MOST_REQUESTS, max(requests, math.ceil(load * seconds)))
        elif confirms:
            requests = max(requests, CONFIRM_BURSTS * int(load) * self.question.turns)
        return CapacityRound(purpose=purpose, load=load, requests=requests, launches=1, wait_s=wait)

    def _failures_at(self, load: float) -> list[LoadOutcome]:
        """Return the outcomes of the rounds that failed at a load since it was last served."""
        failures: list[LoadOutcome] = []
        for attempt in self._evidence:
            if attempt.load == load:
                failures = [*failures, attempt.outcome] if attempt.outcome.broke else []
        return failures

    def _is_confirmed(self, load: float) -> bool:
        broke = bool(self.latest[load].broke)
        failures = self._failures_at(load)
        clear = sum(not outcome.is_fault for outcome in failures)
        if broke and len(failures) < RECURRENCES and (clear < 2 or failures[-1].is_fault):
            return False
        # Another server may answer after --resume, so earlier confirmations do not count.
        return any(
            (attempt.load, attempt.step.purpose) == (load, "confirm")
            and bool(attempt.outcome.broke) == broke
            and attempt.number >= self._study.resumed_after
            for attempt in self._evidence
        )

    def _recovery_round(self) -> CapacityRound | None:
        """After a fault, return a round at a light load that checks if the server is back."""
        failed = self.attempts[len(self.attempts) - len(self._streak) :]
        if all(attempt.outcome.flaw for attempt in failed):
            return None
        lighter = (load for load in self._served if load <= failed[0].load / 2)
        return self._round_at(max(lighter, default=self._lightest), "check")

    def _needed_round(self) -> CapacityRound | None:
        """Return the round that the answer needs next, whatever the budget."""
        if check := self._recovery_round():
            return check
        above = self.above
        if above is not None and self.latest[above].is_fault and len(self._failures_at(above)) == 1:
            return self._round_at(above, "search")
        if (load := self._next_load()) is not None:
            return self._round_at(load, "search")
        for load in (self.below, above):
            if load is not None and not self._is_confirmed(load):
                return self._round_at(load, "confirm")
        return None

    def _lasting_fault(self) -> str | None:
        """Return the reason to give up, if the latest rounds show a fault that will not pass."""
        recent = self.attempts[self._study.resumed_after :]
        if not recent:
            return None
        _, _, load, outcome = recent[-1]
        if outcome.flaw and not outcome.is_fault:
            return f"the run at {self._load_text(load)} cannot be used: {outcome.flaw}"
        # A server that reports an outage is worth a long wait, but a wrong URL or model is not.
        may_recover = self._served or outcome.error_codes & {*OUTAGES, Code.RATE_LIMITED}
        is_futile = not may_recover and len(self._streak) >= FEWEST_ATTEMPTS
        if is_futile or is_hopeless(self._streak):
            return (
                f"{len(self._streak)} runs in a row failed, the last at {self._load_text(load)}: "
                f"{outcome.flaw or outcome.error}. Fix that, and continue with --resume"
            )
        outcomes = (attempt.outcome for attempt in recent if attempt.step.purpose != "check")
        if sum(outcome.hit_rate_limit for outcome in outcomes) >= RECURRENCES:
            return (
                f"a rate limit keeps refusing requests at {self._load_text(load)}: "
                f"{outcome.error}. Lift it for this client, or measure the server behind it"
            )
        return None

    def _obstacle(self) -> str | None:
        """Return why the server's capacity cannot be found, such as a slow client, or None."""
        # A slow client thins the load and adds to the latencies, which matters near the edge.
        is_narrow = self.above is not None and self._midpoint(self.below, self.above) is None
        for load in (self.below, self.above if is_narrow else None):
            if load is not None and (detail := self.latest[load].client_overload):
                return (
                    f"the client is the bottleneck at {self._load_text(load)}: {detail}. "
                    "Run benchlock on a faster or a separate machine"
                )
        if self.below == MOST_LOAD:
            return f"no limit broke at {self._load_text(MOST_LOAD)}. Tighten the limits"
        if self._by_rate and self.above == LEAST_RATE and not self.below:
            return "a single stream is served, but no rate of requests is"
        return None

    def _contradiction(self, above: float) -> str | None:
        outcome = self.latest[above]
        cause = outcome.error if outcome.broke == "errors" else f"it missed {outcome.broke}"
        if outcome.hit_rate_limit:
            return f"a rate limit refused requests at {self._load_text(above)}: {cause}"
        most = max(self._served, default=-1)
        # Latencies near a limit fall on either side by chance, but errors at one load do not.
        if most > BEYOND_CHANCE * above or (
            most >= above and outcome.is_fault and not self._by_rate
        ):
            return (
                f"the rounds contradict each other: the server kept up with "
                f"{self._load_text(most)}, but not with {self._load_text(above)} ({cause}). "
                "Check that it is steady, and that nothing else uses it"
            )
        return None

    def _estimate_s(self, step: CapacityRound) -> float:
        """Estimate how long a round takes, from the last one that had figures."""
        timed = [attempt for attempt in self.attempts if attempt.outcome.repeat_s]
        if not timed:
            return step.wait_s + self._study.launch_s
        last = timed[-1]
        before = params_of(self.question, last.step)
        after = params_of(self.question, step)
        last_s = (last.step.seconds or 0) - last.step.wait_s
        start_s = max(0, last_s - (before.warmup + before.repeats) * last.outcome.repeat_s)
        if after.rate:
            return step.wait_s + start_s + (after.requests or 1) / after.rate + self._request_s()
        # A server that is full takes twice as long for twice the streams.
        slowdown = max(1, (after.concurrency or 1) / (before.concurrency or 1))
        repeat_s = slowdown * last.outcome.repeat_s if not before.rate else self._request_s()
        return step.wait_s + start_s + (after.warmup + after.repeats) * repeat_s

    def _is_out_of_rounds(self) -> bool:
        recent = [a for a in self._evidence if a.number >= self._study.resumed_after]
        return sum(attempt.step.purpose != "check" for attempt in recent) >= MOST_ROUNDS

    def next(self) -> CapacityRound | None:
        if self._lasting_fault() or self._obstacle() or self._is_out_of_rounds():
            return None
        step = self._needed_round()
        return step if step and self._estimate_s(step) <= self._study.left_s else None

    def conclusion(self, _locate: Locate, /) -> Conclusion:
        if obstacle := self._lasting_fault() or self._obstacle():
            return None, obstacle
        if self._study.method == 3 and self.conclusion_of_method_3()[0]:
            # Such a study ended by its own rules, and cannot be asked for today's further rounds.
            if self.above is None or self._midpoint(self.below, self.above) is not None:
                return None, "today's method needs more rounds than were run. Run the study again"
        elif step := self._needed_round():
            if self._is_out_of_rounds():
                errors = [attempt.outcome.error for attempt in self.attempts]
                last_error = next(filter(None, reversed(errors)), None)
                cause = f"its last error was {last_error}" if last_error else "its speed varies"
                return None, f"the server was not steady in {MOST_ROUNDS} runs: {cause}"
            # Bisection takes about as many rounds as doubling did.
            advice = self._study.budget_advice(self._study.spent_s + 4 * self._estimate_s(step))
            return None, f"the budget ran out. {advice}"
        assert self.above is not None
        if contradiction := self._contradiction(self.above):
            return None, contradiction
        return self._answer(self.latest), None

    def _answer(self, latest: Mapping[float, LoadOutcome]) -> CapacityAnswer:
        below, above = _bracket(latest)
        assert above is not None
        return CapacityAnswer(
            concurrency=None if self._by_rate else int(below or 0),
            rate=(below or 0) if self._by_rate else None,
            limited_by=str(latest[above].broke),
            broke_at=above,
            output_tok_s=latest[below].output_tok_s if below else None,
        )

    def conclusion_of_method_3(self) -> Conclusion:
        latest = {}
        for _, _, load, outcome in self.attempts:
            # Method 3 let 5% of the streams go without a slot, and took every error at its word.
            is_excused = 100 * outcome.within >= WITHIN_PERCENT * outcome.requests
            latest[load] = outcome
            if is_excused and outcome.admitted:
                latest[load] = replace(outcome, broke=None)
        below, above = _bracket(latest)
        confirmed = {load for _, step, load, _ in self.attempts if step.purpose == "confirm"}
        is_narrow = above is not None and self._midpoint(below, above) is None
        has_flaw = any(outcome.flaw for outcome in latest.values())
        if is_narrow and not has_flaw and {below, above} <= {None, *confirmed}:
            return self._answer(latest), None
        return None, "the edge was not confirmed"


RECORD = CapacityStudy
STRATEGY = Capacity
