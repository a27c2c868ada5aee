"""Sharded PyTorch training that gives the one-process result.

Names load on first use: pytest imports this package in every project that has it installed, and
must not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from isoshard.runtime.device import init as init
    from isoshard.runtime.mesh import mesh as mesh

_HOMES = {
    "init": "runtime.device",
    "mesh": "runtime.mesh",
    "spawn": "runtime.spawn",
    "check": "parity",
    "ShardedOptimizer": "optim",
    "ZeroRedundancyOptimizer": "optim",
    "clip_grad_norm_": "optim",
    "save": "checkpoint",
    "load": "checkpoint",
    "export": "checkpoint",
    "stream_weights": "checkpoint",
    "load_full_state_dict": "checkpoint",
    "full_state_dict": "checkpoint",
    "tensor_parallel": "parallel",
    "context_parallel": "parallel",
    "Precision": "sharding",
    "shard": "sharding",
    "materialize": "sharding",
    "microbatches": "sharding",
    "uneven": "sharding",
    "no_sync": "sharding",
    "gathered": "sharding",
    "collect": "sharding",
    "fully_shard": "sharding",
    "replicate": "sharding",
    "register_fsdp_forward_method": "sharding",
}
_SUBMODULES = ("comm", "nn", "quant", "testing")

__all__ = [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"isoshard.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'isoshard' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"isoshard.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
