import json
import struct
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.units import MIB
from benchlock.models import download
from benchlock.models.origin import Piece
from fetching import fetch, pinned, sha256
from generated import Llama, write_model


@pytest.fixture
def offered(hub, model):
    hub.commit({"m.gguf": model.read_bytes()})
    return sha256(model)


def fetched():
    return fetch(hub="owner/model")[0].sha256


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize("route", ["/revision/", "/resolve/"])
@pytest.mark.parametrize(
    ("status", "headers", "waits"),
    [
        (429, {"Retry-After": 7}, [8, 8]),
        (503, {"Retry-After": 7}, [8, 8]),
        (429, {"RateLimit": '"api";r=0;t=55'}, [56, 56]),
        (429, {"Retry-After": "soon"}, [1, 2]),
        (429, {}, [1, 2]),
    ],
)
def test_a_rate_limit_is_waited_out(hub, offered, route, status, headers, waits):
    hub.first_answers[route] = [({}, status, headers)] * 2
    assert (fetched(), hub.waits) == (offered, waits)


def test_a_rate_limit_on_the_list_of_files_is_waited_out(hub, offered, monkeypatch):
    monkeypatch.setattr(time, "sleep", hub.waits.append)
    hub.first_answers["/tree/"] = [({}, 429, {"Retry-After": 7})]
    assert (fetched(), sum(hub.waits)) == (offered, 8)


def test_a_wait_may_be_given_as_a_date(hub, offered):
    until = time.time() + 200
    hub.first_answers["/"] = [({}, 429, {"Retry-After": formatdate(until, usegmt=True)})]
    assert fetched() == offered
    [seconds] = hub.waits
    assert until - time.time() <= seconds <= 201


@pytest.mark.parametrize(("seconds", "times"), [(3600, 0), (2, download.MAX_WAITS)])
def test_a_limit_that_is_too_long_is_named(hub, offered, seconds, times):
    hub.first_answers["/"] = [({}, 429, {"Retry-After": seconds})] * 99
    with pytest.raises(MissingRequirementError, match=f"limiting requests.*wait of {seconds} s"):
        fetched()
    assert len(hub.waits) == times


def test_a_file_too_large_for_one_answer_comes_in_ranges(hub, offered, model, monkeypatch):
    hub.most_bytes = 50_000
    monkeypatch.setattr(download, "RANGE_BYTES", hub.most_bytes)
    assert fetched() == offered
    starts = [start for _, start in hub.downloads]
    assert starts == list(range(0, model.stat().st_size, 50_000)) != [0]


def test_a_server_may_ignore_ranges(hub, offered, monkeypatch):
    monkeypatch.setattr(download, "RANGE_BYTES", 50_000)
    hub.cut_after = 70_000
    with pytest.raises(MissingRequirementError, match="cut short"):
        fetched()
    hub.cut_after, hub.ignores_ranges, hub.downloads = None, True, []
    assert (fetched(), hub.downloads) == (offered, [("m.gguf", 0)])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((b"<p>Sign in", 200, {"Content-Type": "text/html"}), "a web page"),
        ((b"x", 206, {"Content-Range": "bytes 9-9/99"}), "another part"),
        ((bytes(2 * MIB), 200), "more than the file's size"),
        (({}, 500), "HTTP 500"),
    ],
    ids=["page", "other range", "too long", "error"],
)
def test_an_answer_that_is_not_the_file_is_named_and_not_kept(hub, offered, answer, cause):
    hub.first_answers["/resolve/"] = [answer] * download.MAX_ATTEMPTS
    with pytest.raises(MissingRequirementError, match=cause):
        fetched()
    assert (fetched(), hub.downloads) == (offered, [("m.gguf", 0)])


def test_a_cut_download_goes_on_in_the_next_run(hub, tmp_path):
    large = write_model(tmp_path / "large.gguf", Llama(width=256, hidden=1024))
    hub.commit({"m.gguf": large.read_bytes()})
    hub.cut_after = 2 * MIB
    with pytest.raises(MissingRequirementError, match=r"was cut short\. It stopped at 2 MiB"):
        fetched()
    hub.cut_after, hub.downloads = None, []
    assert (fetched(), hub.downloads) == (sha256(large), [("m.gguf", 2 * MIB)])


def test_a_cut_file_in_the_cache_is_completed(hub, offered):
    cut(fetch(hub="owner/model")[1][offered], 1000)
    assert (fetched(), hub.downloads[1:]) == (offered, [("m.gguf", 1000)])


def test_a_cut_file_in_the_users_store_is_named_or_passed_over(hub, offered, model, tmp_path):
    source = {"hub": "owner/model", "revision": hub.main}
    snapshot = tmp_path / "theirs/models--owner--model/snapshots" / hub.main
    snapshot.mkdir(parents=True)
    (snapshot / "m.gguf").symlink_to(blob := model.rename(tmp_path / offered))
    cut(blob, 9000)
    hub.token = "the hub refuses everything"
    with pytest.raises(BadInputError, match="cut short, at 9,000 bytes"):
        fetch(**source)
    hub.token = None
    assert (fetch(**source)[0].sha256, blob.stat().st_size) == (offered, 9000)


def test_a_cut_gguf_is_not_called_another_model(empty_cache, model):
    pinned(path="model.gguf")
    cut(model, -4096)
    with pytest.raises(BadInputError, match=r"not a whole GGUF file \(it was cut short"):
        fetch(path="model.gguf")


def test_a_gguf_is_known_to_be_cut_wherever_it_ends(model):
    size = model.stat().st_size
    for end in (size - 1, size // 2, *range(9001, 200, -1100), *range(120, -1, -3)):
        cut(model, end)
        with pytest.raises(BadInputError, match=f"cut short, at {end:,} bytes"):
            Piece.local(model.name, model).gguf_header()


@pytest.mark.parametrize("end", [20, -1])
def test_cut_safetensors_are_not_called_another_model(empty_cache, end):
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 64]}}).encode()
    Path("config.json").write_text("{}")
    Path("model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(64))
    pinned(path=".", format="safetensors")
    cut(Path("model.safetensors"), end)
    with pytest.raises(BadInputError, match=r"model\.safetensors was cut short"):
        fetch(path=".", format="safetensors")
