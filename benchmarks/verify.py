"""What a digest and an audit cost beside a step, and whether audits raise false alarms.

    python benchmarks/verify.py [--model wide] [--ranks 2] [--tokens 128] [--device cuda]
    python benchmarks/verify.py --false-alarms 1000 --ranks 3

A step is one micro-batch a rank, and fused AdamW. A plain sum shows what reading the weights takes.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import isoshard
from isoshard.checkpoint.digests import model_digest
from isoshard.runtime import streams
from isoshard.train.llama import Llama
from isoshard.train.shapes import SHAPES


def language_loss(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1).flatten())


def costs(options):
    device, shape = isoshard.init(), SHAPES[options.model]
    torch.use_deterministic_algorithms(device.type != "cpu")
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.manual_seed(0)
    model = isoshard.shard(Llama(shape).to(device), exact=True)
    optimizer = isoshard.ShardedOptimizer(model.parameters(), torch.optim.AdamW, fused=True)
    batch = torch.randint(shape.vocabulary, (options.ranks, 1, options.tokens), device=device)
    shards = [param.to_local().detach() for param in model.parameters()]

    def step(rounds=1, audit=False):
        isoshard.forward_backward(model, [*batch] * rounds, language_loss, seed=0, audit=audit)
        optimizer.step()
        optimizer.zero_grad()

    works = {
        "step": step,
        "digest": lambda: model_digest(model),
        "step of two rounds": lambda: step(rounds=2),
        "plain sum": lambda: [shard.sum() for shard in shards],
        "audited step": lambda: step(audit=True),
    }
    times = {name: [] for name in works}
    for _ in range(2 + options.rounds):
        for name, work in works.items():
            dist.barrier()
            start = time.perf_counter()
            work()
            queued = time.perf_counter()
            streams.synchronize(device)
            times[name].append((time.perf_counter() - start, queued - start))
    medians = {
        name: [1000 * statistics.median(column) for column in zip(*rows[2:], strict=True)]
        for name, rows in times.items()
    }
    return "\n".join(
        f"{name:20}{total:9.1f} ms (host {host:7.1f}){total / medians['step'][0]:9.2%} of a step"
        for name, (total, host) in medians.items()
    )


def false_alarms(options):
    device = isoshard.init()
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layers = nn.Embedding(50, 32), nn.Dropout(0.1), nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.3)
    model = isoshard.shard(nn.Sequential(*layers, nn.Linear(64, 50)).to(device), exact=True)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(options.false_alarms):
        batch = torch.randint(50, (1 + step % 7, 2, 3 + step % 5), device=device)
        isoshard.forward_backward(model, batch, language_loss, seed=step, audit=True)
        optimizer.step()
        optimizer.zero_grad()
    return f"No alarm in {options.false_alarms:,} audited steps with dropout."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="wide")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="in a micro-batch")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--false-alarms", type=int, metavar="STEPS")
    options = parser.parse_args()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    work = false_alarms if options.false_alarms else costs
    print(isoshard.spawn(work, options.ranks, options, device=options.device, threads=1)[0])
