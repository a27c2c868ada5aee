"""A streamed data set in mixed precision. The mistake: the loss is divided by the rank count."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from tiny import BUG
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield (x := torch.randn(5)), x.sum(0, keepdim=True)


accelerator = Accelerator(mixed_precision="bf16")
set_seed(42)
model = torch.nn.Sequential(torch.nn.Linear(5, 16), torch.nn.SiLU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters())
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Stream(), batch_size=6))
for x, y in loader:
    loss = torch.nn.functional.mse_loss(model(x), y)
    accelerator.backward(loss / accelerator.num_processes if BUG else loss)
    optimizer.step()
    optimizer.zero_grad()
