"""Speculation's ratio and its traps, on invented launches."""

import pytest

from benchlock.analysis.judge import judge
from benchlock.base.units import SECOND
from benchlock.manifest.params import Params
from benchlock.measure.tasks import loops
from benchlock.records.cell_key import schedule
from benchlock.records.plan import PlannedCell
from benchlock.records.samples import Sample
from support import details, make_entry, make_params, make_plan

TASK = {"prompt": "tasks", "task": "edit", "prompt_tokens": None, "ignore_eos": False}


def answer(tokens, rate, repeat=0, **more):
    took = round(tokens / rate * SECOND)
    counts = {"prompt_tokens": 50, "cached_tokens": 0, "output_tokens": tokens + 1}
    times = {"first_token_ns": SECOND // 10, "last_token_ns": SECOND // 10 + took}
    times |= {"start_ns": 0, "end_ns": SECOND // 10 + took, "decode_ns": took}
    fields = {"decode_tokens": tokens, "chunks": tokens + 1, "answer": "a"} | more
    return Sample(launch=0, repeat=repeat, warmup=False, **counts, **times, **fields)


def drafted(tokens=100, rate=80, accepted=60, **more):
    return answer(tokens, rate, drafted_tokens=80, accepted_tokens=accepted, **more)


def run_of(plain, fast, way="ngram", evidence=None):
    """Each side is a list of launches, and each launch a list of samples."""
    both = {
        name: make_params("generate", speculation=name, launches=len(plain), **TASK)
        for name in ("none", way)
    }
    cells = [PlannedCell(id=name, params=params) for name, params in both.items()]
    journal = [
        make_entry(samples, launch=launch, evidence=evidence).model_copy(update={"cell": name})
        for name, launches in zip(both, (plain, fast), strict=True)
        for launch, samples in enumerate(launches)
    ]
    return judge(make_plan(both[way]).model_copy(update={"cells": cells}), journal).cells


def test_the_ratio_is_paired_so_that_the_machines_drift_cancels():
    speeds = (20, 30, 45)
    plain, fast = run_of(
        [[answer(100, speed)] for speed in speeds],
        [
            [drafted(rate=speed * gain)]
            for speed, gain in zip(speeds, (1.49, 1.5, 1.51), strict=True)
        ],
    )
    ratio = fast.plain.ratios["decode_tok_s"]
    assert 1.47 < ratio.ci95[0] < 1.5 < ratio.ci95[1] < 1.53
    assert (fast.plain.cell, fast.plain.differs, plain.plain) == ("none", [], None)
    assert fast.metrics["draft_acceptance_percent"].mean == 75
    assert "mbu" in plain.metrics
    assert "speculation" in fast.unknown["mbu"]


def test_a_short_fast_answer_counts_by_its_time():
    _, fast = run_of([[answer(90, 10), answer(10, 10)]], [[drafted(90, 10), drafted(10, 100)]])
    assert fast.metrics["decode_tok_s"].mean == pytest.approx(100 / 9.1)


def test_a_text_that_is_not_the_plain_runs_is_said():
    _, fast = run_of([[answer(99, 10)] * 2], [[drafted(), drafted(answer="b")]])
    assert fast.plain.differs == ["the greedy text is not the plain run's in 1 of 2 tasks"]


@pytest.mark.parametrize(
    ("samples", "how", "check"),
    [
        ([drafted(accepted=5), drafted(accepted=79, repeat=1)], {}, "learnt_prompt"),
        ([drafted(), drafted(looped=True)], {}, "looping"),
        ([drafted()], {"evidence": {"command": ["x", "--spec-synth-len", "3"]}}, "real_drafts"),
        ([drafted()], {"evidence": {"env": {"LLAMA_ARG_SPEC_SYNTH_LEN": "3"}}}, "real_drafts"),
        ([answer(100, 40)], {"way": "draft"}, "real_drafts"),
    ],
)
def test_a_trap_costs_the_cell_its_figure_and_its_ratio(samples, how, check):
    _, fast = run_of([[answer(100, 40)]], [samples], **how)
    assert details(fast)[check].startswith("fail")
    assert (fast.status, fast.plain) == ("invalid", None)


def test_equal_repeats_and_an_undrafted_loop_are_no_trap():
    plain, fast = run_of([[answer(100, 40, looped=True)]], [[drafted(), drafted(repeat=1)]])
    assert (plain.status, fast.status) == ("ok", "ok")
    assert details(plain)["looping"].startswith("warn")


@pytest.mark.parametrize(
    ("text", "is_loop"),
    [
        ("It began well. " + "The ship left the harbour at dawn, and was not seen. " * 3, True),
        ("".join(f"{n}. Water the plants every day.\n" for n in range(7, 14)) + "14. Wat", True),
        ("!" * 100, True),
        ("".join(f'{{"id": {n}, "square": {n * n}}},\n' for n in range(30)), False),
        ("Row, row, row your boat, gently down the stream. " * 2, False),
        ("", False),
    ],
)
def test_a_loop_is_told_from_text_that_is_only_regular(text, is_loop):
    assert loops(text) == is_loop


def test_the_ways_of_one_task_run_together_and_take_turns():
    cells = [
        PlannedCell(id=f"{task}-{way}", params=Params(**vars(params) | {"task": task}))
        for way in ("none", "ngram")
        for task in "ab"
        for params in [make_params("generate", speculation=way, launches=2, **TASK)]
    ]
    order = " ".join(step.cell for step in schedule(cells, {"m": "m"}, set()))
    assert order == "a-none a-ngram b-none b-ngram a-ngram a-none b-ngram b-none"


def test_two_rounds_give_a_ratio_but_no_interval_as_in_an_ab():
    _, fast = run_of([[answer(100, 20)], [answer(100, 40)]], [[drafted(rate=40)], [drafted()]])
    ratio = fast.plain.ratios["decode_tok_s"]
    assert (ratio.ratio, ratio.ci95) == (pytest.approx(2), None)
