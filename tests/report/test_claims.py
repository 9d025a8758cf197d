"""No format states as a fact what another calls unknown."""

import csv
from pathlib import Path

import pytest

import benchlock
from benchlock.analysis.compare import matching
from benchlock.analysis.judge import judge
from benchlock.bundle.importers import reader
from benchlock.bundle.importers.result import result_of
from benchlock.recipes.stack import EngineBuild
from benchlock.records.result import Check
from benchlock.report import fleet
from benchlock.report.changes import comparison_sheet
from benchlock.report.formats import FORMATS
from benchlock.report.html import report, site
from benchlock.report.sheet import check_text, sheet_of
from made_up import write_run
from support import ROOT, decodes, make_entry, make_params, make_plan

UNSET = ["gpu_layers", "ubatch", "cache_type_k", "cache_type_v", "flash_attention"]


def measured(kind, outside=None, evidence=None, **params):
    plan = make_plan(make_params(**params))
    result = judge(plan, [make_entry(decodes(2, 2), evidence=evidence)])
    build = EngineBuild(kind=kind, version=None, pinned=False, binaries={}, outside=outside)
    environment = result.environment.model_copy(update={"engines": {"e": build}})
    return result.model_copy(update={"environment": environment})


def columns(result, *names):
    row = next(csv.DictReader(FORMATS["csv"](result).splitlines()))
    return [row[name] for name in names]


def test_csv_states_the_settings_that_an_engine_was_given():
    found = columns(measured("llama.cpp"), *UNSET, "format", "hardware", "origin")
    assert found == ["all", "512", "f16", "f16", "auto", "gguf", "card", "measured"]


@pytest.mark.parametrize("evidence", [{"unset": [*UNSET, "context"]}, None])
def test_csv_states_nothing_of_an_external_server_that_it_did_not_say(evidence):
    result = measured("openai", "remote", evidence, device="server", context=512)
    assert set(columns(result, *UNSET, "context", "format", "hardware")) == {""}


def test_csv_has_the_context_that_a_server_reported_and_the_options_that_it_took():
    result = measured("ollama", "loopback", {"context": 4096}, context=512)
    assert columns(result, "context", "ubatch", "cache_type_k") == ["4096", "512", ""]
    assert "the server's context is 4096, not 512" in columns(result, "caveats")[0]


def test_csv_invents_no_protocol_for_an_imported_row():
    result = result_of(reader.read('{"n_gen": 8, "avg_ts": 2.5}', "in"), "in", None)
    assert set(columns(result, "launches", "warmup", "repeats", "timeout_s", "device")) == {""}
    assert columns(result, "origin", "mean") == ["imported", "2.5"]


def test_the_scoreboard_and_the_site_state_no_setting_that_did_not_arrive():
    result = measured("command", evidence={"unset": UNSET}, ubatch=64, gpu_layers=7)
    text = FORMATS["scoreboard"](result)
    assert "| ngl |" not in text
    assert "n_ubatch" not in text
    assert f"Not from llama.cpp: e. Unknown: {', '.join(sorted(UNSET))}." in text
    [row] = site.rows_of(result)
    assert row.setup == "not benchlock's build, cpu, its own settings, one launch"


def test_the_scoreboard_names_the_checks_that_warn():
    result = measured("llama.cpp", evidence={"instrumented": ["asserts"]})
    assert "release_build" in FORMATS["scoreboard"](result).partition("Checks that warn:")[2]


def test_a_comparison_calls_such_a_setting_unknown():
    own, other = measured("llama.cpp", ubatch=64), measured("command", evidence={"unset": UNSET})
    differs = matching.compare(own, other).cells[0].differs
    assert differs[:2] == ["command against llama.cpp", "ubatch unknown against 64"]


def test_the_page_does_not_give_the_clients_card_as_the_servers():
    page = report.render([report.Shown("r", measured("openai", "remote", device="server"))], {})
    assert (">Card<" in page, ">Client&#39;s card<" in page) == (False, True)


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama"])
def test_the_version_that_an_engine_reported_is_shown_everywhere(kind):
    old, new = (measured(kind, evidence={"version": version}) for version in ("0.23.1", "0.24.0"))
    shown = [report.Shown("new", new)]
    drawn = report.sections(shown)
    texts = [FORMATS[form](new) for form in ("table", "md", "csv", "scoreboard")]
    texts += [report.render(shown, {}), drawn["At a glance"][0].svg, next(site.rows_of(new)).setup]
    texts += fleet.sheet_of({"host": new}, {}, []).heading
    assert all("0.24.0" in text for text in texts)
    comparison = matching.compare(old, new)
    assert [(row.base, row.head) for row in comparison.differences] == [("0.23.1", "0.24.0")]
    assert "0.24.0" in comparison_sheet(old, new, comparison).heading[1]


def test_a_build_without_vector_instructions_gets_its_fix():
    check = Check(name="vector_instructions", outcome="warn", detail="the build lacks AVX2")
    assert "-DGGML_NATIVE=ON" in check_text(check)


def test_a_page_of_a_folder_does_not_call_the_run_unsigned():
    assert "not signed" not in report.render([report.Shown("r", measured("llama.cpp"))], {})


def test_a_chart_ranks_only_one_test():
    tests = [{"output_tokens": size, "engine": name} for size in (8, 128) for name in "ab"]
    charts = report.sections([report.Shown("r", write_run(Path("r"), tests))])["At a glance"]
    assert [("tg8" in c.svg, "tg128" in c.svg) for c in charts] == [(True, False), (False, True)]


@pytest.mark.parametrize("name", ["ab", "reproduction"])
def test_a_change_is_the_one_between_the_columns_beside_it(name):
    sheet = sheet_of(benchlock.load(ROOT / f"tests/stored/{name}.tar.gz"))
    rows = [row[-5:-2] for table in sheet.tables if "change" in table.head for row in table.rows]
    assert len(rows) > 1
    for base, head, change in rows:
        assert 100 * (float(head) / float(base) - 1) == pytest.approx(float(change[:-1]), abs=0.1)
