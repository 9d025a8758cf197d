"""The manifest that is made for a command which names models or servers, and no manifest."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from benchlock.base import shipped
from benchlock.base.validation import parse
from benchlock.manifest.document import Document
from benchlock.manifest.fleet import Served
from benchlock.manifest.manifest import SCHEMA, Manifest
from benchlock.manifest.overrides import ModelTables, parse_setting
from benchlock.manifest.params import applies
from benchlock.manifest.workloads import LIMITS
from benchlock.run.request import Request

log = logging.getLogger(__name__)
# Messages name this where they would name a manifest's file. Paths start in the current folder.
_COMMAND_LINE = Path("The command line")
# An answer that begins within two seconds and then brings ten tokens a second outruns a reader.
_READING_PACE = {"max_ttft_ms": 2000, "max_itl_ms": 100}
_CAPACITY_SLOTS = 16
# The settings that `tune` finds must leave room for a conversation, and not only for the test.
_TUNED_CONTEXT = 4096


def for_models(request: Request, models: ModelTables) -> Document:
    """Return a manifest that runs the models on llama.cpp, or on Ollama if all are its tags."""
    is_ollama = all("ollama" in table for table in models.values()) and not request.quality
    name, kind = ("ollama", "ollama") if is_ollama else ("llama", "llama.cpp")
    keys = _keys_set_by(request)
    benchmark: dict[str, Any]
    if request.command == "capacity":
        benchmark = _under_load(request) | {"slots": _CAPACITY_SLOTS}
    elif any(applies(key, "serve") and not applies(key, "generate") for key in keys):
        benchmark = _under_load(request)
    elif request.command == "tune":
        benchmark = {"workload": "generate", "repeats": 2}
        if not keys & {"prompt_tokens", "output_tokens", "depth"}:
            benchmark["context"] = _TUNED_CONTEXT
    elif not all(applies(key, "prefill") or applies(key, "decode") for key in keys):
        benchmark = {"workload": "generate"}
    else:
        # These are llama-bench's own two tests, whose figures people already know.
        benchmark = {"workload": ["prefill", "decode"]}
    return _document(models, {name: {"kind": kind, "source": "auto"}}, benchmark)


def for_servers(request: Request, servers: Sequence[Served]) -> Document:
    """Return a manifest that puts the servers under load."""
    models = {name: {"served_as": name} for server in servers for name in server.models}
    engines = {server.name: server.engine for server in servers}
    return _document(models, engines, _under_load(request))


def _keys_set_by(request: Request) -> set[str]:
    """Return the benchmark's keys that the options set, which decide the workload."""
    paths = (parse_setting(setting)[0] for setting in request.settings)
    keys = {*request.axes, *(path[0] for path in paths)}
    return {key for key in keys if applies(key, "generate") or applies(key, "serve")}


def _under_load(request: Request) -> dict[str, Any]:
    if request.command != "capacity":
        return {"workload": "serve", "repeats": 2}
    if _keys_set_by(request).intersection(LIMITS):
        return {"workload": "serve"}
    log.info(
        "A request counts if its first token comes within %(max_ttft_ms)d ms, and the others "
        "within %(max_itl_ms)d ms of each other. --max-ttft-ms and --max-itl-ms set other limits.",
        _READING_PACE,
    )
    return {"workload": "serve"} | _READING_PACE


def _document(models: ModelTables, engines: dict[str, Any], benchmark: dict[str, Any]) -> Document:
    data = {
        "schema": SCHEMA,
        "name": _name(models),
        "models": models,
        "engines": engines,
        "benchmarks": [benchmark],
    }
    return Document(_COMMAND_LINE, parse(Manifest, data, _COMMAND_LINE))


def _name(models: Collection[str]) -> str:
    if len(models) > 1:
        return f"{len(models)}-models"
    [name] = models
    # A run must not pass for one of a built-in manifest because a file has the same name.
    is_taken = any(path.stem == name for path in shipped.MANIFESTS.glob("*.toml"))
    return f"{name}-model" if is_taken else name
