"""The records of a launch, from which every metric, check and status is computed."""

import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field

from benchlock.base.validation import Record
from benchlock.records import reasons
from benchlock.records.metric import Scope
from benchlock.records.weights import Shape

Natural = Annotated[int, Field(ge=0)]


class Fallible(Record):
    """A request or a launch, with the reason if it failed."""

    error: str | None = None
    """Why the request or launch failed, as a sentence."""
    error_code: str | None = Field(default_factory=lambda data: reasons.code_in(data.get("error")))
    """Why the request or launch failed, as a code that never changes, such as `rate_limited`."""
    http_status: int | None = Field(
        default_factory=lambda data: reasons.status_in(data.get("error"))
    )
    """The HTTP status with which a server refused the request."""


class TrainingStep(Record):
    """One step of training. Its phases follow each other without a gap."""

    tokens: Natural
    forward_ns: Natural
    backward_ns: Natural
    optimizer_ns: Natural
    loss: float | None = None
    """The loss, or null if it was not finite."""
    applied: bool = True
    """Whether the optimizer applied the step. It does not when float16 overflows."""


class Quality(Record):
    """The scores of one chunk of a text against the reference. Only its second half is scored."""

    kld: float
    same_top_percent: float
    log_perplexity: float


class Measurement(Fallible):
    """The times and counts of one repeat, or of one request in it.

    Instants count from the start of the launch. A field is null if the engine did not report it.
    """

    start_ns: int
    """When the work began, or the request was sent or due."""
    end_ns: int
    wait_ns: Natural | None = None
    """How much later the request was sent than it could have been."""
    client_cpu_ns: Natural | None = None
    """The client's CPU time for the whole repeat, stored with one request of that repeat."""
    prompt_tokens: Natural | None = None
    """The prompt tokens of all sequences, including cached ones."""
    fewest_prompt_tokens: Natural | None = None
    """A lower bound on the tokens in the prompt that was sent."""
    cached_tokens: Natural | None = None
    """The prompt tokens that the server says it took from its cache."""
    computed_tokens: Natural | None = None
    """The prompt tokens that the server says it computed in `prefill_ns`."""
    fixed_tokens: Natural | None = None
    """BOS and the chat template's start, which every prompt has and a server may have cached."""
    shared_tokens: Natural | None = None
    """The prefix that was shared on purpose, or the prompt of a conversation's last turn."""
    depth_tokens: Natural | None = None
    """The part of `prompt_tokens` that is the context of a test at a depth, cached beforehand."""
    asked_tokens: tuple[Natural, Natural] | None = None
    """The requested lengths of the prompt and the answer, if they vary between requests."""
    turn: Natural | None = None
    """The request's position in its conversation, counted from 1."""
    follows_own_answer: bool | None = None
    """Whether the history's last answer is the server's own, which its cache can hold."""
    prefill_ns: Natural | None = None
    output_tokens: Natural | None = None
    decode_tokens: Natural | None = None
    """The tokens made within `decode_ns`. A server makes the first one during its prefill."""
    decode_ns: Natural | None = None
    rates: dict[str, float] | None = None
    """The tokens a second that a command printed in place of times."""
    load_ns: Natural | None = None
    """The time spent loading the model at the start of this sample."""
    queue_ns: Natural | None = None
    """The time that a server with its model already loaded says it spent before the prefill."""
    first_token_ns: int | None = None
    last_token_ns: int | None = None
    chunks: Natural | None = None
    """The number of a stream's events that held tokens, or that held text if that is unknown."""
    foreign_chunks: Natural | None = None
    """The chunks of text that came before the answer and were not counted. They are not timed."""
    first_chunks: Natural | None = None
    """The number of chunks that arrived at the same instant as the first, including it."""
    first_tokens: Natural | None = None
    """The tokens up to the end of `first_chunks`, by the server's count or its tokenizer."""
    textless_tokens: Natural | None = None
    """The tokens that had no text and no chunk, and may have been made before the first chunk."""
    unsent_reasoning: bool | None = None
    """Whether `textless_tokens` are reasoning that the server counted and did not send."""
    uncounted_reasoning: bool | None = None
    """Whether the server sent reasoning that none of its counts includes."""
    ends_in_last_chunk: bool | None = None
    """Whether the stream shows that the last chunk holds the last token."""
    ended_unread: bool | None = None
    """Whether the answer ended early, while the client read its stream only at intervals."""
    joint_chunks: Natural | None = None
    """In a batch, the number of chunks that came after every stream had its first chunk."""
    longest_gap_ns: Natural | None = None
    counted_by: Literal["tokenizer", "chunks"] | None = None
    """The source of `output_tokens`, if the engine did not count them."""
    finish_reason: str | None = None
    drafted_tokens: Natural | None = None
    accepted_tokens: Natural | None = None
    """The drafted tokens that the model accepted."""
    answer: str | None = None
    """The start of the SHA-256 of a task's answer."""
    looped: bool | None = None
    """Whether a task's answer repeated itself until it was cut off."""
    step: TrainingStep | None = None
    quality: Quality | None = None


class Sample(Measurement):
    """A measurement, with its place in the run."""

    launch: Natural
    repeat: Natural
    warmup: bool


def by_repeat(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Split samples, in the order in which they were taken, into one list for each repeat."""
    groups = itertools.groupby(samples, attrgetter("launch", "warmup", "repeat"))
    return [list(group) for _, group in groups]


class Probe(Record):
    """A short greedy text, made with the cell's own settings."""

    texts: list[str] = Field(default_factory=list)
    """The answer, followed by the answer on the other route if the first was not as expected."""
    error: str | None = None
    one_token_ns: Natural | None = None
    """The time that the probe's request took when it asked for only one token."""
    first_token_ns: Natural | None = None
    last_token_ns: Natural | None = None


class Score(Record):
    """The perplexity of a fixed text, computed in forward passes of `ubatch` tokens."""

    ubatch: int
    perplexity: Annotated[float, Field(gt=0)] | None = None
    not_finite: bool = False
    error: str | None = None


class Evidence(Record):
    """What the engine reported about itself and its configuration during one launch."""

    command: list[str] = Field(default_factory=list)
    server_args: list[str] | None = None
    """The arguments that start this build's llama-server with the cell's settings."""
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
    """The kernel that PyTorch's scaled dot-product attention chose."""
    shape: Shape | None = None
    """The shape of a model that is not a GGUF file, as the engine loaded it."""
    peak_bytes: Natural | None = None
    """The peak memory of PyTorch's tensors on a GPU, or of the engine's processes on a CPU."""
    holds: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """The interval in which each short phase ran repeatedly, so that its power could be read."""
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
    """The server's name for the model that it served."""
    models_answered: list[str] = Field(default_factory=list)
    """The model names that the server gave in its answers."""
    forwarded: bool = False
    """Whether the server passes this model's requests on to another machine."""
    hung: bool = False
    """Whether the server made no more tokens after an error."""
    waited_ns: Natural | None = None
    """The time spent waiting for an external server that had answered earlier in the run."""
    weights_sha256: str | None = None
    """The hash of an external server's weights, or of the copy into which Ollama converted ours."""
    draft_tokens: Natural | None = None
    """The draft length that Ollama was given, or gave its runner. Ollama counts no drafts."""
    own_draft_tokens: Natural | None = None
    """The tokens that an Ollama tag drafts unless a request says otherwise."""
    parameters: Natural | None = None
    other_models: list[str] = Field(default_factory=list)
    """The other models that an external server had loaded."""
    load_ns: Natural | None = None
    """The time that the model took to load for the first time in this launch."""
    load_clock: Literal["engine", "client"] = "client"
    one_token_decode_ns: Natural | None = None
    """The decode time that a command claims for a single token."""
    uncached_ns: Natural | None = None
    """The time to the first token of a test at a depth, with a context that was never cached."""
    request: dict[str, Any] | None = None
    """The body of the requests, without the prompt and the output length."""
    refused_fields: list[str] = Field(default_factory=list)
    """The fields that were left out of the requests because the server refused them."""
    prompt_words: Natural | None = None
    """The number of generated words that gave the wanted number of prompt tokens."""
    setup_errors: list[str] = Field(default_factory=list)
    """The errors of the unmeasured requests that fit the prompt or probe the engine."""
    probe: Probe | None = None
    scores: list[Score] = Field(default_factory=list)
    report: dict[str, Any] = Field(default_factory=dict)
    """The engine's own report of the launch, unchanged."""


class Reading(Record):
    """The values that one sensor gave at one instant."""

    at_ns: int
    power_w: float | None = None
    energy_j: float | None = None
    """The sensor's energy counter, which has an arbitrary start."""
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    temperature_c: float | None = None
    throttle: list[str] | None = None
    memory_mib: float | None = None
    gtt_mib: float | None = None
    busy_percent: float | None = None
    encoder_percent: float | None = None
    pcie_generation: int | None = None
    """The PCIe link's present generation, which is lower while the GPU is idle."""
    pcie_width: int | None = None


class Activity(Record):
    """What other programs did on a device during about half a second of a launch."""

    start_ns: int
    end_ns: int
    programs: list[str] = Field(default_factory=list)
    """The other programs that held a GPU at the end of the interval."""
    own_cores: float | None = None
    """The mean number of CPU cores that benchlock and the engine kept busy."""
    other_cores: float | None = None
    """The mean number of CPU cores that all other programs kept busy."""
    idle_cores: float | None = None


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
    activity: list[Activity] = Field(default_factory=list)
    """The CPU's load in every interval, or the intervals in which another program held the GPU."""
    rest: Reading | None = None
    """The idle baseline: a reading before the launch, once earlier launches had died down."""
    shared: bool = False
    """Whether the device is a MIG slice, for which all but memory is read from the whole GPU."""


class Launch(Fallible):
    """One start of an engine process, or one pass against an external server."""

    launch: Natural
    started_at: AwareDatetime
    pilot: bool = False
    """Whether the launch enters no metric, as an A/B's warm-up or as under `min_measured_s`."""
    evidence: Evidence = Field(default_factory=Evidence)
    log: str
    artifacts: list[str] = Field(default_factory=list)
    """Traces and profiles that the engine wrote, in the run folder."""


class Entry(Launch):
    """One file of the journal: a launch with its samples and its sensor readings."""

    cell: str
    samples: list[Sample] = Field(default_factory=list)
    traces: list[Trace] = Field(default_factory=list)
    idle: list[Trace] = Field(default_factory=list)
    """The sensors' idle readings, from before the run's first launch."""

    @property
    def measured(self) -> list[Sample]:
        return [sample for sample in self.samples if not sample.warmup]

    @property
    def repeats(self) -> list[list[Sample]]:
        return by_repeat(self.measured)
