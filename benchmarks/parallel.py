"""Tensor parallelism beside torch's `parallelize_module`, and on a pretrained model.

    python benchmarks/parallel.py [--rounds 15]
    python benchmarks/parallel.py --pretrained HuggingFaceTB/SmolLM2-135M --ranks 3

The first times forward and backward of stacked MLPs on two ranks. The floor runs the same slices
with no communication. Contenders take turns, and a step lasts as long as its slowest rank. The
second compares a Hugging Face model's logits, loss and gradients with those of one process.
"""

import argparse
import copy
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import isoshard
from isoshard.nn import BasicLinear
from isoshard.runtime import marks

# Width, tokens and blocks.
CASES = [(768, 512, 4), (64, 32, 24)]
TEXT = (
    "Tensor parallelism cuts each layer of a network between several processes. If every sum is "
    "taken in the right place, the result is the one that a single process would have computed."
)


def stack(blocks, up, down):
    return nn.Sequential(*(nn.Sequential(up(), nn.GELU(), down()) for _ in range(blocks)))


def contenders(width, blocks):
    mesh = isoshard.mesh(shard=1, tensor=-1)

    def dense(hidden=4 * width):
        up, down = (width, hidden, False), (hidden, width, False)
        return stack(blocks, lambda: nn.Linear(*up), lambda: nn.Linear(*down))

    theirs = {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()}
    ours = {"*.0": "colwise", "*.2": "rowwise"}
    return {
        "floor": dense(4 * width // dist.get_world_size()),
        "parallelize_module": parallelize_module(dense(), mesh["tensor"], theirs),
        "tensor_parallel": isoshard.tensor_parallel(dense(), plan=ours),
        "with sequence_parallel": isoshard.tensor_parallel(
            dense(), plan=ours, sequence_parallel=True
        ),
        "BasicLinear": stack(
            blocks,
            lambda: BasicLinear(width, 4 * width, tensor_parallel_mode="column"),
            lambda: BasicLinear(4 * width, width, tensor_parallel_mode="row"),
        ),
    }


def measure(width, tokens, blocks, rounds):
    torch.manual_seed(0)
    models, x = contenders(width, blocks), torch.randn(tokens, width, requires_grad=True)
    # Weights that keep activations away from denormals, which are slow.
    for param in (p for model in models.values() for p in model.parameters()):
        marks.local(param).detach().mul_(3.5)
    times = torch.zeros(2 + rounds, len(models))
    for row in times:
        for column, model in enumerate(models.values()):
            model.zero_grad()
            dist.barrier()
            start = time.perf_counter()
            model(x).sum().backward()
            row[column] = time.perf_counter() - start
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return dict(zip(models, times[2:].t().tolist(), strict=True))


def speed(rounds):
    return [measure(*case, rounds) for case in CASES]


def parity(name, options):
    import transformers

    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = isoshard.tensor_parallel(copy.deepcopy(plain), **options)
    ours, theirs = (each(batch, labels=batch) for each in (model, plain))
    (ours.loss + theirs.loss).backward()
    errors = []
    for param, whole in zip(model.parameters(), plain.parameters(), strict=True):
        expected = split.cut(whole.grad) if (split := marks.split_of(param)) else whole.grad
        errors.append(((param.grad - expected).norm() / expected.norm()).item())
    return (
        f"{batch.numel()} tokens, {sum(p.numel() for p in model.parameters()) / 1e6:.1f}M "
        f"parameters here, loss {ours.loss:.6f} against {theirs.loss:.6f}, logits within "
        f"{(ours.logits - theirs.logits).abs().max():.1e}, worst gradient within {max(errors):.1e}"
    )


def both_ways(name):
    return [parity(name, {"sequence_parallel": flag}) for flag in (False, True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--pretrained", help="a Hugging Face causal language model")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {arguments.ranks} ranks")
    if arguments.pretrained:
        for rank, lines in enumerate(
            isoshard.spawn(both_ways, arguments.ranks, arguments.pretrained)
        ):
            print(f"rank {rank}: {lines[0]}\n  with sequence_parallel: {lines[1]}")
        return
    results = isoshard.spawn(speed, arguments.ranks, arguments.rounds)[0]
    for case, times in zip(CASES, results, strict=True):
        print("width {}, {} tokens, {} blocks".format(*case))
        for name, own in times.items():
            floor, peer = (
                statistics.median(a / b for a, b in zip(own, times[other], strict=True))
                for other in ("floor", "parallelize_module")
            )
            median = statistics.median(own) * 1000
            print(f"  {name:24}{median:7.1f} ms {floor:6.2f}× the floor {1 / peer:6.2f}× torch")


if __name__ == "__main__":
    main()
