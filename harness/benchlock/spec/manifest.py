"""A manifest, as its author writes it."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from benchlock.spec.errors import nearest
from benchlock.spec.models import Sha256, Typed
from benchlock.spec.params import PROTOCOL, Format, Params, applies

SCHEMA = 1
SOURCES = ("hub", "path", "ollama", "served_as")
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
EngineKind = Literal["llama.cpp", "ollama", "pytorch", "openai", "command"]


class ModelSource(Typed):
    hub: Annotated[str, Field(pattern=r"^[\w][\w.-]*(/[\w][\w.-]*)?$")] | None = None
    """A Hugging Face repository, as OWNER/NAME."""
    file: Text | None = None
    """A GGUF file in that repository. For a split model, any one of its parts."""
    revision: Text | None = None
    path: Text | None = None
    """A GGUF file or a folder of safetensors, absolute or from the manifest's folder."""
    ollama: Text | None = None
    """An Ollama tag."""
    served_as: Text | None = None
    """What an outside server calls the model."""
    quant: Annotated[str, Field(pattern=r"^\w+$")] | None = None
    """Picks a repository's GGUF, or is what unquantized weights are quantized to."""
    sha256: Sha256 | None = None
    """The hash that the weights must have."""
    format: Format = "gguf"
    family: Text | None = None
    """Shared by files that hold one model in different formats."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        given = [key for key in SOURCES if getattr(self, key)]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"a model has one source, not {found}. Set {' or '.join(SOURCES)}")
        if not self.hub and (self.file or self.revision):
            raise ValueError('"file" and "revision" go with "hub". Remove them')
        return self


class Engine(Typed):
    kind: EngineKind
    path: Text | None = None
    """A folder with your own build of the engine. It runs natively and is marked unpinned."""
    env: dict[Annotated[str, Field(pattern=r"^\w+$")], str] = Field(default_factory=dict)
    url: Text | None = None
    """A server that is already running."""
    command: list[str] | None = None


class Prompt(Typed):
    text: Text | None = None
    file: Text | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.text) == bool(self.file):
            raise ValueError('a prompt has either "text" or "file". Set one')
        return self


def _axes() -> dict[str, Any]:
    """Each parameter of a cell, as one value or a list of them."""
    fields: dict[str, Any] = {}
    for key, field in Params.model_fields.items():
        one: Any = field.rebuild_annotation()
        if key in PROTOCOL or key == "args":
            fields[key] = (one | None, Field(None, description=field.description))
        elif key != "format":
            axis = one | Annotated[list[one], Field(min_length=1)]
            default = ... if key == "workload" else None
            fields[key] = (axis, Field(default, description=field.description))
    return fields


if TYPE_CHECKING:
    Axes = Typed
else:
    Axes = create_model("Axes", __base__=Typed, **_axes())


class Benchmark(Axes):
    """A matrix of cells. Without `engine` or `model`, it takes all of the manifest's."""

    exclude: list[dict[str, Any]] = Field(default_factory=list)
    """Cells that match every key of one of these tables are left out."""
    baseline: str | None = None
    control: bool = False
    target_ci_percent: Annotated[float, Field(gt=0)] | None = None

    def axes(self) -> dict[str, list[Any]]:
        """The values of each parameter that the author set."""
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        return {
            key: value if isinstance(value, list) and key != "args" else [value]
            for key, value in given.items()
            if key in Params.model_fields
        }

    @model_validator(mode="after")
    def _has_no_idle_key(self) -> Self:
        axes = self.axes()
        for key in axes:
            if not any(applies(key, workload) for workload in axes["workload"]):
                workloads = " or ".join(axes["workload"])
                raise ValueError(f'"{key}" has no effect on {workloads}. Remove it')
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
    models: Annotated[dict[str, ModelSource], Field(min_length=1)]
    engines: Annotated[dict[str, Engine], Field(min_length=1)]
    prompts: dict[str, Prompt] = Field(default_factory=dict)
    benchmarks: Annotated[list[Benchmark], Field(min_length=1)]
    hardware: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Changes for one card or image, with the same keys as `--set`."""
    hosts: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Changes for one remote host."""

    @model_validator(mode="after")
    def _names_what_exists(self) -> Self:
        tables: dict[str, dict[str, Any]] = {
            "engine": self.engines,
            "baseline": self.engines,
            "model": self.models,
            "prompt": self.prompts,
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

    def as_written(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
