"""The facts and readings that only the diagnosis needs."""

import subprocess
import sys

from benchlock.base import system
from benchlock.records.machine import Gpu
from benchlock.records.samples import Reading
from benchlock.telemetry import sensor
from benchlock.telemetry.host import host_facts
from standins import sysfs
from standins.nvidia import KNOWN

# NVML is loaded once for each process.
READ = """
import sys
from benchlock.telemetry import nvml
for record in *(gpu.facts for gpu in nvml.discover()), nvml.GpuSensor(sys.argv[1]).read(0):
    print(record.model_dump_json())
"""


def test_nvml_gives_ecc_the_bar_the_rated_clock_and_the_present_link(nvidia):
    uuids = nvidia("2080-super", KNOWN["l40s"].but(present_generation=1), KNOWN["l40s"].but(ecc=0))
    done = subprocess.run([sys.executable, "-c", READ, uuids[1]], capture_output=True, check=True)
    *lines, last = done.stdout.splitlines()
    gpus = map(Gpu.model_validate_json, lines)
    assert [(gpu.ecc, gpu.bar_mib, gpu.max_clock_mhz) for gpu in gpus] == [
        (None, 256, 2145),
        (True, 65536, 2520),
        (False, 65536, 2520),
    ]
    reading = Reading.model_validate_json(last)
    assert (reading.pcie_generation, reading.pcie_width) == (1, 16)


def test_the_largest_bar_leaves_out_the_windows_of_virtual_functions(tmp_path):
    spans = [(0xE0000000, 0xEFFFFFFF), *[(0, 0)] * 6, (1 << 36, (1 << 37) - 1)]
    lines = (f"{start:#018x} {end:#018x} {0:#018x}\n" for start, end in spans)
    (tmp_path / "resource").write_text("".join(lines))
    assert sensor.largest_bar_mib(tmp_path) == 256


def test_little_cores_and_numa_nodes_are_counted(sysroot, monkeypatch):
    monkeypatch.setattr(system, "usable_cpus", lambda: set(range(8)))
    assert host_facts().fast_cores is None
    files = {f"cpu/cpu{n}/cpu_capacity": "414" if n < 4 else "1024" for n in range(8)}
    files |= {"node/node0/cpulist": "0-3", "node/node1/cpulist": "4-7", "node/node2/cpulist": ""}
    sysfs.write(sysroot / "sys/devices/system", files)
    host = host_facts()
    assert (host.usable_threads, host.fast_cores, host.numa_nodes) == (8, 4, 2)
