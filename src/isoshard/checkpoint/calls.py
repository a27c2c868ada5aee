"""What the public calls share: their arguments, their ranks, grad mode, and their order."""

import concurrent.futures
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from isoshard.checkpoint import frozen
from isoshard.checkpoint.errors import agreed
from isoshard.runtime.absent import holder_of
from isoshard.sharding import is_sharded, together
from isoshard.transport import Group

StrPath = str | os.PathLike[str]
Models = nn.Module | Mapping[str, nn.Module]
Optimizers = Optimizer | Mapping[str, Optimizer] | None

_running: list[Future[None]] = []


def folder_at(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is a folder's path; got a {type(path).__name__}.")
    if "://" in os.fspath(path) or not os.fspath(path):
        raise ValueError(f"{path!r} is not a folder's path. Pass a local or a mounted folder.")
    return Path(path).expanduser().absolute()


def by_name(given: Any, kind: type, default: str) -> dict[str, Any]:
    named = dict(given) if isinstance(given, Mapping) else {} if given is None else {default: given}
    for name, each in named.items():
        if not isinstance(each, kind):
            raise TypeError(
                f"`{default}` takes a torch {kind.__name__}, or a dict of them; got a "
                f"{type(each).__name__}. Other state, such as a scheduler's, goes in `extra`."
            )
        if not isinstance(name, str) or "/" in name:
            raise ValueError(f"Name each {default} by a string without '/'; got {name!r}.")
    return named


def check_model(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got a {type(model).__name__}.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, or None; got {dtype!r}.")


def meet_ranks(call: str, models: Collection[nn.Module]) -> Group:
    """Wait for the ranks that hold these models. Plain ones are replicas on all, as under DDP."""
    params = [param for model in models for param in model.parameters()]
    sharded = any(is_sharded(param) or holder_of(param) for param in params)
    ranks = together(call, params if sharded else (), plain_spans_world=True) or Group.alone()
    if call in ("save", "export"):
        with agreed(ranks):
            frozen.require_base(models)
    return ranks


@contextlib.contextmanager
def without_autograd() -> Iterator[None]:
    """`no_grad`, with inference mode off: training could not use the tensors made in that mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def in_thread(work: Callable[[], None], name: str, *, daemon: bool) -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # one rank can't cancel what the others wait for

    def run() -> None:
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name=name, daemon=daemon).start()
    return future


def in_background(work: Callable[[], None], name: str) -> Future[None]:
    """Run the one save that may be behind the training loop."""

    def run() -> None:
        try:
            work()
        except BaseException as error:
            # Nobody may ever look at the future.
            logging.getLogger("isoshard").error("%s failed: %s", name, error)
            raise

    _running.append(in_thread(run, name, daemon=False))  # Python waits for it before it exits.
    return _running[-1]


def wait_for_background() -> None:
    """Keeps saves in order, and only one captured copy in memory."""
    concurrent.futures.wait(_running)
    _running.clear()
