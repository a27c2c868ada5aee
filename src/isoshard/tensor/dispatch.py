"""The class of sharded tensors, and the route that each torch call on one takes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from isoshard.runtime import backports, internals, marks, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.tensor import (
    aliases,
    elementwise,
    gathering,
    history,
    operators,
    reductions,
    rows,
    saving,
    slices,
)
from isoshard.tensor.rows import is_alike, local_of, spec_of
from isoshard.tensor.uses import UNFIT, Func, Operation, Use, operation_of


class ShardedTensor(DTensor):
    # No `__slots__`: torch's checkpoint stager would miss those of DTensor.
    _isoshard_weight: Any = None  # see `aliases`
    _isoshard_counted = False
    _isoshard_copy: Any = None
    is_sparse = False  # optimizers ask every gradient, and this is quicker than dispatch

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it knows DTensor's dispatch, and not ours
            if _has_slices(args, kwargs):
                return untraced(func, *args, **kwargs or {})
            with internals.without_overrides():
                return func(*args, **kwargs or {})
        op = operation_of(func)
        use = op.use
        with internals.without_overrides():
            if use is Use.METADATA:
                return func(*args, **kwargs) if kwargs else func(*args)
            if backports.is_compiling():
                internals.break_graph(func, required=_edits_a_copy(func, args))
                if use is Use.DETACH:  # through `__torch_dispatch__`, which keeps the class
                    with backports.subclass_dispatch():
                        return func(*args)
            if op.in_place and args and reductions.clipping.reduced:
                reductions.clipping.note_write(op, args[0])
            if use is Use.ELEMENTWISE and not torch.is_grad_enabled():
                result = elementwise.as_in_a_step(op, func, args, kwargs or {})
                if result is not UNFIT:
                    return adopt(result)
            if use is Use.GRADIENT:
                return _gradient(op, func, args, {})
            if use is not Use.DIFFERENTIATE:
                return dispatch(func, args, kwargs or {})
            given, kwargs = _for_autograd(func, args, kwargs or {})
        # Autograd runs the user's code, which must not find overrides turned off.
        result = func(*given, **kwargs)
        return history.wrap_gradients(result, args[1]) if func is torch.autograd.grad else result

    @classmethod
    @internals.never_compiled_alone
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not _has_slices(args, kwargs):
            return operators.run(ShardedTensor, op, args, kwargs or {})
        if backports.is_compiling():
            internals.break_graph(op)
        with internals.without_overrides(), torch.no_grad():
            if op is torch.ops.aten.detach_.default:
                return args[0]
            if (known := operation_of(op)).use is Use.METADATA:  # its route would come back here
                return gathering.on_whole(known, op, args, kwargs or {})
            return dispatch(op, args, kwargs or {})

    @classmethod
    def __tensor_unflatten__(cls, *args: Any) -> Any:
        """The compiler's fake tensors must have the class of the real ones."""
        tensor = DTensor.__tensor_unflatten__(*args)
        tensor.__class__ = cls
        return rows.label_result(tensor)

    def full_tensor(self, **options: Any) -> Tensor:
        self._refresh("full_tensor")
        with internals.without_overrides():
            if not rows.is_slice(self):
                return rows.full(self, **options)
            rows.meet(spec_of(self), "full_tensor")
            return rows.gather(self)

    def own_slice(self) -> Tensor:
        """What the layer that owns this slice computes with."""
        history.refuse_ddp(self)
        return local_of(self)

    def to_local(self, **options: Any) -> Tensor:
        if not rows.is_slice(self):
            return super().to_local(**options)
        history.refuse_ddp(self)
        with internals.without_overrides():
            return rows.unwrap(self)

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> Any:
        if not rows.is_slice(self):
            return super().redistribute(device_mesh, placements, **options)
        whole = rows.replicated(self.full_tensor(), spec_of(self))
        return whole.redistribute(device_mesh, placements, **options)

    def data_ptr(self) -> int:
        if rows.is_slice(self) and internals.in_custom_function():  # a DTensor's is null
            raise RuntimeError(
                f"`data_ptr` was asked of {rows.describe(spec_of(self))}, which has no memory. "
                "Call its layer, or give the kernel its `full_tensor()` or its `to_local()`."
            )
        return super().data_ptr()

    # How `torch.distributed.checkpoint` learns where the values belong.
    def __create_write_items__(self, fqn: str, object: Any) -> Any:
        if not rows.is_slice(self):
            return super().__create_write_items__(fqn, object)
        return saving.write_items(fqn, self)

    def __create_chunk_list__(self) -> Any:
        return saving.chunk_list(self) if rows.is_slice(self) else super().__create_chunk_list__()

    def __get_tensor_shard__(self, index: Any) -> Any:
        if not rows.is_slice(self):
            return super().__get_tensor_shard__(index)
        return saving.chunks(self)[index.offset]

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec) if self.ndim else format(self.item(), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        result = self.detach().clone().requires_grad_(self.requires_grad)
        if getattr(self, internals.IS_PARAMETER, False):
            result = torch.nn.Parameter(result, self.requires_grad)
            vars(result).update(vars(self))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._refresh("pickle")
        return saving.pickled(self).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def _refresh(self, call: str) -> None:
        if (whole := aliases.copy_of(self)) is not None:
            with internals.without_overrides():
                whole.refresh(call)


def _has_slices(args: Any, kwargs: Any) -> bool:
    for tensor in trees.tensors((args, kwargs)):
        if isinstance(tensor, DTensor) and type(spec_of(tensor).placements[-1]) is marks.Sliced:
            return True
    return False


def _tracks_locally(tensor: Any) -> bool:
    """See Note [Slices are differentiated locally]."""
    return type(tensor) is ShardedTensor and rows.is_slice(tensor)


def _edits_a_copy(func: Func, args: Any) -> bool:
    """A graph uses DTensor's operators. Their view of some rows is a copy, which loses writes."""
    op, target = operation_of(func), args[0] if args else None
    if not (op.in_place and isinstance(target, DTensor)):
        return False
    base = internals.view_base(target)
    is_cut = isinstance(base, DTensor) and not spec_of(base).is_replicated()
    return op.name == "__setitem__" or (is_cut and spec_of(target).is_replicated())


def _refuse_as_data(target: Tensor, value: Tensor) -> None:
    """An ordinary tensor would be left with no memory, and its next use would end the process."""
    if isinstance(value, ShardedTensor) and not isinstance(target, DTensor):
        raise RuntimeError(
            f"The `.data` of an ordinary tensor can't be {rows.describe(spec_of(value))}. Use "
            "`x.data.copy_(value)`, or assign `value.full_tensor()`."
        )


@functools.cache
def install() -> object:
    """Tell torch of the class, before the first tensor is made. The cache keeps the hook alive."""
    internals.allow_foreach(ShardedTensor)
    backports.install_subclass_dispatch(ShardedTensor)
    return internals.before_set_data(_refuse_as_data)


def dispatch(func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call that has sharded tensors among its arguments. Overrides must be turned off."""
    op = operation_of(func)
    # In a pass the model's layers come first. Elsewhere they only see what would be gathered.
    in_pass = slices.running.where is not None or internals.graph_task() != -1
    result = _by_layer(op, func, args, kwargs) if in_pass else UNFIT
    if result is UNFIT and (route := _ROUTES.get(op.use)):
        result = route(op, func, args, kwargs)
    if result is UNFIT and not in_pass:
        result = _by_layer(op, func, args, kwargs)
    if result is UNFIT:
        result = gathering.on_whole(op, func, args, kwargs)
    if isinstance(result, Tensor):
        return adopt(result)
    if isinstance(result, list | tuple) and not (args and result is args[0]):
        for each in result:
            adopt(each)
    return result


@never_compiled
def untraced(func: Func, /, *args: Any, **kwargs: Any) -> Any:
    """A break in the compiler's graph, for a call whose meaning depends on the engine's state."""
    return func(*args, **kwargs)


def adopt(value: Any) -> Any:
    """Give our class to a DTensor that this package has made."""
    if type(value) is DTensor and rows.is_ours(value):
        value.__class__ = ShardedTensor
    return value


def shard_like(value: Tensor, like: DTensor, call: str) -> Tensor:
    """`value`, which has the shape of `like`, placed as that is. Overrides must be turned off."""
    spec, local = spec_of(like), local_of(like)
    if isinstance(value, DTensor) and is_alike(spec_of(value), spec) and not aliases.copy_of(value):
        ours = isinstance(value, ShardedTensor)
        return value if ours else adopt(rows.from_rows(local_of(value), spec))
    result = rows.from_rows(torch.empty_like(local, dtype=value.dtype), spec)
    with torch.no_grad():
        source = value.to_dense() if value.layout is not torch.strided else value
        if not isinstance(source, DTensor):
            rows.require_equal([source], spec, call)
            local_of(result).copy_(rows.own_rows(source, spec))
            return adopt(result)
        return dispatch(Tensor.copy_, (result, source), {})


def _by_layer(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    for tensor in trees.tensors((args, kwargs)):
        if rows.is_unsharded_slice(tensor):
            return spec_of(tensor).placements[-1].user(op, func, args, kwargs)
    return UNFIT


def _lists(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """If the lists don't fit, take their entries one by one, and so gather as few as possible."""
    route = reductions.norms if op.use is Use.NORMS else elementwise.on_lists
    result = route(op, func, args, kwargs)
    if result is not UNFIT or not args or len(args[0]) == 1:
        return result
    if any(isinstance(each, Tensor) and each.numel() > 1 for each in args):  # one scalar an entry
        return UNFIT
    # Ordinary tensors, such as the weights that tensor parallelism leaves whole, go together.
    ours = [at for at, each in enumerate(args[0]) if isinstance(each, DTensor)]
    ordinary = [at for at, each in enumerate(args[0]) if not isinstance(each, DTensor)]
    batches = [ours, ordinary] if ours and ordinary else [[at] for at in range(len(args[0]))]
    results: dict[int, Tensor] = {}
    for batch in batches:
        some = [[x[at] for at in batch] if isinstance(x, list | tuple) and x else x for x in args]
        results.update(zip(batch, dispatch(func, some, kwargs) or (), strict=False))
    return args[0] if op.in_place else tuple(results[at] for at in sorted(results))


def _reduction(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.name in ("max", "min") and len(args) == 2 and isinstance(args[1], Tensor):
        return elementwise.on_rows(op, func, args, kwargs)
    return reductions.reduce(op, func, args, kwargs)


def _cast(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """`x.to(like)` reads no value of `like`."""
    to_device = len(args) == 2 and not kwargs and isinstance(args[1], torch.device)
    if to_device and args[1] == args[0].device:  # stock clipping asks this of every norm
        return args[0]
    rest, kwargs = trees.map_tensors(_scalar_like, (args[1:], kwargs))
    if not isinstance(args[0], DTensor):
        return func(args[0], *rest, **kwargs)
    result = elementwise.on_rows(op, func, (args[0], *rest), kwargs)
    if result is UNFIT:
        return gathering.on_whole(op, func, (args[0], *rest), kwargs)
    return result


def _new(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    """Only a constant of the same shape is sharded, as optimizers expect of their state."""
    if any(isinstance(each, DTensor) for each in trees.tensors((args[1:], kwargs))):
        return UNFIT
    spec, whole = spec_of(args[0]), func(local_of(args[0]), *args[1:], **kwargs)
    constant = op.name not in ("new", "new_tensor", "new_empty_strided") and not whole.requires_grad
    if constant and whole.shape == spec.shape:
        return rows.cut_like(whole, spec) if rows.is_cut(spec) else rows.result(whole, spec)
    return whole


def _detach(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor = args[0] if args else kwargs["input"]
    if aliases.copy_of(tensor):
        return UNFIT
    with internals.unobserved():
        return aliases.detached(tensor)


def _history(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    if not (args and _tracks_locally(args[0])):
        return func(*args, **kwargs)
    result = func(local := local_of(args[0]), *args[1:], **kwargs)
    if op.use is Use.FREEZE or op.in_place:
        rows.follow_local(args[0])
    return args[0] if result is local else result


def _hook(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    if not _tracks_locally(args[0]):
        return func(*args, **kwargs)
    return history.register(func, args[0], (*args, *kwargs.values())[1], shard_like)


def _gradient(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, gradient = args[0], args[-1] if len(args) > 1 else None
    if op.name == "grad.__get__":
        if _tracks_locally(tensor):
            return history.gradient_of(tensor)
        if type(tensor.grad) is DTensor:  # autograd's, for a leaf of the user's
            tensor.grad = shard_like(tensor.grad, tensor, "grad")
        return tensor.grad
    if (
        isinstance(tensor, DTensor)
        and isinstance(gradient, Tensor)
        and gradient.shape == tensor.shape
    ):
        gradient = shard_like(gradient, tensor, ".grad = ...")
    if _tracks_locally(tensor):
        history.set_gradient(tensor, gradient)
    else:
        tensor.grad = gradient
    return None


def _set_data(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, value = args
    if not isinstance(tensor, DTensor):
        return func(tensor, _whole(value).detach())
    if value.shape != tensor.shape or aliases.copy_of(tensor):
        raise RuntimeError(
            f"The `.data` of {rows.describe(spec_of(tensor))} can't take another shape, or be set "
            "through a view. Assign the new tensor itself."
        )
    ours: Any = shard_like(value, tensor, ".data = ...")
    internals.set_data(tensor, ours)
    local = local_of(ours).detach()
    # Autograd holds the local tensor of a slice, and of its gradient.
    if rows.is_unsharded_slice(tensor) or local_of(tensor).requires_grad:
        internals.set_data(local_of(tensor), local)
        local = local_of(tensor)
    internals.set_local(tensor, local, spec_of(ours))
    if (weight := aliases.weight_of(tensor)) is not None:
        weight.aliases.pop(id(tensor), None)
        del vars(tensor)[aliases.WEIGHT]
    aliases.follow(tensor, ours)
    return None


def _collective(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor = next(t for t in trees.tensors((args, kwargs)) if isinstance(t, ShardedTensor))
    raise RuntimeError(
        f"`{op.name}` was given {rows.describe(spec_of(tensor))}, or a result computed from one. "
        "That already stands for all ranks' values, so remove the call; or pass `.to_local()`."
    )


_ROUTES: dict[Use, Callable[[Operation, Func, Any, dict[str, Any]], Any]] = {
    Use.METADATA: lambda op, func, args, kwargs: func(*args, **kwargs),
    Use.HISTORY: _history,
    Use.FREEZE: _history,
    Use.HOOK: _hook,
    Use.GRADIENT: _gradient,
    Use.DETACH: _detach,
    Use.SET_DATA: _set_data,
    Use.CAST: _cast,
    Use.LIKE: elementwise.on_rows,
    Use.NEW: _new,
    Use.ELEMENTWISE: elementwise.on_rows,
    Use.FOREACH: _lists,
    Use.FUSED: _lists,
    Use.NORMS: _lists,
    Use.UNSCALE: reductions.unscale,
    Use.REDUCTION: _reduction,
    Use.RESHAPE: elementwise.reshape,
    Use.TRANSPOSE: elementwise.transpose,
    Use.JOIN: elementwise.join,
    Use.COLLECTIVE: _collective,
}


def _scalar_like(tensor: Tensor) -> Tensor:
    return torch.empty((), dtype=tensor.dtype, device=tensor.device)


def _whole(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, ShardedTensor):
        return tensor
    if rows.is_cut(spec := spec_of(tensor)) and not rows.is_slice(tensor):
        rows.meet(spec, "a use of the whole")
    return tensor.full_tensor()


def _for_autograd(func: Func, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of `backward` or `grad`, in forms that don't come back to this class."""

    def edge(tensor: Any) -> Any:
        if _tracks_locally(tensor):
            return local_of(tensor)
        return get_gradient_edge(tensor) if isinstance(tensor, ShardedTensor) else tensor

    kwargs = kwargs | {key: trees.map_tensors(edge, kwargs[key]) for key in {"inputs"} & {*kwargs}}
    if func is torch.autograd.grad:
        args = args[0], trees.map_tensors(edge, args[1]), *args[2:]
    with torch.enable_grad():
        return trees.map_tensors(_whole, (args, kwargs))
