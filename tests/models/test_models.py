import json
import os
from pathlib import Path

import pytest

from benchlock import cache
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.units import MIB
from benchlock.models.model import downloads
from fetching import fetch, locate, pinned, sha256
from generated import Llama, write_model


def test_a_quant_picks_its_file_which_is_downloaded_once(hub, model):
    data = model.read_bytes()
    commit = hub.commit({"x-Q4_K_M.gguf": b"no", "x-f16.gguf": data, "mmproj-f16.gguf": b"no"})
    twice = [locate(hub="owner/model", quant="F16"), locate(hub="owner/model", file="x-f16.gguf")]
    other = locate(hub="owner/model", quant="Q4_K_M")
    assert [each.bytes for each in downloads([*twice, other])] == [len(data) + len(b"no")]
    assert not hub.downloads
    for _ in range(2):
        weights, _ = fetch(hub="owner/model", quant="F16")
    assert (weights.sha256, weights.revision) == (sha256(model), commit)
    assert hub.downloads == [("x-f16.gguf", 0)]


def test_any_part_of_a_split_model_brings_all(hub, tmp_path):
    write_model(tmp_path / "big.gguf", tensors_a_part=8)
    parts = sorted(tmp_path.glob("big-*.gguf"))
    hub.commit({f"F16/{part.name}": part.read_bytes() for part in parts})
    weights, _ = fetch(hub="owner/model", file=f"F16/{parts[1].name}")
    assert [file.sha256 for file in weights.files] == [sha256(part) for part in parts]
    assert weights.sha256 == fetch(path=parts[0].name)[0].sha256
    parts[2].unlink()
    with pytest.raises(BadInputError, match=r"00003-of-00003\.gguf does not exist"):
        fetch(path=parts[0].name)


def test_a_corrupt_download_is_refused_and_not_kept(hub, model):
    hub.commit({"m.gguf": model.read_bytes()})
    hub.corrupt = True
    with pytest.raises(BadInputError, match="its publisher lists"):
        fetch(hub="owner/model")
    hub.corrupt = False
    assert fetch(hub="owner/model")[0].sha256 == sha256(model)


def test_the_token_comes_from_the_environment(hub, model, monkeypatch):
    hub.commit({"m.gguf": model.read_bytes()})
    hub.token = "let-me-in"
    with pytest.raises(BadInputError, match="HF_TOKEN"):
        fetch(hub="owner/model")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert fetch(hub="owner/model")[0].sha256 == sha256(model)


def test_a_full_disk_is_found_before_the_download(hub, model, monkeypatch):
    hub.commit({"m.gguf": model.read_bytes()})
    monkeypatch.setattr(cache, "free_bytes", lambda _: MIB)
    with pytest.raises(MissingRequirementError, match="1 MiB is free"):
        fetch(hub="owner/model")
    assert not hub.downloads


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"hub": "owner/other"}, "shows no owner/other"),
        ({"hub": "owner/model", "revision": "v9"}, 'no revision "v9"'),
        ({"hub": "owner/model", "file": "a-Q8.gguf"}, 'Did you mean "a-Q8_0.gguf"'),
        ({"hub": "owner/model"}, 'set "file" to one of a-Q4_0.gguf, a-Q8_0.gguf'),
        ({"hub": "owner/model", "quant": "Q4_0", "sha256": "0" * 64}, "the manifest asks for"),
        ({"path": "modle.gguf"}, 'Did you mean "model.gguf"'),
        ({"path": "mine.toml"}, "not a whole GGUF"),
        ({"path": "model.gguf", "sha256": "0" * 64}, "but the manifest asks for 000"),
    ],
)
def test_a_wrong_model_is_named(hub, model, source, message):
    hub.commit({"a-Q8_0.gguf": b"a", "a-Q4_0.gguf": b"b"})
    with pytest.raises(BadInputError, match=f"mine.toml, models.m: .*{message}"):
        fetch(**source)
    assert not hub.downloads


def test_a_lock_needs_no_download_and_holds_the_revision(hub, model):
    first = hub.commit({"m.gguf": model.read_bytes()})
    pinned(hub="owner/model")
    assert not hub.downloads
    hub.commit({"m.gguf": b"the author has replaced it"})
    weights, _ = fetch(hub="owner/model")
    assert (weights.revision, weights.sha256) == (first, sha256(model))


def test_a_lock_refuses_other_weights(model):
    pinned(path="model.gguf")
    write_model(model, seed=1)
    with pytest.raises(BadInputError, match="but the lock asks for"):
        fetch(path="model.gguf")


@pytest.mark.parametrize("online", [True, False])
def test_the_users_hugging_face_store_is_used_where_it_lies(hub, model, tmp_path, online):
    commit = hub.commit({"m.gguf": model.read_bytes()})
    hub.token = None if online else "the hub refuses everything"
    store = tmp_path / "theirs/models--owner--model"
    (store / "snapshots" / commit).mkdir(parents=True)
    (store / "snapshots" / commit / "m.gguf").symlink_to(model)
    (store / "refs").mkdir()
    (store / "refs/main").write_text(commit)
    before = sorted(store.rglob("*"))
    assert list(fetch(hub="owner/model")[1].values()) == [model]
    assert (hub.downloads, sorted(store.rglob("*"))) == ([], before)


def test_a_file_is_hashed_once_and_again_after_any_edit(empty_cache, model, monkeypatch):
    reads, real = [], cache.sha256_of_file
    monkeypatch.setattr(cache, "sha256_of_file", lambda path: reads.append(path) or real(path))
    assert cache.sha256(model) == cache.sha256(model) == sha256(model)
    assert len(reads) == 1
    before = model.stat()
    write_model(model, seed=1)
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.sha256(model) == sha256(model)


def test_an_unquantized_gguf_is_quantized_but_never_twice(model):
    weights, paths = fetch(path="model.gguf", quant="q8_0")
    assert (weights.shape.quant, weights.conversion.source_sha256) == ("Q8_0", sha256(model))
    assert weights.sha256 == sha256(paths[weights.sha256])
    paths[weights.sha256].rename("done.gguf")
    with pytest.raises(BadInputError, match="quantizing twice"):
        fetch(path="done.gguf", quant="Q4_0")


def test_safetensors_that_cannot_be_converted_say_so():
    Path("odd").mkdir()
    Path("odd/config.json").write_text(json.dumps({"architectures": ["OddModel"]}))
    Path("odd/model.safetensors").write_bytes(b"")
    with pytest.raises(BadInputError, match=r"cannot be converted .*OddModel"):
        fetch(path="odd")


def test_a_pass_reads_active_experts_and_no_embedding_table(empty_cache, tmp_path):
    dense, sparse = (
        locate(path=write_model(tmp_path / "m.gguf", Llama(experts=n)).name).shape() for n in (0, 8)
    )
    assert dense.lookup_bytes == 320 * 64 * 2
    routers = 2 * 8 * 64 * 2
    assert dense.pass_bytes == dense.tensor_bytes - dense.lookup_bytes
    assert sparse.pass_bytes == dense.pass_bytes + routers
    assert (dense.expert_bytes, sparse.expert_bytes) == (0, 2 * 3 * 8 * 64 * 128 * 2)
    assert sparse.tensor_bytes > 3 * dense.tensor_bytes
    assert (dense.kv_values, dense.layers, dense.adds_bos) == (2 * 64, 2, True)


def test_another_programs_lock_file_is_not_replaced(empty_cache, model):
    Path("mine.lock").write_text("version = 1\n")
    with pytest.raises(BadInputError, match="not a benchlock lock"):
        pinned(path="model.gguf")
    assert Path("mine.lock").read_text() == "version = 1\n"
