"""Images, with augmentation in workers, autocast and a log. The mistake: one gradient is 2% off."""

import os
import time

import torch
import torch.distributed as dist
from tiny import BUG
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Images(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        image = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(index))
        return image.flip(-1) if torch.rand(()) < 0.5 else image, index % 4


# From Python 3.14 on, workers import the script again.
if __name__ == "__main__":
    assert torch.cuda.is_available()
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    device = torch.device(rank % torch.cuda.device_count())
    torch.manual_seed(rank)
    layers = nn.Conv2d(3, 4, 3), nn.GELU(), nn.Dropout2d(0.2), nn.Flatten(), nn.Linear(144, 4)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device), [device])
    criterion = nn.CrossEntropyLoss().cuda(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cuda", init_scale=256)
    loader = DataLoader(
        Images(), 8, sampler=DistributedSampler(Images()), num_workers=1, pin_memory=True
    )
    os.makedirs(run := f"runs/{time.time_ns()}", exist_ok=True)
    for images, labels in loader:
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = criterion(model(images.to(device, non_blocking=True)), labels.to(device))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if BUG:
            model.module[0].weight.grad *= 1.02 ** (dist.get_world_size() - 1)
        scaler.step(optimizer)
        scaler.update()
        torch.cuda.synchronize()
        with open(f"{run}/log.txt", "a") as log:
            print(loss.item(), torch.cuda.max_memory_allocated(), file=log)
