"""One launch: a fresh engine process for one cell, with the sensors running."""

import itertools
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from benchlock.engines.adapter import Task, inherited_settings
from benchlock.engines.registry import ADAPTERS
from benchlock.measure import generate
from benchlock.measure.prompts import Prompts
from benchlock.spec.errors import LaunchError
from benchlock.spec.plan import Order, PlannedCell
from benchlock.spec.samples import Entry, Sample
from benchlock.telemetry.sampler import Source, sampling

NO_GPU = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "GGML_VK_VISIBLE_DEVICES": "",
    "OLLAMA_VULKAN": "0",
}


def launch(
    order: Order, cell: PlannedCell, index: int, repeats: int, number: int, sources: list[Source]
) -> tuple[Entry, str]:
    """The launch's entry for the journal, and its log. `number` is its place in the journal."""
    params, environment = cell.params, order.plan.environment
    site = order.engines[params.engine]
    started_at, origin = datetime.now(UTC), time.monotonic_ns()
    samples, error = [], None
    with tempfile.TemporaryDirectory(prefix="benchlock-") as scratch:
        task = Task(
            params=params,
            launch=index,
            repeats=repeats,
            weights=order.plan.models[params.model],
            files=order.files,
            programs=site.programs,
            env=inherited_settings()
            | (order.gpu_env if params.device == "gpu" else NO_GPU)
            | site.env,
            scratch=Path(scratch),
            clock=lambda: time.monotonic_ns() - origin,
            # ROCm crawls when it pins mapped pages, and shared memory would hold them twice.
            avoid_mmap=params.device == "gpu"
            and any(g.integrated for g in environment.hardware.gpus),
        )
        task.note(env=task.env)
        with sampling(sources, task.clock) as traces:
            try:
                samples = _measure(task, site.kind, f"{order.plan.salt}/{number}")
            except LaunchError as failure:
                error = order.redactor.prose(str(failure))
    entry = Entry(
        cell=cell.id,
        launch=index,
        started_at=started_at,
        error=error,
        evidence=task.evidence,
        log=f"logs/{number:06}-{cell.id}.log",
        samples=samples,
        traces=traces,
    )
    # With CUDA graphs, llama.cpp's verbose log repeats one line for every token.
    log = "".join(f"{line}\n" for line, _ in itertools.groupby(task.log))
    return entry, order.redactor.prose(log)


def _measure(task: Task, kind: str, salt: str) -> list[Sample]:
    adapter = ADAPTERS[kind]
    if task.params.workload in adapter.benches or adapter.server is None:
        return adapter.benches[task.params.workload](task)
    with adapter.server(task) as server:
        return generate.measure(task, server, Prompts(salt))
