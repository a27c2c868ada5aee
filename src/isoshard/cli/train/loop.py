"""The trainer, as each rank runs it. It uses only isoshard's public names."""

import math
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import isoshard
from isoshard.checkpoint import CheckpointError
from isoshard.cli import llama, models
from isoshard.cli.errors import InputError, blaming_input
from isoshard.cli.train import progress, text
from isoshard.cli.train.corpus import Corpus
from isoshard.cli.train.recipe import Recipe

_FILE_ERRORS = (OSError, CheckpointError)


def fit(recipe: Recipe) -> bool:
    """Train, and write the model. False if a SIGTERM ended the run early, after a save."""
    device, tokenizer = isoshard.init(), models.tokenizer_of(recipe.model)
    with tempfile.TemporaryFile(dir=recipe.out) as scratch:
        corpus = Corpus(
            text.pieces(recipe.data, recipe.encoding), tokenizer, recipe.length, scratch
        )
        model = _build(recipe)
        trained = [param for param in model.parameters() if param.requires_grad]
        optimizer = isoshard.ShardedOptimizer(trained, torch.optim.AdamW, fused=True)
        identity = recipe.identity(corpus.checksum)
        done = _restore(recipe, model, optimizer, identity)
        optimizer.param_groups[0]["weight_decay"] = recipe.weight_decay  # not the checkpoint's
        report = progress.Progress(recipe, corpus, trained, done)
        with _noting_sigterm() as terminated:
            while done < recipe.steps:
                optimizer.param_groups[0]["lr"] = lr = recipe.learning_rate(done)
                batch = corpus.batch(done, recipe.batch_size, recipe.seed).to(device)
                loss = _backward(recipe, model, batch, seed=recipe.seed << 22 | done)
                norm = isoshard.clip_grad_norm_(trained, recipe.clip or math.inf).item()
                if not math.isfinite(loss + norm):
                    raise InputError(f"Step {done + 1} diverged, to a loss of {loss}. Lower --lr.")
                optimizer.step()
                optimizer.zero_grad()
                done += 1
                # Ranks get the signal at different moments, and must stop after the same step.
                stop, memory = _largest(terminated(), progress.memory(device))
                report.record(done, loss=loss, norm=norm, lr=lr, memory=memory)
                if stop or recipe.saves_after(done):
                    _save(recipe, model, optimizer, {"step": done, "identity": identity})
                if stop and done < recipe.steps:
                    progress.say("Stopped by SIGTERM. Pass --resume to go on.")
                    return False
            _export(recipe, model, tokenizer)
    return True


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Ask for kernels that give the same bits on every run."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    mode, fill = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    # Not "warn", under which attention keeps its nondeterministic backward kernels.
    torch.set_deterministic_debug_mode("error")
    settings.fill_uninitialized_memory = False  # It would write every new tensor twice.
    try:
        yield
    except RuntimeError as error:
        kernel, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise InputError(
            f"The model uses {kernel}, which has no deterministic kernel on this device. Pass "
            "--no-exact, and runs will differ by rounding."
        ) from error
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fill


def _build(recipe: Recipe) -> nn.Module:
    """The model in its layout. No rank ever holds all of it, unless the stage says so."""
    models.check_length(recipe.model, recipe.length, "--length")
    with torch.device("meta"):
        model = models.build(recipe.model)
        if recipe.lora:
            model = models.with_lora(model, recipe.lora)
    mesh = isoshard.mesh(replicate=recipe.replicate, context=recipe.context, tensor=recipe.tensor)
    precision = isoshard.Precision(
        compute=getattr(torch, recipe.dtype),
        gather_format=recipe.gather_format.value if recipe.gather_format else None,
        reduce_format=recipe.reduce_format.value if recipe.reduce_format else None,
    )
    with blaming_input("lay the model out", ValueError):
        if recipe.tensor > 1:
            plan = llama.TENSOR_PLAN if recipe.built_in else None
            isoshard.tensor_parallel(model, mesh=mesh, plan=plan)
        if recipe.context > 1:
            isoshard.context_parallel(model, mesh=mesh)
        isoshard.shard(
            model,
            mesh=mesh,
            stage=recipe.stage,
            exact=recipe.exact,
            transport=recipe.transport.value,
            precision=precision,
        )
    if recipe.built_in:
        isoshard.materialize(model, seed=recipe.seed)
    else:
        folder = models.weights_folder(recipe.model)
        with blaming_input(f"load {recipe.model!r}", *_FILE_ERRORS):
            isoshard.load(folder, model)
    return model.train()


def _backward(recipe: Recipe, model: nn.Module, batch: Tensor, seed: int) -> float:
    """Add up the gradient of a global batch, and return its mean loss."""
    losses = []
    with isoshard.microbatches(model, batch.split(recipe.micro_batch_size), seed=seed) as share:
        for micro in share:
            loss = models.loss(model, micro, built_in=recipe.built_in) * (len(micro) / len(batch))
            loss.backward()
            losses.append(loss.detach())
    return sum(loss.item() for loss in isoshard.collect(model, losses))


def _restore(recipe: Recipe, model: nn.Module, optimizer: Any, identity: dict[str, Any]) -> int:
    """Load the checkpoint, if there is one, and return the number of steps behind it."""
    if not any(_largest(recipe.has_checkpoint())):
        return 0
    with blaming_input(f"resume from {recipe.checkpoint}", *_FILE_ERRORS):
        extra = isoshard.load(recipe.checkpoint, model, optimizer)
    for option, value in identity.items():
        if extra["identity"][option] != value:
            raise InputError(
                f"{recipe.checkpoint} was trained with {option} {extra['identity'][option]}, not "
                f"{value}. Pass the same again, or choose another --out."
            )
    if extra["step"] > recipe.steps:
        raise InputError(f"{recipe.checkpoint} is already at step {extra['step']}. Raise --steps.")
    return extra["step"]


def _save(recipe: Recipe, model: nn.Module, optimizer: Any, extra: dict[str, Any]) -> None:
    with blaming_input(f"write {recipe.checkpoint}", *_FILE_ERRORS):
        isoshard.save(recipe.checkpoint, model, optimizer, extra=extra, trainable_only=True)
    progress.say(f"Saved step {extra['step']} in {recipe.checkpoint}")


def _export(recipe: Recipe, model: nn.Module, tokenizer: Any) -> None:
    with blaming_input(f"write the model to {recipe.out}", *_FILE_ERRORS):
        isoshard.export(recipe.out, model)
        if tokenizer is not None and dist.get_rank() == 0:
            tokenizer.save_pretrained(recipe.out)
    progress.say(f"Wrote the model to {recipe.out}")


def _largest(*values: int) -> list[int]:
    """The maximum of each value over all ranks."""
    record = torch.tensor(values, dtype=torch.int64, device=isoshard.init())
    dist.all_reduce(record, dist.ReduceOp.MAX)
    return record.tolist()


@contextmanager
def _noting_sigterm() -> Iterator[Callable[[], bool]]:
    received = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield lambda: bool(received)
    finally:
        signal.signal(signal.SIGTERM, previous)
