"""Install a conda lock into a prefix: install_lock.py LOCK PREFIX [FINAL_PREFIX].

Image builds and the native runtime both run this file, so it imports nothing of benchlock.
A lock holds no addresses: they are made here, under $BENCHLOCK_CONDA_MIRROR if that is set.
"""

import asyncio
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from rattler import BuildString, Channel, PackageRecord, RepoDataRecord, install


def record(channel: str, package: dict[str, Any]) -> RepoDataRecord:
    mirror = os.environ.get("BENCHLOCK_CONDA_MIRROR", "").rstrip("/")
    base = f"{mirror}/{channel}/" if mirror else Channel(channel).base_url
    described = PackageRecord(
        name=package["name"],
        version=package["version"],
        build=BuildString(package["build"]),
        build_number=0,
        subdir=package["subdir"],
        noarch=package.get("noarch"),
        depends=package["depends"],
        sha256=bytes.fromhex(package["sha256"]),
        size=package["size"],
    )
    address = f"{base}{package['subdir']}/{package['file']}"
    return RepoDataRecord(described, package["file"], address, base)


def main(lock_file: str, prefix: str, final_prefix: str | None = None) -> None:
    lock = json.loads(Path(lock_file).read_text(encoding="utf-8"))
    records = [record(lock["channel"], package) for package in lock["packages"]]
    asyncio.run(
        install(records, prefix, show_progress=False, alternative_target_prefix=final_prefix)
    )
    # It notes addresses and times, so two installs of one lock would differ.
    shutil.rmtree(Path(prefix, "conda-meta"))


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    # rattler's worker threads can crash an interpreter that is shutting down.
    os._exit(0)
