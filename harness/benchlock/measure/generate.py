"""The `generate` workload: one request at a time."""

from benchlock.engines.adapter import Server, Task
from benchlock.measure.prompts import Prompts
from benchlock.spec.samples import Sample


def measure(task: Task, server: Server, prompts: Prompts) -> list[Sample]:
    params = task.params
    words = prompts.words_for(
        params.prompt_tokens or 1, lambda text: server.generate(text, 1)["prompt_tokens"]
    )
    samples = []
    for index in range(params.warmup + task.repeats):
        cold = params.start == "cold"
        if cold:
            server.unload()
        fields = server.generate(prompts.fresh(words), params.output_tokens or 1)
        loaded = server.load_ns if cold or index == 0 else None
        samples.append(task.sample(index, load_ns=loaded, **fields))
    return samples
