"""Stock optimizers on sharded tensors: the library's one hook on optimizers' steps.

Note [Local steps]: dispatch costs more than a small tensor's arithmetic. torch's elementwise
optimizers first collect a group's weights, gradients and state in lists, and then compute on those.
So we put local tensors in the lists, and the same kernels run with no dispatch. Whatever is unusual
about a step leaves the lists alone.
"""

import itertools
import warnings
import weakref
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn, optim
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from isoshard.runtime import backports, internals, marks
from isoshard.runtime.absent import Absent, holder_of
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_job
from isoshard.runtime.errors import ExactnessWarning
from isoshard.tensor import reductions, rows
from isoshard.tensor.dispatch import ShardedTensor, shard_like

# Exactly these classes: a subclass may do anything in its `step`.
ELEMENTWISE = frozenset(
    {
        optim.Adadelta,
        optim.Adagrad,
        optim.Adam,
        optim.Adamax,
        optim.AdamW,
        optim.ASGD,
        optim.NAdam,
        optim.RAdam,
        optim.RMSprop,
        optim.Rprop,
        optim.SGD,
    }
)
_PLAIN = Tensor, nn.Parameter, Absent


class Guard:
    """What `shard` asks of one optimizer. Without `shard` there is nothing to ask."""

    def __init__(self, optimizer: Optimizer) -> None:
        """Raise if the optimizer can't step its parameters."""

    def before_step(self) -> None:
        """Raise if it can't do so now."""

    def lends(self, params: list[Tensor], group: Mapping[str, Any] | None) -> bool:
        """Ready `params` for a step of `group`, or for `zero_grad`, with overrides turned off.

        False if their uses must be dispatched.
        """
        return not params


class StepHooks:
    """Watches every optimizer's step until it is closed with the job."""

    def __init__(self) -> None:
        self.guard_class = Guard
        # For each optimizer, the `state` that it had when it was checked, and its guard.
        self._seen: weakref.WeakKeyDictionary[Optimizer, tuple[object, Guard]]
        self._seen = weakref.WeakKeyDictionary()
        self._hidden: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._handles = (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        )

    @staticmethod
    def install() -> "StepHooks":
        return current_job().once("step hooks", StepHooks)

    def close(self) -> None:
        reductions.clipping.clear()
        for handle in self._handles:
            handle.remove()

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # `load_state_dict` replaces `state`, and torch has no global hook for it.
        if optimizer not in self._seen or self._seen[optimizer][0] is not optimizer.state:
            self._seen[optimizer] = optimizer.state, self._prepare(optimizer)
        self._seen[optimizer][1].before_step()
        reductions.clipping.clear()
        self._hide_placeholders(optimizer)

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        reductions.clipping.clear()
        for param, gradient in self._hidden.pop(id(optimizer), ()):
            param.grad = gradient

    def _prepare(self, optimizer: Optimizer) -> Guard:
        guard = self.guard_class(optimizer)
        is_stock = not type(optimizer).__module__.startswith("isoshard.")
        if is_stock and any(isinstance(param, ShardedTensor) for param in parameters(optimizer)):
            _cut_state(optimizer)
            if optimizer not in self._seen:
                _warn_of_tails(optimizer)
            if type(optimizer) in ELEMENTWISE:
                local = _LocalStep(optimizer, guard)
                vars(optimizer)[internals.COLLECT_METHOD] = local.collect
                if not callable(vars(optimizer).get("zero_grad")):
                    vars(optimizer)["zero_grad"] = local.zero_grad
        return guard

    def _hide_placeholders(self, optimizer: Optimizer) -> None:
        """torch's optimizers step each tensor by itself, so they may skip other pipeline stages'.

        Another optimizer may couple tensors, as through a global norm. It sees them, and raises.
        """
        kind, params = type(optimizer), parameters(optimizer)
        is_tensorwise = kind.__module__.startswith("torch.optim") and kind is not optim.LBFGS
        if is_tensorwise and Absent in set(map(type, params)):
            absent = [p for p in params if isinstance(p, Absent) and holder_of(p)]
            self._hidden[id(optimizer)] = [(p, p.grad) for p in absent if p.grad is not None]
            for param in absent:
                param.grad = None


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return list(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))


def _cut_state(optimizer: Optimizer) -> None:
    """It may have been loaded whole, or from a file of plain DTensors."""
    with internals.without_overrides():
        for param, state in optimizer.state.items():
            if not isinstance(param, ShardedTensor):
                continue
            for key, value in state.items():
                if isinstance(value, Tensor) and value.ndim and value.shape == param.shape:
                    state[key] = shard_like(value, param, f"loading the optimizer's {key}")


def _warn_of_tails(optimizer: Optimizer) -> None:
    if any(marks.tails_matter(p, own) for own in optimizer.param_groups for p in own["params"]):
        name = type(optimizer).__name__
        warnings.warn(
            f"slices: on the CPU, {name} rounds a slice's last elements differently if it is "
            "fused or has 16-bit weights. For the same bits on any rank count, use "
            f"isoshard.ShardedOptimizer(params, {name}, ...).",
            ExactnessWarning,
            stacklevel=6,
        )


class _LocalStep:
    """Two methods for an instance of an elementwise optimizer. See Note [Local steps]."""

    def __init__(self, optimizer: Optimizer, guard: Guard) -> None:
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)  # no cycle, so `del` frees it
        self._collect = getattr(type(optimizer), internals.COLLECT_METHOD)
        self._guard = guard

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        optimizer = self._optimizer()
        params = parameters(optimizer)
        if not set_to_none or (leaves := self._leaves(params, None)) is None:
            type(optimizer).zero_grad(optimizer, set_to_none)
            return
        with internals.without_overrides():
            for param, leaf in zip(params, leaves, strict=True):
                param.grad = None
                if leaf is not param:
                    leaf.grad = None

    def collect(self, group: dict[str, Any], *lists: list[Any]) -> Any:
        # The compiler would take local tensors for ones that it has prepared for its own step.
        is_compiled = backports.is_compiling() or internals.compiler_callback() is not None
        return self._fill(group, lists, is_usual=not is_compiled)

    @never_compiled
    def _fill(self, group: dict[str, Any], lists: tuple[list[Any], ...], *, is_usual: bool) -> Any:
        optimizer = self._optimizer()
        # After a step with momentum, SGD files its buffers under the tensors in these lists.
        is_usual &= not (type(optimizer) is optim.SGD and group["momentum"])
        is_usual &= not group["differentiable"]
        is_usual &= not any(isinstance(option, DTensor) for option in group.values())
        if is_usual and (leaves := self._leaves(group["params"], group)) is not None:
            with internals.without_overrides():
                found = self._collect_leaves(group, leaves, lists)
            if found is not None:
                return found[0]
            for each in lists:
                each.clear()
        return self._collect(optimizer, group, *lists)

    def _leaves(self, params: list[Any], group: dict[str, Any] | None) -> list[Tensor] | None:
        """The tensors that have the gradients. See Note [Slices are differentiated locally]."""
        leaves = [rows.local_of(p) if type(p) is ShardedTensor else p for p in params]
        if not all(rows.is_unsharded_slice(p) for p in params if type(p) is ShardedTensor):
            return None
        shards = [leaf for leaf in leaves if type(leaf) not in _PLAIN]
        return leaves if self._guard.lends(shards, group) else None

    def _collect_leaves(
        self, group: dict[str, Any], leaves: list[Tensor], lists: tuple[list[Any], ...]
    ) -> tuple[Any] | None:
        """None if some state is missing, or is not cut as its parameter is."""
        optimizer, stepped, used, states = self._optimizer(), [], [], {}
        for param, leaf in zip(group["params"], leaves, strict=True):
            if (gradient := leaf.grad) is not None:
                states[leaf] = state = optimizer.state.get(param)
                if gradient.is_sparse or not (state or type(optimizer) is optim.SGD):
                    return None
                stepped.append(param)
                used.append(leaf)
        owner = SimpleNamespace(state=states, defaults=optimizer.defaults)
        result = self._collect(owner, group | {"params": used}, *lists)
        specs, written = internals.specs_or_none(stepped), [lists[0]]
        for entries in lists[2:]:  # after the weights and their gradients
            own = internals.specs_or_none(entries)
            if own == specs:
                written.append(entries)
            elif any(own) or any(map(Tensor.dim, entries)):  # they are not step counts either
                return None
        increment_version(stepped)
        for entries in lists:
            entries[:] = internals.local_tensors(entries)
        if group.get("fused"):  # its kernels don't count their writes
            increment_version([tensor for entries in written for tensor in entries])
        return (result,)
