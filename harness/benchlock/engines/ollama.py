"""The adapter for Ollama, which runs as a private instance or is an external server."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from benchlock.base.errors import LaunchError, nearest
from benchlock.engines import ggml_log, ollama_server
from benchlock.engines.adapter import Adapter, Lengths, Pace, Prompt, Reply, Task
from benchlock.engines.client.endpoint import Endpoint
from benchlock.engines.client.events import natural
from benchlock.engines.client.server import TRIAL_PROMPT, Server
from benchlock.engines.client.transcript import Chunk, Transcript
from benchlock.engines.ollama_server import MODEL, serving
from benchlock.engines.service import Service, read_log
from benchlock.manifest.conversation import Chat, Message
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params
from benchlock.records.reasons import Code, CodedError

_CACHE_TYPES = ("f16", "q8_0", "q4_0")
# This outlasts any pause in a launch, and still frees the model if benchlock is killed.
_KEEP_ALIVE = "30m"
# Unloading takes seconds. A model that stays for longer is in use, or its runner hangs.
_UNLOAD_S = 60
_MARK = "@prompt@"
_HEALTH = "/api/version"
# Ollama outlives the process that has the model, and starts another for the next request.
_RUNNER_DIED = re.compile(
    r"runner has unexpectedly stopped|(runner|llama-server) process (has terminated|no longer)"
    r"|encountered while running the model|error reading llm response"
)
# A tag with a draft layer drafts this many tokens: see DefaultOptions in api/types.go.
_DEFAULT_DRAFT_TOKENS = 4


def refusal(params: Params, _engine: Engine, _source: ModelSource) -> str | None:
    if params.args:
        return "Ollama takes no args; set its variables in the engine's env"
    if params.cache_type_k != params.cache_type_v or params.cache_type_k not in _CACHE_TYPES:
        return f"Ollama has one type for both caches, of {', '.join(_CACHE_TYPES)}"
    if params.cache_type_k != "f16" and params.flash_attention is not True:
        return "Ollama quantizes its cache only with flash_attention = true"
    return None


def _full_tag(tag: object) -> str:
    plain = "".join(str(tag).lower().split())
    return plain if ":" in plain.rpartition("/")[2] else f"{plain}:latest"


def _is_forwarded(about: dict[str, Any]) -> bool:
    """Return whether this is a cloud model: https://github.com/ollama/ollama/issues/12404."""
    return bool(about.get("remote_host") or about.get("remote_model"))


def _own_draft_tokens(shown: dict[str, Any]) -> int | None:
    """Return how many tokens a tag drafts by itself, from an answer of /api/show."""
    if stated := re.search(r"(?m)^draft_num_predict +(\d{1,9})", str(shown.get("parameters"))):
        return int(stated[1]) or None
    has_layer = re.search(r"(?m)^DRAFT ", str(shown.get("modelfile")))
    return _DEFAULT_DRAFT_TOKENS if has_layer else None


def _ollama_message(message: Message) -> Message:
    """Return a message as Ollama takes it, with the arguments of tool calls as objects."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls} if calls else message


def _note_cached(replies: list[Reply], log: str) -> None:
    """Give each reply its cached tokens from the log, matched by prompt length and then order."""
    logged = defaultdict(list)
    for length, cached in ggml_log.cached_tokens(log):
        logged[length].append(cached)
    by_length = defaultdict(list)
    for reply in sorted(replies, key=lambda reply: reply.measured.first_token_ns or 0):
        if reply.measured.cached_tokens is None and reply.measured.prompt_tokens:
            by_length[reply.measured.prompt_tokens].append(reply)
    for length, alike in by_length.items():
        if len(logged[length]) == len(alike):
            for reply, cached in zip(alike, logged[length], strict=True):
                reply.set(cached_tokens=cached)


class Ollama(Server):
    """A server with Ollama's own API."""

    def __init__(self, task: Task, endpoint: Endpoint, tag: str, service: Service | None) -> None:
        super().__init__(task, endpoint, _HEALTH, service)
        self._tag = tag
        self._loaded = False
        self._runners = 0
        # A tag has its own chat template. For a bare GGUF, benchlock formats the chat itself.
        self._format = task.weights.chat if task.weights and not task.weights.companions else None
        task.note(load_clock="engine")
        if version := endpoint.ask(_HEALTH).get("version"):
            task.note(version=str(version))

    def prepare(self) -> None:
        """Let Ollama finish converting the weights, and record what it will run."""
        task = self.task
        ollama_server.wait_for_conversion(self, self._tag, self._load_once)
        shown = self.endpoint.ask("/api/show", {"model": self._tag})
        sha256 = ollama_server.weights_in(shown)
        options = self.request("", 1, chat=False).get("options")
        drafts = options.get("draft_num_predict") if isinstance(options, dict) else None
        task.note(
            weights_sha256=None if task.weights and sha256 == task.weights.sha256 else sha256,
            own_draft_tokens=_own_draft_tokens(shown),
            draft_tokens=natural(drafts) or None,
        )

    def _log(self) -> str:
        return self.service.log() if self.service else ""

    def _load_once(self) -> None:
        # Once the tag names the converted weights, no request could unload the old ones.
        body = self.request(TRIAL_PROMPT, 1, chat=False) | {"keep_alive": 0, "stream": False}
        self.endpoint.call("/api/generate", body)
        self._wait_until_unloaded()

    def route(self, chat: bool) -> str:
        return "/api/chat" if chat and not self._format else "/api/generate"

    def body(self, prompt: Prompt, tokens: int | None, chat: bool) -> dict[str, Any]:
        params = self.task.params
        options: dict[str, Any] = {
            "num_predict": tokens,
            **{name: value for name, value in self.task.settings.items() if name.islower()},
            "temperature": 0,
            "repeat_penalty": 1,
            "presence_penalty": 0,
            "stop": [],
            # Some tags speculate by default, and Ollama's answers would not show it.
            "draft_num_predict": 0,
        }
        # On a known GPU the layers are set, or Ollama would silently spill some to the CPU.
        if (params.device, params.gpu_layers) == ("server", "all"):
            del options["num_gpu"]
        text: dict[str, Any] = {"prompt": prompt, "raw": True}
        if chat and (form := self._format):
            text["prompt"] = (
                form.prompt(prompt) if isinstance(prompt, str) else form.history(prompt.messages)
            )
        elif isinstance(prompt, Chat):
            text = {"messages": list(map(_ollama_message, prompt.messages))}
            text |= {"tools": prompt.tools} if prompt.tools else {}
        elif chat:
            text = {"messages": [{"role": "user", "content": prompt}]}
        return {
            "model": self._tag,
            **text,
            **dict.fromkeys(("think", "truncate", "shift"), False),
            "stream": True,
            "keep_alive": _KEEP_ALIVE,
            "options": options,
        }

    def read(self, at_ns: int, event: dict[str, Any], transcript: Transcript) -> None:
        message = event.get("message") or event
        parts = (message.get(key) or "" for key in ("thinking", "response", "content"))
        calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
        transcript.add(Chunk(at_ns, "".join(parts) + calls), is_last=bool(event.get("done")))
        transcript.reasoning_chunks += bool(message.get("thinking"))
        if event.get("done"):
            tokens = natural(event.get("eval_count"))
            if _is_forwarded(event):
                self.task.note(forwarded=True)
            elif model := event.get("model"):
                transcript.models.add(str(model)[:200])
            transcript.set(
                prompt_tokens=natural(event.get("prompt_eval_count")),
                cached_tokens=natural(event.get("prompt_eval_cached_count")),
                prefill_ns=natural(event.get("prompt_eval_duration")),
                output_tokens=tokens,
                # eval_duration starts once the first token is made, and leaves out sampling.
                decode_tokens=tokens - 1 if tokens else None,
                decode_ns=natural(event.get("eval_duration")),
                finish_reason=event.get("done_reason") and str(event["done_reason"]),
                **{"queue_ns" if self._loaded else "load_ns": natural(event.get("load_duration"))},
            )

    def refusal(self, chat: Chat) -> str | None:
        if not self._format:
            return None
        if chat.uses_tools:
            return "Ollama takes tools only with a tag's template; use an Ollama tag"
        try:
            self._format.history(chat.messages)
        except KeyError as order:
            last, role = order.args[0].split()
            problem = f"this GGUF's template takes no {role} message after the {last}"
            return f"{problem}; use an Ollama tag"
        return None

    def send(
        self, prompts: Sequence[Prompt], tokens: Lengths, chat: bool, pace: Pace
    ) -> list[Reply]:
        logged = len(self._log()) if pace.turns else 0
        replies = super().send(prompts, tokens, chat, pace)
        if pace.turns:
            _note_cached(replies, self._log()[logged:])
        if not self._loaded and not replies[0].error:
            self._loaded = True
            self._runners = ggml_log.runners_started(self._log())
            for later in replies[pace.streams :]:
                later.set(queue_ns=later.measured.load_ns, load_ns=None)
            if self.task.evidence.load_ns is None:
                self.task.note(load_ns=replies[0].measured.load_ns)
                self.note_request()
        return replies

    def raise_if_died(self, failed: Sequence[Reply]) -> None:
        for reply in failed:
            if _RUNNER_DIED.search(reply.error or ""):
                raise CodedError(f"Ollama's runner died: {reply.error}", Code.CRASHED)
        super().raise_if_died(failed)

    def template_head(self) -> str | None:
        if self._format:
            return self._format.before
        body = self.request(_MARK, 1, chat=True) | {"_debug_render_only": True, "stream": False}
        rendered = self.endpoint.ask("/api/chat", body).get("_debug_info", {})
        head, mark, tail = str(rendered.get("rendered_template")).partition(_MARK)
        if not mark or (head + tail).strip():
            return head if mark else None
        self._format = self.task.weights.chat if self.task.weights else None
        if not self._format:
            raise LaunchError("Ollama knows no chat template for this model; chat with a tag")
        return self._format.before

    def _resident(self) -> dict[str, dict[str, Any]]:
        models = self.endpoint.ask("/api/ps").get("models") or []
        return {_full_tag(model.get("name") or model.get("model")): model for model in models}

    def after(self, prompt: str) -> None:
        # If the runner dies between requests none fails, but the next latency includes a reload.
        log = self._log()
        is_restarted = ggml_log.runners_started(log) > self._runners
        if is_restarted or "runner process no longer running" in log:
            message = "Ollama's runner died between requests; was memory short?"
            raise CodedError(message, Code.CRASHED)
        weights = self.task.weights
        before = self.task.evidence.weights_sha256 or (weights and weights.sha256)
        after = ollama_server.weights_in(self.endpoint.ask("/api/show", {"model": self._tag}))
        if before and after and before != after:
            raise LaunchError(
                "Ollama replaced the model's weights during the test, as it does once to convert "
                "an older tag; run the test again"
            )
        resident = self._resident()
        report = resident.pop(_full_tag(self._tag), {})
        context = natural(report.get("context_length"))
        self.task.note(report=report, context=context, other_models=list(resident))

    def unload(self) -> None:
        """Unload the measured model only, since an external server may hold other users' too."""
        self.endpoint.ask("/api/generate", {"model": self._tag, "keep_alive": 0, "stream": False})
        self._wait_until_unloaded()

    def _wait_until_unloaded(self) -> None:
        deadline = time.monotonic() + min(_UNLOAD_S, self.task.params.timeout_s)
        while _full_tag(self._tag) in self._resident():
            if time.monotonic() > deadline:
                raise LaunchError("Ollama did not unload the model; is another client using it?")
            time.sleep(0.02)
        self._loaded = False


@contextmanager
def _external(task: Task) -> Iterator[Ollama]:
    url = re.sub(r"(/v1|/api)?/*$", "", str(task.engine.url), count=1)
    endpoint = Endpoint.of(task, url)
    endpoint.reach(_HEALTH, task)
    names = task.source.names
    listed = endpoint.ask("/api/tags").get("models")
    tags = {_full_tag(model.get("name")): model for model in listed or ()}
    matches = (name for name in names if _full_tag(name) in tags or listed is None)
    tag = "".join(next(matches, "").split())
    if not tag:
        hint = nearest(names[0], tags)
        raise LaunchError(f'the server has no "{names[0]}"; run `ollama pull` there. {hint}')
    shown = endpoint.ask("/api/show", {"model": tag})
    size = natural((shown.get("model_info") or {}).get("general.parameter_count"))
    forwarded = _is_forwarded(shown) or _is_forwarded(tags.get(_full_tag(tag), {}))
    task.note(model=tag, parameters=size, forwarded=forwarded)
    server = Ollama(task, endpoint, tag, None)
    server.unload()
    server.prepare()
    try:
        yield server
    finally:
        with suppress(LaunchError):
            server.unload()


@contextmanager
def _private(task: Task) -> Iterator[Ollama]:
    params = task.params
    assert task.weights
    if params.chat and not task.weights.chat and not task.weights.companions:
        raise task.skip("the model's chat template makes no prompt for Ollama; use an Ollama tag")
    task.set_variables({name: value for name, value in task.settings.items() if value != "auto"})
    # Ollama logs what it had cached only in debug mode.
    if params.workload == "conversation" or params.depth:
        task.set_variables({"OLLAMA_DEBUG": 1})
    task.note(command=["ollama", "serve"])
    program = task.program("ollama")
    try:
        with (
            ollama_server.kept_store(task) as is_installed,
            serving(program, task.scratch, task.env, params.timeout_s, task.site.cwd) as running,
        ):
            ggml_log.raise_if_on_cpu(task, running.service.log())
            if not is_installed:
                ollama_server.install(running, task.weights, task.files)
            server = Ollama(task, running.endpoint, MODEL, running.service)
            server.prepare()
            yield server
            running.service.note_peak(task)
    finally:
        log = read_log(task.scratch)
        task.log += log.splitlines()
        task.note(**ggml_log.read_ollama(log))
        if params.mmap is not None and ggml_log.uses_direct_io(log):
            task.note(unset=[*task.evidence.unset, "mmap"])


ADAPTER = Adapter(refusal, lambda task: _external(task) if task.engine.url else _private(task))
