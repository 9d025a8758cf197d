"""Run the kit's remaining steps until the time is up, and always write the results so far."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import benchlock
import parcel
import programs
import toolchain
from benchlock.base.errors import NOT_GOOD, BenchlockError
from benchlock.base.files import write_atomically
from benchlock.report.formats import FORMATS
from benchlock.telemetry.survey import MachineInfo
from stages import MODELS, Stages

STEPS = ("idle", "compile", "model", "load", "gpu-check", "pytorch", "standard")
STOPS = (signal.SIGALRM, signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
State = dict[str, dict[str, Any]]


def _run_steps(stages: Stages, state: State, file: Path, again: bool) -> None:
    for name in STEPS:
        step = state[name]
        # Asking the build tool is quick, and another run may have built for another backend.
        is_due = name == "compile" or (name == "model" and not stages.model_file.exists())
        if step["outcome"] == "done" and not is_due:
            continue
        if step["outcome"] == "failed" and not again:
            continue
        print(f"Step {STEPS.index(name) + 1} of {len(STEPS)}: {name}", flush=True)
        began = time.monotonic()
        log = stages.notes / "logs" / f"{name}.log"
        step |= {"outcome": "unfinished", "detail": ""}
        try:
            step["outcome"], step["detail"] = getattr(stages, name.replace("-", "_"))(log)
        finally:
            step["seconds"] += time.monotonic() - began
            write_atomically(file, json.dumps(state, indent=1))


def _summary(stages: Stages, state: State) -> str:
    lines = [
        f"{name:<10} {step['outcome']:<10} {step['seconds']:5.0f} s  {step['detail']}".rstrip()
        for name, step in state.items()
    ]
    if state["standard"]["outcome"] in ("done", "failed"):
        lines += ["", FORMATS["table"](benchlock.load(stages.run / "standard")).rstrip()]
    lines += ["", f"The model is {MODELS[stages.size]}, not Llama 2. Its output was not checked."]
    if stages.tools.backend == "cpu":
        lines.append(f"Nothing was proved about a GPU: {stages.tools.about}.")
    return "\n".join(lines) + "\n"


def main(options: argparse.Namespace, kit: str, paths: list[str], began: float) -> int:
    work = options.work
    own_path = os.environ.get("PYTHONPATH", "")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (*paths, own_path)))
    os.environ |= {"BENCHLOCK_CACHE": str(work / "cache"), "PYTHONUNBUFFERED": "1"}
    os.environ.pop("BENCHLOCK_FLEET", None)
    if options.cpu:
        tools = toolchain.Toolchain("cpu", "--cpu was given")
    else:
        tools = toolchain.choose([gpu.facts for gpu in MachineInfo.take().gpus])
    size = "toy" if options.small or tools.backend == "cpu" else "7b"
    stages = Stages(work, work / f"run-{kit}-{tools.backend}-{size}", tools, size, own_path)
    print(f"Running on {tools.backend}: {tools.about}.", flush=True)

    file = stages.notes / "kit.steps.json"
    (stages.notes / "logs").mkdir(parents=True, exist_ok=True)
    if not file.exists():
        to_do = {"outcome": "to do", "detail": "", "seconds": 0}
        write_atomically(file, json.dumps(dict.fromkeys(STEPS, to_do), indent=1))
    state: State = json.loads(file.read_bytes())
    # Children would import from the caller's folder, and CMake would ask its git repository.
    os.chdir(work)
    try:
        for number in STOPS:
            # nohup has set SIGHUP to be ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: programs.stop.set())
        if options.minutes:
            left = began + 60 * options.minutes - time.monotonic()
            signal.setitimer(signal.ITIMER_REAL, max(left, 0.001))
        _run_steps(stages, state, file, options.again)
        failed = any(step["outcome"] == "failed" for step in state.values())
        code = NOT_GOOD if failed else 0
        last = "A step failed; --again repeats it." if failed else "The kit has run to its end."
    except programs.StoppedError:
        code, last = os.EX_TEMPFAIL, "Stopped before the end. Run the same command again to go on."
    except BenchlockError as error:
        code, last = error.exit_code, f"error: {error}"

    summary = _summary(stages, state)
    write_atomically(stages.notes / "summary.txt", f"{summary}{last}\n")
    parcel.write(stages.notes, stages.run_folders(), options.out, options.archive)
    print(f"\n{summary}To send back: {options.out}, or {options.archive}", flush=True)
    print(last, file=sys.stderr)
    return code
