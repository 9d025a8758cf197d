"""The answers above a run's tables: which row is fastest, and whether speculation pays."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchlock.analysis import commands
from benchlock.analysis.commands import Locate
from benchlock.analysis.compare.run_cell import RunCell
from benchlock.base.units import MIB, size_text
from benchlock.manifest import withheld
from benchlock.manifest.params import SPECULATION, Params, manner, short_name, work_of
from benchlock.records.metric import Ratio
from benchlock.records.result import Cell, Result
from benchlock.report.choices import Choice, Costs, Row, choices
from benchlock.report.heading import short_version
from benchlock.report.layout import Answer, labels
from benchlock.report.tables import figure, number, times

# These are for Llama 3 8B on Wikitext, from llama.cpp's tools/perplexity/README.md.
PUBLISHED_KLD = {"Q8_0": 0.0014, "Q6_K": 0.0055, "Q4_K_M": 0.031, "Q2_K": 0.45}
# The loss of the quant that most people use is taken as the loss that most people accept.
USUAL_QUANT = "Q4_K_M"
# Further choices and rows than these are left to the tables.
MOST_CHOICES = 4
MOST_NAMED = 6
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


def full_name(params: Params) -> str:
    """Return the name of a cell's test, with whatever makes the same sizes another test."""
    return " ".join([short_name(params), *manner(params)])


def _without_test(label: list[str], params: Params) -> str:
    return " ".join([*label[:-1], label[-1].removeprefix(full_name(params)).strip()]).strip()


def names_of(choice: Choice) -> dict[int, str]:
    """Map each row's number to a name made of that number and what tells it from the others."""
    params = [row.run_cell.known for row in choice.rows]
    return {
        row.number: f"#{row.number} {_without_test(label, params[0])}".strip()
        for row, label in zip(choice.rows, labels(params).rows, strict=True)
    }


def _footprint(row: Row, name: str, costs: Costs) -> Iterator[str]:
    """Say what a row loses in quality and takes in space, as far as the run measured it."""
    parts = []
    if row.quality:
        kld, same = (row.quality.metrics[metric] for metric in ("kld", "same_top_percent"))
        parts.append(f"KLD {figure(kld, interval=False)}")
        parts.append(f"the reference's top token {same.mean:.0f}% of the time")
    if size := costs.file_bytes(row.cell):
        parts.append(f"a file of {size_text(size)}")
    if peak := row.cell.metrics.get("peak_memory_mib"):
        parts.append(f"a peak of {size_text(peak.mean * MIB)} in memory")
    if parts:
        yield f"{name} has {', '.join(parts)}."


def _with_command(headline: str, details: list[str], row: Row, locate: Locate) -> Answer:
    lines = commands.lines_for(row.run_cell, locate)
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


def _listed(names: Sequence[str]) -> str:
    more = f", and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else ""
    return ", ".join(names[:MOST_NAMED]) + more


def _fastest(choice: Choice, costs: Costs, locate: Locate) -> Answer:
    """Name the fastest row of a choice, but only where its lead is more than noise."""
    names = names_of(choice)
    best, second, *_ = choice.rows
    subject = f"{choice.rate.removesuffix('_tok_s')} in {full_name(best.cell.params)}"
    tied = [best, *choice.ties]
    speeds = _listed([f"{names[row.number]} ({number(row.speed.mean)} tok/s)" for row in tied])
    if any(len(row.speed.launch_means) < 2 for row in tied):
        headline = f"No verdict on the fastest {subject}: {speeds}."
        details = ["One launch is too few to tell a lead from noise. Raise launches."]
    elif choice.ties:
        headline = f"A tie for the fastest {subject}: {speeds}."
        details = ["The differences between them are within the noise."]
    else:
        speed = figure(best.speed, interval=True)
        headline = f"Fastest {subject}: {names[best.number]}, {speed} tok/s."
        lead = best.speed.mean / second.speed.mean - 1
        details = [f"It is {lead:.0%} faster than the next, {names[second.number]}."]
    if best.speed.clock != best.cell.metrics[choice.rate].clock:
        details.append("Engines time themselves differently, so these go by when tokens arrived.")
    details += _footprint(best, f"#{best.number}", costs)
    return _with_command(headline, details, best, locate)


def _fastest_with_little_loss(choice: Choice, costs: Costs, locate: Locate) -> Iterator[Answer]:
    """Name a row of better quality if the fastest has lost much, as it often has."""
    best = choice.rows[0]
    limit = PUBLISHED_KLD[USUAL_QUANT]
    if not choice.frontier or ((best.kld or 0) <= limit and best.quality):
        return
    row = next((row for row in choice.frontier if (row.kld or 0) <= limit), None)
    what = f"Fastest within a KLD of {limit} (what {USUAL_QUANT} loses on Llama 3 8B)"
    if not row:
        row = choice.frontier[-1]
        what = "Closest to the reference"
    if row is not best:
        loss = 1 - row.speed.mean / best.speed.mean
        pace = "as fast within the noise" if row in choice.ties else f"{loss:.0%} slower"
        speed = figure(row.speed, interval=True)
        headline = f"{what}: {names_of(choice)[row.number]}, {speed} tok/s, {pace}."
        yield _with_command(headline, list(_footprint(row, f"#{row.number}", costs)), row, locate)


def _verdict(ratio: Ratio) -> str:
    low, high = ratio.ci95 or (0, float("inf"))
    return "pays" if low > 1 else "is slower" if high < 1 else "makes no clear difference"


def _task(cell: Cell) -> str:
    return str(cell.params.task or cell.params.prompt)


def _gain(cell: Cell, ratio: Ratio) -> str:
    accepted = cell.metrics.get("draft_acceptance_percent")
    drafts = f"{accepted.mean:.0f}% of its drafts accepted" if accepted else "nothing drafted"
    return f"{_task(cell)}: {times(ratio)}, {drafts}"


def _speculation(result: Result, locate: Locate) -> Iterator[Answer]:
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
            tasks[_verdict(ratio)].append(_task(cell))
        which = _without_test(label, first)
        way = _SPECULATION_NAMES[str(cells[0].params.speculation)] + (which and f" ({which})")
        verdicts = "; it ".join(
            f"{verdict} on {_listed(names)}" for verdict, names in tasks.items()
        )
        details = [_gain(*gain) for gain in gains]
        details += (
            f"{_task(c)}: no ratio, see below" for c in cells if not (c.plain and c.plain.ratios)
        )
        best = RunCell(result, ranked[0][0])
        command = commands.lines_for(best, locate) if "pays" in tasks else []
        yield Answer(f"{way} {verdicts}.", details, command)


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
        yield Answer(first, rest[:MOST_NAMED])


def answers(result: Result, locate: Locate) -> list[Answer]:
    """Return a run's findings, the one that most people want first."""
    findings = list(_conversations(result))
    costs = Costs(result)
    for place, choice in enumerate(choices(result)[:MOST_CHOICES]):
        fastest = _fastest(choice, costs, locate)
        if fastest.command and any(fastest.command == earlier.command for earlier in findings):
            # A command is printed once. The last of the details introduces it.
            fastest = Answer(fastest.headline, fastest.details[:-1])
        findings.append(fastest)
        findings += () if place else _fastest_with_little_loss(choice, costs, locate)
    has_plain = any(cell.plain for cell in result.cells) and not result.comparison
    return [*findings, *(_speculation(result, locate) if has_plain else ())]


def quality_legend(result: Result) -> Iterator[str]:
    if not any(cell.status == "ok" and "kld" in cell.metrics for cell in result.cells):
        return
    scale = ", ".join(f"{quant} {kld}" for quant, kld in PUBLISHED_KLD.items())
    yield (
        "KLD is how far the next token's odds are from the reference's; 0 is the same. llama.cpp "
        f"publishes these for Llama 3 8B: {scale}. Small models lose more."
    )
    yield "Quality's 95% intervals are over the chunks of the text."
    for place, cell in enumerate(result.cells, 1):
        params = cell.params
        is_unchanged = params.cache_type_k == params.cache_type_v == "f16" and not params.args
        if params.model == params.reference and is_unchanged and cell.status == "ok":
            kld = figure(cell.metrics["kld"], interval=False)
            yield f"#{place} is the reference against itself, so the noise floor is {kld}."
