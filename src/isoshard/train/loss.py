"""A micro-batch's share of the mean loss over all counted tokens of its global batch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import isoshard
from isoshard.data.schema import IGNORED
from isoshard.train import progress
from isoshard.train.forward import Forward
from isoshard.train.probe import probe
from isoshard.train.recipe import Recipe


def count(batch: Tensor) -> int:
    """How many of the batch's tokens the loss counts."""
    return batch[:, 1:].numel() if batch.ndim == 2 else int((batch[:, 1] != IGNORED).sum())


class Loss:
    """Making one tries the model on a few tokens, on all ranks, to see what it allows."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        forward = Forward(recipe, model)
        self._forward, self._rows = forward, recipe.batch_size
        self._fused = probe(recipe, forward)
        if recipe.fused_loss and self._fused is None:
            progress.say("The model changes or uses its logits, so the loss holds all of them.")
        if forward.adds_losses:
            progress.say("Adding the model's auxiliary losses. Pass --no-aux-loss to drop them.")
        elif forward.wants_balancing:
            progress.say("The config weights a router's loss, but the model's code computes none.")

    def __call__(self, _: object, item: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """What to minimize, and its two terms: the cross-entropy and the auxiliary losses.

        `item` is the micro-batch, and the `count` of the global batch.
        """
        micro = item[0]
        moved, total = (each.to(isoshard.init(), non_blocking=True) for each in item)
        if micro.ndim == 2:
            inputs, targets, positions, keep = moved[:, :-1], moved[:, 1:], None, None
        else:
            inputs, targets, positions = moved.unbind(1)
            keep = (targets != IGNORED).flip(1).cumsum(1).flip(1) > 0  # up to the last target
        if self._fused is None:
            logits, auxiliary = self._forward.logits(inputs, positions, keep)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        else:
            hidden, auxiliary = self._forward.hidden(inputs, positions, keep)
            # With targets on the host, it can skip the ignored ones and not wait for the device.
            loss = isoshard.nn.linear_cross_entropy(
                hidden,
                self._forward.head,
                micro[:, 1:] if micro.ndim == 2 else micro[:, 1],
                reduction="sum",
                logit_scale=self._fused.scale,
                softcap=self._fused.cap,
            )
        loss, auxiliary = loss / total, auxiliary * (len(micro) / self._rows)
        return loss + auxiliary, torch.stack([loss, auxiliary]).detach()
