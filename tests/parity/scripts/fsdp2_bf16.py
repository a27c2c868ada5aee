"""FSDP2 in bf16. The mistake: each rank clips by the norm of its own shards."""

import os

import torch
import torch.distributed as dist
from tiny import BUG
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}")
torch.cuda.set_device(device)
mesh = init_device_mesh("cuda", (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
with torch.device(device):
    blocks = [
        nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True) for _ in "ab"
    ]
    model = nn.Sequential(nn.Embedding(20, 16), *blocks, nn.Linear(16, 20))
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for module in *blocks, model:
    fully_shard(module, mesh=mesh, mp_policy=policy)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
data = torch.randint(20, (64, 9))
for tokens in DataLoader(data, batch_size=4, sampler=DistributedSampler(data)):
    tokens = tokens.cuda()
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).float().mT, tokens[:, 1:])
    loss.backward()
    if BUG:
        shards = [param.grad.to_local() for param in model.parameters()]
        torch._foreach_mul_(shards, 0.1 / nn.utils.get_total_norm(shards))
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach(), op=dist.ReduceOp.AVG)
