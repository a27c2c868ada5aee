"""What a device mesh means to this rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from isoshard.layout.axes import AXES, NAMES, Grid, Role
from isoshard.runtime import c10d, internals
from isoshard.runtime.device import current_job, init
from isoshard.transport import Transport, open_transport, watchdog

# The axes of torch's FSDP, whose meshes have the last of them or both.
_FSDP_AXES = ("replicate", "shard")


@dataclass(frozen=True)
class Route:
    """Who holds a parameter: `shards` cut it between them, and `replicas` hold the same cut."""

    shards: Transport
    replicas: Transport
    everyone: Transport  # ordered by replica, then by shard
    placements: tuple[Placement, ...]


class Topology:
    """This rank's place in a mesh. `ranks` are those with which it reduces gradients."""

    def __init__(self, mesh: DeviceMesh, *, offload: bool) -> None:
        self.mesh = mesh
        self._offload = offload
        self.device = init() if mesh.device_type != "cpu" else torch.device("cpu")
        with internals.real_tensors():
            self.grid = grid = Grid(mesh.mesh.numpy(), _axis_names(mesh))
        if (rank := dist.get_rank()) not in grid.ranks:
            raise ValueError(f"Rank {rank} is not in the mesh. Pass one that has it.")
        self.ranks = grid.along(rank, lambda axis: axis.role is not Role.SEPARATE)
        self.shard_ranks = grid.along(rank, lambda axis: axis.role is Role.SHARD)
        self.replica_ranks = grid.along(rank, lambda axis: axis.role is Role.REPLICATE)
        self.batch_ranks = grid.along(rank, lambda axis: axis.divides_batch)
        stage = grid.along(rank, lambda axis: axis.name != "pipeline")
        self.shares_batch = len(stage) > len(self.batch_ranks)  # with tensor or context peers

    @staticmethod
    def of(mesh: DeviceMesh | None, *, offload: bool = False) -> "Topology":
        job = current_job()
        if mesh is None:
            flat = job.once("flat mesh", lambda: _flat_mesh(job.world))
            return job.once(("flat topology", offload), lambda: Topology(flat, offload=offload))
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh must come from isoshard.mesh(...); got {type(mesh).__name__}.")
        return job.once(("topology", mesh, offload), lambda: Topology(mesh, offload=offload))

    def route(self, transport: str, *, sharded: bool) -> Route:
        """Replicating is hybrid sharding with a shard axis of one."""

        def among(ranks: Sequence[int]) -> Transport:
            return open_transport(transport, ranks, self.device, "engine")

        everyone = among(self.ranks)
        leading = (Replicate(),) * (self.parameter_mesh.ndim - 1)
        if not sharded:
            return Route(among([dist.get_rank()]), everyone, everyone, (*leading, Replicate()))
        shards, replicas = among(self.shard_ranks), among(self.replica_ranks)
        return Route(shards, replicas, everyone, (*leading, Shard(0)))

    def connect(self, transport: str, *, sharded: bool) -> None:
        """Open the communicators of passes, clipping and exports while memory is free. Collective.

        Opened at their first use, they would find the device full, perhaps hours into a run.
        """
        if not watchdog.runs_ahead(self.device) or dist.get_backend() == "fake":
            return
        route = self.route(transport, sharded=sharded)
        spans = [self.grid.ranks, self.ranks]
        for axis in AXES:
            if axis.role is Role.SEPARATE:
                spans.append(self.grid.along(dist.get_rank(), axis.__eq__))
        others = [open_transport("auto", ranks, self.device, "whole") for ranks in spans]
        for each in route.everyone, route.shards, route.replicas, *others:
            each.connect()

    @cached_property
    def parameter_mesh(self) -> DeviceMesh:
        """The mesh of the parameters' DTensors: (shard), or (replicate, shard)."""
        mesh = self._data_parallel_mesh()
        if not self._offload or all(map(c10d.takes_host_tensors, mesh.get_all_groups())):
            return mesh
        # DTensor's collectives, as in `full_tensor`, need groups that take offloaded shards.
        groups = []
        for group in mesh.get_all_groups():
            ranks = dist.get_process_group_ranks(group)
            backend = f"cpu:gloo,{dist.get_backend_config(group)}"
            groups.append(current_job().process_group(ranks, "offloaded-dtensor", backend))
        names = mesh.mesh_dim_names or _axis_names(mesh)
        with internals.real_tensors():
            return DeviceMesh.from_group(groups, mesh.device_type, mesh.mesh, mesh_dim_names=names)

    def _data_parallel_mesh(self) -> DeviceMesh:
        if _axis_names(self.mesh) in (_FSDP_AXES, _FSDP_AXES[1:]):
            return self.mesh
        names = _FSDP_AXES[len(self.replica_ranks) == 1 :]
        others = (a.name for a in AXES if a.role is not Role.SEPARATE and a.name not in _FSDP_AXES)
        with internals.real_tensors():
            is_ours = self.mesh.mesh_dim_names in (NAMES, NAMES[1:])  # with a pipeline or without
            if is_ours and all(self.grid.sizes[a] == 1 for a in others):
                return self.mesh[names]
            rows = (self.replica_ranks, self.shard_ranks)[-len(names) :]
            groups = [current_job().process_group(ranks, "dtensor") for ranks in rows]
            grid = torch.tensor(self.ranks, device="cpu").view([len(ranks) for ranks in rows])
            return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=names)


def _flat_mesh(world: dist.ProcessGroup) -> DeviceMesh:
    with internals.real_tensors():
        return DeviceMesh.from_group(world, init().type, mesh_dim_names=("shard",))


def _axis_names(mesh: DeviceMesh) -> tuple[str, ...]:
    """A mesh without our names means what it does to torch's FSDP."""
    if mesh.mesh_dim_names and set(mesh.mesh_dim_names) <= set(NAMES):
        return mesh.mesh_dim_names
    if mesh.ndim > len(_FSDP_AXES):
        raise ValueError(
            f"Can't tell what the {mesh.ndim} axes of this mesh are for. Make it with "
            "isoshard.mesh(...), or pass a slice with one axis (shard) or two (replicate, shard)."
        )
    return _FSDP_AXES[-mesh.ndim :]
