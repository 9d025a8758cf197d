"""Options of different features, used together."""

from pathlib import Path

import pytest

from benchlock.base.errors import BadInputError
from benchlock.bundle.signing import SIGNATURE
from benchlock.manifest.fleet import members
from benchlock.run.ab import AbDesign
from benchlock.run.fleet import run_fleet
from benchlock.run.read import open_manifest, read
from benchlock.run.request import Request
from benchlock.run.stored_engines import StoredEngines
from support import ONCE, inference_server, measured, plan_of, run, write_manifest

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


def test_a_hosts_password_is_not_repeated():
    with pytest.raises(BadInputError, match=r"^(?!.*hunter2).*may not hold a user"):
        members(["http://me:hunter2@127.0.0.1:1/v1"], None)


@pytest.mark.slow
def test_a_reproduction_keeps_no_image_that_its_origin_does_not_name(model):
    with inference_server() as url:
        settings = ["launches=1", "repeats=1", "warmup=0", "probe=false", "output_tokens=2"]
        run_plan = plan_of(Request(url, models=["plain"], settings=settings, runtime="native"))
        measured(run_plan)
    document = open_manifest(
        write_manifest(ONCE, engine={"kind": "llama.cpp", "source": "image:x"})
    )
    engines = StoredEngines(document, run_plan.folder.plan(), {})
    assert engines.without_absent_builds(document.manifest).engines["e"].source is None


@pytest.mark.slow
def test_an_earlier_ab_is_done_again_with_the_tests_that_it_chose():
    sizes = ["--output-tokens=2,4", "--only=output_tokens=2", "--set=repeats=1", "--pairs=1"]
    with inference_server() as url:
        run("ab", url, "--model=plain", "--model=deaf", *sizes, "--set=probe=false", "--out=one")
        cells = plan_of(Request("one", command="ab"), AbDesign()).experiment.runnable
    assert [cell.output_tokens for cell in cells] == [2, 2]
