"""Passing faults do not become answers, on the simulated machines of benchmarks/."""

import itertools
import math
import random

import pytest

from benchlock.studies.capacity.strategy import params_of
from capacities import Faults, Server, capacity_question, new_study, searched, simulated
from study_faults import capacity_verdict, tune_question, tune_run, tune_verdict, tuned

CRASH = "engine was killed by SIGSEGV"


def failing(*launches):
    """Return faults in which the launches with these numbers fail, counted from 0."""
    numbers = itertools.count()
    return Faults(fails_to_launch=lambda: next(numbers) in launches)


def capacity_of(server_for, budget_s=None):
    """Run a study in which `server_for(round)` is the server that each round meets."""
    question = capacity_question("concurrency")
    faults = Faults()
    draw = random.Random(0)

    def run(step):
        return server_for(step).run(params_of(question, step), draw, faults)

    return simulated(new_study(question, budget_s), run, faults, [])


@pytest.mark.parametrize("verdict_of", [capacity_verdict, tune_verdict])
def test_random_faults_give_no_wrong_answer(verdict_of):
    verdicts = list(map(verdict_of, range(6)))
    assert "wrong" not in verdicts
    assert "right" in verdicts


@pytest.mark.parametrize("outage", [(0, 20), (13, 15), (13, 60), (19, 25), (29, 33)])
def test_capacity_outlasts_an_outage(outage):
    study = searched(Server(11), "concurrency", faults=Faults([outage]))
    assert study.answer.concurrency == 11


def test_a_rate_limit_is_named_and_not_taken_for_a_number_of_streams():
    study = searched(Server(11), "concurrency", faults=Faults(quota=100))
    assert study.answer is None
    assert "429" in study.reason


def test_a_cap_on_concurrent_requests_is_an_answer_even_with_429():
    answer = searched(Server(5, refuses_with="HTTP 429: too many at once"), "concurrency").answer
    assert (answer.concurrency, answer.limited_by) == (5, "errors")


def test_a_server_that_stays_away_is_waited_for_and_then_resumed():
    question = capacity_question("concurrency")
    faults = Faults([(13, math.inf)])
    results = []

    def run(step):
        return Server(11).run(params_of(question, step), random.Random(0), faults)

    study = simulated(new_study(question), run, faults, results)
    assert "503" in study.reason
    assert 120 < faults.now_s < 180
    faults.outages = []
    resumed = study.model_copy(update={"resumed_after": len(results)})
    assert simulated(resumed, run, faults, results).answer.concurrency == 11


def test_a_server_that_falls_over_at_one_load_each_time_has_an_answer():
    class Fragile(Server):
        def run(self, params, draw, _faults):
            outages = [(0, math.inf)] if params.concurrency > 5 else []
            return super().run(params, draw, Faults(outages))

    assert capacity_of(lambda _: Fragile(11)).answer.concurrency == 5


def test_a_dip_at_one_load_is_a_contradiction_and_not_the_edge():
    study = capacity_of(lambda step: Server(2 if step.load == 4 else 11))
    assert study.answer is None
    assert "contradict" in study.reason


@pytest.mark.parametrize(("misled", "answer"), [(4, 6), (7, 6), (12, None)])
def test_a_confirmation_overrules_the_search_unless_they_are_far_apart(misled, answer):
    purposes = set()

    def server_for(step):
        purposes.add(step.purpose)
        return Server(6 if "confirm" in purposes else misled)

    study = capacity_of(server_for)
    assert (study.answer and study.answer.concurrency) == answer


@pytest.mark.parametrize("budget_s", [12, 20, 24])
def test_capacity_keeps_its_budget(budget_s):
    study = capacity_of(lambda _: Server(11), budget_s)
    assert study.spent_s <= budget_s
    assert "--budget" in study.reason


@pytest.mark.parametrize("launch", range(6))
def test_tune_tries_a_failed_launch_again(launch):
    answer = tuned([100, 80, 90, 110, 200], failing(launch)).answer
    assert (answer.settings, answer.verdict) == ({"threads": 4}, "faster")


def test_defaults_that_fail_once_are_still_advised_with_their_own_speed():
    answer = tuned([500, 100, 120, 140], failing(0)).answer
    assert (answer.settings, answer.verdict) == ({}, "slower")
    assert (answer.tok_s, answer.rejected_tok_s) == pytest.approx((500, 140), rel=0.05)


def test_defaults_that_always_crash_leave_the_winner_alone():
    answer = tuned([CRASH, 100, CRASH, 140], Faults()).answer
    assert (answer.settings, answer.default_tok_s) == ({"threads": 3}, None)


def test_a_lack_of_memory_is_not_tried_again():
    study = tuned([100, 110, "out of memory"], Faults())
    assert sum(step.candidates.count(1) for step in study.asked) == 1


def test_an_outage_in_the_confirmation_does_not_hand_the_win_to_the_second_best():
    speeds = [100, 120, 200]
    confirmed_at = tuned(speeds, Faults()).asked[:-1]
    start_s = sum(step.seconds for step in confirmed_at)
    study = tuned(speeds, Faults([(start_s, start_s + 30)]))
    assert [step.purpose for step in study.asked[-2:]] == ["confirm", "confirm"]
    assert study.answer.settings == {"threads": 2}


def test_an_engine_that_never_runs_is_named_soon():
    study = tuned([CRASH] * 4, Faults())
    assert CRASH in study.reason
    assert study.spent_s < 15


@pytest.mark.parametrize("budget_s", [10, 30, 45])
def test_tune_keeps_its_budget_and_the_one_that_it_advises_is_enough(budget_s):
    question = tune_question(4)
    faults = Faults()
    results = []
    run = tune_run(question, [100, 80, 90, 110, 200], random.Random(0), faults)
    study = simulated(new_study(question, budget_s), run, faults, results)
    assert study.spent_s <= budget_s
    if not study.answer:
        advised_s = 60 * int(study.reason.rpartition(" ")[2].removesuffix("m"))
        study = simulated(study.model_copy(update={"budget_s": advised_s}), run, faults, results)
    assert study.answer.verdict == "faster"
