"""Whole weights outside a forward pass: `gathered` and `model.apply`."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from isoshard.runtime import internals, marks
from isoshard.runtime.absent import Absent
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import init as current_device
from isoshard.sharding.core.bucket import Hold
from isoshard.sharding.core.param import Site
from isoshard.sharding.core.session import Model
from isoshard.sharding.module import forms, rebuild, whole
from isoshard.sharding.module.managed import (
    ManagedParam,
    managed_param,
    managed_params,
    meta_error,
    state_of,
)


@contextlib.contextmanager
def gathered(module: nn.Module, *, write: bool = False) -> Iterator[None]:
    """Make the parameters of `module` and its children whole inside the block.

    They can be read and differentiated through, and forward passes don't gather them again. With
    `write`, they are private copies in the model's own dtype, and the first rank's edits are
    kept when the block ends without an error. All ranks enter the block.
    """
    params = managed_params(module.parameters())
    with contextlib.ExitStack() as stack:
        if write and params:
            editor = stack.enter_context(WeightEditor(module, "gathered(write=True)").running())
            for managed in params:
                editor.open(managed.state.param)
        elif not write:
            by_engine: dict[Model, list[ManagedParam]] = defaultdict(list)
            for managed in params:
                by_engine[managed.engine].append(managed)
            for engine, group in by_engine.items():
                stack.enter_context(_unsharded(engine, group))
        yield


@contextlib.contextmanager
def _unsharded(engine: Model, params: list[ManagedParam]) -> Iterator[None]:
    session, states = params[0].session, [managed.state for managed in params]
    buckets = list(dict.fromkeys(managed.bucket for managed in params))
    with contextlib.ExitStack() as stack:
        for state in states:
            state.swap_in()
            stack.callback(state.swap_out)
        stack.callback(session.registry.notice_freezing, states)
        with session.running(engine, ("gathered", buckets[0].number), "gathered"):
            for bucket in buckets:
                session.unshard(bucket)
                bucket.hold(Hold.GATHERED)
                stack.callback(bucket.release, Hold.GATHERED)
        yield
    # In common memory, a rank that went on to write would change what the others still read.
    with session.running(engine, "the end of gathered", "the end of gathered"):
        pass


def apply(module: nn.Module, original: Any, fn: Callable[[nn.Module], None]) -> nn.Module:
    """`module.apply(fn)`, with one module's weights whole at a time."""
    with WeightEditor(module, "model.apply").running() as editor:
        for each in children_first(module, repeat=True):
            editor.visit(each, fn)
    return module


class WeightEditor:
    """Puts private whole copies of parameters in their modules, and writes them back."""

    @never_compiled
    def __init__(
        self,
        model: nn.Module,
        call: str,
        *,
        blank: set[Tensor] | None = None,
    ) -> None:
        """With `blank`, only those parameters are written, and all ranks write the same values."""
        rebuild.unexpose(model)
        self._call = call
        self._writable = blank and {param for param in blank if not isinstance(param, Absent)}
        self._untouched = set(self._writable or ())
        self.unfilled = set(self._untouched)
        self._open: dict[Tensor, Tensor] = {}
        self._sites: dict[Tensor, list[Site]] = defaultdict(list)
        for table in map(internals.parameter_table, model.modules()):
            for key, param in table.items():
                if param is not None:
                    self._sites[param].append((table, key))
        self._sessions = {m.session: m.suppliers for m in managed_params(model.parameters())}

    @contextlib.contextmanager
    def running(self) -> Iterator["WeightEditor"]:
        if outer := next(filter(None, (each.editor for each in self._sessions.values())), None):
            yield cast(WeightEditor, outer)  # it writes the edits back when it ends
            return
        for session in self._sessions:
            session.meet(self._call)
            if session.block or any(b.is_held(Hold.GATHERED) for b in session.registry.buckets()):
                raise RuntimeError(
                    f"{self._call} can't be used inside `{session.block or 'gathered'}`, where "
                    "other ranks may be reading the weights. Edit them outside that block."
                )
        for suppliers in self._sessions.values():
            suppliers.editor = self
        try:
            yield self
            self._commit()
        finally:
            self._close()
            for suppliers in self._sessions.values():
                suppliers.editor = None

    def visit(self, module: nn.Module, fn: Callable[[nn.Module], None]) -> None:
        already = bool(self._open)
        for param in list(module.parameters(recurse=False)):
            self.open(param)
        fn(module)
        if not already:
            self._commit()

    @never_compiled
    def open(self, param: Tensor) -> Tensor:
        """The whole copy of `param`, which its modules hold until it is written back."""
        state, split = state_of(param), marks.split_of(param)
        param = param if state is None else state.param
        if state is None and split is None and self._writable is None:
            return param
        if param in self._open or any(param is copy for copy in self._open.values()):
            return self._open.get(param, param)
        with internals.unobserved():
            copy = forms.edited_copy(param, self._read(param))
        self._open[param] = copy
        self._place(param, copy)
        return copy

    def _read(self, param: Tensor) -> Tensor:
        if isinstance(param, Absent):  # an initializer may write to it beside others
            return torch.zeros(param.shape, dtype=param.dtype, device=current_device())
        if param in self._untouched:
            self._untouched.remove(param)
            return poison(torch.empty(param.shape, dtype=param.dtype, device=current_device()))
        if (managed := managed_param(param)) is None:
            return whole.whole_of(param)
        if not managed.has_bucket:
            raise meta_error(managed.name)
        state = managed.state
        managed.session.meet(f"{self._call}, reading `{state.name}`")
        return whole.whole_of(state.param)

    @never_compiled
    def _commit(self) -> None:
        if self._open and self._writable is None:
            for session in self._sessions:
                session.meet(f"the end of {self._call}")
        for param, copy in self._open.items():
            if self._writable is None or param in self._writable:
                with torch.no_grad():
                    self._write(param, copy)
        self._close()

    def _write(self, param: Tensor, copy: Tensor) -> None:
        state, split = state_of(param), marks.split_of(param)
        sites = self._sites_of(param)
        values = next((table[key] for table, key in sites if table[key] is not copy), copy)
        if (
            values is None
            or values.shape != param.shape
            or (values is not copy and state_of(values))
        ):
            raise RuntimeError(
                f"`{state.name if state else sites[0][1]}` was removed, tied or resized in "
                f"{self._call}, which can change only values. Do that before calling shard."
            )
        if self._writable is not None and not has_poison(values):
            self.unfilled.discard(param)
        trainable, values = values.requires_grad, split.cut(values) if split else values
        if state is None:
            marks.local(param).copy_(values)
            param.requires_grad_(trainable)
            return
        if self._writable is None:  # ranks may have drawn different random numbers
            values = whole.broadcast(state, values.to(state.dtype))
        state.local.copy_(state.own_rows(values))
        increment_version(state.plain)
        if trainable != state.trainable:
            param.requires_grad_(trainable)

    @never_compiled
    def _close(self) -> None:
        for param in self._open:
            self._place(param, param)
        self._open.clear()

    def _place(self, param: Tensor, tensor: Tensor) -> None:
        for table, key in self._sites_of(param):
            table[key] = tensor

    def _sites_of(self, param: Tensor) -> list[Site]:
        state = state_of(param)
        return self._sites[param] if state is None else state.sites


def children_first(module: nn.Module, *, repeat: bool) -> list[nn.Module]:
    """The order of `nn.Module.apply`, which visits a shared module once for each parent."""
    order = [m for child in module.children() for m in children_first(child, repeat=repeat)]
    return [*(order if repeat else dict.fromkeys(order)), module]


def poison(tensor: Tensor) -> Tensor:
    """Fill with NaN where the dtype has one, to show later whether anything wrote to it."""
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


def has_poison(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not internals.faking() and bool(tensor.isnan().any())
