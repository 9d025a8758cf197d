"""The workloads: each one's keys, name, driver and metrics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from benchlock.manifest.engine_kinds import EngineKind, Group

LIMITS = ("max_ttft_ms", "max_itl_ms", "max_e2e_ms")
# An open-loop load has no number of streams from which to derive its slots and requests.
RATE_SLOTS = 8
_RATE_REPEAT_S = 5
_RATE_FEWEST_REQUESTS = 8
_MIXED_REQUESTS = 4
_TURNS = 8
# These are the pinned llama-server's defaults, which other builds may not share. For the heads that
# draft a whole block at once, they are those of the examples in its docs/speculative.md.
DRAFT_TOKENS = {"ngram": 48, "dflash": 15, "dflash2": 7, "dspark": 7}
DRAFT_TOKENS |= dict.fromkeys(("draft", "mtp", "eagle3", "lilicorr"), 3)
# These kinds of speculation draft with weights. Only an MTP head may be in the model's own file.
DRAFT_KINDS = DRAFT_TOKENS.keys() - {"ngram"}
Values = dict[str, Any]


class MetricSpec(NamedTuple):
    unit: str
    better: Literal["higher", "lower"] | None
    formula: str
    title: str | None = None


@dataclass(frozen=True)
class Workload:
    """One value of `workload` in a benchmark: its keys, its driver and its metrics."""

    keys: Values
    """The workload's keys and defaults. None means no default, or one that `complete` gives."""
    name: Callable[[Values], str]
    main_metric: str
    """The metric by which cells are compared."""
    phases: tuple[str, ...] = ("prefill", "decode")
    """The phases of text generation that the workload times, each with its rates and latencies."""
    metrics: dict[str, MetricSpec] = field(default_factory=dict)
    """The workload's own metrics, beside those of its phases and of the sensors."""
    tokens: Literal["prompt", "output", "trained"] = "output"
    """The tokens by which energy and the share of the GPU's peak are counted."""
    settings: tuple[Group, ...] = ("any", "inference")
    driver: str = "traffic"
    """The module of measure/ that runs the workload, unless the engine times it by itself."""
    under_load: bool = False
    is_timed: bool = True
    """Whether the workload measures a speed. If not, its figures are the same in every launch."""
    complete: Callable[[Values, EngineKind, bool], Values] = lambda *_: {}
    """This derives further parameters from the engine's kind and whether it times itself."""


def _depth(cell: Values) -> str:
    return f" @ d{cell['depth']}" if cell["depth"] else ""


def _sizes(cell: Values) -> str:
    return f"{cell['task'] or cell['prompt'] or cell['prompt_tokens']}+{cell['output_tokens']}"


def _batch_name(cell: Values) -> str:
    streams = f" as {cell['batch_size']} streams" if cell["slots"] else ""
    return f"batch {cell['batch_size']}x {_sizes(cell)}{streams}"


def _generate_name(cell: Values) -> str:
    together = "" if cell["batch_size"] in (None, 1) else f"{cell['batch_size']}x "
    return f"generate {together}{_sizes(cell)}{_depth(cell)}"


def _serve_name(cell: Values) -> str:
    streams = f"{cell['concurrency']}x " if cell["concurrency"] else ""
    load = f"{cell['rate']:g}/s " if cell["rate"] else streams
    return f"serve {load}{_sizes(cell)}{_depth(cell)}"


def _conversation_name(cell: Values) -> str:
    streams = f"{cell['concurrency']}x " if (cell["concurrency"] or 1) > 1 else ""
    turns = f"{cell['turns']} turns " if cell["turns"] else ""
    sizes = cell["prompt"] or f"{cell['prompt_tokens']},{cell['turn_tokens']}"
    return f"conversation {streams}{turns}{sizes}+{cell['output_tokens']}"


def _complete_phase(values: Values, kind: EngineKind, times_itself: bool) -> Values:
    """Add one slot if a server is to measure prefill or decode, since that takes requests."""
    is_served = kind.interface == "server" and not times_itself
    return {"slots": 1, "chat": values["chat"] or None} if is_served else {"chat": None}


def _complete_batch(values: Values, kind: EngineKind, times_itself: bool) -> Values:
    """Add a slot for each sequence if a server is to measure a batch, as parallel requests."""
    is_served = kind.interface == "server" and not times_itself
    return {"slots": values["batch_size"]} if is_served else {}


def _complete_generate(values: Values, kind: EngineKind, _times_itself: bool) -> Values:
    if kind.interface == "library":
        return {"draft_model": None, "depth": values["depth"] or None}
    speculation = values.get("speculation")
    default_draft = DRAFT_TOKENS.get(speculation or "")
    return {
        "slots": 1,
        "depth": values["depth"] or None,
        "batch_size": None if values["batch_size"] == 1 else values["batch_size"],
        "draft_model": values["draft_model"] if speculation in DRAFT_KINDS else None,
        "draft_tokens": default_draft and (values["draft_tokens"] or default_draft),
    }


def _complete_quality(*_: object) -> Values:
    once = {"launches": 1, "warmup": 0, "repeats": 1, "min_measured_s": 0, "probe": False}
    return once | dict.fromkeys(("target_ci_percent", "max_launches"))


def _complete_serve(values: Values, *_: object) -> Values:
    defaults: Values
    if rate := values["rate"]:
        requests = max(_RATE_FEWEST_REQUESTS, math.ceil(rate * _RATE_REPEAT_S))
        defaults = {"arrival": "poisson", "requests": requests, "slots": RATE_SLOTS}
    else:
        defaults = dict.fromkeys(("concurrency", "requests", "slots"), values["concurrency"] or 1)
        # With one request a stream, the long ones would end on an empty server.
        defaults["requests"] *= _MIXED_REQUESTS if values["spread_percent"] else 1
    load = {key: values[key] or default for key, default in defaults.items() if key in values}
    return load | {key: values[key] or None for key in ("spread_percent", "depth")}


def _complete_conversation(values: Values, *_: object) -> Values:
    """Complete a conversation, leaving out two defaults so that writing them gives the same id."""
    turns = values["turns"] or (None if values["prompt"] else _TURNS)
    return {
        "turns": turns,
        "turn_tokens": None if values["prompt"] else values["turn_tokens"],
        "requests": turns and turns * values["concurrency"],
        "slots": values["slots"] or values["concurrency"],
        "pause_s": values["pause_s"] or None,
        "prompt_cache": False if values["prompt_cache"] is False else None,
    }


_REQUEST = {"prompt_tokens": 512, "output_tokens": 128, "start": "warm", "chat": False}
_REQUEST |= dict.fromkeys(("context", "prompt", "shared_prefix_tokens", "ignore_eos", "depth"))
_LOAD_METRICS = {
    "requests_s": MetricSpec("req/s", "higher", "Requests that succeeded / wall time."),
    "in_flight": MetricSpec("requests", None, "The summed time of the requests / wall time."),
    "dispatch_ms": MetricSpec("ms", "lower", "From when a request was due until it was sent."),
}
_CONVERSATION_METRICS = {
    "first_turn_ttft_ms": MetricSpec(
        "ms", "lower", "The TTFT of a conversation's first turn.", "first TTFT ms"
    ),
    "later_turn_ttft_ms": MetricSpec(
        "ms", "lower", "The TTFT of each later turn.", "later TTFT ms"
    ),
    "cache_reuse_percent": MetricSpec(
        "%", "higher", "The cached share of the later turns' prompt tokens.", "reused %"
    ),
}
_TRAINING_METRICS = {
    "train_tok_s": MetricSpec(
        "tok/s", "higher", "batch_size x sequence_length / the time of one step.", "train tok/s"
    ),
    "step_ms": MetricSpec("ms", "lower", "forward_ms + backward_ms + optimizer_ms.", "step ms"),
    "forward_ms": MetricSpec("ms", "lower", "The forward pass of one step, with its loss."),
    "backward_ms": MetricSpec("ms", "lower", "The backward pass, with what it computes again."),
    "optimizer_ms": MetricSpec("ms", "lower", "The update, and the clearing of the gradients."),
}
_QUALITY_METRICS = {
    "kld": MetricSpec(
        "nats", "lower", "Mean KL divergence of the next token's odds from the reference's.", "KLD"
    ),
    "same_top_percent": MetricSpec(
        "%", "higher", "How often the likeliest token is the reference's.", "same top %"
    ),
    "perplexity": MetricSpec(
        "", "lower", "exp of the mean negative log likelihood of the text.", "perplexity"
    ),
}

# Prefill and decode are named as llama-bench names them.
WORKLOADS = {
    "prefill": Workload(
        {"prompt_tokens": 512, "depth": 0, "chat": None},
        lambda cell: f"pp{cell['prompt_tokens']}{_depth(cell)}",
        "prefill_tok_s",
        phases=("prefill",),
        tokens="prompt",
        complete=_complete_phase,
    ),
    "decode": Workload(
        {"output_tokens": 128, "depth": 0, "chat": None},
        lambda cell: f"tg{cell['output_tokens']}{_depth(cell)}",
        "decode_tok_s",
        phases=("decode",),
        complete=_complete_phase,
    ),
    "batch": Workload(
        {"prompt_tokens": 128, "output_tokens": 128, "batch_size": 8},
        _batch_name,
        "decode_tok_s",
        complete=_complete_batch,
    ),
    "generate": Workload(
        _REQUEST
        | {"batch_size": 1}
        | dict.fromkeys(("task", "speculation", "draft_model", "draft_tokens")),
        _generate_name,
        "decode_tok_s",
        settings=("any", "inference", "library"),
        complete=_complete_generate,
    ),
    "serve": Workload(
        _REQUEST
        | dict.fromkeys(("concurrency", "rate", "arrival", "requests", "slots", *LIMITS))
        | {"spread_percent": None},
        _serve_name,
        "output_tok_s",
        metrics=_LOAD_METRICS,
        under_load=True,
        complete=_complete_serve,
    ),
    "conversation": Workload(
        {"prompt_tokens": 1024, "turn_tokens": 128, "output_tokens": 128}
        | {"concurrency": 1, "chat": True, "repeats": 1}
        | dict.fromkeys(("turns", "pause_s", "prompt_cache", "prompt", "ignore_eos"))
        | dict.fromkeys(("context", "slots", *LIMITS)),
        _conversation_name,
        "output_tok_s",
        metrics=_CONVERSATION_METRICS,
        driver="conversations",
        under_load=True,
        complete=_complete_conversation,
    ),
    "quality": Workload(
        {"context": 512, "chunks": 8} | dict.fromkeys(("prompt", "reference")),
        lambda _: "quality",
        "kld",
        phases=(),
        metrics=_QUALITY_METRICS,
        tokens="prompt",
        is_timed=False,
        complete=_complete_quality,
    ),
    "train": Workload(
        {"batch_size": 1, "sequence_length": 512}
        | {"gradient_checkpointing": False, "optimizer": "adamw"},
        lambda cell: f"train {cell['batch_size']}x {cell['sequence_length']}",
        "train_tok_s",
        phases=(),
        metrics=_TRAINING_METRICS,
        tokens="trained",
        settings=("any", "library"),
    ),
}
