"""The buckets of all models on the same ranks, and which of their parameters are trained."""

import weakref
import zlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from isoshard.sharding.core.bucket import Bucket
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.settings import Config


class Registry:
    """It holds buckets weakly, so that deleting a model frees it."""

    def __init__(self) -> None:
        self.active: list[Bucket] = []  # held strongly while other ranks may ask for them
        self._buckets: weakref.WeakValueDictionary[int, Bucket] = weakref.WeakValueDictionary()
        self._sizes: dict[int, int] = {}  # of each bucket that some rank may still have
        self._made = 0
        self._agreed = 0  # how many buckets this rank had at the last agreement
        self._changed = False

    def add(self, name: str, states: list[ParamState], config: Config) -> Bucket:
        """Make a bucket, with the same number on all ranks."""
        bucket = self._buckets[self._made] = Bucket(self._made, name, states, config)
        self._sizes[bucket.number] = len(states)
        self._made += 1
        self._changed = True
        return bucket

    def __getitem__(self, number: int) -> Bucket:
        if (bucket := self._buckets.get(number)) is None:
            raise RuntimeError("Other ranks are using a model that this rank has deleted.")
        return bucket

    def buckets(self) -> list[Bucket]:
        return list(self._buckets.values())

    def set_trainable(self, state: ParamState, trainable: bool) -> None:
        state.set_trainable(trainable)
        self._changed = True

    def notice_freezing(self, states: Iterable[ParamState]) -> None:
        """Adopt a `requires_grad` that the user set on an unsharded parameter."""
        for state in states:
            if state.unsharded.requires_grad != state.trainable:
                self.set_trainable(state, state.unsharded.requires_grad)

    def deactivate(self) -> None:
        self.active = []

    # What the scheduler calls.

    def has_changed(self) -> bool:
        self.active = self.buckets()
        return self._changed or len(self.active) != self._agreed

    def flags(self) -> NDArray[np.uint8]:
        """For each bucket: whether this rank has it, has deleted it, and trains each parameter."""
        flags = [False]  # a record can't be empty
        for number, size in self._sizes.items():
            bucket = self._buckets.get(number)
            trained = [False] * size if bucket is None else bucket.gradients.wanted()
            flags += [bucket is not None, bucket is None, *trained]
        return np.array(flags, np.uint8)

    def adopt(self, flags: NDArray[np.uint8]) -> int:
        self._changed, self._agreed = False, len(self.active)
        position, remaining = 1, []
        for number, size in list(self._sizes.items()):
            somewhere, deleted, *trained = flags[position : position + 2 + size].tolist()
            position += 2 + size
            if not somewhere:
                del self._sizes[number]
                continue
            remaining.append((number, deleted, trained))
            if (bucket := self._buckets.get(number)) is not None:
                bucket.gradients.plan(trained)
        return zlib.crc32(repr(remaining).encode())
