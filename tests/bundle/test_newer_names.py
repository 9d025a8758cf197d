"""A stored name that this version does not know was made by a newer benchlock."""

import json
import shutil
from pathlib import Path

import pytest

import benchlock
from benchlock.base.errors import MissingRequirementError
from benchlock.bundle import archive
from benchlock.cli.commands import validate
from benchlock.report import bundles
from benchlock.report.html.saving import write_report
from benchlock.run.reproduction import ReproductionDesign
from benchlock.run.request import Request
from support import ROOT, new_key, plan_of, run, signed_again

STORED = ROOT / "tests/stored/nvml.tar.gz"
BUNDLE, SIGNERS = Path("results/newer.tar.gz"), Path("key.pub")
# The key, and its value in the stored bundle.
NAMES = {
    "runtime": ("name", "native"),
    "engine kind": ("kind", "llama.cpp"),
    "workload": ("workload", "decode"),
    "GPU vendor": ("vendor", "nvidia"),
    "sensor": ("sensor", "nvml"),
    "check": ("name", "physics"),
}
IN_RESULT = ["runtime", "engine kind", "workload", "GPU vendor"]


def renamed(what, new="future"):
    key, old = NAMES[what]

    def rename(table):
        return table | {key: new} if table.get(key) == old else table

    return {
        name: json.dumps(json.loads(data, object_hook=rename)).encode()
        if name in ("plan.json", "result.json") or name.startswith("journal/")
        else data
        for name, data in archive.unpacked(STORED).items()
    }


def write_bundle(members):
    BUNDLE.parent.mkdir()
    BUNDLE.write_bytes(signed_again(members, new_key("key")))


def newer(what):
    return pytest.raises(MissingRequirementError, match=f"a newer benchlock: .* no {what} 'future'")


@pytest.mark.parametrize("what", NAMES)
def test_a_whole_bundle_is_neither_trusted_nor_called_tampered(what):
    write_bundle(renamed(what))
    with newer(what):
        bundles.publish(BUNDLE, SIGNERS, None)
    with newer(what):
        write_report([BUNDLE], Path("report.html"), None, SIGNERS, None)
    with newer(what):
        plan_of(Request(dry_run=True), ReproductionDesign(BUNDLE, SIGNERS, trust=True))


@pytest.mark.parametrize("what", IN_RESULT)
def test_a_result_asks_for_an_upgrade_in_each_of_its_forms(what):
    write_bundle(members := renamed(what))
    Path("unfinished").mkdir()
    Path("unfinished/plan.json").write_bytes(members["plan.json"])
    Path("result.json").write_bytes(members["result.json"])
    for path in (BUNDLE, Path("result.json"), Path("unfinished")):
        for action in (benchlock.load, validate):
            with newer(what):
                action(path)


def test_an_unfinished_run_with_an_unknown_sensor_is_not_judged():
    for name, data in renamed("sensor").items():
        if name != "result.json":
            Path("run", name).parent.mkdir(parents=True, exist_ok=True)
            Path("run", name).write_bytes(data)
    with newer("sensor"):
        benchlock.load("run")


def test_a_bundle_with_an_unknown_check_asks_for_an_upgrade():
    write_bundle(renamed("check"))
    with newer("check"):
        benchlock.load(BUNDLE)


def test_a_reproduction_names_an_unknown_workload_that_only_its_manifest_has():
    members = archive.unpacked(STORED)
    for name in ("plan.json", "result.json"):
        data = json.loads(members[name])
        data["manifest"]["benchmarks"].append({"workload": "future"})
        members[name] = json.dumps(data).encode()
    write_bundle(members)
    with newer("workload"):
        plan_of(Request(dry_run=True), ReproductionDesign(BUNDLE, SIGNERS))


@pytest.mark.parametrize("what", NAMES)
def test_wrong_hashes_or_a_wrong_signature_are_still_tampering(what):
    write_bundle(renamed(what))
    stored, whole = archive.unpacked(STORED), archive.unpacked(BUNDLE)
    for step, kept in {
        "hashes": ["SHA256SUMS", "SHA256SUMS.sig"],
        "signature": ["SHA256SUMS.sig"],
    }.items():
        BUNDLE.write_bytes(archive.packed(whole | {name: stored[name] for name in kept}))
        found, _ = bundles.verify(BUNDLE, STORED.with_name("key.pub"), None)
        assert (found.verdict, found.steps[-1].name) == ("tampered", step)


def test_a_name_that_is_no_text_is_damage():
    write_bundle(renamed("runtime", 7))
    found, _ = bundles.verify(BUNDLE, SIGNERS, None)
    assert (found.verdict, found.steps[-1].name) == ("tampered", "schema")


def test_the_commands_exit_with_3_and_a_site_leaves_it_out():
    write_bundle(renamed("runtime"))
    for words in (["show"], ["verify"], ["compare", STORED]):
        assert "made by a newer benchlock" in run(*words, BUNDLE, code=3).stderr
    shutil.copy(SIGNERS, "results/allowed_signers")
    said = run("site", "--results", "results", "--out", "site").stderr
    assert f"{BUNDLE} is left out: result.json was made by a newer benchlock" in said
