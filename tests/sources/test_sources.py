"""Installed engines, upstream's releases, the default among them, and getting them again."""

import hashlib
import io
import json
import os
import re
import shutil
import tarfile
import tomllib
from dataclasses import replace
from pathlib import Path

import gguf
import pytest

import benchlock
from benchlock.base import shipped
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.builds import steps
from benchlock.builds.programs import Programs
from benchlock.builds.stages import BuildOptions
from benchlock.hardware import target
from benchlock.manifest.manifest import Manifest
from benchlock.recipes.build_inputs import pins
from benchlock.records.redaction import Redactor
from benchlock.run.request import Request
from benchlock.sources import default, local, registry
from benchlock.sources.github import choose
from benchlock.sources.source import Context
from generated import write_model
from standins import servers
from standins.github import LLAMA, GitHub, llama_files, tar_gz
from support import new_key, plan_of, run, write_manifest

BRIEF = {"workload": "decode", "output_tokens": 4, "launches": 2, "repeats": 2, "threads": 1}
AUTO = {"kind": "llama.cpp", "source": "auto"}
CPU_ARCHIVE = "llama-b12000-bin-ubuntu-x64.tar.gz"


@pytest.fixture
def github(monkeypatch, empty_cache):
    """A stand-in for GitHub, whose made-up releases stay out of the user's cache."""
    with servers.running(GitHub()) as server:
        monkeypatch.setenv("GITHUB_API_URL", server.url)
        server.publish(LLAMA, "b12000", llama_files("b12000"))
        yield server


@pytest.fixture
def on_path(monkeypatch, real_llama):
    """Put a real llama.cpp on the PATH, and return its folder."""
    folder = Path(real_llama["path"])
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture(scope="module")
def real_programs():
    """A real llama-bench and its libraries, which look in their own folder as upstream's do."""
    program = steps.installed("quantizer") / "bin/llama-bench"
    libraries = re.findall(r"(\S+) => (\S+/prefixes/\S+)", run(program, program=["ldd"]).stdout)
    files = {name: Path(path).read_bytes() for name, path in [(program.name, program), *libraries]}
    own_folder = b"$ORIGIN".ljust(len("$ORIGIN/../lib"), b"\0")
    return {name: data.replace(b"$ORIGIN/../lib", own_folder) for name, data in files.items()}


def card(name, driver=None):
    chosen = target.resolve(name, (), None, absent_ok=True)
    gpus = [gpu.model_copy(update={"driver": driver}) for gpu in chosen.hardware.gpus]
    return replace(chosen, hardware=chosen.hardware.model_copy(update={"gpus": gpus}))


def source_of(spelling, hardware="cpu"):
    return registry.from_spelling(spelling, Context(None, card(hardware), BuildOptions()))


def model_of(architecture, path="model.gguf"):
    """Write a tiny model whose header names another architecture, of five letters."""
    data = write_model(Path(path)).read_bytes()
    name = gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.LLAMA].encode()
    assert len(architecture) == len(name)
    Path(path).write_bytes(data.replace(name, architecture.encode(), 12))


def planned(*engines, engine=AUTO, **options):
    options = {"hardware": "cpu", "runtime": "native", "dry_run": True} | options
    return plan_of(Request(write_manifest(BRIEF, engine=engine), engines=engines, **options))


@pytest.mark.parametrize(
    ("hardware", "driver", "suffix", "needs_ptx"),
    [
        ("rtx-3090-ti", "580.1", "cuda-12.8-x64", False),
        ("rtx-3090-ti", "550.1", "cuda-12.8-x64", False),
        ("rtx-5090", "580.1", "cuda-12.8-x64", False),
        ("v100", "570.1", "cuda-12.8-x64", True),
        ("gtx-1080-ti", "580.1", "cuda-12.8-x64", True),
        ("strix-halo", None, "vulkan-x64", False),
        ("arc-b580", None, "vulkan-x64", False),
        ("cpu", None, "x64", False),
    ],
)
def test_each_card_gets_the_archive_that_runs_on_it(hardware, driver, suffix, needs_ptx):
    choice = choose("llama.cpp", llama_files("b1"), card(hardware, driver))
    name = f"llama-b1-bin-ubuntu-{suffix}.tar.gz"
    assert choice.names == ((name, f"cudart-{name}") if "cuda" in suffix else (name,))
    assert choice.needs_ptx == needs_ptx


def test_a_driver_that_cannot_compile_the_ptx_is_named():
    with pytest.raises(MissingRequirementError, match="needs driver 570, and this card has 550"):
        choose("llama.cpp", llama_files("b1"), card("v100", "550.1"))


def test_latest_is_the_newest_build_whose_archives_are_there(github, empty_cache):
    github.publish(LLAMA, "b12001", llama_files("b12001"))
    github.publish(LLAMA, "b12002", {})
    github.publish(LLAMA, "v1.0.0", {"nightly-tag.txt": b"b12000\n"})
    versions = [source_of(f"llama.cpp@{v}").version("") for v in ("latest", "v1.0.0", "12000")]
    assert versions == ["b12001", "b12000", "b12000"]


def test_each_fault_of_a_lookup_has_its_own_message(github, empty_cache, monkeypatch):
    github.publish(LLAMA, "b2", llama_files("b2"), digests=False)
    github.publish(LLAMA, "b3", {})
    with pytest.raises(BadInputError, match="no such release"):
        source_of("llama.cpp@b1")
    with pytest.raises(MissingRequirementError, match="publishes no SHA-256"):
        source_of("llama.cpp@b2")
    with pytest.raises(MissingRequirementError, match=r"no Linux x64 archive.*git:https"):
        source_of("llama.cpp@b3")
    known = source_of("llama.cpp@b12000")
    github.is_rate_limited = True
    with pytest.raises(MissingRequirementError, match=r"rate limit.*GITHUB_TOKEN"):
        source_of("llama.cpp@latest")
    assert source_of("llama.cpp@b12000").stored() == known.stored()
    monkeypatch.setenv("GITHUB_API_URL", "http://127.0.0.1:0")
    with pytest.raises(MissingRequirementError, match="cannot be reached"):
        source_of("llama.cpp@latest")


def test_an_archive_with_the_wrong_hash_is_not_kept(github, empty_cache):
    path = next(path for path in github.files if path.endswith(f"/{CPU_ARCHIVE}"))
    github.files[path] = github.files[path][::-1]
    with pytest.raises(MissingRequirementError, match="has the SHA-256"):
        source_of("llama.cpp@b12000").fetch()
    kept = [path for path in empty_cache.rglob("*") if path.is_file() and path.stat().st_size]
    assert {path.parent.name for path in kept} == {"releases"}


def test_a_download_resumes_and_cudas_libraries_join_the_programs(github, empty_cache):
    github.cut_after = 50
    source = source_of("llama.cpp@b12000", "rtx-3090-ti")
    source.fetch()
    assert [start for _, start in github.downloads] == [0, 50, 0]
    assert {path.name for path in empty_cache.glob("prefixes/*/bin/*")} == {
        "llama-bench",
        "libcudart.so.12",
    }
    assert not source.todo()


def test_ollamas_overlay_and_list_of_sums_are_used(github, empty_cache):
    zstd = pytest.importorskip("backports.zstd")
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("bin/ollama"))
    files = {
        "ollama-linux-amd64.tar.zst": zstd.compress(plain.getvalue()),
        "ollama-linux-amd64-rocm.tgz": tar_gz({"lib/ollama/rocm/libggml-hip.so": b"hip"}),
    }
    sums = "".join(f"{hashlib.sha256(data).hexdigest()}  ./{n}\n" for n, data in files.items())
    github.publish("ollama/ollama", "v0.40.18", files | {"sha256sum.txt": sums.encode()}, "", False)
    source = source_of("ollama@latest", "strix-halo")
    source.fetch()
    assert source.version("ollama") == "0.40.18"
    [prefix] = empty_cache.glob("prefixes/ollama-*")
    assert (prefix / "bin/ollama").exists()
    assert (prefix / "lib/ollama/rocm/libggml-hip.so").exists()


def test_the_default_is_installed_then_released_then_prebuilt(model, github, on_path, monkeypatch):
    def taken(**options):
        return planned(**options).experiment.sources["e"].word

    assert taken() == "installed"
    assert taken(engine={"kind": "llama.cpp"}) == "pinned"
    assert taken(hardware="rtx-3090-ti") == "release"
    monkeypatch.setenv("PATH", os.defpath)
    assert taken() == "release"
    monkeypatch.setenv("GITHUB_API_URL", "http://127.0.0.1:0")
    assert (taken(), taken(hardware="arc-b580")) == ("prebuilt", "pinned")


def test_only_an_argument_that_changes_the_engine_passes_over_the_installed_one(model, on_path):
    def planned_with(**arguments):
        return planned(build=BuildOptions(arguments)).experiment

    assert planned_with(BASE="mine", PIP_INDEX_URL="mirror").sources["e"].word == "installed"
    compiled = planned_with(CMAKE_OPTIONS="-DGGML_AVX2=ON")
    assert compiled.sources["e"].word == "pinned"
    assert any("CMAKE_OPTIONS is set" in note for note in compiled.notes)


def test_the_default_keeps_the_release_that_it_has(model, github, empty_cache, monkeypatch):
    planned().experiment.sources["e"].fetch()
    github.publish(LLAMA, "b12001", llama_files("b12001"))
    assert planned().todo == []
    monkeypatch.setattr(default, "KEPT_FOR_S", 0)
    assert planned().experiment.sources["e"].version("") == "b12001"
    github.is_rate_limited = True
    assert planned().experiment.sources["e"].word == "prebuilt"


def test_the_default_passes_over_builds_that_lack_the_architecture(on_path):
    model_of("flint")
    plan = planned()
    assert plan.experiment.sources["e"].word == "pinned"
    assert plan.notes()[0].count("does not know the architecture flint") == 2


@pytest.mark.parametrize("spelling", ["installed", "prebuilt", "llama.cpp@b9000", "ollama@pinned"])
def test_a_model_that_the_engine_cannot_load_needs_no_download(spelling, on_path, github):
    github.publish(LLAMA, "b9000", llama_files("b9000"))
    model_of("flint")
    plan = planned(spelling)
    assert "architecture flint" in plan.experiment.cells[0].skipped
    assert (plan.models, plan.todo) == ({}, [])


def test_the_table_of_architectures_is_of_the_pinned_commit():
    table = tomllib.loads((shipped.IMAGES / "architectures.toml").read_text())
    assert table["commit"] == pins().llama_cpp.commit, "Run tools/write_architectures.py."


def test_a_radeon_is_set_up_for_the_vulkan_release(model, github):
    plan = planned(hardware="strix-halo")
    assert plan.experiment.target.backend == "vulkan"
    assert [work.kind for work in plan.todo] == ["download"]


def test_several_engines_stand_side_by_side_and_keep_their_keys(model, github, on_path):
    engine = {"kind": "llama.cpp", "env": {"A": "1"}}
    plan = planned("installed", "llama.cpp@latest", str(on_path), engine=engine)
    engines = plan.experiment.engines
    # A folder that is called bin is named by its build's commit.
    assert list(engines) == ["installed", "llama.cpp@latest", "3c585b3"]
    assert all(each.env == {"A": "1"} for each in engines.values())
    assert list(planned("ollama@pinned").experiment.engines) == ["ollama@pinned"]
    with pytest.raises(BadInputError, match="no source of engines"):
        planned("instaled")


@pytest.mark.parametrize(
    ("spelling", "private"),
    [
        ("git:https://me:hunter2@github.com/me/fork#main", "hunter2"),
        ("git:git@forge.corp.example:me/fork.git#main", "corp.example"),
        ("image:registry.corp.example/me/engine:1", "corp.example"),
    ],
)
def test_a_private_repository_or_registry_is_not_stored(spelling, private):
    label, keys = registry.engine_table(spelling)
    manifest = Manifest.model_validate(
        {
            "schema": 1,
            "name": "mine",
            "models": {"m": {"path": "m.gguf"}},
            "engines": {label: {"kind": "llama.cpp", "source": keys["source"]}},
            "benchmarks": [BRIEF],
        }
    )
    assert private not in json.dumps(Redactor.for_manifest(manifest, []).data(manifest.as_stored()))


def test_the_single_program_is_found_and_metas_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    program = tmp_path / "llama"
    program.write_text("#!/bin/sh\necho 'usage: llama [-h] {model,stack,download}'\n")
    program.chmod(0o755)
    assert Programs.on_path("llama.cpp") is None
    program.write_text("#!/bin/sh\necho 'version: 1.0.0 (build 12345, commit 0123abcde)'\n")
    [finding] = local.findings()
    assert finding.detail.startswith("llama.cpp b12345 (commit 0123abcde)")


def test_a_conda_package_names_the_release_that_its_build_miscounts(tmp_path):
    program = tmp_path / "bin/llama-server"
    program.parent.mkdir()
    # conda-forge's llama.cpp 8224 prints this.
    program.write_text("#!/bin/sh\necho 'version: 188 (36b4d5b)'\n")
    program.chmod(0o755)
    assert Programs.at(tmp_path, "llama.cpp").version == "b188"
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta/llama.cpp-8224-cpu_mkl_h0393721_0.json").touch()
    assert Programs.at(tmp_path, "llama.cpp").version == "b8224"


def test_an_installed_ollama_gives_its_own_version(monkeypatch):
    monkeypatch.setenv("PATH", f"{steps.installed('ollama') / 'bin'}{os.pathsep}{os.defpath}")
    programs = Programs.on_path("ollama")
    assert programs.version == "0.24.0"
    assert {"bin/ollama", "lib/ollama/libggml-cpu-haswell.so"} <= programs.files.keys()


def signed_run(*words):
    options = ["--hardware=cpu", "--runtime=native", "--out=out", "--key", new_key("key")]
    run("run", write_manifest(BRIEF, engine=AUTO), *options, *words)
    return benchlock.load("out").environment.engines["e"]


def reproduction_log(*words, code=0):
    again = ["out.tar.gz", "--signers=key.pub", "--search=model.gguf", "--dry-run", "--json"]
    process = run("reproduce", *again, *words, code=code)
    return process.stderr + " ".join(json.loads(process.stdout)["notes"])


@pytest.mark.slow
def test_a_release_is_measured_and_had_again_without_trust(
    model, github, real_programs, empty_cache
):
    commit = "3" * 40
    github.publish(LLAMA, "b12000", llama_files("b12000", real_programs), commit)
    build = signed_run("--engine=llama.cpp@latest")
    assert (build.version, build.commit, build.pinned, build.repeatable) == (
        "b12000",
        commit,
        False,
        True,
    )
    assert [asset.name for asset in build.origin.release.assets] == [CPU_ARCHIVE]

    shutil.rmtree(empty_cache)
    github.publish(LLAMA, "b12001", llama_files("b12001"))
    said = reproduction_log()
    assert "the same engine as in the original run, upstream's release b12000" in said
    assert "--trust" not in said

    github.publish(LLAMA, "b12000", llama_files("b12000"))
    assert "will need --trust" in reproduction_log()
    refused = run("reproduce", "out.tar.gz", "--signers=key.pub", "--search=model.gguf", code=1)
    assert "hash is not the bundle's" in refused.stderr


@pytest.mark.slow
def test_an_installed_engine_is_found_again_by_its_hashes(model, on_path, monkeypatch):
    build = signed_run()
    assert (build.origin.source, build.repeatable) == ("installed", False)
    assert "lib/libllama.so.0.0.1" in build.binaries
    assert "whose hashes all match" in reproduction_log()
    monkeypatch.setenv("PATH", os.defpath)
    assert "The nearest engine is conda-forge's" in reproduction_log()
