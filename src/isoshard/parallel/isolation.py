"""Calling a module for a trial, so that neither the model nor its caller can tell afterwards."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isoshard.parallel.snapshot import Snapshot
from isoshard.runtime import internals, trees
from isoshard.runtime.seeding import generator_states, restore_generators

COPY = "_isoshard_copy"  # on a parameter that stands in for the model's own
_LARGEST = 1 << 22  # elements. A larger parameter, or part of a cache, is not copied beforehand.


@contextlib.contextmanager
def isolated(module: nn.Module, inputs: Any) -> Iterator[tuple[Any, Snapshot]]:
    """Yields `inputs` with copies of their tensors, and a snapshot to which all is restored.

    Meanwhile the module has copies of its buffers and small parameters. Gradients, forward hooks,
    dispatch modes, compiled calls and warnings are off.
    """
    parts, states = dict(module.named_modules()), generator_states()
    attributes = {part: dict(vars(part)) for part in parts.values()}
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        undo.enter_context(internals.real_tensors())
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(restore_generators, states)
        copies: dict[int, Tensor] = {}
        for part, saved in attributes.items():
            undo.callback(_assign, vars(part), saved)
            internals.call_plainly(part)
            for table in internals.buffer_table(part), internals.parameter_table(part):
                undo.callback(_assign, table, dict(table))
                table.update({key: _copy(each, copies) for key, each in table.items()})
        inputs = trees.map_tensors(lambda tensor: _copy(tensor, copies, is_input=True), inputs)
        snapshot = Snapshot(parts | {None: inputs}, is_thorough=True)
        ours, caches = set(map(id, copies.values())), []
        for path, tensor in snapshot.tensors().items():
            if id(tensor) in ours or type(tensor) is not Tensor:
                continue
            if path[0] is None and tensor.numel() > _LARGEST and tensor.layout is torch.strided:
                caches.append(tensor)
            else:
                undo.callback(rewrite, tensor, tensor.clone())
        undo.callback(snapshot.restore)
        if caches:
            undo.enter_context(_Journal(caches, undo.enter_context(contextlib.ExitStack())))
        yield inputs, snapshot


class _Journal(internals.DispatchMode):
    """Saves a tensor at the first write. A cache has all blocks' states, and a block writes one."""

    def __init__(self, tensors: list[Tensor], undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._unwritten, self._undo = tensors, undo

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for target in trees.tensors(internals.written_arguments(op, args, kwargs or {})):
            if type(target) is Tensor and target.layout is torch.strided:
                self._save(target.untyped_storage())
        return op(*args, **kwargs or {})

    def _save(self, storage: torch.UntypedStorage) -> None:
        for tensor in self._unwritten:
            if tensor.untyped_storage() is storage:
                self._undo.callback(rewrite, tensor, tensor.clone())
        self._unwritten = [t for t in self._unwritten if t.untyped_storage() is not storage]


def _copy(tensor: Any, copies: dict[int, Tensor], *, is_input: bool = False) -> Any:
    if tensor is None or isinstance(tensor, DTensor):
        return tensor
    if tensor.numel() > _LARGEST and not is_input and type(tensor) is not Tensor:
        return tensor
    if id(tensor) not in copies:
        is_plain = type(tensor) in (Tensor, nn.Parameter) or (not is_input and _is_whole(tensor))
        clone = tensor.detach().clone() if is_plain else tensor
        if is_plain and not is_input and (tensor.requires_grad or isinstance(tensor, nn.Parameter)):
            clone = nn.Parameter(clone, tensor.requires_grad)
            vars(clone)[COPY] = True
        elif is_plain and tensor.requires_grad:
            with torch.enable_grad():  # not a leaf, so that it may be written to
                clone = clone.requires_grad_().clone()
        if is_plain and is_input:
            vars(clone).update(vars(tensor))
        copies[id(tensor)] = clone
    return copies[id(tensor)]


def _is_whole(tensor: Tensor) -> bool:
    """Whether this is a weight that `shard` has gathered, and not one with a format of its own."""
    return type(tensor).__module__.startswith("isoshard.") and type(tensor.detach()) is Tensor


def _assign(table: dict[str, Any], saved: dict[str, Any]) -> None:
    ours = {key: value for key, value in table.items() if key.startswith("_isoshard")}
    table.clear()
    table.update(saved | ours)


def rewrite(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape != saved.shape:
        tensor.data = saved
    elif tensor.layout is torch.strided and not (tensor.is_meta or torch.equal(tensor, saved)):
        tensor.data.copy_(saved)
