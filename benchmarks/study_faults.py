"""Measure whether `capacity` and `tune` turn passing faults into answers.

Usage: study_faults.py [RUNS]

Each seeded study meets an outage every minute or so, of 0.5 to 30 s, and one launch in ten fails
by chance. A quarter of the servers sit behind a gateway with a quota. The samples go through the
real judge and the real strategies. A study may be inconclusive, but its answer must be right.
"""

import itertools
import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Sequence

from benchlock.base.units import SECOND
from benchlock.manifest.params import Params
from benchlock.records.comparison import AbPlan, Pairing, StoredSide
from benchlock.records.result import Result
from benchlock.records.samples import Entry, Sample
from benchlock.records.study import Study
from benchlock.studies.capacity.strategy import CapacityAnswer
from benchlock.studies.tune.strategy import TuneAnswer, TuneQuestion, TuneRound, params_of
from capacities import LIFE_S, NOW, Faults, Server, judged, new_study, searched, simulated

LAUNCH_S = 2
NOISE = 0.02
# `tune` aims at settings within 3% of the best, and `capacity` at a rate within 10% of the truth.
NEAR = 0.97
NEAR_RATE = 0.1
# `tune` decides by a test at the 5% level. `capacity` has no such allowance.
ERROR_RATES = {"capacity": 0, "tune": 0.05}


def random_faults(draw: random.Random) -> Faults:
    starts = itertools.accumulate(draw.expovariate(1 / 60) for _ in range(60))
    outages = [(start, start + 0.5 * 60 ** draw.random()) for start in starts]
    quota = draw.uniform(60, 600) if draw.random() < 0.25 else math.inf
    return Faults(outages, quota, lambda: draw.random() < 0.1)


def capacity_verdict(seed: int) -> str:
    """Run one study of a server that queues or refuses, and say whether its answer is right."""
    draw = random.Random(seed)
    faults = random_faults(draw)
    if seed % 5:
        refusal = draw.choice([None, None, "HTTP 503: busy", "HTTP 429: too many at once"])
        server = Server(round(40 ** draw.random()), refuses_with=refusal)
        answer = searched(server, "concurrency", seed, faults).answer
        is_right = isinstance(answer, CapacityAnswer) and answer.concurrency == server.slots
    else:
        server = Server(draw.randint(2, 6))
        answer = searched(server, "rate", seed, faults, arrival="constant").answer
        rate = answer.rate if isinstance(answer, CapacityAnswer) else None
        is_right = abs((rate or 0) * LIFE_S / server.slots - 1) <= NEAR_RATE
    return "right" if is_right else "wrong" if answer else "inconclusive"


def tune_question(candidates: int, **values: object) -> TuneQuestion:
    """Return a question whose candidates have 1, 2, 3 and more threads. The defaults have none."""
    names = {"workload": "decode", "engine": "e", "model": "m", "format": "gguf"}
    sizes = {"device": "server", "output_tokens": 32, "launches": 1, "repeats": 1, "probe": False}
    cell = Params.model_validate(names | sizes | {"min_measured_s": 0} | values)
    settings = [{"threads": number + 1} for number in range(candidates)]
    return TuneQuestion(goal="decode_tok_s", cell=cell, candidates=settings)


def tune_run(
    question: TuneQuestion, speeds: Sequence[float | str], draw: random.Random, faults: Faults
) -> Callable[[TuneRound], Result]:
    """Return a function that runs a round. `speeds` has a speed or an error by thread count."""

    def launch(name: str, params: Params, number: int) -> Entry:
        speed = speeds[params.threads or 0]
        error = speed if isinstance(speed, str) else faults.refusal()
        if faults.fails_to_launch():
            error = "engine exited with code 1: port in use"
        faults.now_s += 0.2 if error else LAUNCH_S
        samples = []
        if not error:
            took_ns = round(32 * SECOND / float(speed) / draw.gauss(1, NOISE))
            times = {"start_ns": 0, "end_ns": took_ns, "decode_ns": took_ns}
            counts = {"output_tokens": 32, "decode_tokens": 32, "launch": number, "repeat": 0}
            samples = [Sample.model_validate(times | counts | {"warmup": False})]
        return Entry(cell=name, launch=number, started_at=NOW, log="", samples=samples, error=error)

    def run(step: TuneRound) -> Result:
        tests = [params_of(question, candidate) for candidate in step.candidates]
        launches = step.pairs or (step.launches if step.purpose == "confirm" else 1)
        tests = [question.cell, *tests] if step.pairs else tests
        cells = {f"c{n}": p.model_copy(update={"launches": launches}) for n, p in enumerate(tests)}
        if not step.pairs:
            order = itertools.product(range(launches), cells)
            return judged(cells, [launch(name, cells[name], number) for number, name in order])
        pairing = Pairing(base="c0", head="c1")
        sides = {"base": StoredSide(name="the defaults"), "head": StoredSide(name="the winner")}
        plan = AbPlan.model_validate(
            {"sides": sides, "pairings": [pairing], "margin_percent": 1, "metric": question.goal}
        )
        faults.now_s += 2 * LAUNCH_S  # the warm-ups
        journal = [launch(c, cells[c], n) for n in range(launches) for c in pairing.order(n)]
        return judged(cells, journal, duel=plan)

    return run


def tuned(
    speeds: Sequence[float | str], faults: Faults, seed: int = 0, budget_s: float | None = 1200
) -> Study:
    question = tune_question(len(speeds) - 1)
    run = tune_run(question, speeds, random.Random(seed), faults)
    return simulated(new_study(question, budget_s), run, faults, [])


def tune_verdict(seed: int) -> str:
    """Run one study of 4 to 8 candidates, of which one always crashes, and judge its advice."""
    draw = random.Random(seed)
    speeds = [draw.uniform(50, 150) for _ in range(draw.randint(5, 9))]
    crashing = draw.randrange(1, len(speeds))
    speeds[crashing] = 0
    outcomes = [speed or "engine was killed by SIGSEGV" for speed in speeds]
    answer = tuned(outcomes, random_faults(draw), seed).answer
    if not isinstance(answer, TuneAnswer):
        return "inconclusive"
    advised = answer.settings.get("threads", 0) if answer.verdict == "faster" else 0
    # Where it shows no gain, the true one must lie in its interval or be too small to matter.
    gain_percent = 100 * (max(speeds) / speeds[0] - 1)
    is_covered = not advised and answer.ci_percent and gain_percent <= answer.ci_percent[1]
    is_right = speeds[advised] >= NEAR * max(speeds) or is_covered
    return "right" if is_right and answer.default_tok_s else "wrong"


def main() -> None:
    runs = int(sys.argv[1]) if sys.argv[1:] else 200
    missed = False
    for kind, verdict_of in (("capacity", capacity_verdict), ("tune", tune_verdict)):
        verdicts = list(map(verdict_of, range(runs)))
        counts = Counter(verdicts)
        wrong = [seed for seed, verdict in enumerate(verdicts) if verdict == "wrong"]
        missed |= len(wrong) > ERROR_RATES[kind] * runs
        print(
            f"{kind}: {counts['right']} right, {counts['inconclusive']} inconclusive, "
            f"{len(wrong)} wrong" + (f" (seeds {wrong})" if wrong else ""),
            flush=True,
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
