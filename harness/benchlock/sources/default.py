"""The default source: the quickest one that suits the card and can load the models."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from benchlock import cache
from benchlock.base import system
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import sha256_of, write_atomically
from benchlock.builds.programs import llama_tool
from benchlock.hardware.target import Target
from benchlock.manifest.engine import Engine
from benchlock.manifest.params import Params
from benchlock.recipes.stack import EngineBuild
from benchlock.runtimes.runtime import Installed, ReadyStack
from benchlock.sources import github, local, pinned
from benchlock.sources.github import ListedRelease
from benchlock.sources.local import OnPath
from benchlock.sources.release import LlamaRelease, OllamaRelease, UpstreamRelease
from benchlock.sources.source import Source

_RELEASES: dict[str, type[UpstreamRelease]] = {"llama.cpp": LlamaRelease, "ollama": OllamaRelease}
# llama.cpp has several releases a day, and a run should not download each of them.
KEPT_FOR_S = 14 * 24 * 3600


@dataclass(frozen=True)
class Default(Source):
    """A stand-in for the source that `choose` picks, once the run's models are known."""

    like: EngineBuild | None = None
    """In a reproduction, the publisher's build, to which the source is to be nearest."""
    must_match: bool = False
    """True if only the same version will do, as for a side of an A/B."""

    def describe(self) -> str:
        return "the default build"

    def adapt(self, engine: Engine) -> Engine | None:
        if engine.external or engine.command:
            return None
        return engine.without_own_build().model_copy(update={"source": "auto"})

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        raise AssertionError("The resolve step replaces the default source.")


@dataclass(frozen=True)
class Needs:
    """What the default source of one kind of engine has to do, and where it may run."""

    kind: str
    target: Target
    cells: Collection[Params]
    refusals: Callable[[Source], Sequence[str]]
    """A function that gives a reason for each model that a source cannot load."""
    may_use_host: bool = True
    """Whether the engine may run natively on this very machine."""
    may_use_container: Callable[[], bool] = lambda: True
    """A function that tells whether a container is allowed, and Docker or Podman answers."""
    may_use_cache: bool = True
    """Whether the engine runs where this machine's cache can be read."""


def choose(needs: Needs, stand_in: Default) -> tuple[Source, str]:
    """Return the first source that meets the needs, and a sentence that says which and why."""
    if like := stand_in.like:
        return _nearest(needs, like, stand_in.must_match)
    source, reasons = _quickest(needs)
    why = f" ({'; '.join(reasons)})" if reasons else ""
    if isinstance(source, OnPath):
        why = ", since it needs no download"
    return source, f"Using {_title(source, needs.kind)}{why}. --engine chooses another."


def _nearest(needs: Needs, like: EngineBuild, must_match: bool) -> tuple[Source, str]:
    """Return the source that comes nearest to a build which cannot simply be fetched again."""
    theirs = local.title(like)
    for source in _same_versions(needs, like):
        title = _title(source, needs.kind)
        ours = source.record(needs.kind).binaries if isinstance(source, OnPath) else {}
        if ours and set(ours.values()) == set(like.binaries.values()):
            return source, f"The original run's engine is here: {title}, whose hashes all match."
        commit = source.listed.commit if isinstance(source, UpstreamRelease) else None
        if commit and like.commit and not commit.startswith(like.commit):
            likeness = "It has the same build number, but another commit"
        else:
            likeness = "It is the same version, but another binary"
        return source, f"The nearest engine to the original run's {theirs} is {title}. {likeness}."
    if must_match:
        raise MissingRequirementError(
            f"One side of the A/B is {theirs}, which is not available here. Install that version."
        )
    source, _ = _quickest(needs)
    return source, (
        f"The original run's {theirs} is not available here. The nearest engine is "
        f"{_title(source, needs.kind)}, which is not known to be that version."
    )


def _same_versions(needs: Needs, like: EngineBuild) -> Iterator[Source]:
    """Yield the suitable sources that have the build's commit, or else its version."""
    with suppress(MissingRequirementError):
        on_path = _installed_build(needs)
        ours = on_path.record(needs.kind)
        is_named = like.commit or like.version or ours.binaries == like.binaries
        if is_named and (ours.commit, ours.version) == (like.commit, like.version):
            yield on_path
    if like.version and needs.kind in _RELEASES:
        with suppress(BadInputError, MissingRequirementError):
            yield _release(needs, like.version)
    others: list[Source] = [pinned.Pinned()]
    if needs.kind == "llama.cpp":
        others.insert(0, pinned.Prebuilt(lock=pinned.best_lock(needs.target)))
    for source in others:
        version = source.version(needs.kind) or ""
        if version == like.version or (like.commit and version.startswith(like.commit)):
            yield source


def _quickest(needs: Needs) -> tuple[Source, list[str]]:
    """Return the first source that meets the needs, and why each earlier one does not."""
    passed_over = []
    suitable = []
    for title, find in _candidates(needs):
        try:
            source = find()
        except (BadInputError, MissingRequirementError) as error:
            passed_over.append(f"{title}: {str(error).partition('. ')[0].rstrip('.')}")
            continue
        refusals = needs.refusals(source)
        suitable.append((len(refusals), source, list(passed_over)))
        if not refusals:
            break
        passed_over.append(f"{title}: {refusals[0]}")
    # If no source can load every model, the first of those that load the most is taken.
    _, source, reasons = min(suitable, key=lambda entry: entry[0])
    return source, reasons


def _title(source: Source, kind: str) -> str:
    """Return the words that name the engine of this kind which a source gives."""
    if isinstance(source, OnPath) and (programs := source.programs(kind)):
        return f"the installed {local.title(programs)} in {programs.folder}"
    if isinstance(source, UpstreamRelease):
        return f"{source.describe()} of {kind}, {source.archives[0].name}"
    return f"the pinned {kind}" if type(source) is pinned.Pinned else source.describe()


def _candidates(needs: Needs) -> Iterator[tuple[str, Callable[[], Source]]]:
    """Yield each source's title, and a function that returns it or raises why it does not suit."""
    if needs.kind in _RELEASES:
        yield "installed", partial(_installed_build, needs)
        yield "upstream's release", partial(_recent_release, needs)
    if needs.kind == "llama.cpp" and system.runs_pinned_engines():
        yield "conda-forge's build", partial(_prebuilt, needs.target)
    yield "pinned", pinned.Pinned


def _installed_build(needs: Needs) -> OnPath:
    """Return the installed engine, or raise an error that says why it does not suit."""
    source = OnPath()
    if not needs.may_use_host:
        raise MissingRequirementError("this run is not native to this machine")
    if not (programs := source.programs(needs.kind)):
        raise MissingRequirementError("none is on the PATH")
    if needs.kind == "llama.cpp":
        tools = (llama_tool(params.workload) for params in needs.cells)
        if missing := next((tool for tool in tools if not programs.has(tool)), None):
            raise MissingRequirementError(f"it has no {missing}")
    target = needs.target
    uses_gpu = any(params.device == "gpu" for params in needs.cells)
    if uses_gpu and (target.absent or not programs.has_gpu_support(target.backend)):
        raise MissingRequirementError(f"it does not see the {target.hardware.title}")
    return source


def _release(needs: Needs, version: str) -> UpstreamRelease:
    """Return upstream's release of this version, or raise an error that says why it is unfit."""
    if not needs.may_use_cache:
        raise MissingRequirementError("it cannot be carried to this host")
    return _if_runnable(needs, _RELEASES[needs.kind].for_target(version, needs.target))


def _recent_release(needs: Needs) -> UpstreamRelease:
    """Return the release that an earlier run took if it is recent, or else the latest."""
    key = sha256_of([github.api_url(), needs.kind, needs.target.image])
    note = cache.note("default-release", key)
    if needs.may_use_cache and note.exists() and time.time() - note.stat().st_mtime < KEPT_FOR_S:
        with suppress(MissingRequirementError):
            listed = ListedRelease.model_validate_json(note.read_bytes())
            source = _if_runnable(needs, _RELEASES[needs.kind].from_listing(listed, needs.target))
            if not source.todo() and not needs.refusals(source):
                return source
    source = _release(needs, "latest")
    if source.listed.is_stale and source.todo():
        raise MissingRequirementError("GitHub does not answer")
    write_atomically(note, source.listed.model_dump_json())
    return source


def _if_runnable(needs: Needs, source: UpstreamRelease) -> UpstreamRelease:
    if source.host_lacks and not needs.may_use_container():
        raise MissingRequirementError(source.host_lacks)
    if source.needs_host() and not needs.may_use_host:
        raise MissingRequirementError("its ROCm build runs only natively")
    return source


def _prebuilt(target: Target) -> pinned.Prebuilt:
    if not (lock := pinned.best_lock(target)):
        raise MissingRequirementError(f"none suits the {target.hardware.title}")
    return pinned.Prebuilt(lock=lock)
