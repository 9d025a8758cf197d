"""`benchlock reproduce`, and what it will not run unasked."""

import json
import re
from pathlib import Path

import pytest

import benchlock
from benchlock.analysis.compare import differences
from benchlock.base import shipped
from benchlock.base.errors import BadInputError, NotTrustedError
from benchlock.bundle import archive, contents, risks
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.recipes.recipe import NativeRecipe, Recipe
from benchlock.recipes.stack import Stack
from benchlock.records.comparison import RepeatedChange, Reproduction
from benchlock.records.result import Result
from benchlock.report import bundles, verdicts
from benchlock.run.reproduction import ReproductionDesign
from benchlock.run.request import Request
from generated import write_model
from support import (
    CARD,
    ONCE,
    ROOT,
    inference_server,
    make_params,
    make_plan,
    new_key,
    paced,
    plan_of,
    run,
    run_in,
    signed_again,
    write_manifest,
)

PUBLISHED = sorted(ROOT.glob("results/*/*.tar.gz"))
FIRST = min(ROOT.glob("results/cpu/small-20261225-*.tar.gz"), default=None)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder with the bundle of a command on a local file, and the words that reproduce it."""
    folder = tmp_path_factory.mktemp("published")
    write_model(folder / "model.gguf")
    run_in(
        folder,
        ONCE | {"launches": 4, "output_tokens": [4, 5]},
        models={"m": {"path": "model.gguf"}},
        engines={"e": paced(folder / "counter", ["{model}"])},
        words=["--key", new_key(folder / "key")],
        code=0,
    )
    return folder, ("reproduce", folder / "out.tar.gz", "--signers", folder / "key.pub")


def test_a_command_is_shown_and_not_run_without_trust(published):
    folder, words = published
    launches = (folder / "counter").stat().st_size
    said = run(*words, "--search", folder, code=1).stderr
    assert "engines.e.command: " in said
    assert "add --trust" in said
    assert (folder / "counter").stat().st_size == launches
    assert not Path("results").exists()


def test_it_finds_weights_by_hash_reproduces_and_can_be_signed_in_turn(published):
    folder, words = published
    assert "with --search" in run(*words, "--trust", code=2).stderr
    Path("mine/deep").mkdir(parents=True)
    weights = (folder / "model.gguf").read_bytes()
    Path("mine/model.gguf").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    Path("mine/deep/renamed").write_bytes(weights)
    done = run(*words, "--trust", "--search", "mine", "--out", "out", "--key", new_key("key"))
    result, theirs = benchlock.load("out.tar.gz"), benchlock.load(folder / "out")
    assert [each.verdict for each in result.comparison.cells] == ["reproduced"] * 2
    assert (result.kind, result.comparison.original.run_id) == ("reproduction", theirs.run_id)
    assert result.models["m"].sha256 == theirs.models["m"].sha256
    assert "The binaries of e are identical" in done.stdout
    assert "2 of 2 tests are reproduced within 5%." in done.stdout
    assert done.stdout.endswith("so it is reproduced.\n")
    assert "A reproduction can confirm these figures to within " in done.stderr
    assert "trusted: " in run("verify", "out.tar.gz", "--signers", "key.pub").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "verdict", "words"),
    [
        ("engines.e.env.SPEED=85", "differs", "Likely causes: - "),
        (
            "launches=2",
            "inconclusive",
            "1 more launches of yours would settle it: --set launches=3",
        ),
    ],
)
def test_any_other_verdict_exits_with_1(published, setting, verdict, words):
    folder, command = published
    more = ("--trust", "--search", folder, "--set", setting, "--only", "output_tokens=4")
    table = " ".join(run(*command, *more, "--out", "out", code=1).stdout.split())
    assert [each.verdict for each in benchlock.load("out").comparison.cells] == [verdict]
    assert words in table


def noisy(jitter, launches, *words, **more):
    """A signed run whose launches vary so much. What it printed to stderr."""
    benchmark = ONCE | {"launches": launches}
    name = write_manifest(benchmark, model={"served_as": "m"}, engine=paced(JITTER=jitter), **more)
    return run("run", name, "--out", "theirs", "--key", new_key("key"), *words).stderr


AGAIN = ("reproduce", "theirs.tar.gz", "--trust", "--out", "out")


@pytest.mark.slow
def test_launches_are_added_until_it_knows():
    assert "A reproduction can confirm these figures to within 0." in noisy(0.0003, 3)
    printed = run(*AGAIN, "--set", "engines.e.env.JITTER=0.02").stdout
    [change] = benchlock.load("out").comparison.cells
    assert change.launches[0] == 3 < change.launches[1]
    assert change.within_percent == max(map(abs, change.ci_percent)) < 5
    assert printed.endswith("so it is reproduced.\n")
    run(*AGAIN, "--set", "engines.e.env.JITTER=0.02", "--resume")
    assert benchlock.load("out").comparison.cells == [change]


@pytest.mark.slow
def test_a_publisher_with_too_few_launches_is_told_and_so_is_whoever_reproduces():
    said = noisy(0.005, 3)
    assert re.search(
        r"warning: A reproduction can confirm these figures to within \d+%. About \d+ launches",
        said,
    )
    steady = ("--set", "engines.e.env.JITTER=0")
    printed = " ".join(run(*AGAIN, *steady, "--tolerance=2", code=1).stdout.split())
    assert printed.endswith("the publisher's three launches vary too much to confirm 2%.")
    # No launch of ours could have helped.
    assert benchlock.load("out").comparison.cells[0].launches == (3, 3)
    run(*AGAIN[:-1], "claimed", *steady)
    assert f"within {benchlock.load('claimed').comparison.tolerance_percent:g}%" in said


@pytest.mark.parametrize(
    ("supported", "drift", "cause"),
    [
        (5.1, 4.7, "the speed drifted by 5%, too much for 5%"),
        (9, 1.5, "the publisher's 21 launches vary too much to confirm 5%"),
        (4, 1.5, "the speed drifted by 1.5%, too much for 5%"),
    ],
)
def test_an_inconclusive_cell_is_put_down_to_its_main_cause(supported, drift, cause):
    change = RepeatedChange(
        cell="c",
        metric="decode_tok_s",
        within_percent=12.2,
        supported_percent=supported,
        drift_percent=drift,
        launches=(21, 6),
    )
    found = Reproduction.model_construct(tolerance_percent=5, cells=[change])
    [sentence] = verdicts.of_reproduction(Result.model_construct(cells=[]), found)
    assert sentence.endswith(f"The runs agree within 13%; {cause}.")


@pytest.mark.slow
@pytest.mark.parametrize(("words", "adds"), [((), True), (("--set", "launches=3"), False)])
def test_a_manifest_with_a_tolerance_takes_the_launches_for_it(words, adds):
    said = noisy(0.008, 3, *words, tolerance_percent=5)
    assert (len(benchlock.load("theirs").cells[0].launches) > 3) == adds
    assert ("warning: A reproduction can confirm" in said) != adds


@pytest.mark.slow
def test_another_greedy_text_is_named_and_changes_no_verdict():
    benchmark = {"workload": "generate", "output_tokens": 4, "repeats": 1, "launches": 3}
    with inference_server() as url, inference_server(STANDIN_AS="deaf") as other:
        engine = {"kind": "openai", "url": url}
        name = write_manifest(benchmark, model={"served_as": "timings"}, engine=engine)
        run("run", name, "--out", "theirs", "--key", new_key("key"))
        printed = run(*AGAIN, "--set", f"engines.e.url={other}").stdout
    assert benchlock.load("out").comparison.cells[0].same_text is False
    assert "The greedy text differs from the publisher's." in " ".join(printed.split())


def test_a_tampered_bundle_is_not_run_even_with_trust(published):
    members = archive.unpacked(published[0] / "out.tar.gz")
    Path("b.tar.gz").write_bytes(archive.packed(members | {"plan.json": b"{}"}))
    assert "tampered with" in run("reproduce", "b.tar.gz", "--trust", code=1).stderr


@pytest.mark.slow
def test_on_another_card_it_is_a_comparison_with_the_causes_in_order(nvidia, standin_llama, model):
    nvidia("3090ti")
    brief = {"workload": "decode", "launches": 1, "repeats": 1, "probe": False}
    name = write_manifest(brief, engine=standin_llama(REPEAT_S=0.2))
    run("run", name, "--out", "theirs", "--key", new_key("key"))
    nvidia("1080ti", driver="570.1")
    done = run("reproduce", "theirs.tar.gz", "--trust", "--search", ".", "--out", "out", code=1)
    found = benchlock.load("out").comparison
    assert not found.same_hardware
    assert [each.what for each in found.differences][:2] == ["card", "driver"]
    assert "a comparison, not a reproduction" in " ".join(done.stdout.split())
    nvidia()
    assert "has no GPU" in run("reproduce", "theirs.tar.gz", "--trust", code=3).stderr


def test_the_likeliest_cause_comes_first():
    def machine(n):
        card = CARD | {"power_limit_w": 200 + n, "driver": f"5{n}", "pcie_width": 4 + n}
        host = {"iommu": f"i{n}", "governor": f"g{n}", "kernel": f"6.{n}", "cpu": f"c{n}"}
        return make_plan(
            make_params(), hardware={"title": f"t{n}", "gpus": [card]}, host=host
        ).environment

    found = differences.between(machine(0), machine(1), (False, True), [])
    assert [each.what for each in found] == [
        *("card", "power limit", "throttling", "driver", "IOMMU", "governor", "PCIe link"),
        *("processor", "kernel"),
    ]


def test_another_processor_behind_the_same_name_is_named_only_where_both_runs_recorded_it():
    def machine(model):
        host = {"cpu": "AMD EPYC", "cpu_model": model}
        return make_plan(make_params(), host=host, hardware={"name": "cpu", "gpus": []}).environment

    milan = machine("family 25, model 1, stepping 1")
    turin = machine("family 26, model 2, stepping 1")
    [difference] = differences.between(milan, turin, (False, False), [])
    assert (difference.what, difference.head) == ("processor model", turin.host.cpu_model)
    assert not differences.is_same_device(milan, turin)
    assert not differences.between(machine(None), turin, (False, False), [])
    assert differences.is_same_device(machine(None), turin)


@pytest.mark.parametrize("bundle", PUBLISHED, ids=lambda path: path.name)
def test_every_published_bundle_opens_whole_and_is_trusted(bundle):
    found, opened = bundles.verify(bundle, None, None)
    assert found.verdict == "trusted"
    stored = json.loads(opened.members["result.json"])
    # The figures are computed again by the current method, so only what was measured must hold.
    kept = ("id", "params", "samples", "launches")
    measured = {key: stored[key] for key in ("run_id", "manifest", "environment", "models")}
    measured["cells"] = [{key: cell[key] for key in kept} for cell in stored["cells"]]
    assert _holds(benchlock.load(bundle).model_dump(mode="json"), measured)


def _holds(loaded, stored):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        return all(key in loaded and _holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(_holds, loaded, stored))
    return loaded == stored


def test_the_first_bundles_manifest_lock_and_folder_still_open():
    run("-xzf", FIRST, program=["tar"])
    for name in ("manifest.toml", "manifest.lock", "."):
        run("validate", name)
    assert "tg32" in run("show", ".").stdout


def edited(edit):
    """The first published bundle, as someone would sign it who had run another plan."""
    members = archive.unpacked(FIRST)
    plan = json.loads(members["plan.json"])
    edit(plan, members)
    members["plan.json"] = json.dumps(plan).encode()
    members["result.json"] = contents.judge_again(members).result.model_dump_json().encode()
    Path("b.tar.gz").write_bytes(signed_again(members, new_key("key")))
    return ReproductionDesign(Path("b.tar.gz"), Path("key.pub"))


def another_step(plan, members):
    stack = plan["environment"]["stack"]
    members["recipe/images/steps/compile.sh"] += b"echo\n"
    made_of = BuildInputs(contents.texts(members, "recipe", stack["files"]), stack["arguments"])
    stack.update(id=made_of.id, files=made_of.hashes)


def engine(**keys):
    return lambda plan, _: plan["manifest"]["engines"]["llama"].update(keys)


@pytest.mark.parametrize(
    ("edit", "shown"),
    [
        (another_step, "which no release shipped"),
        (engine(env={"LD_PRELOAD": "x.so"}), "engines.llama.env: {'LD_PRELOAD'"),
        (engine(path="bin", build=["make", "a b"]), "engines.llama.build: make 'a b'"),
        (engine(url="http://x.invalid"), "engines.llama.url: http://x.invalid"),
        (lambda plan, _: plan["cells"][0]["params"].update(args=["--rpc", "x"]), "args: --rpc x"),
        (
            lambda plan, _: plan["manifest"]["models"].update(smol={"ollama": "x.invalid/a/b"}),
            "a download from x.invalid",
        ),
    ],
)
def test_whatever_would_run_or_be_contacted_needs_trust(edit, shown, caplog):
    caplog.set_level("INFO")
    with pytest.raises(NotTrustedError, match="Nothing was run"):
        plan_of(Request(), edited(edit))
    assert shown in caplog.text


def test_a_bundle_cannot_have_a_file_read_as_its_prompt():
    asked = edited(lambda plan, _: plan["manifest"].update(prompts={"p": {"file": "key"}}))
    with pytest.raises(NotTrustedError, match="would read a file of yours"):
        plan_of(Request(), asked)


def test_the_work_itself_cannot_be_changed():
    with pytest.raises(BadInputError, match="another benchmark"):
        plan_of(Request(settings=["depth=512"]), ReproductionDesign(FIRST))


def test_todays_stacks_are_listed_as_released():
    assert risks.FILE.read_text() == risks.with_todays(), "run ./nox -s pins"


@pytest.mark.parametrize(
    ("image", "arguments", "expected"),
    [
        ("cpu", {"BASE": "benchlock-base:debootstrap-bookworm-0123456789ab"}, True),
        ("cuda-sm86", {"ARCHITECTURE": "75"}, True),
        ("rocm-gfx1151", {"OLLAMA_IMAGE": f"ollama/ollama:0.24.0-rocm@sha256:{'a' * 64}"}, True),
        ("cpu", {"BASE": "someone/debian:bookworm-slim"}, False),
        ("cpu", {"CMAKE_OPTIONS": "-DCMAKE_C_COMPILER_LAUNCHER=sh"}, False),
        ("cuda-sm86", {"ARCHITECTURE": "75; id"}, False),
    ],
)
def test_which_arguments_leave_a_stack_released(image, arguments, expected):
    made_of = Recipe.read(image, ["llama.cpp", "ollama"], arguments).stack()
    assert risks.is_released(Stack.of(image, made_of, {})) == expected


@pytest.mark.slow
def test_a_native_run_is_reproduced_on_its_own_pins_after_they_have_moved_on(moved_on):
    brief = ("--set=launches=1", "--set=repeats=1", "--set=threads=1", "--only=prompt_tokens=32")
    run(
        "run",
        "quick",
        "--engine=ollama@pinned",
        "--runtime=native",
        "--hardware=cpu",
        *brief,
        "--out=theirs",
        "--key",
        new_key("key"),
    )
    run("reproduce", "theirs.tar.gz", "--signers=key.pub", "--out=out", env=moved_on, code=1)
    ours, theirs = benchlock.load("out"), benchlock.load("theirs")
    assert ours.environment.stack == theirs.environment.stack
    assert (ours.cells[0].status, ours.models["smol"]) == ("ok", theirs.models["smol"])


def test_another_runtime_or_card_takes_a_stacks_pins_and_todays_steps():
    stack = benchlock.load(FIRST).environment.stack
    files = contents.texts(archive.unpacked(FIRST), "recipe", stack.files)
    commit, lock = stack.engines["llama.cpp"].version, "images/locks/toolchain-cpu.json"
    files = {name: text.replace(commit, "1" * 40) + "\n" for name, text in files.items()}
    pinned = BuildInputs(files, stack.arguments).pins_only()
    for made_of in (
        NativeRecipe("cpu", None, pinned).stack(["llama.cpp"]),
        Recipe.read("vulkan", ["llama.cpp"], {}, pinned).stack(),
    ):
        assert made_of.version("llama.cpp") == "1" * 40
        assert made_of.files[lock] == files[lock]
        assert (
            made_of.files["images/steps/compile.sh"] == (shipped.STEPS / "compile.sh").read_text()
        )
