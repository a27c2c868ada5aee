"""Hooks that run before each collective of the user's. torch has none."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from isoshard.runtime import internals

# It gets the global ranks of the collective.
Hook = Callable[[frozenset[int]], None]
# It also gets the name of a ProcessGroup's method and its arguments, and returns those to use.
Adapt = Callable[[str, frozenset[int], tuple[Any, ...]], tuple[Any, ...]]


class CollectiveHooks:
    """Sees the calls of `torch.distributed` and of DTensor, until it is closed with the job.

    It does not see sends and receives, nor what C++ code such as DDP's reducer launches.
    """

    def __init__(self) -> None:
        self.hooks: list[Hook] = []
        self.adapt: Adapt | None = None
        self._ranks: dict[str, frozenset[int]] = {}
        methods = vars(dist.ProcessGroup)
        self._originals = {n: methods[n] for n in internals.COLLECTIVE_METHODS if n in methods}
        self._wrappers = {name: self._wrap(name) for name in self._originals}
        self._library = internals.before_functional_collectives(self._notify)

    def close(self) -> None:
        self.hooks.clear()
        self.adapt = None
        del self._library
        for name, wrapper in self._wrappers.items():
            if vars(dist.ProcessGroup)[name] is wrapper:  # or another wrapper has covered it
                setattr(dist.ProcessGroup, name, self._originals[name])

    def _wrap(self, name: str) -> object:
        original = getattr(dist.ProcessGroup, name)

        @torch.compiler.disable
        def wrapper(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if (ranks := self._notify(group)) and self.adapt:
                args = self.adapt(name, ranks, args)
            return original(group, *args, **kwargs)

        setattr(dist.ProcessGroup, name, wrapper)
        return wrapper

    def _notify(self, group: dist.ProcessGroup) -> frozenset[int] | None:
        """Returns the group's global ranks, if the collective is the user's."""
        name = internals.registered_name(group)
        # Of our own groups, only those of parameters' meshes carry the user's calls.
        if name is None or (name.startswith("isoshard-") and "dtensor" not in name):
            return None
        if name not in self._ranks:
            self._ranks[name] = frozenset(dist.get_process_group_ranks(group))
        for hook in self.hooks:
            hook(self._ranks[name])
        return self._ranks[name]
