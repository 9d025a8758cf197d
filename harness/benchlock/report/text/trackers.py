"""A result for the services that track benchmarks from commit to commit."""

import json
import logging
from collections import Counter
from typing import Any

from benchlock.records.metric import METRICS
from benchlock.records.result import Cell, Result
from benchlock.report.heading import left_out
from benchlock.report.labels import labels
from benchlock.report.layout import printable

log = logging.getLogger(__name__)
# Bencher's limit for a benchmark's name is 1,024.
LONGEST_NAME = 1000


def _named(result: Result) -> dict[str, Cell]:
    """The ok cells, under names that stay the same while the manifest does."""
    tests = labels([cell.params for cell in result.cells]).rows if result.cells else []
    names = [
        printable(f"{cell.params.engine} {cell.params.model} {test[-1]}")[:LONGEST_NAME]
        for cell, test in zip(result.cells, tests, strict=True)
    ]
    if result.left_out:
        log.warning("%s.", left_out(result))
    counts, found = Counter(names), {}
    for place, (name, cell) in enumerate(zip(names, result.cells, strict=True), 1):
        if cell.status == "ok":
            found[name if counts[name] == 1 else f"{name} #{place}"] = cell
        elif cell.status != "skipped":
            log.warning("%s is left out, since it is %s: %s", name, cell.status, cell.reason)
    return found


def bencher(result: Result) -> str:
    """Bencher Metric Format, version 0: https://bencher.dev/bmf.json"""
    data = {
        name: {
            key.replace("_", "-"): {"value": metric.mean}
            | dict(zip(("lower_value", "upper_value"), metric.ci95 or (), strict=False))
            for key, metric in cell.metrics.items()
            if key in METRICS and METRICS[key].title
        }
        for name, cell in _named(result).items()
    }
    return json.dumps(data, indent=1) + "\n"


def github_benchmark(result: Result) -> str:
    """For github-action-benchmark's `customBiggerIsBetter`. It takes one direction: no times."""
    entries = []
    for name, cell in _named(result).items():
        for key, metric in cell.metrics.items():
            spec = METRICS.get(key)
            if not spec or not spec.title or spec.better != "higher" or spec.unit == "share":
                continue
            entry: dict[str, Any] = {"name": f"{name}: {key}", "unit": metric.unit}
            entry["value"] = metric.mean
            if metric.ci95:
                entry["range"] = f"± {(metric.ci95[1] - metric.ci95[0]) / 2:.4g}"
                entry["extra"] = f"95% interval over {metric.interval_over}"
            entries.append(entry)
    return json.dumps(entries, indent=1) + "\n"
