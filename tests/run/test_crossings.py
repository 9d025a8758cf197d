"""Options of different features, used together."""

from pathlib import Path

import pytest

from benchlock.base.errors import BadInputError
from benchlock.bundle.signing import SIGNATURE
from benchlock.manifest.fleet import members
from benchlock.run.fleet import run_fleet
from benchlock.run.read import read
from benchlock.run.request import Request
from support import inference_server, measured, plan_of

# These tests end before any request is sent.
FIRST = "http://127.0.0.1:1/v1"
SECOND = "http://127.0.0.1:2/v1"


def test_a_server_is_not_silently_replaced_by_an_engine():
    with pytest.raises(BadInputError, match="--engine"):
        read(Request(FIRST, engines=["pinned"]))


def test_a_server_is_not_measured_under_the_name_of_another_host():
    with pytest.raises(BadInputError, match="both servers"):
        run_fleet(Request(FIRST, dry_run=True), members([SECOND], None))


def test_a_key_reaches_only_its_own_server_among_the_engines(model, monkeypatch):
    monkeypatch.setenv("MINE", "a-secret-key")
    options = {"engines": [FIRST, SECOND], "runtime": "native", "dry_run": True}
    plan = plan_of(Request(str(model), key_variables=[f"{SECOND}=MINE"], **options))
    engines = plan.experiment.manifest.engines.values()
    assert {e.url: e.api_key_env for e in engines if e.url} == {FIRST: None, SECOND: "MINE"}
    with pytest.raises(BadInputError, match="only to the server"):
        plan_of(Request(str(model), key_variables=["MINE"], **options))


@pytest.mark.parametrize("word", ["theirs", "theirs/round-001", "theirs/plan.json"])
def test_an_unpacked_bundle_is_not_run_as_an_earlier_run(word):
    Path("theirs/round-001").mkdir(parents=True)
    for name in (SIGNATURE, "plan.json", "round-001/plan.json"):
        Path("theirs", name).touch()
    with pytest.raises(BadInputError, match="unpacked bundle"):
        read(Request(word))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "probes"), [("plain", 1), ("deaf", 2), ("replays,step=8", 2)])
def test_an_external_server_is_probed_again_only_if_it_did_not_pass(name, probes):
    sizes = {"prompt_tokens": [16], "output_tokens": [4]}
    settings = ["launches=2", "repeats=1", "warmup=0"]
    with inference_server() as url:
        request = Request(url, models=[name], axes=sizes, settings=settings, runtime="native")
        [cell] = measured(plan_of(request)).cells
    assert sum(bool(launch.evidence.probe) for launch in cell.launches) == probes
