"""`param.data = x` and `param.grad = x` copy the values, where one process shares x's memory.

A later write to `x` would be lost, so it is refused at the next forward pass or step.
"""

import weakref

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from isoshard.runtime import internals


class _Version:
    """The version counter of an assigned tensor. It does not keep a whole tensor's memory."""

    def __init__(self, value: Tensor) -> None:
        self.counter = value if isinstance(value, DTensor) else internals.counter_of(value)
        self.version = internals.version(value)


class Assignments:
    """Those to one attribute of one engine's parameters."""

    def __init__(self, attribute: str) -> None:
        self._attribute = attribute
        self._copies: dict[str, tuple[weakref.ref[Tensor], _Version]] = {}  # by parameter
        self._sources = WeakIdKeyDictionary()  # by the base of what was assigned

    def record(self, name: str, target: Tensor, value: Tensor | None) -> None:
        """`value` has been copied into `target`, the parameter `name` or its gradient."""
        self._copies.pop(name, None)
        if value is None or value.is_inference() or value.is_sparse or internals.faking():
            return
        base = internals.view_base(value)
        source = self._sources.setdefault(value if base is None else base, _Version(value))
        # Views of a flat buffer share a counter, and may be filled and assigned one by one.
        source.version = internals.version(value)
        self._copies[name] = weakref.ref(target), source

    def forget(self, value: Tensor) -> None:
        """`value` has been given other memory."""
        if (source := self._sources.pop(value, None)) is not None:
            self._copies = {name: c for name, c in self._copies.items() if c[1] is not source}

    def refuse_lost_writes(self) -> None:
        for name, (target, source) in self._copies.items():
            if target() is not None and internals.version(source.counter) != source.version:
                self._copies = {}
                raise RuntimeError(
                    f"`x` was written to after `{name}.{self._attribute} = x`, which copied it: a "
                    "sharded tensor can't share another's memory. Assign `x` again after each "
                    "write, or assign `x.clone()` to keep them apart."
                )
