"""A trial of the container engine: a small container that is started with a run's own settings."""

import logging
from collections.abc import Iterator

import requests
from docker.errors import DockerException

from benchlock.base.errors import MissingRequirementError
from benchlock.builds import upstream
from benchlock.builds.docker_engine import LABEL, DockerEngine, docker_errors
from benchlock.hardware.doctor import Finding, judged
from benchlock.hardware.target import Target
from benchlock.recipes.pins import pins
from benchlock.runtimes import containers, passthrough

log = logging.getLogger(__name__)
_PASSED = "the trial passed"
# The arguments are the device nodes that an engine must be able to open.
_OPEN_NODES = """
for node; do
  [ -e "$node" ] || { echo "$node is missing"; exit; }
  true 2>&1 <>"$node" || exit
done
"""
_LOAD_CUDA = """
LD_PRELOAD=libcuda.so.1 /bin/true 2>&1 | grep -q libcuda && { echo libcuda.so.1 is missing; exit; }
"""
# The device number of nvidia-uvm changes between boots, and a CDI spec may hold an old one:
# https://github.com/NVIDIA/nvidia-container-toolkit/issues/1934
_CHECK_UVM = """
loaded=$(sed -n 's/^ *\\([0-9]*\\) nvidia-uvm$/\\1/p' /proc/devices)
given=$((0x$(stat -L -c %t /dev/nvidia-uvm)))
[ "${loaded:-$given}" = "$given" ] || { echo "nvidia-uvm is device $given, not $loaded"; exit; }
"""
# See https://bugs.launchpad.net/snapd/+bug/1908448.
LEAVE_SNAP = (
    "Ubuntu's snap of Docker cannot start a container that gives up its privileges. Install Docker "
    "from apt instead (sudo snap remove docker && sudo apt install docker.io), or Podman."
)


def findings(engine: DockerEngine, target: Target, may_pull: bool = True) -> Iterator[Finding]:
    """Check that the engine can pass the target's GPUs, and then try it in a small container."""
    static = list(passthrough.findings(target, engine))
    yield from static
    is_in_doubt = bool(target.gpus) or engine.is_snap
    # A remote host has run such a container already, for its survey.
    if not is_in_doubt or engine.is_remote or any(f.outcome == "fail" for f in static):
        return
    subject = f"a {engine.name.title()} container"
    if not (image := _small_image(engine, may_pull)):
        if engine.is_snap:
            yield judged("container", False, "Docker is a snap", LEAVE_SNAP)
        return
    if not (problem := _problem(engine, target, image)):
        detail = f"{subject} can open the card" if target.gpus else f"{subject} starts"
        yield Finding(name="container", outcome="pass", detail=detail)
        return
    fix = passthrough.fix_for(problem, engine, target)
    if engine.is_snap and "not permitted" in problem:
        fix = LEAVE_SNAP
    yield judged("container", False, f"{subject} fails: {problem}", fix)


@docker_errors("list its images")
def _small_image(engine: DockerEngine, may_pull: bool) -> str | None:
    """Return the Debian base of about 30 MB that most runs need anyway, if it can be had."""
    reference = pins().images["debian"].reference
    if may_pull and (problem := upstream.pull_if_absent(engine, reference)):
        log.debug("No container is tried: %s", problem)
    return upstream.local_name(engine, reference)


def _script(target: Target) -> list[str]:
    """Return the shell's arguments: a script that prints what is wrong, and the nodes to open."""
    steps = [_OPEN_NODES]
    nodes = passthrough.device_nodes(target)
    if target.gpus and target.backend == "cuda":
        is_wsl = target.machine.host.wsl
        nodes = ["/dev/dxg"] if is_wsl else ["/dev/nvidiactl", "/dev/nvidia-uvm"]
        steps += [_LOAD_CUDA] if is_wsl else [_LOAD_CUDA, _CHECK_UVM]
    return ["-c", "".join([*steps, f"echo {_PASSED}"]), "sh", *nodes]


def _problem(engine: DockerEngine, target: Target, image: str) -> str | None:
    """Run the trial, and return the container's or the engine's own words on what went wrong."""
    settings = containers.confined(engine, image) | passthrough.settings(engine, target)
    settings |= {"entrypoint": ["sh", *_script(target)], "labels": {LABEL: "trial"}}
    try:
        printed = containers.output(engine, **settings, mounts=[])
    except (DockerException, requests.RequestException, MissingRequirementError) as error:
        cause = error.__cause__ if isinstance(error, MissingRequirementError) else error
        return str(getattr(cause, "explanation", None) or error).strip()
    return None if _PASSED in printed else " ".join(printed)[-300:] or "it printed nothing"
