"""A result as CSV: one row for each cell and metric."""

import csv
import io
import shlex

from benchlock.report.sheet import printable
from benchlock.spec.params import Params
from benchlock.spec.result import Metric, Result

COLUMNS = [
    *("cell", "status", "reason", "hardware", "weights_sha256", *Params.model_fields, "metric"),
    *(name for name in Metric.model_fields if name != "ci95"),
    *("ci95_low", "ci95_high"),
]


def _inert(value: object) -> object:
    """A spreadsheet would take these first characters for a formula."""
    if not isinstance(value, str):
        return value
    return (
        f"'{printable(value)}"
        if value.lstrip().startswith(("=", "+", "-", "@"))
        else printable(value)
    )


def render(result: Result) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n", extrasaction="ignore")
    writer.writeheader()
    for cell in result.cells:
        weights = result.models.get(cell.params.model)
        shared = cell.params.model_dump() | {
            "cell": cell.id,
            "status": cell.status,
            "reason": cell.reason,
            "hardware": result.environment.hardware.name,
            "weights_sha256": weights and weights.sha256,
            "args": shlex.join(cell.params.args),
        }
        figures = [
            metric.model_dump()
            | {"metric": name}
            | dict(zip(("ci95_low", "ci95_high"), metric.ci95 or (), strict=False))
            for name, metric in cell.metrics.items()
        ]
        for row in figures or [{}]:
            writer.writerow({key: _inert(value) for key, value in (shared | row).items()})
    return text.getvalue()
