"""Fixed words give the same result in any letter case and spacing, and users' text is kept."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchlock.base.errors import BadInputError
from benchlock.base.spelling import spelling_of
from benchlock.cli.main import app
from benchlock.manifest import matrix
from benchlock.manifest.fleet import Fleet, members
from benchlock.manifest.manifest import Manifest
from benchlock.run.read import open_manifest
from benchlock.run.request import Request
from made_up import write_run
from support import write_manifest

CLEAN = """
schema = 1
name = "Mine"
models.M = {hub = "Org/Repo", format = "gguf", sha256 = "HASH"}
engines.Own = {kind = "command", command = ["Run", " X "], json = {decode_ms = "A.b"}}
engines.Llama = {kind = "llama.cpp", env = {Kind = "OpenAI"}}
hardware.cpu = {cache_type_k = "q8_0", benchmarks.0.start = "cold"}
[[benchmarks]]
workload = ["generate", "decode"]
gpu_layers = "all"
args = ["--Flag", "ALL"]
exclude = [{workload = "decode", engine = "Own", format = ["gguf"]}]
"""
UNTIDY = """
Schema = 1
NAME = "Mine"
Models.M = {Hub = " Org/Repo ", format = "GGUF", SHA256 = "HASH "}
engines.Own = {Kind = " Command", command = ["Run", " X "], JSON = {"Decode ms" = "A.b"}}
engines.Llama = {kind = "Llama CPP", env = {Kind = "OpenAI"}}
hardware.CPU = {Cache_Type_K = "Q8_0", Benchmarks.0.Start = "Cold"}
[[Benchmarks]]
workload = ["Generate ", "DECODE"]
"GPU layers" = "All"
args = ["--Flag", "ALL"]
exclude = [{Workload = "Decode", engine = "Own", format = ["GGUF"]}]
"""


def outcome(name, settings=(), only=()):
    manifest = open_manifest(name).variant(["cpu"], settings)
    cells = matrix.expand(manifest, matrix.MachineDefaults("gpu"))
    return manifest.as_written(), matrix.select(cells, only)


def test_an_untidy_manifest_is_stored_clean_and_has_the_same_cell_ids():
    Path("clean.toml").write_text(CLEAN.replace("HASH", "ab" * 32))
    Path("untidy.toml").write_text(UNTIDY.replace("HASH", "AB" * 32))
    written, cells = outcome("untidy.toml")
    assert (written, cells) == outcome("clean.toml")
    assert [cell.cache_type_k for cell in cells.values()] == ["q8_0"] * 3
    assert written["engines"]["Llama"]["env"] == {"Kind": "OpenAI"}
    assert written["engines"]["Own"]["command"] == ["Run", " X "]
    assert written["benchmarks"][0]["args"] == ["--Flag", "ALL"]


@pytest.mark.parametrize("model", [Manifest, Fleet])
def test_every_key_and_choice_is_told_from_its_neighbours(model):
    places, checked = [spelling_of(model)], 0
    for place in places:
        for word in place.words:
            assert place.clean(f" {word.upper()}\t") == word
        for key in place.keys:
            assert place.at([key.title().replace("_", " ")])[0] == (key,)
        checked += len(place.words) + len(place.keys)
        places += filter(None, [*place.keys.values(), place.names, place.items])
    assert checked > 10


@pytest.mark.parametrize(
    ("untidy", "clean"),
    [
        (["Workload=Prefill", "PROMPT_TOKENS = 8"], ["workload=prefill", "prompt_tokens=8"]),
        (["Engines.e.Kind = Ollama"], ["engines.e.kind=ollama"]),
        (["Benchmarks.Flash_Attention=ON"], ["flash_attention=true"]),
        (["flash_attention=[False, 'Auto']"], ["flash_attention=[false, 'auto']"]),
        (["Benchmarks[0].Probe=False", "Name=True"], ["probe=false", 'name="True"']),
        (["Models.m.PATH = A.gguf"], ["models.m.path=A.gguf"]),
    ],
)
def test_set_takes_any_spelling(untidy, clean):
    assert outcome(write_manifest(), untidy) == outcome("mine.toml", clean) != outcome("mine.toml")


def test_only_takes_any_spelling():
    name = write_manifest({"workload": ["decode", "prefill"], "flash_attention": [True, False]})
    [cell] = outcome(name, only=["Workload = DECODE", "flash_attention=False"])[1].values()
    assert (cell.workload, cell.flash_attention) == ("decode", False)


def test_a_key_in_two_spellings_is_refused():
    with pytest.raises(BadInputError, match='"Depth" is there in two spellings'):
        open_manifest(write_manifest({"workload": "decode", "depth": 1, "Depth": 2}))


def test_a_fleet_takes_any_spelling():
    Path("f.toml").write_text(
        '[Hosts.A]\nAddress = "Local "\nGPU = "All"\nimage = "Vulkan"\nhardware = " GPU"\n'
        '[Hosts.b]\naddress = "http://127.0.0.1:9"\nkind = "Open AI"\n'
    )
    hosts = members(["SLURM"], Path("f.toml"))
    assert {n: m.way for n, m in hosts.items()} == {"A": "local", "b": "server", "slurm": "slurm"}
    assert hosts["b"].engine.kind == "openai"
    own = hosts["A"]
    request = Request(hardware=own.hardware, gpus=[own.gpu], image=own.image)
    assert request == Request(hardware="gpu", gpus=["all"], image="vulkan")
    assert Request(image="mine:Tag").image == "mine:Tag"


def test_the_command_line_takes_any_spelling():
    write_run(Path("Out"), [{}])
    untidy = CliRunner().invoke(app, ["Show", "Out", "--Format", " CSV"])
    assert untidy.exit_code == 0
    assert untidy.stdout == CliRunner().invoke(app, ["show", "Out", "--format", "csv"]).stdout


def test_full_width_letters_are_read_and_a_quoted_number_is_named():
    wide = "".join(chr(ord(letter) + 0xFEE0) for letter in "decode")
    assert outcome(write_manifest({"workload": wide})) == outcome(write_manifest())
    for benchmark, more in [({"repeats": "3"}, {}), ({"chat": "true"}, {}), ({}, {"schema": "1"})]:
        with pytest.raises(BadInputError, match="without the quotes"):
            outcome(write_manifest({"workload": "generate"} | benchmark, **more))
