"""A micro-batch's share of the mean loss over all counted tokens of its global batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import isoshard
from isoshard.cli import models
from isoshard.cli.errors import InputError
from isoshard.cli.train import progress
from isoshard.cli.train.corpus import IGNORED
from isoshard.cli.train.recipe import Dtype, Packing, Recipe


def count(batch: Tensor) -> int:
    """How many of the batch's tokens the loss counts."""
    return batch[:, 1:].numel() if batch.ndim == 2 else int((batch[:, 1] != IGNORED).sum())


class Loss:
    """Making one tries the model on a few tokens, on all ranks, to see what it allows."""

    def __init__(self, recipe: Recipe, model: Any) -> None:
        self._recipe, self._model = recipe, model
        self._head = model.lm_head if recipe.built_in else model.get_output_embeddings()
        self._fused = recipe.fused_loss
        with torch.no_grad():
            model.eval()
            if not recipe.built_in and self._try(self._sees_ahead):
                raise InputError(
                    f"{recipe.model} attends to later tokens, so it would see those that it must "
                    "predict. Name a causal language model."
                )
            if recipe.packing is Packing.apart and self._leaks():
                raise InputError(
                    f"In {recipe.model}, packed examples would see each other. Pass --packing none."
                )
            if self._fused and not self._try(self._head_comes_last):
                progress.say("The model changes its head's output, so the loss holds all logits.")
                self._fused = False
            model.train()

    def __call__(self, micro: Tensor, total: int) -> Tensor:
        """`total` is the `count` of the global batch."""
        positions = None
        if micro.ndim == 3:
            inputs, targets, positions = micro.unbind(1)
        elif self._fused:
            inputs, targets = micro[:, :-1], micro[:, 1:]
        else:
            mean = models.loss(self._model, micro, built_in=self._recipe.built_in)
            return mean * (count(micro) / total)
        if self._fused:
            hidden = self._hidden(inputs, positions)
            loss = isoshard.nn.linear_cross_entropy(hidden, self._head, targets, reduction="sum")
        else:
            logits = self._logits(inputs, positions).flatten(0, 1).float()
            loss = F.cross_entropy(logits, targets.flatten(), reduction="sum")
        return loss / total

    def _logits(self, inputs: Tensor, positions: Tensor | None) -> Tensor:
        """Positions that start again tell a model where an example ends."""
        packed = positions is not None and self._recipe.packing is Packing.apart
        options = {"position_ids": positions} if packed else {}
        if self._recipe.built_in:
            return self._model(inputs, **options, packed=packed)
        return self._model(input_ids=inputs, **options, use_cache=False).logits

    def _hidden(self, inputs: Tensor, positions: Tensor | None) -> Tensor:
        """What the model gives its head, which is left to compute only one token."""
        taken = []

        def take(head: nn.Module, args: tuple[Tensor]) -> Tensor:
            taken.append(args[0])
            return args[0][:, :1].detach()

        with self._head.register_forward_pre_hook(take):
            self._logits(inputs, positions)
        return taken.pop()

    def _try(self, call: Callable[[], Any]) -> Any:
        """The result, on all ranks, of a function that calls the model once."""
        if self._recipe.pipeline == 1:
            return call()
        return isoshard.forward_backward(self._model, [0], lambda *_: call(), seed=0)[0]

    def _head_comes_last(self) -> bool:
        """Some models scale or cap their logits, which the fused loss would leave out."""
        outputs = []
        tokens = torch.ones(1, 2, dtype=torch.int64, device=isoshard.init())
        with self._head.register_forward_hook(lambda *call: outputs.append(call[-1].clone())):
            logits = self._logits(tokens, None)
        is_plain = type(self._head) is nn.Linear and len(outputs) == 1
        return is_plain and torch.equal(logits.float(), outputs[0].float())

    def _sees_ahead(self) -> bool:
        """transformers also builds encoders, such as BERT, as causal language models."""
        rows = torch.tensor([[3, 4], [3, 5]], device=isoshard.init())[:, : self._recipe.length]
        return self._differ(*self._logits(rows, None)[:, 0].float())

    def _leaks(self) -> bool:
        """Whether an example's logits depend on the one before it, as in a recurrent model."""
        device, length = isoshard.init(), self._recipe.length
        rows = torch.tensor([[3, 4, 5, 6, 7, 8], [9, 10, 11, 6, 7, 8]], device=device)[:, -length:]
        positions = torch.tensor([[0, 1, 2, 0, 1, 2]], device=device)[:, -length:]

        def last_logits(row: Tensor) -> Tensor:
            return self._logits(row[None], positions)[0, -3:].float()

        try:
            first, second = (self._try(partial(last_logits, row)) for row in rows)
        except TypeError:  # It takes no positions.
            return True
        return self._differ(first, second)

    def _differ(self, first: Tensor, second: Tensor) -> bool:
        # Experts round a token differently according to which other tokens they are given.
        rounding = 1e-5 if self._recipe.dtype is Dtype.float32 else 1e-2
        return bool((first - second).abs().max() > rounding * first.abs().max())
