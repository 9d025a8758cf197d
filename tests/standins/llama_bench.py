"""A stand-in for a GPU build of llama-bench, and for one that goes wrong.

It draws a known power in each phase, on the cards that CUDA_VISIBLE_DEVICES names.
$FAULT names what goes wrong, in the tests whose prompt has $FAULT_AT tokens or else in all.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

WATTS = {"loading": 90, "warm-up": 400, "depth": 330, "measuring": 250, "idle": 0}


def flag(name):
    return int(sys.argv[sys.argv.index(name) + 1])


def say(text):
    print(text, file=sys.stderr, flush=True)


def phase(name, seconds):
    memory = 0 if name == "idle" or fault == "flat memory" else 3900
    throttle = 0x24 if fault == "hot" else 0x4
    for uuid in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if folder else []:
        with Path(folder, f"curve-{uuid}").open("a") as curve:
            curve.write(f"{time.monotonic()} {WATTS[name]} {memory} {throttle}\n")
    time.sleep(seconds)


if "--help" in sys.argv:
    sys.exit(print("--flash-attn <on|off|auto> --device --load-mode"))

folder, fault = os.environ.get("STANDIN_GPU"), os.environ.get("FAULT")
prompt, output, repeats = flag("-p"), flag("-n"), flag("-r")
if int(os.environ.get("FAULT_AT", prompt)) != prompt:
    fault = None
if (once := os.environ.get("FAULT_WHILE")) and not Path(once).exists():
    fault = None
pause, step = float(os.environ.get("PAUSE_S", "0")), float(os.environ.get("REPEAT_S", "0.02"))

if fault == "slow on the CPU":
    say("ggml_cuda_init: failed to initialize CUDA: unknown error")
    time.sleep(600)
elif fault == "no device":
    say("ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected")
elif flag("-ngl"):
    say(
        "llama_prepare_model_devices: using device CUDA0 (Stand-in (R)) (0000:01:00.0) - 9 MiB free"
    )
    say(f"load_tensors: offloaded {2 if fault == 'spill' else 3}/3 layers to GPU")
    say("load_tensors:        CUDA0 model buffer size =  3577.56 MiB")
say("load_tensors:   CPU_Mapped model buffer size =    70.31 MiB")
say(f"reading {Path.home().parent} for {os.environ.get('MY_API_KEY')} in {os.environ.get('SAY')}")
# The sensors are read ten times a second, and must get to see the weights on the card.
phase("loading", max(pause, 0.3) if folder else pause)
if fault == "out of memory":
    sys.exit("ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory")
if fault == "crash":
    os.kill(os.getpid(), signal.SIGSEGV)
if fault == "hang":
    time.sleep(600)

lengths, kind = [], "prompt" if prompt else "generation"
for index in range(repeats):
    if flag("-d") and not index:
        phase("depth", pause)
    start = time.monotonic_ns()
    say(f"llama-bench: benchmark 1/1: {kind} run {index + 1}/{repeats}")
    phase("measuring" if index else "warm-up", step)
    lengths.append(time.monotonic_ns() - start)
    if fault == "lost" and index == 1:
        Path(folder, "lost").write_text("15")
phase("idle", 0)

row = {"backends": "CUDA", "n_prompt": prompt, "n_gen": output, "samples_ns": lengths}
text = json.dumps(row | ({"samples_ns": None} if fault == "null" else {}))
print({"cut": text[:30], "two rows": f"{text}\n{text}"}.get(fault, text))
sys.exit(1 if fault == "late exit" else 0)
