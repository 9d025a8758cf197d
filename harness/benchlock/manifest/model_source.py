"""A manifest's model table, and the lock file that pins the model's revision and hashes."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from benchlock.base.files import read_toml
from benchlock.base.validation import Sha256, Text, Typed, parse
from benchlock.manifest.params import Format

SOURCES = ("hub", "path", "ollama", "served_as")
# This quant means the unquantized source, or else the source's most precise file.
BEST = "best"
Quant = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


def _strip_parts(value: Any) -> Any:
    if isinstance(value, str):
        return "".join(part.strip() for part in re.split("([:/])", value))
    return list(map(_strip_parts, value)) if isinstance(value, list) else value


class ModelSource(Typed):
    """One `[models.NAME]` table: where the weights are, and in which form engines get them."""

    hub: Annotated[str, Field(pattern=r"^[\w][\w.-]*(/[\w][\w.-]*)?$")] | None = None
    """A Hugging Face repository, as OWNER/NAME."""
    file: Text | None = None
    """A GGUF or APR file in the `hub` repository. For a split model, any of its parts will do."""
    revision: Text | None = None
    path: Text | None = None
    """A GGUF or APR file, or a folder of safetensors, absolute or from the manifest's folder."""
    ollama: Text | None = None
    """The model's tag in Ollama's registry or store."""
    also_tagged: list[Text] = Field(default_factory=list)
    """Other tags under which an Ollama store or a server may have the model."""
    served_as: Text | None = None
    """The name that an external server has for the model."""
    quants: Quant | Annotated[list[Quant], Field(min_length=1)] | None = Field(
        default=None, alias="quant"
    )
    """The quant to pick from a repository, or to quantize unquantized weights to.

    A list makes a model of each, named NAME-QUANT.
    """
    sha256: Sha256 | None = None
    """The hash that the weights must have."""
    format: Format = "gguf"
    """The format that the engines get. Weights in another format are converted."""
    config_only: bool = False
    """PyTorch builds the model from its config.json, with random weights; none are downloaded."""
    min_memory_gb: Annotated[float, Field(gt=0)] | None = None
    """The memory that a device needs. With less, the model is skipped before any download."""
    family: Text | None = None
    """A name that is shared by files which hold one model in different formats."""

    @property
    def quant(self) -> str | None:
        """The model's one quant, once any list has been expanded into several models."""
        quant = self.quants[0] if isinstance(self.quants, list) else self.quants
        return BEST if quant and quant.lower() == BEST else quant

    def by_quant(self, name: str) -> dict[str, str | None]:
        """Return the quant of each model that this table stands for, given the table's name."""
        if isinstance(self.quants, list):
            return {f"{name}-{quant}": quant for quant in self.quants}
        return {name: self.quants}

    @property
    def names(self) -> list[str]:
        """The names under which a server may have the model."""
        return [*filter(None, [self.served_as or self.ollama]), *self.also_tagged]

    @property
    def is_apr_file(self) -> bool:
        return (self.file or self.path or "").lower().endswith(".apr")

    @property
    def given_as(self) -> Format:
        return "apr" if self.is_apr_file else self.format

    @model_validator(mode="before")
    @classmethod
    def _without_spaces(cls, table: Any) -> Any:
        """Strip the spaces around a repository, quant or tag, none of which can hold one."""
        if not isinstance(table, dict):
            return table
        keys = {"hub", "quant", "ollama"} | ({"also_tagged"} if table.get("ollama") else set())
        return table | {key: _strip_parts(table[key]) for key in keys & table.keys()}

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        set_keys = [key for key in SOURCES if getattr(self, key)]
        if len(set_keys) != 1:
            sources = " and ".join(set_keys) or "none"
            raise ValueError(f"a model has one source, not {sources}. Set {' or '.join(SOURCES)}")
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


class Locked(Typed):
    """The exact weights that one source gave when it was locked."""

    revision: str | None = None
    sha256: Sha256
    source_sha256: Sha256 | None = None
    """The hash of the files that the weights were converted from."""


class Lock(Typed):
    schema_: Literal[1] = Field(alias="schema")
    models: dict[str, Locked] = Field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the lock in a file, or an empty lock if the file does not exist."""
        return parse(cls, read_toml(path) if path.exists() else {"schema": 1}, path)

    def entry(self, source: ModelSource) -> Locked | None:
        """Return the entry for a source. An Ollama tag matches in any letter case."""
        key = key_of(source)
        alike = (name for name in self.models if source.ollama and name.lower() == key.lower())
        return self.models.get(key) or self.models.get(next(alike, key))

    def text(self) -> str:
        # Only the host writes a lock, and the images' Python has no TOML writer.
        import tomli_w

        return tomli_w.dumps(self.model_dump(exclude_none=True))


def key_of(source: ModelSource) -> str:
    """Return the text that names a model's source in a lock and in a result."""
    if source.hub:
        key = f"hub:{source.hub}"
        key += f"/{source.file}" if source.file else ""
        key += f"@{source.revision}" if source.revision else ""
    else:
        key = f"path:{source.path}" if source.path else f"ollama:{source.ollama}"
    if source.config_only:
        return f"{key}#config"
    if source.format == "safetensors":
        return f"{key}#safetensors"
    return f"{key}#{source.quant.upper()}" if source.quant else key
