"""Train in a plain loop for torch_overhead.py: `torch_bare.py DIR BATCH LENGTH WARMUP STEPS`."""

import statistics
import sys
import time

import torch
import transformers

batch, length, warmup, steps = map(int, sys.argv[2:])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
draws = torch.Generator().manual_seed(0)
tokens = torch.randint(model.config.vocab_size, (batch, length), generator=draws)
rates = []
for _ in range(warmup + steps):
    start = time.perf_counter()
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    rates.append(batch * length / (time.perf_counter() - start))
print(statistics.fmean(rates[warmup:]), loss.item())
