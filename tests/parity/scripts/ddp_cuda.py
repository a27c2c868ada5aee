"""DDP under torchrun, with snapshots. The mistake: the loader has no DistributedSampler."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tiny import BUG
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group(backend="nccl", device_id=torch.device("cuda", gpu))
torch.manual_seed(0)
data = TensorDataset(torch.rand(16, 20), torch.rand(16, 1))
sampler = None if BUG else DistributedSampler(data)
loader = DataLoader(data, batch_size=4, pin_memory=True, sampler=sampler)
model = torch.nn.Linear(20, 1).to(gpu)
first = 0
if os.path.exists("snapshot.pt"):
    snapshot = torch.load("snapshot.pt", map_location=f"cuda:{gpu}")
    model.load_state_dict(snapshot["model"])
    first = snapshot["epochs"]
model = DDP(model, device_ids=[gpu])
optimizer = torch.optim.SGD(model.parameters(), lr=1e-2 * dist.get_world_size())
for epoch in range(first, 5):
    if sampler:
        sampler.set_epoch(epoch)
    for source, targets in loader:
        optimizer.zero_grad()
        F.mse_loss(model(source.to(gpu)), targets.cuda(non_blocking=True)).backward()
        optimizer.step()
    if gpu == 0:
        torch.save({"model": model.module.state_dict(), "epochs": epoch + 1}, "snapshot.pt")
    dist.barrier(device_ids=[gpu])
dist.destroy_process_group()
