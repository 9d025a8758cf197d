"""Servers with OpenAI's completions and chat routes: at a URL, or started from a command."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from urllib.parse import urlsplit

from benchlock.base.units import MILLISECOND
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
from benchlock.engines.client.dialect import Dialect, negotiate
from benchlock.engines.client.endpoint import Endpoint
from benchlock.engines.client.events import DONE, StreamError, natural
from benchlock.engines.client.server import Server
from benchlock.engines.client.transcript import Transcript
from benchlock.engines.service import Service
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params
from benchlock.manifest.prompts.conversation import Chat

_OTHER_TEXTS = ("text", "reasoning_content", "reasoning")
_FAILED = ("error", "abort", "cancelled")
_NOT_UNDERSTOOD = re.compile(r"HTTP 4(00|22)")
_TRIAL = "Count to ten."


def address(task: Task, url: str) -> tuple[Endpoint, str]:
    """The server's root, and the path of OpenAI's routes under it."""
    parts = urlsplit(url)
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/")) or "/v1"
    root = f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}"
    api = "/v1" if path.endswith("/v1") else ""
    return Endpoint.of(task, root), api


def _wanted(params: Params) -> Dialect:
    fields: dict[str, Any] = {"temperature": 0}
    if params.ignore_eos is not False:
        fields["ignore_eos"] = True
    is_wanted = params.workload == "conversation" and params.prompt_cache is not False
    fields["cache_prompt"] = is_wanted or bool(params.shared_prefix_tokens)
    fields["stream_options.include_usage"] = True
    fields["stream_options.continuous_usage_stats"] = True
    return Dialect(fields)


def _is_misunderstood(reply: Reply, tokens: int) -> bool:
    """A server may also ignore a limit whose name it does not know."""
    overran = (reply.measured.output_tokens or 0) > tokens + 1
    return overran or bool(_NOT_UNDERSTOOD.match(reply.error or ""))


class OpenAi(Server):
    def __init__(self, task: Task, endpoint: Endpoint, api: str, started: Service | None) -> None:
        health = started.health if started else task.engine.health or f"{api}/models"
        super().__init__(task, endpoint, health, started)
        self._api, self._tokenizes = api, True
        self._model = self._choose_model()
        self._wanted = _wanted(task.params)
        # The model sees the tools, and no parser of calls holds its tokens back.
        self._tool_choice = "none"
        # For chats and for completions, once the first request of each has been answered.
        self._dialects: dict[bool, Dialect] = {}

    def _choose_model(self) -> str:
        listed = self.endpoint.ask(f"{self._api}/models").get("data")
        entries = listed if isinstance(listed, list) else []
        models = {str(each.get("id")): each for each in entries if isinstance(each, dict)}
        names = [] if self.task.weights else self.task.source.names
        spellings = {each.casefold(): each for each in models} | {each: each for each in models}
        found = (spellings.get(each) or spellings.get(each.casefold()) for each in names or models)
        name = next(filter(None, found), None)
        # llama-server answers to any name with the one model that it has.
        served = name or (next(iter(models)) if len(models) == 1 else None)
        if served and not self.task.weights:
            meta = models[served].get("meta")
            size = natural(meta.get("n_params")) if isinstance(meta, dict) else None
            context = natural(models[served].get("max_model_len"))
            self.task.note(model=served, parameters=size, context=context)
        return name or self.unlisted_name()

    def unlisted_name(self) -> str:
        return self.task.model()

    def route(self, chat: bool) -> str:
        return f"{self._api}/chat/completions" if chat else f"{self._api}/completions"

    def note_version(self) -> None:
        """By vLLM's route or SGLang's."""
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
        return replies

    def _agree(self, first: Reply, tokens: int, chat: bool) -> bool:
        """Settles the fields by the first answer, and says whether they had to change."""

        def is_taken(dialect: Dialect) -> bool:
            self._dialects[chat] = dialect
            [reply] = Server.send(self, [_TRIAL], tokens, chat, Pace())
            if reply.error:
                self.raise_if_died([reply.error])
            return not _is_misunderstood(reply, tokens)

        agreed = self._wanted
        if _is_misunderstood(first, tokens):
            agreed = negotiate(self._wanted, is_taken)
        elif first.error:
            return False
        self._dialects[chat] = agreed
        if chat == bool(self.task.params.chat):
            self.task.note(
                refused_fields=[f for f in self._wanted.fields if f not in agreed.fields]
            )
            self.note_request()
        return agreed != self._wanted

    def read(self, at_ns: int, event: dict[str, Any], transcript: Transcript) -> None:
        transcript.ended |= event is DONE
        if model := event.get("model"):
            transcript.models.add(str(model)[:200])
        usage = event.get("usage")
        for choice in (event.get("choices") or ())[:1]:
            made = natural(usage.get("completion_tokens")) if usage else None
            _read_choice(at_ns, choice, made, transcript)
        if usage:
            _read_usage(usage, transcript)
        if timings := event.get("timings"):
            _read_timings(timings, transcript)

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


def _read_choice(
    at_ns: int, choice: dict[str, Any], made: int | None, transcript: Transcript
) -> None:
    said = choice.get("delta") or choice.get("message") or choice
    reason = choice.get("finish_reason")
    if reason in _FAILED:
        raise StreamError(f'the server ended the stream with "{reason}"')
    if reason:
        transcript.set(finish_reason=str(reason))
    # Some servers give the reasoning under both of its names.
    text = str(said.get("content") or next(filter(None, map(said.get, _OTHER_TEXTS)), ""))
    for call in said.get("tool_calls") or ():
        text += "".join(filter(None, (call.get("function") or {}).values()))
    if transcript.opened_at is None and said.get("role") and not reason:
        transcript.opened_at = len(transcript.chunks)
        if not text and not made:
            return
    if text or not transcript.ended:
        transcript.add(at_ns, text, made or None, last=bool(reason))


def _read_usage(usage: dict[str, Any], transcript: Transcript) -> None:
    transcript.set(
        # A server that does not count says 0.
        prompt_tokens=natural(usage.get("prompt_tokens")) or None,
        output_tokens=natural(usage.get("completion_tokens")) or None,
        cached_tokens=natural((usage.get("prompt_tokens_details") or {}).get("cached_tokens")),
    )


def _read_timings(timings: dict[str, Any], transcript: Transcript) -> None:
    """llama-server's. Its prompt_n leaves out what was cached."""
    computed, cached = natural(timings.get("prompt_n")), natural(timings.get("cache_n"))
    made = natural(timings.get("predicted_n"))
    if computed is not None:
        transcript.fields.setdefault("prompt_tokens", computed + (cached or 0))
    transcript.set(
        computed_tokens=computed,
        cached_tokens=cached,
        prefill_ns=natural(timings.get("prompt_ms"), MILLISECOND),
        output_tokens=made,
        # The decode clock starts once the first token is made.
        decode_tokens=made - 1 if made else None,
        decode_ns=natural(timings.get("predicted_ms"), MILLISECOND),
        drafted_tokens=natural(timings.get("draft_n")),
        accepted_tokens=natural(timings.get("draft_n_accepted")),
    )


def refusal(params: Params, engine: Engine, _source: ModelSource) -> str | None:
    if engine.outside and params.args:
        return "args cannot reach a server that already runs"
    if engine.outside and params.start == "cold":
        return "a cold start needs a server that benchlock starts, or Ollama"
    if taken := engine.placeholders & {"prompt", "prompt_file"}:
        return f"a server gets its prompts by HTTP, not as {{{min(taken)}}}"
    return None


def outside(task: Task, kind: type[OpenAi] = OpenAi) -> OpenAi:
    endpoint, api = address(task, str(task.engine.url))
    endpoint.reach(task.engine.health or f"{api}/models", task)
    return kind(task, endpoint, api, None)


@contextmanager
def started(
    task: Task, command: Sequence[str], health: str | None, kind: type[OpenAi] = OpenAi
) -> Iterator[OpenAi]:
    """`command` has placeholders."""
    url = task.engine.url or f"http://127.0.0.1:{service.free_port()}"
    endpoint, api = address(task, url)
    words = [*task.filled(command, port=str(urlsplit(url).port)), *task.params.args]
    with service.running(task, words, endpoint, health or f"{api}/models") as running:
        yield kind(task, endpoint, api, running)


@contextmanager
def generator(task: Task) -> Iterator[Generator]:
    command, health = task.engine.command, task.engine.health
    with started(task, command, health) if command else nullcontext(outside(task)) as server:
        server.note_version()
        yield server


ADAPTER = Adapter(refusal, generator)
