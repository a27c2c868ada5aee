"""Tensor parallelism beside torch's `parallelize_module`, and on a pretrained model.

    python benchmarks/parallel.py [--rounds 15] [--only slices]
    python benchmarks/parallel.py --pretrained HuggingFaceTB/SmolLM2-135M --ranks 3

The first times forward and backward of stacked MLPs on two ranks. The floor runs the same slices
with no communication. Contenders take turns, and a step lasts as long as its slowest rank. It
then times `slices=` beside the default, on one such MLP and on a block of Qwen3.

The second compares a Hugging Face model's logits, loss and gradients with those of one process.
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
SLICES = [2, 4, 8]
PLAN = {"*.0": "colwise", "*.2": "rowwise"}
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
    return {
        "floor": dense(4 * width // dist.get_world_size()),
        "parallelize_module": parallelize_module(dense(), mesh["tensor"], theirs),
        "tensor_parallel": isoshard.tensor_parallel(dense(), plan=PLAN),
        "with sequence_parallel": isoshard.tensor_parallel(
            dense(), plan=PLAN, sequence_parallel=True
        ),
        "BasicLinear": stack(
            blocks,
            lambda: BasicLinear(width, 4 * width, tensor_parallel_mode="column"),
            lambda: BasicLinear(4 * width, width, tensor_parallel_mode="row"),
        ),
    }


def exact_contenders(make, **options):
    return {
        f"slices={slices}": isoshard.tensor_parallel(make(), slices=slices, **options)
        for slices in (None, *(count for count in SLICES if count % dist.get_world_size() == 0))
    }


def measure(models, x, rounds, run=lambda model, x: model(x)):
    """For each model, the steps' wall-clock times, and their processor times."""
    times = torch.zeros(2 + rounds, len(models), 2)
    for row in times:
        for column, model in enumerate(models.values()):
            model.zero_grad()
            dist.barrier()
            wall, processor = time.perf_counter(), time.process_time()
            run(model, x).sum().backward()
            row[column, 0] = time.perf_counter() - wall
            row[column, 1] = time.process_time() - processor
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return dict(zip(models, times[2:].permute(1, 2, 0).tolist(), strict=True))


def measure_mlps(models, width, tokens, rounds):
    # Weights that keep activations away from denormals, which are slow.
    for param in (p for model in models.values() for p in model.parameters()):
        marks.local(param).detach().mul_(3.5)
    return measure(models, torch.randn(tokens, width, requires_grad=True), rounds)


def speed(rounds):
    torch.manual_seed(0)
    return [
        measure_mlps(contenders(width, blocks), width, tokens, rounds)
        for width, tokens, blocks in CASES
    ]


def exact_speed(rounds):
    import transformers

    torch.manual_seed(0)
    width, tokens, _ = CASES[0]
    up, down = (width, 4 * width, False), (4 * width, width, False)
    mlps = exact_contenders(
        lambda: stack(1, lambda: nn.Linear(*up), lambda: nn.Linear(*down)), plan=PLAN
    )
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64}
    config = transformers.Qwen3Config(
        vocab_size=8, hidden_size=width, intermediate_size=2048, num_hidden_layers=1, **heads
    )
    blocks = exact_contenders(lambda: transformers.Qwen3Model(config))
    x = torch.randn(1, tokens, width, requires_grad=True)
    return {
        "an MLP": measure_mlps(mlps, width, tokens, rounds),
        "a block of Qwen3": measure(blocks, x, rounds, lambda m, x: m(inputs_embeds=x)[0]),
    }


def ratio(own, other):
    return statistics.median(a / b for a, b in zip(own, other, strict=True))


def print_speed(ranks, rounds):
    for case, times in zip(CASES, isoshard.spawn(speed, ranks, rounds)[0], strict=True):
        print("width {}, {} tokens, {} blocks".format(*case))
        for name, (own, _) in times.items():
            floor, peer = (ratio(own, times[key][0]) for key in ("floor", "parallelize_module"))
            median = statistics.median(own) * 1000
            print(f"  {name:24}{median:7.1f} ms {floor:6.2f}× the floor {1 / peer:6.2f}× torch")


def print_exact_speed(ranks, rounds):
    for case, times in isoshard.spawn(exact_speed, ranks, rounds)[0].items():
        print("{}, width {}, {} tokens".format(case, *CASES[0]))
        for name, own in times.items():
            wall, processor = map(ratio, own, times["slices=None"])
            median = statistics.median(own[0]) * 1000
            print(f"  {name:24}{median:7.1f} ms {wall:6.2f}× {processor:6.2f}× in processor time")


def parity(name, options):
    import transformers

    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = isoshard.tensor_parallel(copy.deepcopy(plain), **options)
    ours, theirs = (each(batch, labels=batch) for each in (model, plain))
    (ours.loss + theirs.loss).backward()
    errors = []
    for param, whole in zip(model.parameters(), plain.parameters(), strict=True):
        errors.append(((param.grad - whole.grad).norm() / whole.grad.norm()).item())
    return (
        f"{batch.numel()} tokens, {sum(p.numel() for p in model.parameters()) / 1e6:.1f}M "
        f"parameters, loss {ours.loss:.6f} against {theirs.loss:.6f}, logits within "
        f"{(ours.logits - theirs.logits).abs().max():.1e}, worst gradient within {max(errors):.1e}"
    )


def both_ways(name):
    return [parity(name, {"sequence_parallel": flag}) for flag in (False, True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", choices=["default", "slices"])
    parser.add_argument("--pretrained", help="a Hugging Face causal language model")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {arguments.ranks} ranks")
    if arguments.pretrained:
        for rank, lines in enumerate(
            isoshard.spawn(both_ways, arguments.ranks, arguments.pretrained)
        ):
            print(f"rank {rank}: {lines[0]}\n  with sequence_parallel: {lines[1]}")
        return
    if arguments.only != "slices":
        print_speed(arguments.ranks, arguments.rounds)
    if arguments.only != "default":
        print_exact_speed(arguments.ranks, arguments.rounds)


if __name__ == "__main__":
    main()
