"""Finding where a stored result differs from what the current method gives for its samples."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from benchlock.base.validation import place
from benchlock.manifest.params import describe
from benchlock.records.result import Result

_is_close = partial(math.isclose, rel_tol=1e-9, abs_tol=1e-9)
# The values of these keys are not compared, since wording may change without a new method.
_PROSE = {"benchlock_version", "method", "detail", "reason", "refused", "differs"}
# In a summary, each of these keys stands for its whole table, whose other values change with it.
_MAIN_KEYS = ("mean", "ratio", "change_percent", "outcome")
# A method has revised how these are derived, so an older result may rightly state other values.
_REVISED_IN_CELLS = {"mbu", "mfu", "checks", "unknown"}
_REVISED_IN_REPRODUCTIONS = {"ci_percent", "more_launches", "supported_percent", "within_percent"}


class Difference(NamedTuple):
    """One value as it was stored and as it should be, with its path in the JSON."""

    at: tuple[int | str, ...]
    stated: Any
    due: Any

    @property
    def place(self) -> str:
        return place(self.at)

    def __str__(self) -> str:
        return f"{self.place} is {str(self.stated)[:60]}, and should be {str(self.due)[:60]}"


def between(stated: Result, due: Result) -> Iterator[Difference]:
    """Yield each value of a stored result that is not what its samples give, wording aside."""
    if stated == due:
        return iter(())
    return differences(stated.model_dump(mode="json"), due.model_dump(mode="json"))


def is_revision(difference: Difference, due: Result) -> bool:
    """Return whether a change of method explains a difference in an older result."""
    at = difference.at
    if difference.stated is None or (at[-1], difference.due) == ("verdict", "inconclusive"):
        return True
    if at[0] == "cells" and at[2:] and isinstance(index := at[1], int):
        # Unlike engines used to be compared by their own clocks.
        baseline = due.cells[index].baseline
        is_across_engines = at[2] == "baseline" and bool(baseline and baseline.differs)
        return is_across_engines or not _REVISED_IN_CELLS.isdisjoint(at[2:4])
    is_reproduction = due.kind == "reproduction" and at[:2] == ("comparison", "cells")
    return is_reproduction and not _REVISED_IN_REPRODUCTIONS.isdisjoint(at)


def differences(stated: Any, due: Any, at: tuple[int | str, ...] = ()) -> Iterator[Difference]:
    """Yield each place where two JSON values differ by more than wording or rounding."""
    if isinstance(stated, dict) and isinstance(due, dict):
        for key in dict.fromkeys([*stated, *due]):
            if at[-1:] == ("unknown",) and key in stated and key in due:
                continue
            if key not in _PROSE or "metrics" in at:
                yield from differences(stated.get(key), due.get(key), (*at, key))
    elif isinstance(stated, list) and isinstance(due, list) and len(stated) == len(due):
        for index, pair in enumerate(zip(stated, due, strict=True)):
            if pair[0] != pair[1]:
                yield from differences(*pair, (*at, index))
    elif isinstance(stated, float) and isinstance(due, float) and _is_close(stated, due):
        return
    elif stated != due:
        yield Difference(at, stated, due)


def summary(stated: Result, due: Result) -> list[str]:
    """Return a readable line for each corrected figure or check, under the name of its test."""
    changes = list(differences(_with_named_checks(stated), _with_named_checks(due)))
    tables = {change.at[:-1] for change in changes if change.at[-1] in _MAIN_KEYS}
    lines = []
    for at, old, new in changes:
        is_part = at[-1] not in _MAIN_KEYS and any(at[:n] in tables for n in range(len(at)))
        is_added = at[:2] == ("comparison", "cells") and old is None
        if is_part or is_added or at[2:3] == ("unknown",):
            continue
        name = at[:-1] if at[-1] in _MAIN_KEYS else at
        why = None
        text = place(name)
        if at[0] == "cells" and at[2:] and isinstance(index := at[1], int):
            cell = due.cells[index]
            text = place(name[2:]).removeprefix("metrics.")
            reasons = cell.unknown | {"status": cell.reason}
            reasons |= {f"checks.{c.name}": c.detail for c in cell.checks if c.outcome != "pass"}
            why = reasons.get(text)
            text = f"test {index + 1} ({describe(cell.params)}): {text}"
        lines.append(f"{text} was {_shown(old)}, and is {_shown(new)}{f': {why}' if why else ''}")
    return lines


def _with_named_checks(result: Result) -> dict[str, Any]:
    data = result.model_dump(mode="json")
    for cell in data["cells"]:
        cell["checks"] = {check["name"]: check for check in cell["checks"]}
    return data


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return next((_shown(value[key]) for key in _MAIN_KEYS if key in value), "present")
    if isinstance(value, list):
        return f"a list of {len(value)}"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return "absent" if value is None else str(value)[:60]
