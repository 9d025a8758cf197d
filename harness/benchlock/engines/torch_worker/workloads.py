"""The two workloads that the worker times: generation and training."""

import inspect
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from .device import Device
from .job import Job, LacksError

OPTIMIZERS: dict[str, Callable[[Any], Any]] = {
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=1e-4, fused=True),
    "adafactor": lambda weights: torch.optim.Adafactor(weights, lr=1e-3),
    "sgd": lambda weights: torch.optim.SGD(weights, lr=1e-3),
}
# With PyTorch's default scale of 65,536, the first steps would overflow and be skipped.
LOSS_SCALE = 128


def greedy(model: Any, prompts: torch.Tensor) -> Iterator[list[int]]:
    """Yield the next token of each sequence, copied to the host as a streaming server would."""
    parameters = inspect.signature(model.forward).parameters
    options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
    tokens = prompts
    while True:
        with torch.inference_mode():
            output = model(input_ids=tokens, use_cache=True, **options)
            tokens = output.logits[:, -1].argmax(-1, keepdim=True)
        if getattr(output, "past_key_values", None) is None:
            raise LacksError("this model keeps no KV cache")
        options["past_key_values"] = output.past_key_values
        yield tokens[:, 0].tolist()


class Generation:
    """Greedy generation with a KV cache. An end-of-text token does not stop it."""

    def __init__(self, job: Job, device: Device, model: Any) -> None:
        self._job = job
        self._device = device
        self._model = model.eval()

    def repeat(self, index: int) -> dict[str, Any]:
        prompts = self._device.random_tokens(self._model, self._job, seed=index)
        now = self._device.now
        stream = greedy(self._model, prompts)
        start = now()
        first_tokens = len(next(stream))
        first = now()
        later_tokens = sum(map(len, islice(stream, self._job.output_tokens - 1)))
        last = now() if later_tokens else first
        return {
            "start_ns": start,
            "end_ns": last,
            "prompt_tokens": prompts.numel(),
            "prefill_ns": first - start,
            "output_tokens": first_tokens + later_tokens,
            "decode_tokens": later_tokens,
            "decode_ns": last - first,
            "first_token_ns": first,
            "last_token_ns": last,
        }

    def holds(self) -> dict[str, tuple[int, int]]:
        prompts = self._device.random_tokens(self._model, self._job, seed=0)
        return {"prefill": self._device.hold(lambda: next(greedy(self._model, prompts)))}


class Training:
    """Training steps that all use the same batch, so that the loss must fall."""

    def __init__(self, job: Job, device: Device, model: Any) -> None:
        self._device = device
        self._model = model.train()
        self._is_mixed = job.dtype == "float16"
        if job.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        elif model.is_gradient_checkpointing:
            model.gradient_checkpointing_disable()
        self._batch = device.random_tokens(model, job, seed=0)
        self._optimizer = OPTIMIZERS[job.optimizer](model.parameters())
        self._scaler = torch.amp.GradScaler(device.name, LOSS_SCALE, enabled=self._is_mixed)

    def _loss(self) -> torch.Tensor:
        with torch.autocast(self._device.name, torch.float16, enabled=self._is_mixed):
            return self._model(input_ids=self._batch, labels=self._batch, use_cache=False).loss

    def repeat(self, _index: int) -> dict[str, Any]:
        now = self._device.now
        scale = self._scaler.get_scale()
        start = now()
        loss = self._loss()
        forward = now()
        self._scaler.scale(loss).backward()
        backward = now()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        end = now()
        value = loss.item()
        step = {
            "tokens": self._batch.numel(),
            "forward_ns": forward - start,
            "backward_ns": backward - forward,
            "optimizer_ns": end - backward,
            "loss": value if math.isfinite(value) else None,
            "applied": self._scaler.get_scale() >= scale,
        }
        return {"start_ns": start, "end_ns": end, "step": step}

    def holds(self) -> dict[str, tuple[int, int]]:
        forward = self._device.hold(self._loss)
        self._loss().backward()
        return {"forward": forward, "optimizer": self._device.hold(self._optimizer.step)}
