"""Folding peft's adapters into the weights that they adapt, by peft's own rules."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.checkpoint import adapters
from isoshard.checkpoint.errors import listing
from isoshard.checkpoint.names import is_adapted, is_peft, is_replaced
from isoshard.runtime import internals


def layers(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost layers that have adapters, by path. Raises if the model can't be merged."""
    found: dict[str, nn.Module] = {}
    inside: tuple[str, ...] = ()
    for path, module in model.named_modules(remove_duplicate=False):
        with _refusing(path or type(module).__name__):
            _check(module)
        if (is_adapted(module) or _has_tokens(module)) and not path.startswith(inside):
            found[path], inside = module, (f"{path}.",)
    return found


def base_state(layer: Any) -> dict[str, Tensor]:
    """The state of the layer that would be there without adapters, under its keys there."""
    layer = layer.token_adapter if _has_tokens(layer) else layer
    base = type(layer).get_base_layer(layer)
    state = base.state_dict(keep_vars=True)
    for path, inner in base.named_children():
        if is_adapted(inner):  # such as the output projection of an adapted MultiheadAttention
            state = {key: value for key, value in state.items() if not key.startswith(f"{path}.")}
            state |= {f"{path}.{key}": value for key, value in base_state(inner).items()}
    return state


def merged(name: str, layer: nn.Module, wholes: Mapping[Tensor, Tensor]) -> dict[str, Tensor]:
    """`base_state` with the active adapters folded in, under the layer's `name`.

    `wholes` has a private copy of each of the layer's parameters and buffers, and is overwritten.
    """
    twin = adapters.twin(layer, wholes, {})
    before = {key: value.shape for key, value in base_state(twin).items()}
    with _refusing(name), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(All adapters are|Already following adapters were)")
        if not twin.disable_adapters:
            _merge(twin)
        state = {key: value.detach() for key, value in base_state(twin).items()}
        if new := [key for key, value in state.items() if before.get(key) != value.shape]:
            raise ValueError(f"the base layer has no room for {listing(new)}")
    return {f"{name}.{key}": value for key, value in state.items()}


def _merge(layer: Any) -> None:
    if hasattr(type(layer), "unload_and_optionally_merge_module"):  # it sees to its inner layers
        layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    elif any(is_adapted(inner) for inner in layer.base_layer.modules()):
        raise TypeError("its base layer has adapters of its own")
    else:
        layer.merge()


def _has_tokens(module: nn.Module) -> bool:
    return is_peft(module, "utils.other", "TrainableTokensWrapper")


def _learns_prompts(module: Any) -> bool:
    if is_peft(module, "peft_model", "PeftModel"):
        return any(config.is_prompt_learning for config in module.peft_config.values())
    return is_peft(module, "tuners.adaption_prompt.model", "AdaptionPromptModel")


def _check(module: Any) -> None:
    if is_peft(module, "mixed_model", "PeftMixedModel"):
        raise TypeError("it mixes kinds of adapter")
    if is_peft(module, "tuners.xlora.model", "XLoraModel"):
        raise TypeError("X-LoRA weighs its adapters anew for each token")
    if _learns_prompts(module):  # before 0.22, peft's own check passes these
        raise TypeError("a learned prompt is no change of weights")
    if is_replaced(module) and any(map(is_adapted, module.modules())):
        raise TypeError("it is one of `modules_to_save`, and has adapters too")
    if check := getattr(type(module), internals.PEFT_MERGE_CHECK, None):
        with warnings.catch_warnings(action="ignore"):  # of ties, which merging copies can't harm
            check(module)


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).rstrip(".") or "peft has no rule for it"
        raise ValueError(
            f"Can't merge the adapters of `{name}`: {reason}. Write an adapter alone with "
            'isoshard.export(path, model, adapter="default"), or use isoshard.save.'
        ) from error
