"""Muon needs whole matrices. ShardedOptimizer gives each to one rank, so the update is exact."""

import torch
from torch import nn

import isoshard

device = isoshard.init()
torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(9, 31), nn.GELU(), nn.Linear(31, 9))
model = isoshard.shard(model, exact=True)
matrices = [param for param in model.parameters() if param.ndim == 2]
others = [param for param in model.parameters() if param.ndim != 2]
optimizers = [
    isoshard.ShardedOptimizer(matrices, torch.optim.Muon, lr=0.02),
    isoshard.ShardedOptimizer(others, torch.optim.AdamW, lr=0.01),
]

for batch in torch.randn(10, 24, 9).to(device):
    with isoshard.microbatches(model, batch.tensor_split(6)) as share:
        for micro in share:
            (model(micro) - micro.sin()).square().mean().backward()
    isoshard.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()

weights = isoshard.full_state_dict(model)
print("checksum", sum(tensor.double().sum().item() for tensor in weights.values()))
