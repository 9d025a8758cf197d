"""The heading of a result, which says what ran and on which machine."""

import re
from collections.abc import Iterable, Iterator

from benchlock.analysis.compare.run_cell import RunCell, engine_versions
from benchlock.recipes.stack import EngineBuild
from benchlock.records.comparison import Reproduction, StoredSide
from benchlock.records.result import Cell, Result

PREBUILT = "conda-forge's prebuilt binary"


def prebuilt_remark(result: Result, cells: Iterable[Cell]) -> str | None:
    """Return a warning if any of these cells ran on conda-forge's binary, as with --prebuilt."""
    builds = result.environment.engines
    prebuilt = [c for c in cells if (build := builds.get(c.params.engine)) and build.prebuilt]
    text = f"{PREBUILT}, not benchlock's own build"
    if any(cell.params.device == "cpu" for cell in prebuilt):
        return f"{text}; on a CPU it measured 2 to 2.8 times slower, being compiled for SSE3 only"
    return text if prebuilt else None


def prebuilt_mark(result: Result) -> str:
    """Return " (prebuilt)" if a run used conda-forge's binary, for the caption of a chart."""
    return " (prebuilt)" if prebuilt_remark(result, result.cells) else ""


def short_version(version: str | None) -> str:
    """Return a version with any full commit hash cut to 12 characters.

    A llama.cpp that was built without its git history calls itself build 0 or 1, which is left out.
    """
    named = re.sub(r"^b[01]-", "", version or "")
    return re.sub(r"([0-9a-f]{12})[0-9a-f]{28,}", r"\1", named)


def _engine_texts(result: Result) -> dict[str, str]:
    """Map each engine's name to its kind and its version, as far as that is known."""
    versions = engine_versions(result)
    kinds = {"openai": "OpenAI-compatible server"}
    return {
        name: f"{kinds.get(build.kind, build.kind)} {short_version(versions.get(name))}".strip()
        for name, build in result.environment.engines.items()
    }


def engines_text(result: Result) -> str:
    """List a run's engines with their versions, on one line."""
    return ", ".join(dict.fromkeys(_engine_texts(result).values()))


def side_text(side: StoredSide) -> str:
    """Return the name of an A/B's side, with its commit if benchlock built it."""
    if not (revision := side.revision):
        return side.name
    more = " and uncommitted work" if revision.uncommitted else ""
    return f"{side.name} ({revision.commit[:12]}{more})"


def is_external(result: Result) -> bool:
    """Tell whether every engine of the run is a server that benchlock did not start."""
    builds = result.environment.engines.values()
    return bool(builds) and all(build.outside for build in builds)


def is_elsewhere(result: Result) -> bool:
    """Tell whether all tests ran on other machines, so the recorded hardware is the client's."""
    ran = (RunCell(result, cell) for cell in result.cells if cell.status != "skipped")
    has_engines = result.origin == "measured" and bool(result.environment.engines)
    return has_engines and all(run_cell.is_elsewhere for run_cell in ran)


def machine(result: Result) -> str:
    environment = result.environment
    if is_elsewhere(result):
        return "external servers" if len(environment.engines) > 1 else "an external server"
    if environment.hardware.name == "cpu" and environment.host.cpu:
        return f"CPU ({environment.host.cpu})"
    return environment.hardware.title


def left_out_text(result: Result) -> str:
    """Say how many rows of an imported file could not be read, if any."""
    count = len(result.left_out)
    return f"{count} of the file's rows {'is' if count == 1 else 'are'} left out" if count else ""


def title(result: Result) -> str:
    return f"{result.manifest.get('name')} on {machine(result)}"


def which_run(result: Result) -> str:
    """Return the words that tell this run from others of the same manifest and machine."""
    if result.origin == "imported":
        return "imported and unverified"
    label = f' "{result.label}"' if result.label else ""
    return f"run {result.run_id[:8]}{label} of {result.created_at:%Y-%m-%d}"


def label_and_date(result: Result) -> str:
    """Return a run's label and date as the end of a caption. An imported run has neither."""
    parts = (result.label, f"{result.created_at:%Y-%m-%d}") if result.origin == "measured" else ()
    return "".join(f", {part}" for part in parts if part)


def heading(result: Result) -> Iterator[str]:
    yield title(result)
    if result.origin == "imported":
        yield "imported from llama-bench's output, and unverified"
        yield from filter(None, [left_out_text(result)])
        yield from result.environment.engines
        looks = {c.params.model: c.imported.look for c in result.cells if c.imported}
        for model, look in looks.items():
            if look.parameters:
                yield f"{model}: {look.parameters} parameters"
        if len({tuple(cell.params.args) for cell in result.cells}) == 1:
            yield from (f"with {word}" for word in result.cells[0].params.args)
        return
    yield which_run(result)
    if isinstance(comparison := result.comparison, Reproduction):
        relation = "a reproduction of" if comparison.same_hardware else "a comparison with"
        theirs = comparison.original
        yield f"{relation} run {theirs.run_id[:8]}, bundle sha256 {theirs.bundle_sha256[:12]}"
    sides = result.ab.sides if result.ab else {}
    yield from (f"{name}: {side_text(side)}" for name, side in sides.items())
    yield from software_lines(result)


def software_lines(result: Result) -> Iterator[str]:
    """Yield the lines that name a run's runtime, engines and weights."""
    built_sides = [side for side in result.ab.sides.values() if side.revision] if result.ab else []
    options = dict.fromkeys(side.options for side in built_sides if side.options)
    yield from (f"compiled with {text}" for text in options)
    if not is_external(result):
        yield _runtime(result)
    # The line of a side that was built from a revision has named its commit already.
    compiled = {name for side in built_sides for name in side.engines}
    for name, text in _engine_texts(result).items():
        build = result.environment.engines[name]
        origin = prebuilt_remark(result, (c for c in result.cells if c.params.engine == name))
        if build.outside:
            which = "the same" if build.outside == "loopback" else "another"
            origin = f"at a URL on {which} machine"
        elif not origin and not build.pinned:
            origin = origin_text(build)
        commit = (build.commit or "")[:7]
        commit = "" if commit in text else f"commit {commit}"
        if name not in compiled:
            yield ", ".join(filter(None, (f"{name}: {text}", commit, origin)))
    yield from _weights_lines(result)


def origin_text(build: EngineBuild) -> str:
    """Say where an engine came from, if it is not the one that benchlock pins."""
    if not (origin := build.origin):
        return "not benchlock's pinned build" if build.version else "the user's own build"
    if origin.reference:
        return f"{origin.name} ({origin.reference.rpartition(':')[2][:12]})"
    if origin.revision:
        return f"compiled from {origin.revision.repository or 'a private repository'}"
    return "the user's own build" if origin.source == "local" else origin.name


def _runtime(result: Result) -> str:
    runtime = result.environment.runtime
    stack = result.environment.stack
    text = f"{runtime.name} runtime" + (" under Slurm" if runtime.scheduler else "")
    if runtime.name == "native":
        origins = (build.origin for build in result.environment.engines.values())
        in_image = any(origin and origin.reference for origin in origins)
        text += ", with each image in its own container" if in_image else " (no container)"
    if stack.engines:
        text += f", build recipe {stack.id[:12]}"
    if stack.engines and stack.base and stack.base.origin != "digest":
        is_bootstrapped = stack.base.origin == "debootstrap"
        text += f", on a base image {'from debootstrap' if is_bootstrapped else 'with no digest'}"
    return text


def _weights_lines(result: Result) -> Iterator[str]:
    for name, weights in result.models.items():
        is_config = weights.source.endswith("#config")
        what: str = "a config, with random weights" if is_config else weights.format
        if shape := weights.shape:
            what = f"{shape.architecture} {shape.parameters / 1e9:.3g}B {shape.quant or ''}".strip()
        yield f"{name}: {what}, sha256 {weights.sha256[:12]}"
    yield from dict.fromkeys(
        f"{cell.params.model}: served as {evidence.model}"
        + (f", sha256 {evidence.weights_sha256[:12]}" if evidence.weights_sha256 else "")
        for cell in result.cells
        for evidence in (launch.evidence for launch in cell.launches)
        if evidence.model
    )
