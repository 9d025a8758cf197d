"""Reading a command's figures from its JSON or by the manifest's patterns."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from benchlock.base.ansi import without_escapes
from benchlock.base.errors import LaunchError
from benchlock.base.files import without_halves
from benchlock.base.units import MILLISECOND, SECOND
from benchlock.engines.process import Output
from benchlock.manifest.engine import FIGURES, Engine

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def read(engine: Engine, output: Output) -> dict[str, Any]:
    """Return the last value of each figure. A figure that is missing is an error, and never 0."""
    everything = without_escapes("\n".join(line.text for line in output.lines))
    values: dict[str, Any] = {}
    for pattern in engine.patterns:
        matches = list(re.finditer(pattern, everything, re.MULTILINE))
        if not matches:
            raise LaunchError(f"nothing that the command printed matches {pattern}")
        values |= {name: text for name, text in matches[-1].groupdict().items() if text is not None}
    objects = list(_objects(without_halves(output.stdout)))[::-1]
    for name, path in engine.json_.items():
        candidates = (_at(printed, path) for printed in objects)
        if (value := next((value for value in candidates if value is not None), None)) is None:
            raise LaunchError(f'no JSON that the command printed has "{path}"')
        values[name] = value
    if not (engine.patterns or engine.json_ or engine.streams):
        values = {k: obj[k] for obj in objects[::-1] for k in FIGURES if _at(obj, k) is not None}
        if not values.keys() - {"text"}:
            raise LaunchError('the command printed no figure; name them in "patterns" or "json"')
    return {name: str(v) if name == "text" else _number(name, v) for name, v in values.items()}


def _objects(text: str) -> Iterator[Any]:
    """Yield the JSON values that begin a line, among whatever else is printed."""
    decoder = json.JSONDecoder()
    end = 0
    for start in re.finditer(r"^[ \t]*(?=[{\[])", text, re.MULTILINE):
        if start.end() >= end:
            try:
                value, end = decoder.raw_decode(text, start.end())
            except (ValueError, RecursionError):
                continue
            yield value


def _at(value: Any, path: str) -> Any:
    for part in path.split("."):
        try:
            value = value[int(part) if isinstance(value, list) else part]
        except (LookupError, TypeError, ValueError):
            return None
    return value


def _number(name: str, value: object) -> float:
    text = str(value).strip()
    try:
        number = float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
    except ValueError:
        number = math.nan
    if not 0 <= number < 1e12 or (name.endswith("_tokens") and number % 1):
        raise LaunchError(f'the command gave "{text[:40]}" for {name}, which cannot be one')
    return number


def as_fields(values: dict[str, float]) -> dict[str, Any]:
    """Convert a command's figures to the fields of a sample."""
    fields: dict[str, Any] = {}
    for name, number in values.items():
        phase, _, unit = name.partition("_")
        if unit == "tokens":
            fields[name] = int(number)
        elif unit == "tok_s":
            fields["rates"] = fields.get("rates", {}) | {name: number}
        else:
            fields[f"{phase}_ns"] = round(number * (SECOND if unit == "s" else MILLISECOND))
    return fields | {"decode_tokens": fields.get("output_tokens")}
