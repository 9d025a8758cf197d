"""All that a run's figures depend on, but for the weights and the cells."""

from benchlock.spec.machine import Hardware, Host
from benchlock.spec.models import Record
from benchlock.spec.stack import EngineBuild, Runtime, Stack


class Environment(Record):
    hardware: Hardware
    host: Host
    runtime: Runtime
    stack: Stack
    engines: dict[str, EngineBuild]
    """By the manifest's names."""
