"""What all servers share: sending requests, and turning each exchange into a reply."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from benchlock.base.errors import LaunchError
from benchlock.base.files import without_halves
from benchlock.engines import process
from benchlock.engines.adapter import Generator, Lengths, Pace, Prompt, Reply, Task, length_of
from benchlock.engines.client.endpoint import WENT_AWAY, Endpoint
from benchlock.engines.client.events import StreamError, complaint, events
from benchlock.engines.client.exchange import Exchange
from benchlock.engines.client.transcript import Transcript
from benchlock.engines.client.transport import REFUSED, Wire
from benchlock.engines.service import Service
from benchlock.manifest import extras
from benchlock.records import reasons
from benchlock.records.samples import Measurement

# A dying process closes its sockets before it has given back a GPU.
_DYING_S = 5
# After so many equal tokens Ollama ends the stream without a word, or in later versions with an
# error that names the cause: https://github.com/ollama/ollama/pull/18374
_OLLAMA_REPEATS = 30
_MOST_NAMES = 10


class Server(Generator):
    """A subclass has the server's own words for a request and an event."""

    def __init__(
        self, task: Task, endpoint: Endpoint, health: str, service: Service | None
    ) -> None:
        """`service` is null for a server that was running already."""
        self.task, self.endpoint, self.service, self._health = task, endpoint, service, health
        self._wire = Wire(endpoint.url, endpoint.headers, endpoint.timeout_s, task.clock)
        self._extra = extras.resolved(task.engine.extra_body, task.site.secrets)

    @abstractmethod
    def route(self, chat: bool) -> str: ...

    @abstractmethod
    def body(self, prompt: Prompt, tokens: int | None, chat: bool) -> dict[str, Any]: ...

    @abstractmethod
    def read(self, at_ns: int, event: dict[str, Any], transcript: Transcript) -> None: ...

    def request(self, prompt: Prompt, tokens: int, chat: bool) -> dict[str, Any]:
        return extras.merged(self.body(prompt, tokens, chat), self._extra)

    def note_request(self) -> None:
        """With the names of the user's secrets in place of their values."""
        body = self.body("", None, bool(self.task.params.chat))
        self.task.note(request=extras.merged(body, self.task.engine.extra_body))

    def send(
        self, prompts: Sequence[Prompt], tokens: Lengths, chat: bool, pace: Pace
    ) -> list[Reply]:
        def made(place: int) -> tuple[dict[str, Any], int]:
            limit = length_of(tokens, place)
            return self.request(prompts[place], limit, chat), limit

        exchanges = self._wire.post(self.route(chat), len(prompts), made, pace)
        replies = [self.reply(exchange, pace) for exchange in exchanges]
        replies[-1].set(client_cpu_ns=self._wire.cpu_ns)
        return replies

    def raise_if_died(self, errors: Sequence[str]) -> None:
        # It may be back already from a quick restart.
        if REFUSED in errors or self.endpoint.is_gone(self._health):
            if self.service:
                self.service.raise_if_ended(_DYING_S)
            raise LaunchError(f"{WENT_AWAY}: {errors[0]}")

    def reply(self, exchange: Exchange, pace: Pace) -> Reply:
        transcript = Transcript()
        error = self._transcribe(exchange, transcript)
        transcript.reconcile()
        fields: dict[str, Any] = {
            "start_ns": exchange.sent_ns if pace.offsets_ns is None else exchange.ready_ns,
            "end_ns": exchange.end_ns,
            "wait_ns": exchange.sent_ns - exchange.ready_ns,
            **transcript.timing(),
        }
        if exchange.has_waited:
            fields["longest_gap_ns"] = None
        if error:
            error = str(process.failure(self.endpoint.said(error), []))
            fatal = exchange.fatal or error.startswith(reasons.OUT_OF_MEMORY)
            return Reply(Measurement(**fields, error=error), fatal=fatal)
        self._note_models(transcript.models)
        measured = Measurement(**fields | transcript.fields)
        if pace.is_load and measured.output_tokens == measured.chunks:
            return Reply(measured)
        first = transcript.text(transcript.first_chunks)
        return Reply(measured, transcript.text(), first, () if pace.is_load else transcript.times)

    def _note_models(self, named: set[str]) -> None:
        """Where benchlock gave the server its weights, their name says nothing."""
        if not named or self.task.weights:
            return
        known = self.task.evidence.models_answered
        if new := named.difference(known):
            self.task.note(models_answered=[*known, *sorted(new)][:_MOST_NAMES])

    def _transcribe(self, exchange: Exchange, transcript: Transcript) -> str | None:
        """What went wrong, if anything."""
        if exchange.status and exchange.status != HTTPStatus.OK:
            content: Any = exchange.body[:10_000].decode(errors="replace")
            with suppress(ValueError, RecursionError):
                content = json.loads(without_halves(content))
            return f"HTTP {exchange.status}: {complaint(content)}"
        if len(exchange.body) > exchange.most_bytes:
            return exchange.error
        try:
            for at_ns, event in events(exchange):
                self.read(at_ns, event, transcript)
        except StreamError as error:
            return exchange.error or str(error)
        except (TypeError, AttributeError, LookupError) as error:
            return f"an event has an unknown form ({error})"
        if transcript.ended and not exchange.error:
            return None
        texts = [chunk.text.strip() for chunk in transcript.chunks if chunk.text]
        last = texts[-_OLLAMA_REPEATS:]
        if not exchange.error and len(last) == _OLLAMA_REPEATS and len(set(last)) == 1:
            return (
                f"the model repeated the token {last[0][:20]!r}, at which Ollama stops an answer; "
                "try another prompt, or fewer output_tokens"
            )
        return f"{exchange.error or 'the stream was cut'}, after {len(texts)} chunks"
