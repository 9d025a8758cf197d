"""The images and cards of images/hardware.toml."""

import re
from functools import cache
from typing import Literal

from pydantic import Field

from benchlock.base import shipped
from benchlock.base.pydantic_models import Typed
from benchlock.base.toml_text import read_toml
from benchlock.base.validation import parse

Backend = Literal["cpu", "cuda", "hip", "vulkan"]
Vendor = Literal["nvidia", "amd", "intel"]
CUDA_RECIPE, HIP_RECIPE = "cuda-sm86", "rocm-gfx1151"
_VENDORS: dict[str, Vendor] = {"10de": "nvidia", "1002": "amd", "8086": "intel"}


class Image(Typed):
    backend: Backend
    architecture: str | None = None
    also_runs_on: list[str] = Field(default_factory=list)
    builds_for: list[str] = Field(default_factory=list)
    base: str
    ollama: str | None = None

    @property
    def pytorch(self) -> str | None:
        """The lock of the image's PyTorch layer."""
        return None if self.backend == "vulkan" else f"pytorch-{self.backend}"

    @property
    def libraries(self) -> str:
        """The lock of what llama.cpp needs at run time."""
        return "libraries-cuda" if self.backend == "cuda" else "libraries-cpu"


class Card(Typed):
    title: str
    pci_ids: list[str]
    pci_revisions: list[str] = Field(default_factory=list)
    pci_subsystems: list[str] = Field(default_factory=list)
    simd_count: int | None = None
    architecture: str | None = None
    memory_gb: int | None = None
    bandwidth_gb_s: float | None = None
    bandwidth_varies: bool = False
    peak_tflops: float | None = None
    power_w: int | None = None
    sources: dict[str, str] = Field(default_factory=dict)

    @property
    def vendor(self) -> Vendor:
        return _VENDORS[self.pci_ids[0][:4]]

    @property
    def memory_mib(self) -> int | None:
        return self.memory_gb and self.memory_gb * 1024


class Catalog(Typed):
    images: dict[str, Image]
    usual_sources: dict[str, str]
    sources: dict[str, str]
    cards: dict[str, Card]

    def recipe_of(self, image: str | None) -> tuple[str, str | None] | None:
        """Return the folder of images/ and the architecture that an image's name stands for."""
        if image and image in self.images:
            return image, self.images[image].architecture
        if cuda := re.fullmatch(r"cuda-sm(\d{2,3})", image or ""):
            return CUDA_RECIPE, cuda[1]
        targets = {f"rocm-{gfx}": gfx for gfx in self.images[HIP_RECIPE].builds_for}
        return (HIP_RECIPE, targets[image]) if image and image in targets else None


def image_name(recipe: str, architecture: str | None) -> str:
    """Return the name of the image that results from building a recipe for `architecture`."""
    if not re.fullmatch(r"\d+|gfx[0-9a-f]+", architecture or ""):
        return recipe
    return re.sub(r"(?<=^cuda-sm).*|(?<=^rocm-).*", str(architecture), recipe, count=1)


@cache
def catalog() -> Catalog:
    path = shipped.IMAGES / "hardware.toml"
    return parse(Catalog, read_toml(path), path)
