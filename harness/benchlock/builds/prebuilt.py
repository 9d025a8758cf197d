"""Chooses the conda-forge build of llama.cpp that `--prebuilt` uses."""

from benchlock.base.errors import MissingRequirementError
from benchlock.hardware.doctor import driver_branch
from benchlock.hardware.target import Target
from benchlock.recipes.build_inputs import BuildInputs
from benchlock.recipes.pins import PrebuiltPin, pins


def _needs_ptx(pin: PrebuiltPin, target: Target) -> bool:
    return any(gpu.architecture not in pin.machine_code for gpu in target.hardware.gpus)


def fits(lock: str, target: Target) -> bool:
    pin = pins().prebuilt[lock]
    gpus = target.hardware.gpus
    if pin.backend != target.backend:
        return False
    driver = pin.driver
    if _needs_ptx(pin, target):
        if not pin.ptx or any(int(gpu.architecture or 0) < int(pin.ptx) for gpu in gpus):
            return False
        driver = pin.ptx_driver
    # A GPU that is absent, as in a dry run for another machine, has no driver.
    return all(driver_branch(gpu) >= driver for gpu in gpus if gpu.driver)


def _best(target: Target) -> str | None:
    """Choose a build, preferring machine code to PTX, which every new container would compile."""
    locks = [lock for lock in pins().prebuilt if fits(lock, target)]
    return min(locks, key=lambda lock: _needs_ptx(pins().prebuilt[lock], target), default=None)


def lock_for(target: Target) -> str:
    if lock := _best(target):
        return lock
    why = "and its driver" if target.backend == "cuda" else "(they are for CPUs and NVIDIA's cards)"
    raise MissingRequirementError(
        f"--prebuilt: no prebuilt llama.cpp fits the {target.hardware.title} {why}. "
        "Drop it to compile the pinned one, or run `quick`, which compiles nothing."
    )


def notes(given: BuildInputs, target: Target, may_offer: bool) -> list[str]:
    """Return what the user should know about prebuilt engines before the run."""
    if given.prebuilt and _needs_ptx(pins().prebuilt[given.prebuilt], target):
        return ["The driver compiles this build's kernels for the GPU first, which takes minutes."]
    if may_offer and _best(target):
        how = "2 to 2.8 times slower" if target.backend == "cpu" else "older"
        return [f"--prebuilt gives a first figure with no compile, from a build that is {how}."]
    return []
