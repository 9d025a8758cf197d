"""A conversation in Ollama's words, and what its log says that it had cached."""

import json
import re
from collections import defaultdict
from typing import Any

from benchlock.engines.adapter import Prompt, Reply
from benchlock.manifest.prompts.conversation import Chat, Message
from benchlock.records.weights import ChatFormat

# LoadCacheSlot in runner/llamarunner/cache.go and runner/ollamarunner/cache.go.
_SLOT = re.compile(r'msg="loading cache slot" .* prompt=(\d{1,9}) used=(\d{1,9})')


def _call(call: Message) -> Message:
    """Ollama takes its arguments as an object, and not as text."""
    function = call["function"]
    return call | {"function": function | {"arguments": json.loads(function["arguments"])}}


def _message(message: Message) -> Message:
    calls = list(map(_call, message.get("tool_calls", ())))
    return message | {"tool_calls": calls} if calls else message


def fields(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"messages": [{"role": "user", "content": prompt}]}
    tools = {"tools": prompt.tools} if prompt.tools else {}
    return {"messages": list(map(_message, prompt.messages)), **tools}


def rendered(prompt: Prompt, form: ChatFormat) -> str:
    return form.prompt(prompt) if isinstance(prompt, str) else form.history(prompt.messages)


def refusal(chat: Chat, form: ChatFormat) -> str | None:
    if chat.uses_tools:
        return "Ollama takes tools and their calls only with a tag's template; use an Ollama tag"
    try:
        form.history(chat.messages)
    except KeyError as order:
        last, role = order.args[0].split()
        return f"this GGUF's template takes no {role} message after the {last}; use an Ollama tag"
    return None


def note_cached(replies: list[Reply], log: str) -> None:
    """Lines are matched with requests by the prompt's length, and then by their order."""
    used, waiting = defaultdict(list), defaultdict(list)
    for prompt, cached in _SLOT.findall(log):
        used[int(prompt)].append(int(cached))
    for reply in sorted(replies, key=lambda each: each.measured.first_token_ns or 0):
        if reply.measured.cached_tokens is None and reply.measured.prompt_tokens:
            waiting[reply.measured.prompt_tokens].append(reply)
    for length, alike in waiting.items():
        if len(used[length]) == len(alike):
            for reply, cached in zip(alike, used[length], strict=True):
                reply.set(cached_tokens=cached)
