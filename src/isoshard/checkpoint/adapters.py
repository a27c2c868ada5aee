"""peft's adapters: which weights are theirs, and how they start."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from isoshard import sharding
from isoshard.checkpoint.names import Contents, Renamer, is_adapted, is_replaced, wrapped_child
from isoshard.runtime import internals


def adapter_names(model: nn.Module) -> set[str]:
    """The state that peft adds: to layers, to tuners (VeRA's projections) and to models (prompts).

    A base model's files lack it.
    """
    added = {
        f"{path}.{key}".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if (child := wrapped_child(module)) in ("base_layer", "model", "base_model")
        for key in module.state_dict(keep_vars=True)
        if not key.startswith(f"{child}.")
    }
    return set(map(Renamer(model), added)) if added else set()


def copies(model: nn.Module) -> Iterator[tuple[str, str, bool]]:
    """For each tensor of `modules_to_save`: its name, its original's, and whether it is in use."""
    rename = Renamer(model)
    wrappers: dict[str, Any] = {rename(p): m for p, m in model.named_modules() if is_replaced(m)}
    for path, wrapper in wrappers.items():
        for adapter, module in wrapper.modules_to_save.items():
            is_active = adapter in wrapper.active_adapters[:1] and not wrapper.disable_adapters
            for key in Contents.of(module).state:
                yield f"{path}.modules_to_save.{adapter}.{key}", f"{path}.{key}", is_active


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


def twin(original: Any, wholes: Mapping[Tensor, Tensor], memo: dict[int, Any]) -> Any:
    """An unsharded copy of a module's structure, in eval mode, around the given tensors.

    It has no wrappers of torch's. Parameters and buffers that `wholes` lacks are shared.
    """
    if id(original) in memo:
        return memo[id(original)]
    if not isinstance(original, nn.Module):
        whole = wholes.get(sharding.as_parameter(original), original)
        if isinstance(original, nn.Parameter) and whole is not original:
            whole = memo[id(original)] = nn.Parameter(whole, requires_grad=False)
        return whole
    for name, child in original.named_children():
        if name in internals.WRAPPER_ATTRIBUTES:
            return twin(child, wholes, memo)
    new = memo[id(original)] = object.__new__(type(original))
    for key, value in sharding.unsharded_attributes(original).items():
        vars(new)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    vars(new)["training"] = False  # some adapters draw dropout masks as they merge
    for table_of in internals.parameter_table, internals.buffer_table, internals.child_table:
        table: Any = table_of(new)
        table.update({key: twin(value, wholes, memo) for key, value in table.items()})
    return new
