"""Finding out what answers at a URL: its engine, its models, and the route that it takes."""

import logging
import os
import re
import shlex
import ssl
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urljoin, urlsplit

from benchlock.base.errors import BadInputError, MissingRequirementError, nearest
from benchlock.base.spelling import folded
from benchlock.base.validation import parse
from benchlock.engines.client import endpoint
from benchlock.engines.client.endpoint import LOADING, NO_SUCH_ROUTE, NOT_UNDERSTOOD, Answer
from benchlock.engines.client.server import TRIAL_PROMPT
from benchlock.manifest.engine import Engine, resolved
from benchlock.manifest.fleet import Served

log = logging.getLogger(__name__)
# Without a scheme, only a plain address is taken for a server, since llama3:8 is an Ollama name.
_BARE_ADDRESS = re.compile(r"(?i)(localhost|\d+(\.\d+){3}|\[[\da-f:]+]):\d+(/.*)?|[\w.:-]+/v1/?")
# People paste the address of whichever route they last used.
_ROUTE = re.compile(r"(/(chat/)?completions|/models|/api/(generate|chat|tags|version))?/*$")
# Each of these servers gives its own name as the owner of its models.
_BY_OWNER = {"llamacpp": "llama.cpp", "vllm": "vLLM", "sglang": "SGLang"}
_MOST_LISTED = 40


def is_url(word: str) -> bool:
    return "://" in word or bool(_BARE_ADDRESS.fullmatch(word) and not os.path.lexists(word))


def plain_url(word: str) -> str:
    """Return a server's URL as it was typed, with a scheme and without any one route."""
    url = word.strip().partition("#")[0]
    url = url if "://" in url else f"http://{url}"
    # The message must not repeat the URL, which may hold a password.
    parse(Engine, {"kind": "openai", "url": url}, "The server")
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}{_ROUTE.sub('', parts.path, count=1)}"


def key_variables(options: Sequence[str], urls: Sequence[str]) -> dict[str, str]:
    """Return the variable that holds each URL's key, given each `--api-key-env [HOST=]NAME`."""
    variables: dict[str, str] = {}
    for option in options:
        host, _, name = option.strip().rpartition("=")
        if not re.fullmatch(r"\w+", name) or not os.environ.get(name, "").strip():
            # The text is not repeated, since it may be the key itself.
            raise BadInputError(
                "--api-key-env names no variable that is set. Export the key in a variable, and "
                "pass that variable's name, without $."
            )
        place = (urlsplit(host).netloc or host).lower()
        meant = [url for url in urls if not place or _is_at(url, place)]
        addresses = dict.fromkeys(urlsplit(url).netloc for url in meant or urls)
        if not addresses:
            raise BadInputError("--api-key-env is for a server's URL, and this run has none.")
        if len(addresses) > 1 or not meant:
            spellings = " or ".join(f"--api-key-env {address}={name}" for address in addresses)
            raise BadInputError(
                f"A key is sent only to the server that it is for. Pass {spellings}."
            )
        variables |= dict.fromkeys(meant, name)
    return variables


def _is_at(url: str, host: str) -> bool:
    return host in (urlsplit(url).hostname, urlsplit(url).netloc.lower())


def _data(answer: Answer) -> dict[str, Any]:
    """Return the JSON object of a successful answer, which is empty for any other answer."""
    data = answer.parsed() if answer.status == HTTPStatus.OK else None
    return data if isinstance(data, dict) else {}


def _is_web_page(answer: Answer) -> bool:
    return answer.status == HTTPStatus.OK and answer.text.lstrip().startswith("<")


class _Client:
    """A client that asks one server about itself, with the key that is meant for that server."""

    def __init__(self, url: str, engine: Engine) -> None:
        self.url = url
        secrets = {name: os.environ.get(name, "").strip() for name in engine.variables.values()}
        key = secrets.get(engine.api_key_env or "")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._headers |= resolved(engine.headers, secrets)

    def ask(self, url: str, body: Mapping[str, Any] | None = None) -> Answer:
        return endpoint.fetch(url, self._headers, body, endpoint.ASK_S)

    def first_answer(self, url: str) -> Answer:
        """Return the server's first answer, after waiting for it to load its model."""
        deadline = time.monotonic() + endpoint.PATIENCE_S
        if (answer := self.ask(url)).status == LOADING:
            log.info("%s is not ready (HTTP 503), so benchlock waits for it.", self.url)
        while answer.status == LOADING and time.monotonic() < deadline:
            time.sleep(endpoint.RETRY_S)
            answer = self.ask(url)
        if isinstance(answer.failure, ssl.SSLError):
            raise MissingRequirementError(f"TLS failed at {self.url}. {endpoint.TLS_ADVICE}.")
        if answer.status in endpoint.NOT_READY:
            has_timed_out = isinstance(answer.failure, TimeoutError)
            silence = "it timed out" if has_timed_out else "the connection failed"
            cause = f"HTTP {answer.status}" if answer.status else silence
            raise MissingRequirementError(
                f"No server answers at {self.url} ({cause}). Start it, or correct the URL."
            )
        return answer

    def require_access(self, answer: Answer) -> None:
        """Raise an error if the server refused a request for its key, or pointed elsewhere."""
        if answer.location:
            location = urlsplit(urljoin(self.url, answer.location))
            target = location._replace(query="", fragment="").geturl()
            raise BadInputError(
                f"{self.url} redirects to {target[:200]}. benchlock follows no redirect, so that "
                "prompts and keys reach only the server that you name. If you mean that address, "
                "pass it."
            )
        if answer.status not in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return
        if self._headers:
            raise BadInputError(
                f"{self.url} refused the key that was sent (HTTP {answer.status}). Check the "
                "variable that --api-key-env names."
            )
        raise BadInputError(
            f"{self.url} wants a key (HTTP {answer.status}), and none was sent. Put the key in an "
            "environment variable, and pass --api-key-env NAME."
        )


@dataclass(frozen=True)
class Server:
    """An external server, and what it says of itself."""

    url: str
    """The URL under which its routes are."""
    kind: str
    product: str | None
    """The name of its engine, if that is one that benchlock recognizes."""
    models: Sequence[str]
    request_keys: Mapping[str, Any]
    """The keys of its engine table that say what each request carries, such as a key's variable."""
    client: _Client

    def model_named(self, wanted: str) -> str | None:
        """Return the server's own name for a model, given that or a shorter form of it."""
        if wanted in self.models or not self.models:
            return wanted
        spellings = (
            (name, (name, _short_name(name), name.removesuffix(":latest"))) for name in self.models
        )
        matches = [name for name, forms in spellings if folded(wanted) in map(folded, forms)]
        return matches[0] if len(matches) == 1 else None

    def only_model(self) -> str:
        if len(self.models) == 1:
            return self.models[0]
        if not self.models:
            advice = (
                "Run `ollama pull` there." if self.kind == "ollama" else "Name one with --model."
            )
            raise BadInputError(f"The server at {self.url} lists no model. {advice}")
        lines = [f"The server at {self.url} has {len(self.models)} models. Choose one or more:"]
        lines += [f"  --model {shlex.quote(name)}" for name in self.models[:_MOST_LISTED]]
        if unlisted := self.models[_MOST_LISTED:]:
            lines.append(f"  and {len(unlisted)} more")
        raise BadInputError("\n".join(lines))

    def needs_chat(self, model: str) -> bool:
        """Return whether only the chat route serves the model, by asking each for one token.

        Completions are preferred, since no template then adds to the length of the prompt.
        """
        if self.kind == "ollama":
            return False
        body = {"model": model, "max_tokens": 1, "stream": True}
        plain = self.client.ask(f"{self.url}/completions", body | {"prompt": TRIAL_PROMPT})
        self.client.require_access(plain)
        if plain.status not in (*NO_SUCH_ROUTE, *NOT_UNDERSTOOD) and not _is_web_page(plain):
            return False
        messages = [{"role": "user", "content": TRIAL_PROMPT}]
        chat = self.client.ask(f"{self.url}/chat/completions", body | {"messages": messages})
        self.client.require_access(chat)
        has_chat = chat.status not in NO_SUCH_ROUTE and not _is_web_page(chat)
        if not has_chat and plain.status not in NOT_UNDERSTOOD:
            raise BadInputError(
                f'{self.url} serves "{model}" at neither /completions (HTTP {plain.status}) nor '
                f"/chat/completions (HTTP {chat.status}). Check the URL and the model's name."
            )
        return has_chat


def recognize(url: str, request_keys: Mapping[str, Any], has_model: bool) -> Server:
    """Return the server at a URL. With `has_model`, it need not have a list of its models."""
    client = _Client(url, parse(Engine, {"kind": "openai", "url": url, **request_keys}, url))
    root = url.removesuffix("/v1")
    api = f"{root}/v1"
    answer = client.first_answer(f"{api}/models")
    # Some servers have their routes under another path, such as /v1beta/openai.
    if "data" not in _data(answer) and url != api and urlsplit(url).path:
        other = client.ask(f"{url}/models")
        if "data" in _data(other) or answer.status in NO_SUCH_ROUTE:
            api = url
            answer = other
    client.require_access(answer)
    entries = _objects(_data(answer).get("data"))
    models = [str(entry["id"]) for entry in entries if entry.get("id")]
    product = next(filter(None, (_BY_OWNER.get(str(e.get("owned_by"))) for e in entries)), None)
    if not product:
        root = root.removesuffix("/api")
        tags = _data(client.ask(f"{root}/api/tags"))
        # Other servers imitate some of Ollama's routes, but do not report its version.
        if "models" in tags and "version" in _data(client.ask(f"{root}/api/version")):
            names = [str(entry.get("name")) for entry in _objects(tags["models"])]
            return Server(root, "ollama", "Ollama", names, request_keys, client)
        if "default_generation_settings" in _data(client.ask(f"{root}/props")):
            product = "llama.cpp"
    if "data" not in _data(answer) and not has_model:
        if _is_web_page(answer) or _is_web_page(client.ask(url)):
            raise BadInputError(
                f"{url} serves a web page, and not an LLM's API. Name the address of the engine "
                "itself, such as http://localhost:8080 for llama-server or "
                "http://localhost:11434 for Ollama."
            )
        raise BadInputError(
            f"{api}/models gave no list of models (HTTP {answer.status}). Check the URL, or name "
            "the model with --model."
        )
    kind = "llama.cpp" if product == "llama.cpp" else "openai"
    return Server(api, kind, product, list(dict.fromkeys(models)), request_keys, client)


def _objects(listed: object) -> list[dict[str, Any]]:
    entries = listed if isinstance(listed, list) else []
    return [entry for entry in entries if isinstance(entry, dict)]


def _short_name(name: str) -> str:
    """Return a model's name without the folder and the suffix that it has if it is a path."""
    is_path = name.startswith("/") or name.lower().endswith(".gguf")
    return re.sub(r"(?i)\.gguf$", "", PurePosixPath(name).name) or name if is_path else name


def choose_models(
    servers: Sequence[Server], wanted: Sequence[str], usual: Sequence[str], may_generate: bool
) -> list[Served]:
    """Return what to measure on each server: the `wanted` models, or else its only one.

    Without `wanted`, a server that lists some of the `usual` names is asked for those.
    """
    for name in wanted:
        if not any(server.model_named(name) for server in servers):
            hint = nearest(name, [model for server in servers for model in server.models])
            raise BadInputError(f'--model: the server has no model "{name}". {hint}')
    # A dot in an engine's name would need quotes in --set.
    products = [(server.product or "server").lower().removesuffix(".cpp") for server in servers]
    choices = []
    for number, (server, product) in enumerate(zip(servers, products, strict=True), 1):
        matches = filter(None, map(server.model_named, wanted or usual))
        models = list(dict.fromkeys(matches)) or [server.only_model()]
        chat = may_generate and server.needs_chat(models[0])
        log.info(
            "%s is %s. Measuring %s%s.",
            server.url,
            server.product or "an OpenAI-compatible server",
            ", ".join(map(_short_name, models)),
            ", as a chat" if chat else "",
        )
        short = [_short_name(model) for model in models]
        names = short if len(set(short)) == len(models) else models
        # llama-server answers to any name for its one model, so the path need not be stored.
        is_sole = server.kind == "llama.cpp" and len(server.models) == 1
        choices.append(
            Served(
                name=f"{product}-{number}" if products.count(product) > 1 else product,
                engine={"kind": server.kind, "url": server.url, **server.request_keys},
                models=dict(zip(names, short if is_sole else models, strict=True)),
                needs_chat=chat,
            )
        )
    return choices
