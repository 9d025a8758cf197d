"""A manifest's lock: each model's revision and hashes, by source and quant."""

from pathlib import Path
from typing import Literal, Self

import tomli_w
from pydantic import Field

from benchlock.base.pydantic_models import Sha256, Typed
from benchlock.base.toml_text import read_toml
from benchlock.base.validation import parse
from benchlock.manifest.model_source import ModelSource


class Locked(Typed):
    """The exact weights that one source gave when it was locked."""

    revision: str | None = None
    sha256: Sha256
    source_sha256: Sha256 | None = None
    """The hash of the files that the weights were converted from."""


class Lock(Typed):
    """The contents of a manifest's `.lock` file."""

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
