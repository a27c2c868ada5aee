"""Small models with awkward shapes."""

import torch
from torch import nn

from isoshard.runtime.device import accelerator_in_use


class Block(nn.Module):
    def __init__(self, width=7, hidden=13):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Stack(nn.Module):
    """Vectors in, a scalar loss out."""

    def __init__(self, blocks=3, block=Block):
        super().__init__()
        self.stem = nn.Linear(7, 7)
        self.blocks = nn.ModuleList(block() for _ in range(blocks))
        self.head = nn.Linear(7, 2)

    def forward(self, x):
        return self.head(self.trunk(x)).square().mean()

    def trunk(self, x, order=None):
        x = self.stem(x)
        for index in range(len(self.blocks)) if order is None else order:
            x = self.blocks[index](x)
        return x


class Routed(Stack):
    def forward(self, x, order):
        return self.head(self.trunk(x, order)).square().mean()


class Tied(nn.Module):
    """Tied weights, a scalar, a one-row tensor, dropout, and sizes that no rank count divides."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.gate = nn.Linear(7, 1)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        tokens = (x.abs() * 100).long() % 11
        hidden = self.dropout(self.embed(tokens))
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(hidden * self.gate(hidden).sigmoid()) * self.temperature
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def manual_seed(seed):
    """`torch.manual_seed`, which takes far longer as it visits every kind of device."""
    torch.default_generator.manual_seed(seed)
    if accelerator := accelerator_in_use():
        accelerator.manual_seed(seed)


def build(make, seed=0):
    torch.empty(0)  # starts the default device, or it would not be seeded
    manual_seed(seed)
    return make()


def data(item, shape=(4, 7)):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(item), device="cpu")
    return values.to(torch.get_default_device())
