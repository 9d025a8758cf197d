"""Runs the images' build steps on the host, and installs conda locks with them."""

import collections
import logging
import os
import platform
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from benchlock.host import cache
from benchlock.spec import shipped
from benchlock.spec.errors import LackingError
from benchlock.spec.files import sha256_of_file
from benchlock.spec.recipe import locked_packages
from benchlock.spec.units import size_text

log = logging.getLogger(__name__)
# A package takes about three times its download, unpacked.
UNPACKED = 4
TAIL_LINES = 12


class BuildOutput:
    """Shows a compile's progress in tenths, and keeps the last lines for an error."""

    def __init__(self) -> None:
        self._tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)
        self._tenth = 0

    def add(self, text: str) -> None:
        for line in filter(str.strip, re.sub(r"\x1b\[\d*m", "", text).splitlines()):
            self._tail.append(line)
            log.debug("%s", line)
            if "is out of reach" in line or line.startswith(("cuobjdump lists", "code objects")):
                log.info("  %s", line)
            if step := re.match(r"\[(\d+)/(\d\d+)] ", line):
                tenth = 10 * int(step[1]) // int(step[2])
                if tenth > self._tenth:
                    log.info("  compiled %s of %s", step[1], step[2])
                self._tenth = tenth

    def tail(self) -> str:
        return "".join(f"\n  | {line[:200]}" for line in self._tail)


def run(
    command: Sequence[str | Path],
    purpose: str,
    advice: str,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> None:
    output = BuildOutput()
    with subprocess.Popen(
        command,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    ) as process:
        try:
            for line in process.stdout or ():
                output.add(line)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            raise
    if process.returncode:
        raise LackingError(f"{purpose} failed. {advice}{output.tail()}")


def download_bytes(lock: str) -> int:
    return sum(package["size"] for package in locked_packages(lock).values())


def prefix_of(lock: str) -> Path:
    """Each lock has a prefix of its own: Ollama crashes on llama.cpp's libggml."""
    return (
        cache.root() / "prefixes" / f"{lock}-{sha256_of_file(shipped.LOCKS / f'{lock}.json')[:12]}"
    )


def install(lock: str, prefix: Path) -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise LackingError("The pinned engines are built for x86-64 Linux. Run benchlock there.")
    cache.require_space(prefix, UNPACKED * download_bytes(lock), lock)
    log.info("Installing %s (%s to download)", lock, size_text(download_bytes(lock)))
    packages = cache.root() / "packages"
    script: list[str | Path] = [
        sys.executable,
        shipped.STEPS / "install_lock.py",
        shipped.LOCKS / f"{lock}.json",
        prefix,
    ]
    run(
        ["env", f"RATTLER_CACHE_DIR={packages}", *script],
        f"Installing {lock}",
        "Check the network; $BENCHLOCK_CONDA_MIRROR names a mirror and $SSL_CERT_FILE a CA bundle.",
    )


def installed(lock: str) -> Path:
    return cache.made(prefix_of(lock), lambda prefix: install(lock, prefix))
