"""Time `benchlock site` on 100 and 1,000 bundles, each with the example's first three rounds."""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchlock.base import shipped
from benchlock.base.files import write_atomically
from benchlock.bundle import archive, contents, signing

COUNTS, LIMIT_S, LIMIT_MB, MOST_GROWTH = (100, 1000), 60, 1000, 12
LAUNCHES = 3


def of_default_size() -> archive.Members:
    """Return the example run as `bench-cpu` makes it with its default number of launches."""
    members = archive.unpacked(min(shipped.SIGNERS.parent.glob("cpu/*.tar.gz")))
    for name in [name for name in members if name.startswith("journal/")]:
        if (entry := json.loads(members[name]))["launch"] >= LAUNCHES:
            del members[name], members[entry["log"]]
    plan = json.loads(members["plan.json"])
    for cell in plan["cells"]:
        cell["params"]["launches"] = LAUNCHES
    members["plan.json"] = json.dumps(plan | {"run_id": "RUN-ID"}).encode()
    members["result.json"] = contents.judge_again(members).result.model_dump_json(indent=1).encode()
    del members[signing.SUMS], members[signing.SIGNATURE]
    return members


def timed(results: Path, key: Path) -> tuple[float, float]:
    """Return the seconds taken, and the peak megabytes of all its processes."""
    out = results.with_name(f"site-{results.name}")
    words = ["site", "--results", str(results), "--out", str(out), "--signers", f"{key}.pub"]
    start = time.monotonic()
    most = 0
    process = psutil.Popen([sys.executable, "-m", "benchlock", *words])
    while process.poll() is None:
        with suppress(psutil.Error):
            most = max(most, sum(p.memory_info().rss for p in (process, *process.children(True))))
        time.sleep(0.1)
    if len(list(out.glob("runs/*"))) != int(results.name):
        sys.exit("A bundle got no page.")
    return time.monotonic() - start, most / 1e6


def main() -> None:
    usual = of_default_size()
    with tempfile.TemporaryDirectory() as scratch:
        key = Path(scratch, "key")
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)

        def publish(number: int) -> None:
            files = usual | {
                n: usual[n].replace(b"RUN-ID", b"%08d" % number)
                for n in ("plan.json", "result.json")
            }
            files[signing.SUMS] = signing.text_for(files)
            packed = archive.packed(
                files | {signing.SIGNATURE: signing.signature(files[signing.SUMS], key)}
            )
            for count in (count for count in COUNTS if number < count):
                write_atomically(Path(scratch, f"{count}/{number}.tar.gz"), packed)

        with ThreadPoolExecutor() as pool:
            list(pool.map(publish, range(max(COUNTS))))
        (few, _), (many, megabytes) = (timed(Path(scratch, str(count)), key) for count in COUNTS)
    print(
        f"{COUNTS[1]} bundles: {many:.1f} s, {megabytes:.0f} MB, {many / few:.1f} times {COUNTS[0]}"
    )
    sys.exit(many > LIMIT_S or megabytes > LIMIT_MB or many > MOST_GROWTH * few)


if __name__ == "__main__":
    main()
