"""Making the tensors that stand for one parameter."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from isoshard.layout import cuts
from isoshard.runtime import backports, internals, marks
from isoshard.runtime.errors import WeightWriteError
from isoshard.sharding.core.bucket import Hold
from isoshard.sharding.core.param import ParamSpec, ParamState, Site
from isoshard.sharding.core.settings import Precision
from isoshard.sharding.core.storage import Memory
from isoshard.sharding.core.topology import Route, Topology
from isoshard.sharding.module.fp8 import Fp8Weight
from isoshard.sharding.module.managed import managed_param, parked_error, refuse_resize
from isoshard.sharding.module.parameter import ShardedParameter, refuse_outside_gradient
from isoshard.tensor import adopt, install, rows

# Keys for the hooks that a parameter had before `shard`, clear of those that torch hands out.
_FIRST_HOOK_ID = 1 << 40
_GRAPH_HOOK_ID = -1

_get_grad, _set_grad = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]


class StandIn(nn.Parameter):
    """A whole weight in a parameter's place. Its `.grad` is that parameter's."""

    __slots__ = ("_source",)

    def source(self) -> Tensor | None:
        """The parameter, or None while `.grad` is this tensor's own."""
        return getattr(self, "_source", None)

    @property
    def grad(self) -> Tensor | None:
        return _get_grad(self) if (source := self.source()) is None else source.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if (source := self.source()) is None:
            _set_grad(self, value)
        else:
            source.grad = value


class EditedParameter(StandIn):
    """A private whole copy of a parameter. Hooks go to the parameter, which outlives it."""

    def register_hook(self, hook: Any) -> Any:
        source = self.source()
        return super().register_hook(hook) if source is None else source.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        if (source := self.source()) is None:
            return super().register_post_accumulate_grad_hook(hook)
        return source.register_post_accumulate_grad_hook(hook)


class UnshardedParameter(StandIn):
    """The autograd leaf. Its `.data` can't hide a write."""

    def source(self) -> Tensor | None:
        managed = managed_param(self)
        if managed is None or managed.session.computing or managed.is_held(Hold.EXPOSED):
            return None
        return managed.state.param

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        """On the leaf it would run before the reduction, and find no gradient."""
        if (managed := managed_param(self)) is None:
            return super().register_post_accumulate_grad_hook(hook)
        return managed.state.param.register_post_accumulate_grad_hook(hook)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """`register_parametrization` sets a weight to itself, which would count as a write."""
        if len(args) == 1 and args[0] is self and not kwargs:
            return self
        return super().set_(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (managed := managed_param(self)) is not None:
            refuse_resize(managed, value)
            raise WeightWriteError(managed.name)
        internals.set_data(self, value)


class Fp8Parameter(Fp8Weight, UnshardedParameter):
    __slots__ = ("codes", "scale_inv")


def edited_copy(param: Tensor, values: Tensor) -> Tensor:
    kind = EditedParameter if type(values) is Tensor else nn.Parameter  # a fake one keeps its class
    copy: Any = kind(values, param.requires_grad)
    copy.__dict__ = vars(param)
    if cut := marks.cut_of(param):
        vars(copy)[marks.CUT] = cut
    if copy.requires_grad:
        copy.register_hook(_refuse_gradient)
    if kind is EditedParameter:
        copy._source = param
    return copy


def describe(name: str, original: Tensor, precision: Precision, sites: list[Site]) -> ParamSpec:
    local = marks.local(original)
    shape, strides = tuple(local.shape), tuple(local.stride())
    own = vars(local.detach())  # a FakeTensor's, which describe the tensor itself
    attributes = {key: value for key, value in vars(original).items() if key not in own}
    if cut := marks.cut_of(original):
        attributes[marks.CUT] = cut
    return ParamSpec(
        name=name,
        shape=shape,
        strides=strides if cuts.is_dense(shape, strides) else cuts.contiguous(shape),
        dtype=original.dtype,
        is_meta=original.is_meta,
        parked=False,
        trainable=original.requires_grad,
        precision=precision,
        is_fp8=False,
        experts=None,
        sites=sites,
        attributes=attributes | {internals.IS_PARAMETER: True},
        after_hooks=OrderedDict(enumerate(internals.accumulation_hooks(original), _FIRST_HOOK_ID)),
    )


def new_state(
    spec: ParamSpec, route: Route, memory: Memory, topology: Topology, old: Tensor | ParamState
) -> ParamState:
    """`old` is the user's own parameter, or the state that this one replaces."""
    earlier, hooked = (old.param, old.unsharded) if isinstance(old, ParamState) else (None, old)
    hooks = internals.tensor_hooks(marks.local(hooked))
    param, plain = _sharded(spec, route, memory, topology, earlier)
    unsharded, accumulator = _unsharded(spec, topology.device, hooks)
    return ParamState(
        **vars(spec),
        route=route,
        cut=memory.cut,
        param=param,
        plain=plain,
        local=internals.local_tensor(plain),
        padded=memory.padded,
        whole=memory.whole,
        unsharded=unsharded,
        accumulator=accumulator,
    )


def _sharded(
    spec: ParamSpec, route: Route, memory: Memory, topology: Topology, earlier: Tensor | None
) -> tuple[Any, Any]:
    """The parameter, and the same as a plain DTensor."""
    install()
    internals.allow_foreach(ShardedParameter)
    mesh, shape, strides = topology.parameter_mesh, torch.Size(spec.shape), memory.cut.strides
    layout = internals.new_spec(mesh, route.placements, shape, strides, spec.dtype)
    rows.label_parameter(layout, spec.name, topology.ranks)
    if cut := spec.sliced:
        layout = rows.slice_spec(layout, cut.split, cut.user)
    param: Any = ShardedParameter.around(memory.local, layout, spec.attributes)
    with internals.without_overrides():
        if earlier is not None:  # optimizers hold the old object
            earlier.grad = None
            torch.utils.swap_tensors(earlier, param)
            param = earlier
        # Detached, it shares the version counter that tells of writes.
        with backports.subclass_dispatch() if cut else contextlib.nullcontext():
            plain: Any = DTensor.detach(param)
        vars(plain).clear()
        plain.__class__ = DTensor
        internals.set_local(plain, memory.local, layout)
        if _is_differentiable(spec):
            param.requires_grad_(True)
            param.register_hook(functools.partial(refuse_outside_gradient, spec.name))
        param.requires_grad_(spec.trainable)
    return param, plain


def _unsharded(
    spec: ParamSpec, device: torch.device, hooks: Sequence[Callable[..., Any]]
) -> tuple[Tensor, Any]:
    """The autograd leaf, and its gradient accumulator."""
    # Of the right shape for autograd's checks, in the memory of one element.
    placeholder = torch.zeros((), dtype=spec.compute_dtype, device=device).expand(spec.shape)
    kind: Any = Fp8Parameter if spec.is_fp8 else UnshardedParameter
    kind = nn.Parameter if internals.faking() else kind
    leaf, accumulator = kind(placeholder.detach(), requires_grad=_is_differentiable(spec)), None
    if spec.is_fp8:  # code that reads it behind `__torch_function__`'s back must not get zeros
        leaf.codes, placeholder[0, 0] = None, torch.nan
    if kind is not nn.Parameter:
        leaf.__dict__ = spec.attributes
    else:
        vars(leaf).update(spec.attributes)
    if leaf.requires_grad:
        accumulator = get_gradient_edge(leaf).node
        for hook in hooks:
            leaf.register_hook(hook)
        Tensor.register_post_accumulate_grad_hook(leaf, _take_gradient)
    return leaf.requires_grad_(spec.trainable), accumulator


def pop_gradient(leaf: Tensor) -> Tensor | None:
    """Remove the leaf's own gradient. Between passes, its `.grad` is the sharded parameter's."""
    gradient = _get_grad(leaf)
    _set_grad(leaf, None)
    return gradient


@internals.never_compiled_alone
def _take_gradient(leaf: Tensor) -> None:
    gradient = pop_gradient(leaf)
    if gradient is not None and (managed := managed_param(leaf)) is not None:
        if managed.state.parked:  # since the forward pass
            raise parked_error(managed.name)
        if gradient.requires_grad:
            managed.state.after_hooks[_GRAPH_HOOK_ID] = _guard_graph
            managed.state.after_hooks.move_to_end(_GRAPH_HOOK_ID, last=False)
        managed.session.add_gradient(managed.state, managed.bucket, gradient)


def _guard_graph(param: Tensor) -> None:
    """After `backward(create_graph=True)`, a loss must not take `.grad` for a constant."""
    if (managed := managed_param(param)) is None or param.grad is None:
        return
    name, gradient = managed.name, param.grad

    def refuse(_: Tensor) -> None:
        raise RuntimeError(
            f"`{name}.grad` has been reduced between ranks, and can't be differentiated. Use "
            "torch.autograd.grad(loss, ..., create_graph=True) inside `isoshard.gathered(model)`."
        )

    del managed.state.after_hooks[_GRAPH_HOOK_ID]
    with internals.without_overrides(), torch.enable_grad():
        leaf = internals.local_tensor(gradient).detach().requires_grad_()  # type: ignore[arg-type]
        leaf.register_hook(refuse)
        guarded = adopt(rows.wrap(leaf.clone(), rows.spec_of(managed.state.plain)))
        param.grad = guarded


def _refuse_gradient(gradient: Tensor) -> None:
    raise RuntimeError(
        "Gradients don't reach the model through weights that are being edited. Differentiate "
        "inside `isoshard.gathered(module)`, without write=True."
    )


def _is_differentiable(spec: ParamSpec) -> bool:
    return spec.dtype.is_floating_point or spec.dtype.is_complex
