"""Ollama's chats with a bare GGUF, whose Jinja template it cannot read."""

import json
import re
from http import HTTPStatus
from pathlib import Path

import gguf
import pytest

from benchlock.engines.client.endpoint import Endpoint
from benchlock.engines.service import Service, free_port
from benchlock.models import chat_template, gguf_header, origin
from generated import write_model
from standins import servers
from support import run, run_in, write_manifest

# Ollama takes a template for one of its own if under 100 edits part them. Like Qwen2.5's, this one
# is far from all by its system message and its branch for tools.
UNKNOWN_TO_OLLAMA = """{{- bos_token }}
{%- set talk = namespace(rules='You are a patient guide. Say "{{ so }}" where you are unsure.') %}
{%- if messages[0].role == 'system' %}{% set talk.rules = messages[0].content %}{% endif %}
{{- '[rules]\\n' + talk.rules }}
{%- if tools %}
    {{- '\\nThese functions are at hand. To call one, give its name and arguments as JSON:' }}
    {%- for tool in tools %}{{ '\\n' ~ tool | tojson }}{% endfor %}
{%- endif %}
{{- eos_token }}
{%- for turn in messages if turn.role != 'system' %}
    {{- '[' + turn.role + ']\\n' + turn.content | trim + eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '[assistant]\\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}{{ '[no thoughts]' }}{% endif %}
{%- endif %}"""
REFUSES = "{{ raise_exception('a system message must come first') }}"


@pytest.fixture
def with_template(monkeypatch):
    def write(template, name="model.gguf"):
        class Writer(gguf.GGUFWriter):
            def __init__(self, *words, **options):
                super().__init__(*words, **options)
                self.add_chat_template(template)

        with monkeypatch.context() as patch:
            patch.setattr(gguf, "GGUFWriter", Writer)
            return write_model(Path(name).absolute())

    return write


@pytest.mark.slow
@pytest.mark.parametrize("template", [UNKNOWN_TO_OLLAMA, ""], ids=["unknown", "none"])
def test_real_ollama_chats_with_the_prompt_that_llama_server_makes(
    with_template, real_llama, tmp_path, template
):
    weights, port = with_template(template), free_port()
    once = {"threads": 1, "launches": 1, "repeats": 1, "warmup": 0, "probe": False}
    # With one stream, a prefill as quick as this toy's can pass for a cache hit.
    streams = {"workload": "serve", "concurrency": 2, "requests": 2}
    result, _ = run_in(
        tmp_path,
        {"chat": True, "prompt": "own", "output_tokens": 2} | streams | once,
        models={"m": {"path": "model.gguf"}},
        engines={"e": {"kind": "ollama"}},
        prompts={"own": {"text": "Go on."}},
        words=["--runtime", "native", "--hardware", "cpu"],
        code=0,
    )
    [cell], chat = result.cells, result.models["m"].chat
    assert (cell.status, cell.launches[0].evidence.request["prompt"]) == ("ok", chat.prompt(""))

    llama = Endpoint(f"http://127.0.0.1:{port}", 60)
    command = [f"{real_llama['path']}/llama-server", "-m", str(weights), "--port", str(port)]
    service = Service([*command, "-t", "1", "--reasoning", "off"], llama, "/health", tmp_path, {})
    try:
        service.start()
        theirs = llama.call("/apply-template", {"messages": [{"role": "user", "content": " hi "}]})
        start = llama.call("/tokenize", {"content": chat.before, "add_special": True})
    finally:
        service.stop()
    assert chat.prompt(" hi ") == theirs["prompt"]
    assert cell.samples[0].fixed_tokens == len(start["tokens"])


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{{ bos_token }}<{{ messages[0].content }}>{{ eos_token }}", "< hi\n></s>"),
        ("<{{ messages[0].content | trim }}>", "<hi>"),
        ("{% for part in messages[0].content %}<{{ part.text }}>{% endfor %}", "< hi\n>"),
        (
            "{% generation %}{{ '<é' | tojson }}{% endgeneration %}{{ messages[0].content }}",
            '"<é" hi\n',
        ),
    ],
)
def test_a_template_gives_its_prompt_less_the_bos_that_the_tokenizer_adds(
    with_template, template, prompt
):
    assert chat_template.format_of(with_template(template)).prompt(" hi\n") == prompt


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "words"),
    [
        (REFUSES, "a system message must come first"),
        ("{% if %}", "Expected an expression"),
        ("nothing of the message", "once and as it is"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% include 'model.gguf' %}", "no loader"),
        ("{{ messages[0].content * 10**9 }}", "MemoryError"),
        ("{{ 'a' * 10**6 }}{{ messages[0].content }}", "characters of one word"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "not end",
        ),
    ],
)
def test_a_template_that_makes_no_prompt_says_why(with_template, template, words):
    assert words in chat_template.flaw(origin.weights_at(with_template(template), False))


def test_the_template_of_safetensors_is_tried_before_they_are_converted(tmp_path):
    for name in ("model.safetensors", "config.json"):
        (tmp_path / name).write_text("{}")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": REFUSES}))
    assert "must come first" in chat_template.flaw(origin.weights_at(tmp_path, False))


class Ranges(servers.HubHandler):
    def send_file(self, name, data):
        self.server.downloads.append(self.headers["Range"])
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.answer(data[first : last + 1], HTTPStatus.PARTIAL_CONTENT)


@pytest.mark.slow
def test_a_chat_that_cannot_run_is_skipped_before_the_download(with_template, empty_cache):
    with servers.running(servers.Hub()) as hub:
        hub.RequestHandlerClass = Ranges
        hub.commit({"x.gguf": with_template(REFUSES).read_bytes()})
        name = write_manifest(
            {"workload": "generate", "chat": True},
            model={"hub": "owner/model"},
            engine={"kind": "ollama"},
        )
        words = ["run", name, "--runtime", "native", "--hardware", "cpu", "--json", "--out"]
        for folder in ("first", "second"):
            done = run(*words, folder, code=1, env={"HF_ENDPOINT": hub.url})
            [cell] = json.loads(done.stdout)["cells"]
            assert (cell["status"], "must come first" in cell["reason"]) == ("skipped", True)
    assert hub.downloads == [f"bytes=0-{gguf_header.MAX_HEADER_BYTES - 1}"]
    assert "Downloading" not in done.stderr
