"""The fields and headers that a manifest adds to an engine's requests."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, JsonValue

from benchlock.base.pydantic_models import Typed

Variable = Annotated[str, Field(pattern=r"^\w+$")]
# The fields that say what is measured, and the manifest's key for each.
_CELL_FIELDS = {
    "model": 'the model\'s "served_as"',
    **dict.fromkeys(("prompt", "messages"), '"prompt"'),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "n_predict"), '"output_tokens"'),
    "options.num_predict": '"output_tokens"',
    "options.num_ctx": '"context"',
    "options.num_gpu": '"gpu_layers"',
    "options.num_thread": '"threads"',
    "options.num_batch": '"ubatch"',
    "ignore_eos": '"ignore_eos" in a benchmark',
    "n": '"concurrency"',
}
_CLIENT_HEADERS = ("content-length", "transfer-encoding", "connection", "accept-encoding")


class Secret(Typed):
    """A reference to an environment variable, in place of a header's or a field's value."""

    env: Variable
    """The name of the variable that holds the value, which is never stored."""


def variable_of(value: object) -> str | None:
    """Return the variable that a value refers to, or None if it is a plain value."""
    if isinstance(value, Secret):
        return value.env
    return str(value["env"]) if isinstance(value, dict) and value.keys() == {"env"} else None


def resolved(values: Mapping[str, Any], secrets: Mapping[str, str]) -> dict[str, Any]:
    """Return the headers or fields with each variable's value in place of its reference."""
    return {
        name: secrets[variable] if (variable := variable_of(value)) else value
        for name, value in values.items()
    }


def merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request's body with the extra fields, merging tables such as Ollama's `options`."""
    whole = dict(body)
    for name, value in extra.items():
        are_tables = isinstance(value, dict) and isinstance(body.get(name), dict)
        whole[name] = merged(body[name], value) if are_tables else value
    return whole


def _checked_body(body: dict[str, JsonValue]) -> dict[str, JsonValue]:
    options = body.get("options")
    inner = [f"options.{name}" for name in options] if isinstance(options, dict) else []
    for name in (*body, *inner):
        if name in _CELL_FIELDS:
            raise ValueError(f'"{name}" says what is measured. Set {_CELL_FIELDS[name]} instead')
    return body


def _checked_headers(headers: dict[str, str | Secret]) -> dict[str, str | Secret]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError(f'"{name}" is no name of a header. Write one such as X-Team')
        if name.lower() in _CLIENT_HEADERS:
            raise ValueError(f'"{name}" is set by the client. Remove it')
        if isinstance(value, str) and not re.fullmatch(r"[ -~]*", value):
            raise ValueError(f'"{name}" is not one line of ASCII. Change its value')
    return headers


ExtraBody = Annotated[dict[str, JsonValue], AfterValidator(_checked_body)]
Headers = Annotated[dict[str, str | Secret], AfterValidator(_checked_headers)]
