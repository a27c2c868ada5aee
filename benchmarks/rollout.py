"""Sending a trainer's fp32 weights to rollout processes in bf16, beside FSDP2.

Under FSDP2 each weight is cast, gathered, and broadcast by the first rank, and each rollout process
keeps its slice. The rollout processes are tensor-parallel, or with `--whole` each has all weights.
"""

import argparse
import copy
import ctypes
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import isoshard
from isoshard.train.llama import Llama
from isoshard.train.shapes import SHAPES


def slices_of(name, shape, index, parts):
    if len(shape) == 1:
        return ()
    dim = int(name.endswith(("o_proj.weight", "down_proj.weight")))
    own = slice(shape[dim] * index // parts, shape[dim] * (index + 1) // parts)
    return (slice(None), own) if dim else (own,)


def gather_and_broadcast(model, wanted, shapes, group, device):
    if model is None:
        for name, tensor, slices in wanted:
            whole = torch.empty(shapes[name], dtype=torch.bfloat16, device=device)
            dist.broadcast(whole, 0, group)
            tensor.copy_(whole[slices])
        return
    sending = None
    for param in model.parameters():
        whole = param.detach().bfloat16().full_tensor()
        if dist.get_rank() == 0:  # a broadcast runs beside the next gather
            if sending is not None:
                sending.wait()
            sending = dist.broadcast(whole, 0, group, async_op=True)
    if sending is not None:
        sending.wait()


def seconds(update, device):
    dist.barrier()
    start = time.perf_counter()
    update()
    torch.get_device_module(device).synchronize()
    dist.barrier()
    return time.perf_counter() - start


def extra_bytes(update, device):
    if device.type != "cpu":
        before = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        update()
        return torch.accelerator.max_memory_allocated() - before
    # The profiler would miss what Gloo's threads free, so this is the resident set's peak.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_resident()
    update()
    return peak_resident() - before


def peak_resident():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(options, path):
    device, rank, trainers = isoshard.init(), dist.get_rank(), options.trainers
    mesh = DeviceMesh(device.type, list(range(trainers)), mesh_dim_names=("shard",))
    group = dist.new_group([0, *range(trainers, dist.get_world_size())])
    counts = {"trainers": trainers, "rollouts": options.rollouts}
    channel = isoshard.WeightChannel(dist.FileStore(path, -1), rank, **counts)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in Llama(SHAPES[options.model]).named_parameters()}
    wanted, theirs = [], None
    if rank < trainers:
        torch.manual_seed(0)
        with device:
            theirs = Llama(SHAPES[options.model])
        ours = isoshard.shard(copy.deepcopy(theirs), mesh=mesh)
        for module in (*theirs.layers, theirs):
            fully_shard(module, mesh=mesh)
        stream = partial(isoshard.stream_weights, ours, to=channel, bucket_bytes=options.mib << 20)
    else:
        place = (0, 1) if options.whole else (rank - trainers, options.rollouts)
        for name, shape in shapes.items():
            slices = slices_of(name, shape, *place)
            like = torch.empty(shape, dtype=torch.bfloat16, device="meta")[slices]
            wanted.append((name, torch.zeros_like(like, device=device), slices))
        stream = partial(channel.receive, wanted)
    updates = partial(gather_and_broadcast, theirs, wanted, shapes, group, device), stream
    updates[0]()
    expected = [tensor.clone() for _, tensor, _ in wanted]
    for _, tensor, _ in wanted:
        tensor.zero_()
    stream()
    assert all(torch.equal(a, b) for a, (_, b, _) in zip(expected, wanted, strict=True))
    rounds = [[seconds(update, device) for update in updates] for _ in range(options.rounds)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    nbytes = 2 * sum(shape.numel() for shape in shapes.values())
    return times, [extra_bytes(update, device) for update in updates], nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="wide")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--rollouts", type=int, default=2)
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--mib", type=int, default=64, help="of a bucket")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ranks, path = options.trainers + options.rollouts, f"{folder}/store"
        results = isoshard.spawn(measure, ranks, options, path, device=options.device)
    times, _, nbytes = results[0]
    print(f"{nbytes / 2**20:.0f} MiB in bf16, torch {torch.__version__}, {vars(options)}")
    print(f"{'':10}{'ms':>8}{'/ FSDP2':>9}{'extra MiB: trainer':>20}{'rollout':>9}")
    for index, name in enumerate(["FSDP2", "isoshard"]):
        peaks = [extra[index] / 2**20 for _, extra, _ in results]
        print(
            f"{name:10}{times[index] * 1e3:8.1f}{times[index] / times[0]:9.2f}"
            f"{max(peaks[: options.trainers]):20.1f}{max(peaks[options.trainers :]):9.1f}"
        )


if __name__ == "__main__":
    main()
