"""Optimizers and clipping that give the one-process update."""

from isoshard.optim.clip import clip_grad_norm_
from isoshard.optim.moving import to_device, to_host
from isoshard.optim.optimizer import ShardedOptimizer

ZeroRedundancyOptimizer = ShardedOptimizer

__all__ = ["ShardedOptimizer", "ZeroRedundancyOptimizer", "clip_grad_norm_", "to_device", "to_host"]
