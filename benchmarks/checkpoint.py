"""Saving and loading a model and its AdamW state, beside torch.distributed.checkpoint.

Both sync their files to the disk, and take turns in one run. torch's checkpoint is given an FSDP2
model. Loads come from the page cache, into an optimizer that has not stepped, as on a resume.

    python benchmarks/checkpoint.py [--model wide] [--ranks 2] [--rounds 3] [--folder DIR]
"""

import argparse
import os
import platform
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import isoshard
from isoshard.train.llama import Llama
from isoshard.train.shapes import SHAPES


class Ours:
    name = "isoshard"

    def __init__(self, model):
        self.model = isoshard.shard(model)

    def save(self, path):
        isoshard.save(path, self.model, self.optimizer)

    def start_save(self, path):
        return isoshard.save(path, self.model, self.optimizer, blocking=False)

    def load(self, path):
        isoshard.load(path, self.model, self.optimizer)


class Torch:
    name = "torch"

    def __init__(self, model):
        for module in (*model.layers, model):
            fully_shard(module)
        self.model = model

    def state(self):
        return dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, path):
        dcp.save(self.state(), storage_writer=dcp.FileSystemWriter(path, sync_files=True))

    def start_save(self, path):
        writer = dcp.FileSystemWriter(path, sync_files=True)
        return dcp.async_save(self.state(), storage_writer=writer)

    def load(self, path):
        dcp.load(state := self.state(), checkpoint_id=path)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
        )


def timed(call, *args):
    dist.barrier()
    start = time.perf_counter()
    result = call(*args)
    seconds = time.perf_counter() - start
    if result is not None:
        result.result()
    slowest = torch.tensor(seconds)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def write_raw(path, data):
    """The disk's own speed: each rank writes and syncs as many bytes, from one buffer."""
    with open(path, "wb", buffering=0) as file:
        for part in data:
            file.write(part)
        os.fsync(file.fileno())


def measure(shape, rounds, folder):
    times, peers = defaultdict(list), [kind(Llama(shape)) for kind in (Ours, Torch)]
    for peer in peers:
        peer.optimizer = torch.optim.AdamW(peer.model.parameters())
        for param in peer.model.parameters():
            param.grad = param.detach().clone()
        peer.optimizer.step()
        peer.optimizer.zero_grad()
    nbytes = 3 * sum(param.numel() * 4 for param in peers[0].model.parameters())
    raw = [os.urandom(1 << 20)] * (nbytes // dist.get_world_size() >> 20)
    for number in range(rounds + 1):
        for peer in peers[:: 1 if number % 2 else -1]:
            path = folder / peer.name
            times["save", peer.name].append(timed(peer.save, path / "a"))
            peer.optimizer = torch.optim.AdamW(peer.model.parameters())
            times["load", peer.name].append(timed(peer.load, path / "a"))
            times["pause of a background save", peer.name].append(
                timed(peer.start_save, path / "b")
            )
            if dist.get_rank() == 0:
                shutil.rmtree(path)
                os.sync()
        times["raw"].append(timed(write_raw, mine := folder / f"raw{dist.get_rank()}", raw))
        mine.unlink()
    return nbytes, {key: seconds[1:] for key, seconds in times.items()}  # the first warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=SHAPES, default="wide")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary one")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        work = SHAPES[args.model], args.rounds, Path(folder)
        nbytes, times = isoshard.spawn(measure, args.ranks, *work)[0]

    def cell(seconds):
        return f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"

    print(f"{args.model}, {nbytes / 1e6:.0f} MB, {args.ranks} ranks, torch {torch.__version__}")
    print(
        f"{platform.platform()}, {os.cpu_count()} cores; median seconds of {args.rounds} rounds\n"
    )
    print("| | isoshard | torch | isoshard / torch |\n| --- | --- | --- | --- |")
    for row in "save", "load", "pause of a background save":
        ours, theirs = times[row, "isoshard"], times[row, "torch"]
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"| {row} | {cell(ours)} | {cell(theirs)} | {ratio:.2f} |")
    print(f"\nWriting and syncing as many raw bytes: {cell(times['raw'])}")


if __name__ == "__main__":
    main()
