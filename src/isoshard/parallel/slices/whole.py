"""Calls on slices that need the other ranks' values."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from isoshard.parallel import collectives
from isoshard.parallel.slices import by_hand, ops
from isoshard.parallel.slices.call import Call
from isoshard.parallel.slices.mark import LOCAL_REMEDY, Mark, gather, mark_of, meet
from isoshard.runtime import internals, marks, trees

_NORMS = (internals.NORMS_CALL, "linalg_vector_norm", "norm")


def on_whole(call: Call) -> Any:
    """Make the call on gathered tensors, and keep this rank's part of what it writes."""
    mark, name = call.mark, call.name
    if ops.caller().startswith("torch.optim."):
        raise mark.error(
            "this optimizer is not elementwise, so it needs the whole tensor",
            "Use isoshard.ShardedOptimizer(params, optimizer_class, ...).",
        )
    if mark.role == "logits" and call.op is ops.Op.PRODUCT:
        raise mark.error(
            "a product with it could mean split logits or whole ones",
            "Call its layer, or give that the style 'colwise_gather_output'.",
        )
    meet(mark, name)
    if not ops.written(call.func, call.args, call.kwargs):
        by_hand.note_whole(mark, name)
    if (order := _norm_order(call)) is not None:
        return _whole_norms(call, order)
    wholes: dict[int, Tensor] = {}
    for tensor in (*call.slices, *call.others):
        if id(tensor) not in wholes and (own := mark_of(tensor)):
            wholes[id(tensor)] = gather(tensor, own, partial=call.where is not None)
        elif id(tensor) not in wholes and isinstance(tensor, DTensor):
            wholes[id(tensor)] = tensor.full_tensor()
    args, kwargs = trees.map_tensors(lambda t: wholes.get(id(t), t), (call.args, call.kwargs))
    try:
        result = call.func(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError) as error:
        raise mark.error(
            f"`{name}` failed on the whole tensor, of shape {list(wholes[id(call.tensor)].shape)}",
            f"{LOCAL_REMEDY} The error was: {error}",
        ) from error
    if call.op is ops.Op.EXPORT:
        return _frozen(result)
    targets = {}
    for target in ops.written(call.func, call.args, call.kwargs):
        if (values := wholes.get(id(target))) is not None:
            _write(call, target, values)
            targets[id(values)] = target
    return trees.map_tensors(
        lambda t: targets[id(t)] if id(t) in targets else _returned(call, t, wholes), result
    )


def unscale(call: Call) -> None:
    """GradScaler's check: an overflow in one rank's slice must skip the step on all."""
    call.locally()
    found = marks.local(call.args[1])
    for mark in {each.split.ranks: each for each in call.marks}.values():
        meet(mark, "GradScaler.unscale_")
        found.copy_(collectives.stack(found, mark.group).amax(0))


def cut_like(whole: Tensor, like: Tensor) -> Tensor:
    """The part of `whole` that `like` holds, as a DTensor if that is one."""
    mine = whole if (mark := mark_of(like)) is None else mark.split_of(like).cut(whole)
    if isinstance(like, DTensor):  # from the first data-parallel rank, so that replicas agree
        return distribute_tensor(mine.detach(), like.device_mesh, like.placements)
    return mine


def _write(call: Call, target: Tensor, values: Tensor) -> None:
    mark = mark_of(target)
    if values.shape != (mark.whole_shape(target) if mark else target.shape):
        raise call.mark.error(
            f"`{call.name}` would change its shape", "Do that before isoshard.tensor_parallel."
        )
    # torch.nn.init passes `tensor=`, and may write to a parameter.
    with torch.set_grad_enabled(torch.is_grad_enabled() and "tensor" not in call.kwargs):
        call.run(Tensor.copy_, (target, cut_like(values, target)), {})


def _returned(call: Call, result: Tensor, wholes: dict[int, Tensor]) -> Tensor:
    is_view = any(_shares_memory(result, whole) for whole in wholes.values())
    if not isinstance(sharded := call.tensor, DTensor):
        return _ReadOnly.of(result, call.mark) if is_view else result
    if is_view:
        raise call.mark.error(
            f"`{call.name}` can't give a view of it after `shard`",
            "Use isoshard.full_state_dict(model), or edit it in `model.apply(fn)`.",
        )
    # Results for the model's other parameters are DTensors too, and the two don't mix.
    return DTensor.from_local(result, sharded.device_mesh, run_check=False)


def _norm_order(call: Call) -> float | None:
    """The p of a plain p-norm outside autograd, for which one number a rank is enough."""
    differentiable = torch.is_grad_enabled() and any(t.requires_grad for t in call.slices)
    exact = all(mark.dim is not None for mark in call.marks)
    if call.name not in _NORMS or call.dims() or differentiable or not exact:
        return None
    order = (*call.args, call.kwargs.get("ord", call.kwargs.get("p", 2)))[1]
    order = 2 if order in ("fro", None) else order
    simple = isinstance(order, int | float) and order > 0 and call.kwargs.get("out") is None
    return order if simple else None


def _whole_norms(call: Call, order: float) -> Any:
    """A norm that is still partial over data-parallel ranks stays so: norms of norms commute."""
    result = call.locally()
    by_group = defaultdict(list)
    for tensor, norm in zip(trees.tensors(call.args[0]), trees.tensors(result), strict=True):
        if mark := mark_of(tensor):
            by_group[mark.group].append(marks.local(norm))
    for group, norms in by_group.items():
        table = collectives.stack(torch.stack([norm.reshape(()) for norm in norms]), group)
        for norm, whole in zip(norms, torch.linalg.vector_norm(table, order, dim=0), strict=True):
            norm.copy_(whole)
    return result


class _ReadOnly(Tensor):
    """A view of a gathered copy. A write to it would be lost."""

    _mark: Mark

    @staticmethod
    def of(view: Tensor, mark: Mark) -> Tensor:
        result = view.as_subclass(_ReadOnly)
        result._mark = mark
        return result

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for target in ops.written(func, args, kwargs or {}):
            if isinstance(target, _ReadOnly) and ops.op_of(func) is not ops.Op.LOCAL:
                raise target._mark.error(
                    f"`{ops.name_of(func)}` on a view of it would edit only a gathered copy",
                    "Assign by index, as in `weight[i] = 0`, or edit it before "
                    "isoshard.tensor_parallel.",
                )
        views = [t for t in trees.tensors((args, kwargs)) if isinstance(t, _ReadOnly)]
        args, kwargs = trees.map_tensors(_writable, (args, kwargs or {}))

        def protect(result: Tensor) -> Tensor:
            with internals.without_overrides():
                base = next((view for view in views if _shares_memory(result, view)), None)
            return result if base is None else _ReadOnly.of(result, base._mark)

        return _frozen(trees.map_tensors(protect, func(*args, **kwargs)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _writable(self).detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def _frozen(result: Any) -> Any:
    """A write to an array over a gathered copy would be lost."""
    if isinstance(result, np.ndarray):
        result.flags.writeable = False
    return result


def _writable(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, _ReadOnly) else tensor


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    dense = first.layout is torch.strided and not isinstance(first, DTensor)
    return dense and first.untyped_storage() is second.untyped_storage()
