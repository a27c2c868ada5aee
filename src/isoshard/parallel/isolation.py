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
_LARGEST = 1 << 22  # elements. A larger tensor is taken for a weight or a cache, and is not saved.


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
        ours = set(map(id, copies.values()))
        for tensor in snapshot.tensors().values():
            if id(tensor) not in ours and type(tensor) is Tensor and tensor.numel() <= _LARGEST:
                undo.callback(_rewrite, tensor, tensor.clone())
        undo.callback(snapshot.restore)
        yield inputs, snapshot


def _copy(tensor: Any, copies: dict[int, Tensor], *, is_input: bool = False) -> Any:
    if (
        tensor is None
        or isinstance(tensor, DTensor)
        or (tensor.numel() > _LARGEST and not is_input)
    ):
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


def _rewrite(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape != saved.shape:
        tensor.data = saved
    elif tensor.layout is torch.strided and not (tensor.is_meta or torch.equal(tensor, saved)):
        tensor.data.copy_(saved)
