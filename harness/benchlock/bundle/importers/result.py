"""The rows of one file as a result."""

import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from pydantic import ValidationError

from benchlock import __version__
from benchlock.analysis.judge import METHOD
from benchlock.base.errors import BadInputError
from benchlock.base.spelling import folded
from benchlock.bundle.importers import cells, fields, identity
from benchlock.bundle.importers.rows import Found, Row
from benchlock.manifest.params import PROTOCOL, work_of
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.recipes.card_names import card_name
from benchlock.recipes.catalog import catalog
from benchlock.recipes.stack import EngineBuild, Stack
from benchlock.records.environment import Environment, RuntimeInfo
from benchlock.records.machine import Hardware, Host
from benchlock.records.result import Result


def _distinct(rows: Sequence[Row], key: str) -> list[str]:
    return list(dict.fromkeys(str(row.values[key]) for row in rows if row.values.get(key)))


def _spell_alike(rows: Sequence[Row]) -> None:
    """A name that was typed again in another case or spacing is no other machine."""
    first: dict[str, str] = {}
    for row in rows:
        for key in ("backends", "cpu_info", "gpu_info"):
            if isinstance(text := row.values.get(key), str):
                row.values[key] = first.setdefault(folded(text).rstrip("."), text.strip())


def _hardware(tests: Sequence[cells.Test], named: str | None, source: object) -> Hardware:
    if named:
        name = card_name(named) or ""
        if card := catalog().cards.get(name):
            return Hardware(name=name, title=card.title)
        return Hardware(name="unknown", title=named)
    rows = [each.row for each in tests if each.params.device != "cpu"]
    if not rows:
        return Hardware(name="cpu", title="CPU")
    # Vulkan adds its driver's name in brackets.
    names = (re.sub(r" \([^()]*\)$", "", each) for each in _distinct(rows, "gpu_info"))
    devices = list(dict.fromkeys(names))
    if len(devices) > 1:
        raise BadInputError(
            f"{source} has results of {' and of '.join(devices[:2])}, and a run has one machine. "
            "Put each in a file of its own, or name the one card with --hardware."
        )
    has_gpu = any(each.params.device == "gpu" for each in tests)
    unnamed = "an unnamed GPU" if has_gpu else "an unnamed device"
    return Hardware(name="unknown", title=devices[0] if devices else unnamed)


def _began(rows: Sequence[Row]) -> datetime:
    for text in _distinct(rows, "test_time"):
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(text).astimezone(UTC)
    return datetime.now(UTC)


@contextmanager
def _reading(row: Row, source: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        problem = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            problem = f"{first['loc'][0]} cannot be {str(first['input'])[:40]}"
        raise BadInputError(
            f"{source}, {row.place}: {problem}. Import what llama-bench printed, "
            "not what a spreadsheet made of it."
        ) from error


def _tests(found: Found, hardware: str | None) -> Iterator[cells.Test]:
    # Files in different folders often share a name, such as ggml-model-q4_0.gguf.
    named, looks = [], defaultdict(set)
    for row in found.rows:
        with _reading(row, found.source):
            name, look = fields.model_name(row), fields.look_of(row)
        named.append((row, name, look))
        looks[name].add(look.key)
    for row, name, look in named:
        is_shared = len(looks[name]) > 1 and fields.file_name(row)
        model = f"{name} ({look.name}, {look.size})" if is_shared else name
        with _reading(row, found.source):
            yield from cells.tests_of(row, model, hardware)


def result_of(found: Found, name: str, hardware: str | None) -> Result:
    _spell_alike(found.rows)
    rows, tests = found.rows, list(_tests(found, hardware))
    alike = [work_of(each.params, PROTOCOL) for each in tests]
    described = zip(tests, identity.arguments([each.row for each in tests], alike), strict=True)
    made = [cells.cell_of(test, args, n) for n, (test, args) in enumerate(described, 1)]
    processors = _distinct(rows, "cpu_info")
    builds = {
        fields.engine_name(row): EngineBuild(
            kind="llama.cpp",
            version=str(row.values.get("build_commit") or "of an unknown build"),
            pinned=False,
            binaries={},
        )
        for row in rows
    }
    environment = Environment(
        hardware=_hardware(tests, hardware, found.source),
        host=Host(cpu=processors[0] if len(processors) == 1 else None),
        runtime=RuntimeInfo(name="unknown"),
        stack=Stack(
            id=BuildInputs().id, image="unknown", backend=None, files={}, arguments={}, engines={}
        ),
        engines=builds,
    )
    return Result(
        schema=1,
        method=METHOD,
        benchlock_version=__version__,
        run_id=str(uuid.uuid4()),
        created_at=_began(rows),
        kind="run",
        origin="imported",
        salt="",
        manifest={"name": name},
        environment=environment,
        idle_power_w={},
        models={},
        cells=made,
        left_out=found.left_out,
    )
