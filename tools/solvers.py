"""The solvers that turn lists of conda, Python and Debian packages into lock files."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import rattler

import uv_install
from benchlock.base import shipped
from benchlock.base.errors import MissingRequirementError
from benchlock.builds import upstream
from benchlock.builds.docker_engine import DockerEngine, docker_errors

CHANNEL = "conda-forge"
# These virtual packages describe the oldest system that the native runtime supports.
SYSTEM = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0", "__cuda": "12.9"}
OLDEST_PYTHON = "3.11"


@dataclass(frozen=True)
class Solved:
    """The text of a new lock file, and the faults that were found in the old one."""

    text: str
    wrong: list[str]
    """The packages whose locked hash differs from the one that their upstream serves."""


def conda(specs: list[str], old: str, upgrade: bool) -> Solved:
    locked = {package["file"]: package for package in json.loads(old)["packages"]} if old else {}
    names = {package["name"] for package in locked.values()}
    try:
        served, solved = asyncio.run(_solve(specs, names, set() if upgrade else set(locked)))
    except Exception as error:  # rattler's errors share no base class
        raise MissingRequirementError(str(error).strip().splitlines()[0]) from error
    rows = [
        {
            "name": record.name.normalized,
            "version": str(record.version),
            "build": str(record.build),
            "subdir": record.subdir,
            "file": record.file_name,
            "sha256": (record.sha256 or b"").hex(),
            "size": record.size,
            "depends": record.depends,
        }
        | ({"noarch": "python"} if record.noarch.python else {})
        for record in sorted(solved, key=lambda record: record.name.normalized)
    ]
    packages = ",\n".join(map(json.dumps, rows))
    wrong = [file for file, package in locked.items() if served.get(file) != package["sha256"]]
    return Solved(f'{{"channel": "{CHANNEL}", "packages": [\n{packages}\n]}}\n', wrong)


async def _solve(
    specs: list[str], names: set[str], keep: set[str]
) -> tuple[dict[str, str], list[rattler.RepoDataRecord]]:
    gateway = rattler.Gateway()
    sources = await gateway.query([CHANNEL], ["linux-64", "noarch"], sorted(names), recursive=False)
    records = [record for source in sources for record in source]
    name, version, build = rattler.PackageName, rattler.Version, rattler.BuildString("0")
    system = [rattler.GenericVirtualPackage(name(n), version(v), build) for n, v in SYSTEM.items()]
    solved = await rattler.solve(
        [CHANNEL],
        specs,
        gateway=gateway,
        platforms=["linux-64", "noarch"],
        virtual_packages=system,
        locked_packages=[record for record in records if record.file_name in keep],
    )
    return {record.file_name: (record.sha256 or b"").hex() for record in records}, solved


def _hashes(lock: str) -> dict[str, set[str]]:
    entries = re.findall(r"^(\S+==\S+)((?:.*\\\n)*.*)", lock, re.MULTILINE)
    return {name: set(re.findall(r"sha256:(\w+)", rest)) for name, rest in entries}


def python(requirements: list[str], old: str, upgrade: bool) -> Solved:
    with tempfile.TemporaryDirectory() as scratch:
        # Keep the old versions but not their hashes, so that uv fetches every hash again.
        out = Path(scratch, "lock.txt")
        out.write_text("" if upgrade else "\n".join(_hashes(old)), encoding="utf-8")
        flags = "--quiet --generate-hashes --no-header --no-annotate --universal --no-cache".split()
        uv = [sys.executable, "-m", "uv", "pip", "compile", "-", *flags]
        done = subprocess.run(
            [*uv, "--python-version", OLDEST_PYTHON, "-o", out],
            input="\n".join(requirements),
            env=uv_install.uv_environment(uv_install.pip_settings()),
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise MissingRequirementError(done.stderr.strip().splitlines()[0])
        text = out.read_text(encoding="utf-8")
    served = _hashes(text)
    wrong = [name for name, hashes in _hashes(old).items() if hashes - served.get(name, hashes)]
    return Solved(text, wrong)


def debian(packages: list[str], old: str, upgrade: bool, base: str) -> Solved:
    engine = DockerEngine.connect()
    script = (shipped.STEPS / "solve_debs.sh").read_text(encoding="utf-8")
    with docker_errors("solve the Debian packages"):
        image = upstream.obtain(engine, base, None)
        lines = engine.client.containers.run(
            image, ["bash", "-c", script, "-", *packages], remove=True
        ).decode()
    served, locked = (
        {(n, v): h for n, v, h in re.findall(r"^(\w\S*) (\S+) (\S+)$", t, re.MULTILINE)}
        for t in (lines, old)
    )
    wrong = [key[0] for key, sha256 in locked.items() if served.get(key, sha256) != sha256]
    if served == locked or (old and not upgrade and set(packages) <= {name for name, _ in locked}):
        return Solved(old, wrong)
    return Solved(f"# snapshot {datetime.now(UTC):%Y%m%dT%H%M%SZ}\n{lines}", wrong)
