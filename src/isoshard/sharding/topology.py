"""What a device mesh means to this rank."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from isoshard.runtime import internals
from isoshard.runtime.device import current_job, init
from isoshard.runtime.mesh import AXES
from isoshard.transport import Transport, open_transport


@dataclass(frozen=True)
class Route:
    """Who holds a parameter: `shards` cut it between them, and `replicas` hold the same cut."""

    shards: Transport
    replicas: Transport
    everyone: Transport  # ordered by replica, then by shard
    placements: tuple[Placement, ...]


class Topology:
    """The ranks that train this rank's parameters: those with its index on the tensor axis."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.device = init() if mesh.device_type != "cpu" else torch.device("cpu")
        with internals.real_tensors():
            grid = _on_four_axes(mesh)
            mine = (grid == dist.get_rank()).nonzero().tolist()
            if not mine:
                raise ValueError(
                    f"Rank {dist.get_rank()} is not in the mesh. Pass one that has it."
                )
            replica, shard, context, tensor = mine[0]
            self.all_ranks: tuple[int, ...] = tuple(grid.flatten().tolist())
            # Context ranks shard parameters too.
            self._grid: list[list[int]] = grid[..., tensor].flatten(1).tolist()
        self.ranks = tuple(rank for row in self._grid for rank in row)
        self.sizes = dict(zip(AXES, grid.shape, strict=True))
        self.context = grid.shape[2]
        # Data-parallel ranks are those that take different items of a batch.
        self.data_size = len(self.ranks) // self.context
        self.data_index = replica * grid.shape[1] + shard
        self._shard_ranks = self._grid[replica]
        self._replica_ranks = [row[shard * self.context + context] for row in self._grid]

    @staticmethod
    def of(mesh: DeviceMesh | None) -> "Topology":
        job = current_job()
        if mesh is None:
            return job.once("flat topology", lambda: Topology(_flat_mesh(job.world)))
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh must come from isoshard.mesh(...); got {type(mesh).__name__}.")
        return job.once(("topology", mesh), lambda: Topology(mesh))

    def route(self, transport: str, *, sharded: bool) -> Route:
        """Replicating is hybrid sharding with a shard axis of one."""

        def among(ranks: tuple[int, ...] | list[int]) -> Transport:
            return open_transport(transport, ranks, self.device, "engine")

        everyone = among(self.ranks)
        leading = (Replicate(),) * (self.parameter_mesh.ndim - 1)
        if not sharded:
            return Route(among([dist.get_rank()]), everyone, everyone, (*leading, Replicate()))
        shards, replicas = among(self._shard_ranks), among(self._replica_ranks)
        return Route(shards, replicas, everyone, (*leading, Shard(0)))

    @cached_property
    def parameter_mesh(self) -> DeviceMesh:
        """The mesh of the parameters' DTensors: (shard), or (replicate, shard)."""
        names = self.mesh.mesh_dim_names or ()
        if not _has_our_names(self.mesh) or names in (("shard",), ("replicate", "shard")):
            return self.mesh
        axes = ("replicate", "shard") if len(self._grid) > 1 else ("shard",)
        with internals.real_tensors():
            if self.context == 1 and names == AXES:
                return self.mesh[axes]
            rows = (self._replica_ranks, self._shard_ranks)[-len(axes) :]
            groups = [current_job().process_group(ranks, "dtensor") for ranks in rows]
            grid = torch.tensor(self._grid if len(axes) == 2 else self._grid[0])
            return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=axes)


def _flat_mesh(world: dist.ProcessGroup) -> DeviceMesh:
    with internals.real_tensors():
        return DeviceMesh.from_group(world, init().type, mesh_dim_names=("shard",))


def _has_our_names(mesh: DeviceMesh) -> bool:
    return bool(mesh.mesh_dim_names) and set(mesh.mesh_dim_names or ()) <= set(AXES)


def _on_four_axes(mesh: DeviceMesh) -> torch.Tensor:
    """The mesh's ranks, arranged on `AXES`. Other meshes mean what they do to torch's FSDP."""
    names: tuple[str, ...]
    if _has_our_names(mesh):
        names = mesh.mesh_dim_names or ()
    elif mesh.ndim <= 2:
        names = ("replicate", "shard")[-mesh.ndim :]
    else:
        raise ValueError(
            f"Can't tell what the {mesh.ndim} axes of this mesh are for. Make it with "
            "isoshard.mesh(...), or pass a slice with one axis (shard) or two (replicate, shard)."
        )
    grid = mesh.mesh.permute([names.index(axis) for axis in AXES if axis in names])
    return grid.reshape([mesh.size(names.index(axis)) if axis in names else 1 for axis in AXES])
