import hashlib
from pathlib import Path

import gguf
import pytest

from benchlock.base.errors import BadInputError
from benchlock.manifest.model_source import Lock, Locked
from benchlock.models.origin import Search
from benchlock.records.weights import joint_sha256
from benchlock.run.request import Request
from fetching import fetch, locate, pinned, sha256
from support import plan_of, write_manifest

MASK = "*" * 64


def offer(hub, names):
    hub.commit({name: name.encode() for name in names})


@pytest.mark.parametrize(
    ("quant", "names"),
    [
        ("UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf", "m-Q4_K_M.gguf", "m-UD-Q5_K_XL.gguf"]),
        (" ud-q4_k_xl ", ["m-UD-Q4_K_XL.gguf", "m-Q4_K_XL.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf", "m-Q4_K_M.gguf"]),
        ("Q4_K_M", ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.i1-Q4_K_M.gguf"]),
        ("i1-Q4_K_M", ["m.i1-Q4_K_M.gguf", "m.Q4_K_M.gguf", "m.imatrix.gguf"]),
        ("UD-TQ1_0", ["UD-TQ1_0/m-UD-TQ1_0-00001-of-00001.gguf", "m-F16.gguf"]),
        ("IQ4_XS-4.25bpw", ["m-IQ4_XS-4.25bpw.gguf", "m-IQ4_XS-4x25bpw.gguf"]),
        ("F16", ["m-f16.gguf", "m-bf16.gguf", "m-f16.imatrix.gguf", "m-LoRA-F16.gguf"]),
        ("Q4_K_M", ["m-Q4_K_M-imat.gguf", "m-F16.gguf"]),
        ("Q4_K_M", ["m-imatrix-Q4_K_M.gguf", "m-imatrix-Q8_0.gguf", "m-imatrix.gguf"]),
        ("Q8_0", ["m-MTP-Q8_0.gguf", "m-MTP-Q4_0.gguf", "mtp-m-Q8_0.gguf", "mmproj-Q8_0.gguf"]),
        ("Q8_0", ["mtpx-Q8_0.gguf", "m-Q4_0.gguf"]),
        ("Q4_K_M", ["m-Q4_K_M-v2.gguf", "m-Q4_K_S-v2.gguf", "m-F16.gguf"]),
        ("Q4_K_M", ["m-Q4_K_M.gguf", "m-Q4_K_M-v2.gguf"]),
        ("Q6_K", ["q6_k_m7b.gguf", "m-Q6_K_L.gguf"]),
        ("F16", ["m-F16-full.gguf", "m-F16-Q4_0-small.gguf"]),
        ("UD-Q2_K_XL", ["UD-Q2_K_XL/m.gguf", "Q8_0/m.gguf"]),
        (None, ["m.gguf", "imatrix_unsloth.gguf", "mmproj-F16.gguf", "mtp.gguf"]),
    ],
)
def test_the_first_of_these_files_is_pinned_without_a_download(hub, quant, names):
    offer(hub, names)
    found = pinned(hub="owner/model", **({"quant": quant} if quant else {}))
    assert (found, hub.downloads) == (hashlib.sha256(names[0].encode()).hexdigest(), [])


@pytest.mark.parametrize(
    "companion",
    [
        *(f"{kind}-m-Q8_0.gguf" for kind in ("mtp", "imatrix", "mmproj", "EAGLE3", "dflash")),
        *(f"m-{kind}-Q8_0.gguf" for kind in ("MTP", "imatrix", "mmproj", "draft")),
        "MTP/m-Q8_0.gguf",
    ],
)
def test_a_companion_is_not_taken_for_the_model(hub, companion):
    offer(hub, ["m-Q8_0.gguf", companion])
    assert [each.name for each in locate(hub="owner/model", quant="Q8_0").origin.pieces] == [
        "m-Q8_0.gguf"
    ]
    offer(hub, ["m-Q4_K_M.gguf", companion])
    with pytest.raises(BadInputError, match=f"no model in Q8_0.*m-Q4_K_M.gguf.*{companion}"):
        locate(hub="owner/model", quant="Q8_0")
    assert locate(hub="owner/model", file=companion).origin.size == len(companion)


def test_a_lock_keeps_its_file_though_the_name_looks_like_a_companions(hub):
    source = {"hub": "owner/model", "quant": "Q8_0"}
    offer(hub, [name := "m-MTP-Q8_0.gguf"])
    pinned(**source)
    offer(hub, ["m-Q4_K_M.gguf", name])
    lock = Path("mine.lock")
    [before] = Lock.read(lock).models.values()
    lock.write_text(lock.read_text().replace(before.revision, hub.main))
    assert [each.name for each in locate(**source).origin.pieces] == [name]


@pytest.mark.parametrize(
    ("architecture", "kind", "what"),
    [
        ("clip", None, "a multimodal projector"),
        ("llama", "adapter", "a LoRA adapter"),
        ("", "imatrix", "an importance matrix"),
        ("eagle3", "model", "a draft head"),
    ],
)
def test_a_companion_under_any_name_is_known_by_its_header(empty_cache, architecture, kind, what):
    writer = gguf.GGUFWriter("plain.gguf", architecture)
    writer.add_type(kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(BadInputError, match=f"plain.gguf is {what}, not a model"):
        fetch(path="plain.gguf")


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize(
    "names", [["m.gguf"], ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]], ids=["one", "split"]
)
def test_a_masked_hash_is_neither_pinned_nor_kept(hub, empty_cache, names, is_pinned):
    offer(hub, names)
    source = {"hub": "owner/model"} | ({"revision": hub.main} if is_pinned else {})
    hub.masks = True
    with pytest.raises(BadInputError, match=r"owner/model is gated.*HF_TOKEN"):
        pinned(**source)
    assert not [path for path in Path().rglob("*.*") if MASK.encode() in path.read_bytes()]
    hub.masks = False
    hashes = [hashlib.sha256(name.encode()).hexdigest() for name in names]
    assert pinned(**source) == joint_sha256(hashes)


def test_a_token_without_access_is_told_from_no_token(hub, monkeypatch):
    offer(hub, ["m.gguf"])
    hub.masks = True
    monkeypatch.setenv("HF_TOKEN", "some-token")
    with pytest.raises(BadInputError, match="your token has no access"):
        pinned(hub="owner/model")


@pytest.mark.parametrize("damage", ["masked", "cut"])
def test_a_spoilt_listing_in_the_cache_is_replaced(hub, model, damage):
    source = {"hub": "owner/model", "revision": hub.commit({"m.gguf": model.read_bytes()})}
    locate(**source)
    [listing] = Path("models").rglob("listings/*.json")
    good = listing.read_text()
    listing.write_text(good.replace(sha256(model), MASK) if damage == "masked" else good[:30])
    assert (pinned(**source), listing.read_text()) == (sha256(model), good)


def test_a_gated_model_on_this_disk_needs_no_token(hub, model, tmp_path):
    commit = hub.commit({"m.gguf": model.read_bytes()})
    hub.masks = True
    snapshot = tmp_path / "theirs/models--owner--model/snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "m.gguf").symlink_to(model)
    assert pinned(hub="owner/model") == sha256(model)


def test_a_shared_xet_blob_is_not_taken_to_be_named_by_its_sha256(hub, model, tmp_path):
    commit = hub.commit({"m.gguf": model.read_bytes()})
    hub.masks = True
    store, expected = tmp_path / "theirs/models--owner--model", sha256(model)
    links = store / "snapshots" / commit / "m.gguf", store / "blobs" / expected
    shared = tmp_path / "theirs/blobs/ab" / ("ab" * 32)
    for path in (*links, shared):
        path.parent.mkdir(parents=True)
    links[1].symlink_to(model.rename(shared))
    links[0].symlink_to(links[1])
    assert pinned(hub="owner/model") == expected


def test_safetensors_bring_their_small_files_and_keep_their_hash(hub):
    hashed = ["config.json", "model.safetensors"]
    offer(hub, hashed)
    before = fetch(hub="owner/model", format="safetensors")[0]
    small = ["hf_quant_config.json", "modeling.py", "preprocessor_config.json", "tekken.json"]
    offer(hub, [*hashed, *small, "README.md", "pytorch_model.bin", "original/params.json"])
    weights, paths = fetch(hub="owner/model", format="safetensors")
    local = fetch(path=str(paths[weights.files[0].sha256].parent), format="safetensors")[0]
    for model in (weights, local):
        assert ([file.name for file in model.companions], model.sha256) == (small, before.sha256)
    paths[weights.companions[0].sha256].unlink()
    search = Search([Path("models")])
    assert search.origin(weights, needs_companions=False) is None
    assert [piece.name for piece in search.origin(local, False).companions] == small[1:]


def test_a_lock_of_masked_hashes_asks_to_be_made_again(hub):
    offer(hub, ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"])
    entry = Locked(revision=hub.main, sha256=joint_sha256([MASK, MASK]))
    Path("mine.lock").write_text(Lock(schema=1, models={"hub:owner/model": entry}).text())
    with pytest.raises(BadInputError, match=r"without access.*`benchlock lock` again"):
        fetch(hub="owner/model")


@pytest.mark.parametrize(
    "names",
    [
        ["m-BF16.gguf", "m-Q8_0-and-larger.gguf", "mmproj-F32.gguf"],
        ["the-largest-Q8_0.gguf", "m-Q4_0.gguf", "mmproj-F16-is-larger-still.gguf"],
    ],
)
def test_the_best_quant_is_unquantized_or_else_the_largest(hub, names):
    offer(hub, names)
    assert [each.name for each in locate(hub="owner/model", quant="best").origin.pieces] == names[
        :1
    ]


def test_a_quant_of_a_list_that_the_repository_lacks_is_skipped(hub):
    offer(hub, ["m-Q8_0.gguf"])
    name = write_manifest(model={"hub": "owner/model", "quant": ["Q8_0", "Q2_K"]})
    request = Request(name, "cpu", runtime="native", dry_run=True)
    present, absent = plan_of(request).preview().cells
    assert not present.skipped
    assert "no model in Q2_K" in absent.skipped


def test_a_lock_of_a_conversion_keeps_its_safetensors_beside_a_gguf_of_that_quant(hub):
    offer(hub, ["config.json", "model.safetensors", "m-Q8_0-v2.gguf"])
    source = {"hub": "owner/model", "quant": "Q8_0"}
    pinned(**source)
    [key] = Lock.read(Path("mine.lock")).models
    hashes = [hashlib.sha256(name).hexdigest() for name in (b"config.json", b"model.safetensors")]
    entry = Locked(revision=hub.main, sha256="0" * 64, source_sha256=joint_sha256(hashes))
    Path("mine.lock").write_text(Lock(schema=1, models={key: entry}).text())
    assert locate(**source).origin.is_safetensors
