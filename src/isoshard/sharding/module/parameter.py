"""The parameter that a module holds at rest, and what each use of it means.

It is a DTensor, so optimizers and checkpoints work on shards. A bare DTensor would also accept
uses that go silently wrong; here each of them works or raises.
"""

import copy
import functools
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from isoshard.parallel import slices
from isoshard.runtime import internals, trees
from isoshard.runtime.marks import MANAGED
from isoshard.sharding.core.bucket import Hold
from isoshard.sharding.core.param import ParamState, unsharded_write_error
from isoshard.sharding.module.managed import ManagedParam, managed_param


class Use(Enum):
    METADATA = auto()
    GRADIENT = auto()  # getting or setting `.grad`
    FREEZE = auto()
    HOOK = auto()
    DATA = auto()  # getting `.data`
    ALIAS = auto()  # a read that bookkeeping makes, such as `state_dict`
    READ = auto()
    INDEX = auto()
    DIFFERENTIATE = auto()  # as the `inputs` of autograd
    WRITE = auto()
    ASSIGN = auto()  # a write of another tensor's values
    RANDOM = auto()
    FUSED = auto()  # a fused optimizer's step


_WRITES = (Use.WRITE, Use.ASSIGN, Use.RANDOM, Use.FUSED)
_USES = {
    name: use
    for use, names in {
        Use.METADATA: """__dir__ __format__ __hash__ __len__ data_ptr dim element_size get_device
            is_complex is_conj is_contiguous is_floating_point is_inference is_neg is_pinned
            is_shared ndimension nelement numel share_memory_ size storage_offset stride
            untyped_storage""",
        Use.GRADIENT: "grad.__get__ grad.__set__ grad.__delete__",
        Use.FREEZE: "requires_grad_ requires_grad.__set__",
        Use.HOOK: "register_hook register_post_accumulate_grad_hook",
        Use.DATA: "data.__get__",
        Use.ALIAS: "detach empty_like full_like ones_like zeros_like",
        Use.READ: "H.__get__ T.__get__ imag.__get__ mH.__get__ mT.__get__ real.__get__",
        Use.INDEX: "__getitem__ __iter__ chunk narrow select split unbind",
        Use.DIFFERENTIATE: "backward grad",
        Use.WRITE: "__iadd__ __idiv__ __imul__ __ipow__ __isub__ __itruediv__",
        Use.ASSIGN: "__setitem__ copy_ data.__set__",
        Use.RANDOM: """bernoulli_ cauchy_ exponential_ geometric_ kaiming_uniform_ log_normal_
            normal_ random_ uniform_""",
        Use.FUSED: "_fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_",
    }.items()
    for name in names.split()
}


class ShardedParameter(DTensor):
    __slots__ = ("plain",)
    plain: DTensor

    @staticmethod
    def around(plain: DTensor, attributes: dict[str, Any]) -> "ShardedParameter":
        local, spec = internals.local_tensor(plain), internals.dtensor_spec(plain)
        param = internals.wrap_local(local, spec, ShardedParameter)
        param.plain, param.__dict__ = plain, attributes
        return param

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        use = _use_of(func)
        with internals.without_overrides():
            if use is Use.METADATA:
                return func(*args, **kwargs) if kwargs else func(*args)
            if use is Use.GRADIENT:
                # Whoever reads or clears `.grad` expects every backward pass so far to be in it.
                if (managed := managed_param(args[0])) is not None:
                    managed.complete_gradient()
                return slices.mark_gradient(func(*args), args[0])
            resolved = _resolve(use, func, args, kwargs or {})
        # Autograd runs the user's code, which must not find overrides turned off.
        return resolved() if use is Use.DIFFERENTIATE else resolved

    def full_tensor(self, **options: Any) -> Tensor:
        return slices.mark_like(super().full_tensor(**options), self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return nn.Parameter(copy.deepcopy(self.plain, memo), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)


class Retired(nn.Parameter):
    """What a parameter from before `shard` turns into. Stale references in a model keep working."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def successor(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, Retired):
                return tensor
            managed = managed_param(tensor)
            if managed and (managed.session.computing or _use_of(func) is Use.METADATA):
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


def free_original(original: Tensor) -> None:
    if type(original) in (nn.Parameter, slices.SliceParameter):
        original.grad = None
        original.data = original.new_empty(0)


def retire(original: Tensor, managed: ManagedParam) -> None:
    """Make sure that no optimizer trains the original in vain."""
    if type(original) in (nn.Parameter, slices.SliceParameter):
        vars(original)[MANAGED] = managed.state.attributes[MANAGED]
        original.__class__ = Retired


def refuse_outside_gradient(name: str, gradient: Tensor) -> None:
    raise _used_outside(name, "was differentiated through")


@functools.lru_cache(maxsize=4096)
def _use_of(func: Any) -> Use:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return _USES.get(f"{getattr(func.__self__, '__name__', '')}.{name}", Use.METADATA)
    return _USES.get(name, Use.WRITE if name.endswith("_") and name[-2] != "_" else Use.READ)


def _resolve(use: Use, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if use is Use.FUSED and _is_aligned(args):
        return _fused_step(func, args, kwargs)
    params = [t for t in trees.tensors((args, kwargs)) if isinstance(t, ShardedParameter)]
    if (managed := managed_param(params[0]) if params else None) is None:  # its model is gone
        call = functools.partial(_call, func, args, kwargs, _plain)
        return call if use is Use.DIFFERENTIATE else call()
    if use is Use.FREEZE:
        func(*args, **kwargs)
        if args[0] is managed.state.param:
            managed.session.registry.set_trainable(managed.state, args[0].requires_grad)
        return args[0] if func is Tensor.requires_grad_ else None
    if use is Use.HOOK:
        return _register(managed.state, func, *args[1:], **kwargs)
    if use is Use.DIFFERENTIATE:
        return _differentiate(managed, func, args, kwargs)
    target = kwargs.get(
        "out", (args[0] if args else kwargs.get("tensor")) if use in _WRITES else ()
    )
    written = [t for t in trees.tensors(target) if isinstance(t, ShardedParameter)]
    sliced = any(map(slices.mark_of, params))  # the tensor-parallel ranks hold other parts
    if _means_whole(use, managed, bool(written), (args, kwargs)):
        if written and not managed.suppliers.editor:
            raise unsharded_write_error((managed_param(written[0]) or managed).name)
        return _call(slices.with_overrides(func) if sliced else func, args, kwargs, _whole)

    def run(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return _on_shards(_use_of(func), func, args, kwargs, managed.state, written)

    return slices.dispatch(func, args, kwargs, run) if sliced else run(func, args, kwargs)


def _means_whole(use: Use, managed: ManagedParam, writes: bool, operands: Any) -> bool:
    if managed.session.computing or managed.suppliers.editor:
        return True
    if writes or not (managed.suppliers.method or managed.is_held(Hold.GATHERED)):
        return False
    # A model's own method may as well be stepping an optimizer, or saving.
    shardwise = any(type(t) in (DTensor, slices.ShardedSlice) for t in trees.tensors(operands))
    return not shardwise and use not in (Use.ALIAS, Use.DATA)


def _on_shards(
    use: Use,
    func: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    state: ParamState,
    written: list[ShardedParameter],
) -> Any:
    if use is Use.DATA:
        return ShardedParameter.around(args[0].plain.data, {MANAGED: state.attributes[MANAGED]})
    if use is Use.INDEX and state.route.placements[-1].is_shard():
        raise _used_outside(state.name, "was indexed")
    before_write(written)
    if written and use is Use.RANDOM:
        raise _cannot_edit(state, "filled with random values")
    if written and use is Use.ASSIGN:
        return _assign(state, func, args, kwargs)
    differentiable = torch.is_grad_enabled() and use is not Use.ALIAS
    try:
        result = _call(
            func, args, kwargs, lambda p: p if differentiable and p.requires_grad else p.plain
        )
    except Exception as error:
        if any(t.ndim and not isinstance(t, DTensor) for t in trees.tensors((args, kwargs))):
            raise _used_outside(state.name, "met an ordinary tensor") from error
        raise
    return written[0] if written and result is written[0].plain else result


def before_write(written: list[Any]) -> None:
    """Raise if these shards may not be written to now."""
    for managed in filter(None, map(managed_param, written)):
        if managed.session.computing:
            raise unsharded_write_error(managed.name)
        managed.session.recover()
        if block := managed.open_block():
            raise RuntimeError(
                f"`{managed.name}` was written to inside `{block}`, where other ranks may be "
                "reading it. Step the optimizer, or edit weights, after the block."
            )
        if managed.has_bucket:
            managed.bucket.release_kept()


def _assign(state: ParamState, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`p.data = x`, `p.copy_(x)` and `p[:] = x`, with `x` sharded alike or whole."""
    param, source = args[0], args[1] if len(args) > 1 else next(iter(kwargs.values()))
    if func is Tensor.__setitem__:
        if not (source is ... or (isinstance(source, slice) and source == slice(None))):
            raise _cannot_edit(state, "edited by index")
        source = torch.as_tensor(args[2])
    elif func is not Tensor.copy_ and (source.shape, source.dtype) != (param.shape, param.dtype):
        raise RuntimeError(
            f"`{state.name}.data` can't take another shape or dtype. Change shapes before calling "
            "shard, and dtypes with `model.to(dtype)`."
        )
    with torch.no_grad():
        if isinstance(source, DTensor):
            param.plain.copy_(_plain(source))
        else:
            state.local.copy_(state.own_rows(source.expand(state.shape)))
            increment_version(param.plain)
    return param if func is Tensor.copy_ else None


def _is_aligned(args: Any) -> bool:
    """Whether a fused step's lists are cut alike, so that it can skip DTensor's dispatch."""
    placements = [
        [internals.dtensor_spec(tensor).placements for tensor in tensors]
        for tensors in args
        if isinstance(tensors, list | tuple) and tensors and isinstance(tensors[0], DTensor)
    ]
    return len(placements) > 1 and all(each == placements[0] for each in placements)


def _fused_step(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    before_write(args[0])
    if (managed := managed_param(args[0][0])) and managed.config.settings.exact:
        managed.session.executor.warn_inexact(
            "fused",
            "fused optimizers round a shard's last elements differently. Use "
            "isoshard.ShardedOptimizer, or fused=False.",
        )
    local = [
        list(map(internals.local_tensor, tensors))
        if isinstance(tensors, list | tuple) and tensors and isinstance(tensors[0], DTensor)
        else tensors
        for tensors in args
    ]
    func(*local, **kwargs)
    increment_version(args[0])


def _register(
    state: ParamState, func: Callable[..., Any], hook: Callable[..., Any]
) -> RemovableHandle:
    if func is Tensor.register_hook:  # sees this rank's whole gradient, as under DDP
        return state.unsharded.register_hook(hook)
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
    return lambda: _call(
        func, args, kwargs, lambda p: (managed_param(p) or managed).state.unsharded
    )


def _call(func: Callable[..., Any], args: Any, kwargs: Any, form: Callable[[Any], Tensor]) -> Any:
    args, kwargs = trees.map_tensors(
        lambda tensor: form(tensor) if isinstance(tensor, ShardedParameter) else tensor,
        (args, kwargs),
    )
    return func(*args, **kwargs)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.plain if isinstance(tensor, ShardedParameter) else tensor


def _whole(param: ShardedParameter) -> Tensor:
    """The whole weight, for code that reached a parameter from outside its own unit."""
    if (managed := managed_param(param)) is None:
        return param.plain
    state, suppliers = managed.state, managed.suppliers
    if suppliers.editor:
        whole = suppliers.editor.open(state.param)
    elif managed.session.computing:
        whole = managed.unshard()
    elif managed.is_held(Hold.GATHERED):
        whole = state.unsharded
    elif suppliers.method:
        whole = suppliers.method(managed)
    else:
        raise _used_outside(state.name, "met a whole weight")
    return whole if param is state.param else whole.detach()


def _used_outside(name: str, how: str) -> RuntimeError:
    return RuntimeError(
        f"`{name}` is sharded, and {how} outside the model's own methods. Call its module, or use "
        "it inside `with isoshard.gathered(module):` (with write=True to edit it)."
    )


def _cannot_edit(state: ParamState, how: str) -> RuntimeError:
    return RuntimeError(
        f"`{state.name}` is sharded, so it can't be {how} in place. Do this before calling shard, "
        "in `model.apply(fn)`, or inside `with isoshard.gathered(module, write=True):`."
    )
