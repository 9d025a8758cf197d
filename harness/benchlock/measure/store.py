"""A remote host's weights, each file named by its hash.

python -m benchlock.measure.store FOLDER TOKEN SHA256... prints those that it lacks. A file arrives
as SHA256.TOKEN.part, and gets its name once it is checked.
"""

import hashlib
import sys
import time
from pathlib import Path

# A part that has not grown for so long is left from a broken connection.
STALE_S = 600


def _state(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _is(sha256: str, path: Path) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == sha256


def holds(folder: Path, sha256: str, token: str) -> bool:
    path, note = folder / sha256, folder / f"{sha256}.checked"
    if path.exists() and note.exists() and note.read_text(encoding="utf-8") == _state(path):
        return True
    for candidate in filter(Path.exists, (path, folder / f"{sha256}.{token}.part")):
        if _is(sha256, candidate):
            candidate.replace(path)
            note.write_text(_state(path), encoding="utf-8")
            return True
        candidate.unlink()
    return False


if __name__ == "__main__":
    store, own = Path(sys.argv[1]), sys.argv[2]
    for part in store.glob("*.part"):
        if own not in part.name and time.time() - part.stat().st_ctime > STALE_S:
            part.unlink(missing_ok=True)
    print(*(each for each in sys.argv[3:] if not holds(store, each, own)))
