"""Supplies what Podman's Docker API lacks: a service to talk to, and containers with GPUs."""

import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from docker import DockerClient
from docker.errors import APIError
from docker.models.containers import Container
from docker.utils import parse_bytes

from benchlock.base.errors import MissingRequirementError

KEEP_GROUPS = "keep-groups"
START_S = 60
# Podman has no daemon. This service lasts until its stdin closes, so it ends with benchlock.
_SERVE = """
exec 3<&0
podman system service --time 0 "unix://$1/socket" 2>"$1/log" &
service=$!
(read -r _ <&3; kill "$service"; rm -rf "$1") 2>/dev/null &
wait "$service"
"""
_LIMITS = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
# This is the kernel's default pid_max, to which Podman lowers its own limit on processes.
AMPLE = 32768
_services: list[subprocess.Popen[bytes]] = []


@cache
def service() -> str:
    """Start a Podman service for this process alone, and return its address."""
    if not shutil.which("podman"):
        raise MissingRequirementError(
            "Podman is not installed. Install it (sudo dnf install podman, or apt), "
            "or pass --runtime docker or native."
        )
    # $TMPDIR may be too long, since a socket's path can have at most 107 bytes.
    folder = Path(tempfile.mkdtemp(prefix="benchlock-podman-", dir="/tmp"))
    process = subprocess.Popen(
        ["sh", "-c", _SERVE, "sh", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    _services.append(process)
    deadline = time.monotonic() + START_S
    while not (folder / "socket").exists():
        if process.poll() is not None or time.monotonic() > deadline:
            output = (folder / "log").read_text(encoding="utf-8", errors="replace").strip()
            raise MissingRequirementError(
                f"Podman does not start: {output[-300:]}. See `podman info`."
            )
        time.sleep(0.02)
    return f"unix://{folder}/socket"


def _limits() -> dict[str, int]:
    """Return ulimits that this process can grant. Podman's defaults may be too high to start."""
    hard = {name: resource.getrlimit(kind)[1] for name, kind in _LIMITS.items()}
    return {name: value if 0 < value < AMPLE else AMPLE for name, value in hard.items()}


def limit_builds(client: DockerClient) -> None:
    """Send the ulimits with every request, since the SDK's `build` has no argument for them."""
    limits = ",".join(f'"{name}={value}:{value}"' for name, value in _limits().items())
    client.api.params = {"ulimits": f"[{limits}]"}


def _mounts(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    binds = [
        {"type": "bind", "source": mount["Source"], "destination": mount["Target"]}
        | {"options": ["rbind", "ro" if mount["ReadOnly"] else "rw"]}
        for mount in settings["mounts"]
    ]
    return binds + [
        {"type": "tmpfs", "source": "tmpfs", "destination": path, "options": [options]}
        for path, options in settings["tmpfs"].items()
    ]


def create(client: DockerClient, settings: Mapping[str, Any]) -> Container:
    """Create a container through Podman's own API, from the arguments of `containers.create`.

    Podman's Docker API drops GPU requests: https://github.com/containers/podman/issues/22645
    """
    cdi = [name for wanted in settings.get("device_requests", ()) for name in wanted["DeviceIDs"]]
    groups = settings.get("group_add", [])
    network = settings["network_mode"]
    spec = {
        **{key: settings.get(key) for key in ("image", "user", "hostname", "cap_drop", "labels")},
        "entrypoint": settings.get("entrypoint"),
        "work_dir": settings.get("working_dir"),
        "env": settings["environment"],
        "httpproxy": settings["use_config_proxy"],
        "mounts": _mounts(settings),
        "shm_size": parse_bytes(settings["shm_size"]),
        "read_only_filesystem": settings["read_only"],
        # Podman's default is a bridge for root, and a network in user space for anyone else.
        "netns": {} if network == "bridge" else {"nsmode": network},
        "portmappings": [
            {"host_ip": address, "host_port": int(port), "container_port": int(port)}
            for address, port in settings.get("ports", {}).values()
        ],
        "healthconfig": settings.get("healthcheck"),
        "no_new_privileges": "no-new-privileges" in settings["security_opt"],
        "selinux_opts": ["disable"] if "label=disable" in settings["security_opt"] else [],
        "stdin": settings.get("stdin_open", False),
        "remove": settings.get("auto_remove", False),
        "devices": [{"path": path} for path in (*settings.get("devices", ()), *cdi)],
        "groups": [group for group in groups if group != KEEP_GROUPS],
        "annotations": {"run.oci.keep_original_groups": "1"} if KEEP_GROUPS in groups else {},
        "r_limits": [{"type": name, "soft": n, "hard": n} for name, n in _limits().items()],
    }
    url = f"{client.api.base_url}/v4.0.0/libpod/containers/create"
    answer = client.api.post(url, json=spec, timeout=client.api.timeout)
    if not answer.ok:
        raise APIError(answer.reason, answer, answer.json().get("message"))
    return client.containers.get(answer.json()["Id"])
