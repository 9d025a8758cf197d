"""Everything that a release's manual offered to scripts is still offered.

Each contract.json under stored/ holds what the functions of PARTS gave on its release.
"""

import csv
import inspect
import json
import re
import shutil
import signal
import subprocess
import sys
import time
import typing
from pathlib import Path

import pytest
import typer
from pydantic import BaseModel

import benchlock
from benchlock import cache
from standins import sysfs
from test_stored import COMMANDS, ON_THE_CPU, STORED, command, leaves, program, unpacked

ROOT = Path(benchlock.__file__).parents[2]
RUN = ("run", "unfinished.toml", *ON_THE_CPU)
# These were changed on purpose, and CHANGELOG.md gives the upgrade step for each.
CHANGED = {"reproduce --tolerance defaults to 5"}


def released(part):
    files = STORED.rglob("contract.json")
    return [name for file in files for name in json.loads(file.read_text("utf-8")).get(part, [])]


def documented(part):
    """The manual promised the result's fields, but not the models' helpers or hidden commands."""
    names = {name for name in released(part) if not name.startswith("pins ")} - CHANGED
    if part != "python_api":
        return names
    keys = {key.rpartition(".")[2] for key in released("result_keys")}
    return {n for n in names if "." not in n or n.split()[0].rpartition(".")[2] in keys}


def commands():
    """Each command with its flags, its arguments, their choices and their variables."""
    for name, each in {"benchlock": COMMANDS, **COMMANDS.commands}.items():
        arguments = [one for one in each.params if one.param_type_name == "argument"]
        needed = sorted(one.opts[0] for one in each.params if one.required and one not in arguments)
        for count in range(sum(one.required for one in arguments), len(arguments) + 1):
            yield f"{name} needs {count} arguments and {needed}"
        for one in each.params:
            words = [f"argument {arguments.index(one)}"] if one in arguments else one.opts
            usage, _ = one.get_help_record(typer.Context(each)) or ("", "")
            choices = re.findall(r"(?<=[<|])[a-z][\w-]*(?=\|)|(?<=\|)[a-z][\w-]*(?=>)", usage)
            for word in (f"{name} {word}" for word in words):
                yield word if getattr(one, "is_flag", False) else f"{word} VALUE"
                yield from (f"{word} {choice}" for choice in choices)
                if one.multiple or one.nargs < 0:
                    yield f"{word} repeats"
                if one.envvar:
                    yield f"{word} defaults to ${one.envvar}"
                if one.default:
                    yield f"{word} defaults to {one.default}"


def variables():
    """Those that the manual lists. The tests of each feature show that they work."""
    return re.findall(r"`([A-Z]+_[A-Z_]+)`", (ROOT / "docs/commands.md").read_text("utf-8"))


def sessions():
    """They are asked for by name, since nox otherwise lists only its default ones as JSON."""
    words = [sys.executable, "-m", "nox", "--noxfile", ROOT / "noxfile.py", "--list", "--json"]
    listed = subprocess.check_output([*words, "--sessions", *released("sessions")])
    return [each["session"] for each in json.loads(listed)]


def python_api():
    """The exported names, and every field that can be reached from them."""
    for name in benchlock.__all__:
        exported = getattr(benchlock, name)
        yield name
        if inspect.isclass(exported):
            yield from attributes(exported, name)
        else:
            for index, each in enumerate(inspect.signature(exported).parameters.values()):
                yield f"{name} parameter {index}: {each.name}, {each.kind.description}"
            inspect.signature(exported).bind("run")
    yield f"__version__ is a {type(benchlock.__version__).__name__}"


def attributes(model, at):
    properties = inspect.getmembers_static(model, lambda member: isinstance(member, property))
    yield from (f"{at}.{name}" for name, _ in properties)
    for name, field in model.model_fields.items():
        yield f"{at}.{name}"
        for inner in models_in(field.annotation):
            if any(inner is getattr(benchlock, each) for each in benchlock.__all__):
                yield f"{at}.{name} holds {inner.__name__}"
            else:
                yield from attributes(inner, f"{at}.{name}")


def models_in(annotation):
    if parts := typing.get_args(annotation):
        return [model for part in parts for model in models_in(part)]
    return [annotation] if inspect.isclass(annotation) and issubclass(annotation, BaseModel) else []


def schema_keys(name):
    """Each key by its place, since the names under $defs are free to change."""
    schema = json.loads((ROOT / f"schemas/{name}.schema.json").read_text("utf-8"))

    def walk(node, at):
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            yield from walk(schema["$defs"][node["$ref"].rpartition("/")[2]], at)
        for each in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            yield from walk(each, at)
        for key, each in node.get("properties", {}).items():
            yield f"{at}.{key}"
            if not at.endswith(".metrics"):
                yield from walk(each, f"{at}.{key}")
        for each in (node.get("items"), node.get("additionalProperties")):
            yield from walk(each, at)

    return walk(schema, name)


def manifest_keys():
    return schema_keys("manifest")


def result_keys():
    """What `run`, `ab`, `reproduce` and `import` print with --json."""
    return schema_keys("result")


def keys_of(name, text, without=()):
    """Each key by its place, but for those within the keys of `without`."""
    for place in leaves(json.loads(text), name):
        # Indices, and the names that stand for them, are no keys.
        parts = re.sub(r"\.(checks|cells)\.[^.]+|\.\d+\b", r".\1", place).replace("..", ".")
        at = []
        for part in parts.strip(".").split("."):
            at.append(part)
            yield ".".join(at)
            if part in without:
                break


def json_keys():
    """Of the other outputs for scripts."""
    bundle = STORED / "ab.tar.gz"
    signers = ("--signers", STORED / "key.pub")
    yield from keys_of("verify", command("verify", bundle, *signers, "--json"))
    yield from keys_of(
        "compare", command("compare", bundle, STORED / "reproduction.tar.gz", "--json")
    )
    pinned = ("--set", "engines.script={kind='ollama'}")
    yield from keys_of("dry-run", command(*RUN, *pinned, "--dry-run", "--json"), without=["params"])
    fleet = (*RUN, "--only", "engine=script", "--set", "launches=2", "--json")
    fleet += ("--host", "one=local", "--host", "two=local")
    yield from keys_of("fleet-dry-run", command(*fleet, "--dry-run"), without=["two", "params"])
    yield from keys_of("fleet", command(*fleet), without=["two", "result"])
    cache.made(cache.root() / "compiled" / ("cpu-" + "0" * 12), lambda _: None)
    yield from keys_of("cache", command("cache", "--json"))
    yield from keys_of("cache", command("cache", "--free", "builds", "--json"))
    sysfs.amd_gpu(Path("root").absolute())
    yield from keys_of("doctor", command("doctor", "--json", code=None), without=["unknown"])
    columns = next(csv.reader(command("show", bundle, "--format", "csv").splitlines()))
    yield from (f"csv.{column}" for column in columns)


def exit_codes():
    def code(*words):
        return program(*words, code=None).returncode

    yield f"all good: {code('--version')}"
    yield f"not trusted: {code('verify', STORED / 'nvml.tar.gz')}"
    yield f"bad input: {code('show', 'nothing')}"
    yield f"bad usage: {code('show')}"
    absent = ("run", "unfinished.toml", "--hardware", "strix-halo")
    yield f"the machine lacks something: {code(*absent)}"
    broken = "import builtins, benchlock.cli.main as cli; builtins.print = None; cli.main()"
    yield f"a bug: {subprocess.call([sys.executable, '-c', broken, '--version'])}"
    Path("hold").touch()
    with subprocess.Popen([sys.executable, "-m", "benchlock", *RUN, "--only=engine=script"]) as run:
        while run.poll() is None and not Path("held").exists():
            time.sleep(0.05)
        run.send_signal(signal.SIGTERM)
    yield f"interrupted: {run.returncode}"


PARTS = [
    *(commands, variables, sessions, python_api, manifest_keys, result_keys, json_keys),
    exit_codes,
]


@pytest.fixture
def bare_machine(monkeypatch):
    """With no Docker, Podman or AMD card, and an empty cache. Its folder has a manifest."""
    monkeypatch.chdir(unpacked("unfinished"))
    monkeypatch.setenv("BENCHLOCK_SYSROOT", str(Path("root").absolute()))
    monkeypatch.setenv("BENCHLOCK_CACHE", str(Path("cache").absolute()))
    Path("tools").mkdir()
    for tool in ("date", "seq", "sleep", "ssh-keygen", "touch"):
        Path("tools", tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(Path("tools").absolute()))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{Path('none').absolute()}")


@pytest.mark.usefixtures("bare_machine")
@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.__name__)
def test_all_that_the_release_offered_is_offered(part):
    gone = sorted(documented(part.__name__) - set(part()))
    assert not gone, "\n".join(["Scripts may rely on these:", *gone])
