"""The counts of a request that its server did not give, or that its own are checked against."""

from typing import Any

from benchlock.engines.adapter import Generator, Prompt, Reply
from benchlock.manifest.params import Params
from benchlock.manifest.workloads import WORKLOADS

# No tokenizer makes longer tokens of ordinary text, on average.
LONGEST_TOKEN = 8
# A text that is tokenized again need not fall into quite the same tokens.
RECOUNT_TOLERANCE = 0.05


def of_prompt(generator: Generator, params: Params, prompt: Prompt) -> dict[str, Any]:
    """The tokens that were certainly sent."""
    if not generator.takes_prompts or "prefill" not in WORKLOADS[params.workload].phases:
        return {}
    own = generator.count(prompt) if params.prompt and isinstance(prompt, str) else None
    if not isinstance(prompt, str):
        # A template may leave out the thinking of earlier turns, and what it has no form for.
        kept = (each["content"] for each in prompt.messages if each["role"] != "tool")
        prompt = " ".join(text.rpartition("</think>")[2] for text in kept)
    letters = sum(map(len, words := prompt.split()))
    return {"fewest_prompt_tokens": own or max(len(words), letters // LONGEST_TOKEN)}


def of_answer(generator: Generator, reply: Reply, limit: int) -> dict[str, Any]:
    """The counts that the engine did not give, where a tokenizer or reasoning can."""
    found: dict[str, Any] = {}
    tokens, chunks = reply.measured.output_tokens, reply.measured.chunks
    if not chunks or tokens == chunks:
        return found
    if tokens is None and chunks == limit:
        # Each chunk holds a token or more, and no more tokens were allowed.
        return found | {"output_tokens": chunks, "counted_by": "chunks"}
    if tokens and (first := reply.measured.first_tokens):
        if first > (reply.measured.first_chunks or 1):
            recount = generator.count(reply.first_text)
            found["textless_tokens"] = _textless(first, reply.first_text, recount)
        return found
    recount = generator.count(reply.text)
    if tokens is None:
        if not recount or not chunks <= recount <= limit:
            return found
        tokens = recount
        found |= {"output_tokens": recount, "counted_by": "tokenizer"}
    textless = _textless(tokens, reply.text, recount)
    if textless is not None:
        found["textless_tokens"] = textless
    # Were tokens kept from the client, the first chunk's text would not tell how many it follows.
    if recount and abs(recount - tokens) <= max(1, RECOUNT_TOLERANCE * tokens):
        found["first_tokens"] = generator.count(reply.first_text)
    return found


def _textless(tokens: int, text: str, recount: int | None) -> int | None:
    """How many of the tokens the text does not hold. Each needs a byte of it at least."""
    if recount is None:
        return max(0, tokens - len(text.encode())) or None
    return tokens - recount if tokens - recount > max(1, RECOUNT_TOLERANCE * tokens) else 0
