"""Write the folder to send back and its archive, without the names of user, host or GPU."""

import io
import re
import tarfile
from pathlib import Path

from benchlock.base.files import write_atomically
from benchlock.records.redaction import Redactor

WRITTEN = "kit.files"
_IDENTIFIERS = re.compile(
    r"(?im)^(.*\b(?:serial|uuid|guid|pdi|unique[ _]id|hive_id|host id)\b[^:\n\d]*[: ] *).+$"
)
# nvidia-smi lists other people's programs by their paths and arguments.
_PROGRAMS = re.compile(r"(?m)(^ +Name +: |^\|.*? (?:C|G|C\+G|M\+C) +).*?(?=( +(\d+MiB|N/A) +\|)?$)")


def _cleaned(path: Path, is_sensors: bool, redactor: Redactor) -> bytes:
    content = path.read_bytes()
    if path.name == "gpu_metrics":
        return content
    text = content.decode(errors="replace")
    if is_sensors:
        text = _PROGRAMS.sub(r"\1<removed>", _IDENTIFIERS.sub(r"\1<removed>", text))
    return redactor.prose(text).encode()


def _nameless(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def write(notes: Path, runs: dict[str, Path], out: Path, archive: Path) -> None:
    """Copy the redacted notes and the run folders, which benchlock has redacted itself.

    Files that the user has put into `out` are neither removed nor packed.
    """
    redactor = Redactor.for_this_machine()
    redactor = redactor.model_copy(update={"servers": [redactor.host.partition(".")[0]]})
    folders = {Path(): notes} | {Path("runs", name): folder for name, folder in runs.items()}
    files = {
        place / path.relative_to(folder): path
        for place, folder in folders.items()
        for path in sorted(filter(Path.is_file, folder.rglob("*")))
    }
    if (out / WRITTEN).exists():
        for line in (out / WRITTEN).read_text(encoding="utf-8").splitlines():
            (out / line).unlink(missing_ok=True)
    write_atomically(out / WRITTEN, "".join(f"{name}\n" for name in files))
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, path in files.items():
            is_note = path.is_relative_to(notes)
            is_sensors = path.is_relative_to(notes / "sensors")
            content = _cleaned(path, is_sensors, redactor) if is_note else path.read_bytes()
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_bytes(content)
            tar.add(out / name, f"benchlock-results/{name}", filter=_nameless)
    write_atomically(archive, packed.getvalue())
