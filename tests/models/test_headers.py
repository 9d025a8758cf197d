"""GGUF headers, the shapes that come from them, and what is refused before a download."""

import io
import struct
from pathlib import Path

import gguf
import pytest

from benchlock.base.errors import BadInputError
from benchlock.manifest import quants
from benchlock.models import gguf_header
from fetching import fetch, locate, pinned
from generated import write_model
from support import run

F16 = 1
SIDE = 256


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def encoded(value):
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}I", 9, 4, len(value), *value)
    return struct.pack("<II", 4, value)


def write_gguf(tensors, keys=None, architecture="llama", row_bytes=2 * SIDE):
    """Write m.gguf, whose square tensors are given by name and type number."""
    metadata = {f"{architecture}.{key}": value for key, value in (keys or {}).items()}
    metadata["general.architecture"] = architecture
    head = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata))
    head += b"".join(text(key) + encoded(value) for key, value in metadata.items())
    for index, (name, kind) in enumerate(tensors.items()):
        head += text(name) + struct.pack("<IQQIQ", 2, SIDE, SIDE, kind, index * SIDE * row_bytes)
    Path("m.gguf").write_bytes(head + bytes(-len(head) % 32 + len(tensors) * SIDE * row_bytes))
    return Path("m.gguf")


def shape():
    return locate(path="m.gguf").shape()


def test_a_header_is_read_as_the_gguf_package_reads_it_and_no_further(tmp_path):
    path = write_model(tmp_path / "q.gguf", quant="Q4_0")
    stream, theirs = io.BytesIO(path.read_bytes()), gguf.GGUFReader(path)
    header = gguf_header.read(stream, path.stat().st_size)
    fields = {k: f.contents() for k, f in theirs.fields.items() if not k.startswith("GGUF.")}
    assert header.metadata == fields
    assert [(t.name, t.type, t.weights, t.bytes) for t in header.tensors] == [
        (t.name, t.tensor_type.name, t.n_elements, t.n_bytes) for t in theirs.tensors
    ]
    assert stream.tell() <= theirs.data_offset


@pytest.mark.parametrize(
    ("kind", "row_bytes", "name"),
    [(42, 72, "Q2_0"), (43, 256, "F8_E4M3"), (144, 140, "type 144"), (42, 68, "type 42")],
    ids=["newer", "newest", "of a fork", "number reused by a fork"],
)
def test_a_file_of_any_tensor_type_is_read_unless_it_is_cut(empty_cache, kind, row_bytes, name):
    path = write_gguf({"token_embd.weight": kind, "blk.0.ffn_up.weight": kind}, row_bytes=row_bytes)
    read = fetch(path="m.gguf")[0].shape
    assert (read.quant, read.tensor_types) == (name, [name])
    assert (read.parameters, read.tensor_bytes) == (2 * SIDE * SIDE, 2 * SIDE * row_bytes)
    whole = path.read_bytes()
    for missing in (1, SIDE * row_bytes, SIDE * row_bytes + 9):
        path.write_bytes(whole[:-missing])
        with pytest.raises(BadInputError, match="cut short"):
            shape()


def test_a_newer_version_of_the_format_is_not_called_damaged(empty_cache):
    Path("m.gguf").write_bytes(struct.pack("<4sIQQ", b"GGUF", 4, 0, 0))
    with pytest.raises(BadInputError, match="cannot be read: it is in version 4"):
        shape()


def test_a_whole_mtp_block_is_left_out_of_a_pass(empty_cache):
    names = ("output.weight", "blk.0.ffn_up.weight", "blk.1.ffn_up_exps.weight", "blk.1.nextn.x")
    write_gguf(dict.fromkeys(names, F16), {"block_count": 2, "nextn_predict_layers": 1})
    read = shape()
    assert (read.pass_bytes, read.expert_bytes, read.mtp_layers) == (2 * 2 * SIDE * SIDE, 0, 1)


ATTENTION = {"block_count": 6, "attention.head_count": 8, "attention.head_count_kv": 2}
WINDOW = {"attention.sliding_window": 100}


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "values"),
    [
        ("llama", {}, [], 6 * 128 * 1000),
        ("qwen35", {"nextn_predict_layers": 1}, ["blk.0.ssm_a", "blk.1.ssm_a"], 3 * 128 * 1000),
        ("lfm2", {"attention.head_count_kv": [0, 0, 2, 0, 2, 0]}, [], 2 * 128 * 1000),
        ("gemma3", WINDOW, [], 128 * 1000 + 5 * 128 * 100),
        ("unheard-of", WINDOW, [], 6 * 128 * 100),
        (
            "gemma4",
            WINDOW
            | {"attention.sliding_window_pattern": [1, 1, 0] * 2, "attention.shared_kv_layers": 2}
            | {"attention.key_length_swa": 32},
            [],
            128 * 1000 + 3 * 64 * 100,
        ),
        ("deepseek2", {"attention.kv_lora_rank": 512, "rope.dimension_count": 64}, [], 6 * 288_000),
    ],
)
def test_the_kv_cache_at_1000_tokens(empty_cache, architecture, keys, tensors, values):
    keys = ATTENTION | {"attention.key_length": 64} | keys
    write_gguf(dict.fromkeys(tensors, F16), keys, architecture)
    assert shape().cached_values(1000) == values


def test_a_shape_is_known_before_the_download_and_then_remembered(hub, tmp_path):
    write_model(tmp_path / "big.gguf", tensors_a_part=8)
    parts = sorted(tmp_path.glob("big-*.gguf"))
    hub.commit({part.name: part.read_bytes() for part in parts})
    model = locate(hub="owner/model")
    assert model.shape() == model.shape() == fetch(path=parts[0].name)[0].shape
    assert (len(hub.downloads), model.origin.missing_bytes) == (len(parts), model.origin.size)


def test_a_header_that_the_server_withholds_leaves_the_shape_unknown(hub, model):
    hub.commit({"m.gguf": model.read_bytes()})
    hub.first_answers["/resolve/"] = [({}, 500), (b"<html>Sign in</html>", 200)]
    located = locate(hub="owner/model")
    assert (located.shape(), located.shape(), located.shape().quant) == (None, None, "F16")


def test_quantizing_twice_is_refused_before_the_download(hub, tmp_path):
    hub.commit({"m.gguf": write_model(tmp_path / "q.gguf", quant="Q4_0").read_bytes()})
    with pytest.raises(BadInputError, match="quantizing twice"):
        locate(hub="owner/model", file="m.gguf", quant="Q2_K")
    assert not list(Path("models").rglob("m.gguf*"))


def test_a_dry_run_refuses_to_quantize_twice_without_naming_a_built_in_file(tmp_path):
    path = write_model(tmp_path / "m-Q4_0.gguf", quant="Q4_0")
    words = "run", "which-quant", "--model", path, "--runtime", "native", "--dry-run"
    complaint = run(*words, code=2).stderr
    assert ("quantizing twice" in complaint, "which-quant.toml" in complaint) == (True, False)


def test_other_weights_and_impossible_quants_are_refused_without_a_fetch(empty_cache, model):
    with pytest.raises(BadInputError, match='cannot be quantized to "Q4_X"'):
        locate(path="model.gguf", quant="Q4_X")
    pinned(path="model.gguf")
    write_model(model, seed=1)
    with pytest.raises(BadInputError, match="but the lock asks for"):
        locate(path="model.gguf")


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("Q4_K_M-model.gguf", "Q4_K_M"),
        ("model.q8_0.v2.gguf", "Q8_0"),
        ("model_q4_0_v2.gguf", "Q4_0"),
        ("model-UD-IQ2_XXS-MTP-00001-of-00002.gguf", "IQ2_XXS"),
        ("model-Q4_0_4_8.gguf", "Q4_0_4_8"),
        ("model-BF16-Q6_K_L-fixed.gguf", "Q6_K_L"),
        ("model-Q5_K_S-from-BF16.gguf", "Q5_K_S"),
        ("model-qat-q4_0-bf16.gguf", "BF16"),
        ("model-NVFP4-instruct.gguf", "NVFP4"),
        ("Q3_K_M/model.gguf", "Q3_K_M"),
        ("Q3_K_M/model-F16.gguf", "F16"),
        ("Falcon-F1-7B.gguf", None),
    ],
)
def test_a_quant_is_found_wherever_it_stands(name, quant):
    assert quants.quant_in(name) == quant
