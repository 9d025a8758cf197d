"""Runs of one benchmark that are signed as one bundle."""

import json
import shutil
from pathlib import Path

import pytest

import benchlock
from benchlock.analysis.compare import reproduction
from benchlock.base.errors import BadInputError
from benchlock.bundle import archive
from benchlock.report import bundles
from support import ONCE, new_key, paced, run, signed_again, write_manifest


def measured(out, speed, *words, launches=3):
    engine = paced(SPEED=speed, JITTER=0.002)
    name = write_manifest(ONCE | {"launches": launches}, model={"served_as": "m"}, engine=engine)
    run("run", name, "--out", out, *words)
    return Path(out)


@pytest.mark.slow
def test_it_verifies_shows_publishes_and_reproduces_with_the_drift_between_its_runs():
    runs = [measured(f"r{speed}", speed) for speed in (98, 102, 100)]
    key = new_key("key")
    signed = run("sign", *reversed(runs), "--key", key)
    bundle = Path(signed.stdout.strip())
    assert bundle.name == "r100-3-runs.tar.gz"
    assert "between 3 runs" in signed.stderr
    result = benchlock.load(bundle)
    assert result.run_id == benchlock.load("r100").run_id
    tolerance = reproduction.default_tolerance(result)
    assert 8 < tolerance < 25

    outcome, path = bundles.publish(bundle, None, "me", key)
    assert (outcome.verdict, path.name[-14:]) == ("trusted", "-3-runs.tar.gz")
    run("reproduce", path, "--trust", "--out", "out", "--set", "engines.e.env.SPEED=98")
    comparison = benchlock.load("out").comparison
    assert comparison.tolerance_percent == tolerance
    assert comparison.cells[0].runs_over_time[0] == 3
    again = bundles.sign(Path("out"), key, None)
    assert bundles.verify(again, Path("key.pub"), None)[0].verdict == "trusted"

    members = archive.unpacked(bundle)
    earlier = json.loads(members["runs/001/result.json"])
    next(iter(earlier["cells"][0]["metrics"].values()))["launch_means"][0] += 1
    members["runs/001/result.json"] = json.dumps(earlier).encode()
    Path("edited.tar.gz").write_bytes(signed_again(members, key))
    outcome, _ = bundles.verify(Path("edited.tar.gz"), Path("key.pub"), None)
    assert outcome.verdict == "tampered"
    assert "runs/001" in outcome.steps[-1].detail

    with pytest.raises(BadInputError, match="twice"):
        bundles.sign_together([runs[0], shutil.copytree(runs[0], Path("copy"))], key, None)
    with pytest.raises(BadInputError, match="no valid test in common"):
        bundles.sign_together([runs[0], measured("other", 100, "--set=output_tokens=9")], key, None)
