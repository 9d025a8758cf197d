"""Converting and quantizing, with one locked toolset whatever the runtime or card."""

import json
import logging
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchlock.base import shipped
from benchlock.base.errors import BadInputError, LaunchError, nearest
from benchlock.base.files import sha256_of
from benchlock.builds import steps
from benchlock.cache import cache
from benchlock.engines.ollama.ollama_server import WEIGHTS, serving
from benchlock.manifest.model_source import BEST
from benchlock.recipes.build_inputs import TODAY, BuildInputs, lock_file
from benchlock.records.weights import File

# The package that does the work, by its lock.
PACKAGES = {"ollama": "ollama", "quantizer": "llama.cpp"}
FOLDER = shipped.IMAGES / "converters"
log = logging.getLogger(__name__)
UNQUANTIZED = ("F16", "BF16", "F32")
# The types that llama-quantize makes without an importance matrix.
QUANTS = (
    *UNQUANTIZED,
    *"Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS".split(),
    *"Q3_K_L Q3_K_M Q3_K_S IQ3_M IQ3_S Q2_K MXFP4_MOE".split(),
)
TIMEOUT_S = 6 * 3600
# Ollama writes the GGUF and then copies it; the quantized file comes on top.
SPACE_FACTOR = 3


def version(lock: str, given: BuildInputs) -> str:
    return str(given.packages(lock)[PACKAGES[lock]]["version"])


def todays_copies() -> dict[Path, str]:
    return {FOLDER / f"{n}-{version(n, TODAY)}.json": TODAY.text(lock_file(n)) for n in PACKAGES}


def of_versions(tools: Mapping[str, str]) -> BuildInputs:
    """The locks that a conversion was made with, as far as a release had them."""
    kept = {path.name: path for path in FOLDER.iterdir()}
    paths = {n: kept.get(f"{n}-{tools.get(package)}.json") for n, package in PACKAGES.items()}
    return BuildInputs({lock_file(n): p.read_text(encoding="utf-8") for n, p in paths.items() if p})


def checked_quant(quant: str | None) -> str:
    name = quant.upper() if quant and quant != BEST else "F16"
    if name not in QUANTS:
        raise BadInputError(f'weights cannot be quantized to "{quant}". {nearest(name, QUANTS)}')
    return name


def locks_for(safetensors: bool, quant: str) -> list[str]:
    """Ollama converts safetensors to F16, and llama-quantize does the rest."""
    if not safetensors:
        return ["quantizer"]
    return ["ollama"] if quant == "F16" else ["ollama", "quantizer"]


def tools(safetensors: bool, quant: str, given: BuildInputs) -> dict[str, str]:
    locks = locks_for(safetensors, quant)
    return {PACKAGES[lock]: version(lock, given) for lock in locks}


def product(
    hashes: list[str], safetensors: bool, quant: str, given: BuildInputs, models: Path
) -> Path:
    """Where the GGUF is, once it is made of the files with these hashes."""
    key = sha256_of([hashes, quant, tools(safetensors, quant, given)])
    return models / "converted" / key[:16] / f"model-{quant}.gguf"


def converted(
    files: dict[File, Path], safetensors: bool, quant: str, given: BuildInputs, models: Path
) -> Path:
    """The GGUF that the tools make of `files`."""
    hashes = [file.sha256 for file in files]
    target, f16 = (product(hashes, safetensors, each, given, models) for each in (quant, "F16"))

    def make(folder: Path) -> None:
        cache.require_space(folder, SPACE_FACTOR * sum(file.size for file in files), "converting")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = next(iter(files.values()))
            if safetensors and cache.is_made(f16.parent):
                source = f16
            elif safetensors:
                source = _to_gguf(files, Path(scratch), given)
            if "quantizer" in locks_for(safetensors, quant):
                _quantize(source, target, quant, given)
            else:
                shutil.move(source, target)

    cache.made(target.parent, make)
    return target


def _to_gguf(files: dict[File, Path], scratch: Path, given: BuildInputs) -> Path:
    program = steps.installed("ollama", given) / "bin" / "ollama"
    log.info("Converting the safetensors to GGUF")
    try:
        with serving(program, scratch, {}, TIMEOUT_S) as server:
            server.link({file.sha256: path for file, path in files.items()})
            manifest = server.create("converted", {file.name: file.sha256 for file in files})
    except LaunchError as error:
        raise BadInputError(
            f"it cannot be converted ({error}). Use a GGUF of this model."
        ) from error
    layers = json.loads(manifest.read_bytes())["layers"]
    digest = next(layer["digest"] for layer in layers if layer["mediaType"] == WEIGHTS)
    return server.blob(digest.removeprefix("sha256:"))


def _quantize(source: Path, target: Path, quant: str, given: BuildInputs) -> None:
    program = steps.installed("quantizer", given) / "bin" / "llama-quantize"
    log.info("Quantizing to %s", quant)
    done = subprocess.run(
        [program, source, target, quant], env={}, capture_output=True, check=False
    )
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().splitlines()[-2:]
        raise BadInputError(f"it cannot be quantized ({' '.join(last)}). Use a ready {quant} GGUF.")
