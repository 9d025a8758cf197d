"""The rules by which every study waits for a passing fault to end, and gives up."""

from collections.abc import Sequence

from benchlock.records.study import Round, Study

# A run waits as long for an external server to restart.
PATIENCE_S = 120
FEWEST_ATTEMPTS = 3
LONGEST_PAUSE_S = 30
# A failure is believed once it has come this often while something else worked. If one launch in
# ten fails by chance, that happens to one sound setting in 10,000.
RECURRENCES = 4


def failure_streak(study: Study, failed: Sequence[bool]) -> Sequence[Round]:
    """Return the latest rounds that failed in a row, since the study was last resumed.

    `failed` has one flag for each round that has ended.
    """
    first = len(failed)
    while first > study.resumed_after and failed[first - 1]:
        first -= 1
    return study.asked[first : len(failed)]


def pause_s(failures: int) -> float:
    """Return the exponential backoff after so many failures in a row: 0, 1, 2, 4 s and so on."""
    return min(LONGEST_PAUSE_S, 2.0 ** (failures - 1)) if failures else 0


def is_hopeless(streak: Sequence[Round]) -> bool:
    """Return whether a fault has lasted too long to be waited for any more."""
    lasted_s = sum(step.seconds or step.wait_s for step in streak)
    return len(streak) >= FEWEST_ATTEMPTS and lasted_s >= PATIENCE_S
