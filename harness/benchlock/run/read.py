"""The read step: turn what the user named into a manifest, and check it."""

import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchlock.base import shipped
from benchlock.base.errors import BadInputError, MissingRequirementError, nearest
from benchlock.base.files import read_toml
from benchlock.base.spelling import fixed_word
from benchlock.base.validation import parse
from benchlock.manifest import quants
from benchlock.manifest.document import Document
from benchlock.manifest.fleet import Served
from benchlock.manifest.manifest import SCHEMA, Manifest
from benchlock.manifest.overrides import Change, ModelTables, parse_setting
from benchlock.manifest.params import applies
from benchlock.manifest.workloads import LIMITS
from benchlock.models import ollama_tags
from benchlock.recipes.catalog import card_name, catalog, image_spelled, suggestion
from benchlock.records.folder import RunFolder
from benchlock.run import earlier, model_words, servers
from benchlock.run.engines import urls_of
from benchlock.run.request import Request

log = logging.getLogger(__name__)
# Messages name this where they would name a manifest's file. Paths start in the current folder.
_COMMAND_LINE = Path("The command line")
# An answer that begins within two seconds and then brings ten tokens a second outruns a reader.
_READING_PACE = {"max_ttft_ms": 2000, "max_itl_ms": 100}
_CAPACITY_SLOTS = 16
# A run is signed for others to reproduce, so it adds launches until it can claim this tolerance.
_SIGNED_TOLERANCE_PERCENT = 5
# The settings that `tune` finds must leave room for a conversation, and not only for the test.
_TUNED_CONTEXT = 4096
_WHAT_ELSE = (
    "You can name GGUF files, a folder of them, hf:OWNER/NAME:QUANT, an Ollama NAME:TAG, a "
    "server's URL, an earlier run's folder, a manifest's file, or a built-in manifest:"
)


@dataclass
class _Named:
    """The words that say what to measure, sorted by what they are."""

    documents: list[Document] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)


def read(request: Request) -> Document:
    """Return the manifest that the request names or implies, with its models and its options."""
    named = _classify(request.what)
    words = [*named.models, *request.models]
    if named.documents[1:]:
        paths = " and ".join(str(document.path) for document in named.documents)
        raise BadInputError(f"{paths} cannot run in one command. Run each, then `compare` them.")
    if not (named.documents or named.urls or words):
        raise BadInputError(f"Name what to measure. {_WHAT_ELSE}{_built_in_list()}")
    document = next(iter(named.documents), None)
    if named.urls and request.engines:
        raise BadInputError(
            f"--engine cannot change the server at {named.urls[0]}. Drop it, or else name a model "
            f"and pass each engine as an option: --engine {named.urls[0]} --engine SOURCE."
        )
    if named.urls:
        served = _ask_servers(request, named.urls, words, document)
        document = replace(document or _manifest_for_servers(request, served), servers=served)
    else:
        models = model_words.models_named(words, prefer_ggufs=not document)
        document = replace(document or _manifest_for_models(request, models), models=models)
    if request.quality:
        document = _with_quality(document)
    document = replace(document, changes=_changes(request, document))
    return replace(document, sides=_sides(document)) if request.command == "ab" else document


def _classify(words: Sequence[str]) -> _Named:
    named = _Named()
    for word in words:
        path = model_words.expand_home(word)
        if model_words.is_hub_name(word):
            named.models.append(word)
        elif servers.is_url(word):
            named.urls.append(servers.plain_url(word))
        elif _built_in(word) and not path.is_file():
            named.documents.append(open_manifest(word))
        elif run := earlier.run_at(path):
            named.documents.append(_document_of_run(run))
        elif path.is_dir() or model_words.is_weights_file(path) or model_words.is_pattern(path):
            named.models.append(word)
        elif path.exists() or path.suffix.lower() == ".toml" or word.startswith(("/", ".", "~")):
            named.documents.append(open_manifest(word))
        elif ":" in word or ollama_tags.is_pulled(word):
            named.models.append(word)
        else:
            raise _unknown_word(word)
    return named


def _document_of_run(run: RunFolder) -> Document:
    path, data = earlier.manifest_of(run)
    sides = {
        name: _validated_document(path, side) for name, side in earlier.sides_of(run, data).items()
    }
    return replace(_validated_document(path, data), sides=sides)


def _ask_servers(
    request: Request, urls: Sequence[str], wanted: Sequence[str], document: Document | None
) -> list[Served]:
    variables = servers.key_variables(request.key_variables, urls)
    keys = {url: {"api_key_env": variables[url]} if url in variables else {} for url in urls}
    answering = [servers.recognize(url, keys[url], bool(wanted)) for url in urls]
    models = document.manifest.models.values() if document else ()
    usual = [name for model in models for name in model.names]
    return servers.choose_models(answering, wanted, usual, may_generate=not request.dry_run)


def _manifest_for_models(request: Request, models: ModelTables) -> Document:
    """Return a manifest that runs the models on llama.cpp, or on Ollama if all are its tags."""
    is_ollama = all("ollama" in table for table in models.values()) and not request.quality
    kind = "ollama" if is_ollama else "llama.cpp"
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
    engines = {kind.removesuffix(".cpp"): {"kind": kind, "source": "auto"}}
    return _document(request, models, engines, benchmark)


def _manifest_for_servers(request: Request, servers: Sequence[Served]) -> Document:
    """Return a manifest that puts the servers under load."""
    models = {name: {"served_as": name} for server in servers for name in server.models}
    engines = {server.name: server.engine for server in servers}
    return _document(request, models, engines, _under_load(request))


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


def _document(
    request: Request, models: ModelTables, engines: dict[str, Any], benchmark: dict[str, Any]
) -> Document:
    data: dict[str, Any] = {
        "schema": SCHEMA,
        "name": _title(models),
        "models": models,
        "engines": engines,
        "benchmarks": [benchmark],
    }
    if request.command == "run" and request.key:
        data["tolerance_percent"] = _SIGNED_TOLERANCE_PERCENT
    return Document(_COMMAND_LINE, parse(Manifest, data, _COMMAND_LINE))


def _title(models: Collection[str]) -> str:
    """Return the name of a made manifest: the model's, or the start that several names share."""
    name = os.path.commonprefix(list(models))  # noqa: RUF071
    if len(models) > 1:
        name = re.sub(r"[-_. ]?[^-_. ]*$", "", name) or f"{len(models)}-models"
    # A run must not pass for one of a built-in manifest because a file has the same name.
    return f"{name}-model" if name in _built_in_paths() else name


def _with_quality(document: Document) -> Document:
    data = document.manifest.as_written()
    if not document.manifest.keys_set_for("quality"):
        data["benchmarks"].append({"workload": "quality"})
    document = replace(document, manifest=parse(Manifest, data, "--quality"))
    manifest = document.variant([])
    if document.servers or all(quants.reference_of(manifest, m) == m for m in manifest.models):
        raise BadInputError(
            "--quality compares the quants of one model with its most precise file. Name two or "
            "more GGUF files whose names differ only in the quant, or hf:OWNER/NAME:QUANT."
        )
    return document


def _changes(request: Request, document: Document) -> Mapping[str, Sequence[Change]]:
    """Return the changes to the manifest that each option asks for."""
    changes: dict[str, list[Change]] = {
        f"--{key.replace('_', '-')}": [((key,), list(values))]
        for key, values in request.axes.items()
    }
    if request.key_variables and not document.servers:
        engines = document.variant([], request.settings).engines
        urls = {name: engine.url for name, engine in engines.items() if engine.url}
        variables = servers.key_variables(
            request.key_variables, [*urls.values(), *urls_of(request)]
        )
        changes["--api-key-env"] = [
            (("engines", name, "api_key_env"), variables[url])
            for name, url in urls.items()
            if url in variables
        ]
    return changes


def _sides(document: Document) -> dict[str, Document]:
    """Return a document for each of the two models or servers that are named, if there are two."""
    if not document.models and not document.servers:
        sides = document.sides.items()
        return {name: replace(side, changes=document.changes) for name, side in sides}
    if len(document.models) == 2:
        models = document.models.items()
        return {name: replace(document, models={"model": table}) for name, table in models}
    pairs = [(server, name) for server in document.servers for name in server.models]
    if len(pairs) != 2:
        return {}
    needs_chat = any(server.needs_chat for server in document.servers)
    by_title = {}
    for server, name in pairs:
        alone = Served("server", server.engine, {"model": server.models[name]}, needs_chat)
        title = f"{name} on {server.name}" if document.servers[1:] else name
        by_title[title] = replace(document, servers=[alone])
    return by_title


def _built_in_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped.MANIFESTS.glob("*.toml"))}


def _built_in(name: str) -> Path | None:
    paths = _built_in_paths()
    return paths.get(fixed_word(name, paths))


def _built_in_list() -> str:
    paths = _built_in_paths()
    width = max(map(len, paths))
    descriptions = {name: read_toml(path).get("description", "") for name, path in paths.items()}
    return "".join(f"\n  {name:{width}}  {text}" for name, text in descriptions.items())


def _unknown_word(word: str) -> BadInputError:
    missing = f'No file, folder or built-in manifest is named "{word}".'
    if word.isdecimal():
        return BadInputError(f"{missing} Join the numbers of a list with commas: --depth 0,{word}.")
    if "/" in word:
        return BadInputError(f"{missing} Check the path. For Hugging Face, write hf:{word}.")
    if (hint := nearest(word, _built_in_paths())).endswith("?"):
        return BadInputError(f"{missing} {hint}")
    return BadInputError(f"{missing} {_WHAT_ELSE}{_built_in_list()}")


def open_manifest(name: str) -> Document:
    """Return the manifest in the file `name`, or the built-in manifest of that name."""
    path = model_words.expand_home(name)
    if not path.is_file() and not path.suffix and "/" not in name:
        if not (built_in := _built_in(name)):
            hint = nearest(name, _built_in_paths())
            raise BadInputError(f'No file or built-in manifest is named "{name}". {hint}')
        path = built_in
    return _validated_document(path, read_toml(path))


def _validated_document(path: Path, data: dict[str, Any]) -> Document:
    if isinstance(data.get("schema"), int) and data["schema"] > SCHEMA:
        raise MissingRequirementError(
            f"{path}: schema {data['schema']} needs a later benchlock. Upgrade it."
        )
    manifest = _with_files_listed(parse(Manifest, data, path), path)
    manifest = earlier.with_server_names(manifest)
    names = {table: card_name(table) or image_spelled(table) for table in manifest.hardware}
    document = Document(path, manifest, names)
    # A mistake in an override shows now, and not only on the card or host that it is for.
    for hardware in manifest.hardware:
        if not card_name(hardware) and not catalog().recipe_of(names[hardware]):
            hint = suggestion(hardware, catalog().images)
            raise BadInputError(f'{path}, hardware: unknown card or image "{hardware}". {hint}')
        document.variant([hardware])
    for host in manifest.hosts:
        document.variant([], host=host)
    return document


def _with_files_listed(manifest: Manifest, path: Path) -> Manifest:
    """Return the manifest with a model for each file, where a `path` is a pattern."""
    data = manifest.as_written()
    names = {}
    for name, source in manifest.models.items():
        pattern = path.parent / model_words.expand_home(source.path or "")
        if "*" in (source.path or "") and model_words.is_pattern(pattern):
            table = data["models"].pop(name)
            files = model_words.models_named([str(pattern)])
            names[name] = [new if new not in data["models"] else f"{name}-{new}" for new in files]
            for new_name, file in zip(names[name], files.values(), strict=True):
                data["models"][new_name] = table | file
    if not names:
        return manifest
    quants.rename_in_benchmarks(data, names)
    return parse(Manifest, data, path)
