import codecs
import json
import math
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchlock.base import shipped
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import read_toml
from benchlock.manifest import matrix
from benchlock.manifest.manifest import Manifest
from benchlock.run.read import open_manifest, read
from benchlock.run.request import Request
from support import write_manifest

GPU = matrix.MachineDefaults(device="gpu", threads=4, min_measured_s=5)
TWO_ENGINES = {"llama": {"kind": "llama.cpp"}, "ollama": {"kind": "ollama"}}


def cells(name, *settings, hardware=(), model=None, only=()):
    manifest = read(Request(name, models=[model] if model else ())).variant(hardware, settings)
    return list(matrix.select(matrix.expand(manifest, GPU), only).values())


def test_lists_are_axes_in_the_order_written():
    found = cells(write_manifest({"workload": "prefill", "prompt_tokens": [8, 4], "depth": [0, 9]}))
    assert [(c.prompt_tokens, c.depth) for c in found] == [(8, 0), (8, 9), (4, 0), (4, 9)]


def test_an_axis_multiplies_only_the_workloads_that_use_it():
    found = cells(write_manifest({"workload": ["prefill", "decode"], "prompt_tokens": [8, 16]}))
    assert [(c.workload, c.prompt_tokens) for c in found] == [
        ("prefill", 8),
        ("prefill", 16),
        ("decode", None),
    ]


def test_args_are_one_value_and_every_default_is_resolved():
    [cell] = cells(write_manifest({"workload": "decode", "args": ["--poll", "0"]}))
    assert cell.args == ["--poll", "0"]
    assert (cell.threads, cell.device, cell.gpu_layers, cell.launches) == (4, "gpu", "all", 3)
    assert "prompt_tokens" not in cell.model_dump()


def test_repeats_are_added_for_energy_unless_the_author_chose_them():
    name = write_manifest({"workload": "decode"}, {"workload": "decode", "repeats": 2})
    assert [cell.min_measured_s for cell in cells(name)] == [5, 0]


def test_no_offloaded_layer_is_a_cpu_cell():
    found = cells(write_manifest({"workload": "decode", "gpu_layers": [0, 8]}))
    assert [cell.device for cell in found] == ["cpu", "gpu"]


@given(st.lists(st.lists(st.integers(1, 99), min_size=1, max_size=4), min_size=3, max_size=3))
def test_there_is_one_cell_for_each_distinct_combination(axes):
    benchmark = dict(zip(("prompt_tokens", "depth", "threads"), axes, strict=True))
    data = {"models": {"m": {"path": "m"}}, "engines": {"e": {"kind": "ollama"}}, "name": "n"}
    manifest = Manifest(schema=1, benchmarks=[{"workload": "prefill", **benchmark}], **data)
    assert len(matrix.expand(manifest, GPU)) == math.prod(len(set(axis)) for axis in axes)


def test_exclude_and_only_remove_cells():
    rule = {"engine": "ollama", "prompt_tokens": [16, 32]}
    benchmark = {"workload": "generate", "prompt_tokens": [8, 16, 32], "exclude": [rule]}
    name = write_manifest(benchmark, engines=TWO_ENGINES)
    assert len(cells(name)) == 4
    assert [c.prompt_tokens for c in cells(name, only=["engine=ollama"])] == [8]
    assert len(cells(name, only=["prompt_tokens=8,32", "engine=llama", "format=gguf"])) == 2
    with pytest.raises(BadInputError, match=r'no test has engine "olama"\. Did you mean "ollama"'):
        cells(name, only=["engine=olama"])


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("repeats=9", [9, 9]),
        ("benchmarks.repeats=9", [9, 9]),
        ("benchmarks.1.repeats=9", [5, 9]),
        ("benchmarks[0].repeats=9", [9, 5]),
    ],
)
def test_set_reaches_one_benchmark_or_all(setting, expected):
    name = write_manifest({"workload": "prefill"}, {"workload": "decode"})
    assert [cell.repeats for cell in cells(name, setting)] == expected


def test_setting_a_source_clears_the_others_in_any_order():
    old = {"hub": "a/b", "revision": "v1", "quant": "Q8_0"}
    document = open_manifest(write_manifest(model=old))
    by_path = document.variant([], ["models.m.path=x.gguf"]).as_written()["models"]["m"]
    assert by_path == {"path": str(Path("x.gguf").absolute())}
    by_hub = document.variant([], ["models.m.file=f.gguf", "models.m.hub=c/d"]).models["m"]
    assert (by_hub.hub, by_hub.file, by_hub.revision) == ("c/d", "f.gguf", None)


@pytest.mark.parametrize(
    ("given_model", "source"),
    [("gemma4:26b", {"ollama": "gemma4:26b"}), ("hf:a/b:Q4_0", {"hub": "a/b", "quant": "Q4_0"})],
)
def test_model_takes_the_place_of_all_models(given_model, source):
    models = {"a": {"path": "a.gguf"}, "b": {"path": "b.gguf"}}
    name = write_manifest({"workload": "decode", "model": ["a", "b"]}, models=models)
    assert len(cells(name, model=given_model)) == 1
    written = read(Request(name, models=[given_model])).variant([]).as_written()
    assert list(written["models"].values()) == [source]


def test_a_hardware_override_applies_to_its_card_and_set_wins():
    name = write_manifest(hardware={"p4": {"depth": [0, 64], "models": {"m": {"ollama": "x"}}}})
    assert len(cells(name, hardware=["p40"])) == 1
    assert [cell.depth for cell in cells(name, hardware=["p4"])] == [0, 64]
    assert [cell.depth for cell in cells(name, "depth=7", hardware=["p4"])] == [7]
    assert open_manifest(name).variant(["p4"]).models["m"].ollama == "x"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"benchmarks": [{"workload": "decode"}, {"workload": "prefill", "prompt_token": 8}]},
            'mine.toml, benchmarks[1]: unknown key "prompt_token". Did you mean "prompt_tokens"?',
        ),
        ({"benchmarks": [{"worklaod": "decode"}]}, 'Did you mean "workload"?'),
        ({"benchmarks": [{"workload": "decod"}]}, 'benchmarks[0].workload: "decod" does not fit'),
        ({"benchmarks": [{"workload": "decode", "depth": [1, -1]}]}, "depth[1]: -1 does not fit"),
        ({"benchmarks": [{"workload": "decode", "depth": "8"}]}, "a valid integer"),
        ({"benchmarks": [{"workload": "decode", "depth": []}]}, "depth: [] does not fit"),
        ({"benchmarks": [{"workload": "decode", "batch_size": 2}]}, "has no effect on decode"),
        ({"benchmarks": [{"workload": "decode", "model": "n"}]}, 'unknown model "n"'),
        ({"benchmarks": [{"workload": "decode", "exclude": [{"dept": 0}]}]}, 'mean "depth"'),
        ({"models": {"m": {"hbu": "a/b"}}}, 'models.m: unknown key "hbu". Did you mean "hub"?'),
        ({"models": {"m": {"hub": "a/b", "path": "c"}}}, "one source, not hub and path"),
        ({"hardware": {"3090it": {}}}, 'Did you mean "3090ti" or "3090"?'),
        ({"hardware": {"p4": {"dpeth": 1}}}, '[hardware.p4] dpeth: unknown key "dpeth"'),
        ({"engnies": {}}, 'mine.toml: unknown key "engnies". Did you mean "engines"?'),
    ],
)
def test_a_mistake_is_named_with_its_place(change, message):
    with pytest.raises(BadInputError) as caught:
        open_manifest(write_manifest(**change))
    assert message in str(caught.value)


@pytest.mark.parametrize("setting", ["repeats", "benchmarks.5.depth=1", "name.x=1", "rate=2", "=1"])
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(BadInputError, match="--set"):
        cells(write_manifest(), setting)


def test_a_part_of_a_manifest_is_told_how_a_whole_one_begins():
    Path("part.toml").write_text('[engines.llama]\nkind = "llama.cpp"\n')
    with pytest.raises(BadInputError, match="Begin the file with the line schema = 1"):
        open_manifest("part.toml")


def test_a_later_schema_asks_for_an_upgrade():
    with pytest.raises(MissingRequirementError, match="later benchlock"):
        open_manifest(write_manifest(schema=2))


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_manifest_saved_on_windows_reads_the_same(encode):
    name = write_manifest()
    Path("windows.toml").write_bytes(encode(Path(name).read_text()))
    assert cells("windows.toml") == cells(name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```toml\nschema = 1\n```", "Markdown fence"),
        ("name = \u201cmine\u201d", "curly quotes"),
        ("schema =\xa01", "no-break"),
        ("schema = 1\rname = 'n'\r", "bare CR"),
        ("schema = 1".encode("utf-16-le").decode(), "UTF-16"),
        ('path = "C:\\models"', "backslash"),
        ("chat = True", "lower case"),
    ],
)
def test_text_that_an_editor_spoiled_is_refused_with_the_cause(text, cause):
    Path("mine.toml").write_bytes(text.encode())
    with pytest.raises(BadInputError, match=cause):
        open_manifest("mine.toml")


@pytest.mark.parametrize("path", sorted(shipped.MANIFESTS.glob("*.toml")), ids=lambda p: p.stem)
def test_ready_manifests_fit_the_published_schema(path):
    schema = json.loads((shipped.SCHEMAS / "manifest.schema.json").read_text())
    jsonschema.validate(read_toml(path), schema)
    assert cells(path.stem)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(read_toml(path) | {"benchmarks": [{"workload": "decod"}]}, schema)


def test_standard_begins_with_the_scoreboard():
    scoreboard = [
        (c.prompt_tokens, c.output_tokens, c.flash_attention, c.launches)
        for c in cells("standard", only=["depth=0"])
    ]
    assert scoreboard == [
        (512, None, False, 6),
        (512, None, True, 6),
        (None, 128, False, 6),
        (None, 128, True, 6),
    ]


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"kind": "openai"}, 'set "url", or a "command" that takes {port}'),
        ({"kind": "openai", "url": "localhost:8080"}, "http or https URL"),
        ({"kind": "openai", "url": "http://me:key@host/v1"}, "api_key_env"),
        ({"kind": "openai", "url": "http://:key@host/v1"}, "api_key_env"),
        ({"kind": "ollama", "url": "http://host", "env": {"A": "1"}}, "external server"),
        ({"kind": "ollama", "command": ["ollama"]}, "is for the kind openai or command"),
        ({"kind": "llama.cpp", "build": ["make"]}, 'Name it in "path"'),
        ({"kind": "command", "command": "run {model}"}, "command: "),
        ({"kind": "command", "command": ["x", "{promt}"]}, 'Did you mean "prompt"'),
        ({"kind": "command", "command": ["x"], "patterns": ["(?P<decode_m>.)"]}, '"decode_ms"'),
        ({"kind": "command", "command": ["x"], "patterns": ["("]}, "not a valid pattern"),
        ({"kind": "command", "command": ["x"], "json": {"speed": "a"}}, "decode_tok_s"),
        ({"kind": "command", "command": ["x"], "collect": ["../*"]}, "leaves the engine's folder"),
    ],
)
def test_an_engine_that_cannot_work_is_refused_with_the_way_out(engine, message):
    with pytest.raises(BadInputError, match=r"engines\.e") as error:
        open_manifest(write_manifest(engine=engine))
    assert message in str(error.value)


def test_a_load_is_closed_or_open_and_a_setting_replaces_the_other():
    with pytest.raises(BadInputError, match="rule each other out"):
        open_manifest(write_manifest({"workload": "serve", "rate": 2, "concurrency": 2}))
    document = open_manifest(write_manifest({"workload": "serve", "concurrency": 16}))
    machine = matrix.MachineDefaults()
    [closed] = matrix.expand(document.manifest, machine).values()
    [opened] = matrix.expand(document.variant([], ["rate=4"]), machine).values()
    assert (closed.requests, closed.slots, closed.arrival) == (16, 16, None)
    assert (opened.requests, opened.concurrency, opened.arrival) == (20, None, "poisson")
