"""Fleets of this machine and of servers. test_remote.py has those with Docker hosts."""

import json
from pathlib import Path

import pytest

import benchlock
from benchlock.base.errors import BadInputError
from benchlock.engines.service import free_port
from benchlock.manifest.fleet import members
from support import ONCE, inference_server, new_key, paced, run, start, wait_until, write_manifest

RUN = ("run", "mine.toml", "--out", "out")
BRIEF = ONCE | {"prompt_tokens": 32, "output_tokens": 8, "launches": 2}
WIDE = {"COLUMNS": "200"}


def test_a_server_joins_with_its_own_tag_and_one_that_is_down_costs_only_its_cells():
    own = {"near": {"engines": {"e": {"env": {"SPEED": "50"}}}}}
    write_manifest(BRIEF, model={"served_as": "any"}, engine=paced(), hosts=own)
    with inference_server() as url:
        Path("hosts.toml").write_text(
            f'[hosts.near]\naddress = "local"\n'
            f'[hosts.box]\naddress = "{url}/v1"\nmodels = {{ m = "plain" }}\n'
        )
        hosts = ("--fleet", "hosts.toml", "--host", f"down=http://127.0.0.1:{free_port()}/v1")
        done = run(*RUN, *hosts, "--key", new_key("key"), code=1, env=WIDE)
        print(done.stdout)
        again = json.loads(run(*RUN, *hosts, "--resume", "--json", code=1).stdout)
        assert "changed" in run(*RUN, *hosts, "--resume", "--set=repeats=2", code=2).stderr
    near, box, down = (benchlock.load(f"out/{name}") for name in ("near", "box", "down"))
    assert [each.cells[0].status for each in (near, box, down)] == ["ok", "ok", "failed"]
    assert near.cells[0].metrics["decode_tok_s"].mean == pytest.approx(50, rel=0.01)
    assert (len(near.cells[0].launches), "hosts" in near.manifest) == (2, False)
    assert box.cells[0].launches[0].evidence.request["model"] == "plain"
    assert not box.environment.engines["openai"].pinned
    assert "cannot rebuild its software, or read its sensors" in done.stdout
    [ratio] = again["comparisons"][0]["cells"][0]["ratios"].values()
    assert f"{ratio['ratio']:.2f}x" in done.stdout
    assert again["hosts"]["box"]["result"]["run_id"] == box.run_id
    run("verify", "out/box.tar.gz", "--signers", "key.pub")
    assert "out/near" in run("show", "out", code=2).stderr


def far(url):
    """The same server, under a spelling of its address that benchlock takes for another machine."""
    return url.replace("127.0.0.1", "127.1") + "/v1"


@pytest.mark.slow
def test_a_server_on_loopback_is_not_measured_beside_a_run_on_this_machine():
    write_manifest(BRIEF, model={"served_as": "plain"}, engine=paced(HANG=1))
    Path("counter.hang").touch()
    with inference_server() as url, start("run", "mine.toml", "--out", "first") as first:
        wait_until(Path("counter").exists)
        with start(*RUN, "--host", f"box={url}/v1") as second:
            has_waited = any(b"Waiting for another benchmark" in line for line in second.stderr)
            Path("counter.hang").unlink()
            second.communicate()
        first.communicate()
    assert (has_waited, first.returncode, second.returncode) == (True, 0, 0)


@pytest.mark.slow
def test_hosts_work_at_once_but_one_machine_measures_for_one_run_at_a_time():
    write_manifest(BRIEF, model={"served_as": "plain"}, engine=paced(HANG=1))
    Path("counter.hang").touch()
    with inference_server() as url, start(*RUN, "--host=local", f"--host=box={far(url)}") as first:
        wait_until(lambda: Path("out/box/result.json").exists() and Path("counter").exists())
        with start("run", "mine.toml", "--out", "other") as second:
            assert any(b"Waiting for another benchmark" in line for line in second.stderr)
            assert Path("counter").stat().st_size == 1
            Path("counter.hang").unlink()
            second.communicate()
        first.communicate()
    assert (first.returncode, second.returncode) == (0, 0)
    ours, theirs = (benchlock.load(each).cells[0].launches for each in ("out/local", "other"))
    assert ours[-1].started_at < theirs[0].started_at


def test_hosts_are_named_by_their_addresses_unless_told_otherwise():
    given = ["ssh://me@a:2222", "ssh://a", "v100=ssh://b", "lab", "http://[::1]:11434"]
    found = members(given, None)
    assert list(found) == ["a", "a-2", "v100", "lab", "__1"]
    assert (found["lab"].way, found["__1"].engine.kind) == ("docker", "ollama")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("ssh://-oProxyCommand=x", "this is no address"),
        ("me@box", "Write ssh://"),
        ("tcp://a:2375", "Docker context"),
        ("../up=ssh://a", "no address"),
        (".hidden=ssh://a", "cannot name a host"),
        ("http://me:secret@a", "may not hold a user"),
    ],
)
def test_a_bad_address_is_refused(text, complaint):
    with pytest.raises(BadInputError, match=complaint):
        members([text], None)


@pytest.mark.slow
def test_a_bad_fleet_is_refused_before_any_host_is_reached():
    write_manifest()
    for text, complaint in {
        '[hosts.a]\nadress = "local"': 'Did you mean "address"',
        '[hosts.a]\naddress = "local"\ngres = "gpu:1"': '"gres" is for a slurm host',
    }.items():
        Path("f.toml").write_text(text)
        assert complaint in run(*RUN, "--host", "f.toml", code=2).stderr
    assert "no context" in run(*RUN, "--host", "nowhere", "--dry-run", code=2).stderr
    assert "docs/fleets.md" in run(*RUN, env={"BENCHLOCK_FLEET": "fleet.toml"}, code=2).stderr
    assert not Path("out").exists()
