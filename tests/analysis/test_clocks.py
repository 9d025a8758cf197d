"""Ratios between engines whose own clocks mislead, and between Ollama's GPU libraries."""

import pytest

from benchlock.analysis.compare import matching
from benchlock.analysis.judge import judge
from benchlock.base.units import MILLISECOND as MS
from benchlock.recipes.stack import EngineBuild
from benchlock.records.comparison import AbPlan, Original, Pairing, Provenance, StoredSide
from benchlock.records.plan import PlannedCell
from benchlock.records.samples import Sample
from benchlock.report.formats import FORMATS
from benchlock.report.html import report
from support import details, make_entry, make_params, make_plan

LAUNCHES = 4
# Ollama truly takes 1.25 times as long, and by its own clock half as long.
LLAMA = {"kind": "llama.cpp", "step_ms": 8, "told": 1}
OLLAMA = {"kind": "ollama", "step_ms": 10, "told": 0.4}


def _request(launch, engine):
    step = engine["step_ms"] * MS * (1 + launch / 1000)
    first, last = round(20 * step), round(147 * step)
    return Sample(
        launch=launch,
        repeat=0,
        warmup=False,
        start_ns=0,
        first_token_ns=first,
        last_token_ns=last,
        end_ns=last,
        prompt_tokens=512,
        cached_tokens=engine.get("cached", 0),
        fixed_tokens=40,
        prefill_ns=round(first * engine["told"]),
        output_tokens=128,
        decode_tokens=127,
        decode_ns=round((last - first) * engine["told"]),
        chunks=engine.get("chunks", 128),
    )


def made(*, plan=None, **engines):
    """A run with a cell for each engine, against the one named `base`."""
    params = {n: make_params("generate", engine=n, chat=True, launches=LAUNCHES) for n in engines}
    blank = make_plan(next(iter(params.values())))
    for name, each in engines.items():
        blank.environment.engines[name] = EngineBuild(
            kind=each["kind"], version=each.get("version"), pinned=True, binaries={}
        )
    cells = [PlannedCell(id=n, params=each, baseline="base") for n, each in params.items()]
    journal = [
        make_entry(
            [_request(launch, each)], launch=launch, evidence={"gpu_library": each.get("library")}
        ).model_copy(update={"cell": name})
        for launch in range(LAUNCHES)
        for name, each in list(engines.items())[:: -1 if launch % 2 else 1]
    ]
    return judge(blank.model_copy(update={"cells": cells} | (plan or {})), journal)


def ab_plan(base, head):
    sides = {name: StoredSide(name=name) for name in ("base", "head")}
    both = AbPlan(sides=sides, pairings=[Pairing(base="base", head="head")], margin_percent=1)
    return made(base=base, head=head, plan={"ab_plan": both})


def factors(compared):
    return {name: round(each.ratio, 6) for name, each in compared.ratios.items()}


def test_a_baseline_and_compare_give_the_true_ratio_and_name_the_clock():
    result = made(base=LLAMA, head=OLLAMA)
    [match] = matching.compare(made(base=LLAMA), made(head=OLLAMA)).cells
    for each in (result.cells[1].baseline, match):
        assert factors(each) == {"decode_tok_s": 0.8, "prefill_tok_s": 0.8, "output_tok_s": 0.8}
        assert "decode and prefill compared by when the tokens arrived" in each.differs
    assert (match.base_mean, match.head_mean) == pytest.approx((125, 100), rel=0.01)
    assert "compared by when the tokens arrived" in FORMATS["md"](result)


def test_a_chart_ranks_unlike_engines_by_their_true_speeds():
    chart = report.sections([report.Shown("r", made(base=LLAMA, head=OLLAMA))])["At a glance"][0]
    assert chart.svg.index(">125 ±") < chart.svg.index(">99.9 ±")


def test_an_ab_of_unlike_engines_finds_the_truly_slower():
    result = ab_plan(LLAMA, OLLAMA)
    [change] = result.ab.cells
    assert (change.verdict, change.metric) == ("slower", "client_decode_tok_s")
    assert change.change_percent == pytest.approx(-20, abs=0.01)
    assert "client" in FORMATS["md"](result)


@pytest.mark.parametrize(("version", "factor"), [("0.24.0", 0.4), ("0.6.0", 1)])
def test_only_one_version_of_ollama_is_compared_by_its_own_clock(version, factor):
    head = OLLAMA | {"version": version, "told": 1}
    against = made(base=OLLAMA | {"version": "0.24.0"}, head=head).cells[1].baseline
    assert factors(against)["decode_tok_s"] == factor


def test_where_the_client_cannot_time_the_tokens_the_whole_rate_stands_in():
    against = made(base=LLAMA, head=OLLAMA | {"chunks": 100}).cells[1].baseline
    assert factors(against) == {"output_tok_s": 0.8}
    assert "could not time it" in against.differs[-1]


def test_a_template_that_only_one_engine_keeps_cached_is_named():
    head = OLLAMA | {"cached": 40}
    [match] = matching.compare(made(base=LLAMA), made(head=head)).cells
    for each in (made(base=LLAMA, head=head).cells[1].baseline, match):
        assert "472 prompt tokens computed against 512" in each.differs


def test_a_reproduction_on_another_version_is_not_misled():
    first = made(base=OLLAMA | {"version": "0.24.0"})
    kept = {name: first.cells[0].metrics[name] for name in ("decode_tok_s", "output_tok_s")}
    original = Original(
        provenance=Provenance(run_id="run", bundle_sha256="0" * 64, fingerprint=None),
        tolerance_percent=5,
        environment=first.environment,
        throttled=False,
        metrics={"base": kept},
    )
    again = made(base=OLLAMA | {"version": "0.6.0", "told": 1}, plan={"original": original})
    [change] = again.comparison.cells
    assert (change.verdict, change.metric) == ("reproduced", "output_tok_s")


@pytest.mark.parametrize("library", ["cuda_v13", "cuda_v12", None])
def test_comparisons_name_a_gpu_library_that_differs(library):
    base, head = OLLAMA | {"library": "cuda_v12"}, OLLAMA | {"library": library}
    words = ["GPU library cuda_v13 against cuda_v12"] if library == "cuda_v13" else []
    assert made(base=base, head=head).cells[1].baseline.differs == words
    assert matching.compare(made(base=base), made(head=head)).cells[0].differs == words
    assert ("cuda_v13 against cuda_v12" in str(details(ab_plan(base, head).cells[1]))) == bool(
        words
    )
