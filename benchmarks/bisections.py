"""Measure how often `bisect` is right, on seeded machines that fail at random.

Usage: bisections.py [RUNS]

There are 64 commits. Launches have 2% of noise, and the machine loses 10% of its speed over the
first 120. The strategy, its retries and its conclusion are the real ones; only the launches and
builds are simulated. Where there are faults:

- 3% of launches fail, and an outage of 1 to 200 s begins in 10% of rounds;
- in 5% of rounds another program slows the machine by 5 to 30%, from a random launch onwards;
- 5% of commits never build, and another 5% build but never run.
"""

import statistics
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from benchlock.analysis.commands import nowhere
from benchlock.analysis.stats.drift_fit import Launches
from benchlock.manifest.params import FEWEST_LAUNCHES
from benchlock.studies.bisect.bisection import SURE, Comparison
from benchlock.studies.bisect.strategy import (
    BisectAnswer,
    BisectQuestion,
    BisectRound,
    BisectStudy,
    Failure,
    Outcome,
    Search,
)

COMMITS = 64
STEP = 0.05
DRIFT = 0.10
DRIFT_LAUNCHES = 120
LAUNCH_S = 1


@dataclass
class Machine:
    """Runs a round as an A/B does: one failed launch voids its pair, and two end the round."""

    random: np.random.Generator
    speeds: Sequence[float]
    noise: float = 0.02
    has_faults: bool = False
    never_run: Collection[int] = ()
    now_s: float = 0
    outage_ends_s: float = 0
    launches: int = 0

    def launch(self, commit: int) -> float | None:
        self.now_s += LAUNCH_S
        self.launches += 1
        is_unlucky = self.has_faults and self.random.random() < 0.03
        if is_unlucky or commit in self.never_run or self.now_s < self.outage_ends_s:
            return None
        drift = DRIFT * min(1, self.launches / DRIFT_LAUNCHES)
        return self.speeds[commit] * (1 - drift) * self.random.normal(1, self.noise)

    def run(self, asked: BisectRound) -> Outcome:
        assert asked.commits
        assert asked.pairs
        self.now_s += asked.wait_s
        if self.has_faults and self.random.random() < 0.1:
            self.outage_ends_s = self.now_s + 200 ** self.random.random()
        is_disturbed = self.has_faults and self.random.random() < 0.05
        slowdown = self.random.uniform(0.7, 0.95) if is_disturbed else 1
        slow_from = self.launches + self.random.integers(asked.launches)
        speeds: list[float] = []
        heads: list[bool] = []
        failures = []
        # The pair numbered -1 warms up.
        for pair in range(-1, asked.pairs):
            order = (True, False) if pair > 0 and pair % 2 else (False, True)
            measured = []
            for is_head in order:
                if not (speed := self.launch(asked.commits[is_head])):
                    failures.append(Failure(asked.commits[is_head], "failed: an injected fault"))
                    break
                measured.append(speed * (slowdown if self.launches > slow_from else 1))
            if failures[1:]:
                return Outcome([], failures[-1:])
            if pair >= 0 and measured[1:]:
                speeds += measured
                heads += order
        launches = Launches(speeds, tuple(heads))
        assert launches.pairs >= FEWEST_LAUNCHES
        return Outcome([Comparison(asked.commits, launches.gain(), asked.pairs)])


def name(number: int) -> str:
    return f"{number:040x}"


def bisect(
    machine: Machine, never_build: Collection[int] = (), budget_s: float | None = None
) -> tuple[BisectAnswer | None, str | None]:
    """Run a whole study, and return its answer and its reason for being inconclusive."""
    commits = list(map(name, range(len(machine.speeds))))
    # Simulated rounds never look inside a test.
    question = BisectQuestion.model_construct(commits=commits, cells=[None])
    study = BisectStudy(
        schema=1, kind="bisect", method=4, name="", budget_s=budget_s, question=question
    )
    outcomes: list[Outcome] = []
    while asked := (search := Search(study, outcomes)).next():
        if unbuilt := [number for number in asked.commits if number in never_build]:
            study.unbuilt[name(unbuilt[0])] = "it never builds"
            continue
        began_s = machine.now_s
        outcomes.append(machine.run(asked))
        timed = asked.model_copy(update={"seconds": machine.now_s - began_s})
        study = study.model_copy(update={"asked": [*study.asked, timed]})
    return search.conclusion(nowhere)


def simulate(runs: int, steps: int, has_faults: bool) -> tuple[Counter[str], float]:
    """Return how often each kind of ending came, and the median number of launches."""
    endings = Counter[str]()
    launches = []
    for seed in range(runs):
        random = np.random.default_rng(seed)
        culprits = random.choice(np.arange(1, COMMITS + 1), steps, replace=False)
        factor = 1 + random.choice([-STEP, STEP])
        speeds = [factor ** np.sum(culprits <= number) for number in range(COMMITS + 1)]
        broken = random.permutation(np.arange(1, COMMITS))[: 6 if has_faults else 0].tolist()
        machine = Machine(random, speeds, has_faults=has_faults, never_run=broken[:3])
        answer, reason = bisect(machine, broken[3:])
        named = (answer.commits or [answer.commit or ""]) if answer else []
        if reason:
            endings["second step" if reason.startswith("more than one") else "inconclusive"] += 1
        elif not steps or any(name(culprit) not in named for culprit in culprits):
            is_one_of_them = any(name(culprit) in named for culprit in culprits)
            endings["partial" if is_one_of_them else "wrong"] += 1
        else:
            endings["right" if len(named) == 1 else "right range"] += 1
        launches.append(machine.launches)
    return endings, statistics.median(launches)


def main() -> None:
    runs = int(sys.argv[1]) if sys.argv[1:] else 200
    is_met = True
    for steps, has_faults in ((1, False), (1, True), (0, True), (2, False), (2, True)):
        endings, launches = simulate(runs, steps, has_faults)
        holds = endings["wrong"] <= round(1 - SURE, 9) * runs
        counts = ", ".join(f"{ending} {count}" for ending, count in endings.most_common())
        case = f"5% steps: {steps}, {'with' if has_faults else 'no'} faults"
        print(f"{case}: {counts}; median {launches:g} launches{'' if holds else '   MISSED'}")
        is_met &= holds
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
