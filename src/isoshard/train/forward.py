"""Calling a built-in or a Hugging Face model on a micro-batch."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

import isoshard
from isoshard.train.recipe import Recipe


class Forward:
    """Each call also returns the model's auxiliary losses, such as a router's load balancing.

    A Hugging Face model adds those to what its `loss_function` returns, so that is made to be 0.

    Attributes:
        adds_losses: Whether to ask for them.
        wants_balancing: Whether the config gives a router's loss a weight.
        packs: Whether `isoshard`'s attention is told where examples end, which spares a wait for
            the device. Otherwise the model must see that from the positions.
    """

    def __init__(self, recipe: Recipe, model: Any) -> None:
        self.model, self._built_in = model, recipe.built_in
        self._apart = recipe.keeps_apart
        self._router_logits: bool | None = None  # None for a model that has no such option
        self.adds_losses = self.wants_balancing = self.packs = self._calls_loss_function = False
        if recipe.built_in:
            self.head, self.embedding = model.lm_head, model.embed_tokens
            return
        self.head, self.embedding = model.get_output_embeddings(), model.get_input_embeddings()
        for part in model.modules():
            if hasattr(type(part), "loss_function"):
                part.loss_function = self._no_loss
        config = model.config.get_text_config()
        self.packs = self._apart and config._attn_implementation == "isoshard"
        self.adds_losses = recipe.aux_loss
        # Many configs give a router's loss a weight, and leave it to the trainer to ask for it.
        weight = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0))
        self.wants_balancing = bool(weight) and recipe.aux_loss
        if hasattr(config, "output_router_logits"):
            self._router_logits = bool(weight)

    def logits(
        self, inputs: Tensor, positions: Tensor | None, keep: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`positions` start again in each example, and `keep` is false for a row's padding."""
        zero = torch.zeros((), device=inputs.device)
        positions = positions if self._apart else None
        if self._built_in:
            if positions is None:
                positions = torch.arange(inputs.shape[1], device=inputs.device).expand_as(inputs)
            return self.model(inputs, positions, packed=True), zero
        asks = self.adds_losses and torch.is_grad_enabled()
        options: dict[str, Any] = {}
        if self._router_logits is not None:
            options["output_router_logits"] = asks and self._router_logits
        if asks:
            options["labels"] = inputs
        if positions is not None:
            options["position_ids"] = positions
        # Padding comes last, so only a router's loss needs to know of it. transformers finds no
        # examples in a batch that has a padding mask.
        if keep is not None and (self.packs or (asks and positions is None)):
            options["attention_mask"] = keep
        with contextlib.ExitStack() as stack:
            if self.packs and positions is not None:
                stack.enter_context(isoshard.integrations.transformers.packed(positions))
            output = self.model(input_ids=inputs, **options, use_cache=False)
        return output.logits, output.loss if asks and self._calls_loss_function else zero

    def hidden(
        self, inputs: Tensor, positions: Tensor | None, keep: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """What the model gives its head, which is left to compute only one token."""
        taken = []

        def take(head: nn.Module, args: tuple[Tensor]) -> Tensor:
            taken.append(args[0])
            return args[0].new_zeros(len(args[0]), 1, *args[0].shape[2:])

        with self.head.register_forward_pre_hook(take):
            _, auxiliary = self.logits(inputs, positions, keep)
        return taken.pop(), auxiliary

    def _no_loss(self, logits: Tensor, *_: Any, **__: Any) -> Tensor:
        self._calls_loss_function = True
        return torch.zeros((), device=logits.device)
