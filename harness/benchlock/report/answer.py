"""The answer of a run with axes: which row, at what cost, and whether speculation pays."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchlock.analysis import commands
from benchlock.analysis.commands import Locate
from benchlock.analysis.compare.run_cell import RunCell
from benchlock.base.units import MIB, size_text
from benchlock.manifest.params import SPECULATION, Params, manner, short_name, work_of
from benchlock.records.metric import Ratio
from benchlock.records.result import Cell, Result
from benchlock.report.choices import Choice, Costs, Row, choices
from benchlock.report.labels import labels
from benchlock.report.layout import Answer
from benchlock.report.tables import figure, number, times

# Llama 3 8B on Wikitext, from llama.cpp's tools/perplexity/README.md at the pinned commit.
PUBLISHED_KLD = {"Q8_0": 0.0014, "Q6_K": 0.0055, "Q4_K_M": 0.031, "Q2_K": 0.45}
# The quant that most people accept stands for a loss that most accept.
USUAL_QUANT = "Q4_K_M"
# Further ones are left to the tables.
MOST_CHOICES = 4
MOST_NAMED = 6
_WAYS = {"ngram": "N-gram speculation", "draft": "A draft model"}


def _test(params: Params) -> str:
    return " ".join([short_name(params), *manner(params)])


def names_of(choice: Choice) -> dict[int, str]:
    """By their numbers, with what tells the rows apart."""
    table, test = labels([row.each.known for row in choice.rows]), _test(choice.rows[0].each.known)
    return {
        row.number: " ".join(
            [f"#{row.number}", *words[:-1], words[-1].removeprefix(test).strip()]
        ).strip()
        for row, words in zip(choice.rows, table.rows, strict=True)
    }


def _cost(row: Row, costs: Costs) -> str:
    parts = []
    if row.quality:
        kld, same = (row.quality.metrics[name] for name in ("kld", "same_top_percent"))
        parts.append(f"KLD {figure(kld, interval=False)}")
        parts.append(f"the reference's top token {same.mean:.0f}% of the time")
    if size := costs.file_bytes(row.cell):
        parts.append(f"a file of {size_text(size)}")
    if peak := row.cell.metrics.get("peak_memory_mib"):
        parts.append(f"{size_text(peak.mean * MIB)} of memory")
    return ", ".join(parts)


def _listed(names: Sequence[str]) -> str:
    more = f", and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else ""
    return ", ".join(names[:MOST_NAMED]) + more


def _fastest(choice: Choice, costs: Costs, command: list[str]) -> Answer:
    names, (best, second, *_) = names_of(choice), choice.rows
    phase = choice.rate.removesuffix("_tok_s")
    headline = (
        f"Fastest {phase} in {_test(best.cell.params)}: {names[best.number]}, "
        f"{figure(best.speed, interval=True)} tok/s."
    )
    if len(best.speed.launch_means) < 2:
        details = ["One launch cannot tell it from the others; raise launches."]
    elif choice.ties:
        details = [f"It cannot be told from {_listed([names[e.number] for e in choice.ties])}."]
    else:
        lead = best.speed.mean / second.speed.mean - 1
        details = [f"It is {lead:.0%} faster than the next, {names[second.number]}."]
    if best.speed.clock != best.cell.metrics[choice.rate].clock:
        details.append("Unlike engines are ranked by the client's clock.")
    if cost := _cost(best, costs):
        details.append(f"It costs: {cost}.")
    return Answer(headline, details, command)


def _closer(choice: Choice, costs: Costs, locate: Locate) -> Iterator[Answer]:
    """The fastest row is often the one that has lost most."""
    best, limit = choice.rows[0], PUBLISHED_KLD[USUAL_QUANT]
    if not choice.frontier or ((best.kld or 0) <= limit and best.quality):
        return
    names = names_of(choice)
    row = next((each for each in choice.frontier if (each.kld or 0) <= limit), None)
    what = f"Fastest within a KLD of {limit} (what {USUAL_QUANT} costs Llama 3 8B)"
    if not row:
        row, what = choice.frontier[-1], "Closest to the reference"
    if row is not best:
        loss = 1 - row.speed.mean / best.speed.mean
        pace = "as fast, as far as can be told" if row in choice.ties else f"{loss:.0%} slower"
        yield Answer(
            f"{what}: {names[row.number]}, {figure(row.speed, interval=True)} tok/s, {pace}.",
            [f"It costs: {_cost(row, costs)}."],
            commands.lines_for(row.each, locate),
        )


def _verdict(ratio: Ratio) -> str:
    low, high = ratio.ci95 or (0, float("inf"))
    return "pays" if low > 1 else "is slower" if high < 1 else "makes no clear difference"


def _kind(cell: Cell) -> str:
    return str(cell.params.task or cell.params.prompt)


def _gain(cell: Cell, ratio: Ratio) -> str:
    accepted = cell.metrics.get("draft_acceptance_percent")
    drafts = f"{accepted.mean:.0f}% of its drafts accepted" if accepted else "nothing drafted"
    return f"{_kind(cell)}: {times(ratio)}, {drafts}"


def _speculation(result: Result, locate: Locate) -> Iterator[Answer]:
    groups = defaultdict(list)
    for cell in result.cells:
        if cell.params.speculation in _WAYS and cell.status != "skipped":
            of_task = {"task", "prompt", "prompt_sha256", "requests", "context"}
            groups[work_of(cell.params, of_task)].append(cell)
    blank = dict.fromkeys((*SPECULATION[:1], "task", "context", "requests"))
    if len({cells[0].params.speculation for cells in groups.values()}) == len(groups):
        blank |= dict.fromkeys(SPECULATION)
    firsts = [cells[0].params.model_copy(update=blank) for cells in groups.values()]
    for cells, first, words in zip(groups.values(), firsts, labels(firsts).rows, strict=True):
        gains = [(c, ratio) for c in cells if c.plain for ratio in c.plain.ratios.values()]
        if not gains:
            continue
        kinds = defaultdict(list)
        for cell, ratio in sorted(gains, key=lambda each: -each[1].ratio):
            kinds[_verdict(ratio)].append(_kind(cell))
        which = " ".join([*words[:-1], words[-1].removeprefix(_test(first))]).strip()
        way = _WAYS[str(cells[0].params.speculation)] + (f" ({which})" if which else "")
        verdicts = "; it ".join(f"{verdict} on {_listed(each)}" for verdict, each in kinds.items())
        details = [_gain(*each) for each in gains]
        details += (
            f"{_kind(c)}: no ratio, see below" for c in cells if not (c.plain and c.plain.ratios)
        )
        best = max(gains, key=lambda each: each[1].ratio)[0]
        command = commands.lines_for(RunCell(result, best), locate) if "pays" in kinds else []
        yield Answer(f"{way} {verdicts}.", details, command)


def _turns(cell: Cell) -> str:
    first, later = (cell.metrics[f"{each}_turn_ttft_ms"].mean for each in ("first", "later"))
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
    found, costs = list(_conversations(result)), Costs(result)
    for place, choice in enumerate(choices(result)[:MOST_CHOICES]):
        command = commands.lines_for(choice.rows[0].each, locate)
        is_new = all(command != each.command for each in found)
        found.append(_fastest(choice, costs, command if is_new else []))
        found += () if place else _closer(choice, costs, locate)
    has_plain = any(cell.plain for cell in result.cells) and not result.comparison
    return [*found, *(_speculation(result, locate) if has_plain else ())]


def quality_legend(result: Result) -> Iterator[str]:
    scored = [cell for cell in result.cells if cell.status == "ok" and "kld" in cell.metrics]
    if not scored:
        return
    scale = ", ".join(f"{quant} {kld}" for quant, kld in PUBLISHED_KLD.items())
    yield (
        "KLD is how far the next token's odds are from the reference's; 0 is the same. llama.cpp "
        f"publishes these for Llama 3 8B: {scale}. Small models lose more."
    )
    yield "Quality's 95% intervals are over the chunks of the text."
    for place, cell in enumerate(result.cells, 1):
        params = cell.params
        is_floor = (
            params.model == params.reference and params.cache_type_k == params.cache_type_v == "f16"
        )
        if is_floor and cell.status == "ok" and not params.args:
            kld = figure(cell.metrics["kld"], interval=False)
            yield f"#{place} is the reference against itself, so the noise floor is {kld}."
