"""Sharded PyTorch training that gives the one-process result.

Names load on first use: pytest imports this package in every project that has it installed, and
must not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from isoshard.parallelize import parallelize

if TYPE_CHECKING:
    from isoshard import checkpoint as checkpoint
    from isoshard import comm as comm
    from isoshard import integrations as integrations
    from isoshard import nn as nn
    from isoshard import quant as quant
    from isoshard import testing as testing
    from isoshard.checkpoint import WeightChannel as WeightChannel
    from isoshard.checkpoint import export as export
    from isoshard.checkpoint import full_state_dict as full_state_dict
    from isoshard.checkpoint import load as load
    from isoshard.checkpoint import load_full_state_dict as load_full_state_dict
    from isoshard.checkpoint import save as save
    from isoshard.checkpoint import stream_weights as stream_weights
    from isoshard.checkpoint.digests import digest as digest
    from isoshard.data.corpus import Corpus as Corpus
    from isoshard.launch.spawn import spawn as spawn
    from isoshard.launch.torchrun import elastic as elastic
    from isoshard.layout.packing import pack as pack
    from isoshard.layout.spec import Layout as Layout
    from isoshard.optim import ShardedOptimizer as ShardedOptimizer
    from isoshard.optim import ZeroRedundancyOptimizer as ZeroRedundancyOptimizer
    from isoshard.optim import clip_grad_norm_ as clip_grad_norm_
    from isoshard.optim import to_device as to_device
    from isoshard.optim import to_host as to_host
    from isoshard.parallel import context_parallel as context_parallel
    from isoshard.parallel import expert_parallel as expert_parallel
    from isoshard.parallel import pipeline_parallel as pipeline_parallel
    from isoshard.parallel import tensor_parallel as tensor_parallel
    from isoshard.parity import check as check
    from isoshard.run.rerun import Rerun as Rerun
    from isoshard.run.training import Run as Run
    from isoshard.runtime.device import init as init
    from isoshard.runtime.errors import AuditError as AuditError
    from isoshard.runtime.mesh import mesh as mesh
    from isoshard.sharding import Precision as Precision
    from isoshard.sharding import collect as collect
    from isoshard.sharding import forward_backward as forward_backward
    from isoshard.sharding import fully_shard as fully_shard
    from isoshard.sharding import gathered as gathered
    from isoshard.sharding import materialize as materialize
    from isoshard.sharding import microbatches as microbatches
    from isoshard.sharding import no_sync as no_sync
    from isoshard.sharding import register_fsdp_forward_method as register_fsdp_forward_method
    from isoshard.sharding import replicate as replicate
    from isoshard.sharding import shard as shard
    from isoshard.sharding import uneven as uneven

_HOMES = {
    "init": "runtime.device",
    "mesh": "runtime.mesh",
    "spawn": "launch.spawn",
    "elastic": "launch.torchrun",
    "Layout": "layout.spec",
    "check": "parity",
    "Run": "run.training",
    "Corpus": "data.corpus",
    "Rerun": "run.rerun",
    "ShardedOptimizer": "optim",
    "ZeroRedundancyOptimizer": "optim",
    "clip_grad_norm_": "optim",
    "to_host": "optim",
    "to_device": "optim",
    "pack": "layout.packing",
    "WeightChannel": "checkpoint",
    "save": "checkpoint",
    "load": "checkpoint",
    "export": "checkpoint",
    "stream_weights": "checkpoint",
    "load_full_state_dict": "checkpoint",
    "full_state_dict": "checkpoint",
    "digest": "checkpoint.digests",
    "AuditError": "runtime.errors",
    "tensor_parallel": "parallel",
    "context_parallel": "parallel",
    "expert_parallel": "parallel",
    "pipeline_parallel": "parallel",
    "Precision": "sharding",
    "shard": "sharding",
    "materialize": "sharding",
    "microbatches": "sharding",
    "forward_backward": "sharding",
    "uneven": "sharding",
    "no_sync": "sharding",
    "gathered": "sharding",
    "collect": "sharding",
    "fully_shard": "sharding",
    "replicate": "sharding",
    "register_fsdp_forward_method": "sharding",
}
_SUBMODULES = ("checkpoint", "comm", "integrations", "nn", "quant", "testing")

__all__ = ["parallelize", *_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"isoshard.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'isoshard' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"isoshard.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
