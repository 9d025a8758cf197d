"""Other people's published figures for a cell's test, from images/published.toml."""

from dataclasses import dataclass
from functools import cache

from pydantic import PositiveFloat

from benchlock.analysis.compare.run_cell import RunCell
from benchlock.base import shipped
from benchlock.base.pydantic_models import Text, Typed
from benchlock.base.toml_text import read_toml
from benchlock.base.validation import parse
from benchlock.manifest.params import DEFAULTS, short_name
from benchlock.recipes.catalog import Backend
from benchlock.records.weights import Weights

# llama-bench's own defaults, which the published runs kept, are benchlock's too.
_KEPT = ("ubatch", "logical_batch", "cache_type_k", "cache_type_v", "cpu_moe_layers", "split_mode")


class Model(Typed):
    title: str
    parameters: int
    tensor_bytes: int
    file_bytes: int

    def is_in(self, weights: Weights | None) -> bool:
        """Tell whether these are the published weights, and not generated ones of that shape."""
        if not weights or not (shape := weights.shape):
            return False
        sizes = shape.parameters, shape.tensor_bytes, weights.size
        return sizes == (self.parameters, self.tensor_bytes, self.file_bytes)


class Run(Typed):
    card: str
    fa: bool
    pp512: PositiveFloat
    tg128: PositiveFloat
    build: Text


class Source(Typed):
    url: Text
    read_in: str | None = None
    backend: Backend
    runs: list[Run]


class Published(Typed):
    model: Model
    sources: list[Source]


@dataclass(frozen=True, order=True)
class Figure:
    tok_s: float
    build: str
    url: str


@cache
def published() -> Published:
    path = shipped.IMAGES / "published.toml"
    return parse(Published, read_toml(path), path)


def flash_attention(run_cell: RunCell) -> bool | None:
    """Tell whether flash attention was on, taking the engine's word where it was `auto`."""
    setting = run_cell.cell.params.flash_attention
    reported = (launch.evidence.flash_attention for launch in run_cell.cell.launches)
    return setting if isinstance(setting, bool) else next(reported, None)


def other_test(run_cell: RunCell) -> str | None:
    """Say why the published figures are not of this cell's test, if they are not."""
    params = run_cell.cell.params
    model = published().model
    gpus = run_cell.run.environment.hardware.gpus
    build = run_cell.build
    if not model.is_in(run_cell.run.models.get(params.model)):
        return f"they are of the {model.title} file that the manifest standard fetches"
    if not build or build.kind != "llama.cpp" or build.outside:
        return "they are llama-bench's"
    if params.workload not in ("prefill", "decode") or short_name(params) not in ("pp512", "tg128"):
        return "they are pp512 and tg128, at no depth"
    reasons = {
        "this is conda-forge's prebuilt binary": build.prebuilt,
        "they are of one card": len(gpus) > 1,
        "they are of a whole card, and this is a MIG slice": any(gpu.mig for gpu in gpus),
        "they have all layers on the card": layers_on_cpu(run_cell),
        "they have llama-bench's default settings": params.args
        or any(getattr(params, key) != DEFAULTS[params.workload][key] for key in _KEPT),
        "the engine did not say whether it used flash attention": flash_attention(run_cell) is None,
        "this run of their test gave no valid figure": run_cell.cell.status != "ok",
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def layers_on_cpu(run_cell: RunCell) -> str | None:
    for launch in run_cell.cell.launches:
        on_card, layers = launch.evidence.gpu_layers, launch.evidence.layers
        if on_card is not None and layers and on_card < layers:
            return f"{layers - on_card} of {layers} layers ran on the CPU"
    failed = (c for c in run_cell.cell.checks if c.name == "offload" and c.outcome == "fail")
    return next((f"layers ran on the CPU ({check.detail})" for check in failed), None)


def figures_for(run_cell: RunCell) -> list[Figure]:
    """Return the published figures for a cell's card, backend and attention, slowest first."""
    environment = run_cell.run.environment
    return sorted(
        Figure(getattr(run, short_name(run_cell.cell.params)), run.build, source.url)
        for source in published().sources
        if source.backend == environment.stack.backend
        for run in source.runs
        if (run.card, run.fa) == (environment.hardware.name, flash_attention(run_cell))
    )
