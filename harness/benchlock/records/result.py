"""The records in result.json, and the checks that this release can read a stored file."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, Literal, Self

import jsonschema_rs
from pydantic import AwareDatetime, ConfigDict, Field, model_validator

from benchlock.base import shipped
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import read_json
from benchlock.base.validation import Record, parse, place
from benchlock.manifest.engine_kinds import KINDS
from benchlock.manifest.params import Params
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records import reasons
from benchlock.records.comparison import Ab, Reproduction
from benchlock.records.machine import Environment
from benchlock.records.metric import Metric, Ratio, with_formulas
from benchlock.records.plan import Prices
from benchlock.records.registry import PLATFORMS, RUNTIMES
from benchlock.records.samples import Launch, Sample
from benchlock.records.weights import Look, Weights

__all__ = ["Cell", "Check", "Environment", "Metric", "Result"]

_SCHEMA = 1
Outcome = Literal["pass", "warn", "fail", "unknown"]
Status = Literal["ok", "invalid", "failed", "skipped"]
# This maps a kind of name to the known names and their places in a file, with * for every item.
Names = Mapping[str, tuple[Collection[str], str]]
_SENSORS = ["rapl", *(platform.sensor for platform in PLATFORMS.values())]
OF_JOURNAL: Names = {"sensor": (_SENSORS, "traces.*.sensor idle.*.sensor")}
OF_MANIFEST: Names = {
    "engine kind": (KINDS, "engines.*.kind"),
    "workload": (WORKLOADS, "benchmarks.*.workload"),
}
# These names are found in both a plan and a result.
OF_RUN: Names = {
    "runtime": ([*RUNTIMES, "unknown"], "environment.runtime.name"),
    "GPU vendor": (PLATFORMS, "environment.hardware.gpus.*.vendor"),
    "engine kind": (KINDS, "environment.engines.*.kind environment.stack.engines.*.kind"),
    "workload": (WORKLOADS, "cells.*.params.workload"),
}


class Check(Record):
    name: str
    outcome: Outcome
    detail: str


class Requests(Record):
    """The measured requests of all launches, failed launches included."""

    attempted: int
    succeeded: int
    failed: int


class Stage(Record):
    """The requests of conversations at one turn, or up to one depth."""

    at: int
    """The turn, counted from 1, or the power of two that no prompt of this depth exceeds."""
    requests: int
    prompt_tokens: float | None
    """The mean length of the requests' prompts."""
    metrics: dict[str, Metric]


class Against(Record):
    """A cell compared with the baseline engine's cell, or with itself without speculation."""

    engine: str
    cell: str | None = None
    ratios: dict[str, Ratio] = Field(default_factory=dict)
    """The ratio for each metric, with the main metric first."""
    differs: list[str] = Field(default_factory=list)
    refused: str | None = None
    """The reason why the two cells cannot be compared."""


class Imported(Record):
    """The row that llama-bench printed for an imported cell. Each sample's clock starts at 0."""

    look: Look
    backend: str
    row: dict[str, Any]


class LeftOut(Record):
    """A row of an imported file that could not be read."""

    place: str
    reason: str
    text: str
    """The start of the row's text."""


class Cell(Record):
    """One combination of engine, model, workload and settings, with its figures and checks."""

    model_config = ConfigDict(
        json_schema_extra={
            "if": {"properties": {"status": {"const": "ok"}}},
            "else": {"required": ["reason"], "properties": {"reason": {"type": "string"}}},
        }
    )

    id: str
    params: Params
    status: Status
    reason: str | None = None
    """Why the cell is not `ok`, as a sentence."""
    reason_code: str | None = Field(
        default_factory=lambda data: reasons.code_of_cell(data.get("status"), data.get("reason"))
    )
    """Why the cell is not `ok`, as a code that never changes, such as `out_of_memory`."""
    checks: list[Check]
    samples: list[Sample]
    metrics: dict[str, Metric] = Field(json_schema_extra=with_formulas)
    unknown: dict[str, str]
    """The reason for each metric that is absent."""
    bounds: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """The lower and upper bound on the mean of a metric that is absent."""
    requests: Requests | None = None
    by_turn: list[Stage] = Field(default_factory=list)
    by_depth: list[Stage] = Field(default_factory=list)
    baseline: Against | None = None
    plain: Against | None = None
    """The comparison of a speculating cell with the same cell without speculation."""
    launches: list[Launch] = Field(default_factory=list)
    imported: Imported | None = None

    @model_validator(mode="after")
    def _is_ok_only_without_failed_checks(self) -> Self:
        if self.status == "ok" and any(check.outcome == "fail" for check in self.checks):
            raise ValueError("a test with a failed check cannot be ok. Run it again")
        return self


class Result(Record):
    """A whole run: what was asked, where it ran, and every cell."""

    schema_: Literal[1] = Field(alias="schema")
    method: int = Field(ge=1)
    """The version of the formulas and checks. It rises whenever one of them changes."""
    benchlock_version: str
    run_id: str
    created_at: AwareDatetime
    kind: Literal["run", "ab", "reproduction"]
    origin: Literal["measured", "imported"]
    salt: str
    manifest: dict[str, Any]
    """The manifest as it ran, after overrides."""
    environment: Environment
    idle_power_w: dict[str, float]
    """Each device's idle power before the first launch."""
    models: dict[str, Weights]
    cells: list[Cell]
    comparison: Ab | Reproduction | None = None
    left_out: list[LeftOut] = Field(default_factory=list)
    label: str | None = None
    """The user's own name for the run."""
    prices: Prices | None = None
    """The prices from which `cost_per_million_tokens` is computed."""

    @property
    def ab(self) -> Ab | None:
        """The run's A/B comparison, also if the run reproduces an earlier A/B."""
        comparison = self.comparison
        return comparison.ab if isinstance(comparison, Reproduction) else comparison

    @property
    def good(self) -> bool:
        """Whether a cell is ok, none is invalid or failed, and any reproduction confirms."""
        statuses = {cell.status for cell in self.cells}
        confirmed = not isinstance(self.comparison, Reproduction) or self.comparison.confirms
        return confirmed and "ok" in statuses and not statuses & {"invalid", "failed"}


def _values_at(data: Any, keys: list[str]) -> list[Any]:
    if not keys:
        return [data]
    if keys[0] != "*":
        return _values_at(data.get(keys[0]), keys[1:]) if isinstance(data, dict) else []
    items = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return [value for item in items for value in _values_at(item, keys[1:])]


def require_known(data: Any, names: Names, source: object) -> Any:
    """Return a JSON value unchanged, or ask for an upgrade if it holds an unknown name.

    Call this before validation, which the fields that come with a newer name may fail.
    """
    for what, (known, places) in names.items():
        for name in (name for at in places.split() for name in _values_at(data, at.split("."))):
            if isinstance(name, str) and name not in known:
                raise MissingRequirementError(
                    f"{source} was made by a newer benchlock: this one has no {what} "
                    f"{name[:60]!a}. Upgrade it."
                )
    return data


@cache
def _validator() -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator(read_json(shipped.SCHEMAS / "result.schema.json"))


def validate_result(data: Any, source: object) -> Result:
    if isinstance(data, dict) and isinstance(data.get("schema"), int) and data["schema"] > _SCHEMA:
        raise MissingRequirementError(
            f"{source}: schema {data['schema']} needs a later benchlock. Upgrade it."
        )
    require_known(data, OF_RUN, source)
    if error := next(iter(_validator().iter_errors(data)), None):
        where = place(tuple(error.instance_path)) or "top level"
        raise BadInputError(
            f"{source}, {where}: {error.message[:200]}. "
            "It is not a valid result; get the file again from the run that wrote it."
        )
    return parse(Result, data, source)
