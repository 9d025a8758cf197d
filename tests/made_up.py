"""Run folders of cards that the tests do not have. Every figure in them is invented."""

import json
import random
import uuid

from benchlock.analysis.judge import judge
from benchlock.base.files import write_atomically
from benchlock.base.units import SECOND
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.records.folder import RunFolder
from benchlock.records.plan import Plan, PlannedCell
from benchlock.records.samples import Sample
from support import decodes, make_entry, make_params, make_plan, make_trace


def _served(params, launch, rate):
    gap = round(SECOND * params.concurrency**0.4 / rate)
    first = round(0.1 * SECOND * params.concurrency)
    times = {
        "first_token_ns": first,
        "last_token_ns": first + 127 * gap,
        "end_ns": first + 127 * gap,
    }
    counts = {"prompt_tokens": 512, "output_tokens": 128, "chunks": 128, "cached_tokens": 0}
    return [
        Sample(launch=launch, repeat=0, warmup=False, start_ns=0, **times, **counts)
    ] * params.concurrency


def _entry(cell, launch, rate, fault):
    params = cell.params
    rate *= random.Random(f"{cell.id}{launch}").uniform(0.99, 1.01)
    rate *= (params.batch_size or 1) ** 0.7 / (1 + (params.depth or 0) / 8000)
    tokens = 128 * (params.batch_size or 1)
    samples = decodes(*[tokens / rate] * 3, launch=launch, tokens=tokens)
    if params.workload == "serve":
        samples = _served(params, launch, rate)

    def reading(at):
        heat = {
            "temperature_c": 60 + 8 * launch + at,
            "throttle": ["thermal"] if launch == 2 else [],
        }
        return {"power_w": 240 + 3 * at, "clock_mhz": 1800 - 150 * launch, **heat}

    trace = make_trace(samples[-1].end_ns // SECOND + 1, reading)
    entry = make_entry(samples, launch=launch, traces=[trace], error=fault)
    return entry.model_copy(update={"cell": cell.id})


def write_run(folder, cells, *, card="Made-up card", rate=60, name="made-up", sha256="1", **more):
    """A cell is its parameters, with `speed` as a factor and `fault` as its launches' error."""
    planned, journal = [], []
    for number, cell in enumerate(map(dict, cells)):
        own = rate * cell.pop("speed", 1), cell.pop("fault", None)
        planned.append(PlannedCell(id=f"c{number}", params=make_params(launches=3, **cell)))
        journal.append([_entry(planned[-1], launch, *own) for launch in range(3)])
    rounds = [each[:: -1 if n % 2 else 1] for n, each in enumerate(zip(*journal, strict=True))]
    journal = [entry for each in rounds for entry in each]
    data = make_plan(planned[0].params, hardware={"title": card}).model_dump()
    data["models"][planned[0].params.model]["sha256"] = sha256 * 64
    data["environment"]["stack"]["id"] = BuildInputs().id
    build = {"kind": "llama.cpp", "version": "abc", "pinned": True, "binaries": {}}
    data["environment"]["engines"] = {cell.params.engine: build for cell in planned}
    own = {"cells": planned, "manifest": {"name": name}, "run_id": str(uuid.uuid4())}
    plan, files = Plan.model_validate(data | own | more), RunFolder(folder)
    write_atomically(files.plan_file, plan.model_dump_json())
    for number, entry in enumerate(journal):
        write_atomically(
            folder / f"journal/{number:06}.json", entry.model_dump_json(exclude_none=True)
        )
    result = judge(plan, journal)
    write_atomically(files.result_file, json.dumps(result.model_dump(mode="json")))
    return result


EVERYTHING = [
    *(
        {"depth": depth, "flash_attention": "auto", "engine": name, "speed": speed}
        for name, speed in (("llama", 1), ("other", 0.9))
        for depth in (0, 2048, 4096)
    ),
    *({"workload": "batch", "batch_size": size, "engine": "llama"} for size in (1, 4, 16)),
    *({"workload": "serve", "concurrency": n, "engine": "llama"} for n in (1, 2, 4, 8)),
    {"output_tokens": 64, "engine": "llama", "speed": 20},
]
