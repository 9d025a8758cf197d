"""Accept keys and fixed words in any letter case and spacing, guided by a model's types."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

if TYPE_CHECKING:
    from pydantic import BaseModel  # Importing it here would slow --help.


def folded(text: str) -> str:
    """Return the text in lower case and without spaces."""
    return "".join(_lower_words(text))


def _lower_words(text: str) -> list[str]:
    """Split text into lower-case words. NFKC also maps full-width letters to plain ones."""
    return unicodedata.normalize("NFKC", text).lower().split()


def fixed_word(text: str, words: Collection[str]) -> str:
    """Return the word that the text spells, or else the text. A space may stand for ., _ or -."""
    if text in words:
        return text
    meant = {mark.join(_lower_words(text)) for mark in ("", *"._-")}
    return next((word for word in words if word.lower() in meant), text)


@dataclass(frozen=True)
class KeysOf:
    """A mark for `Annotated`, which says that a plain table has the keys of these models."""

    models: "tuple[type[BaseModel], ...]"


@dataclass
class Spelling:
    """The keys and fixed words that are valid at one place in a file. Other text is left alone."""

    words: list[str] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)
    types: set[type] = field(default_factory=set)
    keys: dict[str, "Spelling"] = field(default_factory=dict)
    names: "Spelling | None" = None
    """The spelling of a plain table's keys."""
    items: "Spelling | None" = None
    """The spelling of a plain table's values, or of a list's items."""

    def lowered(self, typed: str) -> str:
        """Lower a command-line value such as True, if a boolean is valid here and text is not."""
        return typed.lower() if bool in self.types and str not in self.types else typed

    def _inside(self, key: str) -> tuple[str, "Spelling"]:
        key = self.names.clean(key) if self.names else key
        key = fixed_word(key, self.keys)
        return key, self.keys.get(key) or self.items or Spelling()

    def at(self, path: Sequence[str]) -> tuple[tuple[str, ...], "Spelling"]:
        """Return a dotted key in its standard spelling, and the spelling of its value."""
        place = self
        keys = []
        for part in path:
            key, place = place._inside(part)
            keys.append(key)
        return tuple(keys), place

    def clean(self, value: Any) -> Any:
        """Return the value in its standard spelling, or raise ValueError if a key is repeated."""
        if isinstance(value, list):
            return list(map((self.items or self).clean, value))
        if isinstance(value, dict):
            table = {}
            for written, item in value.items():
                key, inside = self._inside(written)
                if key in table:
                    raise ValueError(f'"{written}" is there in two spellings. Remove one.')
                table[key] = inside.clean(item)
            return table
        if not isinstance(value, str):
            return value
        # A hash, for example, may have been pasted with a space or printed in capitals.
        for text in (value, value.strip(), value.strip().lower()):
            if any(re.fullmatch(pattern, text) for pattern in self.patterns):
                return text
        return fixed_word(value, self.words)


@cache
def spelling_of(model: "type[BaseModel]") -> Spelling:
    return _spelling([model])


def _union_members(annotation: Any) -> Iterator[Any]:
    """Yield the members of an annotation's unions, and the metadata that they carry."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        for member in get_args(annotation):
            yield from _union_members(member)
    elif isinstance(annotation, KeysOf):
        yield from annotation.models
    else:
        yield annotation
        yield from getattr(annotation, "metadata", ())


def _spelling(annotations: Sequence[Any]) -> Spelling:
    spelling = Spelling()
    items = []
    keys: dict[str, list[Any]] = {}
    for part in (part for annotation in annotations for part in _union_members(annotation)):
        origin = get_origin(part)
        arguments = get_args(part)
        if origin is Literal:
            spelling.words += (word for word in arguments if isinstance(word, str))
        elif origin in (list, dict):
            items.append(arguments[-1])
            if origin is dict:
                spelling.names = _spelling(arguments[:1])
        elif isinstance(part, type) and hasattr(part, "model_fields"):
            for name, info in part.model_fields.items():
                keys.setdefault(info.alias or name, []).append(info.rebuild_annotation())
        elif isinstance(pattern := getattr(part, "pattern", None), str):
            spelling.patterns.append(pattern)
        elif isinstance(part, type):
            spelling.types.add(part)
    spelling.keys = {key: _spelling(types) for key, types in keys.items()}
    spelling.items = _spelling(items) if items else None
    return spelling


def free_name(name: str, taken: Collection[str]) -> str:
    """Return the name, or if it is taken, the first of NAME-2, NAME-3 and so on that is not."""
    numbered = (f"{name}-{number}" for number in range(2, len(taken) + 2))
    return next(candidate for candidate in (name, *numbered) if candidate not in taken)
