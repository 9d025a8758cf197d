"""The records of the machine and the software that a run used. A null field is unknown."""

from typing import Literal

from pydantic import Field

from benchlock.base.validation import Record
from benchlock.recipes.stack import EngineBuild, Stack
from benchlock.records.registry import CONTAINERS


class MigSlice(Record):
    """A part of an NVIDIA card, with its own memory and multiprocessors."""

    profile: str
    """NVIDIA's name for the slice's size, such as 1g.10gb."""
    memory_share: float | None = None
    """The slice's share of the GPU's memory, and therefore of its bandwidth."""
    compute_share: float | None = None


class Gpu(Record):
    """One GPU or MIG slice, as its driver describes it."""

    id: str
    """A hash that tells the GPUs of one machine apart without showing a UUID or serial number."""
    vendor: str
    """The maker's name, such as nvidia, amd or intel."""
    name: str
    pci_id: str
    pci_subsystem: str | None = None
    """The board's own id, as VENDOR:DEVICE."""
    pci_revision: str | None = None
    """The revision in lower-case hex, such as c8. Radeons of one PCI id differ only in this."""
    architecture: str | None = None
    simd_count: int | None = None
    memory_mib: int | None = None
    gtt_mib: int | None = None
    """System memory that an AMD GPU may map."""
    integrated: bool = False
    driver: str | None = None
    firmware: dict[str, str] = Field(default_factory=dict)
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    pcie_generation: int | None = None
    """The highest PCIe generation that both GPU and slot support. An idle link drops below it."""
    pcie_width: int | None = None
    """The most PCIe lanes that both GPU and slot support."""
    card_pcie_generation: int | None = None
    """The highest PCIe generation that the GPU supports in any slot."""
    card_pcie_width: int | None = None
    bandwidth_gb_s: float | None = None
    """The whole GPU's memory bandwidth, from the driver's bus width and highest memory clock."""
    ecc: bool | None = None
    """Whether the memory's error correction is on. It is null if the GPU has no such setting."""
    bar_mib: int | None = None
    """The memory that the CPU can address. Without Resizable BAR, that is usually 256 MiB."""
    max_clock_mhz: float | None = None
    """The highest clock that the driver lists. A healthy GPU under load runs somewhat below it."""
    max_memory_clock_mhz: float | None = None
    mig: MigSlice | None = None

    @property
    def usable_mib(self) -> int | None:
        """The memory that can hold weights: VRAM, and on an integrated GPU also GTT."""
        if self.memory_mib is None:
            return None
        return self.memory_mib + ((self.gtt_mib or 0) if self.integrated else 0)


class Hardware(Record):
    """The CPU or the set of GPUs that a run measures."""

    name: str
    """A card of the hardware table, an unlisted card's architecture, `vulkan` or `cpu`."""
    title: str
    gpus: list[Gpu] = Field(default_factory=list)
    bandwidth_gb_s: float | None = None
    """The specified memory bandwidth. For several GPUs, it is that of a layer split."""
    peak_tflops: float | None = None
    other_programs: list[str] = Field(default_factory=list)
    """The other programs that used the GPUs when the run began. A desktop does not count."""


class Host(Record):
    cpu: str | None = None
    cpu_model: str | None = None
    """The processor's family, model and stepping, which differ even where a host hides its name."""
    cpu_flags: list[str] = Field(default_factory=list)
    """The vector instructions that the processor has."""
    cores: int | None = None
    threads: int | None = None
    usable_threads: int | None = None
    """The logical CPUs that the run was allowed to use."""
    fast_cores: int | None = None
    """The physical cores that are not efficiency cores. It is null if all cores are alike."""
    numa_nodes: int | None = None
    """The NUMA nodes that have CPUs."""
    memory_mib: int | None = None
    os: str | None = None
    kernel: str | None = None
    kernel_options: list[str] = Field(default_factory=list)
    """The kernel's boot options that affect speed."""
    bios: str | None = None
    governor: str | None = None
    energy_preference: str | None = None
    """The CPU's energy-performance preference, which decides its speed where it has one."""
    power_profile: str | None = None
    iommu: str | None = None
    wsl: bool = False
    unknown: dict[str, str] = Field(default_factory=dict)
    """The reason for each fact that is null."""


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
