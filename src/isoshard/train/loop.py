"""The trainer, as each rank runs it. Copy it, and call its `fit(Recipe.read("run.toml"))`."""

import math
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

import isoshard
from isoshard.train import building, data, diagnosis, kernels, progress, saving, starting
from isoshard.train.loss import Loss, count
from isoshard.train.optimizer import build_optimizers, update
from isoshard.train.recipe import Recipe


def fit(recipe: Recipe, rerun: Any = None) -> None:
    """Train, and write the model. Or redo a run's steps, if `rerun` makes its `Rerun`."""
    with starting.settled(recipe) as settled:
        _train(settled, rerun)


def _train(recipe: Recipe, rerun: Any) -> None:
    tokenizer = building.build_tokenizer(recipe)
    corpus, held_out = data.read(recipe, tokenizer)
    recipe = recipe.for_data(corpus.sequences)
    model, base = building.build_model(recipe), building.open_base(recipe, tokenizer)
    loss_of = Loss(recipe, model)
    if recipe.compile:
        kernels.compile_blocks(recipe, model)
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = build_optimizers(recipe, model)

    def evaluate_after(done: int) -> None:
        if held_out and recipe.evaluates_after(done):
            report.evaluate(done, lambda: _evaluate(recipe, model, loss_of, held_out))

    with (
        saving.running(recipe, model, optimizer, corpus, base, tokenizer, rerun) as run,
        closing(progress.Progress(recipe, corpus, model, run.step)) as report,
    ):
        for step in run.steps(recipe.steps):
            evaluate_after(step)
            batch = corpus.batch(step, recipe.batch_size, recipe.seed)
            micro_batches, lr = _split(recipe, batch), recipe.learning_rate(step)
            results = isoshard.forward_backward(
                model,
                micro_batches,
                loss_of,
                seed=recipe.seed_of(step),
                graph=recipe.graph,
                audit=recipe.audits(step + 1),
            )
            total_norm = isoshard.clip_grad_norm_(trained, recipe.clip or math.inf)
            # Only here does the host wait. It prepares the next step while the optimizer runs.
            (loss, aux_loss), norm = _added(results), total_norm.item()
            if not math.isfinite(loss + aux_loss + norm):
                raise diagnosis.not_finite(recipe, model, corpus, step, micro_batches, loss_of)
            update(recipe, optimizer, lr)
            values = {"loss": loss, "norm": norm, "lr": lr}
            if aux_loss:
                values["aux_loss"] = aux_loss
            run.log(batch, **values)
            report.record(step + 1, values)
        evaluate_after(recipe.steps)
        if rerun is None:
            saving.export(recipe, model, base)


def _split(recipe: Recipe, batch: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The micro-batches, each with the number of tokens that the loss counts in all of them."""
    if isoshard.init().type != "cpu":
        batch = batch.pin_memory()  # or a copy to the device would wait for it
    total = torch.tensor(count(batch))
    return [(micro, total) for micro in batch.split(recipe.micro_batch_size)]


def _added(results: list[tuple[Tensor, Tensor]]) -> list[float]:
    """The micro-batches' cross-entropy, and their auxiliary losses."""
    return [sum(row) for row in torch.stack([terms for _, terms in results], 1).tolist()]


@torch.no_grad()
def _evaluate(recipe: Recipe, model: nn.Module, loss_of: Loss, held_out: isoshard.Corpus) -> float:
    model.eval()
    total, tokens = 0.0, 0
    for batch in held_out.in_order(recipe.batch_size):
        results = isoshard.forward_backward(model, _split(recipe, batch), loss_of, seed=0)
        total += _added(results)[0] * count(batch)
        tokens += count(batch)
    model.train()
    return total / tokens
