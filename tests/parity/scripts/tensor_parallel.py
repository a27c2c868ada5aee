"""torch's tensor parallelism. The mistake: the ranks of one group are seeded differently."""

import os

import torch
from tiny import BUG
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

kind = torch.accelerator.current_accelerator().type
mesh = init_device_mesh(kind, (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(mesh.get_rank() if BUG else 0)
model = nn.Sequential(nn.LayerNorm(10), nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 5)).to(kind)
nn.init.normal_(model[0].weight)
parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
optimizer = torch.optim.AdamW(model.parameters(), lr=0.25, foreach=False)
for step in range(10):
    generator = torch.Generator(device=kind).manual_seed(step)
    model(torch.rand(20, 10, device=kind, generator=generator)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
