"""The charts of some runs' ok cells. One chart holds one model, so that like stands by like."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from benchlock.analysis.compare.run_cell import RunCell
from benchlock.manifest.params import PROTOCOL, work_of
from benchlock.records.result import Result
from benchlock.report.heading import machine
from benchlock.report.html import charts
from benchlock.report.html.charts import Bar, Chart, Curve
from benchlock.report.labels import labels
from benchlock.report.tables import SMALLEST_KLD, figure

MOST_BARS, MOST_CURVES = 12, 5
INTERVALS = "Whiskers are 95% intervals."
_PHASES = (
    ("Decode", "decode_tok_s", ("decode", "generate")),
    ("Prefill", "prefill_tok_s", ("prefill", "generate")),
    ("Batched decode, all sequences", "decode_tok_s", ("batch",)),
    ("Under load, all streams", "output_tok_s", ("serve",)),
    ("Training", "train_tok_s", ("train",)),
)
# They follow from the key that a curve runs along.
_FOLLOWERS = ("context", "slots", "requests", *PROTOCOL)


def _grouped(
    run_cells: Iterable[RunCell], key: Callable[[RunCell], Hashable]
) -> list[list[RunCell]]:
    groups = defaultdict(list)
    for each in run_cells:
        groups[key(each)].append(each)
    return list(groups.values())


def _run_names(results: Sequence[Result]) -> dict[int, str]:
    machines = Counter(map(machine, results))

    def name(result: Result) -> str:
        which = f" (run {result.run_id[:8]})" if machines[machine(result)] > 1 else ""
        return machine(result) + (" (imported)" if result.origin == "imported" else which)

    return {id(result): name(result) if len(results) > 1 else "" for result in results}


class Speeds:
    def __init__(self, results: Sequence[Result]) -> None:
        self._runs = _run_names(results)
        self._machine = f" on {machine(results[0])}" if len(results) == 1 else ""
        self._by_look = any(result.origin == "imported" for result in results)
        self._all = [
            RunCell(run, cell) for run in results for cell in run.cells if cell.status == "ok"
        ]
        self._series = list(dict.fromkeys(map(self._who, self._all)))

    def _who(self, each: RunCell) -> str:
        engine = each.cell.params.engine
        if each.build and each.build.prebuilt:
            engine += " (ready build)"
        return " · ".join(filter(None, (self._runs[id(each.run)], engine)))

    def _weights(self, each: RunCell) -> Hashable:
        if self._by_look and each.look:
            return each.look.key
        return each.sha256 or (id(each.run), each.cell.params.model)

    def _models(self, metric: str, workloads: Sequence[str]) -> Iterator[tuple[str, list[RunCell]]]:
        fitting = (
            e for e in self._all if metric in e.cell.metrics and e.cell.params.workload in workloads
        )
        for group in _grouped(fitting, self._weights):
            look, name = group[0].look, group[0].cell.params.model
            what = f" ({look.name}, {look.size})" if look and look.size not in name else ""
            yield f"{name}{what}{self._machine}.", group

    def _labels(self, group: Sequence[RunCell], without: Sequence[str] = ()) -> list[str]:
        """Of what the cells of a chart differ in, besides those keys."""
        blank = dict.fromkeys(without) | {"engine": "", "model": ""}
        if len({id(each.run) for each in group}) > 1:
            # These follow from the machine, and an imported row may not say the rest.
            blank |= dict.fromkeys(
                ("threads", "ubatch", "cache_type_k", "cache_type_v")[: 4 if self._by_look else 1]
            )
        blank |= dict.fromkeys(PROTOCOL)
        tests = labels([each.known.model_copy(update=blank) for each in group])
        # The size that a curve runs along is blank in the test's name.
        return [
            f"{self._who(each)} · {row[-1].replace('None', 'N', bool(without))}"
            + (" · one launch" if each.cell.params.launches == 1 and not each.cell.imported else "")
            for each, row in zip(group, tests.rows, strict=True)
        ]

    def _bars(
        self, title: str, metric: str, workloads: Sequence[str], unit: str
    ) -> Iterator[Chart]:
        for about, group in self._models(metric, workloads):
            # The depths have curves of their own.
            shown = [each for each in group if not each.cell.params.depth] or group
            shown = [
                each
                for same in _grouped(shown, lambda e: e.work)
                for each in sorted(
                    same,
                    key=lambda e: e.cell.metrics[metric].mean,
                    reverse=metric != "mj_per_token",
                )
            ]
            rows = [
                Bar(
                    label,
                    found.mean,
                    found.ci95,
                    figure(found, interval=True),
                    self._series.index(self._who(each)),
                )
                for label, each in zip(self._labels(shown), shown, strict=True)
                for found in [each.cell.metrics[metric]]
            ]
            most = max(charts.reach_of(rows), 1 if unit.startswith("share") else 0)
            mixed = " The tests differ." if len({each.work for each in shown}) > 1 else ""
            for start in range(0, len(rows), MOST_BARS):
                part = rows[start : start + MOST_BARS]
                yield charts.bars(f"{title}, {unit}", f"{about} {INTERVALS}{mixed}", part, most)

    def answer(self) -> Iterator[Chart]:
        for title, metric, workloads in _PHASES:
            yield from self._bars(title, metric, workloads, "tok/s")

    def quality(self) -> Iterator[Chart]:
        """One chart for the quants of a model, whose weights all differ."""
        scored = (each for each in self._all if "kld" in each.cell.metrics)
        for group in _grouped(scored, lambda each: (id(each.run), each.cell.params.reference)):
            names = labels([each.cell.params for each in group]).rows
            klds = [each.cell.metrics["kld"] for each in group]
            rows = [
                Bar(" · ".join(name), max(0, kld.mean), kld.ci95, figure(kld, interval=True))
                for name, kld in zip(names, klds, strict=True)
            ]
            about = f"Against {group[0].cell.params.reference}; 0 is the same. {INTERVALS}"
            most = max(charts.reach_of(rows), SMALLEST_KLD)
            for start in range(0, len(rows), MOST_BARS):
                yield charts.bars("What is lost, KLD", about, rows[start : start + MOST_BARS], most)

    def energy(self) -> Iterator[Chart]:
        yield from self._bars(
            "Energy a generated token",
            "mj_per_token",
            ("decode", "generate", "batch", "serve", "conversation"),
            "mJ",
        )
        yield from self._bars("Energy a prompt token", "mj_per_token", ("prefill",), "mJ")
        yield from self._bars("Energy a token trained on", "mj_per_token", ("train",), "mJ")

    def shares(self) -> Iterator[Chart]:
        yield from self._bars(
            "Decode", "mbu", ("decode", "generate", "batch"), "share of memory bandwidth"
        )
        yield from self._bars("Prefill", "mfu", ("prefill",), "share of FLOP/s")
        yield from self._bars("Training", "mfu", ("train",), "share of FLOP/s")

    def _curves(
        self,
        title: str,
        metric: str,
        workloads: Sequence[str],
        key: str,
        across: str,
        x_metric: str | None = None,
    ) -> Iterator[Chart]:
        def rest(each: RunCell) -> Hashable:
            return id(each.run), work_of(each.cell.params, {key, *_FOLLOWERS})

        def point(each: RunCell) -> tuple[float, float, charts.Interval]:
            metrics = each.cell.metrics
            x = metrics[x_metric].mean if x_metric else getattr(each.cell.params, key)
            return x, metrics[metric].mean, metrics[metric].ci95

        for about, group in self._models(metric, workloads):
            placed = (
                e
                for e in group
                if getattr(e.cell.params, key) is not None
                and (x_metric or metric) in e.cell.metrics
            )
            ordered = sorted(placed, key=lambda each: getattr(each.cell.params, key))
            series = [each for each in _grouped(ordered, rest) if len(each) > 1]
            names = self._labels([each[0] for each in series], [key, *_FOLLOWERS]) if series else []
            lines = [
                Curve(name, list(map(point, each)))
                for name, each in zip(names, series, strict=True)
            ]
            for start in range(0, len(lines), MOST_CURVES):
                yield charts.curves(
                    title, f"{about} {INTERVALS}", across, lines[start : start + MOST_CURVES]
                )

    def scaling(self) -> Iterator[Chart]:
        for title, metric, workloads in _PHASES[:2]:
            yield from self._curves(
                f"{title} by depth, tok/s",
                metric,
                workloads,
                "depth",
                "tokens already in the context",
            )
            yield from self._curves(
                f"{title} by prompt length, tok/s",
                metric,
                workloads,
                "prompt_tokens",
                "prompt tokens",
            )
        yield from self._curves(
            "Decode by batch size, tok/s", "decode_tok_s", ("batch",), "batch_size", "sequences"
        )

    def load(self) -> Iterator[Chart]:
        for key, step in (("concurrency", "number of streams"), ("rate", "arrival rate")):
            for title, metric in (
                ("Time to first token", "ttft_ms"),
                ("Time between tokens", "itl_ms"),
            ):
                across = f"output tok/s; a point for each {step}"
                yield from self._curves(
                    f"{title}, mean ms", metric, ("serve",), key, across, "output_tok_s"
                )
