"""A LightningModule on GPUs. The mistake: Lightning is told not to divide the data."""

import pytorch_lightning as L
import torch
from tiny import BUG
from torch import nn
from torch.utils.data import DataLoader


class AutoEncoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 3))
        self.decoder = nn.Linear(3, 12)

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("error", (self.decoder(self.encoder(batch)) - batch).abs().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


L.seed_everything(7)
train, held_out = (
    DataLoader(torch.randn(20, 12), 5, shuffle=True),
    DataLoader(torch.randn(8, 12), 4),
)
trainer = L.Trainer(
    accelerator="gpu",
    devices=8,
    max_epochs=4,
    gradient_clip_val=0.5,
    use_distributed_sampler=not BUG,
)
trainer.fit(AutoEncoder(), train, held_out)
