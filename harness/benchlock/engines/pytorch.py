"""The adapter for PyTorch with transformers, which runs torch_worker/ in the engine's Python."""

import json
import time
from pathlib import Path
from typing import Any

import psutil

from benchlock.analysis.checks import output_checks
from benchlock.analysis.metrics import energy
from benchlock.base.errors import LaunchError
from benchlock.base.units import MIB
from benchlock.engines import process, torch_worker
from benchlock.engines.adapter import Adapter, Task
from benchlock.engines.torch_worker.job import MARK, Job
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params
from benchlock.records import reasons
from benchlock.records.samples import Evidence

_WORKER = Path(torch_worker.__file__).parent


def refusal(params: Params, _engine: Engine, _source: ModelSource) -> str | None:
    if params.args:
        return "PyTorch takes no args; set its variables in the engine's env"
    if params.chat or params.prompt or params.shared_prefix_tokens or params.start == "cold":
        return "PyTorch gets random tokens, and has no chat, prompt, cache or cold start"
    if params.sequence_length == 1:
        return "a sequence of one token has nothing to predict"
    return None


def _job(task: Task) -> Job:
    params = task.params
    memory = (task.gpus[0].usable_mib or 0) * MIB if task.gpus else psutil.virtual_memory().total
    return Job(
        workload=params.workload,
        model=task.model(),
        config_only=task.source.config_only,
        on_gpu=params.device == "gpu",
        memory_bytes=memory,
        batch_size=params.batch_size or 1,
        length=params.sequence_length or params.prompt_tokens or 1,
        output_tokens=params.output_tokens or 0,
        checkpointing=bool(params.gradient_checkpointing),
        optimizer=str(params.optimizer),
        warmup=params.warmup,
        repeats=task.repeats,
        origin_ns=time.monotonic_ns() - task.clock(),
        hold_s=energy.MIN_MEASURED_S if task.has_sensor else 0,
        **task.settings,
        probe=(output_checks.COUNTING, output_checks.PROBE_TOKENS) if params.probe else None,
    )


def _command(task: Task) -> list[str]:
    # Only the worker goes on the path, and none of the packages beside benchlock.
    code = task.scratch / "code"
    file = task.scratch / "job.json"
    code.mkdir()
    (code / _WORKER.name).symlink_to(_WORKER)
    file.write_text(json.dumps(vars(_job(task))), encoding="utf-8")
    task.env |= {
        "PYTHONPATH": str(code),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # The default folder is named after the user, who may be unknown in a container.
        "TORCHINDUCTOR_CACHE_DIR": str(task.scratch / "inductor"),
    }
    return [str(task.program("python")), "-s", "-m", _WORKER.name, str(file)]


def _record_message(task: Task, message: dict[str, Any]) -> None:
    if sample := message.pop("sample", None):
        task.add(len(task.samples), **sample)
    advice = message.pop("out_of_memory", None)
    task.evidence = Evidence.model_validate(task.evidence.model_dump() | message)
    if advice:
        raise LaunchError(f"{reasons.OUT_OF_MEMORY}: {advice}")
    if reason := message.get("lacks") or message.get("error"):
        raise LaunchError(reason)


def _measure(task: Task) -> None:
    command = _command(task)
    task.note_command(command)
    try:
        process.run(task, command)
    finally:
        # Read the worker's messages even after a crash, to keep what it measured before.
        messages = [line.removeprefix(MARK) for line in task.log if line.startswith(MARK)]
        task.log[:] = [line for line in task.log if not line.startswith(MARK)]
        for line in messages:
            _record_message(task, json.loads(line))
    if len(task.samples) != task.params.warmup + task.repeats:
        raise LaunchError("PyTorch ended before its last repeat")


ADAPTER = Adapter(refusal, None, benches={"train": _measure, "generate": _measure})
