"""The cells of two separate runs, matched by their weights and work and never by their names."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from benchlock.analysis.compare import differences
from benchlock.analysis.compare.clocks import comparable
from benchlock.analysis.compare.run_cell import RunCell, engine_versions
from benchlock.analysis.stats.statistics import ratio_of_summaries
from benchlock.recipes.stack import EngineBuild
from benchlock.records.comparison import Match, Unpaired
from benchlock.records.result import Result
from benchlock.records.same_work import MACHINE_SETTINGS, SETTING_KEYS

Identity = Callable[[RunCell], Hashable]
# These identify weights, the surest first. Cells that one leaves unmatched are tried by the next.
_WEIGHTS: list[Identity] = [lambda c: c.sha256, lambda c: c.served_as, lambda c: c.family]
# An imported row has no hash. Its file's name, if it has one, tells a fine-tune from its base.
_IMPORTED_WEIGHTS: list[Identity] = [
    lambda c: c.look and c.file_name and (c.look.key, c.file_name.lower()),
    lambda c: c.look and c.look.size and c.look.key,
]


def _keys(run_cell: RunCell, weights: Hashable) -> list[Hashable]:
    """Return a cell's key with these weights, in forms from the strictest to the loosest."""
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
    """Map the heads' ids to their base cells. Two cells match only where no third fits as well."""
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


def _without_figure(run_cell: RunCell, side: str) -> str | None:
    """Say why a cell of run A or B has no figure, unless it is ok."""
    cell = run_cell.cell
    outcome = {"failed": "failed", "invalid": "is invalid", "skipped": "was skipped"}
    return None if cell.status == "ok" else f"{side}'s test {outcome[cell.status]}: {cell.reason}"


def _why_unmatched(head: RunCell, bases: list[RunCell], identities: list[Identity]) -> str:
    """Name the first part of the head's key in which no base cell can be its counterpart."""
    if reason := _without_figure(head, "B"):
        return reason
    if not (same_work := [base for base in bases if base.key.work == head.key.work]):
        return _other_work(head, bases)

    def agreements(base: RunCell) -> list[bool]:
        pairs = ((identify(base), identify(head)) for identify in identities)
        return [one == other for one, other in pairs if one and other]

    same_weights = [base for base in same_work if any(agreements(base))]
    if any(base.cell.status != "skipped" for base in same_weights):
        return "the runs did this test in several variants, and none of A's is left to match it"
    unidentified = [base for base in same_work if not agreements(base)]
    for base in same_weights + unidentified:
        if reason := _without_figure(base, "A"):
            return reason
    what = "weights that are not known to be the same" if unidentified else "other weights"
    is_imported = identities is _IMPORTED_WEIGHTS
    advice = "" if is_imported else '; to compare them anyway, give both models one "family"'
    return f"A ran this test with {what}{advice}"


def _other_work(head: RunCell, bases: list[RunCell]) -> str:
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
    if reason := _without_figure(head, "B") or _without_figure(base, "A"):
        return Match(cell=head.cell.id, base=base.cell.id, refused=reason)
    names, clock_remarks = comparable(head.cell.params.workload, head.timed, base.timed)
    if not names:
        return Match(cell=head.cell.id, base=base.cell.id, refused="the two have no rate in common")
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
    return Match(
        cell=head.cell.id,
        base=base.cell.id,
        ratios=ratios,
        base_mean=base_mean,
        head_mean=head_mean,
        differs=[*engines, *differences.of_cells(head.conditions, base.conditions), *clock_remarks],
    )


def _versioned_builds(run: Result) -> dict[str, EngineBuild]:
    versions = engine_versions(run)
    builds = run.environment.engines.items()
    return {
        name: build.model_copy(update={"version": versions.get(name)}) for name, build in builds
    }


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
    return Unpaired(
        base=base.run_id,
        head=head.run_id,
        cells=[
            _match(partners[run_cell.cell.id], run_cell)
            if run_cell.cell.id in partners
            else Match(cell=run_cell.cell.id, refused=_why_unmatched(run_cell, bases, identities))
            for run_cell in heads
        ],
        differences=differences.between(
            base.environment,
            head.environment,
            (differences.throttled(base.cells), differences.throttled(head.cells)),
            builds,
        ),
    )


def across(runs: Sequence[Result]) -> list[Unpaired]:
    """Compare each run of one manifest with every earlier one.

    Within one manifest a model's name stands for one model, even where a host has its own tag.
    """

    def with_families(run: Result) -> Result:
        models = {n: {"family": n} | table for n, table in run.manifest.get("models", {}).items()}
        return run.model_copy(update={"manifest": run.manifest | {"models": models}})

    return [compare(*pair) for pair in itertools.combinations(map(with_families, runs), 2)]
