"""The last step of an image's build: writes what the image was built from."""

import os
import re
import sys
from pathlib import Path

from benchlock.spec import shipped
from benchlock.spec.catalog import catalog, pins
from benchlock.spec.files import sha256_of_file
from benchlock.spec.recipe import Recipe, engine_kinds, file_hashes, locked_version
from benchlock.spec.stack import (
    BOOTSTRAPPED,
    PREFIX,
    RECORD,
    Base,
    EngineBuild,
    ImageRecord,
    Stack,
    hash_binaries,
)
from benchlock.telemetry.facts import os_name

PACKAGES = Path("/var/lib/dpkg/status")


def _base(image: str) -> Base:
    origin = "digest" if "@sha256:" in image else "unpinned"
    return Base.model_validate(
        {
            "image": image,
            "origin": "debootstrap" if image.startswith(BOOTSTRAPPED) else origin,
            "os": os_name(),
            "packages_sha256": sha256_of_file(PACKAGES) if PACKAGES.exists() else None,
        }
    )


def _engine(kind: str, arguments: dict[str, str]) -> EngineBuild:
    upstream = arguments.get("OLLAMA_IMAGE") if kind == "ollama" else None
    changed = kind == "llama.cpp" and arguments["CMAKE_OPTIONS"]
    versions = {"llama.cpp": pins().llama_cpp.commit, "ollama": locked_version("ollama")}
    version = versions.get(kind) or pins().crates[kind].version
    return EngineBuild.model_validate(
        {
            "kind": kind,
            "version": upstream or version,
            "pinned": not changed and (upstream is None or "@sha256:" in upstream),
            "binaries": hash_binaries(PREFIX / kind / "bin", sha256_of_file),
        }
    )


def _drivers(backend: str) -> dict[str, str]:
    rocm = Path("/opt/rocm/.info/version")
    if backend == "vulkan":
        lock = (shipped.LOCKS / "mesa.txt").read_text(encoding="utf-8")
        return dict(re.findall(r"^(mesa)-vulkan-drivers (\S+)", lock, re.MULTILINE))
    return {"rocm": rocm.read_text(encoding="utf-8").strip()} if rocm.exists() else {}


def record(image: str) -> ImageRecord:
    engines = [kind for kind in engine_kinds() if (PREFIX / kind).is_dir()]
    # The build arguments are in the environment of a RUN step.
    recipe = Recipe.read(image, engines, os.environ)
    arguments = recipe.stack_arguments()
    backend = catalog().images[image].backend
    stack = Stack(
        id=recipe.stack_id(),
        image=image,
        backend=backend,
        files=file_hashes(recipe.stack_files()),
        arguments=arguments,
        base=_base(arguments["BASE"]),
        engines={kind: _engine(kind, arguments) for kind in engines},
        drivers=_drivers(backend),
    )
    return ImageRecord(stack=stack, recipe=recipe.stack_files())


if __name__ == "__main__":
    RECORD.write_text(record(sys.argv[1]).model_dump_json(indent=1), encoding="utf-8")
