"""The optimizers that a recipe names, and their step."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import isoshard
from isoshard.train import models
from isoshard.train.recipe import Recipe


def build_optimizers(recipe: Recipe, model: nn.Module) -> dict[str, Optimizer]:
    """By their names in a checkpoint. Each one's first group has weight decay, and no other."""
    in_blocks = {module for block in models.blocks(model) for module in block.modules()}
    matrices: list[Tensor] = []
    decayed: list[Tensor] = []
    spared: list[Tensor] = []
    for name, param in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if not param.requires_grad:
            continue
        if param.ndim < 2 or "bias" in leaf or "norm" in type(module).__name__.lower():
            spared.append(param)
        elif recipe.optimizer == "muon" and module in in_blocks and _multiplies(module, leaf):
            matrices.append(param)
        else:
            decayed.append(param)
    optimizers: dict[str, Optimizer] = {}
    if decayed or spared:
        groups = [{"params": decayed}, {"params": spared}]
        optimizers["optimizer"] = isoshard.ShardedOptimizer(groups, torch.optim.AdamW, fused=True)
    if matrices:  # Its updates are scaled to the size of AdamW's, so that one rate serves both.
        optimizers["muon"] = isoshard.ShardedOptimizer(
            matrices, torch.optim.Muon, adjust_lr_fn="match_rms_adamw"
        )
    return optimizers


def update(recipe: Recipe, optimizers: dict[str, Optimizer], lr: float) -> None:
    """Step, and clear the gradients. The recipe's hyperparameters replace a checkpoint's."""
    for optimizer in optimizers.values():
        for index, group in enumerate(optimizer.param_groups):
            group.update(lr=lr, weight_decay=0.0 if index else recipe.weight_decay)
            if "betas" in group:
                group["betas"] = recipe.betas
        optimizer.step()
        optimizer.zero_grad()


def _multiplies(module: nn.Module, name: str) -> bool:
    """Whether this parameter is a linear map's matrix: no table, filter or stack of experts."""
    is_matrix = name == "weight" and module.get_parameter(name).ndim == 2
    return is_matrix and not isinstance(module, nn.Embedding)
