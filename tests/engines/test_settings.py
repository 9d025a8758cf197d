"""Every setting, on every kind of engine, either arrives or is refused."""

import json
import re
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter

from benchlock.base.errors import BadInputError
from benchlock.builds import steps
from benchlock.engines import process
from benchlock.engines.adapter import Task, adapter_of
from benchlock.engines.llama_cpp import llama_flags
from benchlock.engines.ollama import Ollama
from benchlock.manifest import matrix
from benchlock.manifest.engine_kinds import KINDS
from benchlock.manifest.params import CHOSEN_BY_ENGINE, SETTINGS, UNSUPPORTED, Params, applies
from benchlock.manifest.workloads import WORKLOADS
from benchlock.records.metric import METRICS
from benchlock.records.plan import EngineSite
from benchlock.run.read import open_manifest
from support import make_plan, write_manifest

# Where the first two values of its type will not do.
VALUES = {"gpu_layers": (0, "all"), "context": (1024, 2048)}
VALUES |= {"tensor_split": ("3/1", "1/1"), "logical_batch": (1024, 4096)}
VALUES |= dict.fromkeys(("cache_type_k", "cache_type_v"), ("f16", "q8_0"))


# What each engine must be told for the second value, in the words of its own help and API.
# llama.cpp's flags are checked against the real program's help instead.
OF_PAIML = {
    "context": "--context-length 2048",
    "threads": "RAYON_NUM_THREADS=3",
    "gpu_layers": "--gpu",
}
TOLD = {
    "ollama": {
        "context": '"num_ctx": 2048',
        "slots": "OLLAMA_NUM_PARALLEL=3",
        "threads": '"num_thread": 3',
        "gpu_layers": '"num_gpu": 999',
        "flash_attention": "OLLAMA_FLASH_ATTENTION=0",
        "ubatch": '"num_batch": 3',
        "cache_type_k": "OLLAMA_KV_CACHE_TYPE=q8_0",
        "cache_type_v": "OLLAMA_KV_CACHE_TYPE=q8_0",
        "mmap": '"use_mmap": false',
    },
    "apr": OF_PAIML | {"gpu_layers": "--gpu-layers all"},
    "realizar": OF_PAIML,
    "pytorch": {
        "threads": '"threads": 3',
        "dtype": '"dtype": "float32"',
        "attention": '"attention": "eager"',
    },
}


class StartedError(Exception):
    """In place of the engine's process."""


def two_values(key):
    schema = TypeAdapter(Params.model_fields[key].annotation).json_schema()
    first = schema.get("anyOf", [schema])[0]
    by_type = {"boolean": (True, False), "integer": (2, 3), "number": (2, 3), "string": "ab"}
    return VALUES.get(key) or first.get("enum", by_type[first["type"]])[:2]


def cell(kind, key, value, placeholder=False):
    """A manifest's first cell that has the key, with its engine."""
    workloads = [name for name in KINDS[kind].workloads if applies(key, name)]
    workloads.sort(key=lambda name: not WORKLOADS[name].is_timed)
    workload = next(iter(workloads), next(name for name in WORKLOADS if applies(key, name)))
    # Ollama has one type for both caches.
    both = kind == "ollama" and "cache_type" in key
    values = dict.fromkeys(("cache_type_k", "cache_type_v") if both else [key], value)
    if key == "draft_tokens" and SETTINGS[key].spelling(kind) is not UNSUPPORTED:
        values["speculation"] = "ngram"
    if "speculation" in values:
        values["task"] = "code"
    engine = {"kind": kind}
    if KINDS[kind].takes_placeholders:
        engine["command"] = ["program", "{model}", "{port}", f"{{{key}}}" if placeholder else "-"]
    name = write_manifest({"workload": workload} | values, engine=engine)
    manifest = open_manifest(name).variant([])
    [params] = matrix.expand(manifest, matrix.MachineDefaults("gpu")).values()
    return params, manifest.engines["e"], manifest.models["m"]


def task_for(params, engine, source, folder):
    programs = steps.installed("quantizer") / "bin" if engine.kind == "llama.cpp" else folder
    site, weights = EngineSite(engine=engine, programs=programs), make_plan(params).models["m"]
    folder.mkdir()
    files = {weights.sha256: Path("model.gguf")}
    task = Task(params, 0, 1, site, source, weights, files, {}, folder, folder, lambda: 0)
    task.note_unset()
    return task


def told(task, monkeypatch):
    """All that the engine gets: its command, its variables, its job's file and its request."""
    given = []

    @contextmanager
    def started(command, _home, env, *_):
        given.extend([*command, *(f"{name}={value}" for name, value in env.items())])
        raise StartedError
        yield

    monkeypatch.setattr(process, "started", started)
    adapter, workload = adapter_of(task.engine.kind), task.params.workload
    with suppress(StartedError):
        if task.engine.times_itself(workload):
            adapter.benches[workload](task)
        with adapter.generator(task) as generator:
            generator.send(["prompt"], 1, False, None)
    assert given
    given += (path.read_text() for path in task.scratch.glob("job.json"))
    if task.engine.kind == "ollama":
        endpoint = SimpleNamespace(url="", headers={}, timeout_s=1, ask=lambda _: {})
        server = Ollama(task, endpoint, "", None)
        given.append(json.dumps(server.body("prompt", 1, chat=False)))
    text = " ".join(given).replace(str(task.scratch), "")
    return re.sub(r'(127\.0\.0\.1:|--port |"origin_ns": |\.gguf )\d+', "", text)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("key", SETTINGS)
def test_a_setting_arrives_or_is_refused(key, kind, tmp_path, monkeypatch):
    row, by_placeholder = SETTINGS[key], KINDS[kind].takes_placeholders
    assert kind in row.spellings or by_placeholder, f"the row of {key} leaves out {kind}"
    spelling, values = row.spelling(kind), two_values(key)
    if spelling is UNSUPPORTED:
        with pytest.raises(BadInputError, match=f'has no "{key}"|"{key}" goes with'):
            cell(kind, key, values[0])
        return
    if spelling is CHOSEN_BY_ENGINE:
        task = task_for(*cell(kind, key, values[0]), tmp_path / "unset")
        assert key in task.evidence.unset
        if not by_placeholder:
            return
    tasks = [
        task_for(*cell(kind, key, value, by_placeholder), tmp_path / str(index))
        for index, value in enumerate(values)
    ]
    one, other = (told(task, monkeypatch) for task in tasks)
    assert one != other, f"{kind} gets the same for {key} = {values[0]} and {values[1]}"
    assert key not in tasks[1].evidence.unset
    if kind == "llama.cpp":
        program, *words = other.split()
        usage = llama_flags.usage(tasks[1], Path(program).name)
        flags = [word for word in words if re.match("--?[a-z]", word)]
        assert [flag for flag in flags if not re.search(rf"(?<![\w-]){flag}[ ,\n]", usage)] == []
    elif not by_placeholder:
        assert TOLD[kind][key] in other


@pytest.mark.slow
def test_the_real_ollama_knows_every_name_that_it_is_told():
    program = steps.installed("ollama") / "bin" / "ollama"
    usage = subprocess.run([program, "serve", "--help"], capture_output=True, check=True).stdout
    binary = program.read_bytes()
    for words in TOLD["ollama"].values():
        name = re.search(r"\w+", words)[0].encode()
        # Go keeps the tags of api.Options, which name the options of a request, in the program.
        assert name in usage.split() if name.isupper() else b'json:"%b,' % name in binary


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_workload_has_an_engine_and_a_main_metric_where_more_is_better(workload):
    """Verdicts and ratios take a higher figure for the faster one."""
    assert any(workload in kind.workloads for kind in KINDS.values())
    row = WORKLOADS[workload]
    assert METRICS[row.main_metric].better == ("higher" if row.is_timed else "lower")
