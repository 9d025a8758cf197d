"""Checks that the engine was built and set as the cell says, and that training lowers the loss."""

import re
from pathlib import PurePath

from benchlock.analysis.cell_data import CellData, Finding, UnknownError
from benchlock.analysis.metrics.torch_metrics import step_of
from benchlock.manifest.engine_kinds import KINDS
from benchlock.manifest.params import TORCH_SETTINGS, streams_of

# These instructions decide ggml's speed. Each of its names maps to the flag in /proc/cpuinfo.
VECTORS = {"AVX": "avx", "AVX2": "avx2", "AVX512": "avx512f"}
# Each of ggml's CPU libraries has these of them. A library that is not listed has them all.
KERNELS = {
    "x64": [],
    "sse42": [],
    **{name: ["AVX"] for name in ("sandybridge", "ivybridge", "piledriver")},
    **{name: ["AVX", "AVX2"] for name in ("haswell", "alderlake")},
}
PROFILERS = {"perf", "nsys", "ncu", "nvprof", "rocprof", "rocprofv3", "valgrind", "strace", "gdb"}
_PROFILING = re.compile(r"--(trace|profile)\b.*")


def flash_attention(data: CellData) -> Finding:
    requested = data.params.flash_attention
    if not isinstance(requested, bool):
        return None
    ran = {entry.evidence.flash_attention for entry in data.entries}
    if None in ran:
        raise UnknownError("the engine did not say whether it used flash attention")
    if ran != {requested}:
        return "fail", f"flash attention was {'off' if requested else 'on'}, against what was asked"
    return "pass", f"flash attention was {'on' if requested else 'off'}"


def settings(data: CellData) -> Finding:
    """Warn if the server's context or number of slots is not what the test asked for or needs."""
    evidence = data.evidence
    ran = {key: getattr(evidence, key) for key in ("context", "slots")}
    # An external server keeps its own values, so benchlock's defaults are no reason to warn.
    promised = ran.keys() - evidence.unset | data.keys_in_manifest & {"context"}
    other = [
        f"{key} is {value}, not {requested}"
        for key, value in ran.items()
        if key in promised
        and value
        and (requested := getattr(data.params, key))
        and value != requested
    ]
    if other:
        return "warn", f"the server's {' and '.join(other)}"
    streams = streams_of(data.params)
    if evidence.slots and evidence.slots < min(streams, data.params.slots or 0):
        return "warn", f"{streams} streams share the server's {evidence.slots} slots, so some wait"
    if unset := [key for key in evidence.unset if not ran.get(key)]:
        raise UnknownError(f"the engine chose its own {', '.join(unset)}")
    return None


def _bare_name(name: str) -> str:
    """Return a model's name without the folder, ending or snapshot date that servers add."""
    last = re.split(r"[/\\]", "".join(name.casefold().split()))[-1]
    return re.sub(r"(\.gguf|:latest|-\d{4}-?\d\d-?\d\d)$", "", last)


def ran_here(data: CellData) -> Finding:
    """Flag an Ollama cloud model. Ollama's OpenAI routes do not mark one, but its tag does."""
    names = [data.evidence.model or "", *(data.source.names[:1] if data.source else ())]
    is_tagged = not data.weights and any(re.search(r":(.*-)?cloud$", _bare_name(n)) for n in names)
    if not is_tagged and not any(entry.evidence.forwarded for entry in data.entries):
        return None
    detail = "this is a cloud model: the server forwards it, so the figures are another machine's"
    # With device = "server" no hardware is named, so the figure is not false.
    return "warn" if data.params.device == "server" else "fail", detail


def request_fields(data: CellData) -> Finding:
    refused = sorted({name for entry in data.entries for name in entry.evidence.refused_fields})
    if not refused:
        return None
    detail = f"the server refused {', '.join(refused)}, so the requests left that out"
    if "temperature" in refused:
        return "warn", f"{detail}, and it did not sample greedily"
    return "pass", detail


def served_model(data: CellData) -> Finding:
    """Check that a server answered with the model and the weights that the manifest names."""
    evidence = data.evidence
    sha256 = evidence.weights_sha256
    if data.weights and sha256:
        return "warn", f"Ollama converted the weights, and ran its copy (SHA-256 {sha256[:12]})"
    if data.weights:
        return None
    if len({entry.evidence.weights_sha256 for entry in data.entries}) > 1:
        return "fail", "the server's weights changed during the run"
    source = data.source
    wanted = source and source.sha256
    if sha256 and wanted and sha256 != wanted:
        return "fail", f"the server's weights have the SHA-256 {sha256[:12]}, not {wanted[:12]}"
    answered = {_bare_name(n): n for entry in data.entries for n in entry.evidence.models_answered}
    requested = set(map(_bare_name, source.names)) if source else set()
    if len(answered) > 1 and answered.keys() - requested:
        return "fail", f"the answers came from several models: {', '.join(answered.values())}"
    if source and evidence.model and _bare_name(evidence.model) not in requested:
        missing = source.names[0]
        return "warn", f'the server has no "{missing}", and answered with "{evidence.model}"'
    if source and (others := [name for plain, name in answered.items() if plain not in requested]):
        return "warn", (
            f'asked for "{source.names[0]}", the server answered with "{others[0]}"; '
            "if they are one model, add that name to also_tagged"
        )
    if evidence.other_models:
        return "warn", f"the server also held {', '.join(evidence.other_models)}"
    if not sha256:
        raise UnknownError("the server does not say which weights it has")
    return "pass", f"the server's weights have the SHA-256 {sha256[:12]}"


def vector_instructions(data: CellData) -> Finding:
    if data.on_gpu or data.is_external or not data.build:
        return None
    # With llama.cpp's benchmarks, it may be that only the launch with the probe lists them.
    evidence = max((entry.evidence for entry in data.finished), key=lambda e: len(e.cpu_features))
    if evidence.cpu_features:
        built = evidence.cpu_features
    elif evidence.cpu_kernels:
        built = KERNELS.get(evidence.cpu_kernels, list(VECTORS))
    elif KINDS[data.build.kind].uses_ggml:
        raise UnknownError("the engine did not say what its CPU kernels were built for")
    else:
        return None
    flags = data.environment.host.cpu_flags
    if lacks := [name for name, flag in VECTORS.items() if flag in flags and name not in built]:
        return "warn", f"the build lacks {', '.join(lacks)}, which this processor has"
    return "pass", "the build has this processor's vector instructions"


def release_build(data: CellData) -> Finding:
    command = data.evidence.command
    signs = [*data.evidence.instrumented, *(data.build.instrumented if data.build else ())]
    signs += [name for word in command[:1] if (name := PurePath(word).name) in PROFILERS]
    signs += filter(_PROFILING.fullmatch, command)
    if signs:
        return "warn", f"a debug or profiled run is slower: {', '.join(dict.fromkeys(signs))}"
    return None


def dtype_and_attention(data: CellData) -> Finding:
    if not data.is_library:
        return None
    for key in TORCH_SETTINGS:
        requested = getattr(data.params, key)
        ran = {getattr(entry.evidence, key) for entry in data.entries}
        if len(ran) > 1 or requested not in ("auto", *ran):
            return "fail", f"{key} was {' and '.join(sorted(map(str, ran)))}, not {requested}"
    evidence = data.evidence
    kernel = f" (its {evidence.attention_kernel} kernel)" if evidence.attention_kernel else ""
    return "pass", f"{evidence.dtype} with {evidence.attention} attention{kernel}"


def reference(data: CellData) -> Finding:
    if not data.reference or not (shape := data.reference.shape):
        return None
    if shape.quant in ("F16", "BF16", "F32"):
        return "pass", f"the reference is {shape.quant}"
    return "warn", (
        f"the reference is {shape.quant} itself, so its own loss of quality is not counted; "
        "add an unquantized file of the model to count it"
    )


def loss(data: CellData) -> Finding:
    """Check that training works, since arithmetic on NaN has another speed and power draw."""
    if data.workload.tokens != "trained":
        return None
    launches = [[step_of(sample).loss for sample in entry.samples] for entry in data.entries]
    if any(None in losses for losses in launches):
        return "fail", "the loss is not finite"
    if not all(step_of(sample).applied for sample in data.samples):
        return "fail", "float16 overflowed, so the optimizer left a step out; raise warmup"
    ends = ((losses[0] or 0, losses[-1] or 0) for losses in launches)
    first, last = max(ends, key=lambda pair: pair[1] - pair[0])
    detail = f"the loss went from {first:.3f} to {last:.3f} on one batch"
    return "warn" if last >= first and len(launches[0]) > 1 else "pass", detail
