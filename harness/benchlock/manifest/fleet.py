"""The hosts that one manifest runs on: from a fleet file, or from `--host`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from benchlock.base.errors import BadInputError, nearest
from benchlock.base.pydantic_models import Text, Typed
from benchlock.base.spelling import fixed_word
from benchlock.base.toml_text import read_toml
from benchlock.base.validation import parse
from benchlock.manifest.benchmark import as_list
from benchlock.manifest.engine import Engine
from benchlock.manifest.extras import ExtraBody, Headers, Variable
from benchlock.manifest.manifest import Manifest
from benchlock.manifest.params import lacked_by

Way = Literal["local", "docker", "server", "slurm"]
# A host's name is also the name of its folder.
_NAME = re.compile(r"\w[\w.-]{0,63}")
_REQUEST_KEYS = {"api_key_env", "headers", "extra_body"}
_WAYS_OF_KEY = {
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
    kind: Literal["ollama", "openai"] | None = None
    models: dict[str, Text] = Field(default_factory=dict)
    """The server's name for each of the manifest's models."""
    api_key_env: Variable | None = None
    headers: Headers = Field(default_factory=dict)
    extra_body: ExtraBody = Field(default_factory=dict)

    @property
    def way(self) -> Way:
        if self.address.lower().startswith(("http://", "https://")):
            return "server"
        return (
            "local" if self.address == "local" else "slurm" if self.address == "slurm" else "docker"
        )

    @property
    def engine(self) -> Engine:
        kind = self.kind or ("openai" if "/v1" in urlsplit(self.address).path else "ollama")
        given = self.model_dump(include=_REQUEST_KEYS, exclude_defaults=True)
        return Engine.model_validate({"kind": kind, "url": self.address} | given)

    @field_validator("address")
    @classmethod
    def _spelled(cls, address: str) -> str:
        return fixed_word(address.strip(), ("local", "slurm"))

    @model_validator(mode="after")
    def _has_keys_that_go_together(self) -> Self:
        for key in self.model_dump(exclude_defaults=True).keys() - {"address"}:
            if self.way not in _WAYS_OF_KEY[key]:
                raise ValueError(
                    f'"{key}" is for a {" or ".join(_WAYS_OF_KEY[key])} host. Remove it'
                )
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
        data["benchmarks"] = [_for_server(table, kind) for table in data["benchmarks"]]
        return parse(Manifest, data, "the manifest, for a server")


def _for_server(benchmark: dict[str, Any], kind: str) -> dict[str, Any]:
    engine_keys = ("engine", "baseline", "args", *lacked_by(kind))
    kept = {k: v for k, v in benchmark.items() if k not in engine_keys}
    rules = benchmark.get("exclude", [])
    # A rule that spares some engine must not take the server's only cell.
    engines = set(as_list(benchmark.get("engine", [None])))
    rules = [r for r in rules if "engine" not in r or engines <= set(as_list(r["engine"]))]
    rules = [rest for rule in rules if (rest := {k: v for k, v in rule.items() if k != "engine"})]
    return kept | {"device": "server", "exclude": rules}


class Fleet(Typed):
    schema_: Literal[1] = Field(1, alias="schema")
    hosts: Annotated[dict[str, Member], Field(min_length=1)]


def _parse_host_option(text: str) -> tuple[str, Member]:
    name, address = text.split("=", 1) if re.match(r"[^:/]*=", text) else ("", text)
    member = parse(Member, {"address": address}, f"--host {text}")
    hostname = urlsplit(member.address).hostname or member.address
    return name.strip() or hostname.replace(":", "_"), member


def members(
    hosts: Sequence[str], file: Path | None, jobs: Sequence[Allocation] = ()
) -> dict[str, Member]:
    """Return the hosts of `--host`, a fleet file and Slurm by name. A repeated name is numbered."""
    files = [*filter(None, [file]), *(Path(t) for t in hosts if t.lower().endswith(".toml"))]
    listed = (parse(Fleet, read_toml(path.expanduser()), path).hosts for path in files)
    pairs = [pair for table in listed for pair in table.items()]
    pairs += (_parse_host_option(text) for text in hosts if not text.lower().endswith(".toml"))
    pairs += (
        (re.sub(r"\W+", "-", job.gres or "slurm"), Member(address="slurm", **job.model_dump()))
        for job in jobs
    )
    by_name: dict[str, Member] = {}
    for name, member in pairs:
        if not _NAME.fullmatch(name):
            raise BadInputError(f'"{name}" cannot name a host. Use letters, digits, "." and "-".')
        numbered = (name, *(f"{name}-{n}" for n in range(2, len(pairs) + 1)))
        by_name[next(free for free in numbered if free not in by_name)] = member
    return by_name
