"""Getting a bundle's engines again: the same ones where that is possible, or else the nearest."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from benchlock.base.validation import parse
from benchlock.builds import work
from benchlock.builds.programs import Programs
from benchlock.bundle import contents
from benchlock.manifest import withheld
from benchlock.manifest.document import Document
from benchlock.manifest.engine import Engine
from benchlock.manifest.manifest import Manifest
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.recipes.stack import EngineOrigin
from benchlock.records.comparison import stored_origins
from benchlock.records.plan import Plan
from benchlock.runtimes.runtime import Installed, ReadyStack
from benchlock.sources import registry
from benchlock.sources.default import Default
from benchlock.sources.github import NoSuchReleaseError, NoSuitableAssetError
from benchlock.sources.pinned import Pinned, Prebuilt
from benchlock.sources.release import UpstreamRelease
from benchlock.sources.source import Context, Source


@dataclass(frozen=True)
class Untrusted(Source):
    """A stranger's engine in a dry run without --trust, which is described and never touched."""

    text: str
    to_do: tuple[work.Work, ...] = ()

    @classmethod
    def resolve(cls, argument: str, context: Context) -> Self:
        return cls(argument)

    def describe(self) -> str:
        return self.text

    def todo(self) -> list[work.Work]:
        return list(self.to_do)

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        raise AssertionError("A dry run provides nothing.")


@dataclass(frozen=True)
class StoredEngines:
    """The engines of a bundle. Their origins decide, and a manifest's `source` is never used."""

    document: Document
    plan: Plan
    members: Mapping[str, bytes]

    @cached_property
    def origins(self) -> dict[str, tuple[EngineOrigin, str]]:
        return stored_origins(self.plan.environment.engines, self.plan.ab_plan)

    def replaced_by_user(self, manifest: Manifest) -> set[str]:
        """Return the engines for which `--engine` or `--set` names other programs."""
        stored = self.document.manifest.engines
        return {
            name
            for name, engine in manifest.engines.items()
            for key in ("source", "path", "url")
            if getattr(engine, key) not in (None, getattr(stored.get(name), key, None))
        }

    def without_absent_builds(self, manifest: Manifest) -> Manifest:
        """Return the manifest without the publisher's own paths, where an origin replaces them."""
        data = manifest.as_written()
        replaced = self.replaced_by_user(manifest)
        for name, engine in manifest.engines.items():
            table = data["engines"][name]
            source = withheld.filled(engine.source or "")
            # The new run's manifest can be run again, so it must not keep a source that the
            # user was never asked to trust.
            is_unlisted = name not in replaced and self._hides_source(name, source)
            if withheld.MARK.search(source) or is_unlisted:
                del table["source"]
            if name not in replaced and self._is_absent_build(name, engine):
                data["engines"][name] = engine.without_own_build().model_dump(exclude_defaults=True)
        return parse(Manifest, data, self.document.path)

    def _hides_source(self, name: str, source: str) -> bool:
        """Return whether the manifest names a repository or an image that the origin does not."""
        origin = self.origins.get(name, (None, ""))[0]
        needs_trust = origin and (origin.revision or origin.reference or origin.image)
        return ":" in source and not needs_trust

    def _is_absent_build(self, name: str, engine: Engine) -> bool:
        """Return whether the engine is a known version in a folder that this machine lacks."""
        build = self.plan.environment.engines.get(name)
        if not (engine.path and build and (build.version or build.commit)) or engine.build:
            return False
        return not Programs.at(self.document.resolve(withheld.filled(engine.path)), engine.kind)

    def source(
        self, name: str, engine: Engine, recipe: BuildInputs, context: Context
    ) -> tuple[Source, str | None]:
        """Return an engine's source, and a sentence that says how near it is to the publisher's."""
        build = self.plan.environment.engines.get(name)
        origin, folder = self.origins.get(name, (None, ""))
        nearest_default = Default(like=build, must_match=bool(self.plan.ab_plan))
        if origin:
            files = contents.texts(self.members, folder, origin.files)
            # A bundle does not store a private repository, but the user's manifest may name it.
            if origin.revision and not origin.revision.repository and not context.repo:
                context = replace(context, repo=_git_location(engine))
            try:
                restored = registry.from_bundle(origin, files, [engine.kind], context)
            except (NoSuchReleaseError, NoSuitableAssetError):
                return nearest_default, None
            if restored:
                return restored, f"{name}: {_describe_match(origin, restored.stored())}."
            if origin.source in ("installed", "local", "release") and engine.is_supplied:
                return nearest_default, None
        if not engine.is_supplied:
            return registry.from_manifest(engine.model_copy(update={"source": None}), context), None
        is_prebuilt = recipe.prebuilt and engine.kind == "llama.cpp"
        source = Prebuilt(recipe, recipe.prebuilt) if is_prebuilt else Pinned(recipe)
        return source, f"{name}: the same engine as in the original run, {source.describe()}."

    def untrusted_source(
        self, name: str, engine: Engine, context: Context
    ) -> tuple[Source, str] | None:
        """Return a stranger's engine as a dry run lists it, or None if it needs no trust."""
        build = self.plan.environment.engines.get(name)
        origin = self.origins.get(name, (None, ""))[0]
        to_do = []
        if origin and origin.revision:
            text = f"git, to compile the commit {origin.revision.commit[:12]}"
            backends = dict.fromkeys(("cpu", context.target.backend))
            to_do = [work.compiling(backend) for backend in backends]
        elif origin and (origin.reference or origin.image):
            text = f"Docker or Podman, for the image {origin.reference or origin.image}"
            to_do = [work.Work(kind="pull", what=origin.reference)] if origin.reference else []
        elif engine.is_supplied:
            return None
        elif engine.external:
            text = f"a server at {engine.url}, or your own with --set engines.{name}.url=URL"
        else:
            program = shlex.quote(engine.command[0]) if engine.command else engine.kind
            version = f"{program} {build.version}" if build and build.version else program
            text = f"{version} to be installed, and named with --set engines.{name}.path=FOLDER"
        printable = "".join(filter(str.isprintable, f"{name} needs {text}."))
        return Untrusted(text, tuple(to_do)), printable

    def changed_releases(self, sources: Mapping[str, Source]) -> Iterator[str]:
        """Yield a line for each archive to which upstream and the bundle give different hashes."""
        for name, source in sources.items():
            origin = self.origins.get(name, (None, ""))[0]
            if isinstance(source, UpstreamRelease) and origin and origin.release:
                stored = {asset.name: asset.sha256 for asset in origin.release.assets}
                for asset in source.archives:
                    if stored.get(asset.name, asset.sha256) != asset.sha256:
                        yield f"engines.{name}: {asset.name}, whose hash is not the bundle's"


def _git_location(engine: Engine) -> str | None:
    prefix, _, argument = (engine.source or "").partition(":")
    return argument.partition("#")[0] if prefix.lower() == "git" and "#" in argument else None


def _describe_match(theirs: EngineOrigin, ours: EngineOrigin) -> str:
    """Say whether a restored engine is the same as the publisher's, or only the nearest."""
    if ours.release and ours.release == theirs.release:
        return (
            f"the same engine as in the original run, {ours.name}, whose SHA-256 matches upstream's"
        )
    if ours.release:
        return f"the nearest engine, {ours.name}, but not the same archive as in the original run"
    if ours.revision:
        commit = ours.revision.commit[:12]
        return f"the same source as in the original run, the commit {commit}, compiled here"
    if ours.reference:
        return f"the same engine as in the original run, the image {ours.reference}"
    return "the same recipe as in the original run, built here"
