"""Files of conversations, as people have them."""

import json
import tracemalloc
from pathlib import Path

import pytest

from benchlock.base.errors import BadInputError
from benchlock.manifest import datasets
from benchlock.manifest.conversation import Chat, chat_of
from benchlock.manifest.datasets import conversations_in

SAID = [
    ("user", "Grüß dich"),
    ("assistant", "Hello"),
    ("user", "Why?\nTell me."),
    ("assistant", ""),
]
OPENAI = {"messages": [{"role": role, "content": text} for role, text in SAID]}
NAMES = {"user": "human", "assistant": "gpt"}
SHAREGPT = {
    "id": "x",
    "conversations": [{"from": NAMES[role], "value": text} for role, text in SAID],
}
LINE = json.dumps(OPENAI, ensure_ascii=False)


def read(content, most=8):
    path = Path(f"{len(list(Path().iterdir()))}.jsonl").absolute()
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(map(Chat.loads, conversations_in(path, most)))


@pytest.fixture(params=[7, 1 << 20], ids=["small blocks", "one block"])
def _any_block(request, monkeypatch):
    monkeypatch.setattr(datasets, "_BLOCK", request.param)


@pytest.mark.usefixtures("_any_block")
@pytest.mark.parametrize(
    "content",
    [
        f"{LINE}\n{LINE}",
        f"\ufeff{LINE}\r\n\r\n\ufeff{LINE}\r\n",
        f"{json.dumps(SHAREGPT)}\n" * 2,
        f"{json.dumps(OPENAI['messages'])}\n" * 2,
        f"{json.dumps({'custom_id': '1', 'body': OPENAI})}\n" * 2,
        json.dumps([SHAREGPT, {"conversations": []}, OPENAI]),
        "\ufeff" + json.dumps([SHAREGPT] * 2, indent=2).replace("\n", "\r\n"),
    ],
)
def test_each_form_gives_the_same_conversations(content):
    assert read(content) == [Chat(OPENAI["messages"][:3], [])] * 2


@pytest.mark.usefixtures("_any_block")
@pytest.mark.parametrize(
    ("content", "said"),
    [
        (f"{LINE}\n\n{LINE[:-1]}\n{LINE}", "line 3: not valid JSON"),
        (f'{LINE}\n{{"prompt": "a"}}', 'line 2: it has no list under "messages"'),
        (f"{LINE}\n{LINE.replace('assistant', 'robot')}", 'line 2: message 2: its role is "robot"'),
        (f"[\n{LINE},\n{LINE.replace(':', '', 1)}]", "line 3: not valid JSON"),
        (f"[\n{LINE},\n\n3]", "line 4: conversation 2: it is not a JSON object"),
        (f"[\n{LINE},\n{LINE[:30]}", "line 3: not valid JSON"),
        (f"[{LINE}]\n[{LINE}]", "more follows the end of the list"),
        (f'{{"messages": []}}\n{LINE}'.encode("cp1252"), "line 2: this is not UTF-8"),
        (LINE.encode("utf-16"), "line 1: this is not UTF-8"),
        ('[{"role": "user", "content": [{"type": "image_url"}]}]', "only text can be sent"),
        ("\n", "holds no conversation"),
    ],
)
def test_a_bad_line_is_named_by_its_number(content, said):
    with pytest.raises(BadInputError, match=said):
        read(content, most=1)


def test_sharegpts_oddities_become_turns_that_a_template_takes():
    said = [
        ("gpt", "the end of an earlier part"),
        ("human", "one"),
        ("human", "two"),
        ("function_call", '{"name": "f", "arguments": {"a": 1}}'),
        ("observation", "result"),
        ("gpt", "answer"),
    ]
    listed = [{"from": who, "value": text} for who, text in said]
    chat = chat_of({"conversations": listed, "system": "Be brief.", "tools": '[{"name": "f"}]'})
    system, user, call, result = chat.messages
    assert (system["content"], user["content"], chat.turns) == ("Be brief.", "one\n\ntwo", [2, 4])
    assert result["tool_call_id"] == call["tool_calls"][0]["id"]
    assert chat.tools == [{"type": "function", "function": {"name": "f"}}]
    assert chat_of(json.loads(chat.dumps())) == chat


@pytest.mark.parametrize("frame", ["{}\n", "[{}]"])
def test_a_large_file_is_sampled_evenly_in_little_memory(frame, monkeypatch):
    monkeypatch.setattr(datasets, "_BLOCK", 1 << 14)
    entries = (json.dumps([{"role": "user", "content": f"{n} {'a' * 4000}"}]) for n in range(1000))
    Path("large").write_text(frame.format(("\n" if "\n" in frame else ",").join(entries)))
    tracemalloc.start()
    drawn = conversations_in(Path("large").absolute(), 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("large").stat().st_size / 10
    numbers = [int(Chat.loads(text).messages[0]["content"].split()[0]) for text in drawn]
    assert numbers == sorted(set(numbers))
    assert 5 <= sum(number < 500 for number in numbers) <= 15
