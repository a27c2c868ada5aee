"""A stand-in for CUDA graphs on CPU ranks: it records operators, and replays them on their memory.

As on a GPU, capture leaves no values behind, a replay runs no Python, the host may not read a value
during capture, and memory from before the capture must still be there.
"""

import contextlib
import math
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from isoshard.quant import kernels
from isoshard.runtime import internals
from isoshard.transport import Transport

_resize = torch.UntypedStorage.resize_


def raw(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class Generator:
    """The device's default generator, which can switch between states."""

    state = torch.default_generator

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state

    def clone_state(self):
        return torch.Generator()


class Place:
    """Where a tensor's values were during capture."""

    def __init__(self, tensor, memory):
        self.memory, self.dtype = memory, tensor.dtype
        self.geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(self.memory(), *self.geometry)


class Graph(TorchDispatchMode):
    generator, capturing = Generator(), None

    def __init__(self):
        super().__init__()
        self.states, self.calls = [torch.default_generator], []
        self._memory, self._own, self._before = {}, [], []

    def register_generator_state(self, state):
        self.states.append(state)

    def reset(self):
        self.calls = None

    def replay(self):
        with torch.no_grad():
            for storage in self._own:
                raw(storage).fill_(255)
            for func, arguments, outputs, state in self.calls:
                args, kwargs = tree_map_only(Place, Place.tensor, arguments)
                with self._drawing_from(state):
                    result = self._run(func, args, kwargs)
                for place, value in zip(outputs, tree_leaves(result), strict=True):
                    if place is not None:
                        place.tensor().copy_(value)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if reads and func is not torch.ops.aten.index.Tensor:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func.is_view or func.namespace == "profiler" or "compatible" in func.__name__:
            return func(*args, **kwargs)
        state = self.generator.state if torch.Tag.nondeterministic_seeded in func.tags else None
        assert state is None or state in self.states, "the generator's state is not registered"
        arguments = tree_map_only(torch.Tensor, self._place, (args, kwargs))
        result, outputs = self._run(func, args, kwargs), []
        for leaf in tree_leaves(result):
            is_new = isinstance(leaf, torch.Tensor) and self._key(leaf) not in self._memory
            if is_new:
                self._allocate(leaf.untyped_storage(), leaf.untyped_storage())
            outputs.append(self._place(leaf) if is_new else None)
        if "empty" not in func.__name__:
            self.calls.append((func, arguments, outputs, state))
        return result

    @contextlib.contextmanager
    def capture(self, capture_error_mode="global"):
        def resize(storage, nbytes):
            """The graph keeps the address that the storage had, whatever it has later."""
            assert not nbytes or not storage.nbytes()
            with internals.real_tensors():
                if nbytes:
                    self._allocate(storage, torch.UntypedStorage(nbytes))
                elif (cell := self._memory.pop(storage._cdata, None)) and cell.storage is storage:
                    cell.storage = storage.clone()
                    self._own[[each is storage for each in self._own].index(True)] = cell.storage
                else:
                    assert cell is None or cell.storage is not None, "the graph's input was freed"
            return _resize(storage, nbytes)

        def handle(transport, works, *rest, make=Transport._handle):
            return make(transport, [], *rest)  # `_run` has waited

        Graph.capturing, state = self, torch.get_rng_state()
        try:
            with (
                mock.patch.object(torch.UntypedStorage, "resize_", resize),
                mock.patch.object(Transport, "_handle", handle),
                self,
            ):
                yield
        finally:
            Graph.capturing = None
            torch.set_rng_state(state)
            for memory, values in self._before:
                with contextlib.suppress(AssertionError):
                    raw(memory()).copy_(values)
            for storage in self._own:
                raw(storage).fill_(255)
            self._memory = self._before = None

    @staticmethod
    def _key(tensor):
        return tensor.untyped_storage()._cdata

    @staticmethod
    def _run(func, args, kwargs):
        if func.namespace != "c10d":
            return func(*args, **kwargs)
        copies = tree_map_only(torch.Tensor, torch.clone, args)  # Gloo lets go in its own time
        result = func(*copies, **kwargs)
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
        pairs = list(zip(tree_leaves(args[0]), tree_leaves(copies[0]), strict=True))
        originals = {id(copy): output.copy_(copy) for output, copy in pairs}
        return tree_map_only(torch.Tensor, lambda copy: originals[id(copy)], result)

    @contextlib.contextmanager
    def _drawing_from(self, state):
        if state is None or state is torch.default_generator:
            yield
            return
        own = torch.get_rng_state()
        torch.set_rng_state(state.get_state())
        yield
        state.set_state(torch.get_rng_state())
        torch.set_rng_state(own)

    def _allocate(self, storage, memory):
        self._own.append(memory)
        reference = StorageWeakRef(storage)  # it also keeps the key from being reused
        self._memory[storage._cdata] = SimpleNamespace(storage=memory, reference=reference)

    def _place(self, tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in self._memory and not storage.nbytes():
            self._allocate(storage, storage)  # `torch.tensor([])` has no memory to lose
        if storage._cdata not in self._memory:
            reference, address = StorageWeakRef(storage), storage.data_ptr()

            def earlier():
                alive = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
                assert alive is not None and alive.data_ptr() == address, (
                    "a replay uses freed memory"
                )
                return alive

            self._memory[storage._cdata] = SimpleNamespace(storage=None, earlier=earlier)
            self._before.append((earlier, raw(storage).clone()))
        cell = self._memory[storage._cdata]
        if cell.storage is None and tensor.ndim == 0 and tensor.dtype is torch.float64:
            return tensor  # a Python number
        return Place(tensor, cell.earlier if cell.storage is None else lambda: cell.storage)


def install_graphs(device, monkeypatch):
    """`new()` and `capture(graph)` for this device, and a count of `replays()`."""
    module, replays = torch.get_device_module(device), []
    if device.type == "cpu":
        # An accelerator has no pool of ours, and its gradients are kept only if they are small.
        monkeypatch.setattr("isoshard.transport.pool.SMALLEST_BYTES", math.inf)
        monkeypatch.setattr(kernels, "_cpu_kernels", lambda: kernels.reference)  # of operators
        names = {
            "CUDAGraph": Graph,
            "graph": Graph.capture,
            "is_current_stream_capturing": lambda: Graph.capturing is not None,
            "default_generators": [Graph.generator],
        }
        for name, value in names.items():
            monkeypatch.setattr(module, name, value, raising=False)
    replay = module.CUDAGraph.replay
    monkeypatch.setattr(
        module.CUDAGraph, "replay", lambda graph: replays.append(0) or replay(graph)
    )
    return SimpleNamespace(new=module.CUDAGraph, capture=module.graph, replays=replays.__len__)
