"""What stock optimizers need before a step on sharded parameters."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_job
from isoshard.sharding.fingerprint import fingerprint
from isoshard.sharding.module.assigned import Assignments
from isoshard.sharding.module.engine import Engine, engine_of
from isoshard.sharding.module.forms import StandIn
from isoshard.sharding.module.managed import managed_param, managed_params
from isoshard.sharding.module.parameter import ShardedParameter
from isoshard.tensor.optimizers import StateCutter

_NEED_WHOLE_TENSORS = (torch.optim.Adafactor, torch.optim.Muon)


class OptimizerHook:
    """Watches every optimizer's step until it is closed with the job."""

    def __init__(self) -> None:
        current_job().once("optimizer state", StateCutter)
        self._states: weakref.WeakKeyDictionary[Optimizer, object] = weakref.WeakKeyDictionary()
        self._gradients: weakref.WeakKeyDictionary[Optimizer, list[Assignments]]
        self._gradients = weakref.WeakKeyDictionary()
        self.close = register_optimizer_step_pre_hook(self._before_step).remove

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # `load_state_dict` replaces `state`, and torch has no global hook for it.
        if self._states.get(optimizer) is not optimizer.state:
            self._prepare(optimizer)
        for assignments in self._gradients[optimizer]:
            assignments.refuse_lost_writes()

    def _prepare(self, optimizer: Optimizer) -> None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        _refuse_stand_ins(params)
        engines = list(dict.fromkeys(map(engine_of, managed_params(params))))
        if any(isinstance(param, ShardedParameter) for param in params):
            _advise(optimizer)
            _refuse_strangers(params, engines)
        self._gradients[optimizer] = [engine.assigned["grad"] for engine in engines]
        self._states[optimizer] = optimizer.state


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
            stacklevel=6,
        )
