"""Check every pin against its upstream, and refresh the locks and Dockerfiles."""

import argparse
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jinja2
import tomli_w
from docker.errors import DockerException

import solvers
from benchlock.base import shipped
from benchlock.base.errors import NOT_GOOD, MissingRequirementError
from benchlock.base.files import read_toml, sha256_of_file, write_atomically
from benchlock.builds import steps
from benchlock.builds.compiling import fetch_command
from benchlock.builds.docker_engine import DockerEngine
from benchlock.bundle import risks
from benchlock.hardware.doctor import Finding
from benchlock.models import convert
from benchlock.recipes.build_inputs import TODAY, BuildInputs, ImagePin, PackagePin, Pins, pins
from benchlock.recipes.catalog import catalog
from benchlock.report import formats

Check = Callable[[], str | None]
"""A check returns what is wrong, or raises MissingRequirementError if the upstream is silent."""


def refresh(upgrade: bool) -> list[Finding]:
    findings = [_finding(name, check) for name, check in _checks(upgrade)]
    pins.cache_clear()
    for path, text in (rendered(pins()) | convert.todays_copies()).items():
        write_atomically(path, text)
    write_atomically(risks.FILE, risks.with_todays())
    return findings


def _finding(name: str, check: Check) -> Finding:
    try:
        if wrong := check():
            return Finding(name=name, outcome="fail", detail=wrong)
    except MissingRequirementError as error:
        return Finding(name=name, outcome="warn", detail=f"not checked: {str(error)[:160]}")
    return Finding(name=name, outcome="pass", detail="it matches its upstream")


def python_locks() -> dict[Path, list[str]]:
    """Return the requirements that each lock of Python packages is solved from."""
    project = read_toml(shipped.ROOT / "pyproject.toml")
    groups = project["dependency-groups"]
    needed = project["project"]["dependencies"]
    building = project["build-system"]["requires"]
    return {
        shipped.LOCKS / "installer.txt": groups["installer"],
        shipped.LOCKS / "harness.txt": groups["harness"],
        shipped.ROOT / "requirements/uv.txt": ["uv"],
        shipped.ROOT / "requirements/nox.txt": groups["nox"],
        shipped.ROOT / "requirements/run.txt": [*needed, *building, "editables"],
        shipped.ROOT / "requirements/dev.txt": [*needed, *building, "editables", *groups["dev"]],
    }


def _checks(upgrade: bool) -> Iterator[tuple[str, Check]]:
    for name, pin in pins().images.items():
        yield pin.tag, partial(check_image, name, pin, shipped.IMAGES / "pins.toml")
    for reference in pins().published.values():
        yield reference, partial(_check_published, reference)
    for via in ("repository", "source package"):
        yield f"llama.cpp's {via}", partial(_check_source, by_git=via == "repository")
    for crate in pins().crates.values():
        yield f"{crate.name} {crate.version}", partial(_check_crate, crate)
    for layer, package in pins().flash_attention.items():
        source = TODAY.source(layer)
        yield f"{package.name} {package.version}", partial(check_flash_attention, source)
    conda = pins().conda
    base = pins().images["debian_mesa"].reference
    locks = {shipped.LOCKS / f"{name}.json": partial(solvers.conda, conda[name]) for name in conda}
    locks |= {path: partial(solvers.python, wanted) for path, wanted in python_locks().items()}
    for name, packages in pins().debian.items():
        locks[shipped.LOCKS / f"{name}.txt"] = partial(solvers.debian, packages, base=base)
    for path, solve in locks.items():
        yield str(path.relative_to(shipped.ROOT)), partial(_check_lock, path, solve, upgrade)


def _digest(reference: str) -> str:
    try:
        return str(DockerEngine.connect().client.images.get_registry_data(reference).id)
    except DockerException as error:
        raise MissingRequirementError("its registry does not answer for it") from error


def check_image(name: str, pin: ImagePin, file: Path) -> str | None:
    digest = _digest(pin.tag)
    if pin.digest not in (None, digest):
        return f"the registry has {digest} for this tag; put that in pins.toml if it is meant"
    # Only these two keys are replaced, so that the file keeps its comments.
    keys = rf"(\[images\.{name}]\ntag = .*\n)(?:digest = .*\n)?((?:#.*\n)*)checked = .*\n"
    checked = tomli_w.dumps({"digest": digest, "checked": True})
    text, count = re.subn(keys, rf"\1\2{checked}", file.read_text(encoding="utf-8"))
    if not count:
        return f"[images.{name}] must begin with the keys tag, digest and checked, in that order"
    write_atomically(file, text)
    return None


def _check_published(reference: str) -> str | None:
    is_same = reference.endswith(f"@{_digest(reference)}")
    return None if is_same else "the registry has another digest"


def _check_source(by_git: bool) -> str | None:
    with tempfile.TemporaryDirectory() as scratch:
        # An empty folder in the repository's place sends the script to the source package.
        repository, *rest = TODAY.source("llama.cpp")
        words = " ".join([repository if by_git else scratch, *rest])
        command = fetch_command(BuildInputs(arguments={"LLAMA_CPP": words}), Path(scratch, "out"))
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if "DO NOT MATCH" in done.stderr or (by_git and "not our ref" in done.stderr):
        return "it does not hold the pinned commit"
    if done.returncode or (by_git and "out of reach" in done.stdout):
        raise MissingRequirementError(done.stderr.strip().splitlines()[0 if by_git else -1])
    return None


def _check_crate(pin: PackagePin) -> str | None:
    cargo = steps.installed("toolchain-rust") / "bin"
    with tempfile.TemporaryDirectory() as scratch:
        home = {"CARGO_HOME": scratch, "PATH": f"{cargo}:{os.environ['PATH']}"}
        command = [str(cargo / "cargo"), "info", f"{pin.name}@{pin.version}"]
        steps.run(command, "cargo info", "", Path(scratch), home)
        [crate] = Path(scratch).glob(f"registry/cache/*/{pin.name}-{pin.version}.crate")
        sha256 = sha256_of_file(crate)
    return None if sha256 == pin.sha256 else f"the crate's SHA-256 is {sha256}"


def check_flash_attention(source: list[str]) -> str | None:
    # Any PyTorch will do to fetch it, and these are the small downloads.
    places = steps.installed("pytorch-cpu"), steps.installed("python")
    script = shipped.STEPS / "fetch_flash_attention.sh"
    with tempfile.TemporaryDirectory() as scratch:
        command: list[str | Path] = ["bash", script, *source, *places, scratch]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if mismatch := re.search(r"Got +([0-9a-f]{64})", done.stderr):
        return f"the package's SHA-256 is {mismatch[1]}"
    if done.returncode:
        raise MissingRequirementError(done.stderr.strip().splitlines()[-1])
    return None


def _check_lock(
    path: Path, solve: Callable[[str, bool], solvers.Solved], upgrade: bool
) -> str | None:
    solved = solve(path.read_text(encoding="utf-8") if path.exists() else "", upgrade)
    if solved.wrong and not upgrade:
        return f"{', '.join(solved.wrong)} are gone or have another hash; --upgrade replaces them"
    write_atomically(path, solved.text)
    return None


def rendered(pins: Pins) -> dict[Path, str]:
    text = (shipped.IMAGES / "Dockerfile.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(text, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return {
        shipped.IMAGES / name / "Dockerfile": template.render(name=name, image=image, pins=pins)
        for name, image in catalog().images.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="./nox -s pins --", description=__doc__)
    parser.add_argument("--upgrade", action="store_true", help="take the newest packages that fit")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("benchlock").setLevel(logging.INFO)
    findings = refresh(parser.parse_args().upgrade)
    sys.stdout.write(formats.findings([], findings))
    outcomes = {finding.outcome for finding in findings}
    if "fail" in outcomes:
        return NOT_GOOD
    return MissingRequirementError.exit_code if "warn" in outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
