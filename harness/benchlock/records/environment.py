"""The record of everything that a run's figures depend on, apart from its weights and cells."""

from typing import Literal

from benchlock.base.pydantic_models import Record
from benchlock.recipes.stack import EngineBuild, Stack
from benchlock.records.machine import Hardware, Host
from benchlock.records.registry import CONTAINERS


class RuntimeInfo(Record):
    name: str
    """The runtime, such as docker, podman, native or apptainer. An imported run has `unknown`."""
    version: str | None = None
    scheduler: Literal["slurm"] | None = None
    image_id: str | None = None
    """The image's id, which is never compared because it differs between Docker's image stores."""

    @property
    def is_container(self) -> bool:
        return self.name in CONTAINERS


class Environment(Record):
    hardware: Hardware
    host: Host
    runtime: RuntimeInfo
    stack: Stack
    engines: dict[str, EngineBuild]
    """The build of each engine, by its name in the manifest."""
