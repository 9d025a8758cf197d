"""An image's Dockerfile, cut down to the stages that one build needs.

The docker SDK's classic builder builds every stage before its target, so the unneeded ones are
removed first. The same cut, from the `stack` stage, is the recipe whose hash is the stack's id.
"""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from benchlock.spec import shipped
from benchlock.spec.catalog import catalog, pins
from benchlock.spec.files import sha256_of

ENGINE_STAGES = {"llama.cpp": "llama-cpp", "ollama": "ollama"}
CA_FOLDER = "images/ca"
_DEFAULT = re.compile(r"^ARG (\w+)=(.*)", re.MULTILINE)


@dataclass(frozen=True)
class Recipe:
    image: str
    arguments: dict[str, str]
    """Each ARG that has a default. The others say how to download, not what."""
    stages: dict[str, tuple[str, ...]]

    @classmethod
    def read(cls, image: str, engines: Collection[str], arguments: Mapping[str, str]) -> Self:
        text = (shipped.IMAGES / image / "Dockerfile").read_text(encoding="utf-8")
        for kind in sorted(pins().crates.keys() & set(engines)):
            text = _with_crate(text, image, kind)
        unused = {stage for kind, stage in ENGINE_STAGES.items() if kind not in engines}
        values: dict[str, str] = {}
        stages: dict[str, tuple[str, ...]] = {}
        stage = None
        for name, default in _DEFAULT.findall(text):
            values[name] = arguments.get(name, default)
        for line in re.sub(r"\\\n\s*", "", _DEFAULT.sub(r"ARG \1", text)).splitlines():
            if start := re.fullmatch(r"FROM \S+ AS (\S+)", line):
                stage = start[1]
            if stage and line and not line.startswith("#") and not unused & _needs([line]):
                stages[stage] = (*stages.get(stage, ()), line)
        return cls(image, values, stages)

    def up_to(self, target: str) -> Self:
        needed = {target}
        for name in reversed(self.stages):
            if name in needed:
                needed |= _needs(self.stages[name])
        stages = {name: lines for name, lines in self.stages.items() if name in needed}
        used = re.findall(r"\$\{(\w+)}", "\n".join(map("\n".join, stages.values())))
        arguments = {key: value for key, value in self.arguments.items() if key in used}
        return replace(self, arguments=arguments, stages=stages)

    def dockerfile(self) -> str:
        head = "\n".join(f"ARG {name}" for name in self.arguments)
        return "\n\n".join([head, *map("\n".join, self.stages.values())]) + "\n"

    def copied(self) -> dict[str, Path]:
        """The shipped files that the stages copy, by their names in the build context."""
        files: dict[str, Path] = {}
        for line in (line for lines in self.stages.values() for line in lines):
            if line.startswith("COPY ") and "--from=" not in line:
                for name in set(line.split()[1:-1]) - {CA_FOLDER}:
                    top = shipped.PACKAGE if name == "harness/benchlock" else shipped.ROOT / name
                    files |= _files_under(top, name)
        return dict(sorted(files.items()))

    def stack_files(self) -> dict[str, str]:
        """The text of each file of the stack's recipe."""
        stack = self.up_to("stack")
        texts = {name: path.read_text(encoding="utf-8") for name, path in stack.copied().items()}
        return {"Dockerfile": stack.dockerfile(), **texts}

    def stack_arguments(self) -> dict[str, str]:
        return self.up_to("stack").arguments

    def stack_id(self) -> str:
        return stack_id(self.stack_files(), self.stack_arguments())


def engine_kinds() -> list[str]:
    """Those that a stack can hold."""
    return [*ENGINE_STAGES, *pins().crates]


def crate_arguments(kind: str) -> list[str]:
    pin = pins().crates[kind]
    return [kind, pin.name, pin.version, pin.sha256]


def crate_features(backend: str) -> str:
    return "cuda" if backend == "cuda" else ""


def _with_crate(dockerfile: str, image: str, kind: str) -> str:
    """These stages are not in the Dockerfiles, or a plain `docker build` would compile them."""
    entry = catalog().images[image]
    stages = (shipped.IMAGES / "crate.stages").read_text(encoding="utf-8")
    values = {
        "arguments": " ".join(crate_arguments(kind)),
        "features": crate_features(entry.backend),
    }
    stages = stages.format(kind=kind, libraries=entry.libraries, **values)
    return dockerfile.replace("FROM ${BASE} AS stack\n", stages, 1)


def file_hashes(files: Mapping[str, str]) -> dict[str, str]:
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}


def stack_id(files: Mapping[str, str], arguments: Mapping[str, str]) -> str:
    return id_of_hashes(file_hashes(files), arguments)


def id_of_hashes(hashes: Mapping[str, str], arguments: Mapping[str, str]) -> str:
    return sha256_of({"files": hashes, "arguments": arguments})


def locked_packages(lock: str) -> dict[str, dict[str, Any]]:
    """The packages of a conda lock, by name."""
    content = json.loads((shipped.LOCKS / f"{lock}.json").read_text(encoding="utf-8"))
    return {package["name"]: package for package in content["packages"]}


def locked_version(lock: str, package: str | None = None) -> str:
    return str(locked_packages(lock)[package or lock]["version"])


def _needs(lines: Collection[str]) -> set[str]:
    return set(re.findall(r"^(?:FROM |COPY --from=)(\S+)", "\n".join(lines), re.MULTILINE))


def _files_under(top: Path, name: str) -> dict[str, Path]:
    if top.is_file():
        return {name: top}
    inside = ((path.relative_to(top), path) for path in top.rglob("*") if path.is_file())
    return {
        f"{name}/{relative}": path
        for relative, path in inside
        if not {"__pycache__", "data"} & set(relative.parts)
    }
