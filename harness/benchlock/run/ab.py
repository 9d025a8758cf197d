"""The A/B: the manifest's cells once for each of two sides, measured in alternating pairs."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from benchlock.analysis.compare.paired import gate_failures
from benchlock.base.errors import BadInputError, BenchlockError
from benchlock.base.spelling import folded
from benchlock.builds.compiling import Toolchain
from benchlock.manifest import matrix
from benchlock.manifest.document import Document, with_withheld_values
from benchlock.manifest.params import FEWEST_LAUNCHES, describe
from benchlock.records.comparison import SIDES, SideName, StoredSide
from benchlock.records.result import Result
from benchlock.run.design import Design
from benchlock.run.engines import declared_sources, with_engines
from benchlock.run.experiment import Experiment, defaults_for, planned_cells
from benchlock.run.pairing import Side, paired
from benchlock.run.request import Request
from benchlock.sources import registry
from benchlock.sources.source import Context, Source
from benchlock.telemetry.survey import MachineInfo

log = logging.getLogger(__name__)
# This many pairs are enough to find a change of 3% when launches vary by 1%.
DEFAULT_PAIRS = 6


def _setting(spelling: str | None) -> str | None:
    """Return the KEY=VALUE of a side that is spelled set:KEY=VALUE."""
    prefix, colon, setting = (spelling or "").partition(":")
    if folded(prefix) != "set" or not colon:
        return None
    if not setting:
        raise BadInputError(f'"{spelling}" is not complete. Write it as set:KEY=VALUE.')
    return setting


def _as_side(engine: str) -> str:
    """Return a spelling of `--engine` as that of a side, where a bare word is a git reference."""
    keys = registry.engine_table(engine)[1]
    return f"dir:{keys['path']}" if "path" in keys else str(keys.get("source", engine))


@dataclass(frozen=True)
class AbDesign(Design):
    """The design of `benchlock ab`. Each side is an engine's source, or a setting."""

    base: str | None = None
    head: str | None = None
    repo: str = "."
    pairs: int | None = None
    margin_percent: float = 1
    toolchain: Toolchain = field(default_factory=Toolchain)
    share_source: bool = False
    fail_on_regression: float | None = None

    suffix = "-ab"
    next_command = ("show", "--format", "md")

    def experiment(self, request: Request, document: Document, machine: MachineInfo) -> Experiment:
        target = request.target(machine)
        context = Context(
            document,
            target,
            request.build,
            self.repo,
            self.toolchain,
            self.share_source,
            runtime=request.runtime,
        )
        spellings: dict[SideName, str | None] = {"base": self.base, "head": self.head}
        if len(request.engines) > 1:
            if any(spellings.values()) or len(request.engines) > len(SIDES):
                raise BadInputError(
                    "An A/B has two sides. Pass --engine twice, or else --base and --head."
                )
            spellings = dict(zip(SIDES, map(_as_side, request.engines), strict=True))
            request = replace(request, engines=())
        documents = dict.fromkeys(SIDES, ("the manifest as it is", document))
        if document.sides and not any(spellings.values()):
            documents = dict(zip(SIDES, document.sides.items(), strict=True))
        elif (document.servers or len(document.models) > 1) and not any(spellings.values()):
            raise BadInputError(
                "An A/B has two sides. Name two models or two URLs, or pass --base and --head."
            )
        elif not any(map(_setting, spellings.values())):
            if request.engines:
                raise BadInputError(
                    "One --engine cannot make an A/B. Pass it twice, or use --base and --head."
                )
            spellings = {"base": spellings["base"] or "HEAD~1", "head": spellings["head"] or "HEAD"}
        sources = self._sources(spellings, context)
        defaults = replace(defaults_for(target), launches=DEFAULT_PAIRS)
        shared = [*request.settings, *([f"launches={self.pairs}"] if self.pairs else [])]
        sides = {}
        for side, spelling in spellings.items():
            settings = list(filter(None, [_setting(spelling)]))
            title, side_document = documents[side]
            manifest = side_document.variant(target.names, [*shared, *settings])
            manifest = with_engines(request, manifest)
            cells = matrix.select(matrix.expand(manifest, defaults), request.only)
            controls = matrix.controls(manifest, defaults)
            manifest, filled = with_withheld_values(manifest, cells, document.path)
            declared = declared_sources(manifest, context)
            planned = planned_cells(manifest, filled)
            experiment = Experiment(document, manifest, target, planned, declared)
            # A setting is to be the only difference, so its side takes the other side's build.
            source = next(iter(sources.values()), None) if settings else sources.get(side)
            identity = source.stored() if source else StoredSide(name=title)
            if settings:
                identity = StoredSide.of(identity, name=spelling, settings=settings)
            sides[side] = Side(experiment, identity, source, controls)
        return paired(sides, self.margin_percent)

    def _sources(
        self, spellings: dict[SideName, str | None], context: Context
    ) -> dict[SideName, Source]:
        """Resolve the sides that name a build. The head's HEAD includes uncommitted work."""
        sources = {
            side: registry.from_spelling(text, replace(context, with_uncommitted=side == SIDES[1]))
            for side, text in spellings.items()
            if text and not _setting(text)
        }
        identities = {side: source.stored() for side, source in sources.items()}
        if self.toolchain != Toolchain() and not any(i.revision for i in identities.values()):
            raise BadInputError(
                "Neither side is a commit, so nothing is compiled. Drop the compiler options."
            )
        head = identities.get("head")
        if head and head.revision and head.revision.uncommitted and not self.base:
            log.info("The head has uncommitted work. To measure that alone, pass --base HEAD.")
        if any(identity.lacks_source for identity in identities.values()):
            log.info("Unpushed and uncommitted changes stay private. --share-source stores them.")
        return sources

    def runs_without(self, experiment: Experiment, name: str, error: BenchlockError) -> bool:
        return True  # An A/B is still useful with only some of its models.

    def check_plan(self, wanted: Experiment, possible: Experiment) -> None:
        """Refuse --fail-on-regression if a test that both sides have could never fail it."""
        if self.fail_on_regression is None:
            return
        if not wanted.runnable:
            raise BadInputError("--fail-on-regression has no test to check. --dry-run shows why.")
        for cell, planned in zip(wanted.cells, possible.cells, strict=True):
            if cell.skipped:
                continue
            refusal = f"--fail-on-regression cannot check {describe(cell.params)}"
            if planned.skipped:
                raise BadInputError(
                    f"{refusal}: {planned.skipped}. Fix that, or leave it out with --only."
                )
            if cell.params.launches < FEWEST_LAUNCHES:
                raise BadInputError(
                    f"{refusal}: a verdict takes {FEWEST_LAUNCHES} pairs, and it would get "
                    f"{cell.params.launches}. Pass --pairs {DEFAULT_PAIRS}."
                )

    def failures(self, result: Result) -> Iterator[str]:
        if result.ab and self.fail_on_regression is not None:
            for failure in gate_failures(result.ab, result.cells, self.fail_on_regression):
                yield f"--fail-on-regression {self.fail_on_regression:g}: {failure}"
