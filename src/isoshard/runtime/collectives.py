"""Hooks that run before each collective of the user's. torch has none."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from isoshard.runtime import c10d
from isoshard.runtime.compiling import never_compiled

# It gets the global ranks of the collective.
Hook = Callable[[frozenset[int]], None]


class CollectiveHooks:
    """Sees the calls of `torch.distributed` and of DTensor, until it is closed with the job.

    Hooks don't see sends and receives, nor what C++ code such as DDP's reducer launches.
    """

    def __init__(self) -> None:
        self.hooks: list[Hook] = []
        # It gets the group and its global ranks, for sends too.
        self.on_launch: Callable[[dist.ProcessGroup, frozenset[int]], None] | None = None
        self._ranks: dict[str, frozenset[int]] = {}
        methods = vars(dist.ProcessGroup)
        names = *c10d.COLLECTIVE_METHODS, "send", "recv"
        self._originals = {name: methods[name] for name in names if name in methods}
        self._wrappers = {name: self._wrap(name) for name in self._originals}
        self._library = c10d.before_functional_collectives(self._notify)

    def close(self) -> None:
        self.hooks.clear()
        self.on_launch = None
        del self._library
        for name, wrapper in self._wrappers.items():
            if vars(dist.ProcessGroup)[name] is wrapper:  # or another wrapper has covered it
                setattr(dist.ProcessGroup, name, self._originals[name])

    def _wrap(self, name: str) -> object:
        original = getattr(dist.ProcessGroup, name)

        @never_compiled
        def wrapper(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            self._notify(group, name)
            return original(group, *args, **kwargs)

        setattr(dist.ProcessGroup, name, wrapper)
        return wrapper

    def _notify(self, group: dist.ProcessGroup, call: str) -> None:
        name = c10d.registered_name(group)
        # Of our own groups, only those of parameters' meshes carry the user's calls.
        if name is None or (name.startswith("isoshard-") and "dtensor" not in name):
            return
        if name not in self._ranks:
            self._ranks[name] = frozenset(dist.get_process_group_ranks(group))
        ranks = self._ranks[name]
        if self.on_launch is not None:
            self.on_launch(group, ranks)
        if call not in ("send", "recv"):
            for hook in self.hooks:
                hook(ranks)
