"""Matching cells by their weights and work: between two runs, and to the baseline engine."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

from benchlock.analysis.cell_data import CellData, interface_of
from benchlock.analysis.compare import differences
from benchlock.analysis.compare.run_cell import (
    Conditions,
    RunCell,
    Timed,
    comparable_rates,
    engine_versions,
)
from benchlock.analysis.stats.statistics import ratio, ratio_of_summaries
from benchlock.manifest.params import Params, speculates
from benchlock.recipes.stack import EngineBuild
from benchlock.records.cell_key import MACHINE_SETTINGS, SETTING_KEYS, shared_work
from benchlock.records.comparison import Match, Unpaired
from benchlock.records.plan import Plan, PlannedCell
from benchlock.records.result import Against, Result

Identity = Callable[[RunCell], Hashable]
# These identify weights, the surest first. Cells that one leaves unmatched are tried by the next.
_WEIGHTS: list[Identity] = [lambda c: c.sha256, lambda c: c.served_as, lambda c: c.family]
# An imported row has no hash. Its file's name, if it has one, tells a fine-tune from its base.
_IMPORTED_WEIGHTS: list[Identity] = [
    lambda c: c.look and c.file_name and (c.look.key, c.file_name.lower()),
    lambda c: c.look and c.look.size and c.look.key,
]
# Files of one model differ a little in their parameter count, since some store a tied table twice.
MAX_PARAMETER_FACTOR = 1.5
# An F32 file is eight times the size of a four-bit quant of the same model.
MAX_BYTE_FACTOR = 8


def _keys(run_cell: RunCell, weights: Hashable) -> list[Hashable]:
    """Return the keys by which a cell can be matched, from the strictest to the loosest."""
    key = run_cell.key._replace(weights=weights)
    return [
        (key, json.dumps(run_cell.manifest_table("engine"))),
        key,
        key.without(*MACHINE_SETTINGS),
        key.without("engine", *MACHINE_SETTINGS),
        # Flash attention is the one setting that every imported row states. "auto" is mostly on.
        (key.without(*SETTING_KEYS), bool(run_cell.cell.params.flash_attention)),
        key.without(*SETTING_KEYS),
        key.without("engine", *SETTING_KEYS),
    ]


def _partners(
    bases: list[RunCell], heads: list[RunCell], identities: list[Identity]
) -> dict[str, RunCell]:
    """Map each head cell's id to its base cell. Two cells match only if no third fits as well."""
    partners: dict[str, RunCell] = {}
    for identify in identities:
        taken = {base.cell.id for base in partners.values()}
        groups: dict[tuple[int, Hashable], list[list[RunCell]]] = defaultdict(lambda: [[], []])
        for side, cells in enumerate((bases, heads)):
            for run_cell in filter(identify, cells):
                for looseness, key in enumerate(_keys(run_cell, identify(run_cell))):
                    groups[looseness, key][side].append(run_cell)
        for _, (of_base, of_head) in sorted(groups.items(), key=lambda item: item[0][0]):
            free_bases = [base for base in of_base if base.cell.id not in taken]
            free_heads = [head for head in of_head if head.cell.id not in partners]
            if len(free_bases) == len(free_heads) == 1:
                partners[free_heads[0].cell.id] = free_bases[0]
                taken.add(free_bases[0].cell.id)
    return partners


def _why_no_figure(run_cell: RunCell, side: str) -> str | None:
    """Say why a cell of run A or B has no figure, unless it is ok."""
    cell = run_cell.cell
    outcome = {"failed": "failed", "invalid": "is invalid", "skipped": "was skipped"}
    return None if cell.status == "ok" else f"{side}'s test {outcome[cell.status]}: {cell.reason}"


def _why_unmatched(head: RunCell, bases: list[RunCell], identities: list[Identity]) -> str:
    """Name the first part of the head's key in which no base cell can be its counterpart."""
    if reason := _why_no_figure(head, "B"):
        return reason
    if not (same_work := [base for base in bases if base.key.work == head.key.work]):
        return _nearest_work(head, bases)

    def agreements(base: RunCell) -> list[bool]:
        pairs = ((identify(base), identify(head)) for identify in identities)
        return [one == other for one, other in pairs if one and other]

    same_weights = [base for base in same_work if any(agreements(base))]
    if any(base.cell.status != "skipped" for base in same_weights):
        return "the runs did this test in several variants, and none of A's is left to match it"
    unidentified = [base for base in same_work if not agreements(base)]
    for base in same_weights + unidentified:
        if reason := _why_no_figure(base, "A"):
            return reason
    what = "weights that are not known to be the same" if unidentified else "other weights"
    is_imported = identities is _IMPORTED_WEIGHTS
    advice = "" if is_imported else '; to compare them anyway, give both models one "family"'
    return f"A ran this test with {what}{advice}"


def _nearest_work(head: RunCell, bases: list[RunCell]) -> str:
    """Say how the nearest test of the base run differs from the head's."""
    wanted = json.loads(head.key.work)
    works = (json.loads(base.key.work) for base in bases)
    gaps = [
        [
            "another prompt" if key == "prompt_sha256" else f"{key} {work.get(key, 'unset')}"
            for key in wanted | work
            if wanted.get(key) != work.get(key)
        ]
        for work in works
        if work["workload"] == wanted["workload"]
    ]
    if not gaps:
        return f"A has no {wanted['workload']} test"
    nearest = min(gaps, key=len)
    return f"A has no such test; its nearest has {', '.join(nearest)}"


def _match(base: RunCell, head: RunCell) -> Match:
    match = partial(Match, cell=head.cell.id, base=base.cell.id)
    if reason := _why_no_figure(head, "B") or _why_no_figure(base, "A"):
        return match(refused=reason)
    names, clock_remarks = comparable_rates(head.cell.params.workload, head.timed, base.timed)
    if not names:
        return match(refused="the two tests have no rate in common")
    pairs = {rate: (head.cell.metrics[a], base.cell.metrics[b]) for rate, (a, b) in names.items()}
    ratios = {rate: ratio_of_summaries(*pair) for rate, pair in pairs.items()}
    main = next(iter(names))
    # The means that are shown must be the two whose ratio was taken.
    is_geometric = ratios[main].interval_over == "launches"
    head_mean, base_mean = (
        statistics.geometric_mean(metric.launch_means) if is_geometric else metric.mean
        for metric in pairs[main]
    )
    engines = [f"{head.kind} against {base.kind}"] if head.kind != base.kind else []
    differs = [*engines, *differences.of_cells(head.conditions, base.conditions), *clock_remarks]
    return match(ratios=ratios, base_mean=base_mean, head_mean=head_mean, differs=differs)


def _versioned_builds(run: Result) -> dict[str, EngineBuild]:
    versions = engine_versions(run)
    builds = run.environment.engines.items()
    return {name: b.model_copy(update={"version": versions.get(name)}) for name, b in builds}


def compare(base: Result, head: Result) -> Unpaired:
    """Compare each cell that the head run attempted with its counterpart in the base run."""
    bases = [RunCell(base, cell) for cell in base.cells]
    heads = [RunCell(head, cell) for cell in head.cells if cell.status != "skipped"]
    identities = _IMPORTED_WEIGHTS if "imported" in (base.origin, head.origin) else _WEIGHTS
    partners = _partners([b for b in bases if b.cell.status != "skipped"], heads, identities)
    base_builds, head_builds = map(_versioned_builds, (base, head))
    builds = [
        (base_builds.get(partner.cell.params.engine), head_builds.get(cell.params.engine))
        for cell in head.cells
        if (partner := partners.get(cell.id))
    ]
    matches = [
        _match(partners[run_cell.cell.id], run_cell)
        if run_cell.cell.id in partners
        else Match(cell=run_cell.cell.id, refused=_why_unmatched(run_cell, bases, identities))
        for run_cell in heads
    ]
    throttling = differences.throttled(base.cells), differences.throttled(head.cells)
    changes = differences.between(base.environment, head.environment, throttling, builds)
    return Unpaired(base=base.run_id, head=head.run_id, cells=matches, differences=changes)


def across(runs: Sequence[Result]) -> list[Unpaired]:
    """Compare each run of one manifest with every earlier one.

    Within one manifest a model's name stands for one model, even where a host has its own tag.
    """

    def with_families(run: Result) -> Result:
        models = {n: {"family": n} | table for n, table in run.manifest.get("models", {}).items()}
        return run.model_copy(update={"manifest": run.manifest | {"models": models}})

    return [compare(*pair) for pair in itertools.combinations(map(with_families, runs), 2)]


def against_baselines(plan: Plan, valid: Mapping[str, CellData]) -> dict[str, Against]:
    """Compare each valid cell with its baseline engine's. Both mappings are keyed by cell id."""
    peers = defaultdict(list)
    for cell in plan.cells:
        if not cell.skipped:
            peers[cell.params.engine, shared_work(cell.params, loosely=True)].append(cell)
    comparisons = {}
    for cell in plan.cells:
        engine = cell.baseline
        data = valid.get(cell.id)
        if not engine or not data or engine == cell.params.engine or not data.workload.is_timed:
            continue
        candidates = peers[engine, shared_work(cell.params, loosely=True)]
        partners = _baseline_partners(data, candidates, valid)
        if len(partners) == 1:
            comparisons[cell.id] = _against_baseline(data, partners[0], valid.get(partners[0].id))
        else:
            several = 'several baseline models fit; give the two that belong together one "family"'
            reason = several if partners else "the baseline did not run this test"
            comparisons[cell.id] = Against(engine=engine, refused=reason)
    return comparisons


def _family(data: CellData | None) -> str | None:
    return data.source.family if data and data.source else None


def _baseline_partners(
    data: CellData, candidates: list[PlannedCell], valid: Mapping[str, CellData]
) -> list[PlannedCell]:
    """Return the baseline's cells with the same model, else of its family, else with any model."""
    params = data.params

    def is_alike(other: Params) -> bool:
        is_library = interface_of(data.environment.engines.get(other.engine)) == "library"
        if is_library != data.is_library:
            is_set_alike = {params.gpu_layers, other.gpu_layers} <= {None, 0, "all"}
        else:
            is_set_alike = shared_work(params) == shared_work(other)
        has_same_layers = is_library or params.gpu_layers in (None, other.gpu_layers)
        is_placed_alike = params.device == other.device and (
            None in (params.threads, other.threads)
            or (params.threads == other.threads and has_same_layers)
        )
        return is_set_alike and (is_placed_alike or "server" in (params.device, other.device))

    alike = [cell for cell in candidates if is_alike(cell.params) and not speculates(cell.params)]
    same = [cell for cell in alike if cell.params.model == params.model]
    if family := _family(data):
        kin = [cell for cell in alike if _family(valid.get(cell.id)) == family]
        return same or kin or [cell for cell in alike if not _family(valid.get(cell.id))]
    return same or alike


def _size_mismatch(data: CellData, base: CellData) -> str | None:
    """Say why two models are too different in size to be the same one, if they are."""
    if data.weights_sha256 and data.weights_sha256 == base.weights_sha256:
        return None
    if data.is_toy != base.is_toy:
        return "a toy model is not compared with a real one"
    sizes = data.parameters, base.parameters
    limit = MAX_PARAMETER_FACTOR
    if not all(sizes) and data.weights and base.weights:
        sizes = data.weights.size, base.weights.size
        limit = MAX_BYTE_FACTOR
    if sizes[0] and sizes[1] and (factor := max(sizes[0] / sizes[1], sizes[1] / sizes[0])) > limit:
        return f"one model is {factor:.1f} times the size of the other"
    return None


def _against_baseline(data: CellData, partner: PlannedCell, base: CellData | None) -> Against:
    reason = _size_mismatch(data, base) if base else "the baseline's test gave no valid figure"
    if reason or not base:
        return Against(engine=partner.params.engine, cell=partner.id, refused=reason)
    pair = data, base
    timed = (Timed.of(side.metrics, side.build, side.entries) for side in pair)
    names, clock_remarks = comparable_rates(data.params.workload, *timed)
    ran = (Conditions(s.params, s.build, s.weights_sha256, s.entries, s.samples) for s in pair)
    return Against(
        engine=partner.params.engine,
        cell=partner.id,
        ratios={rate: ratio(data.series[a], base.series[b]) for rate, (a, b) in names.items()},
        differs=[*differences.of_cells(*ran), *clock_remarks],
        refused=None if names else "the two tests have no rate in common",
    )
