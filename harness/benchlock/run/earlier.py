"""An earlier run as the thing to measure: its manifest, made ready to run again."""

import logging
from pathlib import Path
from typing import Any

from benchlock import cache
from benchlock.base.errors import BadInputError
from benchlock.bundle import archive, signing
from benchlock.manifest import withheld
from benchlock.manifest.manifest import Manifest, as_list
from benchlock.manifest.params import PROTOCOL, Params
from benchlock.records.comparison import SIDES
from benchlock.records.folder import FLEET, RunFolder
from benchlock.records.plan import Plan
from benchlock.records.study import STUDY

log = logging.getLogger(__name__)
_TABLES = ("engines", "models")


def run_at(path: Path) -> RunFolder | None:
    """Return the run that a path names, if it names one. For a study, that is its first round."""
    if path.name in ("result.json", "plan.json", STUDY):
        path = path.parent
    if path.is_file() and archive.is_bundle(path):
        raise BadInputError(f"{path} is a bundle. To run it again, use `benchlock reproduce`.")
    if any((top / signing.SIGNATURE).is_file() for top in (path, path.parent)) and path.is_dir():
        # Its manifest may name commands, images and the variables that hold the user's keys.
        raise BadInputError(
            f"{path} is from an unpacked bundle, which may be a stranger's. Use `benchlock "
            "reproduce` on the bundle, or read its manifest.toml and then name that file."
        )
    if RunFolder(path).plan_file.is_file():
        return RunFolder(path)
    inner = sorted(plan.parent for plan in path.glob("*/plan.json"))
    if inner and ((path / STUDY).is_file() or (path / FLEET).is_file()):
        if (path / STUDY).is_file() or len(inner) == 1:
            return RunFolder(inner[0])
        raise BadInputError(f"{path} is a folder of runs. Name one, such as {inner[-1]}.")
    return None


def manifest_of(run: RunFolder) -> tuple[Path, dict[str, Any]]:
    """Return the path and the data of a run's manifest, reduced to the tests that the run chose."""
    plan = run.plan()
    data = dict(plan.manifest)
    if plan.ab_plan:
        names = " with ".join(f'"{side.name}"' for side in plan.ab_plan.sides.values())
        log.info("%s is an A/B, which compared %s. `run` measures the second.", run.path, names)
        data |= {key: _without_sides(data[key]) for key in _TABLES}
    if not (run.path.parent / STUDY).is_file():
        data["benchmarks"] = [_as_chosen(table, data, plan) for table in data["benchmarks"]]
    # A relative path started at the manifest's first folder, which the run did not store.
    for name, model in data["models"].items():
        if _is_relative(model.get("path")):
            weights = plan.models.get(name)
            place = weights and not weights.conversion and cache.place_of(weights.sha256)
            is_same_file = place and place.name == Path(model["path"]).name
            model["path"] = str(place if is_same_file else Path(model["path"]).absolute())
    for engine in data["engines"].values():
        relative = (key for key in ("path", "cwd") if _is_relative(engine.get(key)))
        engine |= {key: str(Path(engine[key]).absolute()) for key in relative}
    return run.path / "manifest.toml", data


def sides_of(run: RunFolder, data: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the manifest's data for each side of an A/B whose engines or models made its sides."""
    plan = run.plan()
    stored = plan.ab_plan.sides if plan.ab_plan else {}
    if any(side.settings or side.revision or side.image for side in stored.values()):
        return {}
    sides = {}
    for suffix, side in stored.items():
        sides[side.name] = data | {
            key: {
                name: plan.manifest[key].get(f"{name}-{suffix}", table)
                for name, table in data[key].items()
            }
            for key in _TABLES
        }
    tables = list(sides.values())
    return sides if len(tables) == len(SIDES) and tables[0] != tables[1] else {}


def _is_relative(path: str | None) -> bool:
    return (
        bool(path) and not str(path).startswith(("/", "~")) and not withheld.MARK.match(str(path))
    )


def _without_sides(tables: dict[str, Any]) -> dict[str, Any]:
    """Return the tables without the copies that an A/B made for its sides."""
    copies = {f"{name}-{side}" for name in tables for side in SIDES}
    return {name: table for name, table in tables.items() if name not in copies}


def _as_chosen(benchmark: dict[str, Any], data: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Return a benchmark that excludes the values which `--only` kept out of the run."""
    axes = {"engine": list(data["engines"]), "model": list(data["models"])} | benchmark
    rules = list(benchmark.get("exclude", ()))
    for key in (key for key in axes if key in Params.model_fields.keys() - {*PROTOCOL, "args"}):
        used = [getattr(cell.params, key) for cell in plan.cells]
        if plan.ab_plan:
            # An A/B's cells name the copies of the tables that it made for its sides.
            used += [name.removesuffix(f"-{side}") for name in map(str, used) for side in SIDES]
        if unused := [value for value in as_list(axes[key]) if value not in used]:
            rules += [] if {key: unused} in rules else [{key: unused}]
    return benchmark | ({"exclude": rules} if rules else {})


def with_server_names(manifest: Manifest) -> Manifest:
    """Return a stored manifest with its servers' names, which only the user's account has."""
    engines = dict(manifest.engines)
    for name, engine in manifest.engines.items():
        mark = withheld.SERVER_MARK.search(engine.url or "")
        if mark and (host := withheld.remembered_server(mark[0])):
            engines[name] = engine.model_copy(update={"url": mark.string.replace(mark[0], host)})
    return manifest.model_copy(update={"engines": engines})
