"""llama-server, either started with a cell's settings or as an external server."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchlock.engines import ggml_log, openai, service
from benchlock.engines.adapter import Generator, Task
from benchlock.engines.client.endpoint import Endpoint
from benchlock.engines.client.events import natural
from benchlock.engines.llama_cpp import llama_flags
from benchlock.engines.openai import OpenAi
from benchlock.manifest.params import layer_count

PROGRAM = "llama-server"
# These flags are passed to every build that knows them.
_WHERE_KNOWN = {
    # Fitting would change the settings that are being measured.
    "--fit": "off",
    # This cache would copy each finished prompt to system memory, within the next one's latency.
    "--cache-ram": "0",
    "--reasoning": "off",
}


def _command(task: Task, port: int) -> list[str]:
    params = task.params
    usage = llama_flags.usage(task, PROGRAM)
    flags = {"--host": "127.0.0.1", "--port": port}
    flags |= {
        flag: value
        for flag, value in _WHERE_KNOWN.items()
        if llama_flags.known_to(usage, [flag]) and flag not in params.args
    }
    if layer_count(params) is None:
        flags.pop("--fit", None)
    # With more conversations than slots, that cache keeps the ones that have no slot.
    if params.workload == "conversation" and (params.concurrency or 1) > (params.slots or 1):
        flags.pop("--cache-ram", None)
    # This is the lowest log level that says where the weights went.
    if "3: info" in usage:
        flags["-lv"] = 4
    words = [str(word) for pair in flags.items() for word in pair]
    settings = llama_flags.settings(task, usage)
    return [*llama_flags.program(task, PROGRAM), *settings, *words, *params.args]


def note_args(task: Task) -> None:
    """Record the arguments with which a user can serve the model with the cell's settings."""
    usage = llama_flags.usage(task, PROGRAM)
    is_fixed = "--fit" not in task.params.args and layer_count(task.params) is not None
    fixed = llama_flags.known_to(usage, ["--fit", "off"] if is_fixed else [])
    if task.params.chat and "--reasoning" not in task.params.args:
        fixed += llama_flags.known_to(usage, ["--reasoning", "off"])
    words = [*llama_flags.settings(task, usage), *fixed, *task.params.args]
    # Later builds listen on 9931 by default, and most clients expect the port of earlier ones.
    words += ["--port", "8080"]
    task.note(server_args=[word.replace(f"{task.scratch}/", "") for word in words])


def _described(server: OpenAi) -> OpenAi:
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
        yield _described(openai.external(task))
        return
    note_args(task)
    port = service.free_port()
    endpoint = Endpoint(f"http://127.0.0.1:{port}", task.params.timeout_s)
    try:
        with service.running(task, _command(task, port), endpoint, "/health") as running:
            yield _described(OpenAi(task, endpoint, "/v1", running))
    finally:
        task.note(**ggml_log.read("\n".join(task.log)))
