"""Run by the engine's own Python: torch_tools.py weights|greedy|waits FOLDER"""

import json
import sys
from itertools import islice

import torch
import transformers


def weights(folder):
    """Beside its config, and a copy in which one weight is no number."""
    torch.manual_seed(1)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    model.model.norm.weight.data[0] = float("nan")
    model.save_pretrained(f"{folder}-broken")


def greedy(folder):
    """The worker's tokens for a batch, and those of `generate`."""
    from benchlock.engines.torch_worker.workloads import greedy

    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = torch.randint(3, 200, (3, 40), generator=torch.Generator().manual_seed(0))
    ours = torch.tensor(list(islice(greedy(model, prompts), 24))).T
    model.generation_config.eos_token_id = None
    theirs = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), do_sample=False, max_new_tokens=24
    )
    print(json.dumps([ours.tolist(), theirs[:, 40:].tolist()]))


def waits(folder):
    """The order of passes, waits and readings of the clock, on a GPU that is really the CPU."""
    from benchlock.engines.torch_worker import device, job, workloads

    events = []
    torch.cuda.synchronize = lambda: events.append("wait")
    job.Job.now = lambda _: events.append("clock") or 0
    device.Device.name = "cpu"
    settings = {"on_gpu": True, "batch_size": 1, "length": 4, "output_tokens": 3}
    asked = job.Job(**dict.fromkeys(job.Job.__annotations__) | settings | {"optimizer": "sgd"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.register_forward_hook(lambda *_: events.append("pass"))
    for kind in (workloads.Training, workloads.Generation):
        events.clear()
        kind(asked, device.Device(asked, "86"), model).repeat(0)
        print(" ".join(events))


globals()[sys.argv[1]](sys.argv[2])
