"""Which modules are units, and which unit each parameter belongs to."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from isoshard.sharding.settings import Precision
from isoshard.sharding.slot import Slot

if TYPE_CHECKING:
    from isoshard.sharding.bucket import Bucket

Selector = nn.Module | type[nn.Module]
Units = Selector | Iterable[Selector] | Callable[[nn.Module], bool] | None
Precisions = Precision | Mapping[Any, Precision] | None

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


@dataclass(eq=False)
class Unit:
    name: str
    precision: Precision
    owned: list[Slot] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)  # those, and tied ones that others own
    buckets: list["Bucket"] = field(default_factory=list)
    active: bool = False
    rehearsed: bool = False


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


def enclosing(
    roots: Iterable[tuple[str, nn.Module]], starts: Mapping[nn.Module, Unit], outer: Unit
) -> dict[nn.Module, tuple[str, tuple[Unit, ...]]]:
    """Each module's name, and the units that are running whichever parent calls it."""
    found: dict[nn.Module, tuple[str, tuple[Unit, ...]]] = {}
    top: tuple[Unit, ...] = (outer,)
    stack = [(name, root, top) for name, root in roots][::-1]
    while stack:
        name, module, around = stack.pop()
        if module in starts and starts[module] is not outer:
            around = (*around, starts[module])
        if module in found:
            name, before = found[module]
            if (around := common(before, around)) == before:
                continue
        found[module] = name, around
        stack += [(join(name, key), child, around) for key, child in module.named_children()][::-1]
    return found


def common(first: tuple[Unit, ...], second: tuple[Unit, ...]) -> tuple[Unit, ...]:
    return tuple(unit for unit in first if unit in second)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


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
