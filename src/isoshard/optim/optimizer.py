"""`ShardedOptimizer`: the `torch.optim.Optimizer` interface, over a `Stepper`."""

import copy
import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.optim import Optimizer

from isoshard import sharding
from isoshard.optim import consolidation, entries, kinds
from isoshard.optim.kinds import options_of
from isoshard.optim.stepper import ParamGroup, Stepper
from isoshard.runtime import internals, marks
from isoshard.runtime.absent import holder_of
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_device
from isoshard.runtime.marks import this_rank
from isoshard.tensor.optimizers import parameters


class ShardedOptimizer(Optimizer, Joinable):
    """Any torch optimizer, with its state divided between the ranks and the one-process update.

    torch's elementwise optimizers run on each rank's shards. Any other gets each tensor whole, on
    one rank. Plain parameters are taken for replicas, as under DDP, and each is stepped by one
    rank, which sends the result to the rest. All ranks make the same calls.

    Args:
        params: Parameters, named parameters or groups, as for any optimizer.
        optimizer_class: The optimizer to run. It is called with groups and `defaults`.
        process_group: The ranks on which plain parameters are replicas. By default all; but
            beside a sharded model's parameters, each rank steps its own plain ones.
        parameters_as_bucket_view: Accepted for torch's signature; it has no effect.
        overlap_with_ddp: Must be False.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: Callable[..., Optimizer],
        process_group: dist.ProcessGroup | None = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> None:
        if not callable(optimizer_class):
            raise TypeError(
                "optimizer_class must be a class such as torch.optim.AdamW, not an instance of "
                f"{type(optimizer_class).__name__}."
            )
        if overlap_with_ddp or defaults.get("differentiable"):
            name = "overlap_with_ddp" if overlap_with_ddp else "differentiable"
            raise ValueError(f"ShardedOptimizer does not support {name}=True. Leave it out.")
        kinds.refuse_closure_loops(kinds.class_of(optimizer_class))
        self.process_group = process_group
        self._factory = functools.partial(optimizer_class, **defaults)
        self._given: list[ParamGroup] = []
        self._started = False  # whether any state has come from a step or a load
        self._consolidated: dict[Any, Any] | None = None
        Joinable.__init__(self)
        Optimizer.__init__(self, params, {})
        self._replicas = _replicas(parameters(self), process_group)
        self._make_stepper()
        self.defaults = self.optim.defaults

    @property
    def optim(self) -> Optimizer:
        """This rank's instance of the wrapped class; the first, if there are several."""
        return self._stepper.optimizers[0]

    def add_param_group(self, param_group: ParamGroup) -> None:
        is_late = hasattr(self, "_stepper")
        if is_late:
            self._refresh()
        given = options_of(param_group) if isinstance(param_group, dict) else {}
        super().add_param_group(param_group)
        try:
            param_group["params"] = [_accepted(param) for param in param_group["params"]]
            if is_late:
                self._stepper.extend(self.param_groups, [given])
        except BaseException:
            self.param_groups.pop()
            raise
        self._given.append(given)
        if is_late:
            self._consolidated = None
            self._remember()

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Call `closure` once on every rank, and step. Keywords go to the wrapped optimizer."""
        Join.notify_join_context(self)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(kwargs, joined=False)
        return loss

    @never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or self._plain or sharding.open_block(self._samples):
            super().zero_grad(set_to_none)
            return
        sharding.complete_gradients("optimizer.zero_grad", self._samples)
        with internals.without_overrides():
            for group in self.param_groups:
                for param in group["params"]:
                    param.grad = None

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Copy all state to the host of the optimizer's rank number `to`, for its `state_dict`."""
        self._refuse_pipeline()
        ranks = self._ranks()
        if not isinstance(to, int) or not 0 <= to < len(ranks):
            raise ValueError(f"`to` must be a rank from 0 to {len(ranks) - 1}; got {to!r}.")
        self._refresh()
        self._consolidated = None
        state = consolidation.consolidate(self._stepper, ranks[to])
        self._consolidated = state if ranks[to] == this_rank() else None

    def state_dict(self) -> dict[str, Any]:
        """The one-process state, after `consolidate_state_dict`.

        Without that, an elementwise optimizer of a sharded model gives DTensors, as a stock one.
        """
        self._refuse_pipeline()
        state = self._consolidated
        if state is None:
            if self._stepper.owned:
                raise RuntimeError(
                    f"The optimizer's state is not consolidated on rank {this_rank()}. After the "
                    "step, call consolidate_state_dict(to=r) on all ranks and then state_dict() on "
                    "rank r; or use isoshard.save, which needs no rank to hold it all."
                )
            stepped = [binding for binding in self._stepper.bindings.values() if binding.state]
            state = {binding.param: consolidation.as_stock(binding) for binding in stepped}
            state |= consolidation.common_state(self._stepper)
        view, self.state = self.state, state  # type: ignore[assignment]
        try:
            return super().state_dict()
        finally:
            self.state = view

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a consolidated or stock optimizer's `state_dict`, given whole on every rank."""

        def seal(_: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
            return loaded | {"state": {key: _Sealed(x) for key, x in loaded["state"].items()}}

        with self.register_load_state_dict_pre_hook(seal):
            super().load_state_dict(state_dict)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return _StepForOthers(self)

    @property
    def join_device(self) -> torch.device:
        return current_device()

    @property
    def join_process_group(self) -> Any:
        return self.process_group or dist.group.WORLD

    def __getattr__(self, name: str) -> Callable[[], None]:
        """`train` and `eval`, if the wrapped class has them, as schedule-free optimizers do."""
        if name not in ("train", "eval") or not hasattr(self.optim, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def switch() -> None:
            self._refresh()
            sharding.before_write(self._samples)
            self._stepper.call(self.param_groups, name)

        return switch

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A ShardedOptimizer can't be pickled or copied, since other ranks hold part of it. Use "
            "isoshard.save, or consolidate_state_dict() and state_dict()."
        )

    def __setstate__(self, loaded: dict[str, Any]) -> None:
        """torch's `load_state_dict` calls this last, with the state keyed by our parameters."""
        before, self.param_groups = self.param_groups, loaded["param_groups"]
        state = {key: sealed.value for key, sealed in loaded["state"].items()}
        try:
            self._refresh()
            bindings = self._stepper.bindings
            self._restore(
                {p: consolidation.from_stock(bindings[p], state[p]) for p in bindings if p in state}
            )
        except BaseException:
            self.param_groups = before
            raise
        self._stepper.copy_options(self.param_groups)
        common = {key: value for key, value in state.items() if not isinstance(key, Tensor)}
        for optimizer in self._stepper.optimizers.values():
            optimizer.state.update(copy.deepcopy(common))
            # This lets the wrapped class upgrade state that an older version of it saved.
            optimizer.__setstate__(
                {"state": optimizer.state, "param_groups": optimizer.param_groups}
            )
        for group, inner in zip(self.param_groups, self.optim.param_groups, strict=True):
            group.update(options_of(inner))

    @never_compiled
    def _step(self, kwargs: Mapping[str, Any], *, joined: bool) -> None:
        self._refresh()
        sharding.complete_gradients("optimizer.step", self._samples)
        sharding.before_write(self._samples)
        self._started, self._consolidated = True, None
        self._stepper.step(self.param_groups, kwargs, joined=joined)

    def _restore(self, saved: Mapping[Tensor, Mapping[str, Any]]) -> None:
        self._refresh()
        bindings = self._stepper.bindings
        if kinds.class_of(self._factory) in kinds.ELEMENTWISE:
            for param in bindings:
                entries.require_elementwise(saved.get(param, {}), param)
        entries.restore(bindings.values(), saved, self.param_groups)
        self._started, self._consolidated = True, None

    def _make_stepper(self) -> None:
        self._stepper = Stepper(self._factory, self._replicas, self.param_groups, self._given)
        self.state = consolidation.StateView(self._stepper)  # type: ignore[assignment]
        self._remember()

    def _remember(self) -> None:
        """Record what `_refresh` compares with, and the few parameters that a step checks."""
        self._params = parameters(self)
        self._plain = [param for param in self._params if not sharding.is_sharded(param)]
        self._samples = sharding.representatives(self._params)
        self._locals = [weakref.ref(sharding.local_values(sample)) for sample in self._samples]
        self._traits = self._present_traits()

    def _present_traits(self) -> object:
        return (
            [(len(group["params"]), bool(group.get("fused"))) for group in self.param_groups],
            [(type(p), p.dtype, p.device, id(marks.local(p))) for p in self._plain],
        )

    def _refresh(self) -> None:
        """Catch up with `model.to(...)`, `materialize`, and edits of the groups."""
        params = parameters(self)
        same = len(params) == len(self._params) and all(map(operator.is_, params, self._params))
        moved = any(
            sharding.is_sharded(sample) and sharding.local_values(sample) is not local()
            for sample, local in zip(self._samples, self._locals, strict=True)
        )
        if same and not moved and self._traits == self._present_traits():
            return
        for group in self.param_groups:
            group["params"] = [_accepted(param) for param in group["params"]]
        if len(self.param_groups) != len(self._given) or (self._started and not same):
            raise RuntimeError(
                "The parameters in `param_groups` were changed, but each has its state on certain "
                "ranks. Use add_param_group, or make a new ShardedOptimizer."
            )
        if not self._started:
            self._make_stepper()
            return
        self._stepper.rebind(self.param_groups)
        self._remember()
        self._consolidated = None

    def _refuse_pipeline(self) -> None:
        if any(map(holder_of, self._params)):
            raise RuntimeError(
                "The optimizer's state lies on several pipeline stages, so it has no state_dict. "
                "Use isoshard.save and isoshard.load."
            )

    def _ranks(self) -> tuple[int, ...]:
        if self.process_group is not None:
            return self._replicas
        spread = {binding.placement.ranks for binding in self._stepper.bindings.values()}
        return tuple(sorted({this_rank()}.union(*spread)))


@dataclass
class _Sealed:
    """Opaque to torch's loader, which would cast whole tensors and move them to the device."""

    value: Any


class _StepForOthers(JoinHook):
    """A rank that has run out of inputs still steps the parameters that it owns."""

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self._optimizer = optimizer

    def main_hook(self) -> None:
        self._optimizer._step({}, joined=True)


def _accepted(param: Tensor) -> Tensor:
    param = sharding.as_parameter(param, refuse_stale=True)
    if sharding.is_foreign(param):
        raise TypeError(
            "ShardedOptimizer got a DTensor that is not a parameter of a live model from "
            "isoshard.shard. Shard the model with isoshard, or use a stock optimizer."
        )
    return param


def _replicas(params: list[Tensor], group: dist.ProcessGroup | None) -> tuple[int, ...]:
    """The ranks that hold the same plain parameters and gradients."""
    if group is not None:
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"process_group must be a group that rank {this_rank()} is in; got {group!r}. Make "
                "the optimizer only on the group's ranks, and give its options by keyword."
            )
        return tuple(dist.get_process_group_ranks(group))
    # What `shard` was told to ignore is not synchronised, and may differ between ranks.
    if not dist.is_initialized() or any(map(sharding.is_sharded, params)):
        return (this_rank(),)
    return tuple(range(dist.get_world_size()))
