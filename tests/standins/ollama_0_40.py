"""`ollama serve` as of 0.40, which runs llama-server and converts older weights on first loading.

Its log, its options and its conversion follow llm/llama_server.go, server/routes.go and
compatmigrate/migrate.go of Ollama, and tools/server/server-context.cpp of llama.cpp. A word is a
token. The words in $STANDIN_AS say what the model is like:

    drafts    its tag has draft_num_predict = 4, and drafting doubles its speed
    legacy    its weights are converted in the background
    blocking  they are converted before the loading instead, as in later versions
    one-slot  the scheduler gives it one slot, as it does Qwen3.5
    dies      llama-server dies between two requests

Each conversion adds a line to the file $CONVERSIONS.
"""

import itertools
import json
import os
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOW = os.environ.get("STANDIN_AS", "").split(",")
STORE = Path(os.environ.get("OLLAMA_MODELS", "."))
CONVERTED = "cd" * 32
LISTED = STORE / "manifests-v2/ollama.com/library/model/latest"
CONVERSION_S = 0.7
runner = {}
tasks = itertools.count()
converting = threading.Lock()


def log(message, **fields):
    more = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
    print(f'time=0 level=INFO source=x.go:1 msg="{message}"{more}', file=sys.stderr, flush=True)


def weights():
    if LISTED.exists():
        return CONVERTED
    manifest = STORE / "manifests/registry.ollama.ai/library/model/latest"
    if not manifest.exists():
        return "ab" * 32
    return json.loads(manifest.read_text())["layers"][0]["digest"].removeprefix("sha256:")


def convert():
    if LISTED.exists() or not converting.acquire(blocking=False):
        return
    log("starting local compat GGUF migration", model="model")
    with Path(os.environ["CONVERSIONS"]).open("a") as record:
        record.write("converted\n")
    time.sleep(CONVERSION_S)
    log("completed local compat GGUF migration", model="model")
    LISTED.parent.mkdir(parents=True)
    LISTED.write_text("{}")


def load(options):
    if "blocking" in HOW:
        convert()
    elif "legacy" in HOW:
        threading.Thread(target=convert).start()
    drafts = options.get("draft_num_predict", 4) if "drafts" in HOW else 0
    wanted = {"weights": weights(), "drafts": drafts, "context": options.get("num_ctx")}
    if wanted.items() <= runner.items():
        return
    slots = 1 if "one-slot" in HOW else os.environ.get("OLLAMA_NUM_PARALLEL", "1")
    command = f"/lib/ollama/llama-server --model sha256-{weights()} -c 512 -np {slots}"
    command += f" --spec-type draft-mtp --spec-draft-n-max {drafts}" if drafts else ""
    log("starting llama-server", cmd=command)
    runner.update(wanted, cache=[])


def generate(body):
    """Yield the events of an answer, as in the versions that do not count cached tokens."""
    options = body["options"]
    load(options)
    prompt = body["prompt"].split()
    alike = map(str.__eq__, prompt[:-1], runner["cache"])
    cached = sum(itertools.takewhile(bool, alike))
    runner["cache"] = prompt
    slot = f"slot   operator(): id  0 | task {next(tasks)} |"
    lines = [f"{slot} new prompt, n_ctx_slot = 512, n_keep = 4, task.n_tokens = {len(prompt)}"]
    lines += (f"{slot} cached n_tokens = {n}, memory_seq_rm [{n}, end)" for n in (cached, 999))
    print(*lines, sep="\n", file=sys.stderr, flush=True)
    step_s = 0.001 if runner["drafts"] else 0.002
    count = options["num_predict"]
    for number in range(count):
        time.sleep(step_s)
        yield {"response": f" {number},"}
    yield {
        "done": True,
        "done_reason": "length",
        "load_duration": 1000,
        "prompt_eval_count": len(prompt),
        "prompt_eval_duration": 1_000_000 * (len(prompt) - cached),
        "eval_count": count,
        "eval_duration": round(1e9 * step_s * max(1, count - 1)),
    }
    if body["keep_alive"] == 0 or ("dies" in HOW and count > 1):
        runner.clear()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, events):
        self.send_response(200)
        self.end_headers()
        for event in events:
            self.wfile.write(json.dumps(event).encode() + b"\n")

    def do_GET(self):
        listed = [{"name": "model:latest", "context_length": runner.get("context")}]
        routes = {
            "/api/version": {"version": "0.40.1"},
            "/api/tags": {"models": listed},
            "/api/ps": {"models": listed if runner else []},
        }
        self.answer([routes[self.path]])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/api/show":
            shown = {"modelfile": f"FROM /blobs/sha256-{weights()}\n"}
            shown["runner"] = "llamacpp" if LISTED.exists() else "ggml"
            shown["details"] = {"family": "gemma3" if "legacy" in HOW else "llama"}
            shown["parameters"] = f"{'draft_num_predict':30} 4" if "drafts" in HOW else ""
            self.answer([shown])
        elif "prompt" not in body:
            runner.clear()
            self.answer([{"done": True, "done_reason": "unload"}])
        else:
            self.answer(generate(body) if body["stream"] else list(generate(body))[-1:])


if __name__ == "__main__":
    if sys.argv[1:] != ["serve"]:
        sys.exit(print("ollama version is 0.40.1"))
    port = int(re.sub(r".*:", "", os.environ["OLLAMA_HOST"]))
    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
