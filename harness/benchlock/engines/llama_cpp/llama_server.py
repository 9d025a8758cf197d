"""The adapter for llama-server, which is started with a cell's settings or is external."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from benchlock.engines import ggml_log, openai, service
from benchlock.engines.adapter import Generator, Task
from benchlock.engines.client.endpoint import Endpoint
from benchlock.engines.client.events import natural
from benchlock.engines.llama_cpp import llama_flags
from benchlock.engines.openai import OpenAi
from benchlock.manifest.params import layer_count

PROGRAM = "llama-server"


def _overrides(task: Task, usage: str) -> dict[str, str]:
    """Return the flags that turn off those features of this build that would distort a test."""
    params = task.params
    flags = {}
    # Fitting would change the settings that are being measured.
    if layer_count(params) is not None:
        flags["--fit"] = "off"
    # This cache copies each finished prompt to system memory, within the next one's latency. It is
    # needed only to keep the conversations that have no slot.
    if params.workload != "conversation" or (params.concurrency or 1) <= (params.slots or 1):
        flags["--cache-ram"] = "0"
    flags["--reasoning"] = "off"
    return {
        flag: value
        for flag, value in flags.items()
        if llama_flags.known_to(usage, [flag]) and flag not in params.args
    }


def _command(task: Task, port: int) -> list[str]:
    usage = llama_flags.usage(task, PROGRAM)
    words = [*llama_flags.settings(task, usage), "--host", "127.0.0.1", "--port", str(port)]
    words += chain(*_overrides(task, usage).items())
    # This is the lowest log level that says where the weights went.
    if "3: info" in usage:
        words += ["-lv", "4"]
    return [*llama_flags.program(task, PROGRAM), *words, *task.params.args]


def note_args(task: Task) -> None:
    """Record the arguments with which a user can serve the model with the cell's settings."""
    usage = llama_flags.usage(task, PROGRAM)
    words = llama_flags.settings(task, usage)
    for flag, value in _overrides(task, usage).items():
        if flag == "--fit" or (flag == "--reasoning" and task.params.chat):
            words += [flag, value]
    # Later builds listen on 9931 by default, and most clients expect the port of earlier ones.
    task.note(server_args=task.without_scratch([*words, *task.params.args, "--port", "8080"]))


def _note_properties(server: OpenAi) -> OpenAi:
    facts = server.endpoint.ask("/props")
    server.task.note(
        version=facts.get("build_info") and str(facts["build_info"]),
        slots=natural(facts.get("total_slots")),
        context=natural((facts.get("default_generation_settings") or {}).get("n_ctx")),
    )
    return server


@contextmanager
def generator(task: Task) -> Iterator[Generator]:
    if task.engine.url:
        yield _note_properties(openai.external(task))
        return
    note_args(task)
    port = service.free_port()
    endpoint = Endpoint(f"http://127.0.0.1:{port}", task.params.timeout_s)
    try:
        with service.running(task, _command(task, port), endpoint, "/health") as running:
            yield _note_properties(OpenAi(task, endpoint, "/v1", running))
    finally:
        task.note(**ggml_log.read("\n".join(task.log)))
