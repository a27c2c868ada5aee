"""One way to run a command's ranks, whether torchrun started them or we do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import isoshard
from isoshard.cli.errors import InputError, blaming_input
from isoshard.launch import restarts
from isoshard.launch.failure import Failure, RankError
from isoshard.runtime import environment
from isoshard.train.recipe import Device as Device
from isoshard.train.recipe import Threads as Threads

T = TypeVar("T")


def launched_ranks() -> int | None:
    """How many ranks the launcher started, if this process is one of them."""
    launch = environment.launch()
    return launch.size if launch and launch.rank is not None else None


def spans_hosts() -> bool:
    return launched_ranks() is not None and not environment.on_one_host()


def is_first() -> bool:
    launch = environment.launch()
    return not (launch and launch.rank)


def count_ranks(asked: int | None, default: int) -> int:
    launched = launched_ranks()
    if launched and asked and launched != asked and not environment.torchrun_restarts():
        raise InputError(f"--ranks is {asked}, but the launcher started {launched}. Leave it out.")
    return launched or asked or default


def device_type(asked: str | None, ranks: int) -> str:
    """The type of device that the ranks will have."""
    from isoshard.launch import rendezvous
    from isoshard.launch.launcher import Launcher

    with blaming_input(f"use --device {asked}", ValueError):
        if launched_ranks():
            return rendezvous.check(asked or rendezvous.accelerators()[0], 1)
        with Launcher.current() as launcher:
            return launcher.device_type(asked, ranks)


@contextmanager
def not_retried() -> Iterator[None]:
    """For checks before the ranks meet. A restart by torchrun would only repeat their errors."""
    try:
        yield
    except Exception as error:
        if environment.torchrun_restarts() and Failure.from_exception(0, error).repeats:
            restarts.ignore_stop_signals()  # There is an error to show.
            restarts.end_torchrun()
        raise


def run(
    fn: Callable[..., T],
    *args: Any,
    ranks: int,
    threads: int,
    device: str | None,
    grace: float = 30,
    max_restarts: int = 0,
    **restarting: Any,
) -> T:
    """Run `fn(*args)` on every rank, and return this rank's result, or else the first one's.

    Args:
        restarting: The arguments that `isoshard.spawn` and `isoshard.elastic` share.
    """
    with not_retried():
        device = device and device_type(device, ranks)
    if launched_ranks() is not None:
        return isoshard.elastic(_join_and_call, fn, args, threads, device, **restarting)
    if ranks == 1 and not max_restarts:
        return _join_and_call(fn, args, threads, device)
    spawn = partial(isoshard.spawn, threads=threads, device=device, grace=grace)
    try:
        return spawn(fn, ranks, *args, max_restarts=max_restarts, **restarting)[0]
    except RankError as error:
        if isinstance(error.__cause__, SystemExit):  # A signal to the ranks has stopped them.
            raise error.__cause__ from None
        raise


def _join_and_call(
    fn: Callable[..., T], args: tuple[Any, ...], threads: int, device: str | None
) -> T:
    import torch

    torch.set_num_threads(threads)
    with blaming_input("start", RuntimeError):
        isoshard.init(device=device)
    return fn(*args)
