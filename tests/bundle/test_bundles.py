"""Signing and verifying, with the real OpenSSH."""

import codecs
import gzip
import io
import json
import re
import shutil
import socket
import subprocess
import tarfile
import tracemalloc
from pathlib import Path

import pytest

import benchlock
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.bundle import archive, contents, corrections, signing
from benchlock.report import bundles, formats
from benchlock.run.request import Request
from support import (
    inference_server,
    new_key,
    plan_of,
    run,
    run_in,
    signed_again,
    wait_until,
    write_manifest,
)

SECRET = "open-sesame-4711"


@pytest.fixture(scope="module")
def signed(tmp_path_factory):
    """A folder with a run in out/, its bundle, and the signer's key and list."""
    folder = tmp_path_factory.mktemp("signed")
    key = new_key(folder / "key")
    (folder / "signers").write_text(f"me {key.with_suffix('.pub').read_text()}")
    says = f"echo {socket.gethostname()} $HOME/x $MY_KEY; echo '{{\"decode_tok_s\": 5}}'"
    with inference_server() as url:
        run_in(
            folder,
            {"workload": "generate", "output_tokens": 4, "launches": 2, "repeats": 2},
            models={"m": {"served_as": "first=1"}},
            engines={
                "server": {"kind": "openai", "url": url},
                "own": {
                    "kind": "command",
                    "command": ["sh", "-c", says],
                    "env": {"MY_KEY": SECRET},
                },
            },
            words=["--key", key],
            code=0,
        )
    return folder


@pytest.fixture
def members(signed):
    return archive.unpacked(signed / "out.tar.gz")


def verified(signed, data):
    Path("b.tar.gz").write_bytes(data)
    found, _ = bundles.verify(Path("b.tar.gz"), signed / "signers", None)
    return found


def flaw(signed, data):
    found = verified(signed, data)
    assert (found.verdict, found.steps[-1].outcome) == ("tampered", "fail")
    return f"{found.steps[-1].name}: {found.steps[-1].detail}"


def with_result(members, edit):
    result = json.loads(members["result.json"])
    edit(result)
    return members | {"result.json": json.dumps(result).encode()}


def test_a_run_ends_with_a_bundle_that_is_trusted_and_opens(signed):
    done = run("verify", signed / "out.tar.gz", "--signers", signed / "signers")
    assert "7  figures" in done.stdout
    assert "trusted: signed by me" in done.stdout
    assert benchlock.load(signed / "out.tar.gz") == benchlock.load(signed / "out")


def test_stock_tools_alone_accept_it(signed):
    check = f"ssh-keygen -Y verify -f {signed}/signers -I me -n benchlock -s SHA256SUMS.sig"
    script = (
        f"tar -xzf {signed}/out.tar.gz && {check} < SHA256SUMS && sha256sum --strict -c SHA256SUMS"
    )
    assert "result.json: OK" in run(script, program=["sh", "-c"]).stdout


def test_signing_again_gives_the_same_bytes_and_says_that_launches_are_few(signed, caplog):
    again = bundles.sign(shutil.copytree(signed / "out", Path("copy")), signed / "key", None)
    assert again.read_bytes() == (signed / "out.tar.gz").read_bytes()
    assert "With two launches, run-to-run variation cannot be estimated." in caplog.text


def test_no_secret_home_or_host_name_is_in_it(members):
    everything = b"\n".join(members.values()).decode()
    assert "<host> ~/x <secret>" in everything
    assert SECRET not in everything
    assert f"{Path.home()}/" not in everything


def test_a_changed_byte_in_any_member_shows(signed, members):
    for name, data in members.items():
        middle = len(data) // 2
        changed = (
            data[:middle] + (b"B" if data[middle:].startswith(b"A") else b"A") + data[middle + 1 :]
        )
        said = flaw(signed, archive.packed(members | {name: changed}))
        assert said.startswith(
            "signature: " if signing.SUMS in name else f"hashes: {name} was changed"
        )


def test_an_added_or_removed_member_shows(signed, members):
    assert "notes was added" in flaw(signed, archive.packed(members | {"notes": b""}))
    del members["plan.json"]
    assert "plan.json is listed, but was removed" in flaw(signed, archive.packed(members))


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("result.json", tarfile.REGTYPE, "in the archive twice"),
        ("logs/x", tarfile.SYMTYPE, "is a link"),
        ("logs/x", tarfile.LNKTYPE, "is a link"),
        ("../x", tarfile.REGTYPE, "leaves the folder"),
        ("/x", tarfile.REGTYPE, "leaves the folder"),
    ],
)
def test_a_member_that_is_doubled_a_link_or_outside_is_refused(signed, members, name, kind, words):
    plain = io.BytesIO(gzip.decompress(archive.packed(members)))
    with tarfile.open(fileobj=plain, mode="a") as tar:
        member = tarfile.TarInfo(name)
        member.type, member.linkname = kind, "result.json"
        tar.addfile(member)
    assert words in flaw(signed, gzip.compress(plain.getvalue()))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        *((lambda whole, n=n: whole[:n], "truncated") for n in (0, 1, 2, 9, 900, -8, -1)),
        (lambda whole: whole[:900].ljust(len(whole), b"\0"), "truncated"),
        (lambda _: b"\n<!DOCTYPE html><title>404</title>", "an HTML page"),
        (lambda _: b"404: Not Found", "no whole tar.gz"),
        (gzip.decompress, "a plain tar"),
    ],
)
def test_a_download_that_went_wrong_is_called_that(signed, spoil, words):
    found = verified(signed, spoil((signed / "out.tar.gz").read_bytes()))
    assert found.verdict == "damaged"
    assert words in found.refusal(Path("b.tar.gz"))
    assert "tampered" not in formats.verification(found) + found.refusal(Path("b.tar.gz"))
    with pytest.raises(BadInputError, match=words):
        benchlock.load("b.tar.gz")


def test_a_damaged_journal_file_is_neither_signed_nor_excused_in_a_bundle(signed, members):
    cut = {"journal/000001.json": members["journal/000001.json"][:200]}
    assert "000001.json is not JSON" in flaw(signed, signed_again(members | cut, signed / "key"))
    copy = shutil.copytree(signed / "out", Path("copy"))
    (copy / "journal/000001.json").write_bytes(b"")
    with pytest.raises(BadInputError, match="Repeat its launch with --resume"):
        bundles.sign(copy, signed / "key", None)


def test_an_archive_that_goes_on_is_refused(signed, members):
    whole = archive.packed(members)
    assert "more after the archive's last member" in flaw(signed, whole + whole)


def test_an_archive_that_unpacks_past_the_limit_is_refused_in_little_memory(signed):
    huge = gzip.compress(bytes(1 << 24)) * 600
    tracemalloc.start()
    said = flaw(signed, huge)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "past the limit of 256" in said
    assert peak < 20e6


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda r: r["cells"][1]["metrics"]["decode_tok_s"].update(mean=5.001), "mean is 5.001"),
        (lambda r: r["cells"][0]["checks"][0].update(outcome="unknown"), "outcome is unknown"),
        (lambda r: r["environment"]["hardware"].update(title="H100"), "title is H100"),
        (lambda r: r["cells"].pop(), "cells is"),
    ],
)
def test_an_edited_result_shows_though_it_was_signed_again(signed, members, edit, words):
    said = flaw(signed, signed_again(with_result(members, edit), signed / "key"))
    assert said.startswith("figures: the result does not follow from the samples")
    assert words in said


def test_an_older_method_passes_with_its_corrections(signed, members, monkeypatch):
    monkeypatch.setattr(contents, "METHOD", contents.METHOD + 1)
    old = with_result(members, lambda r: r["cells"][1]["metrics"]["decode_tok_s"].update(mean=6.0))
    found = verified(signed, signed_again(old, signed / "key"))
    assert found.verdict == "trusted"
    assert found.corrections == ["cells[1].metrics.decode_tok_s.mean is 6.0, and should be 5.0"]
    assert found.summary == ["test 2 (own m generate 512+4): decode_tok_s was 6, and is 5"]


def test_corrections_are_summed_up_by_figure_and_check_with_their_reasons(signed):
    old = benchlock.load(signed / "out")
    cell = old.cells[1]
    failed = cell.checks[0].model_copy(update={"name": "new", "outcome": "fail", "detail": "why"})
    metrics = {name: value for name, value in cell.metrics.items() if name != "decode_tok_s"}
    changes = {"metrics": metrics, "unknown": cell.unknown | {"decode_tok_s": "no count"}}
    changes |= {"status": "invalid", "reason": "why", "checks": [failed, *cell.checks]}
    new = old.model_copy(update={"cells": [old.cells[0], cell.model_copy(update=changes)]})
    assert [line.partition("): ")[2] for line in corrections.summary(old, new)] == [
        "status was ok, and is invalid: why",
        "checks.new was absent, and is fail: why",
        "decode_tok_s was 5, and is absent: no count",
    ]


@pytest.mark.parametrize("key", ["schema", "method"])
def test_a_later_releases_bundle_asks_for_an_upgrade(signed, members, key):
    later = with_result(members, lambda result: result.update({key: 99}))
    with pytest.raises(MissingRequirementError, match="99 needs a later benchlock"):
        verified(signed, signed_again(later, signed / "key"))


def test_another_signer_is_valid_but_unknown_even_with_its_key_inside(signed, members):
    other = new_key("other")
    inside = members | {"allowed_signers": b"me " + Path("other.pub").read_bytes()}
    found = verified(signed, signed_again(inside, other))
    assert (found.verdict, found.signer, len(found.steps)) == ("unknown signer", None, 7)
    del members[signing.SIGNATURE]
    assert verified(signed, archive.packed(members)).verdict == "unsigned"


def test_a_signature_for_another_namespace_is_refused(signed, members, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(signing, "NAMESPACE", "git")
        data = signed_again(members, signed / "key")
    assert "another namespace" in flaw(signed, data)


@pytest.mark.parametrize(
    ("form", "signer"),
    [
        (lambda key: f"{key}\n".encode(), "alice"),
        (lambda key: json.dumps([{"id": 1, "key": key}]).encode(), "alice"),
        (lambda key: codecs.BOM_UTF8 + f"# us\r\n\r\nbob {key}\r\n".encode(), "bob"),
        (lambda key: f"bob {key}\r\n".encode("utf-16"), "bob"),
        (lambda key: f'bob namespaces="git" {key}\n'.encode(), None),
        (lambda key: f'bob valid-before="20200101" {key}\n'.encode(), None),
    ],
)
def test_keys_are_read_as_github_serves_them_and_as_people_save_them(signed, form, signer):
    Path("alice.keys").write_bytes(form(" ".join((signed / "key.pub").read_text().split()[:2])))
    assert bundles.verify(signed / "out.tar.gz", Path("alice.keys"), None)[0].signer == signer


def test_a_key_with_a_passphrase_signs_by_asking_and_through_the_agent(signed, monkeypatch):
    key = new_key("key", "a long phrase")
    Path("ask").write_text("#!/bin/sh\necho a long phrase\n")
    Path("ask").chmod(0o755)
    asking = {"SSH_ASKPASS": str(Path("ask").absolute()), "SSH_ASKPASS_REQUIRE": "force"}
    with subprocess.Popen(["ssh-agent", "-D", "-a", "agent"], stdout=subprocess.DEVNULL) as agent:
        try:
            monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
            with monkeypatch.context() as patch:
                for name, value in asking.items():
                    patch.setenv(name, value)
                wait_until(Path("agent").exists)
                asked = bundles.sign(signed / "out", key, Path("asked.tar.gz"))
                subprocess.run(["ssh-add", "-q", key], check=True)
            key.unlink()
            held = bundles.sign(signed / "out", Path("key.pub"), Path("held.tar.gz"))
        finally:
            agent.terminate()
    assert asked.read_bytes() == held.read_bytes()
    assert bundles.verify(held, Path("key.pub"), "me")[0].signer == "me"


def test_a_wrong_key_or_an_edited_run_is_not_signed(signed):
    with pytest.raises(BadInputError, match="no SSH key"):
        bundles.sign(signed / "out", signed / "mine.toml", Path("b.tar.gz"))
    copy = shutil.copytree(signed / "out", Path("copy"))
    next(copy.glob("journal/*")).unlink()
    with pytest.raises(BadInputError, match="does not follow from the samples"):
        bundles.sign(copy, signed / "key", Path("b.tar.gz"))
    assert not Path("b.tar.gz").exists()


def test_only_a_trusted_bundle_is_published(signed):
    assert "allowed_signers" in run("publish", signed / "out.tar.gz", code=1).stderr
    Path("results").mkdir()
    shutil.copy(signed / "signers", "results/allowed_signers")
    path = Path(run("publish", signed / "out.tar.gz").stdout.strip())
    assert (path.parent, path.name[:5]) == (Path("results/cpu"), "mine-")
    assert path.read_bytes() == (signed / "out.tar.gz").read_bytes()


def test_publishing_with_the_signers_own_key_lists_that_key(signed):
    bundle = signed / "out.tar.gz"
    assert bundles.publish(bundle, None, "me", new_key("other"))[1] is None
    assert not Path("results").exists()
    for _ in range(2):
        _, path = bundles.publish(bundle, None, "me", Path(shutil.copy(signed / "key", ".")))
    listed = Path("results/allowed_signers")
    assert bundles.verify(path, listed, None)[0].signer == "me"
    assert listed.read_text().count("\nme ") == 1


def test_a_remote_servers_name_is_not_stored():
    engine = {"kind": "openai", "url": "http://GPU-box.invalid:8000/v1"}
    name = write_manifest({"workload": "generate"}, engine=engine, model={"served_as": "x"})
    redactor = plan_of(Request(name)).redactor
    assert re.fullmatch(r"http://server-\w{4}\.invalid:8000/v1", redactor.data(engine)["url"])
    assert redactor.prose("no route to gpu-box.invalid") == "no route to <host>"
