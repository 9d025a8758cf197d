"""The runs of llama-perplexity that give a quant's KL divergence and an A/B's perplexities."""

import itertools
import math
import re
from dataclasses import replace
from importlib import resources
from pathlib import Path

from benchlock.base.errors import LaunchError
from benchlock.base.files import sha256_of
from benchlock.engines import ggml_log, process
from benchlock.engines.adapter import Task
from benchlock.engines.llama_cpp import llama_flags
from benchlock.manifest.matrix import LOSSLESS
from benchlock.manifest.params import Params
from benchlock.records.reasons import Code, CodedError
from benchlock.records.samples import Evidence, Quality, Score

_VALUE = r" +(-?(?:[0-9.]+|nan|inf)) ± +\S+"
# A row has five running means: the perplexity, its log ratio to the reference's, the KL divergence,
# the change in the right token's probability, and the share of equal top tokens.
_ROW = re.compile(rf"(?m)^ *(\d+){_VALUE}{_VALUE}{_VALUE}{_VALUE} %{_VALUE} %")
_TOTALS = (r"Mean PPL\(Q\) +:", r"Mean +KLD:", r"Same top p:")
# A file of logits begins with a mark of 8 bytes, then the context, the vocabulary and the chunks.
_HEADER_BYTES = 20
# The program has written the mark and the context when it finds a text too short, and stops.
_SHORT_TEXT_BYTES = 12
_PROGRAM = "llama-perplexity"
# An A/B's fixed text has a little over this many tokens. The program scores the second half.
_CONTEXT = 512
# On a busy machine the program can exit before its logger's thread has printed the figure.
_TRIES = 5


def _run(task: Task, words: list[str]) -> str:
    usage = llama_flags.usage(task, _PROGRAM)
    context = task.params.context
    # The program computes one chunk at a time, which also keeps the memory for the logits small.
    plain = replace(task, params=task.params.model_copy(update={"logical_batch": context}))
    fit = [] if task.params.gpu_layers == "auto" else ["--fit", "off"]
    wanted = [*fit, *(["-lv", "4"] if "3: info" in usage else []), *task.params.args]
    settings = [*llama_flags.settings(plain, usage), *llama_flags.known_to(usage, wanted)]
    command = [*llama_flags.program(task, _PROGRAM), *settings, "-b", str(context), *words]
    task.note_command(command)
    lines = process.run(task, command).lines
    # The log on stderr may cut into a row on stdout, so the two are kept apart.
    return "\n".join(line.text for line in sorted(lines, key=lambda line: line.stdout))


def _is_whole(logits: Path) -> bool:
    """Return whether the file of logits is complete. The program exits with 0 even if it is not."""
    if not logits.exists() or logits.stat().st_size < _HEADER_BYTES:
        return False
    with logits.open("rb") as file:
        context, vocabulary, chunks = memoryview(file.read(_HEADER_BYTES))[8:].cast("i")
    row = 2 * (2 * ((vocabulary + 1) // 2) + 4)
    whole = _HEADER_BYTES + chunks * (4 * context + (context - 1 - context // 2) * row)
    return logits.stat().st_size == whole


def _make_logits(task: Task, logits: Path) -> None:
    params = task.params
    text = task.scratch / "text.txt"
    text.write_text(task.texts[0], encoding="utf-8")
    scratch = task.scratch / "reference"
    scratch.mkdir()
    logits.parent.mkdir(exist_ok=True)
    words = ["-f", str(text), "--chunks", str(params.chunks), "--kl-divergence-base", str(logits)]
    reference = replace(
        task,
        params=params.model_copy(update=LOSSLESS),
        weights=task.models[str(params.reference)],
        scratch=scratch,
        evidence=Evidence(),
    )
    try:
        printed = _run(reference, words)
    except LaunchError as error:
        code = CodedError.of(error).code
        if params.device != "gpu" or code != Code.OUT_OF_MEMORY:
            raise CodedError(f"the reference failed: {error}", code) from error
        # A GPU that holds the quant need not hold the unquantized model.
        reference.params = reference.params.model_copy(update={"gpu_layers": 0})
        printed = _run(reference, words)
    short = re.search(r"tokenizes to only (\d+) tokens", printed)
    # The program may exit before its logger has printed that line.
    if short or (logits.exists() and logits.stat().st_size == _SHORT_TEXT_BYTES):
        tokens = short[1] if short else "too few"
        raise LaunchError(
            f"the text has {tokens} tokens, and two chunks take {2 * (params.context or 0)}; "
            "name a longer one, or lower the context"
        )
    if not _is_whole(logits):
        raise process.failure("the reference's logits are cut short; is the disk full?", task.log)


def chunks_in(printed: str) -> list[Quality] | None:
    """Return each chunk's figures from the running means, or None if the output is cut short."""
    totals = [re.search(name + _VALUE, printed) for name in _TOTALS]
    rows = [(float(row[2]), float(row[4]), float(row[6])) for row in _ROW.finditer(printed)]
    if not all(math.isfinite(value) for row in rows for value in row):
        raise LaunchError("the logits are not finite, so the engine computes garbage")
    if None in totals or not rows:
        return None
    # The totals have more digits than the last row.
    means = [*rows[:-1], [float(total[1]) for total in totals if total]]
    # A chunk's figure is the difference of two running sums.
    sums = [(0.0, 0.0, 0.0)]
    sums += ((n * math.log(ppl), n * kld, n * same) for n, (ppl, kld, same) in enumerate(means, 1))
    return [
        Quality(log_perplexity=b[0] - a[0], kld=b[1] - a[1], same_top_percent=b[2] - a[2])
        for a, b in itertools.pairwise(sums)
    ]


def measure(task: Task) -> None:
    params = task.params
    reference = task.models[str(params.reference)].sha256
    key = params.engine, reference, params.prompt_sha256, params.context, params.chunks
    logits = task.logits / f"{sha256_of(key)[:16]}.bin"
    if not _is_whole(logits):
        _make_logits(task, logits)
    for _ in range(_TRIES):
        begun = task.clock()
        logged = len(task.log)
        chunks = chunks_in(_run(task, ["--kl-divergence-base", str(logits), "--kl-divergence"]))
        task.note(**ggml_log.read("\n".join(task.log[logged:])))
        if chunks:
            for index, chunk in enumerate(chunks):
                task.add(index, start_ns=begun, end_ns=task.clock(), quality=chunk)
            return
    raise process.failure(f"{_PROGRAM} printed no divergence", task.log)


def _pass_sizes(params: Params) -> list[int]:
    """Return the sizes of the cell's forward passes, since each size has kernels of its own."""
    prompt = min(params.ubatch or _CONTEXT, _CONTEXT)
    if params.workload == "prefill":
        return [prompt]
    together = min(params.batch_size or params.slots or 1, _CONTEXT)
    return [together] if params.workload == "decode" else list(dict.fromkeys((together, prompt)))


def _perplexity(task: Task, ubatch: int) -> float:
    usage = llama_flags.usage(task, _PROGRAM)
    text = task.scratch / "text.txt"
    # The program wants a text of twice the context, and reads only the first.
    text.write_bytes(3 * (resources.files(__package__) / "perplexity.txt").read_bytes())
    settings = {"ubatch": ubatch, "context": None, "slots": None, "args": ["-b", str(_CONTEXT)]}
    trial = replace(task, params=task.params.model_copy(update=settings))
    command = [*llama_flags.program(task, _PROGRAM), *llama_flags.settings(trial, usage)]
    command += llama_flags.known_to(usage, task.params.args)
    command += ["-f", str(text), "-c", str(_CONTEXT), "--chunks", "1", *trial.params.args]
    for _ in range(_TRIES):
        printed = "\n".join(line.text for line in process.run(trial, command).lines)
        if match := re.search(r"\[1](-?nan|-?inf|[0-9.]+),", printed):
            return float(match[1])
    raise LaunchError(f"{_PROGRAM} printed no figure")


def _score(task: Task, ubatch: int) -> Score:
    try:
        value = _perplexity(task, ubatch)
    except LaunchError as failure:
        return Score(ubatch=ubatch, error=str(failure))
    if math.isfinite(value) and value > 0:
        return Score(ubatch=ubatch, perplexity=value)
    return Score(ubatch=ubatch, not_finite=True)


def scores(task: Task) -> list[Score]:
    """Return the perplexity of a fixed text through each of the kernels that the cell measures."""
    return [_score(task, ubatch) for ubatch in _pass_sizes(task.params)]
