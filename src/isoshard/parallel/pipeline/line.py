"""Messages between the ranks along a pipeline axis: a signed pickle on the host, then tensors."""

import functools
import io
import pickle
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from isoshard.parallel.functional import Parted
from isoshard.runtime import trees
from isoshard.runtime.absent import Absent
from isoshard.runtime.device import current_device
from isoshard.transport import Handle, open_transport

_HEAD = 1 << 13  # bytes of a note that go with its length, so that most take one transfer


class Form(NamedTuple):
    """A tensor without its values. Strides are kept, since kernels round by them."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError("Only dense tensors go between pipeline stages. Convert this one.")
        strides = _without_gaps(tensor.shape, tensor.stride())
        return Form(tuple(tensor.shape), strides, tensor.dtype, tensor.is_cpu, tensor.requires_grad)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.on_host else current_device()

    def empty(self, device: torch.device | str | None = None) -> Tensor:
        place = device or self.device
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=place)

    def placeholder(self, origin: str) -> Absent:
        return Absent.like(self.empty("meta"), self.device, origin)


@functools.lru_cache(1024)
def _without_gaps(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()


def plain(tree: Any) -> list[Tensor]:
    """The tensors, with this rank's parts in the place of one whose tokens are split."""
    found = trees.tensors(tree)
    return [part for t in found for part in (t.parts() if isinstance(t, Parted) else [t])]


def take_apart(value: Any, shared: Mapping[Any, Any] | None = None) -> tuple[bytes, list[Tensor]]:
    """A pickle of `value` without its tensors, and each of those once. Raises TypeError.

    Inside a call of the model, the receiver has objects of its own for the `shared` ones, under
    the same keys, and split tokens go as their parts.
    """
    pickler = _Pickler(stream := io.BytesIO())
    pickler.found, pickler.in_call = {}, shared is not None
    objects = (shared or {}).items()
    pickler.keys = {id(each): key for key, each in objects if not isinstance(each, Tensor | tuple)}
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError) as error:
        raise TypeError(error) from error
    return stream.getvalue(), [tensor for _, tensor in pickler.found.values()]


def put_together(skeleton: bytes, tensors: Sequence[Tensor], shared: Mapping[Any, Any] = {}) -> Any:
    unpickler = _Unpickler(io.BytesIO(skeleton))
    unpickler.tensors, unpickler.shared = tensors, shared
    return unpickler.load()


class _Pickler(pickle.Pickler):
    found: dict[int, tuple[int, Tensor]]
    keys: dict[int, tuple[Any, ...]]
    in_call: bool

    def reducer_override(self, obj: Any) -> Any:
        return obj.portable() if isinstance(obj, Parted) else NotImplemented

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, Absent):
            return [Form.of(obj), obj.origin]
        if isinstance(obj, Tensor) and not (self.in_call and isinstance(obj, Parted)):
            return self.found.setdefault(id(obj), (len(self.found), obj))[0]
        return self.keys.get(id(obj))


class _Unpickler(pickle.Unpickler):
    tensors: Sequence[Tensor]
    shared: Mapping[Any, Any]

    def persistent_load(self, key: Any) -> Any:
        if isinstance(key, list):
            return Form.placeholder(*key)
        return self.tensors[key] if isinstance(key, int) else self.shared[key]


@dataclass
class Message:
    note: Any
    tensors: list[Tensor] = field(default_factory=list)
    arrival: Handle = field(default_factory=Handle)


class Line:
    """Both ends make their calls in one order. See Note [One order of transfers]."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._notes = open_transport("p2p", ranks, torch.device("cpu"), "pipeline")
        self._data = open_transport("p2p", ranks, current_device(), "pipeline")
        self._sending: deque[list[Handle]] = deque()
        for transport in self._notes, self._data:
            transport.exchange({}, {}).wait()  # the first call needs all the ranks

    def send(self, peer: int, message: Message | None) -> None:
        """None says that some stage has failed."""
        tensors = [] if message is None else message.tensors
        note = message and (message.note, list(map(Form.of, tensors)))
        text = self._notes.group.dumps(note)
        data = bytearray((len(text).to_bytes(8, "little") + text).ljust(_HEAD))
        parts = torch.from_numpy(np.frombuffer(data, np.uint8)).tensor_split([_HEAD])
        handles = [self._notes.exchange({peer: [part]}, {}) for part in parts if len(part)]
        self._sending.append([*handles, self._data.exchange({peer: tensors}, {})])
        self.finish(leave=self._notes.size)

    def receive(self, peer: int) -> Message | None:
        """Its tensors have their values after `arrival.wait()`."""
        data = self._read(peer, _HEAD)
        if (end := 8 + int.from_bytes(data[:8], "little")) > _HEAD:
            data += self._read(peer, end - _HEAD)
        (sent,) = self._notes.group.loads(data[8:end])
        if sent is None:
            return None
        note, forms = sent
        tensors = [form.empty() for form in forms]
        return Message(note, tensors, self._data.exchange({}, {peer: tensors}))

    def _read(self, peer: int, length: int) -> bytes:
        data = torch.empty(length, dtype=torch.uint8, device="cpu")
        self._notes.exchange({}, {peer: [data]}).wait()
        return data.numpy().tobytes()

    def finish(self, leave: int = 0) -> None:
        """Wait for all but the latest sends, and so free their tensors."""
        while len(self._sending) > leave:
            for handle in self._sending.popleft():
                handle.wait()
