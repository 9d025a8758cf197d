"""The contents of one answer, and the decision which of its chunks stand for tokens.

A token is not a piece of text. vLLM sends a chunk with no text for a special token or for part of
a character, SGLang sends none, and a proxy may send text of its own. The server's counts decide.

Servers disagree on whether `completion_tokens` includes reasoning, and on whether the prompt's
counts include cached tokens. A sample's counts always include both.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchlock.base.units import MILLISECOND
from benchlock.engines.client.events import natural

# OpenAI and Moonshot use the first name, DeepSeek the second, and gateways to Anthropic the third.
_CACHED = ("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")


@dataclass(slots=True)
class Chunk:
    at_ns: int
    text: str
    running_count: int | None = None
    """The number of tokens that the server says it has made so far."""
    source: object = None
    """The id and model that the event named."""


@dataclass
class Transcript:
    """The chunks and counts of one answer, collected event by event."""

    chunks: list[Chunk] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    """The values for the request's sample, by field name."""
    usage: dict[str, Any] = field(default_factory=dict)
    """The latest value of each of OpenAI's usage counts."""
    timings: dict[str, Any] = field(default_factory=dict)
    """The timings in llama-server's format."""
    models: set[str] = field(default_factory=set)
    """The models that the answer says it is from."""
    reasoning_chunks: int = 0
    opened_at: int | None = None
    """The number of chunks that came before the event with a chat's role."""
    finish: Chunk | None = None
    """The event that ended the answer, if it had no text."""
    ended: bool = False
    counts_before: tuple[int, int] = (0, 0)
    """The numbers of chunks and of reasoning chunks before the latest event was read."""

    def add(self, chunk: Chunk, is_last: bool = False) -> None:
        if is_last and not chunk.text:
            self.finish = self.finish or chunk
        else:
            self.chunks.append(chunk)
        self.ended |= is_last

    def take_alike(self, latest: str, times: Sequence[int], texts: Sequence[str]) -> bool:
        """Add chunks like the latest event's, if that was an ordinary chunk with this text."""
        chunks, reasoning_chunks = self.counts_before
        if self.ended or len(self.chunks) != chunks + 1 or not latest.strip():
            return False
        last = self.chunks[-1]
        if last.text != latest:
            return False
        rest = itertools.repeat(last.running_count), itertools.repeat(last.source)
        self.chunks += map(Chunk, times, texts, *rest)
        self.reasoning_chunks += len(texts) * (self.reasoning_chunks - reasoning_chunks)
        return True

    def set(self, **fields: Any) -> None:
        """Set those of the sample's fields whose value is known."""
        self.fields |= {name: value for name, value in fields.items() if value is not None}

    def reconcile(self) -> None:
        """Keep only the chunks that stand for tokens, as far as the server's counts tell."""
        tokens = self.fields.get("output_tokens")
        if self.opened_at and tokens != count_with_text(self.chunks):
            # llama-swap shows its progress before the answer:
            # https://github.com/mostlygeek/llama-swap/issues/366
            self._drop_first(self.opened_at)
        counts = [chunk.running_count for chunk in self.chunks if chunk.running_count]
        if tokens and len(set(counts)) > 1 and counts == sorted(counts):
            self._keep_where_the_count_rises(tokens)
        else:
            self._keep_by_the_total(tokens)
        if tokens and 0 < len(self.chunks) < tokens:
            ended_with_text = "finish_reason" in self.fields and not self.finish
            is_complete = ended_with_text or self.chunks[-1].running_count == tokens
            self.set(ends_in_last_chunk=is_complete or None)

    def _drop_first(self, count: int) -> None:
        foreign = self.fields.get("foreign_chunks", 0) + count_with_text(self.chunks[:count])
        self.set(foreign_chunks=foreign or None)
        del self.chunks[:count]

    def _keep_where_the_count_rises(self, tokens: int) -> None:
        start = next(index for index, chunk in enumerate(self.chunks) if chunk.running_count)
        if count_with_text(self.chunks[:start]) >= (self.chunks[start].running_count or 0):
            self._drop_first(start)
        kept: list[Chunk] = []
        counted = 0
        for chunk in self.chunks:
            if chunk.running_count and chunk.running_count > counted:
                counted = chunk.running_count
                kept.append(chunk)
            elif chunk.text and chunk.running_count and kept:
                # SGLang sends the reasoning and the content of one step as two chunks.
                kept[-1].text += chunk.text
            elif chunk.text:
                kept.append(chunk)
        if self.finish and tokens > counted and kept[-1].running_count:
            kept.append(replace(self.finish, running_count=tokens))
        self.chunks = kept
        self.set(first_tokens=kept[self.first_chunks - 1].running_count)

    def _keep_by_the_total(self, tokens: int | None) -> None:
        # An end-of-text token is counted, but it has no chunk.
        stopped = self.fields.get("finish_reason") == "stop"
        totals = (tokens, tokens - 1) if tokens and stopped else (tokens,)
        written = [chunk for chunk in self.chunks if chunk.text]
        # An empty event under another id or model only keeps the connection alive.
        source = (written or self.chunks or [Chunk(0, "")])[-1].source
        every = [chunk for chunk in self.chunks if chunk.text or chunk.source == source]
        with_finish = [*every, self.finish] if self.finish else []
        # Some gateways keep it alive with white space until the answer begins.
        without_padding = list(itertools.dropwhile(lambda chunk: chunk.text.isspace(), written))
        for chunks in (written, every, with_finish, without_padding):
            if chunks and len(chunks) in totals:
                self.chunks = chunks
                return
        # Empty chunks before the text may be tokens or keep-alives. A tokenizer may tell later.
        early = len(list(itertools.takewhile(lambda chunk: not chunk.text, every)))
        if tokens and tokens > len(written) and early:
            self.set(textless_tokens=min(early, tokens - len(written)))
        self.chunks = written

    @property
    def times(self) -> list[int]:
        return [chunk.at_ns for chunk in self.chunks]

    @property
    def first_chunks(self) -> int:
        """The number of chunks that arrived at the same instant as the first, including it."""
        chunks = self.chunks
        return len(list(itertools.takewhile(lambda chunk: chunk.at_ns == chunks[0].at_ns, chunks)))

    def text(self, chunks: int | None = None) -> str:
        return "".join([chunk.text for chunk in self.chunks[:chunks]])

    def timing(self) -> dict[str, Any]:
        """Return the sample's fields that follow from the times of the chunks."""
        times = self.times
        gaps = map(operator.sub, times[1:], times)
        return {
            "first_token_ns": times[0] if times else None,
            "last_token_ns": times[-1] if times else None,
            "chunks": len(times),
            "first_chunks": self.first_chunks,
            "longest_gap_ns": max(gaps, default=None),
        }


def count_with_text(chunks: list[Chunk]) -> int:
    return len([chunk for chunk in chunks if chunk.text])


def reconcile_usage(transcript: Transcript, limit: int) -> None:
    """Set the transcript's counts, and keep the chunks that stand for tokens."""
    usage = transcript.usage
    details = usage.get("completion_tokens_details") or {}
    reasoning = natural(details.get("reasoning_tokens") or usage.get("reasoning_tokens")) or 0
    # What the total holds beyond the prompt and the completion was left out of one of them.
    parts = sum(natural(usage.get(name)) or 0 for name in ("prompt_tokens", "completion_tokens"))
    left_out = max(0, (natural(usage.get("total_tokens")) or 0) - parts)
    left_out = _count_prompt(transcript, left_out if usage.get("prompt_tokens") else 0)
    _count_output(transcript, reasoning, left_out, limit)
    transcript.reconcile()
    tokens = transcript.fields.get("output_tokens", 0)
    without_chunk = tokens - len(transcript.chunks)
    if not transcript.reasoning_chunks and 0 < (unsent := reasoning or left_out) <= without_chunk:
        transcript.set(textless_tokens=unsent, unsent_reasoning=True)
        # With one token in each chunk, all the others came first, but for an end-of-text token.
        if transcript.chunks and without_chunk <= unsent + 1:
            transcript.set(first_tokens=without_chunk + transcript.first_chunks)


def _count_prompt(transcript: Transcript, left_out: int) -> int:
    """Set the prompt's counts, and return the tokens of `left_out` that they do not explain."""
    usage = transcript.usage | (transcript.usage.get("prompt_tokens_details") or {})
    timings = transcript.timings
    counts = map(natural, (timings.get("cache_n"), *map(usage.get, _CACHED)))
    cached = next((count for count in counts if count is not None), None)
    computed = natural(timings.get("prompt_n"))
    # A server that does not count says 0.
    tokens = natural(usage.get("prompt_tokens")) or None
    if tokens and cached and (cached > tokens or cached == left_out):
        tokens += cached
        left_out = max(0, left_out - cached)
    elif not tokens and computed is not None:
        # llama-server's prompt_n leaves out what was cached.
        tokens = computed + (cached or 0)
    transcript.set(
        prompt_tokens=tokens,
        cached_tokens=cached,
        computed_tokens=computed,
        prefill_ns=natural(timings.get("prompt_ms"), MILLISECOND),
    )
    return left_out


def _count_output(transcript: Transcript, reasoning: int, left_out: int, limit: int) -> None:
    timings = transcript.timings
    timed = natural(timings.get("predicted_n"))
    completion = natural(transcript.usage.get("completion_tokens")) or 0
    tokens = completion if timed is None else timed
    opened_at = transcript.opened_at or 0
    # Each chunk holds a token or more, and an answer that was cut off has reached its limit.
    is_too_few = tokens < count_with_text(transcript.chunks[opened_at:])
    was_cut_off = transcript.fields.get("finish_reason") == "length"
    if reasoning:
        is_too_few |= tokens < reasoning or (was_cut_off and tokens + reasoning == limit)
    if tokens == completion and (missing := left_out or (reasoning if is_too_few else 0)):
        transcript.set(output_tokens=tokens + missing)
    elif (
        transcript.reasoning_chunks > opened_at
        and 0 < tokens < limit - 1
        and (is_too_few or was_cut_off)
    ):
        transcript.set(uncounted_reasoning=True)
    else:
        transcript.set(
            output_tokens=tokens or timed,
            # The decode clock starts once the first token is made.
            decode_tokens=timed - 1 if timed else None,
            decode_ns=natural(timings.get("predicted_ms"), MILLISECOND),
            drafted_tokens=natural(timings.get("draft_n")),
            accepted_tokens=natural(timings.get("draft_n_accepted")),
        )
        return
    # The running counts leave out the reasoning too.
    for chunk in transcript.chunks:
        chunk.running_count = None
