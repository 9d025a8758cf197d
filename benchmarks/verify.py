"""Time `benchlock verify` on a bundle of 100 GPU cells, and on an archive that unpacks to 10 GB."""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchlock.analysis.judge import judge
from benchlock.base import shipped
from benchlock.base.files import write_atomically
from benchlock.base.units import SECOND
from benchlock.bundle import archive
from benchlock.records.folder import RunFolder
from benchlock.records.plan import Plan
from benchlock.records.samples import Entry, Reading, Trace
from benchlock.report import bundles
from timing import timed

CELLS, LIMIT_S, LIMIT_MB = 100, 2, 200
# A GPU launch of about eight seconds has this many readings.
READINGS = 80


def grown(members: archive.Members, folder: RunFolder) -> None:
    """Write a run that repeats the published bundle's launches, each with a GPU's readings."""
    plan = Plan.model_validate_json(members["plan.json"])
    journal = [Entry.model_validate_json(v) for k, v in members.items() if k.startswith("journal/")]
    cells, entries = [], []
    for number in range(CELLS):
        cell = plan.cells[number % len(plan.cells)]
        params = cell.params.model_copy(update={"device": "gpu", "launches": 3})
        cells.append(cell.model_copy(update={"id": f"cell-{number}", "params": params}))
        for entry in (stored for stored in journal if stored.cell == cell.id and stored.launch < 3):
            facts = {"clock_mhz": 1800, "temperature_c": 70, "throttle": [], "memory_mib": 4000}
            readings = [
                Reading.model_validate(facts | {"at_ns": n * SECOND // 10, "power_w": 250 + n})
                for n in range(READINGS)
            ]
            traces = [Trace(sensor="nvml", device="gpu", scope="board", readings=readings)]
            entries.append(entry.model_copy(update={"cell": f"cell-{number}", "traces": traces}))
    plan = plan.model_copy(update={"cells": cells})
    files = {name: data for name, data in members.items() if name.startswith("recipe/")}
    for number, entry in enumerate(entries):
        files[f"journal/{number:06}.json"] = entry.model_dump_json(exclude_none=True).encode()
        files[f"logs/{number:06}.log"] = members[entry.log]
    files["plan.json"] = plan.model_dump_json().encode()
    files["result.json"] = json.dumps(
        judge(plan, entries).model_dump(mode="json"), indent=1
    ).encode()
    for name, data in files.items():
        write_atomically(folder.path / name, data)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run, key, bomb = (Path(scratch, name) for name in ("run", "key", "bomb.tar.gz"))
        verify = ("-m", "benchlock", "verify", "--signers", f"{key}.pub")
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        bomb.write_bytes(gzip.compress(bytes(1 << 24)) * 600)
        # Time these first, since a child's peak memory starts at its parent's.
        empty, _ = timed(0, "-c", "pass")
        refusal, megabytes = timed(1, *verify, bomb)
        grown(archive.unpacked(min(shipped.SIGNERS.parent.glob("cpu/*.tar.gz"))), RunFolder(run))
        whole, _ = timed(0, *verify, bundles.sign(run, key, None))
    print(f"{CELLS} cells: {whole:.2f} s, {whole / empty:.0f} times an empty Python")
    print(f"refusal: {refusal:.2f} s, {refusal / empty:.0f} times, in {megabytes:.0f} MB")
    sys.exit(max(whole, refusal) > LIMIT_S or megabytes > LIMIT_MB)


if __name__ == "__main__":
    main()
