"""The project's own parsers: packets may be cut anywhere, and what is written reads back.

test_properties.py has the archive, and test_engines.py the stamps of a stream's events.
"""

import base64
import csv
import io
import itertools
import json
import shlex
import socket
import subprocess
import tempfile
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev
from unittest import mock

import pytest
import tomli_w
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchlock.analysis.judge import judge
from benchlock.base.units import SECOND
from benchlock.bundle import signing
from benchlock.bundle.importers import reader
from benchlock.bundle.importers.result import result_of
from benchlock.engines.adapter import Pace
from benchlock.engines.client.events import DONE, events
from benchlock.engines.client.receiver import Exchange, Receiver
from benchlock.engines.client.transport import Wire
from benchlock.manifest.model_source import Lock, Locked
from benchlock.manifest.overrides import parse_setting
from benchlock.records.folder import RunFolder
from benchlock.records.redaction import Redactor
from benchlock.report.formats import FORMATS
from benchlock.run import destination
from benchlock.run.read import open_manifest
from support import decodes, make_entry, make_params, make_plan

WORD = st.text("abcXYZ019_-", min_size=1, max_size=12)
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1)
SHA256 = st.binary(min_size=32, max_size=32).map(bytes.hex)
SCALAR = st.booleans() | st.integers(-(2**53), 2**53) | st.floats(-1e9, 1e9) | st.text()
EVENTS = st.lists(st.dictionaries(WORD, SCALAR, min_size=1, max_size=3), min_size=1, max_size=5)
FRAMES = st.sampled_from(
    [
        "data: {}\n\n",
        "data:{}\r\n\r\n",
        ": ping\nevent: message\nid: 1\ndata: {}\r\r",
        "{}\n",
        "{}\r\n",
    ]
)
SECONDS = st.lists(st.floats(0.5, 50), min_size=2, max_size=4)


def cut(data, draws):
    places = draws.draw(st.sets(st.integers(1, len(data) - 1), max_size=8))
    return [data[start:end] for start, end in itertools.pairwise([0, *sorted(places), None])]


def stream_of(sent, frame):
    """Its bytes, and the events that are due."""
    text = "".join(frame.format(json.dumps(event, ensure_ascii=False)) for event in sent)
    if "data:" in frame:
        return (text + frame.format("[DONE]")).encode(), [*sent, DONE]
    return text.encode(), sent


@given(EVENTS, FRAMES, st.data())
def test_a_stream_gives_the_same_events_wherever_it_is_cut(sent, frame, draws):
    body, due = stream_of(sent, frame)
    for packets in (cut(body, draws), [bytes([byte]) for byte in body]):
        ends = array("q", itertools.accumulate(map(len, packets)))
        exchange = Exchange(body=bytearray(body), stamps=ends, lengths=ends)
        assert [event for _, event in events(exchange)] == due


def received(packets):
    """Each packet is sent once the client has stamped the last, so that none are joined."""
    stamped, original = threading.Semaphore(0), Receiver._take  # noqa: SLF001

    def take(*arguments):
        original(*arguments)
        stamped.release()

    def serve():
        listener.accept()[0].close()  # the client first finds an address that answers
        with listener.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.recv(1 << 16)
            for packet in packets:
                connection.sendall(packet)
                assert stamped.acquire(timeout=60)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(60)
        served = pool.submit(serve)
        wire = Wire(f"http://127.0.0.1:{listener.getsockname()[1]}", {}, 60, time.monotonic_ns)
        with mock.patch.object(Receiver, "_take", take):
            [exchange] = wire.post("/", 1, lambda _: ({}, 1), Pace())
        stamped.release(len(packets))  # if the client ended early, the server must not wait
        served.result()
    return exchange


@settings(max_examples=50)
@given(EVENTS, FRAMES, st.sampled_from(["length", "chunks", "close"]), st.data())
def test_an_http_answer_gives_the_same_events_wherever_it_is_cut(sent, frame, ending, draws):
    body, due = stream_of(sent, frame)
    header = b"Content-Length: %d" % len(body) if ending == "length" else b"Connection: close"
    if ending == "chunks":
        header = b"Transfer-Encoding: chunked"
        body = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in [*cut(body, draws), b""])
    packets = cut(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n%b" % (header, body), draws)
    exchange = received(packets)
    assert (exchange.status, exchange.error, len(exchange.stamps)) == (200, None, len(packets))
    assert [event for _, event in events(exchange)] == due


LOCKED = st.builds(
    Locked, revision=st.none() | TEXT, sha256=SHA256, source_sha256=st.none() | SHA256
)


@given(st.dictionaries(TEXT, LOCKED, max_size=3))
def test_a_lock_reads_back(models):
    lock = Lock(schema=1, models=models)
    Path("m.lock").write_bytes(lock.text().encode())
    assert Lock.read(Path("m.lock")) == lock


@settings(max_examples=30)
@given(TEXT.filter(str.strip), st.dictionaries(st.sampled_from("AB"), TEXT), st.integers(1, 10**5))
def test_the_manifest_in_a_run_folder_reads_back(prompt, env, tokens):
    written = {
        "schema": 1,
        "name": "mine",
        "models": {"m": {"path": "m.gguf"}},
        "engines": {"e": {"kind": "llama.cpp", "env": env}},
        "prompts": {"p": {"text": prompt}},
        "benchmarks": [{"workload": "generate", "prompt": "p", "output_tokens": tokens}],
    }
    Path("mine.toml").write_bytes(tomli_w.dumps(written).encode())
    manifest = open_manifest("mine.toml").manifest
    plan = make_plan(make_params()).model_copy(update={"manifest": manifest.as_written()})
    destination.write_plan(RunFolder(Path("out")), plan, {})
    again = open_manifest("out/manifest.toml").manifest
    assert (again, again.prompts["p"].text, again.engines["e"].env) == (manifest, prompt, env)


@settings(max_examples=20)
@given(st.dictionaries(WORD.map("f{}".format), st.binary(), min_size=1, max_size=4))
def test_our_hashes_and_sha256sums_are_read_by_each_other(members):
    for name, data in members.items():
        Path(name).write_bytes(data)
    check = ["sha256sum", "--check", "--strict"]
    said = subprocess.check_output(check, input=signing.text_for(members)).decode()
    assert said.splitlines() == [f"{name}: OK" for name in sorted(members)]
    for mode in ("--text", "--binary"):
        theirs = members | {signing.SUMS: subprocess.check_output(["sha256sum", mode, *members])}
        assert signing.check_hashes(theirs) == f"{len(members)} files have their listed hashes"


# The redactor rewrites paths, so these have none.
SAID = st.text(st.characters(codec="utf-8", min_codepoint=128) | st.sampled_from('\\"\nud8'))


@settings(max_examples=30)
@given(st.lists(st.tuples(SECONDS, SAID), min_size=1, max_size=12))
def test_a_journal_reads_back_in_its_order(launches):
    entries = [
        make_entry(decodes(*seconds, launch=n), launch=n, error=f"\\ud800 \U0001f600 {said}")
        for n, (seconds, said) in enumerate(launches)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder, redactor = RunFolder(Path(scratch)), Redactor.for_this_machine()
        for entry in entries:
            folder.append(folder.next_number(), entry, redactor)
        assert folder.journal() == entries


def measured(seconds, tokens=128, **params):
    plan = make_plan(make_params(output_tokens=tokens, repeats=len(seconds), **params))
    return judge(plan, [make_entry(decodes(*seconds, tokens=tokens))])


@settings(max_examples=50)
@given(SECONDS, st.lists(st.text("ab ,;\"'\\±", min_size=1), max_size=3))
def test_csv_reads_back_with_every_digit(seconds, args):
    result = measured(seconds, args=args)
    read = list(csv.DictReader(io.StringIO(FORMATS["csv"](result))))
    means = {name: metric.mean for name, metric in result.cells[0].metrics.items()}
    assert {row["metric"]: float(row["mean"]) for row in read} == means
    assert [shlex.split(row["args"]) for row in read] == [args for _ in means]


@settings(max_examples=50)
@given(SECONDS, st.integers(40, 100), st.integers(0, 64), st.sampled_from([64, 512]))
def test_a_scoreboard_reads_back_through_the_importer(seconds, tokens, depth, ubatch):
    result = measured(seconds, tokens, depth=depth, ubatch=ubatch)
    [cell] = result_of(reader.read(FORMATS["scoreboard"](result), "in"), "in", None).cells
    ours, theirs = (side.metrics["decode_tok_s"] for side in (result.cells[0], cell))
    assert (theirs.mean, theirs.stdev or 0) == pytest.approx((ours.mean, ours.stdev), abs=0.00501)
    read = cell.params.output_tokens, cell.params.depth, cell.params.ubatch or 512
    assert read == (tokens, depth, ubatch)


@given(st.lists(st.integers(10**3, 10**12), min_size=2, max_size=6), st.booleans())
def test_what_llama_bench_prints_is_imported_however_uneven_its_repeats(lengths, with_samples):
    rates = [128 * SECOND / length for length in lengths]
    row = {"n_gen": 128, "avg_ns": int(fmean(lengths)), "stddev_ns": int(stdev(lengths))}
    row |= {"avg_ts": round(fmean(rates), 6), "stddev_ts": round(stdev(rates), 6)}
    row |= {"samples_ns": lengths} if with_samples else {}
    [cell] = result_of(reader.read(json.dumps(row), "in"), "in", None).cells
    assert cell.metrics["decode_tok_s"].mean == pytest.approx(fmean(rates), abs=1e-6, rel=1e-9)


KEY = st.binary(min_size=32, max_size=32).map(
    lambda key: f"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAA{base64.b64encode(b' ' + key).decode()}"
)


@given(st.lists(st.tuples(st.none() | WORD, KEY), min_size=1), st.sampled_from(["\n", "\r\n"]))
def test_a_list_of_signers_reads_back(listed, end):
    lines = [f"{name} {key}" if name else key for name, key in listed]
    Path("keys").write_bytes(end.join(["# trusted", "", *lines]).encode())
    allowed = signing.allowed_signers(Path("keys"), "bare")
    assert allowed.splitlines() == [f"{name or 'bare'} {key}" for name, key in listed]
    Path("keys").write_bytes(allowed.encode())
    assert signing.allowed_signers(Path("keys"), "other") == allowed


@given(st.lists(WORD, min_size=1, max_size=3), st.integers(0, 99), SCALAR | st.lists(SCALAR))
@example(["args"], 0, ["--a=1", "# [0]"])
def test_a_setting_reads_back(keys, index, value):
    text = tomli_w.dumps({"v": value}).removeprefix("v = ").strip()
    path, read = parse_setting(f"benchmarks[{index}].{'.'.join(keys)}={text}")
    assert (path, json.dumps(read)) == (("benchmarks", str(index), *keys), json.dumps(value))
