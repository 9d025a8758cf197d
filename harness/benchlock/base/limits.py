"""The size limits on each kind of input. docs/commands.md lists them for users."""

from benchlock.base.units import GIB, MIB

# This limits a manifest, a lock, a fleet file or a list of signers.
TYPED_BYTES = MIB
PROMPT_BYTES = 16 * MIB
DATASET_BYTES = 64 * MIB
TASK_KINDS = 50
# A file of conversations may have any size. These limit one conversation, and the drawn sample.
CONVERSATION_BYTES = 8 * MIB
SAMPLE_BYTES = 16 * MIB
IMPORT_BYTES = 32 * MIB
# These limits keep an import, and showing its result, under 1 GB of memory.
IMPORT_ROWS = 10_000
IMPORT_SAMPLES = 50_000
IMPORT_VALUES = 1_000_000
IMPORT_LINES = 1_000_000
# A result takes about 1 KiB for each sample.
JSON_BYTES = 2 * GIB
NESTING = 32
CELLS = 100_000
LAUNCHES = 1_000_000
EVENT_BYTES = 4 * MIB
# An answer may have SHORT_ANSWER_BYTES plus TOKEN_BYTES per requested token, up to ANSWER_BYTES.
# A token's event has some 300 bytes, or 3 KiB with twenty log probabilities.
SHORT_ANSWER_BYTES = MIB
TOKEN_BYTES = 8192
ANSWER_BYTES = 64 * MIB
# This limits what one run of an engine's program may print.
OUTPUT_BYTES = 96 * MIB
# An hour of one card's telemetry takes about 10 MiB.
BUNDLE_BYTES = 256 * MIB
BUNDLE_MEMBERS = 20_000
