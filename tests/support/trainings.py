"""Small trainings for `isoshard.check`: correct on every engine, or with a planted bug."""

import dataclasses
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel

import isoshard

VOCABULARY, WIDTH, BATCH, LENGTH = 23, 16, 12, 8
IGNORED = -100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.relu(self.up(self.norm(x))))


class Attention(nn.Module):
    """Softmax ignores the key's bias, so that gradient is nothing but rounding."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        parts = self.query(x), self.key(x), self.value(x)
        return x + F.scaled_dot_product_attention(*parts, is_causal=True)


class Scale(nn.Module):
    """One value, whose rounding error nothing averages out."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x * self.weight


class Model(nn.Module):
    def __init__(self, tied=False, spare=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.attention = Attention()
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.spare = nn.Linear(WIDTH, WIDTH) if spare else None
        self.temperature = Scale()
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.attention(self.embed(tokens))
        for block in self.blocks:
            x = block(x)
        return self.head(self.temperature(x))


class SequenceParallelNorm(nn.LayerNorm):
    """Each rank normalises a part of the sequence, so each has a part of the weights' gradient."""

    def forward(self, x):
        return _Gather.apply(super().forward(_Scatter.apply(x)))


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.chunk(dist.get_world_size(), 1)[dist.get_rank()].contiguous()

    @staticmethod
    def backward(ctx, gradient):
        return _Gather.forward(ctx, gradient)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty(x.shape, dtype=x.dtype) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, 1)

    @staticmethod
    def backward(ctx, gradient):
        return _Scatter.forward(ctx, gradient)


OPTIMIZERS = {
    "adam": (torch.optim.AdamW, {"lr": 1e-2}),
    "sgd": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
}
DATA_PARALLEL = ("hand", "ddp", "zero", "fsdp2", "isoshard", "exact", "owners")
ENGINES = (*DATA_PARALLEL, "tp", "sp", "hand-sp", "isoshard-tp")
PRECISIONS = ("fp32", "bf16", "autocast")


@dataclasses.dataclass(frozen=True)
class Training:
    """Correct at any rank count, unless it has a `bug`. The engine "plain" is for one process."""

    engine: str = "hand"
    bug: str = ""
    optimizer: str = "adam"
    precision: str = "fp32"
    seed: int = 0
    clip: float | None = None
    micro: int = 1
    tied: bool = False
    spare: bool = False

    def __call__(self):
        model = self.spread(self.build())
        optimizer = self.make_optimizer(model)
        for step in range(100):
            self.backward(model, optimizer, *self.batch(step))
            self.reduce(model)
            self.clip_gradients(model)
            optimizer.step()
            optimizer.zero_grad()

    @property
    def rank(self):
        return dist.get_rank()

    @property
    def ranks(self):
        return dist.get_world_size()

    def build(self):
        torch.manual_seed(self.seed + (self.rank if self.bug == "seeds" else 0))
        if self.bug == "unseeded":
            torch.manual_seed(os.getpid())
        model = Model(self.tied, self.spare)
        if self.bug == "untied" and self.ranks > 1:  # as `to_empty` and loading by assignment do
            model.head.weight = nn.Parameter(model.head.weight.detach().clone())
        return model.to(torch.bfloat16 if self.precision == "bf16" else torch.float32)

    def spread(self, model):
        if self.engine in ("ddp", "zero"):
            return DistributedDataParallel(model, find_unused_parameters=self.spare)
        if self.engine in ("isoshard", "exact", "owners"):
            reduce = "sum" if self.bug == "sum" else "mean"
            exact, stage = self.engine == "exact", 3 - self.seed % 4
            return isoshard.shard(model, reduce=reduce, exact=exact, stage=stage)
        if self.engine == "isoshard-tp":
            plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
            return isoshard.tensor_parallel(model, plan=plan, sequence_parallel=self.seed % 2 == 1)
        mesh = init_device_mesh("cpu", (self.ranks,))
        if self.engine == "fsdp2":
            for module in (*model.blocks, model):
                fully_shard(module, mesh=mesh)
        if self.engine in ("tp", "sp"):
            for block in model.blocks:
                tp.parallelize_module(block, mesh, self.plan())
        if self.engine == "hand-sp":
            for block in model.blocks:
                block.norm.__class__ = SequenceParallelNorm
        return model

    def plan(self):
        if self.engine == "tp":
            return {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
        return {
            "": tp.PrepareModuleInputOutput(
                input_layouts=Replicate(),
                desired_input_layouts=Shard(1),
                use_local_input=True,
                output_layouts=Shard(1),
                desired_output_layouts=Replicate(),
            ),
            "norm": tp.SequenceParallel(),
            "up": tp.ColwiseParallel(input_layouts=Shard(1)),
            "down": tp.RowwiseParallel(output_layouts=Shard(1)),
        }

    def make_optimizer(self, model):
        kind, options = OPTIMIZERS[self.optimizer]
        params = list(model.parameters())
        if self.bug == "lr":
            options = options | {"lr": options["lr"] * self.ranks}
        if self.bug == "dropped" and self.ranks > 1:
            params.pop()
        if self.engine == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer  # slower than a whole run

            return ZeroRedundancyOptimizer(params, kind, **options)
        if self.engine == "owners":
            return isoshard.ShardedOptimizer(params, kind, **options)
        return kind(params, **options)

    def batch(self, step):
        generator = torch.Generator().manual_seed(1000 * self.seed + step)
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
        inputs, labels = tokens[:, :-1], tokens[:, 1:].clone()
        labels[: BATCH // 2, 2:] = IGNORED  # Ranks get unequal numbers of tokens.
        return inputs, labels

    def backward(self, model, optimizer, inputs, labels):
        total = (labels != IGNORED).sum()

        def loss(inputs, labels):
            with torch.autocast("cpu", enabled=self.precision == "autocast"):
                logits = model(inputs)
            return F.cross_entropy(logits.float().transpose(1, 2), labels, reduction="sum")

        if self.engine == "exact":
            items = list(zip(inputs.chunk(4), labels.chunk(4), strict=True))
            with isoshard.microbatches(model, items) as share:
                for item in share:
                    (loss(*item) / total).backward()
            return
        if self.engine in DATA_PARALLEL:
            mine = 0 if self.bug == "same-share" else self.rank
            inputs, labels = inputs.chunk(self.ranks)[mine], labels.chunk(self.ranks)[mine]
            total = (labels != IGNORED).sum() if self.bug == "token-mean" else total / self.ranks
        if self.bug == "divide-twice":
            total = total * self.ranks
        for index, item in enumerate(
            zip(inputs.chunk(self.micro), labels.chunk(self.micro), strict=True)
        ):
            if self.bug == "last-micro":
                optimizer.zero_grad()
            if self.bug == "no-sync" and index == self.micro - 1:
                with model.no_sync():
                    (loss(*item) / total).backward()
            else:
                (loss(*item) / total).backward()

    def reduce(self, model):
        if self.bug == "clip-first":
            nn.utils.clip_grad_norm_(model.parameters(), self.clip)
        for name, param in model.named_parameters():
            if self.bug == "zero-fill" and param.grad is None:
                param.grad = torch.zeros_like(param)
            if self.engine == "hand-sp" and ".norm." in name and self.bug != "norm":
                dist.all_reduce(param.grad)
            if self.engine != "hand" or param.grad is None:
                continue
            if self.bug != "left-out" or name != "head.bias":
                dist.all_reduce(param.grad)
                if self.bug != "sum" and (self.bug != "one-summed" or name != "blocks.1.up.bias"):
                    param.grad /= self.ranks

    def clip_gradients(self, model):
        if self.bug == "local-clip":
            shards = [param.grad.to_local() for param in model.parameters()]
            factor = (self.clip / nn.utils.get_total_norm(shards)).clamp(max=1)
            for shard in shards:
                shard.mul_(factor)
        elif self.clip and self.bug != "clip-first":
            nn.utils.clip_grad_norm_(model.parameters(), self.clip)


def correct(number):
    """A correct training. Engines, precisions and optimizers take turns."""
    turn, index = divmod(number, len(ENGINES))
    engine = ENGINES[index]
    return Training(
        engine,
        optimizer=("adam", "sgd")[(index + turn // 3) % 2],
        precision=PRECISIONS[(index + turn) % len(PRECISIONS)],
        seed=number,
        clip=0.5 if engine in DATA_PARALLEL and number % 7 > 3 else None,
        micro=1 + (number % 7 < 2),
        tied=number % 13 < 5,
    )


@dataclasses.dataclass(frozen=True)
class Bug:
    """A planted bug, and what the report must lead with."""

    training: Training
    cause: str
    step: int
    parameter: str
    words: str
    reference: Training | None = None  # for a bug that one rank has too

    def is_named_by(self, finding):
        where = (self.cause, self.step, self.parameter)
        return (finding.cause, finding.step, finding.parameter) == where


FIRST = "embed.weight"
BUGS = {
    "sum for mean": Bug(
        Training("hand", "sum"), "summed", 1, FIRST,
        "Every gradient is 2.00× too large: summed over ranks instead of averaged",
    ),
    "sum for mean, sharded": Bug(
        Training("isoshard", "sum"), "summed", 1, FIRST, "2.00× too large"
    ),
    "one gradient summed": Bug(
        Training("hand", "one-summed"), "summed", 1, "blocks.1.up.bias",
        "The gradient of `blocks.1.up.bias` is 2.00× too large",
    ),
    "divided twice": Bug(
        Training("ddp", "divide-twice"), "divided", 1, FIRST, "2.00× too small"
    ),
    "per-rank token means": Bug(
        Training("ddp", "token-mean"), "weighting", 1, FIRST, "unequal token counts"
    ),
    "left out of synchronisation": Bug(
        Training("hand", "left-out"), "unsynchronised", 1, "head.bias",
        "`head.bias` differs between ranks: never synchronised",
    ),
    "left out, behind a clip": Bug(
        Training("hand", "left-out", clip=0.05), "unsynchronised", 1, "head.bias",
        "`head.bias` differs between ranks: never synchronised",
    ),
    "one gradient summed, behind a clip": Bug(
        Training("hand", "one-summed", clip=0.05), "summed", 1, "blocks.1.up.bias",
        "too large: summed over ranks",
    ),
    "sharded optimizer without a reduction": Bug(
        Training("zero", "no-sync"), "unsynchronised", 1, FIRST, "never synchronised"
    ),
    "no_sync on the last micro-batch": Bug(
        Training("ddp", "no-sync", micro=2), "unsynchronised", 1, FIRST, "never synchronised"
    ),
    "replicas seeded differently": Bug(
        Training("hand", "seeds"), "seeds", 0, FIRST, "seeded differently"
    ),
    "shards seeded differently": Bug(
        Training("fsdp2", "seeds"), "seeds", 0, FIRST, "in the shards of rank 1"
    ),
    "clipped by the shard's norm": Bug(
        Training("fsdp2", "local-clip", clip=0.05), "local-clip", 1, FIRST, "the local norm"
    ),
    "clipped before the reduction": Bug(
        Training("hand", "clip-first", clip=0.05), "weighting", 1, FIRST, "each rank's own norm"
    ),
    "only the last micro-batch": Bug(
        Training("ddp", "last-micro", micro=2), "weighting", 1, FIRST, "only some micro-batches"
    ),
    "norm not reduced under sequence parallelism": Bug(
        Training("hand-sp", "norm"), "partial", 1, "blocks.0.norm.weight", "sequence parallelism"
    ),
    "tied weights come apart": Bug(
        Training("fsdp2", "untied", tied=True), "untied", 0, FIRST,
        "`embed.weight` and `head.weight` are one tensor in one process and two on the ranks",
    ),
    "zero gradients decay unused parameters": Bug(
        Training("hand", "zero-fill", spare=True), "zero-gradient", 1, "spare.weight",
        "weight decay", reference=Training("plain", spare=True),
    ),
    "learning rate scaled by the rank count": Bug(
        Training("ddp", "lr"), "learning-rate", 1, FIRST, "is scaled by the rank count"
    ),
    "a parameter missing from the optimizer": Bug(
        Training("ddp", "dropped"), "untrained", 1, "head.bias", "no optimizer holds it"
    ),
}  # fmt: skip
