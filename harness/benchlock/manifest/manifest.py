"""A manifest, as its author writes it."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from benchlock.base.errors import nearest
from benchlock.base.pydantic_models import Sha256, Text, Typed
from benchlock.base.spelling import KeysOf
from benchlock.manifest.engine import Engine
from benchlock.manifest.params import (
    DERIVED,
    FEWEST_LAUNCHES,
    PROTOCOL,
    Format,
    Params,
    applies,
    lacked_by,
)
from benchlock.manifest.prompts.prompt import SAMPLE, TASKS, Prompt
from benchlock.manifest.workloads import WORKLOADS

SCHEMA = 1
SOURCES = ("hub", "path", "ollama", "served_as")
# As a quant: the source unquantized, else its most precise file.
BEST = "best"
Quant = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
# Keys of which a benchmark takes one.
EXCLUSIVE_KEYS = (
    *(("concurrency", other) for other in ("rate", "arrival")),
    *(("prompt", other) for other in ("prompt_tokens", "turn_tokens", "spread_percent")),
)


class ModelSource(Typed):
    hub: Annotated[str, Field(pattern=r"^[\w][\w.-]*(/[\w][\w.-]*)?$")] | None = None
    """A Hugging Face repository, as OWNER/NAME."""
    file: Text | None = None
    """A GGUF or APR file in that repository. For a split model, any one of its parts."""
    revision: Text | None = None
    path: Text | None = None
    """A GGUF or APR file, or a folder of safetensors, absolute or from the manifest's folder."""
    ollama: Text | None = None
    """An Ollama tag."""
    also_tagged: list[Text] = Field(default_factory=list)
    """Other tags that a store or server may have it under."""
    served_as: Text | None = None
    """What an outside server calls the model."""
    quants: Quant | Annotated[list[Quant], Field(min_length=1)] | None = Field(
        default=None, alias="quant"
    )
    """Picks a repository's GGUF, or is what unquantized weights are quantized to.

    A list makes a model of each, named NAME-QUANT.
    """
    sha256: Sha256 | None = None
    """The hash that the weights must have."""
    format: Format = "gguf"
    """What the engines get. Weights in another format are converted."""
    config_only: bool = False
    """PyTorch builds the model from its config.json, with random weights; none are downloaded."""
    min_memory_gb: Annotated[float, Field(gt=0)] | None = None
    """On a device with less, its cells are skipped before any download."""
    family: Text | None = None
    """Shared by files that hold one model in different formats."""

    @property
    def quant(self) -> str | None:
        """Of a model that is to run, which has no list any more."""
        quant = self.quants[0] if isinstance(self.quants, list) else self.quants
        return BEST if quant and quant.lower() == BEST else quant

    def by_quant(self, name: str) -> dict[str, str | None]:
        """The models that it stands for, if it has this name."""
        if isinstance(self.quants, list):
            return {f"{name}-{quant}": quant for quant in self.quants}
        return {name: self.quants}

    @property
    def names(self) -> list[str]:
        """What a server that has the model may call it."""
        return [*filter(None, [self.served_as or self.ollama]), *self.also_tagged]

    @property
    def is_apr_file(self) -> bool:
        return (self.file or self.path or "").lower().endswith(".apr")

    @property
    def given_as(self) -> Format:
        return "apr" if self.is_apr_file else self.format

    @model_validator(mode="before")
    @classmethod
    def _without_spaces(cls, given: Any) -> Any:
        """No repository, quant or tag has a space, so those round one or its parts are slips."""
        if not isinstance(given, dict):
            return given

        def tidy(value: Any) -> Any:
            if isinstance(value, list):
                return [tidy(each) for each in value]
            if not isinstance(value, str):
                return value
            return "".join(part.strip() for part in re.split("([:/])", value))

        keys = ("hub", "quant", "ollama", *(["also_tagged"] if given.get("ollama") else []))
        return given | {key: tidy(given[key]) for key in keys if key in given}

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        given = [key for key in SOURCES if getattr(self, key)]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"a model has one source, not {found}. Set {' or '.join(SOURCES)}")
        if not self.hub and (self.file or self.revision):
            raise ValueError('"file" and "revision" go with "hub". Remove them')
        if self.also_tagged and not (self.ollama or self.served_as):
            raise ValueError('"also_tagged" goes with "ollama" or "served_as". Remove it')
        if self.config_only and (self.file or self.quant or not (self.hub or self.path)):
            raise ValueError('"config_only" goes with just "hub" or "path". Remove the other keys')
        if isinstance(self.quants, list) and (self.file or self.sha256 or self.served_as):
            raise ValueError(
                'a list of quants cannot have one "file", "sha256" or "served_as". Remove that key'
            )
        if self.quant and (self.is_apr_file or self.format == "safetensors"):
            raise ValueError(f'{self.given_as} weights are taken as they are. Remove "quant"')
        return self


def _axes() -> dict[str, Any]:
    """Each parameter of a cell, as one value or a list of them."""
    fields: dict[str, Any] = {}
    for key, field in Params.model_fields.items():
        one: Any = Literal[*WORKLOADS] if key == "workload" else field.rebuild_annotation()
        if key == "args":
            fields[key] = (one | list[one] | None, Field(None, description=field.description))
        elif key in PROTOCOL:
            fields[key] = (one | None, Field(None, description=field.description))
        elif key not in DERIVED:
            axis = one | Annotated[list[one], Field(min_length=1)]
            default = ... if key == "workload" else None
            fields[key] = (axis, Field(default, description=field.description))
    return fields


if TYPE_CHECKING:
    Axes = Typed
else:
    Axes = create_model("Axes", __base__=Typed, **_axes())
Rule = Annotated[dict[str, Any], KeysOf((Axes, Params))]


class Benchmark(Axes):
    """A matrix of cells. Without `engine` or `model`, it takes all of the manifest's."""

    exclude: list[Rule] = Field(default_factory=list)
    """Cells that match every key of one of these tables are left out."""
    baseline: str | None = None
    """The engine that the others are compared with."""
    control: bool = False
    """In an A/B, these cells must not move."""

    def axes(self) -> dict[str, list[Any]]:
        """The values of each parameter that the author set."""
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        if "args" in given and not any(isinstance(each, list) for each in given["args"]):
            given["args"] = [given["args"]]
        return {key: as_list(value) for key, value in given.items() if key in Params.model_fields}

    def prompts_for(self, workload: str) -> list[str]:
        """Generated filler would give a false answer on quality, and on speculation."""
        axes = self.axes()
        if "prompt" in axes and applies("prompt", workload):
            return axes["prompt"]
        if workload == "quality":
            return [SAMPLE]
        asks = axes.keys() & {"speculation", "task"} and "prompt_tokens" not in axes
        return [TASKS] if asks and applies("task", workload) else []

    @model_validator(mode="before")
    @classmethod
    def _with_plain_splits(cls, given: Any) -> Any:
        """llama-server takes 3,1 and llama-bench 3/1. A list of numbers is one split too."""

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
        if "draft" in axes.get("speculation", ()) and "draft_model" not in axes:
            raise ValueError('speculation = "draft" needs "draft_model". Name one of the models')
        for key in axes.keys() & {"draft_model", "draft_tokens"}:
            if "speculation" not in axes:
                raise ValueError(f'"{key}" goes with "speculation". Set that too')
        return self

    @model_validator(mode="after")
    def _has_no_idle_key(self) -> Self:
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
                raise ValueError("an empty table in exclude would match every cell. Remove it")
            for key in rule.keys() - Params.model_fields.keys():
                hint = nearest(key, Params.model_fields)
                raise ValueError(f'unknown key "{key}" in exclude. {hint}')
        return self


class Manifest(Typed):
    schema_: Literal[1] = Field(alias="schema")
    name: Text
    description: str | None = None
    tolerance_percent: Annotated[float, Field(ge=0, lt=100)] | None = None
    """Launches are added until others could reproduce each cell within it."""
    models: Annotated[dict[str, ModelSource], Field(min_length=1)]
    engines: Annotated[dict[str, Engine], Field(min_length=1)]
    prompts: dict[str, Prompt] = Field(default_factory=dict)
    benchmarks: Annotated[list[Benchmark], Field(min_length=1)]
    hardware: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Changes for one card or image, with the same keys as `--set`."""
    hosts: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The same for one host of a fleet, by its name there."""

    @model_validator(mode="after")
    def _names_what_exists(self) -> Self:
        of_lists = [
            own for name, each in self.models.items() for own in each.by_quant(name) if own != name
        ]
        for twice in self.models.keys() & of_lists:
            raise ValueError(f'"{twice}" is a model, and also one of a list of quants. Rename one')
        tables: dict[str, tuple[str, ...]] = {
            **dict.fromkeys(("engine", "baseline"), tuple(self.engines)),
            **dict.fromkeys(("model", "draft_model", "reference"), (*self.models, *of_lists)),
            "prompt": (*self.prompts, TASKS, SAMPLE),
        }
        for index, benchmark in enumerate(self.benchmarks):
            own: dict[str, Any] = {**benchmark.axes(), "baseline": benchmark.baseline}
            for part in (own, *benchmark.exclude):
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
        return {name for each in self.benchmarks for name in each.axes().get("draft_model", ())}

    @property
    def measured_models(self) -> list[str]:
        """Those of a benchmark that names none."""
        drafts = self.drafts
        return [name for name in self.models if name not in drafts] or list(self.models)

    def keys_set_for(self, workload: str) -> set[str]:
        """Those that a benchmark of this workload names."""
        every = (each.axes() for each in self.benchmarks)
        return {key for axes in every if workload in axes["workload"] for key in axes}

    def as_written(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def as_stored(self) -> dict[str, Any]:
        """With a hash in place of the texts that their owner has not asked to publish."""
        data = self.as_written()
        for name, prompt in self.prompts.items():
            if prompt.dataset and prompt.entries:
                del data["prompts"][name]["conversations" if prompt.conversations else "tasks"]
                data["prompts"][name]["sha256"] = prompt.set_sha256
        return data


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
