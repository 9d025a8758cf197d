"""Check `benchlock ab` on real builds: a slower kernel, an identical one and a faster wrong one.

    ab_on_llama.py LLAMA_CPP_CHECKOUT [OPTIONS OF benchlock ab]

It works in a clone, and starts with an empty compiler cache unless $CCACHE_DIR names one.
The first build compiles everything only if the pinned build used other options.
"""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import tomli_w

import benchlock
from benchlock.base import shipped
from benchlock.records.comparison import Ab

MAX_SHARE = 0.1
# Only single tokens go through this kernel, so prefill is a control.
KERNELS = Path("ggml/src/ggml-cpu/arch/x86/quants.c")
START = r"(?s)(void ggml_vec_dot_q8_0_q8_0\(.*?const int nb = n / qk);"
SLOWER = r"\1; for (volatile int spin = 0; spin < 128; spin++) {}"
WRONG = r"\1 - 1;"
BENCHMARKS = [
    {"workload": "decode", "output_tokens": 32, "repeats": 3},
    {"workload": "prefill", "prompt_tokens": 64, "repeats": 3, "control": True},
]


def commit(clone: Path, name: str, edit: str | None) -> None:
    git = ["git", "-C", str(clone), "-c", "user.name=benchlock", "-c", "user.email=none@invalid"]
    if edit:
        subprocess.run([*git, "checkout", "--quiet", "plain"], check=True)
        text, count = re.subn(START, edit, (clone / KERNELS).read_text(encoding="utf-8"), count=1)
        if not count:
            sys.exit(f"{KERNELS} has no such kernel. Check out the pinned commit.")
        (clone / KERNELS).write_text(text, encoding="utf-8")
    subprocess.run([*git, "checkout", "--quiet", "-b", name], check=True)
    subprocess.run([*git, "commit", "--quiet", "--all", "--allow-empty", "-m", name], check=True)


def ab(folder: Path, head: str) -> tuple[benchlock.Result, Ab, list[float]]:
    """Run an A/B, and also return the seconds that each side took to build."""
    sides = ["--repo", str(folder / "clone"), "--base", "plain", "--head", head]
    command = [sys.executable, "-m", "benchlock", "ab", str(folder / "ab.toml"), *sides]
    done = subprocess.run(
        [*command, "--verbose", "--out", str(folder / head), *sys.argv[2:]],
        env={"CCACHE_DIR": str(folder / "ccache"), **os.environ},
        stderr=subprocess.PIPE,
        text=True,
        check=False,
    )
    if done.returncode > 1:
        sys.exit(done.stderr)
    result = benchlock.load(folder / head)
    assert isinstance(result.comparison, Ab)
    seconds = re.findall(r"is ready after (\d+) s", done.stderr)
    return result, result.comparison, list(map(float, seconds))


def main() -> None:
    small = tomllib.loads((shipped.MANIFESTS / "small.toml").read_text(encoding="utf-8"))
    manifest = {"engines": {"llama": {"kind": "llama.cpp"}}, "benchmarks": BENCHMARKS}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "ab.toml").write_text(tomli_w.dumps(small | manifest), encoding="utf-8")
        subprocess.run(
            ["git", "clone", sys.argv[1], folder / "clone"], check=True, capture_output=True
        )
        for name, edit in (("plain", None), ("slower", SLOWER), ("wrong", WRONG)):
            commit(folder / "clone", name, edit)
        _, slower, (first, second) = ab(folder, "slower")
        _, same, _ = ab(folder, "plain")
        result, wrong, _ = ab(folder, "wrong")
    statuses = {cell.id: cell.status for cell in result.cells}
    met = {
        f"the second side builds in {second:.0f} s, {second / first:.3f} of the first's time": (
            second < MAX_SHARE * first
        ),
        "the slower kernel is caught": slower.cells[0].verdict == "slower",
        "a build against itself is neither faster nor slower": all(
            change.metric and change.verdict in ("unchanged", "inconclusive")
            for change in same.cells
        ),
        "the wrong kernel is invalid": statuses[wrong.cells[0].cell] == "invalid",
    }
    for claim, holds in met.items():
        print(f"{'met' if holds else 'MISSED':7}{claim}")
    sys.exit(not all(met.values()))


if __name__ == "__main__":
    main()
