"""The formula of every metric, and the records that summarize a metric's values."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import AwareDatetime, Field, PositiveFloat

from benchlock.base.validation import Record
from benchlock.manifest.workloads import WORKLOADS, MetricSpec

Scope = Literal["board", "SoC", "package"]
Clock = Literal["engine", "client", "sensor"]
COST = "cost_per_million_tokens"

# These metrics are shared by several workloads. In the formulas, s is when a request was sent or
# due, and f and l are the times of its first and last token.
_SHARED: dict[str, tuple[Any, ...]] = {
    "prefill_tok_s": (
        "tok/s",
        "higher",
        "Prompt tokens really computed / prefill time, which by the client's clock is f - s.",
        "prefill tok/s",
    ),
    "decode_tok_s": (
        "tok/s",
        "higher",
        "Tokens / the time in which just those tokens were made, over all sequences. "
        "A server's first token belongs to its prefill. In `serve` it is that of one stream.",
        "decode tok/s",
    ),
    "client_decode_tok_s": ("tok/s", "higher", "1000 / itl_ms."),
    "client_prefill_tok_s": ("tok/s", "higher", "Prompt tokens computed / (f - s), less loading."),
    "ttft_ms": ("ms", "lower", "f - s: from sending a request to its first token.", "TTFT ms"),
    "e2e_ms": ("ms", "lower", "l - s: from sending a request to its last token.", "e2e ms"),
    "itl_ms": ("ms", "lower", "(l - f) / (output tokens - tokens in the first chunk).", "ITL ms"),
    "output_tok_s": ("tok/s", "higher", "All streams' output tokens / wall time.", "output tok/s"),
    "chunk_gap_ms": ("ms", "lower", "(l - f) / the later chunks. Given where itl_ms is unknown."),
    "goodput_s": ("req/s", "higher", "Requests within every limit / wall time.", "good req/s"),
    "draft_acceptance_percent": ("%", "higher", "Drafted tokens that were kept.", "accepted %"),
    "load_ms": ("ms", "lower", "The time to load the model, once for each launch or cold start."),
    "peak_memory_mib": (
        "MiB",
        "lower",
        "The most GPU memory in use (VRAM and GTT) above the baseline. "
        "On a CPU, the most that the engine's processes held, mapped weights included.",
        "peak MiB",
    ),
    "peak_tensor_mib": ("MiB", "lower", "The most that PyTorch's tensors took on the GPU."),
    "power_w": ("W", "lower", "Mean power over the readings in the measured window.", "W"),
    "energy_j": ("J", "lower", "power_w x the length of one repeat's measured window.", "J"),
    **{
        f"{phase}_j": ("J", "lower", f"The power while only the {phase} ran x its time a repeat.")
        for phase in ("forward", "optimizer", "prefill")
    },
    "backward_j": ("J", "lower", "energy_j - forward_j - optimizer_j."),
    "decode_j": ("J", "lower", "energy_j - prefill_j."),
    "mj_per_token": (
        "mJ/token",
        "lower",
        "1000 x energy_j / one repeat's tokens: the prompt's for prefill, those trained on for "
        "train, else the output's.",
        "mJ/token",
    ),
    COST: (
        "per million tokens",
        "lower",
        "10^6 x (the price per hour x the measured hours + the price per kWh x the measured kWh) "
        "/ the tokens that mj_per_token counts. It is in the currency of the prices.",
        "cost / M tokens",
    ),
    "mbu": (
        "share",
        "higher",
        "Decode passes a second x the weights and KV cache that one reads / the cards' bandwidth.",
        "mbu",
    ),
    "mfu": (
        "share",
        "higher",
        "Tokens a second x 2 x weights that a token multiplies / the cards' dense FLOP/s. "
        "Three times that for train. Integer kernels can pass 1.",
        "mfu",
    ),
}
METRICS = {name: MetricSpec(*row) for name, row in _SHARED.items()} | {
    name: spec for workload in WORKLOADS.values() for name, spec in workload.metrics.items()
}


def with_formulas(schema: dict[str, Any]) -> None:
    """Add every metric's formula to the JSON schema of a cell's metrics."""
    metric = schema["additionalProperties"]
    schema["properties"] = {
        name: metric | {"description": spec.formula, "better": spec.better}
        for name, spec in METRICS.items()
    }


class DatedRun(Record):
    """The launch means that one run of a cell gave for a rate."""

    created_at: AwareDatetime
    launch_means: list[PositiveFloat] = Field(min_length=1)


class Metric(Record):
    """The summary of one metric's values in one cell."""

    unit: str
    clock: Clock
    n: int | None = Field(ge=1)
    """The number of values that mean, median, stdev, cv, min and max are taken over.

    Only an imported summary lacks it, and then also median, min and max.
    """
    mean: float
    median: float | None
    stdev: float | None
    cv: float | None
    min: float | None
    max: float | None
    ci95: tuple[float, float] | None
    """Student's 95% confidence interval for the mean."""
    interval_over: Literal["launches", "repeats", "chunks"]
    launch_means: list[float] = Field(default_factory=list)
    p90: float | None = None
    p99: float | None = None
    method: Literal["counter", "integrated"] | None = None
    scope: Scope | None = None
    runs_over_time: list[DatedRun] = Field(default_factory=list)
    """Runs of the same cell on the same machine, which show how far this rate drifts.

    They are the machine's earlier runs, and the runs that were signed as one bundle.
    """

    @property
    def typical(self) -> float:
        return self.mean if self.median is None else self.median


class Ratio(Record):
    """The ratio of one metric between two cells."""

    ratio: float
    """One cell's geometric mean over the other's."""
    ci95: tuple[float, float] | None
    """Welch's 95% interval on the logarithms, or the paired interval for speculation."""
    interval_over: Literal["launches", "repeats"]


def with_runs_over_time(
    metrics: Mapping[str, Metric], runs: Mapping[str, Sequence[DatedRun]]
) -> dict[str, Metric]:
    """Return a cell's metrics with these runs added to the `runs_over_time` of each rate."""
    extended = dict(metrics)
    for name in metrics.keys() & runs.keys():
        # A run may be both in the machine's history and among the runs of a bundle.
        added = [run.launch_means for run in runs[name]]
        kept = [run for run in metrics[name].runs_over_time if run.launch_means not in added]
        in_order = sorted([*kept, *runs[name]], key=lambda run: run.created_at)
        extended[name] = metrics[name].model_copy(update={"runs_over_time": in_order})
    return extended
