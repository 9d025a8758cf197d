"""The Apptainer runtime for clusters, which runs the current harness on a benchlock image."""

import csv
import io
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from benchlock import cache
from benchlock.base import shipped
from benchlock.base.errors import BadInputError, MissingRequirementError
from benchlock.base.files import sha256_of
from benchlock.builds import steps, upstream
from benchlock.builds.steps import Command
from benchlock.builds.work import Work
from benchlock.recipes.stack import PREFIX, RECORD, ImageRecord
from benchlock.records.machine import RuntimeInfo
from benchlock.records.plan import HarnessRequest
from benchlock.runtimes.runtime import (
    OUT,
    ReadyStack,
    Runtime,
    RuntimeSetup,
    command_mounts,
    container_inputs,
    harness_process,
    with_container_paths,
)

_SOURCE = re.compile(r"(docker|oras)://|(docker-archive|docker-daemon|oci-archive):")
_GPU_FLAGS = {"cuda": "--nv", "hip": "--rocm", "vulkan": "--rocm"}


def _mount(at: Path, path: Path, *flags: str) -> str:
    """Return a --mount option, written as CSV so that a path may hold commas and colons."""
    text = io.StringIO()
    csv.writer(text).writerow(["type=bind", f"source={path}", f"destination={at}", *flags])
    return f"--mount={text.getvalue().strip()}"


class ApptainerRuntime(Runtime):
    name = "apptainer"

    def __init__(self, setup: RuntimeSetup) -> None:
        super().__init__(setup)
        self._image = image = str(setup.image)
        if not shutil.which("apptainer"):
            raise MissingRequirementError(
                f"--image {image} needs Apptainer. Install it, or load its module."
            )
        self._file = Path(image).expanduser().absolute()
        if _SOURCE.match(image):
            archive = Path(image.partition(":")[2])
            key = sha256_of([image, archive.is_file() and archive.stat().st_mtime_ns])
            self._file = cache.root() / "sif" / key[:16] / "image.sif"
        elif not self._file.is_file():
            raise BadInputError(f"--image {image}: no such file. Check the path.")

    def _needs_conversion(self) -> bool:
        return bool(_SOURCE.match(self._image)) and not cache.is_made(self._file.parent)

    def todo(self, engines: set[str]) -> list[Work]:
        return [upstream.pull_work(self._image)] if self._needs_conversion() else []

    def install(self, engines: set[str]) -> ReadyStack:
        if self._needs_conversion():
            words = ["apptainer", "build", "--disable-cache", str(self._file), self._image]
            cache.made(self._file.parent, lambda _: steps.run(words, "Converting the image"))
        with self._inside({}, {}) as words:
            process = subprocess.run([*words, "cat", RECORD], capture_output=True, check=False)
        if process.returncode:
            output = process.stderr.decode(errors="replace").strip()[-200:]
            raise MissingRequirementError(
                f"Apptainer cannot read {RECORD} in {self._image}: {output}. "
                "Check that `apptainer exec` works here, and that the image was made from images/."
            )
        record = ImageRecord.model_validate_json(process.stdout)
        self.setup.target.require_fit(self._image, record.stack)
        version = subprocess.check_output(["apptainer", "version"], text=True).strip()
        runtime = RuntimeInfo(name=self.name, version=version)
        return self._from_image(self._image, record, runtime, engines)

    @contextmanager
    def _inside(
        self, reads: Mapping[Path, Path], writes: Mapping[Path, Path], *flags: str
    ) -> Iterator[list[str]]:
        """Yield the start of a command line that runs a program inside the image."""
        mounts = [_mount(at, path, "ro") for at, path in reads.items()]
        mounts += (_mount(at, path) for at, path in writes.items())
        with tempfile.TemporaryDirectory(prefix="benchlock-") as scratch:
            fixed = ["--containall", "--no-eval", f"--workdir={scratch}", *flags]
            yield ["apptainer", "--quiet", "--nocolor", "exec", *fixed, *mounts, str(self._file)]

    def call(self, command: Command, image: str | None) -> None:
        with self._inside(*command_mounts(command), f"--pwd={command.cwd}") as words:
            settings = map("=".join, command.env.items())
            steps.run([*words, "env", *settings, *command.words], command.purpose)

    def execute(self, request: HarnessRequest) -> None:
        code = {PREFIX / "harness/benchlock": shipped.PACKAGE, PREFIX / "schemas": shipped.SCHEMAS}
        reads = container_inputs(request) | code
        flags = [_GPU_FLAGS[self.setup.target.backend]] if self.setup.target.gpus else []
        with (
            self._inside(reads, {OUT: request.folder}, *flags) as words,
            harness_process([*words, "python"]) as run,
        ):
            run(with_container_paths(request), request.folder)
