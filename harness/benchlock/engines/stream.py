"""One streamed HTTP request. Lines are stamped as they arrive and parsed afterwards."""

import http.client
import json
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from benchlock.engines import process
from benchlock.spec.errors import LaunchError
from benchlock.spec.units import SECOND


def post(
    url: str, body: Mapping[str, Any], timeout_s: float, clock: Callable[[], int]
) -> tuple[int, list[tuple[int, bytes]]]:
    """When the request was sent, and each line of the answer with its arrival."""
    parts = urlsplit(url)
    payload = json.dumps(body).encode()
    lines = []
    try:
        with closing(http.client.HTTPConnection(parts.netloc, timeout=timeout_s)) as connection:
            connection.connect()
            sent = clock()
            connection.request("POST", parts.path, payload, {"Content-Type": "application/json"})
            with connection.getresponse() as answer:
                while line := answer.readline():
                    lines.append((clock(), line))
                    if lines[-1][0] - sent > timeout_s * SECOND:
                        raise TimeoutError
    except TimeoutError as error:
        raise LaunchError(f"a request took over {timeout_s:g} s; raise timeout_s") from error
    except (OSError, http.client.HTTPException) as error:
        raise LaunchError(f"the stream was cut after {len(lines)} lines: {error!r}") from error
    if answer.status != http.HTTPStatus.OK:
        text = b"".join(line for _, line in lines).decode(errors="replace")
        raise process.failure(f"HTTP {answer.status}: {text.strip()[:200]}", [])
    return sent, lines
