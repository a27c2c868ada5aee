"""The parameter that a module holds at rest, and what each use of it means.

It is a DTensor, so optimizers and checkpoints work on shards. A bare DTensor would also accept
uses that go silently wrong; here each of them works or raises.
"""

import copy
import functools
from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from isoshard.runtime import internals, trees
from isoshard.runtime.marks import SLOT
from isoshard.sharding.slot import Slot, slot_of, written_whole

if TYPE_CHECKING:
    from isoshard.sharding.session import Session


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
                _complete_gradient(args[0])
                return func(*args)
            resolved = _resolve(use, func, args, kwargs or {})
        # Autograd runs the user's code, which must not find overrides turned off.
        return resolved() if use is Use.DIFFERENTIATE else resolved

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
            slot = slot_of(tensor)
            session = None if slot is None else _session(slot)
            if slot and session and (session.computing or _use_of(func) is Use.METADATA):
                return slot.param
            raise RuntimeError(
                f"`{slot.name if slot else 'This parameter'}` was taken from the model before "
                "isoshard.shard replaced it. Build the optimizer, and any other list of "
                "parameters, after calling shard."
            )

        args, kwargs = trees.map_tensors(successor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        slot = slot_of(self)
        return self if slot is None else copy.deepcopy(slot.param, memo)


def retire(original: Tensor, slot: Slot) -> None:
    """Free the original's memory, and make sure that no optimizer trains it in vain."""
    if type(original) is nn.Parameter:
        original.grad = None
        original.data = original.new_empty(0)
        vars(original)[SLOT] = slot.attributes[SLOT]
        original.__class__ = Retired


def refuse_outside_gradient(name: str, gradient: Tensor) -> None:
    raise _used_outside(name, "was differentiated through")


@functools.lru_cache(maxsize=4096)
def _use_of(func: Any) -> Use:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return _USES.get(f"{getattr(func.__self__, '__name__', '')}.{name}", Use.METADATA)
    return _USES.get(name, Use.WRITE if name.endswith("_") and name[-2] != "_" else Use.READ)


def _session(slot: Slot) -> "Session | None":
    engine = slot.engine()
    return None if engine is None else engine.session


def _complete_gradient(param: Tensor) -> None:
    """Whoever reads or clears `.grad` expects every backward pass so far to be in it."""
    if (slot := slot_of(param)) is None or (session := _session(slot)) is None:
        return
    if not (session.holding or session.block or session.team.in_pass) or session.computing:
        return
    session.recover()
    if session.block is not None:
        if (
            slot in session.crew.round.seen
            or slot in session.crew.reached
            or slot.pending is not None
        ):
            raise RuntimeError(
                f"The gradient of `{slot.name}` is incomplete until the `{session.block}` block "
                "ends. Read, clip or clear gradients, and step the optimizer, after it."
            )
    elif session.holding:
        session.meet("a use of `.grad` after no_sync")
        session.flush()


def _resolve(use: Use, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if use is Use.FUSED and _is_aligned(args):
        return _fused_step(func, args, kwargs)
    params = [t for t in trees.tensors((args, kwargs)) if isinstance(t, ShardedParameter)]
    slot = slot_of(params[0]) if params else None
    if slot is None or (session := _session(slot)) is None:  # its model is gone
        call = functools.partial(_call, func, args, kwargs, _plain)
        return call if use is Use.DIFFERENTIATE else call()
    if use is Use.FREEZE:
        func(*args, **kwargs)
        if args[0] is slot.param:
            slot.set_trainable(slot.param.requires_grad)
            session.crew.changed = True
        return args[0] if func is Tensor.requires_grad_ else None
    if use is Use.HOOK:
        return _register(slot, func, *args[1:], **kwargs)
    if use is Use.DIFFERENTIATE:
        return _differentiate(slot, func, args, kwargs)
    target = kwargs.get(
        "out", (args[0] if args else kwargs.get("tensor")) if use in _WRITES else ()
    )
    written = [t for t in trees.tensors(target) if isinstance(t, ShardedParameter)]
    if _means_whole(use, slot, session, bool(written), (args, kwargs)):
        if written and not session.editor:
            raise written_whole(slot_of(written[0]) or slot)
        return _call(func, args, kwargs, _whole)
    return _on_shards(use, func, args, kwargs, slot, written)


def _means_whole(use: Use, slot: Slot, session: "Session", writes: bool, operands: Any) -> bool:
    if session.computing or session.editor:
        return True
    bucket = slot.bucket()
    if writes or (session.on_demand is None and not (bucket and bucket.pins)):
        return False
    # A model's own method may as well be stepping an optimizer, or saving.
    shardwise = any(type(tensor) is DTensor for tensor in trees.tensors(operands))
    return not shardwise and use not in (Use.ALIAS, Use.DATA)


def _on_shards(
    use: Use,
    func: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    slot: Slot,
    written: list[ShardedParameter],
) -> Any:
    if use is Use.DATA:
        return ShardedParameter.around(args[0].plain.data, {SLOT: slot.attributes[SLOT]})
    if use is Use.INDEX and slot.route.placements[-1].is_shard():
        raise _used_outside(slot.name, "was indexed")
    before_write(written)
    if written and use is Use.RANDOM:
        raise _cannot_edit(slot, "filled with random values")
    if written and use is Use.ASSIGN:
        return _assign(slot, func, args, kwargs)
    differentiable = torch.is_grad_enabled() and use is not Use.ALIAS
    try:
        result = _call(
            func, args, kwargs, lambda p: p if differentiable and p.requires_grad else p.plain
        )
    except Exception as error:
        if any(t.ndim and not isinstance(t, DTensor) for t in trees.tensors((args, kwargs))):
            raise _used_outside(slot.name, "met an ordinary tensor") from error
        raise
    return written[0] if written and result is written[0].plain else result


def before_write(written: list[Any]) -> None:
    """Raise if these shards may not be written to now."""
    for param in written:
        if (slot := slot_of(param)) is None or (session := _session(slot)) is None:
            continue
        if session.computing:
            raise written_whole(slot)
        session.recover()
        bucket = slot.bucket()
        if session.block or (bucket and bucket.pins):
            raise RuntimeError(
                f"`{slot.name}` was written to inside `{session.block or 'gathered'}`, where other "
                "ranks may be reading it. Step the optimizer, or edit weights, after the block."
            )
        if bucket:
            bucket.hide()


def _assign(slot: Slot, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`p.data = x`, `p.copy_(x)` and `p[:] = x`, with `x` sharded alike or whole."""
    param, source = args[0], args[1] if len(args) > 1 else next(iter(kwargs.values()))
    if func is Tensor.__setitem__:
        if not (source is ... or (isinstance(source, slice) and source == slice(None))):
            raise _cannot_edit(slot, "edited by index")
        source = torch.as_tensor(args[2])
    elif func is not Tensor.copy_ and (source.shape, source.dtype) != (param.shape, param.dtype):
        raise RuntimeError(
            f"`{slot.name}.data` can't take another shape or dtype. Change shapes before calling "
            "shard, and dtypes with `model.to(dtype)`."
        )
    with torch.no_grad():
        if isinstance(source, DTensor):
            param.plain.copy_(_plain(source))
        else:
            slot.local.copy_(slot.own_rows(source.expand(slot.shape)))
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
    if (slot := slot_of(args[0][0])) and (engine := slot.engine()) and engine.settings.exact:
        advice = "Use isoshard.ShardedOptimizer, or fused=False."
        engine.session.crew.warn_inexact("fused", f"a stock fused optimizer cuts corners. {advice}")
    local = [
        list(map(internals.local_tensor, tensors))
        if isinstance(tensors, list | tuple) and tensors and isinstance(tensors[0], DTensor)
        else tensors
        for tensors in args
    ]
    func(*local, **kwargs)
    increment_version(args[0])


def _register(slot: Slot, func: Callable[..., Any], hook: Callable[..., Any]) -> RemovableHandle:
    if func is Tensor.register_hook:  # sees this rank's whole gradient, as under DDP
        return slot.leaf.register_hook(hook)
    handle = RemovableHandle(slot.after_hooks)
    slot.after_hooks[handle.id] = hook
    return handle


def _differentiate(
    slot: Slot, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Callable[[], Any]:
    bucket = slot.bucket()
    if func is torch.autograd.grad and not (bucket and bucket.holds):
        raise RuntimeError(
            f"torch.autograd.grad can't return a reduced gradient for `{slot.name}`. Call "
            "`loss.backward(inputs=...)` and read `.grad`; or, for this rank's own whole "
            "gradients, call it inside `with isoshard.gathered(model):`."
        )
    return lambda: _call(func, args, kwargs, lambda param: (slot_of(param) or slot).leaf)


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
    if (slot := slot_of(param)) is None or (engine := slot.engine()) is None:
        return param.plain
    session, bucket = engine.session, slot.bucket()
    if session.editor:
        whole = session.editor.open(slot.param)
    elif session.computing:
        whole = engine.demand(slot)
    elif bucket and bucket.pins:
        whole = slot.leaf
    elif session.on_demand is not None:
        whole = session.on_demand(slot)
    else:
        raise _used_outside(slot.name, "met a whole weight")
    return whole if param is slot.param else whole.detach()


def _used_outside(name: str, how: str) -> RuntimeError:
    return RuntimeError(
        f"`{name}` is sharded, and {how} outside the model's own methods. Call its module, or use "
        "it inside `with isoshard.gathered(module):` (with write=True to edit it)."
    )


def _cannot_edit(slot: Slot, how: str) -> RuntimeError:
    return RuntimeError(
        f"`{slot.name}` is sharded, so it can't be {how} in place. Do this before calling shard, "
        "in `model.apply(fn)`, or inside `with isoshard.gathered(module, write=True):`."
    )
