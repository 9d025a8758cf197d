"""The names of cards and images, as people write them."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache

from benchlock.base.spelling import folded
from benchlock.recipes.catalog import catalog

_ARCHITECTURE = re.compile(r"sm\d+|gfx[0-9a-f]+")
_SLICE = re.compile(r"(.+)mig(\d\S*)")
_MAKERS_WORDS = re.compile(r"nvidia|amd|intel|geforce|radeon|instinct|tesla|arc|rtx|gtx|rx")
MOST_SUGGESTIONS = 4


def _key(text: str) -> str:
    bare = re.sub(r"\(.*?\)|[\s_-]", "", text.lower())
    return _MAKERS_WORDS.sub("", bare)


@cache
def _by_key() -> dict[str, str]:
    cards = catalog().cards
    return {_key(c.title): name for name, c in cards.items()} | {_key(n): n for n in cards}


def slice_name(card: str, profile: str) -> str:
    return f"{card}-mig-{profile}"


def card_name(text: str) -> str | None:
    """Return the project's spelling of a card, an architecture, or a MIG slice of either."""
    key = _key(text)
    if (part := _SLICE.fullmatch(key)) and (card := card_name(part[1])):
        return slice_name(card, part[2])
    return key if _ARCHITECTURE.fullmatch(key) else _by_key().get(key)


def image_spelled(text: str) -> str:
    """Return the project's spelling of one of its images, and any other name unchanged."""
    return folded(text) if catalog().recipe_of(folded(text)) else text


def _model(text: str) -> str:
    """Return the model number, such as 4070 for "RTX 4070 Ti". Another number is not a typo."""
    return re.sub(r"(?<=\d)\D.*", "", _key(text))


def suggestion(text: str, others: Iterable[str] = ()) -> str:
    """Return a hint for an unknown card's name. `others` are further words that it may mean."""
    key = _key(text)
    cards = catalog().cards
    close = [
        name
        for name, card in cards.items()
        if _model(text) in (_model(name), _model(card.title))
        or (key.isalpha() and key in card.title.lower().replace(" ", ""))
    ]
    words = [name for name in cards if not re.search(r"\d", name)]
    close = close or get_close_matches(text.lower(), [*others, *words], n=1, cutoff=0.75)
    listing = "`benchlock cards` lists the known cards, and `benchlock doctor` names yours."
    if not 0 < len(close) <= MOST_SUGGESTIONS:
        return listing
    quoted = " or ".join(f'"{name}"' for name in close)
    return f"Did you mean {quoted}? {listing}"
