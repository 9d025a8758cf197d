"""Prompts: seeded English of a wanted length or the user's text, behind a prefix of their own."""

import hashlib
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, islice
from typing import Any, Self, TypeVar

from benchlock.analysis.checks.prompt_checks import PREFIX_WORDS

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
# Ollama cannot be told to ignore the end of text, so a prompt ends where a long text begins.
OPENING = (".", "\n", "Chapter", " One", "\n", "Once", " upon", " a", " time", ",", " in", " a")
REQUEST = (".", "\n", "Write", " a", " very", " long", " story", " about", " a", " sailor", ".")
CALIBRATION_ROUNDS = 5
CLOSE_ENOUGH = 0.01
T = TypeVar("T")


def _body(words: int) -> str:
    text, ends = _long_body(1 << words.bit_length())
    return text[: ends[words]]


@lru_cache(maxsize=32)
def _long_body(words: int) -> tuple[str, Sequence[int]]:
    """With where each word ends, so that a prompt of any length is made in no time."""
    pieces = [f" {word}" for word in islice(_story(seed=0), words)]
    return "".join(pieces), array("I", accumulate(map(len, pieces), initial=0))


def _story(seed: int) -> Iterator[str]:
    """One endless sentence, so that it can be cut anywhere."""
    pick = random.Random(seed).choice
    while True:
        yield from ("the", pick(PEOPLE), pick(DEEDS), "the", pick(QUALITIES), pick(THINGS))
        yield from (pick(PLACES), "the", pick(THINGS), *pick(LINKS).split())


def passage(words: int, seed: int, asks: bool = True) -> str:
    """One message of a conversation."""
    ending = (REQUEST if asks else (".",))[-max(1, words - 1) :]
    return " ".join(islice(_story(seed), max(1, words - len(ending)))) + "".join(ending)


@dataclass(frozen=True)
class Ruler:
    """How a server's count of tokens rises with a prompt's words."""

    overhead: float = 0
    per_word: float = 1

    def words(self, tokens: int | None) -> int:
        return max(PREFIX_WORDS, round(((tokens or 0) - self.overhead) / self.per_word))

    def body_words(self, tokens: int | None) -> int:
        return self.words(tokens) - PREFIX_WORDS

    def added_words(self, tokens: int | None) -> int:
        return max(1, round((tokens or 0) / self.per_word))

    @classmethod
    def of(cls, count: Callable[[str], int | None], tokens: int, chat: bool) -> Self:
        """From two prompts without a salt, so that engines with one tokenizer get one text."""
        short = PREFIX_WORDS + len(OPENING) + 1
        if not (low := count(Prompts("short", chat=chat).fresh(short))):
            return cls()
        # Even with an unusual tokenizer, this one fits the context.
        more = max(short, (tokens - low) * short // low)
        high = count(Prompts("short", chat=chat).fresh(short + more)) or 0
        per_word = max(1, (high - low) / more)
        return cls(low - per_word * short, per_word)


@dataclass(frozen=True)
class Series(Sequence[T]):
    """Each prompt is made when it is asked for, and is the same each time."""

    make: Callable[[int], T]
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Series(self.make, self.numbers[index])
        return self.make(self.numbers[index])


class Prompts:
    """The prompts of one launch. The body is the same in every run; the prefix never is."""

    def __init__(
        self, salt: str, own_text: str | None = None, chat: bool = False, shared_words: int = 0
    ) -> None:
        self._salt, self._own_text, self._count = salt, own_text, 1
        self._ending = REQUEST if chat else OPENING
        self._shared = [*self._prefix(1), *islice(_story(seed=1), shared_words)][:shared_words]

    def _prefix(self, number: int) -> list[str]:
        digest = hashlib.sha256(f"{self._salt}/{number}".encode()).digest()
        # The first word goes round the list, so that neighbours share not even one token.
        first = hashlib.sha256(self._salt.encode()).digest()[0] + number
        return [MARKS[n % len(MARKS)] for n in (first, *digest[: PREFIX_WORDS - 1])]

    def fresh(self, words: int) -> str:
        return self.series(words, 1)[0]

    def series(self, words: int, count: int) -> Sequence[str]:
        """So many fresh prompts. `words` has no bearing on the user's own text."""
        return Series(partial(self._made, words, self._own_text), self._numbers(count))

    def mixed(self, each: Sequence[int] | Sequence[str]) -> Sequence[str]:
        """A fresh prompt for each number of words, or for each text."""
        numbers = self._numbers(len(each))

        def made(place: int) -> str:
            own, number = each[place], numbers[place]
            return (
                self._made(0, own, number)
                if isinstance(own, str)
                else self._made(own, None, number)
            )

        return Series(made, range(len(each)))

    def marks(self, count: int) -> Sequence[str]:
        """So many fresh prefixes."""
        return Series(lambda number: " ".join(self._prefix(number)), self._numbers(count))

    def _numbers(self, count: int) -> range:
        first, self._count = self._count + 1, self._count + count
        return range(first, first + count)

    def _made(self, words: int, own_text: str | None, number: int) -> str:
        start, ending = [*self._shared, *self._prefix(number)], f"\n\n{own_text}"
        if own_text is None:
            start = start[:words]
            closing = self._ending[max(0, len(self._ending) + len(start) - words) :]
            ending = _body(words - len(start) - len(closing)) + "".join(closing)
        # With a space in front, the first word is one token like the others.
        return f" {' '.join(start)}{ending}"

    def words_for(self, tokens: int, count: Callable[[str], int | None], fixed: int = 0) -> int:
        """How many words make `tokens` tokens by the server's count, which adds about `fixed`."""
        fewest = min(tokens, len(self._shared) + PREFIX_WORDS)
        guess = max(fewest, tokens - fixed)
        # A short one first: with an unusual tokenizer, a full one might not fit the context.
        words = min(guess, max(fewest + PREFIX_WORDS + len(self._ending), tokens // 8))
        counts: dict[int, int] = {}
        last = 0, fixed
        for _ in range(CALIBRATION_ROUNDS):
            if not (counted := count(self.fresh(words))):
                return words if counts else guess
            counts[words] = counted
            slope = max(1, (counted - last[1]) / (words - last[0]))
            last, words = (words, counted), max(fewest, words + round((tokens - counted) / slope))
            if abs(counted - tokens) <= CLOSE_ENOUGH * tokens or words in counts:
                break
        return min(counts, key=lambda tried: abs(counts[tried] - tokens))
