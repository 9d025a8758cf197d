"""The parts of `tune`'s strategy, on grids whose best settings are known."""

import math
import random

import pytest

from benchlock.hardware import target
from benchlock.manifest.engine import Engine
from benchlock.records.weights import Shape
from benchlock.studies.tune import rounds, screening
from benchlock.studies.tune.screening import Trial, fit_probabilities
from benchlock.studies.tune.strategy import space_of
from standins import sysfs
from support import SHAPE, make_params

GRID = [
    {"gpu_layers": layers, "threads": threads, "ubatch": ubatch}
    for layers in range(4, 36, 4)
    for threads in (2, 4, 6, 8, 12, 16)
    for ubatch in (128, 256, 512, 1024, 2048)
]


def speed_of(gpu_layers, threads, ubatch):
    """More layers are faster until the memory ends. 6 threads and a ubatch of 512 are best."""
    if gpu_layers + ubatch / 256 > 27:
        return None
    penalty = (1 + 0.3 * math.log2(threads / 6) ** 2) * (1 + 0.1 * math.log2(ubatch / 512) ** 2)
    return 1000 / (40 - gpu_layers) / penalty


@pytest.mark.parametrize("seed", range(3))
def test_screening_finds_the_best_of_240_settings_in_58_noisy_launches(seed):
    space = space_of(GRID)
    draw = random.Random(seed)
    trials = []
    while chosen := screening.next_round(space, trials, 58 - len(trials)):
        for candidate in chosen:
            speed = speed_of(**GRID[candidate])
            trials.append(Trial(candidate, speed and speed * draw.gauss(1, 0.02), not speed))
    assert len(trials) <= 58
    assert GRID[screening.winner(space, trials)] == {"gpu_layers": 24, "threads": 6, "ubatch": 512}


@pytest.mark.parametrize(
    ("gpu_layers", "ubatch", "fits"),
    [(10, 128, "surely"), (20, 2048, "never"), ("all", 512, "never"), ("all", 128, "perhaps")],
)
def test_what_needs_more_than_a_failure_cannot_fit_and_less_than_a_success_must(
    gpu_layers, ubatch, fits
):
    grid = [(layers, size) for layers in (10, 20, "all") for size in (128, 512, 2048)]
    space = space_of([{"gpu_layers": layers, "ubatch": size} for layers, size in grid])
    probabilities = fit_probabilities(space, [grid.index((10, 512))], [grid.index((20, 512))])
    probability = probabilities[grid.index((gpu_layers, ubatch))]
    assert {0: "never", 1: "surely"}.get(probability, "perhaps") == fits


@pytest.mark.parametrize(
    ("shape", "placed"),
    [
        ({}, set()),
        ({"tensor_bytes": 1 << 37}, {"gpu_layers"}),
        (
            {"tensor_bytes": 1 << 37, "expert_bytes": 1 << 36},
            {"gpu_layers", "cpu_moe_layers", "mmap"},
        ),
    ],
)
def test_layers_and_experts_are_searched_only_where_memory_is_tight(sysroot, shape, placed):
    sysfs.amd_gpu(sysroot)
    params, card = make_params("generate", context=4096), target.resolve(None, (), None)
    engine, shape = Engine(kind="llama.cpp"), Shape(**SHAPE | shape)
    found = rounds.default_candidates(params, engine, ["threads"], card, shape, lossy=False)
    assert found[0].keys() == {"ubatch", "flash_attention"} | placed
