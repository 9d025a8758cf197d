"""The locked wheels that a native run needs, unpacked for another machine's Python."""

import re
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchlock.base.shipped import ROOT
from benchlock.builds import steps
from package_list import Listed, meets

# Only the code for downloads imports these.
UNUSED = {"huggingface-hub", "py-rattler"}
# pip needs each older glibc listed too. RHEL 8 has 2.28.
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 29)] + ["manylinux2014_x86_64"]


def _applies(wanted: Requirement, python: str) -> bool:
    machine = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    machine |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    return not wanted.marker or wanted.marker.evaluate(machine)


def locked(python: str) -> dict[str, str]:
    """Return each package's line of a requirements file, with its hashes and no marker."""
    text = (ROOT / "requirements/dev.txt").read_text(encoding="utf-8").replace("\\\n", "")
    lines: dict[str, str] = {}
    for pin, hashes in re.findall(r"(?m)^(\w.*?)\s+(--hash.*)", text):
        if _applies(wanted := Requirement(pin), python):
            lines[canonicalize_name(wanted.name)] = f"{wanted.name}{wanted.specifier} {hashes}"
    return lines


def _unpack(lines: list[str], python: str, folder: Path) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(*lines, sep="\n", file=file, flush=True)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--require-hashes"]
        command += ["--no-deps", "--no-compile", "--only-binary=:all:", f"--target={folder}"]
        # pip would hold the wheels to the Python that it runs on.
        command.append("--ignore-requires-python")
        command += [f"--python-version={python}", *(f"--platform={tag}" for tag in PLATFORMS)]
        advice = "Check the network, and that the locked versions have wheels for that Python."
        steps.run([*command, "--requirement", file.name], f"Fetching wheels for {python}", advice)


def gather(python: str, listed: Listed, folder: Path) -> tuple[list[str], list[str]]:
    """Fill `folder`, and return its packages and the requirements left to the machine."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lock = locked(python)
    packed = set[str]()
    direct = [*project["dependencies"], "pytest>=8"]
    while True:
        packages = metadata.distributions(path=[str(folder)])
        indirect = (line for package in packages for line in package.requires or ())
        wanted = [
            (name, need)
            for need in map(Requirement, (*direct, *indirect))
            if (name := canonicalize_name(need.name)) not in packed | UNUSED
            and _applies(need, python)
        ]
        if not (missing := {name for name, need in wanted if not meets(listed, need)}):
            return sorted(packed), sorted({f"{name}{need.specifier}" for name, need in wanted})
        _unpack([lock[name] for name in sorted(missing)], python, folder)
        packed |= missing
