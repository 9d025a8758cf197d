"""A result as llama-bench's own table, which is what llama.cpp's scoreboards take."""

from benchlock.analysis.compare.run_cell import RunCell, engine_versions
from benchlock.base.errors import BadInputError
from benchlock.manifest.params import ALL_LAYERS, layer_count, short_name
from benchlock.records.result import Result
from benchlock.report.heading import left_out, machine, prebuilt_remark
from benchlock.report.layout import Table
from benchlock.report.text import markdown

_SETTINGS = {"n_ubatch": "ubatch", "type_k": "cache_type_k", "type_v": "cache_type_v"}
_OPTIONAL = {"n_batch": "logical_batch", "n_cpu_moe": "cpu_moe_layers", "sm": "split_mode"}
_OPTIONAL |= {"ts": "tensor_split", "mmap": "mmap"}
_USUAL = {"n_ubatch": {"512"}, "type_k": {"f16"}, "type_v": {"f16"}, "args": {""}}


def _optional(value: object) -> str:
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def _row(run_cell: RunCell) -> dict[str, str]:
    cell = run_cell.cell
    look = run_cell.look
    params = run_cell.known
    metric = cell.metrics[f"{params.workload}_tok_s"]
    reported = cell.launches[0].evidence.report if cell.launches else {}
    ran = run_cell.conditions.reported("flash_attention")
    attention = params.flash_attention if ran is None else ran
    layers = layer_count(params)
    return {
        "model": str(reported.get("model_type") or (look.name if look else params.model)),
        "size": look.size if look else "",
        "params": look.parameters if look else "",
        "backend": cell.imported.backend if cell.imported else str(reported.get("backends", "")),
        "ngl": "" if layers is None else str(99 if layers == ALL_LAYERS else layers),
        "threads": str(params.threads or ""),
        **{name: str(getattr(params, key) or "") for name, key in _SETTINGS.items()},
        **{name: _optional(getattr(params, key)) for name, key in _OPTIONAL.items()},
        "fa": str(int(attention)) if isinstance(attention, bool) else attention or "",
        "args": " ".join(params.args),
        "test": short_name(params),
        "t/s": " ± ".join(f"{n:.2f}" for n in (metric.mean, metric.stdev) if n is not None),
    }


def _caveats(run_cells: list[RunCell]) -> str:
    """Say what a reader would wrongly assume, such as that a missing column is at its default."""
    checks = (check for run_cell in run_cells for check in run_cell.cell.checks)
    caveats = {
        "Not from llama.cpp": {e.cell.params.engine for e in run_cells if e.kind != "llama.cpp"},
        "Unknown": {key for run_cell in run_cells for key in run_cell.conditions.unknown},
        "Checks that warn": {check.name for check in checks if check.outcome == "warn"},
    }
    return "".join(
        f" {what}: {', '.join(sorted(names))}." for what, names in caveats.items() if names
    )


def _of_engine(run_cells: list[RunCell]) -> list[str]:
    """Return the table of one engine's cells, and the line that names its build."""
    rows = list(map(_row, run_cells))
    values = {name: {row[name] for row in rows} for name in rows[0]}
    hidden = {name for name, column in values.items() if column in ({""}, _USUAL.get(name))}
    if all(c.cell.params.device == "gpu" for c in run_cells) and len(values["threads"]) == 1:
        hidden.add("threads")
    head = [name for name in values if name not in hidden]
    figures = frozenset(head) - {"model", "backend", "args"}
    table = Table(head, [[row[name] for name in head] for row in rows], figures)
    first = run_cells[0]
    known = engine_versions(first.run).get(first.cell.params.engine)
    version = first.conditions.reported("version") or known
    if remark := prebuilt_remark(first.run, (run_cell.cell for run_cell in run_cells)):
        # The commit that a prebuilt binary prints is not llama.cpp's.
        version = f"{known}, {remark}"
    return ["\n".join(markdown.table(table)), f"build: {markdown.text(version or 'unknown')}"]


def render(result: Result) -> str:
    run_cells = [
        RunCell(result, cell)
        for cell in result.cells
        if cell.status == "ok" and cell.params.workload in ("prefill", "decode")
    ]
    if not run_cells:
        raise BadInputError(
            "A scoreboard lists valid prefill and decode tests, and this run has none. "
            "Use --format md."
        )
    blocks = [f"Device 0: {markdown.text(machine(result))},"]
    for engine in dict.fromkeys(run_cell.cell.params.engine for run_cell in run_cells):
        blocks += _of_engine([c for c in run_cells if c.cell.params.engine == engine])
    source = "Imported and unverified" if result.origin == "imported" else "Measured by benchlock"
    source += f"; {left_out(result)}" if result.left_out else ""
    legend = f"{source}. ± is the standard deviation of all repeats."
    return "\n\n".join([*blocks, f"{legend}{markdown.text(_caveats(run_cells))}\n"])
