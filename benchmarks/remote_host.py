"""Measure the time that a remote host with warm caches adds: `remote_host.py ssh://HOST`.

HOST should be this machine, so that the same run can be made with and without it.
"""

import statistics
import sys
import tempfile

from timing import timed

BRIEF = ["--only=workload=decode", "--set=launches=1", "--set=repeats=1", "--set=probe=false"]
ROUNDS, MOST_ADDED_S = 5, 10


def seconds(*words: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        run = ["-m", "benchlock", "run", "small", "--hardware=cpu", f"--out={out}"]
        return timed(0, *run, *BRIEF, *words, runs=1)[0]


def main() -> int:
    ways = ("--runtime=docker", f"--host={sys.argv[1]}")
    # The first round fills the caches.
    _, *rounds = ([seconds(way) for way in ways] for _ in range(ROUNDS + 1))
    local, remote = map(statistics.median, zip(*rounds, strict=True))
    print(f"local {local:.1f} s, remote {remote:.1f} s: {remote / local:.2f} times as long")
    return int(remote - local > MOST_ADDED_S)


if __name__ == "__main__":
    sys.exit(main())
