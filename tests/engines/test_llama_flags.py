"""The single `llama` program, draft heads, and fitting to the GPU."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from benchlock.base.errors import BadInputError, LaunchError
from benchlock.base.validation import parse
from benchlock.engines.adapter import Task
from benchlock.engines.llama_cpp import llama_flags
from benchlock.manifest import matrix
from benchlock.manifest.document import Document
from benchlock.manifest.manifest import Manifest
from benchlock.models.model import Model
from benchlock.records.plan import EngineSite
from benchlock.records.weights import Weights
from support import make_params

# These lines are shortened from the pinned llama-server's --help.
USAGE = """--spec-type none,draft-simple,draft-eagle3,draft-mtp,draft-dflash,ngram-simple
--spec-draft-n-max N
-fitt, --fit-target MiB0,MiB1,...
"""
FILE = {"name": "m.gguf", "size": 1, "sha256": "1" * 64}


def task_of(folder, **settings):
    weights = Weights(source="s", sha256=FILE["sha256"], files=[FILE], shape=None)
    return Task(
        params=make_params("generate", **settings),
        launch=0,
        repeats=1,
        site=EngineSite(engine={"kind": "llama.cpp"}, programs=folder),
        source=None,
        weights=weights,
        models={"head": weights},
        files={FILE["sha256"]: folder / "m.gguf"},
        env={},
        scratch=folder,
        artifacts=folder,
        clock=int,
    )


def manifest_of(**benchmark):
    data = {"schema": 1, "name": "mine", "engines": {"e": {"kind": "llama.cpp"}}}
    data["models"] = {"m": {"path": "head.gguf"}, "head": {"path": "head.gguf"}}
    data["benchmarks"] = [{"workload": "generate", **benchmark}]
    return parse(Manifest, data, "mine.toml")


def test_the_single_program_is_started_by_its_subcommands(tmp_path):
    (tmp_path / "llama").touch()
    (tmp_path / "llama-perplexity").touch()
    names = ("llama-server", "llama-bench", "llama-batched-bench", "llama-perplexity")
    started = [llama_flags.program(task_of(tmp_path), name) for name in names]
    assert [" ".join(words).removeprefix(f"{tmp_path}/") for words in started] == [
        *("llama serve", "llama bench", "llama batched-bench", "llama-perplexity")
    ]


@pytest.mark.parametrize(("kind", "head"), [("mtp", None), ("mtp", "head"), ("eagle3", "head")])
def test_a_draft_head_is_named_by_its_kind(tmp_path, kind, head):
    task = task_of(tmp_path, speculation=kind, draft_model=head, draft_tokens=5)
    line = " ".join(llama_flags.settings(task, USAGE))
    assert f"--spec-type draft-{kind} " in line
    assert "--spec-draft-n-max 5" in line
    assert ("-md " in line) == bool(head)


@pytest.mark.parametrize(
    ("settings", "usage"), [({"speculation": "dflash2"}, USAGE), ({"gpu_layers": "auto"}, "")]
)
def test_what_a_build_lacks_skips_the_test(tmp_path, settings, usage):
    task = task_of(tmp_path, **settings)
    with pytest.raises(LaunchError, match=next(iter(settings.values()))):
        llama_flags.settings(task, usage)
    assert task.evidence.lacks


def test_fitting_sets_no_number_of_layers(tmp_path):
    assert "-ngl" not in llama_flags.settings(task_of(tmp_path, gpu_layers="auto"), USAGE)


@pytest.mark.parametrize(
    ("ways", "drafts"),
    [(["none", "mtp"], [None, "head"]), (["mtp", "draft"], [None, "head"])],
)
def test_mtp_takes_the_draft_model_unless_another_kind_needs_it(ways, drafts):
    manifest = manifest_of(speculation=ways, draft_model="head", prompt_tokens=8)
    cells = matrix.expand(manifest, matrix.MachineDefaults())
    assert [params.draft_model for params in cells.values()] == drafts


def write_header(architecture, tensor="output.weight", sections=None):
    writer = gguf.GGUFWriter("head.gguf", architecture)
    if sections:
        writer.add_rope_dimension_sections(sections)
    writer.add_tensor(tensor, np.ones((2, 2), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def located(name):
    manifest = manifest_of(speculation="eagle3", draft_model="head")
    document = Document(Path("mine.toml").absolute(), manifest)
    return Model.locate(document, name, manifest.models[name], None, Path("models"))


def test_a_head_is_a_draft_and_no_model(empty_cache):
    write_header("eagle3")
    assert located("head").fetch()[0].shape.architecture == "eagle3"
    with pytest.raises(BadInputError, match="is a draft head"):
        located("m")


@pytest.mark.parametrize(
    ("header", "is_ollamas"),
    [
        (("gptoss",), True),
        (("gpt-oss",), False),
        (("gemma3", "v.blk.0.attn_q.weight"), True),
        (("qwen35", "output.weight", [11, 11, 10]), True),
        (("qwen35", "output.weight", [11, 11, 10, 0]), False),
    ],
)
def test_ollamas_own_layout_is_known_by_the_header(empty_cache, header, is_ollamas):
    write_header(*header)
    assert located("m").shape().in_ollama_format == is_ollamas
