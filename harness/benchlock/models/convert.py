"""The conversion and quantization of weights, with the same pinned tools on every machine."""

import json
import logging
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from benchlock import cache
from benchlock.base import shipped
from benchlock.base.errors import BadInputError, LaunchError, MissingRequirementError, nearest
from benchlock.base.files import sha256_of
from benchlock.builds import steps
from benchlock.builds.steps import Command
from benchlock.engines.ollama_server import WEIGHTS, serving
from benchlock.manifest.model_source import BEST
from benchlock.models.origin import Piece
from benchlock.recipes.build_inputs import TODAY, BuildInputs, lock_file
from benchlock.records.weights import Conversion, File, Weights
from benchlock.runtimes.runtime import Installed

# Ollama dropped its converter in 0.34.1, so this version stays when the engine's pin is raised.
CONVERTER = {"ollama": "0.24.0"}
# This maps the name of each tool's lock to the package in it that does the work.
PACKAGES = {"ollama": "ollama", "quantizer": "llama.cpp"}
FOLDER = shipped.IMAGES / "converters"
log = logging.getLogger(__name__)
UNQUANTIZED = ("F16", "BF16", "F32")
# llama-quantize makes these types without an importance matrix.
QUANTS = (
    *UNQUANTIZED,
    *"Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS".split(),
    *"Q3_K_L Q3_K_M Q3_K_S IQ3_M IQ3_S Q2_K MXFP4_MOE".split(),
)
TIMEOUT_S = 6 * 3600
# Ollama writes the GGUF and then copies it; the quantized file comes on top.
SPACE_FACTOR = 3


def version(lock: str, inputs: BuildInputs) -> str:
    return str(inputs.packages(lock)[PACKAGES[lock]]["version"])


def todays_copies() -> dict[Path, str]:
    """Return the current locks of the tools, by the paths where later releases will find them."""
    return {FOLDER / f"{n}-{version(n, TODAY)}.json": TODAY.text(lock_file(n)) for n in PACKAGES}


def of_versions(tools: Mapping[str, str]) -> BuildInputs:
    """Return the locks of these versions of the tools, as far as a release has shipped them."""
    tools = {**CONVERTER, **tools}
    kept = {path.name: path for path in FOLDER.iterdir()}
    paths = {n: kept.get(f"{n}-{tools.get(package)}.json") for n, package in PACKAGES.items()}
    return BuildInputs({lock_file(n): p.read_text(encoding="utf-8") for n, p in paths.items() if p})


def checked_quant(quant: str | None) -> str:
    """Return llama-quantize's name for a quant, and refuse one that it cannot make."""
    name = quant.upper() if quant and quant != BEST else "F16"
    if name not in QUANTS:
        raise BadInputError(f'weights cannot be quantized to "{quant}". {nearest(name, QUANTS)}')
    return name


def locks_for(safetensors: bool, quant: str) -> list[str]:
    """Return the tools that are needed: Ollama makes F16 of safetensors, and llama.cpp the rest."""
    if not safetensors:
        return ["quantizer"]
    return ["ollama"] if quant == "F16" else ["ollama", "quantizer"]


def tools(safetensors: bool, quant: str, inputs: BuildInputs) -> dict[str, str]:
    locks = locks_for(safetensors, quant)
    return {PACKAGES[lock]: version(lock, inputs) for lock in locks}


def product(
    hashes: list[str], safetensors: bool, quant: str, inputs: BuildInputs, models: Path
) -> Path:
    """Return the path of the GGUF that is made from the files with these hashes."""
    key = sha256_of([hashes, quant, tools(safetensors, quant, inputs)])
    return models / "converted" / key[:16] / f"model-{quant}.gguf"


def converted(
    files: dict[File, Path], safetensors: bool, quant: str, inputs: BuildInputs, models: Path
) -> Path:
    """Make a GGUF of `files` in this quant, unless it is cached, and return its path."""
    hashes = [file.sha256 for file in files]
    target = product(hashes, safetensors, quant, inputs, models)
    f16 = product(hashes, safetensors, "F16", inputs, models)

    def make(folder: Path) -> None:
        cache.require_space(folder, SPACE_FACTOR * sum(file.size for file in files), "converting")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = next(iter(files.values()))
            if safetensors and cache.is_made(f16.parent):
                source = f16
            elif safetensors:
                source = _to_gguf(files, Path(scratch), inputs)
            if "quantizer" in locks_for(safetensors, quant):
                _quantize(source, target, quant, inputs)
            else:
                shutil.move(source, target)

    cache.made(target.parent, make)
    return target


def _to_gguf(files: dict[File, Path], scratch: Path, inputs: BuildInputs) -> Path:
    program = steps.installed("ollama", inputs) / "bin" / "ollama"
    log.info("Converting the safetensors to GGUF")
    try:
        with serving(program, scratch, {}, TIMEOUT_S) as server:
            server.link({file.sha256: path for file, path in files.items()})
            manifest = server.create("converted", {file.name: file.sha256 for file in files})
    except LaunchError as error:
        raise BadInputError(
            f"the model cannot be converted ({error}). Use a GGUF of this model."
        ) from error
    layers = json.loads(manifest.read_bytes())["layers"]
    digest = next(layer["digest"] for layer in layers if layer["mediaType"] == WEIGHTS)
    return server.blob(digest.removeprefix("sha256:"))


def _quantize(source: Path, target: Path, quant: str, inputs: BuildInputs) -> None:
    program = steps.installed("quantizer", inputs) / "bin" / "llama-quantize"
    log.info("Quantizing to %s", quant)
    done = subprocess.run(
        [program, source, target, quant], env={}, capture_output=True, check=False
    )
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().splitlines()[-2:]
        raise BadInputError(
            f"the model cannot be quantized ({' '.join(last)}). Use a {quant} GGUF."
        )


# apr stores as F32 the tensor types that it has no kernels for.
APR_SPACE_FACTOR = 8


def converted_to_apr(
    weights: Weights, source: Path, apr: Installed, call: Callable[[Command], None], models: Path
) -> tuple[Weights, dict[str, Path]]:
    """Convert a GGUF with `apr import`, unless that is cached, and return the new weights."""

    def make(folder: Path) -> None:
        log.info("Converting %s to APR", weights.source)
        cache.require_space(folder, APR_SPACE_FACTOR * weights.size, "converting")
        (folder / "model.gguf").symlink_to(source)
        program = (apr.site.programs or Path()) / "apr"
        words = [str(program), "import", "model.gguf", "--output", "model.apr"]
        try:
            call(Command(words, "apr import", folder, reads=[source]))
        except MissingRequirementError as error:
            raise BadInputError(f"{weights.source}: {error}") from error
        (folder / "model.gguf").unlink()

    key = sha256_of([weights.sha256, apr.build.binaries])
    path = cache.made(models / "converted" / key[:16], make) / "model.apr"
    file = Piece.local(path.name, path).fetch()
    conversion = Conversion(
        source_files=weights.files,
        source_sha256=weights.sha256,
        tools={"apr": apr.build.version or f"sha256:{next(iter(apr.build.binaries.values()))}"},
    )
    new = {"format": "apr", "sha256": file.sha256, "files": [file], "conversion": conversion}
    return weights.model_copy(update=new | {"companions": [], "shape": None}), {file.sha256: path}
