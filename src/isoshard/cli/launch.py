"""One way to run a command's ranks, whether torchrun started them or we do."""

import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

import isoshard
from isoshard.cli.errors import InputError

T = TypeVar("T")

Threads = Annotated[int, typer.Option(min=1, max=1024, help="Threads per rank.")]


def launched_ranks() -> int | None:
    """How many ranks the launcher started, if this process is one of them."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= set(os.environ) else None


def spans_hosts() -> bool:
    launched = launched_ranks()
    return launched is not None and os.environ.get("LOCAL_WORLD_SIZE") != str(launched)


def is_first() -> bool:
    return launched_ranks() is None or os.environ["RANK"] == "0"


def count_ranks(asked: int | None, default: int) -> int:
    launched = launched_ranks()
    if launched and asked and launched != asked:
        raise InputError(f"--ranks is {asked}, but the launcher started {launched}. Leave it out.")
    return launched or asked or default


def run(fn: Callable[..., T], *args: Any, ranks: int, threads: int, grace: float = 30) -> T:
    """Run `fn(*args)` on every rank, and return this rank's result, or else the first one's."""
    if ranks > 1 and launched_ranks() is None:
        return isoshard.spawn(fn, ranks, *args, threads=threads, grace=grace)[0]
    import torch

    torch.set_num_threads(threads)
    isoshard.init()
    return fn(*args)
