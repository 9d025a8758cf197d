"""The fuzzer's seeds, and the inputs that once broke a parser."""

import pytest

import fuzz

HALF = b'"\\ud800"'
FOUND = {
    fuzz.stream: [
        b'{"num_generated": 6, "token_ids": [1, 2], "text": "a"}',
        b'{"choices": [{"text": "a", "finish_reason": %b}]}' % HALF,
        b'{"error": %b}' % HALF,
    ],
    fuzz.printed: [
        b"CUDA0 model buffer size = 1..5 MiB",
        b'"model weights" device=C size="%b GiB"' % (b"9" * 400),
        b"offloaded %b/3 layers to GPU" % (b"9" * 5000),
        b'{"text": %b, "decode_s": 1}' % HALF,
    ],
    fuzz.pasted: [
        b'{"model_type": %b, "n_gen": 9, "avg_ts": 9}' % HALF,
    ],
    fuzz.typed: [
        b'\nschema = 1\nname = "n"\nmodels.m.hub = "a/b"\nengines.e.kind = "pytorch"\n'
        b'benchmarks = [{ workload = "serve" }]'
    ],
    fuzz.bundle: [b'[{"key": "\\ud800 ssh-ed25519 %b"}]' % (b"A" * 60)],
}


@pytest.mark.parametrize("target", fuzz.SEEDS)
def test_a_parser_reads_or_refuses_and_never_crashes(target):
    for data in (*fuzz.SEEDS[target], *FOUND.get(target, ())):
        assert target(data) is None
