"""One CSV of many runs, its rows by request, and the submissions to other sites."""

import csv
import io
import json
import statistics
from pathlib import Path

import pytest

import benchlock
from benchlock.base.errors import BadInputError
from benchlock.bundle.results import opened
from benchlock.report import formats, submissions
from made_up import write_run
from support import ROOT

STORED = ROOT / "tests/stored"
# These are the required keys of llmfit's schema.json, which allows few others.
LLMFIT_HARDWARE = {"hwClass", "gpuCount", "unifiedMemory", "cpu", "cpuCores", "ramGb", "os"}
LLMFIT_RESULT = {"model", "provider", "numRuns", "avgTps", "minTps", "maxTps", "avgTotalMs"}


def rows_of(runs, form):
    return list(csv.DictReader(io.StringIO(formats.of_runs(runs, form))))


def test_one_csv_holds_runs_and_studies_and_says_which_is_which():
    result = write_run(Path("a"), [{}], label="=before")
    study = opened(STORED / "studies/capacity.tar.gz")
    rows = rows_of([result, study], "csv")
    first = [rows[0][key] for key in ("run", "label", "engine_version", "study")]
    assert first == [result.run_id, "'=before", "abc", ""]
    assert {row["round"] for row in rows} == {"", *study.study.rounds}
    answer = {row["metric"]: float(row["mean"]) for row in rows if row["cell"] == "answer"}
    assert answer["broke_at"] == study.study.answer.broke_at
    assert all("=before" in formats.of_runs([result], form) for form in ("table", "md"))


def test_the_rows_of_requests_give_the_tests_own_mean():
    result = benchlock.load(STORED / "served.tar.gz")
    cell = result.cells[0]
    rows = [row for row in rows_of([result], "requests") if row["cell"] == cell.id]
    assert len(rows) == len(cell.samples)
    measured = [float(row["ttft_ms"]) for row in rows if row["warmup"] == "False"]
    assert statistics.fmean(measured) == pytest.approx(cell.metrics["ttft_ms"].mean)


def test_localmaxxing_gets_measured_values_and_no_guessed_repository():
    result = benchlock.load(STORED / "nvml.tar.gz")
    with pytest.raises(BadInputError, match="--hf-id"):
        submissions.localmaxxing(result)
    data = json.loads(submissions.localmaxxing(result, hf_id="owner/name"))
    prefill, decode = result.cells
    assert data["tokSOut"] == round(decode.metrics["decode_tok_s"].mean, 2)
    assert data["tokSPrefill"] == round(prefill.metrics["prefill_tok_s"].mean, 2)
    assert (data["engineName"], data["quantization"]) == ("llama.cpp", "Q4_0")
    assert (data["hardware"]["hwClass"], data["hardware"]["gpuCount"]) == ("DISCRETE_GPU", 1)
    assert not {"ttftMs", "modelRevision"} & data.keys()
    with pytest.raises(BadInputError, match="Test 1 is not one"):
        submissions.localmaxxing(result, 1, "owner/name")


def test_llmfit_gets_the_keys_of_its_schema_and_only_plain_decoding():
    data = json.loads(submissions.llmfit(benchlock.load(STORED / "served.tar.gz")))
    assert data["hardware"].keys() == LLMFIT_HARDWARE | {"hardwareName", "vramGb"}
    assert data["hardware"]["hwClass"] == "CPU_ONLY"
    for row in data["results"]:
        assert row.keys() == LLMFIT_RESULT | {"avgOutputTokens", "avgTtftMs"}
        assert 0 < row["minTps"] <= row["avgTps"] <= row["maxTps"]
    with pytest.raises(BadInputError, match="depth 0"):
        submissions.llmfit(write_run(Path("deep"), [{"depth": 4096}]))
