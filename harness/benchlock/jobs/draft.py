"""From a request to the cells that can run here. Nothing is downloaded or built."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from benchlock.analysis.energy import MIN_MEASURED_S
from benchlock.engines.registry import ADAPTERS
from benchlock.host import cache, fit, target
from benchlock.host.image import BuildOptions
from benchlock.host.model import Model
from benchlock.host.target import Target
from benchlock.spec import matrix
from benchlock.spec.document import Document
from benchlock.spec.errors import BadInputError
from benchlock.spec.lock import Lock, key_of
from benchlock.spec.manifest import Manifest
from benchlock.spec.params import Params
from benchlock.spec.plan import PlannedCell
from benchlock.telemetry.facts import default_threads

log = logging.getLogger(__name__)
PROGRAMS = {"llama.cpp": "llama-bench", "ollama": "ollama"}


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
        planned = [
            PlannedCell(id=n, params=p, skipped=_refusal(p, manifest, chosen))
            for n, p in cells.items()
        ]
        return cls(document, manifest, chosen, planned)

    @property
    def runnable(self) -> list[Params]:
        return [cell.params for cell in self.cells if not cell.skipped]

    @property
    def pinned_kinds(self) -> set[str]:
        """The engines that the stack must hold."""
        engines = (self.manifest.engines[params.engine] for params in self.runnable)
        return {engine.kind for engine in engines if not engine.path}

    @property
    def own_builds(self) -> dict[str, Path]:
        """The folder of programs of each engine that the user supplies."""
        folders = {}
        for name in {params.engine for params in self.runnable}:
            engine = self.manifest.engines[name]
            if engine.path:
                path, program = self.document.resolve(engine.path), PROGRAMS[engine.kind]
                found = [at for at in (path, path / "bin", path.parent) if (at / program).is_file()]
                if not found or not path.exists():
                    raise BadInputError(
                        f"{self.document.path}, engines.{name}: {path} holds no {program}. "
                        "Name the folder that does."
                    )
                folders[name] = found[0]
        return folders

    @property
    def needed_models(self) -> dict[str, Model]:
        return {params.model: self.models[params.model] for params in self.runnable}

    def skipping(self, reason_for: Callable[[Params], str | None]) -> Self:
        cells = [
            c if c.skipped else c.model_copy(update={"skipped": reason_for(c.params)})
            for c in self.cells
        ]
        return replace(self, cells=cells)

    def with_models(self, lock: Lock, folder: Path) -> Self:
        sources = {params.model: self.manifest.models[params.model] for params in self.runnable}
        models = {
            name: Model.locate(self.document, name, source, lock.models.get(key_of(source)), folder)
            for name, source in sources.items()
        }

        def reason(params: Params) -> str | None:
            model = models[params.model]
            files = len(model.origin.pieces) if model.is_ready_made else 1
            refusal = ADAPTERS[self.manifest.engines[params.engine].kind].refusal(params, files)
            if not refusal and model.is_ready_made and model.origin.missing_bytes:
                return fit.too_large(params, self.target.hardware, model.origin.size)
            return refusal

        return replace(self.skipping(reason), models=models)


def _name_idle_keys(document: Document, manifest: Manifest) -> None:
    """A key that is not acted on must not look as if it had worked."""
    for key in ("baseline", "target_ci_percent"):
        if any(getattr(benchmark, key) for benchmark in manifest.benchmarks):
            log.warning('%s: this release does not act on "%s".', document.path, key)


def _refusal(params: Params, manifest: Manifest, chosen: Target) -> str | None:
    engine, source = manifest.engines[params.engine], manifest.models[params.model]
    adapter = ADAPTERS.get(engine.kind)
    reasons = {
        f"this release has no {engine.kind} engine": not adapter,
        f"{engine.kind} does not run {params.workload} in this release": (
            adapter and params.workload not in adapter.workloads
        ),
        "this release starts its engines itself, and takes no url or command": engine.url
        or engine.command,
        "this release sends neither chat nor your own prompts": params.chat or params.prompt,
        f"{engine.kind} needs weights, and this model is only served": source.served_as,
        f"{engine.kind} reads GGUF, not {params.format}": params.format != "gguf",
        "this run has no GPU": params.device == "gpu" and chosen.device == "cpu",
        f"prompt and output do not fit a context of {params.context}": (
            params.context
            and (params.prompt_tokens or 0) + (params.output_tokens or 0) > params.context
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
