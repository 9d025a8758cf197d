"""`doctor RUN --confirm`, on a stand-in for llama-bench that is slow with 999 threads."""

import json
import shlex
from pathlib import Path

import pytest

from benchlock.base.errors import NotTrustedError
from support import new_key, run, write_manifest


@pytest.mark.slow
def test_a_confirmed_cause_ends_in_a_command_and_a_bundle_needs_trust(model, standin_llama):
    engine = standin_llama(CALLS=Path("calls").absolute())
    program = Path(engine["path"], "llama-bench")
    pace = 'echo >> "$CALLS"\ncase "$*" in *"-t 999"*) export REPEAT_S=0.2;; esac\nexec'
    program.write_text(program.read_text().replace("exec", pace, 1))
    test = {"workload": "decode", "threads": 999, "launches": 1, "repeats": 2, "probe": False}
    manifest = write_manifest(test, engine=engine)
    run("run", manifest, "--hardware", "cpu", "--out", "out", "--key", new_key("key"))

    calls = Path("calls").read_text()
    refusal = run("doctor", "out.tar.gz", "--confirm", code=NotTrustedError.exit_code)
    assert "Too many threads" in refusal.stdout
    assert "--trust" in refusal.stderr
    assert Path("calls").read_text() == calls

    report = json.loads(run("doctor", "out", "--confirm", "--json").stdout)
    [trial] = report["trials"]
    assert (trial["cause"], trial["confirmed"]) == ("too many threads", True)
    run(*shlex.split(report["command"])[1:], "--out", "again")
    [cell] = json.loads(run("doctor", "again", "--json").stdout)["cells"]
    assert "too many threads" not in [cause["cause"] for cause in cell["causes"]]
    assert cell["measured"] > 2 * report["cells"][0]["measured"]
