"""The searches, on the seeded machines of benchmarks/searches.py."""

import math
import runpy

import numpy as np
import pytest

from benchlock.hardware import target
from benchlock.jobs.studies import ranges
from benchlock.manifest.engine import Engine
from benchlock.records.weights import Shape
from benchlock.studies.bisection import Bisection, Comparison
from benchlock.studies.speed_model import chances_to_fit
from benchlock.studies.tune import space_of
from standins import sysfs
from support import ROOT, SHAPE, make_params

SEARCHES = runpy.run_path(str(ROOT / "benchmarks/searches.py"))


def test_tune_is_near_the_best_far_more_often_than_the_best_of_as_many_launches():
    hits = dict.fromkeys(("tune", "best_of_n"), 0)
    for name in hits:
        for land, machine, whole in SEARCHES["_studies"](12):
            won = SEARCHES[name](land, machine, whole - 14)
            hits[name] += land.speeds[won] >= 0.97 * land.speeds.max()
            assert machine.launches <= whole - 14
    assert hits["tune"] >= 10 > hits["best_of_n"]


def test_bisect_meets_its_targets():
    assert all(holds for _, holds in SEARCHES["bisecting"](60))


def test_what_takes_more_than_a_failure_is_not_tried_and_what_takes_less_than_a_success_fits():
    grid = [{"gpu_layers": n, "ubatch": size} for n in (10, 20, "all") for size in (128, 512, 2048)]
    chances = chances_to_fit(space_of(grid), fitted=[1], too_large=[4])
    assert [math.ceil(each) + math.floor(each) for each in chances] == [2, 2, 1, 1, 0, 0, 1, 0, 0]


def bisected(speeds, broken=(), noise=0.005):
    random, rounds = np.random.default_rng(0), []
    while step := (state := Bisection(len(speeds) - 1, rounds, broken)).next():
        assert not {step.base, step.head} & set(broken)
        gain = math.log(speeds[step.head] / speeds[step.base])
        rounds.append(
            [Comparison(step.base, step.head, list(random.normal(gain, noise, step.pairs)))]
        )
    return state


@pytest.mark.parametrize(
    ("culprit", "broken", "found"),
    [(1, (), (0, 1)), (16, (), (15, 16)), (5, (8,), (4, 5)), (5, (4, 5), (3, 6))],
)
def test_bisect_steps_round_broken_commits_and_gives_a_range_beside_them(culprit, broken, found):
    state = bisected([110 if n >= culprit else 100 for n in range(17)], broken)
    assert state.likeliest == found
    assert state.confirmed.value == pytest.approx(math.log(1.1), abs=0.01)


def test_equal_ends_are_not_searched():
    state = bisected([100] * 17)
    assert (state.whole, state.confirmed) == (None, None)
    assert {(each.base, each.head) for [each] in state.rounds} == {(0, 16)}


@pytest.mark.parametrize(
    ("shape", "placed"),
    [
        ({}, set()),
        ({"tensor_bytes": 1 << 37}, {"gpu_layers"}),
        ({"tensor_bytes": 1 << 37, "expert_bytes": 1 << 36}, {"gpu_layers", "cpu_moe_layers"}),
    ],
)
def test_layers_and_experts_are_searched_only_where_memory_is_tight(sysroot, shape, placed):
    sysfs.amd_gpu(sysroot)
    params, card = make_params("generate", context=4096), target.resolve(None, (), None)
    engine, shape = Engine(kind="llama.cpp"), Shape(**SHAPE | shape)
    found = ranges.candidates(params, engine, ["threads"], card, shape, lossy=False)
    assert found[0].keys() == {"ubatch", "flash_attention"} | placed


def test_the_change_between_two_commits_is_that_of_all_its_confirmations():
    def pairs(base, head, log, count=6):
        return [Comparison(base, head, [log + 0.01 * (-1) ** n for n in range(count)])]

    rounds = [pairs(0, 2, -0.3), pairs(0, 1, -0.5, 4), pairs(0, 1, -0.2), pairs(0, 1, -0.4)]
    state = Bisection(2, rounds)
    assert list(state.changes) == [(0, 1), (0, 2)]
    assert state.changes[0, 1] == state.confirmed
    assert state.confirmed.value == pytest.approx(-0.3)
