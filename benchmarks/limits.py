"""Time the refusal at each limit, the planning of 10,000 cells, and the judging of large runs."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchlock.base import limits, shipped
from benchlock.base.files import write_atomically
from benchlock.bundle import archive
from benchlock.records.samples import Entry
from timing import capped, refused, timed

SERVER = Path(__file__).resolve().parents[1] / "tests/standins/inference.py"
LIMIT_S, LIMIT_MB = 2, 200
# Judging ten times the samples may take this many times as long.
MOST_GROWTH = 12
BENCHLOCK = ("-m", "benchlock")
HEAD = 'schema = 1\nname = "n"\nmodels.m.served_as = "m"\n'
HEAD += 'engines.e = {kind = "openai", url = "http://127.0.0.1:9"}\n[[benchmarks]]\n'
TABLE_HEAD = "| model | size | params | backend | test | t/s |\n"
TABLE_ROW = "| llama 7B Q4_0 | 3.56 GiB | 6.74 B | CPU | tg128 | 10.00 ± 0.10 |\n"
LONG_EVENT = f"""
from array import array
from benchlock.engines.client.events import events, StreamError
from benchlock.engines.client.receiver import Exchange
body = bytearray(b"x") * {limits.ANSWER_BYTES}
body[:7] = b'data: "'
try:
    list(events(Exchange(body=body, stamps=array("q", [0]), lengths=array("q", [len(body)]))))
except StreamError:
    raise SystemExit(2)
"""


def matrix(*lengths: int) -> str:
    keys = ("prompt_tokens", "output_tokens", "context")
    axes = (f"{k} = {list(range(900, 900 + n))}\n" for k, n in zip(keys, lengths, strict=False))
    return f'{HEAD}workload = "generate"\n{"".join(axes)}'


def refusals(scratch: Path) -> dict[str, tuple[float, float]]:
    texts = {
        "a key of 500,000 parts": "a." * 500_000 + "a = 1",
        "arrays nested 400,000 deep": "a = " + "[" * 400_000 + "]" * 400_000,
        "a billion cells": matrix(1000, 1000, 1000),
        "1,000 benchmarks of 900 cells": matrix(30, 30)
        + ("[[benchmarks]]\n" + matrix(30, 30).removeprefix(HEAD)) * 999,
        "ten million launches": matrix(100, 100) + "launches = 1000",
    }
    costs = {}
    for name, text in texts.items():
        write_atomically(scratch / "m.toml", text)
        costs[name] = timed(2, *BENCHLOCK, "run", scratch / "m.toml", "--dry-run")
    write_atomically(scratch / "t.md", TABLE_HEAD + TABLE_ROW * (8_000_000 // len(TABLE_ROW)))
    importing = ("import", scratch / "t.md", "--out", scratch / "imported")
    costs["import of an 8 MB table"] = timed(2, *BENCHLOCK, *importing)
    write_atomically(scratch / "deep.json", "[" * 1_000_000)
    costs["JSON nested a million deep"] = timed(2, *BENCHLOCK, "show", scratch / "deep.json")
    with (huge := scratch / "huge").open("wb") as file:
        file.truncate(10 << 30)
    for command in (["run"], ["show"], ["import", "--out=none"], ["verify", "b", "--signers"]):
        costs[f"{command[0]} on 10 GiB"] = timed(2, *BENCHLOCK, *command, huge)
    return costs | {"an event of 64 MiB": timed(2, "-c", LONG_EVENT)}


def runs_too_large(scratch: Path) -> dict[str, tuple[float, float]]:
    """Time the refusals of real runs, which would start if they were not refused."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", scratch / "k"], check=True)
    serve = f'{HEAD}workload = "serve"\nprompt_tokens = 4096\n'
    once = f"{serve}launches = 1\nwarmup = 0\nrepeats = 1\n"
    key = [f"--key={scratch / 'k'}"]
    cases = {
        "100,000 prompts of 4,096 tokens": (f"{once}requests = 100000", [], "", "ulimit -v", 3),
        "--key with 11,000 launches": (matrix(11) + "launches = 1000", key, "", "of 20,000", 2),
        "--key with 360,000 samples": (f"{serve}requests = 20000", key, "", "of 256 MiB", 2),
        "512 streams in 256 files": (f"{serve}concurrency = 512", [], "-n 256", "ulimit -n", 3),
    }
    costs = {}
    for name, (text, more, limit, named, code) in cases.items():
        write_atomically(scratch / "m.toml", text)
        words = ["run", str(scratch / "m.toml"), "--runtime=native", f"--out={scratch / 'out'}"]
        costs[name] = refused(limit, named, code, *BENCHLOCK, *words, *more)
    return costs


def served(scratch: Path, behaviour: str, code: int, **sizes: int) -> tuple[float, float]:
    """Make a whole run against the stand-in server, within 1 GB of memory."""
    with subprocess.Popen([sys.executable, SERVER, "0"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            text = HEAD.replace(':9"', f':{int(server.stdout.readline())}/v1"')
            text = text.replace('= "m"', f'= "{behaviour}"') + 'workload = "serve"\n'
            sizes |= {"launches": 1, "warmup": 0, "repeats": 1}
            write_atomically(
                scratch / "m.toml", text + "".join(f"{k}={v}\n" for k, v in sizes.items())
            )
            words = [str(scratch / "m.toml"), "--runtime=native", f"--out={scratch / behaviour}"]
            return timed(code, *BENCHLOCK, "run", *words, runs=1, before=capped())
        finally:
            server.kill()


def sampled(scratch: Path, as_list: bool) -> tuple[float, float]:
    """Time the planning of a run on 200 MB of conversations."""
    said = [{"from": who, "value": "word " * 200} for who in ("human", "gpt") * 5]
    line = json.dumps({"conversations": said})
    with (scratch / "chats").open("w") as file:
        file.write(f"[{line}" if as_list else line)
        for _ in range(200_000_000 // len(line)):
            file.write(f",{line}" if as_list else f"\n{line}")
        file.write("]" if as_list else "\n")
    rest = 'workload = "conversation"\nprompt = "p"\n[prompts.p]\ndataset = "chats"\n'
    write_atomically(scratch / "m.toml", HEAD + rest)
    return timed(0, *BENCHLOCK, "run", scratch / "m.toml", "--dry-run", runs=1)


def grown(folder: Path, times: int) -> int:
    """Write the published run unjudged, with its repeats multiplied, and count its samples."""
    count = 0
    for name, data in archive.unpacked(min(shipped.SIGNERS.parent.glob("cpu/*.tar.gz"))).items():
        if name.startswith("journal/"):
            entry = Entry.model_validate_json(data)
            many = enumerate(entry.measured * times)
            samples = [sample.model_copy(update={"repeat": n}) for n, sample in many]
            count += len(samples)
            write_atomically(
                folder / name, entry.model_copy(update={"samples": samples}).model_dump_json()
            )
        elif name == "plan.json":
            write_atomically(folder / name, data)
    return count


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        scratch, (empty, _) = Path(name), timed(0, "-c", "pass")
        costs = refusals(scratch) | runs_too_large(scratch)
        costs["an endless answer"] = served(scratch, "endless", 1, requests=1, concurrency=1)
        missed = any(s > LIMIT_S or mb > LIMIT_MB for s, mb in costs.values())
        for form, as_list in (("lines", False), ("one list", True)):
            costs[f"sampling 200 MB of conversations, as {form}"] = cost = sampled(scratch, as_list)
            missed |= cost[1] > LIMIT_MB
        many = {"requests": 10_000, "prompt_tokens": 4096, "output_tokens": 4, "concurrency": 16}
        costs["running 10,000 prompts of 4,096 tokens"] = served(
            scratch, "first=0,step=0", 0, **many
        )
        write_atomically(scratch / "m.toml", matrix(100, 100))
        for words in (["--json"], []):
            plan = timed(0, *BENCHLOCK, "run", scratch / "m.toml", "--dry-run", *words)
            costs[" ".join(["planning 10,000 cells", *words])] = plan
            missed |= plan[0] > LIMIT_S
        sizes = []
        for times in (100, 1000):
            # Use a separate process, since a child's peak memory starts at its parent's.
            words = [sys.executable, __file__, str(scratch / str(times)), str(times)]
            count = int(subprocess.check_output(words))
            sizes.append(
                timed(0, *BENCHLOCK, "show", scratch / str(times), "--format=json", runs=1)
            )
            costs[f"judging {count:,} samples"] = sizes[-1]
    for what, (seconds, megabytes) in costs.items():
        print(f"{what}: {seconds:.2f} s ({seconds / empty:.0f} empty Pythons), {megabytes:.0f} MB")
    growth = [large / small for small, large in zip(*sizes, strict=True)]
    print("ten times the samples: {:.1f} times the time, {:.1f} times the memory".format(*growth))
    return int(missed or max(growth) > MOST_GROWTH)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(grown(Path(sys.argv[1]), int(sys.argv[2])))
    else:
        sys.exit(main())
