"""The adapter for apr and realizar. They run as servers, since `run` would time the loading too."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchlock.base.files import without_escapes
from benchlock.engines import ggml_log, openai
from benchlock.engines.adapter import Adapter, Generator, Prompt, Task
from benchlock.engines.client.events import natural
from benchlock.engines.client.transcript import Chunk, Transcript
from benchlock.manifest.engine import Engine
from benchlock.manifest.model_source import ModelSource
from benchlock.manifest.params import Params
from benchlock.records.weights import Shape


def _lacks_openai_routes(params: Params) -> bool:
    return (params.format, params.device) == ("apr", "cpu")


def refusal(params: Params, engine: Engine, source: ModelSource) -> str | None:
    if engine.kind == "realizar" and params.gpu_layers not in (0, "all"):
        return "realizar puts all layers on the GPU or none"
    if engine.kind == "realizar" and params.chat and _lacks_openai_routes(params):
        return "on the CPU, realizar cannot chat with an APR file"
    return openai.refusal(params, engine, source)


def _arguments(task: Task) -> list[str]:
    params = task.params
    is_realizar = task.engine.kind == "realizar"
    layers = "--gpu" if is_realizar else "--gpu-layers"
    words = ["serve", "--model" if is_realizar else "run", "{model}"]
    words += ["--host", "127.0.0.1", "--port", "{port}"]
    for flag, value in task.settings.items():
        if flag.startswith("-") and flag != layers:
            words += [flag, str(value)]
    if params.device != "gpu":
        return words if is_realizar else [*words, "--no-gpu"]
    words += [layers] if is_realizar else [layers, str(params.gpu_layers)]
    return [*words, "--batch"] if (params.slots or 1) > 1 else words


class _Server(openai.OpenAi):
    def unlisted_name(self) -> str:
        return Path(self.task.model()).stem if self.task.weights else self.task.model()

    def read(self, at_ns: int, event: dict[str, Any], transcript: Transcript) -> None:
        super().read(at_ns, event, transcript)
        # Some of apr's loaders answer a completion in a form of their own.
        if "tokens_generated" in event:
            transcript.add(Chunk(at_ns, str(event.get("text", ""))), is_last=True)
            transcript.set(output_tokens=natural(event["tokens_generated"]))

    def after(self, prompt: str) -> None:
        health = self.endpoint.ask("/health")
        self.task.note(report=health, version=health.get("version") and str(health["version"]))


class _Realizar(_Server):
    """The realizar server. It is not streamed, since its stream drops counts and white space."""

    def route(self, chat: bool) -> str:
        needs_own_route = not chat and _lacks_openai_routes(self.task.params)
        return "/generate" if needs_own_route else super().route(chat)

    def body(self, prompt: Prompt, tokens: int | None, chat: bool) -> dict[str, Any]:
        return super().body(prompt, tokens, chat) | {"stream": False, "strategy": "greedy"}

    def read(self, at_ns: int, event: dict[str, Any], transcript: Transcript) -> None:
        if tokens := natural(event.get("num_generated")):
            transcript.set(prompt_tokens=natural(len(event["token_ids"]) - tokens) or None)
            event = {"text": event["text"], "tokens_generated": tokens}
        super().read(at_ns, event, transcript)


@contextmanager
def generator(task: Task) -> Iterator[Generator]:
    kind = _Realizar if task.engine.kind == "realizar" else _Server
    if task.engine.url:
        yield openai.external(task, kind)
        return
    task.set_variables(task.settings)
    command = [str(task.program(task.engine.kind)), *_arguments(task)]
    with openai.started(task, command, "/health", kind) as server:
        yield server
    log = without_escapes("\n".join(task.log))
    if layers := ggml_log.last_match(r"gpu-layers: .*resolved=(\d+) total=(\d+)", log):
        task.note(gpu_layers=int(layers[1]), layers=int(layers[2]))


def _cannot_load(program: str, shape: Shape) -> str | None:
    if shape.has_unk is False and (program == "realizar" or not shape.has_all_bytes):
        return f"{program} refuses this model, whose vocabulary has no <unk>"
    return None


ADAPTER = Adapter(refusal, generator, cannot_load=_cannot_load)
