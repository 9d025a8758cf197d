"""Prompts, the reading of streams, and the engines' logs."""

import itertools
import json
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchlock.engines import ggml_log, llama_flags
from benchlock.engines.events import StreamError, events
from benchlock.engines.transport import Exchange
from benchlock.measure.prompts import Prompts
from benchlock.measure.traffic import pace_of
from benchlock.spec.units import MIB, SECOND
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
    return Exchange(b"", body=bytearray(data), stamps=ends, lengths=ends)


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
        (b"data: [1]\n\n", "no JSON object"),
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
    """
    facts = ggml_log.read_ollama(log)
    assert (facts["devices"], facts["gpu_weight_bytes"]) == (["Tesla P40"], 1536 * MIB)
    assert (facts["gpu_layers"], facts["layers"]) == (20, 31)
