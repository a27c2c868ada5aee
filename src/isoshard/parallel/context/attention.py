"""Attention of this rank's queries to the keys and values of all ranks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isoshard.attention import Mask, api, attention_mask
from isoshard.parallel import activations
from isoshard.parallel.context.chunks import Chunks
from isoshard.parallel.context.tensor import TokenParts, parts_along
from isoshard.runtime import internals


def attend(
    query: TokenParts,
    key: Tensor,
    value: Tensor,
    mask: Mask | None = None,
    *,
    sinks: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`isoshard.nn.attention`, for split queries."""
    mask, chunks = api.checked(query, key, value, mask, options.get("softcap"), sinks), query.chunks
    if torch.is_autocast_enabled(kind := query.device.type) and key.dtype != torch.float64:
        key, value = (each.to(torch.get_autocast_dtype(kind)) for each in (key, value))
    all_sinks = [None] * len(chunks.strips.mine) if sinks is None else chunks.copies(sinks)
    with _gathered(chunks, key, value) as wholes:
        strips = zip(chunks.strips.mine, all_sinks, query.parts(), *wholes, strict=True)
        outputs = [
            api.attention(q, k, v, mask.for_queries(chunks.spans(strip)), sinks=own, **options)
            for strip, own, q, k, v in strips
        ]
    return query.of(outputs, query.axis, chunks)


def scaled_dot_product(
    query: TokenParts,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """torch's attention, for split queries. A mask of its own is cut to their rows."""
    chunks, length = query.chunks, query.shape[-2]
    is_plain = query.ndim == 4 and query.shape[::2] == key.shape[::2] and chunks.sequences == 1
    if is_causal and is_plain and attn_mask is None and not dropout_p:
        mask = attention_mask(torch.arange(length, device=query.device))
        return attend(query, key, value, mask, scale=options.get("scale"))
    masks: Sequence[Tensor | None] = [None] * len(chunks.strips.mine)
    if attn_mask is not None:
        rows = attn_mask.expand(*attn_mask.shape[:-2], length, -1)
        masks = parts_along(rows, rows.ndim - 2, chunks)
    elif is_causal:
        queries, keys = (torch.arange(n, device=query.device) for n in (length, key.shape[-2]))
        masks = [keys <= own[:, None] for own in chunks.split(queries, 0)]
    kernel: Callable[..., Tensor] = F.scaled_dot_product_attention
    kernel = chunks.drawing(kernel) if dropout_p else kernel
    with _gathered(chunks, key, value) as wholes:
        strips = zip(query.parts(), *wholes, masks, strict=True)
        outputs = [kernel(*inputs, dropout_p, **options) for inputs in strips]
    return query.of(outputs, query.axis, chunks)


@contextlib.contextmanager
def _gathered(chunks: Chunks, *tensors: Tensor) -> Iterator[list[Sequence[Tensor]]]:
    """Each whole tensor, for each part. What is saved of it meanwhile, backward gathers again."""
    wholes, sources = [], {}
    for tensor in tensors:
        if not isinstance(tensor, TokenParts):
            wholes.append(chunks.copies(tensor))
            continue
        parts = tensor.parts()
        plain = list(map(activations.plain, parts))
        gather = functools.partial(tensor.chunks.gather, plain, tensor.axis)
        whole = gather(partial=not chunks.exact)
        copies = chunks.copies(whole) if chunks.exact else [whole]
        if isinstance(parts[0], activations.Activation):  # its heads are in strips too
            copies = [activations.track(each.view_as(each), parts[0].cut) for each in copies]
        wholes.append(copies)
        sources[internals.storage_address(whole)] = functools.cache(torch.no_grad()(gather))
    outer = internals.outer_saved_tensor_hooks()
    # A checkpoint saves nothing anyway.
    in_checkpoint = outer and getattr(outer[0], "__module__", None) == "torch.utils.checkpoint"
    if in_checkpoint or chunks.strips.group.size == 1 or not internals.saved_tensor_hooks_allowed():
        yield wholes
        return

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if source := sources.get(internals.storage_address(tensor)):
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: source().as_strided(*geometry)
        if outer:
            return functools.partial(outer[1], outer[0](tensor))
        return functools.partial(_unchanged, tensor.detach(), internals.version(tensor))

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        yield wholes
    sources.clear()  # the hooks live as long as the graph, and each whole must not


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd doesn't check the versions of what hooks have saved."""
    if internals.version(tensor) != version:
        raise RuntimeError(
            "Attention's query or output has been modified by an inplace operation, and backward "
            "needs it. Use the out-of-place operation."
        )
    return tensor
