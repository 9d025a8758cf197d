"""A manifest file: its paths, and the changes that a run asks for."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchlock.base.errors import BadInputError
from benchlock.base.validation import parse
from benchlock.manifest import datasets, overrides, quants, withheld
from benchlock.manifest.fleet import Served, on_servers
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.params import Params
from benchlock.manifest.prompt import Prompt

_PROMPT_FILES = (("prompts", "file"), ("prompts", "dataset"))


@dataclass(frozen=True)
class Document:
    """A manifest together with the file that it came from, where its relative paths start."""

    path: Path
    manifest: Manifest
    cards: Mapping[str, str | None] = field(default_factory=dict)
    """The card or image that each `[hardware]` table means."""
    models: overrides.ModelTables = field(default_factory=dict)
    """The models of the command line, which take the place of the manifest's own."""
    servers: Sequence[Served] = ()
    """The servers of the command line, which take the place of its engines and its models."""
    changes: Mapping[str, Sequence[overrides.Change]] = field(default_factory=dict)
    """The changes that options such as `--depth` ask for, by the option's name."""
    sides: Mapping[str, "Document"] = field(default_factory=dict)
    """If an A/B names two models or two servers, the document of each one alone, by its name."""

    @property
    def lock_path(self) -> Path:
        return self.path.with_suffix(".lock")

    def resolve(self, text: str) -> Path:
        """Return the absolute form of a path that is written in the manifest."""
        return (self.path.parent / Path(text).expanduser()).absolute()

    def variant(
        self,
        hardware: Sequence[str],
        settings: Sequence[str] = (),
        host: str | None = None,
    ) -> Manifest:
        """Return the manifest as it is to run, with its prompts read.

        Later changes win: those for the hardware, those for the host, the command line's models
        or servers, its other options, and last `--set`.
        """
        data = self.manifest.as_written()
        tables = {key: data.pop(key, {}) for key in ("hardware", "hosts")}
        names = [
            ("hardware", written)
            for name in dict.fromkeys(hardware)
            for written in tables["hardware"]
            if name in (written, self.cards.get(written))
        ]
        for key, name in (*names, ("hosts", host)):
            if name in tables[key]:
                source = f"{self.path}, [{key}.{name}]"
                table_changes = overrides.flatten(tables[key][name])
                data = _validated(overrides.apply_changes(data, table_changes, source), source)
        if self.servers:
            data = _validated(on_servers(data, self.servers), "The server")
        elif self.models:
            data = _validated(overrides.with_models(data, self.models), "--model")
        for option, its_changes in self.changes.items():
            data = _validated(overrides.apply_changes(data, its_changes, f"{option}, as"), option)
        changes = [_with_absolute_path(*overrides.parse_setting(setting)) for setting in settings]
        data = overrides.apply_changes(data, changes, "--set")
        # A number of launches in --set is exact, so no tolerance may add to it.
        keys = {path[-1] for path, _ in changes}
        if "launches" in keys and "tolerance_percent" not in keys:
            data.pop("tolerance_percent", None)
        manifest = parse(Manifest, data, f"{self.path} with --set")
        for step in (quants.split_quant_lists, overrides.with_formats, quants.with_references):
            manifest = parse(Manifest, step(manifest), self.path)
        return parse(Manifest, self._with_prompt_texts(manifest), self.path)

    def _with_prompt_texts(self, manifest: Manifest) -> dict[str, Any]:
        """Return the manifest's data with the text of every prompt that it uses."""
        data = manifest.as_written()
        uses = [
            (name, workload)
            for benchmark in manifest.benchmarks
            for workload in benchmark.axes()["workload"]
            for name in benchmark.prompts_for(workload)
        ]
        for name, prompt in manifest.prompts.items():
            if prompt.is_private:
                is_chats = (name, "conversation") in uses
                data["prompts"][name] = self._read_prompt(name, prompt, is_chats)
        for name, _ in uses:
            if name not in data.setdefault("prompts", {}):
                data["prompts"][name] = datasets.shipped(name)
        return data

    def _read_prompt(self, name: str, prompt: Prompt, is_chats: bool) -> dict[str, Any]:
        path = self.resolve(str(prompt.file or prompt.dataset))
        content: dict[str, Any] = {}
        origin: dict[str, Any]
        if prompt.file:
            content["text"] = datasets.text_in(path)
            origin = {"file": path.name, "sha256": prompt.model_copy(update=content).set_sha256}
        elif is_chats:
            origin = {"dataset": path.name, "max_conversations": prompt.max_conversations}
            content["conversations"] = datasets.conversations_in(path, prompt.max_conversations)
        else:
            origin = {"dataset": path.name, "max_tasks": prompt.max_tasks}
            content["tasks"] = datasets.tasks_in(path, name, prompt.max_tasks)
        sha256 = prompt.model_copy(update=content).set_sha256
        if prompt.sha256 not in (None, sha256):
            raise BadInputError(
                f"{self.path}, prompts.{name}: the text taken from {path} has the "
                f"SHA-256 {sha256}, not {prompt.sha256}. Get the right file."
            )
        return content if prompt.publish else origin | content


def _validated(data: dict[str, Any], source: str) -> dict[str, Any]:
    return parse(Manifest, data, source).as_written()


def with_withheld_values(
    manifest: Manifest, cells: Mapping[str, Params], source: Path
) -> tuple[Manifest, Mapping[str, Params]]:
    """Return a stored manifest and its cells with their withheld values, asking for those needed.

    The folder of a model is not asked for, since weights can be found by their hash.
    """
    data = manifest.as_written()
    arguments = {name: params.args for name, params in cells.items() if params.args}
    if not withheld.MARK.search(json.dumps([data["engines"], data["models"], arguments])):
        return manifest, cells
    used = dict.fromkeys(params.engine for params in cells.values())
    engines = [(f"engines.{name}", data["engines"][name]) for name in used]
    withheld.ask_for([*engines, *(("args", args) for args in arguments.values())], source)
    filled_cells = {
        name: params.model_copy(update={"args": withheld.filled(params.args)})
        for name, params in cells.items()
    }
    return parse(Manifest, withheld.filled(data), source), filled_cells


def _with_absolute_path(path: tuple[str, ...], value: object) -> overrides.Change:
    """Resolve a path in `--set` from the current folder, and not from the manifest's."""
    is_path = (path[2:] or path) in (("path",), ("cwd",)) or path[::2] in _PROMPT_FILES
    if is_path and isinstance(value, str) and value:
        return path, str(Path(value).expanduser().absolute())
    return path, value
