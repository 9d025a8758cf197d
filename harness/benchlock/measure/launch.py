"""One launch: a fresh engine process for one cell, with the sensors running."""

import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path

from benchlock.base.errors import LaunchError
from benchlock.engines.adapter import Adapter, Task, inherited_settings
from benchlock.engines.llama_cpp import llama_flags, llama_server
from benchlock.engines.registry import ADAPTERS
from benchlock.manifest.params import CONTEXT_STEP, context_for, sends_tasks
from benchlock.manifest.prompts.conversation import Chat
from benchlock.manifest.workloads import WORKLOADS
from benchlock.measure import artifacts, privacy
from benchlock.measure.setup import Setup
from benchlock.records.folder import RunFolder
from benchlock.records.plan import HarnessRequest, PlannedCell, Step
from benchlock.records.samples import Entry, Evidence, Probe
from benchlock.telemetry.sampler import Source, sampling

# llama-bench takes just the context that it fills, which would be too little to serve with.
USABLE_CONTEXT = 4096
NO_GPU = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "GGML_VK_VISIBLE_DEVICES": "",
    "OLLAMA_VULKAN": "0",
}


def launch(
    request: HarnessRequest,
    cell: PlannedCell,
    step: Step,
    repeats: int,
    number: int,
    sources: list[Source],
    answered_before: bool,
) -> tuple[Entry, str]:
    """The launch's entry for the journal, and its log. `number` is its place in the journal."""
    name, prose = f"{number:06}-{cell.id}", request.redactor.prose
    started_at, error = datetime.now(UTC), None
    with tempfile.TemporaryDirectory(prefix="benchlock-") as scratch:
        task = _task(request, cell, step.launch, repeats, Path(scratch))
        task.answered_before = answered_before
        params, adapter = task.params, ADAPTERS[task.engine.kind]
        bench = task.engine.times_itself(params.workload)
        watched = {task.artifacts: ["**/*"], task.site.cwd or task.scratch: task.engine.collect}
        before = {folder: artifacts.snapshot(folder, each) for folder, each in watched.items()}
        # This machine's sensors say nothing of a server that may be elsewhere.
        elsewhere = params.device == "server" or task.engine.outside == "remote"
        # In an A/B, nothing may come between the two launches of a pair.
        settle = bool(task.gpus) and not _ends_a_pair(request, step)
        with sampling([] if elsewhere else sources, task.clock, settle) as traces:
            own = (each for each in sources if (each.blank.sensor != "rapl") == bool(task.gpus))
            task.has_sensor = any(each.has_answered and not each.blank.shared for each in own)
            try:
                if bench:
                    adapter.benches[params.workload](task)
                else:
                    assert adapter.generator
                    salt = f"{request.plan.salt}/{number}"
                    text = params.prompt and task.texts[0]
                    module = "tasks" if sends_tasks(params) else WORKLOADS[params.workload].driver
                    driver = import_module(f"benchlock.measure.{module}")
                    with adapter.generator(task) as generator:
                        driver.measure(task, generator, salt, text)
            except LaunchError as failure:
                error = prose(str(failure))
        into = request.folder / "artifacts" / name
        kept = [
            str(copy.relative_to(request.folder))
            for folder, patterns in watched.items()
            for copy in artifacts.collect(folder, patterns, before[folder], into, request.redactor)
        ]
        # Nor may the probe.
        is_due = step.warmup if request.plan.ab_plan else step.launch == params.launches - 1
        if bench and adapter.generator and is_due and not error:
            _note_server_args(task)
        if params.probe and is_due and not error:
            if bench and adapter.generator:
                _probe_bench(task)
            if request.plan.ab_plan and not task.engine.outside:
                _score(task, adapter, prose)
    if params.prompt in request.private:
        error = _without_quotes(task, error)
    task.note(setup_errors=list(map(prose, task.evidence.setup_errors)))
    entry = Entry(
        cell=cell.id,
        launch=step.launch,
        started_at=started_at,
        error=error,
        evidence=task.evidence,
        log=f"logs/{name}.log",
        artifacts=kept,
        samples=[
            sample.model_copy(update={"error": prose(sample.error)}) if sample.error else sample
            for sample in task.samples
        ],
        traces=traces,
    )
    # With CUDA graphs, llama.cpp's verbose log repeats one line for every token.
    return entry, prose("".join(f"{line}\n" for line, _ in itertools.groupby(task.log)))


def _without_quotes(task: Task, error: str | None) -> str | None:
    """Changes the task's log and errors. Returns the launch's own error."""
    errors = [error, *task.evidence.setup_errors, *(each.error for each in task.samples)]
    texts: Iterable[str] = task.texts
    if task.params.workload == "conversation":
        texts = (text for each in task.texts for text in Chat.loads(each).texts())
    found = privacy.quoting([*task.log, *filter(None, errors)], texts)

    def clean(text: str) -> str:
        start = re.match(r"(HTTP \d+: )?", text)
        return f"{start[0] if start else ''}{privacy.LEFT_OUT}" if text in found else text

    task.log = list(map(clean, task.log))
    task.note(setup_errors=list(map(clean, task.evidence.setup_errors)))
    task.samples = [
        each.model_copy(update={"error": clean(each.error)}) if each.error else each
        for each in task.samples
    ]
    return error and clean(error)


def _ends_a_pair(request: HarnessRequest, step: Step) -> bool:
    pairings = request.plan.ab_plan.pairings if request.plan.ab_plan and not step.warmup else []
    return any(each.order(step.launch)[1] == step.cell for each in pairings)


def _task(
    request: HarnessRequest, cell: PlannedCell, index: int, repeats: int, scratch: Path
) -> Task:
    params, origin = cell.params, time.monotonic_ns()
    site, source = request.engines[params.engine], request.models[params.model]
    engine, on_gpu = site.engine, params.device == "gpu"
    settings = inherited_settings() | (request.gpu_env if on_gpu else NO_GPU)
    task = Task(
        params=params,
        launch=index,
        repeats=repeats,
        site=site,
        source=source,
        weights=request.plan.models[params.model] if cell.given_weights else None,
        files=request.files,
        env=settings,
        scratch=scratch,
        artifacts=scratch / "artifacts",
        clock=lambda: time.monotonic_ns() - origin,
        gpus=request.plan.environment.hardware.gpus if on_gpu else (),
        models=request.plan.models,
        logits=RunFolder(request.folder).logits,
    )
    if name := params.prompt:
        kinds = request.tasks.get(name, {})
        every = [text for each in kinds.values() for text in each if params.workload == "serve"]
        own = request.conversations.get(name) or kinds.get(params.task or "") or every
        task.texts = own or [request.prompts[name]]
    task.artifacts.mkdir()
    task.note_unset()
    if not engine.outside:
        task.note(env=settings | engine.env)
    # The user's program may keep its downloads and compiled kernels there.
    if engine.command and "HOME" in os.environ:
        task.env["HOME"] = os.environ["HOME"]
    task.env |= site.secrets
    task.env |= dict(zip(engine.env, task.filled(list(engine.env.values())), strict=True))
    return task


def _trial(task: Task) -> Task:
    """For another program, which is to use the kernels that were measured."""
    ran = task.evidence.flash_attention
    params = task.params if ran is None else task.params.model_copy(update={"flash_attention": ran})
    return replace(task, params=params, log=[], evidence=Evidence())


def _score(task: Task, adapter: Adapter, prose: Callable[[str], str]) -> None:
    scores = adapter.scores(_trial(task))
    task.note(scores=[s.model_copy(update={"error": s.error and prose(s.error)}) for s in scores])


def _as_server(task: Task, context: int, slots: int) -> Task:
    """With the settings of one of llama.cpp's benchmarks, for the same build's server."""
    trial, usage = _trial(task), llama_flags.usage(task, llama_server.PROGRAM)
    settings = {"context": context, "slots": slots}
    args = llama_flags.known_to(usage, task.params.args)
    return replace(trial, params=trial.params.model_copy(update=settings | {"args": args}))


def _note_server_args(task: Task) -> None:
    params = task.params
    if not WORKLOADS[params.workload].is_timed:
        return
    tokens = (params.depth or 0) + (params.prompt_tokens or 0), params.output_tokens or 0
    slots = params.batch_size or 1
    context = max(context_for(*tokens), USABLE_CONTEXT // slots // CONTEXT_STEP * CONTEXT_STEP)
    with suppress(LaunchError):  # a user's build may have no server
        trial = _as_server(task, context, slots)
        llama_server.note_args(trial)
        task.note(server_args=trial.evidence.server_args)


def _probe_bench(task: Task) -> None:
    """llama.cpp's benchmarks make no text, so the same build's server does, with their settings."""
    trial = _trial(task)
    try:
        trial = _as_server(task, CONTEXT_STEP, 1)
        with llama_server.generator(trial) as generator:
            Setup(trial, generator).probe(chat=False)
    except LaunchError as failure:
        trial.note(probe=Probe(error=str(failure)))
    task.note(probe=trial.evidence.probe, cpu_features=trial.evidence.cpu_features)
