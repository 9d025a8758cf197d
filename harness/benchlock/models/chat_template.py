"""The prompt that llama-server makes of one message, for Ollama, which cannot read Jinja."""

import io
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import requests
import urllib3

from benchlock.cache import cache
from benchlock.models import download, gguf_header
from benchlock.models.origin import Origin, Piece
from benchlock.models.shape import usually_adds_bos
from benchlock.records.weights import ChatFormat

# What llama-server falls back on: common_chat_templates_init in its common/chat.cpp.
_CHATML_ORDERS = ("start user", "start system", "system user", "user assistant", "assistant user")
CHATML = ChatFormat(
    before="<|im_start|>user\n",
    after="<|im_end|>\n<|im_start|>assistant\n",
    joints={
        f"{last} {role}": ("" if last == "start" else "<|im_end|>\n") + f"<|im_start|>{role}\n"
        for last, role in map(str.split, _CHATML_ORDERS)
    },
)
_SANDBOX = Path(__file__).with_name("chat_sandbox.py")
_TOKENIZER_CONFIG = "tokenizer_config.json"


class TemplateError(Exception):
    """The template makes no prompt. The message says why."""


def _of_gguf(stream: IO[bytes]) -> dict[str, Any]:
    header = gguf_header.metadata(stream)
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in header.items()}
    tokens: dict[object, str] = dict(enumerate(own.get("tokens", ())))
    usual_ids = (1, 2) if own.get("model") == "llama" else (None, None)
    return {
        "source": header.get("tokenizer.chat_template"),
        "bos": tokens.get(own.get("bos_token_id", usual_ids[0]), ""),
        "eos": tokens.get(own.get("eos_token_id", usual_ids[1]), ""),
        "adds_bos": own.get("add_bos_token", usually_adds_bos(own.get("model"), own.get("pre"))),
        "adds_eos": own.get("add_eos_token", False),
    }


def _rendered(
    source: object, bos: str = "", eos: str = "", adds_bos: bool = False, adds_eos: bool = False
) -> ChatFormat:
    if not isinstance(source, str) or source in ("", "chatml"):
        return CHATML
    asked = json.dumps({"source": source, "tokens": {"bos_token": bos, "eos_token": eos}})
    command = [sys.executable, "-P", str(_SANDBOX)]
    done = subprocess.run(command, input=asked.encode(), capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise TemplateError("".join(filter(str.isprintable, said)) or "it does not end")
    made = json.loads(done.stdout.decode())
    # The tokenizer adds these again.
    return ChatFormat(
        before=made["before"].removeprefix(bos if adds_bos else ""),
        after=made["after"].removesuffix(eos if adds_eos else ""),
        trims=made["trims"],
        joints={
            pair: text.removeprefix(bos if adds_bos and pair.startswith("start") else "")
            for pair, text in made["joints"].items()
        },
    )


def format_of(gguf: Path) -> ChatFormat | None:
    """Null where its template makes no prompt."""
    try:
        with gguf.open("rb") as file:
            return _rendered(**_of_gguf(file))
    except (TemplateError, ValueError, TypeError):
        return None


@contextmanager
def _start_of(piece: Piece) -> Iterator[IO[bytes]]:
    if not piece.url or download.is_whole(piece.path, piece.size):
        with piece.path.open("rb") as file:
            yield file
        return
    wanted = {"Accept-Encoding": "identity", "Range": f"bytes=0-{gguf_header.MOST_BYTES - 1}"}
    with requests.get(
        piece.url, headers={**piece.headers, **wanted}, stream=True, timeout=download.TIMEOUT_S
    ) as answer:
        answer.raise_for_status()
        answer.raw.auto_close = False
        yield io.BufferedReader(answer.raw)


def _template_in(piece: Piece) -> str:
    with _start_of(piece) as stream:
        if piece.name != _TOKENIZER_CONFIG:
            return json.dumps(_of_gguf(stream))
        config = dict(json.loads(stream.read(gguf_header.MOST_BYTES)))
        return json.dumps({"source": config.get("chat_template")})


def flaw(origin: Origin) -> str | None:
    """Why its template makes no prompt, found without the weights being downloaded."""
    configs = (piece for piece in origin.pieces if piece.name == _TOKENIZER_CONFIG)
    if not (piece := next(configs, None) if origin.is_safetensors else origin.pieces[0]):
        return None
    try:
        if piece.url and piece.sha256:
            found = cache.remembered("templates", piece.sha256, lambda: _template_in(piece))
        else:
            found = _template_in(piece)
        _rendered(**json.loads(found))
    except TemplateError as error:
        return str(error)
    except (OSError, ValueError, TypeError, urllib3.exceptions.HTTPError):
        pass  # a file that is damaged or out of reach gets its error when it is fetched
    return None
