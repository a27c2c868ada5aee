"""What a steady step asks of one rank's host, beside FSDP2: `python benchmarks/host_calls.py`.

It counts, and times nothing. The path is an accelerator's: collectives and side streams, bf16
compute and fp32 sums. The peers and the streams are pretend. The tensors are real and narrow, and
the engine's thresholds shrink with them, so each tensor travels as it would at full width.
A step is a forward pass, a backward pass and `zero_grad`.
"""

import argparse
import contextlib
import dataclasses
import sys
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from one_rank import MODELS
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import isoshard
from isoshard.layout import cuts
from isoshard.runtime import c10d, streams
from isoshard.sharding.core.settings import DEFAULT_BUCKET_BYTES
from isoshard.train.llama import Llama
from isoshard.transport import Group, pool

ENGINES = "plain", "FSDP2", "isoshard", "isoshard, exact"
NARROWER = {"0.4b": 16, "llama-8b": 32}
WARM_STEPS = 4


class Stream:
    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, other):
        pass


class Operators(TorchDispatchMode):
    calls = launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        self.calls += func.namespace != "prim"
        self.launches += func.namespace == "c10d"
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def like_an_accelerator(ranks, shrink):
    """One rank of `ranks`, whose tensors have `shrink` times fewer bytes than the real ones."""
    sizes = {name: size // shrink for name, size in vars(cuts).items() if name.endswith("_BYTES")}
    current = [Stream()]
    calls = {"current_stream": lambda _: current[0], "set_stream": lambda s: current.insert(0, s)}
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with (
            mock.patch.multiple(cuts, **sizes),
            mock.patch.object(pool, "SMALLEST_BYTES", sys.maxsize),
            mock.patch.object(streams, "has_streams", bool),
            mock.patch.object(torch, "Stream", Stream),
            mock.patch.multiple(torch.accelerator, **calls),
        ):
            yield init_device_mesh("cpu", (ranks,))
    finally:
        dist.destroy_process_group()
        c10d.forget_meshes()


def make_step(engine, shape, mesh, shrink):
    model, tokens = Llama(shape), torch.zeros(1, 2, dtype=torch.long)
    if engine == "plain":
        model.bfloat16()
    elif engine == "FSDP2":
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in [*model.layers, model]:
            fully_shard(module, mesh=mesh, mp_policy=policy)
    else:
        isoshard.shard(
            model,
            mesh=mesh,
            transport="collective",
            exact="exact" in engine,
            precision=isoshard.Precision(compute=torch.bfloat16, reduce=torch.float32),
            bucket_bytes=DEFAULT_BUCKET_BYTES // shrink,
        )
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        block = contextlib.nullcontext([0])
        if "exact" in engine:
            block = isoshard.microbatches(model, range(mesh.size()), seed=0)
        with block as share:
            for _ in share:
                model(tokens).sum().backward()
        optimizer.zero_grad()

    return step


def python_calls(step):
    """By function, without this file's stand-ins for what is native on an accelerator."""
    calls = Counter()

    def note(frame, event, _):
        if event == "call" and (code := frame.f_code).co_filename != __file__:
            calls[f"{code.co_filename.rpartition('/')[2]}: {code.co_qualname}"] += 1

    sys.setprofile(note)
    step()
    sys.setprofile(None)
    return calls


def count(step):
    """Python calls by function; then operator calls, launches and agreements."""
    for _ in range(WARM_STEPS):
        step()
    calls, start = python_calls(step), Group.start_maximum
    spy = mock.patch.object(Group, "start_maximum", autospec=True, side_effect=start)
    exchanges = mock.patch.object(c10d, "all_to_all", wraps=c10d.all_to_all)
    with spy as agree, exchanges as exchange, Operators() as operators:
        step()
    coalesced = sum(len(call.args[0]) - 1 for call in exchange.call_args_list)  # as NCCL does
    return calls, operators.calls, operators.launches - coalesced, agree.call_count


def compare(name, ranks=8, blocks=None, engines=ENGINES):
    shape, narrower = MODELS[name], NARROWER[name]
    sizes = {key: getattr(shape, key) // narrower for key in ("width", "hidden", "vocabulary")}
    shape = dataclasses.replace(shape, blocks=blocks or shape.blocks, **sizes)
    with like_an_accelerator(ranks, narrower**2) as mesh:
        return {engine: count(make_step(engine, shape, mesh, narrower**2)) for engine in engines}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NARROWER, default=list(NARROWER))
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--top", type=int, default=0, help="list the most called functions")
    options = parser.parse_args()
    print("| model | engine | Python calls added | operator calls added | launches | agreements |")
    print("| --- " * 6 + "|")
    for name in options.models:
        table = compare(name, options.ranks)
        plain_calls, plain_operators, *_ = table.pop("plain")
        for engine, (calls, operators, launches, agreements) in table.items():
            added = f"{calls.total() - plain_calls.total():,} | {operators - plain_operators:,}"
            print(f"| {name} | {engine} | {added} | {launches} | {agreements} |", flush=True)
        for function, times in (calls - plain_calls).most_common(options.top):
            print(f"{times:7,} {function}")


if __name__ == "__main__":
    main()
