"""A manifest and its benchmarks, as their author writes them."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from benchlock.base.errors import nearest
from benchlock.base.spelling import KeysOf
from benchlock.base.validation import Text, Typed
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import DERIVED, FEWEST_LAUNCHES, PROTOCOL, Params, applies, lacked_by
from benchlock.manifest.prompt import SAMPLE, TASKS, Prompt
from benchlock.manifest.workloads import DRAFT_KINDS, WORKLOADS

SCHEMA = 1
# A benchmark may set only one key of each of these pairs.
EXCLUSIVE_KEYS = (
    ("concurrency", "rate"),
    ("concurrency", "arrival"),
    ("prompt", "prompt_tokens"),
    ("prompt", "turn_tokens"),
    ("prompt", "spread_percent"),
)
_NEEDED_KEYS = {
    "draft_model": "speculation",
    "draft_tokens": "speculation",
    "arrival": "rate",
    "max_launches": "target_ci_percent",
}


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


def _plain_split(value: Any) -> Any:
    """Spell every tensor split as 3/1, whether it was written so, as 3,1 or as a list."""
    if not isinstance(value, list):
        return "".join(value.split()).replace(",", "/") if isinstance(value, str) else value
    if value and all(type(share) in (int, float) for share in value):
        return "/".join(map(str, value))
    return list(map(_plain_split, value))


def _with_plain_split(table: Any) -> Any:
    if isinstance(table, dict) and "tensor_split" in table:
        return table | {"tensor_split": _plain_split(table["tensor_split"])}
    return table


if TYPE_CHECKING:
    Axes = Typed
else:
    Axes = create_model("Axes", __base__=Typed, **_axes())
Rule = Annotated[dict[str, Any], KeysOf((Axes, Params))]


class Benchmark(Axes):
    """A matrix of tests, which runs every engine and model of the manifest unless it names some."""

    exclude: list[Rule] = Field(default_factory=list)
    """Tests that match every key of one of these tables are left out."""
    baseline: str | None = None
    """The engine that the others are compared with."""
    control: bool = False
    """Whether an A/B expects these tests to be unaffected by the change."""

    def axes(self) -> dict[str, list[Any]]:
        """Return the list of values of each parameter that the author set."""
        table = self.model_dump(exclude_unset=True, exclude_none=True)
        if "args" in table and not any(isinstance(item, list) for item in table["args"]):
            table["args"] = [table["args"]]
        return {key: as_list(value) for key, value in table.items() if key in Params.model_fields}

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
    def _with_plain_splits(cls, table: Any) -> Any:
        table = _with_plain_split(table)
        if isinstance(table, dict) and isinstance(table.get("exclude"), list):
            return table | {"exclude": list(map(_with_plain_split, table["exclude"]))}
        return table

    @model_validator(mode="after")
    def _has_keys_that_go_together(self) -> Self:
        axes = self.axes()
        for kind in axes.get("speculation", ()):
            if kind in DRAFT_KINDS - {"mtp"} and "draft_model" not in axes:
                raise ValueError(f'speculation = "{kind}" needs "draft_model". Name a model there')
        for key in axes:
            if not any(applies(key, workload) for workload in axes["workload"]):
                workloads = " or ".join(axes["workload"])
                raise ValueError(f'"{key}" has no effect on {workloads}. Remove it')
        for one, other in EXCLUSIVE_KEYS:
            if one in axes and other in axes:
                raise ValueError(f'"{one}" and "{other}" rule each other out. Remove one')
        for key, needed in _NEEDED_KEYS.items():
            if key in axes and needed not in axes:
                raise ValueError(f'"{key}" goes with "{needed}". Set that too')
        if "target_ci_percent" in axes and "launches" in axes:
            [first] = axes["launches"]
            [limit] = axes.get("max_launches", [first])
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


class Manifest(Typed):
    """The models, engines and benchmarks of a run, checked against each other."""

    schema_: Literal[1] = Field(alias="schema")
    name: Text
    description: str | None = None
    tolerance_percent: Annotated[float, Field(ge=0, lt=100)] | None = None
    """Launches are added until others could reproduce each test within this tolerance."""
    public: list[Text] = Field(default_factory=list)
    """The variables, headers, fields, flags and words whose values may be stored with a run."""
    models: Annotated[dict[str, ModelSource], Field(min_length=1)]
    engines: Annotated[dict[str, Engine], Field(min_length=1)]
    prompts: dict[str, Prompt] = Field(default_factory=dict)
    benchmarks: Annotated[list[Benchmark], Field(min_length=1)]
    hardware: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Changes for one card or image, with the same keys as `--set`."""
    hosts: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Changes for one host of a fleet, by its name there."""

    @model_validator(mode="after")
    def _names_what_exists(self) -> Self:
        models = self.models.items()
        listed = [full for name, model in models for full in model.by_quant(name) if full != name]
        if twice := min(self.models.keys() & listed, default=None):
            raise ValueError(f'"{twice}" is a model, and also one of a list of quants. Rename one')
        known: dict[str, tuple[str, ...]] = {
            **dict.fromkeys(("engine", "baseline"), tuple(self.engines)),
            **dict.fromkeys(("model", "draft_model", "reference"), (*self.models, *listed)),
            "prompt": (*self.prompts, TASKS, SAMPLE),
        }
        for index, benchmark in enumerate(self.benchmarks):
            keys: dict[str, Any] = {**benchmark.axes(), "baseline": benchmark.baseline}
            for part in (keys, *benchmark.exclude):
                for key in part.keys() & known.keys():
                    for name in as_list(part[key]):
                        if name is not None and str(name) not in known[key]:
                            hint = nearest(str(name), known[key])
                            raise ValueError(f'benchmarks[{index}]: unknown {key} "{name}". {hint}')
        return self

    @model_validator(mode="after")
    def _has_an_engine_for_each_setting(self) -> Self:
        kinds = sorted({engine.kind for engine in self.engines.values()})
        for index, benchmark in enumerate(self.benchmarks):
            for key in benchmark.axes():
                if all(key in lacked_by(kind) for kind in kinds):
                    other = {"flash_attention": "attention", "attention": "flash_attention"}
                    advice = f'Use "{other[key]}"' if key in other else "Remove it"
                    raise ValueError(
                        f'benchmarks[{index}]: {" or ".join(kinds)} has no "{key}". {advice}'
                    )
        return self

    @property
    def drafts(self) -> set[str]:
        return {name for table in self.benchmarks for name in table.axes().get("draft_model", ())}

    @property
    def measured_models(self) -> list[str]:
        """The models that a benchmark runs if it names none, which are all but the drafts."""
        drafts = self.drafts
        return [name for name in self.models if name not in drafts] or list(self.models)

    @property
    def argument_lists(self) -> list[tuple[str, ...]]:
        """Every list of `args` in the benchmarks and in their `exclude` tables."""
        lists = [args for benchmark in self.benchmarks for args in benchmark.axes().get("args", ())]
        rules = (rule for benchmark in self.benchmarks for rule in benchmark.exclude)
        lists += (as_list(rule["args"]) for rule in rules if "args" in rule)
        return [tuple(map(str, args)) for args in lists]

    def keys_set_for(self, workload: str) -> set[str]:
        """Return the keys that any benchmark of this workload sets."""
        all_axes = (benchmark.axes() for benchmark in self.benchmarks)
        return {key for axes in all_axes if workload in axes["workload"] for key in axes}

    def as_written(self) -> dict[str, Any]:
        """Return the manifest's data with only the keys that its author set."""
        return self.model_dump(mode="json", exclude_unset=True)

    def as_stored(self) -> dict[str, Any]:
        """Return the manifest's data with a hash in place of each private prompt's text."""
        data = self.as_written()
        for name, prompt in self.prompts.items():
            if prompt.is_private and (prompt.text or prompt.entries):
                for key in ("text", "tasks", "conversations"):
                    data["prompts"][name].pop(key, None)
                data["prompts"][name]["sha256"] = prompt.set_sha256
        return data
