"""Run one launch of the PyTorch engine: `python -m torch_worker JOB.json`."""

import gc
import json
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers

from . import loading
from .device import Device, is_out_of_memory, open_device
from .job import Job, LacksError, tell
from .workloads import Generation, Training, greedy

_SHORTEST_TOKENS = 16
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def _workload(job: Job, device: Device, model: Any) -> Training | Generation:
    return (Training if job.trains else Generation)(job, device, model)


def _measure(job: Job, device: Device, model: Any) -> None:
    work = _workload(job, device, model)
    measured_ns = 0
    for index in range(job.warmup + job.repeats):
        sample = work.repeat(index)
        tell(sample=sample)
        if index >= job.warmup:
            measured_ns += sample["end_ns"] - sample["start_ns"]
    tell(peak_bytes=device.peak_bytes())
    if 0 < job.hold_s * 1e9 <= measured_ns:
        tell(holds=work.holds())


def _smaller_jobs(job: Job) -> Iterator[Job]:
    """Yield ever smaller versions of the job, beginning with the least change."""
    while job.batch_size > 1:
        yield (job := replace(job, batch_size=job.batch_size // 2))
    if job.trains and not job.checkpointing:
        yield (job := replace(job, checkpointing=True))
    while job.length >= 2 * _SHORTEST_TOKENS:
        yield (job := replace(job, length=job.length // 2))


def _fits(job: Job, device: Device, model: Any, whole: bool) -> bool:
    """Return whether the job fits in memory, by running all of it or only a short trial."""
    model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    try:
        if whole:
            _measure(job, device, model)
        else:
            work = _workload(job, device, model)
            # Training takes two steps, since the first one creates the optimizer's state.
            for index in range(1 + job.trains):
                work.repeat(index)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        print(error, file=sys.stderr, flush=True)
        return False
    return True


def _memory_advice(job: Job, device: Device, model: Any) -> str:
    fitting = next(
        (trial for trial in _smaller_jobs(job) if _fits(trial, device, model, False)), None
    )
    if not fitting:
        return "no smaller batch or length fits; take a smaller model, dtype or optimizer"
    length = "sequence_length" if job.trains else "prompt_tokens"
    differs = {
        f"batch_size = {fitting.batch_size}": fitting.batch_size != job.batch_size,
        "gradient_checkpointing = true": fitting.checkpointing != job.checkpointing,
        f"{length} = {fitting.length}": fitting.length != job.length,
    }
    changes = [change for change, is_new in differs.items() if is_new]
    return f"it was tried with {' and '.join(changes)}, and that fits"


def _attention_kernel(job: Job, device: Device, model: Any) -> str | None:
    """Profile a short step to learn which attention kernel sdpa chose, as it does not say."""
    short = replace(job, batch_size=1, length=min(job.length, _SHORTEST_TOKENS), output_tokens=1)
    work = _workload(replace(short, optimizer="sgd"), device, model)
    with torch.autograd.profiler.profile() as profile:
        work.repeat(0)
    names = " ".join(event.name for event in profile.function_events)
    kernel = re.search(r"_scaled_dot_product_(?:attention_)?(flash|efficient|cudnn|math)", names)
    return kernel[1] if kernel else None


def _probe(job: Job, model: Any, text: str, tokens: int) -> dict[str, Any]:
    if not any(Path(job.model, name).exists() for name in _TOKENIZER_FILES):
        return {"error": "the model has no tokenizer"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, trust_remote_code=False)
    prompt = torch.tensor([tokenizer(text)["input_ids"]], device=model.device)
    answer = [token for [token] in islice(greedy(model, prompt), tokens)]
    return {"texts": [tokenizer.decode(answer)]}


def run(requested: Job) -> None:
    versions = {"transformers": transformers.__version__, "cuda": torch.version.cuda}
    tell(version=torch.__version__, report=versions | {"hip": torch.version.hip})
    device = open_device(requested)
    job = loading.choose_kernels(requested, device.architecture)
    job = loading.check_on_meta_device(job, is_auto=requested.attention == "auto")
    model = loading.load_model(job, device)
    if not _fits(job, device, model, whole=True):
        # Report this first, since the search for a size that fits may itself be killed.
        print("out of memory", file=sys.stderr, flush=True)
        tell(out_of_memory=_memory_advice(job, device, model))
        return
    if job.attention == "sdpa":
        model.zero_grad()
        gc.collect()
        tell(attention_kernel=_attention_kernel(job, device, model))
    if job.probe and not job.trains and not job.config_only:
        tell(probe=_probe(job, model, *job.probe))


if __name__ == "__main__":
    try:
        run(Job(**json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))))
    except LacksError as lack:
        tell(lacks=str(lack))
    except Exception as failure:  # noqa: BLE001
        traceback.print_exc()
        if is_out_of_memory(failure):
            tell(out_of_memory="the weights do not fit; take a smaller model or dtype")
        else:
            tell(error=f"{type(failure).__name__}: {str(failure).strip()}".splitlines()[0][:300])
