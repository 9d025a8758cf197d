"""When the launches beyond a plan's schedule run, and how long they may take."""

import itertools
import statistics
from collections.abc import Sequence

from benchlock.records.samples import Entry

# A pause is at most so many times as long as a round, or a short run would mostly wait.
MOST_PAUSE = 2
# The rounds that a pause leaves time for.
SPARED_ROUNDS = 12


def pause_s(round_s: float, left_s: float, rounds_left: int) -> float:
    """Spreads the rounds over the budget, so that they meet more of the machine's drift."""
    each_s = left_s / max(1, min(rounds_left, SPARED_ROUNDS))
    return max(0, min(MOST_PAUSE * round_s, each_s - round_s))


def launch_s(entries: Sequence[Entry]) -> float:
    """From one's start to the next's. The median leaves out a wait for --resume."""
    starts = sorted(entry.started_at for entry in entries)
    gaps = [(later - earlier).total_seconds() for earlier, later in itertools.pairwise(starts)]
    return statistics.median_low(gaps) if gaps else 0
