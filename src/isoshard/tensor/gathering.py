"""Any call, made on whole tensors. Each rank keeps its rows of what the call writes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.runtime import backports, internals, trees
from isoshard.tensor import aliases, rows, slices
from isoshard.tensor.rows import Spec, local_of, spec_of
from isoshard.tensor.uses import Func, Operation, Use


def on_whole(op: Operation, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = list({id(t): t for t in trees.tensors((args, kwargs))}.values())
    sharded = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    like = next((spec for spec in map(spec_of, sharded) if rows.is_labelled(spec)), None)
    if like is None:  # such as a compiler's fake tensors, which `operators.py` serves
        with backports.subclass_dispatch():
            return func(*args, **kwargs)
    for tensor in sharded:
        rows.require_own_rows(spec_of(tensor), like)
    # A draw reads only the shape of its first tensor.
    blank = sharded[0] if op.use is Use.DRAW and sharded[0] is tensors[0] else None
    needed = (spec_of(tensor) for tensor in sharded if tensor is not blank)
    for spec in rows.one_of_each(spec for spec in needed if not spec.is_replicated()):
        rows.meet(spec if rows.is_labelled(spec) else like, op.name)
    opened = {id(tensor): _Opened(tensor, op.name, blank=tensor is blank) for tensor in sharded}
    args, kwargs = trees.map_tensors(
        lambda t: opened[id(t)].whole if id(t) in opened else t, (args, kwargs)
    )
    with _Effects() as effects:
        result = func(*args, **kwargs)

    ordinary = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
    # With these, ranks may have computed different things.
    private = [t for t in ordinary if t.ndim or rows.is_differentiable(t)]
    for each in opened.values():
        each.refuse_new_shape()
    if written := [each for each in opened.values() if effects.wrote(each.whole)]:
        if private and not effects.random:
            specs = (spec_of(each.tensor) for each in written)
            for spec in rows.one_of_each(s if rows.is_labelled(s) else like for s in specs):
                rows.require_equal([each.whole for each in written], spec, op.name)
        for each in written:
            each.write_back(equalize=effects.random)
    if isinstance(result, np.ndarray) and any(each.is_copy for each in opened.values()):
        result.flags.writeable = False  # a write would be lost
    returned = {id(t): t for t in ordinary} | {id(x.whole): x.tensor for x in opened.values()}

    def close(value: Tensor) -> Tensor:
        if id(value) in returned or value.layout is not torch.strided or value.is_quantized:
            return returned.get(id(value), value)
        if base := next((x for x in opened.values() if _shares_memory(value, x.whole)), None):
            return base.view(value, like)
        return value if private else _result(value, like, op.name, equalize=effects.random)

    return trees.map_tensors(close, result)


def _result(whole: Tensor, like: Spec, call: str, *, equalize: bool) -> Tensor:
    # Autograd needs all rows of the result on each rank, to give it its rows of the gradient.
    if rows.is_cut(like) and whole.shape == like.shape and not whole.requires_grad:
        result: Tensor = rows.cut_like(whole, like)
    else:
        result = rows.result(whole, like)
    if equalize and isinstance(result, DTensor):
        _equalize(result, call)
    return result


def _equalize(tensor: DTensor, call: str) -> None:
    """Ranks may have different seeds."""
    if rows.is_labelled(spec := spec_of(tensor)) and rows.has_replicas(spec):
        rows.meet(spec, call)
        rows.equalize(tensor)


class _Opened:
    """An operand, and the whole tensor that stands for it in one call."""

    def __init__(self, tensor: DTensor, call: str, *, blank: bool) -> None:
        self.tensor, self._call = tensor, call
        self._copy = aliases.copy_of(tensor)
        # A call may write to its operand, which autograd allows only for a copy.
        self._gathered = rows.is_differentiable(tensor) or not spec_of(tensor).is_replicated()
        self.is_copy = self._gathered or self._copy is not None
        if self._copy is not None:
            self._copy.refresh(call)
        if not self._gathered:
            self.whole = local_of(tensor).detach()
        elif blank:
            self.whole = local_of(tensor).new_empty_strided(tensor.shape, tensor.stride())
        else:
            self.whole = rows.gather(tensor)
        self._geometry, self._history = self._current_geometry(), self.whole.grad_fn
        self._views = None if self._gathered else self._copy

    def refuse_new_shape(self) -> None:
        if self._current_geometry() != self._geometry:
            raise RuntimeError(
                f"`{self._call}` would change the shape or the memory of "
                f"{rows.describe(spec_of(self.tensor))} in place. Use the form of the call that "
                "returns a new tensor, or edit weights inside `isoshard.gathered(module, "
                "write=True)`."
            )

    def write_back(self, *, equalize: bool) -> None:
        tensor, spec = self.tensor, spec_of(self.tensor)
        aliases.before_write([tensor])
        recorded = self.whole.grad_fn is not self._history
        if recorded and rows.is_slice(tensor):
            self._write_slice_inside_autograd()
        elif recorded or not rows.is_labelled(spec):
            # Inside autograd. DTensor's own choice of a cut fails with fewer rows than ranks.
            source = rows.replicated(self.whole, spec)
            tensor.copy_(source.redistribute(placements=spec.placements))
        elif self._gathered:
            local_of(tensor).detach().copy_(rows.own_rows(self.whole.detach(), spec))
        if equalize:
            _equalize(tensor, self._call)
        if self._copy is not None:
            self._copy.write_back()
        aliases.after_write([tensor])

    def _write_slice_inside_autograd(self) -> None:
        """As in `p.data -= rate * p`, where few go on to differentiate the result."""
        tensor, spec = self.tensor, spec_of(self.tensor)
        if tensor.requires_grad and isinstance(tensor, torch.nn.Parameter):
            raise RuntimeError(
                f"`{self._call}` would edit {rows.describe(spec)} in place, inside autograd. Call "
                "it under torch.no_grad(), or use the form that returns a new tensor."
            )
        if not rows.is_sharded(spec):
            local_of(tensor).copy_(slices.TakeSlice.apply(self.whole, rows.split_of(spec)))
            rows.follow_local(tensor)
            return

        def refuse(gradient: Tensor) -> None:
            raise RuntimeError(
                f"`{self._call}` edited {rows.describe(spec)} in place, so it can't be "
                "differentiated. Use the form that returns a new tensor."
            )

        # The engine's buffers must stay outside autograd.
        local_of(tensor).detach().copy_(rows.own_rows(self.whole.detach(), spec))
        if not tensor.requires_grad:
            tensor.requires_grad_().register_hook(refuse)

    def view(self, view: Tensor, like: Spec) -> Tensor:
        result = rows.replicated(view, like)
        if not self.is_copy:
            return aliases.follow(result, self.tensor)
        if rows.is_labelled(spec_of(self.tensor)):
            self._views = self._views or aliases.WholeCopy(self.tensor, self.whole)
            vars(result)[aliases.COPY] = self._views
        return result

    def _current_geometry(self) -> object:
        whole = self.whole
        return whole.shape, whole.stride(), whole.storage_offset(), _memory(whole)


class _Effects(internals.DispatchMode):
    """What the operators of a call did. Its name doesn't tell: think of `dropout(inplace=True)`."""

    def __init__(self) -> None:
        super().__init__()
        self.random = False
        self._written: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.random |= torch.Tag.nondeterministic_seeded in op.tags
        self._written += trees.tensors(internals.written_arguments(op, args, kwargs or {}))
        return op(*args, **kwargs or {})

    def wrote(self, tensor: Tensor) -> bool:
        return any(_shares_memory(each, tensor) for each in self._written)


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.layout is torch.strided and _memory(first) == _memory(second)


def _memory(tensor: Tensor) -> int:
    return internals.storage_identity(tensor)
