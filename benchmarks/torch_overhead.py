"""Measure how much the harness slows a training step: `torch_overhead.py [--pairs N]`.

Each pair trains SmolLM2-135M on the CPU through benchlock and in a bare loop, in alternating order.
It also checks the worker's greedy tokens against those of transformers' `generate`.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli_w

import benchlock
from benchlock.analysis.stats.estimates import Spread
from benchlock.base import shipped
from benchlock.builds import steps
from benchlock.cache import models_folder
from benchlock.engines.adapter import environment
from benchlock.manifest.model_source import ModelSource
from benchlock.models import hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"batch_size": 2, "sequence_length": 64, "warmup": 1, "repeats": 4}
MAX_SLOWDOWN_PERCENT = 2


def weights() -> Path:
    source = ModelSource(hub=MODEL, format="safetensors")
    pieces = hub.locate(source, MODEL, "main", models_folder(None)).pieces
    for piece in pieces:
        piece.fetch()
    return pieces[0].path.parent


def in_torch(scratch: Path, *words: object) -> str:
    python = steps.installed("pytorch-cpu") / "bin/python"
    env = environment(scratch, {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(shipped.PACKAGE.parent)})
    command = [str(word) for word in (python, "-P", *words)]
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout


def bare(scratch: Path, model: Path) -> tuple[float, float]:
    """Return the tokens per second and the last loss."""
    script = Path(__file__).with_name("torch_bare.py")
    rate, loss = in_torch(scratch, script, model, *SIZES.values()).split()
    return float(rate), float(loss)


def harnessed(scratch: Path, model: Path) -> tuple[float, float]:
    manifest = scratch / "train.toml"
    out = tempfile.mkdtemp(dir=scratch)
    tables = {
        "models": {"smol": {"path": str(model)}},
        "engines": {"torch": {"kind": "pytorch"}},
        "benchmarks": [{"workload": "train", "launches": 1, "threads": 1, **SIZES}],
    }
    manifest.write_text(tomli_w.dumps({"schema": 1, "name": "train", **tables}))
    words = ["run", str(manifest), "--runtime=native", "--hardware=cpu", f"--out={out}"]
    subprocess.run([sys.executable, "-m", "benchlock", *words], check=True, capture_output=True)
    [cell] = benchlock.load(out).cells
    step = cell.samples[-1].step
    return cell.metrics["train_tok_s"].mean, (step and step.loss) or math.nan


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10)
    pairs = parser.parse_args().pairs
    model = weights()
    ratios = []
    same_loss = True
    with tempfile.TemporaryDirectory() as name:
        tools = shipped.ROOT / "tests/standins/torch_tools.py"
        ours, theirs = json.loads(in_torch(Path(name), tools, "greedy", model))
        print(f"greedy tokens equal those of generate: {ours == theirs}")
        for pair in range(pairs):
            order = (harnessed, bare) if pair % 2 else (bare, harnessed)
            outcomes = {trainer: trainer(Path(name), model) for trainer in order}
            ratios.append(outcomes[bare][0] / outcomes[harnessed][0])
            same_loss &= math.isclose(outcomes[bare][1], outcomes[harnessed][1], rel_tol=1e-4)
            print(f"bare {outcomes[bare][0]:.2f} tok/s, harnessed {outcomes[harnessed][0]:.2f}")
    slowdown = Spread.of(ratios).estimate()
    low, high = slowdown.percents()
    print(f"slowdown {math.expm1(slowdown.value):+.1%} ({low:+.1f}% to {high:+.1f}%)")
    print(f"both end with the same loss: {same_loss}")
    return int(low > MAX_SLOWDOWN_PERCENT or ours != theirs or not same_loss)


if __name__ == "__main__":
    sys.exit(main())
