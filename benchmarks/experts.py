"""Expert parallelism beside stage 3, FSDP2 and transformers' own, on a small Qwen3-MoE.

    python benchmarks/experts.py [--rounds 15] [--ranks 2] [--tokens 256] [--only NAME ...]

A step is forward and backward, and is timed again with SGD's update. Contenders take turns, and a
step lasts as long as its slowest rank. Bytes are those that the first rank's TCP sockets sent, as
Linux counts them. The largest tensor is among those that it allocated during its first step.
"""

import argparse
import itertools
import os
import socket
import statistics
import struct
import tempfile
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

import isoshard

CONFIG = transformers.Qwen3MoeConfig(
    vocab_size=1024,
    hidden_size=512,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=64,
    num_experts=32,
    num_experts_per_tok=2,
    moe_intermediate_size=512,
    use_cache=False,
)
BYTES_ACKED = 120  # the offset of `tcpi_bytes_acked` in Linux's `struct tcp_info`


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()


def stage_3(folder):
    return isoshard.shard(load(folder), transport="p2p")


def experts(folder, exact=False):
    return isoshard.shard(isoshard.expert_parallel(load(folder)), transport="p2p", exact=exact)


def fsdp2(folder):
    model = load(folder)
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def theirs(folder):
    ranks = dist.get_world_size()
    return load(folder, distributed_config=DistributedConfig(fsdp_size=ranks, ep_size=ranks))


CONTENDERS = {
    "stage 3": stage_3,
    "expert_parallel": experts,
    "with exact": lambda folder: experts(folder, exact=True),
    "FSDP2": fsdp2,
    "transformers": theirs,
}


def bytes_sent():
    """By this process alone, whichever library owns the socket."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        try:
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as each:
                    info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                total += struct.unpack_from("Q", info, BYTES_ACKED)[0]
        except OSError:  # the listing's own descriptor, or a socket of another kind
            continue
    return total


def step(model, optimizer, batch):
    """The loss, the bytes sent, and the wall-clock and processor times of both phases."""
    dist.barrier()
    before, wall, processor = bytes_sent(), time.perf_counter(), time.process_time()
    loss = model(batch, labels=batch).loss
    loss.backward()
    passes = time.perf_counter() - wall
    optimizer.step()
    optimizer.zero_grad()
    times = torch.tensor([passes, time.perf_counter() - wall, time.process_time() - processor])
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return loss.item(), bytes_sent() - before, *times.tolist()


def largest_allocation(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = profile.profiler.kineto_results.events()
    return max(event.nbytes() for event in events if event.name() == "[memory]")


def measure(folder, names, tokens, rounds):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(dist.get_rank())
    batches = torch.randint(CONFIG.vocab_size, (2 + rounds, 1, tokens))
    runs, largest = {}, {}
    for name in names:
        model = CONTENDERS[name](folder)
        runs[name] = model, torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
        largest[name] = largest_allocation(lambda name=name: step(*runs[name], batches[0]))
    steps = {name: [] for name in names}
    for batch, name in itertools.product(batches, names):
        steps[name].append(step(*runs[name], batch))
    return {name: list(zip(*rows[2:], strict=True)) for name, rows in steps.items()}, largest


def ratio(own, other):
    return statistics.median(a / b for a, b in zip(own, other, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=256, help="on each rank")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    arguments = parser.parse_args()
    names = list(dict.fromkeys(["stage 3", *arguments.only]))
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.Qwen3MoeForCausalLM(CONFIG)
    sizes = [param.nbytes / 1e6 for param in model.model.layers[0].mlp.experts.parameters()]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        work = folder, names, arguments.tokens, arguments.rounds
        results, largest = isoshard.spawn(measure, arguments.ranks, *work)[0]
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{arguments.ranks} ranks, {arguments.tokens} tokens each")
    print(f"A layer's experts are {' + '.join(f'{size:.1f}' for size in sizes)} MB.\n")
    print("| | MB sent | ms | × stage 3 | with SGD | processor time | largest tensor, MB | loss |")
    print("| --- " * 8 + "|")
    for name, (losses, sent, *times) in results.items():
        ratios = " | ".join(f"{r:.2f}" for r in map(ratio, times, results["stage 3"][2:]))
        print(
            f"| {name} | {statistics.median(sent) / 1e6:.1f} "
            f"| {statistics.median(times[0]) * 1e3:.0f} | {ratios} "
            f"| {largest[name] / 1e6:.1f} | {losses[-1]:.5f} |"
        )


if __name__ == "__main__":
    main()
