"""The options of a command that measures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchlock import cache
from benchlock.base.spelling import fixed_word
from benchlock.builds.stages import BuildOptions
from benchlock.hardware import target
from benchlock.hardware.target import Target
from benchlock.manifest.fleet import Allocation, Member
from benchlock.recipes.catalog import catalog, image_spelled
from benchlock.telemetry.survey import MachineInfo


@dataclass(frozen=True)
class Request:
    """What the user asked for, on the command line or in a fleet file."""

    first_word: str = ""
    """The first word that says what to measure: a manifest, a model, a URL or an earlier run."""
    hardware: str | None = None
    gpus: Sequence[str] = ()
    image: str | None = None
    runtime: str = "auto"
    prebuilt: bool = False
    dry_run: bool = False
    as_json: bool = False
    settings: Sequence[str] = ()
    command: str = "run"
    further_words: Sequence[str] = ()
    """The words after the first that say what to measure."""
    models: Sequence[str] = ()
    axes: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The values of the options that set a benchmark's key, such as `--depth`, by that key."""
    quality: bool = False
    key_variables: Sequence[str] = ()
    """The values of `--api-key-env`."""
    hosts: Sequence[str] = ()
    engines: Sequence[str] = ()
    """The engine sources that `--engine` names, as they were typed."""
    label: str | None = None
    requirements: Sequence[str] = ()
    """The conditions that `--require` names, as they were typed."""
    price_per_hour: float | None = None
    price_per_kwh: float | None = None
    only: Sequence[str] = ()
    out: Path | None = None
    models_dir: Path | None = None
    search: Sequence[Path] = ()
    resume: bool = False
    key: Path | None = None
    build: BuildOptions = field(default_factory=BuildOptions)
    allocations: Sequence[Allocation] = ()
    """The Slurm jobs that are asked for. Several make a fleet."""
    host: tuple[str, Member] | None = None
    """The name and the description of the fleet's host that this request is for."""

    def __post_init__(self) -> None:
        """Give benchlock's own words their usual spelling, however the user typed them."""
        vars(self).update(
            hardware=self.hardware and fixed_word(self.hardware, ("cpu", "gpu", "vulkan")),
            gpus=[fixed_word(selector, ["all"]) for selector in self.gpus],
            image=self.image and image_spelled(self.image),
        )

    @property
    def what(self) -> list[str]:
        """All the words that say what to measure."""
        return [word for word in (self.first_word, *self.further_words) if word]

    @property
    def allocation(self) -> Allocation | None:
        """The Slurm job in which this run is to be made, if any."""
        return next(iter(self.allocations), None)

    @property
    def names_built_image(self) -> bool:
        """True if `--image` names a finished image, and not one of the recipes in images/."""
        return bool(self.image) and not catalog().recipe_of(self.image)

    @property
    def models_folder(self) -> Path:
        return cache.models_folder(self.models_dir)

    def target(self, machine: MachineInfo) -> Target:
        """Return the cards of the machine that this request selects, and the image for them."""
        return target.resolve(self.hardware, self.gpus, self.image, machine, absent_ok=self.dry_run)
