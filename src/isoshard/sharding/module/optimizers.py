"""What stock optimizers need before a step on sharded parameters."""

import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isoshard.runtime import marks
from isoshard.sharding import access
from isoshard.sharding.fingerprint import fingerprint
from isoshard.sharding.module.engine import Engine, engine_of
from isoshard.sharding.module.forms import StandIn
from isoshard.sharding.module.managed import managed_param, managed_params
from isoshard.sharding.module.parameter import ShardedParameter
from isoshard.tensor import reductions
from isoshard.tensor.optimizers import ELEMENTWISE, Guard, parameters

_NEED_WHOLE_TENSORS = (torch.optim.Adafactor, torch.optim.Muon)


class ShardGuard(Guard):
    def __init__(self, optimizer: Optimizer) -> None:
        params = parameters(optimizer)
        _refuse_stand_ins(params)
        engines = list(dict.fromkeys(map(engine_of, managed_params(params))))
        if any(isinstance(param, ShardedParameter) for param in params):
            _advise(optimizer)
            _refuse_strangers(params, engines)
        self._engines = weakref.WeakSet(engines)
        exact = [engine.session.executor for engine in engines if engine.config.settings.exact]
        self._warn = exact[0].warn_inexact if exact else None
        if self._warn and (reason := _why_inexact(optimizer)):
            name = type(optimizer).__name__
            remedy = f"Use isoshard.ShardedOptimizer(params, {name}, ...)."
            self._warn("optimizer", f"{name} {reason}. {remedy}")

    def before_step(self) -> None:
        for engine in self._engines:
            engine.refuse_parked()
            engine.assigned["grad"].refuse_lost_writes()
        if self._warn and reductions.clipping.seen:
            self._warn(
                "clipping",
                "a sharded tensor was scaled after its norm or sum was taken, as torch's clipping "
                "does. Use isoshard.clip_grad_norm_.",
            )

    def lends(self, params: list[Tensor], group: Mapping[str, Any] | None) -> bool:
        if not set(map(type, params)) <= {ShardedParameter}:
            return False
        samples = managed_params(access.representatives(params))
        for managed in samples:
            suppliers = managed.suppliers
            in_use = managed.session.computing or suppliers.editor or suppliers.method
            if in_use or managed.open_block():
                return False
        for managed in samples:
            managed.complete_gradient()
            if group is not None:
                managed.before_write()
        return True


def _why_inexact(optimizer: Optimizer) -> str | None:
    """See Note [Vector tails]."""
    if type(optimizer).__module__.startswith("isoshard."):
        return None
    if type(optimizer) not in ELEMENTWISE:
        return "is not known to treat each element alone"
    for group in optimizer.param_groups:
        for param in group["params"]:
            if isinstance(param, ShardedParameter) and marks.has_tails(param, group):
                return "rounds a CPU shard's last elements differently if fused, or in 16 bits"
    return None


def _refuse_stand_ins(params: list[Tensor]) -> None:
    if stand_ins := [param for param in params if isinstance(param, StandIn)]:
        managed = managed_param(stand_ins[0])
        raise RuntimeError(
            f"This optimizer holds a whole copy of `{managed.name if managed else 'a weight'}`, "
            "taken inside `gathered`, `model.apply` or a pass, so its steps would be lost. Collect "
            "the parameters outside those, as with `model.named_parameters()`."
        )


def _refuse_strangers(params: list[Tensor], engines: list[Engine]) -> None:
    """Such as a head, or a loss's temperature, that lies outside the sharded model.

    Their gradients may be equal, as when DDP reduces them or every rank has the same batch.
    """
    ignored = set().union(*(engine.ignored_params() for engine in engines))
    ordinary = [p for p in params if type(p) in (nn.Parameter, Tensor) and p.requires_grad]
    strangers = [param for param in ordinary if param not in ignored]
    if not strangers:
        return
    for engine in engines:
        if len(engine.config.topology.batch_ranks) == 1:
            continue
        digest = fingerprint([param.grad for param in strangers], read_devices=True)
        if not engine.session.group.all_equal(digest):
            raise RuntimeError(
                f"This optimizer steps {len(strangers)} parameter(s) outside the sharded model, "
                f"the first of shape {list(strangers[0].shape)}. isoshard does not reduce their "
                "gradients, which differ between ranks. Shard their module too; or, if ranks "
                "should train them apart, give them their own optimizer."
            )


def _advise(optimizer: Optimizer) -> None:
    if isinstance(optimizer, _NEED_WHOLE_TENSORS):
        name = type(optimizer).__name__
        warnings.warn(
            f"{name} needs whole tensors, so on shards every rank gathers each one and repeats "
            f"the work. Use isoshard.ShardedOptimizer(params, {name}, ...).",
            stacklevel=7,
        )
