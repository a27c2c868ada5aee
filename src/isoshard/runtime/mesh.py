"""The device mesh."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from isoshard.layout import axes
from isoshard.runtime.device import init


def mesh(
    *, replicate: int = 1, shard: int = -1, context: int = 1, tensor: int = 1, pipeline: int = 1
) -> DeviceMesh:
    """Arrange all ranks on axes named "pipeline", "replicate", "shard", "context" and "tensor".

    One size may be -1, meaning the ranks that are left. Neighbouring ranks differ in the last
    axes, so the busiest traffic stays within a host. With `pipeline=1` there is no such axis.
    """
    device = init()
    sizes = dict(zip(axes.NAMES, (pipeline, replicate, shard, context, tensor), strict=True))
    if pipeline == 1:
        del sizes["pipeline"]
    shape = axes.fit(dist.get_world_size(), sizes)
    return init_device_mesh(device.type, shape, mesh_dim_names=tuple(sizes))
