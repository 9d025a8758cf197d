"""Which runtime carries a run."""

import logging

from benchlock.host.container import DockerCarrier
from benchlock.host.docker_engine import DockerEngine
from benchlock.host.native import NativeCarrier
from benchlock.host.runtime import Carrier
from benchlock.jobs.draft import Draft, Request
from benchlock.spec.catalog import catalog
from benchlock.spec.errors import BadInputError, LackingError
from benchlock.spec.ingredients import DOCKERFILE, TODAY
from benchlock.spec.params import Params

log = logging.getLogger(__name__)


def docker_for(request: Request, draft: Draft) -> DockerEngine | None:
    """The Docker engine, if the run is to use it."""
    needs_docker = request.runtime == "docker" or request.image not in (None, *catalog().images)
    outside = {engine.outside for engine in draft.engines.values()}
    if request.runtime == "native" or draft.own_builds:
        if needs_docker:
            why = (
                "An engine's own path or command runs natively"
                if draft.own_builds
                else "--runtime native takes no Docker image"
            )
            raise BadInputError(f"{why}. Drop --runtime docker and --image.")
        return None
    if not needs_docker and not draft.pinned_kinds and not draft.side_builds:
        return None
    try:
        engine = DockerEngine.connect()
    except LackingError:
        if needs_docker:
            raise
        log.info("No Docker engine answers, so the engines run natively.")
        return None
    if engine.is_rootless and "loopback" in outside:
        raise LackingError(
            "A rootless Docker's containers cannot reach this machine's loopback. "
            "Pass --runtime native, or name the server by another address."
        )
    return engine


def native_refusal(draft: Draft, params: Params) -> str | None:
    engine = draft.manifest.engines[params.engine]
    on_cpu_only = {"ollama", *["pytorch"] * (draft.target.backend != "cuda")}
    if (
        engine.kind in on_cpu_only
        and params.device == "gpu"
        and engine.is_pinned
        and params.engine not in draft.side_builds
    ):
        return (
            f"the pinned native {engine.kind} has no GPU kernels for this card; "
            "use Docker, your own build's path, or --hardware cpu"
        )
    return None


def carrier_for(request: Request, draft: Draft, docker: DockerEngine | None) -> Carrier:
    is_of_this_runtime = (DOCKERFILE in draft.given.files) == bool(docker)
    given = draft.given if is_of_this_runtime or draft.given == TODAY else draft.given.pins_only()
    if docker:
        return DockerCarrier(docker, draft.target, request.image, request.build, given)
    return NativeCarrier(draft.target, given)
