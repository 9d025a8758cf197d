"""Lists of quants and of arguments, references, drafts and sets of tasks."""

import json
from pathlib import Path

import pytest

from benchlock.base.errors import BadInputError
from benchlock.engines.llama_cpp import llama_flags
from benchlock.manifest import datasets, matrix
from benchlock.manifest.matrix import labels_of
from benchlock.run.read import read
from benchlock.run.request import Request
from support import write_manifest

QUALITY = {"workload": "quality"}
LISTED = {"hub": "owner/model", "quant": ["Q8_0", "Q4_K_M"]}


def expanded(*benchmarks, settings=(), other=None, **more):
    manifest = read(
        Request(write_manifest(*benchmarks, **more), models=[other] if other else ())
    ).variant([], settings)
    return manifest, list(matrix.expand(manifest, matrix.MachineDefaults("gpu")).values())


def cells(*benchmarks, **more):
    return expanded(*benchmarks, **more)[1]


def test_a_list_of_quants_is_a_model_for_each_and_its_name_stands_for_all():
    rule = {"model": "m-Q8_0", "depth": 8}
    benchmark = {"workload": "decode", "model": "m", "depth": [0, 8], "exclude": [rule]}
    manifest, found = expanded(benchmark, model=LISTED)
    assert {name: model.quant for name, model in manifest.models.items()} == {
        "m-Q8_0": "Q8_0",
        "m-Q4_K_M": "Q4_K_M",
    }
    assert labels_of(found)[1] == [["Q8_0", "tg128"], ["Q4_K_M", "tg128"], ["Q4_K_M", "tg128 @ d8"]]


@pytest.mark.parametrize(
    ("other", "wanted"),
    [
        ("hf:a/b", ["b-Q8_0", "b-Q4_K_M", "b-Q4_K_M"]),
        ("hf:a/b:Q6_K,Q4_K_M", ["b-Q6_K", "b-Q4_K_M", "b-Q4_K_M"]),
        ("hf:a/b:Q6_K", ["b", "b"]),
    ],
)
def test_another_model_keeps_the_list_unless_it_names_quants(other, wanted):
    one = {"workload": "prefill", "model": "m-Q4_K_M"}
    found = cells({"workload": "decode"}, one, model=LISTED, other=other)
    assert [params.model for params in found] == wanted


def test_the_unlisted_source_is_the_reference_and_is_measured_against_itself_only():
    manifest, found = expanded({"workload": ["decode", "quality"], "launches": 7}, model=LISTED)
    assert manifest.models["m-reference"].quant == "best"
    assert [(p.workload, p.model, p.reference, p.launches) for p in found] == [
        ("decode", "m-Q8_0", None, 7),
        ("decode", "m-Q4_K_M", None, 7),
        *(("quality", f"m-{quant}", "m-reference", 1) for quant in ("reference", "Q8_0", "Q4_K_M")),
    ]
    # As a reproduction does.
    assert cells(**{k: v for k, v in manifest.as_stored().items() if k != "name"}) == found


@pytest.mark.parametrize(
    ("models", "references"),
    [
        ({"m": {"hub": "o/m", "quant": ["Q4_0", "BF16"]}}, {"m-BF16"}),
        ({"a": {"path": "M-Q4_K_M.gguf"}, "b": {"path": "M-q8_0.gguf"}}, {"b"}),
        ({"a": {"path": "M-Q4_K_M.gguf"}, "b": {"path": "N-F16.gguf"}}, {"a", "b"}),
        ({"a": {"path": "x.gguf", "family": "f"}, "b": {"path": "F16.gguf", "family": "f"}}, {"b"}),
        ({"a": {"path": "m.gguf", "quant": "Q8_0"}, "b": {"path": "m.gguf"}}, {"b"}),
        ({"a": {"ollama": "m:8b-q4_K_M"}, "b": {"ollama": "m:8b-fp16"}}, {"b"}),
        ({"a": {"hub": "o/m", "file": "m-Q4_0.gguf"}}, {"a-reference"}),
    ],
)
def test_the_reference_is_the_most_precise_file_of_the_same_model(models, references):
    assert {params.reference for params in cells(QUALITY, models=models)} == references


def test_the_noise_floor_has_the_references_own_cache():
    floor, rounded = cells(QUALITY | {"cache_type_k": "q4_0"})
    assert (floor.cache_type_k, rounded.cache_type_k) == ("f16", "q4_0")


def test_a_list_of_lists_of_arguments_is_an_axis():
    found = cells({"workload": "decode", "args": [[], ["--a"], ["--b", "1"]]})
    assert [params.args for params in found] == [[], ["--a"], ["--b", "1"]]
    assert [p.args for p in cells({"workload": "decode", "args": ["--b", "1"]})] == [["--b", "1"]]


@pytest.mark.parametrize("split", ["3/1", "3,1", " 3, 1 ", [3, 1]])
def test_a_tensor_split_is_written_in_any_usual_way(split):
    benchmark = {"workload": "decode", "tensor_split": [split, [1, 1], "0.5,2"]}
    found = cells(benchmark | {"exclude": [{"tensor_split": "1,1"}]})
    assert [params.tensor_split for params in found] == ["3/1", "0.5/2"]
    assert cells({"workload": "decode", "tensor_split": split})[0].tensor_split == "3/1"


@pytest.mark.parametrize(
    ("args", "key", "value"),
    [
        (["-sm", "row"], "split_mode", "layer"),
        (["-b", "64"], "logical_batch", 512),
        (["--no-mmap"], "mmap", True),
        (["--cpu-moe"], "cpu_moe_layers", 0),
        (["--spec-type", "ngram-mod"], "speculation", "none"),
    ],
)
def test_a_flag_stays_valid_in_args_unless_its_key_is_set_too(args, key, value):
    benchmark = {"workload": "generate", "args": args, "prompt_tokens": 8}
    assert llama_flags.clash(cells(benchmark)[0]) is None
    assert key in llama_flags.clash(cells(benchmark | {key: value})[0])


def test_a_setting_that_only_some_rows_have_is_shown():
    found = cells({"workload": "decode"}, {"workload": "decode", "cpu_moe_layers": 4})
    assert labels_of(found)[1] == [["tg128"], ["tg128 ncmoe=4"]]


def test_speculation_runs_on_the_shipped_tasks_and_a_draft_is_not_measured_itself():
    models = {"m": {"path": "m.gguf"}, "small": {"path": "s.gguf"}}
    ways = {"speculation": ["none", "ngram", "draft"], "draft_model": "small"}
    found = cells({"workload": "generate"} | ways, models=models, other="other.gguf")
    assert [(p.speculation, p.draft_model, p.draft_tokens) for p in found[:3]] == [
        ("none", None, None),
        ("ngram", None, 48),
        ("draft", "small", 3),
    ]
    assert [params.task for params in found[::3]] == ["code", "edit", "prose", "structured"]
    assert {(p.model, p.chat, p.ignore_eos, p.repeats) for p in found} == {
        ("other", True, False, 1)
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"speculation": "draft"}, 'needs "draft_model"'),
        ({"draft_tokens": 4}, 'goes with "speculation"'),
        ({"speculation": "draft", "draft_model": "n"}, 'unknown draft_model "n"'),
        ({"task": "prse"}, 'no prompt has the task "prse". Did you mean "prose"'),
    ],
)
def test_a_mistake_in_speculation_is_named(keys, message):
    with pytest.raises(BadInputError, match=message):
        cells({"workload": "generate"} | keys)


ENTRIES = [
    {"prompt": "One.", "kind": " \uff23ode"},
    {"messages": [{"role": "user", "content": "Two\u2028lines."}], "category": "code"},
    "Three.",
]
LINES = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in ENTRIES)


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(ENTRIES, indent=2).encode(),
    ],
)
def test_a_dataset_gives_its_tasks_by_kind(content):
    Path("mine.jsonl").write_bytes(content)
    found = datasets.tasks_in(Path("mine.jsonl"), "own", 8)
    assert found == {"code": ["One.", "Two\u2028lines."], "own": ["Three."]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', "line 4: not valid JSON"),
        ('{"question": "Why?"}', 'line 4: it has no text under "prompt"'),
        ('{"messages": []}', 'line 4: "messages" is not one message'),
    ],
)
def test_a_bad_line_of_a_dataset_is_named(line, message):
    Path("mine.jsonl").write_text(LINES + line)
    with pytest.raises(BadInputError, match=message):
        datasets.tasks_in(Path("mine.jsonl"), "own", 8)


def test_a_run_keeps_only_the_hash_of_a_dataset_unless_it_is_to_be_published():
    Path("mine.txt").write_text("A private matter.\nAnother.\nOne too many.\n")
    benchmark, own = (
        {"workload": "generate", "prompt": "own"},
        {"dataset": "mine.txt", "max_tasks": 2},
    )
    manifest, [params] = expanded(benchmark, prompts={"own": own})
    stored = manifest.as_stored()["prompts"]
    assert (params.task, params.requests) == ("own", 2)
    assert "private" not in json.dumps(stored)
    assert cells(benchmark, prompts=stored) == [params]
    published, _ = expanded(benchmark, prompts={"own": own | {"publish": True}})
    assert "private" in json.dumps(published.as_stored())

    Path("mine.txt").write_text("Something else.\n")
    with pytest.raises(BadInputError, match="Get the right file"):
        cells(benchmark, prompts=stored)
