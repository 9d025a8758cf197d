"""The charts that compare the ok cells of one run or several. Each chart holds one model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from benchlock.analysis.compare.run_cell import RunCell, engine_versions, fair_metrics
from benchlock.manifest.params import PROTOCOL, work_of
from benchlock.records.metric import Metric
from benchlock.records.result import Result
from benchlock.report.answer import full_name
from benchlock.report.heading import label_and_date, machine, short_version
from benchlock.report.html import charts
from benchlock.report.html.charts import Bar, Chart, Curve
from benchlock.report.layout import cell_names, labels
from benchlock.report.tables import SMALLEST_KLD, figure

MOST_BARS = 12
_MOST_CURVES = 5
INTERVALS = "Whiskers are 95% intervals."
_PHASES = (
    ("Decode", "decode_tok_s", ("decode", "generate")),
    ("Prefill", "prefill_tok_s", ("prefill", "generate")),
    ("Batched decode, all sequences", "decode_tok_s", ("batch",)),
    ("Under load, all streams", "output_tok_s", ("serve",)),
    ("Training", "train_tok_s", ("train",)),
)
# These parameters change along with the one on a curve's x axis, so they do not split a curve.
_FOLLOWERS = ("context", "slots", "requests", *PROTOCOL)


def _grouped(cells: Iterable[RunCell], key: Callable[[RunCell], Hashable]) -> list[list[RunCell]]:
    groups = defaultdict(list)
    for run_cell in cells:
        groups[key(run_cell)].append(run_cell)
    return list(groups.values())


def _by_test(cells: Sequence[RunCell]) -> list[list[RunCell]]:
    """Split cells into charts, so that a chart ranks only cells that run the same test.

    The tests that only one cell runs are gathered by engine, to show a workload at several sizes.
    """
    tests = _grouped(cells, lambda c: c.key.work)
    alone = (test[0] for test in tests if len(test) == 1)
    sweeps = _grouped(alone, lambda c: (id(c.run), c.cell.params.engine, c.cell.params.workload))
    return [test for test in tests if len(test) > 1] + sweeps


def _fair_values(cells: Sequence[RunCell], metric: str) -> tuple[dict[int, Metric], str]:
    """Return the figure to draw for each cell, by its `id`, and a remark on how they were timed.

    Each engine times something else, so different engines are drawn as the client timed them.
    """
    names = fair_metrics(cells, metric) if metric.endswith("_tok_s") else [metric] * len(cells)
    if None in names:
        return {id(c): c.cell.metrics[metric] for c in cells}, " The engines time themselves."
    values = {id(c): c.cell.metrics[str(name)] for c, name in zip(cells, names, strict=True)}
    return values, " Timed by when the tokens arrived." if f"client_{metric}" in names else ""


def _bar_charts(title: str, about: str, rows: Sequence[Bar], least: float) -> Iterator[Chart]:
    """Split bars among as many charts as they need, all on one scale."""
    end = max(least, charts.axis_end((bar.value, bar.interval) for bar in rows))
    for start in range(0, len(rows), MOST_BARS):
        yield charts.bars(title, about, rows[start : start + MOST_BARS], end)


def curve_charts(title: str, about: str, x_title: str, lines: Sequence[Curve]) -> Iterator[Chart]:
    for start in range(0, len(lines), _MOST_CURVES):
        yield charts.curves(title, about, x_title, lines[start : start + _MOST_CURVES])


class Speeds:
    """Draws the charts of some runs, in which each run's engine keeps one colour throughout."""

    def __init__(self, runs: Sequence[tuple[str, Result]]) -> None:
        """Take the runs, each with a name that tells it from others on the same machine."""
        machines = Counter(machine(result) for _, result in runs)
        self._run_names = {}
        for name, result in runs if len(runs) > 1 else ():
            where = machine(result)
            date = "" if result.origin == "imported" else f", {result.created_at:%Y-%m-%d}"
            which = f" ({name}{date})" if machines[where] > 1 or result.label else ""
            origin = " (imported)" if result.origin == "imported" else ""
            self._run_names[id(result)] = where + which + origin
        self._caption = ""
        if len(runs) == 1:
            self._caption = f" on {machine(runs[0][1])}{label_and_date(runs[0][1])}"
        self._versions = {id(result): engine_versions(result) for _, result in runs}
        self._has_import = any(result.origin == "imported" for _, result in runs)
        self._all = [RunCell(run, c) for _, run in runs for c in run.cells if c.status == "ok"]
        self._series = list(dict.fromkeys(map(self._series_name, self._all)))

    def _series_name(self, run_cell: RunCell) -> str:
        engine = run_cell.cell.params.engine
        if (version := short_version(self._versions[id(run_cell.run)].get(engine))) not in engine:
            engine += f" {version}"
        if run_cell.build and run_cell.build.prebuilt:
            engine += " (prebuilt)"
        return " · ".join(filter(None, (self._run_names.get(id(run_cell.run)), engine)))

    def _weights(self, run_cell: RunCell) -> Hashable:
        if self._has_import and run_cell.look:
            return run_cell.look.key
        return run_cell.sha256 or (id(run_cell.run), run_cell.cell.params.model)

    def _models(self, metric: str, workloads: Sequence[str]) -> Iterator[tuple[str, list[RunCell]]]:
        """Yield a caption and the cells for each model that has the metric in these workloads."""
        measured = (run_cell for run_cell in self._all if metric in run_cell.cell.metrics)
        fitting = (run_cell for run_cell in measured if run_cell.cell.params.workload in workloads)
        for group in _grouped(fitting, self._weights):
            look = group[0].look
            name = group[0].cell.params.model
            what = f" ({look.name}, {look.size})" if look and look.size not in name else ""
            yield f"{name}{what}{self._caption}.", group

    def _labels(self, group: Sequence[RunCell], without: Sequence[str] = ()) -> list[str]:
        """Label the cells of a chart by what they differ in, apart from the keys in `without`."""
        blank = dict.fromkeys((*without, *PROTOCOL)) | {"engine": "", "model": ""}
        if len({id(run_cell.run) for run_cell in group}) > 1:
            # The threads follow from the machine, and an imported row may not state the others.
            unstated = ("ubatch", "cache_type_k", "cache_type_v") if self._has_import else ()
            blank |= dict.fromkeys(("threads", *unstated))
        tests = labels([run_cell.known.model_copy(update=blank) for run_cell in group])
        # The size that a curve runs along is None in the test's name, and is shown as N.
        return [
            f"{self._series_name(c)} · {row[-1].replace('None', 'N', bool(without))}"
            + (" · one launch" if c.cell.params.launches == 1 and not c.cell.imported else "")
            for c, row in zip(group, tests.rows, strict=True)
        ]

    def _bars(
        self, title: str, metric: str, workloads: Sequence[str], unit: str
    ) -> Iterator[Chart]:
        for about, group in self._models(metric, workloads):
            # The depths have curves of their own.
            for cells in _by_test([c for c in group if not c.cell.params.depth] or group):
                values, timing = _fair_values(cells, metric)
                rows = []
                for label, run_cell in zip(self._labels(cells), cells, strict=True):
                    value = values[id(run_cell)]
                    series = self._series.index(self._series_name(run_cell))
                    text = figure(value)
                    rows.append(Bar(label, value.mean, value.ci95, text, series))
                caption = f"{about} {INTERVALS}{timing}"
                if len({run_cell.key.work for run_cell in cells}) == 1:
                    rows.sort(key=lambda bar: bar.value, reverse=metric != "mj_per_token")
                    caption = f"{full_name(cells[0].cell.params)}, {caption}"
                least = 1 if unit.startswith("share") else 0
                yield from _bar_charts(f"{title}, {unit}", caption, rows, least)

    def rates(self) -> Iterator[Chart]:
        for title, metric, workloads in _PHASES:
            yield from self._bars(title, metric, workloads, "tok/s")

    def quality(self) -> Iterator[Chart]:
        """Draw one chart for all the quants of a model, though their weights differ."""
        scored = (run_cell for run_cell in self._all if "kld" in run_cell.cell.metrics)
        for group in _grouped(scored, lambda c: (id(c.run), c.cell.params.reference)):
            names = cell_names([run_cell.cell.params for run_cell in group])
            klds = [run_cell.cell.metrics["kld"] for run_cell in group]
            rows = [
                Bar(name, max(0, kld.mean), kld.ci95, figure(kld))
                for name, kld in zip(names, klds, strict=True)
            ]
            about = f"Against {group[0].cell.params.reference}; 0 is the same. {INTERVALS}"
            yield from _bar_charts("Loss of quality, KLD", about, rows, SMALLEST_KLD)

    def energy(self) -> Iterator[Chart]:
        for token, workloads in (
            ("generated token", ("decode", "generate", "batch", "serve", "conversation")),
            ("prompt token", ("prefill",)),
            ("token trained on", ("train",)),
        ):
            yield from self._bars(f"Energy per {token}", "mj_per_token", workloads, "mJ")

    def shares(self) -> Iterator[Chart]:
        decoding = ("decode", "generate", "batch")
        yield from self._bars("Decode", "mbu", decoding, "share of memory bandwidth")
        yield from self._bars("Prefill", "mfu", ("prefill",), "share of FLOP/s")
        yield from self._bars("Training", "mfu", ("train",), "share of FLOP/s")

    def _curves(
        self,
        title: str,
        metric: str,
        workloads: Sequence[str],
        key: str,
        x_title: str,
        x_metric: str | None = None,
    ) -> Iterator[Chart]:
        """Draw a metric as `key` grows. The x axis is that key, or else the metric `x_metric`."""

        def curve_key(run_cell: RunCell) -> Hashable:
            return id(run_cell.run), work_of(run_cell.cell.params, {key, *_FOLLOWERS})

        def step(run_cell: RunCell) -> Any:
            value = getattr(run_cell.cell.params, key)
            return (value or 0) if key == "depth" else value

        def point(run_cell: RunCell, value: Metric) -> tuple[float, float, charts.Interval]:
            x = run_cell.cell.metrics[x_metric].mean if x_metric else step(run_cell)
            return x, value.mean, value.ci95

        for about, group in self._models(metric, workloads):
            placed = (c for c in group if (x_metric or metric) in c.cell.metrics)
            ordered = sorted((c for c in placed if step(c) is not None), key=step)
            if series := [cells for cells in _grouped(ordered, curve_key) if len(cells) > 1]:
                values, timing = _fair_values([c for cells in series for c in cells], metric)
                names = self._labels([cells[-1] for cells in series], [key, *_FOLLOWERS])
                lines = [
                    Curve(name, [point(run_cell, values[id(run_cell)]) for run_cell in cells])
                    for name, cells in zip(names, series, strict=True)
                ]
                yield from curve_charts(title, f"{about} {INTERVALS}{timing}", x_title, lines)

    def scaling(self) -> Iterator[Chart]:
        depth = "tokens already in the context"
        for phase, metric, workloads in _PHASES[:2]:
            yield from self._curves(f"{phase} by depth, tok/s", metric, workloads, "depth", depth)
            title = f"{phase} by prompt length, tok/s"
            yield from self._curves(title, metric, workloads, "prompt_tokens", "prompt tokens")
        title = "Under load by depth, tok/s"
        yield from self._curves(title, "output_tok_s", ("serve",), "depth", depth)
        title = "Decode by batch size, tok/s"
        yield from self._curves(title, "decode_tok_s", ("batch",), "batch_size", "sequences")

    def load(self) -> Iterator[Chart]:
        for key, step in (("concurrency", "number of streams"), ("rate", "arrival rate")):
            x_title = f"output tok/s; a point for each {step}"
            for metric, what in (("ttft_ms", "to first token"), ("itl_ms", "between tokens")):
                title = f"Time {what}, mean ms"
                yield from self._curves(title, metric, ("serve",), key, x_title, "output_tok_s")
