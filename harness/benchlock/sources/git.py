"""A revision of llama.cpp or of a fork, compiled by the same steps as the pinned commit."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from benchlock.builds import own_build, revisions
from benchlock.builds.compiling import LlamaBuild
from benchlock.builds.revisions import Tree
from benchlock.builds.work import Work
from benchlock.manifest.engine import Engine
from benchlock.recipes.build_inputs import CMAKE_OPTIONS, BuildInputs
from benchlock.recipes.recipe import NativeRecipe
from benchlock.recipes.stack import PATCH, EngineOrigin, binaries_in
from benchlock.records.plan import EngineSite
from benchlock.records.redaction import Redactor
from benchlock.records.weights import Shape
from benchlock.runtimes.runtime import Installed, ReadyStack
from benchlock.sources import model_support
from benchlock.sources.source import CachedBuild, Context

log = logging.getLogger(__name__)


def _recipe(tree: Tree, image: str, architecture: str | None, inputs: BuildInputs) -> NativeRecipe:
    source = BuildInputs(arguments={"LLAMA_CPP": f"{tree.revision.tree} {tree.revision.commit}"})
    return NativeRecipe(image, architecture, inputs | source)


@dataclass(frozen=True)
class GitRevision(CachedBuild):
    """A source tree of llama.cpp, with the recipe that compiles it."""

    word = "git"

    reference: str
    tree: Tree
    recipe: NativeRecipe
    shared_patch: str = ""
    """The unpushed and uncommitted changes, if they are to be stored with the run."""
    uses_host_compiler: bool = False

    @classmethod
    def resolve(cls, argument: str, context: Context) -> Self:
        repository, reference = context.repo or ".", argument
        if revisions.is_url(argument) or re.match(r"\.{0,2}/|~|.*#", argument):
            repository, _, reference = argument.partition("#")
            if not revisions.is_url(repository):
                repository = str(context.folder / Path(repository).expanduser())
        reference = reference or "HEAD"
        tree = Tree.find(repository, reference, context.with_uncommitted and reference == "HEAD")
        patch = Redactor.for_this_machine().data(tree.patch) if context.share_source else ""
        if patch and patch != tree.patch:
            log.warning(
                "A secret or a home path was removed from the patch of %s, so others cannot "
                "build it.",
                reference,
            )
        target = context.target
        toolchain = context.toolchain
        inputs = BuildInputs(arguments={CMAKE_OPTIONS: toolchain.options(target)})
        recipe = _recipe(tree, target.image, toolchain.architecture or target.architecture, inputs)
        return cls(reference, tree, recipe, patch, bool(toolchain.host_compiler))

    @classmethod
    def restore(
        cls, origin: EngineOrigin, files: Mapping[str, str], kinds: Sequence[str], context: Context
    ) -> Self | None:
        if not origin.revision:
            return None
        repository = None
        if context.repo:
            repository = revisions.repository_at(context.repo, origin.revision.start)
        tree = Tree(origin.revision, files.get(PATCH, ""), repository)
        if origin.lacks_source:
            tree = Tree.without_patch(origin.revision, repository)
        texts = {name: text for name, text in files.items() if name != PATCH}
        inputs = BuildInputs(texts, origin.arguments)
        recipe = _recipe(tree, context.target.image, context.target.architecture, inputs)
        return cls(origin.name, tree, recipe, files.get(PATCH, ""))

    @classmethod
    def engine_table(cls, spelling: str, argument: str) -> dict[str, Any]:
        if not revisions.is_url(argument):
            location, _, reference = argument.partition("#")
            if not reference and not Path(location).expanduser().is_dir():
                location, reference = ".", location
            argument = f"{Path(location).expanduser().resolve()}#{reference or 'HEAD'}"
        return {"kind": "llama.cpp", "source": f"git:{argument}"}

    def describe(self) -> str:
        return self.reference

    def _inputs(self) -> BuildInputs:
        patch = BuildInputs({PATCH: self.shared_patch} if self.shared_patch else {})
        return self.recipe.engine("llama.cpp") | patch

    def stored(self) -> EngineOrigin:
        inputs = self._inputs()
        return EngineOrigin(
            name=self.reference,
            source=self.word,
            revision=self.tree.revision,
            files=inputs.hashes,
            arguments=dict(inputs.arguments),
        )

    def files(self) -> Mapping[str, str]:
        return self._inputs().files

    def kinds(self) -> Collection[str]:
        return ["llama.cpp"]

    def needs_host(self) -> str | None:
        reason = "--host-compiler names a program of this machine."
        return reason if self.uses_host_compiler else None

    def cannot_load(self, engine: Engine, shape: Shape) -> str | None:
        if not self.tree.repository:
            return None
        path = f"{self.tree.revision.tree}:src/llama-arch.cpp"
        try:
            text = self.tree.repository.ask("cat-file", "blob", path)
        except revisions.GitError:
            return None
        return model_support.refusal_by_source_text(text, shape)

    def todo(self) -> list[Work]:
        return LlamaBuild(self.recipe).todo()

    def provide(self, name: str, engine: Engine, stack: ReadyStack) -> Installed:
        # The image that compiled the pinned commit has a compiler cache for most of the files.
        runners = {
            backend: partial(stack.call, image=image)
            for backend in self.recipe.backends
            if (image := stack.runtime.compile_stage(backend))
        }
        programs = LlamaBuild(self.recipe, runners).install(self.tree.export, stack.call) / "bin"
        revision = self.tree.revision
        version = revision.commit + (" with uncommitted changes" if revision.uncommitted else "")
        build = own_build.record_of("llama.cpp", binaries_in(programs), version, revision.commit)
        repeatable = bool(revision.repository) and not self.stored().lacks_source
        site = EngineSite(engine=engine, programs=programs)
        return self._installed(site, build, repeatable=repeatable)
