"""Compare benchlock with other clients, against a server that logs its true send times.

    clients.py TOKENIZER_FOLDER [PART...]

The parts are `table`, `chunks` and `memory`, and the default is all three. `load` is the table
without the other clients, which are llama-benchy, guidellm and aiperf on PATH. They need a
tokenizer, and any will do. Except in `chunks`, each answer is another passage of a long text.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests

from client_commands import CLIENTS, PEERS, Load, Report

SERVER = Path(__file__).resolve().parents[1] / "tests/standins/inference.py"
TIMING = "first=100,step=10"
CHUNKS = ("4", "1-4", "8-1")
MAX_ITL_ERROR = 0.005
MAX_MB = 200
MAX_CPU_RATIO = 1.25
Verdicts = Iterator[tuple[str, bool]]


@dataclass(frozen=True)
class Outcome:
    report: Report
    true_ttft_ms: float
    true_itl_ms: float
    requests: int
    cpu_s: float
    peak_mb: float

    @property
    def ttft_error(self) -> float:
        return abs(self.report.ttft_ms - self.true_ttft_ms)

    @property
    def itl_is_right(self) -> bool:
        return abs((self.report.itl_ms or 0) / self.true_itl_ms - 1) <= MAX_ITL_ERROR

    @property
    def itl_is_bounded(self) -> bool:
        # The true value may lie on a bound, so each bound gets the same tolerance as a figure.
        low, high = self.report.itl_bounds or (0, 0)
        return low * (1 - MAX_ITL_ERROR) <= self.true_itl_ms <= high * (1 + MAX_ITL_ERROR)

    def __str__(self) -> str:
        itl = self.report.itl_ms
        bounds = self.report.itl_bounds
        said = f"{itl / self.true_itl_ms - 1:+.2%}" if itl else "none"
        if bounds:
            said = f"{bounds[0]:.2f} to {bounds[1]:.2f} ms (true {self.true_itl_ms:.2f})"
        return (
            f"TTFT {self.report.ttft_ms - self.true_ttft_ms:+7.2f} ms  ITL {said:7}  "
            f"{self.requests:4} requests  {self.cpu_s:5.1f} s CPU  {self.peak_mb:4.0f} MB"
        )


@contextmanager
def reference(behaviour: str) -> Iterator[str]:
    env = {"STANDIN_AS": f"{TIMING},{behaviour}"}
    with subprocess.Popen([sys.executable, SERVER, "0"], stdout=subprocess.PIPE, env=env) as server:
        try:
            assert server.stdout
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def watched(command: list[object], folder: Path) -> tuple[float, float]:
    """Return the CPU seconds and the peak memory of all the client's processes."""
    env = os.environ | {"HOME": str(folder)}
    before = children_cpu_s()
    peak = 0
    with (folder / "log").open("w") as log:
        client = psutil.Popen(list(map(str, command)), cwd=folder, env=env, stdout=log, stderr=log)
        while client.poll() is None:
            with suppress(psutil.Error):
                family = [client, *client.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.1)
    if client.returncode:
        sys.exit(f"{command[0]} failed:\n{(folder / 'log').read_text()[-2000:]}")
    return children_cpu_s() - before, peak / 1e6


def measured(name: str, behaviour: str, streams: int, count: int, tokens: int) -> Outcome:
    with reference(behaviour) as url, tempfile.TemporaryDirectory() as folder:
        work = Load(url, streams, count, tokens, Path(sys.argv[1]).absolute(), Path(folder))
        command, report = CLIENTS[name](work)
        cost = watched(command, work.folder)
        log = [e for e in requests.get(f"{url}/log", timeout=60).json() if e["tokens"] == tokens]
        # Whatever a client sends before these is its warm-up.
        last = sorted(log, key=lambda entry: entry["received"])[-count:]
        ttft = statistics.median(e["first"] - e["received"] for e in last)
        itl = statistics.median(
            (e["last"] - e["first"]) / (tokens - e["first_tokens"]) for e in last
        )
        return Outcome(report(), 1000 * ttft, 1000 * itl, len(log), *cost)


def scenario(
    title: str, behaviour: str, sizes: tuple[int, int, int], names: Iterable[str]
) -> dict[str, Outcome]:
    print(title)
    outcomes = {}
    for name in names:
        outcomes[name] = measured(name, behaviour, *sizes)
        print(f"  {name:13}{outcomes[name]}", flush=True)
    return outcomes


def against_loop(outcomes: dict[str, Outcome], streams: int) -> Verdicts:
    ours = outcomes["benchlock"]
    loop = outcomes["socket loop"]
    for what, ratio, most in (
        ("TTFT error", ours.ttft_error / loop.ttft_error, 1),
        ("CPU", ours.cpu_s / loop.cpu_s, MAX_CPU_RATIO),
    ):
        text = f"{what} at {streams} streams is {ratio:.2f} of the socket loop's (at most {most})"
        yield text, ratio <= most


def load(peers: Iterable[str] = ()) -> Verdicts:
    """Run both loads. They have the same number of tokens, and the same tokens each second."""
    names = ["benchlock", "socket loop"]
    many = scenario("1,024 streams of 160 tokens", "varied,step=80", (1024, 1024, 160), names)
    yield from against_loop(many, 1024)
    ours = many["benchlock"]
    yield f"{ours.requests} of 1,024 streams were answered", ours.requests == 1024
    yield f"they took {ours.peak_mb:.0f} MB (under {MAX_MB})", ours.peak_mb < MAX_MB
    outcomes = scenario("128 streams of 256 tokens", "varied", (128, 640, 256), [*names, *peers])
    yield from against_loop(outcomes, 128)


def table() -> Verdicts:
    yield from load(PEERS)
    one = scenario("One stream of 64 tokens", "varied", (1, 5, 64), CLIENTS)
    ours = one["benchlock"]
    best = min(one[name].ttft_error for name in PEERS)
    yield f"TTFT error is {ours.ttft_error / best:.2f} of the best peer's", ours.ttft_error < best
    yield "ITL is within 0.5%", ours.itl_is_right


def chunks() -> Verdicts:
    for sizes in CHUNKS:
        title = f"Chunks of {sizes.replace('-', ', ')}..."
        chunked = f"chunks={sizes}"
        names = ["benchlock", *(PEERS if sizes == CHUNKS[0] else ())]
        ours = scenario(title, chunked, (1, 5, 64), names)["benchlock"]
        yield (
            f"{title} ITL is right, or unknown with true bounds",
            ours.itl_is_right or ours.itl_is_bounded,
        )
        title += " from a server with a tokenizer"
        ours = scenario(title, f"{chunked},tokenizer", (1, 5, 64), ["benchlock"])["benchlock"]
        yield f"{title}: ITL is within 0.5%", ours.itl_is_right


def memory() -> Verdicts:
    short, long = (
        scenario(f"128 streams of {n} tokens", "varied,step=20", (128, 128, n), ["benchlock"])[
            "benchlock"
        ]
        for n in (256, 2560)
    )
    growth = long.peak_mb / short.peak_mb
    yield f"ten times the tokens take {growth:.2f} times the memory (at most 1.1)", growth <= 1.1


if __name__ == "__main__":
    parts: dict[str, Callable[[], Verdicts]] = {
        p.__name__: p for p in (table, chunks, memory, load)
    }
    chosen = sys.argv[2:] or ["table", "chunks", "memory"]
    if len(sys.argv) < 2 or not parts.keys() >= set(chosen):
        sys.exit(__doc__)
    verdicts = [verdict for name in chosen for verdict in parts[name]()]
    for text, met in verdicts:
        print("met   " if met else "MISSED", text)
    sys.exit(not all(met for _, met in verdicts))
