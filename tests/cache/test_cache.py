"""The cache: listing it, freeing it, and two runs in it at once."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import benchlock
from benchlock import cache as folders
from benchlock.base.errors import MissingRequirementError
from benchlock.base.files import write_atomically
from benchlock.builds import steps
from benchlock.builds.docker_engine import DockerEngine
from benchlock.recipes.build_inputs import TODAY
from benchlock.runtimes import stores
from support import ONCE, paced, run, start, wait_until, write_manifest


@pytest.fixture(autouse=True)
def _no_docker(empty_cache, monkeypatch):
    """Hide Docker and Podman, or the tests would free this machine's images."""
    monkeypatch.setenv("DOCKER_HOST", f"unix://{empty_cache}/none")
    monkeypatch.setenv("PATH", "")


def cache(*words):
    listing = json.loads(run("cache", "--json", *words).stdout)
    return [{item["name"]: item["bytes"] for item in listing[key]} for key in ("kept", "freed")]


@pytest.mark.slow
def test_it_shows_and_frees_what_benchlock_made_and_nothing_else(empty_cache):
    folders.tool_folder("packages")
    tool = steps.installed("libraries-cpu")
    hub = empty_cache / "models/hub/me--model/listings"
    theirs = [empty_cache / name for name in ("sources/mine", "models/hub/mine", "photos")]
    for folder in (hub, *theirs):
        folder.mkdir(parents=True)
        (folder / "0123456789abcdef.json").write_bytes(os.urandom(1 << 20))
    kept, _ = cache()
    assert kept["me/model"] == pytest.approx(1 << 20, rel=0.1)
    # The packages are the same files under other names.
    assert kept[f"prefixes/{tool.name}"] > kept["packages/pkgs"]
    assert 'Did you mean "models"' in run("cache", "--free", "modles", code=2).stderr
    assert list(cache("--free", "Me/Model")[1]) == ["me/model"]
    assert "Freed: " in run("cache", "--free", "all").stdout
    assert (cache(), tool.exists(), hub.exists()) == ([{}, {}], False, False)
    assert all(any(folder.iterdir()) for folder in theirs)


def download(path):
    with folders.exclusive(path):
        path.write_text("weights")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_shared_disk_keeps_all_that_benchlock_did_not_make(empty_cache):
    theirs = {
        "cuda/bin/nvcc",
        "ccache/0/x",
        "packages/pkgs/numpy/x",
        "sources/thesis-202612301200/.complete",
        "models/converted/0123456789abcdef/model.gguf",
        "models/hub/me--model/notes.txt",
        f"models/hub/me--model/{'a' * 40}/my-own-quant.gguf",
        f"models/hub/me--other/{'a' * 40}/model.gguf",
        "models/ollama/blobs/sha256-abc",
        "models/ollama/manifests/registry/library/mine/latest",
    }
    for name in theirs:
        write_atomically(empty_cache / name, "mine")
    folders.tool_folder("cuda")
    folders.made(empty_cache / "sources/0123456789ab", lambda at: (at / "file").touch())
    write_atomically(empty_cache / "models/hub/me--model/listings/0123456789abcdef.json", "{}")
    download(empty_cache / f"models/hub/me--model/{'a' * 40}/model.gguf")
    kept, freed = stores.list_and_free(["all"], empty_cache / "models")
    assert (kept, [item.name for item in freed]) == ([], ["me/model", "sources/0123456789ab"])
    assert files_in(empty_cache) == theirs


@pytest.mark.parametrize("is_shared", [False, True])
def test_downloaded_tags_are_freed_unless_the_users_ollama_has_that_store(
    empty_cache, monkeypatch, is_shared
):
    store = empty_cache / "models/ollama"
    download(store / "blobs/sha256-abc")
    write_atomically(store / "manifests/registry/library/m/latest", '{"digest": "sha256:abc"}')
    before = files_in(store)
    monkeypatch.setenv("OLLAMA_MODELS", str(store if is_shared else empty_cache / "elsewhere"))
    stores.list_and_free(["models"], empty_cache / "models")
    assert files_in(store) == (before if is_shared else set())


def test_an_interrupted_folder_is_made_again_but_the_users_is_not_emptied(empty_cache):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        folders.made(empty_cache / "sources/ours", interrupted)
    assert files_in(folders.made(empty_cache / "sources/ours", print)) == {".complete"}
    write_atomically(empty_cache / "sources/theirs/work.c", "mine")
    for _ in range(2):
        with pytest.raises(MissingRequirementError):
            folders.made(empty_cache / "sources/theirs", print)
    assert files_in(empty_cache / "sources/theirs") == {"work.c"}


def test_the_images_of_both_docker_and_podman_are_listed_and_freed(monkeypatch):
    tag, removed = "benchlock:cpu-0123456789ab", []

    def connect(name):
        api = SimpleNamespace(
            images=lambda _: [{"Size": 1, "RepoTags": [tag]}],
            remove_image=lambda image: removed.append((name, image)),
        )
        client = SimpleNamespace(api=api, volumes=SimpleNamespace(list=lambda **_: []))
        return DockerEngine(client, {}, is_podman=name == "podman")

    monkeypatch.setattr(DockerEngine, "connect", connect)
    kept, freed = stores.list_and_free(["images"], Path("models"))
    assert removed == [(item.engine, item.name) for item in freed]
    assert (kept, removed) == ([], [("docker", tag), ("podman", tag)])


def test_packages_that_are_kept_are_not_announced_as_downloads(tmp_path):
    [download] = steps.todo(["libraries-cpu"], TODAY)
    assert download.bytes == steps.download_bytes("libraries-cpu")
    steps.install("libraries-cpu", tmp_path / "one build's")
    assert steps.todo(["libraries-cpu"], TODAY) == []
    [shared] = steps.todo(["ollama"], TODAY)
    assert 0 < shared.bytes < steps.download_bytes("ollama")


@pytest.mark.slow
def test_nothing_is_freed_under_a_run():
    tool = steps.installed("libraries-cpu")
    Path("counter.hang").touch()
    name = write_manifest(ONCE | {"launches": 1}, model={"served_as": "m"}, engine=paced(HANG=1))
    with start("run", name, "--out", "out") as process:
        wait_until(Path("counter").exists)
        assert "A run is using" in run("cache", "--free", "tools", code=3).stderr
        Path("counter.hang").unlink()
        process.communicate()
    assert (process.returncode, tool.exists()) == (0, True)


@pytest.mark.slow
def test_two_runs_fill_an_empty_cache_at_once(model, empty_cache):
    brief = ONCE | {"prompt_tokens": 32, "launches": 1, "threads": 1, "context": 512}
    name = write_manifest(brief, engine={"kind": "ollama"})
    both = [start("run", name, "--hardware=cpu", "--out", out) for out in "ab"]
    said = [process.communicate()[1].decode() for process in both]
    assert [process.returncode for process in both] == [0, 0], said
    assert "".join(said).count("Installing ollama") == 1
    one, other = (benchlock.load(out) for out in "ab")
    assert (one.environment.engines, one.models) == (other.environment.engines, other.models)
