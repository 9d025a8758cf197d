"""The adapter for llama.cpp, and its own benchmarks llama-bench and llama-batched-bench."""

import json
import math
import re
from typing import Any

from benchlock.base.errors import LaunchError
from benchlock.base.units import SECOND
from benchlock.engines import ggml_log, openai, process
from benchlock.engines.adapter import Adapter, Task
from benchlock.engines.llama_cpp import llama_flags, llama_quality, llama_server
from benchlock.engines.process import Line
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params

# llama.cpp refuses more sequences than this.
_MAX_SEQUENCES = 256
# llama-perplexity gives no totals for under 100 scored tokens, and scores half of each chunk.
_SHORTEST_CHUNK = 128
# llama-server leaves this much of a GPU free when it fits a model. llama-bench has to be told.
_FIT_MARGIN_MIB = 1024
# llama-bench prints no start times, but it prints this line just as each clock starts.
_REPEAT_STARTS = re.compile(r": (prompt|generation) run \d+/")


def refusal(params: Params, engine: Engine, source: ModelSource) -> str | None:
    if engine.url and params.workload == "quality":
        return "quality needs llama-perplexity, and this engine is a server"
    if engine.url:
        return openai.refusal(params, engine, source)
    if params.flash_attention is False and (params.cache_type_v or "f")[0] in "qi":
        return "a quantized V cache needs flash attention"
    if (params.slots or params.batch_size or 1) > _MAX_SEQUENCES:
        return f"llama.cpp decodes at most {_MAX_SEQUENCES} sequences together"
    if (params.ubatch or 0) > (params.logical_batch or math.inf):
        return f"a logical_batch of {params.logical_batch} would cut the ubatch of {params.ubatch}"
    if params.workload == "quality" and (params.context or 0) < _SHORTEST_CHUNK:
        return f"quality needs a context of {_SHORTEST_CHUNK} or more"
    return llama_flags.clash(params)


def _run(task: Task, name: str, words: list[str], rows: int) -> tuple[list[Line], list[Line]]:
    """Run a benchmark program, and return its rows of JSON and all its lines."""
    settings = llama_flags.settings(task, llama_flags.usage(task, name))
    command = [*llama_flags.program(task, name), *settings, *words, *task.params.args]
    task.note_command(command)
    try:
        lines = process.run(task, command).lines
    finally:
        task.note(**ggml_log.read("\n".join(task.log)))
    results = [line for line in lines if line.stdout and line.text.startswith("{")]
    if len(results) != rows:
        raise LaunchError(
            f"{name} printed {len(results)} results where {rows} were due; "
            "args may not list several values or change the output"
        )
    return results, lines


def _parse_row(line: Line, *keys: str) -> dict[str, Any]:
    try:
        row: dict[str, Any] = json.loads(line.text)
    except ValueError as error:
        raise LaunchError(
            f"llama.cpp printed a result that is not whole JSON: {line.text[:100]}"
        ) from error
    if missing := [key for key in keys if row.get(key) is None]:
        raise LaunchError(f"llama.cpp printed a result that lacks {', '.join(missing)}")
    return row


def _prefill_or_decode(task: Task) -> None:
    params = task.params
    total = params.warmup + task.repeats
    sizes = ["-p", params.prompt_tokens or 0, "-n", params.output_tokens or 0, "-d", params.depth]
    # Warm-ups run as ordinary repeats, so that they are recorded. -v names the device in use.
    words = [*map(str, sizes), "-r", str(total), "--no-warmup", "-o", "jsonl", "--progress", "-v"]
    if params.gpu_layers == "auto" and not {"-fitt", "--fit-target"} & set(params.args):
        words += ["--fit-target", str(_FIT_MARGIN_MIB)]
    [result], lines = _run(task, "llama-bench", words, rows=1)
    row = _parse_row(result, "samples_ns", "n_prompt", "n_gen")
    task.note(report=row, version=row.get("build_commit"))
    starts = [line.at_ns for line in lines if _REPEAT_STARTS.search(line.text)]
    lengths = row["samples_ns"]
    if not len(starts) == len(lengths) == total or not all(isinstance(n, int) for n in lengths):
        raise LaunchError(f"llama-bench did not time each of its {total} repeats")
    for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        counts = {"prompt_tokens": row["n_prompt"], "prefill_ns": length}
        if params.workload == "decode":
            tokens = row["n_gen"]
            counts = {"output_tokens": tokens, "decode_tokens": tokens, "decode_ns": length}
        task.add(index, start_ns=start, end_ns=start + length, **counts)


def _batch(task: Task) -> None:
    params = task.params
    total = params.warmup + task.repeats
    size = params.batch_size or 1
    context = size * ((params.prompt_tokens or 0) + (params.output_tokens or 0))
    sizes = ["-npp", params.prompt_tokens, "-ntg", params.output_tokens, "-c", context]
    repeats = ",".join([str(size)] * total)
    words = [*map(str, sizes), "-npl", repeats, "--output-format", "jsonl", "-v"]
    results, _ = _run(task, "llama-batched-bench", words, rows=total)
    for index, line in enumerate(results):
        row = _parse_row(line, "pp", "tg", "pl", "t_pp", "t_tg")
        task.note(report=row)
        decode_ns = round(row["t_tg"] * SECOND)
        tokens = row["tg"] * row["pl"]
        # A row is printed as its decoding ends. The measured window is that decoding alone.
        task.add(
            index,
            start_ns=line.at_ns - decode_ns,
            end_ns=line.at_ns,
            prompt_tokens=row["pp"] * row["pl"],
            prefill_ns=round(row["t_pp"] * SECOND),
            output_tokens=tokens,
            decode_tokens=tokens,
            decode_ns=decode_ns,
        )


ADAPTER = Adapter(
    refusal,
    llama_server.generator,
    benches={
        "prefill": _prefill_or_decode,
        "decode": _prefill_or_decode,
        "batch": _batch,
        "quality": llama_quality.measure,
    },
    scores=llama_quality.scores,
)
