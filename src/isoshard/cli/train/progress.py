"""The first rank's account of a run: lines on the screen, and every step in a file."""

import itertools
import json
import math
import time
from collections.abc import Sequence

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.cli.errors import blaming_input
from isoshard.cli.train.corpus import Corpus
from isoshard.cli.train.recipe import Recipe
from isoshard.runtime.terminal import printable


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(printable(message, keep=""), flush=True)


def memory(device: torch.device) -> int:
    """Bytes: this process's resident memory, or the most that its accelerator has held."""
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    return torch.accelerator.max_memory_allocated(device)


class Progress:
    def __init__(
        self, recipe: Recipe, corpus: Corpus, trained: Sequence[Tensor], done: int
    ) -> None:
        ranks, epochs = dist.get_world_size(), recipe.steps * recipe.batch_size / corpus.sequences
        say(
            f"Training {sum(param.numel() for param in trained):,} parameters of {recipe.model} on "
            f"{ranks} rank{'s' * (ranks > 1)}: {epochs:.3g} passes over {corpus.tokens:,} tokens"
        )
        items = math.ceil(recipe.batch_size / recipe.micro_batch_size)
        if items < (takers := ranks // (recipe.context * recipe.tensor)):
            say(f"Only {items} of {takers} ranks get a micro-batch. Raise --batch-size to use all.")
        if recipe.resume:
            say(f"Resuming after step {done}" if done else "No checkpoint yet: starting at step 1")
        self._recipe, self._first = recipe, done + 1
        self._log = recipe.out / "log.jsonl"
        self._shown = done, time.perf_counter()
        if dist.get_rank() == 0:
            with self._log.open("a+b") as log:  # Steps after the checkpoint will be taken again.
                log.seek(0)
                log.truncate(sum(map(len, itertools.islice(log, done))))

    def record(self, step: int, *, loss: float, norm: float, lr: float, memory: int) -> None:
        """Note a finished step, counted from 1."""
        if dist.get_rank() != 0:
            return
        recipe = self._recipe
        with blaming_input(f"write {self._log}", OSError), self._log.open("a") as log:
            print(json.dumps({"step": step, "loss": loss, "norm": norm, "lr": lr}), file=log)
        if step % recipe.log_every == 0 or step in (self._first, recipe.steps):
            (since, then), now = self._shown, time.perf_counter()
            speed = (step - since) * recipe.batch_size * recipe.length / (now - then)
            self._shown = step, now
            say(
                f"step {step:>{len(str(recipe.steps))}}/{recipe.steps}  loss {loss:.4f}  "
                f"norm {norm:.2f}  lr {lr:.1e}  {speed:,.0f} tokens/s  "
                f"memory {memory / 1e9:.2f} GB a rank"
            )
