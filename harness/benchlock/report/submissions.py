"""A result in the formats of llama.cpp's scoreboards, LocalMaxxing and llmfit. Nothing is sent.

The fields follow cmd/lmx of LottoLottoLotto/localmaxxing-cli, and
llmfit-core/data/community/schema.json of AlexsJones/llmfit.
"""

import json
import logging
import re
import shlex
import statistics
from collections import Counter
from pathlib import PurePosixPath
from typing import Any

from benchlock.analysis.compare.run_cell import RunCell, engine_versions
from benchlock.base.errors import BadInputError
from benchlock.base.units import MILLISECOND
from benchlock.manifest.params import (
    ALL_LAYERS,
    describe,
    layer_count,
    short_name,
    speculates,
    streams_of,
)
from benchlock.records.result import Result
from benchlock.report.heading import left_out_text, machine, prebuilt_remark
from benchlock.report.layout import Table, shareable
from benchlock.report.rendering import escape_markdown, markdown_table

log = logging.getLogger(__name__)
_PROVIDERS = {"llama.cpp": "llamacpp", "ollama": "ollama"}
_CACHE_TYPES = {"f16": "fp16", "q8_0": "q8_0", "q4_0": "q4_0"}
_DECODING = ("decode", "generate", "serve")
_REPOSITORY = r"[\w.-]+/[\w.-]+"
# llmfit's check of submissions refuses a file with more results.
_MOST_RESULTS = 100
# llama-bench's table has these columns for settings. It hides one that has only its usual value.
_SETTING_COLUMNS = {
    "n_ubatch": "ubatch",
    "type_k": "cache_type_k",
    "type_v": "cache_type_v",
    "n_batch": "logical_batch",
    "n_cpu_moe": "cpu_moe_layers",
    "sm": "split_mode",
    "ts": "tensor_split",
    "mmap": "mmap",
}
_USUAL_VALUES = {"n_ubatch": "512", "type_k": "f16", "type_v": "f16"}


def _submittable_tests(result: Result, site: str, number: int | None) -> dict[int, RunCell]:
    """Return, by row number, the valid tests of one stream's decode speed on known hardware."""
    if result.origin != "measured":
        raise BadInputError(f"An imported run is unverified, so it is not exported for {site}.")
    tests = {}
    for place, cell in enumerate(result.cells, 1):
        run_cell = RunCell(result, cell)
        params = cell.params
        is_valid = cell.status == "ok" and "decode_tok_s" in cell.metrics
        is_known = run_cell.kind in _PROVIDERS and not run_cell.is_elsewhere
        is_alone = params.workload in _DECODING and streams_of(params) == 1 and not params.rate
        if is_valid and is_known and is_alone and number in (None, place):
            tests[place] = run_cell
    if any(gpu.mig for gpu in result.environment.hardware.gpus):
        raise BadInputError(f"{site} has no way to say that a run had only a MIG slice of a card.")
    if not tests:
        raise BadInputError(
            f"{site} takes a valid test of one stream's decode speed, by llama.cpp or Ollama on "
            f"known hardware. {f'Test {number} is not one' if number else 'This run has none'}. "
            "For a server, run its model's file or name instead of its URL."
        )
    return tests


def _gib(mebibytes: float | None) -> float | None:
    return round(mebibytes / 1024, 2) if mebibytes else None


def _without_unknowns(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value not in (None, "", {})}


def _machine_fields(test: RunCell) -> dict[str, Any]:
    """Return the hardware fields that LocalMaxxing and llmfit share."""
    host = test.run.environment.host
    gpus = test.run.environment.hardware.gpus if test.cell.params.device == "gpu" else []
    kind = "CPU_ONLY" if not gpus else "UNIFIED" if gpus[0].integrated else "DISCRETE_GPU"
    return {"hwClass": kind, "cpu": host.cpu, "ramGb": _gib(host.memory_mib), "os": "linux"}


def _localmaxxing_hardware(test: RunCell) -> dict[str, Any]:
    fields = _machine_fields(test)
    gpus = test.run.environment.hardware.gpus
    if fields["hwClass"] == "UNIFIED":
        vendor = "Intel" if gpus[0].vendor == "intel" else gpus[0].vendor.upper()
        fields |= {"chipVendor": vendor, "chipFamily": test.run.environment.hardware.title}
        fields["unifiedMemoryGb"] = _gib(gpus[0].usable_mib)
        del fields["ramGb"]
    elif fields["hwClass"] == "DISCRETE_GPU":
        cards = Counter((gpu.name, _gib(gpu.memory_mib)) for gpu in gpus)
        slots = [{"gpuName": name, "count": n, "vramGb": gb} for (name, gb), n in cards.items()]
        if len(gpus) == 1:
            fields |= {"gpuName": gpus[0].name, "gpuCount": 1, "vramGb": slots[0]["vramGb"]}
        else:
            fields["gpus"] = list(map(_without_unknowns, slots))
    return _without_unknowns(fields)


def _mean(test: RunCell | None, metric: str) -> float | None:
    measured = test.cell.metrics.get(metric) if test else None
    return round(measured.mean, 2) if measured else None


def _mean_count(test: RunCell | None, key: str) -> float | None:
    """Return the mean of a count that the engine gave for every measured sample."""
    counts = [getattr(s, key) for s in test.cell.samples if not s.warmup] if test else []
    return statistics.fmean(counts) if counts and None not in counts else None


def _prefill_beside(test: RunCell) -> RunCell | None:
    """Return the test itself if it has a prompt, or else the prefill test of the same setup."""
    if test.cell.params.workload != "decode":
        return test

    def setup(run_cell: RunCell) -> object:
        params = run_cell.cell.params
        return params.engine, params.model, params.depth, run_cell.key.settings

    others = (RunCell(test.run, cell) for cell in test.run.cells if cell.status == "ok")
    prefills = (other for other in others if other.cell.params.workload == "prefill")
    return next((other for other in prefills if setup(other) == setup(test)), None)


def _localmaxxing_model(test: RunCell, hf_id: str | None) -> dict[str, Any]:
    weights = test.run.models.get(test.cell.params.model)
    named = re.match(rf"(hub:|ollama:hf\.co/)({_REPOSITORY})", weights.source if weights else "")
    if not re.fullmatch(_REPOSITORY, repository := hf_id or (named[2] if named else "")):
        raise BadInputError(
            "LocalMaxxing lists a model under its Hugging Face repository, which this run does not "
            "record. Name it with --hf-id OWNER/NAME."
        )
    shape = (weights and weights.shape) or test.conditions.reported("shape")
    if not shape or not shape.quant:
        raise BadInputError("LocalMaxxing needs the model's quant, which this run does not record.")
    revision = weights.revision if weights and named and named[2] == repository else None
    return {"hfId": repository, "modelRevision": revision, "quantization": shape.quant}


def _localmaxxing_flags(test: RunCell) -> dict[str, Any]:
    params = test.known
    reported = test.conditions.reported
    is_one_type = params.cache_type_k == params.cache_type_v
    flags = {
        "commandSnippet": shlex.join(map(shareable, reported("command") or ())),
        "gpuLayers": reported("gpu_layers"),
        "kvCacheDtype": _CACHE_TYPES.get(params.cache_type_k or "") if is_one_type else None,
        "flashAttn": reported("flash_attention"),
        "specDecoding": "draft_acceptance_percent" in test.cell.metrics or None,
    }
    return _without_unknowns(flags)


def localmaxxing(result: Result, number: int | None = None, hf_id: str | None = None) -> str:
    """Return one test as the JSON that `lmx speed-test submit` takes."""
    tests = _submittable_tests(result, "LocalMaxxing", number)
    number, test = min(tests.items(), key=lambda item: (item[1].cell.params.depth or 0, item[0]))
    params = test.known
    prefill = _prefill_beside(test)
    on_gpu = params.device == "gpu"
    peak = _mean(test, "peak_memory_mib") if on_gpu else None
    others = {"tokSPrefill": _mean(prefill, "prefill_tok_s"), "ttftMs": _mean(test, "ttft_ms")}
    if not (others := _without_unknowns(others | {"peakVramGb": _gib(peak)})):
        if params.workload != "decode":
            raise BadInputError(f"LocalMaxxing needs a prefill speed, and test {number} has none.")
        # The site requires a second figure. Without a prompt, the total rate is the decode rate.
        others = {"tokSTotal": _mean(test, "decode_tok_s")}
    has_own_watts = on_gpu and len(result.environment.hardware.gpus) == 1
    watts = _mean(test, "power_w") if has_own_watts else None
    is_built_here = test.kind == "llama.cpp" and test.build and test.build.pinned
    backend = result.environment.stack.backend if is_built_here else None
    notes = f"Measured by benchlock {result.benchlock_version}, run {result.run_id}"
    fields = _localmaxxing_model(test, hf_id) | {
        "hardware": _localmaxxing_hardware(test),
        "engineName": test.kind,
        "engineVersion": engine_versions(result).get(params.engine),
        "backend": backend if on_gpu else "cpu",
        "promptTokens": prefill and prefill.cell.params.prompt_tokens,
        "outputTokens": round(_mean_count(test, "output_tokens") or 0) or None,
        "prefillTokens": params.depth or None,
        "contextLength": params.context,
        "batchSize": 1,
        "tokSOut": _mean(test, "decode_tok_s"),
        **others,
        "gpuPowerWatts": watts and [watts],
        "engineFlags": _localmaxxing_flags(test),
        "notes": "; ".join(filter(None, (notes, prebuilt_remark(result, [test.cell])))),
    }
    if len(tests) > 1:
        text = "A submission holds one test. This is #%d, %s. --test chooses among %s."
        log.info(text, number, describe(params), ", ".join(map(str, tests)))
    return json.dumps(_without_unknowns(fields), indent=1) + "\n"


def _llmfit_result(test: RunCell) -> dict[str, Any]:
    speed = test.cell.metrics["decode_tok_s"]
    samples = [sample for sample in test.cell.samples if not sample.warmup and not sample.error]
    weights = test.run.models.get(test.cell.params.model)
    served = test.conditions.reported("model") if test.is_external else None
    name = served or test.file_name or (weights.name if weights else test.cell.params.model)
    if weights and weights.conversion and weights.shape:
        name += f"-{weights.shape.quant}"
    total_ns = statistics.fmean(sample.end_ns - sample.start_ns for sample in samples)
    return {
        "model": PurePosixPath(name).name if name.endswith(".gguf") else name,
        "provider": _PROVIDERS[str(test.kind)],
        "numRuns": len(samples),
        "avgTps": round(speed.mean, 2),
        "minTps": round(speed.min or 0, 2),
        "maxTps": round(speed.max or 0, 2),
        "avgTtftMs": _mean(test, "ttft_ms"),
        "avgTotalMs": round(total_ns / MILLISECOND, 2),
        "avgOutputTokens": _mean_count(test, "output_tokens"),
    }


def llmfit(result: Result, number: int | None = None) -> str:
    """Return a file for llmfit's community data, which has no field for depth or speculation."""
    tests = [
        test
        for test in _submittable_tests(result, "llmfit", number).values()
        if not test.cell.params.depth and not speculates(test.cell.params)
        if _mean_count(test, "output_tokens")
    ]
    if not tests:
        raise BadInputError("llmfit takes plain decoding at depth 0, and this has no such test.")
    first = tests[0]
    on_gpu = first.cell.params.device == "gpu"
    gpus = result.environment.hardware.gpus if on_gpu else []
    hardware = _machine_fields(first) | {"cpuCores": result.environment.host.threads}
    if missing := [key for key, value in hardware.items() if not value]:
        raise BadInputError(f"llmfit needs {', '.join(missing)}, which this run does not record.")
    hardware |= {
        "hardwareName": " + ".join(dict.fromkeys(gpu.name for gpu in gpus)) or None,
        "vramGb": _gib(sum(gpu.usable_mib or 0 for gpu in gpus)),
        "gpuCount": len(gpus),
        "unifiedMemory": hardware["hwClass"] == "UNIFIED",
    }
    same_device = [test for test in tests if test.cell.params.device == first.cell.params.device]
    if len(listed := same_device[:_MOST_RESULTS]) < len(tests):
        log.warning("llmfit takes one device and up to 100 tests. Export the others with --test.")
    data = {
        "schemaVersion": 1,
        "submittedAtUnix": int(result.created_at.timestamp()),
        "tool": {"name": "benchlock", "version": result.benchlock_version},
        "hardware": hardware,
        "results": list(map(_llmfit_result, listed)),
    }
    return json.dumps(data, indent=1) + "\n"


def _setting_text(value: object) -> str:
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def _scoreboard_row(run_cell: RunCell) -> dict[str, str]:
    cell = run_cell.cell
    look = run_cell.look
    params = run_cell.known
    metric = cell.metrics[f"{params.workload}_tok_s"]
    reported = cell.launches[0].evidence.report if cell.launches else {}
    attention = run_cell.conditions.reported("flash_attention")
    layers = layer_count(params)
    return {
        "model": str(reported.get("model_type") or (look.name if look else params.model)),
        "size": look.size if look else "",
        "params": look.parameters if look else "",
        "backend": cell.imported.backend if cell.imported else str(reported.get("backends", "")),
        "ngl": "" if layers is None else str(99 if layers == ALL_LAYERS else layers),
        "threads": str(params.threads or ""),
        **{name: _setting_text(getattr(params, key)) for name, key in _SETTING_COLUMNS.items()},
        "fa": _setting_text(params.flash_attention if attention is None else attention),
        "args": " ".join(params.args),
        "test": short_name(params),
        "t/s": " ± ".join(f"{n:.2f}" for n in (metric.mean, metric.stdev) if n is not None),
    }


def _caveats(run_cells: list[RunCell]) -> str:
    """List what a scoreboard's reader would otherwise assume wrongly, such as unknown settings."""
    checks = (check for run_cell in run_cells for check in run_cell.cell.checks)
    caveats = {
        "Not from llama.cpp": {e.cell.params.engine for e in run_cells if e.kind != "llama.cpp"},
        "Unknown": {key for run_cell in run_cells for key in run_cell.conditions.unknown},
        "Checks that warn": {check.name for check in checks if check.outcome == "warn"},
    }
    return "".join(
        f" {what}: {', '.join(sorted(names))}." for what, names in caveats.items() if names
    )


def _engine_blocks(run_cells: list[RunCell]) -> list[str]:
    """Return the table of one engine's cells, and the line that names its build."""
    rows = list(map(_scoreboard_row, run_cells))
    hidden = [name for name, usual in _USUAL_VALUES.items() if all(r[name] == usual for r in rows)]
    is_on_gpu = all(run_cell.cell.params.device == "gpu" for run_cell in run_cells)
    if is_on_gpu and len({row["threads"] for row in rows}) == 1:
        hidden.append("threads")
    rows = [row | dict.fromkeys(hidden, "") for row in rows]
    table = Table.of(rows, rows[0].keys() - {"model", "backend", "args"})
    first = run_cells[0]
    known = engine_versions(first.run).get(first.cell.params.engine)
    version = first.conditions.reported("version") or known
    if remark := prebuilt_remark(first.run, (run_cell.cell for run_cell in run_cells)):
        # The commit that a prebuilt binary prints is not llama.cpp's.
        version = f"{known}, {remark}"
    return ["\n".join(markdown_table(table)), f"build: {escape_markdown(version or 'unknown')}"]


def scoreboard(result: Result) -> str:
    """Return a run's prefill and decode tests as llama-bench's Markdown table."""
    run_cells = [
        RunCell(result, cell)
        for cell in result.cells
        if cell.status == "ok" and cell.params.workload in ("prefill", "decode")
    ]
    if not run_cells:
        raise BadInputError(
            "A scoreboard lists valid prefill and decode tests, and this run has none. "
            "Use --format md."
        )
    blocks = [f"Device 0: {escape_markdown(machine(result))},"]
    for engine in dict.fromkeys(run_cell.cell.params.engine for run_cell in run_cells):
        blocks += _engine_blocks([c for c in run_cells if c.cell.params.engine == engine])
    source = "Imported and unverified" if result.origin == "imported" else "Measured by benchlock"
    source += f"; {left_out_text(result)}" if result.left_out else ""
    legend = f"{source}. ± is the standard deviation of all repeats."
    return "\n\n".join([*blocks, f"{legend}{escape_markdown(_caveats(run_cells))}\n"])
