"""`benchlock import`. The figures in here are made up."""

import json
import subprocess
from pathlib import Path
from statistics import fmean, stdev

import pytest

import benchlock
from benchlock.analysis.compare import matching
from benchlock.base.errors import BadInputError
from benchlock.bundle.importers.result import import_file
from benchlock.report.formats import FORMATS
from support import run, write_manifest

TABLE = """\
ggml_cuda_init: found 1 CUDA devices:
  Device 0: Some Card, compute capability 6.1, VMM: yes
| model         |     size | params | backend | ngl | fa |          test |           t/s |
| ------------- | -------: | -----: | ------- | --: | -: | ------------: | ------------: |
| llama 7B Q4_0 | 3.56 GiB | 6.74 B | CUDA    |  99 |  0 |         pp512 | 1111.11 ± 1.50 |
| llama 7B Q4_0 | 3.56 GiB | 6.74 B | CUDA    |  99 |  1 | tg128 @ d1024 |  22.25 ± 0.25 |

build: abc1234 (4321)
"""
ROW = {
    "build_commit": "abc1234",
    "build_number": 1,
    "cpu_info": "A, B",
    "gpu_info": "Some Card",
    "backends": "CUDA",
    "model_filename": "C:\\Users\\me\\m.gguf",
    "model_type": "llama 7B Q4_0",
    "model_size": 3825065984,
    "model_n_params": 6738415616,
    "n_gpu_layers": -1,
    "flash_attn": -1,
    "n_prompt": 0,
    "n_gen": 100,
    "avg_ns": 3 * 10**9,
    "avg_ts": 37.5,
    "stddev_ts": 17.68,
}
SAMPLED = ROW | {"samples_ns": [2 * 10**9, 4 * 10**9]}


def as_csv(*rows, delimiter=","):
    lines = [
        delimiter.join(rows[0]),
        *(delimiter.join(f'"{v}"' for v in row.values()) for row in rows),
    ]
    return "\n".join(lines) + "\n"


def imported(content, hardware=None):
    Path("in").write_bytes(content if isinstance(content, bytes) else content.encode())
    return import_file(Path("in"), Path(f"out{len(list(Path().glob('out*')))}"), hardware)


def figures(result):
    return [
        (c.params.workload, c.params.depth, *(m.mean for m in c.metrics.values()))
        for c in result.cells
    ]


@pytest.mark.parametrize(
    "paste",
    [
        lambda text: text,
        lambda text: (
            "My card:\n```\n" + "".join(f">     {line}" for line in text.splitlines(True)) + "```"
        ),
        lambda text: text.replace("\n", "\r\n").replace("±", "┬▒").encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: (
            text.replace("pp512", "pp 512").replace("±", "+/-").replace("B Q4", "B mostly Q4")
        ),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
        lambda text: text.replace("22.25 ± 0.25", "\x1b[1m**22,25 ± 0,25**\x1b[0m"),
        lambda text: "\n".join(line.strip("|").replace("|", "\t") for line in text.splitlines()),
    ],
)
def test_a_table_reads_alike_however_it_was_pasted(paste):
    result = imported(paste(TABLE))
    assert figures(result) == [("prefill", 0, 1111.11), ("decode", 1024, 22.25)]
    assert [cell.params.flash_attention for cell in result.cells] == [False, True]
    assert (result.environment.hardware.title, result.cells[0].params.engine) == (
        "Some Card",
        "llama.cpp abc1234",
    )


def test_a_summary_gets_no_invented_sample_count_or_interval():
    Path("in").write_text(TABLE)
    assert (
        "imported from llama-bench's output, and unverified"
        in run("import", "in", "--out", "out").stdout
    )
    result = benchlock.load("out")
    metric = result.cells[1].metrics["decode_tok_s"]
    assert (result.origin, result.cells[1].samples, metric.stdev) == ("imported", [], 0.25)
    assert (metric.n, metric.median, metric.min, metric.ci95) == (None,) * 4
    assert [name for name, text in FORMATS.items() if "22.2" not in text(result)] == []
    assert "no finished, measured run" in run("sign", "out", "--key", "key", code=2).stderr
    assert "already exists" in run("import", "in", "--out", "out", code=2).stderr


@pytest.mark.parametrize(
    ("text", "samples"),
    [
        (f"load_backend: loaded\n{json.dumps([SAMPLED], indent=2)}", 2),
        (json.dumps(SAMPLED, sort_keys=True) + "\nllama-bench: done\n", 2),
        (json.dumps({"results": [dict(reversed(SAMPLED.items()))]}), 2),
        (as_csv(ROW), 0),
        ("title\n" + as_csv(dict(reversed(ROW.items()))) + "," * 15, 0),
        (as_csv(ROW | {"avg_ts": "37,5", "model_size": "3,825065984E+09"}, delimiter=";"), 0),
    ],
)
def test_json_and_csv(text, samples):
    [cell] = imported(text).cells
    assert (cell.metrics["decode_tok_s"].mean, len(cell.samples)) == (37.5, samples)
    assert (cell.params.device, cell.params.gpu_layers, cell.params.flash_attention) == (
        "gpu",
        None,
        "auto",
    )
    assert (cell.params.model, cell.imported.look.size) == ("m", "3.56 GiB")
    assert "Users" not in cell.model_dump_json()


@pytest.mark.parametrize(
    "whole", [TABLE.partition("\n\n")[0], json.dumps([SAMPLED] * 2, indent=1), as_csv(ROW, ROW)]
)
def test_wherever_the_end_is_cut_off_no_figure_is_wrong(whole):
    def rates(result):
        return [(m.mean, m.stdev) for cell in result.cells for m in cell.metrics.values()]

    expected = rates(imported(whole))
    for missing in range(1, 45):
        assert rates(imported(whole[:-missing])) in (expected, expected[:1])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (as_csv(ROW).replace("cpu_info,", ""), "16 values stand under 15 headers"),
        (TABLE.replace("| ngl ", ""), "8 values stand under 7 headers"),
        (as_csv(ROW | {"avg_ts": "37500"}), "avg_ts is 37500, but avg_ns gives 33.3"),
        (json.dumps(SAMPLED | {"avg_ts": 375}), "avg_ts is 375, but samples_ns gives 37.5"),
        (as_csv(ROW | {"avg_ts": 37500, "stddev_ts": 17680, "stddev_ns": 1414213562}), "is 37500"),
        (as_csv(ROW | {"avg_ts": "37.500.000"}), "which is no number"),
        (json.dumps(ROW | {"n_threads": -3}), "threads cannot be -3"),
        (TABLE + TABLE.replace("Some", "Other"), "Some Card and of Other Card"),
        ("It was fast.", "holds no whole result"),
    ],
)
def test_what_cannot_be_read_truly_is_refused_with_its_cause(text, words):
    with pytest.raises(BadInputError, match=words):
        imported(text)
    assert not Path("out0").exists()


def test_a_spreadsheets_row_of_totals_is_no_result(caplog):
    totals = {key: "" if isinstance(value, str) else 2 * value for key, value in ROW.items()}
    assert figures(imported(as_csv(ROW, ROW, totals))) == [("decode", 0, 37.5)] * 2
    assert "line 4 is left out: it names no model" in caplog.text


def test_a_stalled_repeat_is_no_reason_to_refuse_a_row():
    lengths = [2 * 10**8, 2 * 10**8, 90 * 10**9]
    rates = [100 * 10**9 / length for length in lengths]
    row = ROW | {"avg_ns": round(fmean(lengths)), "stddev_ns": round(stdev(lengths))}
    row |= {"avg_ts": fmean(rates), "stddev_ts": stdev(rates)}
    assert row["avg_ts"] > 100 * (100 * 10**9 / row["avg_ns"])
    for text in (json.dumps(row | {"samples_ns": lengths}), as_csv(row)):
        assert figures(imported(text)) == [("decode", 0, pytest.approx(fmean(rates)))]


def test_rows_that_are_not_plain_prefill_or_decode():
    rows = [
        ROW | {"n_prompt": 5},
        ROW | {"avg_ts": None},
        ROW | {"n_cpu_moe": 4, "n_gpu_layers": 0},
    ]
    both, null, other = imported("\n".join(map(json.dumps, rows))).cells
    assert (both.status, null.status) == ("skipped", "failed")
    assert (other.params.args, other.params.device) == (["n_cpu_moe=4"], "cpu")


def test_a_lone_row_and_a_named_card():
    result = imported(TABLE.splitlines()[4], "1080ti")
    assert (figures(result), result.environment.hardware.title) == (
        [("prefill", 0, 1111.11)],
        "GeForce GTX 1080 Ti",
    )


@pytest.mark.slow
def test_the_real_programs_formats_agree_and_compare_with_a_measured_run(real_llama, model):
    test = {"workload": ["prefill", "decode"], "prompt_tokens": 8, "output_tokens": 4, "threads": 1}
    run(
        "run",
        write_manifest(test | {"launches": 2, "repeats": 2, "probe": False}, engine=real_llama),
        "--out",
        "mine",
    )
    mine = benchlock.load("mine")
    bench = [
        f"{real_llama['path']}/llama-bench",
        "-m",
        model,
        "-p",
        "8",
        "-n",
        "4",
        "-t",
        "1",
        "-r",
        "2",
    ]
    texts = [
        subprocess.run(
            [*bench, "-o", form], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True
        ).stdout
        for form in ("md", "json", "jsonl", "csv")
    ]
    for text in (*texts, run("show", "mine", "--format", "scoreboard").stdout):
        found = matching.compare(imported(text), mine)
        assert [pair.base is not None and bool(pair.ratios) for pair in found.cells] == [True] * 2
        assert "the weights are not known to be the same" in found.cells[0].differs
    assert found.cells[0].ratios["prefill_tok_s"].ratio == pytest.approx(1, abs=0.3)
    assert found.cells[0].base_mean == pytest.approx(found.cells[0].head_mean, abs=0.005)
    assert not matching.compare(imported(TABLE.replace("pp512", "pp8")), mine).cells[0].ratios
