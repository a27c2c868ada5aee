"""Sharding and tensor parallelism on one mesh. Run it with `torchrun --nproc-per-node 4`."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import isoshard

device = isoshard.init()
mesh = isoshard.mesh(tensor=2)  # the other ranks shard
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
with torch.device("meta"):
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=64))
isoshard.tensor_parallel(model, mesh=mesh)  # by the plan in the model's config
isoshard.shard(model, mesh=mesh)
isoshard.materialize(model, seed=0)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

batch, losses = torch.arange(64, device=device).view(4, 1, 16), []
for step in range(5):
    with isoshard.microbatches(model, batch, seed=step) as share:
        for tokens in share:
            loss = model(input_ids=tokens, labels=tokens).loss
            (loss / len(batch)).backward()
    isoshard.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
