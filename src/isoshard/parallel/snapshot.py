"""What some Python objects hold at one time, so that edits can be found, repeated and undone."""

import functools
import itertools
import operator
import pickle
import random
import sys
import types
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isoshard.parallel.functional import Parted
from isoshard.runtime import internals

Path = tuple[Any, ...]  # the keys that lead from a root to an object
Edits = dict[tuple[Path, Any], Any]  # new values, by object and key

STATE = "<state>"  # the key of an object that is edited as a whole: a list, tensor or generator
REMOVED = ...
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
_CONTAINERS = dict, list, deque, set
_DEPTH, _LENGTH = 8, 4096  # what is deeper or longer is taken for data, and is not watched
_TORCH_TABLES = set(vars(nn.Module())) - internals.STATE_TABLES
_LIBRARIES = {*sys.stdlib_module_names, "torch", "isoshard"} - {"argparse", "collections", "types"}


class Snapshot:
    """Unless it `is_thorough`, it skips caches, and callables such as modules that are no roots."""

    def __init__(self, roots: dict[Any, Any], *, is_thorough: bool = False) -> None:
        self.roots, self._read = roots, _read_thoroughly if is_thorough else _read
        self._depth = 2 * _DEPTH if is_thorough else _DEPTH  # a cache may hold caches
        self.objects: dict[Path, Any] = {}
        self.contents: dict[Path, dict[Any, Any]] = {}
        self._seen: set[int] = set()
        # Containers and tensors are nearly all that there is, and are compared without a loop.
        self._views: dict[Path, Any] = {}
        self._tensors: dict[Path, Tensor] = {}
        self._others: list[Path] = []
        for name, root in roots.items():
            self._add((name,), vars(root) if isinstance(root, nn.Module) else root)
        self._plain = [t for p, t in self._tensors.items() if self.contents[p]]
        self._versions = list(map(version, self._plain))
        self._lengths = list(map(len, self._views.values()))
        self._values = list(itertools.chain(*self._views.values()))

    def _add(self, path: Path, value: Any) -> None:
        if (
            id(value) in self._seen
            or len(path) > self._depth
            or (found := self._read(value)) is None
        ):
            return
        self.objects[path], self.contents[path] = value, found
        if isinstance(value, _CONTAINERS):
            self._seen.add(id(value))
            self._views[path] = dict.values(value) if isinstance(value, dict) else value
        elif type(value) is Tensor or (isinstance(value, Tensor) and not isinstance(value, Parted)):
            self._tensors[path] = value
        elif not isinstance(value, Tensor | tuple):
            self._seen.add(id(value))
            if STATE in found or isinstance(value, types.CellType):
                self._others.append(path)
        for key, item in found.items():
            if key not in _TORCH_TABLES and type(item) not in SCALARS and _is_users(key):
                self._add((*path, key), item)

    def tensors(self) -> dict[Path, Tensor]:
        return dict(self._tensors)

    def is_current(self) -> bool:
        return (
            list(map(len, self._views.values())) == self._lengths
            and all(map(operator.is_, itertools.chain(*self._views.values()), self._values))
            and list(map(version, self._plain)) == self._versions
            and not any(map(self._differences, self._others))
        )

    def refreshed(self) -> "Snapshot":
        return self if self.is_current() else Snapshot(self.roots)

    def _differences(self, path: Path) -> list[Any]:
        each, old, view = self.objects[path], self.contents[path], self._views.get(path)
        if view is not None and len(view) == len(old):
            if all(map(operator.is_, view, old if isinstance(each, set) else old.values())):
                return []
        elif isinstance(each, Parted | tuple):
            return []
        new = self._read(each) or {}
        return [k for k in new | old if not _is_same(old.get(k, REMOVED), new.get(k, REMOVED))]

    def edits(self) -> Edits:
        """Those made since the snapshot, without what only this process can use, such as hooks."""
        edits: Edits = {}
        for path, each in {} if self.is_current() else self.objects.items():
            if not (keys := self._differences(path)):
                continue
            if isinstance(each, list | deque):
                first = min(keys)
                edits[path, STATE] = len(self.contents[path]) - first, list(each)[first:]
            elif isinstance(each, Tensor):
                edits[path, STATE] = each.clone()
            else:
                old, new = self.contents[path], self._read(each) or {}
                for key in filter(_is_users, keys):
                    if not callable(new.get(key, old.get(key))):
                        edits[path, key] = new.get(key, REMOVED)
        return edits

    def apply(self, edits: Edits) -> None:
        """Repeat the `edits` of a like snapshot, as far as this one has their objects."""
        for (path, key), value in edits.items():
            each = self.objects.get(path)
            if isinstance(each, list | deque) and key == STATE:
                old, (dropped, added) = list(self.contents[path].values()), value
                _write(each, key, old[: max(len(old) - dropped, 0)] + added)
            elif each is not None:
                _write(each, key, value)

    def restore(self) -> None:
        """Undo all edits, except those to tensors' values."""
        for path, each in {} if self.is_current() else self.objects.items():
            if not (keys := self._differences(path)) or isinstance(each, Tensor):
                continue
            if isinstance(each, list | deque):
                _write(each, STATE, list(self.contents[path].values()))
            else:
                for key in keys:
                    _write(each, key, self.contents[path].get(key, REMOVED))


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else internals.version(tensor)


def is_cache(value: object) -> bool:
    """Whether this is transformers' cache of keys and values, of which each stage has its own."""
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def captured(function: Any) -> list[Any]:
    """The variables, arguments and object that a function carries with it."""
    if isinstance(function, functools.partial):
        return [*captured(function.func), *function.args, *function.keywords.values()]
    if isinstance(function, types.FunctionType):
        return [*(function.__closure__ or ()), *(function.__defaults__ or ())]
    return [getattr(getattr(function, "__self__", function), "__dict__", None)]


def _is_users(key: Any) -> bool:
    """Whether the key means the same in another process, and is not ours."""
    return type(key) is int or (type(key) is str and not key.startswith("_isoshard"))


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)


def _read(value: Any) -> dict[Any, Any] | None:
    """None for what is not watched."""
    if isinstance(value, dict):
        return dict(value) if len(value) <= _LENGTH else None
    if type(value) is Tensor:
        return {STATE: version(value)}
    if isinstance(value, list | tuple | deque | set):
        if len(value) > _LENGTH:
            return None
        return dict.fromkeys(value, True) if isinstance(value, set) else dict(enumerate(value))
    if isinstance(value, Parted):
        return dict(enumerate(value.parts()))
    if isinstance(value, Tensor) or is_cache(value):
        return {}
    if isinstance(value, types.CellType):
        return {} if value == types.CellType() else {"value": value.cell_contents}
    if isinstance(value, torch.Generator):
        return {STATE: value.get_state().numpy().tobytes()}
    if isinstance(value, GENERATORS) or (type(value) is np.ndarray and value.size <= _LENGTH):
        return {STATE: pickle.dumps(value)}
    if callable(value) or type(value).__module__.partition(".")[0] in _LIBRARIES:
        return None
    return None if isinstance(value, types.ModuleType) else _attributes(value)


def _read_thoroughly(value: Any) -> dict[Any, Any] | None:
    is_skipped = is_cache(value) or (callable(value) and not isinstance(value, type))
    if is_skipped and type(value).__module__.partition(".")[0] not in _LIBRARIES:
        return _attributes(value)
    return _read(value)


def _attributes(value: Any) -> dict[Any, Any] | None:
    if hasattr(value, "__dict__"):
        return {"__dict__": vars(value)}
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} or None


def _write(target: Any, key: Any, value: Any) -> None:
    match target:
        case dict() if value is REMOVED:
            if key in target:
                del target[key]
        case dict():
            target[key] = value
        case set():
            (target.discard if value is REMOVED else target.add)(key)
        case list() | deque():
            target.clear()
            target.extend(value)
        case Tensor():
            target.copy_(value)
        case types.CellType() if value is not REMOVED:
            target.cell_contents = value
        case torch.Generator():
            target.set_state(torch.frombuffer(bytearray(value), dtype=torch.uint8))
        case np.random.Generator():
            target.bit_generator.state = pickle.loads(value).bit_generator.state
        case random.Random():
            target.setstate(pickle.loads(value).getstate())
        case np.random.RandomState():
            target.set_state(pickle.loads(value).get_state())
        case np.ndarray():
            target[...] = pickle.loads(value)
        case _ if hasattr(type(target), "__slots__") and value is not REMOVED:
            object.__setattr__(target, key, value)
