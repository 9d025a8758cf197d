"""Hides from a Python what macOS on Arm does not have. Put this folder on $PYTHONPATH."""

import builtins
import ctypes
import errno
import io
import os
import platform
import select
import socket
import sys
import sysconfig
import urllib.request  # noqa: F401

# These choose their compiled parts by the platform as they are imported. A Mac has its own.
import psutil  # noqa: F401
import uvloop  # noqa: F401

sysconfig.get_config_vars()
for module, names in {
    os: "sched_getaffinity sched_setaffinity pidfd_open posix_fadvise posix_fallocate O_TMPFILE",
    select: "epoll",
    socket: "SOCK_NONBLOCK SOCK_CLOEXEC",
}.items():
    for name in names.split():
        delattr(module, name)
sys.modules.pop("selectors")
sys.modules.pop("tempfile", None)
sys.platform, platform.system, platform.machine = "darwin", lambda: "Darwin", lambda: "arm64"


class _Library(ctypes.CDLL):
    def __getattr__(self, name):
        if name == "prctl":
            raise AttributeError("dlsym(RTLD_DEFAULT, prctl): symbol not found")
        return super().__getattr__(name)


def _hiding(call):
    def hidden(path=".", *more, **named):
        if not isinstance(path, int) and os.fsdecode(path).startswith(("/proc", "/sys")):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return call(path, *more, **named)

    return hidden


ctypes.CDLL = _Library
builtins.open = io.open = _hiding(open)
for name in ("open", "stat", "listdir", "scandir"):
    setattr(os, name, _hiding(getattr(os, name)))
