"""The llama-server command or the Ollama Modelfile that serves a model with a cell's settings."""

import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path

from benchlock.analysis.compare.run_cell import RunCell
from benchlock.manifest.params import context_for, longest_request, spelled

Locate = Callable[[str], Path | None]
"""A function that returns the path of the weights with a hash, if they are on this machine."""
# This is Ollama's own default. A test's context is often too small for one real question.
USABLE_CONTEXT = 4096


def nowhere(_sha256: str) -> None:
    """Locate no weights, so that text which is to be shared holds no path of this machine."""


def value_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def usable_context(run_cell: RunCell) -> int:
    """Return the context of one sequence: the user's own choice, or else enough for real use."""
    params = run_cell.cell.params
    context = params.context or 0
    is_stated = any(table.get("context") for table in run_cell.run.manifest.get("benchmarks", ()))
    is_chosen = is_stated and context > context_for(*longest_request(params))
    return context if is_chosen else max(context, USABLE_CONTEXT)


def _shell_word(word: str) -> str:
    """Quote a word for a shell, so that a path under `~` still names the home folder.

    A path is quoted part by part, because a run stores the home folder as `~`, and a shell expands
    that only outside quotes and at the start of a word.
    """
    if not re.search(r"(^|[=:])~?/", word):
        return shlex.quote(word)
    # The split leaves plain text at the even places, and a slash or a home folder at the odd ones.
    parts = re.split(r"(^~/|(?<=[=:])~/|/)", word)
    parts[::2] = [part and shlex.quote(part) for part in parts[::2]]
    quoted = "".join('"$HOME"/' if part == "~/" else part for part in parts)
    return re.sub(r'^"\$HOME"', "~", quoted)


def _shell_line(words: Iterable[str]) -> str:
    return " ".join(map(_shell_word, words))


def _weights_path(run_cell: RunCell, model: str | None, locate: Locate) -> str:
    weights = run_cell.run.models[str(model)]
    return str(locate(weights.sha256) or f"./{weights.files[0].name}")


def _env_words(run_cell: RunCell, **more: str) -> list[str]:
    variables = more | run_cell.manifest_table("engine").get("env", {})
    return ["env", *(f"{name}={value}" for name, value in variables.items())] if variables else []


def _llama_server(run_cell: RunCell, locate: Locate) -> list[str]:
    params = run_cell.cell.params
    if not (words := list(run_cell.conditions.reported("server_args") or ())):
        return []
    for flag, model in (("-m", params.model), ("-md", params.draft_model)):
        if model in run_cell.run.models and flag in words[:-1]:
            words[words.index(flag) + 1] = _weights_path(run_cell, model, locate)
    if "-c" in words[:-1] and words[place := words.index("-c") + 1].isdecimal():
        # llama-server divides its context among its slots.
        slots = params.slots or params.batch_size or 1
        words[place] = str(max(int(words[place]), slots * usable_context(run_cell)))
    is_single = any(launch.evidence.command[:1] == ["llama"] for launch in run_cell.cell.launches)
    program = ["llama", "serve"] if is_single else ["llama-server"]
    return [_shell_line([*_env_words(run_cell), *program, *words])]


def _modelfile(run_cell: RunCell, locate: Locate) -> list[str]:
    params = run_cell.known
    if params.context:
        params = params.model_copy(update={"context": usable_context(run_cell)})
    source = run_cell.manifest_table("model")
    tag = source.get("served_as") or (not source.get("quant") and source.get("ollama"))
    settings = {name: value_text(value) for name, value in spelled(params, "ollama").items()}
    if any(map(run_cell.conditions.reported, ("own_draft_tokens", "draft_tokens"))):
        # A Modelfile would otherwise inherit its tag's speculation.
        settings["draft_num_predict"] = str(run_cell.conditions.reported("draft_tokens") or 0)
    lines = ["# Modelfile", f"FROM {tag or _weights_path(run_cell, params.model, locate)}"]
    lines += (f"PARAMETER {name} {value}" for name, value in settings.items() if name.islower())
    if variables := {n: value for n, value in settings.items() if n.isupper() and value != "auto"}:
        server = _shell_line([*_env_words(run_cell, **variables), "ollama", "serve"])
        lines.append(f"# on {server}")
    return lines


def lines_for(run_cell: RunCell, locate: Locate) -> list[str]:
    """Return the lines to paste, or none for an engine other than llama.cpp and Ollama."""
    if run_cell.kind == "ollama":
        return _modelfile(run_cell, locate)
    return _llama_server(run_cell, locate) if run_cell.kind == "llama.cpp" else []
