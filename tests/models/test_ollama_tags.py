import hashlib
import json
from pathlib import Path

import pytest

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.engines.ollama_server import WEIGHTS
from benchlock.models import ollama_tags
from fetching import fetch, locate, pinned, sha256
from generated import write_model


def layer(kind, data):
    digest = hashlib.sha256(data).hexdigest()
    return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)}


def tag_manifest(weights, config=b"{}"):
    return {"config": layer("config", config), "layers": weights and [layer(WEIGHTS, weights)]}


@pytest.fixture
def registry(hub, model, monkeypatch):
    """The stand-in is the default registry, so that a tag that is missed asks no other."""
    monkeypatch.setattr(ollama_tags, "REGISTRY", f"127.0.0.1:{hub.server_port}")
    hub.commit({"weights": model.read_bytes(), "config": b"{}"})
    return hub


@pytest.fixture
def install(registry, tmp_path, monkeypatch):
    store = tmp_path / "store"
    (store / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(store))

    def add(name, weights, config=b"{}"):
        manifest = store / "manifests" / ollama_tags.REGISTRY / name
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps(tag_manifest(weights, config)))
        for data in filter(None, (config, weights)):
            (blob := store / f"blobs/sha256-{hashlib.sha256(data).hexdigest()}").write_bytes(data)
        return blob

    return add


def test_a_tag_is_found_in_the_users_store_or_else_pulled(registry, model, monkeypatch):
    tag = f"{ollama_tags.REGISTRY}/library/tiny:f16"
    with pytest.raises(BadInputError, match="neither in your Ollama store"):
        fetch(ollama=tag)
    registry.tag_manifest = tag_manifest(model.read_bytes())
    registry.first_answers["/manifests/"] = [({}, 429, {"Retry-After": 4})]
    assert (fetch(ollama=tag)[0].sha256, registry.waits) == (sha256(model), [5])

    registry.tag_manifest, registry.downloads = None, []
    assert fetch(ollama=tag.upper())[0].sha256 == sha256(model)
    theirs = Path("models/ollama").rename("theirs").absolute()
    monkeypatch.setenv("OLLAMA_MODELS", str(theirs))
    assert fetch(ollama=tag)[1][sha256(model)].is_relative_to(theirs)
    assert not registry.downloads


@pytest.mark.parametrize(
    ("installed", "source"),
    [
        ("library/tiny/q4_K_M", {"ollama": "TINY:Q4_k_m"}),
        ("library/tiny/q4_K_M", {"ollama": " tiny : q4_K_M\u00a0"}),
        ("library/Tiny/latest", {"ollama": "tiny"}),
        ("Someone/Tiny/F16", {"ollama": "someone / tiny:f16"}),
        ("library/tiny/f16", {"ollama": "other", "also_tagged": [" Tiny:F16"]}),
    ],
)
def test_an_installed_tag_is_found_however_it_is_typed(install, model, installed, source):
    blob = install(installed, model.read_bytes())
    install("library/TINY/other", b"a folder that differs only in its letter case")
    assert fetch(**source)[1][sha256(model)] == blob


def test_the_exact_spelling_of_a_tag_goes_first(install, model):
    install("library/tiny/F16", b"another model")
    install("library/tiny/f16", model.read_bytes())
    assert pinned(ollama="tiny:f16") == sha256(model)


def test_a_lock_holds_for_a_tag_in_another_letter_case(install, model):
    install("library/tiny/f16", model.read_bytes())
    pinned(ollama="tiny:f16")
    install("library/tiny/f16", write_model(model, seed=1).read_bytes())
    with pytest.raises(BadInputError, match="but the lock asks for"):
        fetch(ollama="Tiny:F16")


@pytest.mark.parametrize("layers", [None, []])
@pytest.mark.parametrize("tag", ["120b-cloud", "renamed"])
def test_a_cloud_tag_in_the_store_is_refused(install, tag, layers):
    install(f"library/big/{tag}", layers, b'{"remote_host": "http://127.0.0.1"}')
    with pytest.raises(BadInputError, match=f'"big:{tag}" is a cloud model.*remote machine'):
        fetch(ollama=f"big:{tag}")


@pytest.mark.parametrize("tag", ["big:cloud", "big:120b-Cloud"])
def test_a_cloud_tag_is_not_pulled(registry, model, tag):
    registry.tag_manifest = tag_manifest(model.read_bytes())
    with pytest.raises(BadInputError, match="is a cloud model"):
        fetch(ollama=tag)


def test_a_cut_blob_is_called_that(install, model):
    install("library/tiny/f16", model.read_bytes()).write_bytes(b"GGUF")
    with pytest.raises(BadInputError, match=r"cut short: it has 4 of .*`ollama pull tiny:f16`"):
        fetch(ollama="tiny:f16")


def listed_tag(weights_by_runner, config=b"{}"):
    """Return a manifest list, and every blob that it leads to."""
    children = {
        r: json.dumps(tag_manifest(w, config)).encode() for r, w in weights_by_runner.items()
    }
    entries = [layer("manifest", data) | {"runner": runner} for runner, data in children.items()]
    return {"manifests": entries}, [config, *children.values(), *weights_by_runner.values()]


def test_a_manifest_list_in_the_new_store_gives_llama_cpps_weights_or_the_pinned(
    install, model, tmp_path
):
    older = write_model(tmp_path / "older.gguf", seed=1)
    variants = {"mlx": b"tensors", "ggml": older.read_bytes(), "llamacpp": model.read_bytes()}
    index, blobs = listed_tag(variants)
    for data in (*blobs, json.dumps(index).encode()):
        blob = tmp_path / f"store/blobs/sha256-{hashlib.sha256(data).hexdigest()}"
        blob.write_bytes(data)
    link = tmp_path / "store/manifests-v2/ollama.com/library/tiny/f16"
    link.parent.mkdir(parents=True)
    link.symlink_to(blob)
    install("library/tiny/f16", older.read_bytes())
    assert fetch(ollama="Tiny:f16")[0].sha256 == sha256(model)
    assert fetch(ollama="tiny:f16", sha256=sha256(older))[0].sha256 == sha256(older)


def test_a_listed_tag_shows_its_shape_and_requirement_before_the_download(registry, model):
    index, blobs = listed_tag({"llamacpp": model.read_bytes()}, b'{"requires": "0.32.12"}')
    registry.tag_manifest = index
    registry.commit(dict(enumerate(blobs)))
    located = locate(ollama="tiny:f16")
    assert located.shape().architecture == "llama"
    versions = ("0.24.0", "0.32.9", "0.32.12", "0.40.1-rc0", "0.0.0", None)
    assert [v for v in versions if located.needs_newer_ollama(v)] == ["0.24.0", "0.32.9"]
    assert located.origin.pieces[0].missing_bytes == model.stat().st_size
    assert located.fetch()[0].sha256 == sha256(model)


def test_a_registry_that_wants_a_newer_client_is_not_called_unreachable(registry):
    registry.first_answers["/manifests/"] = [({}, 412)]
    with pytest.raises(MissingRequirementError, match=r"HTTP 412.*`ollama pull tiny`"):
        locate(ollama="tiny")
