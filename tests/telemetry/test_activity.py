"""Other programs that run only in the middle of a launch."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchlock.base.units import SECOND
from benchlock.records.samples import Activity, Trace
from benchlock.telemetry import sampler
from benchlock.telemetry.gpu_activity import GpuWatch
from benchlock.telemetry.host import OwnProcesses
from benchlock.telemetry.sensor import Program, for_storing
from standins.nvidia import RECORDED
from support import decodes, details, judged, make_entry, make_params, make_trace

ENGINE = Program(7, 4000)
SPIN = "import sys; sys.stdin.read(1)\nwhile True: pass"


@contextmanager
def spinner():
    """A process that keeps a core busy from the moment that its stdin is closed."""
    with subprocess.Popen([sys.executable, "-c", SPIN], stdin=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().split()
    return sum(map(int, fields[13:15])) / os.sysconf("SC_CLK_TCK")


def test_a_real_busy_process_is_counted_apart_from_the_engine():
    with (
        spinner() as other,
        sampler.sampling([sampler.cpu_source(True)], time.monotonic_ns) as traces,
        spinner() as engine,
    ):
        engine.stdin.close()
        other.stdin.close()
        time.sleep(1.5)
        before = cpu_seconds(engine.pid), cpu_seconds(other.pid)
        engine.kill()
        other.kill()
        time.sleep(1)
    [trace] = traces
    own, others = (
        sum(getattr(load, key) * (load.end_ns - load.start_ns) / SECOND for load in trace.activity)
        for key in ("own_cores", "other_cores")
    )
    assert own == pytest.approx(before[0], abs=0.2)
    assert others >= before[1] - 0.2


def test_an_engines_orphan_is_still_our_own():
    own = OwnProcesses()
    script = "(sleep 30 & echo $!); read line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], start_new_session=True, **pipes) as engine:
        orphan = int(engine.stdout.readline())
        own.update()
        os.killpg(engine.pid, 9)
    assert {engine.pid, orphan} <= own.pids
    assert os.getppid() not in own.pids


def listed(card):
    card = card.slices[0] if card.slices else card
    programs = enumerate(card.programs, 10**7)
    return [Program(pid, mib, "G" in kind) for pid, (_, kind, mib) in programs], card.facts[
        "used_mib"
    ]


@pytest.mark.parametrize("name", RECORDED)
@pytest.mark.parametrize("view", ["native", "host's ids", "hidden"])
def test_a_recorded_load_that_begins_mid_launch_is_seen_and_a_desktop_is_not(name, view):
    pids = {1, 2} if view == "host's ids" else {1, ENGINE.pid}
    own = SimpleNamespace(pids=pids, open_devices=lambda: ["/dev/nvidia0"])
    idle, loaded = map(listed, RECORDED[name])
    watch = GpuWatch([] if view == "hidden" else idle[0], idle[1])

    def others(programs, used_mib):
        shown = [] if view == "hidden" else programs
        return watch.others([*shown, ENGINE], used_mib + ENGINE.mib, own)

    assert not others(*idle)
    # The two desktops' video encoders hold too little memory to show, but their load does.
    assert bool(others(*loaded)) == (view != "hidden" or not name.endswith("super"))


@pytest.mark.parametrize(
    ("holders", "is_seen"),
    [(["/dev/kfd", "/dev/kfd"], False), ([], False), (["/dev/dri/renderD128"], True)],
)
def test_processes_with_the_hosts_ids_are_counted_against_our_own(holders, is_seen):
    own = SimpleNamespace(pids={1}, open_devices=lambda: holders)
    programs = [Program(10**7, 4000), Program(10**7 + 1, 500)]
    assert bool(GpuWatch([], 0).others(programs, 4500, own)) == is_seen


def during(start, end, **fields):
    return Activity(start_ns=int(start * SECOND), end_ns=int(end * SECOND), **fields)


@pytest.mark.parametrize(
    ("device", "span", "cores", "warns"),
    [
        ("cpu", (4, 7), (3, 1, 4), True),
        ("cpu", (0, 2), (3, 1, 4), False),  # The model was still loading.
        ("cpu", (4, 4.5), (3, 1, 4), False),
        ("cpu", (0, 12), (3, 0.3, 4), False),
        ("gpu", (4, 7), (1, 1, 4), False),
        ("gpu", (4, 7), (0.6, 7.4, 0), True),
    ],
)
def test_other_programs_on_the_cpu_count_where_they_can_slow_the_engine(device, span, cores, warns):
    load = during(
        *span, **dict(zip(("own_cores", "other_cores", "idle_cores"), cores, strict=True))
    )
    trace = Trace(sensor="rapl", device="cpu", scope="package", activity=[load])
    entry = make_entry(decodes(5, 5, start=2), traces=[trace])
    detail = details(judged(entry, params=make_params(device=device))).get("other_programs", "")
    assert (f"{cores[1]:.1f} CPU cores busy for 30%" in detail) == warns == bool(detail)


def test_a_program_or_an_encoder_on_the_gpu_counts_only_while_the_engine_is_measured():
    def check(reading=lambda _: {}, **more):
        entry = make_entry(decodes(5, 5, start=2), traces=[make_trace(12, reading, **more)])
        return details(judged(entry)).get("other_programs")

    assert "ollama for 20%" in check(activity=[during(5, 7, programs=["ollama"])])
    assert not check(activity=[during(0, 2, programs=["ollama"])])
    assert "encoder for 40%" in check(lambda at: {"encoder_percent": 72 * (4 < at < 8)})


def test_only_well_known_names_of_programs_are_stored():
    kept = ["ollama (5000 MiB)", "a hidden program (4000 MiB)", "another program (97% busy)"]
    assert list(map(for_storing, kept)) == kept
    assert for_storing("merger (acme) (900 MiB)") == "another program (900 MiB)"
    assert for_storing("ollama (mine)") == "another program"


SAMPLE = """
import sys, time
from benchlock.telemetry import nvml, sampler
[gpu] = nvml.discover()
with sampler.sampling([sampler.gpu_source(gpu.facts, gpu.address)], time.monotonic_ns) as traces:
    print(flush=True)
    sys.stdin.read()
    time.sleep(1.2)
print(traces[0].model_dump_json())
"""


def test_nvml_shows_a_program_that_starts_after_the_baseline(nvidia):
    [uuid] = nvidia("4080-super")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SAMPLE], **pipes) as harness:
        harness.stdout.readline()
        Path(f"gpu/computing-{uuid}").write_text(f"{harness.pid} 4000\n{10**7} 360")
        harness.stdin.close()
        trace = Trace.model_validate_json(harness.stdout.read())
    assert trace.other_programs == []
    assert trace.activity[-1].programs == [f"process {10**7} (360 MiB)"]
