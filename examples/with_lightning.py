"""Lightning runs the loop and isoshard shards. Run it with `torchrun --nproc-per-node 2`."""

import os

import pytorch_lightning as lightning
import torch
from torch import nn

from isoshard.integrations.lightning import Strategy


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
    strategy=Strategy(stage=3),
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
    num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", "1")),
    max_epochs=3,
    gradient_clip_val=1.0,
    barebones=True,  # writes no logs or checkpoints
)
trainer.fit(task, torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4))
print(f"loss {task.losses[0]:.3f} -> {task.losses[-1]:.3f}")
