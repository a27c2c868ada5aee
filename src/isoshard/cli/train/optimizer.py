"""The optimizer that a recipe names, and its hyperparameters at each step."""

import torch
from torch import nn
from torch.optim import Optimizer

import isoshard
from isoshard.cli.train.recipe import Recipe


def build_optimizer(recipe: Recipe, model: nn.Module) -> Optimizer:
    trained = [param for param in model.parameters() if param.requires_grad]
    return isoshard.ShardedOptimizer(trained, torch.optim.AdamW, fused=True)


def set_hyperparameters(recipe: Recipe, optimizer: Optimizer, step: int) -> float:
    """Apply the recipe's values for this step, over any from a checkpoint. Returns the rate."""
    lr = recipe.learning_rate(step)
    optimizer.param_groups[0].update(lr=lr, weight_decay=recipe.weight_decay)
    return lr
