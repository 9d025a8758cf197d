"""apr and realizar, for real. Both are compiled unless $BENCHLOCK_APR and _REALIZAR name builds."""

import os
import struct
from pathlib import Path

import pytest

from benchlock.run.request import Request
from support import plan_of, run_in

pytestmark = pytest.mark.builds


@pytest.mark.parametrize("kind", ["apr", "realizar"])
def test_each_serves_gguf_and_apr_files(kind, tmp_path):
    [smol] = plan_of(Request("quick", runtime="native")).models.values()
    [weights] = smol.fetch()[1].values()
    # They refuse this vocabulary unless it has an <unk>, so its rarest token of that length is one.
    rare, unknown = (struct.pack("<Q", 5) + token for token in ("ĠADC".encode(), b"<unk>"))
    Path("unk.gguf").write_bytes(weights.read_bytes().replace(rare, unknown, 1))
    own = {name: os.environ.get(f"BENCHLOCK_{name.upper()}") for name in ("apr", "realizar")}
    brief = {"prompt_tokens": 8, "output_tokens": 4, "launches": 1, "warmup": 0, "repeats": 1}
    result, _ = run_in(
        tmp_path,
        {"workload": "generate", "engine": kind, "probe": False} | brief,
        models={name: {"path": "unk.gguf", "format": name} for name in ("gguf", "apr")},
        engines={name: {"kind": name} | ({"path": at} if at else {}) for name, at in own.items()},
        code=0,
    )
    assert result.models["apr"].conversion.source_sha256 == result.models["gguf"].sha256
    for cell in result.cells:
        assert (cell.samples[0].prompt_tokens, cell.samples[0].output_tokens) == (8, 4)
        assert cell.metrics["output_tok_s"].mean > 0
