"""The survey step: find out what the machine that will do the work has. It changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.builds.docker_engine import DockerEngine
from benchlock.hardware.target import Target
from benchlock.records.registry import CONTAINERS
from benchlock.run.request import Request
from benchlock.runtimes import containers, remote, slurm
from benchlock.runtimes.remote import Remote
from benchlock.telemetry.survey import MachineInfo


@dataclass(frozen=True)
class Machine:
    """The machine that will do the work: this one, a remote Docker host or a Slurm node."""

    info: MachineInfo
    container_kind: str | None = None
    """The kind of container engine that the run may use on this machine, if it may use any."""
    remote: Remote | None = None

    @cached_property
    def _connection(self) -> DockerEngine | MissingRequirementError | None:
        # Docker's SDK is slow to load, so it waits until a run turns out to want a container.
        if self.remote:
            return self.remote.engine
        try:
            return DockerEngine.connect(self.container_kind) if self.container_kind else None
        except MissingRequirementError as error:
            return error

    @property
    def container_engine(self) -> DockerEngine | None:
        return self._connection if isinstance(self._connection, DockerEngine) else None

    @property
    def no_container_reason(self) -> str:
        """The error that says why no container engine answers, and what to do about it."""
        return "" if self.container_engine else str(self._connection)

    def container_fault(self, target: Target, may_pull: bool) -> str | None:
        """Try the target in a small container, and return what is wrong and its fix, if anything.

        The trial is made only on request, since many runs need no container.
        """
        if not self.container_engine or target.absent:
            return None
        findings = containers.findings(self.container_engine, target, may_pull)
        return next((f"{f.detail}. {f.fix}" for f in findings if f.outcome == "fail"), None)


@contextmanager
def survey(request: Request) -> Iterator[Machine]:
    """Describe the request's machine, and keep a connection to a remote one open in the block."""
    member = request.host and request.host[1]
    if request.allocations:
        yield _slurm_node(request)
    elif member and member.way == "docker":
        with (
            remote.connected(member.address) as engine,
            remote.inspected(engine, request.build) as host,
        ):
            _require_passthrough(host.machine, request)
            yield Machine(host.machine, remote=host)
    else:
        yield _this_machine(request)


def _this_machine(request: Request) -> Machine:
    info = MachineInfo.take()
    if request.runtime not in ("auto", *CONTAINERS):
        return Machine(info)
    return Machine(info, "container" if request.runtime == "auto" else request.runtime)


def _slurm_node(request: Request) -> Machine:
    if request.gpus:
        raise BadInputError("--gpu: Slurm picks the card. Ask for one with --gres.")
    allocation, *others = request.allocations
    if others:
        raise BadInputError("A comparison or a study runs on one card. Give one --gres.")
    # An earlier description of a node only decides what is fetched beforehand, so it serves
    # unless it lacks the card that is asked for now.
    if info := slurm.remembered_node(allocation):
        with suppress(MissingRequirementError):
            request.target(info)
            return Machine(info)
    return Machine(slurm.survey_node(allocation))


def _require_passthrough(info: MachineInfo, request: Request) -> None:
    if info.nvidia_on_bus and not info.gpus and request.hardware != "cpu":
        raise MissingRequirementError(
            "The host has an NVIDIA card that its Docker cannot pass to a container. Install the "
            'driver and the NVIDIA Container Toolkit there, or give the host hardware = "cpu".'
        )
