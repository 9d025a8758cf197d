"""Verdicts on imported and measured speeds. The figures of real cards are other people's."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest

from benchlock.bundle.importers.result import import_file
from benchlock.history import recording
from benchlock.recipes.catalog import catalog
from benchlock.report import expected
from benchlock.speed import cases, devices, verdicts
from benchlock.speed.devices import NoBasisError
from benchlock.speed.expectation import expect
from benchlock.speed.model import Case
from benchlock.speed.verdicts import assess
from report.test_normal import DECODE, on_card

LLAMA_2 = "llama 7B Q4_0 | 3.56 GiB | 6.74 B"
STRIX_HALO = "Radeon 8060S Graphics"


def imported(card, backend, test, rate, build=None, model=LLAMA_2, **columns):
    """Import a table as llama-bench prints it, and return the result."""
    columns = {"ngl": 99, "fa": 1} | columns
    head = ["model | size | params | backend", *columns, "test", "t/s"]
    row = [f"{model} | {backend}", *map(str, columns.values()), test, f"{rate} ± 0.10"]
    lines = [f"| {' | '.join(cells)} |" for cells in (head, ["---"] * (len(head) + 3), row)]
    folder = Path(f"run-{len(list(Path().iterdir()))}")
    Path("table.md").write_text("\n".join([*lines, "", f"build: abcdef1 ({build})" * bool(build)]))
    return import_file(Path("table.md"), folder, card)


def assessed(result, earlier=()):
    [assessment] = assess(result, earlier)[0]
    return assessment


@pytest.mark.parametrize(
    ("card", "backend", "test", "rate", "build", "verdict"),
    [
        # llama.cpp issue 20934, over several versions of ROCm.
        ("7900xtx", "ROCm", "tg128", 129, 8500, "normal"),
        ("7900xtx", "ROCm", "tg128", 144, 8500, "normal"),
        # kyuz0's toolboxes, on ROCm 7.2.3 and then on 7.2.0 with its compiler's regression.
        (STRIX_HALO, "ROCm", "pp512", 1545, 9187, "normal"),
        (STRIX_HALO, "ROCm", "pp512", 550, 8000, "slow"),
        (STRIX_HALO, "ROCm", "tg128", 51, 9187, "normal"),
        (STRIX_HALO, "Vulkan", "pp512", 1338, 9187, "normal"),
        (STRIX_HALO, "Vulkan", "tg128", 56, 9187, "normal"),
        ("r9700", "Vulkan", "pp512", 2361, 7423, "normal"),
        ("r9700", "Vulkan", "tg128", 108, 7423, "normal"),
        ("r9700", "ROCm", "pp512", 4688, 7423, "normal"),
        ("r9700", "ROCm", "tg128", 104, 7423, "normal"),
        ("7900xtx", "Vulkan", "tg128", 167, 8500, "normal"),
        ("pro-6000", "CUDA", "pp512", 16634, 8500, "normal"),
        ("pro-6000", "CUDA", "tg128", 279, 8500, "normal"),
    ],
)
@pytest.mark.parametrize("is_dated", [True, False])
def test_real_figures_get_the_right_verdict(card, backend, test, rate, build, verdict, is_dated):
    build = build if is_dated else None
    assert assessed(imported(card, backend, test, rate, build)).verdict == verdict
    if test == "tg128":
        assert assessed(imported(card, backend, test, rate / 2, build)).verdict == "slow"


def test_real_figures_of_other_tests_are_normal():
    # llama.cpp issues 28102 and 4766, and an owner's table. None of them is among the fit's rows.
    model = "llama 8B Q4_0 | 4.33 GiB | 8.03 B"
    mixture = "gpt-oss 20B MXFP4 MoE | 11.27 GiB | 20.91 B"
    results = [
        imported("9060xt", "ROCm", "pp1024 @ d4096", 2009, model=model),
        imported("p40", "CUDA", "pp512", 935, fa=0),
        imported("p40", "CUDA", "tg128", 56, fa=0),
        imported("5070ti", "CUDA", "pp512", 7784, model=mixture),
        imported("5070ti", "CUDA", "tg128", 224, model=mixture),
    ]
    assert [assessed(result).verdict for result in results] == ["normal"] * 5


@pytest.mark.parametrize(
    ("card", "backend", "test", "more", "why"),
    [
        (None, "CUDA", "tg128", {}, "--hardware"),
        ("Voodoo 3", "Vulkan", "tg128", {}, "does not have"),
        ("3090", "OpenCL", "tg128", {}, "backend OpenCL"),
        (None, "CPU", "tg128", {}, "CPUs"),
        ("3090", "CUDA", "tg128", {"sm": "row"}, "by layers"),
        ("3090", "CUDA", "tg128", {"ot": "exps=CPU"}, "place tensors"),
        ("3090", "CUDA", "tg128", {"model": "llama 70B Q4_0 | 37.2 GiB | 70.55 B"}, "larger"),
        ("3090", "CUDA", "tg128", {"model": "newmoe ?B Q4_0 | 9.0 GiB | 16.00 B"}, "one token"),
        ("3090", "CUDA", "tg128 @ d32768", {"model": "llama ?B Q4_0 | 9 GiB | 16 B"}, "KV cache"),
        ("3090", "CUDA", "tg128", {"model": "llama 7B Q4_0 | 0 GiB | 0 B"}, "size"),
    ],
)
def test_an_import_without_a_basis_is_unknown(card, backend, test, more, why):
    result = imported(card, backend, test, 50, **more)
    assessment = assessed(result)
    assert (assessment.verdict, assessment.expected) == ("unknown", None)
    assert why in assessment.reason
    assert expected.answer(result) == [f"Is this normal? Unknown: {assessment.reason}."]


def test_the_range_follows_the_work_and_the_settings():
    def typical(test="tg128", **more):
        return assessed(imported("3090", "CUDA", test, 50, **more)).expected.typical

    mixture = "qwen3moe 30B.A3B Q4_K - Medium | 17.28 GiB | 30.53 B"
    dense = "gemma4 31B Q4_K - Medium | 17.28 GiB | 30.70 B"
    assert typical(model=mixture) > 3 * typical(model=dense)
    assert typical(model=mixture) > 1.5 * typical(model=mixture, n_cpu_moe=48)
    assert typical() > 2 * typical("tg128 @ d16384")
    assert typical() > 3 * typical(ngl=16)
    assert typical("pp512") > 1.1 * typical("pp512", build=2800)
    assert typical(model="llama ?B Q4_0 | 9 GiB | 16 B") < typical() / 2


@pytest.mark.parametrize(
    ("title", "name"),
    [
        ("NVIDIA GeForce RTX 4070", "4070"),
        ("NVIDIA GeForce RTX 4070 Laptop GPU", "4070-laptop"),
        ("NVIDIA RTX 6000 Ada Generation", "6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "pro-6000"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA GB10", "gb10"),
        ("Tesla V100-SXM2-16GB", "v100-sxm2"),
        ("AMD Radeon RX 7900 XTX (RADV NAVI31)", "7900xtx"),
        ("AMD Radeon Graphics (RADV GFX1151)", "strix-halo"),
        ("Intel(R) Arc(tm) B580 Graphics (BMG G21)", "b580"),
        ("Apple M2 Ultra", "m2-ultra"),
    ],
)
def test_a_driver_s_name_finds_its_card(title, name):
    assert devices.named(title).name == name


def test_every_card_gets_an_ordered_range_within_its_bandwidth():
    shape = cases.inferred("llama 7B Q4_0", 3.825e9, 6.74e9)
    unknown = set()
    for name in catalog().cards:
        try:
            device = devices.named(name)
        except NoBasisError:
            unknown.add(name)
            continue
        case = Case("decode", 128, shape, device, device.usual_backend)
        decode = expect(case)
        assert 0 < decode.low < decode.typical < decode.high
        assert 0.1 < decode.typical * shape.pass_bytes / device.bandwidth_gb_s / 1e9 < 1, name
        assert expect(replace(case, phase="prefill", tokens=512)).typical > 3 * decode.typical
    assert unknown == {"890m", "880m", "780m"}


def test_an_unlisted_card_is_judged_by_its_driver_s_bandwidth():
    laptop = {"pci_id": "10de:28a0", "architecture": "89", "bandwidth_gb_s": 256}
    cells = {"rate": 59}, {"workload": "prefill", "rate": 2300}
    result = on_card(*cells, gpus=[laptop], hardware={"name": "sm89"})
    assert [speed.verdict for [speed] in assess(result)] == ["normal", "unknown"]


def test_only_a_partial_offload_that_was_asked_for_is_expected():
    cell = {"rate": 25, "evidence": {"gpu_layers": 20}}
    assert assessed(on_card(cell | {"gpu_layers": 20})).verdict == "normal"
    assert assessed(on_card(cell | {"gpu_layers": "all"})).verdict == "slow"


def on_cpu(rate, **more):
    evidence = {"gpu_weight_bytes": 0, "gpu_layers": 0}
    cell = {"rate": rate, "device": "cpu", "evidence": evidence}
    return on_card(cell, gpus=(), hardware={"name": "cpu", "bandwidth_gb_s": None}, **more)


def test_a_cpu_is_judged_by_its_healthy_earlier_runs_of_the_model():
    assert assessed(on_cpu(10)).verdict == "unknown"
    earlier = [on_cpu(10), on_cpu(2), on_cpu(2)]
    assert assessed(on_cpu(9.5), earlier).verdict == "normal"
    assert assessed(on_cpu(2), earlier).verdict == "slow"
    assert assessed(on_cpu(5, shape={"tensor_bytes": 7 * 10**9}), earlier).verdict == "unknown"


@pytest.mark.parametrize(("before", "now"), [(16, 512), (512, 16)])
def test_a_cpu_that_reads_any_prompt_at_one_rate_is_normal(before, now):
    def prefill(tokens, rate):
        evidence = {"gpu_weight_bytes": 0, "gpu_layers": 0}
        cell = {"workload": "prefill", "prompt_tokens": tokens, "rate": rate}
        cell |= {"device": "cpu", "evidence": evidence}
        return on_card(cell, gpus=(), hardware={"name": "cpu", "bandwidth_gb_s": None})

    assert assessed(prefill(now, 30), [prefill(before, 30)]).verdict == "normal"
    assert assessed(prefill(before, 10), [prefill(before, 30)]).verdict == "slow"


def test_earlier_runs_narrow_a_card_s_range_but_never_excuse_a_fault():
    alone = assessed(on_card(DECODE)).expected
    narrowed = assessed(on_card(DECODE), [on_card({"rate": 165})]).expected
    assert narrowed.typical == pytest.approx(165)
    assert narrowed.high / narrowed.low < alone.high / alone.low
    assert assessed(on_card({"rate": 70}), [on_card({"rate": 70})]).verdict == "slow"
    assert assessed(on_card({"rate": 170}), [on_card({"rate": 130})]).verdict == "normal"


def test_earlier_runs_come_from_the_history(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    now = on_cpu(4)
    for name, hours in (("before", -1), ("deleted", -2), ("after", 1)):
        when = now.created_at + timedelta(hours=hours)
        result = on_cpu(10).model_copy(update={"run_id": name, "created_at": when})
        Path(name).mkdir()
        Path(name, "result.json").write_text(result.model_dump_json())
        recording.record(result, Path(name))
    Path("deleted/result.json").unlink()
    assert [run.run_id for run in verdicts.earlier_runs(now)] == ["before"]
    assert expected.answer(now)[0] == "Is this normal? No: it is slower than expected."
