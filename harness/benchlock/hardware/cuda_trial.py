"""A trial of CUDA on the host, which often fails to start while NVML still shows the card."""

import os
import subprocess
import sys
from collections.abc import Iterator

from benchlock.hardware.doctor import Finding, finding
from benchlock.hardware.target import Target

_TIMEOUT_S = 20
# The trial has a process of its own, since a broken driver may hang or crash its caller.
_PROGRAM = """
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
code = cuda.cuInit(0)
name = ctypes.c_char_p(b"no name")
cuda.cuGetErrorName(code, ctypes.byref(name))
print("cuInit", code, (name.value or b"no name").decode())
"""
# Ollama's docs/gpu.mdx gives this fix for a card that is lost after a suspend.
_RELOAD_UVM = (
    "If the machine has been suspended, run: sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm. "
    "Otherwise reboot."
)
_OTHER_LIBRARY = (
    "The libcuda.so.1 that is found is not the running driver's. Reboot if the driver was updated, "
    "and take CUDA's stubs and compat folders out of LD_LIBRARY_PATH."
)
# The keys are values of CUresult in cuda.h.
_WRONG_LIBRARY = {34, 803, 804}
_FIXES = dict.fromkeys(_WRONG_LIBRARY, _OTHER_LIBRARY) | {
    100: "Check that `nvidia-smi` lists the card, and that you may open /dev/nvidia*.",
    802: "Start NVIDIA's fabric manager: sudo systemctl start nvidia-fabricmanager",
}


def findings(target: Target, in_container: bool) -> Iterator[Finding]:
    """Call cuInit for the target's NVIDIA cards, and yield the outcome."""
    if target.backend != "cuda" or not target.gpus:
        return
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(target.addresses.values())}
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM]
    try:
        printed = subprocess.run(
            command, env=env, capture_output=True, text=True, check=False, timeout=_TIMEOUT_S
        ).stdout
    except subprocess.TimeoutExpired:
        # A large server without persistence mode may be slow rather than broken.
        detail = f"CUDA did not start within {_TIMEOUT_S} s"
        yield finding("CUDA", False, detail, _RELOAD_UVM, "warn")
        return
    if not printed.startswith("cuInit "):
        # An engine may find the library where Python does not, as on NixOS.
        fix = "If the engine finds no card, install the driver's CUDA part (libcuda1 on Debian)."
        yield finding("CUDA", False, "libcuda.so.1 cannot be loaded", fix, "warn")
        return
    _, number, name = printed.strip().split(" ", 2)
    code = int(number)
    detail = f"CUDA fails to start (cuInit returns {code}, {name})" if code else "CUDA starts"
    # A container gets the driver's own library, whichever one the host's programs find.
    is_harmless = in_container and code in _WRONG_LIBRARY
    fix = _FIXES.get(code, _RELOAD_UVM)
    yield finding("CUDA", not code, detail, fix, "warn" if is_harmless else "fail")
