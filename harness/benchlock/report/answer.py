"""The answers above a run's tables: which row is fastest, and whether speculation pays."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from benchlock import cache
from benchlock.analysis import commands
from benchlock.analysis.compare.run_cell import RunCell
from benchlock.base.units import MIB, size_text
from benchlock.manifest import withheld
from benchlock.manifest.params import SPECULATION, Params, manner, short_name, work_of
from benchlock.records.metric import Ratio
from benchlock.records.result import Cell, Result
from benchlock.records.weights import Weights
from benchlock.report.choices import Choice, Costs, Row, choices
from benchlock.report.heading import short_version
from benchlock.report.layout import Answer, labels
from benchlock.report.tables import direction, figure, number, phase_of, times

# These KL divergences are for Llama 3 8B on Wikitext, from llama.cpp's tools/perplexity/README.md.
_PUBLISHED_KLD = {"Q8_0": 0.0014, "Q6_K": 0.0055, "Q4_K_M": 0.031, "Q2_K": 0.45}
# The loss of the quant that most people use is taken as the loss that most people accept.
_USUAL_QUANT = "Q4_K_M"
# The answers cover only so many choices, and name only so many rows. The tables have the rest.
MOST_CHOICES = 4
_MOST_NAMED = 6
# A larger gap that the noise hides is undecided, and is not called a tie.
_WIDEST_TIE = 0.1
_CLOCK_NOTE = (
    "Engines time different things, so every ranking takes a server's rate from when its tokens "
    "arrived. The table has each engine's own rate."
)
_SPECULATION_NAMES = {
    "ngram": "N-gram speculation",
    "draft": "A draft model",
    "mtp": "Multi-token prediction",
    "eagle3": "An EAGLE-3 head",
    "dflash": "A DFlash head",
    "dflash2": "A DFlash2 head",
    "dspark": "A DSpark head",
    "lilicorr": "A LiliCorr head",
}
_SPECULATION_VERDICTS = {"faster": "pays", "slower": "is slower", None: "makes no clear difference"}


def local_weights(models: Iterable[Weights]) -> commands.Locate:
    """Return a function that finds these weights on this machine by their hash.

    It prefers the path that the user gave. The cache knows only the copy that was used last.
    """
    by_hash = {weights.sha256: weights for weights in models}

    def locate(sha256: str) -> Path | None:
        weights = by_hash.get(sha256)
        if weights and weights.source.startswith("path:"):
            file = weights.files[0]
            with suppress(OSError, RuntimeError, ValueError):
                path = Path(weights.source.removeprefix("path:")).expanduser()
                is_alike = path.is_file() and path.stat().st_size == file.size
                if is_alike and cache.sha256(path) == file.sha256:
                    return path.absolute()
        return cache.place_of(sha256)

    return locate


def _command(run_cell: RunCell, is_local: bool) -> list[str]:
    params = run_cell.cell.params
    models = run_cell.run.models
    used = (models[name] for name in (params.draft_model, params.model) if name in models)
    return commands.lines_for(run_cell, local_weights(used) if is_local else commands.nowhere)


def full_name(params: Params) -> str:
    """Return the name of a cell's test, such as tg128, with any options that change its work."""
    return " ".join([short_name(params), *manner(params)])


def _without_test(label: list[str], params: Params) -> str:
    return " ".join([*label[:-1], label[-1].removeprefix(full_name(params)).strip()]).strip()


def row_names(choice: Choice) -> dict[int, str]:
    """Map the number of each row to a name that tells it from its rivals, such as "#2 fa=on"."""
    params = [row.run_cell.known for row in choice.rows]
    return {
        row.number: f"#{row.number} {_without_test(label, params[0])}".strip()
        for row, label in zip(choice.rows, labels(params).rows, strict=True)
    }


def _quality_and_size(row: Row, name: str, costs: Costs) -> Iterator[str]:
    """Say what a row loses in quality and takes in space, as far as the run measured it."""
    parts = []
    if row.quality:
        kld, same = (row.quality.metrics[metric] for metric in ("kld", "same_top_percent"))
        parts.append(f"KLD {figure(kld, interval=False)}")
        parts.append(f"the same likeliest token as the reference {same.mean:.0f}% of the time")
    if size := costs.file_bytes(row.cell):
        parts.append(f"a file of {size_text(size)}")
    if peak := row.cell.metrics.get("peak_memory_mib"):
        parts.append(f"a peak of {size_text(peak.mean * MIB)} in memory")
    if parts:
        yield f"{name} has {', '.join(parts)}."


def _with_command(headline: str, details: list[str], row: Row, is_local: bool) -> Answer:
    lines = _command(row.run_cell, is_local)
    tested = row.cell.params.context
    intro = f"To use #{row.number}"
    build = row.run_cell.build
    if build and build.kind == "llama.cpp" and build.version:
        # Flags change between builds.
        intro += f" on llama.cpp {short_version(build.version)}"
    if tested and (context := commands.usable_context(row.run_cell)) > tested:
        intro += f", with room for {context} tokens (the test's {tested} took less memory)"
    if mark := withheld.MARK.search(" ".join(lines)):
        intro += f", put your own value in place of each mark such as {mark[0]}"
    if lines:
        details.append(f"{intro}:")
    return Answer(headline, details, lines)


def _short_list(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _fastest(choice: Choice, costs: Costs, is_local: bool) -> Answer:
    """Name the fastest row of a choice, or report a tie if its lead is within the noise."""
    names = row_names(choice)
    best, second, *_ = choice.rows
    subject = f"{phase_of(choice.rate)} in {full_name(best.cell.params)}"
    tied = [best, *choice.ties]
    speeds = _short_list([f"{names[row.number]} ({number(row.speed.mean)} tok/s)" for row in tied])
    if any(len(row.speed.launch_means) < 2 for row in tied):
        headline = f"No verdict on the fastest {subject}: {speeds}."
        details = ["One launch is too few to tell a lead from noise. Try --set launches=3."]
    elif any(row.speed.mean < (1 - _WIDEST_TIE) * best.speed.mean for row in tied):
        headline = f"No verdict on the fastest {subject}: {speeds}."
        launches = 2 * len(best.speed.launch_means)
        details = [f"The launches vary too much to confirm a lead. Try --set launches={launches}."]
    elif choice.ties:
        headline = f"A tie for the fastest {subject}: {speeds}."
        details = ["The differences between them are within the noise."]
    else:
        speed = figure(best.speed)
        headline = f"Fastest {subject}: {names[best.number]}, {speed} tok/s."
        lead = best.speed.mean / second.speed.mean - 1
        details = [f"It is {lead:.0%} faster than the next, {names[second.number]}."]
    if any(row.speed.clock != row.cell.metrics[choice.rate].clock for row in choice.rows):
        details.append(_CLOCK_NOTE)
    details += _quality_and_size(best, f"#{best.number}", costs)
    return _with_command(headline, details, best, is_local)


def _fastest_with_little_loss(choice: Choice, costs: Costs, is_local: bool) -> Iterator[Answer]:
    """Recommend a row of better quality if the fastest one has a high KL divergence."""
    best = choice.rows[0]
    limit = _PUBLISHED_KLD[_USUAL_QUANT]
    if not choice.frontier or ((best.kld or 0) <= limit and best.quality):
        return
    row = next((row for row in choice.frontier if (row.kld or 0) <= limit), None)
    what = f"Fastest within a KLD of {limit} (what {_USUAL_QUANT} loses on Llama 3 8B)"
    if not row:
        row = choice.frontier[-1]
        what = "Closest to the reference"
    if row is not best:
        loss = 1 - row.speed.mean / best.speed.mean
        pace = f"{loss:.0%} slower" + (", which may be noise" if row in choice.ties else "")
        speed = figure(row.speed)
        headline = f"{what}: {row_names(choice)[row.number]}, {speed} tok/s, {pace}."
        advice = f"Choose #{row.number} over #{best.number}, unless only the speed matters."
        details = [advice, *_quality_and_size(row, f"#{row.number}", costs)]
        yield _with_command(headline, details, row, is_local)


def _task(cell: Cell) -> str:
    return str(cell.params.task or cell.params.prompt)


def _gain_text(cell: Cell, ratio: Ratio) -> str:
    accepted = cell.metrics.get("draft_acceptance_percent")
    drafts = f"{accepted.mean:.0f}% of its drafts accepted" if accepted else "nothing drafted"
    return f"{_task(cell)}: {times(ratio)}, {drafts}"


def _speculation(result: Result, is_local: bool) -> Iterator[Answer]:
    """Say, for each way of speculating, on which kinds of task it pays."""
    groups = defaultdict(list)
    for cell in result.cells:
        if cell.params.speculation in _SPECULATION_NAMES and cell.status != "skipped":
            of_task = {"task", "prompt", "prompt_sha256", "requests", "context"}
            groups[work_of(cell.params, of_task)].append(cell)
    blank = dict.fromkeys(("speculation", "task", "context", "requests"))
    if len({cells[0].params.speculation for cells in groups.values()}) == len(groups):
        blank |= dict.fromkeys(SPECULATION)
    firsts = [cells[0].params.model_copy(update=blank) for cells in groups.values()]
    for cells, first, label in zip(groups.values(), firsts, labels(firsts).rows, strict=True):
        gains = [(c, ratio) for c in cells if c.plain for ratio in c.plain.ratios.values()]
        if not gains:
            continue
        ranked = sorted(gains, key=lambda gain: -gain[1].ratio)
        tasks = defaultdict(list)
        for cell, ratio in ranked:
            tasks[_SPECULATION_VERDICTS[direction(ratio)]].append(_task(cell))
        which = _without_test(label, first)
        way = _SPECULATION_NAMES[str(cells[0].params.speculation)] + (which and f" ({which})")
        verdicts = (f"{verdict} on {_short_list(names)}" for verdict, names in tasks.items())
        details = [_gain_text(*gain) for gain in gains]
        unmatched = (cell for cell in cells if not (cell.plain and cell.plain.ratios))
        details += (f"{_task(cell)}: no ratio, see below" for cell in unmatched)
        best = RunCell(result, ranked[0][0])
        command = _command(best, is_local) if "pays" in tasks else []
        yield Answer(f"{way} {'; it '.join(verdicts)}.", details, command)


def _turns(cell: Cell) -> str:
    first, later = (cell.metrics[f"{turn}_turn_ttft_ms"].mean for turn in ("first", "later"))
    reuse = cell.metrics.get("cache_reuse_percent")
    cached = f", with {reuse.mean:.0f}% of their prompts from the cache" if reuse else ""
    return f"turns begin after {number(later)} ms{cached}; the first takes {number(first)} ms."


def _conversations(result: Result) -> Iterator[Answer]:
    needed = {"first_turn_ttft_ms", "later_turn_ttft_ms"}
    cells = [
        (place, cell)
        for place, cell in enumerate(result.cells, 1)
        if cell.status == "ok" and needed <= cell.metrics.keys()
    ]
    if len(result.cells) == len(cells) == 1:
        yield Answer(f"Later {_turns(cells[0][1])}")
    elif cells:
        names = labels([cell.params for cell in result.cells]).rows
        first, *rest = (f"#{n} {' '.join(names[n - 1])}: later {_turns(c)}" for n, c in cells)
        yield Answer(first, rest[:_MOST_NAMED])


def answers(result: Result, is_local: bool) -> list[Answer]:
    """Return the findings of a run that is no comparison, the most wanted one first."""
    findings = list(_conversations(result))
    costs = Costs(result)
    for place, choice in enumerate(choices(result)[:MOST_CHOICES]):
        fastest = _fastest(choice, costs, is_local)
        if fastest.command and any(fastest.command == earlier.command for earlier in findings):
            # A command is printed once. The last of the details introduces it.
            fastest = Answer(fastest.headline, fastest.details[:-1])
        if any(_CLOCK_NOTE in earlier.details for earlier in findings):
            fastest = replace(fastest, details=[d for d in fastest.details if d != _CLOCK_NOTE])
        findings.append(fastest)
        if place == 0:
            findings += _fastest_with_little_loss(choice, costs, is_local)
    if any(cell.plain for cell in result.cells):
        findings += _speculation(result, is_local)
    return findings


def quality_legend(result: Result) -> Iterator[str]:
    if not any(cell.status == "ok" and "kld" in cell.metrics for cell in result.cells):
        return
    scale = ", ".join(f"{quant} {kld}" for quant, kld in _PUBLISHED_KLD.items())
    yield (
        "KLD is the KL divergence from the reference's token probabilities; 0 is the same. "
        f"llama.cpp publishes these for Llama 3 8B: {scale}. Small models lose more."
    )
    yield "Quality's 95% intervals are over the chunks of the text."
    for place, cell in enumerate(result.cells, 1):
        params = cell.params
        is_unchanged = params.cache_type_k == params.cache_type_v == "f16" and not params.args
        if params.model == params.reference and is_unchanged and cell.status == "ok":
            kld = figure(cell.metrics["kld"], interval=False)
            yield f"#{place} is the reference against itself, so the noise floor is {kld}."
