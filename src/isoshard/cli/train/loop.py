"""The trainer, as each rank runs it. It uses only isoshard's public names."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import torch
from torch import Tensor, nn

import isoshard
from isoshard.cli import models
from isoshard.cli.errors import InputError
from isoshard.cli.train import data, kernels, progress, saving
from isoshard.cli.train.base import Base
from isoshard.cli.train.corpus import Sequences
from isoshard.cli.train.forward import Forward
from isoshard.cli.train.loss import Loss, count
from isoshard.cli.train.model import build_model
from isoshard.cli.train.optimizer import build_optimizers, update
from isoshard.cli.train.recipe import Recipe
from isoshard.transport import Group


def fit(recipe: Recipe) -> bool:
    """Train, and write the model. False if a SIGTERM ended the run early, after a save."""
    device = isoshard.init()
    tokenizer = models.tokenizer_of(recipe.model, recipe.chat_template, recipe.tokenizer)
    with ExitStack() as stack:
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
        identity = recipe.identity(
            corpus.checksum, base.checksum() if base and recipe.lora else None
        )
        done = 0
        if Group.world().any(recipe.has_checkpoint()):
            done = saving.restore(recipe, model, optimizer, identity, reread=corpus.reread)
        progress.on_first_rank(
            recipe, lambda: saving.stage(recipe, base, tokenizer, corpus.stops, resumed=done > 0)
        )
        report = stack.enter_context(closing(progress.Progress(recipe, corpus, trained, done)))
        terminated = stack.enter_context(_noting_sigterm())
        batch = corpus.batch(done, recipe.batch_size, recipe.seed)
        while True:
            if held_out and recipe.evaluates_after(done):
                report.evaluate(done, lambda: _evaluate(recipe, model, loss_of, held_out))
            if done == recipe.steps:
                saving.export(recipe, model, base)
                return True
            lr = recipe.learning_rate(done)
            terms = _run(recipe, model, loss_of, batch, seed=recipe.seed << 22 | done)
            total_norm = isoshard.clip_grad_norm_(trained, recipe.clip or math.inf)
            update(recipe, optimizer, lr)
            done += 1
            batch = corpus.batch(done, recipe.batch_size, recipe.seed)
            # Only here does the host wait for the device.
            (loss, aux_loss), norm = map(sum, terms.tolist()), total_norm.item()
            # Ranks get the signal at different moments, and must stop after the same step.
            stop, memory = Group.world().highest([terminated(), progress.memory(device)])
            if not math.isfinite(loss + aux_loss + norm):
                raise InputError(f"Step {done} diverged, to a loss of {loss}. Lower --lr.")
            report.record(done, loss=loss, aux_loss=aux_loss, norm=norm, lr=lr, memory=memory)
            if stop or recipe.saves_after(done):
                saving.save(recipe, model, optimizer, done, identity)
            if stop and done < recipe.steps:
                progress.say("Stopped by SIGTERM. Pass --resume to go on.")
                return False


def _run(recipe: Recipe, model: nn.Module, loss_of: Loss, batch: Tensor, seed: int) -> Tensor:
    """The micro-batches' cross-entropies and auxiliary losses, as two rows on the device.

    Unless gradients are off, add up their gradients too.
    """
    if isoshard.init().type != "cpu":
        batch = batch.pin_memory()  # or a copy to the device would wait for it
    total, graph = torch.tensor(count(batch)), recipe.graph and torch.is_grad_enabled()
    items = [(micro, total) for micro in batch.split(recipe.micro_batch_size)]
    results = isoshard.forward_backward(model, items, loss_of, seed=seed, graph=graph)
    return torch.stack([terms for _, terms in results], 1)


@torch.no_grad()
def _evaluate(recipe: Recipe, model: nn.Module, loss_of: Loss, held_out: Sequences) -> float:
    model.eval()
    total, tokens = 0.0, 0
    for batch in held_out.in_order(recipe.batch_size):
        total += sum(_run(recipe, model, loss_of, batch, seed=0)[0].tolist()) * count(batch)
        tokens += count(batch)
    model.train()
    return total / tokens


@contextmanager
def _noting_sigterm() -> Iterator[Callable[[], bool]]:
    received = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield lambda: bool(received)
    finally:
        signal.signal(signal.SIGTERM, previous)
