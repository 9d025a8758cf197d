"""Takes secrets, home paths and the names of host and user out of what a run stores."""

import getpass
import os
import re
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field

from benchlock.base.files import sha256_of
from benchlock.base.pydantic_models import Record
from benchlock.manifest.manifest import Manifest

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|APIKEY|SECRET|PASSWORD|PASSWD)($|_)", re.IGNORECASE)
# Shorter values are switches and numbers, which also stand in harmless places.
_SHORTEST_SECRET = 8
_ALWAYS = {
    r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}": "GPU-<uuid>",
    r"MIG-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}": "MIG-<uuid>",
    r"\bhf_[A-Za-z0-9]{30,}": "<secret>",
    r"(?<=://)[^/@\s]+@": "<secret>@",
}


class Redactor(Record):
    secrets: list[str]
    home: str
    user: str
    host: str
    servers: list[str] = Field(default_factory=list)
    """The names of other machines that the manifest's URLs hold."""

    @classmethod
    def for_this_machine(
        cls, *environments: Mapping[str, str], names: Collection[str] = ()
    ) -> Self:
        """`names` stay as they are, though a placeholder key such as "lm-studio" may be in one."""
        secrets = {
            value
            for environment in (os.environ, *environments)
            for name, value in environment.items()
            if _SECRET_NAME.search(name)
            and len(value) >= _SHORTEST_SECRET
            and not any(value in each for each in names)
        }
        user = ""
        with suppress(KeyError, OSError):
            user = getpass.getuser()
        return cls(
            secrets=sorted(secrets, key=len, reverse=True),
            home=str(Path.home()).rstrip("/"),
            user=user,
            host=socket.gethostname(),
        )

    @classmethod
    def for_manifest(cls, manifest: Manifest) -> Self:
        """Return the redactor for everything that is stored about this manifest's engines."""
        engines = manifest.engines.values()
        variables = (name for engine in engines for name in engine.variables.values())
        keys = {f"{name}_KEY": os.environ.get(name, "").strip() for name in variables}
        names = [*manifest.engines, *manifest.models]
        redactor = cls.for_this_machine(keys, *(engine.env for engine in engines), names=names)
        hosts = (urlsplit(e.url).hostname for e in engines if e.url and e.outside == "remote")
        return redactor.model_copy(update={"servers": list(dict.fromkeys(hosts))})

    def data(self, value: Any) -> Any:
        """A JSON value. Bare names stay, since a host may be called "llama" or "cpu"."""
        if isinstance(value, dict):
            return {key: self.data(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.data(each) for each in value]
        return self._string(value) if isinstance(value, str) else value

    def prose(self, text: str) -> str:
        """An engine's log or error message."""
        text, hosts = self._string(text), dict.fromkeys((self.host, *self.servers), "<host>")
        for name, mark in ({self.user: "<user>"} | hosts).items():
            if name:
                text = re.sub(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", mark, text)
        return text

    def _string(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "<secret>")
        if "/" in text and self.home:
            text = re.sub(rf"(?<![\w.-]){re.escape(self.home)}(?![\w.-])", "~", text)
        if "/" in text and self.user:
            text = re.sub(rf"(/[^/\s]+/){re.escape(self.user)}(?=/)", r"\1<user>", text)
        for server in self.servers:
            named = rf"(?i)(?<=://)\[?{re.escape(server)}]?(?![\w.-])"
            # Enough of a hash for --resume to tell two servers apart, and too little to name one.
            text = re.sub(named, f"server-{sha256_of(server)[:4]}.invalid", text)
        for pattern, mark in _ALWAYS.items():
            text = re.sub(pattern, mark, text)
        return text
