"""The public calls, their checks, and the choice of a kernel."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from isoshard.attention import flex, tiles
from isoshard.attention.mask import Mask


def attention_mask(
    positions: Tensor, *, keep: Tensor | None = None, window: int | None = None, causal: bool = True
) -> Mask:
    """The mask for `attention`. Make it once for a micro-batch, and give it to every layer.

    Args:
        positions: Each token's place in its example, of shape [batch, length], or [length] for
            all rows. A new example starts wherever a position is not the one before it plus 1.
            Examples don't see each other.
        keep: Of shape [batch, length], and false or 0 for padding, which no token sees.
        window: A token sees only those fewer than this many places away.
        causal: Whether a token sees only itself and earlier ones.
    """
    if positions.ndim not in (1, 2) or positions.is_floating_point():
        raise ValueError(
            "positions must be integers of shape [batch, length] or [length]; got "
            f"{positions.dtype} of shape {list(positions.shape)}."
        )
    if window is not None and window < 1:
        raise ValueError(f"window counts the token itself, so it must be at least 1; got {window}.")
    positions, length = torch.atleast_2d(positions), positions.shape[-1]
    if keep is not None:
        if keep.ndim != 2 or keep.shape[1] != length or len(positions) not in (1, len(keep)):
            raise ValueError(
                f"positions of shape {list(positions.shape)} need a `keep` of shape [batch, "
                f"{length}]; got {list(keep.shape)}."
            )
        if keep.is_floating_point():
            raise ValueError(f"keep must be booleans, or integers 0 and 1; got {keep.dtype}.")
        positions, keep = positions.expand_as(keep), keep.bool()
    index = torch.arange(length, device=positions.device).expand_as(positions)
    example = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
    start = torch.searchsorted(example, example)
    stop = index + 1 if causal else torch.searchsorted(example, example, right=True)
    if window is not None:
        start, stop = torch.maximum(start, index - window + 1), torch.minimum(stop, index + window)
    return Mask(start, stop, length, keep)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Scaled dot-product attention, whose results and gradients have the same bits on every run.

    Returns [batch, heads, queries, value size]. A query that sees no key gets zeros.

    Args:
        query: Of shape [batch, heads, queries, head size].
        key, value: The same, with a number of heads that divides the query's.
        mask: From `attention_mask`. By default each row is one example, and causal.
        scale: Multiplies the scores. By default, 1 over the root of the head size.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: For each head, one more score in every softmax, which has no value.
    """
    if has_torch_function_variadic(query, key, value):
        inputs = query, key, value
        return handle_torch_function(
            attention, inputs, *inputs, mask, scale=scale, softcap=softcap, sinks=sinks
        )
    mask = checked(query, key, value, mask, softcap, sinks).for_batch(len(query))
    kind = query.device.type
    if torch.is_autocast_enabled(kind) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError(
            f"query, key and value need one dtype; got {query.dtype}, {key.dtype} and "
            f"{value.dtype}. Convert them, or use autocast."
        )
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if mask.blocks is not None and flex.takes(query):
        return flex.attend(query, key, value, sinks, mask.blocks, scale, softcap)
    return tiles.attend(query, key, value, sinks, mask.start, mask.stop, mask.keep, scale, softcap)


def checked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Mask:
    """Raise unless these arguments of `attention` fit together. Returns the mask to use."""
    fits = query.ndim == key.ndim == value.ndim == 4 and key.shape[:3] == value.shape[:3]
    fits = fits and len(query) == len(key) and query.shape[3] == key.shape[3]
    if not (fits and key.shape[1] and query.shape[1] % key.shape[1] == 0):
        raise ValueError(
            "query, key and value must be [batch, heads, tokens, head size], and the key's heads "
            f"must divide the query's; got {list(query.shape)}, {list(key.shape)} and "
            f"{list(value.shape)}."
        )
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive, or None; got {softcap}.")
    if sinks is not None and sinks.shape != query.shape[1:2]:
        raise ValueError(
            f"sinks must have one score for each of the {query.shape[1]} heads; got the shape "
            f"{list(sinks.shape)}."
        )
    if mask is None:
        mask = attention_mask(torch.arange(query.shape[2], device=query.device))
    _check_mask(mask, query, key)
    return mask


def _check_mask(mask: Mask, query: Tensor, key: Tensor) -> None:
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask must come from isoshard.nn.attention_mask; got a {type(mask).__name__}."
        )
    rows, queries = mask.start.shape
    if rows not in (1, len(query)) or (queries, mask.keys) != (query.shape[2], key.shape[2]):
        raise ValueError(
            f"The mask is for {rows} × {queries} queries and {mask.keys} keys in a row, but there "
            f"are {len(query)} × {query.shape[2]} and {key.shape[2]}. Make it from the positions "
            "of these tokens. To decode with a cache, use scaled_dot_product_attention."
        )
    if mask.start.device != query.device:
        raise ValueError(
            f"The mask is on {mask.start.device}, and the query on {query.device}. Make it from "
            "positions on the query's device."
        )
