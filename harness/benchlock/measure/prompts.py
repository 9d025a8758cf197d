"""Prompts: seeded English of a wanted length or the user's text, behind a prefix of their own."""

import hashlib
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, islice
from typing import Any, Self, TypeVar

from benchlock.analysis.checks.output_checks import COUNTING, PROBE_TOKENS, counts_on
from benchlock.analysis.checks.prompt_checks import PREFIX_WORDS
from benchlock.engines.adapter import Generator, Pace, Prompt, Reply, Task
from benchlock.records.samples import Probe

# Nearly every tokenizer has each of these common words as one token.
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
PROBES = {False: COUNTING, True: f"Go on with this list of numbers: {COUNTING}"}
KEPT_CHARACTERS = 1000
T = TypeVar("T")


def _body(words: int) -> str:
    text, ends = _long_body(1 << words.bit_length())
    return text[: ends[words]]


@lru_cache(maxsize=32)
def _long_body(words: int) -> tuple[str, Sequence[int]]:
    """Return a text and where each word ends, so that any shorter text is a cheap slice of it."""
    pieces = [f" {word}" for word in islice(_story(seed=0), words)]
    return "".join(pieces), array("I", accumulate(map(len, pieces), initial=0))


def _story(seed: int) -> Iterator[str]:
    """Yield the words of one endless sentence, which can be cut anywhere."""
    pick = random.Random(seed).choice
    while True:
        yield from ("the", pick(PEOPLE), pick(DEEDS), "the", pick(QUALITIES), pick(THINGS))
        yield from (pick(PLACES), "the", pick(THINGS), *pick(LINKS).split())


def passage(words: int, seed: int, asks: bool = True) -> str:
    """Return one message of a conversation, which ends in a request if `asks` is true."""
    ending = (REQUEST if asks else (".",))[-max(1, words - 1) :]
    return " ".join(islice(_story(seed), max(1, words - len(ending)))) + "".join(ending)


@dataclass(frozen=True)
class TokenScale:
    """A linear model of a server's token count as a function of a prompt's words."""

    overhead: float = 0
    per_word: float = 1

    def words(self, tokens: int | None) -> int:
        return max(PREFIX_WORDS, round(((tokens or 0) - self.overhead) / self.per_word))

    def body_words(self, tokens: int | None) -> int:
        return self.words(tokens) - PREFIX_WORDS

    def added_words(self, tokens: int | None) -> int:
        return max(1, round((tokens or 0) / self.per_word))

    @classmethod
    def fit(cls, count: Callable[[str], int | None], tokens: int, chat: bool) -> Self:
        """Fit the model to two unsalted prompts, so that one tokenizer always gets one text."""
        short = PREFIX_WORDS + len(OPENING) + 1
        if not (low := count(Prompts("short", chat=chat).fresh(short))):
            return cls()
        # Even with an unusual tokenizer, the second prompt fits the context.
        more = max(short, (tokens - low) * short // low)
        high = count(Prompts("short", chat=chat).fresh(short + more)) or 0
        per_word = max(1, (high - low) / more)
        return cls(low - per_word * short, per_word)


@dataclass(frozen=True)
class Series(Sequence[T]):
    """A lazy sequence of prompts, each of which is the same whenever it is made."""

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
        self._salt = salt
        self._own_text = own_text
        self._count = 1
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
        """Return `count` fresh prompts. `words` does not apply to the user's own text."""
        return Series(partial(self._prompt, words, self._own_text), self._numbers(count))

    def mixed(self, bodies: Sequence[int] | Sequence[str]) -> Sequence[str]:
        """Return a fresh prompt for each number of words, or for each text."""
        numbers = self._numbers(len(bodies))

        def make(index: int) -> str:
            if isinstance(body := bodies[index], str):
                return self._prompt(0, body, numbers[index])
            return self._prompt(body, None, numbers[index])

        return Series(make, range(len(bodies)))

    def marks(self, count: int) -> Sequence[str]:
        """Return `count` fresh prefixes."""
        return Series(lambda number: " ".join(self._prefix(number)), self._numbers(count))

    def _numbers(self, count: int) -> range:
        first = self._count + 1
        self._count += count
        return range(first, first + count)

    def _prompt(self, words: int, own_text: str | None, number: int) -> str:
        start = [*self._shared, *self._prefix(number)]
        ending = f"\n\n{own_text}"
        if own_text is None:
            start = start[:words]
            closing = self._ending[max(0, len(self._ending) + len(start) - words) :]
            ending = _body(words - len(start) - len(closing)) + "".join(closing)
        # With a space in front, the first word is one token like the others.
        return f" {' '.join(start)}{ending}"

    def words_for(self, tokens: int, count: Callable[[str], int | None], fixed: int = 0) -> int:
        """Find by the secant method how many words the server counts as `tokens` tokens.

        The server adds about `fixed` tokens of its own to each prompt.
        """
        fewest = min(tokens, len(self._shared) + PREFIX_WORDS)
        guess = max(fewest, tokens - fixed)
        # The first prompt is short, since with an unusual tokenizer a full one might not fit.
        words = min(guess, max(fewest + PREFIX_WORDS + len(self._ending), tokens // 8))
        counts: dict[int, int] = {}
        last = 0, fixed
        for _ in range(CALIBRATION_ROUNDS):
            if not (counted := count(self.fresh(words))):
                return words if counts else guess
            counts[words] = counted
            slope = max(1, (counted - last[1]) / (words - last[0]))
            last = words, counted
            words = max(fewest, words + round((tokens - counted) / slope))
            if abs(counted - tokens) <= CLOSE_ENOUGH * tokens or words in counts:
                break
        return min(counts, key=lambda tried: abs(counts[tried] - tokens))


def _continuation(reply: Reply) -> str:
    """Return the answer without the prompt, which some engines repeat and which counts too."""
    return reply.text.rpartition(COUNTING)[2][:KEPT_CHARACTERS]


@dataclass(frozen=True)
class Setup:
    """The sender of a launch's unmeasured requests."""

    task: Task
    generator: Generator

    def ask(self, prompt: Prompt, tokens: int, chat: bool) -> Reply:
        """Send one request. An error is shown and recorded, and a lasting one fails the launch."""
        [reply] = self.generator.send([prompt], tokens, chat, Pace())
        if reply.fatal:
            raise reply.failure()
        if reply.error:
            self.task.warn(reply.error)
            self.generator.raise_if_died([reply])
            self.task.note(setup_errors=[*self.task.evidence.setup_errors, reply.error])
        return reply

    def prompt_tokens(self, prompt: Prompt, chat: bool) -> int | None:
        """Return the prompt's tokens as the engine counts them, with BOS and the template."""
        counted = self.ask(prompt, 1, chat).measured.prompt_tokens
        return counted or (self.generator.count(prompt) if isinstance(prompt, str) else None)

    def token_scale(self, chat: bool) -> TokenScale:
        tokens = self.task.params.prompt_tokens or 1
        return TokenScale.fit(lambda text: self.prompt_tokens(text, chat), tokens, chat)

    def fixed_tokens(self, chat: bool) -> int:
        """Return the number of tokens, such as BOS, that come before every prompt's own prefix."""
        if not chat:
            shape = self.task.weights and self.task.weights.shape
            return int(shape.adds_bos) if shape else 1
        if head := self.generator.template_head():
            return self.prompt_tokens(head, chat=False) or 0
        # If the start of the template cannot be seen, the whole template is counted.
        return (self.prompt_tokens("a", chat=True) or 1) - 1

    def probe(self, chat: bool) -> None:
        """Ask the model to count on, and try the other of completion and chat if it does not."""
        short = self.ask(PROBES[chat], 1, chat)
        reply = self.ask(PROBES[chat], PROBE_TOKENS, chat)
        texts = [_continuation(reply)]
        start_ns = reply.measured.start_ns
        if self.generator.chats and not reply.error and not counts_on(texts[0]):
            [other] = self.generator.send([PROBES[not chat]], PROBE_TOKENS, not chat, Pace())
            texts += [] if other.error else [_continuation(other)]
        times = {}
        if reply.chunk_times and not short.error:
            times = {
                "one_token_ns": short.measured.end_ns - short.measured.start_ns,
                "first_token_ns": reply.chunk_times[0] - start_ns,
                "last_token_ns": reply.chunk_times[-1] - start_ns,
            }
        self.task.note(probe=Probe(texts=[] if reply.error else texts, error=reply.error, **times))
