"""The conversion and quantization of weights, with the same pinned tools on every machine."""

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
from benchlock.engines.ollama_server import serving
from benchlock.manifest.model_source import BEST
from benchlock.models.origin import Piece
from benchlock.recipes.build_inputs import TODAY, BuildInputs, lock_file
from benchlock.records.weights import Conversion, File, Weights
from benchlock.runtimes.runtime import Installed

log = logging.getLogger(__name__)
# Ollama dropped its converter in 0.34.1, so this version stays when the engine's pin is raised.
_CONVERTER = {"ollama": "0.24.0"}
# This maps the name of each tool's lock to the package in it that does the work.
_PACKAGES = {"ollama": "ollama", "quantizer": "llama.cpp"}
_FOLDER = shipped.IMAGES / "converters"
UNQUANTIZED = ("F16", "BF16", "F32")
# llama-quantize makes these types without an importance matrix.
_QUANTS = (
    *UNQUANTIZED,
    *"Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS".split(),
    *"Q3_K_L Q3_K_M Q3_K_S IQ3_M IQ3_S Q2_K MXFP4_MOE".split(),
)
_TIMEOUT_S = 6 * 3600
# Ollama writes the GGUF and then copies it; the quantized file comes on top.
_SPACE_FACTOR = 3
# apr stores as F32 the tensor types that it has no kernels for.
_APR_SPACE_FACTOR = 8


def _version(lock: str, inputs: BuildInputs) -> str:
    return str(inputs.packages(lock)[_PACKAGES[lock]]["version"])


def todays_copies() -> dict[Path, str]:
    """Return the current locks of the tools, by the paths where later releases will find them."""
    return {_FOLDER / f"{n}-{_version(n, TODAY)}.json": TODAY.text(lock_file(n)) for n in _PACKAGES}


def shipped_locks(tools: Mapping[str, str]) -> BuildInputs:
    """Return the locks of these versions of the tools, as far as a release has shipped them."""
    tools = {**_CONVERTER, **tools}
    shipped_files = {path.name: path for path in _FOLDER.iterdir()}
    paths = {
        n: shipped_files.get(f"{n}-{tools.get(package)}.json") for n, package in _PACKAGES.items()
    }
    return BuildInputs({lock_file(n): p.read_text(encoding="utf-8") for n, p in paths.items() if p})


def checked_quant(quant: str | None) -> str:
    """Return llama-quantize's name for a quant, and refuse one that it cannot make."""
    name = quant.upper() if quant and quant != BEST else "F16"
    if name not in _QUANTS:
        raise BadInputError(f'weights cannot be quantized to "{quant}". {nearest(name, _QUANTS)}')
    return name


def locks_for(safetensors: bool, quant: str) -> list[str]:
    """Return the tools that are needed: Ollama makes F16 of safetensors, and llama.cpp the rest."""
    if not safetensors:
        return ["quantizer"]
    return ["ollama"] if quant == "F16" else ["ollama", "quantizer"]


def tool_versions(safetensors: bool, quant: str, inputs: BuildInputs) -> dict[str, str]:
    return {_PACKAGES[lock]: _version(lock, inputs) for lock in locks_for(safetensors, quant)}


def product_path(
    hashes: list[str], safetensors: bool, quant: str, inputs: BuildInputs, models: Path
) -> Path:
    """Return the path of the GGUF that is made from the files with these hashes."""
    key = sha256_of([hashes, quant, tool_versions(safetensors, quant, inputs)])
    return models / "converted" / key[:16] / f"model-{quant}.gguf"


def to_gguf(
    files: dict[File, Path], safetensors: bool, quant: str, inputs: BuildInputs, models: Path
) -> Path:
    """Make a GGUF of `files` in this quant, unless it is cached, and return its path."""
    hashes = [file.sha256 for file in files]
    target = product_path(hashes, safetensors, quant, inputs, models)
    f16 = product_path(hashes, safetensors, "F16", inputs, models)

    def make(folder: Path) -> None:
        cache.require_space(folder, _SPACE_FACTOR * sum(file.size for file in files), "converting")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source = next(iter(files.values()))
            if safetensors and cache.is_made(f16.parent):
                source = f16
            elif safetensors:
                source = _convert_safetensors(files, Path(scratch), inputs)
            if "quantizer" in locks_for(safetensors, quant):
                _quantize(source, target, quant, inputs)
            else:
                shutil.move(source, target)

    cache.made(target.parent, make)
    return target


def _convert_safetensors(files: dict[File, Path], scratch: Path, inputs: BuildInputs) -> Path:
    program = steps.installed("ollama", inputs) / "bin" / "ollama"
    log.info("Converting the safetensors to GGUF")
    try:
        with serving(program, scratch, {}, _TIMEOUT_S) as server:
            server.link({file.sha256: path for file, path in files.items()})
            sha256 = server.create("converted", {file.name: file.sha256 for file in files})
    except LaunchError as error:
        message = f"the model cannot be converted ({error}). Use a GGUF of this model."
        raise BadInputError(message) from error
    return server.blob(sha256)


def _quantize(source: Path, target: Path, quant: str, inputs: BuildInputs) -> None:
    program = steps.installed("quantizer", inputs) / "bin" / "llama-quantize"
    log.info("Quantizing to %s", quant)
    command = [str(program), str(source), str(target), quant]
    done = subprocess.run(command, env={}, capture_output=True, check=False)
    if done.returncode:
        cause = " ".join(done.stderr.decode(errors="replace").strip().splitlines()[-2:])
        raise BadInputError(f"the model cannot be quantized ({cause}). Use a {quant} GGUF.")


def converted_to_apr(
    weights: Weights, source: Path, apr: Installed, call: Callable[[Command], None], models: Path
) -> tuple[Weights, dict[str, Path]]:
    """Convert a GGUF with `apr import`, unless that is cached, and return the new weights."""

    def make(folder: Path) -> None:
        log.info("Converting %s to APR", weights.source)
        cache.require_space(folder, _APR_SPACE_FACTOR * weights.size, "converting")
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
