"""Choose the GPUs that a run uses, and the image that fits them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from benchlock import cache
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.recipes.catalog import (
    CUDA_RECIPE,
    HIP_RECIPE,
    Backend,
    card_name,
    catalog,
    image_name,
    suggestion,
)
from benchlock.recipes.stack import Stack
from benchlock.records import cards
from benchlock.records.cards import Identity
from benchlock.records.machine import Gpu, Hardware
from benchlock.telemetry.sensor import FoundGpu, for_storing
from benchlock.telemetry.survey import MachineInfo

# CUDA 12 compiles for no compute capability below this.
_OLDEST_CUDA = 50
# A container has the driver's cache of compiled kernels at this path.
CUDA_CACHE = "/tmp/cuda"


@dataclass(frozen=True)
class Target:
    """The CPU or the GPUs that a run measures, and the image that is built for them."""

    hardware: Hardware
    image: str
    """The name of the recipe's folder in images/. Messages use `image_name` instead."""
    architecture: str | None = None
    gpus: list[FoundGpu] = field(default_factory=list)
    machine: MachineInfo = field(default_factory=MachineInfo.take)
    absent: bool = False
    """Whether the card is missing from this machine, so that its facts come from the card table."""

    @property
    def image_name(self) -> str:
        return image_name(self.image, self.architecture)

    @property
    def backend(self) -> Backend:
        return catalog().images[self.image].backend

    @property
    def device(self) -> str:
        return "cpu" if self.hardware.name == "cpu" else "gpu"

    @property
    def addresses(self) -> dict[str, str]:
        return {gpu.facts.id: gpu.address for gpu in self.gpus}

    @property
    def names(self) -> list[str]:
        """The names of a manifest's `[hardware]` tables that apply, the most specific last."""
        of_card = Identity.of(self.gpus[0].facts, self.hardware.name).names if self.gpus else []
        return list(dict.fromkeys([self.image, self.image_name, *of_card, self.hardware.name]))

    def require_fit(self, image: str, stack: Stack) -> None:
        built_for = (stack.backend, stack.arguments.get("ARCHITECTURE", self.architecture))
        if built_for != (self.backend, self.architecture):
            raise MissingRequirementError(
                f"The image {image} is built as {image_name(stack.image, built_for[1])}, but this "
                f"run is for {self.hardware.title}. Use an image of {self.image_name}."
            )

    def gpu_env(self, in_container: bool) -> dict[str, str]:
        """Return the variables that make an engine use the chosen GPUs.

        A container needs none for AMD GPUs, since it gets only the chosen ones' device nodes.
        """
        env = {"OLLAMA_VULKAN": str(int(self.backend == "vulkan"))}
        if self.backend == "cuda":
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self.addresses.values())
            # An engine that ships PTX would otherwise compile it again in every launch:
            # https://github.com/dogkeeper886/ollama37/pull/27
            has_own_cache = in_container or self.machine.scheduler
            env["CUDA_CACHE_PATH"] = CUDA_CACHE if has_own_cache else str(cache.tool_folder("cuda"))
        elif self.backend == "hip" and not in_container:
            env["ROCR_VISIBLE_DEVICES"] = ",".join(str(gpu.runtime_index) for gpu in self.gpus)
        elif len(self.gpus) == 1 and not in_container:
            env["MESA_VK_DEVICE_SELECT"] = f"{self.gpus[0].facts.pci_id}!"
        return env


def has_name(gpu: Gpu, name: str) -> bool:
    """Return whether `name` is the GPU's own name, its architecture, or a MIG slice's card."""
    return name in Identity.of(gpu, name).names


def _gpus_named(machine: MachineInfo, name: str) -> list[FoundGpu]:
    """Return the GPUs of this name or, if there are none, its SXM2 modules, as of the V100."""
    exact = [gpu for gpu in machine.gpus if name == "gpu" or has_name(gpu.facts, name)]
    return exact or [gpu for gpu in machine.gpus if has_name(gpu.facts, f"{name}-sxm2")]


def _recipe_for(gpu: Gpu, requested: str | None = None) -> tuple[str, str | None]:
    """Return the recipe and its architecture, preferring the requested image if it fits."""
    architecture = Identity.of(gpu).architecture
    images = catalog().images
    if requested == "vulkan" and gpu.vendor == "amd":
        return "vulkan", None
    if (named := catalog().recipe_of(requested)) and architecture and named[1] == architecture:
        return named
    for name, image in images.items():
        if architecture and architecture in (image.architecture, *image.also_runs_on):
            return name, image.architecture
    if gpu.vendor == "nvidia":
        return CUDA_RECIPE, architecture
    if architecture in images[HIP_RECIPE].builds_for:
        return HIP_RECIPE, architecture
    return "vulkan", None


def image_for(gpu: Gpu) -> tuple[str, str | None]:
    """Return the name of the GPU's image, and the architecture that it is built for."""
    recipe, architecture = _recipe_for(gpu)
    return image_name(recipe, architecture), architecture


def _canonical_name(hardware: str) -> str:
    if hardware.lower() in ("cpu", "gpu", "vulkan"):
        return hardware.lower()
    if name := card_name(hardware):
        return name
    hint = suggestion(hardware, ("cpu", "gpu"))
    raise BadInputError(f"--hardware {hardware}: unknown card. {hint}")


def resolve(
    hardware: str | None,
    selectors: Sequence[str],
    image: str | None,
    machine: MachineInfo | None = None,
    *,
    absent_ok: bool = False,
) -> Target:
    """Return the target that `--hardware`, `--gpu` and `--image` select on this machine.

    `image` counts only if it is one of the project's. Nothing is built or fetched here.
    """
    hardware = hardware and _canonical_name(hardware)
    image = image if catalog().recipe_of(image) else None
    machine = machine or MachineInfo.take()
    if hardware == "cpu" or (image == "cpu" and not hardware):
        if selectors:
            raise BadInputError("--gpu names a GPU, but this run is for the CPU. Drop one of them.")
        return _cpu_target(image, machine)
    if (
        absent_ok
        and hardware
        and hardware in catalog().cards
        and not _gpus_named(machine, hardware)
    ):
        gpu = FoundGpu(cards.described_gpu(hardware), address="absent")
        return replace(_gpu_target([gpu], hardware, image, machine), absent=True)
    if gpus := _select(machine, selectors, hardware):
        return _gpu_target(gpus, hardware, image, machine)
    if image == "vulkan" and hardware in (None, "gpu"):
        unlisted = Hardware(name="vulkan", title="a Vulkan device without telemetry")
        return Target(unlisted, image, machine=machine)
    if hardware or image:
        why = f" ({machine.nvml_error})" if machine.nvml_error and not machine.gpus else ""
        present = "gpu" if machine.gpus else "cpu"
        raise MissingRequirementError(
            f"This run is for {hardware or image}, but this machine has {_gpu_list(machine)}{why}. "
            f"Use `--hardware {present}`, or run `benchlock doctor` if a GPU is missing."
        )
    return _cpu_target(None, machine)


def _cpu_target(image: str | None, machine: MachineInfo) -> Target:
    recipe, architecture = catalog().recipe_of(image) or ("cpu", None)
    return Target(Hardware(name="cpu", title="CPU"), recipe, architecture, machine=machine)


def _select(machine: MachineInfo, selectors: Sequence[str], hardware: str | None) -> list[FoundGpu]:
    wanted = _gpus_named(machine, hardware or "gpu")
    words = [word.strip() for selector in selectors for word in selector.split(",")]
    if words == ["all"]:
        return wanted
    if not words:
        if machine.scheduler and not any(gpu.facts.mig for gpu in wanted):
            return wanted
        # A desktop processor's small GPU, or an Arc that drives the screen, may come first.
        return sorted(wanted, key=lambda g: (g.facts.integrated, g.facts.vendor == "intel"))[:1]
    chosen = {}
    for word in words:
        if word.isdecimal():
            matches = [gpu for index, gpu in enumerate(machine.gpus) if word == str(index)]
        else:
            matches = [gpu for gpu in machine.gpus if word and gpu.address.startswith(word)]
        if len(matches) != 1 or matches[0] not in wanted:
            what = f"not a {hardware}" if len(matches) == 1 else "not one of this machine's GPUs"
            raise MissingRequirementError(
                f"--gpu {word}: that is {what}. Choose from {_gpu_list(machine)}."
            )
        chosen[matches[0].address] = matches[0]
    return list(chosen.values())


def _gpu_target(
    gpus: list[FoundGpu], card: str | None, image: str | None, machine: MachineInfo
) -> Target:
    identities = [Identity.of(gpu.facts, card) for gpu in gpus]
    first = identities[0]
    if len(gpus) > 1 and any(gpu.facts.mig for gpu in gpus):
        raise BadInputError(
            f"--gpu: a process can use only one MIG slice. Choose one from {_gpu_list(machine)}."
        )
    fitting = {_recipe_for(gpu.facts, image) for gpu in gpus}
    if len(fitting) > 1:
        raise BadInputError("--gpu: these cards need different images. Run each kind by itself.")
    [(recipe, architecture)] = fitting
    if image not in (None, recipe, name := image_name(recipe, architecture)):
        raise MissingRequirementError(
            f"The image {image} does not fit the {first.title}. Use {name}."
        )
    if first.gpu.vendor == "nvidia" and int(first.architecture or 0) < _OLDEST_CUDA:
        raise MissingRequirementError(
            f"The {first.title} is too old for CUDA 12. Use `--hardware cpu`."
        )
    bandwidths = _if_all_known([identity.bandwidth_gb_s for identity in identities])
    # By default, llama.cpp shares the layers out in proportion to the GPUs' memory.
    shares = _if_all_known([gpu.facts.usable_mib for gpu in gpus]) or [1] * len(gpus)
    hardware = Hardware(
        name=first.name,
        title=" + ".join(identity.title for identity in identities),
        gpus=[gpu.facts for gpu in gpus],
        bandwidth_gb_s=cards.layer_split_bandwidth(bandwidths, shares) if bandwidths else None,
        peak_tflops=sum(_if_all_known([identity.peak_tflops for identity in identities])) or None,
        other_programs=[for_storing(name) for gpu in gpus for name in gpu.programs],
    )
    return Target(hardware, recipe, architecture, gpus, machine)


def _if_all_known(figures: list[float | None]) -> list[float]:
    return list(filter(None, figures)) if all(figures) else []


def _gpu_list(machine: MachineInfo) -> str:
    numbered = enumerate(Identity.of(gpu.facts) for gpu in machine.gpus)
    return ", ".join(f"{n}: {card.title} ({card.name})" for n, card in numbered) or "no GPU"
