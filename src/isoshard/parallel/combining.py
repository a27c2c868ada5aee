"""Sorting tokens by expert, and adding up each token's outputs as the model itself would.

The order of those additions, and of those in the tokens' gradient, decides the last bits.
"""

import itertools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

# `send(rows, counts, hidden, tokens)` returns each row's output. The rows are `hidden[tokens]`,
# sorted by expert, and `counts` has each expert's number of them.
Send = Callable[[Tensor, list[int], Tensor, Tensor], Tensor]
# What a loop over experts sorts each one's rows by. transformers' loops go by the top-k slot.
Order = Literal["slots", "tokens"]


def implementation(module: nn.Module) -> str:
    """How it runs its experts. Only transformers' modules can say."""
    return getattr(getattr(module, "config", None), "_experts_implementation", None) or "eager"


def loops(module: nn.Module) -> bool:
    """Whether it runs one expert after another."""
    return implementation(module) == "eager"


def by_token(send: Send, experts: int, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """One gather of all the rows, and one sum over each token's top k."""
    choices, order = torch.sort(index.flatten())
    counts = _counts(choices, experts)
    order = order[: sum(counts)]
    tokens = order // index.shape[-1]
    outputs = send(hidden[tokens], counts, hidden, tokens)
    outputs = outputs.new_zeros(index.numel(), outputs.shape[1]).index_copy_(0, order, outputs)
    return (outputs.unflatten(0, index.shape) * weights.unsqueeze(-1)).sum(1).to(hidden.dtype)


def by_expert(
    send: Send, experts: int, hidden: Tensor, index: Tensor, weights: Tensor, order: Order = "slots"
) -> Tensor:
    """A gather for each expert, whose outputs are added to their tokens in the experts' order."""
    table = index.T if order == "slots" else index
    choices, cells = torch.sort(table.flatten(), stable=True)
    counts = _counts(choices, experts)
    if not (lengths := [count for count in counts if count]):
        return by_token(send, experts, hidden, index, weights)
    cells, width = cells[: sum(counts)], table.shape[1]
    major, minor = cells // width, cells % width
    chosen, ranked = (minor, major) if order == "slots" else (major, minor)
    places = list(zip(chosen.split(lengths), ranked.split(lengths), strict=True))
    outputs = send(torch.cat([hidden[tokens] for tokens, _ in places]), counts, hidden, chosen)
    total = hidden.new_zeros(len(hidden), outputs.shape[1])
    for (tokens, slots), output in zip(places, outputs.split(lengths), strict=True):
        total.index_add_(0, tokens, (output * weights[tokens, slots, None]).to(total.dtype))
    return total


def _counts(choices: Tensor, experts: int) -> list[int]:
    """Of sorted choices. The number `experts` itself marks a slot that has no expert."""
    edges = torch.arange(experts + 2, device=choices.device)
    starts = torch.searchsorted(choices, edges).tolist()  # the one wait for the device
    if starts[0] or starts[-1] < len(choices):
        raise IndexError(f"top_k_index names an expert outside 0 to {experts - 1}.")
    return [stop - start for start, stop in itertools.pairwise(starts[:-1])]
