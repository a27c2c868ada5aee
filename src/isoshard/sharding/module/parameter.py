"""The parameter that a module holds at rest, and what each use of it means.

Between passes it is a `ShardedTensor`. While its model runs, and inside `gathered`, a reference to
it stands for the whole weight.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from isoshard.parallel.weights import own_slice
from isoshard.runtime import backports, internals, marks, trees
from isoshard.runtime.errors import WeightWriteError
from isoshard.runtime.marks import MANAGED
from isoshard.sharding.core.bucket import Hold
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.module.managed import ManagedParam, managed_param, refuse_resize
from isoshard.tensor import (
    ShardedTensor,
    Use,
    aliases,
    dispatch,
    operation_of,
    rows,
    untraced,
)

Func = Callable[..., Any]

# What bookkeeping does, such as `state_dict` and the making of an optimizer's state.
_ALIASES = (Use.DETACH, Use.LIKE)
_GET_DATA: Func = Tensor.data.__get__  # type: ignore[attr-defined]
_KIND = (Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]


class ShardedParameter(ShardedTensor):
    @staticmethod
    def around(local: Tensor, spec: Any, attributes: dict[str, Any]) -> "ShardedParameter":
        param = internals.wrap_local(local, spec, ShardedParameter)
        param.__dict__ = attributes
        return param

    @property
    def _isoshard_weight(self) -> Any:
        return vars(self).get(MANAGED)

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return untraced(func, *args, **kwargs or {})
        use = operation_of(func).use
        with internals.without_overrides():
            if use is Use.METADATA or use is Use.HISTORY:
                if func in _KIND and (state := _running_in_place(args[0])):
                    return func(state.unsharded)
                return func(*args, **kwargs) if kwargs else func(*args)
            if use is Use.GRADIENT:
                # Whoever reads or clears `.grad` expects every backward pass so far to be in it.
                if (managed := managed_param(args[0])) is not None:
                    managed.complete_gradient()
                if len(args) == 1:
                    return func(*args)
                return func(*args) if args[1] is None else _set_gradient(managed, func, *args)
            if backports.is_compiling():
                # The compiler's fake parameter has no engine, and its alias would lose our class.
                internals.break_graph(func, required=use is Use.DETACH)
            resolved = _resolve(use, func, args, kwargs or {})
        # Autograd runs the user's code, which must not find overrides turned off.
        return resolved() if use is Use.DIFFERENTIATE else resolved

    def own_slice(self) -> Tensor:
        managed = managed_param(self)
        if managed is None or not managed.state.sliced:
            return self
        state = managed.state
        if state.is_swapped_in and self is state.param:
            return state.unsharded
        return own_slice(_whole(self))

    def to_local(self, **options: Any) -> Tensor:
        """In a pass, a slice's own code means the slice, and not the rows that `shard` keeps."""
        return self.own_slice() if self._stands_for_slice() else super().to_local(**options)

    def full_tensor(self, **options: Any) -> Tensor:
        if self._stands_for_slice():
            return _whole(self).full_tensor()  # type: ignore[attr-defined]
        return super().full_tensor(**options)

    def _stands_for_slice(self) -> bool:
        managed = managed_param(self)
        return managed is not None and managed.session.computing and rows.is_slice(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with internals.without_overrides():
            shard = dispatch(Tensor.detach, (self,), {})
        return nn.Parameter(shard.clone(), self.requires_grad)


class Retired:
    """What a parameter from before `shard` turns into. Stale references in a model keep working."""

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def successor(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, Retired):
                return tensor
            managed = managed_param(tensor)
            harmless = operation_of(func).use in (Use.METADATA, Use.HISTORY)
            if managed and (managed.session.computing or harmless):
                return managed.state.param
            raise RuntimeError(
                f"`{managed.name if managed else 'This parameter'}` was taken from the model "
                "before isoshard.shard replaced it. Build the optimizer, and any other list of "
                "parameters, after calling shard."
            )

        args, kwargs = trees.map_tensors(successor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        managed = managed_param(self)
        return self if managed is None else copy.deepcopy(managed.state.param, memo)


class _RetiredParameter(Retired, nn.Parameter):
    pass


class _RetiredSlice(Retired, ShardedTensor):
    pass


def free_original(original: Tensor) -> None:
    if type(original) is nn.Parameter or rows.is_slice(original):
        original.grad = None
        if type(local := marks.local(original)) in (nn.Parameter, Tensor):
            local.data = local.new_empty(0)


def retire(original: Tensor, managed: ManagedParam) -> None:
    """Make sure that no optimizer trains the original in vain."""
    if type(original) is nn.Parameter or rows.is_slice(original):
        vars(original)[MANAGED] = managed.state.attributes[MANAGED]
        original.__class__ = _RetiredSlice if rows.is_slice(original) else _RetiredParameter


def refuse_outside_gradient(name: str, gradient: Tensor) -> None:
    raise _used_outside(name, "was differentiated through")


def before_write(written: list[Any]) -> None:
    """Raise if these shards may not be written to now."""
    for managed in filter(None, map(managed_param, written)):
        managed.before_write()


def _running_in_place(param: Tensor) -> ParamState | None:
    """Experts and slices are not swapped in a pass, but must show its dtype and device."""
    managed = managed_param(param)
    if managed is None or not (managed.state.experts or managed.state.sliced):
        return None
    return managed.state if managed.session.computing else None


def _resolve(use: Use, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    if (managed := managed_param(_first_parameter(args, kwargs))) is None:  # its model is gone
        if use is Use.DIFFERENTIATE:
            return functools.partial(ShardedTensor.__torch_function__, func, (), args, kwargs)
        return dispatch(func, args, kwargs)
    if use is Use.FREEZE:
        func(*args, **kwargs)
        if args[0] is managed.state.param:
            managed.session.registry.set_trainable(managed.state, args[0].requires_grad)
        return args[0] if func is Tensor.requires_grad_ else None
    if use is Use.HOOK:
        return _register(managed.state, func, *args[1:], **kwargs)
    if use is Use.DIFFERENTIATE:
        return _differentiate(managed, func, args, kwargs)
    if use is Use.SET_DATA and args[0] is managed.state.param:
        refuse_resize(managed, args[1])
    if _means_whole(use, managed, func, args, kwargs):
        return _call(func, args, kwargs, _whole)
    return _on_shards(managed, func, args, kwargs)


def _first_parameter(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    first = args[0] if args else None
    if type(first) is list and first:
        first = first[0]
    if isinstance(first, ShardedParameter):
        return first
    return next((t for t in trees.tensors((args, kwargs)) if isinstance(t, ShardedParameter)), None)


def _means_whole(
    use: Use, managed: ManagedParam, func: Func, args: Any, kwargs: dict[str, Any]
) -> bool:
    suppliers, computing = managed.suppliers, managed.session.computing
    if suppliers.editor:
        return True
    if not (computing or suppliers.method or managed.is_held(Hold.GATHERED)):
        return False
    first = args[0] if args else kwargs.get("tensor")
    target = kwargs.get("out", first if operation_of(func).in_place else ())
    if written := [t for t in trees.tensors(target) if isinstance(t, ShardedParameter)]:
        if suppliers.end_pass:  # a method that has read weights, as a moving average does
            suppliers.end_pass()
        if managed.session.computing:
            raise WeightWriteError((managed_param(written[0]) or managed).name)
        return False
    # A model's own method may as well be stepping an optimizer, or saving.
    shardwise = any(
        isinstance(tensor, DTensor) and not isinstance(tensor, ShardedParameter)
        for tensor in trees.tensors((args, kwargs))
    )
    return computing or not (shardwise or use in _ALIASES)


def _on_shards(managed: ManagedParam, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    op = operation_of(func)
    if func == _GET_DATA and isinstance(param := args[0], ShardedParameter):
        local, attributes = rows.local_of(param).detach(), {MANAGED: vars(param)[MANAGED]}
        alias = ShardedParameter.around(local, rows.spec_of(param), attributes)
        managed.aliases[id(alias)] = alias
        return alias
    if op.use is Use.SET_DATA and args[0] is managed.state.param:
        return _set_data(managed, args[1])
    if func is Tensor.copy_ and len(args) > 1 and _is_loading(managed, *args[:2]):
        _assign(managed, args[1])
        return args[0]
    return dispatch(func, args, kwargs)


def _is_loading(managed: ManagedParam, target: Tensor, source: Any) -> bool:
    whole = isinstance(source, Tensor) and not isinstance(source, DTensor)
    return whole and isinstance(target, ShardedParameter) and managed_param(target) is managed


def _set_gradient(managed: ManagedParam | None, func: Func, param: Tensor, value: Tensor) -> None:
    dispatch(func, (param, value), {})
    if managed is not None and param.grad is not None:
        source = value if type(value) is Tensor else None  # a sharded one is not copied
        managed.assigned["grad"].record(managed.name, param.grad, source)


def _set_data(managed: ManagedParam, value: Tensor) -> None:
    """The shard's memory belongs to the engine, so the values move and the old aliases leave."""
    state = managed.state
    if value.dtype != state.dtype:
        raise RuntimeError(f"`{state.name}.data` can't take another dtype. Use `model.to(dtype)`.")
    managed.before_write()
    if isinstance(value, DTensor) and rows.local_of(value).is_set_to(state.local):
        return
    lender: Any = aliases.weight_of(value)
    aliases.leave_behind(managed, state.local)
    managed.assigned["data"].forget(state.plain)
    with torch.no_grad():
        if isinstance(value, DTensor):
            dispatch(Tensor.copy_, (state.param, value), {})
        else:
            _assign(managed, value)
    # Of another model's weight, we would not hear that it has been given other memory.
    tied = lender is not None and lender is not managed and lender.assigned is managed.assigned
    source = lender.state.plain if tied else value if type(value) is Tensor else None
    managed.assigned["data"].record(state.name, state.plain, source)


def _assign(managed: ManagedParam, whole: Tensor) -> None:
    """Load this rank's rows of a whole tensor. Only replicas, which take the first's, send any."""
    state, spec = managed.state, rows.spec_of(managed.state.plain)
    managed.before_write()
    if replicas := rows.has_replicas(spec):
        rows.meet(spec, "copy_")
    with torch.no_grad():
        state.local.copy_(rows.own_rows(whole.expand(spec.shape), spec))
    if replicas:
        rows.equalize(state.plain)
    managed.after_write()


def _register(
    state: ParamState, func: Callable[..., Any], hook: Callable[..., Any]
) -> RemovableHandle:
    if func is Tensor.register_hook:  # sees this rank's whole gradient, as under DDP
        with internals.with_overrides():
            return _with_shape(state, state.unsharded).register_hook(hook)
    handle = RemovableHandle(state.after_hooks)
    state.after_hooks[handle.id] = hook
    return handle


def _differentiate(
    managed: ManagedParam, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Callable[[], Any]:
    in_modules = managed.is_held(Hold.RUNNING, Hold.GATHERED, Hold.EXPOSED)
    if func is torch.autograd.grad and not in_modules:
        raise RuntimeError(
            f"torch.autograd.grad can't return a reduced gradient for `{managed.name}`. Call "
            "`loss.backward(inputs=...)` and read `.grad`; or, for this rank's own whole "
            "gradients, call it inside `with isoshard.gathered(model):`."
        )
    # A use of a shard outside the model must reach its hook, which refuses it. See `_used_outside`.
    named = [t for t in trees.tensors(kwargs.get("inputs")) if isinstance(t, ShardedParameter)]
    if edges := [get_gradient_edge(param) for param in named if param.requires_grad]:
        inputs = kwargs["inputs"]
        inputs = inputs.values() if isinstance(inputs, Mapping) else inputs
        kwargs = kwargs | {
            "inputs": ([inputs] if isinstance(inputs, Tensor) else [*inputs]) + edges
        }

    def leaf(param: Tensor) -> Tensor:
        state = (managed_param(param) or managed).state
        return _with_shape(state, state.unsharded)

    return lambda: _call(func, args, kwargs, leaf)


def _call(func: Callable[..., Any], args: Any, kwargs: Any, form: Callable[[Any], Tensor]) -> Any:
    args, kwargs = trees.map_tensors(
        lambda tensor: form(tensor) if isinstance(tensor, ShardedParameter) else tensor,
        (args, kwargs),
    )
    with internals.with_overrides():  # for other sharded tensors among the arguments
        return func(*args, **kwargs)


def _whole(param: ShardedParameter) -> Tensor:
    """The whole weight, for code that reached a parameter from outside its own unit."""
    if (managed := managed_param(param)) is None:
        return dispatch(Tensor.detach, (param,), {})
    state, suppliers = managed.state, managed.suppliers
    if suppliers.editor:
        whole = suppliers.editor.open(state.param)
        return whole if param is state.param else whole.detach()
    if managed.session.computing:
        whole = managed.unshard()
    elif managed.is_held(Hold.GATHERED):
        whole = state.unsharded
    elif suppliers.method:
        whole = suppliers.method(managed)
    else:
        raise _used_outside(state.name, "met a whole weight")
    return _with_shape(state, whole if param is state.param else whole.detach())


def _with_shape(state: ParamState, unsharded: Tensor) -> Tensor:
    """An unsharded slice is still a slice."""
    if (cut := state.sliced) is None:
        return unsharded
    spec = rows.unsharded_spec(unsharded, cut.split, state.name, cut.user, state.strides)
    return rows.wrap(unsharded, spec, ShardedTensor)


def _used_outside(name: str, how: str) -> RuntimeError:
    return RuntimeError(
        f"`{name}` is sharded, and {how} outside the model's own methods. Call its module, or use "
        "it inside `with isoshard.gathered(module):` (with write=True to edit it)."
    )
