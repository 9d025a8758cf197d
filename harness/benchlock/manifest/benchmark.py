"""One of a manifest's benchmarks, and the rules for its keys."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from benchlock.base.errors import nearest
from benchlock.base.pydantic_models import Typed
from benchlock.base.spelling import KeysOf
from benchlock.manifest.params import (
    DERIVED,
    FEWEST_LAUNCHES,
    PROTOCOL,
    Params,
    applies,
)
from benchlock.manifest.prompts.prompt import SAMPLE, TASKS
from benchlock.manifest.workloads import DRAFT_KINDS, WORKLOADS

# A benchmark may set only one key of each of these pairs.
EXCLUSIVE_KEYS = (
    *(("concurrency", other) for other in ("rate", "arrival")),
    *(("prompt", other) for other in ("prompt_tokens", "turn_tokens", "spread_percent")),
)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _axes() -> dict[str, Any]:
    """Return a field for each parameter of a cell, which takes one value or a list of them."""
    fields: dict[str, Any] = {}
    for key, field in Params.model_fields.items():
        single: Any = Literal[*WORKLOADS] if key == "workload" else field.rebuild_annotation()
        if key == "args":
            fields[key] = (single | list[single] | None, Field(None, description=field.description))
        elif key in PROTOCOL:
            fields[key] = (single | None, Field(None, description=field.description))
        elif key not in DERIVED:
            axis = single | Annotated[list[single], Field(min_length=1)]
            default = ... if key == "workload" else None
            fields[key] = (axis, Field(default, description=field.description))
    return fields


if TYPE_CHECKING:
    Axes = Typed
else:
    Axes = create_model("Axes", __base__=Typed, **_axes())
Rule = Annotated[dict[str, Any], KeysOf((Axes, Params))]


class Benchmark(Axes):
    """A matrix of cells, which runs every engine and model of the manifest unless it names some."""

    exclude: list[Rule] = Field(default_factory=list)
    """Cells that match every key of one of these tables are left out."""
    baseline: str | None = None
    """The engine that the others are compared with."""
    control: bool = False
    """Whether an A/B expects these cells to be unaffected by the change."""

    def axes(self) -> dict[str, list[Any]]:
        """Return the list of values of each parameter that the author set."""
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        if "args" in given and not any(isinstance(item, list) for item in given["args"]):
            given["args"] = [given["args"]]
        return {key: as_list(value) for key, value in given.items() if key in Params.model_fields}

    def prompts_for(self, workload: str) -> list[str]:
        """Return the names of the prompts that a workload uses, or none for generated text.

        Quality and speculation default to real text, since filler would give a false answer.
        """
        axes = self.axes()
        if "prompt" in axes and applies("prompt", workload):
            return axes["prompt"]
        if workload == "quality":
            return [SAMPLE]
        needs_tasks = axes.keys() & {"speculation", "task"} and "prompt_tokens" not in axes
        return [TASKS] if needs_tasks and applies("task", workload) else []

    @model_validator(mode="before")
    @classmethod
    def _with_plain_splits(cls, given: Any) -> Any:
        """Spell every tensor split as 3/1, whether it was written so, as 3,1 or as a list."""

        def plain(value: Any) -> Any:
            if isinstance(value, list) and value and all(type(n) in (int, float) for n in value):
                return "/".join(map(str, value))
            if isinstance(value, list):
                return list(map(plain, value))
            return "".join(value.split()).replace(",", "/") if isinstance(value, str) else value

        if not isinstance(given, dict):
            return given
        given = given | {key: plain(given[key]) for key in given.keys() & {"tensor_split"}}
        if isinstance(rules := given.get("exclude"), list):
            given["exclude"] = list(map(cls._with_plain_splits, rules))  # type: ignore[call-overload]
        return given

    @model_validator(mode="after")
    def _has_its_draft(self) -> Self:
        axes = self.axes()
        for way in axes.get("speculation", ()):
            if way in DRAFT_KINDS - {"mtp"} and "draft_model" not in axes:
                raise ValueError(
                    f'speculation = "{way}" needs "draft_model". Name one of the models'
                )
        for key in axes.keys() & {"draft_model", "draft_tokens"}:
            if "speculation" not in axes:
                raise ValueError(f'"{key}" goes with "speculation". Set that too')
        return self

    @model_validator(mode="after")
    def _has_no_ineffective_key(self) -> Self:
        axes = self.axes()
        for key in axes:
            if not any(applies(key, workload) for workload in axes["workload"]):
                workloads = " or ".join(axes["workload"])
                raise ValueError(f'"{key}" has no effect on {workloads}. Remove it')
        for one, other in EXCLUSIVE_KEYS:
            if one in axes and other in axes:
                raise ValueError(f'"{one}" and "{other}" rule each other out. Remove one')
        if "arrival" in axes and "rate" not in axes:
            raise ValueError('"arrival" goes with "rate". Set that too')
        if "max_launches" in axes and "target_ci_percent" not in axes:
            raise ValueError('"max_launches" goes with "target_ci_percent". Set that too')
        if "target_ci_percent" in axes and "launches" in axes:
            [first], [limit] = axes["launches"], axes.get("max_launches", axes["launches"])
            if not FEWEST_LAUNCHES <= first <= limit:
                raise ValueError(
                    f'with "target_ci_percent", "launches" is from {FEWEST_LAUNCHES} to '
                    '"max_launches". Change it'
                )
        if self.baseline and self.baseline not in axes.get("engine", [self.baseline]):
            raise ValueError(f'the baseline "{self.baseline}" is not in "engine". Add it there')
        for rule in self.exclude:
            if not rule:
                raise ValueError("an empty table in exclude would match every test. Remove it")
            for key in rule.keys() - Params.model_fields.keys():
                hint = nearest(key, Params.model_fields)
                raise ValueError(f'unknown key "{key}" in exclude. {hint}')
        return self
