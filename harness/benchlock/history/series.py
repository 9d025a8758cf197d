"""The past runs of each test as a series, with its change points found by binary segmentation.

A step is judged against the variation between the runs. A run's own launches only say what to
assume while the series is too short to show that variation.
"""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from benchlock.analysis.stats.repeatability import Run
from benchlock.history.index import PastRun, PastTest

# This share of the series that have no real step is allowed to show a false one.
FALSE_ALARMS = 0.03
# A smaller step is not reported, however sure it is. It is the margin of an A/B too.
SMALLEST_STEP = 0.01
# The assumed variation weighs as much as this many degrees of freedom of evidence.
ASSUMPTION_WEIGHT = 3
# Successive differences overlap, so each is worth only about this part of a degree of freedom.
DIFFERENCE_WEIGHT = 2 / 3
# A difference of this many times the median one is a step or an outlier, and is not noise.
OUTLYING = 6
# A stretch is also searched in halves, quarters and eighths, where two steps do not cancel.
LEVELS = 4
# Each halving makes the test this much stricter, since it gives chance more windows to act in.
STRICTER = 3
# A short series hides much of its wander, so it is taken to be this many standard errors more than
# is seen. That keeps the false alarms under 5% in benchmarks/histories.py.
WANDER_ERRORS = 1.25
# Launches that happen to agree closely do not make a machine steadier than this between runs.
LEAST_ASSUMED = 0.005
# The assumed variation rests on the launches of this many of the latest runs.
ASSUMED_FROM = 20


def _p_value(t: float, degrees_of_freedom: float) -> float:
    """Return the two-sided p-value of Student's t, by Wallace's (1959) approximation.

    SciPy has the exact one, but importing it would take longer than all the rest.
    """
    z = math.sqrt(degrees_of_freedom * math.log1p(t * t / degrees_of_freedom))
    z *= (8 * degrees_of_freedom + 1) / (8 * degrees_of_freedom + 3)
    return math.erfc(z / math.sqrt(2))


def _windows(start: int, end: int, level: int) -> Iterator[tuple[int, int]]:
    """Yield the windows of a stretch that is halved `level` times. They overlap by half."""
    width = (end - start) / 2**level
    for place in range(2 ** (level + 1) - 1) if width >= 2 else ():
        left = start + place * width / 2
        yield math.floor(left), math.ceil(left + width)


class Segmenter:
    """A search for the steps in the logarithms of a series' means, by binary segmentation."""

    def __init__(self, means: Sequence[float], assumed_deviation: float) -> None:
        logs = [math.log(mean / means[0]) for mean in means]
        self._sums = [0, *itertools.accumulate(logs)]
        self._squares = [0, *itertools.accumulate(log * log for log in logs)]
        self._assumed = assumed_deviation**2
        gaps = [abs(after - before) for before, after in itertools.pairwise(logs)]
        limit = OUTLYING * max(statistics.median(gaps or [0]), assumed_deviation)
        # Half the square of a successive difference estimates the variance, whatever the level.
        self._noise = {at: gap * gap / 2 for at, gap in enumerate(gaps, 1) if gap <= limit}
        self._noise_total = sum(self._noise.values())

    def variance(self, without: int | None = None) -> tuple[float, float]:
        """Return the variance between runs and its degrees of freedom.

        The difference that leads to the run `without` is left out, since it may be a step.
        """
        count = len(self._noise) - (without in self._noise)
        seen = max(0, self._noise_total - self._noise.get(without or 0, 0)) / max(1, count)
        weight = DIFFERENCE_WEIGHT * count
        pooled = (ASSUMPTION_WEIGHT * self._assumed + weight * seen) / (ASSUMPTION_WEIGHT + weight)
        if seen > pooled:
            # The runs vary more than was assumed, so the assumption adds no certainty.
            return seen, max(weight, ASSUMPTION_WEIGHT)
        return pooled, ASSUMPTION_WEIGHT + weight

    def _best_split(self, start: int, end: int) -> tuple[float, int]:
        """Return the p-value and the place of the split that explains most of a window."""
        sums = self._sums
        count = end - start
        mean = (sums[end] - sums[start]) / count
        before = sums[start]
        gains = [
            (gap := total - before - left * mean) * gap / (left * (count - left))
            for left, total in enumerate(sums[start + 1 : end], 1)
        ]
        left = 1 + gains.index(max(gains))
        explained = count * gains[left - 1]
        if math.sqrt(explained * count / (left * (count - left))) < SMALLEST_STEP:
            return 1, start + left
        variance, degrees_of_freedom = self.variance(without=start + left)
        scatter = self._squares[end] - self._squares[start] - count * mean**2 - explained
        excess = max(1, scatter / max(1, count - 2) / variance)
        # A slow wander moves neighbours together, so it shows as scatter beyond their differences.
        # This is the long-run variance of an AR(1) process, at the most that the scatter allows.
        most = excess * (1 + WANDER_ERRORS / math.sqrt(count))
        shorter_side = min(left, count - left)
        variance *= min(most * (2 * most - 1), excess * shorter_side)
        return _p_value(math.sqrt(explained / variance), degrees_of_freedom), start + left

    def steps(self) -> list[int]:
        """Return the index of each run with which a new level begins."""
        runs = len(self._sums) - 1
        steps = []
        stretches = [(0, runs)]
        while stretches:
            start, end = stretches.pop()
            for level in range(LEVELS):
                splits = (self._best_split(*window) for window in _windows(start, end, level))
                p_value, at = min(splits, default=(1, 0))
                # This is Bonferroni's correction, for all the places at which a step could be.
                if at and p_value * STRICTER**level * (runs - 1) < FALSE_ALARMS:
                    steps.append(at)
                    stretches += (start, at), (at, end)
                    break
        return sorted(steps)


class Point(NamedTuple):
    """One run of a series."""

    run: PastRun
    test: PastTest
    launch_means: list[float]
    mean: float


@dataclass(frozen=True)
class Change:
    """A step between two levels of a series."""

    index: int
    """The place in the series of the first run at the new level."""
    before: float
    after: float
    """The geometric mean of the runs at the new level, as `before` is of those at the old."""
    also_changed: dict[str, tuple[str, str]]
    """The facts about the engine and the machine that changed too, with both of their values."""

    @property
    def percent(self) -> float:
        return 100 * (self.after / self.before - 1)


def changed_facts(before: Point, after: Point) -> dict[str, tuple[str, str]]:
    """Return the facts that differ between two runs, with the engine's first."""
    old, new = (point.test.facts | point.run.facts for point in (before, after))
    pairs = {name: (old.get(name, "unknown"), new.get(name, "unknown")) for name in new | old}
    changed = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    if "engine" in changed:
        # These follow from another version, so they would only repeat it.
        return {k: v for k, v in changed.items() if k not in ("binaries", "build recipe")}
    return changed


@dataclass(frozen=True)
class Series:
    """One metric of one test on one machine, over its runs from the oldest to the newest."""

    metric: str
    points: list[Point]

    @property
    def test(self) -> PastTest:
        return self.points[-1].test

    @cached_property
    def _segmenter(self) -> Segmenter:
        latest = self.points[-ASSUMED_FROM:]
        errors = [Run.of(point.launch_means).estimate().error ** 2 for point in latest]
        assumed = max(LEAST_ASSUMED, math.sqrt(statistics.median(errors)))
        return Segmenter([point.mean for point in self.points], assumed)

    @property
    def variation_percent(self) -> float:
        """The standard deviation between runs, by which the changes are judged."""
        return 100 * math.sqrt(self._segmenter.variance()[0])

    @cached_property
    def changes(self) -> list[Change]:
        points = self.points
        steps = self._segmenter.steps() if len(points) > 1 else []
        levels = [
            statistics.geometric_mean(point.mean for point in points[start:end])
            for start, end in itertools.pairwise([0, *steps, len(points)] if steps else [])
        ]
        changes = []
        for at, (before, after) in zip(steps, itertools.pairwise(levels), strict=True):
            # Noise may put a step one run away from the update that caused it.
            nearby = points[max(0, at - 2) : at + 2]
            facts = changed_facts(points[at - 1], points[at])
            changes.append(Change(at, before, after, facts or changed_facts(nearby[0], nearby[-1])))
        return changes

    def verdict(self, change: Change) -> str:
        is_time = self.metric.endswith("_ms")
        return "faster" if (change.percent > 0) != is_time else "slower"

    def mentions(self, word: str) -> bool:
        """Tell whether the word is in the test's description, or in a run's label or version."""
        test = self.test
        texts = {test.machine, test.model, test.engine, test.name, test.settings}
        for point in self.points:
            texts |= {point.run.label or "", point.run.hardware, point.test.facts.get("engine", "")}
        return any(word.casefold() in text.casefold() for text in texts)

    def as_json(self) -> dict[str, Any]:
        test = self.test
        runs = [
            {"label": run.label, "date": run.date, "mean": mean, "run": run.id}
            | {"engine_version": of_run.facts.get("engine"), "folder": run.folder}
            for run, of_run, _, mean in self.points
        ]
        changes = [
            {"index": change.index}
            | {key: runs[change.index][key] for key in ("run", "label", "date")}
            | {"before": change.before, "after": change.after, "change_percent": change.percent}
            | {"verdict": self.verdict(change), "also_changed": change.also_changed}
            for change in self.changes
        ]
        about = {"machine": test.machine, "model": test.model, "engine": test.engine}
        about |= {"test": test.name, "settings": test.settings, "metric": self.metric}
        return about | {"runs": runs, "changes": changes}


def series_of(runs: Sequence[PastRun], metric: str | None = None) -> list[Series]:
    """Group runs by test, following each test's main metric unless one is named."""
    groups = defaultdict(list)
    for run in runs:
        for test in run.tests:
            if means := test.launch_means.get(name := metric or test.metric):
                groups[test.key, name].append(Point(run, test, means, sum(means) / len(means)))
    return [Series(name, points) for (_, name), points in groups.items()]
