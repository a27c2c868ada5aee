"""The model that a recipe names, in its layout."""

import torch
from torch import nn

import isoshard
from isoshard.cli import llama, models
from isoshard.cli.errors import blaming_input
from isoshard.cli.train import kernels, saving
from isoshard.cli.train.recipe import Recipe


def build_model(recipe: Recipe) -> nn.Module:
    """The model in its layout. No rank ever holds all of it, unless the stage says so."""
    models.check_length(recipe.model, recipe.length, "--length")
    if recipe.pretrained:
        models.check_unquantized(recipe.model)
    with torch.device("meta"):
        model = models.build(recipe.model)
        if not recipe.built_in:
            kernels.choose_attention(model)
        if recipe.checkpoint_activations and not recipe.compile:
            models.checkpoint_activations(model)
        if recipe.lora:
            model = models.with_lora(model, recipe.lora)
    precision = isoshard.Precision(
        compute=getattr(torch, str(recipe.dtype)),
        gather_format=recipe.gather_format,
        reduce_format=recipe.reduce_format,
        matmul_format=recipe.matmul_format,
        matmul_min_features=recipe.matmul_min_features or isoshard.Precision.matmul_min_features,
    )
    with blaming_input("lay the model out", ValueError):
        isoshard.parallelize(
            model,
            **recipe.layout.arguments,
            plan=llama.TENSOR_PLAN if recipe.built_in else None,
            exact=recipe.exact,
            transport=recipe.transport,
            precision=precision,
            offload=recipe.offload,
        )
    if not recipe.pretrained:
        with blaming_input(f"initialize {recipe.model!r}", ValueError):
            isoshard.materialize(model, seed=recipe.seed)
    else:
        folder = models.weights_folder(recipe.model)
        with blaming_input(f"load {recipe.model!r}", *saving.FILE_ERRORS):
            isoshard.load(folder, model)
    return model.train()
