"""How many files and bytes a run will take, from its cells alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from benchlock.base.units import MIB
from benchlock.engines.client.exchange import HELD_BYTES
from benchlock.manifest.params import Params, is_streamed_batch, longest_request, streams_of
from benchlock.measure.runner import MAX_PILOTS
from benchlock.records.samples import Sample

# The sizes are measured, and rounded down. A result has an indented line for each field.
RESULT_SAMPLE_BYTES = sum(len(f'     "{name}": null,\n') for name in Sample.model_fields)
RESULT_LAUNCH_BYTES = 1800
RESULT_CELL_BYTES = 2200
JOURNAL_SAMPLE_BYTES = 140
JOURNAL_REQUEST_BYTES = 320
# Its journal file without the samples, and tar's headers and padding for that and its log.
JOURNAL_LAUNCH_BYTES = 2400
TELEMETRY_BYTES_S = 10 * MIB // 3600
# The result, the plan, the manifest and its lock, the hashes and their signature, and the recipe.
OTHER_FILES = 50
# At the peak, when a result is judged, validated and written, or read and signed.
SAMPLE_MEMORY = 12 << 10
LAUNCH_MEMORY = 30 << 10
# One answer at a time is read back from the disk, with an event for each token.
EVENT_MEMORY = 400
PROMPT_TOKEN_MEMORY = 6
# Beside those on the wire: its words, its text and its JSON, while it is fitted to its length.
PROMPT_COPIES = 8


@dataclass(frozen=True)
class Forecast:
    launches: int
    samples: int
    result_bytes: int
    bundle_bytes: int
    """Unpacked, and without the logs, whose length is up to the engines."""
    memory: int
    """On top of what benchlock takes for the smallest run."""

    @property
    def files(self) -> int:
        return OTHER_FILES + 2 * self.launches

    @classmethod
    def of(cls, cells: Sequence[Params], is_paired: bool, at_most: bool = False) -> Self:
        """Of the launches that are certain, or `at_most` of all that may turn out to be needed."""
        launches = samples = journal = traffic = 0
        for params in cells:
            count = params.launches + is_paired
            if at_most:
                count += max(0, (params.max_launches or 0) - params.launches)
                count += MAX_PILOTS if params.min_measured_s and not is_paired else 0
            own = count * (params.warmup + params.repeats) * _requests(params)
            launches, samples = launches + count, samples + own
            journal += own * (JOURNAL_REQUEST_BYTES if params.slots else JOURNAL_SAMPLE_BYTES)
            if params.device == "gpu":
                journal += round(count * params.min_measured_s * TELEMETRY_BYTES_S)
            traffic = max(traffic, _traffic(params))
        result = samples * RESULT_SAMPLE_BYTES + launches * RESULT_LAUNCH_BYTES
        result += len(cells) * RESULT_CELL_BYTES
        bundle = result + journal + launches * JOURNAL_LAUNCH_BYTES
        held = samples * SAMPLE_MEMORY + launches * LAUNCH_MEMORY
        # While requests are under way, a sample is held once and not three times.
        return cls(launches, samples, result, bundle, max(held, held // 3 + traffic))


def _requests(params: Params) -> int:
    """Those of one repeat, each of which is a sample."""
    return (
        params.requests or params.chunks or (streams_of(params) if is_streamed_batch(params) else 1)
    )


def _traffic(params: Params) -> int:
    if not params.slots:
        return 0
    streams, (prompt, output) = streams_of(params), longest_request(params)
    prompts = (streams + PROMPT_COPIES) * prompt * PROMPT_TOKEN_MEMORY
    # Where answers end by themselves, their limit says nothing of their length.
    tokens = 0 if params.ignore_eos is False else output
    return prompts + streams * HELD_BYTES + tokens * EVENT_MEMORY
