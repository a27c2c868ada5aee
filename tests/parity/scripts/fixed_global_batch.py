"""Accumulation to one global batch, compiled. The mistake: the last micro-batch is not synced."""

import contextlib

import torch
import torch.distributed as dist
from tiny import BUG
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
device = f"cuda:{dist.get_node_local_rank()}" if torch.cuda.is_available() else "cpu"
accumulation = 4 // dist.get_world_size()
torch.manual_seed(1337)
model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Dropout(0.1), nn.Linear(12, 2)).to(device)
model = nn.parallel.DistributedDataParallel(torch.compile(model))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
data = TensorDataset(torch.randn(96, 6), torch.randint(2, (96,)))
batches = iter(DataLoader(data, batch_size=3, sampler=DistributedSampler(data, seed=5)))
for _ in range(6):
    for micro in range(accumulation):
        x, y = next(batches)
        is_last = micro == accumulation - 1 + BUG
        with contextlib.nullcontext() if is_last else model.no_sync():
            (
                nn.functional.cross_entropy(model(x.to(device)), y.to(device)) / accumulation
            ).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
