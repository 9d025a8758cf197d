"""Tests at a depth, against the server of known timing."""

import pytest

from benchlock.records.cell_key import shared_work
from support import details, inference_server, make_params, outcomes, run_in

ONCE = {"launches": 1, "warmup": 0, "repeats": 2, "probe": False, "depth": 600}
SIZES = {"prompt_tokens": 60, "output_tokens": 8}
SERVERS = {
    "caches": "cache,tells",
    "forgets": "tells",
    "hides-a-cache": "cache",
    "hides-none": "none",
}
MS_A_TOKEN = 0.5


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    timing = f"first=1,step=15,per_token={MS_A_TOKEN}"
    models = {name: {"served_as": f"{timing},{how}"} for name, how in SERVERS.items()}
    benchmarks = (
        {"workload": "generate", **SIZES},
        {"workload": ["prefill", "decode"], "model": ["caches", "forgets"], **SIZES},
        {"workload": "serve", "model": "caches", "chat": True, **SIZES}
        | {"concurrency": 3, "requests": 7},
    )
    with inference_server() as url:
        result, _ = run_in(
            tmp_path_factory.mktemp("depth"),
            *(ONCE | benchmark for benchmark in benchmarks),
            code=1,
            models=models,
            engines={"e": {"kind": "openai", "url": url}},
        )
    return {(cell.params.workload, cell.params.model): cell for cell in result.cells}


@pytest.mark.parametrize(
    "name", [("generate", "caches"), ("generate", "hides-a-cache"), ("prefill", "caches")]
)
def test_the_prefill_is_that_of_the_new_tokens(cells, name):
    cell = cells[name]
    assert {(s.depth_tokens, s.prompt_tokens) for s in cell.samples} == {(600, 660)}
    assert outcomes(cell)["context_depth"] == outcomes(cell)["prompt_length"] == "pass"
    # Counting the context too would give eleven times the true rate, and computing it a tenth.
    assert 0.3 < cell.metrics["prefill_tok_s"].max * MS_A_TOKEN / 1000 <= 1


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (("generate", "forgets"), "only 0 of the context's 600 tokens"),
        (("generate", "hides-none"), "seems to have computed the context again"),
        (("decode", "forgets"), "only 0 of the context's 600 tokens"),
    ],
)
def test_a_server_that_computes_the_context_again_has_only_a_decode_rate(cells, name, cause):
    cell = cells[name]
    assert cell.status == "ok"
    assert "decode_tok_s" in cell.metrics
    assert not cell.metrics.keys() & {"prefill_tok_s", "ttft_ms", "e2e_ms", "output_tok_s"}
    assert cause in details(cell)["context_depth"]


def test_a_prefill_without_the_cache_is_invalid(cells):
    cell = cells["prefill", "forgets"]
    assert (cell.status, outcomes(cell)["context_depth"]) == ("invalid", "fail")
    assert "only 0 of" in cell.unknown["prefill_tok_s"]


def test_each_stream_finds_its_context_in_a_chat(cells):
    cell = cells["serve", "caches"]
    assert cell.status == "ok"
    assert len(cell.samples) == 14
    assert all(595 <= sample.cached_tokens <= 607 for sample in cell.samples)


def test_a_servers_test_is_the_same_work_as_llama_benchs():
    served = make_params("decode", depth=600, slots=1, context=1024)
    assert shared_work(served) == shared_work(make_params("decode", depth=600))
