"""A manifest's engine table, with the headers and fields that it adds to requests."""

import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from benchlock.base.errors import nearest
from benchlock.base.validation import Text, Typed
from benchlock.manifest import placeholders
from benchlock.manifest.engine_kinds import KINDS, EngineKind
from benchlock.manifest.withheld import MARK

if TYPE_CHECKING:
    Kind = str
else:
    Kind = Literal[*KINDS]

Variable = Annotated[str, Field(pattern=r"^\w+$")]
Figure = Literal[
    "prompt_tokens",
    "output_tokens",
    "prefill_tok_s",
    "prefill_ms",
    "prefill_s",
    "decode_tok_s",
    "decode_ms",
    "decode_s",
    "load_ms",
    "load_s",
    "text",
]
FIGURES: tuple[str, ...] = get_args(Figure)
Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Words = Annotated[list[Word], Field(min_length=1)]

_TRACE_FILES = [
    "*trace*",
    "*profile*",
    "*.prof*",
    "*.nsys-rep",
    "*.ncu-rep",
    "perf.data",
    "gmon.out",
]
_ONLY_WHEN_STARTED = ("path", "cwd", "build", "env", "collect")
# These fields of a request say what is measured, so the manifest's own keys must set them.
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


def _variable_of(value: object) -> str | None:
    """Return the variable that a value refers to, or None if it is a plain value."""
    if isinstance(value, Secret):
        return value.env
    return str(value["env"]) if isinstance(value, dict) and value.keys() == {"env"} else None


def resolved(values: Mapping[str, Any], secrets: Mapping[str, str]) -> dict[str, Any]:
    """Return the headers or fields with each variable's value in place of its reference."""
    return {
        name: secrets[variable] if (variable := _variable_of(value)) else value
        for name, value in values.items()
    }


def merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request's body with the extra fields, merging tables such as Ollama's `options`."""
    merged_body = dict(body)
    for name, value in extra.items():
        are_tables = isinstance(value, dict) and isinstance(body.get(name), dict)
        merged_body[name] = merged(body[name], value) if are_tables else value
    return merged_body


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
            raise ValueError(f'"{name}" is not a valid header name. Write one such as X-Team')
        if name.lower() in _CLIENT_HEADERS:
            raise ValueError(f'"{name}" is set by the client. Remove it')
        if isinstance(value, str) and not re.fullmatch(r"[ -~]*", value):
            raise ValueError(f'"{name}" is not one line of ASCII. Change its value')
    return headers


ExtraBody = Annotated[dict[str, JsonValue], AfterValidator(_checked_body)]
Headers = Annotated[dict[str, str | Secret], AfterValidator(_checked_headers)]


@lru_cache
def _server_location(url: str) -> Literal["loopback", "remote"]:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return "loopback" if host == "localhost" else "remote"
    return "loopback" if address.is_loopback or address.is_unspecified else "remote"


class Engine(Typed):
    """One `[engines.NAME]` table: which engine to measure, and how to start or reach it."""

    kind: Kind
    source: Text | None = None
    """Where the engine comes from, spelled as for `--engine`. A `path` or a `url` overrides it."""
    path: Text | None = None
    """The program or folder of your own build of the engine. It runs outside any container."""
    cwd: Text | None = None
    """The folder in which the engine and its build run."""
    build: Words | None = None
    """A command that runs once before anything is timed."""
    env: dict[Variable, Word] = Field(default_factory=dict)
    """The engine's environment variables."""
    collect: list[Text] = Field(default=_TRACE_FILES)
    """Patterns of the trace and profile files that the engine writes in its `cwd`."""
    url: Text | None = None
    """The address of an external server, or of the one that `command` starts."""
    api_key_env: Variable | None = None
    """The name of the variable that holds the server's key."""
    headers: Headers = Field(default_factory=dict)
    """Headers for every request. { env = "NAME" } takes a value from that variable."""
    extra_body: ExtraBody = Field(default_factory=dict)
    """Fields that are added to every request for text."""
    command: Words | None = None
    """A program and its arguments, with placeholders such as {model}. No shell reads it."""
    health: Annotated[str, Field(pattern=r"^/[!-~]*$")] | None = None
    """A route that answers 200 once the server is ready."""
    patterns: list[Text] = Field(default_factory=list)
    """Regular expressions whose groups are named after figures."""
    json_: dict[Figure, Text] = Field(default_factory=dict, alias="json")
    """The dotted path of each figure in the JSON that the command prints."""
    streams: bool = False
    """Whether the command's stdout is the generated text alone, written as it is made."""

    @property
    def external(self) -> Literal["loopback", "remote"] | None:
        """Where the external server is, or None if benchlock starts the engine."""
        return _server_location(self.url) if self.url and not self.command else None

    @property
    def is_supplied(self) -> bool:
        """True if benchlock supplies the engine, from its pins or from the table's `source`."""
        return not (self.path or self.url or self.command)

    @property
    def capabilities(self) -> EngineKind:
        return KINDS[self.kind]

    def without_own_build(self) -> Self:
        """Return the engine without the keys that say where its programs come from."""
        return self.model_copy(update=dict.fromkeys(("source", "path", "build", "cwd")))

    def times_itself(self, workload: str) -> bool:
        return workload in self.capabilities.times_itself and not self.url

    @property
    def placeholders(self) -> set[str]:
        return placeholders.used([*(self.command or ()), *self.env.values()])

    @property
    def variables(self) -> dict[str, str]:
        """The variables that hold this engine's secrets, by the key that names each."""
        by_key = {"api_key_env": self.api_key_env}
        for key, table in (("headers", self.headers), ("extra_body", self.extra_body)):
            by_key |= {f"{key}.{name}": _variable_of(value) for name, value in table.items()}
        return {key: variable for key, variable in by_key.items() if variable}

    @field_validator("url")
    @classmethod
    def checked_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        is_plain = re.fullmatch(r"[!-~]+", url) and parts.port != 0
        if parts.scheme not in ("http", "https") or not parts.hostname or not is_plain:
            raise ValueError("this is not an http or https URL. Write it as http://HOST:PORT/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError('a URL may not hold a user, key or query. Use "api_key_env" for a key')
        return url

    @field_validator("patterns")
    @classmethod
    def _name_figures(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                names = re.compile(pattern).groupindex
            except re.error as error:
                raise ValueError(f"{pattern} is not a valid pattern: {error}. Fix it") from None
            if not names:
                raise ValueError(f"{pattern} names no figure. Add a group: (?P<decode_ms>[0-9.]+)")
            if name := min(names.keys() - set(FIGURES), default=None):
                raise ValueError(f'unknown figure "{name}". {nearest(name, FIGURES)}')
        return patterns

    @model_validator(mode="after")
    def _has_keys_that_go_together(self) -> Self:
        set_keys = self.model_dump(exclude_defaults=True)
        for key in set_keys:
            kinds = [name for name, kind in KINDS.items() if key in kind.keys]
            if kinds and self.kind not in kinds:
                raise ValueError(f'"{key}" is for the kind {" or ".join(kinds)}. Remove it')
        for key in _ONLY_WHEN_STARTED:
            if key in set_keys and self.external:
                raise ValueError(f'"{key}" has no effect on an external server. Remove it')
        if self.kind == "command" and not self.command:
            raise ValueError('"command" is missing. Add the program and its arguments, as a list')
        # In a stored manifest, {port} may be in a word that is withheld.
        takes_port = "port" in self.placeholders or any(map(MARK.search, self.command or ()))
        if self.kind == "openai" and not (self.url or takes_port):
            raise ValueError('set "url", or a "command" that takes {port}')
        for key in ("api_key_env", "headers"):
            if key in set_keys and not (self.url or self.command):
                raise ValueError(f'"{key}" goes with "url" or "command". Remove it')
        if self.is_supplied and (self.build or self.cwd):
            raise ValueError('"build" and "cwd" are for your own build. Name it in "path"')
        for pattern in self.collect:
            if pattern.startswith("/") or ".." in pattern.split("/"):
                raise ValueError(f'collect: {pattern} leaves the engine\'s folder. Set "cwd"')
        if name := min(self.placeholders - set(placeholders.NAMES), default=None):
            hint = nearest(name, placeholders.NAMES)
            raise ValueError(f'unknown placeholder "{name}"; double braces keep it as text. {hint}')
        return self
