"""Digests of a model's weights and of a batch, which no layout or device changes.

Note [Digests of replicas]: of n copies of a weight, the first counts n times and each other one
-1 times. So equal copies count once, and a wrong bit in any of them shows.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isoshard import sharding
from isoshard.checkpoint.calls import check_model
from isoshard.checkpoint.names import Renamer
from isoshard.runtime import marks, trees
from isoshard.runtime.absent import Absent, holder_of
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_device
from isoshard.runtime.digests import Digest, as_hex
from isoshard.transport import open_transport


def digest(model: nn.Module) -> str:
    """Sixteen hex digits that depend on the name, shape, dtype and bits of every parameter.

    They are the same on every layout and device. All ranks that hold the model call this together.
    """
    return as_hex(model_digest(model))


@never_compiled
def model_digest(model: nn.Module) -> Tensor:
    """`digest` as an int64 scalar, for which the host has not waited."""
    check_model(model)
    names = _names(model)
    kinds = sharding.by_placement(names)
    group = sharding.together("digest", [members[0] for members in kinds])
    ranks = (marks.this_rank(),) if group is None else group.ranks
    total = Digest()
    for members in kinds:
        if isinstance(members[0], Absent):
            continue
        times = _times_counted(members[0], ranks)
        for param in members:
            _add_parameter(total, names[param], param, times)
    if len(ranks) == 1:
        return total.result()
    result = total.result(current_device()).view(1)
    open_transport("auto", ranks, current_device(), "norm").all_reduce(result).wait()
    return result[0]


@never_compiled
def batch_digest(batch: Any) -> Tensor:
    """The digest of tensors, arrays and plain values in lists, tuples, mappings and dataclasses.

    It is an int64 scalar, for which the host has not waited. Nothing is sent.
    """
    total = Digest()
    for index, leaf in enumerate(trees.leaves(batch)):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = torch.from_numpy(leaf.copy())
        if isinstance(leaf, Tensor):
            for piece in leaf.unbind() if leaf.is_nested else [leaf]:
                total.add(_label(str(index), piece), piece)
        else:
            total.add(f"{index} {_describe(leaf)}", torch.empty(0))
    return total.result()


def _describe(value: object) -> str:
    """Any other object's `repr` may hold its address."""
    if isinstance(value, np.ndarray | np.generic):
        return " ".join(map(_describe, value.ravel().tolist()))
    return ascii(value) if isinstance(value, str | bytes | int | float) else type(value).__name__


def _names(model: nn.Module) -> dict[Tensor, str]:
    """A tied parameter has the first of its names in the alphabet."""
    rename = Renamer(model)
    names: dict[Tensor, str] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        name, param = rename(name), sharding.as_parameter(param)
        names[param] = min(name, names.get(param, name))
    return names


def _times_counted(param: Tensor, ranks: tuple[int, ...]) -> int:
    """See Note [Digests of replicas]."""
    placement, holder = sharding.placement_of(param, ranks), holder_of(param)
    holders = holder.peers if holder else ranks
    parts = placement.sources(marks.this_rank())
    return len(holders) // len(parts) if holders[0] in parts else -1


def _add_parameter(total: Digest, name: str, param: Any, times: int) -> None:
    if sharding.is_foreign(param):
        param = param.full_tensor()
    local = sharding.local_values(param)
    if local.is_meta:
        raise ValueError(f"`{name}` is on the meta device. Materialize or load the model first.")
    label = _label(name, param)
    for box, view in marks.views_of(local, marks.part_of(param)):
        total.add(label, view, box.start, times)


def _label(name: str, tensor: Tensor) -> str:
    return f"{name} {tensor.dtype} {list(tensor.shape)}"
