import shutil
import time

import pytest

from benchlock.analysis.metrics import energy
from benchlock.base.units import GIB
from benchlock.hardware import target
from benchlock.manifest.engine import Engine
from benchlock.records.cards import Identity
from benchlock.records.machine import Gpu, Hardware
from benchlock.records.weights import Shape
from benchlock.speed import estimates
from benchlock.telemetry import amdgpu, sampler
from benchlock.telemetry.host import RaplSensor, host_facts
from benchlock.telemetry.sensor import SensorError
from standins import sysfs
from support import CARD, SHAPE, decodes, judged, make_entry, make_params, make_trace

POWER = "hwmon/hwmon4/power1_average"


def sensor():
    return amdgpu.GpuSensor(amdgpu.discover()[0].address)


def test_strix_halo_is_read_in_the_kernels_units(sysroot):
    sysfs.amd_gpu(sysroot)
    [gpu] = amdgpu.discover()
    assert (gpu.facts.architecture, gpu.facts.usable_mib) == ("gfx1151", 512 + 110592)
    assert (gpu.render_node, gpu.facts.firmware) == ("renderD128", {"mes": "0x00000080"})
    reading = sensor().read(0)
    assert (reading.power_w, reading.clock_mhz, reading.temperature_c) == (12, 2900, 41)
    assert (reading.memory_mib, reading.gtt_mib, reading.throttle) == (150, 20, None)


@pytest.mark.parametrize(
    ("table", "watts"),
    [
        (sysfs.gpu_metrics(45_000), 45),
        (sysfs.gpu_metrics(), None),
        (sysfs.gpu_metrics(0xFFFF), None),
        (sysfs.gpu_metrics(45_000, revision=2), None),
        (sysfs.gpu_metrics(45_000)[:200], None),
    ],
)
def test_without_hwmon_only_a_known_table_with_a_real_value_gives_power(sysroot, table, watts):
    card = sysfs.amd_gpu(sysroot)
    (card / POWER).unlink()
    sysfs.write(card, {"gpu_metrics": table})
    assert sensor().read(0).power_w == watts


def test_a_growing_residency_counter_is_throttling(sysroot):
    card, found = sysfs.amd_gpu(sysroot), []
    reader = sensor()
    for count in (5, 5, 9):
        sysfs.write(card, {"gpu_metrics": sysfs.gpu_metrics(thermal=count)})
        found.append(reader.read(0).throttle)
    assert found == [None, [], ["thermal"]]


def test_amd_energy_follows_a_known_curve_and_a_lost_card_is_noted(sysroot):
    card = sysfs.amd_gpu(sysroot)
    [gpu] = amdgpu.discover()
    began = {}
    with sampler.sampling(
        [sampler.gpu_source(gpu.facts, gpu.address)], time.monotonic_ns
    ) as traces:
        for watts, seconds in ((40, 0.3), (120, 0.3), (60, 2), (90, 3.2), (10, 0.2)):
            sysfs.write(card, {POWER: watts * 1_000_000})
            began[watts] = time.monotonic()
            time.sleep(seconds)
        shutil.rmtree(card)
    [trace] = traces
    assert (trace.scope, trace.lost) == ("SoC", "amdgpu: the card's files cannot be read")
    lengths = (began[90] - began[60], began[10] - began[90])
    samples = decodes(*lengths, start=began[60])
    power = energy.window_power([trace.model_copy(update={"lost": None})], samples, "integrated")
    assert power * sum(lengths) == pytest.approx(60 * lengths[0] + 90 * lengths[1], rel=0.02)


@pytest.mark.parametrize(
    ("gap", "request_fields", "known"),
    [(0.003, {"wait_ns": 0}, True), (0.008, {"wait_ns": 0}, False), (0.003, {}, False)],
)
def test_short_requests_have_energy_while_the_clients_gaps_are_small(gap, request_fields, known):
    samples = [each.model_copy(update=request_fields) for each in decodes(*[0.04] * 150, gap=gap)]
    trace = make_trace(8, lambda _: {"power_w": 100})
    assert ("energy_j" in judged(make_entry(samples, traces=[trace])).metrics) == known


def test_late_time_stamps_among_short_repeats_lose_no_energy():
    samples = decodes(*[0.003] * 2000)
    for index in range(0, 2000, 50):
        late = {key: getattr(samples[index], key) + 5_000_000 for key in ("start_ns", "end_ns")}
        samples[index] = samples[index].model_copy(update=late)
    trace = make_trace(7, lambda _: {"power_w": 100})
    assert energy.window_power([trace], samples, "integrated") == pytest.approx(100)


def test_rapl_counts_packages_only_and_survives_a_wrap(sysroot):
    zones = sysroot / "sys/class/powercap"
    for zone, name in {"0": "package-0", "0:0": "core", "1": "psys"}.items():
        files = {"name": name, "energy_uj": 9_000_000, "max_energy_range_uj": 10_000_000}
        sysfs.write(zones / f"intel-rapl:{zone}", files)
    reader = RaplSensor(in_container=False)
    for zone in zones.iterdir():
        sysfs.write(zone, {"energy_uj": 2_000_000})
    assert reader.read(0).energy_j == 3
    with pytest.raises(SensorError, match="masked in containers"):
        RaplSensor(in_container=True)


def test_host_facts_hold_the_tuning_and_no_names(sysroot):
    files = {
        "proc/cmdline": "root=UUID=1234 ip=::::box amd_iommu=off ttm.pages_limit=27648000 quiet",
        "proc/sys/kernel/osrelease": "6.6.87.2-microsoft-standard-WSL2",
        "sys/devices/system/cpu/cpufreq/policy0/scaling_governor": "powersave",
        "sys/kernel/iommu_groups/0/type": "identity",
    }
    sysfs.write(sysroot, files)
    host = host_facts()
    assert host.kernel_options == ["amd_iommu=off", "ttm.pages_limit=27648000"]
    assert (host.governor, host.iommu, host.wsl) == ("powersave", "passthrough", True)
    assert host.power_profile is None
    assert "power_profile" in host.unknown


@pytest.mark.parametrize(
    ("vendor", "architecture", "name", "image"),
    [
        ("nvidia", "61", "sm61", ("cuda-sm61", "61")),
        ("nvidia", "89", "sm89", ("cuda-sm86", "86")),
        ("nvidia", "75", "sm75", ("cuda-sm75", "75")),
        ("amd", "gfx1151", "gfx1151", ("rocm-gfx1151", "gfx1151")),
        ("amd", "gfx1100", "gfx1100", ("rocm-gfx1100", "gfx1100")),
        ("amd", "gfx803", "gfx803", ("vulkan", None)),
    ],
)
def test_an_unlisted_card_gets_the_recipe_for_its_architecture(vendor, architecture, name, image):
    changes = {
        "vendor": vendor,
        "architecture": architecture,
        "pci_id": "1002:ffff" if vendor == "amd" else "10de:ffff",
    }
    gpu = Gpu(**CARD | changes)
    assert (Identity.of(gpu).name, target.image_for(gpu)) == (name, image)


@pytest.mark.parametrize(
    ("card", "params", "fits"),
    [
        ({}, {}, True),
        ({"memory_mib": 2048}, {}, False),
        ({"memory_mib": 2048}, {"gpu_layers": 16}, True),
        ({"memory_mib": 2048}, {"args": ["-ncmoe", "9"]}, True),
        ({"memory_mib": 512, "gtt_mib": 8192, "integrated": True}, {}, True),
        ({"memory_mib": 512, "gtt_mib": 8192}, {}, False),
        ({}, {"depth": 16384}, False),
        ({}, {"depth": 16384, "cache_type_k": "q4_0", "cache_type_v": "q4_0"}, True),
    ],
)
def test_fit_counts_layers_cache_and_shared_memory(card, params, fits):
    hardware = Hardware(name="n", title="t", gpus=[CARD | card])
    assert (
        estimates.too_large(
            make_params(**params), Engine(kind="llama.cpp"), hardware, Shape(**SHAPE)
        )
        is None
    ) == fits


def test_a_file_far_too_large_is_known_before_its_download():
    hardware = Hardware(name="n", title="t", gpus=[CARD])
    assert "18.0 GiB, and the GPU has 8.0 GiB" in estimates.too_large(
        make_params(), Engine(kind="llama.cpp"), hardware, 18 * GIB
    )
    assert estimates.too_large(make_params(), Engine(kind="llama.cpp"), hardware, 9 * GIB) is None
