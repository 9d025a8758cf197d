"""The pipeline that every command which measures goes through."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from benchlock.base.files import read_json
from benchlock.manifest.document import Document
from benchlock.records.folder import RunFolder
from benchlock.records.result import Result, validate_result
from benchlock.run.design import Design
from benchlock.run.finish import finish, outcome_of, show_preview
from benchlock.run.measure import measure
from benchlock.run.provide import Provisions, provide
from benchlock.run.request import Request
from benchlock.run.requirements import parse_requirements
from benchlock.run.resolve import RunPlan, resolve
from benchlock.run.survey import survey
from benchlock.runtimes import slurm


def run(request: Request, design: Design) -> int:
    """Carry out a run, an A/B or a reproduction, and return the command's exit code."""
    parse_requirements(request)
    document = design.read(request)
    with survey(request) as machine:
        plan = resolve(request, design, document, machine)
        if request.dry_run:
            return show_preview(request, plan.preview())
        with provide(plan) as provisions:
            result = measure_anywhere(provisions)
    return finish(request, outcome_of(plan, result))


@contextmanager
def planned(request: Request, design: Design, document: Document) -> Iterator[RunPlan]:
    """Survey the machine and resolve the plan, for a fleet's host or a Slurm job's node."""
    parse_requirements(request)
    with survey(request) as machine:
        yield resolve(request, design, document, machine)


def measure_anywhere(provisions: Provisions) -> Result:
    """Measure through the plan's runtime, or else in a Slurm job if the request asks for one."""
    plan = provisions.plan
    if allocation := plan.request.allocation:
        # The card and its sensors are those of whichever node Slurm picks, so the node resolves
        # the plan for itself. It finds in the cache all that this machine has provided.
        request = replace(plan.request, out=plan.folder.path, allocations=(), runtime="native")
        request = replace(request, requirements=())  # They are judged here, not on the node.
        task = partial(_run_on_node, request, plan.design, plan.experiment.document)
        slurm.call_in_jobs(task, allocation, plan.folder)
    else:
        measure(provisions)
    return validate_result(read_json(plan.folder.result_file), plan.folder.result_file)


def _run_on_node(request: Request, design: Design, document: Document) -> None:
    assert request.out
    # Slurm itself may start a pre-empted job again, so the folder tells whether this is a resume.
    request = replace(request, resume=RunFolder(request.out).plan_file.exists())
    with planned(request, design, document) as plan, provide(plan) as provisions:
        measure(provisions)
