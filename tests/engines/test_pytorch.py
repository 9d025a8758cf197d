"""The pinned PyTorch on a tiny Llama, and what is decided about cards without one."""

import json
import sys
import threading
import time
from pathlib import Path

import pytest

import benchlock
from benchlock.base.units import SECOND
from benchlock.builds import steps
from benchlock.engines.torch_worker import job
from benchlock.recipes.catalog import catalog
from benchlock.recipes.recipe import Recipe
from benchlock.records.samples import Sample
from generated import QWEN3_4B, TINY_LLAMA, write_config
from support import (
    SHAPE,
    STANDINS,
    details,
    judged,
    make_entry,
    make_params,
    make_trace,
    outcomes,
    run,
    run_in,
    torch_tool,
    write_manifest,
)

NATIVELY = ("--runtime", "native", "--hardware", "cpu")
TORCH = {"kind": "pytorch"}
BRIEF = {"launches": 1, "threads": 1, "batch_size": 2}
TRAIN = BRIEF | {"workload": "train", "sequence_length": 32}
GENERATE = BRIEF | {"workload": "generate", "prompt_tokens": 24, "output_tokens": 6}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = write_config(tmp_path_factory.mktemp("torch") / "tiny", TINY_LLAMA)
    torch_tool("weights", folder)
    return folder


@pytest.fixture(scope="module")
def measured(tiny):
    """The cells, by their models' names and workloads."""
    models = {
        "weights": {"path": str(tiny)},
        "config": {"path": str(tiny / "config.json"), "config_only": True},
        "broken": {"path": f"{tiny}-broken"},
        "huge": {"path": str(write_config(tiny.with_name("huge"), QWEN3_4B)), "config_only": True},
    }
    other = {"dtype": "float16", "attention": "eager", "optimizer": "adafactor"}
    result, table = run_in(
        tiny.parent,
        TRAIN | {"model": ["weights", "broken"]},
        TRAIN | other | {"model": "config", "gradient_checkpointing": True},
        TRAIN | {"model": "huge", "batch_size": 4096, "sequence_length": 2048},
        GENERATE | {"model": "weights"},
        models=models,
        engines={"torch": TORCH},
        words=NATIVELY,
        code=1,
    )
    print(table)
    return {f"{cell.params.model} {cell.params.workload}": cell for cell in result.cells}, result


@pytest.mark.slow
@pytest.mark.parametrize("model", ["weights", "config"])
def test_the_loss_falls_and_a_step_is_its_phases(measured, model):
    cell = measured[0][f"{model} train"]
    losses = [sample.step.loss for sample in cell.samples]
    assert (cell.status, losses) == ("ok", sorted(set(losses), reverse=True))
    means = {name: metric.mean for name, metric in cell.metrics.items()}
    phases = means["forward_ms"] + means["backward_ms"] + means["optimizer_ms"]
    assert means["step_ms"] == pytest.approx(phases)
    slowest = cell.metrics["step_ms"].max
    assert cell.metrics["train_tok_s"].min == pytest.approx(2 * 32 * 1000 / slowest)
    assert means["peak_memory_mib"] > 100


@pytest.mark.slow
def test_the_result_says_what_really_ran(measured):
    cells, result = measured
    assert details(cells["weights train"])["dtype_and_attention"] == (
        "pass: float32 with sdpa attention (its flash kernel)"
    )
    assert "float16 with eager" in details(cells["config train"])["dtype_and_attention"]
    assert [file.name for file in result.models["config"].files] == ["config.json"]
    build = result.environment.engines["torch"]
    assert cells["weights train"].launches[0].evidence.version == build.version
    assert "lib/libtorch_cpu.so" in build.binaries
    assert "torch" not in sys.modules


@pytest.mark.slow
def test_a_loss_that_is_no_number_invalidates_the_cell(measured):
    cell = measured[0]["broken train"]
    assert (cell.status, cell.reason) == ("invalid", "the loss is not finite")


@pytest.mark.slow
def test_what_cannot_fit_is_skipped_with_the_sizes(measured):
    cell = measured[0]["huge train"]
    assert cell.status == "skipped"
    assert "15.0 GiB for weights, 30.0 GiB for the optimizer" in cell.reason


@pytest.mark.slow
def test_generation_has_the_exact_lengths_and_times_each_token_once(measured):
    cell = measured[0]["weights generate"]
    assert {(s.prompt_tokens, s.output_tokens, s.decode_tokens) for s in cell.samples} == {
        (48, 12, 10)
    }
    ttft, itl, e2e = (cell.metrics[f"{name}_ms"] for name in ("ttft", "itl", "e2e"))
    assert e2e.mean == pytest.approx(ttft.mean + 5 * itl.mean)
    assert cell.metrics["decode_tok_s"].min == pytest.approx(2000 / itl.max)
    assert cell.metrics["output_tok_s"].min == pytest.approx(12_000 / e2e.max)


@pytest.mark.slow
def test_a_report_charts_the_training(measured, tiny):
    run("report", tiny.parent / "out", "--out", "page.html")
    assert "Training, tok/s" in Path("page.html").read_text()


@pytest.mark.slow
def test_the_tokens_are_those_of_transformers_own_generate(tiny):
    ours, theirs = json.loads(torch_tool("greedy", tiny))
    assert ours == theirs
    assert len({token for row in ours for token in row}) > 10


@pytest.mark.slow
def test_the_gpu_is_waited_for_before_each_reading_of_the_clock(tiny):
    assert torch_tool("waits", tiny).splitlines() == [
        "wait clock pass wait clock wait clock wait clock",
        "wait clock pass wait clock pass pass wait clock",
    ]


@pytest.mark.slow
def test_your_own_pytorch_runs_out_of_memory_in_one_cell_alone(tmp_path):
    python = tmp_path / "env/bin/python"
    python.parent.mkdir(parents=True)
    real = steps.installed("pytorch-cpu") / "bin/python"
    python.write_text(f'#!/bin/sh\nulimit -d 1500000\nexec "{real}" "$@"\n')
    python.chmod(0o755)
    config = write_config(tmp_path / "wide", TINY_LLAMA | {"vocab_size": 100_000})
    result, _ = run_in(
        tmp_path,
        TRAIN | {"batch_size": [128, 1], "repeats": 1},
        models={"m": {"path": str(config), "config_only": True}},
        engines={"own": TORCH | {"path": "env"}},
        words=NATIVELY,
        code=1,
    )
    large, small = result.cells
    assert (large.status, small.status) == ("failed", "ok")
    assert large.reason.startswith("out of memory: it was tried with batch_size = ")
    assert not result.environment.engines["own"].pinned


@pytest.mark.slow
def test_a_gpu_cell_on_a_build_that_sees_no_gpu_gives_no_figure(nvidia, tiny):
    nvidia("3090ti")
    own = TORCH | {"path": str(steps.installed("pytorch-cpu"))}
    name = write_manifest(TRAIN, model={"path": str(tiny)}, engine=own)
    run("run", name, "--out", "out", code=1)
    [cell] = benchlock.load("out").cells
    assert (cell.status, cell.metrics) == ("failed", {})
    assert "finds no GPU" in cell.reason


@pytest.mark.slow
def test_with_a_sensor_each_phase_gets_its_energy(tiny, sysroot):
    zone = sysroot / "sys/class/powercap/intel-rapl:0"
    zone.mkdir(parents=True)
    (zone / "name").write_text("package-0")
    (zone / "energy_uj").write_text("0")
    done = threading.Event()

    def draw_50_watts():
        while not done.wait(0.005):
            (zone / "new").write_text(str(time.monotonic_ns() // 20))
            (zone / "new").replace(zone / "energy_uj")

    threading.Thread(target=draw_50_watts).start()
    benchmark = TRAIN | {"sequence_length": 512, "batch_size": 8, "min_measured_s": 6}
    try:
        name = write_manifest(benchmark, model={"path": str(tiny)}, engine=TORCH)
        run("run", name, *NATIVELY, "--out", "out")
    finally:
        done.set()
    metrics = benchlock.load("out").cells[0].metrics
    for phase in ("forward", "backward", "optimizer"):
        due = 50 * metrics[f"{phase}_ms"].mean / 1000
        assert metrics[f"{phase}_j"].mean == pytest.approx(due, rel=0.1)


def trained(seconds=0.5, **step):
    """Twelve steps of 4,096 tokens from second 1 on, at 300 W; then two holds."""
    length = round(seconds * SECOND)
    phases = {"forward_ns": 0.3 * length, "backward_ns": 0.6 * length, "optimizer_ns": 0.1 * length}
    samples = [
        Sample(
            launch=0,
            repeat=n,
            warmup=False,
            start_ns=SECOND + n * length,
            end_ns=SECOND + (n + 1) * length,
            step={"tokens": 4096, "loss": 9 - n / 10} | phases | step,
        )
        for n in range(12)
    ]
    watts = ((7.5, 300), (14, 320), (99, 150))
    trace = make_trace(21, lambda at: {"power_w": next(w for until, w in watts if at < until)})
    evidence = {
        "dtype": "bfloat16",
        "attention": "sdpa",
        "holds": {"forward": (8 * SECOND, 13 * SECOND), "optimizer": (15 * SECOND, 20 * SECOND)},
    }
    return make_entry(samples, evidence=evidence, traces=[trace])


def test_energy_is_shared_out_by_each_phases_own_power():
    cell = judged(trained(), params=make_params("train"), shape={"pass_parameters": 10**9})
    means = {name: metric.mean for name, metric in cell.metrics.items()}
    due = {"energy_j": 150, "forward_j": 48, "optimizer_j": 7.5, "backward_j": 94.5}
    due |= {"mj_per_token": 150_000 / 4096, "mfu": 8192 * 6e9 / 100e12}
    assert {name: means[name] for name in due} == pytest.approx(due)
    assert (cell.status, cell.metrics["forward_j"].scope) == ("ok", "board")


@pytest.mark.parametrize(
    ("entry", "asked", "weights", "check"),
    [
        (trained(), {}, SHAPE["pass_parameters"], "physics"),
        (trained(applied=False), {}, 10**9, "loss"),
        (trained(), {"attention": "flash_attention_2"}, 10**9, "dtype_and_attention"),
    ],
)
def test_a_false_training_figure_is_invalid(entry, asked, weights, check):
    cell = judged(entry, params=make_params("train", **asked), shape={"pass_parameters": weights})
    assert [name for name, outcome in outcomes(cell).items() if outcome == "fail"] == [check]


@pytest.mark.parametrize(
    ("architecture", "dtype", "attention"),
    [
        (None, "float32", "sdpa"),
        ("61", "float32", "sdpa"),
        ("70", "float16", "sdpa"),
        ("86", "bfloat16", "flash_attention_2"),
        ("90", "bfloat16", "flash_attention_3"),
        ("gfx1151", "bfloat16", "flash_attention_2"),
    ],
)
def test_auto_follows_the_card(architecture, dtype, attention):
    assert job.dtype_for("auto", "auto", architecture) == dtype
    both = {module for _, module in job.PACKAGES.values()}
    assert job.attention_for("auto", dtype, architecture, both) == attention
    assert job.attention_for("auto", dtype, architecture, set()) == "sdpa"


def test_code_for_an_earlier_card_of_the_same_generation_will_do():
    assert job.covers(["sm_60", "sm_70"], "61")
    assert not job.covers(["sm_70", "sm_86", "compute_90"], "61")
    assert not job.covers(["sm_60", "sm_75"], "70")
    assert job.covers(["compute_90"], "120")
    assert not job.covers(["gfx1100"], "gfx1151")


def reasons(*benchmarks, words=(), **tables):
    tables.setdefault("engine", TORCH)
    model = {"path": str(write_config(Path("c"), TINY_LLAMA)), "config_only": True}
    name = write_manifest(*benchmarks, model=model, **tables)
    planned = json.loads(run("run", name, "--dry-run", "--json", "--runtime=native", *words).stdout)
    return [cell["skipped"] for cell in planned["cells"]]


@pytest.mark.parametrize(
    ("card", "choice", "reason"),
    [
        ("1080ti", {"dtype": "bfloat16"}, "sm_61 would only emulate it"),
        ("2080", {"attention": "flash_attention_2"}, "needs Ampere or later, not sm_75"),
        ("3090ti", {"attention": "flash_attention_3"}, "needs Hopper"),
    ],
)
def test_a_choice_that_the_card_or_image_lacks_is_skipped(nvidia, card, choice, reason):
    nvidia(card)
    lacking, plain = reasons(TRAIN | choice, TRAIN)
    assert (reason in lacking, plain) == (True, None)


def test_each_engine_of_a_matrix_gets_only_its_own_settings(model):
    engines = {"torch": TORCH, "llama": {"kind": "llama.cpp"}}
    benchmark = {"workload": "generate", "dtype": ["float32", "bfloat16"], "ubatch": [1, 2, 4]}
    assert (
        reasons(benchmark, engines=engines)
        == [None] * 2 + ["llama.cpp needs weights, and this model is only a config"] * 3
    )
    name = write_manifest(GENERATE | {"flash_attention": True}, engine=TORCH)
    assert 'Use "attention"' in run("validate", name, code=2).stderr
    assert '"repeats"' in run("validate", write_manifest(TRAIN | {"steps": 3}), code=2).stderr


@pytest.mark.slow
def test_pytorch_is_compared_with_another_engine(tiny):
    claims = [sys.executable, "-S", str(STANDINS / "cli.py"), "json", "{output_tokens}", "{prompt}"]
    result, _ = run_in(
        Path.cwd(),
        GENERATE | {"batch_size": 1, "baseline": "other", "probe": False, "repeats": 2},
        models={"m": {"path": str(tiny), "format": "safetensors"}},
        engines={
            "torch": TORCH,
            "other": {"kind": "command", "command": claims, "env": {"MODEL": "{model}"}}
            | {"json": {"output_tokens": "usage.1", "decode_ms": "ms.decode"}},
        },
        words=NATIVELY,
        code=0,
    )
    ours = result.cells[0]
    ratio = ours.baseline.ratios["decode_tok_s"].ratio
    assert ours.metrics["decode_tok_s"].min <= 200 * ratio <= ours.metrics["decode_tok_s"].max


@pytest.mark.parametrize("image", catalog().images)
def test_pytorch_is_a_layer_only_where_it_is_asked_for(image):
    assert "pytorch-" not in Recipe.read(image, ["ollama"], {}).up_to("stack").dockerfile()
    stack, backend = Recipe.read(image, ["pytorch"], {}).stack(), catalog().images[image].backend
    assert (f"images/locks/pytorch-{backend}.json" in stack.files) == (image != "vulkan")
    assert ("PYTORCH_IMAGE" in stack.arguments) == (backend == "hip")
