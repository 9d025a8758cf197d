"""The third-party versions that images/pins.toml pins."""

from functools import cache

from pydantic import Field

from benchlock.base import shipped
from benchlock.base.pydantic_models import Typed
from benchlock.base.toml_text import read_toml
from benchlock.base.validation import parse


class ImagePin(Typed):
    tag: str
    digest: str | None = None
    checked: bool
    reported_gb: float | None = None

    @property
    def reference(self) -> str:
        return f"{self.tag}@{self.digest}" if self.digest else self.tag


class SourcePin(Typed):
    repository: str
    commit: str
    fallback: str
    fallback_sha256: str


class PackagePin(Typed):
    name: str
    version: str
    sha256: str


class PrebuiltPin(Typed):
    backend: str
    machine_code: list[str] = Field(default_factory=list)
    driver: int = 0
    ptx: str | None = None
    ptx_driver: int = 0


class Pins(Typed):
    images: dict[str, ImagePin]
    llama_cpp: SourcePin
    nvidia_drivers: dict[str, dict[str, int]]
    prebuilt: dict[str, PrebuiltPin]
    crates: dict[str, PackagePin]
    flash_attention: dict[str, PackagePin]
    conda: dict[str, list[str]]
    debian: dict[str, list[str]]
    published: dict[str, str]


@cache
def pins() -> Pins:
    path = shipped.IMAGES / "pins.toml"
    return parse(Pins, read_toml(path), path)
