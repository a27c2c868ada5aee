"""peft's adapters: which weights are theirs, and how they start."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from isoshard import sharding
from isoshard.checkpoint.names import Renamer, is_adapted, is_peft, is_replaced
from isoshard.runtime import internals


def adapter_names(model: nn.Module) -> set[str]:
    """The state that peft adds to layers and beside the model. A base model's files lack it."""
    added = {
        f"{path}.{key}".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if (wrapped := _wrapped_by(module))
        for key in _keys_beside(module, wrapped)
    }
    return set(map(Renamer(model), added)) if added else set()


def _wrapped_by(module: nn.Module) -> str | None:
    if is_adapted(module):
        return "base_layer"
    if is_peft(module, "peft_model", "PeftModel"):  # which holds learned prompts
        return "base_model"
    # A tuner holds what its layers share, such as VeRA's projections.
    return "model" if is_peft(module, "tuners.tuners_utils", "BaseTuner") else None


def _keys_beside(module: nn.Module, child: str) -> list[str]:
    return [key for key in module.state_dict(keep_vars=True) if not key.startswith(f"{child}.")]


def copies_of_originals(model: nn.Module, found: Mapping[str, Any]) -> dict[str, Any]:
    """Values for `modules_to_save`, which start as copies of the modules that they replace."""
    wrappers: dict[str, Any] = {p: m for p, m in model.named_modules() if is_replaced(m)}
    rename, copies = Renamer(model) if wrappers else str, {}
    for path, wrapper in wrappers.items():
        for key in wrapper.original_module.state_dict(keep_vars=True):
            if (original := rename(f"{path}.original_module.{key}")) in found:
                for adapter in wrapper.modules_to_save:
                    copies[rename(f"{path}.modules_to_save.{adapter}.{key}")] = found[original]
    return copies


def active_state(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with each of `modules_to_save` as the one module that the model runs."""
    wrappers: dict[str, Any] = {p: m for p, m in model.named_modules() if is_replaced(m)}
    rename, result = Renamer(model) if wrappers else str, dict(state)
    for path, wrapper in wrappers.items():
        for adapter, module in wrapper.modules_to_save.items():
            for key in module.state_dict(keep_vars=True):
                value = result.pop(rename(f"{path}.modules_to_save.{adapter}.{key}"))
                if adapter in wrapper.active_adapters[:1] and not wrapper.disable_adapters:
                    result[rename(f"{path}.original_module.{key}")] = value
    return result


def base_of(layer: Any) -> nn.Module:
    return type(layer).get_base_layer(layer)


def initializer(model: nn.Module, modules: Collection[nn.Module]) -> Callable[[nn.Module], None]:
    """The model's own initializers, but peft's for an adapter: LoRA's B must start as zero."""
    ordinary = sharding.default_initializer(model)
    styles = {
        adapter: getattr(config, "init_lora_weights", None)
        for module in model.modules()
        for adapter, config in vars(module).get("peft_config", {}).items()
    }
    inside = {
        inner
        for layer in filter(is_adapted, modules)
        for name, child in layer.named_children()
        if name != "base_layer"
        for inner in child.modules()
    }

    def initialize(module: Any) -> None:
        if is_adapted(module):
            # Other styles derive from the base weights, and are left to be reported as unfilled.
            for adapter, style in styles.items():
                if style in (True, "gaussian") and hasattr(module, "reset_lora_parameters"):
                    module.reset_lora_parameters(adapter, style)
        elif module not in inside:
            ordinary(module)

    return initialize


def twin(module: nn.Module, wholes: Mapping[Tensor, Tensor]) -> Any:
    """An unsharded copy of the module's structure, in eval mode, around the given tensors.

    It has no wrappers of torch's. Parameters and buffers that `wholes` lacks are shared.
    """
    copies: dict[int, Any] = {}

    def copy_of(original: Any) -> Any:
        if original is not None and id(original) not in copies:
            copies[id(original)] = (of_tensor if torch.is_tensor(original) else of_module)(original)
        return copies.get(id(original))

    def of_tensor(tensor: Any) -> Tensor:
        whole = wholes.get(sharding.as_parameter(tensor), tensor)
        is_copy = isinstance(tensor, nn.Parameter) and whole is not tensor
        return nn.Parameter(whole, requires_grad=False) if is_copy else whole

    def of_module(original: Any) -> nn.Module:
        for name, child in original.named_children():
            if name in internals.WRAPPER_ATTRIBUTES:
                return copy_of(child)
        new = object.__new__(type(original))
        for key, value in sharding.unsharded_attributes(original).items():
            vars(new)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
        vars(new)["training"] = False  # some adapters draw dropout masks as they merge
        for table_of in internals.parameter_table, internals.buffer_table, internals.child_table:
            table: Any = table_of(new)
            table.update({key: copy_of(value) for key, value in table.items()})
        return new

    return copy_of(module)
