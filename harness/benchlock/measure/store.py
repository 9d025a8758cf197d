"""The store of weights on a remote host, where each file is named by its hash.

`python -m benchlock.measure.store FOLDER TOKEN SHA256...` prints the hashes that the store lacks.
A file arrives as SHA256.TOKEN.part, and gets its final name once its hash is checked.
"""

import hashlib
import sys
import time
from pathlib import Path

# A part that has not grown for this long was left by a broken connection.
STALE_S = 600


def _state(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _has_hash(sha256: str, path: Path) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == sha256


def holds(folder: Path, sha256: str, token: str) -> bool:
    path = folder / sha256
    note = folder / f"{sha256}.checked"
    if path.exists() and note.exists() and note.read_text(encoding="utf-8") == _state(path):
        return True
    for candidate in filter(Path.exists, (path, folder / f"{sha256}.{token}.part")):
        if _has_hash(sha256, candidate):
            candidate.replace(path)
            note.write_text(_state(path), encoding="utf-8")
            return True
        candidate.unlink()
    return False


if __name__ == "__main__":
    store = Path(sys.argv[1])
    upload = sys.argv[2]
    for part in store.glob("*.part"):
        if upload not in part.name and time.time() - part.stat().st_ctime > STALE_S:
            part.unlink(missing_ok=True)
    print(*(digest for digest in sys.argv[3:] if not holds(store, digest, upload)))
