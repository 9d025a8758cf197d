"""The causes of a slow figure. Each case has the readings of a public report in docs/doctor.md.

A report's model is replaced by Llama 2 7B, and its loss of speed is kept as a share of the typical.
"""

import json

import pytest

from benchlock.analysis.judge import judge
from benchlock.base.units import SECOND
from benchlock.bundle.importers.result import import_file
from benchlock.diagnosis.causes import causes_of, figures_of
from benchlock.records.cards import described_gpu
from benchlock.records.comparison import Original
from benchlock.records.plan import Plan
from benchlock.records.samples import Activity, Sample, Trace
from benchlock.report import diagnosis, verdicts
from benchlock.report.expected import answer
from support import make_entry, make_params, make_plan, make_trace

DESKTOP = {"cpu": "x", "cores": 8, "threads": 16, "cpu_flags": ["avx", "avx2"]}
ON_CPU = {"gpu_weight_bytes": 0, "gpu_layers": 0, "devices": [], "cpu_features": ["AVX", "AVX2"]}
HEALTHY_READING = {"power_w": 330, "busy_percent": 98, "clock_mhz": 1900, "throttle": []}
HEALTHY_GPU = {"id": "gpu-0", "power_limit_w": 350, "default_power_limit_w": 350}
HEALTHY_GPU |= {"pcie_generation": 4, "pcie_width": 16, "max_clock_mhz": 2100, "bar_mib": 32768}


def plan_for(params, card="3090", gpus=({},), host=(), backend="cuda", version="b10300"):
    facts = [described_gpu(card).model_dump() | HEALTHY_GPU | gpu for gpu in gpus] if card else []
    hardware = {"name": card or "cpu", "title": card or "CPU", "gpus": facts}
    data = make_plan(params, hardware=hardware, host=DESKTOP | dict(host)).model_dump()
    build = {"kind": "llama.cpp", "version": version, "pinned": True, "binaries": {}}
    data["environment"]["engines"] = {"e": build}
    data["environment"]["stack"]["backend"] = backend if card else "cpu"
    return Plan.model_validate(data)


def entry_for(params, rate, reading=(), cores=(1, 0, 15), evidence=(), launch=0):
    """Return a launch that repeats its test for nine seconds or more."""
    tokens = params.prompt_tokens or params.output_tokens
    length = round(tokens / rate * SECOND)
    repeats = max(3, 9 * SECOND // length)
    counts = {"output_tokens": tokens, "decode_tokens": tokens, "decode_ns": length}
    if params.workload == "prefill":
        counts = {"prompt_tokens": tokens, "prefill_ns": length}
    samples = [
        Sample(
            launch=launch,
            repeat=n,
            warmup=False,
            start_ns=n * length,
            end_ns=(n + 1) * length,
            **counts,
        )
        for n in range(repeats)
    ]
    load = dict(zip(("own_cores", "other_cores", "idle_cores"), cores, strict=True))
    activity = [Activity(start_ns=0, end_ns=repeats * length, **load)]
    traces = [Trace(sensor="rapl", device="cpu", scope="package", activity=activity)]
    if params.device == "gpu":
        at = reading if callable(reading) else lambda _: dict(reading)
        traces.append(make_trace(9, lambda seconds: HEALTHY_READING | at(seconds)))
    told = (ON_CPU if params.device == "cpu" else {}) | dict(evidence)
    return make_entry(samples, launch=launch, evidence=told, traces=traces)


def diagnosed(share, test=(), machine=(), before=None, **launch):
    """Return the figure of a run at this share of the speed that is typical of its settings.

    `before` describes the machine at an earlier run, which had the typical speed.
    """
    machine = dict(machine)
    device = {"device": "cpu", "gpu_layers": 0} if machine.get("card", True) is None else {}
    params = make_params(
        **{"threads": 8, "probe": False, "flash_attention": True} | device | dict(test)
    )
    plan = plan_for(params, **machine)
    [probe] = figures_of(judge(plan, [entry_for(params, 10)]))
    typical = probe.assessment.expected.typical if probe.assessment.expected else 10
    earlier = []
    if before is not None:
        earlier = [judge(plan_for(params, **machine | before), [entry_for(params, typical)])]
    journal = [entry_for(params, share * typical, **launch)]
    [figure] = figures_of(judge(plan, journal), earlier, journal)
    return figure


def names(figure):
    return [finding.cause.name for finding in causes_of(figure)]


def cpu(**host):
    return {"card": None, "host": host}


PREFILL = {"workload": "prefill"}
SMALL_BAR = {"gpus": [{"bar_mib": 256}], "backend": "vulkan", "card": "7900xtx"}
NARROW = {"pcie_generation": 3, "pcie_width": 4}
HALO = {"card": "strix-halo", "backend": "hip"}
HALO["gpus"] = [{"integrated": True, "memory_mib": 98304, "power_limit_w": None}]
SPLIT = {"gpu_layers": 16, "layers": 33, "gpu_weight_bytes": 1_900_000_000}
LIMITED = {"gpus": [{"power_limit_w": 230}]}
# The keys start with the report's number in docs/doctor.md.
REPORTS = {
    "1": ("Resizable BAR off", 75 / 110, {"machine": SMALL_BAR}),
    "2": ("Resizable BAR off", 13.9 / 36.9, {"machine": SMALL_BAR}),
    "3": (
        "KV cache type without a GPU kernel",
        34 / 659,
        {"test": PREFILL | {"cache_type_k": "q8_0", "cache_type_v": "q4_0"}, "cores": (8, 0, 8)},
    ),
    "4": (
        "narrow PCIe link",
        1 / 4,
        {
            "test": PREFILL | {"gpu_layers": 16},
            "machine": {"gpus": [{"memory_mib": 4096}]},
            "reading": NARROW,
            "evidence": SPLIT,
        },
    ),
    "5": (
        "narrow PCIe link",
        0.85,
        {
            "test": {"split_mode": "tensor"},
            "machine": {"gpus": [{"pcie_width": 4}, {"id": "gpu-1", "pcie_width": 8}]},
        },
    ),
    "6": ("power limit", 25.2 / 38.2, {"machine": LIMITED, "reading": {"power_w": 229}}),
    "7": (
        "GPU stuck at a low clock",
        42.7 / 73.9,
        {
            "machine": {"gpus": [{"power_limit_w": None}]},
            "reading": {"clock_mhz": 799, "power_w": 19.5, "busy_percent": 96},
        },
    ),
    "8": ("old or unsuited build", 16 / 40, {"reading": {"power_w": 0.47 * 350}}),
    "9": ("partial offload", 3.8 / 83, {"test": {"gpu_layers": "auto"}, "evidence": SPLIT}),
    "9, with no word in the log": (
        "work on the CPU despite a full offload",
        3.8 / 83,
        {"cores": (8, 0, 8), "reading": {"busy_percent": 9}},
    ),
    "11": (
        "integrated GPU chosen",
        1 / 9,
        {"evidence": {"devices": ["Intel(R) UHD Graphics 770"]}, "reading": {"busy_percent": 0}},
    ),
    "12": ("Vulkan on an NVIDIA card", 0.1, {"machine": {"backend": "vulkan"}}),
    "13": (
        "spill to system memory",
        23 / 61,
        {
            "machine": {"host": {"wsl": True}},
            "reading": lambda at: {"memory_mib": 24400 * (at > 0)},
        },
    ),
    "14": ("too many threads", 0.1 / 8.5, {"machine": cpu(), "test": {"threads": 16}}),
    "15": ("threads on efficiency cores", 3.8 / 6.9, {"machine": cpu(threads=8, fast_cores=4)}),
    "16": (
        "threads on efficiency cores",
        140 / 160,
        {"machine": cpu(cores=14, threads=20, fast_cores=6), "test": {"threads": 14}},
    ),
    "17": ("NUMA placement", 2.4 / 4.3, {"machine": cpu(numa_nodes=2), "before": {}}),
    "18": (
        "build without AVX2",
        0.27 / 0.89,
        {"machine": cpu(), "evidence": {"cpu_features": ["SSE3"]}},
    ),
    "19": ("power saving", 0.47 / 0.6, {"machine": cpu(governor="powersave"), "before": {}}),
    "21": ("flash attention", 0.15, {"machine": HALO, "test": {"depth": 32768}}),
    "22, as Linux has it": (
        "power saving",
        12 / 30,
        {"machine": HALO | {"host": {"power_profile": "low-power"}}},
    ),
    "23": (
        "throttling",
        13 / 27,
        {"reading": lambda at: {"clock_mhz": 1368 if at < 2 else 743, "temperature_c": 95}},
    ),
    "24": (
        "ECC",
        135 / 153,
        {
            "machine": {"card": "l40s", "gpus": [{"ecc": True}]},
            "before": {"gpus": [{"ecc": False}]},
        },
    ),
    "25": ("slow host CPU", 0.81, {"reading": {"busy_percent": 70}, "before": {}}),
    "a busy neighbour": (
        "other programs on the CPU",
        0.3,
        {"machine": cpu(cores=2, threads=2), "test": {"threads": 2}, "cores": (1.2, 0.8, 0)},
    ),
}


@pytest.mark.parametrize("report", REPORTS)
def test_a_reported_cause_is_named_first(report):
    cause, share, run = REPORTS[report]
    assert names(diagnosed(share, **run))[:1] == [cause]


def test_the_iommu_explains_only_a_figure_just_under_its_range():
    machine = HALO | {"host": {"iommu": "passthrough"}}
    expected = diagnosed(1, machine=machine).assessment.expected
    assert names(diagnosed(0.98 * expected.low / expected.typical, machine=machine)) == ["IOMMU"]
    assert names(diagnosed(0.4, machine=machine)) == names(diagnosed(1, machine=machine)) == []


CLEARED = {
    "a healthy card": (1, {}),
    "a healthy CPU": (1, {"machine": cpu(governor="powersave", numa_nodes=2)}),
    "a narrow link in a decode": (0.5, {"machine": {"gpus": [NARROW]}, "reading": NARROW}),
    "a link that is slow only at rest": (
        0.25,
        REPORTS["4"][2] | {"reading": lambda at: {"pcie_generation": 4 if at > 1 else 1}},
    ),
    "a small BAR under CUDA": (0.5, {"machine": {"gpus": [{"bar_mib": 256}]}}),
    "a small BAR at full speed": (1, {"machine": SMALL_BAR}),
    "a limit that is not reached": (0.5, {"machine": LIMITED, "reading": {"power_w": 180}}),
    "ECC in a deep fall": (0.4, {"machine": {"card": "4090", "gpus": [{"ecc": True}]}}),
    "ECC as a server's card has it": (0.85, {"machine": REPORTS["24"][2]["machine"]}),
    "asserts": (1, {"machine": cpu(), "evidence": {"instrumented": ["asserts enabled"]}}),
    "a neighbour with cores to spare": (1, {"machine": cpu(cores=32), "cores": (8, 2, 22)}),
    "many threads in a full offload": (0.5, {"test": {"threads": 64}}),
    "an offload as large as fits": (1, REPORTS["4"][2] | {"reading": {}}),
    "a low clock at the power cap": (
        0.5,
        {"reading": {"clock_mhz": 585, "throttle": ["power cap"]}},
    ),
}


@pytest.mark.parametrize("suspect", CLEARED)
def test_a_suspect_that_cannot_explain_the_figure_is_not_named(suspect):
    share, run = CLEARED[suspect]
    figure = diagnosed(share, **run)
    assert names(figure) == []
    assert "no cause found" in diagnosis.as_text(figure.run, [figure])


def test_a_fault_that_earlier_runs_had_too_is_still_named():
    figure = diagnosed(1, {"threads": 32}, cpu(), before={})
    assert (figure.assessment.verdict, names(figure)) == ("normal", ["too many threads"])
    assert "too many threads" in answer(figure.run)[-2]


def test_an_imported_table_gets_causes_in_the_documented_json(tmp_path):
    (tmp_path / "table.md").write_text(
        "| model | size | params | backend | ngl | test | t/s |\n"
        "| --- | ---: | ---: | --- | --: | ---: | ---: |\n"
        "| llama 7B Q4_0 | 3.56 GiB | 6.74 B | CUDA | 20 | tg128 | 25.00 ± 0.10 |\n"
        "| llama 7B Q4_0 | 3.56 GiB | 6.74 B | CUDA | 99 | tg128 | 160.00 ± 0.10 |\n"
    )
    result = import_file(tmp_path / "table.md", tmp_path / "run", "3090")
    partial, whole = json.loads(diagnosis.as_json(result, figures_of(result), None))["cells"]
    assert (whole["metric"], whole["measured"]) == ("decode_tok_s", 160)
    assert (whole["verdict"], whole["causes"]) == ("normal", [])
    assert list(whole["expected"]) == ["low", "typical", "high"]
    [cause] = partial["causes"]
    assert (list(cause), cause["cause"]) == (["cause", "evidence", "fix"], "partial offload")


@pytest.mark.parametrize(("their_limit", "is_named"), [(350, True), (230, False)])
def test_a_reproduction_names_only_a_cause_that_the_publisher_lacked(their_limit, is_named):
    params = make_params(probe=False, launches=3)

    def measured(plan, rate):
        return judge(plan, [entry_for(params, rate + n / 10, launch=n) for n in range(3)])

    theirs = measured(plan_for(params, gpus=[{"power_limit_w": their_limit}]), 150)
    original = Original(
        provenance={"run_id": "r", "bundle_sha256": "0" * 64, "fingerprint": None},
        tolerance_percent=5,
        environment=theirs.environment,
        throttled=False,
        metrics={"cell": theirs.cells[0].metrics},
    )
    ours = measured(plan_for(params, **LIMITED).model_copy(update={"original": original}), 100)
    assert ours.comparison.cells[0].verdict == "differs"
    first = next(verdicts.likely_causes(ours, ours.comparison))
    assert first.startswith("power limit on your machine") == is_named
