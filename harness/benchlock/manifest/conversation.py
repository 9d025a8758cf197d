"""Conversations as OpenAI's messages, parsed from that format or from ShareGPT's."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

Message = dict[str, Any]
# A chat template puts about this many tokens around the two messages of a turn.
TURN_TOKENS = 12
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
    "function_call": "assistant",
}
_MESSAGE_KEYS = ("messages", "conversations", "conversation")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Chat:
    """A whole conversation, or the history that one request holds."""

    messages: Sequence[Message]
    tools: Sequence[Message] = ()

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def dumps(self) -> str:
        """Return the chat as JSON, with its keys in the order in which a template prints them."""
        return json.dumps(vars(self), separators=(",", ":"))

    @property
    def turns(self) -> list[int]:
        """The number of messages in each request, which is sent where the assistant is to speak."""
        roles = [*(message["role"] for message in self.messages), "assistant"]
        asks = ("user", "tool")
        return [n for n in range(1, len(roles)) if roles[n] == "assistant" and roles[n - 1] in asks]

    def first(self, message_count: int) -> "Chat":
        return Chat(self.messages[:message_count], self.tools)

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(
            message["role"] == "tool" or "tool_calls" in message for message in self.messages
        )

    def texts(self) -> Iterator[str]:
        """Yield every text of the chat that a template may print."""
        yield from map(json.dumps, self.tools)
        for message in self.messages:
            yield message["content"]
            yield from (call["function"]["arguments"] for call in message.get("tool_calls", ()))


def _with_lower_keys(entry: object, what: str) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError(f"{what} is not a JSON object")
    return {key.strip().lower(): value for key, value in entry.items()}


def _content(content: object) -> str:
    match content:
        case None:
            return ""
        case str():
            return content
        case list():
            return "".join(map(_content, content))
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise ValueError(f'it has a part of the type "{kind[:40]}", and only text can be sent')
        case {"text": str(text)}:
            return text
    raise ValueError("its content is not text")


def _decode_if_text(value: object, what: str) -> Any:
    try:
        return json.loads(value or "{}") if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"{what} are not valid JSON") from None


def _call(entry: object, number: int) -> Message:
    call = _with_lower_keys(entry, "a tool call")
    function = _with_lower_keys(call.get("function", call), "a tool call's function")
    arguments = _decode_if_text(function.get("arguments") or {}, "a tool call's arguments")
    if not isinstance(name := function.get("name"), str) or not isinstance(arguments, dict):
        raise ValueError("a tool call needs a name, and arguments that are an object")
    return {
        # Mistral's chat templates accept only ids of nine letters and digits.
        "id": str(call.get("id") or f"call{number:05}"),
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
    }


def _message(entry: object, number: int, unanswered: list[str]) -> Message:
    fields = _with_lower_keys(entry, "it")
    speaker = str(fields.get("role", fields.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(f'its role is "{speaker[:40]}", not system, user, assistant or tool')
    if not fields.keys() & {"content", "value", "text", "tool_calls", "function_call"}:
        raise ValueError('it has no "content"')
    content = next((fields[key] for key in ("content", "value", "text") if key in fields), None)
    calls = fields.get("tool_calls") or fields.get("function_call") or []
    if speaker == "function_call":
        calls = _decode_if_text(content, "its function calls")
        content = None
    message: Message = {"role": _ROLES[speaker], "content": _content(content).replace("\r\n", "\n")}
    if calls:
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, 100 * number + n) for n, call in enumerate(listed)]
        unanswered[:] = [call["id"] for call in message["tool_calls"]]
    if message["role"] == "tool":
        call_id = unanswered.pop(0) if unanswered else f"call{100 * number:05}"
        message["tool_call_id"] = str(fields.get("tool_call_id") or call_id)
    return message


def _tools(fields: dict[str, Any]) -> list[Message]:
    tools = _decode_if_text(fields.get("tools") or fields.get("functions") or [], "its tools")
    if not isinstance(tools, list):
        raise ValueError('its "tools" are not a list')
    functions = [_with_lower_keys(tool, "a tool").get("function", tool) for tool in tools]
    if not all(isinstance(spec, dict) and spec.get("name") for spec in functions):
        raise ValueError("a tool has no name")
    return [{"type": "function", "function": spec} for spec in functions]


def chat_of(entry: object) -> Chat | None:
    """Return the chat in one entry of a dataset, or None if nobody asks anything in it.

    Many of ShareGPT's entries are of that kind. A malformed entry raises ValueError.
    """
    fields = {"messages": entry} if isinstance(entry, list) else _with_lower_keys(entry, "it")
    if isinstance(fields.get("body"), dict):  # OpenAI's batch files wrap each request so.
        fields = _with_lower_keys(fields["body"], "its body")
    listed = next((fields[key] for key in _MESSAGE_KEYS if key in fields), None)
    if not isinstance(listed, list):
        raise ValueError('it has no list under "messages" or "conversations"')
    messages = []
    unanswered: list[str] = []
    if system := _content(fields.get("system")):
        messages.append({"role": "system", "content": system})
    for number, raw_message in enumerate(listed, 1):
        try:
            message = _message(raw_message, number, unanswered)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
        # Many templates want the user to begin, and the speakers to take turns.
        last = messages[-1] if messages else {}
        has_begun = len(messages) > 1 or last.get("role") == "user"
        if message["role"] == last.get("role") != "tool" and "tool_calls" not in last:
            last |= message | {"content": f"{last['content']}\n\n{message['content']}".strip()}
        elif has_begun or message["role"] in ("system", "user"):
            messages.append(message)
    chat = Chat(messages, _tools(fields))
    return chat.first(turns[-1]) if (turns := chat.turns) else None
