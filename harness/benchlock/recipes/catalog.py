"""The images and cards of images/hardware.toml, and their names as people write them."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from typing import Literal

from pydantic import Field

from benchlock.base import shipped
from benchlock.base.files import read_toml
from benchlock.base.spelling import folded
from benchlock.base.validation import Typed, parse

Backend = Literal["cpu", "cuda", "hip", "vulkan"]
Vendor = Literal["nvidia", "amd", "intel"]
CUDA_RECIPE = "cuda-sm86"
HIP_RECIPE = "rocm-gfx1151"
_VENDORS: dict[str, Vendor] = {"10de": "nvidia", "1002": "amd", "8086": "intel"}
_ARCHITECTURE = re.compile(r"sm\d+|gfx[0-9a-f]+")
_SLICE = re.compile(r"(.+)mig(\d\S*)")
_MAKERS_WORDS = re.compile(r"nvidia|amd|intel|geforce|radeon|instinct|tesla|arc|rtx|gtx|rx")
_MOST_SUGGESTIONS = 4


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


def _lookup_key(text: str) -> str:
    bare = re.sub(r"\(.*?\)|[\s_-]", "", text.lower())
    return _MAKERS_WORDS.sub("", bare)


@cache
def _cards_by_key() -> dict[str, str]:
    cards = catalog().cards
    by_title = {_lookup_key(card.title): name for name, card in cards.items()}
    return by_title | {_lookup_key(name): name for name in cards}


def slice_name(card: str, profile: str) -> str:
    return f"{card}-mig-{profile}"


def card_name(text: str) -> str | None:
    """Return the project's spelling of a card, an architecture, or a MIG slice of either."""
    key = _lookup_key(text)
    if (part := _SLICE.fullmatch(key)) and (card := card_name(part[1])):
        return slice_name(card, part[2])
    return key if _ARCHITECTURE.fullmatch(key) else _cards_by_key().get(key)


def image_spelled(text: str) -> str:
    """Return the project's spelling of one of its images, and any other name unchanged."""
    return folded(text) if catalog().recipe_of(folded(text)) else text


def _model_number(text: str) -> str:
    """Return the model number, such as 4070 for "RTX 4070 Ti". Another number is not a typo."""
    return re.sub(r"(?<=\d)\D.*", "", _lookup_key(text))


def suggestion(text: str, others: Iterable[str] = ()) -> str:
    """Return a hint for an unknown card's name. `others` are further words that it may mean."""
    key = _lookup_key(text)
    cards = catalog().cards
    close = [
        name
        for name, card in cards.items()
        if _model_number(text) in (_model_number(name), _model_number(card.title))
        or (key.isalpha() and key in card.title.lower().replace(" ", ""))
    ]
    words = [name for name in cards if not re.search(r"\d", name)]
    close = close or get_close_matches(text.lower(), [*others, *words], n=1, cutoff=0.75)
    listing = "`benchlock cards` lists the known cards, and `benchlock doctor` names yours."
    if not 0 < len(close) <= _MOST_SUGGESTIONS:
        return listing
    quoted = " or ".join(f'"{name}"' for name in close)
    return f"Did you mean {quoted}? {listing}"
