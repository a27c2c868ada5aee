"""The trainer, as each rank runs it. It uses only isoshard's public names."""

import math
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

import isoshard
from isoshard.cli import models
from isoshard.cli.errors import InputError
from isoshard.cli.train import data, kernels, progress, saving
from isoshard.cli.train.base import Base
from isoshard.cli.train.forward import Forward
from isoshard.cli.train.loss import Loss, count
from isoshard.cli.train.model import build_model
from isoshard.cli.train.optimizer import build_optimizers, update
from isoshard.cli.train.recipe import Recipe
from isoshard.transport import Group


def fit(recipe: Recipe, rerun: Any = None) -> None:
    """Train, and write the model. Or redo a run's steps, if `rerun` makes its `Rerun`."""
    device = isoshard.init()
    tokenizer = models.tokenizer_of(recipe.model, recipe.chat_template, recipe.tokenizer)
    corpus, held_out = data.read(recipe, tokenizer)
    recipe = recipe.for_data(corpus.sequences)
    model = build_model(recipe)
    base = None if recipe.built_in else Base(recipe.model, pretrained=recipe.pretrained)
    if base is not None:
        progress.describe_base(recipe.model, base)
    loss_of = Loss(recipe, Forward(recipe, model))
    if recipe.compile:
        kernels.compile_blocks(recipe, model)
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = build_optimizers(recipe, model)

    def evaluate_after(done: int) -> None:
        if held_out and recipe.evaluates_after(done):
            report.evaluate(done, lambda: _evaluate(recipe, model, loss_of, held_out))

    with (
        saving.running(recipe, model, optimizer, corpus, base, tokenizer, rerun) as run,
        closing(progress.Progress(recipe, corpus, trained, run.step)) as report,
    ):
        for step in run.steps(recipe.steps):
            evaluate_after(step)
            batch = corpus.batch(step, recipe.batch_size, recipe.seed)
            lr = recipe.learning_rate(step)
            seed, audit = recipe.seed << 22 | step, recipe.audits(step + 1)
            terms = _run(recipe, model, loss_of, batch, seed=seed, audit=audit)
            total_norm = isoshard.clip_grad_norm_(trained, recipe.clip or math.inf)
            # Only here does the host wait. It prepares the next step while the optimizer runs.
            (loss, aux_loss), norm = map(sum, terms.tolist()), total_norm.item()
            if not math.isfinite(loss + aux_loss + norm):
                raise InputError(f"Step {step + 1} diverged, to a loss of {loss}. Lower --lr.")
            update(recipe, optimizer, lr)
            values = {"loss": loss, "norm": norm, "lr": lr}
            if aux_loss:
                values["aux_loss"] = aux_loss
            run.log(batch, **values)
            report.record(step + 1, values, *Group.world().highest([progress.memory(device)]))
        evaluate_after(recipe.steps)
        if rerun is None:
            saving.export(recipe, model, base)


def _run(
    recipe: Recipe, model: nn.Module, loss_of: Loss, batch: Tensor, seed: int, audit: bool = False
) -> Tensor:
    """The micro-batches' cross-entropies and auxiliary losses, as two rows on the device.

    Unless gradients are off, add up their gradients too.
    """
    if isoshard.init().type != "cpu":
        batch = batch.pin_memory()  # or a copy to the device would wait for it
    total, graph = torch.tensor(count(batch)), recipe.graph and torch.is_grad_enabled()
    items = [(micro, total) for micro in batch.split(recipe.micro_batch_size)]
    results = isoshard.forward_backward(model, items, loss_of, seed=seed, graph=graph, audit=audit)
    return torch.stack([terms for _, terms in results], 1)


@torch.no_grad()
def _evaluate(recipe: Recipe, model: nn.Module, loss_of: Loss, held_out: isoshard.Corpus) -> float:
    model.eval()
    total, tokens = 0.0, 0
    for batch in held_out.in_order(recipe.batch_size):
        total += sum(_run(recipe, model, loss_of, batch, seed=0)[0].tolist()) * count(batch)
        tokens += count(batch)
    model.train()
    return total / tokens
