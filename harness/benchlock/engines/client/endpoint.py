"""A server's address, and the calls to it that are not measured."""

import re
import ssl
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Self

import requests

from benchlock.base.errors import LaunchError
from benchlock.base.units import SECOND
from benchlock.engines import process
from benchlock.engines.adapter import Task
from benchlock.engines.client.events import complaint
from benchlock.manifest import engine
from benchlock.records.reasons import Code, CodedError, code_of_status

_POLL_S = 0.01
_CONNECT_S = 10
# This limit is for optional routes, so that a server that hangs on them can still be measured.
_ASK_S = 30
_PING_S = 2
_RETRY_S = 0.25
# A server has this long to restart. One that says it is loading has all of timeout_s.
PATIENCE_S = 120
_LOADING = HTTPStatus.SERVICE_UNAVAILABLE
# A proxy answers with these statuses in place of a server that is down.
_NO_UPSTREAM = (HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT)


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

    def _request(
        self, route: str, body: Mapping[str, Any] | None, timeout_s: float
    ) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                "GET" if body is None else "POST",
                self.url + route,
                json=body,
                headers=self.headers,
                timeout=(min(_CONNECT_S, timeout_s), timeout_s),
                allow_redirects=False,
                verify=trusted_certificates(),
            )

    def call(
        self, route: str, body: Mapping[str, Any] | None = None, timeout_s: float | None = None
    ) -> dict[str, Any]:
        try:
            answer = self._request(route, body, timeout_s or self.timeout_s)
            content = answer.json()
        except requests.RequestException as error:
            raise LaunchError(f"{route} gave no JSON answer: {type(error).__name__}") from error
        if not isinstance(content, dict) or content.get("error") or not answer.ok:
            message = f"{route} was refused: {self.without_secrets(complaint(content))}"
            code = Code.SERVER_ERROR if answer.ok else code_of_status(answer.status_code)
            raise process.failure(message, [], code)
        return content

    def ask(self, route: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Call an optional route, and return an empty answer if the server gives none."""
        with suppress(LaunchError):
            return self.call(route, body, min(_ASK_S, self.timeout_s))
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
        with suppress(requests.RequestException):
            return self._request(route, None, self.timeout_s).status_code
        return None

    def is_gone(self, route: str) -> bool:
        """Return whether the server is down. A server that is only slow to answer is not."""
        try:
            status = self._request(route, None, _PING_S).status_code
        except requests.RequestException as error:
            return type(error) is requests.ConnectionError
        return status in (*_NO_UPSTREAM, _LOADING)

    def wait(self, route: str, on_not_ready: Callable[[int | None], None]) -> None:
        """Wait until the server answers and is no longer loading.

        `on_not_ready` gets the status of each other answer, and raises if waiting is in vain.
        """
        deadline = time.monotonic() + self.timeout_s
        while (status := self.status(route)) in (None, *_NO_UPSTREAM, _LOADING):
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
            if status == _LOADING:
                task.warn(f"HTTP {status} at {route}, so benchlock waits until the server is ready")
                return
            if not task.answered_before:
                raise CodedError(f"{absent}; {self._advice(route)}", Code.SERVER_ABSENT, status)
            task.warn(f"{absent}, so benchlock waits for up to {patience_s:g} s")
            time.sleep(_RETRY_S)
            task.note(waited_ns=task.clock() - begun)
            if task.clock() - begun > patience_s * SECOND:
                message = f"{absent} for {patience_s:g} s; start the server, then --resume"
                raise CodedError(message, Code.SERVER_ABSENT, status)

        self.wait(route, on_not_ready)

    def _advice(self, route: str) -> str:
        try:
            status = self._request(route, None, _PING_S).status_code
        except requests.exceptions.SSLError as error:
            said = re.search(r"\[SSL: \w+] (.*?)\.? ?\(_ssl", str(error))
            return (
                f"TLS failed ({said[1] if said else 'no handshake'}). $SSL_CERT_FILE names the "
                "certificates to trust, and a server without TLS needs http://"
            )
        except requests.RequestException:
            return "start the server, or fix the url"
        return f"a proxy says HTTP {status}, so start the server behind it"


def trusted_certificates() -> str | bool:
    """Return the certificates that the measured requests trust, in the form that requests takes."""
    paths = ssl.get_default_verify_paths()
    return paths.cafile or paths.capath or True
