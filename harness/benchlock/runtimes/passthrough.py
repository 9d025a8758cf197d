"""Passes GPUs through to a container, and checks beforehand that this will work."""

import re
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from benchlock.builds.docker_engine import DockerEngine
from benchlock.hardware.doctor import Finding, finding
from benchlock.hardware.target import Target
from benchlock.telemetry.sensor import system_path, text_of
from benchlock.telemetry.survey import Node

if TYPE_CHECKING:
    from docker.types import DeviceRequest

# In place of a group, this asks a rootless Podman to keep the caller's own groups.
KEEP_GROUPS = "keep-groups"
_WRITE_SPEC = "sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
_NO_CGROUPS = "sudo nvidia-ctk config --set nvidia-container-cli.no-cgroups --in-place"
_STALE_SPEC = f"The CDI spec is stale. Write it again: {_WRITE_SPEC}"
_UNRESOLVABLE = "unresolvable CDI devices"
# This table gives the fix for each error of Docker's or Podman's. On missing CDI specs, see
# https://github.com/NVIDIA/nvidia-container-toolkit/issues/434
_START_FAILURES = {
    _UNRESOLVABLE: f"Write the CDI spec: {_WRITE_SPEC}",
    r"failed to stat CDI host device|nvidia-uvm is device": _STALE_SPEC,
    # A spec names the libraries of the driver that was installed when it was written.
    r"(?i)lib[\w-]*(nvidia|cuda|nvcuvid|nvoptix)[\w-]*\.so\.\d+\.\d.*no such file": _STALE_SPEC,
    r"could not select device driver|no known GPU vendor": (
        "Install the NVIDIA Container Toolkit, and run: sudo systemctl restart docker"
    ),
    "BPF_CGROUP_DEVICE": f"A rootless Docker may not set up cgroups. Run: {_NO_CGROUPS}",
}
_PODMAN_SPEC_FOLDERS = ("/etc/cdi", "/var/run/cdi")


def _cdi_specs(engine: DockerEngine) -> str:
    folders = _PODMAN_SPEC_FOLDERS if engine.is_podman else engine.info.get("CDISpecDirs") or ()
    paths = (path for folder in folders for path in system_path(folder).glob("*"))
    return "".join(text for path in paths if "nvidia.com/gpu" in (text := text_of(path) or ""))


def known_fix(problem: str) -> str | None:
    """Return the fix for a container's failure to start, if the failure is one about a GPU."""
    fixes = (fix for pattern, fix in _START_FAILURES.items() if re.search(pattern, problem))
    return next(fixes, None)


def fix_for(problem: str, engine: DockerEngine, target: Target) -> str:
    """Return the fix for any failure of a container that was to get the target's GPUs."""
    is_nvidia = bool(target.gpus) and target.backend == "cuda"
    versions = re.findall(r"cdiVersion\W+([\d.]+)", _cdi_specs(engine))
    if _UNRESOLVABLE in problem and versions and _are_in_specs(engine, target):
        # See https://github.com/NVIDIA/nvidia-container-toolkit/issues/1940.
        return (
            f"The CDI spec names the card, but {engine.name.title()} "
            f"{engine.info.get('ServerVersion')} cannot read it (its cdiVersion is "
            f"{max(versions)}). Upgrade {engine.name.title()}, or write the "
            "spec with an older NVIDIA Container Toolkit."
        )
    if fix := known_fix(problem):
        return f"{fix}."
    if is_nvidia and _nvidia_route(engine, target) == "cdi":
        return f"Run `sudo modprobe nvidia_uvm`, and write the CDI spec again: {_WRITE_SPEC}."
    if is_nvidia:
        return (
            "Run `sudo modprobe nvidia_uvm`, update the NVIDIA Container Toolkit and restart "
            f"Docker. If `nvidia-ctk cdi list` shows a spec, write it again: {_WRITE_SPEC}."
        )
    return f"Check that `{engine.name} run` works, and that you may open the card's device nodes."


def _are_in_specs(engine: DockerEngine, target: Target) -> bool:
    specs = _cdi_specs(engine)
    return all(uuid in specs for uuid in target.addresses.values())


def _nvidia_route(engine: DockerEngine, target: Target) -> str | None:
    """Choose how NVIDIA GPUs are passed: by the toolkit's hook, or else (and in Podman) by CDI."""
    if engine.is_remote:
        return target.machine.nvidia_route
    if engine.is_podman:
        return "cdi" if _cdi_specs(engine) else None
    has_hook = shutil.which("nvidia-container-runtime-hook")
    if has_hook or "nvidia" in (engine.info.get("Runtimes") or {}):
        return "nvidia"
    return "cdi" if _are_in_specs(engine, target) else None


def _hook_sets_cgroups() -> bool:
    config = text_of(system_path("/etc/nvidia-container-runtime/config.toml")) or ""
    return not re.search(r"^\s*no-cgroups\s*=\s*true", config, re.MULTILINE)


def device_nodes(target: Target) -> list[str]:
    """Return the files in /dev through which an engine reaches an AMD or Intel GPU."""
    if target.device == "cpu" or target.backend == "cuda":
        return []
    nodes = [f"/dev/dri/{gpu.render_node}" for gpu in target.gpus if gpu.render_node]
    if not target.gpus:
        nodes = [node for node in target.machine.nodes if "render" in node]
    return ["/dev/kfd", *nodes] if target.backend == "hip" else nodes


def nvidia_request(route: str | None, uuids: list[str] | None) -> "DeviceRequest":
    """Return the request for the GPUs with these UUIDs, or for all GPUs if none is given."""
    from docker.types import DeviceRequest

    if route == "cdi":
        names = [f"nvidia.com/gpu={uuid}" for uuid in uuids or ["all"]]
        return DeviceRequest(driver="cdi", device_ids=names)
    count = 0 if uuids else -1
    return DeviceRequest(
        driver="nvidia", capabilities=[["gpu"]], device_ids=uuids or [], count=count
    )


def settings(engine: DockerEngine, target: Target) -> dict[str, Any]:
    """Return the arguments of `containers.create` that pass the target's GPUs."""
    if target.device == "gpu" and target.backend == "cuda":
        # WSL passes all GPUs or none, and older CDI specs name them only by index.
        # CUDA_VISIBLE_DEVICES then picks among them.
        by_index = engine.is_podman and not _are_in_specs(engine, target)
        uuids = None if target.machine.host.wsl or by_index else list(target.addresses.values())
        return {"device_requests": [nvidia_request(_nvidia_route(engine, target), uuids)]}
    nodes = device_nodes(target)
    # Groups go by number, since the image has no `render` group and its id differs between hosts.
    # https://github.com/ROCm/ROCm-docker/issues/90
    groups = sorted({str(target.machine.nodes[node].gid) for node in nodes})
    if groups and engine.is_podman and engine.is_rootless:
        groups = [KEEP_GROUPS]
    return {"devices": [f"{node}:{node}:rw" for node in nodes], "group_add": groups}


def findings(target: Target, docker: DockerEngine | None) -> Iterator[Finding]:
    """Check that an engine will reach the GPUs, in a container or, without `docker`, natively."""
    if docker and target.gpus and docker.is_podman and docker.is_remote:
        fix = "Run benchlock on that machine itself."
        yield finding("toolkit", False, "Podman's Docker API ignores GPU requests", fix)
    elif docker and target.gpus and target.backend == "cuda":
        yield from _toolkit(docker, target)
    nodes = device_nodes(target)
    by_group = bool(docker and not docker.is_rootless)
    for node in nodes:
        yield _permission(node, target.machine.nodes.get(node), by_group)
    if docker and docker.is_podman and docker.is_rootless and nodes:
        runtime = docker.info.get("DefaultRuntime")
        fix = "Install crun: no other runtime keeps the groups that may give you access to the GPU."
        yield finding("groups", runtime == "crun", f"Podman runs with {runtime}", fix, "warn")


def _toolkit(docker: DockerEngine, target: Target) -> Iterator[Finding]:
    name = docker.name.title()
    route = _nvidia_route(docker, target)
    configure = "nvidia-ctk runtime configure --runtime=docker"
    if docker.is_podman:
        setup = _WRITE_SPEC
    elif docker.is_rootless:
        setup = (
            f"{configure} --config=$HOME/.config/docker/daemon.json"
            f" && systemctl --user restart docker && {_NO_CGROUPS}"
        )
    else:
        setup = f"sudo {configure} && sudo systemctl restart docker"
    # Docker Desktop brings its own toolkit, which cannot be seen from the distribution.
    if not route and "Docker Desktop" in str(docker.info.get("OperatingSystem")):
        route = "Docker Desktop"
    yield finding(
        "toolkit",
        bool(route),
        f"{name} passes the card through {route}" if route else f"{name} cannot pass NVIDIA cards",
        f"Pass --runtime native. Or: Install the NVIDIA Container Toolkit, then run: {setup}",
    )
    if route == "nvidia" and docker.is_rootless and not docker.is_remote:
        detail = "Docker is rootless, so the toolkit must leave cgroups alone"
        yield finding("rootless", not _hook_sets_cgroups(), detail, f"Run: {_NO_CGROUPS}", "warn")


def _permission(node: str, status: Node | None, by_group: bool) -> Finding:
    if not status:
        fix = "Load the driver: sudo modprobe amdgpu (for an Arc, xe)"
        return finding("permissions", False, f"{node} is missing", fix)
    usable = status.usable or (by_group and status.usable_by_group)
    fix = f"Join that group (sudo usermod -aG {status.gid} $USER) and log in again."
    return finding("permissions", usable, f"{node} belongs to group {status.gid}", fix)
