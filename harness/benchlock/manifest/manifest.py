"""A manifest, as its author writes it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from benchlock.base.errors import nearest
from benchlock.base.pydantic_models import Text, Typed
from benchlock.manifest.benchmark import Benchmark, as_list
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import lacked_by
from benchlock.manifest.prompts.prompt import SAMPLE, TASKS, Prompt

SCHEMA = 1


class Manifest(Typed):
    """The models, engines and benchmarks of a run, checked against each other."""

    schema_: Literal[1] = Field(alias="schema")
    name: Text
    description: str | None = None
    tolerance_percent: Annotated[float, Field(ge=0, lt=100)] | None = None
    """Launches are added until others could reproduce each cell within it."""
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
        tables: dict[str, tuple[str, ...]] = {
            **dict.fromkeys(("engine", "baseline"), tuple(self.engines)),
            **dict.fromkeys(("model", "draft_model", "reference"), (*self.models, *listed)),
            "prompt": (*self.prompts, TASKS, SAMPLE),
        }
        for index, benchmark in enumerate(self.benchmarks):
            keys: dict[str, Any] = {**benchmark.axes(), "baseline": benchmark.baseline}
            for part in (keys, *benchmark.exclude):
                for key in part.keys() & tables.keys():
                    for name in as_list(part[key]):
                        if name is not None and str(name) not in tables[key]:
                            hint = nearest(str(name), tables[key])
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
        return {name for matrix in self.benchmarks for name in matrix.axes().get("draft_model", ())}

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
