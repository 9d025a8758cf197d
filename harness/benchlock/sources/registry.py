"""The table of engine sources, and the three ways in which a run names one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchlock.base.errors import BadInputError
from benchlock.base.spelling import folded
from benchlock.builds import revisions
from benchlock.builds.programs import Programs
from benchlock.manifest.engine import Engine
from benchlock.manifest.engine_kinds import KINDS
from benchlock.recipes.stack import EngineBuild, EngineOrigin
from benchlock.records.plan import EngineSite
from benchlock.runtimes.runtime import Installed, ReadyStack, RuntimeSetup
from benchlock.sources import container, default, git, local, pinned, release
from benchlock.sources.source import Context, Source


@dataclass(frozen=True)
class ExternalServer(Source):
    """An external server. Nothing is installed, and each launch records what it says of itself."""

    word = "server"

    is_on_loopback: bool

    def describe(self) -> str:
        return f"an external server on {'this' if self.is_on_loopback else 'another'} machine"

    def adjust(self, setup: RuntimeSetup) -> RuntimeSetup:
        return replace(setup, uses_loopback=setup.uses_loopback or self.is_on_loopback)

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        build = EngineBuild(
            kind=engine.kind, version=None, pinned=False, binaries={}, outside=engine.external
        )
        return self._installed(EngineSite(engine=engine), build, repeatable=False)


# Each source has a spelling: a word, or a prefix and the name of what follows it.
SOURCES: dict[str, type[Source]] = {
    "auto": default.Default,
    "installed": local.OnPath,
    "llama.cpp@VERSION": release.LlamaRelease,
    "ollama@VERSION": release.OllamaRelease,
    "pinned": pinned.Pinned,
    "prebuilt": pinned.Prebuilt,
    "dir:PATH": local.LocalBuild,
    "git:URL#REF": git.GitRevision,
    "image:REF": container.ContainerImage,
}


def _split(text: str) -> tuple[str, str, str]:
    """Return the text's first word, the colon or at sign after it, and the rest."""
    word, separator, rest = [*re.split(r"([:@])", text, maxsplit=1), "", ""][:3]
    return folded(word), separator, rest


def _lookup(text: str) -> tuple[type[Source], str] | None:
    """Return the source that the text spells, and the argument that follows its prefix."""
    word, separator, argument = _split(text)
    if re.match(r"\.{0,2}/|~", text):
        return local.LocalBuild, text
    if word in KINDS and separator == "@" and folded(argument) in SOURCES:
        return SOURCES[folded(argument)], ""
    for spelling, source in SOURCES.items():
        if _split(spelling)[:2] == (word, separator) and not revisions.is_url(text):
            if separator and not argument:
                raise BadInputError(f'"{text}" is not complete. Write it as {spelling}.')
            return source, argument
    return None


def _unknown(text: str, where: str) -> BadInputError:
    return BadInputError(
        f'{where}: "{text}" is no source of engines, and no such file or folder exists. '
        f"Write one of: {', '.join(SOURCES)}."
    )


def from_spelling(text: str, context: Context) -> Source:
    """Return the source that a side of an A/B names. Text with no known prefix is a git name."""
    source, argument = _lookup(text) or (git.GitRevision, text)
    return source.resolve(argument, context)


def engine_table(text: str) -> tuple[str, dict[str, Any]]:
    """Return a short name for what `--engine` names, and its keys for a manifest's engine table."""
    text = text.strip()
    kinds = {folded(kind): kind for kind in KINDS if KINDS[kind].programs}
    word, separator, rest = _split(text)
    if word in kinds and not separator:
        return kinds[word], {"kind": kinds[word], "source": "auto"}
    if word in kinds and separator == "@" and folded(rest) in SOURCES:
        return text, {"kind": kinds[word], "source": folded(rest)}
    if revisions.is_url(text) and ("#" in text or not text.lower().startswith("http")):
        text = f"git:{text}"
    if not (known := _lookup(text)):
        if revisions.is_url(text):
            return "server", {"kind": "openai", "url": text}
        if not text or not Path(text).exists():
            raise _unknown(text, "--engine")
        known = local.LocalBuild, text
    source, argument = known
    # The name is stored with the run, so it leaves out hosts, accounts and folders.
    label = re.split(r"[/#]", text.rstrip("/#"))[-1]
    table = source.engine_table(text, argument)
    if label in ("bin", "build") and "path" in table and "kind" in table:
        label = _version_at(Path(table["path"]), table["kind"]) or label
    return label, table


def _version_at(path: Path, kind: str) -> str | None:
    """Return a build's version, which tells it from others where its folder's name does not."""
    programs = Programs.at(path.expanduser(), kind)
    return programs.version or programs.commit if programs and programs.is_compiled else None


def from_manifest(engine: Engine, context: Context) -> Source:
    """Return the source that an engine's table in the manifest implies."""
    if engine.external:
        return ExternalServer(is_on_loopback=engine.external == "loopback")
    if engine.path or (engine.command and not engine.source):
        return local.LocalBuild(context.document)
    where = f"{context.document.path}, source"
    if not (known := _lookup(engine.source or "pinned")):
        raise _unknown(str(engine.source), where)
    source, argument = known
    if source is local.LocalBuild:
        raise BadInputError(f'{where}: name your own build with the key "path" instead.')
    return source.resolve(argument, replace(context, folder=context.document.path.parent))


def from_bundle(
    origin: EngineOrigin, files: Mapping[str, str], kinds: Sequence[str], context: Context
) -> Source | None:
    """Return the source that a run stored, or None if its manifest already says all of it."""
    restored = (source.restore(origin, files, kinds, context) for source in SOURCES.values())
    return next(filter(None, restored), None)
