"""Host time of one rank of a large job, beside FSDP2: `python benchmarks/scale.py`.

Tensors and the process group are fake, so this times the Python and dispatch work that limits a
fast accelerator, and no arithmetic or transfer. A fake view costs a hundred times a real one, so
`--tiny` also times real tensors: the same blocks, too narrow for arithmetic to count.
"""

import argparse
import contextlib
import dataclasses
import gc
import statistics
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import isoshard
from isoshard.layout import cuts
from isoshard.runtime import c10d
from isoshard.train.llama import Llama
from isoshard.train.shapes import SHAPES
from isoshard.transport import Group

TINY = {"width": 32, "hidden": 64, "heads": 4, "kv_heads": 2, "vocabulary": 64}


class Count(TorchDispatchMode):
    operations = collectives = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += func.namespace != "prim"
        self.collectives += func.namespace == "c10d"
        return func(*args, **(kwargs or {}))


def with_fsdp2(model, mesh):
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


ENGINES = {
    "plain": lambda model, mesh: model,
    "isoshard": lambda model, mesh: isoshard.shard(
        model, mesh=mesh, transport="collective", bucket_bytes=0
    ),
    "FSDP2": with_fsdp2,
}


@contextlib.contextmanager
def one_rank_of(world, tiny):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    mesh = init_device_mesh("cpu", (world,))
    # Tiny matrices must travel alone, as large ones do on few ranks.
    alone = mock.patch.object(cuts, "ALONE_BYTES", 64)
    with alone if tiny else FakeTensorMode(allow_non_fake_inputs=True):
        yield mesh
    dist.destroy_process_group()
    c10d.forget_meshes()


def seconds(call, *args):
    start = time.process_time()
    call(*args)
    return time.process_time() - start


def step(model):
    model(torch.zeros(1, 16, dtype=torch.long)).sum().backward()
    model.zero_grad()


def measure(shape, world, rounds, tiny):
    with one_rank_of(world, tiny) as mesh:
        models = {name: Llama(shape) for name in ENGINES}
        setup = {name: seconds(ENGINES[name], model, mesh) for name, model in models.items()}
        for model in [*models.values()] * 3:  # until the steps are steady
            step(model)
        gc.collect()
        gc.disable()
        times = [
            {name: seconds(step, model) for name, model in models.items()} for _ in range(rounds)
        ]
        gc.enable()
        start = Group.start_maximum
        spy = mock.patch.object(Group, "start_maximum", autospec=True, side_effect=start)
        with spy as agree, Count() as count:
            step(models["isoshard"])
    plain = 1000 * statistics.median(each["plain"] for each in times)
    ours, theirs = (
        1000 * statistics.median(each[name] - each["plain"] for each in times)
        for name in ("isoshard", "FSDP2")
    )
    agreed = sum(call.args[1].nbytes for call in agree.call_args_list)
    return (
        f"{world:,} | {plain:.0f} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} | "
        f"{setup['isoshard']:.2f} | {count.operations:,} | {count.collectives} | {agreed} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["llama-8b", "llama-70b"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 512, 4096])
    parser.add_argument("--blocks", nargs="+", type=int, default=[0], help="0: the model's own")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="real tensors, 32 wide")
    options = parser.parse_args()
    print(
        "| model | blocks | ranks | plain ms | isoshard adds | FSDP2 adds | ratio | set-up s | "
        "operations | collectives | agreement bytes |"
    )
    for name in options.models:
        for blocks in options.blocks:
            shape = dataclasses.replace(SHAPES[name], blocks=blocks or SHAPES[name].blocks)
            if options.tiny:
                shape = dataclasses.replace(shape, **TINY)
            for world in options.ranks:
                print(
                    f"| {name} | {shape.blocks} |",
                    measure(shape, world, options.rounds, options.tiny),
                    flush=True,
                )
