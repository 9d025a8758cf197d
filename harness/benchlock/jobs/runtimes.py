"""Which runtime carries a run."""

import logging

from benchlock.host import apptainer
from benchlock.host.apptainer import ApptainerCarrier
from benchlock.host.docker_carrier import DockerCarrier
from benchlock.host.docker_engine import DockerEngine
from benchlock.host.native import NativeCarrier
from benchlock.host.remote_carrier import RemoteCarrier
from benchlock.host.runtime import Carrier
from benchlock.jobs.draft import Draft, Request
from benchlock.spec.catalog import catalog
from benchlock.spec.errors import BadInputError, LackingError
from benchlock.spec.ingredients import CMAKE_OPTIONS, DOCKERFILE, TODAY, Ingredients
from benchlock.spec.params import Params

log = logging.getLogger(__name__)


def docker_for(request: Request, draft: Draft) -> DockerEngine | None:
    """The Docker engine, if the run is to use it."""
    if request.remote:
        return request.remote.engine
    names_image = request.image not in (None, *catalog().images)
    needs_docker = request.runtime == "docker" or names_image
    if draft.own_builds and needs_docker:
        raise BadInputError(
            "An engine's own path or command runs natively. Drop --runtime docker and --image."
        )
    if apptainer.takes(request.image) and request.runtime != "docker":
        return None
    if request.runtime == "native" and names_image:
        raise BadInputError(
            f"--image {request.image}: a Docker image runs only in Docker. Drop --runtime, or name "
            "a .sif file or a docker:// address for Apptainer."
        )
    if request.runtime == "native" or draft.own_builds:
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
    if engine.is_rootless and "loopback" in {each.outside for each in draft.engines.values()}:
        raise LackingError(
            "A rootless Docker's containers cannot reach this machine's loopback. "
            "Pass --runtime native, or name the server by another address."
        )
    return engine


def refusal(carrier: Carrier, draft: Draft, params: Params) -> str | None:
    """What only this runtime cannot do."""
    engine = draft.manifest.engines[params.engine]
    on_cpu_only = {"ollama", *["pytorch"] * (draft.target.backend != "cuda")}
    if (
        isinstance(carrier, NativeCarrier)
        and engine.kind in on_cpu_only
        and params.device == "gpu"
        and engine.is_pinned
        and params.engine not in draft.side_builds
    ):
        return (
            f"the pinned native {engine.kind} has no GPU kernels for this card; "
            "use Docker, your own build's path, or --hardware cpu"
        )
    if isinstance(carrier, RemoteCarrier) and (engine.path or engine.command):
        return "your own build is on this machine, and a remote host runs only images"
    if isinstance(carrier, RemoteCarrier) and params.model in draft.made_into_apr:
        return "a remote host does not convert to APR; name an .apr file"
    return None


def carrier_for(request: Request, draft: Draft, docker: DockerEngine | None) -> Carrier:
    if request.remote:
        return RemoteCarrier(request.remote, draft.target, request.image, request.build)
    is_of_this_runtime = (DOCKERFILE in draft.given.files) == bool(docker)
    given = draft.given if is_of_this_runtime or draft.given == TODAY else draft.given.pins_only()
    if docker:
        return DockerCarrier(docker, draft.target, request.image, request.build, given)
    if request.image and apptainer.takes(request.image):
        return ApptainerCarrier(draft.target, request.image)
    # The other arguments are those of images.
    options = {k: v for k, v in request.build.arguments.items() if k == CMAKE_OPTIONS}
    return NativeCarrier(draft.target, given | Ingredients(arguments=options))
