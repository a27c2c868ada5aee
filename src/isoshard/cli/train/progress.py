"""The first rank's account of a run: lines on the screen, and every step in files."""

import itertools
import json
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.cli.errors import blaming_input
from isoshard.cli.train.corpus import Packed, Sequences
from isoshard.cli.train.recipe import Recipe
from isoshard.runtime import marks
from isoshard.runtime.terminal import printable


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(printable(message, keep=""), flush=True)


def memory(device: torch.device) -> int:
    """Bytes: this process's resident memory, or the most that its accelerator has held."""
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    return torch.accelerator.max_memory_allocated(device)


def describe(data: Packed, paths: Sequence[Path]) -> None:
    name = f"{paths[0]}{f' and {len(paths) - 1} more' * (len(paths) > 1)}"
    say(
        f"{name}: {data.examples:,} examples in {data.sequences:,} sequences; the loss counts "
        f"{data.counted:,} of {data.tokens:,} tokens"
    )
    if data.cut or data.dropped:
        say(
            f"Warning: {data.cut:,} examples are cut short, and {data.dropped:,} are left out "
            "because no answer starts in time. Raise --length to keep them whole."
        )


class Progress:
    def __init__(
        self, recipe: Recipe, corpus: Sequences, trained: Sequence[Tensor], done: int
    ) -> None:
        ranks, epochs = dist.get_world_size(), recipe.steps * recipe.batch_size / corpus.sequences
        count = sum(marks.global_shape(param).numel() for param in trained)
        say(
            f"Training {count:,} parameters of {recipe.model} on "
            f"{ranks} rank{'s' * (ranks > 1)}: {epochs:.3g} passes over {corpus.tokens:,} tokens"
        )
        items = math.ceil(recipe.batch_size / recipe.micro_batch_size)
        if items < (takers := ranks // (recipe.context * recipe.tensor)):
            say(f"Only {items} of {takers} ranks get a micro-batch. Raise --batch-size to use all.")
        if recipe.resume:
            say(f"Resuming after step {done}" if done else "No checkpoint yet: starting at step 1")
        self._recipe, self._first = recipe, done + 1
        self._log, self._evaluations = recipe.out / "log.jsonl", recipe.out / "eval.jsonl"
        self._shown = done, time.perf_counter()
        self._board: Any = None
        if dist.get_rank() != 0:
            return
        # Steps after the checkpoint will be taken again, and so will its own evaluation.
        _truncate(self._log, done + 1)
        if self._evaluations.exists():
            _truncate(self._evaluations, done + (done > 0 and not recipe.evaluates_after(done)))
        if recipe.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(recipe.out / "tensorboard", purge_step=done and done + 1)

    def close(self) -> None:
        if self._board is not None:
            self._board.close()

    @contextmanager
    def evaluating(self, step: int) -> Iterator[Callable[[float], None]]:
        """Gives the function to call with the loss. The time spent is not training's."""

        def note(loss: float) -> None:
            say(f"{self._label(step)}  evaluation loss {loss:.4f}")
            if dist.get_rank() == 0:
                self._write(self._evaluations, "eval", step, loss=loss)

        start = time.perf_counter()
        yield note
        self._shown = self._shown[0], self._shown[1] + time.perf_counter() - start

    def record(self, step: int, *, loss: float, norm: float, lr: float, memory: int) -> None:
        """Note a finished step, counted from 1."""
        if dist.get_rank() != 0:
            return
        recipe = self._recipe
        self._write(self._log, "train", step, loss=loss, norm=norm, lr=lr)
        if step % recipe.log_every == 0 or step in (self._first, recipe.steps):
            (since, then), now = self._shown, time.perf_counter()
            speed = (step - since) * recipe.batch_size * recipe.length / (now - then)
            self._shown = step, now
            say(
                f"{self._label(step)}  loss {loss:.4f}  "
                f"norm {norm:.2f}  lr {lr:.1e}  {speed:,.0f} tokens/s  "
                f"memory {memory / 1e9:.2f} GB a rank"
            )

    def _label(self, step: int) -> str:
        return f"step {step:>{len(str(self._recipe.steps))}}/{self._recipe.steps}"

    def _write(self, path: Path, section: str, step: int, **values: float) -> None:
        with blaming_input(f"write {path}", OSError), path.open("a") as log:
            print(json.dumps({"step": step, **values}), file=log)
        for name, value in values.items() if self._board is not None else ():
            self._board.add_scalar(f"{section}/{name}", value, step)


def _truncate(path: Path, step: int) -> None:
    """Drop a log's lines from this step on, and any that a crash cut short."""

    def is_kept(line: bytes) -> bool:
        found = re.fullmatch(rb'\{"step": (\d+),.*\}\n', line)
        return found is not None and int(found[1]) < step

    with path.open("a+b") as log:
        log.seek(0)
        log.truncate(sum(map(len, itertools.takewhile(is_kept, log))))
