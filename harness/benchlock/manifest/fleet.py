"""The hosts that one manifest runs on: those of a fleet, and external servers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from benchlock.base.errors import BadInputError, nearest
from benchlock.base.files import read_toml
from benchlock.base.spelling import fixed_word, free_name
from benchlock.base.validation import Text, Typed, parse
from benchlock.manifest.engine import Engine, ExtraBody, Headers, Variable
from benchlock.manifest.manifest import Manifest, as_list
from benchlock.manifest.overrides import ModelTables, with_models
from benchlock.manifest.params import applies, lacked_by

HostKind = Literal["local", "docker", "server", "slurm"]
# A host's name is also the name of its folder.
_NAME = re.compile(r"\w[\w.-]{0,63}")
_REQUEST_KEYS = {"api_key_env", "headers", "extra_body"}
_HOST_KINDS_OF_KEY = {
    **dict.fromkeys(("hardware", "image"), ("local", "docker", "slurm")),
    "gpu": ("local", "docker"),
    **dict.fromkeys(("kind", "models", *_REQUEST_KEYS), ("server",)),
    **dict.fromkeys(("partition", "gres", "time_limit", "sbatch"), ("slurm",)),
}


class Allocation(Typed):
    """The resources that a job asks Slurm for."""

    partition: Text | None = None
    gres: Text | None = None
    time_limit: Text | None = None
    sbatch: list[Text] = Field(default_factory=list)


class Member(Allocation):
    """One host of a fleet: this machine, a Docker host, an external server or a Slurm job."""

    address: Text
    hardware: Text | None = None
    gpu: Text | int | None = None
    image: Text | None = None
    kind: Literal["llama.cpp", "ollama", "openai"] | None = None
    models: dict[str, Text] = Field(default_factory=dict)
    """The server's name for each of the manifest's models."""
    api_key_env: Variable | None = None
    headers: Headers = Field(default_factory=dict)
    extra_body: ExtraBody = Field(default_factory=dict)

    @property
    def way(self) -> HostKind:
        if self.address.lower().startswith(("http://", "https://")):
            return "server"
        if self.address == "local":
            return "local"
        return "slurm" if self.address == "slurm" else "docker"

    @property
    def engine(self) -> Engine:
        kind = self.kind or ("openai" if "/v1" in urlsplit(self.address).path else "ollama")
        return Engine.model_validate({"kind": kind, "url": self.address} | self.request_keys)

    @property
    def request_keys(self) -> dict[str, Any]:
        """The keys that say what each request to this host's server carries."""
        return self.model_dump(include=_REQUEST_KEYS, exclude_defaults=True)

    @field_validator("address")
    @classmethod
    def _standard_spelling(cls, address: str) -> str:
        return fixed_word(address.strip(), ("local", "slurm"))

    @model_validator(mode="after")
    def _has_keys_that_go_together(self) -> Self:
        for key in self.model_dump(exclude_defaults=True).keys() - {"address"}:
            if self.way not in (kinds := _HOST_KINDS_OF_KEY[key]):
                raise ValueError(f'"{key}" is for a {" or ".join(kinds)} host. Remove it')
        if self.way == "server":
            Engine.checked_url(self.address)
        elif self.way == "docker" and not _NAME.fullmatch(self.address):
            parts = urlsplit(self.address)
            words = re.fullmatch(r"(\w[\w.@-]*@)?(\w[\w.-]*|\[[\da-fA-F:]+])(:\d+)?", parts.netloc)
            if parts.scheme != "ssh" or not words or parts.path.strip("/") or parts.port == 0:
                raise ValueError(
                    "this is no address. Write ssh://[USER@]HOST[:PORT], a Docker context's name, "
                    "a server's http:// URL, local or slurm"
                )
        return self

    def served(self, manifest: Manifest) -> Manifest:
        """Return the manifest with this host's server in place of all its engines."""
        data = manifest.as_written()
        kind = self.engine.kind
        data["engines"] = {kind: self.engine.model_dump(exclude_defaults=True)}
        for name, tag in self.models.items():
            if name not in manifest.models:
                hint = nearest(name, manifest.models)
                raise BadInputError(f'{manifest.name} has no model "{name}" to tag. {hint}')
            family = manifest.models[name].model_dump(include={"family"}, exclude_none=True)
            data["models"][name] = {"served_as": tag} | family
        data["benchmarks"] = [_for_servers(table, [kind]) for table in data["benchmarks"]]
        return parse(Manifest, data, "the manifest, for a server")


@dataclass(frozen=True)
class Served:
    """An external server that takes the place of a manifest's engines and models."""

    name: str
    engine: dict[str, Any]
    models: dict[str, str]
    """The server's name for each model that is measured, by the name that the result gives it."""
    needs_chat: bool


def on_servers(data: dict[str, Any], servers: Sequence[Served]) -> dict[str, Any]:
    """Return a manifest's data with each benchmark on these servers, and on their own models."""
    tables: ModelTables = {}
    names: dict[str, list[str]] = {server.name: [] for server in servers}
    for server in servers:
        for name, served_as in server.models.items():
            table = {"served_as": served_as}
            unique = name if tables.get(name, table) == table else f"{name}-{server.name}"
            tables[unique] = table
            names[server.name].append(unique)
    data = with_models(data, tables)
    kinds = [server.engine["kind"] for server in servers]
    data["engines"] = {server.name: server.engine for server in servers}
    data["benchmarks"] = [_for_servers(table, kinds) for table in data["benchmarks"]]
    for benchmark in data["benchmarks"]:
        for engine, its_models in names.items():
            if others := [name for name in tables if name not in its_models]:
                benchmark.setdefault("exclude", []).append({"engine": engine, "model": others})
        # If one server needs a chat, all get one, so that they do the same work.
        takes_chat = any(applies("chat", workload) for workload in as_list(benchmark["workload"]))
        if takes_chat and any(server.needs_chat for server in servers):
            benchmark["chat"] = True
    return data


def _for_servers(benchmark: dict[str, Any], kinds: Sequence[str]) -> dict[str, Any]:
    lacked = set.intersection(*(set(lacked_by(kind)) for kind in kinds))
    engine_keys = {"engine", "baseline", "args", "exclude", *lacked}
    table = {key: value for key, value in benchmark.items() if key not in engine_keys}
    engines = set(as_list(benchmark.get("engine", [None])))
    for rule in benchmark.get("exclude", []):
        other_keys = {key: value for key, value in rule.items() if key != "engine"}
        # A rule that excludes only some of the engines must not remove the server's only cell.
        if other_keys and ("engine" not in rule or engines <= set(as_list(rule["engine"]))):
            table.setdefault("exclude", []).append(other_keys)
    return table | {"device": "server"}


class Fleet(Typed):
    schema_: Literal[1] = Field(1, alias="schema")
    hosts: Annotated[dict[str, Member], Field(min_length=1)]


def _parse_host_option(text: str) -> tuple[str, Member]:
    name, address = text.split("=", 1) if re.match(r"[^:/]*=", text) else ("", text)
    # An error must not repeat a password or a query, which may hold a key.
    shown = re.sub(r"(?<=://)[^/]*@|\?.*", "", text) if "http" in text.lower() else text
    member = parse(Member, {"address": address}, f"--host {shown}")
    hostname = urlsplit(member.address).hostname or member.address
    return name.strip() or hostname.replace(":", "_"), member


def members(
    hosts: Sequence[str], file: Path | None, jobs: Sequence[Allocation] = ()
) -> dict[str, Member]:
    """Return the hosts of `--host`, a fleet file and Slurm by name. A repeated name is numbered."""
    files = [file] if file else []
    files += (Path(text) for text in hosts if text.lower().endswith(".toml"))
    pairs: list[tuple[str, Member]] = []
    for path in files:
        pairs += parse(Fleet, read_toml(path.expanduser()), path).hosts.items()
    pairs += (_parse_host_option(text) for text in hosts if not text.lower().endswith(".toml"))
    for job in jobs:
        name = re.sub(r"\W+", "-", job.gres or "slurm")
        pairs.append((name, Member(address="slurm", **job.model_dump())))
    by_name: dict[str, Member] = {}
    for name, member in pairs:
        if not _NAME.fullmatch(name):
            raise BadInputError(f'"{name}" cannot name a host. Use letters, digits, "." and "-".')
        by_name[free_name(name, by_name)] = member
    return by_name
