"""Seeded English text of a wanted length, behind a prefix that no other request has."""

import hashlib
import random
from collections.abc import Callable, Iterator
from itertools import islice

# Common words, which nearly every tokenizer has as one token.
PEOPLE = (
    "farmer teacher doctor captain driver writer student king queen soldier child artist".split()
)
THINGS = """river house garden letter window bridge forest market table village mountain road ship
    tower field island kitchen station library castle door wall box map book tree
    stone lake""".split()
QUALITIES = (
    "old small quiet dark bright long cold green empty strange heavy narrow warm distant".split()
)
DEEDS = (
    "found watched painted left reached opened followed remembered built passed saw studied".split()
)
PLACES = "near behind beside under beyond inside above across".split()
LINKS = "and then|but later|because|while|and soon|so that|after|until".split("|")
MARKS = THINGS + PEOPLE + QUALITIES + DEEDS
# 66 ** 7 prefixes, so that runs with different salts do not meet on one server.
PREFIX_WORDS = 7
# Ollama cannot be told to ignore the end of text, so the prompt ends where a long text begins.
OPENING = (".", "\n", "Chapter", " One", "\n", "Once", " upon", " a", " time", ",", " in", " a")
CALIBRATION_ROUNDS = 5
CLOSE_ENOUGH = 0.01


def _story(seed: int) -> Iterator[str]:
    """One endless sentence, so that it can be cut anywhere."""
    pick = random.Random(seed).choice
    while True:
        yield from ("the", pick(PEOPLE), pick(DEEDS), "the", pick(QUALITIES), pick(THINGS))
        yield from (pick(PLACES), "the", pick(THINGS), *pick(LINKS).split())


class Prompts:
    """The prompts of one launch. The body is the same in every run; the prefix never is."""

    def __init__(self, salt: str) -> None:
        self._salt = salt
        self._count = 0

    def _prefix(self) -> list[str]:
        self._count += 1
        digest = hashlib.sha256(f"{self._salt}/{self._count}".encode()).digest()
        # The first word goes round the list, so that neighbours share not even one token.
        first = hashlib.sha256(self._salt.encode()).digest()[0] + self._count
        return [MARKS[n % len(MARKS)] for n in (first, *digest[: PREFIX_WORDS - 1])]

    def fresh(self, words: int) -> str:
        prefix = self._prefix()[:words]
        opening = OPENING[len(OPENING) - min(len(OPENING), words - len(prefix)) :]
        body = islice(_story(seed=0), words - len(prefix) - len(opening))
        # With a space in front, the first word is one token like the others.
        return "".join(f" {word}" for word in [*prefix, *body]) + "".join(opening)

    def words_for(self, tokens: int, count: Callable[[str], int | None]) -> int:
        """How many words make `tokens` tokens, by the server's own count."""
        # A short probe first: with an unusual tokenizer, a full one might not fit the context.
        words = min(tokens, max(len(OPENING) + 2 * PREFIX_WORDS, tokens // 8))
        counts, last = {}, (0, 0)
        for _ in range(CALIBRATION_ROUNDS):
            if not (counted := count(self.fresh(words))):
                return tokens
            counts[words] = counted
            slope = max(1, (counted - last[1]) / (words - last[0]))
            last, words = (words, counted), max(1, words + round((tokens - counted) / slope))
            if abs(counted - tokens) <= CLOSE_ENOUGH * tokens or words in counts:
                break
        return min(counts, key=lambda tried: abs(counts[tried] - tokens))
