"""The table of engine sources, and the three ways in which a run names one."""

from collections.abc import Mapping, Sequence

from benchlock.base.errors import BadInputError
from benchlock.base.spelling import folded
from benchlock.builds import revisions
from benchlock.manifest.engine import Engine
from benchlock.records.ab_plan import StoredSide
from benchlock.sources import git, image, local, pinned, server
from benchlock.sources.source import Context, Source

# Each source has a spelling: a word, or a prefix and the name of what follows it.
SOURCES: dict[str, type[Source]] = {
    "pinned": pinned.Pinned,
    "prebuilt": pinned.Prebuilt,
    "dir:PATH": local.LocalBuild,
    "git:REF": git.GitRevision,
    "image:NAME": image.ImageCopy,
}


def from_spelling(text: str, context: Context) -> Source:
    """Return the source that the user typed. Text with no known prefix is a git reference."""
    word, colon, argument = text.partition(":")
    for spelling, source in SOURCES.items():
        if spelling.partition(":")[:2] == (folded(word), colon) and not revisions.is_url(text):
            if colon and not argument:
                raise BadInputError(f'"{text}" is not complete. Write it as {spelling}.')
            return source.resolve(argument, context)
    return git.GitRevision.resolve(text, context)


def from_manifest(engine: Engine, context: Context) -> Source:
    """Return the source that an engine's table in the manifest implies."""
    if engine.outside:
        return server.ExternalServer.resolve(engine.outside, context)
    if engine.path or engine.command:
        return local.LocalBuild(context.document)
    return from_spelling(engine.source or "pinned", context)


def from_bundle(
    side: StoredSide, files: Mapping[str, str], kinds: Sequence[str], context: Context
) -> Source | None:
    """Return the source of a bundle's side, or None if its manifest already says all of it."""
    restored = (source.restore(side, files, kinds, context) for source in SOURCES.values())
    return next(filter(None, restored), None)
