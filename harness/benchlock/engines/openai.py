"""Servers with OpenAI's completion and chat routes, either external or started from a command."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from benchlock.engines import service
from benchlock.engines.adapter import (
    Adapter,
    Generator,
    Lengths,
    Pace,
    Prompt,
    Reply,
    Task,
    length_of,
)
from benchlock.engines.client.endpoint import NOT_UNDERSTOOD, Endpoint
from benchlock.engines.client.events import DONE, StreamError, natural
from benchlock.engines.client.server import TRIAL_PROMPT, Server
from benchlock.engines.client.transcript import Chunk, Transcript, reconcile_usage
from benchlock.engines.service import Service
from benchlock.manifest.conversation import Chat
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params
from benchlock.records.reasons import Code

_FAILED = ("error", "abort", "cancelled")
# The output's limit has two names. OpenAI's reasoning models take only the second.
_LIMIT_NAMES = ("max_tokens", "max_completion_tokens")


@dataclass(frozen=True)
class Dialect:
    """The optional request fields that a server takes, and its name for the output's limit."""

    fields: Mapping[str, Any]
    """The value of each field, by its dotted path."""
    limit_name: str = _LIMIT_NAMES[0]

    def spell(self, tokens: int | None) -> dict[str, Any]:
        body: dict[str, Any] = {self.limit_name: tokens}
        for path, value in self.fields.items():
            table, _, name = path.rpartition(".")
            (body.setdefault(table, {}) if table else body)[name] = value
        return body


def negotiate(wanted: Dialect, is_taken: Callable[[Dialect], bool]) -> Dialect:
    """Return as much of `wanted` as the server takes, or all if its fields are not the trouble.

    Each field is tried, since a refusal may name none of them, or quote them all.
    """
    taken = next(filter(is_taken, (Dialect({}, name) for name in _LIMIT_NAMES)), None)
    if not taken:
        return wanted
    for path, value in wanted.fields.items():
        if is_taken(more := replace(taken, fields={**taken.fields, path: value})):
            taken = more
    return taken


def address(task: Task, url: str) -> tuple[Endpoint, str]:
    """Return the server's root, and the path of OpenAI's routes under it."""
    parts = urlsplit(url)
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/")) or "/v1"
    root = f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}"
    api = "/v1" if path.endswith("/v1") else ""
    return Endpoint.of(task, root), api


def _wanted(params: Params) -> Dialect:
    fields: dict[str, Any] = {"temperature": 0}
    if params.ignore_eos is not False:
        fields["ignore_eos"] = True
    keeps_history = params.workload == "conversation" and params.prompt_cache is not False
    fields["cache_prompt"] = keeps_history or bool(params.shared_prefix_tokens or params.depth)
    fields["stream_options.include_usage"] = True
    fields["stream_options.continuous_usage_stats"] = True
    return Dialect(fields)


def _is_misunderstood(reply: Reply, tokens: int) -> bool:
    """Return whether the server refused the request, or ignored the limit under this name."""
    overran = (reply.measured.output_tokens or 0) > tokens + 1
    return overran or reply.measured.http_status in NOT_UNDERSTOOD


class OpenAi(Server):
    """An OpenAI-compatible server. Its first answers show which optional fields it takes."""

    _counts_prompts = False
    """Whether an answer's usage has given the length of its prompt."""
    _prompt_n_includes_cache: bool | None = None

    def __init__(self, task: Task, endpoint: Endpoint, api: str, started: Service | None) -> None:
        health = started.health if started else task.engine.health or f"{api}/models"
        super().__init__(task, endpoint, health, started)
        self._api = api
        self._tokenizes = True
        self._model = self._choose_model()
        self._wanted = _wanted(task.params)
        # With "none", the model sees the tools and no parser of calls holds its tokens back.
        self._tool_choice = "none"
        # Chats and completions each get a dialect once their first request has been answered.
        self._dialects: dict[bool, Dialect] = {}

    def _choose_model(self) -> str:
        listed = self.endpoint.ask(f"{self._api}/models").get("data")
        entries = listed if isinstance(listed, list) else []
        models = {str(entry.get("id")): entry for entry in entries if isinstance(entry, dict)}
        wanted = ([] if self.task.weights else self.task.source.names) or models
        spellings = {name.casefold(): name for name in models} | {name: name for name in models}
        matches = (spellings.get(name) or spellings.get(name.casefold()) for name in wanted)
        name = next(filter(None, matches), None)
        # llama-server answers to any name with the one model that it has.
        served = name or (next(iter(models)) if len(models) == 1 else None)
        if served and not self.task.weights:
            meta = models[served].get("meta")
            size = natural(meta.get("n_params")) if isinstance(meta, dict) else None
            context = natural(models[served].get("max_model_len"))
            self.task.note(model=served, parameters=size, context=context)
        return name or self.unlisted_name()

    def unlisted_name(self) -> str:
        """Return the name to ask for if the server does not list the model."""
        return self.task.model()

    def route(self, chat: bool) -> str:
        return f"{self._api}/chat/completions" if chat else f"{self._api}/completions"

    def note_version(self) -> None:
        """Record the version that vLLM's route or SGLang's route gives."""
        for route in ("/version", "/server_info"):
            if version := self.endpoint.ask(route).get("version"):
                self.task.note(version=str(version)[:100])
                # With "none", SGLang leaves the tools out of the prompt.
                self._tool_choice = "auto" if route == "/server_info" else self._tool_choice
                return

    def body(self, prompt: Prompt, tokens: int | None, chat: bool) -> dict[str, Any]:
        text: dict[str, Any] = {"prompt": prompt}
        if isinstance(prompt, Chat):
            tools = {"tools": prompt.tools, "tool_choice": self._tool_choice}
            text = {"messages": prompt.messages, **(tools if prompt.tools else {})}
        elif chat:
            text = {"messages": [{"role": "user", "content": prompt}]}
        dialect = self._dialects.get(chat, self._wanted)
        return {"model": self._model, **text, "stream": True, **dialect.spell(tokens)}

    def send(
        self, prompts: Sequence[Prompt], tokens: Lengths, chat: bool, pace: Pace
    ) -> list[Reply]:
        begun = loaded = self.task.clock()
        if self.service and not self.service.is_running:
            self.service.start()
            loaded = self.task.clock()
        replies = super().send(prompts, tokens, chat, pace)
        if chat not in self._dialects and self._agree(replies[0], length_of(tokens, 0), chat):
            replies = super().send(prompts, tokens, chat, pace)
        for reply in replies[: pace.streams] if loaded > begun else ():
            # As with Ollama, a cold request's latency holds the loading.
            reply.set(start_ns=begun, load_ns=loaded - begun)
        if not self._counts_prompts:
            self._correct_prompt_counts(replies, prompts, chat)
        return replies

    def _correct_prompt_counts(
        self, replies: list[Reply], prompts: Sequence[Prompt], chat: bool
    ) -> None:
        """Take the cached tokens out of prompt counts in which they stand twice.

        Without a usage, a prompt's length is prompt_n plus cache_n, but some servers include
        cache_n in prompt_n. A prompt that is sent again is nearly all cached, and tells which.
        """
        for index, reply in reversed(list(enumerate(replies))):
            computed = reply.measured.computed_tokens or 0
            if not 0 < (reply.measured.cached_tokens or 0) <= computed:
                continue
            if self._prompt_n_includes_cache is None:
                again = Server.send(self, [prompts[index]], 1, chat, Pace())[0].measured
                has_more_cached = (again.cached_tokens or 0) > (reply.measured.cached_tokens or 0)
                is_unchanged = again.computed_tokens == computed
                self._prompt_n_includes_cache = has_more_cached and is_unchanged
            if self._prompt_n_includes_cache:
                reply.set(prompt_tokens=computed)

    def _agree(self, first: Reply, tokens: int, chat: bool) -> bool:
        """Settle the dialect by the first answer, and return whether it had to change."""

        def is_taken(dialect: Dialect) -> bool:
            self._dialects[chat] = dialect
            [reply] = Server.send(self, [TRIAL_PROMPT], tokens, chat, Pace())
            if reply.error:
                self.raise_if_died([reply])
            return not _is_misunderstood(reply, tokens)

        agreed = self._wanted
        if _is_misunderstood(first, tokens):
            agreed = negotiate(self._wanted, is_taken)
        elif first.error:
            return False
        self._dialects[chat] = agreed
        if chat == bool(self.task.params.chat):
            refused = [path for path in self._wanted.fields if path not in agreed.fields]
            self.task.note(refused_fields=refused)
            self.note_request()
        return agreed != self._wanted

    def read(self, at_ns: int, event: dict[str, Any], transcript: Transcript) -> None:
        transcript.ended |= event is DONE
        counts = event.get("usage") or {}
        for choice in (event.get("choices") or ())[:1]:
            running_count = natural(counts.get("completion_tokens")) if counts else None
            chunk = Chunk(at_ns, "", running_count or None, (event.get("id"), event.get("model")))
            _read_choice(choice, chunk, transcript)
            # A keep-alive may name a model of its own: https://github.com/jundot/omlx/issues/1478
            if event.get("model") and (chunk.text.strip() or choice.get("finish_reason")):
                transcript.models.add(str(event["model"])[:200])
        for name, value in counts.items():
            if value or name not in transcript.usage:
                transcript.usage[name] = value
        transcript.timings |= event.get("timings") or {}

    def reconcile(self, transcript: Transcript, limit: int) -> None:
        self._counts_prompts |= bool(transcript.usage.get("prompt_tokens"))
        reconcile_usage(transcript, limit)

    def count(self, text: str) -> int | None:
        if not self._tokenizes:
            return None
        # llama-server, vLLM and realizar each have a name of their own for the text.
        body = dict.fromkeys(("content", "prompt", "text"), text)
        answer = self.endpoint.ask(
            "/tokenize", body | {"model": self._model, "add_special_tokens": False}
        )
        tokens = answer.get("tokens", answer.get("token_ids"))
        self._tokenizes = isinstance(tokens, list)
        return len(tokens) if isinstance(tokens, list) else None

    def unload(self) -> None:
        if self.service:
            self.service.stop()


def _read_choice(choice: dict[str, Any], chunk: Chunk, transcript: Transcript) -> None:
    """Give the chunk its text, and add it to the transcript unless it only opens a chat."""
    delta = choice.get("delta") or choice.get("message") or choice
    reason = choice.get("finish_reason")
    if reason in _FAILED:
        raise StreamError(f'the server ended the stream with "{reason}"', Code.SERVER_ERROR)
    if reason:
        transcript.set(finish_reason=str(reason))
    text = delta.get("content") or delta.get("text")
    # Some servers give the reasoning under both of its names.
    if not text and (text := delta.get("reasoning_content") or delta.get("reasoning")):
        transcript.reasoning_chunks += 1
    chunk.text = str(text or "")
    for call in delta.get("tool_calls") or ():
        chunk.text += "".join(filter(None, (call.get("function") or {}).values()))
    if transcript.opened_at is None and delta.get("role") and not reason:
        transcript.opened_at = len(transcript.chunks)
        if not chunk.text and not chunk.running_count:
            return
    if chunk.text or not transcript.ended:
        transcript.add(chunk, is_last=bool(reason))


def refusal(params: Params, engine: Engine, _source: ModelSource) -> str | None:
    if engine.external and params.args:
        return "args cannot reach an external server"
    if engine.external and params.start == "cold":
        return "a cold start needs a server that benchlock starts, or Ollama"
    if taken := engine.placeholders & {"prompt", "prompt_file"}:
        return f"a server gets its prompts by HTTP, not as {{{min(taken)}}}"
    return None


def external(task: Task, kind: type[OpenAi] = OpenAi) -> OpenAi:
    endpoint, api = address(task, str(task.engine.url))
    endpoint.reach(task.engine.health or f"{api}/models", task)
    return kind(task, endpoint, api, None)


@contextmanager
def started(
    task: Task, command: Sequence[str], health: str | None, kind: type[OpenAi] = OpenAi
) -> Iterator[OpenAi]:
    """Start a server from a command with placeholders, and stop it on leaving."""
    url = task.engine.url or f"http://127.0.0.1:{service.free_port()}"
    endpoint, api = address(task, url)
    words = [*task.filled(command, port=str(urlsplit(url).port)), *task.params.args]
    with service.running(task, words, endpoint, health or f"{api}/models") as running:
        yield kind(task, endpoint, api, running)


@contextmanager
def generator(task: Task) -> Iterator[Generator]:
    command = task.engine.command
    opened = started(task, command, task.engine.health) if command else nullcontext(external(task))
    with opened as server:
        server.note_version()
        yield server


ADAPTER = Adapter(refusal, generator)
