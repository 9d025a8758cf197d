"""The shipped data, and what builds are made of. Nothing is built here."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import refresh_pins
import uv_install
from benchlock.base import shipped
from benchlock.base.errors import MissingRequirementError
from benchlock.builds import steps
from benchlock.models import convert
from benchlock.recipes.build_inputs import BuildInputs, pins
from benchlock.recipes.catalog import catalog
from benchlock.recipes.recipe import ENGINE_STAGES, Recipe
from support import ROOT, run


def test_the_schemas_are_those_of_the_models():
    run(ROOT / "tools/write_schemas.py", ".", program=[sys.executable])
    for path in shipped.SCHEMAS.iterdir():
        assert path.read_text() == Path(path.name).read_text(), "run ./nox -s schemas"


def test_the_dockerfiles_and_the_kept_converters_follow_the_pins():
    for path, text in (refresh_pins.rendered(pins()) | convert.todays_copies()).items():
        assert path.read_text() == text, "run ./nox -s pins"


def test_locks_hold_a_hash_for_each_package_and_no_address():
    for name in pins().conda:
        packages = json.loads((shipped.LOCKS / f"{name}.json").read_text())["packages"]
        assert all(re.fullmatch(r"[0-9a-f]{64}", package["sha256"]) for package in packages)
    for path, wanted in refresh_pins.python_locks().items():
        locked = re.findall(r"^([\w-]+)==.*\n +--hash", path.read_text(), re.MULTILINE)
        assert {canonicalize_name(Requirement(line).name) for line in wanted} <= set(locked)
    for path in (*shipped.LOCKS.iterdir(), *(ROOT / "requirements").iterdir()):
        assert "://" not in path.read_text()


def test_a_package_with_another_hash_is_not_installed(empty_cache):
    lock = json.loads((shipped.LOCKS / "libraries-cpu.json").read_text())
    lock["packages"] = [lock["packages"][0] | {"sha256": "0" * 64}]
    with pytest.raises(MissingRequirementError, match=r"(?i)hash|checksum"):
        steps.installed("bad", BuildInputs({"images/locks/bad.json": json.dumps(lock)}))


@pytest.mark.parametrize("image", catalog().images)
def test_a_manifest_pays_only_for_its_engines(image):
    ollama = Recipe.read(image, ["ollama"], {}).up_to("harness")
    assert not [
        stage for stage in ollama.stages if re.search(r"compile|toolchain|llama-cpp", stage)
    ]
    llama = Recipe.read(image, ["llama.cpp"], {}).up_to("harness")
    assert "ollama" not in llama.stages
    assert "OLLAMA_IMAGE" not in llama.arguments


def test_every_image_compiles_the_programs_alike_so_once_serves_all():
    cuts = (Recipe.read(name, ENGINE_STAGES, {}).up_to("compile-cpu") for name in catalog().images)
    assert (
        len({(c.dockerfile().replace("BUILDER", "BASE"), *c.arguments.values()) for c in cuts}) == 1
    )


def test_the_stack_id_follows_recipe_and_arguments_but_not_the_harness(tmp_path, monkeypatch):
    def ids(**arguments):
        return [Recipe.read("cuda-sm61", [kind], arguments).stack().id for kind in ENGINE_STAGES]

    def append(name):
        with (tmp_path / name).open("a") as file:
            file.write("\n")

    llama, ollama = ids()
    shutil.copytree(shipped.IMAGES, tmp_path / "images")
    monkeypatch.setattr(shipped, "ROOT", tmp_path)
    append("images/locks/harness.txt")
    assert ids() == [llama, ollama]
    assert [new == old for new, old in zip(ids(ARCHITECTURE="75"), ids(), strict=True)] == [
        False,
        True,
    ]
    append("images/steps/backend_cuda.sh")
    assert [new == old for new, old in zip(ids(), (llama, ollama), strict=True)] == [False, True]


def test_an_image_pin_is_marked_checked_only_if_its_registry_agrees(tmp_path, monkeypatch):
    file = shutil.copy(shipped.IMAGES / "pins.toml", tmp_path / "pins.toml")
    before, digest = file.read_text(), f"sha256:{'a' * 64}"
    monkeypatch.setattr(refresh_pins, "_digest", lambda _: digest)
    pin = pins().images["ollama"]
    assert digest in refresh_pins.check_image("ollama", pin, file)
    assert file.read_text() == before
    assert refresh_pins.check_image("ollama", pin.model_copy(update={"digest": None}), file) is None
    assert f'{pin.tag}"\ndigest = "{digest}"\nchecked = true' in file.read_text()


@pytest.mark.slow
def test_the_wheel_carries_all_that_a_run_and_a_build_need(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    script = (
        "from benchlock.base import shipped; from benchlock.recipes import recipe;"
        "print(shipped.ROOT, sorted(recipe.Recipe.read('cpu', ['llama.cpp'], {}).copied()))"
    )
    outside = {"PYTHONPATH": str(tmp_path / "site")}
    ours, theirs = (
        run("-c", script, program=[sys.executable], env=e).stdout for e in ({}, outside)
    )
    assert theirs == ours.replace(str(ROOT), str(tmp_path / "site/benchlock/data"))
    assert "with 2 tests" in run("validate", "quick", env=outside).stdout


def test_help_imports_nothing_heavy():
    imported = run("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "typer" in imported
    assert not re.search(r"\| +(pydantic|docker|requests|scipy|rich)$", imported, re.MULTILINE)


def test_uv_gets_the_index_and_the_certificates_that_pip_would_use(monkeypatch):
    Path("pip.conf").write_text(
        "[global]\nindex-url = https://a.invalid\nproxy = http://p.invalid\n"
        "[install]\nindex-url = https://b.invalid\n"
        "extra-index-url =\n  https://c.invalid\n  https://d.invalid\n"
    )
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf")
    monkeypatch.setenv("PIP_CERT", "/my ca.pem")
    monkeypatch.setenv("PIP_FIND_LINKS", "absent .")
    expected = {
        "UV_DEFAULT_INDEX": "https://b.invalid",
        "UV_EXTRA_INDEX_URL": "https://c.invalid https://d.invalid",
        "HTTPS_PROXY": "http://p.invalid",
        "SSL_CERT_FILE": "/my ca.pem",
        "UV_FIND_LINKS": ".",
    }
    environment = uv_install.uv_environment(uv_install.pip_settings())
    assert {name: environment[name] for name in expected} == expected


def test_the_bootstrap_names_the_fix_where_python_is_missing(tmp_path):
    shutil.copy(ROOT / "nox", tmp_path)
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    done = run(program=[tmp_path / "nox"], env={"PATH": str(tmp_path)}, code=3)
    assert "apt install python3 python3-venv" in done.stderr


def test_an_engine_from_a_crate_is_a_layer_only_where_it_is_asked_for():
    plain, layered = (Recipe.read("cuda-sm86", e, {}) for e in (["ollama"], ["ollama", "apr"]))
    assert "install_crate" not in plain.dockerfile()
    text = layered.up_to("stack").dockerfile()
    assert f"{pins().crates['apr'].sha256} /toolchain /opt/benchlock/apr cuda" in text
    assert "realizar" not in text
    assert "images/locks/toolchain-rust.json" in layered.stack().files


def test_the_harness_imports_only_packages_that_the_images_have():
    program = """
import importlib, pkgutil, sys
already = set(sys.modules)
for package in ("benchlock.measure", "benchlock.engines", "benchlock.telemetry"):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        if "torch_worker" not in module.name:
            importlib.import_module(module.name)
print(*{name.partition(".")[0] for name in set(sys.modules) - already})
"""
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    providers = packages_distributions()
    needed = {canonicalize_name(name) for top in imported for name in providers.get(top, ())}
    locked = re.findall(r"(?m)^([\w-]+)==", (shipped.LOCKS / "harness.txt").read_text())
    assert "pydantic" in needed
    assert needed - set(locked) <= {"benchlock"}
