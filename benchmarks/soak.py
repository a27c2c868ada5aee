"""Memory, descriptors and Python objects over many steps: `python benchmarks/soak.py [STEPS]`."""

import gc
import sys
from pathlib import Path

import psutil
import torch

import isoshard
from isoshard.train.llama import Llama
from isoshard.train.shapes import Shape


def census():
    process = psutil.Process()
    return {
        "MB": round(process.memory_info().rss / 1e6, 1),
        "descriptors": process.num_fds(),
        "shared mappings": Path("/proc/self/maps").read_text().count("memfd:isoshard"),
        "objects": len(gc.get_objects()),
    }


def soak(transport, steps):
    """The census after a quarter of the steps and after all, with the cycle collector off."""
    shape = Shape(width=64, blocks=2, heads=4, kv_heads=4, hidden=176, vocabulary=256)
    model = isoshard.shard(Llama(shape), transport=transport, exact=True, bucket_bytes=0)
    optimizer = isoshard.ShardedOptimizer(model.parameters(), torch.optim.AdamW)
    batch, found = torch.arange(24).view(3, 1, 8), []
    gc.disable()
    try:
        for step in range(1, steps + 1):
            with isoshard.microbatches(model, batch, seed=step) as share:
                for tokens in share:
                    model(tokens).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (steps // 4, steps):
                found.append(census())
    finally:
        gc.enable()
    return found


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    for transport in "shared", "p2p", "collective":
        early, late = isoshard.spawn(soak, 2, transport, steps)[0]
        print(transport, ", ".join(f"{name} {early[name]} -> {late[name]}" for name in early))
