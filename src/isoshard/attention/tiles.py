"""Attention with no compiler: a few queries at a time, with only the keys that they see.

A whole example is one call of torch's fused CPU kernel. Where that can't serve, a tile has at most
`_TILE` queries, and the backward pass computes its scores again. The loop is inside an operator, so
a compiled block doesn't depend on where examples end.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

_TILE = 256
_FUSED = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_FUSED_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _Tile(NamedTuple):
    queries: tuple[slice, ...]  # an index into [batch, heads, tokens, ...]
    keys: tuple[slice, ...]
    causal: bool = False
    hidden: Tensor | None = None  # [queries, keys]
    continues: bool = False  # the tile before it has the same queries, and other keys


def attend(*arguments: Any) -> Tensor:
    """See `_forward` for the arguments."""
    return _forward(*arguments)[0]


@torch.library.custom_op("isoshard::attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    start: Tensor,
    stop: Tensor,
    keep: Tensor | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each softmax's denominator."""
    output, logsum = (x.zero_() for x in _results(query, key, value))
    kernel = _kernel(query, value, scale, softcap)
    query, key, value = map(_with_dense_heads, (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        for tile in _tiles(start, stop, keep, whole=isinstance(kernel, _Fused)):
            inputs = query[tile.queries], key[tile.keys], value[tile.keys]
            values, own = kernel.forward(tile, *inputs)
            if tile.continues:
                both = torch.logaddexp(logsum[tile.queries], own)
                share = (own - both).exp()[..., None]
                values, own = output[tile.queries].to(share).lerp(values.to(share), share), both
            output[tile.queries], logsum[tile.queries] = values, own
    if sinks is not None:
        with_sinks = torch.logaddexp(logsum, sinks[:, None].to(logsum.dtype))
        output *= (logsum - with_sinks).exp()[..., None]
        logsum.copy_(with_sinks)
    return output, logsum


@torch.library.custom_op("isoshard::attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsum: Tensor,
    start: Tensor,
    stop: Tensor,
    keep: Tensor | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sinks need no more than their term in `logsum`, from which the probabilities are made."""
    to_query = torch.zeros_like(query)
    to_key, to_value = (torch.zeros_like(x, dtype=logsum.dtype) for x in (key, value))
    kernel = _kernel(query, value, scale, softcap)
    query, key, value = map(_with_dense_heads, (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        for tile in _tiles(start, stop, keep, whole=isinstance(kernel, _Fused)):
            rows, columns = tile.queries, tile.keys
            inputs = query[rows], key[columns], value[columns]
            terms = kernel.backward(tile, gradient[rows], *inputs, output[rows], logsum[rows])
            to_query[rows].add_(terms[0])
            to_key[columns].add_(terms[1])
            to_value[columns].add_(terms[2])
    return to_query, to_key.to(key.dtype), to_value.to(value.dtype)


def _tiles(start: Tensor, stop: Tensor, keep: Tensor | None, *, whole: bool) -> Iterator[_Tile]:
    """With `whole`, an example that needs no mask, or only a causal one, is a single tile.

    A later run of a causal example's queries is two: its earlier keys, and its own triangle.
    """
    starts, stops = start.cpu().numpy(), stop.cpu().numpy()
    kept = None if keep is None else keep.cpu().numpy()

    def tile(row: int, first: int, last: int, **mask: Any) -> _Tile:
        keys = slice(starts[row, first:last].min(), stops[row, first:last].max())
        rows, heads = slice(row, row + 1), slice(None)
        return _Tile((rows, heads, slice(first, last)), (rows, heads, keys), **mask)

    for row, first, last in _examples(starts, stops):
        left, right = starts[row, first:last], stops[row, first:last]
        is_plain = (left == left[0]).all() and (
            kept is None or kept[row, left[0] : right.max()].all()
        )
        diagonal = np.minimum(right[0] + np.arange(last - first), right[-1])
        if whole and is_plain and (right == diagonal).all():
            run, corner = tile(row, first, last), right[0] - 1
            if right[0] == right[-1] or corner == left[0]:
                yield run._replace(causal=bool(right[0] < right[-1]))
                continue
            yield run._replace(keys=(*run.keys[:2], slice(left[0], corner)))
            triangle = *run.keys[:2], slice(corner, right[-1])
            yield run._replace(keys=triangle, causal=True, continues=True)
            continue
        for begin in range(first, last, _TILE):
            part = tile(row, begin, min(begin + _TILE, last))
            queries, keys = part.queries[2], part.keys[2]
            index = torch.arange(keys.start, keys.stop, device=start.device)
            hidden = (index < start[row, queries, None]) | (index >= stop[row, queries, None])
            yield part._replace(hidden=hidden if keep is None else hidden | ~keep[row, keys])


def _examples(starts: Any, stops: Any) -> Iterator[tuple[int, int, int]]:
    """Rows, and runs of queries in them, which end with an example or at a gap."""
    for row, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        is_apart = (start[1:] >= stop[:-1]) | (start[1:] == stop[1:]) | (np.diff(stop) > 1)
        edges = np.flatnonzero(is_apart) + 1
        for first, last in itertools.pairwise([0, *edges.tolist(), len(start)]):
            if first < last and (start[first:last] < stop[first:last]).any():
                yield row, first, last


class _Fused(NamedTuple):
    scale: float

    def forward(self, tile: _Tile, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return _FUSED(*inputs, 0.0, tile.causal, **self._options(tile, inputs[0]))

    def backward(self, tile: _Tile, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return _FUSED_BACKWARD(*inputs, 0.0, tile.causal, **self._options(tile, inputs[0]))

    def _options(self, tile: _Tile, like: Tensor) -> dict[str, Any]:
        if tile.hidden is None:
            return {"scale": self.scale}
        bias = like.new_zeros(tile.hidden.shape).masked_fill_(tile.hidden, -math.inf)
        return {"scale": self.scale, "attn_mask": bias}


class _Unfused(NamedTuple):
    """In fp32 at least. Query heads are [key heads, group], so that no key is repeated."""

    scale: float
    softcap: float | None

    def forward(self, tile: _Tile, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = (self._grouped(x, inputs[1]) for x in inputs)
        scores = self._scores(query, key).masked_fill_(tile.hidden, -math.inf)  # type: ignore[arg-type]
        logsum = scores.logsumexp(-1, keepdim=True)
        logsum.masked_fill_(logsum == -math.inf, 0)  # of a query that sees no key
        output = scores.sub_(logsum).exp_() @ value
        return output.flatten(1, 2), logsum.flatten(1, 2)[..., 0]

    def backward(self, tile: _Tile, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gradient, query, key, value, output, logsum = (self._grouped(x, inputs[2]) for x in inputs)
        scores = self._scores(query, key)
        weights = (scores - logsum[..., None]).masked_fill_(tile.hidden, -math.inf).exp_()  # type: ignore[arg-type]
        expected = (gradient * output).sum(-1, keepdim=True)
        to_scores = (gradient @ value.mT).sub_(expected).mul_(weights).mul_(self.scale)
        if self.softcap is not None:
            to_scores *= 1 - (scores / self.softcap).square()
        to_query = (to_scores @ key).flatten(1, 2)
        return to_query, (to_scores.mT @ query).sum(2), (weights.mT @ gradient).sum(2)

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = (query @ key.mT).mul_(self.scale)
        if self.softcap is not None:
            scores.div_(self.softcap).tanh_().mul_(self.softcap)
        return scores

    @staticmethod
    def _grouped(tensor: Tensor, key: Tensor) -> Tensor:
        return tensor.unflatten(1, (key.shape[1], -1)).to(_wide(tensor))


def _kernel(query: Tensor, value: Tensor, scale: float, softcap: float | None) -> _Fused | _Unfused:
    if query.is_cpu and softcap is None and query.shape[-1] == value.shape[-1]:
        return _Fused(scale)
    return _Unfused(scale, softcap)


def _with_dense_heads(tensor: Tensor) -> Tensor:
    """The fused kernel takes the last stride to be 1, and doesn't check."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


@_forward.register_fake
def _results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Tokens come before heads in memory, as an output projection wants them."""
    batch, heads, queries = query.shape[:3]
    output = query.new_empty(batch, queries, heads, value.shape[-1])
    logsum = query.new_empty(batch, queries, heads, dtype=_wide(query))
    return output.transpose(1, 2), logsum.transpose(1, 2)


@_backward.register_fake
def _gradients(gradient: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(x) for x in inputs[:3])


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    query, key, value, sinks, start, stop, keep, ctx.scale, ctx.softcap = inputs
    ctx.save_for_backward(sinks, query, key, value, *output, start, stop, keep)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    sinks, *saved = ctx.saved_tensors
    to_sinks = None
    if sinks is not None:
        output, logsum = saved[3:5]
        expected = (gradient.to(logsum.dtype) * output).sum(-1)
        to_sinks = -((sinks[:, None] - logsum).exp() * expected).sum((0, 2)).to(sinks.dtype)
    return *_backward(gradient, *saved, ctx.scale, ctx.softcap), to_sinks, *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)


@register_flop_formula(torch.ops.isoshard.attention)
def _flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    """Of causal attention over whole rows, since shapes don't tell where examples end."""
    return query[:3].numel() * key[2] * (query[3] + value[3])


@register_flop_formula(torch.ops.isoshard.attention_backward)
def _backward_flops(gradient: torch.Size, *inputs: Any, **_: Any) -> int:
    query, key, value = inputs[:3]
    return query[:3].numel() * key[2] * (3 * query[3] + 2 * value[3])
