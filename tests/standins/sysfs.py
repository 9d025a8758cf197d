"""A sysfs tree with AMD GPUs and RAPL, laid out as the kernel's is."""

import struct

MIB = 1 << 20


def write(root, files):
    for name, value in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}")
        partial.write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())
        partial.replace(path)


def gpu_metrics(socket_mw=0xFFFFFFFF, thermal=0, revision=3):
    table = bytearray(struct.pack("<HBB", 264, revision, 0) + b"\xff" * 260)
    struct.pack_into("<I", table, 112, socket_mw)
    struct.pack_into("<7I", table, 228, 0, 0, 0, 0, 0, thermal, 0)
    return bytes(table)


def amd_gpu(root, *, card=1, device="0x1586", target=110501, simds=80, vram=512, gtt=110592):
    """Strix Halo unless told otherwise. Returns the card's folder."""
    folder = root / f"sys/devices/pci0000:00/0000:c{card}:00.0"
    minor = 127 + card
    write(
        folder,
        {
            "vendor": "0x1002",
            "device": device,
            "mem_info_vram_total": vram * MIB,
            "mem_info_gtt_total": gtt * MIB,
            "mem_info_vram_used": 150 * MIB,
            "mem_info_gtt_used": 20 * MIB,
            "gpu_busy_percent": 3,
            "fw_version/mes_fw_version": "0x00000080",
            "hwmon/hwmon4/power1_average": 12_000_000,
            "hwmon/hwmon4/temp1_input": 41_000,
            "hwmon/hwmon4/freq1_input": 2_900_000_000,
            f"drm/renderD{minor}/dev": f"226:{minor}",
        },
    )
    nodes = "sys/class/kfd/kfd/topology/nodes"
    write(
        root,
        {
            f"{nodes}/0/properties": "simd_count 0\ngfx_target_version 0",
            f"{nodes}/{card}/properties": (
                f"simd_count {simds}\ngfx_target_version {target}\ndrm_render_minor {minor}"
            ),
            "dev/kfd": "",
            f"dev/dri/renderD{minor}": "",
        },
    )
    link = root / f"sys/class/drm/card{card}/device"
    link.parent.mkdir(parents=True)
    link.symlink_to(folder)
    return folder
