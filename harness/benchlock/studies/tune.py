"""`tune`'s strategy: screen the candidates, then measure the winner afresh against the defaults."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from benchlock.analysis import commands
from benchlock.analysis.compare.run_cell import RunCell
from benchlock.manifest.params import ALL_LAYERS, PROTOCOL, Params, work_of
from benchlock.records import reasons
from benchlock.records.result import Cell, Result
from benchlock.records.study import Round, Settings, Study, TuneAnswer, TuneQuestion
from benchlock.studies import screening
from benchlock.studies.screening import Trial
from benchlock.studies.speed_model import Space

DEFAULTS = -1
"""Among a round's candidates."""
EXACT_CACHES = ("f32", "f16", "bf16", None)
FEWEST_PAIRS = 4
MOST_CONFIRMATIONS = 3
# A launch of the confirmation has all its repeats, and the warm-up checks the output.
CONFIRMATION_COST = 1.5
_CACHE_BITS = {"f32": 32, "f16": 16, "bf16": 16.1, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5}
_CACHE_BITS |= {"q4_0": 4.5, "iq4_nl": 4.4}
_CACHES = ("cache_type_k", "cache_type_v")
# Whether more of a setting takes more memory or less.
_MEMORY = dict.fromkeys(("gpu_layers", "ubatch", "logical_batch", "slots", *_CACHES), 1)
_MEMORY |= {"cpu_moe_layers": -1, "flash_attention": -1}
_FULL = (reasons.OUT_OF_MEMORY, reasons.LARGER_THAN_THE_GPU)


def params_of(question: TuneQuestion, candidate: int) -> Params:
    changes = {} if candidate == DEFAULTS else question.candidates[candidate]
    return question.cell.model_copy(update=changes)


def is_lossy(params: Params) -> bool:
    return any(getattr(params, key) not in EXACT_CACHES for key in _CACHES)


def _rank(key: str, value: object) -> float | None:
    """Null for a value that has no place in an order."""
    if key in _CACHES:
        return _CACHE_BITS.get(str(value), _CACHE_BITS["iq4_nl"])
    if value == "all":
        return ALL_LAYERS
    return value if isinstance(value, int | float) else None


def space_of(candidates: Sequence[Settings]) -> Space:
    columns, ordered, memory = [], [], []
    for key in sorted({key for each in candidates for key in each}):
        values = [each.get(key) for each in candidates]
        ranks = [_rank(key, value) for value in values]
        is_ordered = None not in ranks
        order = np.array(ranks if is_ordered else list(map(repr, values)))
        columns.append(np.unique(order, return_inverse=True)[1])
        ordered.append(is_ordered and columns[-1].max() > 1)
        memory.append(_MEMORY.get(key, 0) if is_ordered else 0)
    return Space(np.column_stack(columns), ordered, memory)


def _same(cell: Cell, params: Params) -> bool:
    ignored = {"engine", *PROTOCOL}
    return work_of(cell.params, ignored) == work_of(params, ignored)


class Tuning:
    def __init__(self, study: Study, results: Sequence[Result]) -> None:
        assert isinstance(study.question, TuneQuestion)
        self._study, self._question = study, study.question
        self._rounds = list(zip(study.asked, results, strict=False))
        self._space = space_of(study.question.candidates)

    def _of(self, purpose: str) -> list[tuple[Round, Result]]:
        return [each for each in self._rounds if each[0].purpose == purpose]

    def _launched(self) -> Iterator[Trial]:
        for asked, result in self._of("search"):
            for candidate in asked.candidates:
                params = params_of(self._question, candidate)
                cell = next(each for each in result.cells if _same(each, params))
                metric = cell.metrics.get(self._question.goal) if cell.status == "ok" else None
                is_full = any(sign in (cell.reason or "") for sign in _FULL)
                yield Trial(candidate, metric.mean if metric else None, is_full)

    @cached_property
    def trials(self) -> list[Trial]:
        return [each for each in self._launched() if each.candidate != DEFAULTS]

    @cached_property
    def defaults_run(self) -> bool:
        return any(each.speed for each in self._launched() if each.candidate == DEFAULTS)

    @cached_property
    def klds(self) -> dict[tuple[object, ...], float]:
        """What each pair of cache types adds to the model's own loss."""
        cells = (cell for _, result in self._of("quality") for cell in result.cells)
        return {_caches(c.params): c.metrics["kld"].mean for c in cells if c.status == "ok"}

    @cached_property
    def _lossy(self) -> list[int]:
        """Those whose caches are the search's choice, and round the values."""
        question = self._question
        return [
            n
            for n, each in enumerate(question.candidates)
            if each.keys() & _CACHES and is_lossy(params_of(question, n))
        ]

    @cached_property
    def too_lossy(self) -> set[int]:
        limit = self._question.max_kld or 0
        klds = ((n, self.klds.get(_caches(params_of(self._question, n)))) for n in self._lossy)
        return {n for n, kld in klds if kld is None or kld > limit}

    @property
    def searches(self) -> int:
        """The launches that the search may take, if the budget lets it."""
        return screening.launches_for(len(self._question.candidates) - len(self.too_lossy))

    @property
    def launches_to_come(self) -> float:
        return max(0, self.searches - len(self.trials)) + 2 * (screening.PAIRS + 1)

    def _search(self) -> Round | None:
        done = sum(asked.launches for asked, _ in self._of("search"))
        if not done:
            # One launch shows the pace, before a whole round is risked.
            return Round(purpose="search", candidates=[DEFAULTS], launches=1)
        spare = self._study.launches_left - CONFIRMATION_COST * 2 * (screening.PAIRS + 1)
        left = int(min(self.searches - done, spare))
        chosen = screening.next_round(self._space, self.trials, left, self.too_lossy)
        if not chosen and not self.trials and self._study.launches_left > 2 * FEWEST_PAIRS + 4:
            chosen = screening.next_round(self._space, [], 2, self.too_lossy)
        return Round(purpose="search", candidates=chosen, launches=len(chosen)) if chosen else None

    def next(self) -> Round | None:
        if self._lossy and not self._rounds:
            firsts = {_caches(params_of(self._question, n)): n for n in self._lossy}
            return Round(purpose="quality", candidates=[*firsts.values()], launches=len(firsts))
        confirmations = self._of("confirm")
        if not confirmations and (search := self._search()):
            return search
        if self.answer() or len(confirmations) >= MOST_CONFIRMATIONS:
            return None
        rejected = {asked.candidates[0] for asked, _ in confirmations}
        won = screening.winner(self._space, self.trials, rejected)
        pairs = int(min(screening.PAIRS, self._study.launches_left / CONFIRMATION_COST / 2 - 1))
        if won is None or (
            pairs < FEWEST_PAIRS and self._study.launches_left < 2 * FEWEST_PAIRS + 2
        ):
            return None
        pairs = max(FEWEST_PAIRS, pairs // 2 * 2)
        if not self.defaults_run:
            return Round(purpose="confirm", candidates=[won], launches=pairs)
        return Round(purpose="confirm", candidates=[won], pairs=pairs, launches=2 * (pairs + 1))

    def answer(self, locate: commands.Locate = commands.nowhere) -> TuneAnswer | None:
        """From the last confirmation alone. What led to the choice would flatter the winner."""
        if not (confirmations := self._of("confirm")):
            return None
        asked, result = confirmations[-1]
        goal, candidate, head = self._question.goal, asked.candidates[0], result.cells[-1]
        is_asked = (
            _same(head, params_of(self._question, candidate)) and candidate not in self.too_lossy
        )
        if not is_asked or head.status != "ok" or goal not in head.metrics:
            return None
        change = result.ab.cells[0] if result.ab else None
        if change and not (change.ci_percent and _same(result.cells[0], self._question.cell)):
            return None
        is_worse = bool(change and change.verdict == "slower")
        settings = {} if is_worse else self._question.candidates[candidate]
        lines = commands.lines_for(RunCell(result, result.cells[0] if is_worse else head), locate)
        return TuneAnswer(
            settings={key: value for key, value in settings.items() if value is not None},
            change_percent=change.change_percent if change else None,
            ci_percent=change.ci_percent if change else None,
            verdict=change.verdict if change else "inconclusive",
            tok_s=head.metrics[goal].mean,
            default_tok_s=change.base_mean if change else None,
            command="\n".join(lines) or None,
        )

    def conclusion(self, locate: commands.Locate) -> tuple[TuneAnswer | None, str | None]:
        if answer := self.answer(locate):
            return answer, None
        cells = [cell for _, result in self._rounds for cell in result.cells]
        why = next((cell.reason for cell in reversed(cells) if cell.reason), None)
        if self._of("confirm"):
            return None, f"no winner held up when it was measured afresh: {why}"
        if self.trials and not any(each.speed for each in self.trials):
            return None, f"no candidate gave a figure: {why or f'none has {self._question.goal}'}"
        return None, "the budget is too short to search and then confirm; raise --budget"


def _caches(params: Params) -> tuple[object, ...]:
    return params.cache_type_k, params.cache_type_v
