"""The pydantic base classes, and the one message that a failed validation becomes."""

import json
import re
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from benchlock.base.errors import BadInputError, nearest
from benchlock.base.spelling import spelling_of

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Model = TypeVar("Model", bound=BaseModel)


class Record(BaseModel):
    """Data that benchlock writes. Unknown fields are ignored, so later releases can add some."""

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Typed(Record):
    """Data that a person types, in which an unknown key or a wrong type is an error."""

    model_config = ConfigDict(extra="forbid", strict=True, validate_by_name=False)


def parse(model: type[Model], data: Any, source: object) -> Model:
    """Validate data against a model, or raise one error that names `source` and the place."""
    try:
        if issubclass(model, Typed):
            data = spelling_of(model).clean(data)
        return model.model_validate(data)
    except ValidationError as error:
        # A misspelt key also makes the right one missing. The misspelling is the cause.
        errors = sorted(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        raise BadInputError(_message(model, data, errors, source)) from error
    except ValueError as error:
        raise BadInputError(f"{source}: {error}") from error


def place(path: tuple[int | str, ...]) -> str:
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path).lstrip(".")


def _message(model: type[BaseModel], data: Any, errors: list[ErrorDetails], source: object) -> str:
    first = errors[0]
    path = _path_in(data, first["loc"])
    if first["type"] == "extra_forbidden":
        key = str(path[-1])
        path = path[:-1]
        _, table = spelling_of(model).at(list(map(str, path)))
        problem = f'unknown key "{key}". {nearest(key, table.keys)}'
    elif first["type"] == "missing" and first["loc"] == ("schema",) and issubclass(model, Typed):
        problem = '"schema" is missing. Begin the file with the line schema = 1.'
    elif first["type"] == "missing":
        problem = f'"{first["loc"][-1]}" is missing. Add it.'
    elif first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
        problem += "" if problem.endswith((".", "?")) else "."
    else:
        # A union reports one error per member. The most deeply nested one is the most specific.
        related = [(_path_in(data, error["loc"]), error) for error in errors]
        path = max((at for at, _ in related if at[: len(path)] == path), key=len)
        here = [error for at, error in related if at == path]
        here = [error for error in here if error["type"] != "list_type"] or here
        wants = dict.fromkeys(error["msg"].removeprefix("Input should be ") for error in here)
        value = json.dumps(here[0]["input"], default=str, ensure_ascii=False)[:80]
        problem = f"{value} does not fit. Expected: {'; or '.join(wants)}."
        if re.fullmatch(r'"(-?[\d.]+|true|false)"', value) and any(map(_wants_no_text, here)):
            problem += " Write it without the quotes."
    return f"{source}, {place(path)}: {problem}" if path else f"{source}: {problem}"


def _wants_no_text(error: ErrorDetails) -> bool:
    expected = str(error.get("ctx", {}).get("expected"))
    return error["type"] in ("int_type", "float_type", "bool_type") or expected.isdigit()


def _path_in(data: Any, location: tuple[int | str, ...]) -> tuple[int | str, ...]:
    """Return the location without the names that pydantic gives to the members of a union."""
    path = []
    for part in location:
        is_index = isinstance(data, list) and isinstance(part, int)
        if is_index or (isinstance(data, dict) and part in data):
            data = data[part]
            path.append(part)
    return tuple(path)
