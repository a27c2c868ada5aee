"""Trying a model on six tokens, to see which tokens it reads and what it does with its logits.

No answer depends on rounding, and so none on the dtype. A token that another can't see gets a
gradient of exactly 0 from it, and the head's output is replaced by known values in fp32.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import isoshard
from isoshard.runtime.inputs import InputError
from isoshard.train.forward import Forward
from isoshard.train.recipe import Recipe

_TOKENS, _POSITIONS = [3, 4, 5, 6, 7, 8], [0, 1, 2, 0, 1, 2]
_TRIED = 4  # the token whose loss is differentiated
# No cap changes the first, and every cap is reached by the second.
_KNOWN_LOGITS = [2.0**-20, 2.0**30, -(2.0**30), -32.0, -2.0, 0.0, 0.5, 8.0, 128.0]
_CANCELLED = 1e-5  # what is left, in fp32, where a recurrent layer subtracts earlier examples


class Logits(NamedTuple):
    """The model's logits are `cap * tanh(scale * x / cap)` of its head's output."""

    scale: float
    cap: float | None


def probe(recipe: Recipe, forward: Forward) -> Logits | None:
    """Refuse a model that would learn the wrong thing, and set up `forward` for this one.

    Returns None unless the loss is to be fused with the head, and can be.
    """
    if recipe.built_in:
        return Logits(1.0, None) if recipe.fused_loss else None
    forward.model.eval()
    reach, known, auxiliary = _try_packed(recipe, forward)
    if forward.packs and reach[:3].any():  # its other layers may need to see no padding mask
        forward.packs = False
        reach, known, auxiliary = _try_packed(recipe, forward)
    if reach[_TRIED + 1 :].any():
        raise InputError(
            f"{recipe.model} attends to later tokens, so it would see those that it must "
            "predict. Name a causal language model."
        )
    if recipe.keeps_apart and reach[:3].any():
        raise _leak_error(recipe)
    forward.adds_losses = bool(auxiliary)
    fused = _fitted(known) if recipe.fused_loss and type(forward.head) is nn.Linear else None
    if fused and auxiliary and not torch.equal(auxiliary, _run(forward, forward.hidden)[1]):
        fused = None  # an auxiliary loss reads the logits
    forward.model.train()
    return fused


def _try_packed(recipe: Recipe, forward: Forward) -> tuple[Tensor, Tensor, Tensor]:
    """Which tokens reach the tried one, what becomes of known logits, and the auxiliary loss."""
    sizes = torch.zeros(len(_TOKENS), device=isoshard.init())

    def note(gradient: Tensor) -> None:
        sizes.add_(gradient.reshape(len(_TOKENS), -1).abs().amax(1))

    def watch(embedding: nn.Module, args: Any, output: Tensor) -> Tensor:
        output = output + sizes.new_zeros((), requires_grad=True)  # under LoRA it is frozen
        if output.shape[:-1].numel() == len(_TOKENS):
            output.register_hook(note)
        return output

    def replace(head: nn.Module, args: Any, output: Tensor) -> Tensor:
        known = _known(output.shape[-1]).to(output.device).expand_as(output[:, :1])
        return torch.cat([known, output[:, 1:].float()], 1)

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(forward.embedding.register_forward_hook(watch))
        if type(forward.head) is nn.Linear:
            hooks.enter_context(forward.head.register_forward_hook(replace))
        try:
            first, auxiliary = _run(forward, forward.logits)
        except TypeError:  # It takes no positions.
            if not recipe.keeps_apart:
                raise
            raise _leak_error(recipe) from None
        except RuntimeError as error:
            if "BFloat16" not in str(error):  # torch has no class for a mismatch of dtypes
                raise
            raise InputError(
                f"{recipe.model} can't compute in bfloat16 ({error}). Pass --dtype float32."
            ) from error
    dist.all_reduce(sizes, dist.ReduceOp.MAX)  # one pipeline stage has them
    return (sizes > _CANCELLED * sizes.max()).cpu(), first, auxiliary


def _run(forward: Forward, call: Callable[..., tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The first token's output and the auxiliary loss, on all ranks."""
    tokens, positions = torch.tensor([[_TOKENS], [_POSITIONS]], device=isoshard.init())

    def loss(*_: Any) -> tuple[Tensor, Tensor, Tensor]:
        output, auxiliary = call(tokens, positions, tokens > 0)
        return output[0, _TRIED].float().logsumexp(0), output[0, 0].float(), auxiliary

    [(_, first, auxiliary)] = isoshard.forward_backward(forward.model, [0], loss, seed=0)
    forward.model.zero_grad()
    return first.cpu(), auxiliary.cpu()


def _known(classes: int) -> Tensor:
    return torch.tensor(_KNOWN_LOGITS).repeat(classes)[:classes]


def _fitted(logits: Tensor) -> Logits | None:
    """The scale and the cap that turn the known logits into these, if any do."""
    known = _known(len(logits))
    scale, highest = (logits[0] / known[0]).item(), logits[1].item()
    cap = highest if highest < scale * _KNOWN_LOGITS[1] / 2 else None
    expected = scale * known if cap is None else cap * torch.tanh(scale * known / cap)
    return Logits(scale, cap) if scale > 0 and torch.allclose(logits, expected) else None


def _leak_error(recipe: Recipe) -> InputError:
    return InputError(
        f"In {recipe.model}, packed examples would see each other. Pass --packing none."
    )
