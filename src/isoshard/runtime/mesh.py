"""The device mesh."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from isoshard.layout import axes
from isoshard.runtime.device import init


def mesh(*, replicate: int = 1, shard: int = -1, context: int = 1, tensor: int = 1) -> DeviceMesh:
    """Arrange all ranks on axes named "replicate", "shard", "context" and "tensor".

    One size may be -1, meaning the ranks that are left. Neighbouring ranks differ in the last
    axes, so the busiest traffic stays within a host.
    """
    device = init()
    sizes = dict(zip(axes.NAMES, (replicate, shard, context, tensor), strict=True))
    shape = axes.fit(dist.get_world_size(), sizes)
    return init_device_mesh(device.type, shape, mesh_dim_names=axes.NAMES)
