"""Counting the memory, arithmetic and traffic of whatever runs."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from isoshard.cli.plan.faking import aten, tensors_in
from isoshard.runtime import internals
from isoshard.transport import Consumer, Group, Handle, Landing, Transport

_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
_MANY_OPERATIONS = 5_000  # in one block. A Llama block has a few hundred.


@dataclass
class Usage:
    """Of a stretch of code. Memory is in bytes, beyond what was live at its start."""

    kept: int = 0
    peak: int = 0
    flops: int = 0
    # By "tensor", "context" and "experts":
    sent: Counter[str] = field(default_factory=Counter)
    transfers: Counter[str] = field(default_factory=Counter)


class Meter(internals.DispatchMode):
    """Adds to `usage`, which the caller replaces to start a new stretch."""

    def __init__(self, on_loop: Callable[[], None] = lambda: None) -> None:
        """`on_loop` is called during a block that has very many operations."""
        super().__init__()
        self._on_loop = on_loop
        self.usage = Usage()
        self.operations: int | None = None  # so far in the block that is running, if one is
        self.needs_math_attention = False  # on CUDA
        self.written: set[int] = set()  # the storages that were changed in place
        self._live: set[int] = set()

    def send(self, axis: str, nbytes: int) -> None:
        self.usage.sent[axis] += nbytes
        self.usage.transfers[axis] += 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:  # most of all calls
            return args[0].fake_device
        result = op(*args, **kwargs)
        if self.operations is not None:
            self.operations += 1
            if self.operations == _MANY_OPERATIONS:
                self._on_loop()
        if outputs := tensors_in(result):
            self.usage.flops += _flops(op.overloadpacket, args, kwargs, result)
        if written := internals.written_arguments(op, args, kwargs):
            if op.overloadpacket is not aten.set_:  # parametrizations set a weight to itself
                self.written.update(map(internals.storage_identity, tensors_in(written)))
        elif outputs and not op.is_view:
            inputs = set(map(internals.storage_identity, tensors_in(args)))
            for tensor in outputs:
                if not tensor.is_meta and (key := internals.storage_identity(tensor)) not in inputs:
                    self._allocate(key, tensor.untyped_storage())
        if op.overloadpacket is _ATTENTION:
            self.needs_math_attention |= _needs_math(args[0], args[1], kwargs.get("attn_mask"))
        return result

    def _allocate(self, key: int, storage: torch.UntypedStorage) -> None:
        if key not in self._live:
            self._live.add(key)
            self.usage.kept += storage.nbytes()
            self.usage.peak = max(self.usage.peak, self.usage.kept)
            weakref.finalize(storage, self._free, key, storage.nbytes()).atexit = False

    def _free(self, key: int, nbytes: int) -> None:
        self._live.remove(key)
        self.usage.kept -= nbytes


def _needs_math(query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    """CUDA's one fused kernel for grouped heads takes neither fp32 nor a mask."""
    return query.shape[1] != key.shape[1] and (query.dtype == torch.float32 or mask is not None)


def _flops(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Of matrix products. The first cases are those that torch's table lacks."""
    if op in (_ATTENTION, _ATTENTION_BACKWARD):
        backward = op is _ATTENTION_BACKWARD
        query, key = args[backward : backward + 2]
        is_causal = any(arg is True for arg in args)
        return (10 if backward else 4) * query.numel() * key.shape[-2] // (1 + is_causal)
    if op is aten._grouped_mm:
        return 2 * args[0].shape[-2:].numel() * args[1].shape[-1]
    if op is aten.addmm_:
        return 2 * args[1].numel() * args[2].shape[-1]
    if op is aten.mm:  # with `out=` too
        return 2 * args[0].numel() * args[1].shape[-1]
    return flop_registry[op](*args, **kwargs, out_val=result) if op in flop_registry else 0


class MeteredTransport(Transport):
    """Counts what a rank would send in a ring. Real indices come back as if all ranks had ours."""

    def __init__(self, group: Group, meter: Meter, axis: str) -> None:
        super().__init__(group, "plan", torch.device("cpu"))
        self._meter, self._axis, self._connected = meter, axis, True

    def gather(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> Handle:
        for whole, part in zip(wholes, parts, strict=True):
            if type(whole) is Tensor:
                whole.view(self.size, -1).copy_(part.clone())
        return self._count(wholes)

    def scatter(self, wholes: Sequence[Tensor], consume: Consumer, landing: Landing) -> Handle:
        addends = self.size if landing.ordered else 1
        consume([whole.new_empty(addends, len(whole) // self.size) for whole in wholes])
        return self._count(wholes)

    def all_reduce(self, tensor: Tensor) -> Handle:
        return self._count([tensor, tensor])

    def exchange(self, outgoing: Any, incoming: Any) -> Handle:
        self._count(tensors_in(outgoing))
        return super().exchange(outgoing, incoming)  # for its buffers

    def _count(self, tensors: Sequence[Tensor]) -> Handle:
        total = sum(tensor.nbytes for tensor in tensors)
        self._meter.send(self._axis, total * (self.size - 1) // self.size)
        return Handle(lambda: None)
