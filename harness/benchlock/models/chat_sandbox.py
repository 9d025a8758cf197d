"""A script that renders one chat template, which is untrusted code, in a process of its own.

Jinja's sandbox keeps it from Python's objects, but bounds neither its time nor its memory.
The variables are those of common_chat_template_direct_apply_impl in llama.cpp's common/chat.cpp.
"""

import itertools
import json
import re
import resource
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_MEMORY = 2**30
_MAX_CHARACTERS = 100_000
_CPU_S = 5
_MARK = "@prompt@"
_PADDED = f" {_MARK}\n"
# transformers puts this tag round the assistant's words. It prints nothing itself.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _text_round_messages(template: jinja2.Template, as_parts: bool) -> dict[str, Any]:
    """Render marked messages, and return the text that the template puts round them."""

    def render(text: str, roles: Sequence[str] = ("user",)) -> str:
        content = [{"type": "text", "text": text}] if as_parts else text
        return template.render(messages=[{"role": role, "content": content} for role in roles])

    plain = render(_MARK)
    padded = render(_PADDED)
    if len(plain) > _MAX_CHARACTERS:
        _refuse(f"it makes {len(plain)} characters of one word")
    if plain.count(_MARK) != 1 or padded not in (plain, plain.replace(_MARK, _PADDED)):
        _refuse("it does not hold the user's message once and as it is")
    before, _, after = plain.partition(_MARK)
    joints = {"start user": before}
    for roles in (("system", "user"), ("user", "assistant", "user")):
        with suppress(jinja2.TemplateError, TypeError):
            *between, end = render(_MARK, roles).split(_MARK)
            if len(between) == len(roles) and end == after and sum(map(len, between)) < 10_000:
                pairs = map(" ".join, itertools.pairwise(("start", *roles)))
                joints |= dict(zip(pairs, between, strict=True))
    return {"before": before, "after": after, "trims": padded == plain, "joints": joints}


def _format(source: str, tokens: dict[str, str]) -> dict[str, Any]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own tojson would escape the text for HTML.
    environment.filters["tojson"] = lambda value, **how: json.dumps(
        value, **{"ensure_ascii": False} | how
    )
    variables = {
        "add_generation_prompt": True,
        "enable_thinking": False,
        "raise_exception": _refuse,
        "strftime_now": lambda pattern: time.strftime(pattern),  # noqa: PLW0108
        "datetime": time.strftime("%b %d %Y"),
        "date_string": time.strftime("%d %b %Y"),
    }
    source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    template = environment.from_string(source, variables | tokens)
    try:
        return _text_round_messages(template, as_parts=False)
    except (jinja2.TemplateError, TypeError):
        return _text_round_messages(template, as_parts=True)


if __name__ == "__main__":
    for kind, limit in ((resource.RLIMIT_AS, _MAX_MEMORY), (resource.RLIMIT_CPU, _CPU_S)):
        if not 0 <= resource.getrlimit(kind)[1] < limit:
            resource.setrlimit(kind, (limit, limit))
    try:
        json.dump(_format(**json.load(sys.stdin)), sys.stdout)
    except Exception as error:  # noqa: BLE001 (a template can raise anything)
        sys.exit(" ".join((str(error) or type(error).__name__).split())[:200])
