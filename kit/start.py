"""Check this machine's GPU with no network. Run the kit again to continue where it stopped."""

# This is the kit's __main__.py. It must start on any Python, to say that it is the wrong one.
import argparse
import fcntl
import json
import os
import platform
import shutil
import sys
import tarfile
import time
import zipfile
from pathlib import Path
from typing import NoReturn

PARTS = ("project", "packages", "llama.cpp")
PATHS = ("project/kit", "project/harness", "packages")
LACKING = 3


def _options() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).expanduser().absolute()

    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, metavar="N", help="stop cleanly after this long")
    add("--out", type=path, default="benchlock-results", metavar="DIR", help="the results")
    add("--archive", type=path, metavar="FILE", help="the packed results (default: DIR.tar.gz)")
    add("--work", type=path, default=str(cache / "benchlock-kit"), metavar="DIR", help="for 5 GiB")
    add("--cpu", action="store_true", help="ignore the GPU")
    add("--small", action="store_true", help="use a toy model, as on a CPU")
    add("--again", action="store_true", help="repeat the steps that failed")
    options = parser.parse_args()
    if options.minutes is not None and not 0 < options.minutes < 1e6:
        parser.error("--minutes takes a number above 0, such as 9")
    # The kit replaces files in these places, so they must be new or its own.
    for name, folder, mark in (("work", options.work, "lock"), ("out", options.out, "steps.json")):
        is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
        if not is_free and not (folder / f"kit.{mark}").exists():
            parser.error(f"--{name} {folder} holds other files. Name a new folder.")
    if options.out in (options.work, *options.work.parents):
        parser.error("--work is inside --out, which is for results only. Name another folder.")
    options.archive = options.archive or Path(f"{options.out}.tar.gz")
    if options.archive.exists() and not _is_kits_archive(options.archive):
        parser.error(f"{options.archive} was not made by the kit. Name a new file with --archive.")
    return options


def _is_kits_archive(path: Path) -> bool:
    try:
        with tarfile.open(path) as tar:
            return "benchlock-results/kit.steps.json" in tar.getnames()
    except (OSError, EOFError, tarfile.TarError):
        return False


def _refuse(problem: str) -> NoReturn:
    print(f"error: {problem}", file=sys.stderr)
    sys.exit(LACKING)


def _unpack(archive: zipfile.ZipFile, work: Path, kit: str) -> None:
    """Unpack the kit. The sources keep their dates, so a newer kit reuses the compiled files."""
    stamp = work / "unpacked"
    if stamp.exists() and stamp.read_text() == kit:
        return
    print(f"Unpacking into {work}", flush=True)
    stamp.write_text("")
    for name in PARTS:
        shutil.rmtree(work / name, ignore_errors=True)
    with archive.open("payload.tar.xz") as file, tarfile.open(fileobj=file, mode="r|xz") as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(work)
    stamp.write_text(kit)


def _unmet(requirements: "list[str]") -> "list[str]":
    from importlib import metadata

    try:
        from packaging.requirements import Requirement
    except ImportError:
        return ["packaging"]
    unmet = []
    for wanted in map(Requirement, requirements):
        try:
            if not wanted.specifier.contains(has := metadata.version(wanted.name), True):
                unmet.append(f"{wanted} (it has {has})")
        except metadata.PackageNotFoundError:
            unmet.append(str(wanted))
    return unmet


def main() -> int:
    began = time.monotonic()
    options = _options()
    archive = zipfile.ZipFile(Path(__file__).parent)
    about = json.loads(archive.read("kit.json"))
    python = "{}.{}".format(*sys.version_info)
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        _refuse("The kit is for x86-64 Linux. Run it there.")
    if python != about["python"]:
        _refuse(
            f"This kit is for Python {about['python']}, and {sys.executable} is {python}. "
            "Start it with that Python, or pack it again with another --python."
        )
    options.work.mkdir(parents=True, exist_ok=True)
    with (options.work / "kit.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _refuse(f"Another kit is running in {options.work}. Let it end.")
        _unpack(archive, options.work, about["id"])
        paths = [str(options.work / folder) for folder in PATHS]
        sys.path[:0] = paths
        if unmet := _unmet(about["relies_on"]):
            _refuse(
                f"The kit counts on packages that {sys.executable} lacks: {', '.join(unmet)}. "
                "Start it with the Python that has them, or save the output of "
                "`python3 -m pip list` here, and pack it again with --has FILE."
            )
        import sequence

        return sequence.main(options, about["id"], paths, began)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        _refuse(f"{error}. Free some space, or name other folders with --work and --out.")
    except KeyboardInterrupt:
        sys.exit(130)
