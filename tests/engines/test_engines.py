"""Prompts, the reading of streams, and the engines' logs."""

import itertools
import json
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchlock.base.units import MIB, SECOND
from benchlock.engines import ggml_log
from benchlock.engines.client.events import StreamError, events
from benchlock.engines.client.receiver import Exchange
from benchlock.engines.llama_cpp import llama_flags
from benchlock.measure.prompts import Prompts
from benchlock.measure.traffic import pace_of
from support import make_params


def test_neighbouring_prompts_share_no_first_word_and_runs_share_no_prefix():
    runs = [Prompts(salt) for salt in "ab"]
    prompts = [each.fresh(64).split() for each in runs for _ in range(500)]
    assert all(one[0] != other[0] for one, other in itertools.pairwise(prompts[:500]))
    assert len({tuple(words[:7]) for words in prompts}) == 1000
    assert len({tuple(words[7:]) for words in prompts}) == 1


@pytest.mark.parametrize("tokens", [64, 512, 8000])
@pytest.mark.parametrize(
    "count", [lambda text: len(text.split()) + 5, lambda text: round(1.4 * len(text.split()))]
)
def test_the_length_is_fitted_to_the_servers_count(tokens, count):
    prompts = Prompts("salt")
    words = prompts.words_for(tokens, count)
    assert count(prompts.fresh(words)) == pytest.approx(tokens, rel=0.02)


def arriving(data, cuts=()):
    """An answer whose bytes came in pieces, each stamped with the length so far."""
    ends = array("q", sorted({*cuts, len(data)}))
    return Exchange(body=bytearray(data), stamps=ends, lengths=ends)


@given(
    st.lists(st.text(), min_size=2, max_size=5),
    st.sampled_from(["data: {}\n\n", "data:{}\r\n\r\n", ": hi\nid: 1\ndata: {}\r\r", "{}\n"]),
    st.sets(st.integers(1, 20)) | st.just(range(1, 20)),
)
def test_an_event_is_stamped_with_its_last_byte_however_the_bytes_are_split(texts, frame, cuts):
    framed = [frame.format(json.dumps({"t": text}, ensure_ascii=False)).encode() for text in texts]
    data = b"".join(framed)
    cuts = sorted({len(data) * cut // 20 for cut in cuts} | {len(data)})
    ends = [len(b"".join(framed[: n + 1]).rstrip(b"\r\n")) for n in range(len(framed))]
    stamps = [next(cut for cut in cuts if cut >= end) for end in ends]
    found = [(at, event["t"]) for at, event in events(arriving(data, cuts))]
    assert found == list(zip(stamps, texts, strict=True))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'data: {"a": 1}\n\ndata: {"choi', "not whole JSON"),
        (b'data: {"a"\n\ndata: {"a": 1}\n\n', "not whole JSON"),
        (b"event: error\ndata: overloaded\n\n", "overloaded"),
        (b'error: {"message": "no slot"}\n\n', "no slot"),
        (b'{"object": "error", "message": "no slot"}', "no slot"),
        (b"<html>", "not whole JSON"),
        (b"data: [1]\n\n", "not a JSON object"),
    ],
)
def test_a_broken_stream_is_an_error(data, message):
    with pytest.raises(StreamError, match=message):
        list(events(arriving(data)))


def test_poisson_arrivals_have_the_asked_rate_and_are_the_same_for_every_engine():
    params = make_params("serve", rate=20.0, arrival="poisson", requests=4000)
    offsets = pace_of(params, 1).offsets_ns
    gaps = [after - before for before, after in itertools.pairwise(offsets)]
    assert offsets[-1] / SECOND == pytest.approx(200, rel=0.05)
    assert sum(gap > SECOND / 20 for gap in gaps) / len(gaps) == pytest.approx(0.368, abs=0.02)
    assert offsets == pace_of(params.model_copy(update={"engine": "x"}), 1).offsets_ns
    assert offsets != pace_of(params, 2).offsets_ns


def test_the_probe_gets_those_of_llama_benchs_arguments_that_the_server_has():
    args = ["-nkvo", "1", "--delay", "2", "--poll", "-1", "-sm", "row"]
    usage = "-nkvo, --no-kv-offload\n--poll <0...100>\n-sm, --split-mode {none,row}\n--delay-x"
    assert llama_flags.known_to(usage, args) == ["-nkvo", "--poll", "-1", "-sm", "row"]


def test_pinned_system_memory_is_not_the_gpus():
    buffers = {"CUDA0": 10, "CUDA1": 5, "CUDA_Host": 70, "CPU_REPACK": 70}
    log = "\n".join(
        f"load_tensors: {n} model buffer size = {s:8.2f} MiB" for n, s in buffers.items()
    )
    assert ggml_log.read(log)["gpu_weight_bytes"] == 15 * MIB


def test_ollamas_own_runner_gives_evidence_too():
    log = """msg="inference compute" library=CUDA name=CUDA0 description="Tesla P40" driver=12.9
        msg="model weights" device=CUDA0 size="1.5 GiB"
        msg="model weights" device=CPU size="300.0 MiB"
        msg="offloaded 20/31 layers to GPU"
        msg="starting runner" cmd="ollama runner --ollama-engine --port 4000"
    """
    facts = ggml_log.read_ollama(log)
    assert (facts["devices"], facts["gpu_weight_bytes"]) == (["Tesla P40"], 1536 * MIB)
    assert (facts["gpu_layers"], facts["layers"]) == (20, 31)


def loading(*buffers):
    lines = (
        f"load_tensors: {name:>12} model buffer size = {size:8.2f} MiB" for name, size in buffers
    )
    return "\n".join(["load_tensors: loading model tensors, this can take a while...", *lines, ""])


def test_the_buffers_of_the_last_loading_count_and_all_of_one_name():
    log = loading(("CUDA0", 7), ("CUDA1", 9)) + loading(("CUDA0", 10), ("CUDA0", 5))
    assert ggml_log.read(log)["gpu_weight_bytes"] == 15 * MIB


@pytest.mark.parametrize(
    ("backend", "name"),
    [("ROCm", "Radeon 8060S Graphics"), ("Vulkan", "Radeon 8060S Graphics (RADV STRIX_HALO)")],
)
def test_an_apu_is_named_whole_and_its_pinned_memory_left_out(backend, name):
    log = f"f: using device {backend}0 ({name}) (0000:03:00.0) - 90000 MiB free\n"
    facts = ggml_log.read(log + loading((f"{backend}0", 4000.5), (f"{backend}_Host", 300)))
    assert (facts["devices"], facts["gpu_weight_bytes"]) == ([name], 4000.5 * MIB)


@pytest.mark.parametrize("order", [1, -1])
def test_a_gpus_features_are_not_the_processors(order):
    lists = ["ROCm : NO_VMM = 1 | PEER_MAX_BATCH_SIZE = 128 | ", "CPU : AVX2 = 1 | REPACK = 1 | "]
    log = f"system_info: n_threads = 8 / 16 | {''.join(lists[::order])}"
    assert ggml_log.read(log)["cpu_features"] == ["AVX2", "REPACK"]


def test_flash_attention_is_not_taken_from_its_variant_over_rows():
    log = """llama_context: flash_attn            = auto
        resolve_fused_ops: Flash Attention enabled
        resolve_fused_ops: Flash Attention over K/V rows not supported, set to disabled"""
    assert ggml_log.read(log)["flash_attention"] is True


def found(library, folder):
    return (
        f'level=INFO source=types.go:42 msg="inference compute" id=0 filter_id="" '
        f'library={library} compute=8.6 name={library}0 description="A card" '
        f"libdirs=ollama,{folder} driver=13.0 pci_id=0000:01:00.0 type=discrete\n"
    )


def loaded(library, path):
    return f"load_backend: loaded {library} backend from /usr/lib/ollama/{path}.so\n"


CUDA_12, CUDA_13 = (loaded("CUDA", f"cuda_v{major}/libggml-cuda") for major in (12, 13))
VULKAN = loaded("Vulkan", "vulkan/libggml-vulkan")


@pytest.mark.parametrize(
    ("log", "library"),
    [
        (CUDA_12 + CUDA_13 + VULKAN + loading(("CUDA0", 9), ("CPU_Mapped", 1)), "cuda_v13"),
        (found("CUDA", "cuda_v12") + 'msg="model weights" device=CUDA0 size="1.5 GiB"', "cuda_v12"),
        (loaded("ROCm", "rocm/libggml-hip") + loading(("ROCm0", 9), ("ROCm_Host", 1)), "rocm"),
        (CUDA_13 + VULKAN + 'msg="model weights" device=Vulkan1 size="900.0 MiB"', "vulkan"),
        (loaded("CUDA", "libggml-cuda") + loading(("CUDA0", 9)), "cuda"),
        (found("CUDA", "cuda_v13") + CUDA_13 + loading(("CUDA_Host", 9)), None),
    ],
)
def test_ollamas_gpu_library_is_that_of_the_device_with_the_weights(log, library):
    assert ggml_log.read_ollama(log)["gpu_library"] == library
