"""The strategy of `bisect`, on the seeded machines of benchmarks/bisections.py."""

import math

import numpy as np
import pytest

from benchlock.analysis.stats.estimates import Estimate
from benchlock.studies.bisect.bisection import Bisection, Comparison
from bisections import Machine, bisect, name, simulate


def machine(*steps, **faults):
    """Return a quiet machine of 16 commits, whose speed changes at each (commit, factor)."""
    speeds = [math.prod(factor for at, factor in steps if at <= number) for number in range(17)]
    return Machine(np.random.default_rng(0), speeds, noise=0.003, **faults)


def test_random_faults_give_no_wrong_answer():
    endings, _ = simulate(25, steps=1, has_faults=True)
    assert endings["wrong"] == 0
    assert endings["right"] + endings["right range"] >= 17


@pytest.mark.parametrize(
    ("culprit", "broken", "named"),
    [(1, (), [1]), (16, (), [16]), (5, (8,), [5]), (5, (4, 5), [4, 5, 6])],
)
@pytest.mark.parametrize("builds", [False, True])
def test_broken_commits_are_skipped_and_make_a_range_beside_them(culprit, broken, named, builds):
    runs_not, builds_not = (broken, ()) if builds else ((), broken)
    answer, reason = bisect(machine((culprit, 1.1), never_run=runs_not), builds_not)
    assert (answer.commits or [answer.commit], reason) == (list(map(name, named)), None)
    assert answer.change_percent == pytest.approx(10, abs=1)


def test_equal_ends_are_not_searched():
    equal = machine()
    assert bisect(equal)[0] is None
    assert equal.launches == 5 * 14


@pytest.mark.parametrize(
    "steps", [[(3, 0.8), (11, 0.95)], [(3, 0.9), (4, 0.9)], [(3, 0.5), (11, 1.8)]]
)
def test_a_second_step_is_noticed(steps):
    answer, reason = bisect(machine(*steps))
    assert answer.commit in [name(at) for at, _ in steps]
    assert reason.startswith("more than one commit")


@pytest.mark.parametrize(("seconds", "is_answered"), [(40, True), (1000, False)])
def test_an_outage_is_waited_for_and_blames_no_commit(seconds, is_answered):
    class Interrupted(Machine):
        def launch(self, commit):
            if self.launches == 20:
                self.outage_ends_s = self.now_s + seconds
            return super().launch(commit)

    answer, reason = bisect(Interrupted(**vars(machine((8, 0.9)))))
    assert answer.commit == (name(8) if is_answered else None)
    assert reason is None if is_answered else "an injected fault" in reason


def test_the_budget_is_kept():
    timed = machine((8, 0.9))
    answer, reason = bisect(timed, budget_s=40)
    assert (reason, name(8) in answer.commits) == ("the budget is spent", True)
    assert timed.now_s <= 40


def test_confirmations_are_averaged_and_ones_that_disagree_are_a_contradiction():
    def after(*confirmations):
        spans = [((0, 2), -0.3, 6), ((0, 1), -0.3, 4), *(((0, 1), log, 6) for log in confirmations)]
        rounds = [[Comparison(span, Estimate(log, 0.005, 8), pairs)] for span, log, pairs in spans]
        return Bisection(2, rounds)

    assert after(-0.28, -0.3).confirmed.value == pytest.approx(-0.29)
    assert after(-0.28, -0.3).contradiction is None
    assert after(0, -0.6).contradiction
    assert after(-0.1).unexplained.value == pytest.approx(-0.2)
