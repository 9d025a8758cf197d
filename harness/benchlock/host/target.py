"""Which card a run is for, and which image fits it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from benchlock.host import cache
from benchlock.spec.catalog import Backend, Card, catalog
from benchlock.spec.document import UNLISTED_CARD
from benchlock.spec.errors import BadInputError, LackingError, nearest
from benchlock.spec.machine import Gpu, Hardware
from benchlock.spec.stack import Stack
from benchlock.telemetry.sensor import FoundGpu
from benchlock.telemetry.survey import Survey

CUDA_RECIPE, HIP_RECIPE = "cuda-sm86", "rocm-gfx1151"
# CUDA 12 compiles for nothing older.
OLDEST_CUDA = 50


@dataclass(frozen=True)
class Target:
    hardware: Hardware
    image: str
    architecture: str | None = None
    gpus: list[FoundGpu] = field(default_factory=list)
    survey: Survey = field(default_factory=Survey.take)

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
        """Those of a manifest's `[hardware]` tables that apply, the winning one last."""
        return [self.image, self.hardware.name]

    def require_fit(self, image: str, stack: Stack) -> None:
        built_for = (stack.backend, stack.arguments.get("ARCHITECTURE", self.architecture))
        if built_for != (self.backend, self.architecture):
            raise LackingError(
                f"The image {image} is built as {stack.image}, but this run is for "
                f"{self.hardware.title}. Use an image of {self.image}."
            )

    def gpu_env(self, in_container: bool) -> dict[str, str]:
        """In a container, only the chosen AMD cards' device nodes are there to be seen."""
        env = {"OLLAMA_VULKAN": str(int(self.backend == "vulkan"))}
        if self.backend == "cuda":
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self.addresses.values())
            # An engine that ships PTX would otherwise compile it again in every launch.
            env["CUDA_CACHE_PATH"] = (
                "/tmp/cuda" if in_container or self.survey.scheduler else str(cache.root() / "cuda")
            )
        elif self.backend == "hip" and not in_container:
            env["ROCR_VISIBLE_DEVICES"] = ",".join(str(gpu.runtime_index) for gpu in self.gpus)
        elif len(self.gpus) == 1 and not in_container:
            env["MESA_VK_DEVICE_SELECT"] = f"{self.gpus[0].facts.pci_id}!"
        return env


def _card(gpu: Gpu) -> tuple[str, Card] | None:
    """By PCI id, since names overlap: "P4" is in "P40", and "3090" in "3090 Ti"."""
    cards = catalog().cards.items()
    return next(
        (
            (n, c)
            for n, c in cards
            if gpu.pci_id in c.pci_ids and c.simd_count in (None, gpu.simd_count)
        ),
        None,
    )


def name_of(gpu: Gpu) -> str:
    if listed := _card(gpu):
        return listed[0]
    return f"sm{gpu.architecture}" if gpu.vendor == "nvidia" else gpu.architecture or "vulkan"


def image_for(gpu: Gpu) -> tuple[str, str | None]:
    """The image, and the architecture to build it for."""
    images = catalog().images
    for name, image in images.items():
        if gpu.architecture and gpu.architecture in (image.architecture, *image.also_runs_on):
            return name, image.architecture
    if gpu.vendor == "nvidia":
        return CUDA_RECIPE, gpu.architecture
    if gpu.architecture in images[HIP_RECIPE].builds_for:
        return HIP_RECIPE, gpu.architecture
    return "vulkan", None


def resolve(
    hardware: str | None, selectors: Sequence[str], image: str | None, survey: Survey | None = None
) -> Target:
    """`image` counts only if it is one of the project's. Nothing is built or fetched here."""
    known = ["cpu", "gpu", *catalog().cards]
    hardware = hardware and hardware.lower()
    if hardware and hardware not in known and not UNLISTED_CARD.fullmatch(hardware):
        raise BadInputError(f"--hardware {hardware}: unknown card. {nearest(hardware, known)}")
    image = image if image in catalog().images else None
    survey = survey or Survey.take()
    if hardware == "cpu" or (image == "cpu" and not hardware):
        if selectors:
            raise BadInputError("--gpu names a GPU, but this run is for the CPU. Drop one of them.")
        return _cpu(image, survey)
    gpus = _select(survey, selectors, hardware)
    if gpus:
        return _for_gpus(gpus, image, survey)
    if image == "vulkan" and hardware in (None, "gpu"):
        return Target(
            Hardware(name="vulkan", title="a Vulkan device without telemetry"), image, survey=survey
        )
    if hardware or image:
        why = f" ({survey.nvml_error})" if survey.nvml_error and not survey.gpus else ""
        session = "bench" if survey.gpus else "bench-cpu"
        raise LackingError(
            f"This run is for {hardware or image}, but this machine has {_listing(survey)}{why}. "
            f"Run `./nox -s {session}`, or `benchlock doctor` if a card is missing."
        )
    return _cpu(None, survey)


def _cpu(image: str | None, survey: Survey) -> Target:
    name = image or "cpu"
    return Target(
        Hardware(name="cpu", title="CPU"), name, catalog().images[name].architecture, survey=survey
    )


def _select(survey: Survey, selectors: Sequence[str], hardware: str | None) -> list[FoundGpu]:
    wanted = [gpu for gpu in survey.gpus if hardware in (None, "gpu", name_of(gpu.facts))]
    words = [word.strip() for selector in selectors for word in selector.split(",")]
    if not words or words == ["all"]:
        # A desktop processor's small GPU may come first on the bus.
        return (
            wanted
            if words or survey.scheduler
            else sorted(wanted, key=lambda gpu: gpu.facts.integrated)[:1]
        )
    chosen = {}
    for word in words:
        matches = [
            gpu
            for index, gpu in enumerate(survey.gpus)
            if word == str(index)
            or (not word.isdecimal() and word and gpu.address.startswith(word))
        ]
        if len(matches) != 1 or matches[0] not in wanted:
            what = f"not a {hardware}" if len(matches) == 1 else "not one of this machine's GPUs"
            raise LackingError(f"--gpu {word}: that is {what}. Choose from {_listing(survey)}.")
        chosen[matches[0].address] = matches[0]
    return list(chosen.values())


def _for_gpus(gpus: list[FoundGpu], image: str | None, survey: Survey) -> Target:
    first = gpus[0].facts
    fitting = {image_for(gpu.facts) for gpu in gpus}
    if image == "vulkan" and all(gpu.facts.vendor == "amd" for gpu in gpus):
        fitting = {("vulkan", None)}
    if len(fitting) > 1:
        raise BadInputError("--gpu: these cards need different images. Run each kind by itself.")
    [(name, architecture)] = fitting
    if image and image != name:
        raise LackingError(f"The image {image} does not fit the {first.name}. Use {name}.")
    if first.vendor == "nvidia" and int(first.architecture or 0) < OLDEST_CUDA:
        raise LackingError(f"The {first.name} is too old for CUDA 12. Run `./nox -s bench-cpu`.")
    cards = [listed[1] for gpu in gpus if (listed := _card(gpu.facts))]
    all_listed = len(cards) == len(gpus)
    hardware = Hardware(
        name=name_of(first),
        title=" + ".join(c.title for c in cards)
        if all_listed
        else " + ".join(g.facts.name for g in gpus),
        gpus=[gpu.facts for gpu in gpus],
        bandwidth_gb_s=sum(card.bandwidth_gb_s for card in cards) if all_listed else None,
        peak_tflops=sum(card.peak_tflops for card in cards) if all_listed else None,
        other_programs=[name for gpu in gpus for name in gpu.programs],
    )
    return Target(hardware, name, architecture, gpus, survey)


def _listing(survey: Survey) -> str:
    names = (f"{n}: {gpu.facts.name} ({name_of(gpu.facts)})" for n, gpu in enumerate(survey.gpus))
    return ", ".join(names) or "no GPU"
