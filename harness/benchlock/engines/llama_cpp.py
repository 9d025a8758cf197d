"""llama.cpp's own benchmarks: llama-bench and llama-batched-bench."""

import json
import re
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

from benchlock.engines import ggml_log, process
from benchlock.engines.adapter import Adapter, Task, environment
from benchlock.spec.errors import LaunchError
from benchlock.spec.params import Params
from benchlock.spec.samples import Sample
from benchlock.spec.units import SECOND

ALL_LAYERS = 999
LOGICAL_BATCH = 2048
# llama.cpp refuses more sequences than this.
MAX_SEQUENCES = 256
# Given twice, these would add tests or make the cell's parameters untrue.
OWN_FLAGS = {
    "model": "-m --model -hf -hfr --hf-repo -hff --hf-file",
    "prompt_tokens": "-p --n-prompt -pg -npp -pps",
    "output_tokens": "-n --n-gen -ntg -tgs",
    "depth": "-d --n-depth",
    "batch_size": "-npl",
    "repeats": "-r --repetitions",
    "threads": "-t --threads",
    "gpu_layers": "-ngl --n-gpu-layers --gpu-layers",
    "flash_attention": "-fa --flash-attn",
    "ubatch": "-ub --ubatch-size",
    "cache_type_k": "-ctk --cache-type-k",
    "cache_type_v": "-ctv --cache-type-v",
}


def refusal(params: Params, _files: int) -> str | None:
    for key, flags in OWN_FLAGS.items():
        if clash := set(flags.split()) & set(params.args):
            return f'args holds {min(clash)}, which benchlock sets; use the key "{key}"'
    if params.flash_attention is False and (params.cache_type_v or "f")[0] in "qi":
        return "a quantized V cache needs flash attention"
    if (params.batch_size or 1) > MAX_SEQUENCES:
        return f"llama.cpp decodes at most {MAX_SEQUENCES} sequences together"
    return None


@cache
def _usage(program: Path, env: tuple[tuple[str, str], ...]) -> str:
    """Flags change between builds, so each build is asked for its own."""
    try:
        done = subprocess.run(
            [program, "--help"],
            env=environment(program.parent, dict(env)),
            capture_output=True,
            check=False,
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(f"{program} cannot be started: {error}") from error
    return (done.stdout + done.stderr).decode(errors="replace")


def _link_model(task: Task) -> str:
    """A plain name for the weights: llama-bench reads a comma in a path as a list."""
    count = len(task.weights.files)
    names = [f"model-{part + 1:05}-of-{count:05}.gguf" for part in range(count)]
    for name, file in zip(names, task.weights.files, strict=True):
        (task.scratch / name).symlink_to(task.files[file.sha256])
    return names[0]


def _settings(task: Task, usage: str) -> list[str]:
    """Every setting is passed, since the defaults change between builds."""
    params = task.params
    words = {True: "on", False: "off", "auto": "auto", None: "auto"}
    if re.search(r"--flash-attn <0\|1>", usage):
        words = {True: "1", False: "0", "auto": "0", None: "0"}
    layers = ALL_LAYERS if params.gpu_layers == "all" else params.gpu_layers
    flags = {
        "-m": _link_model(task),
        "-t": params.threads,
        "-ngl": layers,
        "-fa": words[params.flash_attention],
        "-ub": params.ubatch,
        "-ctk": params.cache_type_k,
        "-ctv": params.cache_type_v,
    }
    if not {"-b", "--batch-size"} & set(params.args):
        flags["-b"] = max(LOGICAL_BATCH, params.ubatch or 0)
    if params.device == "cpu" and "--device" in usage:
        flags["-dev"] = "none"
    given = {"-lm", "--load-mode", "-mmp", "--mmap", "--no-mmap"} & set(params.args)
    if not given and "--load-mode" in usage:
        flags["--load-mode"] = "none" if task.avoid_mmap else "mmap"
    elif not given and "--mmap <0|1>" in usage:
        flags["--mmap"] = int(not task.avoid_mmap)
    return [str(word) for pair in flags.items() for word in pair]


def _run(
    task: Task, name: str, own: list[str], rows: int
) -> tuple[list[process.Line], list[process.Line]]:
    """The program's rows of JSON, and all its lines."""
    program = task.programs / name
    usage = _usage(program, tuple(task.env.items()))
    arguments = [*_settings(task, usage), *own, *task.params.args]
    task.note(command=[name, *arguments])
    try:
        lines = process.run(task, [str(program), *arguments])
    finally:
        task.note(**ggml_log.read("\n".join(task.log)))
    found = [line for line in lines if line.stdout and line.text.startswith("{")]
    if len(found) != rows:
        raise LaunchError(
            f"{name} printed {len(found)} results where {rows} were due; "
            "args may not list several values or change the output"
        )
    return found, lines


def _row(line: process.Line, *keys: str) -> dict[str, Any]:
    try:
        row: dict[str, Any] = json.loads(line.text)
    except ValueError as error:
        raise LaunchError(f"a result is not whole JSON: {line.text[:100]}") from error
    if missing := [key for key in keys if row.get(key) is None]:
        raise LaunchError(f"a result lacks {', '.join(missing)}")
    return row


def kernels(task: Task) -> list[Sample]:
    params = task.params
    total = params.warmup + task.repeats
    sizes = ["-p", params.prompt_tokens or 0, "-n", params.output_tokens or 0, "-d", params.depth]
    # The warm-ups are repeats of ours, so that they are on record. -v names the device in use.
    own = [*map(str, sizes), "-r", str(total), "--no-warmup", "-o", "jsonl", "--progress", "-v"]
    [result], lines = _run(task, "llama-bench", own, rows=1)
    row = _row(result, "samples_ns", "n_prompt", "n_gen")
    task.note(report=row, version=row.get("build_commit"))
    # llama-bench prints no start times, but it prints this line just as each clock starts.
    starts = [
        line.at_ns for line in lines if re.search(r": (prompt|generation) run \d+/", line.text)
    ]
    lengths = row["samples_ns"]
    if not len(starts) == len(lengths) == total or not all(isinstance(n, int) for n in lengths):
        raise LaunchError(f"llama-bench did not time each of its {total} repeats")
    samples = []
    for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        counts = {"prompt_tokens": row["n_prompt"], "prefill_ns": length}
        if params.workload == "decode":
            counts = {
                "output_tokens": row["n_gen"],
                "decode_tokens": row["n_gen"],
                "decode_ns": length,
            }
        samples.append(task.sample(index, start_ns=start, end_ns=start + length, **counts))
    return samples


def batch(task: Task) -> list[Sample]:
    params = task.params
    total, size = params.warmup + task.repeats, params.batch_size or 1
    context = size * ((params.prompt_tokens or 0) + (params.output_tokens or 0))
    sizes = ["-npp", params.prompt_tokens, "-ntg", params.output_tokens, "-c", context]
    own = [
        *map(str, sizes),
        "-npl",
        ",".join([str(size)] * total),
        "--output-format",
        "jsonl",
        "-v",
    ]
    results, _ = _run(task, "llama-batched-bench", own, rows=total)
    samples = []
    for index, line in enumerate(results):
        row = _row(line, "pp", "tg", "pl", "t_pp", "t_tg")
        task.note(report=row)
        decode_ns, made = round(row["t_tg"] * SECOND), row["tg"] * row["pl"]
        # A row is printed as its decoding ends. The measured window is that decoding alone.
        sample = task.sample(
            index,
            start_ns=line.at_ns - decode_ns,
            end_ns=line.at_ns,
            prompt_tokens=row["pp"] * row["pl"],
            prefill_ns=round(row["t_pp"] * SECOND),
            output_tokens=made,
            decode_tokens=made,
            decode_ns=decode_ns,
        )
        samples.append(sample)
    return samples


ADAPTER = Adapter(refusal, {"prefill": kernels, "decode": kernels, "batch": batch})
