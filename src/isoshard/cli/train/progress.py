"""The first rank's account of a run: lines on the screen, and every step in files."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from isoshard.cli.errors import InputError, blaming_input
from isoshard.cli.train.base import Base
from isoshard.cli.train.recipe import Recipe
from isoshard.data.corpus import Corpus
from isoshard.run import leader
from isoshard.run.folder import cut_log
from isoshard.runtime.terminal import printable
from isoshard.transport import Group

T = TypeVar("T")
_EVENTS = ".isoshard"  # ends the names of our files for TensorBoard


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(printable(message, keep=""), flush=True)


def on_first_rank(recipe: Recipe, work: Callable[[], T]) -> T:
    """Work in the output folder. All ranks call this, and get the result or the error."""
    with blaming_input(f"write to the folder {recipe.out}", OSError):
        return leader.on_first_rank(Group.world(), work, InputError)


def memory(device: torch.device) -> int:
    """Bytes: this process's resident memory, or the most that its accelerator has held."""
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    return torch.accelerator.max_memory_allocated(device)


def describe_base(name: str, base: Base) -> None:
    if base.has_encoder:
        say(f"Warning: only the decoder of {name} is trained, with no input from its encoder.")
    if base.untrained:
        parts = sorted({".".join(key.split(".")[:2]) for key in base.untrained})
        say(f"{len(base.untrained):,} tensors are not trained, and stay: {', '.join(parts[:6])}")


class Progress:
    def __init__(
        self, recipe: Recipe, corpus: Corpus, trained: Sequence[Tensor], done: int
    ) -> None:
        ranks, epochs = dist.get_world_size(), recipe.steps * recipe.batch_size / corpus.sequences
        count = sum(param.numel() for param in trained)
        say(
            f"Training {count:,} parameters of {recipe.model} on {ranks} "
            f"rank{'s' if ranks > 1 else ''}: {epochs:.3g} passes over {corpus.tokens:,} tokens"
        )
        items = math.ceil(recipe.batch_size / recipe.micro_batch_size)
        if items < (takers := ranks // (recipe.context * recipe.tensor)):
            say(f"Only {items} of {takers} ranks get a micro-batch. Raise --batch-size to use all.")
        if recipe.resume and not done:
            say("No checkpoint yet: starting at step 1")
        self._recipe, self._first = recipe, done + 1
        self._shown = done, time.perf_counter()
        self._board: Any = None
        on_first_rank(recipe, lambda: self._open(done))

    def _open(self, done: int) -> None:
        recipe = self._recipe
        self._evaluations = recipe.output.log("eval.jsonl", resumed=done > 0)
        logs = {"train": recipe.output.log("log.jsonl", resumed=done > 0)}
        # Steps after the checkpoint will be taken again, and so will its own evaluation.
        if recipe.eval_data or self._evaluations.exists():
            cut_log(self._evaluations, done + (done > 0 and not recipe.evaluates_after(done)))
            logs["eval"] = self._evaluations
            if self._evaluations.name != "eval.jsonl":
                say(f"eval.jsonl is not a run's own, so that log goes to {self._evaluations}")
        if recipe.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # A kill loses the events that were buffered, so they are written anew from the logs.
            folder = recipe.out / "tensorboard"
            for path in folder.glob(f"events.out.tfevents.*{_EVENTS}"):
                path.unlink()
            self._board = SummaryWriter(folder, purge_step=0, filename_suffix=_EVENTS)
            entries = []
            for section, path in logs.items():
                entries += [(section, json.loads(line)) for line in path.read_text().splitlines()]
            for section, entry in sorted(entries, key=lambda each: each[1]["step"]):
                self._plot(section, **entry)

    def close(self) -> None:
        if self._board is not None:
            self._board.close()

    def evaluate(self, step: int, measure: Callable[[], float]) -> None:
        """Note the loss that `measure` gives. The time that it takes is not training's."""
        start, loss = time.perf_counter(), measure()
        say(f"{self._label(step)}  evaluation loss {loss:.4f}")
        if dist.get_rank() == 0:
            self._write(self._evaluations, "eval", step, loss=loss)
        self._shown = self._shown[0], self._shown[1] + time.perf_counter() - start

    def record(self, step: int, values: dict[str, float], memory: int) -> None:
        """Note a finished step, counted from 1."""
        if dist.get_rank() != 0:
            return
        recipe = self._recipe
        loss, norm, lr = values["loss"], values["norm"], values["lr"]
        if self._board is not None:
            self._plot("train", step, **values)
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
        if self._board is not None:
            self._plot(section, step, **values)

    def _plot(self, section: str, step: int, **values: float) -> None:
        for name, value in values.items():
            if not isinstance(value, str):  # a digest
                self._board.add_scalar(f"{section}/{name}", value, step)
