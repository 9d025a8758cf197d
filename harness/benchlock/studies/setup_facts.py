"""What must stay the same in all rounds of a study: the machine, the engine and the weights."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchlock.records.plan import Plan
from benchlock.records.result import Result
from benchlock.records.study import Question

Fact = tuple[str, str, object]
"""A description for people, the name of the thing in the manifest, and its value."""
_TABLES = {"engines": "engine or server", "models": "model", "prompts": "prompt"}


def of_manifest(manifest: dict[str, Any]) -> Iterator[Fact]:
    """Yield the engines, models and prompts of a stored manifest."""
    for table, what in _TABLES.items():
        for name, value in manifest.get(table, {}).items():
            # A paired round adds a copy of its engine for each side, which may move to a commit.
            original = name.removesuffix("-base").removesuffix("-head")
            if table != "engines" or original == name or original not in manifest[table]:
                yield what, name, value


def of_run(run: Plan | Result, question: Question, with_rebuilt: bool = False) -> Iterator[Fact]:
    """Yield what a round ran on, with what an external server said of itself.

    An engine with a `build` command is built again for each round, not always to the same bytes,
    so its files count only if `with_rebuilt` is set.
    """
    environment = run.environment
    machine = environment.hardware.name, environment.host.cpu, environment.runtime.name
    yield "machine or runtime", "", machine
    yield from of_manifest(run.manifest)
    for name, weights in run.models.items():
        yield "weights", f"{name} {weights.format}", weights.sha256
    for name, build in () if question.compares_builds else environment.engines.items():
        if with_rebuilt or not run.manifest.get("engines", {}).get(name, {}).get("build"):
            yield "engine's build", "", (build.version, build.binaries)
    if isinstance(run, Result) and any(build.outside for build in environment.engines.values()):
        for launch in (launch for cell in run.cells for launch in cell.launches):
            for key in ("version", "weights_sha256", "model", "slots"):
                if value := getattr(launch.evidence, key):
                    yield f"server's {key.removesuffix('_sha256')}", "", value


def first_change(facts: Iterable[Fact]) -> str | None:
    """Return the description of the first fact that has two values, if one has."""
    seen: dict[tuple[str, str], object] = {}
    changes = (what for what, name, value in facts if seen.setdefault((what, name), value) != value)
    return next(changes, None)


def changed(question: Question, results: Sequence[Result]) -> str | None:
    """Return what differs between these rounds, if anything does."""
    return first_change(fact for result in results for fact in of_run(result, question))
