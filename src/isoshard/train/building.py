"""The model that a recipe names, in its layout, with its tokenizer and its folder."""

from functools import cache
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

import isoshard
from isoshard.runtime.inputs import blaming_input
from isoshard.runtime.seeding import seeded
from isoshard.sharding import default_initializer
from isoshard.train import llama, models, progress, saving
from isoshard.train.base import Base
from isoshard.train.recipe import Recipe

_SMALL = 1 << 16  # elements


def build_tokenizer(recipe: Recipe) -> Any:
    """None for a built-in model, which reads bytes."""
    return models.tokenizer_of(recipe.model, recipe.chat_template, recipe.tokenizer)


def open_base(recipe: Recipe, tokenizer: Any) -> Base | None:
    """What the output takes from a Hugging Face model's folder. None for a built-in model."""
    if recipe.built_in:
        return None
    base = Base(recipe.model, pretrained=recipe.pretrained)
    if recipe.tokenizer:
        base.take_special_tokens(tokenizer)
    if base.has_encoder:
        progress.say(
            f"Warning: only the decoder of {recipe.model} is trained, with no input from its "
            "encoder."
        )
    if names := base.untrained:
        parts = sorted({".".join(name.split(".")[:2]) for name in names})
        progress.say(f"{len(names):,} tensors are not trained, and stay: {', '.join(parts[:6])}")
    return base


def build_model(recipe: Recipe) -> nn.Module:
    """The model in its layout. No rank ever holds all of it, unless the stage says so."""
    models.check_length(recipe.model, recipe.length, "--length")
    if recipe.pretrained:
        models.check_unquantized(recipe.model)
    with torch.device("meta"):
        model = models.build(recipe.model)
        if recipe.from_scratch:  # XLNet makes its weights on the host, where they'd pass for set.
            model.to("meta")
        if recipe.tokenizer:  # The config's padding may be a word of that, and must learn too.
            cast(Any, model).get_input_embeddings().padding_idx = None
        if not recipe.built_in:
            with progress.warnings_as_lines():
                isoshard.integrations.transformers.adopt(model)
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
    with blaming_input("lay the model out", ValueError), progress.warnings_as_lines():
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
        _initialize(recipe, model)
    else:
        folder = models.weights_folder(recipe.model)
        with blaming_input(f"load {recipe.model!r}", *saving.FILE_ERRORS):
            isoshard.load(folder, model)
    return model.train()


def _initialize(recipe: Recipe, model: nn.Module) -> None:
    """Some models set a tensor only in a constructor, as Apertus does its activations'."""
    usual, names = default_initializer(model), {module: n for n, module in model.named_modules()}

    def drop_large(module: nn.Module, name: str, param: nn.Parameter) -> Any:
        return nn.Parameter(param.to("meta")) if param.numel() > _SMALL else None

    @cache
    def constructed() -> nn.Module:
        with register_module_parameter_registration_hook(drop_large), seeded(recipe.seed):
            return models.build(recipe.model)

    def init(module: nn.Module) -> None:
        usual(module)
        for name, tensor in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ):
            if tensor.numel() <= _SMALL and tensor.isnan().any():  # NaN marks what has no value.
                tensor.copy_(getattr(constructed().get_submodule(names[module]), name))

    with blaming_input(f"initialize {recipe.model!r}", ValueError):
        isoshard.materialize(model, init=init, seed=recipe.seed)
