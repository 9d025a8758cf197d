"""The program that the harness starts in place of an engine that lives in a container image.

It hands its arguments, variables and streams to the host, which runs the engine in a container,
and it ends as the engine does. It imports little, since its start counts as the engine's.

Usage: python -I -S launcher.py FOLDER ENGINE PROGRAM ARGUMENT...
"""

import json
import os
import signal
import socket
import sys

SOCKET = "socket"
# A shell reports a program that a signal ended as this number plus the signal's.
_SIGNALLED = 128


def _main() -> int:
    folder, engine, program, *arguments = sys.argv[1:]
    launch = {"engine": engine, "program": program, "arguments": arguments}
    message = json.dumps(launch | {"env": dict(os.environ), "pid": os.getpid()})
    os.chdir(folder)  # A socket's whole path could be too long.
    with socket.socket(socket.AF_UNIX) as host:
        host.connect(SOCKET)
        socket.send_fds(host, [b"\n"], [sys.stdout.fileno(), sys.stderr.fileno()])
        host.sendall(f"{message}\n".encode())
        # The host then stops the container, and answers once the GPU and the port are free.
        signal.signal(signal.SIGTERM, lambda *_: host.shutdown(socket.SHUT_WR))
        code = int(host.recv(16) or 1)
    if code - _SIGNALLED in (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGILL):
        signal.raise_signal(code - _SIGNALLED)
    return code


if __name__ == "__main__":
    sys.exit(_main())
