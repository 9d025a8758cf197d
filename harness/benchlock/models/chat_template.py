"""Chat templates, which benchlock renders as llama-server would, since Ollama 0.24 cannot."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchlock import cache
from benchlock.base.errors import BadInputError
from benchlock.base.files import sha256_of
from benchlock.models.download import UnreachableError
from benchlock.models.origin import Origin, Piece
from benchlock.models.shape import tokenizer_keys
from benchlock.records.weights import ChatFormat

# llama-server falls back on ChatML: see common_chat_templates_init in its common/chat.cpp.
_CHATML_ORDERS = ("start user", "start system", "system user", "user assistant", "assistant user")
_CHATML = ChatFormat(
    before="<|im_start|>user\n",
    after="<|im_end|>\n<|im_start|>assistant\n",
    joints={
        f"{last} {role}": ("" if last == "start" else "<|im_end|>\n") + f"<|im_start|>{role}\n"
        for last, role in map(str.split, _CHATML_ORDERS)
    },
)
_SANDBOX = Path(__file__).with_name("chat_sandbox.py")
_TOKENIZER_CONFIG = "tokenizer_config.json"


class _TemplateError(Exception):
    """The template makes no prompt. The message says why."""


def _template_in(piece: Piece) -> dict[str, Any]:
    """Read the arguments of `_render` from a GGUF or from a tokenizer's config."""
    if piece.name == _TOKENIZER_CONFIG:
        with piece.open() as file:
            return {"source": dict(json.load(file)).get("chat_template")}
    header = piece.gguf_header().metadata
    keys = tokenizer_keys(header)
    tokens: dict[object, str] = dict(enumerate(keys.get("tokens", ())))
    usual_ids = (1, 2) if keys.get("model") == "llama" else (None, None)
    return {
        "source": header.get("tokenizer.chat_template"),
        "bos": tokens.get(keys.get("bos_token_id", usual_ids[0]), ""),
        "eos": tokens.get(keys.get("eos_token_id", usual_ids[1]), ""),
        "adds_bos": keys["add_bos_token"],
        "adds_eos": keys.get("add_eos_token", False),
    }


def _render(
    source: object, bos: str = "", eos: str = "", adds_bos: bool = False, adds_eos: bool = False
) -> ChatFormat:
    if not isinstance(source, str) or source in ("", "chatml"):
        return _CHATML
    request = json.dumps({"source": source, "tokens": {"bos_token": bos, "eos_token": eos}})
    command = [sys.executable, "-P", str(_SANDBOX)]
    done = subprocess.run(command, input=request.encode(), capture_output=True, check=False)
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip()
        raise _TemplateError("".join(filter(str.isprintable, complaint)) or "it does not end")
    parts = json.loads(done.stdout.decode())
    # The tokenizer adds the BOS and EOS tokens itself, so they are taken off here.
    return ChatFormat(
        before=parts["before"].removeprefix(bos if adds_bos else ""),
        after=parts["after"].removesuffix(eos if adds_eos else ""),
        trims=parts["trims"],
        joints={
            pair: text.removeprefix(bos if adds_bos and pair.startswith("start") else "")
            for pair, text in parts["joints"].items()
        },
    )


def format_of(gguf: Path) -> ChatFormat | None:
    """Return the chat format of a GGUF, or None if its template makes no prompt."""
    try:
        return _render(**_template_in(Piece.local(gguf.name, gguf)))
    except (_TemplateError, ValueError, TypeError):
        return None


def flaw(origin: Origin) -> str | None:
    """Return why a model's template makes no prompt, if so, without downloading the weights."""
    configs = (piece for piece in origin.pieces if piece.name == _TOKENIZER_CONFIG)
    if not (piece := next(configs, None) if origin.is_safetensors else origin.pieces[0]):
        return None
    try:
        key = sha256_of(piece.identity)
        text = cache.remembered("templates", key, lambda: json.dumps(_template_in(piece)))
        _render(**json.loads(text))
    except _TemplateError as error:
        return str(error)
    except (OSError, ValueError, TypeError, BadInputError, UnreachableError):
        pass  # A file that is damaged or out of reach gets its error when it is fetched.
    return None
