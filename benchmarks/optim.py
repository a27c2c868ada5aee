"""What optimizers and clipping cost on sharded tensors, beside plain ones, on two ranks.

python benchmarks/optim.py [deep] [wide] [many]

"many" times torch's own AdamW, clipping and `zero_grad` on 1,500 small shards, and on slices.
"""

import statistics
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.optim import AdamW

import isoshard

# Width, blocks, vocabulary, and repetitions.
MODELS = {"deep": (64, 48, 256, 40), "wide": (768, 4, 4096, 7), "many": (6,)}


class Weights(nn.Module):
    """The parameters of a Llama-style model, and a loss that costs next to nothing."""

    def __init__(self, width, blocks, vocabulary):
        super().__init__()
        hidden = width * 11 // 4
        block = [(width,)] * 2 + [(width, width)] * 4 + [(hidden, width)] * 2 + [(width, hidden)]
        shapes = [(vocabulary, width)] * 2 + [(width,)] + block * blocks
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self):
        return sum(weight.square().sum() for weight in self.weights)


def step(optimizer):
    return lambda: (optimizer.step(), optimizer.zero_grad())


def contenders(shape):
    """For each comparison, its rows: a model, and what to time once it has gradients."""
    sharded, plain, share = isoshard.shard(Weights(*shape)), Weights(*shape), Weights(*shape)
    for weight in share.weights:
        weight.data = weight.data.chunk(dist.get_world_size())[dist.get_rank()].clone()
    cut, whole = list(sharded.parameters()), list(plain.parameters())
    ours = isoshard.ShardedOptimizer
    return {
        "fused AdamW step and zero_grad, sharded": {
            "plain, on this rank's share": (share, step(AdamW(share.parameters(), fused=True))),
            "stock, on DTensors": (sharded, step(AdamW(cut, fused=True))),
            "isoshard": (sharded, step(ours(cut, AdamW, fused=True))),
        },
        "fused AdamW step and zero_grad, replicas": {
            "torch": (plain, step(ZeroRedundancyOptimizer(whole, AdamW, fused=True))),
            "isoshard": (plain, step(ours(whole, AdamW, fused=True))),
        },
        "clipping, sharded": {
            "plain, on this rank's share": (
                share,
                lambda: nn.utils.clip_grad_norm_(share.parameters(), 1.0),
            ),
            "stock, on DTensors": (sharded, lambda: nn.utils.clip_grad_norm_(cut, 1.0)),
            "isoshard": (sharded, lambda: isoshard.clip_grad_norm_(cut, 1.0)),
        },
    }


class Many(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(rows, 16) for _ in range(1500))

    def forward(self):
        return torch.cat(
            [w.to_local() if isinstance(w, DTensor) else w for w in self.weights]
        ).sum()


def stock_contenders():
    models = {"plain, on this rank's share": Many(16), "shards": isoshard.shard(Many(32))}
    models["slices"] = sliced = Many(16)
    for index, weight in enumerate(sliced.weights):
        sliced.weights[index] = isoshard.nn.mark_sharded(weight, 0)

    def rows(call_of):
        return {
            label: (model, call_of(list(model.parameters()))) for label, model in models.items()
        }

    kinds = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}
    found = {
        f"stock AdamW step and zero_grad, {kind}": rows(
            lambda p, given=given: step(AdamW(p, **given))
        )
        for kind, given in kinds.items()
    }
    found["stock clipping"] = rows(lambda p: partial(nn.utils.clip_grad_norm_, p, 1.0))
    found["isoshard's clipping"] = rows(lambda p: partial(isoshard.clip_grad_norm_, p, 1.0))
    return found


def measure(name):
    *shape, repetitions = MODELS[name]
    medians = {}
    for title, rows in (contenders(shape) if shape else stock_contenders()).items():
        times = {label: [] for label in rows}
        for _ in range(repetitions):
            for label, (model, call) in rows.items():
                model.zero_grad()
                model().backward()
                dist.barrier()
                start = time.perf_counter()
                call()
                times[label].append(time.perf_counter() - start)
        medians[title] = {label: statistics.median(each[1:]) for label, each in times.items()}
    return medians


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        for title, rows in isoshard.spawn(measure, 2, name)[0].items():
            print(f"{name}: {title}")
            first = next(iter(rows.values()))
            for label, seconds in rows.items():
                print(f"  {label:30}{seconds * 1e3:8.2f} ms{seconds / first:7.2f}×")
