"""Built-in and Hugging Face language models, behind the same few functions."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isoshard.cli.errors import InputError, blaming_input
from isoshard.cli.llama import Llama
from isoshard.cli.shapes import SHAPES


def optional(library: str, purpose: str) -> Any:
    try:
        return import_module(library)
    except ImportError as error:
        raise InputError(f"{purpose} needs {library}. Run: pip install 'isoshard[hf]'") from error


def transformers(name: str) -> Any:
    built_in = ", ".join(SHAPES)
    return optional("transformers", f"{name!r} is not built in ({built_in}), so it")


def config_of(name: str) -> Any:
    """A Hugging Face model's configuration. Code that comes with a model is never run."""
    with blaming_input(f"open the model {name!r}", OSError, ValueError):
        config = transformers(name).AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) not in transformers(name).MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{name!r} is a {config.model_type} model, not a causal language model.")
    return config


def build(name: str) -> nn.Module:
    """The model in fp32 with random weights, on the default device."""
    if name in SHAPES:
        return Llama(SHAPES[name])
    return transformers(name).AutoModelForCausalLM.from_config(config_of(name), dtype=torch.float32)


def vocabulary(name: str) -> int:
    if name in SHAPES:
        return SHAPES[name].vocabulary
    return config_of(name).get_text_config().vocab_size


def check_length(name: str, length: int, option: str) -> None:
    if name not in SHAPES:
        most = getattr(config_of(name).get_text_config(), "max_position_embeddings", None)
        if most and 0 < most < length:
            raise InputError(f"{name} reads at most {most} tokens at once. Lower {option}.")


def loss(model: nn.Module, tokens: Tensor, *, built_in: bool) -> Tensor:
    """The mean loss of predicting each of `tokens` [batch, length + 1] from those before it."""
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    logits = model(inputs) if built_in else model(input_ids=inputs, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
