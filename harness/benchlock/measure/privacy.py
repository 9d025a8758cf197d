"""Keeps the user's own prompts out of logs and errors, where a server may quote them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

# So many words in a row are taken for a quotation.
PHRASE_WORDS = 5
LEFT_OUT = "<left out, since it quotes your dataset>"
_WORD = re.compile(r"[^\W\d_]{1,12}")
_ESCAPE = re.compile(r"\\[nrt]")


def _phrases(text: str) -> Iterator[tuple[str, ...]]:
    words = _WORD.findall(_ESCAPE.sub(" ", text))
    return zip(*(words[n:] for n in range(PHRASE_WORDS)), strict=False)


def quoting(lines: Iterable[str], texts: Iterable[str]) -> set[str]:
    """Those of the lines that hold a phrase of one of the texts."""
    by_phrase = defaultdict(set)
    for line in set(lines):
        for phrase in _phrases(line):
            by_phrase[phrase].add(line)
    quoted = (by_phrase.pop(phrase, ()) for text in texts for phrase in _phrases(text))
    return {line for each in quoted for line in each}
