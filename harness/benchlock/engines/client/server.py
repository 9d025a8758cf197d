"""The base class of all servers: it sends requests, and turns each exchange into a reply."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from benchlock.base.files import replace_lone_surrogates
from benchlock.engines import process
from benchlock.engines.adapter import Generator, Lengths, Pace, Prompt, Reply, Task, length_of
from benchlock.engines.client.endpoint import NO_SUCH_ROUTE, Endpoint
from benchlock.engines.client.events import StreamError, complaint, events
from benchlock.engines.client.receiver import Exchange
from benchlock.engines.client.transcript import Transcript
from benchlock.engines.client.transport import Wire
from benchlock.engines.service import Service
from benchlock.manifest import engine
from benchlock.records.reasons import Code, CodedError, code_of_status
from benchlock.records.samples import Measurement

TRIAL_PROMPT = "Count to ten."
# After an internal error, a server has this long to make one token for the trial prompt.
RECOVERY_S = 30
# A dying process closes its sockets before it has given back its GPU, which can take this long.
_DYING_S = 5
# After this many equal tokens Ollama ends the stream without an error, or in later versions with
# one that names the cause: https://github.com/ollama/ollama/pull/18374
_OLLAMA_REPEATS = 30
_MOST_MODEL_NAMES = 10


class Server(Generator):
    """An engine that is asked over HTTP. A subclass writes its requests and reads its events."""

    def __init__(
        self, task: Task, endpoint: Endpoint, health: str, service: Service | None
    ) -> None:
        self.task = task
        self.endpoint = endpoint
        self.service = service
        """The server's process, or None for an external server."""
        self._health = health
        self._wire = Wire(endpoint.url, endpoint.headers, endpoint.timeout_s, task.clock)
        self._extra = engine.resolved(task.engine.extra_body, task.site.secrets)

    @abstractmethod
    def route(self, chat: bool) -> str: ...

    @abstractmethod
    def body(self, prompt: Prompt, tokens: int | None, chat: bool) -> dict[str, Any]: ...

    @abstractmethod
    def read(self, at_ns: int, event: dict[str, Any], transcript: Transcript) -> None: ...

    def reconcile(self, transcript: Transcript, limit: int) -> None:
        """Settle the counts and the chunks of an answer whose events have all been read."""
        transcript.reconcile()

    def request(self, prompt: Prompt, tokens: int, chat: bool) -> dict[str, Any]:
        return engine.merged(self.body(prompt, tokens, chat), self._extra)

    def note_request(self) -> None:
        """Record the request's body, with the names of the user's secrets for their values."""
        body = self.body("", None, bool(self.task.params.chat))
        self.task.note(request=engine.merged(body, self.task.engine.extra_body))

    def send(
        self, prompts: Sequence[Prompt], tokens: Lengths, chat: bool, pace: Pace
    ) -> list[Reply]:
        def make_body(index: int) -> tuple[dict[str, Any], int]:
            limit = length_of(tokens, index)
            return self.request(prompts[index], limit, chat), limit

        def read_early(index: int, exchange: Exchange) -> None:
            reply = self.reply(exchange, Pace())
            if reply.error:
                self.task.warn(reply.error)
            elif pace.on_answer and not reply.has_reasoning:
                pace.on_answer(index, reply.text)

        watch = read_early if len(prompts) > 1 else None
        exchanges = self._wire.post(self.route(chat), len(prompts), make_body, pace, watch)
        replies = [self.reply(exchange, pace) for exchange in exchanges]
        replies[-1].set(client_cpu_ns=self._wire.cpu_ns)
        return replies

    def raise_if_died(self, failed: Sequence[Reply]) -> None:
        first = failed[0].measured
        codes = {reply.measured.error_code for reply in failed}
        # A refused connection counts even if the server is back already from a quick restart.
        if Code.CONNECTION_REFUSED in codes or self.endpoint.is_gone(self._health):
            if self.service:
                self.service.raise_if_ended(_DYING_S)
            message = f"the server no longer answers: {first.error}"
            raise CodedError(message, Code.SERVER_GONE, first.http_status)
        if Code.SERVER_ERROR in codes:
            self.raise_if_hung(failed[0].failure())

    def raise_if_hung(self, earlier: CodedError) -> None:
        chat = bool(self.task.params.chat)
        wire = Wire(self.endpoint.url, self.endpoint.headers, RECOVERY_S, self.task.clock)
        body = self.request(TRIAL_PROMPT, 1, chat)
        [exchange] = wire.post(self.route(chat), 1, lambda _: (body, 1), Pace())
        if exchange.error_code == Code.TIMEOUT:
            self.task.note(hung=True)
            hang = f"; then the server made no token for {RECOVERY_S} s, so see its log"
            message = str(earlier).removesuffix(hang) + hang
            raise CodedError(message, Code.SERVER_ERROR, earlier.http_status)

    def reply(self, exchange: Exchange, pace: Pace) -> Reply:
        transcript = Transcript()
        error = self._transcribe(exchange, transcript)
        fields: dict[str, Any] = {
            "start_ns": exchange.sent_ns if pace.offsets_ns is None else exchange.ready_ns,
            "end_ns": exchange.end_ns,
            "wait_ns": exchange.sent_ns - exchange.ready_ns,
            **transcript.timing(),
        }
        if exchange.has_waited:
            fields |= {"longest_gap_ns": None, "ended_unread": exchange.ended_unread or None}
        if error:
            failure = process.failure(self.endpoint.without_secrets(str(error)), [], error.code)
            failure.http_status = error.http_status
            is_lasting = failure.code in (Code.OUT_OF_MEMORY, Code.UNAUTHORIZED)
            fatal = exchange.fatal or is_lasting or error.http_status in NO_SUCH_ROUTE
            return Reply(Measurement(**fields | failure.fields), fatal=fatal)
        self._note_models(transcript.models)
        measured = Measurement(**fields | transcript.fields)
        if pace.is_load and measured.output_tokens == measured.chunks:
            return Reply(measured)
        return Reply(
            measured,
            text=transcript.text(),
            first_text=transcript.text(transcript.first_chunks),
            chunk_times=() if pace.is_load else transcript.times,
            has_reasoning=bool(transcript.reasoning_chunks),
        )

    def _note_models(self, names: set[str]) -> None:
        """Record the models that answered, unless benchlock itself gave the server its weights."""
        if not names or self.task.weights:
            return
        known = self.task.evidence.models_answered
        if new := names.difference(known):
            self.task.note(models_answered=[*known, *sorted(new)][:_MOST_MODEL_NAMES])

    def _http_error(self, exchange: Exchange) -> CodedError:
        content: Any = exchange.body[:10_000].decode(errors="replace")
        with suppress(ValueError, RecursionError):
            content = json.loads(replace_lone_surrogates(content))
        code = code_of_status(exchange.status)
        message = f"HTTP {exchange.status}: {complaint(content)}"
        if code == Code.UNAUTHORIZED:
            message += f"; {self.endpoint.key_advice()}"
        elif exchange.status in NO_SUCH_ROUTE:
            is_completion = exchange.path.endswith("/completions") and "/chat/" not in exchange.path
            advice = "if the server only chats, set chat = true; else " if is_completion else ""
            message += f" (POST {exchange.path}); {advice}check the url and the model's name"
        return CodedError(message, code, exchange.status)

    def _transcribe(self, exchange: Exchange, transcript: Transcript) -> CodedError | None:
        """Read the exchange into the transcript, and return what went wrong, if anything."""
        if exchange.status and exchange.status != HTTPStatus.OK:
            return self._http_error(exchange)
        broken = CodedError(exchange.error, exchange.error_code) if exchange.error else None
        if len(exchange.body) > exchange.most_bytes:
            return broken
        try:
            for at_ns, event in events(exchange, transcript.take_alike):
                transcript.counts_before = len(transcript.chunks), transcript.reasoning_chunks
                self.read(at_ns, event, transcript)
            self.reconcile(transcript, exchange.token_limit)
        except StreamError as error:
            return broken or error
        except (TypeError, AttributeError, LookupError) as error:
            return StreamError(f"the server sent an event of an unknown form ({error})")
        if transcript.ended and not broken:
            return None
        texts = [chunk.text.strip() for chunk in transcript.chunks if chunk.text]
        last = texts[-_OLLAMA_REPEATS:]
        if not broken and len(last) == _OLLAMA_REPEATS and len(set(last)) == 1:
            return StreamError(
                f"the model repeated the token {last[0][:20]!r}, at which Ollama stops an answer; "
                "try another prompt, or fewer output_tokens"
            )
        broken = broken or CodedError("the stream was cut", Code.CONNECTION_LOST)
        return CodedError(f"{broken}, after {len(texts)} chunks", broken.code)
