"""The design of a plain run. A/Bs, reproductions and the rounds of studies are its subclasses."""

from collections.abc import Iterator
from dataclasses import replace

from benchlock.base.errors import BenchlockError
from benchlock.hardware.target import Target
from benchlock.manifest import matrix
from benchlock.manifest.document import Document, with_withheld_values
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.model_source import Lock
from benchlock.models.hub import NoSuchQuantError
from benchlock.models.model import Model
from benchlock.records.plan import ExtraLaunches
from benchlock.records.result import Result
from benchlock.run.engines import declared_sources, with_engines
from benchlock.run.experiment import Experiment, defaults_for, planned_cells
from benchlock.run.read import read
from benchlock.run.request import Request
from benchlock.sources.source import Context
from benchlock.telemetry.survey import MachineInfo


class Design:
    """What a command measures, where its weights are found, and when its result is acceptable.

    The pipeline asks a design these questions and no others, so it never knows which command it
    serves. A design holds only options and can be pickled, since a Slurm node asks it again.
    """

    suffix = ""
    """The text that follows the manifest's name in the name of a new run folder."""
    next_command: tuple[str, ...] = ("report", "--out", "report.html")
    """The command that is suggested for the run folder afterwards, with its options."""

    def read(self, request: Request) -> Document:
        """Return the manifest that the request names, or one that is made for it."""
        return read(request)

    def experiment(self, request: Request, document: Document, machine: MachineInfo) -> Experiment:
        """Return the cells that are to be measured on this machine."""
        target = request.target(machine)
        manifest = with_engines(request, _variant(request, document, target))
        defaults = defaults_for(target)
        cells = matrix.select(matrix.expand(manifest, defaults), request.only)
        baselines = matrix.baselines(manifest, defaults)
        manifest, filled = with_withheld_values(manifest, cells, document.path)
        context = Context(document, target, request.build, runtime=request.runtime)
        sources = declared_sources(manifest, context)
        planned = planned_cells(manifest, filled, baselines)
        experiment = Experiment(document, manifest, target, planned, sources)
        if not (tolerance := manifest.tolerance_percent):
            return experiment
        return replace(
            experiment, stored_fields={"further": ExtraLaunches(tolerance_percent=tolerance)}
        )

    def preferred_runtime(self) -> str | None:
        """Return the runtime that `--runtime auto` is to mean, if this design prefers one."""
        return None

    def locate_model(
        self, request: Request, experiment: Experiment, name: str, resumed: Lock
    ) -> Model:
        """Find a model without downloading it. `resumed` pins those of a run that has begun."""
        source = experiment.manifest.models[name]
        locked = resumed.entry(source) or Lock.read(experiment.document.lock_path).entry(source)
        return Model.locate(experiment.document, name, source, locked, request.models_folder)

    def runs_without(self, experiment: Experiment, name: str, error: BenchlockError) -> bool:
        """Return whether the run is still worth making without a model that cannot be found."""
        # A repository need not have every quant of a list.
        models = experiment.manifest.models
        stem = name.removesuffix(f"-{models[name].quant}")
        quants = [other for other, model in models.items() if other == f"{stem}-{model.quant}"]
        is_listed = name not in experiment.document.manifest.models and len(quants) > 1
        return is_listed and isinstance(error, NoSuchQuantError)

    def check_plan(self, wanted: Experiment, possible: Experiment) -> None:
        """Raise an error if the cells that can run are not enough to answer the command."""

    def failures(self, result: Result) -> Iterator[str]:
        """Yield each reason, other than a bad cell, for which the command exits with 1."""
        return iter(())


def _variant(request: Request, document: Document, target: Target) -> Manifest:
    """Return the manifest with the overrides of this card, this host and the command line."""
    host, member = request.host or (None, None)
    manifest = document.variant(target.names, request.settings, host=host)
    if member and member.way == "server" and not document.servers:
        return member.served(manifest)
    return manifest
