"""Studies that the last release stored still verify, and edited ones do not."""

import json
import sys
from pathlib import Path

import pytest

from benchlock.analysis.study import concluded
from benchlock.base.errors import BadInputError
from benchlock.bundle import archive, study_contents, verification
from benchlock.bundle.archive import FlawError
from benchlock.bundle.results import opened
from benchlock.report import formats
from support import ROOT, run

STORED = ROOT / "tests/stored/studies"
CULPRIT = "1e2841741170"


def members_of(name, edit=lambda _: None):
    members = archive.unpacked(STORED / f"{name}.tar.gz")
    edit(study := json.loads(members["study.json"]))
    return members | {"study.json": json.dumps(study).encode()}


def folder_of(members):
    for name, content in members.items():
        Path("study", name).parent.mkdir(parents=True, exist_ok=True)
        Path("study", name).write_bytes(content)
    return Path("study")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("capacity", "concurrency", 2),
        # Method 3 answered 21, although the server has 20 slots.
        ("capacity-20", "concurrency", 20),
        ("tune", "settings", {"threads": 6, "ubatch": 1024}),
        ("bisect", "change_percent", pytest.approx(-10, abs=0.5)),
    ],
)
def test_a_study_of_method_3_is_trusted_and_shows_todays_answer(name, key, value):
    bundle = STORED / f"{name}.tar.gz"
    verified, contents = verification.verify(bundle, f"me {(STORED / 'key.pub').read_text()}")
    assert verified.verdict == "trusted"
    for whole in (contents.study, opened(bundle), opened(folder_of(members_of(name)))):
        assert json.loads(formats.study(whole, "json"))["answer"][key] == value
        assert "Inconclusive" not in formats.study(whole, "md")
    if name == "bisect":
        assert contents.study.study.answer.commit.startswith(CULPRIT)


@pytest.mark.parametrize(
    ("words", "needed", "unneeded"),
    [
        (["--help"], "benchlock.studies.tune.command", "pydantic"),
        (
            ["verify", STORED / "tune.tar.gz", "--signers", STORED / "key.pub"],
            "scipy",
            "benchlock.run",
        ),
    ],
)
def test_help_and_verify_do_not_load_the_pipeline(words, needed, unneeded):
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
        "from benchlock.cli.main import main; main()"
    )
    loaded = run(*words, program=[sys.executable, "-c", script]).stderr.split()
    assert needed in loaded
    assert unneeded not in loaded


def answer(**changes):
    return lambda study: study["answer"].update(changes)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("capacity", answer(concurrency=99)),
        ("capacity", lambda study: study.update(method=2)),
        ("capacity", lambda study: study.update(status="running")),
        ("capacity", lambda study: study.update(status="inconclusive", answer=None)),
        ("capacity", lambda study: study["question"]["cell"].update(max_e2e_ms=1)),
        ("capacity", lambda study: (study["rounds"].pop(), study["asked"].pop())),
        ("capacity-20", lambda study: study.update(method=4)),
        ("tune", answer(tok_s=9999.0)),
        ("tune", answer(command="rm -r ~")),
        ("tune", lambda study: study["question"].update(goal="prefill_tok_s")),
        ("tune", lambda study: study["question"]["candidates"].clear()),
        ("bisect", answer(change_percent=-50.0)),
    ],
)
def test_an_edited_study_is_refused_whatever_method_it_claims(name, edit):
    members = members_of(name, edit)
    with pytest.raises(FlawError):
        study_contents.examined(members, study_contents.stated(members))
    with pytest.raises(BadInputError):
        opened(folder_of(members))


@pytest.mark.parametrize(
    ("path", "is_path"),
    [
        ("~/models/x.gguf", True),
        ("~/'a b'/x.gguf", True),
        ("'/mnt/<user>/it'\"'\"'s; -c.gguf'", True),
        ("/m/x.gguf; echo EDITED; true", False),
        ("/m/x.gguf --lora evil.gguf", False),
        ("$(reboot)", False),
        ("'a' && reboot && echo 'b'", False),
        ("/m/x.gguf\nreboot", False),
    ],
)
def test_only_a_path_may_differ_in_a_command_of_method_3(path, is_path):
    def command(weights):
        return study_contents.method_3_form(f"llama-server -m {weights} -c 4096")

    assert (command(path) == command("./x.gguf")) == is_path


def test_rounds_from_two_servers_at_one_url_give_no_answer():
    whole = study_contents.stated(members_of("capacity"))
    for result, version in zip(whole.results, "111122", strict=True):
        launches = result.cells[0].launches
        evidence = launches[0].evidence.model_copy(update={"version": version})
        launches[0] = launches[0].model_copy(update={"evidence": evidence})
    study = concluded(whole.study, whole.results)
    assert study.answer is None
    assert "version changed" in study.reason
