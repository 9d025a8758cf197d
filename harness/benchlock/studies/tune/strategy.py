"""The strategy of `tune`: screen the candidates, then measure the winner against the defaults."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import starmap
from typing import Any, Literal

import numpy as np

from benchlock.analysis import commands
from benchlock.analysis.compare.run_cell import RunCell
from benchlock.analysis.study import (
    FEWEST_ATTEMPTS,
    RECURRENCES,
    Conclusion,
    Strategy,
    failure_streak,
    is_hopeless,
    pause_s,
)
from benchlock.base.units import SECOND
from benchlock.base.validation import Record
from benchlock.manifest.params import ALL_LAYERS, PROTOCOL, Params, work_of
from benchlock.records.comparison import Interval
from benchlock.records.reasons import DOES_NOT_FIT
from benchlock.records.result import Cell, Result
from benchlock.records.study import Question, Round, Study
from benchlock.studies.tune import screening
from benchlock.studies.tune.screening import Space, Trial

Settings = dict[str, Any]
DEFAULTS = -1
"""The number that stands for the engine's defaults among a round's candidates."""
_EXACT_CACHES = ("f32", "f16", "bf16", None)
FEWEST_PAIRS = 4
MOST_WINNERS = 3
SHORTEST_LAUNCH_S = 0.001
# Each warm-up of llama.cpp scores a text of this length, through each kind of kernel that it times.
PERPLEXITY_TOKENS = 512
# These are the bits that each cache type takes for a value. bf16 has 16.1 only to rank after f16.
_CACHE_BITS = {"f32": 32, "f16": 16, "bf16": 16.1, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5}
_CACHE_BITS |= {"q4_0": 4.5, "iq4_nl": 4.4}
_CACHES = ("cache_type_k", "cache_type_v")
# A higher value of a setting takes more memory where this says 1, and less where it says -1.
_MEMORY = dict.fromkeys(("gpu_layers", "ubatch", "logical_batch", "slots", *_CACHES), 1)
_MEMORY |= {"cpu_moe_layers": -1, "flash_attention": -1}
_OUTPUT_CHECKS = ("output_text", "same_text", "perplexity")


class TuneQuestion(Question):
    kind: Literal["tune"] = "tune"
    goal: str
    """The name of the rate to maximize, such as `decode_tok_s`."""
    cell: Params
    """The test, with the engine's own defaults for every setting that is tuned."""
    candidates: list[Settings]
    """The settings that each candidate changes in that test."""
    max_kld: float | None = None


class TuneAnswer(Record):
    settings: Settings
    """The advised settings, as keys of a manifest. They are empty if the defaults won."""
    change_percent: float | None
    """The best candidate's speed against the defaults, or null if the defaults do not run."""
    ci_percent: Interval | None
    verdict: Literal["faster", "slower", "unchanged", "inconclusive"]
    tok_s: float
    """The speed with the advised settings."""
    default_tok_s: float | None
    rejected_tok_s: float | None = None
    """The speed of the best candidate, if it was slower than the defaults."""
    command: str | None


class TuneRound(Round):
    candidates: list[int]
    pairs: int | None = None


class TuneStudy(Study):
    answer: TuneAnswer | None = None
    asked: Sequence[TuneRound] = ()
    question: TuneQuestion

    def figures(self) -> dict[str, float | None]:
        fields = {self.question.goal: "tok_s", "change_percent": "change_percent"}
        return {name: getattr(self.answer, field, None) for name, field in fields.items()}


def params_of(question: TuneQuestion, candidate: int) -> Params:
    changes = {} if candidate == DEFAULTS else question.candidates[candidate]
    return question.cell.model_copy(update=changes)


def is_lossy(params: Params) -> bool:
    return any(getattr(params, key) not in _EXACT_CACHES for key in _CACHES)


def _rank(key: str, value: object) -> float | None:
    """Return a number by which a setting's values can be ordered, or None if they cannot."""
    if key in _CACHES:
        return _CACHE_BITS.get(str(value), _CACHE_BITS["iq4_nl"])
    if value == "all":
        return ALL_LAYERS
    return value if isinstance(value, int | float) else None


def space_of(candidates: Sequence[Settings]) -> Space:
    """Return the candidates as points on a grid, with one axis for each setting."""
    columns = []
    ordered = []
    memory = []
    for key in sorted({key for settings in candidates for key in settings}):
        values = [settings.get(key) for settings in candidates]
        ranks = [_rank(key, value) for value in values]
        is_ordered = None not in ranks
        order = np.array(ranks if is_ordered else list(map(repr, values)))
        columns.append(np.unique(order, return_inverse=True)[1])
        ordered.append(is_ordered and columns[-1].max() > 1)
        memory.append(_MEMORY.get(key, 0) if is_ordered else 0)
    return Space(np.column_stack(columns), ordered, memory)


def _runs_test(cell: Cell, params: Params) -> bool:
    ignored = {"engine", *PROTOCOL}
    return work_of(cell.params, ignored) == work_of(params, ignored)


def _caches(params: Params) -> tuple[object, ...]:
    return params.cache_type_k, params.cache_type_v


def _may_be_transient(cell: Cell) -> bool:
    """Tell whether a test failed in a way that may not happen again on another try."""
    has_wrong_output = any(c.outcome == "fail" and c.name in _OUTPUT_CHECKS for c in cell.checks)
    is_final = has_wrong_output or cell.reason_code in DOES_NOT_FIT
    return cell.status in ("failed", "invalid") and not is_final


def _failed_transiently(step: TuneRound, result: Result) -> bool:
    """Tell whether a round gave no usable figure, for a reason that may be temporary."""
    failed = [cell for cell in result.cells if cell.status != "ok"]
    if step.purpose == "confirm":
        return bool(failed) and all(map(_may_be_transient, failed))
    return len(failed) == len(result.cells) and any(map(_may_be_transient, failed))


class Tuning(Strategy):
    """The state of a tuning study, derived from its rounds.

    A candidate whose launch fails is tried again beside a control, a candidate that is known to
    run. Its failures count against it only in rounds in which another launch worked.
    """

    def __init__(self, study: TuneStudy, results: Sequence[Result]) -> None:
        self._study = study
        self.question = study.question
        self._rounds = list(zip(study.asked, results, strict=False))
        self._space = space_of(study.question.candidates)
        self._streak = failure_streak(study, list(starmap(_failed_transiently, self._rounds)))
        self._screened: list[Trial] = []
        self._failures: Counter[int] = Counter()
        self._control: tuple[int, Cell] | None = None
        """The candidate that last ran without a fault, and its cell."""
        self.errors: dict[int, str] = {}
        """The error of each candidate whose last launch failed, other than for lack of memory."""
        for step, result in self._rounds_for("search", "check"):
            for candidate in step.candidates:
                self._record(candidate, result)
        self.trials = [trial for trial in self._screened if trial.candidate != DEFAULTS]
        self._unusable = {trial.candidate for trial in self._screened if not trial.speed}
        self._to_retry = sorted(self.errors.keys() - self._unusable)

    def _rounds_for(self, *purposes: str) -> list[tuple[TuneRound, Result]]:
        return [(step, result) for step, result in self._rounds if step.purpose in purposes]

    def _record(self, candidate: int, result: Result) -> None:
        """Record a screening launch. A failure rules a candidate out only once it is certain."""
        params = params_of(self.question, candidate)
        cell = next(cell for cell in result.cells if _runs_test(cell, params))
        if cell.status == "ok":
            metric = cell.metrics.get(self.question.goal)
            self._screened.append(Trial(candidate, metric.mean if metric else None))
            self._control = candidate, cell
            self._failures[candidate] = 0
            self.errors.pop(candidate, None)
            return
        too_large = cell.reason_code in DOES_NOT_FIT
        if not too_large:
            self.errors[candidate] = str(cell.reason)
        self._failures[candidate] += any(other.status == "ok" for other in result.cells)
        if not _may_be_transient(cell) or self._failures[candidate] >= RECURRENCES:
            self._screened.append(Trial(candidate, None, too_large))

    @cached_property
    def klds(self) -> dict[tuple[object, ...], float]:
        """The KL divergence that each pair of cache types adds to the model's own loss."""
        cells = (cell for _, result in self._rounds_for("quality") for cell in result.cells)
        return {_caches(c.params): c.metrics["kld"].mean for c in cells if c.status == "ok"}

    @cached_property
    def _lossy(self) -> dict[int, tuple[object, ...]]:
        """The cache types of the candidates that quantize the KV cache."""
        return {
            number: _caches(params)
            for number, settings in enumerate(self.question.candidates)
            if settings.keys() & _CACHES and is_lossy(params := params_of(self.question, number))
        }

    @cached_property
    def too_lossy(self) -> set[int]:
        limit = self.question.max_kld or 0
        return {n for n, caches in self._lossy.items() if self.klds.get(caches, math.inf) > limit}

    @property
    def _screening_launches_left(self) -> int:
        """The launches that screening may still take, if the budget allows them."""
        allowed = screening.launches_for(len(self.question.candidates) - len(self.too_lossy))
        return max(0, allowed - sum(step.launches for step, _ in self._rounds_for("search")))

    @property
    def launches_to_come(self) -> float:
        return self._screening_launches_left + 2 * (screening.PAIRS + 1)

    @property
    def was_cut_short(self) -> bool:
        """Whether the budget ended the screening before it had taken its launches."""
        return bool(self._next_candidates(self._screening_launches_left))

    def _next_candidates(self, launches: int) -> list[int]:
        barred = {*self.too_lossy, *self._to_retry} - {DEFAULTS}
        return screening.next_round(self._space, self.trials, launches, barred)

    @cached_property
    def _launch_s(self) -> float:
        """The mean time of a screening launch, in the rounds that gave a figure."""
        rounds = self._rounds_for("search", "check")
        steps = [step for step, result in rounds if not _failed_transiently(step, result)]
        seconds = sum((step.seconds or 0) - step.wait_s for step in steps)
        return max(SHORTEST_LAUNCH_S, seconds / max(1, sum(step.launches for step in steps)))

    def _confirmation_s(self, pairs: int) -> float:
        """Estimate the time of a confirmation, with its full repeats and its two warm-ups."""
        if not self._control:
            return 2 * (pairs + 1) * self._launch_s
        test = self.question.cell
        _, cell = self._control
        samples = [sample for sample in cell.samples if not sample.warmup]
        screened_s = (max(s.end_ns for s in samples) - min(s.start_ns for s in samples)) / SECOND
        full_s = max(screened_s * test.repeats / cell.params.repeats, test.min_measured_s)
        launch_s = self._launch_s + max(0, full_s - screened_s)
        check_s = self._launch_s if test.probe else 0.0
        build = self._rounds[0][1].environment.engines.get(test.engine)
        if test.probe and build and build.kind == "llama.cpp" and not build.outside:
            rates = filter(None, map(cell.metrics.get, ("decode_tok_s", "prefill_tok_s")))
            check_s += sum(self._launch_s + PERPLEXITY_TOKENS / rate.mean for rate in rates)
        return 2 * ((pairs + 1) * launch_s + check_s)

    def _spare_launches(self, pairs: int) -> float:
        """Return the screening launches that fit in the budget beside a confirmation."""
        spare_s = self._study.left_s - pause_s(len(self._streak))
        return (spare_s - self._confirmation_s(pairs)) / self._launch_s

    def _quality_round(self) -> TuneRound | None:
        """Return a round that scores the cache types whose loss is not known yet."""
        rounds = self._rounds_for("quality")
        may_be_transient = all(any(map(_may_be_transient, result.cells)) for _, result in rounds)
        unscored = {caches: n for n, caches in self._lossy.items() if caches not in self.klds}
        if not unscored or not may_be_transient or len(rounds) >= FEWEST_ATTEMPTS:
            return None
        return TuneRound(purpose="quality", candidates=[*unscored.values()], launches=len(unscored))

    def _retry_round(self) -> TuneRound | None:
        """Return a round that retries the failed candidates, or only the control in an outage."""
        if not self._to_retry:
            return None
        candidates = [] if self._streak and self._control else self._to_retry
        candidates = list(dict.fromkeys([*candidates, *(self._control or ())[:1]]))
        if len(candidates) > self._spare_launches(FEWEST_PAIRS):
            return None
        wait_s = pause_s(max(self._failures[candidate] for candidate in candidates))
        return TuneRound(
            purpose="check", candidates=candidates, launches=len(candidates), wait_s=wait_s
        )

    def _screening_round(self) -> TuneRound | None:
        if not self._rounds_for("search"):
            # A single launch comes first, to learn how many launches the budget allows.
            return TuneRound(purpose="search", candidates=[DEFAULTS], launches=1)
        if self._control and (retry := self._retry_round()):
            return retry
        left = min(self._screening_launches_left, self._spare_launches(screening.PAIRS))
        if not self.trials:
            left = max(left, min(2, self._spare_launches(FEWEST_PAIRS)))
        if chosen := self._next_candidates(int(left)):
            return TuneRound(purpose="search", candidates=chosen, launches=len(chosen))
        return self._retry_round()

    def _rejected_winners(self) -> set[int]:
        """Return the winners whose confirmation has ended, other than by a temporary failure."""
        rounds = self._rounds_for("confirm")
        return {
            step.candidates[0] for step, result in rounds if not _failed_transiently(step, result)
        }

    def _confirmation_round(self) -> TuneRound | None:
        rejected = self._rejected_winners()
        winner = screening.winner(self._space, self.trials, rejected)
        affordable = (n for n in (screening.PAIRS, FEWEST_PAIRS) if self._spare_launches(n) >= 0)
        pairs = next(affordable, None)
        if winner is None or not pairs or len(rejected) >= MOST_WINNERS:
            return None
        if DEFAULTS in self._unusable:
            return TuneRound(purpose="confirm", candidates=[winner], launches=pairs)
        launches = 2 * (pairs + 1)
        return TuneRound(purpose="confirm", candidates=[winner], pairs=pairs, launches=launches)

    def _has_lasting_fault(self) -> bool:
        never_ran = not self._control and len(self._streak) > FEWEST_ATTEMPTS
        return never_ran or is_hopeless(self._streak)

    def next(self) -> TuneRound | None:
        is_over = self._rounds and self._study.left_s <= 0
        if is_over or self._has_lasting_fault() or self._answer(commands.nowhere):
            return None
        step = None
        if not self._rounds_for("confirm"):
            step = self._quality_round() or self._screening_round()
        if not (step := step or self._confirmation_round()):
            return None
        wait_s = max(step.wait_s, pause_s(len(self._streak)))
        return step.model_copy(update={"wait_s": wait_s})

    def _last_confirmation(self, locate: commands.Locate) -> TuneAnswer | None:
        """Return the answer of the last confirmation, which is free of selection bias."""
        if not (confirmations := self._rounds_for("confirm")):
            return None
        step, result = confirmations[-1]
        goal = self.question.goal
        winner = step.candidates[0]
        head = result.cells[-1]
        if not _runs_test(head, params_of(self.question, winner)) or winner in self.too_lossy:
            return None
        if head.status != "ok" or goal not in head.metrics:
            return None
        change = result.ab.cells[0] if result.ab else None
        if change and not (change.ci_percent and change.metric == goal):
            return None
        if change and not _runs_test(result.cells[0], self.question.cell):
            return None
        is_worse = bool(change and change.verdict == "slower")
        advised = result.cells[0] if is_worse else head
        settings = {} if is_worse else self.question.candidates[winner]
        return TuneAnswer(
            settings={key: value for key, value in settings.items() if value is not None},
            change_percent=change.change_percent if change else None,
            ci_percent=change.ci_percent if change else None,
            verdict=change.verdict if change else "inconclusive",
            tok_s=advised.metrics[goal].mean,
            default_tok_s=change.base_mean if change else None,
            rejected_tok_s=head.metrics[goal].mean if is_worse else None,
            command="\n".join(commands.lines_for(RunCell(result, advised), locate)) or None,
        )

    def _answer(self, locate: commands.Locate) -> TuneAnswer | None:
        answer = self._last_confirmation(locate)
        # A winner may stand alone only if the defaults are shown not to run.
        lacks_defaults = answer and answer.change_percent is None and DEFAULTS not in self._unusable
        return None if lacks_defaults else answer

    def conclusion(self, locate: commands.Locate) -> Conclusion:
        if answer := self._answer(locate):
            return answer, None
        cells = [cell for _, result in self._rounds for cell in result.cells]
        error = next((cell.reason for cell in reversed(cells) if cell.reason), None)
        if self._has_lasting_fault():
            return None, (
                f"{len(self._streak)} rounds in a row gave no figure: {error}. "
                "Fix that, and continue with --resume"
            )
        if self._last_confirmation(locate):
            return None, f"the winner was not compared with the defaults, which failed: {error}"
        rejected = self._rejected_winners()
        has_no_winner = screening.winner(self._space, self.trials, rejected) is None
        if len(rejected) >= MOST_WINNERS or (rejected and has_no_winner):
            return None, f"no winner held up when it was measured again: {error}"
        if self.trials and has_no_winner:
            return None, f"no candidate gave a figure: {error or f'none has {self.question.goal}'}"
        needed_s = self._screening_launches_left * self._launch_s
        advice = self._study.budget_advice(needed_s + self._confirmation_s(screening.PAIRS))
        return None, f"the budget is too short to search and then confirm. {advice}"

    def conclusion_of_method_3(self) -> Conclusion:
        if not (answer := self._last_confirmation(commands.nowhere)):
            return None, "no winner was confirmed"
        # Method 3 gave the best candidate's speed even where it advised the defaults.
        speeds = {"tok_s": answer.rejected_tok_s or answer.tok_s, "rejected_tok_s": None}
        return answer.model_copy(update=speeds), None


RECORD = TuneStudy
STRATEGY = Tuning
