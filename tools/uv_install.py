"""Run `uv pip install` with the user's pip settings: `python tools/uv_install.py ARGUMENT...`.

`./nox` runs this before anything but pip and uv is installed, so it imports nothing else.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

# uv reads none of pip's settings, so each is passed on in the variables that uv does read.
UV_VARIABLES = {
    "index-url": ["UV_DEFAULT_INDEX"],
    "extra-index-url": ["UV_EXTRA_INDEX_URL"],
    "trusted-host": ["UV_INSECURE_HOST"],
    "cert": ["SSL_CERT_FILE"],
    "client-cert": ["SSL_CLIENT_CERT"],
    "proxy": ["HTTP_PROXY", "HTTPS_PROXY"],
}


def pip_settings() -> dict[str, str]:
    """Return the settings that `pip install` would take from its files and from $PIP_*."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    lines = [line.partition("=") for line in listing.splitlines()]
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, _, value in lines
        if key.startswith(section)
    }


def uv_environment(settings: dict[str, str]) -> dict[str, str]:
    """Return the environment in which uv uses the same indexes, proxy and certificates as pip."""
    environment = {"UV_SYSTEM_CERTS": "1"} | dict(os.environ)
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        environment["SSL_CERT_FILE"] = bundle
    for key, names in UV_VARIABLES.items():
        if value := " ".join(settings.get(key, "").split()):
            environment |= dict.fromkeys(names, os.path.expanduser(value))  # noqa: PTH111
    # pip passes over a folder that is missing, whereas uv would stop.
    places = map(os.path.expanduser, settings.get("find-links", "").split())
    if links := [place for place in places if "://" in place or Path(place).exists()]:
        environment["UV_FIND_LINKS"] = ",".join(links)
    return environment


if __name__ == "__main__":
    settings = pip_settings()
    # Like pip, look in every index. That is safe here, since each file must match its hash.
    options = ["--index-strategy", "unsafe-best-match"]
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        options.append("--no-index")
    command = [sys.executable, "-m", "uv", "pip", "install", *options, *sys.argv[1:]]
    sys.exit(subprocess.call(command, env=uv_environment(settings)))
