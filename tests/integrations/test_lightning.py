"""The Lightning strategy, against Lightning on one plain process."""

import os
import warnings

import pytest
import pytorch_lightning as lightning
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import isoshard
from isoshard.integrations.lightning import Strategy
from isoshard.runtime.errors import ExactnessWarning


class Task(lightning.LightningModule):
    """It has no `validation_step`, which Lightning must still be able to tell."""

    def __init__(self, kind="stock"):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.kind = kind

    def training_step(self, batch):
        return (self.blocks(batch) * self.scale - batch).square().mean()

    def test_step(self, batch):
        self.log("error", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        if self.kind == "owned":
            return isoshard.ShardedOptimizer(self.parameters(), torch.optim.Adafactor, lr=0.1)
        if self.kind == "Adafactor":
            return torch.optim.Adafactor(self.parameters(), lr=0.1)
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Manual(Task):
    """It shards a part by itself, and steps its optimizer by itself."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_model(self):
        if dist.is_initialized():
            isoshard.shard(self.blocks, stage=0)

    def forward(self, batch):
        return self.blocks(batch) * self.scale

    def training_step(self, batch):
        optimizer = self.optimizers()
        self.manual_backward((self(batch) - batch).square().mean())
        self.clip_gradients(optimizer, 0.1)
        optimizer.step()
        optimizer.zero_grad()


def loader(rows=1):
    """With one row a batch, ranks get the micro-batches of one process, in its order."""
    data = torch.randn(8, 4, generator=torch.Generator().manual_seed(1))
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    mine = data[dist.get_rank() :: ranks] if ranks > 1 else data
    return DataLoader(mine, batch_size=rows)


def trainer_for(folder, device, epochs, strategy="auto", *, automatic=True):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    local = int(os.environ["LOCAL_WORLD_SIZE"]) if ranks > 1 else 1
    stepping = {"accumulate_grad_batches": 4 // ranks, "gradient_clip_val": 0.1}
    return lightning.Trainer(
        accelerator=device.type,
        devices=local,
        num_nodes=ranks // local,
        strategy=strategy,
        max_epochs=epochs,
        deterministic=True,  # as `exact` asks of an accelerator
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        **stepping if automatic else {},
    )


def saved(path):
    whole = torch.load(path, map_location="cpu", weights_only=True)
    return whole["state_dict"], whole["optimizer_states"][0]["state"]


def test_checkpoints_move_between_rank_counts_and_plain_lightning(tmp_path, device):
    def fit(name, kind, strategy, resume=None):
        warnings.filterwarnings("error", category=ExactnessWarning)
        task, trainer = Task(kind), trainer_for(tmp_path / name, device, 2, strategy)
        trainer.fit(task, loader(), ckpt_path=resume and tmp_path / resume / "epoch=0.ckpt")
        return task, trainer

    def plain():
        errors = {}
        for kind in "stock", "Adafactor":
            task, trainer = fit(f"plain {kind}", kind, "auto")
            errors[kind] = trainer.test(task, loader(), tmp_path / f"plain {kind}/epoch=0.ckpt")
        trainer_for(tmp_path / "plain manual", device, 1, automatic=False).fit(Manual(), loader(2))
        return errors["stock"]

    def two():
        fit("two owned", "owned", Strategy(stage=1))
        fit("two resumed", "stock", Strategy(), resume="plain stock")
        fit("two owned resumed", "owned", Strategy(), resume="plain Adafactor")
        trainer = trainer_for(tmp_path / "two manual", device, 1, Strategy(), automatic=False)
        trainer.fit(Manual(), loader())
        task, trainer = fit("two", "stock", Strategy(exact=True))
        assert task.blocks[0].weight.to_local().shape[0] < 5
        return trainer.test(task, loader(), tmp_path / "two/epoch=0.ckpt")

    def one():
        fit("one resumed", "stock", Strategy(exact=True), resume="two")

    options = {"device": device.type, "threads": 1}
    (error,) = isoshard.spawn(plain, 1, process_group=False, **options)
    torch.testing.assert_close(isoshard.spawn(two, 2, **options), [error] * 2)
    isoshard.spawn(one, 1, **options)
    for ours, theirs, epoch in [
        ("two", "plain stock", 1),
        ("two resumed", "plain stock", 1),
        ("two owned", "plain Adafactor", 1),
        ("two owned resumed", "plain Adafactor", 1),
        ("two manual", "plain manual", 0),
    ]:
        paths = (tmp_path / name / f"epoch={epoch}.ckpt" for name in (ours, theirs))
        torch.testing.assert_close(*map(saved, paths))
    last = tmp_path / "two/epoch=1.ckpt"
    torch.testing.assert_close(
        saved(tmp_path / "one resumed/epoch=1.ckpt"), saved(last), rtol=0, atol=0
    )
    loaded = Task.load_from_checkpoint(last, map_location="cpu")
    torch.testing.assert_close(loaded.state_dict(), saved(last)[0])


def test_refusals(monkeypatch):
    with pytest.raises(TypeError, match="`start_method`"):
        Strategy(start_method="spawn")
    monkeypatch.setattr(DDPStrategy, "optimizer_state", lambda self, index: {})
    with pytest.raises(RuntimeError, match=r"optimizer_state.*pytorch-lightning==2\."):
        Strategy()
