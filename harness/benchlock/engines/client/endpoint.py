"""A server's address, and the calls to it that are not measured."""

import json
import re
import ssl
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, Self
from urllib.parse import urlsplit

from benchlock.base.errors import LaunchError
from benchlock.base.limits import ANSWER_BYTES
from benchlock.base.units import SECOND
from benchlock.engines import process
from benchlock.engines.adapter import Task
from benchlock.engines.client.events import complaint
from benchlock.manifest import engine
from benchlock.records.reasons import Code, CodedError, code_of_status

_POLL_S = 0.01
_CONNECT_S = 10
# This limit is for optional routes, so that a server that hangs on them can still be measured.
ASK_S = 30
_PING_S = 2
RETRY_S = 0.25
# A server has this long to restart. One that says it is loading has all of timeout_s.
PATIENCE_S = 120
LOADING = HTTPStatus.SERVICE_UNAVAILABLE
# A proxy answers with 502 or 504 in place of a server that is down.
NOT_READY = (None, LOADING, HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT)
NO_SUCH_ROUTE = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
NOT_UNDERSTOOD = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
TLS_ADVICE = (
    "$SSL_CERT_FILE names the certificates to trust, and a server without TLS needs http://"
)


@dataclass(frozen=True)
class Answer:
    """A server's answer to one call. If none came, the status is None and `failure` says why."""

    status: int | None
    text: str = ""
    location: str | None = None
    failure: Exception | None = None

    def parsed(self) -> Any:
        """Return the answer's JSON, or None if it is not JSON."""
        with suppress(ValueError, RecursionError):
            return json.loads(self.text)
        return None


def fetch(
    url: str, headers: Mapping[str, str], body: Mapping[str, Any] | None, timeout_s: float
) -> Answer:
    """Make one call. It follows no redirect and uses no proxy, so a key goes nowhere else."""
    parts = urlsplit(url)
    connection_class = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    method = "GET" if body is None else "POST"
    payload = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", **headers} if payload else dict(headers)
    try:
        with closing(connection_class(parts.netloc, timeout=min(_CONNECT_S, timeout_s))) as server:
            server.connect()
            server.sock.settimeout(timeout_s)
            server.request(method, parts.path, payload, headers)
            with server.getresponse() as response:
                text = response.read(ANSWER_BYTES).decode("utf-8-sig", errors="replace")
    except (OSError, HTTPException, ValueError) as error:
        return Answer(None, failure=error)
    is_redirect = HTTPStatus.MULTIPLE_CHOICES <= response.status < HTTPStatus.BAD_REQUEST
    return Answer(response.status, text, response.getheader("location") if is_redirect else None)


@dataclass(frozen=True)
class Endpoint:
    """The root URL of a server, with the headers and the time limit of every call to it."""

    url: str
    timeout_s: float
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    secrets: Collection[str] = field(default=(), repr=False)

    @classmethod
    def of(cls, task: Task, url: str) -> Self:
        site = task.site
        key = {"Authorization": f"Bearer {site.api_key}"} if site.api_key else {}
        added = engine.resolved(site.engine.headers, site.secrets)
        headers = key | {name: value.strip() for name, value in added.items()}
        return cls(url, task.params.timeout_s, headers, list(site.secrets.values()))

    def _get(self, route: str, timeout_s: float) -> Answer:
        return fetch(self.url + route, self.headers, None, timeout_s)

    def call(
        self, route: str, body: Mapping[str, Any] | None = None, timeout_s: float | None = None
    ) -> dict[str, Any]:
        """Return a route's JSON object, or fail the launch if the server gives none."""
        answer = fetch(self.url + route, self.headers, body, timeout_s or self.timeout_s)
        content = answer.parsed()
        if not answer.status or content is None:
            cause = type(answer.failure).__name__ if answer.failure else f"HTTP {answer.status}"
            raise LaunchError(f"{route} gave no JSON answer: {cause}")
        is_refused = answer.status >= HTTPStatus.BAD_REQUEST
        if is_refused or not isinstance(content, dict) or content.get("error"):
            message = f"{route} was refused: {self.without_secrets(complaint(content))}"
            code = code_of_status(answer.status) if is_refused else Code.SERVER_ERROR
            raise process.failure(message, [], code)
        return content

    def ask(self, route: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Call an optional route, and return an empty answer if the server gives none."""
        with suppress(LaunchError):
            return self.call(route, body, min(ASK_S, self.timeout_s))
        return {}

    def key_advice(self) -> str:
        """Return what to do about a server that answered 401 or 403."""
        if self.secrets or "authorization" in map(str.lower, self.headers):
            return "the server refused the key that was sent, so check api_key_env"
        return (
            "the server wants a key and none was sent, so put the key in an environment "
            "variable and name that variable in the engine's api_key_env"
        )

    def without_secrets(self, text: str) -> str:
        """Remove the user's secrets from a message, since a server may quote a refused key."""
        for secret in self.secrets:
            text = text.replace(secret, "<secret>")
        return text

    def status(self, route: str) -> int | None:
        return self._get(route, self.timeout_s).status

    def is_gone(self, route: str) -> bool:
        """Return whether the server is down. A server that is only slow to answer is not."""
        answer = self._get(route, _PING_S)
        is_reachable = isinstance(answer.failure, TimeoutError | ssl.SSLError)
        return answer.status in NOT_READY and not is_reachable

    def wait(self, route: str, on_not_ready: Callable[[int | None], None]) -> None:
        """Wait until the server answers and is no longer loading.

        `on_not_ready` gets the status of each other answer, and raises if waiting is in vain.
        """
        deadline = time.monotonic() + self.timeout_s
        while (status := self.status(route)) in NOT_READY:
            on_not_ready(status)
            if time.monotonic() > deadline:
                message = f"the server was not ready within {self.timeout_s:g} s; raise timeout_s"
                raise CodedError(message, Code.UNAVAILABLE if status else Code.TIMEOUT, status)
            time.sleep(_POLL_S)
        if status and code_of_status(status) == Code.UNAUTHORIZED:
            raise CodedError(f"HTTP {status}: {self.key_advice()}", Code.UNAUTHORIZED, status)

    def reach(self, route: str, task: Task) -> None:
        """Wait for an external server that is loading, or that answered earlier in the run."""
        begun = task.clock()
        patience_s = min(PATIENCE_S, self.timeout_s)

        def on_not_ready(status: int | None) -> None:
            absent = f"nothing answers at {self.url}"
            if status == LOADING:
                task.warn(f"HTTP {status} at {route}, so benchlock waits until the server is ready")
                return
            if not task.answered_before:
                raise CodedError(f"{absent}; {self._advice(route)}", Code.SERVER_ABSENT, status)
            task.warn(f"{absent}, so benchlock waits for up to {patience_s:g} s")
            time.sleep(RETRY_S)
            task.note(waited_ns=task.clock() - begun)
            if task.clock() - begun > patience_s * SECOND:
                message = f"{absent} for {patience_s:g} s; start the server, then --resume"
                raise CodedError(message, Code.SERVER_ABSENT, status)

        self.wait(route, on_not_ready)

    def _advice(self, route: str) -> str:
        """Return what to do about a server that does not answer."""
        answer = self._get(route, _PING_S)
        if isinstance(answer.failure, ssl.SSLError):
            cause = re.search(r"\[SSL: \w+] (.*?)\.? ?\(_ssl", str(answer.failure))
            return f"TLS failed ({cause[1] if cause else 'no handshake'}). {TLS_ADVICE}"
        if answer.failure:
            return "start the server, or fix the url"
        return f"a proxy says HTTP {answer.status}, so start the server behind it"
