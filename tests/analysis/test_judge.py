import pytest
from scipy import stats

from benchlock.analysis.stats.statistics import summarize
from support import decodes, judged, make_entry, make_params, make_trace, outcomes

# A token adds this much to the f16 K and V caches of Llama 2 7B.
KV_BYTES = 512 * 1024


def test_the_interval_rests_on_launch_means():
    metric = summarize("decode_tok_s", "engine", [[[10], [12]], [[20], [22]], [[33], [35]]])
    means = [11, 21, 34]
    assert metric.ci95 == pytest.approx(stats.t.interval(0.95, 2, 22, stats.sem(means)))
    assert metric.stdev == pytest.approx(stats.tstd([10, 12, 20, 22, 33, 35]))
    assert (metric.n, metric.mean, metric.median, metric.min, metric.max) == (6, 22, 21, 10, 35)
    assert (metric.cv, metric.interval_over) == (metric.stdev / 22, "launches")


def test_one_launch_says_that_it_covers_repeats_and_one_value_has_no_spread():
    assert summarize("ttft_ms", "client", [[[1], [2]]]).interval_over == "repeats"
    single = summarize("ttft_ms", "client", [[[1]]])
    assert (single.ci95, single.stdev, single.cv, single.p90) == (None, None, None, None)


def test_warm_ups_and_pilots_enter_no_metric():
    slow = decodes(100)[0].model_copy(update={"warmup": True})
    cell = judged(make_entry(decodes(50), pilot=True), make_entry([slow, *decodes(2, 2)]))
    assert cell.metrics["decode_tok_s"].mean == 64
    assert [sample.warmup for sample in cell.samples] == [True, True, False, False]


def test_a_failed_launch_fails_the_cell_until_it_is_made_up():
    failed = make_entry([], error="it crashed")
    assert (judged(failed).status, judged(failed).reason) == ("failed", "it crashed")
    again = judged(failed, make_entry(decodes(2)))
    assert (again.status, outcomes(again)["relaunched"]) == ("ok", "warn")


@pytest.mark.parametrize(
    ("evidence", "check"),
    [
        ({"gpu_weight_bytes": None, "devices": []}, "device_used"),
        ({"gpu_weight_bytes": 0}, "device_used"),
        ({"gpu_layers": 20}, "offload"),
        ({"report": {"size": 1000, "size_vram": 600}}, "offload"),
        ({"devices": ["llvmpipe (LLVM 19.1.7, 256 bits)"]}, "real_gpu"),
        ({"flash_attention": False}, "flash_attention"),
    ],
)
def test_a_false_figure_is_invalid_and_stays_in_the_file(evidence, check):
    cell = judged(
        make_entry(decodes(2), evidence=evidence), params=make_params(flash_attention=True)
    )
    assert (cell.status, outcomes(cell)[check]) == ("invalid", "fail")
    assert cell.metrics["decode_tok_s"].mean == 64


def test_a_gpu_figure_under_the_cpus_name_is_invalid():
    assert judged(make_entry(decodes(2)), params=make_params(device="cpu")).status == "invalid"


@pytest.mark.parametrize(("sensor", "status"), [("nvml", "invalid"), ("amdgpu", "ok")])
def test_flat_memory_refutes_the_engine_on_nvidia_only(sensor, status):
    flat = make_trace(3, lambda _: {"memory_mib": 300}, sensor)
    assert judged(make_entry(decodes(2), traces=[flat])).status == status


@pytest.mark.parametrize(("tok_s", "outcome"), [(300, "pass"), (330, "fail")])
def test_physics_allows_15_percent_over_the_bandwidth(tok_s, outcome):
    assert outcomes(judged(make_entry(decodes(128 / tok_s))))["physics"] == outcome


def test_physics_counts_passes_and_not_tokens():
    [sample] = decodes(1, tokens=16 * 128)
    batch = make_entry([sample.model_copy(update={"prompt_tokens": 16 * 128, "prefill_ns": 1})])
    cell = judged(batch, params=make_params("batch", batch_size=16))
    assert outcomes(cell)["physics"] == "pass"
    caches = 16 * (128 + 64) * KV_BYTES
    assert cell.metrics["mbu"].mean == pytest.approx(128 * (3.75e9 + caches) / 1e12)


def test_physics_counts_only_active_experts_and_offloaded_weights():
    fast = decodes(128 / 900)
    experts = judged(make_entry(fast), shape={"pass_bytes": 1_000_000_000})
    partly = judged(make_entry(fast, evidence={"gpu_weight_bytes": 1_000_000_000}))
    assert outcomes(experts)["physics"] == outcomes(partly)["physics"] == "pass"


@pytest.mark.parametrize(
    "data",
    [
        {"hardware": {"bandwidth_gb_s": None}},
        {"shape": {"pass_bytes": 140_000_000}},
        {"params": make_params(args=["--model-draft", "small.gguf"])},
    ],
)
def test_physics_is_unknown_where_it_does_not_bind(data):
    assert outcomes(judged(make_entry(decodes(0.001)), **data))["physics"] == "unknown"


def test_shares_of_the_cards_limits():
    metrics = judged(make_entry(decodes(1.28))).metrics
    assert metrics["mbu"].mean == pytest.approx(100 * (3.75e9 + 64 * KV_BYTES) / 1e12)
    assert metrics["mfu"].mean == pytest.approx(100 * 2 * 6.6e9 / 1e14)


@pytest.mark.parametrize(("cache_type", "share"), [("f16", 1), ("q8_0", 34 / 64)])
def test_the_share_of_bandwidth_counts_the_cache_at_a_depth(cache_type, share):
    params = make_params(depth=8000, cache_type_k=cache_type, cache_type_v=cache_type)
    mbu = judged(make_entry(decodes(2.56)), params=params).metrics["mbu"].mean
    assert mbu == pytest.approx(50 * (3.75e9 + 8064 * KV_BYTES * share) / 1e12)


def test_the_share_of_bandwidth_counts_the_experts_of_a_whole_batch():
    # Of 3.2 GB of experts, a token takes a quarter, and two tokens take 7 in 16 on average.
    shape = {"expert_bytes": 3_200_000_000, "pass_bytes": 1_350_000_000, "kv_values": 0}
    entry = make_entry(decodes(1, tokens=2 * 128))
    cell = judged(entry, params=make_params("batch", batch_size=2), shape=shape)
    assert cell.metrics["mbu"].mean == pytest.approx(128 * (0.55e9 + 1.4e9) / 1e12)


@pytest.mark.parametrize(
    "settings", [{"args": ["-ot", "exps=CPU"]}, {"args": ["-ncffn", "8"]}, {"gpu_layers": "auto"}]
)
def test_tensors_on_the_cpu_leave_no_share_of_the_gpus_limits(settings):
    entry = make_entry(decodes(2), evidence={"gpu_weight_bytes": 3_000_000_000})
    cell = judged(entry, params=make_params(**settings))
    assert cell.status == "ok"
    assert cell.unknown["mbu"] == cell.unknown["mfu"] == "only a part of the model is on the GPU"


def ramp(at):
    """900 W outside the seconds from 2 to 8, and from 100 to 220 W within them."""
    return {"power_w": 100 + 20 * (at - 2) if 2 <= at <= 8 else 900}


def test_energy_covers_the_measured_window_alone():
    metrics = judged(make_entry(decodes(2, 2, 2, start=2), traces=[make_trace(10, ramp)])).metrics
    assert metrics["power_w"].mean == pytest.approx(160, rel=0.005)
    assert metrics["energy_j"].mean == pytest.approx(320, rel=0.005)
    assert metrics["mj_per_token"].mean == pytest.approx(2500, rel=0.005)
    assert (metrics["energy_j"].method, metrics["energy_j"].scope) == ("integrated", "board")


@pytest.mark.parametrize(
    ("samples", "reason"),
    [(decodes(2, 2.9, start=2), "needs 5 s"), (decodes(*[0.2] * 30, gap=0.02), "too short")],
)
def test_energy_is_withheld_where_the_sensor_cannot_resolve_it(samples, reason):
    cell = judged(make_entry(samples, traces=[make_trace(10, ramp)]))
    assert reason in cell.unknown["energy_j"]


def test_the_counter_wins_and_a_disagreement_warns():
    trace = make_trace(7, lambda at: {"power_w": 65, "energy_j": 37 * at})
    cell = judged(make_entry(decodes(6), traces=[trace]))
    assert cell.metrics["power_w"].mean == pytest.approx(37)
    assert outcomes(cell)["energy_methods"] == "warn"


@pytest.mark.parametrize(("reason", "outcome"), [("power cap", "pass"), ("power brake", "warn")])
def test_throttling_warns_but_a_power_cap_does_not(reason, outcome):
    cell = judged(make_entry(decodes(2), traces=[make_trace(3, lambda _: {"throttle": [reason]})]))
    assert (cell.status, outcomes(cell)["throttling"]) == ("ok", outcome)


def test_a_full_card_under_wsl_warns():
    trace = make_trace(3, lambda at: {"memory_mib": 8150 if at > 0 else 100})
    cell = judged(make_entry(decodes(2), traces=[trace]), host={"wsl": True})
    assert outcomes(cell)["wsl_spill"] == "warn"
