"""The sheets of `benchlock history`: each test's past runs, and what changed among them."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from benchlock.base.units import count_text
from benchlock.history.series import Change, Series, changed_facts
from benchlock.records.metric import METRICS
from benchlock.report.layout import Sheet, Table
from benchlock.report.tables import number

# Without --all, only so many of the tests, of a test's runs and of its changes are listed.
_MOST_SERIES = 12
_MOST_RUNS = 8
_MOST_CHANGES = 3


def unit_of(series: Series) -> str:
    title = METRICS[series.metric.removeprefix("client_")].title or series.metric
    return f"{title} at the client" if series.metric.startswith("client_") else title


def title_of(series: Series, others: Sequence[Series] = ()) -> str:
    """Name a series, with the settings that tell it from others of the same name."""

    def name(other: Series) -> str:
        test = other.test
        return f"{test.model}, {test.name}, {test.engine} on {test.machine}"

    alike = [set(other.test.settings.split()) for other in others if name(other) == name(series)]
    apart = [word for word in series.test.settings.split() if any(word not in s for s in alike)]
    return name(series) + (f" ({' '.join(apart)})" if apart else "")


def _local_time(date: str) -> str:
    return f"{datetime.fromisoformat(date).astimezone():%Y-%m-%d %H:%M}"


def facts_text(facts: dict[str, tuple[str, str]]) -> str:
    return "; ".join(f"{name} {old} to {new}" for name, (old, new) in facts.items())


def _change_text(series: Series, change: Change) -> list[str]:
    run = series.points[change.index].run
    since = _local_time(run.date) + (f" ({run.label})" if run.label else "")
    levels = f"{number(change.before)} to {number(change.after)} {unit_of(series)}"
    cause = "Nothing else on record changed then"
    if change.also_changed:
        cause = f"Also changed then: {facts_text(change.also_changed)}"
    verdict = series.verdict(change).capitalize()
    return [f"{verdict} since {since}: {levels} ({change.percent:+.1f}%).", f"{cause}."]


def findings(series: Series) -> Iterator[list[str]]:
    """Yield the sentences about each change in a series, the latest change first."""
    points = series.points
    if len(points) == 1:
        yield ["One run so far.", "Run it again after an update to see what that changes."]
        return
    yield from (_change_text(series, change) for change in reversed(series.changes))
    # An update after which the speed stayed the same is an answer too.
    start = series.changes[-1].index if series.changes else 0
    facts = changed_facts(points[start], points[-1])
    if facts or not series.changes:
        yield [
            f"No clear change in the last {len(points) - start} runs.",
            f"That allows for a variation of {series.variation_percent:.1f}% between runs.",
            *([f"Changed meanwhile: {facts_text(facts)}."] if facts else ()),
        ]


def _sheet(series: Series, title: str, show_all: bool) -> Sheet:
    changes = {change.index: change for change in series.changes}
    count = len(series.points)
    places = set(range(0 if show_all else max(0, count - _MOST_RUNS), count))
    places |= {at - back for at in list(changes)[-_MOST_CHANGES:] for back in (0, 1)}
    unit = unit_of(series)
    rows = []
    for place in sorted(places):
        run, test, _, mean = series.points[place]
        change = changes.get(place)
        row = {
            "#": str(place + 1),
            "date": _local_time(run.date),
            "label": run.label or "",
            "version": test.facts.get("engine", ""),
            unit: number(mean),
            "change": f"{change.percent:+.1f}% {series.verdict(change)}" if change else "",
        }
        rows.append(row)
    notes = list(map(" ".join, findings(series)))
    if not show_all and (older := len(changes) - _MOST_CHANGES) > 0:
        notes[_MOST_CHANGES : len(changes)] = [f"--all lists {count_text(older, 'older change')}."]
    return Sheet([title], [Table.of(rows, ("#", unit))], notes)


def sheets(all_series: Sequence[Series], show_all: bool) -> Iterator[Sheet]:
    """Yield a sheet for each series that ran lately, ordered by machine, model and test."""
    by_date = sorted(all_series, key=lambda series: series.points[-1].run.date)
    shown = by_date if show_all else by_date[-_MOST_SERIES:]
    for series in sorted(shown, key=lambda other: (other.test.machine, other.test.model)):
        yield _sheet(series, title_of(series, shown), show_all)
    if older := len(all_series) - len(shown):
        advice = "Choose by a word, such as a model's name, or add --all."
        yield Sheet([f"Not listed: {count_text(older, 'older test')}. {advice}"])
