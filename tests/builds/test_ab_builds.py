"""Commits as the sides of an A/B: real git, and the locked toolchain on a tiny project."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import benchlock
from benchlock import cache
from benchlock.base.errors import BadInputError
from benchlock.builds.revisions import Tree
from benchlock.builds.stages import BuildOptions
from benchlock.bundle import archive
from benchlock.hardware import target
from benchlock.recipes.build_inputs import id_of_hashes
from benchlock.recipes.stack import PATCH
from benchlock.sources.git import GitRevision
from benchlock.sources.source import Context
from support import STANDINS, new_key, run, write_manifest

KERNEL = Path("ggml/kernel.c")
BRIEF = {"workload": "decode", "threads": 1, "repeats": 1, "launches": 3, "timeout_s": 20}


def git(folder, *words):
    names = ("-c", "user.name=n", "-c", "user.email=n@invalid")
    return run("-C", folder, *names, *words, program=["git"]).stdout.strip()


def edit(repo, old, new):
    (repo / KERNEL).write_text((repo / KERNEL).read_text().replace(old, new))


def state(repo):
    return {path: path.read_bytes() for path in repo.rglob("*") if path.is_file()}


@pytest.fixture
def repo(tmp_path):
    """Two commits, of which the second takes a fifth off each token's time."""
    folder = shutil.copytree(STANDINS / "tiny_llama", tmp_path / "my llama é")
    git(folder, "init", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "-m", f"first in {tmp_path}")
    edit(folder, "1000000", "800000")
    git(folder, "commit", "-am", "second")
    return folder


def test_uncommitted_work_is_a_patch_and_the_checkout_is_not_touched(repo, empty_cache):
    edit(repo, "800000", "500000")
    (repo / "ggml/new.c").write_bytes(b"// caf\xe9\r\n")
    (repo / "ggml/notes.txt").write_text("private")
    (repo / "main.c").unlink()
    before = state(repo)
    tree = Tree.find(str(repo / "ggml"), "HEAD", with_uncommitted=True)
    exported = tree.export()
    assert state(repo) == before
    assert tree.revision.uncommitted
    assert "500000" in (exported / KERNEL).read_text()
    assert (exported / "ggml/new.c").read_bytes() == b"// caf\xe9\r\n"
    assert not {"notes.txt", "main.c"} & {path.name for path in exported.rglob("*")}
    assert not Tree.find(str(repo), "HEAD", with_uncommitted=False).patch


def test_unpushed_commits_are_a_patch_on_the_newest_public_one(repo, empty_cache):
    git(repo, "remote", "add", "work", "git@secret.invalid:me/llama.cpp.git")
    git(repo, "update-ref", "refs/remotes/work/main", "HEAD")
    git(repo, "remote", "add", "origin", "https://me:token@github.com/me/llama.cpp.git")
    git(repo, "update-ref", "refs/remotes/origin/main", "HEAD~1")
    tree = Tree.find(str(repo), "HEAD", with_uncommitted=True)
    assert (tree.revision.start, tree.revision.repository) == (
        git(repo, "rev-parse", "HEAD~1"),
        "https://github.com/me/llama.cpp",
    )
    assert "+long token_ns(void) { return 800000; }" in tree.patch
    with pytest.raises(BadInputError, match="does not give the tree"):
        Tree(tree.revision, tree.patch.replace("800000", "1"), tree.repository).export()


def test_private_changes_are_stored_only_on_request_and_found_again_in_a_checkout(
    repo, empty_cache
):
    edit(repo, "800000", "500000")
    context = Context(
        None, target.resolve("cpu", (), None), BuildOptions(), str(repo), with_uncommitted=True
    )
    private = GitRevision.resolve("HEAD", context)
    shared = GitRevision.resolve("HEAD", replace(context, share_source=True))
    assert "500000" in shared.files()[PATCH]
    assert PATCH not in private.files()
    assert (private.stored().lacks_source, shared.stored().lacks_source) == (True, False)
    revision = private.stored().revision
    with pytest.raises(BadInputError, match="--share-source"):
        Tree.without_patch(revision, None)
    assert Tree.without_patch(revision, private.tree.repository).revision == revision
    git(repo, "commit", "-am", "third")
    found = Tree.without_patch(revision, private.tree.repository)
    assert "500000" in (found.export() / KERNEL).read_text()


def test_a_ref_of_a_url_is_fetched(repo, empty_cache):
    tree = Tree.find(f"file://{repo}", "main~1", with_uncommitted=False)
    assert (tree.revision.commit, tree.revision.repository) == (
        git(repo, "rev-parse", "HEAD~1"),
        None,
    )
    assert "1000000" in (tree.export() / KERNEL).read_text()
    with pytest.raises(BadInputError, match="Name a branch, a tag"):
        Tree.find(f"file://{repo}", "mian", with_uncommitted=False)
    with pytest.raises(BadInputError, match="not that long"):
        Tree.find(f"file://{repo}", "main~5", with_uncommitted=False)


@pytest.mark.image
@pytest.mark.parametrize("runtime", ["docker", "native"])
def test_two_commits_are_built_compared_signed_and_reproduced(docker, repo, model, runtime):
    words = (
        "ab",
        write_manifest(BRIEF),
        "--repo",
        repo,
        "--runtime",
        runtime,
        "--cmake=-DSLOWER=2",
    )
    assert "compile llama.cpp" in run(*words, "--dry-run").stdout
    edit(repo, "800000", "500000")
    run(*words, "--out", "out", "--key", new_key("key"), "--share-source")
    result = benchlock.load("out")
    [change] = result.comparison.cells
    assert (change.verdict, change.base_mean, change.head_mean) == ("faster", 500, 1000)
    assert result.environment.runtime.name == runtime
    assert b"500000" in archive.unpacked(Path("out.tar.gz"))["sides/head/changes.patch"]
    assert json.loads(run(*words, "--dry-run", "--json").stdout)["work"] == []

    git(repo, "checkout", ".")
    for each in cache.root().glob("*/*"):
        if any(mark in each.name for mark in marks(result)):
            shutil.rmtree(each) if each.is_dir() else each.unlink()
    again = ("reproduce", "out.tar.gz", "--signers", "key.pub", "--repo", repo, "--search", model)
    assert "changes.patch" in run(*again, code=1).stderr
    assert "compile llama.cpp" in run(*again, "--trust", "--out", "again").stderr
    found = benchlock.load("again").comparison
    assert (found.confirms, set(found.same_binaries.values())) == (True, {True})

    edit(repo, "10.0", "12.0")
    run(*words, "--base", "HEAD", "--out", "wrong", code=1)
    [wrong] = benchlock.load("wrong").comparison.cells
    assert wrong.reason.startswith("the head is invalid: the perplexity is 12")


def marks(result):
    """What names the head's source and builds in the cache."""
    side = result.comparison.sides["head"]
    part = {name: sha256 for name, sha256 in side.files.items() if name.startswith("images/")}
    whole = id_of_hashes(part, side.arguments)
    del part["images/locks/libraries-cpu.json"]
    return side.revision.tree, whole[:12], id_of_hashes(part, side.arguments)[:12]


@pytest.mark.image
def test_commits_compile_where_the_cache_has_spaces_and_accents(repo, model, monkeypatch):
    own, packages = Path("Zoé's cache").absolute(), cache.root() / "packages"
    for folder in (own / "tmp", packages):
        folder.mkdir(parents=True, exist_ok=True)
    (own / "packages").symlink_to(packages)
    monkeypatch.setenv("BENCHLOCK_CACHE", str(own))
    monkeypatch.setenv("TMPDIR", str(own / "tmp"))
    try:
        run("ab", write_manifest(BRIEF), "--repo", repo, "--runtime=native", "--out=out")
        assert benchlock.load("out").comparison.cells[0].verdict == "faster"
        assert "prefixes/toolchain-cpu" in run("cache").stdout
    finally:
        shutil.rmtree(cache.plain_root())
