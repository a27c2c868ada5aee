"""What `isoshard.Run` adds to a step: its digests and log, and its snapshots.

Three loops take turns on one model: a plain one, a run without snapshots, and a run that takes one
before each turn. A turn ends when the device and the snapshot have finished. Steps vary by more
than a run costs, so the time that the host spends between two steps is shown too.

    python benchmarks/run_cost.py [--model wide] [--ranks 2] [--device cuda] [--two-hosts]
"""

import argparse
import math
import os
import platform
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

import isoshard
from isoshard.run import memory
from isoshard.runtime.streams import synchronize
from isoshard.train.llama import Llama
from isoshard.train.shapes import SHAPES

DEFAULT_SECONDS = 50  # between snapshots, at the least


def measure(args, folder, memories):
    device, shape = isoshard.init(), SHAPES[args.model]
    os.environ[memory.VARIABLE] = memories[dist.get_rank() % len(memories)]
    with torch.device("meta"):
        model = Llama(shape)
    compute = torch.float32 if device.type == "cpu" else torch.bfloat16
    isoshard.shard(model, exact=True, precision=isoshard.Precision(compute=compute))
    isoshard.materialize(model, seed=0)
    optimizer = isoshard.ShardedOptimizer(model.parameters(), torch.optim.AdamW, fused=True)
    torch.manual_seed(0)
    batch = torch.randint(shape.vocabulary, (args.ranks, 1, args.tokens + 1))
    items = batch.to(device).unbind()

    def loss_of(model, tokens):
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def step(run):
        losses = isoshard.forward_backward(model, items, loss_of)
        optimizer.step()
        optimizer.zero_grad()
        if run is not None:
            run.log(batch, loss=losses[0])

    times = defaultdict(list)
    with ExitStack() as stack:
        loops = {"plain": (None, iter(range(10**9)))}
        for name, seconds, multiple in ("log", math.inf, 1), ("snapshot", 0, args.steps):
            options = {"snapshot_seconds": seconds, "snapshot_multiple": multiple}
            run = stack.enter_context(isoshard.Run(folder / name, model, optimizer, **options))
            loops[name] = run, run.steps(10**9)
        step(None)
        for _ in range(args.rounds + 3):
            for name, (run, steps) in loops.items():
                synchronize(device)
                dist.barrier()
                start = time.perf_counter()
                for index in range(args.steps):
                    if device.type == "cpu":  # or waiting for a slower rank would count
                        dist.barrier()
                    before = time.perf_counter()
                    next(steps)
                    if index == 0 or name != "snapshot":
                        times["between", name].append(time.perf_counter() - before)
                    step(run)
                synchronize(device)
                if run is not None:
                    run._snapshots.is_busy()  # which waits
                dist.barrier()
                times["turn", name].append(time.perf_counter() - start)
        cost = statistics.median(loops["snapshot"][0]._snapshots._costs)
    nbytes = 12 * sum(param.numel() for param in model.parameters())
    return nbytes, cost, {key: statistics.median(each[3:]) for key, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=SHAPES, default="wide")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=128, help="for each rank")
    parser.add_argument("--steps", type=int, default=1, help="in a turn")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--two-hosts", action="store_true", help="send copies, over loopback")
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        root = os.getenv(memory.VARIABLE, "/dev/shm")
        hosts = [tempfile.TemporaryDirectory(dir=root) for _ in range(1 + args.two_hosts)]
        work = args, folder, list(map(stack.enter_context, hosts))
        nbytes, cost, times = isoshard.spawn(measure, args.ranks, *work, device=args.device)[0]

    plain, log, snapshot = (times["turn", name] for name in ("plain", "log", "snapshot"))
    between, step = times["between", "log"], plain / args.steps
    print(f"{args.model}, {nbytes / 1e6:.0f} MB, {args.ranks} {args.device} ranks, ", end="")
    print(f"torch {torch.__version__}, {platform.platform()}, {os.cpu_count()} cores")
    print(f"A plain step takes {step * 1e3:.1f} ms. Medians of {args.rounds} rounds:\n")
    print("| | ms | of the time, at the defaults |\n| --- | --- | --- |")
    for row, seconds, period in [
        ("Digests and log: the host, between steps", between, step),
        ("Digests and log: a step, less a plain one", (log - plain) / args.steps, step),
        ("Snapshot: the host's pause", times["between", "snapshot"] - between, DEFAULT_SECONDS),
        ("Snapshot: its cost, as the run counts it", cost, DEFAULT_SECONDS),
        ("Snapshot: a turn, less one without", snapshot - log, DEFAULT_SECONDS),
    ]:
        print(f"| {row} | {seconds * 1e3:.1f} | {seconds / period:.2%} |")


if __name__ == "__main__":
    main()
