"""From a request to the cells that can run here. Nothing is downloaded or built."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from benchlock.analysis.energy import MIN_MEASURED_S
from benchlock.engines.registry import ADAPTERS
from benchlock.host import cache, fit, own_build, target
from benchlock.host.image import BuildOptions
from benchlock.host.model import Model
from benchlock.host.own_build import OwnBuild
from benchlock.host.target import Target
from benchlock.jobs.refusals import is_given_weights, refusal
from benchlock.spec import matrix
from benchlock.spec.document import Document
from benchlock.spec.engine import Engine
from benchlock.spec.lock import Lock, key_of
from benchlock.spec.manifest import Manifest
from benchlock.spec.params import Params
from benchlock.spec.plan import PlannedCell
from benchlock.telemetry.facts import default_threads, host_facts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    manifest: str
    hardware: str | None = None
    gpus: Sequence[str] = ()
    image: str | None = None
    runtime: str = "auto"
    settings: Sequence[str] = ()
    model: str | None = None
    only: Sequence[str] = ()
    out: Path | None = None
    models_dir: Path | None = None
    resume: bool = False
    key: Path | None = None
    build: BuildOptions = field(default_factory=BuildOptions)


def models_folder(given: Path | None) -> Path:
    return given.expanduser().absolute() if given else cache.root() / "models"


@dataclass(frozen=True)
class Draft:
    document: Document
    manifest: Manifest
    target: Target
    cells: list[PlannedCell]
    models: dict[str, Model] = field(default_factory=dict)

    @classmethod
    def make(cls, request: Request, document: Document) -> Self:
        chosen = target.resolve(request.hardware, request.gpus, request.image)
        manifest = document.variant(
            [chosen.image, chosen.hardware.name], request.settings, request.model
        )
        _name_idle_keys(document, manifest)
        machine = matrix.MachineDefaults(
            chosen.device, default_threads(), MIN_MEASURED_S if chosen.gpus else 0
        )
        cells = matrix.select(matrix.expand(manifest, machine), request.only)
        baselines, memory_mib = matrix.baselines(manifest, machine), host_facts().memory_mib or 0
        planned = [
            PlannedCell(
                id=name,
                params=params,
                skipped=refusal(params, manifest, chosen, memory_mib),
                given_weights=is_given_weights(
                    manifest.engines[params.engine], manifest.models[params.model]
                ),
                baseline=baselines.get(name),
            )
            for name, params in cells.items()
        ]
        return cls(document, manifest, chosen, planned)

    @property
    def runnable(self) -> list[Params]:
        return [cell.params for cell in self.cells if not cell.skipped]

    @property
    def engines(self) -> dict[str, Engine]:
        """Those that have a cell to run."""
        return {params.engine: self.manifest.engines[params.engine] for params in self.runnable}

    @property
    def _weighed(self) -> list[str]:
        """The models whose files some engine is to get."""
        cells = (cell for cell in self.cells if cell.given_weights and not cell.skipped)
        return list(dict.fromkeys(cell.params.model for cell in cells))

    @property
    def made_into_apr(self) -> list[str]:
        models = self.manifest.models
        return [n for n in self._weighed if models[n].format == "apr" and not models[n].is_apr_file]

    @property
    def own_apr(self) -> str | None:
        """The user's apr, if there are files for it to convert."""
        own = (n for n, each in self.manifest.engines.items() if each.kind == "apr" and each.path)
        return next(own, None) if self.made_into_apr else None

    @property
    def pinned_kinds(self) -> set[str]:
        """The engines that the stack must hold."""
        kinds: set[str] = {engine.kind for engine in self.engines.values() if engine.is_pinned}
        return kinds | ({"apr"} if self.made_into_apr and not self.own_apr else set())

    @property
    def own_builds(self) -> dict[str, OwnBuild]:
        names = [n for n, engine in self.engines.items() if engine.path or engine.command]
        names += filter(None, [self.own_apr])
        return {n: OwnBuild(self.document, n, self.manifest.engines[n]) for n in names}

    @property
    def api_keys(self) -> dict[str, str]:
        keys = {n: own_build.api_key(self.document, n, each) for n, each in self.engines.items()}
        return {name: key for name, key in keys.items() if key}

    @property
    def needed_models(self) -> dict[str, Model]:
        return {name: self.models[name] for name in self._weighed}

    def skipping(self, reason_for: Callable[[Params], str | None]) -> Self:
        cells = [
            c if c.skipped else c.model_copy(update={"skipped": reason_for(c.params)})
            for c in self.cells
        ]
        return replace(self, cells=cells)

    def with_models(self, lock: Lock, folder: Path) -> Self:
        sources = {name: self.manifest.models[name] for name in self._weighed}
        models = {
            name: Model.locate(self.document, name, source, lock.models.get(key_of(source)), folder)
            for name, source in sources.items()
        }

        def reason(params: Params) -> str | None:
            engine, model = self.manifest.engines[params.engine], models.get(params.model)
            if not model or engine.outside or not model.is_ready_made:
                return None
            whole = ADAPTERS[engine.kind].reads_split_files and params.format != "apr"
            if len(model.origin.pieces) > 1 and not whole and params.format != "safetensors":
                return f"{engine.kind} cannot load a split GGUF; merge it with llama-gguf-split"
            if model.origin.missing_bytes:
                return fit.too_large(params, self.target.hardware, model.origin.size)
            return None

        return replace(self.skipping(reason), models=models)


def _name_idle_keys(document: Document, manifest: Manifest) -> None:
    """A key that is not acted on must not look as if it had worked."""
    if any(benchmark.target_ci_percent for benchmark in manifest.benchmarks):
        log.warning('%s: this release does not act on "target_ci_percent".', document.path)
