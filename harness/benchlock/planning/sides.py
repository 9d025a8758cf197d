"""The sides of an A/B: from what the user typed, or from what a bundle kept."""

import logging
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.spelling import folded
from benchlock.builds import revisions
from benchlock.builds.docker_engine import DockerEngine, docker_errors
from benchlock.builds.image import ImageBuild
from benchlock.builds.revisions import Tree
from benchlock.builds.stages import BuildOptions
from benchlock.hardware.target import Target
from benchlock.manifest.engine import Engine
from benchlock.planning.side_builds import FromImage, FromSource, SideBuild
from benchlock.recipes.build_inputs import CMAKE_OPTIONS, BuildInputs
from benchlock.recipes.catalog import catalog
from benchlock.recipes.native_recipe import NativeRecipe
from benchlock.records.ab_plan import PATCH, SideName, StoredSide
from benchlock.records.redaction import Redactor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Toolchain:
    """What the user adds to the flags of both sides."""

    architecture: str | None = None
    host_compiler: str | None = None
    cmake: Sequence[str] = ()

    def options(self, target: Target) -> str:
        for option in self.cmake:
            if not option.startswith("-D") or "\n" in option:
                raise BadInputError(f"--cmake {option}: expected -DNAME=VALUE.")
        if self.architecture and not target.architecture:
            raise BadInputError(f"--architecture is for CUDA and HIP, not {target.image}. Drop it.")
        if not self.host_compiler:
            return shlex.join(self.cmake)
        if target.backend != "cuda":
            raise BadInputError("--host-compiler is nvcc's, and this run has no CUDA. Drop it.")
        if not (compiler := shutil.which(Path(self.host_compiler).expanduser())):
            raise BadInputError(f"--host-compiler {self.host_compiler}: no such program. Check it.")
        # It also links the CUDA library, and cannot read the locked compiler's specs.
        own = [f"-DCMAKE_{kind}_LINKER_FLAGS=" for kind in ("EXE", "MODULE")]
        own.append(f"-DCMAKE_CUDA_HOST_COMPILER={Path(compiler).absolute()}")
        return shlex.join([*own, *self.cmake])


@dataclass(frozen=True)
class Side:
    """A side, with what it takes to put it in place."""

    side: StoredSide
    build: SideBuild | None = None
    kinds: Sequence[str] = ()
    """The engines that the build holds."""
    folder: Path | None = None
    files: Mapping[str, str] = field(default_factory=dict)

    def engine(self, engine: Engine) -> Engine | None:
        """The manifest's engine as this side has it, if it has it."""
        if not self.build and not self.folder:
            return engine
        given = engine.model_dump(exclude_defaults=True, exclude={"path", "build", "cwd"})
        if self.folder:
            programs = engine.can.programs
            places = (self.folder / each / name for each in ("", "bin") for name in programs)
            holds = bool(engine.command) or any(map(Path.is_file, places))
            given |= {"path": str(self.folder)} | ({"cwd": engine.cwd} if engine.cwd else {})
        else:
            holds = engine.kind in self.kinds
        return Engine.model_validate(given) if holds and not engine.outside else None


def from_text(
    text: str,
    name: SideName,
    repo: str,
    target: Target,
    toolchain: Toolchain,
    share_source: bool = False,
) -> Side:
    written, colon, rest = text.partition(":")
    kind = folded(written)
    if not colon or kind not in ("git", "image", "dir", "set") or revisions.is_url(text):
        kind, rest = "git", text
    if not rest:
        raise BadInputError(
            f"--{name} {text}: expected git:REF, image:NAME, dir:PATH or set:KEY=VALUE."
        )
    if kind == "set":
        return Side(StoredSide(name=text, settings=[rest]))
    if kind == "image":
        return _from_image(rest, target)
    if kind == "dir":
        if not (folder := Path(rest).expanduser().absolute()).is_dir():
            raise BadInputError(f"--{name} {text}: {folder} is no folder. Check the path.")
        return Side(StoredSide(name=text), folder=folder)
    if revisions.is_url(rest):
        repo, _, rest = rest.partition("#")
    reference = rest or "HEAD"
    tree = Tree.find(repo, reference, with_uncommitted=(name, reference) == ("head", "HEAD"))
    options = {CMAKE_OPTIONS: toolchain.options(target)}
    architecture = toolchain.architecture or target.architecture
    given = BuildInputs(arguments=options)
    return _from_tree(reference, tree, target.image, architecture, given, share_source)


def _stored(name: str, made_of: BuildInputs, **fields: object) -> StoredSide:
    recipe = {"files": made_of.hashes, "arguments": made_of.arguments}
    return StoredSide.model_validate({"name": name} | recipe | fields)


def _from_tree(
    name: str,
    tree: Tree,
    image: str,
    architecture: str | None,
    given: BuildInputs,
    share_source: bool,
) -> Side:
    source = BuildInputs(arguments={"LLAMA_CPP": f"{tree.revision.tree} {tree.revision.commit}"})
    recipe = NativeRecipe(image, architecture, given | source)
    made_of = recipe.engine("llama.cpp")
    if tree.patch and share_source:
        patch = Redactor.for_this_machine().data(tree.patch)
        if patch != tree.patch:
            log.warning(
                "%s: a secret or home path is taken out of its patch, so others cannot build it.",
                name,
            )
        made_of |= BuildInputs({PATCH: patch})
    side = _stored(name, made_of, revision=tree.revision)
    return Side(side, FromSource(tree, recipe), ["llama.cpp"], files=made_of.files)


def _from_image(name: str, target: Target) -> Side:
    docker = DockerEngine.connect()
    with docker_errors(f"read {name}"):
        if not docker.image(name):
            raise BadInputError(f"Docker has no image {name}. Pull it, or `benchlock build` it.")
        record = docker.record(name)
    target.require_fit(name, record.stack)
    made_of = BuildInputs(record.recipe, record.stack.arguments)
    # Without its registry, which may be a private host.
    side = _stored(f"image:{name.rpartition('/')[2]}", made_of, image=record.stack.image)
    return Side(side, FromImage(docker, name), list(record.stack.engines), files=made_of.files)


def from_bundle(
    side: StoredSide,
    files: Mapping[str, str],
    kinds: Sequence[str],
    target: Target,
    *,
    repo: Path | None,
    options: BuildOptions,
) -> Side:
    made_of = BuildInputs({n: text for n, text in files.items() if n != PATCH}, side.arguments)
    if side.revision:
        repository = revisions.checkout(repo) if repo else None
        tree = Tree(side.revision, files.get(PATCH, ""), repository)
        if side.lacks_source:
            tree = Tree.without_patch(side.revision, repository)
        shared = PATCH in files
        again = _from_tree(side.name, tree, target.image, target.architecture, made_of, shared)
        kept = again.side.model_copy(update={"engines": side.engines, "settings": side.settings})
        return replace(again, side=kept)
    if not side.engines:
        return Side(side)
    if side.image not in catalog().images or catalog().images[side.image].backend != target.backend:
        raise MissingRequirementError(
            f"{side.name} is built as {side.image}, which does not fit this card. "
            "Use one like the publisher's."
        )
    docker, options = DockerEngine.connect(), options.for_architecture(target.architecture)
    image = ImageBuild(docker, target.image, kinds, options, made_of)
    return Side(side, FromImage(docker, image), kinds, files=files)
