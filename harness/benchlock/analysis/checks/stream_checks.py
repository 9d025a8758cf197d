"""Checks on the answers, and on the clocks that timed them."""

import statistics
from collections import Counter

from benchlock.analysis.cell_data import CellData, Finding, UnknownError
from benchlock.analysis.metrics import speed
from benchlock.base.units import MILLISECOND, SECOND, count_text
from benchlock.manifest.params import is_streamed_batch
from benchlock.records.result import Requests
from benchlock.records.samples import Entry, Sample

# With fewer output tokens than this, a rate mostly shows the first few forward passes.
ENOUGH_OUTPUT = 32
# A lone stream has stalled if one pause is this long, and this many times its others.
STALL_NS = 2 * SECOND
STALL_FACTOR = 20
# A model was loaded again if a request waited this long for it, and this many times the others.
RELOAD_NS = SECOND // 2
RELOAD_FACTOR = 5
MAX_CLIENT_BUSY = 0.7
MAX_WAIT_SHARE = 0.05
HARMLESS_WAIT_MS = 5
MAX_CLOCK_GAP = 0.10
# Ollama's clock leaves out sampling, which took 0.16 ms a token in the bundle small-20261225.
UNTIMED_MS_A_TOKEN = 0.25
# A queue, the tokenizer and the network may add this much between the prefill and the first token.
UNEXPLAINED_MS = 250
# At most this share of a command's decode time may be a cost that a single token has too.
MAX_FIXED_SHARE = 0.25


def tally(attempts: list[Entry]) -> Requests:
    samples = [sample for entry in attempts if not entry.pilot for sample in entry.measured]
    failed = sum(bool(sample.error) for sample in samples)
    return Requests(attempted=len(samples), succeeded=len(samples) - failed, failed=failed)


def requests(data: CellData) -> Finding:
    """Fail on any failed request, since a server would look faster the more it refuses."""
    if not data.sends_requests and not data.is_command:
        return None
    counts = tally(data.entries)
    errors = Counter(s.error for entry in data.entries for s in entry.measured if s.error)
    if errors:
        commonest = errors.most_common(1)[0][0]
        return "fail", f"{counts.failed} of {counts.attempted} requests failed: {commonest}"
    early = [s.error for entry in data.entries for s in entry.samples if s.error]
    early += [error for entry in data.entries for error in entry.evidence.setup_errors]
    if early:
        return "warn", f"{len(early)} unmeasured requests failed: {early[0]}"
    return "pass", f"all {counts.attempted} requests succeeded"


def stall(data: CellData) -> Finding:
    """Fail if the model was loaded again, or if a lone stream paused for long.

    Under load, a stream rightly waits for the prompts of others, so there timeout_s decides.
    """
    for entry in data.entries:
        # Only Ollama gives these times. An external one shows in no other way that its runner died.
        waits = [sample.queue_ns for sample in entry.measured if sample.queue_ns]
        usual = min(filter(None, (sample.queue_ns for sample in entry.samples)), default=0)
        loading = max((entry.evidence.load_ns or 0) / 2, RELOAD_FACTOR * usual, RELOAD_NS)
        if data.is_external and data.params.slots == 1 and max(waits, default=0) > loading:
            return "fail", (
                f"a request waited {max(waits) / SECOND:.1f} s for the model, so the server "
                "loaded it again; its runner may have died, or another client replaced the model"
            )
    if data.params.workload != "generate":
        return None
    for sample in data.samples:
        gap = sample.longest_gap_ns or 0
        others = (sample.chunks or 0) - 2
        rest = speed.stream_ns(sample) - gap
        if others > 0 and gap > max(STALL_NS, STALL_FACTOR * rest / others):
            return "fail", f"a stream stalled for {gap / SECOND:.1f} s"
    return None


def output_length(data: CellData) -> Finding:
    params = data.params
    if params.output_tokens is None:
        return None
    counts = [sample.output_tokens or 0 for sample in data.samples]
    if any(sample.output_tokens is None for sample in data.samples):
        if data.sends_requests and not all(sample.chunks for sample in data.samples):
            return "fail", "an answer held no text and no count"
        raise UnknownError("the engine did not count the output")
    requested = params.output_tokens * (1 if is_streamed_batch(params) else params.batch_size or 1)
    # Where the requested lengths vary, the answer that is furthest from its own stands for all.
    spread = [(s.output_tokens or 0, s.asked_tokens[1]) for s in data.samples if s.asked_tokens]
    if spread:
        worst, requested = max(spread, key=lambda pair: abs(pair[0] / pair[1] - 1))
        counts = [worst]
    fewest = min(counts)
    most = max(counts)
    shown = fewest if fewest < requested else most
    detail = f"the engine made {count_text(shown, 'output token')} where {requested} were asked"
    if params.ignore_eos is False and 0 < fewest <= most <= requested + 1:
        span = f"{fewest} to " if fewest < most else ""
        detail = f"the answers had {span}{count_text(most, 'token')}"
        if fewest < min(ENOUGH_OUTPUT, requested / 2):
            return "warn", f"{detail}; the rate of a short answer mostly shows its first passes"
        return "pass", detail
    # Some engines count the end of the text too.
    if requested <= fewest and most <= requested + 1:
        return "pass", detail
    # Ollama cannot be told to go on, and a turn's TTFT holds however short its answer is.
    enough = 2 if params.prompt else min(ENOUGH_OUTPUT, requested / 2)
    if fewest >= (1 if params.workload == "conversation" else enough):
        return "warn", f"{detail}; the rates are those of the real count"
    return "fail", detail


def counts_confirmed(data: CellData) -> Finding:
    if not data.sends_requests and not data.is_command:
        return None
    problem = "the engine did not count its output"
    if any(sample.uncounted_reasoning for sample in data.samples):
        problem = "the engine's token count leaves out its reasoning"
    if counters := sorted({sample.counted_by for sample in data.samples if sample.counted_by}):
        return "warn", f"{problem}; the count is by {' and '.join(counters)}"
    if data.params.output_tokens and not all(sample.output_tokens for sample in data.samples):
        return "warn", problem
    return "pass", "the token counts are the engine's own"


def chunks(data: CellData) -> Finding:
    """Warn if the chunks that were timed may not be the tokens that the server counted."""
    if not data.sends_requests:
        return None
    if foreign := max((sample.foreign_chunks or 0 for sample in data.samples), default=0):
        return "warn", (
            f"{foreign} chunks came before an answer and are not among its tokens; a proxy may "
            "have been loading the model, and that time is in the TTFT"
        )
    for sample in data.samples:
        for doubt in (speed.surplus_chunks, speed.late_start, speed.early_end):
            if reason := doubt(sample):
                return "warn", reason
        if "ttft_ms" in data.metrics and speed.may_start_late(sample):
            return "warn", (
                f"{sample.output_tokens} tokens came in {sample.chunks} chunks, and the TTFT is "
                "that of the first chunk; tokens without text may have come before it"
            )
    if unread := sum(bool(sample.ended_unread) for sample in data.samples):
        return "warn", (
            f"{count_text(unread, 'answer')} ended sooner than the client expected, and their last "
            "token has the time of the event that ended them; a warm-up repeat prevents that"
        )
    return None


def client_busy(repeats: list[list[Sample]]) -> float:
    """Return the share of a core that the client used while requests were under way."""
    cpu_ns = sum(sample.client_cpu_ns or 0 for repeat in repeats for sample in repeat)
    return cpu_ns / SECOND / max(sum(map(speed.wall_s, repeats)), 1)


def client_load(data: CellData) -> Finding:
    if not data.sends_requests or "e2e_ms" not in data.metrics:
        return None
    busy = client_busy([repeat for entry in data.entries for repeat in entry.repeats])
    wait = statistics.fmean(map(speed.dispatch_ms, data.samples))
    # In an open loop the wait is part of the TTFT. In a closed one it lowers the load.
    latency = (data.params.rate and data.metrics.get("ttft_ms")) or data.metrics["e2e_ms"]
    detail = f"the client used {busy:.0%} of a core, and requests waited {wait:.1f} ms to be sent"
    if busy > MAX_CLIENT_BUSY or wait > max(HARMLESS_WAIT_MS, MAX_WAIT_SHARE * latency.mean):
        saving = data.environment.host.governor == "powersave"
        advice = "; its CPU governor is powersave" if saving else ""
        return "warn", f"{detail}, so its own delays are in the latencies{advice}"
    return "pass", detail


def timers(data: CellData) -> Finding:
    """Warn if the engine's own times disagree with the arrival times of its tokens."""
    engine = data.metrics.get("decode_tok_s")
    if not engine or engine.clock != "engine" or "ttft_ms" not in data.metrics or data.is_library:
        return None
    if data.params.workload == "generate" and all(sample.prefill_ns for sample in data.samples):
        reported = [(s.prefill_ns or 0) + (s.load_ns or s.queue_ns or 0) for s in data.samples]
        explained = statistics.median(reported) / MILLISECOND
        seen = data.metrics["ttft_ms"].typical
        if seen - explained > max(UNEXPLAINED_MS, MAX_CLOCK_GAP * seen):
            return "warn", (
                f"the first token came after {seen:.0f} ms, and the engine accounts for "
                f"{explained:.0f}; it may keep its thinking from the client"
            )
    if not (client := data.metrics.get("client_decode_tok_s")):
        raise UnknownError("the tokens' arrival times give no decode rate to check the engine's")
    agree = abs(client.typical / engine.typical - 1) <= MAX_CLOCK_GAP
    if data.build and data.build.kind == "ollama":
        agree |= 0 <= 1000 / client.typical - 1000 / engine.typical <= UNTIMED_MS_A_TOKEN
    detail = f"the engine reports {engine.typical:.1f} tok/s, and {client.typical:.1f} arrived"
    return "pass" if agree else "warn", detail


def loading_in_rate(data: CellData) -> Finding:
    """Fail if a command claims a similar decode time for one token as for many."""
    rate = data.metrics.get("decode_tok_s")
    if not data.is_command or not rate or rate.clock != "engine":
        return None
    singles = [entry.evidence.one_token_decode_ns for entry in data.entries]
    if None in singles:
        raise UnknownError("the command timed no single token, so its loading cannot be told apart")
    tokens = data.samples[0].output_tokens or data.params.output_tokens or 1
    whole_ms = 1000 * tokens / rate.typical
    single_ms = min(single or 0 for single in singles) / MILLISECOND
    detail = f"the command claims {whole_ms:.0f} ms for {tokens} tokens, {single_ms:.0f} ms for one"
    if single_ms - 1000 / rate.typical > MAX_FIXED_SHARE * whole_ms:
        return "fail", f"{detail}, so its rate includes the loading or the prefill"
    return "pass", detail
