"""Ollama: a private one, or one at a URL."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from benchlock.base.errors import LaunchError, nearest
from benchlock.engines import ggml_log
from benchlock.engines.adapter import Adapter, Generator, Lengths, Pace, Prompt, Reply, Task
from benchlock.engines.client.endpoint import Endpoint
from benchlock.engines.client.events import natural
from benchlock.engines.client.server import Server
from benchlock.engines.client.transcript import Transcript
from benchlock.engines.ollama import histories
from benchlock.engines.ollama.ollama_server import MODEL, install, serving
from benchlock.engines.service import Service
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params
from benchlock.manifest.prompts.conversation import Chat

CACHE_TYPES = ("f16", "q8_0", "q4_0")
# Longer than any pause within a launch. If benchlock is killed, the model still goes in the end.
KEEP_ALIVE = "30m"
_MARK = "@prompt@"
_HEALTH = "/api/version"
# Ollama outlives the process that has the model, and starts another for the next request.
_RUNNER_DIED = re.compile(
    r"runner has unexpectedly stopped|runner process (has terminated|no longer running)"
    r"|encountered while running the model|error reading llm response"
)


def refusal(params: Params, _engine: Engine, _source: ModelSource) -> str | None:
    if params.args:
        return "Ollama takes no args; set its variables in the engine's env"
    if params.cache_type_k != params.cache_type_v or params.cache_type_k not in CACHE_TYPES:
        return f"Ollama has one type for both caches, of {', '.join(CACHE_TYPES)}"
    if params.cache_type_k != "f16" and params.flash_attention is not True:
        return "Ollama quantizes its cache only with flash_attention = true"
    return None


def _full(tag: object) -> str:
    plain = "".join(str(tag).lower().split())
    return plain if ":" in plain.rpartition("/")[2] else f"{plain}:latest"


def _is_forwarded(about: dict[str, Any]) -> bool:
    """So Ollama marks a cloud model: https://github.com/ollama/ollama/issues/12404"""
    return bool(about.get("remote_host") or about.get("remote_model"))


class Ollama(Server):
    def __init__(self, task: Task, endpoint: Endpoint, tag: str, service: Service | None) -> None:
        super().__init__(task, endpoint, _HEALTH, service)
        self._tag, self._loaded = tag, False
        weights = task.weights
        # A tag has a template of its own. With a format, a chat goes as a finished prompt.
        self._format = weights.chat if weights and not weights.companions else None
        task.note(load_clock="engine")
        if version := endpoint.ask("/api/version").get("version"):
            task.note(version=str(version))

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
        }
        # Elsewhere it is told, since Ollama would spill layers to the CPU and say nothing.
        if (params.device, params.gpu_layers) == ("server", "all"):
            del options["num_gpu"]
        if chat and self._format:
            prompt, chat = histories.rendered(prompt, self._format), False
        return {
            "model": self._tag,
            **(histories.fields(prompt) if chat else {"prompt": prompt, "raw": True}),
            **dict.fromkeys(("think", "truncate", "shift"), False),
            "stream": True,
            "keep_alive": KEEP_ALIVE,
            "options": options,
        }

    def read(self, at_ns: int, event: dict[str, Any], transcript: Transcript) -> None:
        said = event.get("message") or event
        parts = (said.get(key) or "" for key in ("thinking", "response", "content"))
        calls = json.dumps(said["tool_calls"]) if said.get("tool_calls") else ""
        transcript.add(at_ns, "".join(parts) + calls, last=bool(event.get("done")))
        if event.get("done"):
            made = natural(event.get("eval_count"))
            if _is_forwarded(event):
                self.task.note(forwarded=True)
            elif model := event.get("model"):
                transcript.models.add(str(model)[:200])
            transcript.set(
                prompt_tokens=natural(event.get("prompt_eval_count")),
                cached_tokens=natural(event.get("prompt_eval_cached_count")),
                prefill_ns=natural(event.get("prompt_eval_duration")),
                output_tokens=made,
                # eval_duration starts once the first token is made, and leaves out sampling.
                decode_tokens=made - 1 if made else None,
                decode_ns=natural(event.get("eval_duration")),
                finish_reason=event.get("done_reason") and str(event["done_reason"]),
                **{"queue_ns" if self._loaded else "load_ns": natural(event.get("load_duration"))},
            )

    def refusal(self, chat: Chat) -> str | None:
        return histories.refusal(chat, self._format) if self._format else None

    def send(
        self, prompts: Sequence[Prompt], tokens: Lengths, chat: bool, pace: Pace
    ) -> list[Reply]:
        logged = len(self.service.log()) if self.service and pace.turns else None
        replies = super().send(prompts, tokens, chat, pace)
        if self.service and logged is not None:
            histories.note_cached(replies, self.service.log()[logged:])
        if not self._loaded and not replies[0].error:
            self._loaded = True
            for later in replies[pace.streams :]:
                later.set(queue_ns=later.measured.load_ns, load_ns=None)
            if self.task.evidence.load_ns is None:
                self.task.note(load_ns=replies[0].measured.load_ns)
                self.note_request()
        return replies

    def raise_if_died(self, errors: Sequence[str]) -> None:
        super().raise_if_died(errors)
        if said := next(filter(_RUNNER_DIED.search, errors), None):
            raise LaunchError(f"Ollama's runner died: {said}")

    def template_head(self) -> str | None:
        if self._format:
            return self._format.before
        body = self.request(_MARK, 1, chat=True) | {"_debug_render_only": True, "stream": False}
        rendered = self.endpoint.ask("/api/chat", body).get("_debug_info", {})
        head, found, tail = str(rendered.get("rendered_template")).partition(_MARK)
        if not found or (head + tail).strip():
            return head if found else None
        self._format = self.task.weights.chat if self.task.weights else None
        if not self._format:
            raise LaunchError("Ollama knows no chat template for this model; chat with a tag")
        return self._format.before

    def _resident(self) -> dict[str, dict[str, Any]]:
        models = self.endpoint.ask("/api/ps").get("models") or []
        return {_full(each.get("name") or each.get("model")): each for each in models}

    def after(self, prompt: str) -> None:
        # Between two requests it fails none, but a warm one's latency then holds the loading.
        if self.service and "runner process no longer running" in self.service.log():
            raise LaunchError("Ollama's runner died between requests; was memory short?")
        resident = self._resident()
        report = resident.pop(_full(self._tag), {})
        context = natural(report.get("context_length"))
        self.task.note(report=report, context=context, other_models=list(resident))

    def unload(self) -> None:
        """Ours alone: an outside server may hold others' models."""
        self.endpoint.ask("/api/generate", {"model": self._tag, "keep_alive": 0, "stream": False})
        deadline = time.monotonic() + self.task.params.timeout_s
        while _full(self._tag) in self._resident():
            if time.monotonic() > deadline:
                raise LaunchError("Ollama did not unload the model; is another client using it?")
            time.sleep(0.02)
        self._loaded = False


@contextmanager
def _outside(task: Task) -> Iterator[Ollama]:
    url = re.sub(r"(/v1|/api)?/*$", "", str(task.engine.url), count=1)
    endpoint = Endpoint.of(task, url)
    endpoint.reach(_HEALTH, task)
    names, listed = task.source.names, endpoint.ask("/api/tags").get("models")
    tags = {_full(each.get("name")): each for each in listed or ()}
    found = (name for name in names if _full(name) in tags or listed is None)
    tag = "".join(next(found, "").split())
    if not tag:
        hint = nearest(names[0], tags)
        raise LaunchError(f'the server has no "{names[0]}"; run `ollama pull` there. {hint}')
    shown = endpoint.ask("/api/show", {"model": tag})
    blob = re.search(r"^FROM .*sha256[-:]([0-9a-f]{64})", str(shown.get("modelfile")), re.MULTILINE)
    size = natural((shown.get("model_info") or {}).get("general.parameter_count"))
    forwarded = _is_forwarded(shown) or _is_forwarded(tags.get(_full(tag), {}))
    task.note(model=tag, weights_sha256=blob and blob[1], parameters=size, forwarded=forwarded)
    server = Ollama(task, endpoint, tag, None)
    server.unload()
    try:
        yield server
    finally:
        with suppress(LaunchError):
            server.unload()


@contextmanager
def _private(task: Task) -> Iterator[Ollama]:
    params, weights = task.params, task.weights
    task.set_variables({name: value for name, value in task.settings.items() if value != "auto"})
    # Only then does it say what it had cached.
    task.set_variables({"OLLAMA_DEBUG": 1} if params.workload == "conversation" else {})
    task.note(command=["ollama", "serve"])
    program = task.program("ollama")
    try:
        with serving(program, task.scratch, task.env, params.timeout_s, task.site.cwd) as running:
            assert weights
            install(running, weights, task.files, bool(params.chat))
            yield Ollama(task, running.endpoint, MODEL, running.service)
            running.service.note_peak(task)
    finally:
        log = (task.scratch / "log").read_text(encoding="utf-8", errors="replace")
        task.log += log.splitlines()
        task.note(**ggml_log.read_ollama(log))


def generator(task: Task) -> AbstractContextManager[Generator]:
    return _outside(task) if task.engine.url else _private(task)


ADAPTER = Adapter(refusal, generator)
