"""Compare a user's fixed prompt with generated prompts of its length, on real servers.

    own_prompt.py [OPTIONS OF benchlock run]

The usual script gets a prefill rate dozens of times too high from such a prompt.
"""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

import benchlock
from benchlock.base import shipped

MAX_GAP = 0.25
TEXT = """\
I keep bees on a hillside above a small town, and this spring two of my five colonies came out
of the winter weak. Both have a laying queen, but the brood is patchy, the foragers bring in
little pollen, and I found a few dozen dead workers on each landing board after the last frost.
The other three are strong, and one of them is already building queen cells. Rapeseed will
flower nearby in about three weeks. I have two spare boxes, some drawn comb, and no wish to buy
queens. Write me a long and detailed plan for the next two months, week by week, and give your
reasons for each step."""


def run(benchmarks: list[dict[str, Any]]) -> list[benchlock.Cell]:
    small = tomllib.loads((shipped.MANIFESTS / "small.toml").read_text(encoding="utf-8"))
    own = {"prompts": {"own": {"text": TEXT}}, "benchmarks": benchmarks}
    with tempfile.TemporaryDirectory() as folder:
        manifest = Path(folder, "m.toml")
        out = Path(folder, "out")
        manifest.write_text(tomli_w.dumps(small | own), encoding="utf-8")
        command = [sys.executable, "-m", "benchlock", "run", str(manifest), "--out", str(out)]
        if subprocess.call([*command, *sys.argv[1:]], stdout=subprocess.DEVNULL) > 1:
            sys.exit(1)
        return benchlock.load(out).cells


def main() -> None:
    usual = {"workload": "generate", "output_tokens": 32, "repeats": 3}
    once = {"launches": 1, "warmup": 0, "repeats": 1, "output_tokens": 1, "probe": False}
    pairs = []
    for cell in run([usual | once | {"prompt": "own", "chat": [False, True]}]):
        same = usual | {"engine": cell.params.engine, "chat": cell.params.chat, "context": 512}
        pairs += [same | {"prompt": "own"}, same | {"prompt_tokens": cell.samples[0].prompt_tokens}]
    cells = run(pairs)
    met = []
    for own, generated in zip(cells[::2], cells[1::2], strict=True):
        rates = [cell.metrics["prefill_tok_s"].mean for cell in (own, generated)]
        gap = rates[0] / rates[1] - 1
        met.append(abs(gap) <= MAX_GAP and own.status == generated.status == "ok")
        print(
            f"{own.params.engine:7}{'chat' if own.params.chat else 'completion':11}"
            f"{generated.params.prompt_tokens} tokens: own {rates[0]:.0f} tok/s ({own.status}), "
            f"generated {rates[1]:.0f} tok/s ({generated.status}), {gap:+.1%}"
        )
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
