"""The index's runs grouped into one series for each test, with the changes in each."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from benchlock.analysis.stats.allowance import Run
from benchlock.history.index import PastRun, PastTest
from benchlock.history.steps import Segmenter

# Launches that happen to agree closely do not make a machine steadier than this between runs.
LEAST_ASSUMED = 0.005
# The assumed variation rests on the launches of this many of the latest runs.
ASSUMED_FROM = 20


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
            facts = changed_facts(points[at - 1], points[at]) or changed_facts(
                points[max(0, at - 2)], points[min(len(points) - 1, at + 1)]
            )
            changes.append(Change(at, before, after, facts))
        return changes

    def verdict(self, change: Change) -> str:
        is_time = self.metric.endswith("_ms")
        return "faster" if (change.percent > 0) != is_time else "slower"

    def mentions(self, word: str) -> bool:
        """Tell whether the word is in the test's description, or in a run's label or version."""
        test = self.test
        texts: Iterable[str] = (test.machine, test.model, test.engine, test.name, test.settings)
        of_runs = (
            text
            for run, test, *_ in self.points
            for text in (run.label or "", run.hardware, test.facts.get("engine", ""))
        )
        word = word.casefold()
        return any(word in text.casefold() for text in itertools.chain(texts, of_runs))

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
