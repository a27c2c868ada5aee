"""Reading the `units` and `precision` arguments of `shard`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from isoshard.sharding.core.settings import Precision

Selector = nn.Module | type[nn.Module]
Units = Selector | Iterable[Selector] | Callable[[nn.Module], bool] | None
Precisions = Precision | Mapping[Any, Precision] | None

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def choose(model: nn.Module, units: Units) -> list[nn.Module]:
    """The modules that `units` names, in the model's order."""
    if units is None:
        return repeated_blocks(model)
    if isinstance(units, type) or (isinstance(units, nn.Module) and not _is_list(units)):
        units = [units]
    if isinstance(units, nn.ModuleDict):
        units = list(units.values())
    if isinstance(units, Iterable) and not isinstance(units, str):
        chosen = {id(module) for each in units for module in _select(model, each, "units")}
        return [module for module in model.modules() if id(module) in chosen]
    if callable(units):
        return [module for module in model.modules() if units(module)]
    raise TypeError(f"units takes modules, module classes or a predicate; got {units!r}.")


def precisions(model: nn.Module, precision: Precisions) -> dict[nn.Module, Precision]:
    """The modules at which a precision starts to apply."""
    given = precision if isinstance(precision, Mapping) else {model: precision or Precision()}
    found = {model: Precision()}
    for selector, value in given.items():
        if not isinstance(value, Precision):
            raise TypeError(
                "precision takes an isoshard.Precision, or a dict from modules or their classes "
                f"to one, such as Precision(compute=torch.bfloat16); got {value!r}."
            )
        found |= dict.fromkeys(_select(model, selector, "precision"), value)
    return found


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The children of the outermost containers in which a class with parameters repeats."""
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    kinds = {type(child) for child in children}
    if isinstance(module, _CONTAINERS) and len(kinds) < len(children):
        return [
            block
            for child in children
            for block in (repeated_blocks(child) if _is_list(child) else [child])
        ]
    return [block for child in children for block in repeated_blocks(child)]


def _select(model: nn.Module, selector: object, argument: str) -> list[nn.Module]:
    if isinstance(selector, type) and issubclass(selector, nn.Module):
        found = [module for module in model.modules() if isinstance(module, selector)]
        what = f"the class {selector.__name__}, of which the model has no module"
    elif isinstance(selector, nn.Module):
        found = [module for module in model.modules() if module is selector]
        what = f"a {type(selector).__name__} that is not inside the model"
    else:
        raise TypeError(f"{argument} takes modules or module classes; got {selector!r}.")
    if not found:
        raise ValueError(f"{argument} names {what}. Choose from `model.modules()`.")
    return found


def _is_list(module: nn.Module) -> bool:
    """A container that is never called itself."""
    return isinstance(module, nn.ModuleList | nn.ModuleDict)
