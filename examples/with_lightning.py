"""Lightning runs the loop and isoshard shards. Run it with `torchrun --nproc-per-node 2`."""

import os

import pytorch_lightning as lightning
import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import nn

import isoshard


class Sharded(DDPStrategy):
    """Lightning calls this once the process group is ready, and builds optimizers afterwards."""

    def configure_ddp(self):
        isoshard.shard(self.lightning_module.network)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))
        self.losses = []

    def training_step(self, batch):
        loss = (self.network(batch) - batch).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)


torch.manual_seed(0)
task = Regression()
trainer = lightning.Trainer(
    strategy=Sharded(),
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
    num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", "1")),
    max_epochs=3,
    barebones=True,  # Lightning's checkpoints would hold one rank's shards: call isoshard.save
)
trainer.fit(task, torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4))
print(f"loss {task.losses[0]:.3f} -> {task.losses[-1]:.3f}")
