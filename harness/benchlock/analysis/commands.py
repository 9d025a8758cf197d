"""What to paste to run a cell's settings: a llama-server command, or an Ollama Modelfile."""

import shlex
from collections.abc import Callable
from pathlib import Path

from benchlock.analysis.compare.run_cell import RunCell
from benchlock.manifest.params import spelled

Locate = Callable[[str], Path | None]
"""Where the weights with this hash are."""


def nowhere(_sha256: str) -> None:
    """For what is shared, which holds no path of this machine."""


def _file(each: RunCell, model: str | None, locate: Locate) -> str:
    weights = each.run.models[str(model)]
    return str(locate(weights.sha256) or f"./{weights.files[0].name}")


def _llama_server(each: RunCell, locate: Locate) -> list[str]:
    params = each.cell.params
    evidence = next((e.evidence for e in each.cell.launches if e.evidence.server_args), None)
    if not evidence or not (words := list(evidence.server_args or ())):
        return []
    for flag, model in (("-m", params.model), ("-md", params.draft_model)):
        if model in each.run.models and flag in words[:-1]:
            words[words.index(flag) + 1] = _file(each, model, locate)
    return [shlex.join([*_variables(each), "llama-server", *words])]


def _variables(each: RunCell, **more: str) -> list[str]:
    own = each.run.manifest.get("engines", {}).get(each.cell.params.engine, {}).get("env", {})
    words = [f"{name}={value}" for name, value in (more | own).items()]
    return ["env", *words] if words else []


def value_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _modelfile(each: RunCell, locate: Locate) -> list[str]:
    params = each.known
    source = each.run.manifest.get("models", {}).get(params.model, {})
    start = source.get("served_as") or (not source.get("quant") and source.get("ollama"))
    settings = spelled(params, "ollama")
    lines = [
        "# Modelfile",
        f"FROM {start or _file(each, params.model, locate)}",
        *(
            f"PARAMETER {name} {value_text(value)}"
            for name, value in settings.items()
            if name.islower()
        ),
    ]
    variables = {n: value_text(v) for n, v in settings.items() if n.isupper() and v != "auto"}
    if variables:
        lines.append(f"# on {shlex.join([*_variables(each, **variables), 'ollama', 'serve'])}")
    return lines


def lines_for(each: RunCell, locate: Locate) -> list[str]:
    """None for the other engines, which the user starts."""
    if each.kind == "ollama":
        return _modelfile(each, locate)
    return _llama_server(each, locate) if each.kind == "llama.cpp" else []
