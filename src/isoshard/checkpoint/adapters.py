"""peft's adapters: which weights are theirs, how they start, and how they merge."""

import copy
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from isoshard import sharding
from isoshard.checkpoint.names import Renamer, is_adapted, is_replaced
from isoshard.runtime import internals


def adapter_names(model: nn.Module) -> set[str]:
    """The state that adapters add to the layers they wrap. A base model's files lack it."""
    layers = {path: layer for path, layer in model.named_modules() if is_adapted(layer)}
    rename = Renamer(model) if layers else str
    return {
        rename(f"{path}.{key}")
        for path, layer in layers.items()
        for key in layer.state_dict(keep_vars=True)
        if not key.startswith("base_layer.")
    }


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


def merged(layer: nn.Module, wholes: Mapping[Tensor, Tensor]) -> dict[str, Tensor]:
    """The parameters of the layer's base with its active adapters folded in, by peft's own rule.

    `wholes` has a private copy of each of the layer's parameters, and is overwritten.
    """
    twin: Any = _twin(layer, wholes)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        for each in reversed([each for each in twin.modules() if is_adapted(each)]):
            if not each.disable_adapters:
                each.merge()
    return {key: param.detach() for key, param in base_of(twin).named_parameters()}


def _twin(module: nn.Module, wholes: Mapping[Tensor, Tensor]) -> nn.Module:
    """An unsharded copy of the module's structure, around the given tensors."""
    twin = object.__new__(type(module))
    for key, value in sharding.unsharded_attributes(module).items():
        vars(twin)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    parameters, children = internals.parameter_table(twin), internals.child_table(twin)
    for key, param in parameters.items():
        if param is not None:
            parameters[key] = nn.Parameter(
                wholes[sharding.as_parameter(param)], requires_grad=False
            )
    for key, child in children.items():
        children[key] = None if child is None else _twin(child, wholes)
    return twin
