"""The workloads: each one's keys, name, driver and metrics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from benchlock.manifest.settings import Group

if TYPE_CHECKING:
    from benchlock.manifest.engine import Engine
    from benchlock.manifest.params import Params

LIMITS = ("max_ttft_ms", "max_itl_ms", "max_e2e_ms")
# An open loop has no number of streams to take these from.
RATE_SLOTS = 8
RATE_REPEAT_S = 5
RATE_FEWEST_REQUESTS = 8
MIXED_REQUESTS = 4
TURNS = 8
# The pinned llama-server's own defaults. Other builds have others.
DRAFT_TOKENS = {"ngram": 48, "draft": 3}
Values = dict[str, Any]


class MetricSpec(NamedTuple):
    unit: str
    better: Literal["higher", "lower"] | None
    formula: str
    title: str | None = None
    """Its column in tables."""


@dataclass(frozen=True)
class Workload:
    keys: Values
    """With their defaults. None is no default, or one that `complete` works out."""
    name: Callable[["Params"], str]
    main_metric: str
    """What cells are compared by."""
    phases: tuple[str, ...] = ("prefill", "decode")
    """Those of text generation that it times. They bring their rates and latencies."""
    metrics: dict[str, MetricSpec] = field(default_factory=dict)
    """Its own, beside those of its phases and of the sensors."""
    tokens: Literal["prompt", "output", "trained"] = "output"
    """Those that its energy and its share of the card are counted by."""
    settings: tuple[Group, ...] = ("any", "inference")
    driver: str = "traffic"
    """The module of measure/ that runs it, unless the engine times it itself."""
    under_load: bool = False
    is_timed: bool = True
    """If not, its figures are the same in every launch, and no speed is taken from it."""
    complete: Callable[[Values, "Engine"], Values] = lambda *_: {}


def _depth(params: "Params") -> str:
    return f" @ d{params.depth}" if params.depth else ""


def _sizes(params: "Params") -> str:
    if params.task:
        return f"{params.task}+{params.output_tokens}"
    return f"{params.prompt or params.prompt_tokens}+{params.output_tokens}"


def _batch_name(params: "Params") -> str:
    streams = f" as {params.batch_size} streams" if params.slots else ""
    return f"batch {params.batch_size}x {_sizes(params)}{streams}"


def _generate_name(params: "Params") -> str:
    together = "" if params.batch_size in (None, 1) else f"{params.batch_size}x "
    return f"generate {together}{_sizes(params)}"


def _serve_name(params: "Params") -> str:
    streams = f"{params.concurrency}x " if params.concurrency else ""
    return f"serve {f'{params.rate:g}/s ' if params.rate else streams}{_sizes(params)}"


def _conversation_name(params: "Params") -> str:
    streams = f"{params.concurrency}x " if (params.concurrency or 1) > 1 else ""
    turns = f"{params.turns} turns " if params.turns else ""
    sizes = params.prompt or f"{params.prompt_tokens},{params.turn_tokens}"
    return f"conversation {streams}{turns}{sizes}+{params.output_tokens}"


def _as_streams(values: Values, engine: "Engine") -> Values:
    """A server that has no batch benchmark serves as many streams instead."""
    is_served = engine.can.interface == "server" and not engine.times_itself("batch")
    return {"slots": values["batch_size"]} if is_served else {}


def _one_at_a_time(values: Values, engine: "Engine") -> Values:
    if engine.can.interface == "library":
        return {"draft_model": None}
    way = values.get("speculation")
    return {
        "slots": 1,
        "batch_size": None if values["batch_size"] == 1 else values["batch_size"],
        "draft_model": values["draft_model"] if way == "draft" else None,
        "draft_tokens": values["draft_tokens"] or DRAFT_TOKENS[way]
        if way in DRAFT_TOKENS
        else None,
    }


def _once(_values: Values, _engine: "Engine") -> Values:
    once = {"launches": 1, "warmup": 0, "repeats": 1, "min_measured_s": 0, "probe": False}
    return once | dict.fromkeys(("target_ci_percent", "max_launches"))


def _load(values: Values, _engine: "Engine") -> Values:
    defaults: Values
    if rate := values["rate"]:
        requests = max(RATE_FEWEST_REQUESTS, math.ceil(rate * RATE_REPEAT_S))
        defaults = {"arrival": "poisson", "requests": requests, "slots": RATE_SLOTS}
    else:
        defaults = dict.fromkeys(("concurrency", "requests", "slots"), values["concurrency"] or 1)
        # With one request a stream, the long ones would end on an empty server.
        defaults["requests"] *= MIXED_REQUESTS if values["spread_percent"] else 1
    own = {key: values[key] or default for key, default in defaults.items() if key in values}
    return own | {"spread_percent": values["spread_percent"] or None}


def _turn_by_turn(values: Values, _engine: "Engine") -> Values:
    """The defaults of `pause_s` and `prompt_cache` are left out, so that they give one id."""
    turns = values["turns"] or (None if values["prompt"] else TURNS)
    return {
        "turns": turns,
        "turn_tokens": None if values["prompt"] else values["turn_tokens"],
        "requests": turns and turns * values["concurrency"],
        "slots": values["slots"] or values["concurrency"],
        "pause_s": values["pause_s"] or None,
        "prompt_cache": False if values["prompt_cache"] is False else None,
    }


_REQUEST = {"prompt_tokens": 512, "output_tokens": 128, "start": "warm", "chat": False}
_REQUEST |= dict.fromkeys(("context", "prompt", "shared_prefix_tokens", "ignore_eos"))
_OF_LOAD = {
    "requests_s": MetricSpec("req/s", "higher", "Requests that succeeded / wall time."),
    "in_flight": MetricSpec("requests", None, "The summed time of the requests / wall time."),
    "dispatch_ms": MetricSpec("ms", "lower", "From when a request was due until it was sent."),
}
_OF_CONVERSATION = {
    "first_turn_ttft_ms": MetricSpec(
        "ms", "lower", "The TTFT of a conversation's first turn.", "first TTFT ms"
    ),
    "later_turn_ttft_ms": MetricSpec("ms", "lower", "The TTFT of the others.", "later TTFT ms"),
    "cache_reuse_percent": MetricSpec(
        "%", "higher", "Of the later turns' prompt tokens, those from the cache.", "reused %"
    ),
}
_OF_TRAINING = {
    "train_tok_s": MetricSpec(
        "tok/s", "higher", "batch_size x sequence_length / the time of one step.", "train tok/s"
    ),
    "step_ms": MetricSpec("ms", "lower", "forward_ms + backward_ms + optimizer_ms.", "step ms"),
    "forward_ms": MetricSpec("ms", "lower", "The forward pass of one step, with its loss."),
    "backward_ms": MetricSpec("ms", "lower", "The backward pass, with what it computes again."),
    "optimizer_ms": MetricSpec("ms", "lower", "The update, and the clearing of the gradients."),
}
_OF_QUALITY = {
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
        {"prompt_tokens": 512, "depth": 0},
        lambda params: f"pp{params.prompt_tokens}{_depth(params)}",
        "prefill_tok_s",
        phases=("prefill",),
        tokens="prompt",
    ),
    "decode": Workload(
        {"output_tokens": 128, "depth": 0},
        lambda params: f"tg{params.output_tokens}{_depth(params)}",
        "decode_tok_s",
        phases=("decode",),
    ),
    "batch": Workload(
        {"prompt_tokens": 128, "output_tokens": 128, "batch_size": 8},
        _batch_name,
        "decode_tok_s",
        complete=_as_streams,
    ),
    "generate": Workload(
        _REQUEST
        | {"batch_size": 1}
        | dict.fromkeys(("task", "speculation", "draft_model", "draft_tokens")),
        _generate_name,
        "decode_tok_s",
        settings=("any", "inference", "library"),
        complete=_one_at_a_time,
    ),
    "serve": Workload(
        _REQUEST
        | dict.fromkeys(("concurrency", "rate", "arrival", "requests", "slots", *LIMITS))
        | {"spread_percent": None},
        _serve_name,
        "output_tok_s",
        metrics=_OF_LOAD,
        under_load=True,
        complete=_load,
    ),
    "conversation": Workload(
        {"prompt_tokens": 1024, "turn_tokens": 128, "output_tokens": 128}
        | {"concurrency": 1, "chat": True, "repeats": 1}
        | dict.fromkeys(("turns", "pause_s", "prompt_cache", "prompt", "ignore_eos"))
        | dict.fromkeys(("context", "slots", *LIMITS)),
        _conversation_name,
        "output_tok_s",
        metrics=_OF_CONVERSATION,
        driver="conversations",
        under_load=True,
        complete=_turn_by_turn,
    ),
    "quality": Workload(
        {"context": 512, "chunks": 8} | dict.fromkeys(("prompt", "reference")),
        lambda _: "quality",
        "kld",
        phases=(),
        metrics=_OF_QUALITY,
        tokens="prompt",
        is_timed=False,
        complete=_once,
    ),
    "train": Workload(
        {"batch_size": 1, "sequence_length": 512}
        | {"gradient_checkpointing": False, "optimizer": "adamw"},
        lambda params: f"train {params.batch_size}x {params.sequence_length}",
        "train_tok_s",
        phases=(),
        metrics=_OF_TRAINING,
        tokens="trained",
        settings=("any", "library"),
    ),
}
