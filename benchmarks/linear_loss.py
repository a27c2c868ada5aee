"""Time and peak memory of `isoshard.nn.linear_cross_entropy` beside the plain loss."""

import argparse
import itertools
import statistics
import time

import torch
from torch import nn
from torch.nn import functional as F

import isoshard


def plain(hidden, head, target):
    return F.cross_entropy(head(hidden).float(), target)


def measure(loss, hidden, head, target):
    """Seconds of this process, and the most bytes allocated at once, gradients included."""
    hidden.grad = head.weight.grad = None
    with torch.profiler.profile(profile_memory=True) as profile:
        start = time.process_time()
        loss(hidden, head, target).backward()
        seconds = time.process_time() - start
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return seconds, max(itertools.accumulate(event.nbytes() for event in events))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"classes": 131072, "tokens": 4096, "width": 576, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(1)
    hidden = torch.randn(options.tokens, options.width, requires_grad=True)
    head = nn.Linear(options.width, options.classes, bias=False)
    target = torch.randint(options.classes, (options.tokens,))
    losses = {"plain": plain, "isoshard": isoshard.nn.linear_cross_entropy}
    rounds = [
        [measure(loss, hidden, head, target) for loss in losses.values()]
        for _ in range(options.rounds)
    ]
    for name, runs in zip(losses, zip(*rounds, strict=True), strict=True):
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:10}{seconds:7.2f} s{peak / 1e9:7.2f} GB")


if __name__ == "__main__":
    main()
