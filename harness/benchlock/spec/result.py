"""result.json."""

from typing import Any, Literal, Self

from pydantic import AwareDatetime, ConfigDict, Field, model_validator

from benchlock.spec.models import Record
from benchlock.spec.params import Params
from benchlock.spec.plan import Environment
from benchlock.spec.samples import Launch, Sample
from benchlock.spec.weights import Weights

__all__ = ["Cell", "Check", "Environment", "Metric", "Result"]

SCHEMA = 1
Outcome = Literal["pass", "warn", "fail", "unknown"]
Status = Literal["ok", "invalid", "failed", "skipped"]
Clock = Literal["engine", "client", "sensor"]

# Name: unit and formula. s is when a request was sent or due, f and l are its first and last token.
METRICS = {
    "prefill_tok_s": (
        "tok/s",
        "Prompt tokens really computed / prefill time, which by the client's clock is f - s.",
    ),
    "decode_tok_s": (
        "tok/s",
        "Tokens / the time in which just those tokens were made, over all sequences. "
        "A server's first token belongs to its prefill. In `serve` it is that of one stream.",
    ),
    "client_decode_tok_s": ("tok/s", "1000 / itl_ms."),
    "ttft_ms": ("ms", "f - s: from sending a request to its first token."),
    "e2e_ms": ("ms", "l - s: from sending a request to its last token."),
    "itl_ms": ("ms", "(l - f) / (output tokens - tokens in the first chunk)."),
    "output_tok_s": ("tok/s", "Output tokens of all streams / wall time."),
    "chunk_gap_ms": ("ms", "(l - f) / the chunks after the first. Given where itl_ms is unknown."),
    "requests_s": ("req/s", "Requests that succeeded / wall time."),
    "goodput_s": ("req/s", "Requests that succeeded within every stated limit / wall time."),
    "in_flight": ("requests", "The summed time of a repeat's requests / its wall time."),
    "dispatch_ms": ("ms", "From when a request could have been sent until it was."),
    "load_ms": ("ms", "The time to load the model, once for each launch or cold start."),
    "peak_memory_mib": ("MiB", "The most GPU memory in use (VRAM and GTT) less the least."),
    "power_w": ("W", "Mean power between the first and last reading in the measured window."),
    "energy_j": ("J", "power_w x the length of one repeat's measured window."),
    "mj_per_token": (
        "mJ/token",
        "1000 x energy_j / one repeat's tokens: the prompt's for prefill, else the output's.",
    ),
    "mbu": (
        "share",
        "Decode passes a second x bytes of weights that a pass reads / the cards' bandwidth.",
    ),
    "mfu": (
        "share",
        "Tokens a second x 2 x weights that a token multiplies / the cards' dense FLOP/s. "
        "Integer kernels can pass 1.",
    ),
}


def _with_formulas(schema: dict[str, Any]) -> None:
    metric = schema["additionalProperties"]
    schema["properties"] = {name: metric | {"description": f} for name, (_, f) in METRICS.items()}


class Metric(Record):
    unit: str
    clock: Clock
    n: int = Field(ge=1)
    """The values that mean, median, stdev, cv, min and max are taken over."""
    mean: float
    median: float
    stdev: float | None
    cv: float | None
    min: float
    max: float
    ci95: tuple[float, float] | None
    """Student's interval for the mean."""
    interval_over: Literal["launches", "repeats"]
    p90: float | None = None
    p99: float | None = None
    method: Literal["counter", "integrated"] | None = None
    scope: Literal["board", "SoC", "package"] | None = None


class Check(Record):
    name: str
    outcome: Outcome
    detail: str


class Requests(Record):
    """The measured requests of all launches, failed launches included."""

    attempted: int
    succeeded: int
    failed: int


class Ratio(Record):
    ratio: float
    """The cell's geometric mean over the baseline's."""
    ci95: tuple[float, float] | None
    """Welch's interval, on logarithms."""
    interval_over: Literal["launches", "repeats"]


class Against(Record):
    """A cell beside the baseline engine's cell of the same run."""

    engine: str
    cell: str | None = None
    ratios: dict[str, Ratio] = Field(default_factory=dict)
    """By metric. The first is the main one."""
    differs: list[str] = Field(default_factory=list)
    refused: str | None = None
    """Why there is no ratio."""


class Cell(Record):
    model_config = ConfigDict(
        json_schema_extra={
            "if": {"properties": {"status": {"const": "ok"}}},
            "else": {"required": ["reason"], "properties": {"reason": {"type": "string"}}},
        }
    )

    id: str
    params: Params
    status: Status
    reason: str | None = None
    checks: list[Check]
    samples: list[Sample]
    metrics: dict[str, Metric] = Field(json_schema_extra=_with_formulas)
    unknown: dict[str, str]
    """Why a metric is absent."""
    bounds: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """Where the mean of an absent metric must lie."""
    requests: Requests | None = None
    baseline: Against | None = None
    launches: list[Launch] = Field(default_factory=list)

    @model_validator(mode="after")
    def _is_ok_only_without_failed_checks(self) -> Self:
        if self.status == "ok" and any(check.outcome == "fail" for check in self.checks):
            raise ValueError("a cell with a failed check cannot be ok. Run it again")
        return self


class Result(Record):
    schema_: Literal[1] = Field(alias="schema")
    method: int = Field(ge=1)
    """Raised whenever a formula or check changes."""
    benchlock_version: str
    run_id: str
    created_at: AwareDatetime
    kind: Literal["run", "ab", "reproduction"]
    origin: Literal["measured", "imported"]
    salt: str
    manifest: dict[str, Any]
    """As it ran, after overrides."""
    environment: Environment
    idle_power_w: dict[str, float]
    """By device, before the first launch."""
    models: dict[str, Weights]
    cells: list[Cell]

    @property
    def good(self) -> bool:
        statuses = {cell.status for cell in self.cells}
        return "ok" in statuses and not statuses & {"invalid", "failed"}
