"""The rules that all studies share: their answer, what stays the same, and when they retry."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchlock.analysis.commands import Locate, nowhere
from benchlock.base.validation import Record
from benchlock.records.plan import Plan
from benchlock.records.result import Result
from benchlock.records.study import Question, Round, Study
from benchlock.records.study_kinds import module_of

Conclusion = tuple[Record | None, str | None]
"""A study's answer, and the reason if the study is inconclusive."""
Fact = tuple[str, str, object]
"""What must stay the same in a study: its description, its name in the manifest, and its value."""
_TABLES = {"engines": "engine or server", "models": "model", "prompts": "prompt"}
# A study retries for this long, which is as long as a run waits for an external server to restart.
PATIENCE_S = 120
FEWEST_ATTEMPTS = 3
LONGEST_PAUSE_S = 30
# A failure is believed once it has come this often while something else worked. If one launch in
# ten fails by chance, that happens to one working setting in 10,000.
RECURRENCES = 4


class Strategy(ABC):
    """The decisions of one kind of study, as pure functions of the rounds that have ended.

    A strategy also decides what to do after a failure: a retry is just another round.
    """

    @abstractmethod
    def next(self) -> Round | None:
        """Return the round to run next, or None if the study is over or its budget is spent."""

    @property
    @abstractmethod
    def launches_to_come(self) -> float:
        """Roughly how many more launches the study needs, if the budget allows them."""

    @abstractmethod
    def conclusion(self, locate: Locate, /) -> Conclusion:
        """Return the answer. `locate` finds the weights for a command that the answer holds."""

    def conclusion_of_method_3(self) -> Conclusion:
        """Return what method 3 concluded, so that a stored study of that method can be verified."""
        raise ValueError("method 3 had no study of this kind")


def strategy_of(study: Study, results: Sequence[Result]) -> Strategy:
    strategy: Strategy = module_of(study.kind, "strategy").STRATEGY(study, results)
    return strategy


def with_conclusion(study: Study, conclusion: Conclusion) -> Study:
    answer, reason = conclusion
    status = "inconclusive" if reason else "answered"
    return study.model_copy(update={"answer": answer, "reason": reason, "status": status})


def concluded(study: Study, results: Sequence[Result], locate: Locate = nowhere) -> Study:
    """Return the study with the status and the answer that its rounds give."""
    conclusion = strategy_of(study, results).conclusion(locate)
    if changed := changed_fact(study.question, results):
        conclusion = None, f"the {changed} changed between the rounds"
    return with_conclusion(study, conclusion)


def manifest_facts(manifest: dict[str, Any]) -> Iterator[Fact]:
    """Yield the engines, models and prompts of a stored manifest."""
    for table, what in _TABLES.items():
        for name, value in manifest.get(table, {}).items():
            # A paired round adds a copy of its engine for each side, which may move to a commit.
            original = name.removesuffix("-base").removesuffix("-head")
            if table != "engines" or original == name or original not in manifest[table]:
                yield what, name, value


def run_facts(run: Plan | Result, question: Question, with_rebuilt: bool = False) -> Iterator[Fact]:
    """Yield what a round ran on, with what an external server said of itself.

    An engine with a `build` command is built again for each round, not always to the same bytes,
    so its files count only if `with_rebuilt` is set.
    """
    environment = run.environment
    machine = environment.hardware.name, environment.host.cpu, environment.runtime.name
    yield "machine or runtime", "", machine
    yield from manifest_facts(run.manifest)
    for name, weights in run.models.items():
        yield "weights", f"{name} {weights.format}", weights.sha256
    for name, build in () if question.compares_builds else environment.engines.items():
        if with_rebuilt or not run.manifest.get("engines", {}).get(name, {}).get("build"):
            yield "engine's build", "", (build.version, build.binaries)
    if isinstance(run, Result) and any(build.outside for build in environment.engines.values()):
        for launch in (launch for cell in run.cells for launch in cell.launches):
            for key in ("version", "weights_sha256", "model", "slots"):
                if value := getattr(launch.evidence, key):
                    yield f"server's {key.removesuffix('_sha256')}", "", value


def first_change(facts: Iterable[Fact]) -> str | None:
    """Return the description of the first fact that has two values, if one has."""
    seen: dict[tuple[str, str], object] = {}
    changes = (what for what, name, value in facts if seen.setdefault((what, name), value) != value)
    return next(changes, None)


def changed_fact(question: Question, results: Sequence[Result]) -> str | None:
    """Return what differs between these rounds, if anything does."""
    return first_change(fact for result in results for fact in run_facts(result, question))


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
