"""The classes of slices, and what each kind of torch call does when it is given one.

Elementwise calls run on each rank's slice. Any other call gets the gathered tensor, and what it
writes is cut again. There are three exceptions:

- A reshaped slice stays local, since code that flattens it goes by its local `numel()`.
- In a region, activations are split as the weights are, so the weights stay slices.
- Slices that the user cut by hand stay local, except in torch's own tools.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor

from isoshard.parallel.slices import by_hand, ops, whole
from isoshard.parallel.slices.call import Call, Run, run_plainly
from isoshard.parallel.slices.direct import use_in_region
from isoshard.parallel.slices.mark import LOCAL_REMEDY, Mark, Scope, mark_of, running, scope
from isoshard.parallel.slices.ops import Op
from isoshard.parallel.slices.saving import Checkpointable, saved_form
from isoshard.runtime import internals, marks, trees
from isoshard.runtime.compiling import never_compiled

T = TypeVar("T")

# torch's code that takes what it is given for whole tensors, slices cut by hand included.
_NEED_WHOLE = ("torch.nn.utils.clip_grad", "torch.optim.")
_LOCAL, _ELEMENTWISE, _GRADIENT = Op.LOCAL, Op.ELEMENTWISE, Op.GRADIENT  # faster to look up


class Slice(Checkpointable, Tensor):
    """This rank's part of a tensor-parallel weight, or of a tensor that is cut in the same way."""

    marks_gradient = True

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():  # a traced graph would lose the marks and the collectives
            return _uncompiled(cls, func, types, args, kwargs)
        if len(types) > 1 and any(map(_is_other_dtensor, types)):
            return NotImplemented  # the engine's classes call `dispatch` themselves
        op, kwargs = ops.op_of(func), kwargs or {}
        with internals.without_overrides():
            # An optimizer makes twenty calls of these three kinds for each parameter.
            if op is _LOCAL:
                return func(*args, **kwargs)
            if op is _ELEMENTWISE and (mark := _common_mark(args, kwargs)):
                result = func(*args, **kwargs)
                return result if result is args[0] else set_mark(result, mark)
            if op is _GRADIENT:
                gradient = func(*args)
                return mark_gradient(gradient, args[0]) if cls.marks_gradient else gradient
            return dispatch(func, args, kwargs)

    def unmark(self) -> None:
        """It is about to hold other ranks' values. A parameter stays a slice."""
        if type(self) is Slice:
            delattr(self, marks.SLICE)
            self.__class__ = Tensor  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        result = copy.deepcopy(_unmarked(self), memo)
        vars(result).update(vars(self))
        return mark_like(result, self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return saved_form(_unmarked(self), mark_of(self)).__reduce_ex__(protocol)


class SliceParameter(Slice, nn.Parameter):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restore, (_unmarked(self).detach(), self.requires_grad, vars(self))


_CLASSES: dict[type, Any] = {}


def register_class(kind: type[Tensor], marked: type[Slice]) -> None:
    """Tensors of the class `kind` take the class `marked` when they are marked."""
    _CLASSES[kind] = marked
    internals.allow_foreach(marked)


register_class(Tensor, Slice)
register_class(nn.Parameter, SliceParameter)


def set_mark(tensor: T, mark: Mark) -> T:
    """Mark a tensor in place. One of another subclass keeps it, and must call `dispatch` itself."""
    if isinstance(tensor, Tensor):
        setattr(tensor, marks.SLICE, mark)
        if (kind := _CLASSES.get(type(tensor))) is not None:
            tensor.__class__ = kind
    return tensor


def mark_like(tensor: T, source: Tensor) -> T:
    mark = mark_of(source)
    return tensor if mark is None else set_mark(tensor, mark)


def mark_gradient(gradient: Tensor | None, param: Tensor) -> Tensor | None:
    if gradient is None or (mark := mark_of(param)) is None or isinstance(gradient, Slice):
        return gradient
    return set_mark(gradient, mark) if gradient.layout is torch.strided else gradient


def unwrap(weight: Any) -> Any:
    """A slice as an ordinary tensor, inside autograd, for the layer that owns it."""
    if isinstance(weight, DTensor) and mark_of(weight):  # any use makes the engine gather it
        with scope("layer"):
            return weight.view_as(weight)
    return weight.as_subclass(Tensor) if isinstance(weight, Slice) else weight


def with_overrides(func: Callable[..., Any]) -> Callable[..., Any]:
    """`func`, seen by slices even if it is called from another class's `__torch_function__`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with internals.with_overrides():
            return func(*args, **kwargs)

    return call


def dispatch(
    func: Callable[..., Any], args: Any, kwargs: dict[str, Any], run: Run = run_plainly
) -> Any:
    """Make a call that has slices among its arguments. Overrides must be turned off."""
    op = ops.op_of(func)
    if op is Op.SET_DATA:
        return run(func, (args[0], _fitted(args[1], args[0])), kwargs)
    if op is Op.FOREACH:
        return _foreach(run(func, args, kwargs), args)
    if op is Op.LOCAL or running.where == "layer":
        return run(func, args, kwargs)
    if op is Op.ELEMENTWISE and (mark := _common_mark(args, kwargs)):
        result = run(func, args, kwargs)
        return result if result is args[0] else set_mark(result, mark)
    if not any(map(mark_of, trees.tensors((args, kwargs)))):  # a compiler's fakes have no marks
        return run(func, args, kwargs)
    call = Call(func, args, kwargs, run)
    if handler := _ANYWHERE.get(op):
        return handler(call)
    mark, elementwise = call.mark, call.is_elementwise()
    if mark.role == "manual" and not elementwise and not ops.caller().startswith(_NEED_WHOLE):
        return call.locally()
    call.locate()
    if (region := call.region) is not None:
        return _in_region(call, region)
    if mark.role == "column" and op is not Op.REDUCTION and not elementwise and _in_backward():
        return call.locally()  # the backward of an autograd Function that a region called
    if elementwise:
        return _elementwise(call)
    if any(each.dim is None for each in call.marks):
        return _on_reshaped(call)
    if op is Op.RESHAPE:
        return _reshape(call)
    if op is Op.TRANSPOSE and call.tensor.ndim == 2:
        return set_mark(call.locally(), mark.transposed())
    if op is Op.COMPARE and any(other.shape == call.tensor.shape for other in call.others):
        return call.locally()  # the caller has cut the other tensor
    if op is Op.JOIN and by_hand.are_peers_slices(call.others, mark):
        return call.locally()
    return whole.on_whole(call)


@never_compiled
def _uncompiled(kind: type[Slice], *call: Any) -> Any:
    return kind.__torch_function__(*call)


def _common_mark(args: Any, kwargs: dict[str, Any]) -> Mark | None:
    """The mark of the first argument, if all other tensors have it too or are scalars."""
    mark = getattr(args[0], marks.SLICE, None) if args else None
    for other in (*args, *kwargs.values()) if kwargs else args:
        if getattr(other, marks.SLICE, None) is not mark and getattr(other, "ndim", None):
            return None
    return None if mark is None or mark.indexed else mark


def _in_region(call: Call, region: Scope) -> Any:
    tensor, mark = call.tensor, call.mark
    if call.op is Op.REDUCTION and not call.is_elementwise() and not call.others:
        along_cut = not call.dims() or mark.dim in call.dims()
        return whole.on_whole(call) if along_cut else call.locally()
    if call.op is Op.TRANSPOSE and tensor.ndim == 2:
        return set_mark(call.locally(), mark.transposed())
    if call.is_elementwise() and (mark.role == "row" or not call.others):
        result = call.locally()  # still a weight: cast, scaled or masked
        return set_mark(result, mark) if getattr(result, "shape", 0) == tensor.shape else result
    return use_in_region(call, region)


def _elementwise(call: Call) -> Any:
    tensor, mark = call.tensor, call.mark
    if all(each.indexed for each in call.marks) and any(
        map(mark_of, ops.written(call.func, call.args, call.kwargs))
    ):
        raise mark.error(
            f"`{call.name}` on part of a reshaped slice of it would edit that part of every slice",
            f"Assign by index, as in `weight[i, j] = 0`. {LOCAL_REMEDY}",
        )
    if mark.role != "manual" and (
        call.has_whole_operand() or not all(map(mark.is_like, call.marks))
    ):
        reshaped = any(each.dim is None for each in call.marks)
        return _on_reshaped(call) if reshaped else whole.on_whole(call)
    result = call.locally()
    if result is tensor or not isinstance(result, Tensor):
        return result
    if isinstance(result, nn.Parameter) or result.layout is not torch.strided:
        return result  # a parameter that a slice was copied into stays what it was
    if result.shape == tensor.shape:
        return set_mark(result, mark)
    if mark.role == "manual":
        return result
    return _reshaped(result, call) if mark.dim is None else set_mark(result, mark)


def _foreach(results: Any, args: Any) -> Any:
    """Mark what the call returns, or the ordinary tensors that it writes slices into."""
    in_place = results is None or results is args[0]
    for index, target in enumerate(args[0] if in_place else results):
        if in_place and type(target) is not Tensor:
            continue
        for tensors in args:
            if isinstance(tensors, list | tuple) and index < len(tensors):
                mark_like(target, tensors[index])
    return results


def _template(call: Call) -> Any:
    """A tensor that is given a slice's shape is cut as that slice is."""
    mark = call.marks[-1]
    if mark.role == "manual" or (running.where is not None and not mark_of(call.args[0])):
        return call.locally()
    return (
        _reshape(call) if call.others and mark_of(call.args[0]) else set_mark(call.locally(), mark)
    )


def _reshape(call: Call) -> Any:
    try:
        return _reshaped(call.locally(), call)
    except RuntimeError:  # the sizes are those of the whole tensor
        return whole.on_whole(call)


def _reshaped(result: Tensor, call: Call) -> Tensor:
    tensor, mark = call.tensor, call.mark
    if result is tensor or result.shape == tensor.shape:
        return set_mark(result, mark)
    runs = mark.runs_of(tensor) if result.numel() == tensor.numel() else None
    return set_mark(result, mark.but(dim=None, runs=runs))


def _on_reshaped(call: Call) -> Any:
    """The place of each element in the whole is unknown, so only their multiset can be used."""
    mark = next(each for each in call.marks if each.dim is None)
    if call.op is Op.RESHAPE:
        return _reshaped(call.locally(), call)
    if call.op is Op.JOIN and not any(call.args[1:]) and not call.kwargs.get("dim"):
        runs = [m.runs_of(t) if (m := mark_of(t)) else ((t.numel(), False),) for t in call.args[0]]
        known = None if None in runs else tuple(run for each in runs for run in each or ())
        return set_mark(call.locally(), mark.but(runs=known))
    if call.op is Op.COMPARE and call.others:
        return call.locally()
    if call.op in (Op.INDEX, Op.JOIN, Op.ELEMENTWISE):
        unknown = mark.but(runs=None, indexed=mark.indexed or call.op is Op.INDEX)
        return trees.map_tensors(
            lambda t: t if mark_of(t) else set_mark(t, unknown), call.locally()
        )
    if (
        call.op in (Op.REDUCTION, Op.COMPARE)
        and not call.dims()
        and all(each.runs and each.runs == mark.runs for each in call.marks)
    ):
        return whole.on_whole(call)
    raise mark.error(
        f"`{call.name}` on a reshaped slice of it would see only this rank's values",
        f"Apply it before reshaping, or to isoshard.full_state_dict(model). {LOCAL_REMEDY}",
    )


def _size(call: Call) -> Any:
    """This rank's, except for the tools that go on to work with the whole tensor."""
    caller, mark = ops.caller(), call.mark
    _check_initializer(mark)
    if call.name != "size":
        by_hand.note_reading(mark, "count")
    initializing = caller == "torch.nn.init" and mark.role != "manual"
    if not initializing and caller != "torch.distributed.checkpoint.default_planner":
        return call.locally()
    like = torch.empty(mark.whole_shape(call.tensor), device="meta")
    return call.func(like, *call.args[1:], **call.kwargs)


def _check_initializer(mark: Mark) -> None:
    """Two of torch's initializers read `.shape`, which is too common a call to check."""
    if mark.role == "manual" or len(mark.split.ranks) == 1 or ops.caller() != "torch.nn.init":
        return
    if (name := ops.calling_frame().f_code.co_name) in ("orthogonal_", "sparse_"):
        raise mark.error(
            f"`nn.init.{name}` would go by this rank's shape",
            "Initialize it before isoshard.tensor_parallel.",
        )


def _pointer(call: Call) -> Any:
    """A kernel, such as Triton's, is about to multiply by a row weight without summing."""
    call.where = running.where
    if call.mark.role == "row" and (region := call.region) and internals.in_custom_function():
        return use_in_region(call, region)
    return call.locally()


def _new(call: Call) -> Any:
    """`x.new_tensor(slice)` and `slice.new_zeros(slice.shape)` are cut as that slice is."""
    result, mark = call.locally(), call.mark
    if ops.caller().startswith("torch.distributed.checkpoint"):  # it is making a copy
        return set_mark(result, mark)
    if mark.role == "manual" or running.where is not None or _in_backward():
        return result
    given = (*call.args, *call.kwargs.values(), None)[1]
    # A tuple with these sizes may be the shape of something else, such as a batch.
    if isinstance(given, torch.Size) and given == call.tensor.shape:
        return set_mark(result, mark)
    return mark_like(result, given) if isinstance(given, Tensor) else result


def _random(call: Call) -> Any:
    """Draw in the whole shape. With equal generators, ranks would otherwise repeat each other."""
    tensor, mark = call.tensor, call.mark
    _check_initializer(mark)
    if mark.dim is None:
        return _on_reshaped(call)
    if len(call.slices) > 1 or tensor is not (call.args or [call.kwargs.get("tensor")])[0]:
        return whole.on_whole(call)
    like = torch.empty(mark.whole_shape(tensor), dtype=tensor.dtype, device=tensor.device)
    args, kwargs = trees.map_tensors(lambda t: like if t is tensor else t, (call.args, call.kwargs))
    mine = whole.cut_like(call.func(*args, **kwargs), tensor)
    if not call.name.endswith("_"):
        return set_mark(mine, mark)
    # The functions of torch.nn.init may write to a parameter, and methods may not.
    with torch.set_grad_enabled(torch.is_grad_enabled() and "tensor" not in call.kwargs):
        call.run(Tensor.copy_, (tensor, mine), {})
    return tensor


def _fitted(value: Tensor, target: Tensor) -> Tensor:
    """What `target.data = value` assigns: this rank's part, if `value` is whole."""
    mark = mark_of(target)
    is_whole = mark and value.shape != target.shape and value.shape == mark.whole_shape(target)
    return whole.cut_like(value, target) if is_whole else value


def _hook(call: Call) -> Any:
    hook, mark = (*call.args, *call.kwargs.values())[1], call.mark

    def on_slice(gradient: Tensor) -> Tensor | None:
        dense = gradient is not None and gradient.layout is torch.strided
        return unwrap(hook(set_mark(gradient.view_as(gradient), mark) if dense else gradient))

    return call.run(call.func, (call.args[0], on_slice), {})


def _differentiate(call: Call) -> Any:
    """Name slices by their edges in the graph, so that backward can run with overrides on."""
    outputs, *rest = call.args
    inputs, kwargs = rest[0] if call.name == "grad" else (), call.kwargs
    if fill := kwargs.get("materialize_grads"):  # torch refuses it with edges
        kwargs = kwargs | {"materialize_grads": False, "allow_unused": True}
    if kwargs.get("inputs") is not None:
        kwargs = kwargs | {"inputs": trees.map_tensors(_edge, kwargs["inputs"])}
    args = trees.map_tensors(unwrap, outputs), *trees.map_tensors(_edge, rest)
    results = with_overrides(call.func)(*args, **kwargs)
    if results is None:
        return None
    return tuple(
        mark_gradient(torch.zeros_like(tensor) if fill and result is None else result, tensor)
        for result, tensor in zip(results, inputs, strict=True)
    )


_ANYWHERE: dict[Op, Callable[[Call], Any]] = {
    Op.GRADIENT: lambda call: mark_gradient(call.locally(), call.tensor),
    Op.POINTER: _pointer,
    Op.SIZE: _size,
    Op.NEW: _new,
    Op.CAST: lambda call: mark_like(call.locally(), call.args[0]),
    Op.TEMPLATE: _template,
    Op.RANDOM: _random,
    Op.HOOK: _hook,
    Op.DIFFERENTIATE: _differentiate,
    Op.UNSCALE: whole.unscale,
}


def _in_backward() -> bool:
    return internals.graph_task() != -1 and not torch.is_grad_enabled()


def _edge(tensor: Tensor) -> Any:
    return get_gradient_edge(tensor) if isinstance(tensor, Slice) else tensor


def _unmarked(tensor: Tensor) -> Tensor:
    with internals.without_overrides():
        return tensor.detach().requires_grad_(tensor.requires_grad)


def _restore(values: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> nn.Parameter:
    param = nn.Parameter(values, requires_grad)
    vars(param).update(attributes)
    return mark_like(param, param)


@functools.cache
def _is_other_dtensor(kind: type) -> bool:
    return issubclass(kind, DTensor) and kind is not DTensor
