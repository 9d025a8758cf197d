"""What a launch leaves behind. Every metric, check and status is computed from these."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field

from benchlock.base.pydantic_models import Record
from benchlock.records import reasons
from benchlock.records.metric import Scope
from benchlock.records.weights import Shape

Natural = Annotated[int, Field(ge=0)]


class Fallible(Record):
    """A request or a launch, with the reason if it failed."""

    error: str | None = None
    """Why it failed, as a sentence."""
    error_code: str | None = Field(default_factory=lambda data: reasons.code_in(data.get("error")))
    """Why it failed, as a code that never changes, such as `out_of_memory` or `rate_limited`."""
    http_status: int | None = Field(
        default_factory=lambda data: reasons.status_in(data.get("error"))
    )
    """The status with which a server refused it."""


class TrainingStep(Record):
    """One step of training. Its phases follow each other without a gap."""

    tokens: Natural
    forward_ns: Natural
    backward_ns: Natural
    optimizer_ns: Natural
    loss: float | None = None
    """Null where it was not finite."""
    applied: bool = True
    """False where float16 overflowed, so that the optimizer did nothing."""


class Quality(Record):
    """One chunk of a text, beside the reference. Its second half is scored."""

    kld: float
    same_top_percent: float
    log_perplexity: float


class Measurement(Fallible):
    """One repeat, or one request of it. Instants count from the start of its launch.

    Null means not reported.
    """

    start_ns: int
    """When the work began, or the request was sent or due."""
    end_ns: int
    wait_ns: Natural | None = None
    """How much later the request was sent than it could have been."""
    client_cpu_ns: Natural | None = None
    """What the client spent on the whole repeat. One request of each repeat has it."""
    prompt_tokens: Natural | None = None
    """Over all sequences, cached ones included."""
    fewest_prompt_tokens: Natural | None = None
    """What was sent has at least so many."""
    cached_tokens: Natural | None = None
    """As the server counted them."""
    computed_tokens: Natural | None = None
    """The prompt's tokens in `prefill_ns`, where the server says."""
    fixed_tokens: Natural | None = None
    """BOS and the chat template's start, which every prompt has and a server may have cached."""
    shared_tokens: Natural | None = None
    """The prefix that was shared on purpose, or the prompt of a conversation's last turn."""
    asked_tokens: tuple[Natural, Natural] | None = None
    """The prompt's and the answer's, where lengths are spread."""
    turn: Natural | None = None
    """Its place in a conversation, from 1."""
    prefill_ns: Natural | None = None
    output_tokens: Natural | None = None
    decode_tokens: Natural | None = None
    """The tokens made within `decode_ns`. A server makes the first one during its prefill."""
    decode_ns: Natural | None = None
    rates: dict[str, float] | None = None
    """The tokens a second that a command printed in place of times."""
    load_ns: Natural | None = None
    """The loading at the start of this sample."""
    queue_ns: Natural | None = None
    """What a server with its model loaded says it spent before the prefill."""
    first_token_ns: int | None = None
    last_token_ns: int | None = None
    chunks: Natural | None = None
    """The events of a stream that held tokens, or text where the counts do not tell."""
    foreign_chunks: Natural | None = None
    """Text that came before the answer and that the server did not count. It is left out."""
    first_chunks: Natural | None = None
    """How many of those came together with the first."""
    first_tokens: Natural | None = None
    """The tokens in those, by the server's count or its tokenizer."""
    textless_tokens: Natural | None = None
    """Tokens that came with no text and no chunk, and perhaps before the first chunk."""
    joint_chunks: Natural | None = None
    """In a batch, the chunks that came after every stream had its first."""
    longest_gap_ns: Natural | None = None
    counted_by: Literal["tokenizer", "chunks"] | None = None
    """Where `output_tokens` is from, if not from the engine."""
    finish_reason: str | None = None
    drafted_tokens: Natural | None = None
    accepted_tokens: Natural | None = None
    """Of the drafted ones."""
    answer: str | None = None
    """The start of the SHA-256 of a task's answer."""
    looped: bool | None = None
    """A task's answer repeated itself until it was cut off."""
    step: TrainingStep | None = None
    quality: Quality | None = None


class Sample(Measurement):
    """A measurement, with its place in the run."""

    launch: Natural
    repeat: Natural
    warmup: bool


def by_repeat(samples: Sequence[Sample]) -> list[list[Sample]]:
    groups = itertools.groupby(samples, lambda each: (each.launch, each.warmup, each.repeat))
    return [list(group) for _, group in groups]


class Probe(Record):
    """A short greedy text, made with the cell's own settings."""

    texts: list[str] = Field(default_factory=list)
    """As a completion, and as a chat if that was not the expected text."""
    error: str | None = None
    one_token_ns: Natural | None = None
    """The time of the same request for one token."""
    first_token_ns: Natural | None = None
    last_token_ns: Natural | None = None


class Score(Record):
    """The perplexity of a fixed text, through the kernels for so many tokens a pass."""

    ubatch: int
    perplexity: Annotated[float, Field(gt=0)] | None = None
    not_finite: bool = False
    error: str | None = None


class Evidence(Record):
    """What the engine said about itself."""

    command: list[str] = Field(default_factory=list)
    server_args: list[str] | None = None
    """Those that start this build's llama-server with the cell's settings."""
    env: dict[str, str] = Field(default_factory=dict)
    version: str | None = None
    devices: list[str] = Field(default_factory=list)
    """The GPUs that the engine found."""
    gpu_weight_bytes: Natural | None = None
    gpu_layers: Natural | None = None
    layers: Natural | None = None
    flash_attention: bool | None = None
    dtype: str | None = None
    attention: str | None = None
    attention_kernel: str | None = None
    """The one that PyTorch's sdpa chose."""
    shape: Shape | None = None
    """Of a model that is no GGUF, as the engine loaded it."""
    peak_bytes: Natural | None = None
    """The most that PyTorch's tensors took on a GPU, or on a CPU the engine's processes."""
    holds: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """When each of the short phases was run over and over, for its power to be read."""
    lacks: str | None = None
    """What the device or the build turned out to lack for this cell, which is then skipped."""
    gpu_library: str | None = None
    """Which of its GPU libraries Ollama loaded, such as cuda_v12."""
    cpu_kernels: str | None = None
    cpu_features: list[str] = Field(default_factory=list)
    """The instructions that the CPU kernels were compiled for."""
    instrumented: list[str] = Field(default_factory=list)
    """Signs of a debug build or a profiler."""
    context: Natural | None = None
    slots: Natural | None = None
    unset: list[str] = Field(default_factory=list)
    """The cell's settings that benchlock has no way to give to this engine."""
    model: str | None = None
    """The server's name for what it served."""
    models_answered: list[str] = Field(default_factory=list)
    """Those that the answers name."""
    forwarded: bool = False
    """The server passes this model's requests on to another machine."""
    waited_ns: Natural | None = None
    """For an outside server that had answered earlier in the run."""
    weights_sha256: str | None = None
    parameters: Natural | None = None
    other_models: list[str] = Field(default_factory=list)
    """What else an outside server had loaded."""
    load_ns: Natural | None = None
    """The launch's first loading."""
    load_clock: Literal["engine", "client"] = "client"
    one_token_decode_ns: Natural | None = None
    """The decode time that a command claims for a single token."""
    request: dict[str, Any] | None = None
    """What a server was asked, but for the prompt and the length."""
    refused_fields: list[str] = Field(default_factory=list)
    """What was left out of it, since the server would not take it."""
    setup_errors: list[str] = Field(default_factory=list)
    """Of the requests that only fit the prompt or probe the engine."""
    probe: Probe | None = None
    scores: list[Score] = Field(default_factory=list)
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
    encoder_percent: float | None = None


class Trace(Record):
    """One sensor's readings, from before a launch's engine starts until after it ends."""

    sensor: str
    device: str
    scope: Scope
    readings: list[Reading] = Field(default_factory=list)
    absent: str | None = None
    """Why the sensor could not be opened."""
    lost: str | None = None
    """How the device stopped answering."""
    other_programs: list[str] = Field(default_factory=list)
    rest: Reading | None = None
    """The baseline: the card before the launch, once our own earlier work had died down."""
    shared: bool = False
    """The device is a MIG slice, so all but its memory is read from the whole card."""


class Launch(Fallible):
    """One engine process."""

    launch: Natural
    started_at: AwareDatetime
    pilot: bool = False
    """It warmed up an A/B, or was too short for `min_measured_s`. It enters no metric."""
    evidence: Evidence = Field(default_factory=Evidence)
    log: str
    artifacts: list[str] = Field(default_factory=list)
    """Traces and profiles that the engine wrote, in the run folder."""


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

    @property
    def repeats(self) -> list[list[Sample]]:
        return by_repeat(self.measured)
