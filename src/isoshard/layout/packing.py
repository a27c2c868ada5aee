"""Examples of any lengths, in micro-batches of about equal cost. Pure arithmetic."""

import heapq
import operator
from collections.abc import Iterable

# The length at which causal attention costs as much as the rest, in a layer that is 4,096 wide.
_EVEN_LENGTH = 12 * 4096


def pack(lengths: Iterable[int], max_tokens: int, *, multiple_of: int = 1) -> list[list[int]]:
    """Divide examples into micro-batches of at most `max_tokens`, and return their indices.

    The micro-batches have nearly equal numbers of tokens, and the costliest come first. So those
    that ranks compute side by side take about equally long, on any number of ranks.

    Args:
        multiple_of: Make their number a multiple of this, if there are enough examples.
    """
    sizes = list(map(operator.index, lengths))
    if min(operator.index(max_tokens), operator.index(multiple_of)) < 1:
        raise ValueError(
            f"max_tokens and multiple_of must be positive: {max_tokens}, {multiple_of}."
        )
    for index, size in enumerate(sizes):
        if not 0 <= size <= max_tokens:
            raise ValueError(
                f"Example {index} has {size} tokens, and a micro-batch holds 0 to {max_tokens}. "
                "Shorten it, or raise max_tokens."
            )
    count = max(-(-sum(sizes) // max_tokens), 1)
    while True:
        count += -count % multiple_of
        batches = _spread(sizes, count, max_tokens)
        if len(batches) == count:
            break
        count = len(batches)

    def cost(batch: list[int]) -> int:
        return sum(sizes[index] * (_EVEN_LENGTH + sizes[index]) for index in batch)

    return sorted(map(sorted, filter(None, batches)), key=cost, reverse=True)


def _spread(sizes: list[int], count: int, limit: int) -> list[list[int]]:
    """Longest first, each into the emptiest of `count` batches, or a new one if that is full."""
    heap: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        tokens, batch = heapq.heappop(heap) if heap[0][0] + sizes[index] <= limit else (0, [])
        batch.append(index)
        heapq.heappush(heap, (tokens + sizes[index], batch))
    return [batch for _, batch in heap]
