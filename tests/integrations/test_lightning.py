"""The Lightning strategy, against a plain PyTorch loop, one plain process and DDP."""

import copy
import functools
import itertools
import os
import random
import warnings
from unittest import mock

import pytest
import pytorch_lightning as lightning
import torch
import torch.distributed as dist
import torchmetrics
import transformers
from pytorch_lightning.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import CombinedLoader
from support import exact_runs
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import isoshard
from isoshard.integrations.exact import seed_at
from isoshard.integrations.lightning import Strategy
from isoshard.runtime.errors import ExactnessWarning, MismatchError
from isoshard.runtime.seeding import seeded

pytestmark = pytest.mark.filterwarnings("error::isoshard.runtime.errors.ExactnessWarning")

SEED = 5
PEERS = {"tensor": 2, "plan": {"maker": "colwise_gather_output"}}


def make_trainer(device, folder, strategy, **options):
    """With "auto", each rank trains alone."""
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    torch.manual_seed(SEED)
    return lightning.Trainer(
        accelerator=device.type,
        devices=1 if strategy == "auto" else local,
        num_nodes=1 if strategy == "auto" else dist.get_world_size() // local,
        strategy=strategy,
        deterministic=device.type != "cpu",
        logger=False,
        default_root_dir=folder,
        enable_checkpointing="callbacks" in options,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 2, **options},
    )


@pytest.fixture
def trainer_for(device, tmp_path):
    return functools.partial(make_trainer, device, tmp_path)


def rows(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(count))


def alone(data):
    """Batches of two, in the order of Lightning's distributed sampler on one rank."""
    return DataLoader(data, 2, sampler=DistributedSampler(data, num_replicas=1, rank=0))


def shuffled(data, epoch):
    loader = alone(data)
    loader.sampler.set_epoch(epoch)
    return list(loader)


class Denoiser(lightning.LightningModule):
    """Its steps' arguments don't have Lightning's names."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.3), nn.Linear(5, 4))
        self.seen, self.values = torchmetrics.SumMetric(), torchmetrics.CatMetric()
        self.signs = torchmetrics.AUROC("binary")  # it keeps lists of integers
        self.own_rows = 0

    def loss(self, clean):
        noise = torch.randn_like(clean)
        return (self.blocks(clean + noise) - noise).square().mean()

    def training_step(self, pair, number):
        clean, other = pair
        self.log("trained", float(len(clean)), reduce_fx="sum", on_epoch=True, sync_dist=True)
        self.log("round", clean.mean(), sync_dist=True)
        return self.loss(clean) + self.loss(other)

    def validation_step(self, clean, number, dataloader_idx):
        self.log("loss", self.loss(clean), sync_dist=True)

    def on_validation_batch_end(self, outputs, clean, batch_idx, dataloader_idx):
        self.seen.update(len(clean))
        self.values.update(clean[:, 0])
        if dataloader_idx == 1:
            self.signs.update(clean.sigmoid(), (clean > 0).long())
        self.own_rows += 0 if self.trainer.strategy.is_filler else len(clean)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


@pytest.mark.ranks(1, 2, 3)
def test_the_bits_of_a_plain_loop(trainer_for, world_size, device):
    """13 batches end a step of 6, and a round, early. The shorter loader starts again."""
    plain, data, other = Denoiser().to(device), rows(25), rows(9)
    optimizer = plain.configure_optimizers()
    for epoch in range(2):
        others = shuffled(other, epoch)
        for place, clean in enumerate(shuffled(data, epoch)):
            with seeded(seed_at(SEED, epoch, place)):
                loss = plain.loss(clean.to(device)) + plain.loss(others[place % 5].to(device))
            (loss / 6).backward()
            if place in (5, 11, 12):
                isoshard.clip_grad_norm_(plain.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
    expected = {"trained_epoch": 25, "round": clean.mean().item()}
    checked = rows(7), rows(2)  # the second has no batch for most ranks
    for number, each in enumerate(checked):
        total = 0
        for place, clean in enumerate(each.to(device).split(2)):
            with seeded(seed_at(SEED, "evaluation", 6, number, place)):
                total += plain.eval().loss(clean).item() * len(clean)
        expected[f"loss/dataloader_idx_{number}"] = total / len(each)

    task = Denoiser()
    trainer = trainer_for(
        Strategy(exact=True),
        accumulate_grad_batches=6 // world_size,
        gradient_clip_val=0.5,
        check_val_every_n_epoch=2,
        num_sanity_val_steps=0,
    )
    loaders = CombinedLoader([DataLoader(data, 2), DataLoader(other, 2)], "max_size_cycle")
    trainer.fit(task, loaders, [DataLoader(each, 2) for each in checked])
    weights = isoshard.full_state_dict(task)
    torch.testing.assert_close(weights, plain.cpu().state_dict(), rtol=0, atol=0)
    logged = {name: trainer.callback_metrics[name].item() for name in expected}
    assert logged == pytest.approx(expected, rel=1e-5)
    assert task.seen.compute() == sum(isoshard.collect(task, [task.own_rows])) == 9
    assert task.signs.compute() == 1
    assert sorted(task.values.compute().tolist()) == sorted(torch.cat(checked)[:, 0].tolist())


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.Qwen3MoeConfig(
            vocab_size=19,
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=2,
            num_experts=3,
            num_experts_per_tok=2,
            moe_intermediate_size=8,
            use_cache=False,
        )
        self.model = transformers.Qwen3MoeForCausalLM(config)
        self.seen = torchmetrics.SumMetric()

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def validation_step(self, tokens):
        self.log("loss", self.model(tokens, labels=tokens).loss, sync_dist=True)
        self.log("rows", float(len(tokens)), reduce_fx="sum", sync_dist=True)
        if self.trainer.world_size > 1:  # alone, a metric would still add up all ranks
            self.seen.update(len(tokens))
            self.log("seen", self.seen)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"tensor": 2, "sequence_parallel": True}, marks=pytest.mark.ranks(4)),
        pytest.param({"context": 2, "experts": True}, marks=pytest.mark.ranks(2)),
    ],
    ids=str,
)
def test_layouts_resume_each_other_within_an_epoch(layout, trainer_for, rank, world_size, tmp_path):
    tokens = torch.randint(19, (17, 8), generator=torch.Generator().manual_seed(0))

    def fit(name, strategy, readers, resume=None):
        saving = ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = trainer_for(strategy, accumulate_grad_batches=4 // readers, callbacks=saving)
        task, path = LanguageModel(), resume and tmp_path / resume
        loader = alone(tokens) if strategy == "auto" else DataLoader(tokens, 2)
        trainer.fit(task, loader, DataLoader(tokens[:5], 2), ckpt_path=path)
        assert trainer.callback_metrics["rows"] == trainer.callback_metrics.get("seen", 5) == 5
        return isoshard.full_state_dict(task), trainer.callback_metrics["loss"]

    expected = fit(f"plain {rank}", "auto", 1)
    torch.testing.assert_close(fit("data", Strategy(exact=True), world_size), expected)
    resumed = fit("layout", Strategy(**layout), world_size // 2, "data/step=1.ckpt")
    torch.testing.assert_close(resumed, expected)
    back = fit("back", Strategy(exact=True), world_size, "layout/step=5.ckpt")
    torch.testing.assert_close(back, expected)


class Adversaries(lightning.LightningModule):
    """Its manual step, and a hook, read and write weights outside any module's `forward`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.average = copy.deepcopy(self.maker).requires_grad_(False)

    def forward(self, real):
        return self.maker(real) * self.scale

    def training_step(self, real):
        making, judging = self.optimizers()
        with self.toggled_optimizer(making):
            self.manual_backward(self.critic(self.maker(real) * self.scale).square().mean())
            self.log("scale", self.scale * 1)
            making.step()
            making.zero_grad()
        with self.toggled_optimizer(judging):
            loss = self.critic(real).mean() - self.critic(self(real).detach()).mean()
            self.manual_backward(loss + self.critic.weight.square().sum())
            self.clip_gradients(judging, 0.5)
            judging.step()
            judging.zero_grad()
        self.critic.weight.data.clamp_(-0.2, 0.2)

    def on_train_batch_end(self, *_):
        for old, new in zip(self.average.parameters(), self.maker.parameters(), strict=True):
            old.data = 0.5 * old.data + 0.5 * new.data

    def configure_optimizers(self):
        parts = [*self.maker.parameters(), self.scale], self.critic.parameters()
        return [torch.optim.SGD(part, lr=0.1) for part in parts]


class Fetching(lightning.LightningModule):
    """Its step takes the iterator, and it has no layer until `configure_model`."""

    def configure_model(self):
        if not hasattr(self, "layer"):
            torch.manual_seed(0)
            self.layer = nn.Linear(4, 4)

    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        return self.layer(batch.to(self.device)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Regression(Adversaries):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = True

    def training_step(self, real):
        return (self.critic(self(real)) - 1).square().mean()

    def validation_step(self, real):
        self.log("loss", self.training_step(real), reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "callback"),
    [
        (Adversaries, ModelCheckpoint),
        (Fetching, ModelCheckpoint),
        (Regression, lambda: EMAWeightAveraging(decay=0.5)),
        (Regression, lambda: StochasticWeightAveraging(0.05, swa_epoch_start=1)),
    ],
    ids=["manual", "iterator", "EMA", "SWA"],
)
def test_training_as_under_ddp(kind, callback, trainer_for):
    def fit(strategy):
        task = kind()
        trainer_for(strategy, callbacks=callback()).fit(task, DataLoader(rows(8), 2))
        return isoshard.full_state_dict(task)

    warnings.filterwarnings("ignore", ".*(takes `dataloader_iter`|is used again)")
    expected = fit(DDPStrategy(find_unused_parameters=True))
    for strategy in Strategy(transport="p2p"), Strategy(exact=True):
        torch.testing.assert_close(fit(strategy), expected)


class Stream(IterableDataset):
    def __init__(self, *counts):
        self.counts = counts

    def __iter__(self):
        return iter(rows(self.counts[dist.get_rank()]))


@pytest.mark.ranks(2)
def test_ranks_evaluate_and_predict_different_numbers_of_batches(trainer_for):
    def run(strategy):
        task, trainer = Regression(), trainer_for(strategy)
        logged = trainer.validate(task, DataLoader(Stream(2, 6), 2), verbose=False)
        return logged, trainer.predict(task, DataLoader(rows(5), 2))

    expected = run(DDPStrategy())
    for strategy in Strategy(), Strategy(exact=True):
        torch.testing.assert_close(run(strategy), expected)

    class Quiet(Regression):
        def validation_step(self, real):
            self(real)

    trainer_for(Strategy()).validate(Quiet(), DataLoader(Stream(0, 4), 2), verbose=False)


class Irregular(Regression):
    """Its ranks run different numbers of passes before a collective, a write, a step or the end."""

    def repeat(self, real):
        for _ in range(1 + self.global_rank):
            real = self.maker(real)
        return real

    def training_step(self, real):
        self.log("size", self.repeat(real).mean(), sync_dist=True)
        with torch.no_grad():
            target = self.average(self.average(real)) if self.global_rank else real
        self.average.load_state_dict(self.maker.state_dict())
        shift = self.all_gather(self.repeat(real).mean()).mean()
        return self.critic(self.repeat(target) + shift).square().mean()

    def validation_step(self, real):
        self.log("loss", self.repeat(real).mean(), sync_dist=True)

    def sample(self, *_):
        if self.trainer.is_global_zero:
            self.samples.append(self(rows(1).to(self.device)).detach())

    on_before_optimizer_step = on_train_batch_end = on_train_epoch_start = sample
    on_validation_start = on_validation_epoch_end = on_train_end = sample


@pytest.mark.ranks(2)
@pytest.mark.parametrize("settings", [{"exact": True}, {"transport": "p2p"}, {"stage": 1}], ids=str)
def test_ranks_call_modules_different_numbers_of_times(settings, trainer_for):
    def fit(strategy):
        task, loader = Irregular(), DataLoader(rows(4))
        task.samples = []
        trainer = trainer_for(strategy, accumulate_grad_batches=2)
        trainer.fit(task, loader, loader)
        return isoshard.full_state_dict(task), task.samples, trainer.callback_metrics

    expected = fit(DDPStrategy(find_unused_parameters=True))
    torch.testing.assert_close(fit(Strategy(**settings)), expected)


class Noise(IterableDataset):
    def __iter__(self):
        return (torch.rand(4) + random.random() for _ in range(13))


class SizedNoise(Noise):
    def __len__(self):
        return 13


class Noisy(Denoiser):
    def training_step(self, clean):
        self.log("rows", float(len(clean)), reduce_fx="sum", on_epoch=True, sync_dist=True)
        return self.loss(clean)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # this begins to read the data
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Pretrained(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        if isinstance(batch, dict):
            return self.model(**batch).loss
        noise, times = torch.randn_like(batch), torch.randint(1000, [len(batch)])
        return (self.model(batch + noise, times.to(self.device)).sample - noise).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def exact_tasks():
    """Each has a step of six batches, and then a round that doesn't fill three ranks."""
    data = rows(13)
    yield "stream", Noisy(), DataLoader(Noise(), 2)
    yield "sized", Noisy(), DataLoader(SizedNoise(), 2)
    yield "workers", Noisy(), DataLoader(Noise(), 2, num_workers=1)
    yield "sampler", Noisy(), DataLoader(data, 2, sampler=DistributedSampler(data, seed=3))
    for run in exact_runs.whisper, exact_runs.vision_language_model:
        with mock.patch.object(exact_runs, "trained", lambda *arguments: arguments):
            model, examples, *_ = run(None, None)
        yield run.__name__, Pretrained(model), DataLoader(examples, 2)
    torch.manual_seed(0)
    yield "unet", Pretrained(exact_runs.small_unet()), DataLoader(torch.randn(13, 1, 4, 4), 2)


def test_streams_samplers_and_real_models_on_one_and_three_ranks(device, tmp_path):
    def fit(name, task, loader, resume=None):
        size = dist.get_world_size()
        saving = ModelCheckpoint(
            tmp_path / name / str(size), "{step}", save_top_k=-1, every_n_train_steps=1
        )
        options = {
            "accumulate_grad_batches": 6 // size,
            "use_distributed_sampler": name != "sampler",
        }
        trainer = make_trainer(device, tmp_path, Strategy(exact=True), callbacks=saving, **options)
        trainer.fit(task, loader, ckpt_path=resume and tmp_path / name / resume)
        assert resume or trainer.callback_metrics.get("rows_epoch", 13) == 13
        return isoshard.full_state_dict(task)

    def run(*resumes):
        warnings.simplefilter("error", ExactnessWarning)
        os.environ["PL_SEED_WORKERS"] = "1"
        results = [(each[0], fit(*each)) for each in exact_tasks()]
        for resume in resumes:
            results += [
                (each[0], fit(*each, resume)) for each in itertools.islice(exact_tasks(), 2)
            ]
        return results

    launch = {"device": device.type, "threads": 1}
    expected = dict(isoshard.spawn(run, 1, **launch)[0])
    resumed = functools.partial(run, "1/step=2.ckpt", "1/step=3.ckpt")
    for number, (name, weights) in enumerate(isoshard.spawn(resumed, 3, **launch)[0]):
        torch.testing.assert_close(weights, expected[name], rtol=0, atol=0, msg=f"{number}: {name}")


class Diverging(IterableDataset):
    def __iter__(self):
        return iter(rows(8) + (torch.arange(8)[:, None] > 5) * dist.get_rank())


class Counting(IterableDataset):
    """It can be read only once, and divides itself."""

    def __init__(self):
        self.rows = iter(rows(8)[dist.get_rank() :: 2])

    def __iter__(self):
        return self.rows


@pytest.mark.ranks(2)
def test_what_depends_on_the_ranks_is_named(trainer_for):
    plain = functools.partial(Stateful, torch.optim.SGD)

    def fit(task, loader, strategy=None, **options):
        trainer_for(strategy or Strategy(exact=True), max_epochs=1, **options).fit(task, loader)
        return isoshard.full_state_dict(task)

    with pytest.warns(ExactnessWarning, match="stream differs"):
        weights = fit(plain(), DataLoader(Counting()))
    expected = fit(plain(), DataLoader(Counting()), DDPStrategy(find_unused_parameters=True))
    torch.testing.assert_close(weights, expected)

    class Paired(Stateful):
        def training_step(self, pair):
            return super().training_step(sum(pair))

    normed, loader = plain(), DataLoader(rows(16), 2)
    normed.maker = nn.BatchNorm1d(4)
    for cause, task, data, options in (
        ("dataloader_iter", Fetching(), loader, {}),
        ("used again", Adversaries(), loader, {}),
        ("reads all", plain(), loader, {"use_distributed_sampler": False}),
        ("undivided", plain(), DataLoader(Noise()), {"use_distributed_sampler": False}),
        ("several", Paired(torch.optim.SGD), [DataLoader(Noise()), DataLoader(rows(4))], {}),
        ("fraction", plain(), loader, {"limit_train_batches": 0.5}),
        ("buffer `maker", normed, loader, {}),
    ):
        with pytest.warns(ExactnessWarning, match=cause):
            fit(task, data, **options)

    combined = CombinedLoader([loader, loader])
    torch.testing.assert_close(
        fit(Paired(torch.optim.SGD), combined),
        fit(Paired(torch.optim.SGD), combined),
        rtol=0,
        atol=0,
    )
    with pytest.raises(MismatchError, match="now it differs"):
        fit(plain(), DataLoader(Diverging()))


class Augmented(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.rand(4) + random.random() + index


@pytest.mark.ranks(2)
def test_augmentation_and_a_loader_that_ends_within_a_round(trainer_for):
    """Two peers read all of one process's batches."""

    class Recording(Regression):
        def training_step(self, pair):
            batches = [each for each in pair if each is not None]
            self.seen.append([each.tolist() for each in batches])
            return sum(Regression.training_step(self, each) for each in batches)

    def read(strategy, **workers):
        task, loaders = Recording(), [DataLoader(Augmented(), 2, **workers), DataLoader(rows(8), 2)]
        task.seen = []
        trainer_for(strategy).fit(task, CombinedLoader(loaders, "max_size"))
        return isoshard.collect(task, task.seen)

    expected = read(Strategy(**PEERS))
    assert [len(pair) for pair in expected] == [2, 2, 2, 1] * 2
    assert read(Strategy(exact=True), num_workers=1, persistent_workers=True) == expected


@pytest.mark.ranks(4)
def test_peers_count_once_in_a_loss_over_all_ranks(trainer_for):
    class Contrastive(Regression):
        def training_step(self, real):
            scores = self.all_gather(self.critic(self.maker(real)), sync_grads=True)
            return scores.flatten().logsumexp(0).square()

    def fit(strategy, batch_size):
        task = Contrastive()
        trainer_for(strategy).fit(task, DataLoader(rows(4), batch_size))
        return isoshard.full_state_dict(task)

    torch.testing.assert_close(fit(Strategy(**PEERS), 2), fit("auto", 4))


@pytest.mark.ranks(2)
def test_data_that_would_hang_or_mix_is_refused(trainer_for):
    class Gathering(Regression):
        def validation_step(self, real):
            self.all_gather(real)

    with pytest.raises(MismatchError, match="drop_last"):
        trainer_for(Strategy(exact=True)).validate(Gathering(), DataLoader(rows(3), 2))
    with pytest.raises(MismatchError, match="ended on some ranks"):
        trainer_for(Strategy()).fit(Regression(), DataLoader(Stream(2, 4), 2))
    by_rank = DataLoader(Stream(4, 6), 2)
    with pytest.raises(MismatchError, match="distributed_sampler_kwargs"):
        trainer_for(Strategy(**PEERS)).fit(Regression(), by_rank)


class Stateful(Regression):
    def __init__(self, optimizer=torch.optim.Adafactor):
        super().__init__()
        self.make_optimizer = optimizer

    def on_train_batch_end(self, *_):
        """The number of batches depends on the ranks, so keep no average over them."""

    def configure_optimizers(self):
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad], lr=0.1)


class PartlySharded(Stateful):
    def configure_model(self):
        isoshard.shard(self.maker, stage=0)


def owned(params, lr):
    return isoshard.ShardedOptimizer(params, torch.optim.Adafactor, lr=lr)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("task", "stage"),
    [(Stateful, 3), (PartlySharded, 3), (lambda: Stateful(owned), 1)],
    ids=["stock", "configure_model", "ShardedOptimizer"],
)
def test_checkpoints_are_plain_lightnings(task, stage, trainer_for, rank, tmp_path):
    def fit(name, task, strategy, resume=None):
        saving = ModelCheckpoint(tmp_path / name, "{epoch}", save_top_k=-1)
        ranks = 1 if strategy == "auto" else 2
        options = {"accumulate_grad_batches": 4 // ranks, "gradient_clip_val": 0.1}
        trainer = trainer_for(strategy, callbacks=saving, use_distributed_sampler=False, **options)
        loader = DataLoader(rows(8)[rank % ranks :: ranks])
        trainer.fit(task, loader, ckpt_path=resume and tmp_path / resume / "epoch=0.ckpt")
        saved = torch.load(tmp_path / name / "epoch=1.ckpt", map_location="cpu")
        return saved["state_dict"], saved["optimizer_states"][0]["state"]

    expected = fit(f"plain {rank}", Stateful(), "auto")
    torch.testing.assert_close(fit("ours", task(), Strategy(stage=stage)), expected)
    resumed = fit("resumed", task(), Strategy(stage=stage), f"plain {rank}")
    torch.testing.assert_close(resumed, expected)
    loaded = Stateful.load_from_checkpoint(tmp_path / "ours/epoch=1.ckpt", map_location="cpu")
    torch.testing.assert_close(loaded.state_dict(), expected[0])


def test_refusals(monkeypatch):
    with pytest.raises(TypeError, match="`start_method`"):
        Strategy(start_method="spawn")
    with pytest.raises(ValueError, match="can't take a pipeline"):
        Strategy(pipeline=2)
    monkeypatch.setattr(DDPStrategy, "optimizer_state", lambda self, index: {})
    with pytest.raises(RuntimeError, match=r"optimizer_state.*pytorch-lightning==2\."):
        Strategy()
