"""The names of formats that are not read, so that a refusal can say what the file is."""

import re
from contextlib import suppress
from pathlib import Path

_FILES = {
    b"PK\x03\x04": "a workbook or ZIP archive. Save its sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or plain text",
    b"\x1f\x8b": "a gzip archive. Unpack it, or open a bundle with `benchlock show`",
    b"SQLite format 3": "an SQLite database. Import what `sqlite3 FILE .dump` prints",
    b"%PDF": "a PDF. Paste its table into a text file",
    b"{\\rtf": "an RTF document. Save it as plain text",
    b"\x89PNG": "a PNG image. Ask for its text",
    b"\xff\xd8\xff": "a JPEG image. Ask for its text",
    b"GGUF": "a GGUF model. Measure it with `benchlock run`",
}
_TEXTS = {
    r'"benchlock_version"': "a result of benchlock's own (`benchlock show` opens it)",
    r"(?i)<(?:!doctype html|html|table)\b": "HTML",
    r"<\?xml": "XML",
    r"Serving Benchmark Result|\"(?:mean_ttft_ms|request_throughput)\"": (
        "the output of vLLM's or SGLang's serving benchmark"
    ),
    r"Throughput: [\d.]+ requests/s|\"requests_per_second\"": "the output of vllm bench throughput",
    r"(?m)^(?:prompt )?eval rate:|\"eval_duration\"": "the output of Ollama",
    r"Final estimate: PPL|Mean +KLD": "the output of llama-perplexity",
    r"eval time += |\"predicted_per_second\"|\[ Prompt: [\d.,]+ t/s": (
        "the timings of llama-cli or llama-server"
    ),
    r"tokens-per-sec|prompt_tps=": "the output of MLX",
    r"(?i)\blocalscore\b": "the output of LocalScore",
    r"(?i)genai-perf|aiperf|Time To First Token \(ms\)": "the output of GenAI-Perf or AIPerf",
    r"(?i)\bguidellm\b": "the output of GuideLLM",
    r"results_ttft_s": "the output of LLMPerf",
    r"runs - +[\d.]+ us/run": "the output of test-backend-ops",
    r"\| *(?:pp|tg) ?\d+ t/s *\|": "a scoreboard's summary, with a column for each test",
    r"(?m)^[- ]*avg_ts: ": "YAML",
}
# A format shows itself at a file's start or end.
_LOOKED_AT = 200_000


def kind_of_file(path: Path) -> str | None:
    """Name a binary format by its first bytes, and say what to do with such a file."""
    start = b""
    if path.is_file():  # A pipe can be read only once.
        with suppress(OSError), path.open("rb") as file:
            start = file.read(16)
    return next((name for magic, name in _FILES.items() if start.startswith(magic)), None)


def name_of(text: str) -> str | None:
    """Name the other tool or the text format that a text comes from, if it is a known one."""
    ends = text[:_LOOKED_AT] + text[_LOOKED_AT:][-_LOOKED_AT:]
    return next((name for sign, name in _TEXTS.items() if re.search(sign, ends)), None)
