"""Sharded tensors that have been through pickle or `torch.save`.

The file holds a plain DTensor, whose reductions would give one rank's part. As in
`parallel/slices/loaded.py`, a property gives it a class of ours while it loads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.parallel import slices
from isoshard.runtime import internals, trees
from isoshard.sharding.tensors import rows
from isoshard.sharding.tensors.dispatch import SAVED, adopt
from isoshard.sharding.tensors.uses import Use, operation_of

_FIELDS = "_isoshard_loaded"
_ON_OWN_ROWS = (Use.DETACH, Use.CAST, Use.LIKE, Use.ELEMENTWISE)


class LoadedShard(DTensor):
    """It becomes a `ShardedTensor` once the rank that saved it has a model on the same mesh."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = operation_of(func), kwargs or {}
        with internals.without_overrides():
            if op.use in (Use.METADATA, Use.FREEZE, Use.GRADIENT):
                return func(*args, **kwargs)
            tensors = list(trees.tensors((args, kwargs)))
            live = list(filter(None, map(slices.mark_of, tensors)))
            strays = [t for t in tensors if type(t) is cls and not _revive(t, live)]
            if strays and op.use in _ON_OWN_ROWS and len(tensors) == 1:
                local = rows.local_of(strays[0])
                plain = trees.map_tensors(lambda _: local, (args, kwargs))
                return _like(func(*plain[0], **plain[1]), strays[0])
        if strays:
            name, rank, _ = vars(strays[0])[_FIELDS]
            raise RuntimeError(
                f"This DTensor holds rank {rank}'s rows of `{name or 'a sharded tensor'}`, so "
                f"`{op.name}` works only on that rank, after isoshard.shard on the same mesh. Use "
                "isoshard.save, or save isoshard.full_state_dict(model). For those rows alone, use "
                "`.to_local()`."
            )
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return rows.reduced(self, {SAVED: vars(self)[_FIELDS]})

    def __repr__(self) -> str:  # type: ignore[override]
        with internals.without_overrides():
            return super().__repr__()


def _like(local: Any, like: Tensor) -> Any:
    if local is rows.local_of(like) or not isinstance(local, Tensor):  # type: ignore[arg-type]
        return like if isinstance(local, Tensor) else local
    old = rows.spec_of(like)  # type: ignore[arg-type]
    spec = internals.new_spec(old.mesh, old.placements, old.shape, old.stride, local.dtype)
    result = internals.wrap_local(local, spec, LoadedShard)
    vars(result)[_FIELDS] = vars(like)[_FIELDS]
    return result


def _revive(tensor: Any, live: Sequence[Any] = ()) -> bool:
    name, rank, sliced = vars(tensor)[_FIELDS]
    old = rows.spec_of(tensor)
    saved = None if sliced is None else slices.Saved.decode(sliced)
    if not dist.is_initialized() or (found := rows.mesh_in_use(old.mesh)) is None:
        return False
    mark = next(filter(saved.fits, live), None) if saved else None
    if rank != dist.get_rank() and not (old.is_replicated() and (saved is None or mark)):
        return False
    spec = internals.new_spec(found[0], old.placements, *old.tensor_meta)
    internals.set_local(tensor, rows.local_of(tensor), rows.set_label(spec, name, found[1]))
    del vars(tensor)[_FIELDS]
    tensor.__class__ = DTensor
    adopt(tensor)
    if saved is not None:
        slices.set_mark(tensor, mark or saved.mark)
    return True


def _on_load(tensor: Tensor, fields: Any) -> None:
    vars(tensor)[_FIELDS] = fields
    whole = rows.spec_of(tensor).is_replicated() and fields[2] is None  # type: ignore[arg-type]
    if not _revive(tensor) and not whole:
        tensor.__class__ = LoadedShard


slices.GO_FIRST.add(LoadedShard)
setattr(DTensor, SAVED, property(fset=_on_load))
