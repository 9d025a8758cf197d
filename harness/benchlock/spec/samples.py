"""What a launch leaves behind. Every metric, check and status is computed from these."""

from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field

from benchlock.spec.models import Record

Natural = Annotated[int, Field(ge=0)]


class Sample(Record):
    """One repeat. Instants count from the start of its launch. Null means not reported."""

    launch: Natural
    repeat: Natural
    warmup: bool
    start_ns: int
    """The start of the measured window."""
    end_ns: int
    prompt_tokens: Natural | None = None
    """Over all sequences, cached ones included."""
    cached_tokens: Natural | None = None
    """As the server counted them."""
    fixed_tokens: Natural | None = None
    """BOS and the like, which every prompt starts with and a server may have cached."""
    prefill_ns: Natural | None = None
    output_tokens: Natural | None = None
    decode_tokens: Natural | None = None
    """The tokens made within `decode_ns`. A server makes the first one during its prefill."""
    decode_ns: Natural | None = None
    load_ns: Natural | None = None
    first_token_ns: int | None = None
    last_token_ns: int | None = None
    chunks: Natural | None = None
    """The events of a stream that held text."""
    finish_reason: str | None = None


class Evidence(Record):
    """What the engine said about itself."""

    command: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    version: str | None = None
    devices: list[str] = Field(default_factory=list)
    """The GPUs that the engine found."""
    gpu_weight_bytes: Natural | None = None
    gpu_layers: Natural | None = None
    layers: Natural | None = None
    flash_attention: bool | None = None
    cpu_kernels: str | None = None
    report: dict[str, Any] = Field(default_factory=dict)
    """The engine's own account, unchanged."""


class Reading(Record):
    at_ns: int
    power_w: float | None = None
    energy_j: float | None = None
    """A counter with an arbitrary start."""
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    temperature_c: float | None = None
    throttle: list[str] | None = None
    memory_mib: float | None = None
    gtt_mib: float | None = None
    busy_percent: float | None = None


class Trace(Record):
    """One sensor's readings, from before a launch's engine starts until after it ends."""

    sensor: Literal["nvml", "amdgpu", "rapl"]
    device: str
    scope: Literal["board", "SoC", "package"]
    readings: list[Reading] = Field(default_factory=list)
    absent: str | None = None
    """Why the sensor could not be opened."""
    lost: str | None = None
    """How the device stopped answering."""
    other_programs: list[str] = Field(default_factory=list)


class Launch(Record):
    """One engine process."""

    launch: Natural
    started_at: AwareDatetime
    error: str | None = None
    pilot: bool = False
    """It was too short for `min_measured_s`, and served to choose the number of repeats."""
    evidence: Evidence = Field(default_factory=Evidence)
    log: str


class Entry(Launch):
    """One file of the journal."""

    cell: str
    samples: list[Sample] = Field(default_factory=list)
    traces: list[Trace] = Field(default_factory=list)
    idle: list[Trace] = Field(default_factory=list)
    """The sensors at rest, before the first launch."""

    @property
    def measured(self) -> list[Sample]:
        return [sample for sample in self.samples if not sample.warmup]
