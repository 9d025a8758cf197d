"""Identify a GPU in the card table, and look up its specifications."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from benchlock.recipes.catalog import Card, catalog, slice_name
from benchlock.records.machine import Gpu

T = TypeVar("T")
# A GPU reports less memory than its card has, since the driver and ECC keep a part.
_MEMORY_TOLERANCE = 0.1


def _matches(gpu: Gpu, card: Card) -> bool:
    """Match by PCI id, since names overlap: "P4" is in "P40", and "3090" in "3090 Ti"."""
    return (
        gpu.pci_id in card.pci_ids
        and (not card.pci_revisions or gpu.pci_revision in (None, *card.pci_revisions))
        and (not card.simd_count or gpu.simd_count in (None, card.simd_count))
    )


def _candidates(gpu: Gpu) -> dict[str, Card]:
    matches = {name: card for name, card in catalog().cards.items() if _matches(gpu, card)}
    # Memory size only breaks ties, since a card may have been fitted with more memory.
    if len(matches) > 1 and (memory := gpu.memory_mib):
        matches = {
            name: card
            for name, card in matches.items()
            if not card.memory_mib or abs(memory / card.memory_mib - 1) < _MEMORY_TOLERANCE
        }
    # The PCI subsystem id decides last, since makers use one such id for several cards.
    boards = {n: card for n, card in matches.items() if gpu.pci_subsystem in card.pci_subsystems}
    return boards or matches


def _unanimous(values: Iterable[T]) -> T | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _share_of(whole: float | None, share: float | None) -> float | None:
    return whole * share if whole and share else None


@dataclass(frozen=True)
class Identity:
    """A GPU, with the entries of the card table that match it."""

    gpu: Gpu
    cards: dict[str, Card]
    """The cards that the GPU may be. A figure is known only where they agree on it."""

    @classmethod
    def of(cls, gpu: Gpu, user_choice: str | None = None) -> Self:
        """Identify a GPU. If it matches several cards, the `user_choice` among them decides."""
        cards = _candidates(gpu)
        chosen = {name: card for name, card in cards.items() if name == user_choice}
        return cls(gpu, chosen or cards)

    @property
    def architecture(self) -> str | None:
        return self.gpu.architecture or _unanimous(c.architecture for c in self.cards.values())

    @property
    def _family(self) -> str:
        if self.gpu.vendor == "nvidia":
            return f"sm{self.architecture}"
        return self.architecture or "vulkan"

    @property
    def names(self) -> list[str]:
        """The names that select this GPU, from the most general to the most specific."""
        names = [self._family, *filter(None, [_unanimous(self.cards)])]
        return [*names, slice_name(names[-1], self.gpu.mig.profile)] if self.gpu.mig else names

    @property
    def name(self) -> str:
        return self.names[-1]

    @property
    def title(self) -> str:
        title = " or ".join(card.title for card in self.cards.values()) or self.gpu.name
        return f"{title}, MIG slice {self.gpu.mig.profile}" if self.gpu.mig else title

    @property
    def bandwidth_gb_s(self) -> float | None:
        listed = _unanimous(card.bandwidth_gb_s for card in self.cards.values())
        whole = listed or self.gpu.bandwidth_gb_s
        if any(card.bandwidth_varies for card in self.cards.values()):
            whole = self.gpu.bandwidth_gb_s or listed
        return _share_of(whole, self.gpu.mig.memory_share) if self.gpu.mig else whole

    @property
    def peak_tflops(self) -> float | None:
        whole = _unanimous(card.peak_tflops for card in self.cards.values())
        return _share_of(whole, self.gpu.mig.compute_share) if self.gpu.mig else whole


def layer_split_bandwidth(bandwidths: Sequence[float], weights: Sequence[float]) -> float:
    """Return the weighted harmonic mean, since the GPUs read their layers one after another."""
    if len(set(bandwidths)) == 1:
        return bandwidths[0]
    return sum(weights) / sum(w / b for w, b in zip(weights, bandwidths, strict=True))


def described_gpu(name: str) -> Gpu:
    """Return a card of the table as its driver would describe it."""
    card = catalog().cards[name]
    return Gpu(
        id="absent",
        vendor=card.vendor,
        name=card.title,
        pci_id=card.pci_ids[-1],
        pci_revision=next(iter(card.pci_revisions), None),
        architecture=card.architecture,
        simd_count=card.simd_count,
        memory_mib=card.memory_mib,
    )
