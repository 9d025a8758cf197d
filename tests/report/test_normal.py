"""The answer to "Is this normal?". The runs are invented."""

from pathlib import Path

import pytest

from benchlock.analysis.judge import judge
from benchlock.base.units import SECOND
from benchlock.records.plan import Plan
from benchlock.records.samples import Sample
from benchlock.report import expected
from benchlock.report.formats import FORMATS
from benchlock.report.html.site import rows_of
from support import CARD, decodes, make_entry, make_params, make_plan, make_trace

LLAMA = {"parameters": 6_738_415_616, "tensor_bytes": 3_825_065_984}
FILE_BYTES = 3_825_807_040
RTX_3090 = {"pci_id": "10de:2204", "architecture": "86", "memory_mib": 24576}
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
    hardware |= {"gpus": [CARD | RTX_3090 | gpu for gpu in gpus]} | more.get("hardware", {})
    data = make_plan(params, hardware=hardware, shape=shape, size=size).model_dump()
    build = {"kind": "llama.cpp", "version": "abc", "pinned": True, "binaries": {}}
    data["environment"]["engines"] = {"e": build | more.get("build", {})}
    data["environment"]["stack"]["backend"] = backend
    data["environment"]["runtime"]["name"] = "podman"
    return judge(Plan.model_validate(data | {"cells": planned}), journal)


def answer(*cells, **more):
    return "\n".join(expected.answer(on_card(*cells, **more)))


def test_a_healthy_run_is_normal_in_every_format_and_nothing_is_stored():
    result = on_card(PREFILL, DECODE, DECODE | {"depth": 4096, "rate": 110})
    headline, *lines, basis = expected.answer(result)
    assert headline == "Is this normal? Yes: the speed is within the expected range."
    assert [line.partition(".")[0] for line in lines] == [
        *("#1 pp512: normal", "#2 tg128: normal", "#3 tg128 @ d4096: normal")
    ]
    assert "published figures" in basis
    assert "\n\nIs this normal? Yes" in FORMATS["table"](result)
    assert "\n\nIs this normal? Yes" in FORMATS["md"](result)
    assert "normal" not in FORMATS["json"](result)


def test_slow_figures_come_first_and_point_to_the_doctor():
    cells = [DECODE | {"depth": depth} for depth in range(9)]
    lines = expected.answer(on_card(*cells, {"rate": 80, "depth": 9}), Path("mine"))
    assert lines[0] == "Is this normal? No: 1 of 10 figures is slower than expected."
    assert lines[1].startswith("#10 tg128 @ d9: slow. 80.0 tok/s is ")
    assert "Not listed: 2 normal." in lines
    assert lines[-1].endswith("benchlock doctor mine")


def test_a_figure_without_a_basis_says_why():
    placed = DECODE | {"args": ["-nkvo", "1"]}
    assert answer(placed).startswith("Is this normal? Unknown: the speed model does not cover")
    assert "No verdict on 1 figure: the speed model does not cover" in answer(DECODE, placed)


def test_a_tiny_model_points_to_standard():
    tiny = {"tensor_bytes": 143_000_000, "pass_bytes": 143_000_000, "lookup_bytes": 0}
    tiny |= {"parameters": 135_000_000, "pass_parameters": 135_000_000, "output_parameters": 0}
    assert answer({"rate": 600}, shape=tiny).endswith("benchlock run standard")


def test_a_run_without_a_valid_speed_has_no_answer():
    assert expected.answer(on_card({"rate": 900})) == []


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
