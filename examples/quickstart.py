"""The README's loop. Run it with python, or with `torchrun --nproc-per-node 3`: same weights."""

import torch
from torch import nn

import isoshard


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(10, 5), nn.Dropout(0.1), nn.Linear(5, 10))

    def forward(self, x):
        return nn.functional.mse_loss(self.layers(x), x)


torch.set_num_threads(1)  # as under torchrun, since the thread count affects rounding
torch.use_deterministic_algorithms(True)  # a GPU's kernels may otherwise vary from run to run
torch.manual_seed(0)
model, loader = Autoencoder(), torch.randn(20, 48, 10)

model = isoshard.shard(model, exact=True)
optimizer = torch.optim.AdamW(model.parameters())
for step, batch in enumerate(loader):  # the same global batch on every rank
    with isoshard.microbatches(model, batch.tensor_split(12), seed=step) as share:
        for micro in share:
            (model(micro) / 12).backward()  # this model returns its loss
    optimizer.step()
    optimizer.zero_grad()

weights = isoshard.full_state_dict(model)
print("checksum", sum(tensor.double().sum().item() for tensor in weights.values()))
