"""`./nox -s gpu-check`: real llama.cpp, PyTorch, sensors and energy on the card that is present.

The models are generated. $BENCHLOCK_LLAMA_CPP names a folder with a GPU build of llama.cpp to use,
and $BENCHLOCK_PYTORCH an environment with torch and transformers; else the pinned ones are taken.
$BENCHLOCK_CHECK_MODEL names a GGUF that is there already. The offline kit has no conftest.py.
"""

import os

import pytest

import benchlock
from benchlock.report.formats import FORMATS
from benchlock.telemetry.survey import MachineInfo
from generated import LLAMA_2_7B, QWEN3_4B, write_config, write_model
from support import outcomes, run, write_manifest

pytestmark = pytest.mark.gpu
# The model's weights are random, so it has no text to be held to.
ON_CARD = ("--hardware", "gpu", "--runtime", "native", "--set=probe=false")


@pytest.fixture(scope="module", autouse=True)
def _card():
    if not MachineInfo.take().gpus:
        pytest.exit("No GPU was found, so nothing was proved. See `./nox -s doctor`.", 3)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    """The model and engine tables of a manifest."""
    model = os.environ.get("BENCHLOCK_CHECK_MODEL") or write_model(
        tmp_path_factory.mktemp("model") / "7b.gguf", LLAMA_2_7B, "Q4_0"
    )
    own = os.environ.get("BENCHLOCK_LLAMA_CPP")
    return {
        "model": {"path": str(model)},
        "engine": {"kind": "llama.cpp"} | ({"path": own} if own else {}),
    }


@pytest.fixture(scope="module")
def measured(setting, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    benchmark = {"workload": ["prefill", "decode", "batch"], "batch_size": 4, "launches": 2}
    name = write_manifest(benchmark, name=folder / "check.toml", **setting)
    run("run", name, *ON_CARD, "--out", folder / "out")
    return benchlock.load(folder / "out")


@pytest.fixture
def proved(capsys):
    def say(text):
        with capsys.disabled():
            print(f"\nProved: {text}")

    return say


def test_the_card_did_the_work(measured, proved):
    for cell in measured.cells:
        assert {outcomes(cell)[name] for name in ("device_used", "offload", "gpu_present")} == {
            "pass"
        }
    proved(f"llama.cpp ran three workloads wholly on the card\n{FORMATS['table'](measured)}")


def test_the_cards_memory_grew_by_the_weights(measured, proved):
    grown = measured.cells[1].metrics["peak_memory_mib"].mean
    assert grown > 0.9 * measured.models["m"].shape.pass_bytes / 2**20
    proved(f"the sensor saw {grown:.0f} MiB taken")


def test_energy_is_above_idle_and_within_the_power_limit(measured, proved):
    [gpu] = measured.environment.hardware.gpus
    idle = measured.idle_power_w[gpu.id]
    for cell in measured.cells[:2]:
        assert idle < cell.metrics["power_w"].mean < 1.1 * (gpu.power_limit_w or 1000)
        assert outcomes(cell).get("energy_methods", "pass") == "pass"
    power = measured.cells[1].metrics["power_w"]
    proved(f"{power.mean:.0f} W decoding ({power.scope}, {power.method}), {idle:.0f} W idle")


def test_decoding_is_within_the_cards_bandwidth(measured, proved):
    if measured.environment.hardware.bandwidth_gb_s is None:
        pytest.skip("the card is not in the hardware table")
    share = measured.cells[1].metrics["mbu"].mean
    assert 0.1 < share < 1
    proved(f"decoding used {share:.0%} of the card's bandwidth")


def test_a_hidden_card_gives_no_figure(setting, proved):
    hidden = {
        "CUDA_VISIBLE_DEVICES": "-1",
        "HIP_VISIBLE_DEVICES": "-1",
        "GGML_VK_VISIBLE_DEVICES": "",
    }
    benchmark = {"workload": "decode", "output_tokens": 2, "launches": 1, "repeats": 1}
    name = write_manifest(
        benchmark, model=setting["model"], engine=setting["engine"] | {"env": hidden}
    )
    run("run", name, *ON_CARD, "--out", "out", code=1)
    assert outcomes(benchlock.load("out").cells[0])["device_used"] == "fail"
    proved("a fall back to the CPU is invalid")


def test_pytorch_trains_and_generates_on_the_card(tmp_path, proved):
    own = os.environ.get("BENCHLOCK_PYTORCH")
    if not own and MachineInfo.take().gpus[0].facts.vendor == "amd":
        pytest.skip("name a ROCm PyTorch in $BENCHLOCK_PYTORCH")
    # Two of its layers and a smaller vocabulary, so that its training fits every card.
    config = write_config(tmp_path / "m", QWEN3_4B | {"num_hidden_layers": 2, "vocab_size": 16384})
    name = write_manifest(
        {"workload": ["train", "generate"], "batch_size": 2, "launches": 1},
        model={"path": str(config), "config_only": True},
        engine={"kind": "pytorch"} | ({"path": own} if own else {}),
    )
    run("run", name, *ON_CARD, "--out", "out")
    result = benchlock.load("out")
    for cell, last in zip(result.cells, ("backward_j", "prefill_j"), strict=True):
        assert (cell.status, outcomes(cell)["device_used"]) == ("ok", "pass")
        assert 0 < cell.metrics[last].mean < cell.metrics["energy_j"].mean
    assert outcomes(result.cells[0])["loss"] == "pass"
    proved(f"PyTorch trained and generated on the card\n{FORMATS['table'](result)}")
