"""The workload `quality`: llama-perplexity's KL divergence from a reference."""

import itertools
import math
import re
from dataclasses import replace
from pathlib import Path

from benchlock.base.errors import LaunchError
from benchlock.base.files import sha256_of
from benchlock.engines import ggml_log, process
from benchlock.engines.adapter import Task
from benchlock.engines.llama_cpp import llama_flags
from benchlock.engines.llama_cpp.llama_perplexity import PROGRAM, TRIES
from benchlock.manifest.matrix import LOSSLESS
from benchlock.records.reasons import Code, CodedError
from benchlock.records.samples import Evidence, Quality

_VALUE = r" +(-?(?:[0-9.]+|nan|inf)) ± +\S+"
# The means up to a chunk: perplexity, its ratio, KLD, the change in odds, and the same top token.
_ROW = re.compile(rf"(?m)^ *(\d+){_VALUE}{_VALUE}{_VALUE}{_VALUE} %{_VALUE} %")
_TOTALS = (r"Mean PPL\(Q\) +:", r"Mean +KLD:", r"Same top p:")
# Its header: a mark of 8 bytes, then the context, the vocabulary and the chunks.
_HEADER_BYTES = 20


def _run(task: Task, own: list[str]) -> str:
    usage, context = llama_flags.usage(task, PROGRAM), task.params.context
    # One chunk at a time, which also keeps the memory for the logits small.
    plain = replace(task, params=task.params.model_copy(update={"logical_batch": context}))
    wanted = ["--fit", "off", *(["-lv", "4"] if "3: info" in usage else []), *task.params.args]
    settings = [*llama_flags.settings(plain, usage), *llama_flags.known_to(usage, wanted)]
    command = [str(task.program(PROGRAM)), *settings, "-b", str(context), *own]
    task.note_command(command)
    lines = process.run(task, command).lines
    # Its log may cut into a row, and goes to the other stream.
    return "\n".join(line.text for line in sorted(lines, key=lambda line: line.stdout))


def _is_whole(logits: Path) -> bool:
    """The program exits with 0 also where it could not write them."""
    if not logits.exists() or logits.stat().st_size < _HEADER_BYTES:
        return False
    with logits.open("rb") as file:
        context, vocabulary, chunks = memoryview(file.read(_HEADER_BYTES))[8:].cast("i")
    row = 2 * (2 * ((vocabulary + 1) // 2) + 4)
    whole = _HEADER_BYTES + chunks * (4 * context + (context - 1 - context // 2) * row)
    return logits.stat().st_size == whole


def _make_logits(task: Task, logits: Path) -> None:
    params, text = task.params, task.scratch / "text.txt"
    text.write_text(task.texts[0], encoding="utf-8")
    (scratch := task.scratch / "reference").mkdir()
    logits.parent.mkdir(exist_ok=True)
    own = ["-f", str(text), "--chunks", str(params.chunks), "--kl-divergence-base", str(logits)]
    reference = replace(
        task,
        params=params.model_copy(update=LOSSLESS),
        weights=task.models[str(params.reference)],
        scratch=scratch,
        evidence=Evidence(),
    )
    try:
        printed = _run(reference, own)
    except LaunchError as error:
        code = CodedError.of(error).code
        if params.device != "gpu" or code != Code.OUT_OF_MEMORY:
            raise CodedError(f"the reference failed: {error}", code) from error
        # A card that holds the quant need not hold the unquantized model.
        reference.params = reference.params.model_copy(update={"gpu_layers": 0})
        printed = _run(reference, own)
    if short := re.search(r"tokenizes to only (\d+) tokens", printed):
        raise LaunchError(
            f"the text has {short[1]} tokens, and two chunks take {2 * (params.context or 0)}; "
            "name a longer one, or lower the context"
        )
    if not _is_whole(logits):
        raise process.failure("the reference's logits are cut short; is the disk full?", task.log)


def chunks_in(printed: str) -> list[Quality] | None:
    """Each chunk's own figures, from the running means. Null if the output ends too soon."""
    totals = [re.search(name + _VALUE, printed) for name in _TOTALS]
    rows = [(float(row[2]), float(row[4]), float(row[6])) for row in _ROW.finditer(printed)]
    if not all(math.isfinite(value) for row in rows for value in row):
        raise LaunchError("the logits are not finite, so the engine computes garbage")
    if None in totals or not rows:
        return None
    # The totals have more digits than the last row.
    means = [*rows[:-1], [float(each[1]) for each in totals if each]]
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
    for _ in range(TRIES):
        begun, logged = task.clock(), len(task.log)
        chunks = chunks_in(_run(task, ["--kl-divergence-base", str(logits), "--kl-divergence"]))
        task.note(**ggml_log.read("\n".join(task.log[logged:])))
        if chunks:
            for index, chunk in enumerate(chunks):
                task.add(index, start_ns=begun, end_ns=task.clock(), quality=chunk)
            return
    raise process.failure(f"{PROGRAM} printed no divergence", task.log)
