"""A pipeline's step beside `torch.distributed.pipelining`'s 1F1B, and beside one process's.

    python benchmarks/pipeline.py [--rounds 9] [--tokens 128] [--microbatches 8]

Two CPU ranks of one thread divide the eight blocks of the built-in "wide" model, four each. Its
vocabulary is 256 here, so that the stages cost the same. Contenders take turns, and a step, which
is the forward and backward passes, lasts as long as its slowest rank. Both ranks run the
one-process step at once, so that it meets the same contention for memory and caches.
"""

import argparse
import statistics
import time
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

import isoshard
from isoshard.train.llama import Llama
from isoshard.train.shapes import SHAPES

STAGES = 2


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def loss_fn(model, tokens):
    return cross_entropy(model(tokens), tokens)


def ours(model, batch, **options):
    isoshard.pipeline_parallel(model, **options)
    return model, lambda: isoshard.forward_backward(model, batch.split(1), loss_fn, seed=0)


def torchs(model, batch):
    rank, half = dist.get_rank(), len(model.layers) // 2
    modules = [model.embed_tokens, *model.layers, model.norm, model.lm_head]
    part = nn.Sequential(*(modules[1 + half :] if rank else modules[: 1 + half]))
    stage = PipelineStage(part, rank, STAGES, torch.device("cpu"))
    schedule = Schedule1F1B(stage, len(batch), loss_fn=cross_entropy, scale_grads=False)
    return part, lambda: schedule.step(target=batch) if rank else schedule.step(batch)


def measure(args):
    shape = replace(SHAPES[args.model], vocabulary=256, rotary_base=None)
    batch = torch.arange(args.microbatches * args.tokens).view(args.microbatches, -1) % 256
    plain = Llama(shape)
    contenders = {
        "one process": (plain, lambda: [loss_fn(plain, x).backward() for x in batch.split(1)]),
        "torch's 1F1B": torchs(Llama(shape), batch),
        "1f1b": ours(Llama(shape), batch, split=[shape.blocks // 2] * 2),
        "interleaved": ours(Llama(shape), batch, schedule="interleaved"),
    }
    times = torch.zeros(2 + args.rounds, len(contenders))
    for row in times:
        for column, (model, step) in enumerate(contenders.values()):
            model.zero_grad()
            dist.barrier()
            start = time.perf_counter()
            step()
            row[column] = time.perf_counter() - start
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return dict(zip(contenders, times[2:].T.tolist(), strict=True))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["wide", "small"], default="wide")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=128, help="in a micro-batch")
    parser.add_argument("--microbatches", type=int, default=8)
    args = parser.parse_args(argv)
    times = isoshard.spawn(lambda: measure(args), STAGES, device="cpu")[0]
    share = (args.microbatches + STAGES - 1) / (args.microbatches * STAGES)

    def ratio(name, other):
        return statistics.median(a / b for a, b in zip(times[name], times[other], strict=True))

    print("| | ms | ÷ torch's 1F1B | ÷ the ideal 1F1B step |\n| --- | --- | --- | --- |")
    for name, each in times.items():
        ratios = ratio(name, "torch's 1F1B"), ratio(name, "one process") / share
        print(
            f"| {name} | {1000 * statistics.median(each):.0f} | {ratios[0]:.2f} | {ratios[1]:.2f} |"
        )


if __name__ == "__main__":
    main()
