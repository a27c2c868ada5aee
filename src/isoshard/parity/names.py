"""Names for an optimizer's parameters, the same whatever wraps the model."""

import gc
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

# What DDP, torch.compile, activation checkpointing and the first FSDP add to a name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<![^.])(_orig_mod|_\w+_wrapped_module)\.")


@dataclass
class Named:
    param: Tensor
    name: str
    aliases: list[str]


class Names:
    """The first model's parameters go by their own names, and later models' carry its class."""

    def __init__(self, known_shapes: dict[str, tuple[int, ...]]) -> None:
        self._named: dict[int, Named] = {}
        self._models: dict[str, nn.Module] = {}  # by prefix
        self._prefixes: Counter[str] = Counter()
        self._known_shapes = known_shapes

    def __getitem__(self, param: Tensor) -> str:
        return self._named[id(param)].name

    def learn(self, params: Sequence[Tensor]) -> list[Named]:
        """Name `params` and the rest of their models, and return those that are new."""
        if all(id(param) in self._named for param in params):
            return []
        count, models = len(self._named), _models()
        for param in params:
            if id(param) in self._named:
                continue
            if (model := models.get(id(param))) is None:
                self._named[id(param)] = Named(param, self._unique("parameter", always=True), [])
            else:
                self._add(model)
        new = list(self._named.values())[count:]
        self._adopt(new, list(self._known_shapes)[count : count + len(new)])
        return new

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Those that a state dict would hold. Taking one might communicate."""
        for prefix, model in self._models.items():
            for path, module in model.named_modules():
                for name, buffer in module.named_buffers(path, recurse=False):
                    if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                        yield prefix + _WRAPPERS.sub("", name), buffer

    def _add(self, model: nn.Module) -> None:
        prefix = f"{self._unique(_class_name(model))}." if self._named else ""
        earlier, self._models[prefix] = set(self._named), model
        for name, param in model.named_parameters(remove_duplicate=False):
            name = prefix + _WRAPPERS.sub("", name)
            if id(param) not in self._named:
                self._named[id(param)] = Named(param, name, [])
            elif id(param) not in earlier:
                self._named[id(param)].aliases.append(name)

    def _unique(self, name: str, always: bool = False) -> str:
        self._prefixes[name] += 1
        return f"{name}#{self._prefixes[name]}" if always or self._prefixes[name] > 1 else name

    def _adopt(self, new: list[Named], theirs: list[str]) -> None:
        """Take the other run's names if it has the same shapes, in order, under other names."""
        shapes = [tuple(each.param.shape) for each in new]
        foreign = any(each.name not in self._known_shapes for each in new)
        if foreign and shapes == [self._known_shapes[name] for name in theirs]:
            for each, name in zip(new, theirs, strict=True):
                each.name, each.aliases = name, []


def _models() -> dict[int, nn.Module]:
    """By parameter, the largest outermost module that holds it.

    Hooks would not do: a model that is copied or loaded is never constructed, and one that is used
    through its own methods is never called.
    """
    modules = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), nn.Module) and hasattr(each, "training")
    ]
    children = {id(child) for module in modules for child in module.children()}
    roots = [(list(each.parameters()), each) for each in modules if id(each) not in children]
    roots.sort(key=lambda root: (len(root[0]), type(root[1]).__qualname__))
    return {id(param): model for params, model in roots for param in params}


def _class_name(model: nn.Module) -> str:
    for name, child in model.named_children():
        if not _WRAPPERS.sub("", f"{name}."):
            return _class_name(child)
    return type(model).__name__.removeprefix("FSDP")
