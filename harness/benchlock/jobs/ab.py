"""`benchlock ab`: the manifest's cells, once for each side."""

import logging
from dataclasses import dataclass, field, replace

from benchlock.base.errors import BadInputError
from benchlock.hardware.target import Target
from benchlock.jobs import run
from benchlock.manifest import matrix
from benchlock.manifest.document import Document
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.params import FEWEST_LAUNCHES, Params, describe
from benchlock.manifest.workloads import WORKLOADS
from benchlock.planning import sides
from benchlock.planning.manifests import open_manifest
from benchlock.planning.pending_plan import PendingPlan, Request, defaults_for
from benchlock.planning.sides import Side, Toolchain
from benchlock.records.ab_plan import SIDES, AbPlan, Pairing, SideName, StoredSide
from benchlock.records.registry import CONTAINERS

log = logging.getLogger(__name__)
# Enough to find 3% at 1% of noise.
PAIRS = 6
_SHARED = "workload engine model prompt_sha256 launches max_launches target_ci_percent".split()


@dataclass(frozen=True)
class Asked:
    base: str | None = None
    head: str | None = None
    repo: str = "."
    pairs: int | None = None
    margin_percent: float = 1
    toolchain: Toolchain = field(default_factory=Toolchain)
    share_source: bool = False
    has_gate: bool = False


def _sides(asked: Asked, target: Target) -> dict[SideName, Side]:
    given: dict[SideName, str | None] = {"base": asked.base, "head": asked.head}
    if not any(text and text.startswith("set:") for text in given.values()):
        given = {"base": asked.base or "HEAD~1", "head": asked.head or "HEAD"}
    found = {
        name: sides.from_text(text, name, asked.repo, target, asked.toolchain, asked.share_source)
        if text
        else Side(StoredSide(name="the manifest as it is"))
        for name, text in given.items()
    }
    if not any(each.side.revision for each in found.values()) and asked.toolchain != Toolchain():
        raise BadInputError(
            "No side is a commit, so nothing is compiled. Drop the compiler's options."
        )
    # A setting is to be the only difference, so its side takes the other's build.
    for name, other in (SIDES, SIDES[::-1]):
        if found[name].side.settings and not found[other].side.settings:
            own = found[name].side.model_dump(include={"name", "settings"})
            found[name] = replace(found[other], side=found[other].side.model_copy(update=own))
    revision = found["head"].side.revision
    if revision and revision.uncommitted and not asked.base:
        log.info("The head has uncommitted work. To measure that alone, pass --base HEAD.")
    if any(each.side.lacks_source for each in found.values()):
        log.info("Unpushed and uncommitted changes stay private. --share-source stores them.")
    return found


def _merged(
    manifests: dict[SideName, Manifest], ab_sides: dict[SideName, Side]
) -> tuple[Manifest, dict[SideName, dict[str, str]]]:
    """One manifest with each side's engines and models, and the names that models have in it."""
    data = manifests["head"].as_written()
    models: dict[SideName, dict[str, str]] = {side: {} for side in SIDES}
    for side, manifest in manifests.items():
        for name, engine in manifest.engines.items():
            own = ab_sides[side].engine(engine) or engine
            data["engines"][f"{name}-{side}"] = own.model_dump(exclude_defaults=True)
        for name, source in manifest.models.items():
            is_shared = all(each.models.get(name) == source for each in manifests.values())
            models[side][name] = name if is_shared else f"{name}-{side}"
            data["models"][models[side][name]] = source.model_dump(exclude_unset=True)
    return Manifest.model_validate(data), models


def _paired(base: list[Params], head: list[Params]) -> list[tuple[Params, Params]]:
    if len(base) != len(head):
        raise BadInputError(
            f"The base has {len(base)} cells and the head {len(head)}. "
            "Give both sides a setting for the key that is a list in the manifest."
        )
    pairs = list(zip(base, head, strict=True))
    for key in _SHARED:
        if any(getattr(one, key) != getattr(other, key) for one, other in pairs):
            is_table = key in ("engine", "model")
            advice = "Vary its keys, as in set:engines.NAME.path=DIR" if is_table else "Use --set"
            raise BadInputError(f'The sides must have the same "{key}". {advice}.')
    return pairs


def _pending_plan(request: Request, asked: Asked, document: Document) -> PendingPlan:
    target = request.target()
    ab_sides, machine = _sides(asked, target), replace(defaults_for(target), launches=PAIRS)
    settings = [*request.settings, f"launches={asked.pairs}"] if asked.pairs else request.settings
    manifests = {
        side: document.variant(target.names, [*settings, *each.side.settings], request.model)
        for side, each in ab_sides.items()
    }
    expanded = (matrix.select(matrix.expand(manifests[s], machine), request.only) for s in SIDES)
    controls = matrix.controls(manifests["head"], machine)
    manifest, models = _merged(manifests, ab_sides)
    cells: dict[str, Params] = {}
    pairings, lacks = [], {}
    for pair in _paired(*(list(each.values()) for each in expanded)):
        ids = {}
        for side, params in zip(SIDES, pair, strict=True):
            names = {"engine": f"{params.engine}-{side}", "model": models[side][params.model]}
            if params.draft_model:
                names["draft_model"] = models[side][params.draft_model]
            own = params.model_copy(update=names)
            ids[side] = matrix.cell_id(own)
            cells[ids[side]] = own
            if not ab_sides[side].engine(engine := manifests[side].engines[params.engine]):
                lacks[own.engine] = f"{ab_sides[side].side.name} is no build of this {engine.kind}"
        is_control = matrix.cell_id(pair[1]) in controls
        pairings.append(Pairing(base=ids["base"], head=ids["head"], control=is_control))
    for side, each in ab_sides.items():
        engines = manifests[side].engines.items() if each.build else ()
        built = [f"{name}-{side}" for name, engine in engines if each.engine(engine)]
        ab_sides[side] = replace(each, side=each.side.model_copy(update={"engines": built}))
    stored = {side: each.side for side, each in ab_sides.items()}
    ab_plan = AbPlan(sides=stored, pairings=pairings, margin_percent=asked.margin_percent)
    pending = PendingPlan.of(document, manifest, target, cells)
    pending = replace(pending, ab_plan=ab_plan, ab_sides=ab_sides)
    untimed = "an A/B compares speeds; for quality, use `benchlock run`"
    return pending.skipping(
        lambda params: lacks.get(params.engine) if WORKLOADS[params.workload].is_timed else untimed
    )


def prepare(request: Request, asked: Asked) -> run.Job:
    if asked.toolchain.host_compiler:
        if request.runtime in CONTAINERS:
            raise BadInputError(
                "--host-compiler names a program of this machine. Pass --runtime native."
            )
        request = replace(request, runtime="native")
    pending = _pending_plan(request, asked, open_manifest(request.manifest))
    job = run.ready(request, pending)
    if asked.has_gate:
        _refuse_blind_gate(pending, job.pending)
    return job


def _refuse_blind_gate(wanted: PendingPlan, possible: PendingPlan) -> None:
    """Refuse --fail-on-regression if a test that the two sides both have could never fail it."""
    if not wanted.runnable:
        raise BadInputError(
            "--fail-on-regression has no test to check. Without it, --dry-run says why."
        )
    skipped = {cell.id: cell.skipped for cell in possible.cells}
    for cell in wanted.cells:
        if cell.skipped:
            continue
        refusal = f"--fail-on-regression cannot check {describe(cell.params)}"
        if reason := skipped.get(cell.id):
            raise BadInputError(f"{refusal}: {reason}. Fix that, or leave it out with --only.")
        if cell.params.launches < FEWEST_LAUNCHES:
            raise BadInputError(
                f"{refusal}: a verdict takes {FEWEST_LAUNCHES} pairs, and it would get "
                f"{cell.params.launches}. Pass --pairs {PAIRS}."
            )
