"""Pretend streams on CPU ranks. They fail an operation that a real stream could run too early.

Each stream, and each transfer, has a vector clock. An access must come after the last write of its
memory, and a write after the reads too. Freed memory returns to the stream that allocated it.
"""

import contextlib
import math
import weakref
from collections import Counter, defaultdict
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from isoshard.runtime import internals
from isoshard.transport import Transport


class Stream:
    def __init__(self, *_, **__):
        self.clock = Counter()

    def wait_stream(self, other):
        self.clock |= other.clock

    def follows(self, accesses):
        return all(self.clock[stream] >= tick for stream, tick in accesses.items())


def storages(tree):
    tensors = (each for each in tree_leaves(tree) if isinstance(each, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.numel()]


class Races(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.compute = self.current = Stream()
        self.found = []
        self.on_side = set()  # the names of operators
        self._memory = {}
        self._freed = defaultdict(dict)
        self._launched = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        kwargs, stream = kwargs or {}, self.current
        read, written = storages((args, kwargs)), internals.written_arguments(func, args, kwargs)
        if func.namespace == "c10d":
            self._launched.append(stream := Stream())
            stream.wait_stream(self.current)
            written = args[0]
        for storage in read:
            self._of(storage, self.compute)
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        made = [storage for storage in storages(result) if storage._cdata not in self._memory]
        if made and not stream.follows(self._freed.pop(stream, {})):
            self.found.append(f"{func} may be given memory that another stream still uses")
        stream.clock[stream] += 1
        for storage in made:
            self._of(storage, stream)
        if "empty" not in func.__name__:
            self._access(func, stream, read, storages(written) + made)
        return result

    def _access(self, func, stream, read, written):
        if stream is not self.compute:
            self.on_side.add(func.__name__)
        for accessed, conflicts, kind in (read, "writes", "uses"), (written, "uses", "writes"):
            for memory in (self._memory[storage._cdata] for storage in accessed):
                if not stream.follows(getattr(memory, conflicts)):
                    self.found.append(f"{func} does not wait for another stream's {conflicts}")
                getattr(memory, kind)[stream] = memory.uses[stream] = stream.clock[stream]

    def _of(self, storage, owner):
        def free(key=storage._cdata):
            for stream, tick in self._memory.pop(key).uses.items():
                self._freed[owner][stream] = max(tick, self._freed[owner].get(stream, 0))

        if storage._cdata not in self._memory:
            self._memory[storage._cdata] = SimpleNamespace(uses={}, writes={})
            weakref.finalize(storage, free)

    @contextlib.contextmanager
    def installed(self):
        make_handle = Transport._handle

        def handle(transport, works, *rest):
            launched, self._launched = self._launched, []

            def wait():
                with internals.real_tensors():  # Gloo's own copies
                    for work in works:
                        work.wait()
                for transfer in launched:
                    self.current.wait_stream(transfer)

            return make_handle(transport, [SimpleNamespace(wait=wait)], *rest)

        with (
            mock.patch("isoshard.runtime.streams.has_streams", bool),
            mock.patch("isoshard.transport.pool.SMALLEST_BYTES", math.inf),
            mock.patch.object(Transport, "_handle", handle),
            mock.patch.object(torch, "Stream", Stream),
            mock.patch.object(torch.accelerator, "current_stream", lambda _: self.current),
            mock.patch.object(
                torch.accelerator, "set_stream", lambda s: vars(self).update(current=s)
            ),
        ):
            yield self
