"""Pack the offline kit, one file that checks the GPU of a machine with no network."""

import argparse
import json
import re
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import package_list
import wheels
from benchlock.base.errors import BadInputError, BenchlockError, MissingRequirementError, explain
from benchlock.base.files import sha256_of_file
from benchlock.base.shipped import ROOT
from benchlock.builds.compiling import pinned_source
from benchlock.recipes.build_inputs import TODAY
from package_list import Listed

MB = 10**6
LIMIT_BYTES = 60 * MB
PROJECT = (
    "LICENSE pyproject.toml harness images kit manifests schemas results/allowed_signers "
    "tests/fork_server.py tests/generated.py tests/support.py tests/test_on_gpu.py"
).split()
LLAMA_CPP = (
    "CMakeLists.txt COMMIT LICENSE licenses cmake common ggml include src tools vendor *.c "
    "scripts/ui-assets.cmake ui/apps/chat/CMakeLists.txt ui/apps/chat/*.cmake ui/apps/chat/*.in"
).split()
_LEFT_OFF = re.compile(
    r"/__pycache__$|^project/images/ca$|^packages/(bin|scipy/.*/tests)$"
    r"|^llama\.cpp/tools/.*(/tests|\.(mp3|mp4|jpeg|png))$"
    r"|^llama\.cpp/ggml/src/ggml-(?!(cpu|cuda|hip)$)\w+$"
)


def _member(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if _LEFT_OFF.search(member.name):
        return None
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def _write_payload(path: Path, source: Path, packages: Path) -> None:
    """Write the kit's files. Wheels go in unpacked, so they compress better and need no pip."""
    trees = {"project": (ROOT, PROJECT), "llama.cpp": (source, LLAMA_CPP)}
    with tarfile.open(path, "w:xz", preset=3) as tar:
        for name, (root, patterns) in (trees | {"packages": (packages, ["*"])}).items():
            for file in sorted(match for pattern in patterns for match in root.glob(pattern)):
                tar.add(file, f"{name}/{file.relative_to(root)}", filter=_member)


def pack(out: Path, python: str, listed: Listed, source: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".kit-", dir=out.parent) as scratch:
        packages, payload, whole = (Path(scratch, name) for name in ("packages", "xz", "zip"))
        packed, relied_on = wheels.gather(python, listed, packages)
        print(f"Packed: {', '.join(packed) or 'no wheel'}")
        print(f"Left to the machine: {', '.join(relied_on) or 'nothing'}")
        if again := [name for name in packed if name in listed]:
            print(f"Listed, but too old or with no version, so packed too: {', '.join(again)}")
        _write_payload(payload, source, packages)
        about = {"id": sha256_of_file(payload)[:12], "python": python, "relies_on": relied_on}
        with zipfile.ZipFile(whole, "w", strict_timestamps=False) as archive:
            archive.write(ROOT / "kit/start.py", "__main__.py")
            archive.write(payload, "payload.tar.xz")
            archive.writestr("kit.json", json.dumps(about))
        whole.replace(out)
    size = out.stat().st_size
    print(f"{out} is {size / MB:.1f} MB. On the machine, run: python{python} {out.name}")
    if size > LIMIT_BYTES:
        raise MissingRequirementError(
            f"{out} works, but is over {LIMIT_BYTES // MB} MB. To make it smaller, save the output "
            "of `python3 -m pip list` on the machine, and name that file with --has."
        )


def _python(given: str) -> str:
    version = re.fullmatch(r"(?:python ?)?3\.(\d+)(\.\d+)?", given.strip(), re.IGNORECASE)
    if not version or int(version[1]) < 11:
        raise BadInputError(
            f"--python {given}: give the machine's `python3 --version`, such as 3.12. "
            "benchlock needs 3.11 or later."
        )
    return f"3.{version[1]}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="./nox -s offline-kit --", description=__doc__)
    this = f"3.{sys.version_info.minor}"
    parser.add_argument("--python", default=this, help=f"the machine's Python (default: {this})")
    parser.add_argument(
        "--has",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE|NAME",
        help="its packages: the output of pip list or pip freeze, or plain names",
    )
    parser.add_argument("--out", type=Path, default=Path("dist/benchlock-kit.pyz"), metavar="FILE")
    given = parser.parse_args()
    try:
        python = _python(given.python)
        out = given.out.expanduser()
        listed = {name: v for word in given.has for name, v in package_list.read(word).items()}
        out = out / "benchlock-kit.pyz" if out.is_dir() else out
        is_kit = zipfile.is_zipfile(out) and zipfile.Path(out, "kit.json").exists()
        if out.exists() and not is_kit:
            raise BadInputError(f"--out {out} exists and is not a kit. Name a new file.")
        pack(out, python, listed, pinned_source(TODAY))
    except (BenchlockError, OSError) as error:
        known = explain(error) if isinstance(error, OSError) else error
        print(f"error: {known}", file=sys.stderr)
        sys.exit(known.exit_code)


if __name__ == "__main__":
    main()
