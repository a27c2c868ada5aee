"""What the conversions check alike: their order, and that they all see one mesh."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from isoshard.layout import axes
from isoshard.layout.spec import Layout
from isoshard.runtime import internals, marks
from isoshard.runtime.device import current_job, init
from isoshard.runtime.mesh import mesh as new_mesh
from isoshard.transport import Group

STEPS = "tensor", "context", "expert", "pipeline"  # and then `shard`
_DONE = "_isoshard_done"
_ONE_MESH = (
    "Give the first call one isoshard.mesh(...) with all the axes, and the others none; or use "
    "isoshard.parallelize."
)


def record(model: nn.Module, step: str, peers: Iterable[int] = ()) -> None:
    """Note that `step` has changed the model, and with which ranks this one now computes."""
    vars(model)[_DONE] = {**vars(model).get(_DONE, {}), step: tuple(peers)}


def done(model: nn.Module) -> list[tuple[str, tuple[int, ...]]]:
    return [each for module in model.modules() for each in vars(module).get(_DONE, {}).items()]


def check(model: nn.Module, step: str, mesh: DeviceMesh | None) -> DeviceMesh | None:
    """Raise unless `step` may come next, on this mesh. Returns it, or else the model's."""
    call = f"{step}_parallel"
    if not isinstance(model, nn.Module):
        raise TypeError(f"{call} takes an nn.Module; got a {type(model).__name__}.")
    if any(marks.CLAIM in vars(module) for module in model.modules()):
        raise ValueError(f"This model is already sharded. Call {call} before shard.")
    if mesh is None:
        mesh = marks.remembered_mesh(model)
    elif not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must come from isoshard.mesh(...); got {type(mesh).__name__}.")
    elif mesh.get_coordinate() is None:
        raise ValueError(f"Rank {dist.get_rank()} is not in the mesh. Pass one that has it.")
    for earlier, peers in done(model):
        # Experts may be marked in several calls, with other sizes.
        if STEPS.index(earlier) >= STEPS.index(step) and (earlier, step) != ("expert", "expert"):
            raise ValueError(
                f"This model is already {earlier}-parallel. Call tensor_parallel, "
                "context_parallel, expert_parallel, pipeline_parallel and shard in that order, "
                "each at most once; or use isoshard.parallelize."
            )
        if peers[1:] and mesh is not None and peers != along(mesh, earlier):
            raise ValueError(
                f"This model is {earlier}-parallel over the ranks {list(peers)}, which are not on "
                f"the {earlier} axis of the mesh that {call} has. {_ONE_MESH}"
            )
    return mesh


def mesh_with(model: nn.Module, axis: str, given: DeviceMesh | None) -> DeviceMesh:
    """`check`, for a step that needs its axis. With no mesh at all, every rank is on that axis."""
    mesh = check(model, axis, given)
    defaults: dict[str, DeviceMesh] = current_job().once("default meshes", dict)
    if mesh is None:
        if axis not in defaults:
            defaults[axis] = new_mesh(shard=1, **{axis: -1})
        return defaults[axis]
    for other, default in defaults.items():
        if mesh is default and other != axis and mesh.size() > 1:
            raise ValueError(
                f"{other}_parallel had no mesh, so it took all the ranks and left none for "
                f"{axis}_parallel. {_ONE_MESH}"
            )
    names = mesh.mesh_dim_names or ()
    # `isoshard.mesh` leaves out a pipeline axis of one.
    is_whole = names == axes.NAMES[1:] or mesh.size() == 1
    if axis not in names and not (axis == "pipeline" and is_whole):
        raise ValueError(
            f"{axis}_parallel needs a mesh from isoshard.mesh({axis}=...); got {mesh!r}."
        )
    return mesh


def mesh_for(model: nn.Module, layout: Layout, given: DeviceMesh | None) -> DeviceMesh | None:
    """The mesh of `parallelize`. None leaves the choice to `shard`."""
    own = marks.remembered_mesh(model)
    if given is None and own is None:
        init()
        Group.world().require_equal(
            str(layout), f"Ranks passed different layouts, such as {layout}. Pass the same."
        )
    is_sized = layout.axes or layout.cuts_layers or layout.cuts_tokens
    if given is not None:
        is_idle = any(along(given, axis)[1:] for axis in ("tensor", "context", "pipeline"))
        if is_sized or (is_idle and own is None):
            raise ValueError(
                "parallelize takes a mesh only to shard and replicate. For any other layout, leave "
                "it out and give the sizes, as in tensor=2."
            )
    if not is_sized:
        return given
    sizes = layout.on(dist.get_world_size()).axes
    return current_job().once(("mesh", *sizes.items()), lambda: new_mesh(**sizes))


def check_batches(model: nn.Module, batch_ranks: Iterable[int]) -> None:
    """`batch_ranks` take different micro-batches on the mesh that `shard` has."""
    for step, peers in done(model):
        if len(set(peers).intersection(batch_ranks)) > 1:
            raise ValueError(
                f"The {step}-parallel ranks {list(peers)} share each batch, and this mesh would "
                f"give them different ones. Pass the mesh that {step}_parallel was given, or none."
            )


def along(mesh: DeviceMesh, axis: str) -> tuple[int, ...]:
    """The ranks that differ from this one only on `axis`."""
    if axis not in (names := mesh.mesh_dim_names or ()):
        return (dist.get_rank(),)
    with internals.real_tensors():
        dim = names.index(axis)
        rows = mesh.mesh.movedim(dim, -1).reshape(-1, mesh.size(dim)).tolist()
    return tuple(next((row for row in rows if dist.get_rank() in row), ()))
