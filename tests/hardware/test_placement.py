"""Experts on the CPU, and models that are split over cards."""

import pytest

from benchlock.base.units import GIB
from benchlock.hardware import target
from benchlock.manifest.engine import Engine
from benchlock.speed import estimates
from support import decodes, details, judged, make_entry, make_params, make_plan

EXPERTS = {"tensor_bytes": 20_000_000_000, "expert_bytes": 18_000_000_000}


@pytest.mark.parametrize(
    ("cards", "settings", "fits"),
    [
        (1, {}, False),
        (1, {"cpu_moe_layers": 8}, False),
        (1, {"cpu_moe_layers": 24}, True),
        (1, {"cpu_moe_layers": "all"}, True),
        (3, {}, True),
        (3, {"split_mode": "none"}, False),
        (3, {"tensor_split": "1/0/1"}, False),
    ],
)
def test_the_fit_counts_the_cards_in_use_and_not_the_experts_on_the_cpu(cards, settings, fits):
    plan = make_plan(make_params(**settings), shape=EXPERTS)
    hardware = plan.environment.hardware
    hardware = hardware.model_copy(update={"gpus": hardware.gpus * cards})
    engine, shape = Engine(kind="llama.cpp"), plan.models["m"].shape
    assert (estimates.too_large(plan.cells[0].params, engine, hardware, shape) is None) == fits


def test_a_partial_offload_is_not_refused_for_experts_that_are_all_on_the_cpu():
    params = make_params(gpu_layers=2, cpu_moe_layers="all")
    plan = make_plan(params, shape={"tensor_bytes": 400 * GIB, "expert_bytes": 390 * GIB})
    shape = plan.models["m"].shape
    engine = Engine(kind="llama.cpp")
    assert estimates.too_large(params, engine, plan.environment.hardware, shape) is None


def test_the_kv_cache_of_the_layers_on_the_cpu_must_fit_the_ram():
    shape = make_plan(make_params()).models["m"].shape
    hardware = target.resolve("4060", [], None, absent_ok=True).hardware
    # The weights take 3.6 GiB, and the KV cache 32 GiB.
    estimate = estimates.Estimator(hardware, 16 * GIB, depth=65536).estimate("m", shape)
    assert estimate.decode_tok_s is None
    assert "together" in estimate.unknown["decode_tok_s"]


def test_experts_on_the_cpu_are_no_failed_offload():
    entry = make_entry(decodes(4, 4), evidence={"gpu_weight_bytes": 1_900_000_000})
    cell = judged(entry, params=make_params(cpu_moe_layers="all"), shape=EXPERTS)
    assert cell.status == "ok"
    assert "the experts of all" in details(cell)["offload"]
    assert "mbu" in cell.unknown
