"""A damaged file or a closed pipe does not cost a run."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import benchlock
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.cli.commands import validate
from benchlock.records.folder import RunFolder
from benchlock.report import bundles
from made_up import write_run
from support import BENCHLOCK, ONCE, new_key, paced, run, write_manifest


def manifest():
    return write_manifest(ONCE | {"launches": 3}, model={"served_as": "m"}, engine=paced())


def verdict():
    return bundles.verify(Path("out.tar.gz"), Path("key.pub"), None)[0].verdict


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[: len(data) // 2],
        lambda _: b"",
        lambda data: bytes(len(data)),
        lambda data: data[:50] + b"\xff\xfe\x80" + data[50:],
        lambda _: b"[]",
        lambda data: data.replace(b"start_ns", b"stbrt_ns"),
    ],
)
def test_a_damaged_journal_file_costs_only_its_launch(spoil, caplog):
    write_run(Path("out"), [{}])
    Path("out/result.json").unlink()
    file = Path("out/journal/000001.json")
    file.write_bytes(spoil(file.read_bytes()))
    [cell] = benchlock.load("out").cells
    assert [each.launch for each in cell.launches] == [0, 2]
    assert "after 2 of 3 launches" in cell.reason
    assert "000001.json is damaged" in caplog.text
    assert file.exists()


def test_a_newer_releases_launch_is_not_taken_for_damage():
    write_run(Path("out"), [{}])
    Path("out/journal/000001.json").write_text('{"traces": [{"sensor": "new"}]}')
    with pytest.raises(MissingRequirementError, match="newer benchlock"):
        RunFolder(Path("out")).set_aside_damaged()


def test_a_stray_copy_is_no_launch_and_a_damaged_result_is_judged_again():
    result = write_run(Path("out"), [{}])
    shutil.copy("out/journal/000001.json", "out/journal/000001 copy.json")
    os.truncate("out/result.json", 100)
    assert benchlock.load("out") == result
    with pytest.raises(BadInputError, match="not valid JSON"):
        validate("out")


@pytest.mark.slow
@pytest.mark.parametrize(("where", "folder"), [([], "out"), (["--host", "local"], "out/local")])
def test_resume_sets_the_file_aside_and_repeats_that_launch(where, folder):
    words = ["run", manifest(), "--out", "out", "--runtime", "native", *where]
    run(*words)
    os.truncate(f"{folder}/journal/000003.json", 200)
    os.truncate(f"{folder}/manifest.lock", 0)
    assert "set aside" in run(*words, "--resume", "--key", new_key("key")).stderr
    names = sorted(each.name for each in Path(folder, "journal").iterdir())
    assert names == ["000001.json", "000002.json", "000003.json.damaged", "000004.json"]
    [cell] = benchlock.load(f"{folder}.tar.gz").cells
    assert (cell.status, [each.launch for each in cell.launches]) == ("ok", [0, 1, 2])


@pytest.mark.slow
def test_a_closed_pipe_changes_neither_the_bundle_nor_the_exit_code():
    reader, writer = os.pipe()
    os.close(reader)

    def code(*words):
        return subprocess.call([*BENCHLOCK, *words], stdout=writer, stderr=writer)

    assert code("run", manifest(), "--out", "out", "--key", new_key("key")) == 0
    assert verdict() == "trusted"
    assert code("verify", "out.tar.gz") == 1
    assert code("show", "nothing") == 2
    os.close(writer)
    run("show", "out", program=["sh", "-c", '"$@" >&- 2>&-', "sh", *BENCHLOCK])
