"""The first rank's account of a run: lines on the screen, and every step in files."""

import json
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from rich import progress as bars
from rich.console import Console
from torch import nn, profiler

import isoshard
from isoshard.data.corpus import Corpus
from isoshard.run import leader, settings
from isoshard.run.folder import cut_log
from isoshard.runtime.inputs import InputError, blaming_input
from isoshard.runtime.terminal import printable
from isoshard.train import speed
from isoshard.train.recipe import Recipe
from isoshard.transport import Group

T = TypeVar("T")
_EVENTS = ".isoshard"  # ends the names of our files for TensorBoard
_LOGS = {"train": "log.jsonl", "timings": "timings.jsonl", "eval": "eval.jsonl"}
_DRAW_SECONDS = 0.5


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(printable(message, keep=""), flush=True)


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    """For warnings that all ranks get: each is said once, with no line of source."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for warning in caught:
        say(f"Warning: {warning.message}")


def on_first_rank(recipe: Recipe, work: Callable[[], T]) -> T:
    """Work in the output folder. All ranks call this, and get the result or the error."""
    with blaming_input(f"write to the folder {recipe.out}", OSError):
        return leader.on_first_rank(Group.world(), work, InputError)


def _memory() -> int:
    """Bytes: this process's resident memory, or the most that its accelerator has held."""
    if (device := isoshard.init()).type == "cpu":
        return psutil.Process().memory_info().rss
    return torch.accelerator.max_memory_allocated(device)


class Progress:
    """All ranks make the same calls. None waits for an accelerator, unless it is profiled."""

    def __init__(self, recipe: Recipe, corpus: Corpus, model: nn.Module, done: int) -> None:
        ranks, epochs = dist.get_world_size(), recipe.steps * recipe.batch_size / corpus.sequences
        count = sum(param.numel() for param in model.parameters() if param.requires_grad)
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
        self._flops = speed.flops_per_token(model, recipe.length)
        self._peak = recipe.peak_tflops or speed.peak_tflops(settings.hardware()["name"])
        self._durations: list[float] = []  # of the steps since the last line
        self._waits = speed.Waits()
        self._board: Any = None
        with ExitStack() as stack:
            on_first_rank(recipe, lambda: self._open(done, stack))
            self._profiler = (
                stack.enter_context(_profiler(recipe, done)) if recipe.profile else None
            )
            self._bar = stack.enter_context(_Bar(recipe.steps, done))
            self.close = stack.pop_all().close
        self._since = self._steady_since = time.perf_counter()

    def _open(self, done: int, stack: ExitStack) -> None:
        recipe = self._recipe
        self._logs = {
            section: recipe.output.log(name, resumed=done > 0) for section, name in _LOGS.items()
        }
        # Steps after the checkpoint will be taken again, and so will its own evaluation.
        cut_log(self._logs["timings"], done + 1)
        if recipe.eval_data or self._logs["eval"].exists():
            cut_log(self._logs["eval"], done + (done > 0 and not recipe.evaluates_after(done)))
        for section in "eval", "timings":
            if (path := self._logs[section]).exists() and path.name != _LOGS[section]:
                say(f"{_LOGS[section]} is not a run's own, so that log goes to {path}")
        if recipe.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # A kill loses the events that were buffered, so they are written anew from the logs.
            folder = recipe.out / "tensorboard"
            for path in folder.glob(f"events.out.tfevents.*{_EVENTS}"):
                path.unlink()
            self._board = SummaryWriter(folder, purge_step=0, filename_suffix=_EVENTS)
            stack.callback(self._board.close)
            entries = []
            for section, path in self._logs.items():
                lines = path.read_text().splitlines() if path.exists() else []
                entries += [(section, json.loads(line)) for line in lines]
            for section, entry in sorted(entries, key=lambda each: each[1]["step"]):
                self._plot(section, **entry)

    def evaluate(self, step: int, measure: Callable[[], float]) -> None:
        """Note the loss that `measure` gives. The time that it takes is not training's."""
        start, loss = time.perf_counter(), measure()
        say(f"{self._label(step)}  evaluation loss {loss:.4f}")
        if dist.get_rank() == 0:
            self._write("eval", step, loss=loss)
        self._since += time.perf_counter() - start

    def record(self, step: int, values: dict[str, float]) -> None:
        """Note a finished step, counted from 1."""
        recipe, now = self._recipe, time.perf_counter()
        has_line = step % recipe.log_every == 0 or step in (self._first, recipe.steps)
        if has_line:
            (most,) = Group.world().highest([_memory()])
            if warning := self._waits.check():
                say(warning)
        if dist.get_rank() == 0:
            self._durations.append(now - self._since)
            self._plot("train", step, **values)
            self._write("timings", step, **self._timings(now - self._since))
            self._since, left = now, ""
            if step == self._first:  # It includes compiling.
                self._steady_since = now
            elif step < recipe.steps:
                pace = (now - self._steady_since) / (step - self._first)
                left = f"  {timedelta(seconds=round(pace * (recipe.steps - step)))} left"
            self._bar.show(step, f"loss {values['loss']:.4f}{left}")
            if has_line:
                say(f"{self._line(step, values)}  memory {most / 1e9:.2f} GB a rank{left}")
                self._durations.clear()
        if self._profiler is not None:
            self._profiler.step()

    def _timings(self, seconds: float) -> dict[str, float]:
        rate = self._recipe.batch_size * self._recipe.length / seconds
        tflops = rate * self._flops / dist.get_world_size() / 1e12
        timings = {"seconds": seconds, "tokens_per_second": rate, "tflops_per_rank": tflops}
        if self._peak:
            timings["mfu"] = tflops / self._peak
        return timings

    def _line(self, step: int, values: dict[str, float]) -> str:
        timings = self._timings(statistics.fmean(self._durations))
        line = (
            f"{self._label(step)}  loss {values['loss']:.4f}  norm {values['norm']:.2f}  "
            f"lr {values['lr']:.1e}  {timings['tokens_per_second']:,.0f} tokens/s"
        )
        return f"{line}  MFU {timings['mfu']:.1%}" if self._peak else line

    def _label(self, step: int) -> str:
        return f"step {step:>{len(str(self._recipe.steps))}}/{self._recipe.steps}"

    def _write(self, section: str, step: int, **values: float) -> None:
        path = self._logs[section]
        with blaming_input(f"write {path}", OSError), path.open("a") as log:
            print(json.dumps({"step": step, **values}), file=log)
        self._plot(section, step, **values)

    def _plot(self, section: str, step: int, **values: float) -> None:
        for name, value in values.items():
            if self._board is not None and not isinstance(value, str):  # a digest
                self._board.add_scalar(f"{section}/{name}", value, step)


class _Bar(bars.Progress):
    """Below the first rank's lines, on a terminal. No thread draws it, to leave the GIL free."""

    def __init__(self, steps: int, done: int) -> None:
        console = Console(soft_wrap=True)
        super().__init__(
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            "{task.description}",
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
            disable=dist.get_rank() != 0 or not (sys.stdout.isatty() and console.is_interactive),
        )
        self._task, self._drawn = self.add_task("", total=steps, completed=done), 0.0

    def start(self) -> None:
        super().start()
        if not self.disable:
            self.console.show_cursor()  # After a kill it would stay hidden.

    def stop(self) -> None:
        if not self.disable:  # rich would print an empty line.
            super().stop()

    def show(self, step: int, text: str) -> None:
        self.update(self._task, completed=step, description=text)
        if time.monotonic() > self._drawn + _DRAW_SECONDS:
            self._drawn = time.monotonic()
            self.refresh()


def _profiler(recipe: Recipe, done: int) -> profiler.profile:
    """Traces three steps, after as many as three in which kernels are compiled and caches fill."""
    folder, before = recipe.out / "profile", min(3, max(recipe.steps - done - 3, 0))
    say(f"Each rank writes a trace from step {done + before + 1} to {folder}")
    return profiler.profile(
        schedule=profiler.schedule(
            wait=max(before - 1, 0), warmup=min(before, 1), active=3, repeat=1
        ),
        on_trace_ready=profiler.tensorboard_trace_handler(
            str(folder), f"rank{dist.get_rank()}", use_gzip=True
        ),
    )
