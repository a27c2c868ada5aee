"""What one rank asks of its accelerator in a bf16 step with fp32 sums, beside FSDP2.

python benchmarks/device_model.py [--model llama-8b] [--ranks 8] [--blocks N] [--items N]

It counts on fake tensors, and times nothing. Each operator counts as one kernel, which reads or
writes all of each tensor that it is given, and both if it updates one in place. That overstates
FSDP2's copy into its gather's input.
Optimizer state is left out. A step has --items micro-batches for each rank.
"""

import argparse
import dataclasses
import weakref
from unittest import mock

import torch
from scale import one_rank_of
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import isoshard
from isoshard.optim import rows
from isoshard.runtime import c10d
from isoshard.train.llama import Llama
from isoshard.train.shapes import SHAPES

LAUNCHES = "all_gather", "reduce_scatter"
NO_KERNEL = "empty", "set_", "detach", "view"
OVERWRITING = "copy", "fill", "zero"
MODELS = SHAPES | {
    "llama-1b": dataclasses.replace(SHAPES["llama-8b"], width=2048, blocks=16, hidden=8192)
}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def updated(func, args):
    """The tensors that an operator both reads and writes."""
    name = func.overloadpacket.__name__
    overwrites = any(word in name for word in OVERWRITING) or (name == "add_rows_" and args[3])
    return tensors(args[0]) if name.endswith("_") and not overwrites else []


class Count(TorchDispatchMode):
    def __init__(self, ranks):
        super().__init__()
        self._ranks, self._live = ranks, weakref.WeakSet()
        self.reset()

    def reset(self):
        self.peak = self.kernels = self.moved = self.sent = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if func.namespace in ("prim", "profiler"):
            return result
        outputs = tensors(result)
        self._live.update(tensor.untyped_storage() for tensor in outputs)
        operands = {id(each): each.nbytes for each in tensors((args, kwargs)) + outputs}.values()
        if not func.is_view:
            self.peak = max(self.peak, sum(map(torch.UntypedStorage.nbytes, self._live)))
        if func.namespace == "c10d":
            self.sent += max(operands) * (self._ranks - 1) // self._ranks
        elif not (func.is_view or any(word in func.__name__ for word in NO_KERNEL)):
            self.kernels += 1
            self.moved += sum(operands) + sum(each.nbytes for each in updated(func, args))
        return result


def one_by_one(launch):
    """On fake tensors, a coalesced collective is launched for its first tensor only."""
    return lambda outputs, inputs, group: [
        launch([output], [input], group=group)
        for output, input in zip(outputs, inputs, strict=True)
    ][-1]


def prepare(engine, model, mesh):
    if engine == "plain":
        return model
    if engine == "FSDP2":
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in [*model.layers, model]:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        return model
    precision = isoshard.Precision(compute=torch.bfloat16, reduce=torch.float32)
    exact = engine == "exact"
    return isoshard.shard(
        model, mesh=mesh, transport="collective", exact=exact, precision=precision
    )


def passes(engine, model, tokens, items, ranks):
    def loss(model, _):
        return model(torch.zeros(1, tokens, dtype=torch.long)).sum()

    if engine in ("default", "exact"):
        isoshard.forward_backward(model, range(items * ranks), loss)
        return
    for item in range(items):
        loss(model, item).backward()
        if engine == "plain":  # so that no engine's additions are taken for the model's
            model.zero_grad()


def measure(engine, shape, mesh, tokens, items):
    torch.set_default_dtype(torch.bfloat16 if engine == "plain" else torch.float32)
    model = prepare(engine, Llama(shape), mesh)
    torch.set_default_dtype(torch.float32)
    with Count(mesh.size()) as count:
        for param in model.parameters():  # so that the shards count as live
            (param.to_local() if isinstance(param, DTensor) else param).detach().view(-1)
        for _ in range(2):
            count.reset()
            model.zero_grad()
            passes(engine, model, tokens, items, mesh.size())
    return count


def clipping(shape, ranks):
    """Kernels, and the bytes that they move for each byte of this rank's gradients."""
    with one_rank_of(ranks, tiny=False) as mesh, mock.patch.object(rows, "FIXED_ORDER", ()):
        model = prepare("exact", Llama(shape), mesh)
        passes("exact", model, 1, 1, ranks)
        with Count(ranks) as count:
            isoshard.clip_grad_norm_(model.parameters(), 1.0)
        return count.kernels, count.moved / sum(p.to_local().nbytes for p in model.parameters())


def compare(shape, ranks, tokens, items=1):
    """For each engine: peak bytes, kernels and bytes beyond the plain model's, and bytes sent."""
    launches = {name: one_by_one(getattr(c10d, name)) for name in LAUNCHES}
    with one_rank_of(ranks, tiny=False) as mesh, mock.patch.multiple(c10d, **launches):
        engines = "plain", "FSDP2", "default", "exact"
        counts = {engine: measure(engine, shape, mesh, tokens, items) for engine in engines}
    plain = counts.pop("plain")
    return {
        engine: (count.peak, count.kernels - plain.kernels, count.moved - plain.moved, count.sent)
        for engine, count in counts.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="llama-8b", choices=MODELS)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--blocks", type=int, help="default: the model's own")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--items", type=int, default=1, help="micro-batches a rank in a step")
    options = parser.parse_args()
    shape = MODELS[options.model]
    shape = dataclasses.replace(shape, blocks=options.blocks or shape.blocks)
    table = compare(shape, options.ranks, options.tokens, options.items)
    print("| engine | peak GB | added kernels | added GB read and written | GB sent |")
    for engine, row in table.items():
        cells = (
            f"{value / unit:,.{digits}f} ({value / peer if peer else 1:.2f})"
            for value, peer, unit, digits in zip(
                row, table["FSDP2"], (1e9, 1, 1e9, 1e9), (1, 0, 1, 1), strict=True
            )
        )
        print(f"| {engine} | {' | '.join(cells)} |")
    kernels, trips = clipping(shape, options.ranks)
    print(f"Clipping: {kernels} kernels, which move {trips:.2f} times the gradients' bytes.")
