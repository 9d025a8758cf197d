"""The last step of an image's build: writes what the image was built from."""

import os
import re
import sys
from pathlib import Path

from benchlock.base.files import read_json, sha256_of_file
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.recipes.recipe import Recipe, engine_kinds
from benchlock.recipes.stack import (
    BOOTSTRAPPED,
    GIVEN,
    PREFIX,
    RECORD,
    Base,
    ImageRecord,
    Stack,
    harness_sha256,
    hash_binaries,
)
from benchlock.telemetry.host import os_name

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


def _drivers(made_of: BuildInputs) -> dict[str, str]:
    rocm = Path("/opt/rocm/.info/version")
    if lock := made_of.files.get("images/locks/mesa.txt"):
        return dict(re.findall(r"^(mesa)-vulkan-drivers (\S+)", lock, re.MULTILINE))
    return {"rocm": rocm.read_text(encoding="utf-8").strip()} if rocm.exists() else {}


def record(image: str) -> ImageRecord:
    kinds = [kind for kind in engine_kinds() if (PREFIX / kind).is_dir()]
    if GIVEN.exists():
        made_of = BuildInputs(**read_json(GIVEN))
    else:
        # The build arguments are in the environment of a RUN step.
        made_of = Recipe.read(image, kinds, os.environ).stack()
    binaries = {kind: hash_binaries(PREFIX / kind / "bin", sha256_of_file) for kind in kinds}
    system = {"base": _base(made_of.arguments["BASE"]), "drivers": _drivers(made_of)}
    stack = Stack.of(image, made_of, binaries).model_copy(update=system)
    return ImageRecord(stack=stack, recipe=dict(made_of.files), harness=harness_sha256())


if __name__ == "__main__":
    RECORD.write_text(record(sys.argv[1]).model_dump_json(indent=1), encoding="utf-8")
