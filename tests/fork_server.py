"""A fork server that runs benchlock's commands without importing the package each time.

The imports take most of a short command's time, and the tests run hundreds of commands. Each still
gets a process of its own, with the test's folder and environment, and enters through `__main__`.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import runpy
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

# Python, the C library or an imported package reads these variables once, at the start.
READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "HF_", "HOME", "XDG_CACHE", "TMPDIR", "SSL_")
# The tests set or remove these as a rule, so each combination of them has a server.
WITH_OWN_SERVER = ("LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE")
PRELOADED = ("analysis", "bundle", "cli", "records", "report", "run", "sources", "studies")
_servers = {}
_in_use = threading.Lock()


def _settings_at_start(env):
    names = (name for name in env if name.startswith(READ_AT_START))
    return {name: env[name] for name in names if name not in WITH_OWN_SERVER}


_USUAL_SETTINGS = _settings_at_start(os.environ)


def can_run(env):
    """Return whether a forked process would behave as a new one with this environment does."""
    return _settings_at_start(env) == _USUAL_SETTINGS and not _in_use.locked()


def run(arguments, env):
    """Run benchlock with these arguments, and return a `CompletedProcess`."""
    key = tuple(map(env.get, WITH_OWN_SERVER))
    with _in_use, tempfile.TemporaryDirectory() as folder:
        # A server whose command is interrupted is not put back, since its answer is still due.
        server = _servers.pop(key, None) or _start_server(env)
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        request = [arguments, env, str(Path.cwd()), list(map(str, outputs))]
        print(json.dumps(request), file=server.stdin, flush=True)
        code = int(server.stdout.readline())
        _servers[key] = server
        return subprocess.CompletedProcess(arguments, code, *(path.read_text() for path in outputs))


def _start_server(env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-P", __file__], cwd="/", env=env, **pipes)
    atexit.register(server.communicate)
    return server


def _preload():
    importlib.import_module("scipy.special")
    for name in PRELOADED:
        package = importlib.import_module(f"benchlock.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    gc.freeze()


def _become_benchlock(arguments, env, folder, outputs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate([os.devnull, *outputs]):
        with Path(path).open("ab" if number else "rb") as file:
            os.dup2(file.fileno(), number)
    sys.argv[1:] = arguments
    runpy.run_module("benchlock", run_name="__main__", alter_sys=True)
    sys.exit()


if __name__ == "__main__":
    _preload()
    for line in sys.stdin:
        if not (child := os.fork()):
            _become_benchlock(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
