"""Running one launch: a fresh engine process for one cell, with the sensors recording."""

import itertools
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from benchlock.base.errors import LaunchError
from benchlock.engines.adapter import Adapter, Task, adapter_of, inherited_settings
from benchlock.engines.llama_cpp import llama_flags, llama_server
from benchlock.manifest.params import CONTEXT_STEP, context_for, sends_tasks
from benchlock.manifest.workloads import WORKLOADS
from benchlock.measure.engine_output import WITHHELD_LOG, collect, snapshot, without_engine_text
from benchlock.measure.prompts import Setup
from benchlock.records.folder import RunFolder
from benchlock.records.plan import HarnessRequest, PlannedCell, Step
from benchlock.records.reasons import Code, CodedError
from benchlock.records.samples import Entry, Evidence, Probe
from benchlock.telemetry.sampler import Source, sampling

# llama-bench allocates only the context that it fills. A suggested server command gets this much.
USABLE_CONTEXT = 4096
# After an error, a launch says this often that it is still running.
REMINDER_S = 30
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
    previous: Entry | None,
    show: Callable[[str], None],
    prompt_words: int | None,
) -> tuple[Entry, str]:
    """Run one launch, and return its entry for the journal and its log.

    `number` is the launch's position in the journal, `previous` is the last launch of the same
    external server, and `show` prints a line for the user. `prompt_words` is the prompt's length,
    if that need not be fitted to the tokenizer again.
    """
    params = cell.params
    name = f"{number:06}-{cell.id}"
    redact = request.redactor.prose
    started_at = datetime.now(UTC)
    failure: dict[str, Any] = {}
    with (
        tempfile.TemporaryDirectory(prefix="benchlock-") as scratch,
        _first_error_shown(lambda text: show(redact(text)), params.timeout_s) as warn,
    ):
        task = _make_task(request, cell, step.launch, repeats, Path(scratch))
        task.answered_before = bool(previous and previous.error_code != Code.SERVER_ABSENT)
        task.prompt_words = prompt_words
        task.warn = warn
        task.say = cache(show)
        if previous and previous.error_code in (Code.SERVER_ERROR, Code.TIMEOUT):
            warn("trying the server again after its error")
        adapter = adapter_of(task.engine.kind)
        times_itself = task.engine.times_itself(params.workload)
        was_prompted = times_itself
        watched = {task.artifacts: ["**/*"], task.site.cwd or task.scratch: task.engine.collect}
        before = {folder: snapshot(folder, globs) for folder, globs in watched.items()}
        # This machine's sensors say nothing of a server that may be elsewhere.
        elsewhere = params.device == "server" or task.engine.external == "remote"
        # In an A/B, nothing may come between the two launches of a pair.
        settle = bool(task.gpus) and not _ends_a_pair(request, step)
        with sampling([] if elsewhere else sources, task.clock, settle) as traces:
            relevant = (s for s in sources if (s.blank.sensor != "rapl") == bool(task.gpus))
            task.has_sensor = any(s.has_answered and not s.blank.shared for s in relevant)
            try:
                if times_itself:
                    adapter.benches[params.workload](task)
                else:
                    assert adapter.generator
                    driver = import_module(f"benchlock.measure.{_driver_name(task)}")
                    with adapter.generator(task) as generator:
                        if previous and previous.error and previous.evidence.hung:
                            earlier = CodedError(previous.error, http_status=previous.http_status)
                            generator.raise_if_hung(earlier)
                        was_prompted = True
                        driver.measure(task, generator, f"{request.plan.salt}/{number}")
            except LaunchError as error:
                failure = CodedError.of(error).fields | {"error": redact(str(error))}
        into = request.folder / "artifacts" / name
        kept = [
            str(copy.relative_to(request.folder))
            for folder, globs in watched.items()
            for copy in collect(folder, globs, before[folder], into, request.redactor)
        ]
        # An A/B probes during its warm-up, so that nothing runs between the launches of a pair.
        is_due = step.warmup if request.plan.ab_plan else step.launch == params.launches - 1
        if is_due and not failure:
            if times_itself and adapter.generator:
                _note_server_args(task)
                if params.probe:
                    _probe_with_server(task)
            if params.probe and request.plan.ab_plan and not task.engine.external:
                _note_scores(task, adapter, redact)
    task.note(setup_errors=list(map(redact, task.evidence.setup_errors)))
    entry = Entry(
        cell=cell.id,
        launch=step.launch,
        started_at=started_at,
        evidence=task.evidence,
        log=f"logs/{name}.log",
        artifacts=kept,
        samples=[
            sample.model_copy(update={"error": redact(sample.error)}) if sample.error else sample
            for sample in task.samples
        ],
        traces=traces,
        **failure,
    )
    if was_prompted and params.prompt and request.texts[params.prompt].is_private:
        return without_engine_text(entry), WITHHELD_LOG
    # With CUDA graphs, llama.cpp's verbose log repeats one line for every token.
    return entry, redact("".join(f"{line}\n" for line, _ in itertools.groupby(task.log)))


def _driver_name(task: Task) -> str:
    """Return the name of the module in this package that sends the cell's requests."""
    if task.params.depth and task.engine.capabilities.interface == "server":
        return "depth"
    return "tasks" if sends_tasks(task.params) else WORKLOADS[task.params.workload].driver


@contextmanager
def _first_error_shown(
    show: Callable[[str], None], timeout_s: float
) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a launch's first error, and from then on breaks any silence."""
    ended = threading.Event()

    def remind() -> None:
        while not ended.wait(REMINDER_S):
            show(f"still running after that error; a request may take timeout_s = {timeout_s:g}")

    reminder = threading.Thread(target=remind, daemon=True)

    def warn(error: str) -> None:
        if reminder.ident is None:
            show(error)
            reminder.start()

    try:
        yield warn
    finally:
        ended.set()


def _ends_a_pair(request: HarnessRequest, step: Step) -> bool:
    pairings = request.plan.ab_plan.pairings if request.plan.ab_plan and not step.warmup else []
    return any(pairing.order(step.launch)[1] == step.cell for pairing in pairings)


def _make_task(
    request: HarnessRequest, cell: PlannedCell, index: int, repeats: int, scratch: Path
) -> Task:
    params = cell.params
    origin = time.monotonic_ns()
    site = request.engines[params.engine]
    engine = site.engine
    on_gpu = params.device == "gpu"
    settings = inherited_settings() | (request.gpu_env if on_gpu else NO_GPU)
    task = Task(
        params=params,
        launch=index,
        repeats=repeats,
        site=site,
        source=request.models[params.model],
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
    original = request.plan.original
    task.written_answers = bool(original and cell.id in original.written_answers)
    if params.prompt:
        prompt = request.texts[params.prompt]
        every_task = prompt.every_task if params.workload == "serve" and not params.task else []
        task.texts = prompt.conversations or every_task or prompt.texts(params.task)
    task.artifacts.mkdir()
    task.note_unset()
    if not engine.external:
        task.note(env=settings | engine.env)
    # The user's program may keep its downloads and compiled kernels there.
    if engine.command and "HOME" in os.environ:
        task.env["HOME"] = os.environ["HOME"]
    task.env |= site.secrets
    task.env |= dict(zip(engine.env, task.filled(list(engine.env.values())), strict=True))
    return task


def _side_task(task: Task) -> Task:
    """Return a task for an unmeasured program, with the flash attention that the launch had."""
    ran = task.evidence.flash_attention
    params = task.params if ran is None else task.params.model_copy(update={"flash_attention": ran})
    return replace(task, params=params, log=[], evidence=Evidence())


def _note_scores(task: Task, adapter: Adapter, redact: Callable[[str], str]) -> None:
    scores = adapter.scores(_side_task(task))
    task.note(scores=[s.model_copy(update={"error": s.error and redact(s.error)}) for s in scores])


def _as_server(task: Task, context: int, slots: int) -> Task:
    """Return a task that gives the settings of a llama.cpp benchmark to the same build's server."""
    trial = _side_task(task)
    usage = llama_flags.usage(task, llama_server.PROGRAM)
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
    with suppress(LaunchError):  # A user's build may have no server.
        trial = _as_server(task, context, slots)
        llama_server.note_args(trial)
        task.note(server_args=trial.evidence.server_args)


def _probe_with_server(task: Task) -> None:
    """Run the probe on the same build's server, since llama.cpp's benchmarks make no text."""
    trial = _side_task(task)
    try:
        trial = _as_server(task, CONTEXT_STEP, 1)
        with llama_server.generator(trial) as generator:
            Setup(trial, generator).probe(chat=False)
    except LaunchError as failure:
        trial.note(probe=Probe(error=str(failure)))
    task.note(probe=trial.evidence.probe, cpu_features=trial.evidence.cpu_features)
