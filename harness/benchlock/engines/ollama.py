"""Ollama."""

import hashlib
import json
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from benchlock.engines import ggml_log, process, stream
from benchlock.engines.adapter import Adapter, Server, Task
from benchlock.engines.ollama_server import MODEL, WEIGHTS, OllamaServer, serving
from benchlock.spec.errors import LaunchError
from benchlock.spec.params import Params

CACHE_TYPES = ("f16", "q8_0", "q4_0")
ALL_LAYERS = 999
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def refusal(params: Params, files: int) -> str | None:
    if files > 1:
        return "Ollama cannot load a split GGUF; merge it with llama-gguf-split"
    if params.args:
        return "Ollama takes no args; set its variables in the engine's env"
    if params.cache_type_k != params.cache_type_v or params.cache_type_k not in CACHE_TYPES:
        return f"Ollama has one type for both caches, of {', '.join(CACHE_TYPES)}"
    if params.cache_type_k != "f16" and params.flash_attention is not True:
        return "Ollama quantizes its cache only with flash_attention = true"
    return None


@dataclass
class _Ollama:
    task: Task
    server: OllamaServer
    load_ns: int | None = None

    def _body(self, **more: Any) -> dict[str, Any]:
        params = self.task.params
        options: dict[str, Any] = {
            "num_ctx": params.context,
            "num_batch": params.ubatch,
            "num_thread": params.threads,
            # Left to itself, Ollama spills layers to the CPU and says nothing.
            "num_gpu": ALL_LAYERS if params.gpu_layers == "all" else params.gpu_layers,
            "temperature": 0,
            "repeat_penalty": 1,
            "stop": [],
        }
        return {
            "model": MODEL,
            "keep_alive": -1,
            **more,
            "options": options | more.get("options", {}),
        }

    def generate(self, prompt: str, output_tokens: int) -> dict[str, Any]:
        body = self._body(
            prompt=prompt,
            raw=True,
            think=False,
            truncate=False,
            shift=False,
            options={"num_predict": output_tokens},
        )
        task = self.task
        sent, lines = stream.post(
            self.server.url + "/api/generate", body, task.params.timeout_s, task.clock
        )
        sample, load_ns = read_stream(lines)
        if self.load_ns is not None:
            sample["fixed_tokens"] = int(task.weights.shape.adds_bos)
        else:
            self.load_ns = load_ns
            task.note(report=next(iter(self.server.call("/api/ps").get("models") or []), {}))
        return {"start_ns": sent, **sample}

    def unload(self) -> None:
        self.server.call("/api/generate", {"model": MODEL, "keep_alive": 0})
        deadline = time.monotonic() + self.task.params.timeout_s
        while self.server.call("/api/ps").get("models"):
            if time.monotonic() > deadline:
                raise LaunchError("Ollama did not unload the model")
            time.sleep(0.02)
        self.load_ns = None


def read_stream(lines: list[tuple[int, bytes]]) -> tuple[dict[str, Any], int | None]:
    """The fields of a sample, and the load time."""
    texts = []
    for at_ns, line in lines:
        try:
            event = json.loads(line)
        except ValueError as error:
            raise LaunchError(f"Ollama sent a line that is not JSON: {line[:100]!r}") from error
        if "error" in event:
            raise process.failure(f"Ollama failed: {event['error']}", [])
        if event.get("response") or event.get("thinking"):
            texts.append(at_ns)
        if event.get("done"):
            made = event.get("eval_count")
            return {
                "end_ns": at_ns,
                "first_token_ns": texts[0] if texts else None,
                "last_token_ns": texts[-1] if texts else None,
                "chunks": len(texts),
                "prompt_tokens": event.get("prompt_eval_count"),
                "cached_tokens": event.get("prompt_eval_cached_count"),
                "prefill_ns": event.get("prompt_eval_duration"),
                "output_tokens": made,
                # eval_duration starts once the first token is made.
                "decode_tokens": made - 1 if made else None,
                "decode_ns": event.get("eval_duration"),
                "finish_reason": event.get("done_reason"),
            }, event.get("load_duration")
    raise LaunchError(f"Ollama's stream was cut after {len(texts)} chunks")


def read_log(log: str) -> dict[str, Any]:
    """Ollama's own runner does not print llama.cpp's lines about devices and buffers."""
    facts: dict[str, Any] = {}
    found = re.findall(r'"inference compute" .*library=(\w+) .*description=("[^"]*"|\S+)', log)
    facts["devices"] = [name.strip('"') for library, name in found if library != "cpu"]
    weights = re.findall(r'"model weights" device=(\S+) size="([\d.]+) (\w+)"', log)
    if sizes := {device: float(size) * UNITS.get(unit, 0) for device, size, unit in weights}:
        facts["gpu_weight_bytes"] = int(sum(size for on, size in sizes.items() if on != "CPU"))
    if asked := ggml_log.last(r"FlashAttention:(Enabled|Disabled)", log):
        facts["flash_attention"] = asked[1] == "Enabled"
    return facts | ggml_log.read(log)


def _install(task: Task, server: OllamaServer) -> None:
    """Ollama's `create` sets the times of a blob that it finds, and these may be the user's."""
    weights = task.weights
    server.link(
        {file.sha256: task.files[file.sha256] for file in weights.files + weights.companions}
    )
    manifest = server.manifest(MODEL)
    manifest.parent.mkdir(parents=True)
    if theirs := next((file for file in weights.companions if file.name == "manifest"), None):
        shutil.copyfile(task.files[theirs.sha256], manifest)
        return
    config = json.dumps(
        {"model_format": "gguf", "model_family": weights.shape.architecture}
    ).encode()
    config_sha256 = hashlib.sha256(config).hexdigest()
    server.blob(config_sha256).write_bytes(config)
    content = {
        "schemaVersion": 2,
        "config": {"digest": f"sha256:{config_sha256}", "size": len(config)},
        "layers": [
            {
                "mediaType": WEIGHTS,
                "digest": f"sha256:{weights.sha256}",
                "size": weights.files[0].size,
            }
        ],
    }
    manifest.write_text(json.dumps(content), encoding="utf-8")


@contextmanager
def server(task: Task) -> Iterator[Server]:
    params = task.params
    env = {"OLLAMA_NUM_PARALLEL": "1", "OLLAMA_KV_CACHE_TYPE": str(params.cache_type_k)}
    if isinstance(params.flash_attention, bool):
        env["OLLAMA_FLASH_ATTENTION"] = str(int(params.flash_attention))
    env = task.env | env
    task.note(command=["ollama", "serve"], env=env)
    try:
        with serving(task.programs / "ollama", task.scratch, env, params.timeout_s) as running:
            task.note(version=running.call("/api/version").get("version"))
            _install(task, running)
            yield _Ollama(task, running)
    finally:
        log = (task.scratch / "log").read_text(encoding="utf-8", errors="replace")
        task.log += log.splitlines()
        task.note(**read_log(log))


ADAPTER = Adapter(refusal, server=server)
