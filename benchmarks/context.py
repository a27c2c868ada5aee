"""Context parallelism on CPU ranks: a rank's activations, and a step's time beside torch's own.

torch's `context_parallel` knows only accelerators' kernels. So its ring attention, with its load
balancing, is given the CPU's kernel here.
"""

import argparse
import copy
import itertools
import statistics
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn import functional as F

import isoshard
from isoshard.train.llama import Llama
from isoshard.train.shapes import Shape

SHAPE = Shape(
    vocabulary=1024, width=128, hidden=384, blocks=2, heads=4, kv_heads=2, rotary_base=1e4
)


class Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value):
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, logsum = ring()._templated_ring_attention(
            dist.group.WORLD, 2, kernel, query, key, value, is_causal=True
        )
        ctx.save_for_backward(query, key, value, output, logsum)
        return output

    @staticmethod
    def backward(ctx, gradient):
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return ring()._templated_ring_attention_backward(
            dist.group.WORLD, 2, kernel, gradient, "grad_out", *ctx.saved_tensors, True, dropout_p=0
        )


def ring():
    from torch.distributed.tensor.experimental._context_parallel import _attention

    return _attention


def loss_of(model, tokens, positions, *, packed=False):
    return F.cross_entropy(model(tokens, positions, packed=packed).flatten(0, 1), tokens.flatten())


def torch_step(model, tokens, positions):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    chunks = torch.stack([tokens, positions]).chunk(2 * ranks, 2)
    with mock.patch.object(F, "scaled_dot_product_attention", lambda *x, **_: Ring.apply(*x)):
        loss = loss_of(model, *torch.cat([chunks[rank], chunks[-rank - 1]], 2))
    loss.backward()


def contenders(length, slices):
    """For each, its model and its step. One rank's step runs while the others wait."""
    torch.manual_seed(0)
    plain, tokens = Llama(SHAPE), torch.randint(SHAPE.vocabulary, (1, length))
    inputs, ranks = (tokens, torch.arange(length)[None]), dist.get_world_size()

    def ours(**options):
        model = isoshard.parallelize(copy.deepcopy(plain), context=ranks, **options)
        return model, lambda: loss_of(model, *inputs).backward()

    theirs = isoshard.shard(copy.deepcopy(plain))
    found = {
        "one rank": (plain, lambda: dist.get_rank() or loss_of(plain, *inputs).backward()),
        "torch's ring attention": (theirs, lambda: torch_step(theirs, *inputs)),
        "context_parallel": ours(),
    }
    return found | {f"slices={n}": ours(context_slices=n, exact=True) for n in slices}


def timings(length, slices, rounds):
    found = contenders(length, slices)
    times = {name: [] for name in found}
    for _ in range(rounds + 1):
        for name, (model, step) in found.items():
            model.zero_grad()
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
    gradients = [model.embed_tokens.weight.grad for model, _ in found.values()]
    for gradient in [each.full_tensor() for each in gradients[1:]]:
        if dist.get_rank() == 0:
            torch.testing.assert_close(gradient, gradients[0])
    return {name: each[1:] for name, each in times.items()}


def activations(length):
    """The bytes that a forward pass leaves for backward, and the most in both passes."""
    model = isoshard.parallelize(Llama(SHAPE), context=dist.get_world_size())
    tokens = torch.arange(length)[None] % 256  # packed examples take less time, and equal memory
    loss_of(model, tokens, tokens, packed=True).backward()

    def allocated(profile, start):
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return list(itertools.accumulate((event.nbytes() for event in events), initial=start))

    with torch.profiler.profile(profile_memory=True) as profile:
        loss = loss_of(model, tokens, tokens, packed=True)
    forward = allocated(profile, 0)
    with torch.profiler.profile(profile_memory=True) as profile:
        loss.backward()
    return forward[-1], max(forward + allocated(profile, forward[-1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "time"])
    parser.add_argument("--length", type=int, help="32,768 for memory, and 8,192 for time")
    parser.add_argument("--slices", type=int, nargs="*", default=[2, 8])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.what == "memory":
        alone, split = (
            max(isoshard.spawn(activations, ranks, options.length or 32768, device="cpu"))
            for ranks in (1, 4)
        )
        for name, one, each in zip(("after forward", "at the peak"), alone, split, strict=True):
            print(
                f"{name}: {one >> 20} MiB on one rank, {each >> 20} on each of 4, {each / one:.3f}"
            )
        return
    arguments = options.length or 8192, options.slices, options.rounds
    times = isoshard.spawn(timings, 2, *arguments, threads=1, device="cpu")[0]
    for name, own in times.items():
        ratios = [
            statistics.median(mine / theirs for mine, theirs in zip(own, times[base], strict=True))
            for base in ("one rank", "context_parallel")
        ]
        print(
            f"{name}: {statistics.median(own):.2f} s, {ratios[0]:.2f} of one rank's, "
            f"{ratios[1]:.2f} of context_parallel's"
        )


if __name__ == "__main__":
    main()
