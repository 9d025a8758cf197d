"""Measure the CPU time that sampling takes: `python benchmarks/sampling.py [SECONDS]`.

The script samples the CPU and then each GPU, as a launch does, and does nothing else.
"""

import sys
import time

from benchlock.telemetry import sampler
from benchlock.telemetry.survey import MachineInfo

MAX_CORE_SHARE = 0.01


def main() -> None:
    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 10
    shares = []
    gpus = [sampler.gpu_source(gpu.facts, gpu.address) for gpu in MachineInfo.take().gpus]
    for source in (sampler.cpu_source(in_container=False), *gpus):
        with sampler.sampling([source], time.monotonic_ns) as traces:
            before = time.process_time()
            time.sleep(seconds)
            shares.append((time.process_time() - before) / seconds)
        [trace] = traces
        rate = len(trace.readings or trace.activity) / seconds
        print(f"{trace.device}: {rate:.1f} readings a second, {shares[-1]:.2%} of a core")
    sys.exit(max(shares) >= MAX_CORE_SHARE)


if __name__ == "__main__":
    main()
