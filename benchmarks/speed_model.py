"""Test the speed model on cards that it was not fitted on.

Usage: speed_model.py ROWS.csv [--write]

Each card of the rows is held out in turn: the factors are fitted without any of its figures, and
its ranges are calibrated on the other cards' held-out errors. With --write, the fit on all cards
replaces the product's fitted.toml.
"""

import argparse
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import tomli_w

import speed_fit
import speed_rows
from benchlock.speed import expectation
from benchlock.speed.expectation import (
    HEALTHY_SHARE,
    SMALL_BYTES,
    Fitted,
    Observation,
    Range,
    groups,
    pairing,
)
from benchlock.speed.model import Phase
from speed_fit import Error
from speed_rows import Row

# The cards that only the scoreboards have are held out in this many sets.
SCOREBOARD_FOLDS = 5
# A machine's one earlier run is of the model that is nearest in size to the manifest standard's.
EARLIER_BYTES = 3.8e9
# A card and backend with this many recent figures of prefill gets a range from such figures.
MANY_ROWS = 20
HEADER = """\
# benchmarks/speed_model.py writes this file. It holds the logarithms of the speed model's factors,
# and the ranges that its errors on held-out cards gave.
#
# They were fitted on other people's llama-bench figures, which benchlock cannot verify. The credit
# is theirs. Spare Cores' data is under CC BY-SA 4.0, and docs/speed.md names the other licences.
"""


@dataclass(frozen=True)
class Trial:
    """A held-out row, with earlier tests on its machine where the rows have any."""

    row: Row
    of_other_model: Sequence[Observation]
    of_this_model: Sequence[Observation]


def unlikeness(row: Row) -> tuple[float, ...]:
    """Rank a row by how unlike it is to a first run: the manifest standard's pp512 and tg128."""
    case = row.case
    usual_tokens = 512 if case.phase == "prefill" else 128
    size = abs(math.log(case.shape.tensor_bytes / EARLIER_BYTES))
    return size, case.depth, abs(case.tokens - usual_tokens), -case.flash_attention, case.ubatch


def trials(rows: Sequence[Row]) -> Iterator[Trial]:
    machines = defaultdict(list)
    for row in sorted(rows, key=unlikeness):
        case = row.case
        is_small = case.device and case.shape.tensor_bytes < SMALL_BYTES
        machines[row.machine, case.phase, case.is_partial, is_small].append(row)
    for same in machines.values():
        firsts = {row.model: row for row in reversed(same)}
        for row in same:
            other = [] if same[0].model == row.model else [same[0]]
            this = [] if firsts[row.model] is row else [firsts[row.model]]
            yield Trial(row, *([Observation(r.case, r.tok_s) for r in rs] for rs in (other, this)))


def is_on_gpu(row: Row) -> bool:
    return row.case.cpu_layers < 1


def held_out_errors(trial: Trial, fit: Fitted) -> Iterator[Error]:
    case = trial.row.case
    ratio = trial.row.tok_s / expectation.typical_speed(case, fit)
    if is_on_gpu(trial.row):
        yield Error(groups(case, "other cards' figures"), trial.row.card, ratio)
    for earlier in (trial.of_other_model, trial.of_this_model):
        narrowed = expectation.machine_factor(case, earlier, fit)
        if narrowed and (is_on_gpu(trial.row) or not case.device):
            yield Error(groups(case, narrowed[1]), trial.row.card, ratio / narrowed[0])


def expected(row: Row, earlier: Sequence[Observation], fit: Fitted) -> Range | None:
    # The product takes a test with no layer on the GPU for a CPU's, which has no published range.
    return expectation.expect(row.case, earlier, fit) if is_on_gpu(row) else None


Outcomes = Sequence[tuple[Row, Range | None]]


def report(title: str, outcomes: Outcomes, keep: Callable[[Row], object], target: str = "") -> None:
    kept = [(row, range_) for row, range_ in outcomes if keep(row)]
    errors = [abs(range_.typical / row.tok_s - 1) for row, range_ in kept if range_]
    normal = sum(bool(r and r.verdict(row.tok_s) == "normal") for row, r in kept) / len(kept)
    slow = sum(bool(r and r.verdict(row.tok_s / 2) == "slow") for row, r in kept) / len(kept)
    middle, p90 = np.quantile(errors or [math.nan], [0.5, 0.9])
    figures = f"{len(kept):5} {len(kept) - len(errors):7} {middle:7.2%} {p90:7.2%}"
    print(f"{title:38}{figures} {normal:7.1%} {slow:7.1%}  {target}".rstrip())


def is_dense_decode(row: Row) -> bool:
    return row.case.phase == "decode" and not row.case.shape.expert_bytes


def report_all(alone: Outcomes, narrowed: Outcomes) -> None:
    """Print the figures for one card and files over 1 GB."""
    with_cpu = [(row, range_) for row, range_ in alone if not row.is_scoreboard]
    rows = [(row, range_) for row, range_ in with_cpu if is_on_gpu(row)]
    print(f"{'':38} rows unknown  median     p90  normal  halved  target")
    report("all rows", rows, bool, "90% normal")
    report("decode", rows, lambda row: row.case.phase == "decode", "90% slow when halved")
    report("dense decode", rows, is_dense_decode, "median 8%, p90 25%")
    report("prefill", rows, lambda row: row.case.phase == "prefill", "median 20%")
    report("mixtures of experts", rows, lambda row: row.case.shape.expert_bytes, "median 20%")
    report("dense decode after one run", narrowed, is_dense_decode, "median 6%")
    report("all rows after one run", narrowed, bool)
    report("all rows, with those on a CPU alone", with_cpu, bool)
    for phase in get_args(Phase):
        of_phase = [(row, range_) for row, range_ in rows if row.case.phase == phase]
        report(f"{phase}, experts", of_phase, lambda row: row.case.shape.expert_bytes)
        report(f"{phase}, at depth", of_phase, lambda row: row.case.depth)
        report(f"{phase}, partial offload", of_phase, lambda row: row.case.is_partial)
        of_phase = [(row, range_) for row, range_ in alone if row.case.phase == phase]
        report(f"{phase}, scoreboards", of_phase, lambda row: row.is_scoreboard)
    for card in sorted({row.card for row, _ in rows}):
        of_card = [(row, range_) for row, range_ in rows if row.card == card]
        report(f"{card}, decode", of_card, lambda row: row.case.phase == "decode")
        report(f"{card}, prefill", of_card, lambda row: row.case.phase == "prefill")


def write(fit: Fitted, rows: Sequence[Row], errors: Sequence[Error]) -> None:
    """Write the fit on all cards, with narrower prefill ranges for its best measured ones."""
    recent = [row for row in rows if row.case.phase == "prefill" and is_on_gpu(row)]
    counts = Counter(pairing(row.case) for row in recent)
    measured = sorted(name for name, count in counts.items() if name and count >= MANY_ROWS)
    recent = [row for row in recent if pairing(row.case) in measured]
    # These sources repeat each test on many drivers, and a driver far behind the best is at fault.
    best = {row.test: row.tok_s for row in sorted(recent, key=lambda row: row.tok_s)}
    residuals = [
        Error(
            groups(row.case, "this card's figures"),
            row.card,
            row.tok_s / expectation.typical_speed(row.case, fit),
        )
        for row in recent
        if row.tok_s >= HEALTHY_SHARE * best[row.test]
    ]
    spreads = speed_fit.spreads([*errors, *residuals])
    fit = fit.model_copy(update={"spreads": spreads, "measured": measured})
    sources = Counter(row.source for row in rows).most_common()
    credit = "".join(f"# {count:6} figures of {source}\n" for source, count in sources)
    text = f"{HEADER}#\n{credit}\n{tomli_w.dumps(fit.model_dump())}"
    expectation.FITTED.write_text(text, encoding="utf-8")


def folds_of(rows: Sequence[Row]) -> list[list[str]]:
    cards = sorted({row.card for row in rows if not row.is_scoreboard})
    others = sorted({row.card for row in rows} - set(cards))
    sets = (others[start::SCOREBOARD_FOLDS] for start in range(SCOREBOARD_FOLDS))
    return [*([card] for card in cards), *sets]


def cross_validate(rows: Sequence[Row], fitted: Callable[[Sequence[str]], Fitted]) -> list[Error]:
    """Print how the model does on each held-out card, and return its errors there."""
    folds = [
        (cards, fitted(cards), list(trials([row for row in rows if row.card in cards])))
        for cards in folds_of(rows)
    ]
    errors = [e for _, fit, tried in folds for trial in tried for e in held_out_errors(trial, fit)]
    alone = []
    narrowed = []
    for cards, fit, tried in folds:
        spreads = speed_fit.spreads(error for error in errors if error.card not in cards)
        calibrated = fit.model_copy(update={"spreads": spreads})
        for trial in tried:
            row = trial.row
            if row.gpus == 1 and row.case.shape.tensor_bytes > SMALL_BYTES:
                alone.append((row, expected(row, (), calibrated)))
                if trial.of_other_model and is_on_gpu(row):
                    narrowed.append((row, expected(row, trial.of_other_model, calibrated)))
    report_all(alone, narrowed)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    rows = [*speed_rows.published(arguments.rows), *speed_rows.scoreboards()]
    problems = [speed_fit.Problem(phase, rows) for phase in get_args(Phase)]

    def fitted(held_out: Sequence[str]) -> Fitted:
        factors = {problem.phase: problem.fit(held_out) for problem in problems}
        return Fitted(factors=factors, spreads={}, measured=[])

    errors = cross_validate(rows, fitted)
    if arguments.write:
        write(fitted([]), rows, errors)


if __name__ == "__main__":
    main()
