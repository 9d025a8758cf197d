"""FlashAttention, as a layer of the pinned PyTorch."""

import json
import os
import re
from pathlib import Path

import pytest

import refresh_pins
from benchlock.base import shipped
from benchlock.builds import compiling, steps
from benchlock.builds.stages import BuildOptions, Stages
from benchlock.bundle import risks
from benchlock.recipes.build_inputs import TODAY, BuildInputs, lock_file, pins, step_file
from benchlock.recipes.recipe import FLASH_TOOLCHAIN, NativeRecipe, Recipe
from benchlock.recipes.stack import Stack, hash_binaries
from generated import TINY_LLAMA, write_config
from support import ROOT, run, write_manifest

TWO, THREE = LAYERS = ("flash_attention_2", "flash_attention_3")


@pytest.mark.parametrize("layer", LAYERS)
def test_it_is_a_layer_only_where_it_is_asked_for(layer):
    plain, layered = (Recipe.read("cuda-sm90", [each], {}) for each in ("pytorch", layer))
    assert "flash" not in plain.up_to("stack").dockerfile()
    assert layered.stages["pytorch"] == plain.stages["pytorch"]
    assert layered.stages["stack"][:3] == plain.stages["stack"][:3]
    kept = layered.stack()
    assert pins().flash_attention[layer].sha256 in kept.files["Dockerfile"]
    assert kept.arguments["ARCHITECTURE"] == "90"
    assert [name for name in layered.stages if "flash" in name] == [f"compile-{layer}"]


@pytest.mark.slow
@pytest.mark.parametrize(("attention", "compiles"), [("auto", []), (TWO, [TWO]), (THREE, [])])
def test_the_compile_is_announced_for_a_cell_that_asks_and_can_run(
    nvidia, empty_cache, attention, compiles
):
    nvidia("3090ti")
    model = {"path": str(write_config(Path("c"), TINY_LLAMA)), "config_only": True}
    cells = {"workload": "train", "attention": [attention, "eager"]}
    name = write_manifest(cells, model=model, engine={"kind": "pytorch"})
    plan = json.loads(run("run", name, "--dry-run", "--json", "--runtime=native").stdout)
    assert [each["what"] for each in plan["work"] if each["kind"] == "compile"] == compiles


def test_the_stack_records_its_version_and_library():
    Path("lib/flash_attn_3").mkdir(parents=True)
    Path("lib/flash_attn_3/_C.abi3.so").touch()
    binaries = {"pytorch": {}, THREE: hash_binaries(Path("bin").absolute(), lambda _: "0" * 64)}
    stack = Stack.of("cuda-sm90", Recipe.read("cuda-sm90", [THREE], {}).stack(), binaries)
    built = stack.engines[THREE]
    assert (built.kind, built.version) == ("pytorch", TODAY.version(THREE))
    assert list(built.binaries) == ["lib/flash_attn_3/_C.abi3.so"]
    assert risks.is_released(stack)


def test_a_kept_recipe_gives_its_own_version_to_either_runtime():
    kept = Recipe.read("cuda-sm90", LAYERS, {}).stack()
    text = kept.files["Dockerfile"].replace(pins().flash_attention[TWO].version, "2.0")
    older = kept | BuildInputs({"Dockerfile": text})
    native = NativeRecipe("cuda-sm90", "90", older.pins_only()).stack(LAYERS)
    assert older.version(TWO) == native.version(TWO) == "flash-attn==2.0"
    assert native.version(THREE) == TODAY.version(THREE)


@pytest.mark.image
@pytest.mark.parametrize(
    ("image", "layer", "reason"),
    [
        ("cuda-sm70", TWO, "needs Ampere or later, not sm_70"),
        ("cuda-sm86", THREE, "needs Hopper, not sm_86"),
        ("rocm-gfx1151", TWO, "NVIDIA's cards only"),
    ],
)
def test_it_is_not_built_for_a_card_that_cannot_run_it(docker, image, layer, reason):
    assert reason in run("build", image, "--engine", layer, code=2).stderr


@pytest.mark.builds
def test_a_source_package_with_another_hash_is_found_out():
    *package, sha256 = TODAY.source(TWO)
    assert sha256 in refresh_pins.check_flash_attention([*package, "0" * 64])


@pytest.mark.builds
def test_natively_only_the_stack_that_asks_for_it_finds_it():
    """With the CPU's PyTorch, and a step that takes a Python file and compiles nothing."""
    files = {
        lock_file("pytorch-cuda"): TODAY.text(lock_file("pytorch-cpu")),
        lock_file(FLASH_TOOLCHAIN): TODAY.text(lock_file("python")),
        step_file("compile_flash_attention.sh"): 'install -D "$3/hopper/__init__.py" "$6/lib/f.py"',
    }
    recipe = NativeRecipe("cuda-sm90", "90", BuildInputs(files))
    layered = compiling.install(recipe, "pytorch", [THREE]) / "bin/python"
    assert run("-c", "import f; print(f.__version__)", program=[layered]).stdout == "3.0.0.b1\n"
    assert not compiling.todo(recipe, [THREE])
    assert [each.what for each in compiling.todo(recipe, LAYERS)] == [TWO]
    plain = steps.installed("pytorch-cuda", recipe.given) / "bin/python"
    script = "import importlib.util; print(importlib.util.find_spec('f'))"
    assert run("-c", script, program=[plain]).stdout == "None\n"


def leave_one_kernel_file(layer, source):
    if layer == THREE:
        setup = source / "hopper/setup.py"
        features = "BACKWARD SPLIT LOCAL SOFTCAP PACKGQA FP16 VARLEN CLUSTER"
        sizes = "HDIM96 HDIM128 HDIM192 HDIM256 HDIMDIFF64 HDIMDIFF192"
        off = {f"FLASH_ATTENTION_DISABLE_{each}": "TRUE" for each in f"{features} {sizes}".split()}
        setup.write_text(f"import os; os.environ.update({off})\n{setup.read_text()}")
        return
    setup = source / "setup.py"
    others = r'"csrc/flash_attn/src/(?!flash_fwd_hdim32_fp16_sm80)\w+\.cu",'
    setup.write_text(re.sub(others, "", setup.read_text()))
    # Empty bodies for the other files' functions, so that the library loads.
    with (source / "csrc/flash_attn/flash_api.cpp").open("a") as api:
        for name in ("fwd_", "fwd_splitkv_dispatch", "bwd_"):
            api.write(
                "\nnamespace FLASH_NAMESPACE { template<typename T, int, bool>"
                f" void run_mha_{name}(Flash_{name[:3]}_params &, cudaStream_t) {{}} }}"
            )


@pytest.mark.builds
@pytest.mark.parametrize(
    ("layer", "architecture", "built", "kernel"),
    [
        (TWO, "86", "sm_80.cubin", "flash_fwd_kernel"),
        (THREE, "90", "sm_80.cubin sm_90a.cubin", "FlashAttnFwdSm90"),
    ],
)
def test_one_kernel_file_is_compiled_and_loads(docker, layer, architecture, built, kernel):
    bundle = os.environ.get("SSL_CERT_FILE")
    options = BuildOptions(ca_bundle=Path(bundle) if bundle else None)
    image = Stages(docker, Recipe.read("cuda-sm90", [layer], {}), "pytorch", options).build()
    toolchain, here = steps.installed(FLASH_TOOLCHAIN), Path.cwd()
    fetch = [*TODAY.source(layer), steps.installed("pytorch-cpu"), toolchain, "source"]
    run(shipped.STEPS / "fetch_flash_attention.sh", *fetch, program=["bash"])
    leave_one_kernel_file(layer, here / "source")
    places = here / "source", "/opt/benchlock/pytorch", toolchain, here / "out"
    step = ["bash", shipped.STEPS / "compile_flash_attention.sh", layer, architecture, *places]
    mounts = [f"--volume={each}:{each}" for each in (ROOT, toolchain, here)]
    done = run(*mounts, image, *step, program=["docker", "run", "--rm", "--network=none"])
    assert f"cuobjdump lists: {built}\n" in done.stdout
    [library] = here.glob("out/lib/**/*.so")
    usage = run("--dump-resource-usage", library, program=[toolchain / "bin/cuobjdump"]).stdout
    assert re.search(rf"Function \w*{kernel}", usage)
