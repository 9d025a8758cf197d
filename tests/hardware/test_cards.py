"""The hardware table: telling cards apart, naming them, and what they can do."""

import json
from pathlib import Path

import pytest

from benchlock.analysis.judge import judge
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.builds import image as build
from benchlock.builds.stages import BuildOptions
from benchlock.hardware import target
from benchlock.recipes.catalog import card_name, catalog
from benchlock.recipes.recipe import Recipe
from benchlock.recipes.stack import EngineBuild
from benchlock.records.cards import Identity, described_gpu
from benchlock.records.machine import Gpu, Host
from benchlock.run.read import open_manifest
from benchlock.telemetry.sensor import FoundGpu
from benchlock.telemetry.survey import MachineInfo
from support import NOX, SHAPE, decodes, make_entry, make_params, make_plan, make_trace, run

CARDS = catalog().cards
VENDORS = {"10de": "nvidia", "1002": "amd", "8086": "intel"}


def gpu(pci_id, **facts):
    return Gpu(id="gpu-0", vendor=VENDORS[pci_id[:4]], name="as told", pci_id=pci_id, **facts)


def machine(*gpus, scheduler=None):
    found = [
        FoundGpu(gpu.model_copy(update={"id": f"gpu-{n}"}), f"address-{n}")
        for n, gpu in enumerate(gpus)
    ]
    none = {"nvml_error": None, "nvidia_on_bus": 0, "nodes": {}, "free_memory": 0}
    return MachineInfo(gpus=found, host=Host(), threads=1, scheduler=scheduler, **none)


def resolved(*gpus, hardware=None, selectors=(), image=None, **more):
    return target.resolve(hardware, selectors, image, machine(*gpus), **more)


def test_each_card_is_told_from_the_others_and_found_by_its_name_and_title():
    assert len(CARDS) >= 80
    for name, card in CARDS.items():
        assert (
            Identity.of(described_gpu(name)).name
            == card_name(name)
            == card_name(card.title)
            == name
        )


def test_each_figure_names_its_source():
    listed = json.loads(run("cards", "--json").stdout)
    assert [card["name"] for card in listed["cards"]] == list(CARDS)
    for card in listed["cards"]:
        figures = {key for key, value in card.items() if value and value is not True}
        assert card["sources"].keys() == figures - {"name", "title", "vendor", "image", "sources"}
        assert set(card["sources"].values()) <= listed["sources"].keys()
    [line] = (text for text in run("cards").stdout.splitlines() if text.startswith("2080-super "))
    assert line.split()[5:8] == ["cuda-sm75", "8", "496"]


# What the drivers of real machines reported, and then some cards that share a PCI id.
@pytest.mark.parametrize(
    ("found", "name", "image", "bandwidth"),
    [
        (gpu("10de:1e81", architecture="75"), "2080-super", "cuda-sm75", 496),
        (gpu("10de:2702", architecture="89"), "4080-super", "cuda-sm86", 736),
        (gpu("10de:26b9", architecture="89"), "l40s", "cuda-sm86", 864),
        (gpu("10de:2330", architecture="90"), "h100", "cuda-sm90", 3350),
        (gpu("10de:2335", architecture="90"), "h200", "cuda-sm90", 4800),
        (gpu("1002:73bf", pci_revision="c0", memory_mib=16368), "6900xt", "rocm-gfx1030", 512),
        (gpu("1002:67df", pci_revision="e7", memory_mib=4096), "580", "vulkan", None),
        (gpu("1002:150e", pci_revision="c4", simd_count=24), "880m", "rocm-gfx1150", None),
        (gpu("8086:e20b", pci_revision="00"), "b580", "vulkan", 456),
        (gpu("1002:744c", pci_revision="c8"), "7900xtx", "rocm-gfx1100", 960),
        (gpu("1002:744c", memory_mib=20464), "7900xt", "rocm-gfx1100", 800),
        (gpu("1002:7550", simd_count=112), "9070", "rocm-gfx1201", 645),
        (gpu("1002:7550", memory_mib=16304), "gfx1201", "rocm-gfx1201", 645),
        (
            gpu("1002:744c", pci_revision="cf", architecture="gfx1100"),
            "gfx1100",
            "rocm-gfx1100",
            None,
        ),
        (gpu("1002:66a1", pci_revision="02", simd_count=240), "mi50", "vulkan", 1024),
        (gpu("10de:2504", architecture="86", memory_mib=12288), "3060", "cuda-sm86", 360),
        (gpu("10de:2504", architecture="86", memory_mib=8192), "3060-8gb", "cuda-sm86", 240),
        (gpu("10de:2684", architecture="89", memory_mib=49140), "4090", "cuda-sm86", 1008),
        (gpu("10de:2786", architecture="89", bandwidth_gb_s=480), "4070", "cuda-sm86", 480),
        (gpu("10de:2c18", architecture="120", bandwidth_gb_s=896), "sm120", "cuda-sm120", 896),
    ],
)
def test_a_card_gets_its_name_image_and_bandwidth(found, name, image, bandwidth):
    chosen = resolved(found, hardware=name)
    assert (chosen.hardware.name, chosen.hardware.bandwidth_gb_s) == (name, bandwidth)
    assert chosen.image_name == target.image_for(found)[0] == image
    if name in CARDS:
        assert chosen.hardware.title == CARDS[name].title
    assert resolved(found, image=image) == chosen


def test_a_card_that_cannot_be_told_from_its_kin_says_so_until_it_is_named():
    found = gpu("1002:744c")
    unsure = resolved(found).hardware
    assert unsure.title.startswith("Radeon RX 7900 XTX or Radeon RX 7900 XT or")
    assert (unsure.name, unsure.bandwidth_gb_s, unsure.peak_tflops) == ("gfx1100", None, None)
    assert resolved(found, hardware="RX 7900 XTX").hardware.bandwidth_gb_s == 960
    with pytest.raises(MissingRequirementError, match="has 0: Radeon RX 7900 XT "):
        resolved(gpu("1002:744c", pci_revision="cc"), hardware="7900xtx")


def test_a_listed_card_still_goes_by_its_architecture():
    chosen = resolved(described_gpu("2080"), hardware="sm75", image="cuda-sm86")
    assert (chosen.hardware.name, chosen.architecture) == ("2080", "75")
    assert chosen.names == ["cuda-sm86", "cuda-sm75", "sm75", "2080"]
    assert resolved(described_gpu("4090"), image="cuda-sm89").architecture == "89"
    with pytest.raises(MissingRequirementError, match="Use cuda-sm75"):
        resolved(described_gpu("2080"), image="cuda-sm120")


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("RTX 4090", "4090"),
        ("NVIDIA GeForce RTX 4080 SUPER", "4080-super"),
        ("4080super", "4080-super"),
        ("3090-Ti", "3090ti"),
        ("rx-7900-xtx", "7900xtx"),
        ("Arc B580", "b580"),
        ("Tesla P40", "p40"),
        ("Strix Halo", "strix-halo"),
        ("H100 MIG 1g.10gb", "h100-mig-1g.10gb"),
        ("RTX", None),
    ],
)
def test_spelling_makes_no_difference(written, name):
    assert card_name(written) == name


@pytest.mark.parametrize(
    ("written", "hint"),
    [
        ("6090", "unknown card. `benchlock cards`"),
        ("b100", "unknown card. `benchlock cards`"),
        ("3090it", 'Did you mean "3090ti" or "3090"'),
        ("strix-point", 'Did you mean "890m" or "880m"'),
        ("strix-hallo", 'Did you mean "strix-halo"'),
    ],
)
def test_a_card_of_another_number_is_never_suggested(written, hint):
    with pytest.raises(BadInputError, match=hint):
        resolved(hardware=written)


def test_a_manifest_may_spell_a_card_its_own_way():
    Path("mine.toml").write_text(
        'schema = 1\nname = "plain"\nmodels.m.path = "m.gguf"\n'
        'engines.e.kind = "llama.cpp"\nbenchmarks = [{ workload = "decode" }]\n'
        'hardware."RTX 2080 Super".name = "card"\nhardware.cuda-sm75.name = "image"\n'
    )
    document = open_manifest("mine.toml")
    cards = ("2080-super", "2080", "3090")
    names = [document.variant(resolved(described_gpu(card)).names).name for card in cards]
    assert names == ["card", "image", "plain"]


@pytest.mark.parametrize(
    ("name", "recipe", "architecture"),
    [
        ("RTX 5090", "cuda-sm86", "120"),
        ("cuda-sm80", "cuda-sm86", "80"),
        ("9070", "rocm-gfx1151", "gfx1201"),
        ("p40", "cuda-sm61", "61"),
        ("b580", "vulkan", None),
    ],
)
def test_a_cards_image_is_built_for_its_architecture(name, recipe, architecture, monkeypatch):
    class Unbuilt:
        def __init__(self, _docker, image, engines, options):
            self.todo, self.build = list, lambda: Recipe.read(image, engines, options.arguments)

    monkeypatch.setattr(build, "ImageBuild", Unbuilt)
    monkeypatch.setattr(build.DockerEngine, "connect", lambda *_, **__: None)
    built = build.build(name, (), BuildOptions())
    assert (built.image, built.arguments.get("ARCHITECTURE")) == (recipe, architecture)


def test_a_dry_run_plans_for_an_absent_card_and_says_so():
    with pytest.raises(MissingRequirementError, match="This run is for 5070"):
        resolved(described_gpu("p40"), hardware="5070")
    chosen = resolved(described_gpu("p40"), hardware="5070", absent_ok=True)
    assert (chosen.absent, chosen.image_name) == (True, "cuda-sm120")
    assert chosen.hardware.gpus[0].memory_mib == 12 * 1024
    said = run("run", "quick", "--hardware=5070", "--runtime=native", "--dry-run").stdout
    assert "GeForce RTX 5070 is absent" in said
    assert not resolved(described_gpu("p40"), hardware="p40", absent_ok=True).absent


def test_a_mig_slice_has_its_share_of_the_card_and_runs_alone():
    mig = {"profile": "3g.40gb", "memory_share": 4 / 8, "compute_share": 60 / 132}
    part = gpu("10de:2330", architecture="90", bandwidth_gb_s=3352, mig=mig)
    hardware = resolved(part, part, hardware="h100").hardware
    assert (hardware.name, hardware.title) == ("h100-mig-3g.40gb", "H100 SXM, MIG slice 3g.40gb")
    assert (hardware.bandwidth_gb_s, round(hardware.peak_tflops)) == (1675, 450)
    assert resolved(part, hardware=hardware.name).hardware == hardware
    assert len(target.resolve(None, (), None, machine(part, part, scheduler="slurm")).gpus) == 1
    with pytest.raises(BadInputError, match="only one MIG slice"):
        resolved(part, part, selectors=["all"])
    unknown = resolved(gpu("10de:2330", architecture="90", mig={"profile": "1g.10gb"})).hardware
    assert (unknown.bandwidth_gb_s, unknown.peak_tflops) == (None, None)


def on_two_cards(cards, gb_s, *, grown=(2000, 2000), kind="llama.cpp", **params):
    """A cell that reads its weights at `gb_s`, in a plan that has the cards' bandwidths summed."""
    hardware = resolved(*map(described_gpu, cards), selectors=["all"]).hardware.model_dump()
    hardware["bandwidth_gb_s"] = sum(CARDS[card].bandwidth_gb_s for card in cards)
    plan = make_plan(make_params(**params), hardware=hardware)
    plan.environment.engines["e"] = EngineBuild(kind=kind, version="1", pinned=True, binaries={})
    traces = [
        make_trace(2, lambda at, mib=mib: {"memory_mib": mib if at > 0 else 0}).model_copy(
            update={"device": f"gpu-{n}"}
        )
        for n, mib in enumerate(grown)
    ]
    samples = decodes(*[128 * (SHAPE["pass_bytes"] + 64 * 4 * SHAPE["kv_values"]) / gb_s / 1e9] * 3)
    entry = make_entry(samples, traces=traces)
    [cell] = judge(plan, [entry]).cells
    share = cell.metrics.get("mbu")
    [physics] = (check.outcome for check in cell.checks if check.name == "physics")
    return share and round(share.mean, 2), physics


def test_a_layer_split_uses_one_cards_bandwidth_at_a_time():
    assert resolved(*[described_gpu("p40")] * 2, selectors=["all"]).hardware.bandwidth_gb_s == 346
    assert on_two_cards(["p40", "p40"], 173) == (0.5, "pass")
    assert on_two_cards(["p40", "p40"], 600)[1] == "fail"
    # Three quarters at 936 GB/s and one at 360 come to 669.
    assert on_two_cards(["3090", "3060"], 334.5, grown=(3000, 1000)) == (0.5, "pass")
    assert on_two_cards(["3090", "3060"], 842, grown=(4000, 0)) == (0.9, "pass")
    assert on_two_cards(["3090", "3060"], 842, grown=()) == (None, "pass")


def test_cards_that_work_at_once_are_held_to_their_sum():
    assert on_two_cards(["p40", "p40"], 519, args=["-sm", "row"]) == (0.75, "pass")
    assert on_two_cards(["p40", "p40"], 519, args=["--split-mode=tensor"]) == (0.75, "pass")
    assert on_two_cards(["p40", "p40"], 900, args=["-sm", "row"])[1] == "fail"
    assert on_two_cards(["p40", "p40"], 600, kind="openai") == (None, "pass")


@pytest.mark.slow
def test_each_card_has_a_session_and_the_plain_list_stays_short():
    listed = json.loads(run("--list", "--json", program=NOX[:-1]).stdout)
    assert {f"bench-{card}" for card in CARDS} <= {row["session"] for row in listed}
    plain = run("-l", program=NOX[:-1]).stdout
    assert len(plain.splitlines()) < 40
    assert f"cards -> List all {len(CARDS)} cards" in plain
    assert "* bench-l40s" in run("bench-l40s", "-l", program=NOX).stdout
