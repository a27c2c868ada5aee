"""A model's state, under the names that it has without DDP, torch.compile or peft around it."""

import itertools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from isoshard.runtime.internals import WRAPPER_ATTRIBUTES
from isoshard.sharding import as_parameter


@dataclass
class Contents:
    state: dict[str, Any]  # the state dict, of the model's own parameters and buffers
    keys: dict[str, str]  # for each name in `state`, the key that `load_state_dict` knows
    transient: dict[str, Tensor]  # buffers that are not in the state dict
    owned: set[int]  # ids of parameters and buffers, as opposed to extra state

    @staticmethod
    def of(model: nn.Module) -> "Contents":
        raw, rename = model.state_dict(keep_vars=True), Renamer(model)
        if lazy := next((key for key, value in raw.items() if nn.parameter.is_lazy(value)), None):
            raise ValueError(f"`{lazy}` belongs to a lazy module. Run one forward pass first.")
        keys = {rename(key): key for key in raw}
        if clash := next((key for key in raw if keys[rename(key)] != key), None):
            raise ValueError(
                f"`{clash}` and `{keys[rename(clash)]}` have one name without the model's "
                "wrappers. Rename one of their modules."
            )
        state = {name: as_parameter(raw[key]) for name, key in keys.items()}
        buffers = dict(model.named_buffers(remove_duplicate=False))
        listed = set(map(id, state.values()))
        transient = {rename(key): b for key, b in buffers.items() if id(b) not in listed}
        owned = {*map(id, map(as_parameter, model.parameters())), *map(id, buffers.values())}
        return Contents(state, keys, transient, owned)


class Renamer:
    """Drops wrappers' levels from a dotted name."""

    def __init__(self, model: nn.Module) -> None:
        modules = {
            ".".join(part for part in path.split(".") if part not in WRAPPER_ATTRIBUTES): module
            for path, module in model.named_modules(remove_duplicate=False)
        }
        self._dropped = {
            f"{path}.{child}".lstrip(".")
            for path, module in modules.items()
            if (child := wrapped_child(module))
        }
        # Where adapted layers nest, these levels are all that tells their adapters apart.
        self._inner_adapters = tuple(
            f"{path}.{child}."
            for path, module in modules.items()
            if path.endswith("base_layer") and is_adapted(module)
            for child, _ in module.named_children()
            if child != "base_layer"
        )

    def __call__(self, name: str) -> str:
        parts = [part for part in name.split(".") if part not in WRAPPER_ATTRIBUTES]
        needed = "base_layer" if ".".join(parts).startswith(self._inner_adapters) else None
        paths = itertools.accumulate(parts, "{}.{}".format)
        levels = zip(parts, paths, strict=True)
        return ".".join(
            part for part, path in levels if path not in self._dropped or part == needed
        )


def parameter_names(models: Mapping[str, nn.Module]) -> dict[Tensor, list[str]]:
    """Each parameter's names, as "model/name". A tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for label, model in models.items():
        rename = Renamer(model)
        for name, param in model.named_parameters(remove_duplicate=False):
            names.setdefault(as_parameter(param), []).append(f"{label}/{rename(name)}")
    return names


def is_peft(module: nn.Module, home: str, name: str) -> bool:
    """`isinstance` for a class of peft's, without importing it."""
    cls = getattr(sys.modules.get(f"peft.{home}"), name, None)
    return cls is not None and isinstance(module, cls)


def is_adapted(module: nn.Module) -> bool:
    return is_peft(module, "tuners.tuners_utils", "BaseTunerLayer")


def is_replaced(module: nn.Module) -> bool:
    """Whether this is one of peft's `modules_to_save`: an original, and trained copies of it."""
    return is_peft(module, "utils.other", "ModulesToSaveWrapper")


def unwrapped(model: nn.Module) -> nn.Module:
    children = dict(model.named_children())
    inner = [name for name in (*WRAPPER_ATTRIBUTES, wrapped_child(model)) if name in children]
    return unwrapped(children[inner[0]]) if inner else model


def wrapped_child(module: nn.Module) -> str:
    """The child that this wrapper of DDP's or peft's stands for, or "" if it is none."""
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return "module"
    if is_peft(module, "peft_model", "PeftModel"):
        return "base_model"
    if is_peft(module, "tuners.tuners_utils", "BaseTuner"):
        return "model"
    if is_adapted(module):
        return "base_layer"
    return "original_module" if is_replaced(module) else ""
