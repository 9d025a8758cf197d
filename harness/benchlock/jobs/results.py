"""Opening what a run wrote."""

import os
from pathlib import Path

from benchlock.analysis.judge import judge
from benchlock.spec.errors import BadInputError
from benchlock.spec.files import read_json
from benchlock.spec.folder import RunFolder
from benchlock.spec.result import Result
from benchlock.spec.schemas import validate_result


def load(run: str | os.PathLike[str]) -> Result:
    """The validated result of a run folder, or of a result.json.

    A run that was cut short is judged from its journal; its unfinished cells are `failed`.
    """
    path = Path(run).expanduser()
    folder = RunFolder(path)
    file = path if path.is_file() else folder.result_file
    if file.is_file():
        return validate_result(read_json(file), file)
    if folder.plan_file.is_file():
        return judge(folder.plan(), folder.journal())
    raise BadInputError(f"{path} is not a run folder: it has no result.json. Check the path.")
