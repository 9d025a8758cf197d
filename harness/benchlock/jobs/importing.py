"""`benchlock import`."""

import json
from pathlib import Path

from benchlock.imports import rows
from benchlock.imports.result import result_of
from benchlock.spec import limits
from benchlock.spec.errors import BadInputError
from benchlock.spec.files import read_text, write_whole
from benchlock.spec.folder import RunFolder
from benchlock.spec.redaction import Redactor
from benchlock.spec.result import Result
from benchlock.spec.schemas import validate_result


def import_file(file: Path, out: Path, hardware: str | None) -> Result:
    file, folder = file.expanduser(), RunFolder(out.expanduser())
    if folder.path.exists() and (not folder.path.is_dir() or any(folder.path.iterdir())):
        raise BadInputError(f"{out} already exists. Name a new folder with --out.")
    # An old editor saves the plus-minus sign as one byte.
    text = read_text(file, limits.IMPORT_BYTES, fallback="latin-1")
    redactor = Redactor.for_this_machine()
    found = result_of(rows.read(text, file), file.stem, hardware, file)
    data = redactor.data(found.model_dump(mode="json"))
    result = validate_result(data, file)
    write_whole(folder.path / "imported.txt", redactor.data(text))
    write_whole(folder.result_file, json.dumps(data, indent=1) + "\n")
    return result
