"""The figures and checks of requests, from samples whose truth is known."""

import random

import pytest
from scipy import stats

from benchlock.analysis.judge import judge
from benchlock.analysis.stats.statistics import ratio
from benchlock.base.units import MILLISECOND as MS
from benchlock.recipes.stack import EngineBuild
from benchlock.records.plan import PlannedCell
from benchlock.records.samples import Probe, Sample
from benchlock.report.formats import FORMATS
from support import details, judged, make_entry, make_params, make_plan, make_trace, outcomes


def request(prefill_ms=100, step_ms=10, start_ms=0, repeat=0, **values):
    """128 tokens after a prompt of 512."""
    first, decode = round((start_ms + prefill_ms) * MS), round(127 * step_ms * MS)
    usual = {
        "launch": 0,
        "warmup": False,
        "start_ns": round(start_ms * MS),
        "first_token_ns": first,
        "last_token_ns": first + decode,
        "end_ns": first + decode + MS,
        "prompt_tokens": 512,
        "fixed_tokens": 1,
        "prefill_ns": round(prefill_ms * MS),
        "output_tokens": 128,
        "decode_tokens": 127,
        "decode_ns": decode,
        "chunks": 128,
    }
    return Sample(repeat=repeat, **(usual | values))


def cell_of(*samples, evidence=None, traces=(), workload="generate", plan=None, **params):
    entry = make_entry(list(samples) or [request()], evidence=evidence, traces=list(traces))
    return judged(entry, params=make_params(workload, **params), **plan or {})


def test_a_request_is_rated_by_both_clocks():
    means = {name: metric.mean for name, metric in cell_of().metrics.items()}
    assert means["prefill_tok_s"] == 5110
    assert means["decode_tok_s"] == means["client_decode_tok_s"] == 100
    assert (means["ttft_ms"], means["itl_ms"], means["e2e_ms"]) == (100, 10, 1370)


@pytest.mark.parametrize(
    ("values", "rate"),
    [({"fixed_tokens": 32}, 4800), ({"fixed_tokens": 32, "cached_tokens": 0}, 5120)],
)
def test_the_template_is_subtracted_unless_the_server_says_that_it_was_computed(values, rate):
    assert cell_of(request(**values)).metrics["prefill_tok_s"].mean == rate


def test_a_shared_prefix_gives_no_prefill_rate_without_the_servers_count():
    assert "shared prefix" in cell_of(request(shared_tokens=400)).unknown["prefill_tok_s"]


@pytest.mark.parametrize("sizes", [[4] * 32, [1] + [4] * 31 + [3], [8] + [1] * 120])
def test_itl_is_right_with_the_first_chunks_count_and_truly_bounded_without(sizes):
    times = {"first_token_ns": (90 + 10 * sizes[0]) * MS, "chunks": len(sizes)}
    assert cell_of(request(first_tokens=sizes[0], **times)).metrics["itl_ms"].mean == 10
    blind = cell_of(request(**times))
    low, high = blind.bounds["itl_ms"]
    assert low <= 10 <= high == blind.metrics["chunk_gap_ms"].mean
    assert {"itl_ms", "client_decode_tok_s"} <= blind.unknown.keys()


def test_chunks_that_came_together_with_the_first_are_not_in_its_time():
    late = request(first_token_ns=130 * MS, first_chunks=4)
    assert cell_of(late).metrics["itl_ms"].mean == 10


@pytest.mark.parametrize(
    ("values", "params", "check", "outcome"),
    [
        ({"prompt_tokens": 258}, {}, "prompt_length", "fail"),
        ({"prompt_tokens": 540}, {}, "prompt_length", "warn"),
        (
            {"fewest_prompt_tokens": 900},
            {"prompt": "p", "prompt_tokens": None},
            "prompt_length",
            "fail",
        ),
        ({"output_tokens": 1, "decode_tokens": 0}, {}, "output_length", "fail"),
        ({"output_tokens": 9}, {}, "output_length", "fail"),
        ({"output_tokens": 9}, {"prompt": "p"}, "output_length", "warn"),
        ({"output_tokens": 40}, {}, "output_length", "warn"),
        ({"cached_tokens": 500}, {}, "cache_hit", "fail"),
        # Ollama 0.24 on a CPU, with a prompt that it has seen: 19,266 tokens a second.
        (
            {"prefill_ms": 17, "prompt_tokens": 328},
            {"device": "cpu", "prompt_tokens": 328},
            "cache_hit",
            "fail",
        ),
        # A fast card, on which a short prompt does take about as long as one token.
        ({"prefill_ms": 12, "prompt_tokens": 64}, {"prompt_tokens": 64}, "cache_hit", "pass"),
        ({"client_cpu_ns": 1300 * MS}, {}, "client_load", "warn"),
        ({"wait_ns": 20 * MS}, {"workload": "serve", "rate": 1.0}, "client_load", "warn"),
    ],
)
def test_a_request_that_is_not_what_was_asked_shows(values, params, check, outcome):
    cell = cell_of(
        request(**values),
        evidence={"gpu_weight_bytes": 0} if "device" in params else None,
        **params,
    )
    assert outcomes(cell)[check] == outcome
    assert cell.status == ("invalid" if outcome == "fail" else "ok")


@pytest.mark.parametrize(
    ("concurrency", "unset", "outcome"),
    [(2, ["context", "slots"], None), (8, ["context", "slots"], "warn"), (2, [], "warn")],
)
def test_an_external_servers_own_settings_warn_only_if_streams_queue(concurrency, unset, outcome):
    evidence = {"context": 1024, "slots": 4, "unset": unset}
    asked = {"context": 256, "slots": 16, "concurrency": concurrency}
    cell = cell_of(evidence=evidence, workload="serve", **asked)
    assert outcomes(cell).get("settings") == outcome


@pytest.mark.parametrize(("waited_ms", "status"), [(150, "ok"), (2500, "invalid")])
def test_an_external_ollama_that_loads_the_model_again_gives_no_figure(waited_ms, status):
    plan = make_plan(make_params("generate"))
    plan.environment.engines["e"] = EngineBuild(
        kind="ollama", version=None, pinned=False, binaries={}, outside="loopback"
    )
    samples = [request(queue_ns=80 * MS), request(queue_ns=waited_ms * MS, repeat=1)]
    entry = make_entry(samples, evidence={"load_ns": 3000 * MS})
    assert judge(plan, [entry]).cells[0].status == status


def test_repeats_far_quicker_than_their_warm_up_came_from_the_cache():
    warm_up, again = (request(ms, prompt_tokens=320, warmup=ms > 99) for ms in (400, 12))
    assert outcomes(cell_of(warm_up, again, prompt_tokens=320))["cache_hit"] == "fail"
    honest = request(30, prompt_tokens=320)
    assert outcomes(cell_of(warm_up, honest, prompt_tokens=320))["cache_hit"] == "pass"


@pytest.mark.parametrize(
    ("texts", "outcome"),
    [
        ([" 25, 26, 27, 2"], "pass"),
        ([" own own own own own own own own own", "Sure: 25, 26, 27"], "pass"),
        (["We need to go on with the list that the user gave"], "warn"),
        (["GGGGGGGGGGGGGGGGGGGG"], "fail"),
        (["!!!!!!!!!!!!", "<unused7><unused7><unused7>"], "fail"),
        ([" 2, 2, 2, 2, 2, 2, 2, 2, 2, 2"], "fail"),
        (["\ufffd\ufffd a\ufffd"], "fail"),
        (["ingsby мир 東京 שלום rugs"], "fail"),
        (["Harbor tidyverse ostrich Plc glimpse zoning parcel Yates mould"], "fail"),
        ([""], "unknown"),
    ],
)
def test_garbage_cannot_win(texts, outcome):
    cell = cell_of(evidence={"probe": Probe(texts=texts)})
    assert outcomes(cell)["output_text"] == outcome
    assert cell.launches[0].evidence.probe.texts == texts


@pytest.mark.parametrize(("busy", "status"), [(90, "ok"), (3, "invalid")])
def test_a_silent_engine_needs_the_cards_word(busy, status):
    trace = make_trace(2, lambda _: {"busy_percent": busy, "memory_mib": 500})
    silent = {"gpu_weight_bytes": None, "devices": [], "gpu_layers": None, "layers": None}
    plan = {"size": 3_800_000_000}
    assert cell_of(evidence=silent, traces=[trace], plan=plan).status == status


def test_ollamas_own_list_is_not_believed_against_a_card_whose_memory_stays_flat():
    listed = {"gpu_weight_bytes": None, "report": {"size": 10**9, "size_vram": 10**9}}
    cell = cell_of(evidence=listed, traces=[make_trace(2, lambda _: {"memory_mib": 500})])
    assert "memory grew by 0" in cell.reason


def test_energy_under_load_counts_the_time_once_and_leaves_out_a_cold_load():
    trace = make_trace(9, lambda at: {"power_w": 50 if at < 2 else 200})
    streams = [request(2100, 50, load_ns=2000 * MS) for _ in range(4)]
    cell = cell_of(*streams, traces=[trace], workload="serve", concurrency=4)
    assert cell.metrics["energy_j"].mean == pytest.approx(200 * 6.451)
    assert cell.metrics["mj_per_token"].mean == pytest.approx(200 * 6451 / 512)


def test_a_build_without_this_processors_vectors_or_with_a_profiler_warns():
    params = make_params("generate", device="cpu")
    plan = make_plan(params, host={"cpu_flags": ["avx", "avx2"]})
    plan.environment.engines["e"] = EngineBuild(
        kind="llama.cpp", version=None, pinned=False, binaries={}
    )
    slow = {"gpu_weight_bytes": 0, "cpu_features": ["SSE3", "AVX"], "command": ["perf", "record"]}
    found = details(judge(plan, [make_entry([request()], evidence=slow)]).cells[0])
    assert found["vector_instructions"] == "warn: the build lacks AVX2, which this processor has"
    assert found["release_build"].endswith("slower: perf")


def noisy_launches(draw, slowing=0.0):
    """A quiet machine's noise, and one repeat in twenty that something else gets in the way of."""

    def factor():
        return draw.lognormvariate(0, 0.03) * (draw.uniform(1, 3) if draw.random() < 0.05 else 1)

    def sample(launch, index):
        times = 100 * factor(), 10 * factor() * (1 + slowing * index), 5000 * index
        return request(*times, repeat=max(0, index - 1), launch=launch, warmup=not index)

    return [make_entry([sample(n, index) for index in range(6)], launch=n) for n in range(3)]


@pytest.mark.slow
def test_clean_runs_are_seldom_doubted_and_a_real_drift_is_seen():
    draw, params = random.Random(1), make_params("generate", launches=3)
    cells = [judged(*noisy_launches(draw), params=params) for _ in range(300)]
    assert sum(cell.status != "ok" for cell in cells) < 3
    assert sum("drift" in outcomes(cell) for cell in cells) < 9
    heating = [judged(*noisy_launches(draw, 0.05), params=params) for _ in range(20)]
    assert sum("drift" in outcomes(cell) for cell in heating) >= 10


def test_the_ratios_interval_is_welchs_on_the_logarithms():
    one, other = [100, 104, 111], [50, 51, 49, 53]
    found = ratio(*([[[value]] for value in side] for side in (one, other)))
    logs = [stats.boxcox(side, 0) for side in (one, other)]
    expected = stats.ttest_ind(*logs, equal_var=False).confidence_interval()
    assert stats.boxcox(found.ci95, 0) == pytest.approx(list(expected))


def rivalry(own, other, parameters=None, entries=None):
    """The result of one cell, and of the baseline's cell for another model of its family."""
    plan = make_plan(own)
    weights = plan.models["m"]
    shape = weights.shape.model_copy(update={"parameters": parameters or weights.shape.parameters})
    plan.models["n"] = weights.model_copy(update={"sha256": "2" * 64, "shape": shape})
    plan.manifest["models"] = {name: {"path": name, "family": "f"} for name in "mn"}
    cells = [PlannedCell(id=n, params=p, baseline="base") for n, p in (("a", own), ("b", other))]
    entries = entries or [make_entry([request(step_ms=step)]) for step in (10, 20)]
    journal = [e.model_copy(update={"cell": name}) for e, name in zip(entries, "ab", strict=True)]
    return judge(plan.model_copy(update={"cells": cells}), journal)


def generating(**values):
    return make_params("generate", context=1024, **values)


@pytest.mark.parametrize(
    ("parameters", "words"), [(1_000_000, "a toy model"), (1_500_000_000, "4.5 times the size")]
)
def test_models_of_different_sizes_are_refused_as_a_comparison(parameters, words):
    result = rivalry(generating(), generating(engine="base", model="n"), parameters)
    assert not result.cells[0].baseline.ratios
    assert words in FORMATS["md"](result)


def test_the_table_says_what_differs_and_an_invalid_baseline_gives_no_ratio():
    own, other = generating(format="apr"), generating(engine="base", model="n")
    entries = [
        make_entry([request()], evidence={"context": 4096}),
        make_entry([request(step_ms=20)]),
    ]
    result = rivalry(own, other, entries=entries)
    assert "2.00x" in FORMATS["md"](result)
    assert result.cells[0].baseline.differs == [
        "different files (apr against gguf)",
        "context 4096 against 1024",
    ]
    entries[1] = make_entry([request(cached_tokens=511)])
    assert (
        rivalry(own, other, entries=entries).cells[0].baseline.refused
        == "the baseline's test gave no valid figure"
    )


def test_a_batch_is_compared_with_the_time_in_which_all_streams_decode():
    sizes = {"batch_size": 2, "prompt_tokens": 512}
    batch = make_params("batch", **sizes)
    streams = make_params("batch", engine="base", slots=2, context=768, **sizes)
    whole = request(prompt_tokens=1024, output_tokens=256, decode_tokens=254, chunks=None)
    # The second stream's prefill holds the first one up, and is not decoding.
    served = [
        request(step_ms=20, joint_chunks=127, first_token_ns=at * MS, last_token_ns=3140 * MS)
        for at in (100, 600)
    ]
    result = rivalry(batch, streams, entries=[make_entry([whole]), make_entry(served)])
    assert result.cells[0].baseline.ratios["decode_tok_s"].ratio == pytest.approx(2)
    assert "a batch against 2 served streams" in FORMATS["md"](result)
