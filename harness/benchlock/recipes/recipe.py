"""The recipe of a stack: an image's Dockerfile, or the parts that the native runtime installs.

The docker SDK's classic builder builds every stage before its target, so the unneeded ones are
removed first. A stack's id is the hash of the stages that its `stack` stage needs.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Self

from benchlock.base import shipped
from benchlock.base.errors import BadInputError
from benchlock.manifest.engine_kinds import KINDS
from benchlock.recipes.build_inputs import (
    CMAKE_OPTIONS,
    DOCKERFILE,
    TODAY,
    BuildInputs,
    flash_layers,
    lock_file,
    pins,
    step_file,
)
from benchlock.recipes.catalog import catalog

ENGINE_STAGES = {name: kind.stage for name, kind in KINDS.items() if kind.stage}
IMAGE_ARGUMENTS = ("BASE", "BUILDER", "OLLAMA_IMAGE", "PYTORCH_IMAGE")
CA_FOLDER = "images/ca"
FLASH_TOOLCHAIN = "toolchain-flash"
_STACK = "FROM ${BASE} AS stack\n"
_DEFAULT = re.compile(r"^ARG (\w+)=(.*)", re.MULTILINE)


@dataclass(frozen=True)
class Recipe:
    """The stages of a Dockerfile, with their build arguments and the files that they copy."""

    image: str
    arguments: dict[str, str]
    """The Dockerfile's ARGs that have a default. The others affect only downloads."""
    stages: dict[str, tuple[str, ...]]
    given: BuildInputs = TODAY

    @classmethod
    def read(
        cls,
        image: str,
        engines: Collection[str],
        arguments: Mapping[str, str],
        given: BuildInputs = TODAY,
    ) -> Self:
        """Read the stages that `engines` need, or the whole Dockerfile that a run stored."""
        unused: set[str] = set()
        if text := given.files.get(DOCKERFILE):
            names = re.findall(r"^ARG (\w+)$", text.partition("\nFROM ")[0], re.MULTILINE)
            defaults = dict.fromkeys(names, "")
        else:
            text = _shipped_dockerfile(image, engines, given)
            defaults = dict(_DEFAULT.findall(text))
            # Ollama brings its own ROCm libraries, so it needs nothing of AMD's large image.
            if catalog().images[image].backend == "hip" and set(engines) == {"ollama"}:
                defaults["BASE"] = arguments.get("BUILDER", defaults["BUILDER"])
            unused = {stage for kind, stage in ENGINE_STAGES.items() if kind not in engines}
        chosen = {**defaults, **given.arguments, **arguments}
        stages: dict[str, tuple[str, ...]] = {}
        stage = None
        for line in _DEFAULT.sub(r"ARG \1", text).splitlines():
            if start := re.fullmatch(r"FROM \S+ AS (\S+)", line):
                stage = start[1]
            if stage and line and not line.startswith("#") and not unused & _stages_used_by([line]):
                stages[stage] = (*stages.get(stage, ()), line)
        return cls(image, {name: chosen[name] for name in defaults}, stages, given)

    def up_to(self, target: str) -> Self:
        needed = {target}
        for name in reversed(self.stages):
            if name in needed:
                needed |= _stages_used_by(self.stages[name])
        stages = {name: lines for name, lines in self.stages.items() if name in needed}
        used = re.findall(r"\$\{(\w+)}", "\n".join(map("\n".join, stages.values())))
        arguments = {key: value for key, value in self.arguments.items() if key in used}
        return replace(self, arguments=arguments, stages=stages)

    def dockerfile(self) -> str:
        head = "\n".join(f"ARG {name}" for name in self.arguments)
        return "\n\n".join([head, *map("\n".join, self.stages.values())]) + "\n"

    def copied(self) -> dict[str, bytes]:
        """Return the files that the stages copy, by their names in the build context."""
        files: dict[str, bytes] = {}
        for line in (line for lines in self.stages.values() for line in lines):
            if line.startswith("COPY ") and "--from=" not in line:
                for name in set(line.split()[1:-1]) - {CA_FOLDER}:
                    files |= self._contents(name)
        return dict(sorted(files.items()))

    def _contents(self, name: str) -> dict[str, bytes]:
        if name in self.given.files:
            return {name: self.given.files[name].encode()}
        if DOCKERFILE in self.given.files:
            raise BadInputError(f"The stored build recipe lacks {name}. Ask the run's publisher.")
        top = shipped.PACKAGE if name == "harness/benchlock" else shipped.ROOT / name
        if top.is_file():
            return {name: top.read_bytes()}
        inside = (path.relative_to(top) for path in top.rglob("*") if path.is_file())
        wanted = (path for path in inside if not {"__pycache__", "data"} & set(path.parts))
        return {f"{name}/{path}": (top / path).read_bytes() for path in wanted}

    def stack(self) -> BuildInputs:
        cut = self.up_to("stack")
        texts = {name: content.decode() for name, content in cut.copied().items()}
        return BuildInputs({DOCKERFILE: cut.dockerfile(), **texts}, cut.arguments)


def engine_kinds() -> list[str]:
    """Return the kinds of engine that a stack can hold."""
    return [*ENGINE_STAGES, "pytorch", *pins().crates, *pins().flash_attention]


def _crate_features(backend: str) -> str:
    return "cuda" if backend == "cuda" else ""


def _shipped_dockerfile(image: str, engines: Collection[str], inputs: BuildInputs) -> str:
    text = (shipped.IMAGES / image / DOCKERFILE).read_text(encoding="utf-8")
    entry = catalog().images[image]

    # These stages are not in the Dockerfiles, or a plain `docker build` would build them.
    def stages(name: str, **values: str) -> str:
        filled = (shipped.IMAGES / f"{name}.stages").read_text(encoding="utf-8").format(**values)
        return filled.replace(f"\n#{entry.backend} ", "\n")

    def add_layers(text: str, *layers: str) -> str:
        before_stack, in_stack = zip(*(layer.split(_STACK) for layer in layers), strict=True)
        return text.replace(_STACK, "".join([*before_stack, _STACK, *in_stack]), 1)

    for kind in sorted(pins().crates.keys() & set(engines)):
        values = {"arguments": " ".join(inputs.source(kind)), "libraries": entry.libraries}
        features = _crate_features(entry.backend)
        text = add_layers(text, stages("crate", kind=kind, features=features, **values))
    flash = [
        stages("flash-attention", layer=layer, arguments=" ".join(inputs.source(layer)))
        for layer in flash_layers(engines)
        if entry.backend == "cuda"
    ]
    if ("pytorch" in engines or flash) and entry.pytorch:
        text = add_layers(text, stages("pytorch", lock=entry.pytorch), *flash)
        if entry.backend == "hip":
            text = f"ARG PYTORCH_IMAGE={pins().images['pytorch_rocm'].reference}\n{text}"
    if inputs.prebuilt:
        compiled = r"FROM installer AS llama-cpp\n(?:.+\n)+"
        text = re.sub(compiled, stages("prebuilt", lock=inputs.prebuilt), text)
    pinned = " ".join(TODAY.source("llama.cpp"))
    wanted = " ".join(inputs.source("llama.cpp"))
    return re.sub(r"\\\n\s*", "", text).replace(pinned, wanted)


def _stages_used_by(lines: Collection[str]) -> set[str]:
    return set(re.findall(r"^(?:FROM |COPY --from=)(\S+)", "\n".join(lines), re.MULTILINE))


@dataclass(frozen=True)
class NativeRecipe:
    """The build inputs of the engines that the native runtime installs in place of an image."""

    image: str
    architecture: str | None
    given: BuildInputs = TODAY

    @property
    def libraries(self) -> str:
        return catalog().images[self.image].libraries

    @property
    def backends(self) -> list[str]:
        """The backends of llama.cpp, each of which is compiled as a separate part."""
        return list(dict.fromkeys(("cpu", catalog().images[self.image].backend)))

    def part(self, backend: str) -> BuildInputs:
        steps = map(step_file, ("fetch_llama_cpp.sh", "compile.sh", f"backend_{backend}.sh"))
        arguments = self.given.source_argument("llama.cpp")
        arguments[CMAKE_OPTIONS] = self.given.arguments.get(CMAKE_OPTIONS, "")
        if backend != "cpu" and self.architecture:
            arguments["ARCHITECTURE"] = self.architecture
        return BuildInputs(self.given.texts(*steps, lock_file(f"toolchain-{backend}")), arguments)

    def lock_of(self, kind: str) -> str | None:
        """Return the lock of a prebuilt engine. PyTorch for ROCm has none, and needs an image."""
        if kind == "pytorch":
            return "pytorch-cuda" if "cuda" in self.backends else "pytorch-cpu"
        if kind == "llama.cpp":
            return self.given.prebuilt
        return KINDS[kind].lock if kind in KINDS else None

    def engine(self, kind: str) -> BuildInputs:
        if lock := self.lock_of(kind):
            return BuildInputs(self.given.texts(lock_file(lock)))
        if kind in pins().flash_attention:
            steps = (step_file(f"{verb}_flash_attention.sh") for verb in ("fetch", "compile"))
            files = self.given.texts(*steps, lock_file(FLASH_TOOLCHAIN))
            arguments = self.given.source_argument(kind) | {"ARCHITECTURE": self.architecture or ""}
            return self.engine("pytorch") | BuildInputs(files, arguments)
        libraries = BuildInputs(self.given.texts(lock_file(self.libraries)))
        if kind == "llama.cpp":
            return reduce(or_, map(self.part, self.backends), libraries)
        files = self.given.texts(step_file("install_crate.sh"), lock_file("toolchain-rust"))
        features = {"FEATURES": _crate_features(self.backends[-1])}
        return libraries | BuildInputs(files, self.given.source_argument(kind) | features)

    def stack(self, kinds: Collection[str]) -> BuildInputs:
        return reduce(or_, map(self.engine, sorted(kinds)), BuildInputs())
