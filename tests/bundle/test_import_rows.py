"""`benchlock import` loses no row, and keeps what tells rows apart. The figures are made up."""

import json
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

import benchlock
from benchlock.base import limits
from benchlock.base.errors import BadInputError
from benchlock.bundle.importers import reader
from benchlock.bundle.importers.result import import_file, result_of
from benchlock.bundle.importers.rows import ParsedFile
from benchlock.manifest.matrix import labels_of
from benchlock.report.formats import FORMATS

HEAD = (
    "| model | size | params | backend | ngl | test | t/s |\n| - | -: | -: | - | -: | -: | -: |\n"
)
ROWS = [
    f"| gemma 2B Q6_K | 1.92 GiB | 2.51 B | CUDA | 99 | {test} | {rate} |"
    for test, rate in (
        ("pp256", "900.50 ± 4.25"),
        ("tg32", "70.25 ± 0.50"),
        ("tg64", "69.75 ± 0.75"),
    )
]
RATES = [(900.5, 4.25), (70.25, 0.5), (69.75, 0.75)]
TABLE = HEAD + "\n".join(ROWS) + "\n"
ROW = {
    "build_commit": "fedc321",
    "gpu_info": "Some Card",
    "backends": "CUDA",
    "model_filename": "a/gemma.gguf",
    "model_type": "gemma 2B Q6_K",
    "n_gpu_layers": 99,
    "n_prompt": 0,
    "n_gen": 32,
    "avg_ts": 70.25,
    "stddev_ts": 0.5,
}


def read(text, hardware=None):
    return result_of(reader.read(text, "in"), "in", hardware)


def rates(result):
    return [(m.mean, m.stdev) for cell in result.cells for m in cell.metrics.values()]


def lines(*records):
    return "\n".join(map(json.dumps, records))


def with_column(name, *values, before="test"):
    place = [title.strip() for title in HEAD.split("|")].index(before) if before else 8
    rows = [line.split("|") for line in (HEAD.splitlines()[0], *ROWS)]
    pairs = zip(rows, (name, *values), strict=False)
    return "".join("|".join([*row[:place], f" {v} ", *row[place:]]) + "\n" for row, v in pairs)


def notebook(text):
    output = {"output_type": "stream", "name": "stdout", "text": text.splitlines(keepends=True)}
    cell = {"cell_type": "code", "source": ["!llama-bench -m m"], "outputs": [output]}
    return json.dumps({"cells": [cell], "nbformat": 4}, indent=1)


@pytest.mark.parametrize(
    "text",
    [
        HEAD + "".join(f"load: 7 tensors, 1.5 MiB\n{row}\n" for row in ROWS),
        HEAD + "".join(f"=== repacked 7 tensors{row}\n" for row in ROWS),
        HEAD + "".join(f"{row}warning: it is warm\n" for row in ROWS),
        TABLE.replace("t/s |", "t/s |loading the model"),
        HEAD + "\n\n".join(ROWS),
        TABLE.replace("\n", " "),
        notebook(TABLE),
        json.dumps({"host": "a", "stdout": TABLE}),
        with_column("gain", "1.00", "1.25x", "+3%", before=None),
    ],
)
def test_every_row_is_found_whatever_stands_round_it(text):
    result = read(text)
    assert (rates(result), result.left_out) == (RATES, [])
    described = {(c.params.model, *c.params.args) for c in result.cells}
    assert described == {("gemma 2B Q6_K, 1.92 GiB",)}


def test_a_row_is_read_wherever_a_terminal_wrapped_it():
    for at in range(1, len(ROWS[1])):
        result = read(TABLE.replace(ROWS[1], f"{ROWS[1][:at]}\n{ROWS[1][at:]}"))
        assert (rates(result), result.left_out) == (RATES, []), at


def test_a_row_that_lost_its_start_or_end_is_right_or_counted():
    parts = [ROWS[1][:at] for at in range(1, len(ROWS[1]))]
    parts += [ROWS[1][at:] for at in range(1, ROWS[1].index("70.25"))]
    for part in parts:
        if part.strip("| "):
            result = read(TABLE.replace(ROWS[1], part))
            found = rates(result), len(result.left_out)
            assert found in ((RATES, 0), (RATES[::2], 1)), part


def test_a_row_that_is_left_out_is_stored_and_counted_in_every_format(caplog):
    Path("in").write_text(TABLE.replace("70.25 ± 0.50", "crashed"))
    import_file(Path("in"), Path("out"), None)
    result = benchlock.load("out")
    [left] = result.left_out
    assert (left.place, left.reason) == ("line 4", 'its rate, "crashed", is no plain number')
    for name in FORMATS.keys() - {"json"}:
        caplog.clear()
        assert "1 of the file's rows is left out" in FORMATS[name](result) + caplog.text, name


def test_a_wrappers_record_of_a_failed_run_is_counted():
    result = read(lines({"build": "a", "raw": ROW}, {"build": "b", "raw": None}))
    assert (len(result.cells), [row.place for row in result.left_out]) == (1, ["line 2"])


def test_a_wrappers_name_for_its_test_costs_no_row_its_rate_when_opened():
    Path("in").write_text(json.dumps({"test": "pp256", "stdout": TABLE}))
    import_file(Path("in"), Path("out"), None)
    assert rates(benchlock.load("out")) == RATES


def test_bars_in_a_regular_expression_stay_in_its_column():
    pattern = r"blk\.(1|2)\d\.ffn_(up|down)=CPU"
    result = read(with_column("ot", *[pattern] * 3))
    assert (rates(result), result.cells[0].params.args) == (RATES, [f"ot={pattern}"])


def test_a_decode_after_a_prompt_is_one_at_that_depth():
    params = read(TABLE.replace("tg32", "tg32@pp2048")).cells[1].params
    assert (params.workload, params.output_tokens, params.depth) == ("decode", 32, 2048)


@pytest.mark.parametrize("text", [lines(ROW | {"devices": "none"}), with_column("dev", "none")])
def test_a_gpu_build_without_devices_ran_on_the_cpu(text):
    result = read(text)
    params = result.cells[0].params
    assert (params.device, params.gpu_layers, result.environment.hardware.name) == ("cpu", 0, "cpu")


@pytest.mark.parametrize(
    ("text", "second"),
    [
        (lines(ROW, ROW | {"backends": "Vulkan"}), "backend=Vulkan"),
        (lines(ROW | {"poll": 0}, ROW | {"poll": 50}), "poll=50"),
        (lines(ROW, ROW | {"type_k": "q6_0"}), "type_k=q6_0"),
        (lines(ROW, ROW | {"model_filename": "b/gemma.gguf"}), "folder=b"),
        (lines(*({"blas": n, "peak_mib": n, "raw": ROW} for n in (0, 1))), "blas=1"),
        (json.dumps({"old": [ROW], "new": [ROW]}), "under=new"),
        (f"## Before\n{HEAD}{ROWS[1]}\n\n## After\n{HEAD}{ROWS[1]}\n", "heading=After"),
    ],
)
def test_rows_of_one_test_keep_what_tells_them_apart(text, second):
    cells = [cell.params for cell in read(text).cells]
    assert labels_of(cells)[1][1] == [f"tg32 {second}"]


def test_a_name_typed_another_way_tells_no_rows_apart():
    result = read(lines(ROW, ROW | {"backends": " cuda", "gpu_info": "SOME  card"}))
    assert [cell.params.args for cell in result.cells] == [[], []]


def test_a_comma_left_after_a_wrappers_last_field_costs_it_no_field():
    text = lines(*({"raw": ROW, "build": name} for name in "ab")).replace('"}', '",}')
    assert [cell.params.args for cell in read(text).cells] == [["build=a"], ["build=b"]]


@pytest.mark.parametrize(("mark", "point"), [",.", ".,", " ,", "'."])
def test_marks_between_thousands(mark, point):
    values = ["m", "2_048", "1_600_000_000", f"1_280{point}000000"]
    text = "model_type;n_prompt;avg_ns;avg_ts\n" + ";".join(values).replace("_", mark)
    result = read(text)
    assert (result.cells[0].params.prompt_tokens, rates(result)) == (2048, [(1280, None)])


def test_a_count_that_can_be_read_two_ways_is_refused():
    with pytest.raises(BadInputError, match="line 2: n_gen is 8,000, which may be 8 or 8000"):
        read("model_type;n_gen;avg_ts\nm;8,000;2,5")


def test_sql_reads_as_printed_and_as_a_database_dumps_it():
    row = ROW | {"gpu_info": "Some Card (a, b)"}
    values = ", ".join(f"'{value}'" for value in row.values())
    text = "CREATE TABLE IF NOT EXISTS llama_bench (\n" + " TEXT,\n".join(row) + " TEXT\n);\n"
    text += f"INSERT INTO llama_bench ({', '.join(row)}) VALUES ({values});\n" * 2
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(text)
        dump = "\n".join(database.iterdump())
    assert rates(read(text)) == rates(read(dump)) == [RATES[1]] * 2
    cut = read(text[:-12])
    assert (rates(cut), len(cut.left_out)) == ([RATES[1]], 1)


def test_batched_bench_gives_rates_over_all_sequences():
    [cell] = read(
        "| PP | TG | B | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s | T s | S t/s |\n"
        "| 100 | 50 | 4 | 600 | 0.500 | 800.00 | 2.000 | 100.00 | 2.500 | 240.00 |\n"
    ).cells
    assert (cell.params.workload, cell.params.batch_size) == ("batch", 4)
    means = {name: metric.mean for name, metric in cell.metrics.items()}
    assert means == {"prefill_tok_s": 800, "decode_tok_s": 100}


def test_sweep_bench_gives_both_phases_at_their_depth():
    result = read(
        "| PP | TG | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s |\n"
        "| 100 | 50 | 300 | 0.500 | 200.00 | 2.000 | 25.00 |\n"
    )
    tests = [(cell.params.workload, cell.params.depth) for cell in result.cells]
    assert (tests, rates(result)) == (
        [("prefill", 300), ("decode", 300)],
        [(200, None), (25, None)],
    )


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("<table><tr><td>tg32</td></tr></table>", "HTML"),
        ("=== Serving Benchmark Result ===\nMean TTFT (ms): 5", "vLLM's or SGLang's"),
        ("eval rate: 70.25 tokens/s", "Ollama"),
        ("llama_perf_context_print: eval time = 10.00 ms / 5 runs", "llama-cli"),
        (FORMATS["json"](read(lines(ROW))), "benchlock's own"),
    ],
    ids=range(5),
)
def test_a_format_that_is_not_read_is_refused_by_its_name(text, name):
    with pytest.raises(BadInputError, match=name):
        read(text)


def test_a_workbook_is_refused_by_its_name():
    with zipfile.ZipFile("in.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/worksheets/sheet1.xml", TABLE)
    with pytest.raises(BadInputError, match="a workbook"):
        import_file(Path("in.xlsx"), Path("out"), None)


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ("rows", TABLE),
        ("rows", "n_gen,avg_ts,model_type\n" + "32,70.25,m\n" * 3),
        ("samples", lines(ROW | {"samples_ns": [455_516_014] * 3})),
        ("values", lines(ROW)),
        ("lines", TABLE),
    ],
)
def test_a_file_past_a_limit_is_refused_with_the_limit(limit, text, monkeypatch):
    monkeypatch.setattr(limits, f"IMPORT_{limit.upper()}", 2)
    with pytest.raises(BadInputError, match=f"past the limit of 2 {limit}"):
        read(text)


@pytest.mark.parametrize("row", [ROWS[0], "| 1 " * 7 + "| 0.5 |", '"0.5",' * 20, lines(ROW)])
def test_too_many_rows_are_refused_before_any_is_read(row):
    with pytest.raises(BadInputError, match="past the limit of 10,000 rows"):
        ParsedFile("in").check_size(f"{row}\n" * 10_001)
    ParsedFile("in").check_size(f"{HEAD}{row}\n" * 10_000)


def test_a_wrappers_log_is_not_stored_again_with_each_row():
    result = read(json.dumps({"log": "x" * 100_000, "results": [ROW] * 3}))
    assert len(FORMATS["json"](result)) < 20_000
