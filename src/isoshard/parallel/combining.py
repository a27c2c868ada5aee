"""Sorting tokens by expert, and adding up each token's outputs as the model itself would.

The order of those additions, and of those in the tokens' gradient, decides the last bits.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

# Takes rows sorted by expert and each expert's number of them, and returns each row's output.
Send = Callable[[Tensor, list[int]], Tensor]


def loops(module: nn.Module) -> bool:
    """Whether it runs one expert after another. Only transformers' modules can say otherwise."""
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return implementation in (None, "eager")


def by_token(send: Send, experts: int, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """One gather of all the rows, and one sum over each token's top k."""
    choices, order = torch.sort(index.flatten())
    counts = _counts(choices, experts)
    order = order[: sum(counts)]
    outputs = send(hidden[order // index.shape[-1]], counts)
    outputs = outputs.new_zeros(index.numel(), outputs.shape[1]).index_copy_(0, order, outputs)
    return (outputs.unflatten(0, index.shape) * weights.unsqueeze(-1)).sum(1).to(hidden.dtype)


def by_expert(send: Send, experts: int, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """A gather for each expert, whose outputs are added to their tokens in the experts' order."""
    choices, order = torch.sort(index.T.flatten(), stable=True)
    counts = _counts(choices, experts)
    if not (lengths := [count for count in counts if count]):
        return by_token(send, experts, hidden, index, weights)
    places = [(run % len(index), run // len(index)) for run in order[: sum(counts)].split(lengths)]
    outputs = send(torch.cat([hidden[tokens] for tokens, _ in places]), counts)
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
