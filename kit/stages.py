"""The kit's steps. Each returns its outcome and a line about it, and may be stopped at any time."""

import os
import shlex
import shutil
import site
import sys
import time
import tomllib
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import tomli_w

import programs
import toolchain
from benchlock.base.errors import NOT_GOOD, MissingRequirementError
from benchlock.base.shipped import MANIFESTS, ROOT

Outcome = tuple[Literal["done", "skipped", "failed"], str]
NO_GPU: Outcome = ("skipped", "it needs a GPU")
MODELS = {"7b": "random weights in Llama 2 7B's shape", "toy": "a toy model with random weights"}


@dataclass(frozen=True)
class Stages:
    """The kit's steps as methods, with the folders and the toolchain that they share."""

    work: Path
    run: Path
    """The folder for this combination of kit, backend and model."""
    tools: toolchain.Toolchain
    size: str
    own_path: str
    """The machine's own $PYTHONPATH."""

    @property
    def notes(self) -> Path:
        return self.run / "notes"

    @property
    def model_file(self) -> Path:
        return self.work / f"random-{self.size}.Q4_0.gguf"

    @property
    def binaries(self) -> Path:
        return self.work / "build/bin"

    def idle(self, log: Path) -> Outcome:
        programs.call([sys.executable, "-m", "benchlock", "doctor"], log.with_stem("doctor"))
        return self._read("idle", log)

    def _read(self, name: str, log: Path) -> Outcome:
        folder = self.notes / "sensors" / name
        if programs.call([sys.executable, ROOT / "kit/readings.py", folder], log):
            return "failed", f"the sensors could not be read{programs.tail(log)}"
        return "done", f"sensors/{name}"

    def compile(self, log: Path) -> Outcome:
        toolchain.build(self.tools, self.work / "llama.cpp", self.binaries.parent, log)
        return "done", f"llama.cpp for {self.tools.backend}"

    def model(self, log: Path) -> Outcome:
        partial = self.model_file.with_suffix(".partial")
        advice = "Free some space, or name another disk with --work."
        programs.require(
            [sys.executable, ROOT / "tests/generated.py", self.size, partial], log, advice
        )
        partial.replace(self.model_file)
        return "done", MODELS[self.size]

    def load(self, log: Path) -> Outcome:
        endless = "-p 0 -n 128 -r 1000000 --progress".split()
        command: programs.Words = [self.binaries / "llama-bench", "-m", self.model_file, *endless]
        with programs.started(command, log) as bench:
            while bench.poll() is None and "generation run" not in programs.tail(log):
                programs.heed_stop()
                time.sleep(programs.POLL_S)
            outcome = self._read("load", log.with_stem("load-sensors"))
            if bench.poll() is not None:
                return "failed", f"llama-bench ended before the readings{programs.tail(log)}"
        return outcome

    def _check(self, chosen: str, log: Path, env: dict[str, str]) -> Outcome:
        command: programs.Words = [
            *(sys.executable, "-m", "pytest", ROOT / "tests/test_on_gpu.py", "-m", "gpu"),
            *("-k", chosen, "--basetemp", self.run / log.stem, "--tb=short", "--color=no"),
        ]
        code = programs.call(command, log, env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
        marks = ("Proved: ", "FAILED ", "ERROR ", "SKIPPED ")
        said = [f"\n  {line}" for line in programs.last_call(log) if line.startswith(marks)]
        return "failed" if code else "done", f"logs/{log.name}{''.join(said) or programs.tail(log)}"

    def gpu_check(self, log: Path) -> Outcome:
        if self.tools.backend == "cpu":
            return NO_GPU
        paths = {"BENCHLOCK_LLAMA_CPP": self.binaries, "BENCHLOCK_CHECK_MODEL": self.model_file}
        return self._check("not pytorch", log, {name: str(path) for name, path in paths.items()})

    def pytorch(self, log: Path) -> Outcome:
        if self.tools.backend == "cpu":
            return NO_GPU
        if lacks := [name for name in ("torch", "transformers") if not find_spec(name)]:
            return "skipped", f"{sys.executable} has no {' or '.join(lacks)}"
        return self._check("pytorch", log, {"BENCHLOCK_PYTORCH": str(self.own_python())})

    def own_python(self) -> Path:
        """Return a prefix whose Python sees the machine's packages, and none of the kit's.

        An engine gets neither $PYTHONPATH nor $HOME, and a link to a venv's Python leaves the venv.
        """
        user = site.getusersitepackages() if site.ENABLE_USER_SITE else ""
        more = "".join(f":{path}" for path in (self.own_path, user) if path)
        python = self.work / "pytorch/bin/python"
        python.parent.mkdir(parents=True, exist_ok=True)
        python.write_text(
            f'#!/bin/sh\nexport PYTHONPATH="$PYTHONPATH"{shlex.quote(more)}\n'
            f'exec {shlex.quote(sys.executable)} "$@"\n'
        )
        python.chmod(0o755)
        return python.parents[1]

    def _manifest(self) -> Path:
        """Write `standard` under another name, so that its model is not taken for the real one."""
        data = tomllib.loads((MANIFESTS / "standard.toml").read_text(encoding="utf-8"))
        # Nobody will reproduce it.
        del data["tolerance_percent"]
        data["name"] = "standard-generated"
        data["description"] = f"The cells of standard, on {MODELS[self.size]}."
        data["models"] = {
            f"random-{self.size}": {"path": os.path.relpath(self.model_file, self.run)}
        }
        data["engines"] = {"llama": {"kind": "llama.cpp", "path": "../build/bin"}}
        # Random weights write no text to check. The result says that none was checked.
        data["benchmarks"] = [table | {"probe": False} for table in data["benchmarks"]]
        path = self.run / "standard-generated.toml"
        path.write_text(tomli_w.dumps(data), encoding="utf-8")
        return path

    def standard(self, log: Path) -> Outcome:
        out = self.run / "standard"
        hardware = "cpu" if self.tools.backend == "cpu" else "gpu"
        command: list[str | Path] = [sys.executable, "-m", "benchlock", "run", self._manifest()]
        command += ["--hardware", hardware, "--runtime", "native", "--out", out]
        if (out / "plan.json").exists():
            command.append("--resume")
        else:
            shutil.rmtree(out, ignore_errors=True)
        if (code := programs.call(command, log)) not in (0, NOT_GOOD):
            raise MissingRequirementError(
                f"standard stopped. To start it anew, remove {out}.{programs.tail(log)}"
            )
        return "failed" if code else "done", "runs/standard"

    def run_folders(self) -> dict[str, Path]:
        # pytest makes links to its latest folders, which would list those twice.
        runs = {"standard": self.run / "standard"} | {
            f"{out.parents[1].name}-{out.parent.name}": out
            for out in self.run.glob("*/*/out")
            if not out.parent.is_symlink()
        }
        return {name: folder for name, folder in runs.items() if (folder / "plan.json").exists()}
