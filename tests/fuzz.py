"""Each parser that the project wrote, as a function that returns what it read.

A parser may refuse its input only with its own error, which gives None here.

With atheris installed: python tests/fuzz.py TARGET -max_total_time=600
test_fuzz.py runs the seeds, and every input that ever broke a parser.
"""

import gzip
import json
import sys
import tempfile
from array import array
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["benchlock"]) if __name__ == "__main__" else nullcontext():
    from benchlock.base import shipped
    from benchlock.base.errors import BenchlockError, LaunchError
    from benchlock.bundle import archive, signing
    from benchlock.bundle.importers import reader, result
    from benchlock.engines import command, ggml_log, ollama, openai, paiml
    from benchlock.engines.adapter import Pace
    from benchlock.engines.client.endpoint import Endpoint
    from benchlock.engines.client.receiver import Exchange
    from benchlock.engines.llama_cpp import llama_flags
    from benchlock.engines.process import Line, Output
    from benchlock.manifest import fleet, matrix
    from benchlock.manifest.engine import Engine
    from benchlock.records.samples import Evidence, Sample
    from benchlock.report.formats import FORMATS
    from benchlock.run.read import open_manifest

SCRATCH = tempfile.TemporaryDirectory()
FILE = Path(SCRATCH.name, "input.toml")
TIMES = {"launch": 0, "repeat": 0, "warmup": False}
ENGINES = [
    Engine(kind="command", command=["x"], **how)
    for how in (
        {},
        {"patterns": [r"(?P<output_tokens>\S+) tokens in (?P<decode_ms>\S+) ms"]},
        {"json": {"text": "a.0.text", "decode_tok_s": "a.-1.rate"}},
    )
]


def _or_none(error, read, *arguments):
    with suppress(error):
        return read(*arguments)
    return None


def stream(data):
    """Any server's answer gives a sample that can be stored. The text of event good reply."""
    texts = {}
    for kind in (openai.OpenAi, ollama.Ollama, paiml._Realizar):  # noqa: SLF001
        server = kind.__new__(kind)
        task = SimpleNamespace(weights=None, evidence=Evidence(), note=Evidence)
        vars(server).update(endpoint=Endpoint("", 1), _loaded=True, task=task)
        cuts = array("q", [len(data) // 2, len(data)])
        exchange = Exchange(status=200, body=bytearray(data), stamps=cuts, lengths=cuts)
        reply = server.reply(exchange, Pace())
        sample = Sample(**TIMES, **reply.fields)
        sample.model_dump_json()
        reply.text.encode()
        if not sample.error:
            texts[kind.__name__] = reply.text
    return texts


def printed(data):
    """What a command, llama.cpp or Ollama prints: the figures, and the evidence."""
    text = data.decode(errors="replace")
    output = Output([Line(0, line, True) for line in text.split("\n")], [])
    read = {}
    for engine in ENGINES:
        with suppress(LaunchError):
            figures = command.read(engine, output)
            read |= figures
            figures.pop("text", "").encode()
            Sample(**TIMES, start_ns=0, end_ns=1, **command.as_fields(figures)).model_dump_json()
    evidence = Evidence(**ggml_log.read_ollama(text))
    llama_flags.known_to(text, ["--mmap", "0", "-x"])
    return read | json.loads(evidence.model_dump_json(exclude_defaults=True))


def pasted(data):
    """Each cell's model and rates."""
    imported = None
    with suppress(BenchlockError):
        imported = result.result_of(reader.read(data.decode("latin-1"), "in"), "in", None)
        for name in ("json", "md", "csv", "scoreboard"):
            FORMATS[name](imported)
    return imported and [
        (cell.imported.look.name, *(round(metric.mean, 2) for metric in cell.metrics.values()))
        for cell in imported.cells
    ]


def bundle(data):
    """As an archive, the check of its hashes. As a list of signers, their names."""
    FILE.write_bytes(gzip.compress(data, 0))
    checked = _or_none(archive.FlawError, lambda: signing.check_hashes(archive.unpacked(FILE)))
    _or_none(archive.FlawError, signing.check_nothing_unlisted, {signing.SUMS: data})
    FILE.write_bytes(data)
    allowed = _or_none(BenchlockError, signing.allowed_signers, FILE, None) or ""
    return checked or [line.split()[0].decode() for line in allowed.encode().splitlines()]


def typed(data):
    """The first line is a --set, --only and --host, and the rest a manifest or a fleet file.

    Gives the number of cells, and of hosts in the line and in the file.
    """
    first, _, rest = data.partition(b"\n")
    word = first.decode(errors="surrogateescape").replace("\0", "")
    words, cells = [word] if word else [], None
    FILE.write_bytes(rest)
    with suppress(BenchlockError):
        manifest = open_manifest(str(FILE)).variant(["p40"], words)
        manifest.model_dump_json()
        cells = matrix.expand(manifest, matrix.MachineDefaults())
        matrix.select(cells, words)
    hosts = [
        _or_none(BenchlockError, fleet.members, *arguments)
        for arguments in (([word], None), ((), FILE))
    ]
    return tuple(None if items is None else len(items) for items in (cells, *hosts))


def _events(*events, frame="data: {}\n\n"):
    return "".join(frame.format(json.dumps(event)) for event in events).encode()


_KEY = "ssh-ed25519 AAAA" + "C3NzaC1lZDI1NTE5" * 4
_ROW = {"model_type": "m", "n_prompt": 0, "n_gen": 9, "avg_ns": 10**9, "avg_ts": 9, "n_depth": 0}
_ROW |= {"stddev_ts": 1, "model_size": 9, "test_time": "2026-01-01T00:00:00Z", "n_gpu_layers": 9}
_MANIFEST = b"""schema = 1
name = "n"
models.m = { path = "m.gguf" }
prompts.p.text = "hi"
engines.e = { kind = "command", command = ["x", "{model}"], patterns = ['(?P<load_s>.)'] }
engines.t = { kind = "openai", url = "http://a:1/v1" }
hardware.p40.benchmarks.0.rate = 2
hosts.h.models.m.ollama = "t"
[[benchmarks]]
workload = ["serve", "train"]
concurrency = [1, 2]
exclude = [{ engine = "e" }]
"""
SEEDS = {
    stream: [
        _events(
            {"choices": [{"delta": {"content": "a"}}], "usage": {"completion_tokens": 1}},
            {"choices": [{"text": "b", "finish_reason": "stop"}], "timings": {"prompt_n": 2}},
            {"usage": {"prompt_tokens_details": {"cached_tokens": 1}}},
        )
        + b"data: [DONE]\n\n",
        _events(
            {"response": "a"}, {"done": True, "eval_count": 2, "done_reason": "x"}, frame="{}\n"
        ),
        _events({"num_generated": 1, "token_ids": [1, 2], "text": "a"}, frame="{}"),
        b'event: error\ndata: {"error": {"message": "\\u0041"}}',
    ],
    printed: [
        b'12 tokens in 1,000.5 ms\n{"a": [{"text": "\\u0041", "rate": 2}], "decode_s": 1}',
        b"offloaded 3/3 layers to GPU\nCUDA0 model buffer size = 1.5 MiB\n"
        b'using device CUDA0 (A) (b) - 1 MiB free\n"model weights" device=C size="1.5 GiB"\n'
        b'"inference compute" library=cuda description="A"\nParallel:1\n -m, --mmap <0|1>\n'
        b"system_info: a CPU : AVX = 1\nflash_attn = enabled",
    ],
    pasted: [
        b"Device 0: A, \n| model | size | params | backend | ngl | fa | test | t/s |\n"
        b"| m | 3.5 GiB | 6 B | CUDA | 99 | 1 | tg128 @ d8 | 22.25 \xb1 0.25 |\nbuild: a1 (4)",
        _events(_ROW | {"samples_ns": [10**9, 10**9 + 9], "type_k": "f16"}, frame="{}\n"),
        f"{','.join(_ROW)}\n{','.join(map(str, _ROW.values()))}\n".encode(),
    ],
    bundle: [
        gzip.decompress(archive.packed({signing.SUMS: signing.text_for({"a": b""}), "a": b""}))[
            :2560
        ],
        f'# c\nme namespaces="x" {_KEY}\n{_KEY} c'.encode(),
        json.dumps([{"key": _KEY}]).encode(),
    ],
    typed: [
        b"benchmarks[0].concurrency=4\n" + _MANIFEST,
        b"models.m.hub=a/b\n" + _MANIFEST,
        b"workload=train\n" + (shipped.MANIFESTS / "train-and-infer.toml").read_bytes(),
        b'a=ssh://me@[::1]:22\n[hosts.a]\naddress = "http://a/v1"\nmodels.m = "t"',
    ],
}

if __name__ == "__main__":
    target, corpus = globals()[sys.argv.pop(1)], Path(SCRATCH.name, "corpus")
    corpus.mkdir()
    for number, seed in enumerate(SEEDS[target]):
        (corpus / str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, "-max_len=4096", "-timeout=20", str(corpus)], target)
    atheris.Fuzz()
