"""Collectives that a compiler can trace. Docstrings give the forward pass, then the backward pass.

`ranks` is a string such as "0,1", which a compiler can't make symbolic. Tokens are shared out as
`collectives.divide` does. The functions that are `allow_in_graph` run when autograd's graph is
traced, and so can look at `grad_fn`.
"""

from typing import Any

import torch
from torch import Tensor

from isoshard.parallel import audit, collectives, functional
from isoshard.parallel.collectives import divide, wait
from isoshard.parallel.tokens import TOKENS
from isoshard.transport import Group

_NAME = "a compiled block's attention or feed-forward layer"


def name_of(group: Group) -> str:
    return ",".join(map(str, group.ranks))


@torch.compiler.allow_in_graph
def enter(tensor: Tensor, ranks: str) -> Tensor:
    """Identity; all-reduce."""
    inside = functional.apply(tensor, Tensor.detach, lambda t: _all_reduce(t, ranks))
    return _audit(ranks).mark(inside, "enter", _NAME)


@torch.compiler.allow_in_graph
def leave(tensor: Tensor, ranks: str, alone: bool) -> Tensor:
    """`count_once`, at a border."""
    outside = functional.apply(count_once(tensor, ranks, alone), Tensor.detach, lambda t: t)
    return _audit(ranks).mark(outside, "leave", _NAME)


def owned(weight: Tensor | None) -> Any:
    """`audit.owned`. The graph that is traced is audited when its backward is."""
    return None if weight is None else _owned(weight)


@torch.compiler.allow_in_graph
def _owned(weight: Tensor) -> Tensor:
    return audit.owned(weight.view_as(weight))


@torch.compiler.allow_in_graph
def add_up(addend: Tensor, ranks: str) -> Tensor:
    """All-reduce; all-reduce."""
    total = functional.apply(addend, *[lambda t: _all_reduce(t, ranks)] * 2)
    if total.grad_fn is not None:
        vars(total.grad_fn)["adds_up"] = True
    return total


@torch.compiler.allow_in_graph
def count_once(tensor: Tensor, ranks: str, alone: bool) -> Tensor:
    """Identity; make a complete gradient partial.

    If a region's only result comes straight from `add_up`, that passes the gradient on instead.
    """
    node = tensor.grad_fn
    if alone and hasattr(node, "adds_up") and not functional.is_skipped(node):
        functional.skip_backward(tensor)
        return tensor.view_as(tensor)
    return functional.count_once(tensor, _group(ranks))


@torch.compiler.allow_in_graph
def gather(part: Tensor, ranks: str, total: int) -> Tensor:
    """All-gather; reduce-scatter."""
    own = part.shape[TOKENS]
    steps = lambda t: _all_gather(t, ranks, total), lambda t: _reduce_scatter(t, ranks, own)
    return functional.apply(part, *steps)


@torch.compiler.allow_in_graph
def split(whole: Tensor, ranks: str, own: int) -> Tensor:
    """This rank's tokens; all-gather."""
    total = whole.shape[TOKENS]
    steps = lambda t: _own_part(t, ranks, own), lambda t: _all_gather(t, ranks, total)
    return functional.apply(whole, *steps)


def _audit(ranks: str) -> audit.Audit:
    return _group(ranks).job.once(("compiled audit", ranks), audit.Audit)


def _group(ranks: str) -> Group:
    return Group.of(tuple(map(int, ranks.split(","))))


@torch.library.custom_op("isoshard::all_reduce", mutates_args=())
def _all_reduce(tensor: Tensor, ranks: str) -> Tensor:
    return wait(collectives.all_reduce(tensor, _group(ranks)))


@torch.library.custom_op("isoshard::all_gather", mutates_args=())
def _all_gather(part: Tensor, ranks: str, length: int) -> Tensor:
    group = _group(ranks)
    return wait(collectives.all_gather(part, group, TOKENS, divide(length, group.size)))


@torch.library.custom_op("isoshard::reduce_scatter", mutates_args=())
def _reduce_scatter(whole: Tensor, ranks: str, length: int) -> Tensor:
    group = _group(ranks)
    lengths = divide(whole.shape[TOKENS], group.size)
    return wait(collectives.reduce_scatter(whole, group, TOKENS, lengths))


@torch.library.custom_op("isoshard::own_part", mutates_args=())
def _own_part(whole: Tensor, ranks: str, length: int) -> Tensor:
    group = _group(ranks)
    part = collectives.own_part(whole, group, TOKENS, divide(whole.shape[TOKENS], group.size))
    return part.clone(memory_format=torch.contiguous_format)


def _with_length(tensor: Tensor, ranks: str, length: int) -> Tensor:
    return tensor.new_empty(*tensor.shape[:TOKENS], length, tensor.shape[-1])


_all_reduce.register_fake(lambda tensor, ranks: tensor.new_empty(tensor.shape))
for _operator in _all_gather, _reduce_scatter, _own_part:
    _operator.register_fake(_with_length)
# Ranks' slices may differ in size, and a compiler might then order their collectives differently.
for _operator in _all_reduce, _all_gather, _reduce_scatter:
    _operator.register_effect(torch.library.EffectType.ORDERED)
