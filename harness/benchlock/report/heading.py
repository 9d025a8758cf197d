"""A result's heading: what ran, and on what."""

import re
from collections.abc import Iterable, Iterator

from benchlock.analysis.compare.run_cell import RunCell
from benchlock.records.comparison import Reproduction
from benchlock.records.result import Cell, Result
from benchlock.records.samples import Evidence
from benchlock.report import changes

READY_BUILD = "conda-forge's ready build"


def ready_build(result: Result, cells: Iterable[Cell]) -> str | None:
    """What must stand beside the figures of these cells, if `--prebuilt` made any."""
    builds = result.environment.engines
    ready = [c for c in cells if (build := builds.get(c.params.engine)) and build.prebuilt]
    text = f"{READY_BUILD}, not the pinned one"
    if any(cell.params.device == "cpu" for cell in ready):
        return f"{text}; on a CPU it measured 2 to 2.8 times slower, being compiled for SSE3 only"
    return text if ready else None


def _evidence(result: Result, key: str, name: str) -> Iterator[Evidence]:
    cells = (cell for cell in result.cells if getattr(cell.params, key) == name)
    return (launch.evidence for cell in cells for launch in cell.launches)


def is_elsewhere(result: Result) -> bool:
    """Whether its hardware is only the client's."""
    ran = (RunCell(result, cell) for cell in result.cells if cell.status != "skipped")
    has_engines = result.origin == "measured" and bool(result.environment.engines)
    return has_engines and all(each.is_elsewhere for each in ran)


def machine(result: Result) -> str:
    environment = result.environment
    if is_elsewhere(result):
        return "outside servers" if len(environment.engines) > 1 else "an outside server"
    if environment.hardware.name == "cpu" and environment.host.cpu:
        return f"CPU ({environment.host.cpu})"
    return environment.hardware.title


def left_out(result: Result) -> str:
    """Of an imported file."""
    count = len(result.left_out)
    return f"{count} of the file's rows {'is' if count == 1 else 'are'} left out" if count else ""


def title(result: Result) -> str:
    return f"{result.manifest.get('name')} on {machine(result)}"


def heading(result: Result) -> Iterator[str]:
    environment = result.environment
    yield title(result)
    if result.origin == "imported":
        yield "imported from llama-bench's output, and unverified"
        yield from filter(None, [left_out(result)])
        yield from environment.engines
        looks = {c.params.model: c.imported.look for c in result.cells if c.imported}
        yield from (f"{n}: {e.parameters} parameters" for n, e in looks.items() if e.parameters)
        if len({tuple(cell.params.args) for cell in result.cells}) == 1:
            yield from (f"with {each}" for each in result.cells[0].params.args)
    else:
        yield from _comparison(result)
        yield from stack_lines(result)


def _comparison(result: Result) -> Iterator[str]:
    comparison = result.comparison
    if isinstance(comparison, Reproduction):
        relation = "a reproduction of" if comparison.same_hardware else "a comparison with"
        theirs = comparison.original
        yield f"{relation} run {theirs.run_id[:8]}, bundle sha256 {theirs.bundle_sha256[:12]}"
    sides = result.ab.sides if result.ab else {}
    yield from (f"{name}: {changes.side_text(side)}" for name, side in sides.items())


def stack_lines(result: Result) -> Iterator[str]:
    environment, sides = result.environment, result.ab.sides if result.ab else {}
    options = dict.fromkeys(side.options for side in sides.values() if side.revision)
    yield from (f"compiled with {each}" for each in options if each)
    compiled = [name for side in sides.values() if side.revision for name in side.engines]
    base = environment.stack.base
    unpinned = f", {base.origin} base" if base and base.origin != "digest" else ""
    stack = f", stack {environment.stack.id[:12]}{unpinned}" if environment.stack.engines else ""
    scheduled = " under Slurm" if environment.runtime.scheduler else ""
    yield f"{environment.runtime.name} runtime{scheduled}{stack}"
    for name, build in environment.engines.items():
        if name in compiled:
            continue
        version = re.sub(r"([0-9a-f]{12})[0-9a-f]{28,}", r"\1", build.version or "your own build")
        reported = (e.version for e in _evidence(result, "engine", name) if e.version)
        if build.outside:
            version = f"{next(reported, '')} at a {build.outside} URL".lstrip()
        elif not build.version and build.kind == "openai":
            version = next(reported, version)
        remark = ready_build(result, (c for c in result.cells if c.params.engine == name))
        remark = remark or ("" if build.pinned else "unpinned")
        yield f"{name}: {build.kind} {version}" + (f", {remark}" if remark else "")
    for name, weights in result.models.items():
        is_config = weights.source.endswith("#config")
        what: str = "a config, with random weights" if is_config else weights.format
        if shape := weights.shape:
            what = f"{shape.architecture} {shape.parameters / 1e9:.3g}B {shape.quant or ''}".strip()
        yield f"{name}: {what}, sha256 {weights.sha256[:12]}"
    for name in dict.fromkeys(cell.params.model for cell in result.cells):
        served = {(e.model, e.weights_sha256) for e in _evidence(result, "model", name) if e.model}
        for model, sha256 in sorted(served, key=str):
            yield f"{name}: served as {model}" + (f", sha256 {sha256[:12]}" if sha256 else "")
