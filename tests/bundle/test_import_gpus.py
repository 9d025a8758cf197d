"""An import names the GPU that ran. The banners follow llama.cpp's source; figures are made up."""

import json

import pytest

from benchlock.base.errors import BadInputError
from benchlock.bundle.importers import reader
from benchlock.bundle.importers.result import result_of

GEFORCE, RADEON, ARC = "NVIDIA GeForce RTX 4070", "AMD Radeon RX 6800", "Intel Arc A750 Graphics"
CUDA = f"  Device 0: {GEFORCE}, compute capability 8.9, VMM: yes\n"
VULKAN = (
    f"ggml_vulkan: 0 = {GEFORCE} (NVIDIA) | uma: 0 | fp16: 1\n"
    f"ggml_vulkan: 1 = {RADEON} (RADV NAVI21) (radv) | uma: 0 | fp16: 1\n"
)


def table(*rows, backend="Vulkan"):
    lines = [["model", "backend", *rows[0], "test", "t/s"]]
    lines += [["m 1B Q8_0", backend, *row.values(), "tg16", "50.00 ± 0.50"] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def record(gpu_info, backends="Vulkan", **settings):
    row = {"gpu_info": gpu_info, "backends": backends, "n_gen": 16, "avg_ts": 50}
    return json.dumps(row | settings) + "\n"


def read(text, hardware=None):
    return result_of(reader.read(text, "in"), "in", hardware)


def title(text):
    return read(text).environment.hardware.title


@pytest.mark.parametrize(
    ("banner", "name"),
    [
        (CUDA, GEFORCE),
        (CUDA + "ROCm: 7.0 (nightly)", GEFORCE),
        (f"  Device 0: {RADEON}, gfx1030 (0x1030), VMM: no, Wave Size: 32", RADEON),
        ("  Device 0: , gfx1151 (0x1151), VMM: no", "gfx1151"),
        (f"Vulkan0: {RADEON} | uma: 0 | fp16: 1 | warp size: 64", RADEON),
        (f"ggml_vulkan: Using {RADEON} | fp16: 1 | warp size: 64", RADEON),
        (
            "ggml_vulkan: 0 = Radeon (TM) RX 480 (AMD proprietary driver) | uma: 0",
            "Radeon (TM) RX 480",
        ),
        (
            "ggml_vulkan: 0 = AMD Radeon Graphics (RADV GFX1201) (radv) | uma: 0",
            "AMD Radeon Graphics (RADV GFX1201)",
        ),
        (
            "ggml_vulkan: 0 = Intel(R) UHD Graphics 770 (Mesa) | uma: 1\n" + VULKAN.split("\n")[1],
            RADEON,
        ),
        (f"| 0| [level_zero:gpu:0]|   {ARC}|  12.55|  448|\n| 0| [level_zero:gpu:0]|      Y|", ARC),
        (f"| 0|[level_zero:gpu:0]| {ARC}| 1.3|\n| 1|  [opencl:gpu:0]| {ARC}| 3.0|", ARC),
        ("ggml_metal_init: GPU name:   Apple M2 Max", "Apple M2 Max"),
        ("ggml_metal_device_init: GPU name:   MTL0 (Apple M4)", "Apple M4"),
        (
            "ggml_opencl: device: 'QUALCOMM Adreno(TM) 830 (OpenCL 3.0 Adreno(TM) 830)'",
            "QUALCOMM Adreno(TM) 830",
        ),
        (f"Available devices:\n  CUDA0: {GEFORCE} (12282 MiB, 11000 MiB free)", GEFORCE),
        (
            f"{VULKAN}load: using device Vulkan1 ({RADEON} (RADV NAVI21)) (03:00.0) - 9 MiB",
            RADEON,
        ),
        (CUDA + VULKAN.split("\n")[0], GEFORCE),
        (CUDA + CUDA.replace("0:", "1:"), f"{GEFORCE}, {GEFORCE}"),
        ("ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected", "CPU"),
    ],
)
def test_every_form_of_banner_names_its_gpu(banner, name):
    result = read(f"{banner}\n{table({})}")
    assert (result.environment.hardware.title, result.left_out) == (name, [])


@pytest.mark.parametrize(
    ("columns", "fields", "name"),
    [
        ({}, {"devices": "auto", "tensor_split": "0.00"}, f"{GEFORCE}, {RADEON}"),
        ({"dev": "Vulkan1"}, {"devices": "Vulkan1"}, RADEON),
        ({"dev": "Vulkan1/Vulkan0"}, {"devices": "Vulkan1/Vulkan0"}, f"{RADEON}, {GEFORCE}"),
        ({"sm": "none"}, {"split_mode": "none", "main_gpu": 0}, GEFORCE),
        ({"sm": "none", "main_gpu": "1"}, {"split_mode": "none", "main_gpu": 1}, RADEON),
        ({"ts": "0.00/1.00"}, {"tensor_split": "0.00/1.00"}, RADEON),
        ({"ts": "1.00"}, {"tensor_split": "1.00"}, GEFORCE),
    ],
)
def test_a_rows_settings_choose_among_the_gpus(columns, fields, name):
    assert title(VULKAN + table(columns)) == name
    assert title(record(f"{GEFORCE}, {RADEON} (RADV NAVI21)", **fields)) == name


def test_a_device_is_numbered_within_its_backend():
    assert title(CUDA + VULKAN + table({"dev": "Vulkan1"}, backend="CUDA,Vulkan")) == RADEON
    row = record(f"{GEFORCE}, {GEFORCE}, {RADEON}", "CUDA,Vulkan", devices="Vulkan1")
    assert title(CUDA + VULKAN + row) == RADEON
    assert title(row.replace("Vulkan1", "CUDA0")) == GEFORCE


@pytest.mark.parametrize(
    "text",
    [
        record(f"{GEFORCE}, {GEFORCE}, {RADEON}", "CUDA,Vulkan", devices="Vulkan1"),
        VULKAN.split("\n")[0] + "\n" + table({"dev": "Vulkan1"}),
    ],
)
def test_a_device_that_the_text_does_not_identify_must_be_named(text):
    with pytest.raises(BadInputError, match=r"device Vulkan1.*--hardware"):
        read(text)
    assert len(read(text, "rx-6800").cells) == 1


def test_results_of_several_cards_are_imported_one_card_at_a_time():
    text = VULKAN + table({"dev": "Vulkan0"}, {"dev": "Vulkan1"})
    for wrong in (None, "rtx-3090"):
        with pytest.raises(BadInputError, match=f"{GEFORCE} and of {RADEON}"):
            read(text, wrong)
    result = read(text, "rx 6800")
    [cell], [left_out] = result.cells, result.left_out
    assert (cell.imported.row["gpu_info"], left_out.reason) == (RADEON, f"it ran on {GEFORCE}")


def test_one_card_under_two_backends_is_one_machine():
    assert (
        title(record("Radeon RX 6800", "ROCm") + record(f"{RADEON} (RADV NAVI21)"))
        == "Radeon RX 6800"
    )


@pytest.mark.parametrize(("build", "attention"), [(9436, None), (9437, "auto")])
def test_a_table_without_an_fa_column_has_its_builds_default(build, attention):
    [cell] = read(f"{table({})}\nbuild: abc1234 ({build})").cells
    assert cell.params.flash_attention == attention
