"""`benchlock estimate`, and the time that a dry run predicts."""

import json
from pathlib import Path

import pytest

from benchlock.base.errors import BadInputError
from benchlock.base.units import GIB
from benchlock.hardware import target
from benchlock.report import rendering
from benchlock.report.expected import sheet_of
from benchlock.run.estimate import estimate
from benchlock.speed import cases
from benchlock.speed.estimates import Estimator
from benchlock.speed.expectation import Observation
from benchlock.speed.model import Case
from generated import TOY, write_model
from support import run

LLAMA_8B = cases.inferred("llama 8B Q4_K - Medium", 4.92e9, 8.03e9)
LLAMA_70B = cases.inferred("llama 70B Q4_K - Medium", 42.5e9, 70.55e9)
MIXTURE = cases.inferred("qwen3moe 30B.A3B Q4_K - Medium", 18.55e9, 30.53e9)


def on(card, shape, host_bytes=None, **more):
    hardware = target.resolve(card, [], None, absent_ok=True).hardware
    return Estimator(hardware, host_bytes, **more).estimate("m", shape)


def test_the_context_decides_whether_a_model_fits_and_slows_it():
    shallow = on("4060", LLAMA_8B)
    deep = on("4060", LLAMA_8B, depth=8192)
    too_deep = on("4060", LLAMA_8B, depth=65536)
    assert (shallow.fits, deep.fits, too_deep.fits) == (True, True, False)
    assert deep.memory_bytes - shallow.memory_bytes == GIB
    assert shallow.decode_tok_s.typical > 1.1 * deep.decode_tok_s.typical
    assert 0 < too_deep.gpu_layers < 32


def test_what_does_not_fit_is_estimated_as_a_partial_offload():
    mixture = on("3060", MIXTURE)
    assert (mixture.fits, mixture.gpu_layers) == (False, None)
    assert 12 < mixture.cpu_moe_layers < 24
    dense = on("3090", LLAMA_70B)
    assert 40 < dense.gpu_layers < 50
    assert dense.decode_tok_s.high < 6 < mixture.decode_tok_s.low


def test_what_fits_nowhere_has_no_speed():
    too_large = on("3060", LLAMA_70B, host_bytes=16 * GIB)
    assert (too_large.fits, too_large.decode_tok_s, too_large.prefill_tok_s) == (False, None, None)
    assert "together" in too_large.unknown["decode_tok_s"]


def test_a_cpu_gets_its_range_from_an_earlier_run():
    assert on("cpu", LLAMA_8B, 32 * GIB).decode_tok_s is None
    small = cases.inferred("llama 3B Q4_K - Medium", 2.0e9, 3.21e9)
    earlier = [Observation(Case("decode", 128, small, None, "cpu", cpu_layers=1), 20)]
    known = on("cpu", LLAMA_8B, 32 * GIB, earlier=earlier)
    assert known.from_earlier_runs
    assert known.decode_tok_s.low < 20 * 2.0 / 4.6 < known.decode_tok_s.high < 20
    assert known.prefill_tok_s is None


def test_each_quant_of_a_repository_is_estimated_without_its_weights(hub, tmp_path):
    names = {f"m-{quant}.gguf": quant for quant in ("F16", "Q4_0")}
    files = {
        name: write_model(Path(name), TOY, quant).read_bytes() for name, quant in names.items()
    }
    hub.commit(files | {"mmproj-F16.gguf": b"not read", "broken-Q2_K.gguf": b"no GGUF at all" * 9})
    answer = estimate("hf:owner/model", "3090", [], 0, tmp_path / "models")
    assert [quant.quant for quant in answer.quants] == ["Q4_0", "F16"]
    speeds = [quant.decode_tok_s.typical for quant in answer.quants]
    assert speeds == sorted(speeds, reverse=True)
    assert answer.fits
    assert not list((tmp_path / "models").rglob("*.gguf*"))
    assert "F16" in rendering.for_terminal(sheet_of(answer))
    [chosen] = estimate("hf:owner/model:F16", "3090", [], 0, tmp_path / "models").quants
    assert chosen == answer.quants[1]


def test_a_repository_without_a_gguf_is_refused(hub, tmp_path):
    hub.commit({"config.json": b"{}", "model.safetensors": b"0" * 100})
    with pytest.raises(BadInputError, match="GGUF"):
        estimate("hf:owner/model", "3090", [], 0, tmp_path / "models")


def test_the_command_prints_the_contract_s_json(model):
    answer = json.loads(run("estimate", model, "--hardware", "RTX 4090", "--json").stdout)
    assert answer["fits"] is True
    for speed in (answer["prefill_tok_s"], answer["decode_tok_s"]):
        assert list(speed) == ["low", "typical", "high"]
        assert speed["low"] < speed["typical"] < speed["high"]


def test_a_dry_run_says_how_long_the_measuring_will_take(model):
    words = "run", model, "--hardware", "4090", "--dry-run", "--json"
    settings = "--set", "launches=4", "--set", "min_measured_s=30"
    preview = json.loads(run(*words, *settings).stdout)
    seconds = preview["measuring_s"]
    least = 4 * 30 * len(preview["cells"])
    assert least < seconds["low"] < seconds["typical"] < seconds["high"] < 1.5 * least
    assert any(note.startswith("Measuring will take about") for note in preview["notes"])
