"""The stored origin of an engine, from which a stranger can get the same one again."""

from pydantic import Field

from benchlock.base.pydantic_models import Record, Sha256
from benchlock.recipes.build_inputs import CMAKE_OPTIONS, id_of_hashes

PATCH = "changes.patch"
# Stored sides of the first release have this option before the user's. Every compile now has it.
CACHEABLE = "-DCMAKE_UNITY_BUILD_RELOCATABLE=ON"
# A release's tag and an asset's name become parts of URLs and of paths in the cache.
PLAIN_NAME = r"^[A-Za-z0-9][\w.+-]{0,119}$"


class Revision(Record):
    """A source tree of llama.cpp, described so that someone without the checkout can rebuild it."""

    commit: str = Field(pattern=r"^[0-9a-f]{40}$")
    uncommitted: bool = False
    tree: str = Field(pattern=r"^[0-9a-f]{40}$")
    """Git's hash of the tree that was compiled."""
    start: str = Field(pattern=r"^[0-9a-f]{40}$")
    """The newest commit that others can fetch. The stored patch leads from it to the tree."""
    repository: str | None = Field(default=None, pattern=r"^https://[\w./-]+$")
    """The repository's URL, or null if it is not on a public forge."""


class Asset(Record):
    """One archive of an upstream release."""

    name: str = Field(pattern=PLAIN_NAME)
    size: int = Field(ge=0)
    sha256: Sha256


class Release(Record):
    """An upstream release on GitHub, with the archives of it that were used."""

    repository: str
    """The repository, as OWNER/NAME."""
    tag: str = Field(pattern=PLAIN_NAME)
    assets: list[Asset]


class EngineOrigin(Record):
    """Where an engine came from. Each kind of source fills in the fields that it needs."""

    name: str
    """The origin in one line for people, such as "upstream's release b12000"."""
    source: str | None = None
    """One of pinned, prebuilt, installed, local, release, git, image and server."""
    release: Release | None = None
    revision: Revision | None = None
    image: str | None = None
    """The name in images/ of the image that the build was copied from, if any."""
    reference: str | None = None
    """Another project's container image, as NAME@sha256:DIGEST."""
    command: list[str] = Field(default_factory=list)
    """The command with which that image was started."""
    files: dict[str, Sha256] = Field(default_factory=dict)
    """The hashes of the build's recipe and shared patch, whose texts the run keeps."""
    arguments: dict[str, str] = Field(default_factory=dict)

    @property
    def folder(self) -> str:
        """The folder of a run that holds the recipe's texts. An A/B has them under sides/."""
        return f"engines/{id_of_hashes(self.files, self.arguments)[:12]}"

    @property
    def lacks_source(self) -> bool:
        """True if the build has unpushed or uncommitted changes whose patch was not stored."""
        if not self.revision or PATCH in self.files:
            return False
        return self.revision.uncommitted or self.revision.start != self.revision.commit

    @property
    def options(self) -> str:
        """The CMake options that the user added."""
        return self.arguments.get(CMAKE_OPTIONS, "").removeprefix(CACHEABLE).strip()
