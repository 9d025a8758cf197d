"""The runtimes and the GPU platforms, by their stored names. Each is one module and one row.

`--help` reads these tables, so they only name their modules.
"""

from typing import NamedTuple


class RuntimeKind(NamedTuple):
    runtime_class: str
    """The subclass of `Runtime`, written as MODULE:CLASS in runtimes/."""
    is_container: bool = False
    """Whether the runtime builds images, and hides the host's files and its other GPUs."""
    images: str | None = None
    """The pattern of an `--image` that selects this runtime, in place of `--runtime`."""


_DOCKER_API = RuntimeKind("docker_runtime:DockerRuntime", is_container=True)
RUNTIMES = {
    "container": _DOCKER_API,  # This means Docker, or else Podman. A run stores which it was.
    "docker": _DOCKER_API,
    "podman": _DOCKER_API,
    "native": RuntimeKind("native:NativeRuntime"),
    "apptainer": RuntimeKind(
        "apptainer:ApptainerRuntime",
        images=r"(?i:.*\.sif$)|(docker|oras)://|(docker-archive|docker-daemon|oci-archive):",
    ),
}
RUNTIME_CHOICES = tuple(name for name, kind in RUNTIMES.items() if not kind.images)
CONTAINERS = tuple(name for name, kind in RUNTIMES.items() if kind.is_container)


class Platform(NamedTuple):
    sensor: str
    """The sensor's stored name, which is also the name of its module in telemetry/."""
    reads_counters: bool = False
    """Whether power and load (as time awake) come from the difference between two readings."""
    scrubs_memory: bool = False
    """Whether an unused GPU may look busy while its driver starts."""


# The keys are vendors. Their order numbers the GPUs for `--gpu`.
PLATFORMS = {
    "nvidia": Platform("nvml", scrubs_memory=True),
    "amd": Platform("amdgpu"),
    "intel": Platform("xe", reads_counters=True),
}
