"""A conversation: OpenAI's messages, made from them or from ShareGPT's."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

Message = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
    "function_call": "assistant",
}
_LISTS = ("messages", "conversations", "conversation")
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
        """As one text, since TOML has no null. The keys keep their order, as a template's does."""
        return json.dumps(vars(self), separators=(",", ":"))

    @property
    def turns(self) -> list[int]:
        """How many messages each request holds. One is sent wherever the assistant is to speak."""
        roles = [*(each["role"] for each in self.messages), "assistant"]
        asks = ("user", "tool")
        return [n for n in range(1, len(roles)) if roles[n] == "assistant" and roles[n - 1] in asks]

    def first(self, messages: int) -> "Chat":
        return Chat(self.messages[:messages], self.tools)

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(
            each["role"] == "tool" or "tool_calls" in each for each in self.messages
        )

    def texts(self) -> Iterator[str]:
        """All that a chat template may print."""
        yield from map(json.dumps, self.tools)
        for message in self.messages:
            yield message["content"]
            yield from (call["function"]["arguments"] for call in message.get("tool_calls", ()))


def _lowered(entry: object, what: str) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError(f"{what} is no JSON object")
    return {key.strip().lower(): value for key, value in entry.items()}


def _content(given: object) -> str:
    match given:
        case None:
            return ""
        case str():
            return given
        case list():
            return "".join(map(_content, given))
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise ValueError(f'it has a part of the type "{kind[:40]}", and only text can be sent')
        case {"text": str(text)}:
            return text
    raise ValueError("its content is no text")


def _decoded(given: object, what: str) -> Any:
    try:
        return json.loads(given or "{}") if isinstance(given, str) else given
    except ValueError:
        raise ValueError(f"{what} are not valid JSON") from None


def _call(given: object, number: int) -> Message:
    call = _lowered(given, "a tool call")
    function = _lowered(call.get("function", call), "a tool call's function")
    arguments = _decoded(function.get("arguments") or {}, "a tool call's arguments")
    if not isinstance(name := function.get("name"), str) or not isinstance(arguments, dict):
        raise ValueError("a tool call needs a name, and arguments that are an object")
    return {
        # Mistral's templates take nine letters and digits.
        "id": str(call.get("id") or f"call{number:05}"),
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
    }


def _message(given: object, number: int, unanswered: list[str]) -> Message:
    fields = _lowered(given, "it")
    speaker = str(fields.get("role", fields.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(f'its role is "{speaker[:40]}", not system, user, assistant or tool')
    if not fields.keys() & {"content", "value", "text", "tool_calls", "function_call"}:
        raise ValueError('it has no "content"')
    said = next((fields[key] for key in ("content", "value", "text") if key in fields), None)
    calls = fields.get("tool_calls") or fields.get("function_call") or []
    if speaker == "function_call":
        said, calls = None, _decoded(said, "its function calls")
    message: Message = {"role": _ROLES[speaker], "content": _content(said).replace("\r\n", "\n")}
    if calls:
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(each, 100 * number + n) for n, each in enumerate(listed)]
        unanswered[:] = [call["id"] for call in message["tool_calls"]]
    if message["role"] == "tool":
        due = unanswered.pop(0) if unanswered else f"call{100 * number:05}"
        message["tool_call_id"] = str(fields.get("tool_call_id") or due)
    return message


def _tools(fields: dict[str, Any]) -> list[Message]:
    given = _decoded(fields.get("tools") or fields.get("functions") or [], "its tools")
    if not isinstance(given, list):
        raise ValueError('its "tools" are no list')
    functions = [_lowered(each, "a tool").get("function", each) for each in given]
    if not all(isinstance(each, dict) and each.get("name") for each in functions):
        raise ValueError("a tool has no name")
    return [{"type": "function", "function": each} for each in functions]


def chat_of(entry: object) -> Chat | None:
    """Null where nobody asks anything, as in many of ShareGPT's. Raises ValueError."""
    fields = {"messages": entry} if isinstance(entry, list) else _lowered(entry, "it")
    if isinstance(fields.get("body"), dict):  # a line of OpenAI's batch files
        fields = _lowered(fields["body"], "its body")
    listed = next((fields[key] for key in _LISTS if key in fields), None)
    if not isinstance(listed, list):
        raise ValueError('it has no list under "messages" or "conversations"')
    messages, unanswered = [], list[str]()
    if system := _content(fields.get("system")):
        messages.append({"role": "system", "content": system})
    for number, given in enumerate(listed, 1):
        try:
            message = _message(given, number, unanswered)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
        last = messages[-1] if messages else {"role": "system"}
        # Many templates want the user to begin, and the speakers to take turns.
        if message["role"] == last["role"] != "tool" and messages and "tool_calls" not in last:
            last |= message | {"content": f"{last['content']}\n\n{message['content']}".strip()}
        elif message["role"] in ("system", "user") or messages[1:] or last["role"] != "system":
            messages.append(message)
    chat = Chat(messages, _tools(fields))
    return chat.first(turns[-1]) if (turns := chat.turns) else None
