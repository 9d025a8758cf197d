import itertools
import json

import pytest

from benchlock.engines import ggml_log, ollama
from benchlock.measure.prompts import Prompts
from benchlock.spec.errors import LaunchError
from benchlock.spec.units import MIB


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


def stream(*events):
    return [(at, json.dumps(event).encode()) for at, event in enumerate(events)]


def test_ollamas_first_token_is_not_in_its_decode_time_and_empty_chunks_are_no_tokens():
    last = {"done": True, "eval_count": 2, "eval_duration": 7}
    sample, _ = ollama.read_stream(
        stream({"response": ""}, {"thinking": "a"}, {"response": "b"}, last)
    )
    assert (sample["first_token_ns"], sample["chunks"], sample["decode_tokens"]) == (1, 2, 1)
    assert sample["prompt_tokens"] is None


@pytest.mark.parametrize(
    ("last", "message"), [({"error": "it broke"}, "it broke"), ({}, "was cut")]
)
def test_a_stream_that_does_not_end_well_gives_no_sample(last, message):
    with pytest.raises(LaunchError, match=message):
        ollama.read_stream(stream({"response": "a"}, last))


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
    facts = ollama.read_log(log)
    assert (facts["devices"], facts["gpu_weight_bytes"]) == (["Tesla P40"], 1536 * MIB)
    assert (facts["gpu_layers"], facts["layers"]) == (20, 31)
