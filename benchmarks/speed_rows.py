"""Read published llama-bench figures as cases of the speed model."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from benchlock.base.files import read_toml
from benchlock.manifest.params import BYTES_PER_VALUE
from benchlock.speed import cases, devices
from benchlock.speed.model import OFFLOADED_BATCH, Case, Phase

SCOREBOARDS = Path(__file__).with_name("scoreboards.toml")
# The one source that states no backend measured a GeForce.
_BACKENDS = {"ROCm": "hip", "": "cuda"}
# One source states no parameters, so its models are known by these parts of their names.
_MODELS = {
    "llama-3-1-8b": "Llama 3 8B",
    "70b": "Llama 3 70B",
    "small": "Mistral Small 3",
    "gemma-4-26b": "Gemma 4 26B A4B",
    "gemma-4-31b": "Gemma 4 31B",
    "phi-4": "Phi-4",
    "qwen2-5-1-5b": "Qwen2.5 1.5B",
    "qwen3-5-9b": "Qwen3.5 9B",
    "qwen3-5-27b": "Qwen3.5 27B",
    "35b-a3b": "Qwen3.5 35B A3B",
    "coder-next": "Qwen3 Next",
}


@dataclass(frozen=True)
class Row:
    """One published figure."""

    case: Case
    tok_s: float
    card: str
    source: str
    machine: tuple[str, ...]
    """Everything that tells this host and build from the others."""
    model: str
    gpus: int = 1
    is_scoreboard: bool = False

    @cached_property
    def test(self) -> tuple[str, ...]:
        """A key that is equal for rows which differ only in their host or driver."""
        return self.source, self.model, repr(self.case)


def _parameters(row: dict[str, str]) -> float:
    if not row["params"]:
        title = next(title for part, title in _MODELS.items() if part in row["model"])
        return cases.listed()[title].billions[0] * 1e9
    stated = float(row["params"])
    if stated % 1e8:
        return stated
    # One source rounds to 0.1 billion, which is coarser than llama-bench's own table.
    counts = (count * 1e9 for model in cases.listed().values() for count in model.billions)
    return min(counts, key=lambda count: abs(count - stated))


def _row(row: dict[str, str]) -> Row:
    shape = cases.inferred(row["quant"], float(row["size_bytes"]), _parameters(row))
    device = replace(devices.named(row["card"]), count=int(row["gpus"]))
    offload = re.search(r"ngl=(\d+) offload=(\d*)", row["variant"])
    stated = offload[1] if offload else row["gpu_layers"]
    cpu_layers = max(0, 1 - int(stated) / (shape.layers + 1)) if stated.isdigit() else 0
    expert_layers = int(offload[2] or 0) if offload else 0
    case = Case(
        phase="prefill" if row["test"] == "pp" else "decode",
        tokens=int(row["n_tokens"]),
        shape=shape,
        device=device,
        backend=_BACKENDS.get(row["backend"], row["backend"].lower()),
        build=int(row["build"]) if row["build"] else None,
        depth=int(row["depth"]),
        ubatch=int(row["ubatch"] or 512),
        flash_attention=row["flash_attn"] != "0",
        kv_bytes=2 * BYTES_PER_VALUE[row["kv_type"] or "f16"],
        cpu_layers=cpu_layers,
        cpu_experts=min(1, max(cpu_layers, expert_layers / shape.layers)),
    )
    if cpu_layers == 1 and case.batch < OFFLOADED_BATCH:
        case = replace(case, device=None)
    source = row["source_repo"]
    # Two sources use `variant` for the quant's maker or the context, and have one machine each.
    variant = "" if row["kind"] == "summary" else row["variant"]
    machine = source, device.name, row["gpus"], case.backend, variant
    model = f"{row['model']} {row['size_bytes']}"
    return Row(case, float(row["tokens_per_s"]), device.name, source, machine, model, device.count)


def published(path: Path) -> list[Row]:
    """Return every row of the CSV file that docs/speed.md describes."""
    with path.open(encoding="utf-8", newline="") as file:
        return [_row(row) for row in csv.DictReader(file)]


def scoreboards() -> Iterator[Row]:
    """Yield the figures of scoreboards.toml, which cover many cards with few models."""
    table = read_toml(SCOREBOARDS)
    tests: list[tuple[Phase, int, str]] = [("prefill", 512, "pp512"), ("decode", 128, "tg128")]
    for source in table["sources"]:
        model = source.get("model", table["model"])
        shape = cases.inferred(model["title"], model["tensor_bytes"], model["parameters"])
        for run in source["runs"]:
            for phase, tokens, name in tests:
                device = devices.named(run["card"])
                case = Case(phase, tokens, shape, device, source["backend"], source["usual_build"])
                case = replace(case, flash_attention=run["fa"])
                machine = source["url"], run["card"], run["build"]
                yield Row(
                    case,
                    run[name],
                    run["card"],
                    source["url"],
                    machine,
                    model["title"],
                    is_scoreboard=True,
                )
