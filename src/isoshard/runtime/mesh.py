"""The four-axis device mesh."""

import math

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from isoshard.runtime.device import init

AXES = ("replicate", "shard", "context", "tensor")


def mesh(*, replicate: int = 1, shard: int = -1, context: int = 1, tensor: int = 1) -> DeviceMesh:
    """Arrange all ranks on axes named "replicate", "shard", "context" and "tensor".

    One size may be -1, meaning the ranks that are left. Neighbouring ranks differ in the last
    axes, so the busiest traffic stays within a host.
    """
    device = init()
    shape = fit(dist.get_world_size(), (replicate, shard, context, tensor))
    return init_device_mesh(device.type, shape, mesh_dim_names=AXES)


def fit(world: int, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Replace the -1 in `sizes`, and check that they multiply to `world`."""
    asked = ", ".join(f"{axis}={size!r}" for axis, size in zip(AXES, sizes, strict=True))
    if any(type(size) is not int or size == 0 or size < -1 for size in sizes):
        raise ValueError(f"Mesh sizes are positive integers, or -1 for the rest; got {asked}.")
    if sizes.count(-1) > 1:
        raise ValueError(f"Only one mesh size may be -1; got {asked}. Give the others a size.")
    fixed = math.prod(size for size in sizes if size != -1)
    shape = tuple(world // fixed if size == -1 else size for size in sizes)
    if math.prod(shape) != world:
        raise ValueError(
            f"A mesh of {asked} does not fit {world} rank{'s' * (world > 1)}. "
            f"Choose sizes whose product is {world}, or start another number of ranks."
        )
    return shape
