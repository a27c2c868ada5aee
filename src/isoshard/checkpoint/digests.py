"""Digests of a model's weights and of a batch, which no layout or device changes.

Note [Digests of replicas]: of n copies of a weight, the first counts n times and each other one
-1 times. So equal copies count once, and a wrong bit in any of them shows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from isoshard import sharding
from isoshard.checkpoint.calls import check_model
from isoshard.checkpoint.names import Renamer
from isoshard.layout.boxes import Index, Shape
from isoshard.runtime import internals, marks, trees
from isoshard.runtime.absent import Absent, holder_of
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_device
from isoshard.runtime.digests import Digest, as_hex
from isoshard.transport import open_transport


class _StoredWeight(NamedTuple):
    """A parameter, or one of the tensors of a quantized one."""

    name: str
    param: Tensor
    suffix: str
    tensor: Tensor
    values: Tensor  # this rank's

    def signature(self) -> object:
        values = self.values
        return (
            self.name,
            id(self.param),
            type(self.param),
            values.dtype,
            values.shape,
            values.is_meta,
        )


class _Term(NamedTuple):
    """A box that this rank holds."""

    place: int  # in the list of weights
    label: str
    start: Shape
    within: Index | None  # the local values; None if it is all of them
    times: int


class _DigestPlan(NamedTuple):
    """Working it out takes as long as reading the weights. It keeps no tensor alive."""

    signature: list[object]
    samples: list[int]  # the place of one weight for each way of spreading them
    terms: dict[tuple[int, ...], list[_Term]]  # by the ranks that take part


_plans: WeakKeyDictionary[nn.Module, _DigestPlan] = WeakKeyDictionary()


def digest(model: nn.Module) -> str:
    """Sixteen hex digits that depend on the name, shape, dtype and bits of every parameter.

    They are the same on every layout and device. All ranks that hold the model call this together.
    """
    return as_hex(model_digest(model))


@never_compiled
def model_digest(model: nn.Module) -> Tensor:
    """`digest` as an int64 scalar, for which the host has not waited."""
    check_model(model)
    weights, total = _weights(model), Digest()
    signature = [each.signature() for each in weights]
    plan = _plans.get(model)
    if plan is None or plan.signature != signature:
        kinds = sharding.by_placement(each.param for each in weights)
        places = {each.param: place for place, each in enumerate(weights)}
        samples = [places[members[0]] for members in kinds]
        plan = _plans[model] = _DigestPlan(signature, samples, {})
    group = sharding.together("digest", [weights[place].param for place in plan.samples])
    ranks = (marks.this_rank(),) if group is None else group.ranks
    if ranks not in plan.terms:
        plan.terms[ranks] = list(_terms(model, weights, ranks))
    for place, label, start, index, times in plan.terms[ranks]:
        values = weights[place].values
        total.add(label, values if index is None else values[index], start, times)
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


def _weights(model: nn.Module) -> list[_StoredWeight]:
    """Faster than `named_parameters`, which would take a tenth of the digest's time."""
    weights, modules = [], [("", model)]
    for path, module in modules:
        for key, child in internals.child_table(module).items():
            if child is not None:
                modules.append((f"{path}{key}.", child))
        for key, given in internals.parameter_table(module).items():
            if given is None:
                continue
            param = sharding.as_parameter(given)
            for suffix, tensor in sharding.stored_parts(module, key, param).items():
                if sharding.is_foreign(tensor):
                    tensor = tensor.full_tensor()  # type: ignore[attr-defined]
                values = sharding.local_values(tensor)
                weights.append(_StoredWeight(path + key, param, suffix, tensor, values))
    return weights


def _terms(
    model: nn.Module, weights: list[_StoredWeight], ranks: tuple[int, ...]
) -> Iterator[_Term]:
    """A tied weight counts once, under the first of its names in the alphabet."""
    rename, seen = Renamer(model), set()
    for name, place in sorted((rename(each.name), place) for place, each in enumerate(weights)):
        _, param, suffix, tensor, values = weights[place]
        if isinstance(values, Absent) or (id(param), suffix) in seen:
            continue
        if values.is_meta:
            raise ValueError(
                f"`{name}` is on the meta device. Materialize or load the model first."
            )
        seen.add((id(param), suffix))
        # See Note [Digests of replicas].
        holders = holder.peers if (holder := holder_of(param)) else ranks
        parts = sharding.placement_of(tensor, ranks).sources(marks.this_rank())
        times = len(holders) // len(parts) if holders[0] in parts else -1
        label, boxes = _label(name + suffix, tensor), marks.part_of(tensor).boxes()
        for box, index in boxes:
            yield _Term(place, label, box.start, index if len(boxes) > 1 else None, times)


def _label(name: str, tensor: Tensor) -> str:
    return f"{name} {tensor.dtype} {list(tensor.shape)}"
