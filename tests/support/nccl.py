"""A stand-in for NCCL on CPU ranks: Gloo, made as unforgiving. Ask for the fixture `like_nccl`.

It covers every call of `torch.distributed` on every group, the user's included. It does not see
DTensor's functional collectives, and can't tell a host tensor from a device's.
"""

import contextlib
import graphlib
import itertools
import os
import signal
import threading
from collections import Counter, defaultdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map

from isoshard.runtime import internals

IN_PLACE = ["allreduce", "allreduce_coalesced", "broadcast", "reduce"]
OUTPUT_THEN_INPUT = """
    allgather _allgather_base all_gather_single all_gather_single_coalesced
    allgather_into_tensor_coalesced reduce_scatter _reduce_scatter_base reduce_scatter_single
    reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced alltoall alltoall_base
    all_to_all_single gather scatter
""".split()  # noqa: SIM905
DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def memory(tensor):
    """The tensor's bytes, under no version counter or autograd history of its own."""
    offset = tensor.storage_offset() * tensor.element_size()
    storage = tensor.untyped_storage()
    if tensor.nbytes and offset + tensor.nbytes > storage.nbytes():
        storage.resize_(offset + tensor.nbytes)  # or printing the tensor would crash
        raise AssertionError("a storage was emptied before its transfer was waited for")
    return torch.empty(0, dtype=torch.uint8).set_(storage, offset, (tensor.nbytes,))


@contextlib.contextmanager
def unobserved():
    with internals.real_tensors(), internals.without_overrides(), torch.no_grad():
        yield


class Transfer:
    """Runs on copies. Its outputs are poison, and its tensors must not change, until `wait`."""

    def __init__(self, device, group, start, arguments, outputs, inputs):
        self.device, self.tensors = device, tree_leaves(arguments)
        self.fatal = group.group_name in device.fatal_groups
        with unobserved():
            for tensor in self.tensors:
                if tensor.dtype not in DTYPES:
                    raise TypeError(f"data type is not supported for NCCL: {tensor.dtype}")
                if not tensor.is_contiguous():
                    raise ValueError("Tensors must be contiguous")
            copies = tree_map(lambda tensor: tensor.detach().clone(), arguments)
            self.results = list(zip(tree_leaves(arguments[outputs]), tree_leaves(copies[outputs])))  # noqa: B905
            for output, _ in self.results:
                memory(output).fill_(255)
            for tensor, copy in zip(*map(tree_leaves, (arguments[inputs], copies[inputs]))):  # noqa: B905
                memory(tensor).copy_(memory(copy))  # it may lie in the output
            self.before = [(t.data_ptr(), memory(t).clone()) for t in self.tensors]
        self.work = start(*copies)
        device.pending.append(self)

    def wait(self, *_):
        if self not in self.device.pending:
            return True
        self.device.pending.remove(self)
        if self.device.runs_ahead:
            self.device.enqueue(self.work, fatal=self.fatal)
            return True
        self.work.wait()
        with unobserved():
            for tensor, (address, before) in zip(self.tensors, self.before, strict=True):
                assert torch.equal(memory(tensor), before) and tensor.data_ptr() == address, (
                    "a tensor was reused before its transfer was waited for"
                )
            for output, result in self.results:
                memory(output).copy_(memory(result))
        self.tensors = self.results = self.before = self.work = None
        return True


class Device:
    """What a rank has launched.

    CPU kernels can't queue behind a transfer, so `wait` blocks in their place. A test of faults
    sets `runs_ahead`. From then on `wait` returns at once, with poison in the outputs, and never
    raises. The host blocks in `item`, `synchronize` and `destroy_process_group` instead, and if a
    peer is lost, until the groups are aborted. A group that is shut down after that kills the
    process, as NCCL's watchdog thread does after a minute. A group made under the stand-in doesn't
    get that minute, unless its error handling was off when it was made.
    """

    def __init__(self):
        self.runs_ahead = False
        self.aborted = threading.Event()
        self.pending = []
        self.fatal_groups = set()
        self.launches = []  # for each, the names of its transfers, which are equal on all ranks
        self._counts = Counter()
        self._batch = None
        self._stream = []
        self._lost_a_peer = False

    def enqueue(self, work, fatal=False):
        def kernel():
            try:
                work.wait()
            except RuntimeError:
                if fatal:
                    os.kill(os.getpid(), signal.SIGKILL)
                self._lost_a_peer = True
                self.aborted.wait()

        self._stream.append(thread := threading.Thread(target=kernel, daemon=True))
        thread.start()

    def synchronize(self, *_):
        while any(thread.is_alive() for thread in self._stream) and not self.aborted.wait(0.01):
            pass

    @contextlib.contextmanager
    def installed(self):
        group = dist.ProcessGroup
        patches = [(group, name, self._launcher(name, 1, slice(1), slice(0))) for name in IN_PLACE]
        patches += [
            (group, name, self._launcher(name, 2, slice(1), slice(1, 2)))
            for name in OUTPUT_THEN_INPUT
            if hasattr(group, name)
        ]
        patches += [
            (group, "send", self._launcher("send", 1, slice(0), slice(1))),
            (group, "recv", self._launcher("recv", 1, slice(1), slice(0))),
            (group, "abort", lambda group: self.aborted.set()),
            (group, "shutdown", self._fatal_after_an_error(group.shutdown)),
            (dist, "batch_isend_irecv", self._batched(dist.batch_isend_irecv)),
            (dist, "destroy_process_group", self._blocking(dist.destroy_process_group)),
            (torch.Tensor, "item", self._blocking(torch.Tensor.item)),
            (c10d, "_new_process_group_helper", self._reading_variables()),
            (torch.cpu, "synchronize", self.synchronize),
        ]
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            stack.enter_context(mock.patch("isoshard.transport.watchdog.runs_ahead", bool))
            yield self

    def check(self):
        """What can be judged only from all ranks' launches. Collective."""
        assert not self.pending, "a transfer was never waited for"
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, self.launches)
        earlier, connected = defaultdict(set), Counter()
        for launches in everyone:
            connected.update(name for names in launches for name in names if name[1] == "connect")
            for first, second in itertools.pairwise(launches):
                for name in second:
                    earlier[name].update(first)
        for ((_, size), *_), count in connected.items():
            assert count == size, "the first call on a communicator left out some of its ranks"
        try:
            graphlib.TopologicalSorter(earlier).prepare()
        except graphlib.CycleError as error:
            raise AssertionError(f"ranks launched in different orders: {error.args[1]}") from None

    def _launcher(self, name, count, outputs, inputs):
        original = getattr(dist.ProcessGroup, name)

        def launch(group, *args, **kwargs):
            def start(*copies):
                return original(group, *copies, *args[count:], **kwargs)

            transfer = Transfer(self, group, start, args[:count], outputs, inputs)
            ends = {"send": (group.rank(), *args[1:2]), "recv": (*args[1:2], group.rank())}
            self._record(group, ends.get(name, "collective"))
            return transfer

        return launch

    def _record(self, group, kind):
        key = (group.group_name, *dist.get_process_group_ranks(group)), group.size()
        names = [(key, kind, self._counts[key, kind])]
        self._counts[key, kind] += 1
        # A send or receive outside a batch has a communicator of its own.
        if (kind == "collective" or self._batch is not None) and not self._counts[key]:
            self._counts[key] += 1
            self.launches.append([(key, "connect")])
        if self._batch is None:
            self.launches.append(names)
        else:
            self._batch += names

    def _batched(self, original):
        def batch(operations):
            self._batch = []
            try:
                return original(operations)
            finally:
                self.launches.append(self._batch)
                self._batch = None

        return batch

    def _reading_variables(self):
        original = c10d._new_process_group_helper

        def make(size, rank, ranks, backend, store, name, *args, **kwargs):
            if os.getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in ("1", "3"):
                self.fatal_groups.add(name)
            return original(size, rank, ranks, backend, store, name, *args, **kwargs)

        return make

    def _fatal_after_an_error(self, original):
        def call(group):
            if self._lost_a_peer:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(group)

        return call

    def _blocking(self, original):
        def call(*args, **kwargs):
            self.synchronize()
            return original(*args, **kwargs)

        return call


@pytest.fixture
def like_nccl(device, monkeypatch):
    """On CPU ranks, "auto" chooses the accelerators' transport, and it meets NCCL's rules.

    Small tensors are handled as large ones are: they travel alone, and their memory is reused.
    """
    monkeypatch.setattr("isoshard.transport.pool.SMALLEST_BYTES", 0)
    monkeypatch.setattr("isoshard.layout.cuts.ALONE_BYTES", 64)
    if device.type != "cpu":  # the real thing
        yield
        return
    with Device().installed() as stand_in:
        yield
    assert stand_in.launches, "nothing was sent"
    stand_in.check()
