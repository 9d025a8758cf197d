"""The answer to "Is this normal?". The runs are invented; the published figures are not."""

from pathlib import Path

import pytest

from benchlock.analysis.judge import judge
from benchlock.base.units import SECOND
from benchlock.manifest import matrix
from benchlock.recipes.catalog import catalog
from benchlock.records.plan import Plan
from benchlock.records.samples import Sample
from benchlock.report import normal
from benchlock.report.html.board import rows_of
from benchlock.report.published import published
from benchlock.report.text.formats import FORMATS
from benchlock.run.read import open_manifest
from support import CARD, SHAPE, decodes, make_entry, make_params, make_plan, make_trace, run

LLAMA = {"parameters": 6_738_415_616, "tensor_bytes": 3_825_065_984}
FILE_BYTES = 3_825_807_040
HEALTHY = {"power_limit_w": 350, "default_power_limit_w": 350, "pcie_generation": 4}
HEALTHY |= {"pcie_width": 16, "card_pcie_generation": 4, "card_pcie_width": 16}
# An RTX 3090 has 5560.06 and 161.89 on the CUDA scoreboard, with flash attention, on c76b420.
PREFILL, DECODE = {"workload": "prefill", "rate": 5500}, {"rate": 160}


def _entry(number, params, rate, evidence, throttle):
    samples = decodes(*[128 / rate] * 3)
    if params.workload == "prefill":
        each = round(512 / rate * SECOND)
        counts = {"prompt_tokens": 512, "prefill_tokens": 512, "prefill_ns": each, "warmup": False}
        samples = [
            Sample(launch=0, repeat=n, start_ns=n * each, end_ns=(n + 1) * each, **counts)
            for n in range(3)
        ]
    trace = make_trace(9, lambda _: {"power_w": 300, "throttle": throttle})
    told = {"flash_attention": bool(params.flash_attention)} | evidence
    entry = make_entry(samples, evidence=told, traces=[trace])
    return entry.model_copy(update={"cell": f"c{number}"})


def on_card(*cells, gpus=(HEALTHY,), backend="cuda", shape=LLAMA, size=FILE_BYTES, **more):
    """A cell is its parameters, with its `rate`, `evidence` and `throttle`."""
    planned, journal = [], []
    for number, cell in enumerate(map(dict, cells)):
        own = cell.pop("rate"), cell.pop("evidence", {}), cell.pop("throttle", [])
        params = make_params(**({"flash_attention": True, "probe": False} | cell))
        planned.append({"id": f"c{number}", "params": params})
        journal.append(_entry(number, params, *own))
    hardware = {"name": "3090", "title": "RTX 3090", "bandwidth_gb_s": 936}
    hardware |= {"gpus": [CARD | gpu for gpu in gpus]} | more.get("hardware", {})
    data = make_plan(params, hardware=hardware, shape=shape, size=size).model_dump()
    build = {"kind": "llama.cpp", "version": "abc", "pinned": True, "binaries": {}}
    data["environment"]["engines"] = {"e": build | more.get("build", {})}
    data["environment"]["stack"]["backend"] = backend
    data["environment"]["runtime"]["name"] = "podman"
    return judge(Plan.model_validate(data | {"cells": planned}), journal)


def answer(*cells, **more):
    return "\n".join(normal.answer(on_card(*cells, **more)))


def test_a_run_near_the_published_figures_is_normal():
    assert normal.answer(on_card(PREFILL, DECODE, DECODE | {"depth": 1024, "rate": 100})) == [
        (
            "Is this normal? Yes, it is near what others publish for this card. "
            "Decode reached 64% of the card's bandwidth (936 GB/s), in #2 tg128."
        ),
        "#1 pp512 fa=on: 5500 tok/s; one published run, 5560 (build c76b420)",
        "#2 tg128 fa=on: 160 tok/s; one published run, 162 (build c76b420)",
        (
            "The published figures are other people's, and unverified: "
            "https://github.com/ggml-org/llama.cpp/discussions/15013"
        ),
    ]


def test_figures_are_those_of_the_backend_and_the_attention():
    halo = {"name": "strix-halo", "bandwidth_gb_s": 256}
    rocm = answer({"rate": 49, "flash_attention": False}, backend="hip", hardware=halo)
    assert "3 published runs, 48.0 (build 1d0125b) to 50.0 (build e60f241)" in rocm
    assert "discussions/15021 and https://github.com/lhl/" in rocm
    vulkan = answer({"rate": 49, "flash_attention": "auto"}, backend="vulkan", hardware=halo)
    assert "fa=on: 49.0 tok/s; 2 published runs, 51.2 (build 7ad67ba9) to 54.4" in vulkan


@pytest.mark.parametrize(
    ("cell", "verdict"),
    [
        ({"rate": 139}, "Yes"),
        ({"rate": 136}, "No, it is well below"),
        ({"rate": 189}, "Yes"),
        ({"rate": 192}, "It is well above"),
        (PREFILL | {"rate": 4400}, "Yes"),
        (PREFILL | {"rate": 4200}, "No, it is well below"),
    ],
)
def test_the_verdict_turns_at_the_margins(cell, verdict):
    assert answer(cell).startswith(f"Is this normal? {verdict}")


def test_well_below_names_every_recorded_cause():
    gpu = HEALTHY | {"power_limit_w": 200, "pcie_generation": 3, "pcie_width": 4}
    text = answer({"rate": 81, "throttle": ["thermal"]}, gpus=[gpu])
    assert "162 (build c76b420): 50% below" in text
    assert "the power limit is 200 W, where the default is 350 W" in text
    assert "the PCIe link is generation 3, where the card has generation 4" in text
    assert "the PCIe link is x4, where the card has x16" in text
    assert "throttled for 100% of the time" in text
    assert "Possible causes" not in answer(DECODE, gpus=[gpu])


def test_another_programs_load_is_a_cause():
    assert "blender" in answer({"rate": 81}, hardware={"other_programs": ["blender"]})


def test_where_no_cause_is_recorded_it_says_what_was_not_read():
    assert "No cause is recorded. Builds and drivers differ" in answer({"rate": 81})
    blind = answer({"rate": 81, "throttle": None}, gpus=[{}])
    assert "(not read: the power limit, the PCIe link, throttling)" in blind


@pytest.mark.parametrize(
    ("cell", "more", "why"),
    [
        ({}, {"size": FILE_BYTES - 32}, "Llama 2 7B Q4_0 file"),
        ({}, {"shape": LLAMA | {"parameters": 7_241_732_096}}, "Llama 2 7B Q4_0 file"),
        ({"depth": 512}, {}, "at no depth"),
        ({"ubatch": 128}, {}, "default settings"),
        ({"cache_type_k": "q8_0"}, {}, "default settings"),
        ({"args": ["-nkvo", "1"]}, {}, "default settings"),
        ({"flash_attention": "auto", "evidence": {"flash_attention": None}}, {}, "did not say"),
        ({"rate": 900}, {}, "no valid figure"),
        ({}, {"build": {"kind": "ollama"}}, "llama-bench's"),
        ({}, {"build": {"prebuilt": True}}, "conda-forge's prebuilt binary"),
        ({}, {"gpus": [{}, {"id": "gpu-1"}]}, "of one card"),
        ({}, {"gpus": [{"mig": {"profile": "1g.10gb"}}]}, "MIG slice"),
        ({}, {"hardware": {"name": "sm89"}}, "none of this test for this card on CUDA"),
        ({}, {"backend": "vulkan"}, "none of this test for this card on Vulkan"),
    ],
)
def test_another_test_is_not_held_against_them(cell, more, why):
    text = answer(DECODE | cell, **more)
    assert why in text.partition("It is not compared with published figures: ")[2]
    assert "c76b420" not in text


@pytest.mark.parametrize("asked", [20, "all"])
def test_layers_on_the_cpu_are_named(asked):
    cell = {"rate": 20, "gpu_layers": asked, "evidence": {"gpu_layers": 20}}
    text = answer(cell)
    assert "The share of the card's bandwidth is unknown" in text
    assert "a slow result: 13 of 33 layers ran on the CPU" in text
    assert "In #2 tg128, 13 of 33 layers ran on the CPU" in answer(DECODE, cell)


def test_an_unknown_share_has_its_reason():
    result = on_card(DECODE, hardware={"name": "gfx1103", "bandwidth_gb_s": None})
    assert f"is unknown: {result.cells[0].unknown['mbu']}." in normal.answer(result)[0]


def test_a_tiny_model_is_no_fault_and_points_to_standard():
    tiny = dict.fromkeys(("tensor_bytes", "pass_bytes"), 143_000_000)
    [text] = normal.answer(on_card({"rate": 600}, shape=tiny, size=145_000_000))
    assert "Decode reached 9% of the card's bandwidth" in text
    assert "a low share is no fault" in text
    assert text.endswith("benchlock run standard")


def test_a_run_on_the_cpu_has_no_answer():
    cell = {"rate": 10, "device": "cpu", "evidence": {"gpu_weight_bytes": 0, "gpu_layers": 0}}
    assert normal.answer(on_card(cell)) == []


def test_it_ends_the_table_and_markdown_and_is_not_stored(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    result = on_card(DECODE, gpus=[{"vendor": "intel"}])
    Path("a").mkdir()
    Path("a/result.json").write_text(FORMATS["json"](result))
    table = run("show", "a").stdout
    assert "podman runtime" in table
    assert "\n\nIs this normal? Yes" in table
    assert table.endswith(" https://github.com/ggml-org/llama.cpp/discussions/15013\n")
    assert "\n\nIs this normal? Yes" in FORMATS["md"](result)
    assert FORMATS["md"](result).endswith("discussions/15013\n")
    assert "normal" not in FORMATS["json"](result)


READY = {"prebuilt": True, "version": "b9222"}


@pytest.mark.parametrize("name", ["table", "md", "scoreboard"])
def test_a_prebuilt_binary_is_labelled(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    told = {"gpu_weight_bytes": 0, "gpu_layers": 0, "version": "not-its-own"}
    on_cpu = FORMATS[name](on_card({"rate": 10, "device": "cpu", "evidence": told}, build=READY))
    assert "b9222, conda-forge's prebuilt binary, not benchlock's" in on_cpu
    assert "2 to 2.8 times slower" in on_cpu
    assert "not-its-own" not in on_cpu
    on_gpu = FORMATS[name](on_card(DECODE, build=READY))
    assert "b9222, conda-forge's prebuilt binary" in on_gpu
    assert "slower" not in on_gpu
    assert "conda-forge" not in FORMATS[name](on_card(DECODE))


def test_the_site_ranks_a_prebuilt_binary_apart():
    [ready], [pinned] = rows_of(on_card(DECODE, build=READY)), rows_of(on_card(DECODE))
    assert ready.board != pinned.board
    assert ready.board.test == "tg128, on conda-forge's prebuilt binary"


def test_each_published_run_is_of_a_listed_card_and_within_its_bandwidth():
    cards = catalog().cards
    for each in (each for source in published().sources for each in source.runs):
        assert each.card in cards
        assert each.pp512 > 3 * each.tg128
        if bandwidth := cards[each.card].bandwidth_gb_s:
            assert 0.1 < each.tg128 * SHAPE["pass_bytes"] / 1e9 / bandwidth < 1


def test_standard_has_the_published_tests():
    manifest = open_manifest("standard").variant(["4090"])
    machine = matrix.MachineDefaults(device="gpu", threads=4, min_measured_s=5)
    cells = [params.used() for params in matrix.expand(manifest, machine).values()]
    rates = {"prefill": 13000, "decode": 187}
    own = {"engine": "e", "launches": 1, "probe": False}
    result = on_card(
        *(cell | own | {"rate": rates[cell["workload"]]} for cell in cells[:4]),
        hardware={"name": "4090", "bandwidth_gb_s": 1008, "peak_tflops": 330},
    )
    first, *details, _ = normal.answer(result)
    assert first.startswith("Is this normal? Yes")
    assert [line.endswith("(build 2241453)") for line in details] == [True] * 4
