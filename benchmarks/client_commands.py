"""How clients.py calls each benchmark client, and where it finds that client's medians."""

import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tomli_w

import benchlock

PROMPT_TOKENS = 256


@dataclass(frozen=True)
class Load:
    url: str
    streams: int
    requests: int
    tokens: int
    tokenizer: Path
    folder: Path


@dataclass(frozen=True)
class Report:
    ttft_ms: float
    itl_ms: float | None = None
    itl_bounds: tuple[float, float] | None = None


Client = tuple[list[object], Callable[[], Report]]


def ours(load: Load) -> Client:
    sizes = {"prompt_tokens": PROMPT_TOKENS, "output_tokens": load.tokens, "chat": True}
    once = {"launches": 1, "repeats": 1, "warmup": 0, "requests": load.requests}
    manifest = {
        "schema": 1,
        "name": "clients",
        "models": {"m": {"served_as": "m"}},
        "engines": {"server": {"kind": "openai", "url": load.url}},
        "benchmarks": [{"workload": "serve", "concurrency": load.streams, **sizes, **once}],
    }
    (load.folder / "m.toml").write_text(tomli_w.dumps(manifest), encoding="utf-8")

    def report() -> Report:
        [cell] = benchlock.load(load.folder / "out").cells
        itl = cell.metrics.get("itl_ms")
        median = itl.typical if itl else None
        return Report(cell.metrics["ttft_ms"].typical, median, cell.bounds.get("itl_ms"))

    return [sys.executable, "-m", "benchlock", "run", "m.toml", "--out", "out"], report


def socket_loop(load: Load) -> Client:
    script = Path(__file__).with_name("socket_loop.py").absolute()
    sizes = load.url.rpartition(":")[2], load.streams, load.requests, load.tokens
    return [sys.executable, script, *sizes], lambda: Report(
        float((load.folder / "log").read_text())
    )


def llama_benchy(load: Load) -> Client:
    def report() -> Report:
        [run] = json.loads((load.folder / "out.json").read_bytes())["benchmarks"]
        rate = statistics.median(run["tg_req_throughput"]["values"])
        return Report(statistics.median(run["e2e_ttft"]["values"]), 1000 / rate)

    return [
        *("llama-benchy", "--base-url", f"{load.url}/v1", "--model", "m"),
        *("--tokenizer", load.tokenizer, "--book-url", f"{load.url}/book", "--skip-coherence"),
        *("--pp", PROMPT_TOKENS, "--tg", load.tokens, "--concurrency", load.streams),
        *("--runs", load.requests // load.streams, "--format", "json", "--save-result", "out.json"),
    ], report


def guidellm(load: Load) -> Client:
    def report() -> Report:
        [run] = json.loads((load.folder / "out.json").read_bytes())["benchmarks"]
        names = ("time_to_first_token_ms", "inter_token_latency_ms")
        return Report(*(run["metrics"][name]["successful"]["median"] for name in names))

    sizes = f"prompt_tokens={PROMPT_TOKENS},output_tokens={load.tokens}"
    return [
        *("guidellm", "run", "--backend", f"kind=openai_http,target={load.url},model=m"),
        *("--profile", f"kind=concurrent,streams={load.streams}", "--disable-console"),
        *("--constraint", f"kind=max_requests,count={load.requests}"),
        *("--tokenizer", f"kind=huggingface_auto,model={load.tokenizer}"),
        *("--data", f"kind=synthetic_text,{sizes}", "--output", "kind=json,path=out.json"),
    ], report


def aiperf(load: Load) -> Client:
    def report() -> Report:
        run = json.loads((load.folder / "out/profile_export_aiperf.json").read_bytes())
        return Report(run["time_to_first_token"]["p50"], run["inter_token_latency"]["p50"])

    return [
        *("aiperf", "profile", "--url", load.url, "--model", "m", "--endpoint-type", "chat"),
        *("--tokenizer", load.tokenizer, "--streaming", "--use-server-token-count"),
        *("--isl", PROMPT_TOKENS, "--osl", load.tokens, "--concurrency", load.streams),
        *("--request-count", load.requests, "--artifact-dir", "out", "--ui-type", "none"),
        *("--no-gpu-telemetry", "--no-server-metrics"),
    ], report


PEERS = {"llama-benchy": llama_benchy, "GuideLLM": guidellm, "AIPerf": aiperf}
CLIENTS = {"benchlock": ours, "socket loop": socket_loop, **PEERS}
