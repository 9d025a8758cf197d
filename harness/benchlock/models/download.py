"""Downloads that resume where they stopped, and that wait for a server's rate limit.

The downloads of huggingface_hub start from the beginning in a new process. It waits for a rate
limit in only some of its calls, and then for however long it is told to.
"""

import io
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from benchlock import cache
from benchlock.base import meter
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.units import MIB, size_text

# Most runs download nothing, so requests is loaded only by the functions that call it.
if TYPE_CHECKING:
    import requests

log = logging.getLogger(__name__)
_TIMEOUT_S = (15, 300)
_PEEK_TIMEOUT_S = 15
# A download gives up after this many attempts in a row that bring no new byte.
MAX_ATTEMPTS = 3
MAX_WAITS = 5
# Hugging Face counts requests in windows of five minutes.
_MAX_WAIT_S = 330
_REPORT_EVERY_S = 5
# Hugging Face's CDN refuses to send the largest files in one response:
# https://github.com/huggingface/xet-core/issues/592
RANGE_BYTES = 256 * MIB
REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
Answer = TypeVar("Answer")


class UnreachableError(MissingRequirementError):
    """The start of a file could not be read from its server."""


class _WrongResponseError(Exception):
    """The server sent something other than the requested part of the file."""


def _stated_wait_s(headers: Mapping[str, str]) -> float | None:
    import urllib3

    if "RateLimit" in headers:
        from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

        if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
            return limit.reset_in_seconds
    with suppress(KeyError, urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(headers["Retry-After"])
    return None


def _wait_for_rate_limit(host: str, status: int, seconds: float) -> None:
    log.info("%s is limiting requests (HTTP %d); waiting %.0f s", host, status, seconds)
    time.sleep(seconds)


def with_rate_limit(url: str, request: Callable[[], Answer]) -> Answer:
    """Call `request`, and call it again after a wait if its HTTP error is a rate limit."""
    host = urlsplit(url).netloc
    waits = 0
    while True:
        try:
            return request()
        except OSError as error:
            if (response := getattr(error, "response", None)) is None:
                raise
            status = response.status_code
            stated = _stated_wait_s(response.headers)
            is_busy = status >= HTTPStatus.INTERNAL_SERVER_ERROR and stated is not None
            if status != HTTPStatus.TOO_MANY_REQUESTS and not is_busy:
                raise
            # Some servers round the wait down, so it gets one more second.
            seconds = waits + 1 if stated is None else stated + 1
            if waits == MAX_WAITS or seconds > _MAX_WAIT_S:
                wait = f", and asks for a wait of {stated:.0f} s" if stated else ""
                raise MissingRequirementError(
                    f"{host} is limiting requests (HTTP {status}){wait}. Repeat the command later."
                ) from error
        _wait_for_rate_limit(host, status, seconds)
        waits += 1


@contextmanager
def start_of(url: str, headers: Mapping[str, str], limit: int) -> Iterator[IO[bytes]]:
    """Stream up to `limit` bytes of a remote file. The transfer stops when the caller does."""
    import requests
    import urllib3

    headers = {**headers, "Accept-Encoding": "identity", "Range": f"bytes=0-{limit - 1}"}
    try:
        with requests.get(url, headers=headers, stream=True, timeout=_PEEK_TIMEOUT_S) as response:
            response.raise_for_status()
            response.raw.auto_close = False
            yield io.BufferedReader(response.raw)
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise UnreachableError(f"{url} cannot be read ({type(error).__name__}).") from error


def _partial_path(target: Path) -> Path:
    return target.with_name(f"{target.name}.partial")


def bytes_done(target: Path) -> int:
    """Return how much of a download is on the disk, under its partial or its final name."""
    path = target if target.exists() else _partial_path(target)
    return path.stat().st_size if path.exists() else 0


def is_whole(target: Path, size: int) -> bool:
    return target.exists() and target.stat().st_size >= size


def download(url: str, headers: Mapping[str, str], target: Path, size: int) -> None:
    """Download a file of a known size to `target`, going on from what is already there."""
    import requests

    with cache.exclusive(target), meter.ending(), requests.Session() as session:
        if is_whole(target, size):
            return
        if target.exists():
            target.replace(_partial_path(target))
        if bytes_done(target) > size:
            _partial_path(target).unlink()
        _partial_path(target).touch()
        if done := bytes_done(target):
            log.info("%s was cut short at %s; going on from there", target.name, size_text(done))
        session.headers.update({**headers, "Accept-Encoding": "identity"})
        attempts = 0
        report = _reporter(target.name, size)
        while (done := bytes_done(target)) < size:
            problem = "the server sent less than the file's size"
            try:
                with_rate_limit(url, partial(_fetch_range, session, url, target, size, report))
            except requests.HTTPError as error:
                problem = f"HTTP {error.response.status_code}"
            except requests.RequestException as error:
                problem = type(error).__name__
            except _WrongResponseError as error:
                problem = str(error)
            attempts = 0 if bytes_done(target) > done else attempts + 1
            if attempts == MAX_ATTEMPTS:
                raise MissingRequirementError(
                    f"{urlsplit(url).netloc}: the download of {target.name} was cut short. It "
                    f"stopped at {size_text(done)} of {size_text(size)} ({problem}). "
                    "Repeat the command to resume it."
                )
            time.sleep(attempts)
        _partial_path(target).replace(target)


def _reporter(name: str, size: int) -> Callable[[int], None]:
    reported = time.monotonic()

    def report(done: int) -> None:
        nonlocal reported
        meter.tick(name, done, size)
        if time.monotonic() - reported > _REPORT_EVERY_S:
            reported = time.monotonic()
            log.info("  %s: %s of %s", name, size_text(done), size_text(size), extra=meter.LINE)

    return report


def _fetch_range(
    session: "requests.Session", url: str, target: Path, size: int, report: Callable[[int], None]
) -> None:
    """Download the next range of bytes, and append it to the partial file."""
    done = bytes_done(target)
    end = min(done + RANGE_BYTES, size)
    headers = {"Range": f"bytes={done}-{end - 1}"} if end - done < size else {}
    with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_S) as response:
        if response.status_code in REFUSALS:
            raise BadInputError(
                f"{url}: HTTP {response.status_code}. If the model is gated, accept its terms and "
                "set $HF_TOKEN."
            )
        response.raise_for_status()
        # urllib3 would drop the last bytes of a cut response. The size shows if the file is whole.
        response.raw.enforce_content_length = False
        with _partial_path(target).open("r+b") as file:
            file.seek(_first_offset(response, done))
            for block in response.iter_content(MIB):
                if file.tell() + len(block) > size:
                    file.truncate(done)
                    raise _WrongResponseError("the server sent more than the file's size")
                file.write(block)
                report(file.tell())


def _first_offset(response: "requests.Response", requested: int) -> int:
    """Return the offset at which a response begins, since a server may ignore or widen a range."""
    if response.headers.get("Content-Type", "").startswith("text/html"):
        raise _WrongResponseError("a web page came in its place, perhaps from a proxy")
    if response.status_code != HTTPStatus.PARTIAL_CONTENT:
        return 0
    stated = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
    if (start := int(stated[1]) if stated else requested) > requested:
        raise _WrongResponseError("the server sent another part of the file")
    return start
