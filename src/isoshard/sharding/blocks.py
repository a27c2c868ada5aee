"""The blocks of a training loop: `microbatches`, `uneven` and `no_sync`; and `collect`."""

import contextlib
import itertools
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from isoshard.runtime import internals, trees
from isoshard.runtime.errors import MismatchError, PeerError
from isoshard.runtime.seeding import seeded
from isoshard.sharding.crew import Round
from isoshard.sharding.engine import Engine, engines_of
from isoshard.sharding.session import Session

T = TypeVar("T")

SEED_STRIDE = 1_000_003
_SAMPLE = 4096


@contextlib.contextmanager
def microbatches(
    model: nn.Module, batches: Iterable[T], *, seed: int | None = None
) -> Iterator[Iterator[T]]:
    """Divide a global batch between the data-parallel ranks, and add up its gradients.

    All ranks pass the same `batches`. The block gets an iterator over this rank's share: items
    r, r + W, ... Gradients add up as in one process, and are complete when the block ends.

    Args:
        seed: If given, item i runs as after `torch.manual_seed(seed * 1_000_003 + i)`, so that
            dropout doesn't depend on the layout. The generators are restored afterwards.
    """
    items, engines = list(batches), _engines(model)
    if seed is not None and (not isinstance(seed, int | np.integer) or not 0 <= seed < 1 << 43):
        raise ValueError(f"seed must be an integer from 0 to 2**43 - 1, or None; got {seed!r}.")
    if not engines:
        with contextlib.closing(_seed_each(items, range(len(items)), seed)) as share:
            yield share
        return
    session, topology = engines[0].session, engines[0].topology
    if session.block is not None:
        raise RuntimeError(f"microbatches can't be used inside `{session.block}`. Move it outside.")
    rounds = max(-(-len(items) // topology.data_size), 1)
    block = _Block(session, "microbatches", rounds)
    _check_same(session, items, seed)

    def my_items() -> Iterator[int]:
        for index in range(topology.data_index, len(items), topology.data_size):
            if index >= topology.data_size:
                block.next_round()
            yield index

    watched = [
        b for b in model.named_buffers() if engines[0].settings.exact and not b[1].is_inference()
    ]
    versions = [internals.version(buffer) for _, buffer in watched]
    with block.running(), contextlib.closing(_seed_each(items, my_items(), seed)) as share:
        yield share
    for (name, buffer), version in zip(watched, versions, strict=True):
        if internals.version(buffer) != version:
            session.crew.warn_inexact("buffer", f"a forward pass wrote to the buffer `{name}`.")


@contextlib.contextmanager
def uneven(model: nn.Module) -> Iterator[None]:
    """Let ranks run different numbers of forward and backward passes, of any sharded models.

    A rank that has finished serves the others at the end of the block. Step optimizers after it.
    """
    engines = _engines(model)
    if not engines or engines[0].session.block is not None:
        yield
        return
    with _Block(engines[0].session, "uneven", rounds=1).running():
        yield


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Keep the whole gradients of these backward passes on this rank, to be sent together later.

    They go with the next backward pass outside the block, or when `.grad` is next used. Under
    `exact` they are sent at once, since the order of additions matters.
    """
    controls = [engine.controls for engine in engines_of(model)]
    before = [each.sync for each in controls]
    for each in controls:
        each.sync = False
    try:
        yield
    finally:
        for each, sync in zip(controls, before, strict=True):
            each.sync = sync


def collect(model: nn.Module, values: Iterable[T]) -> list[T]:
    """Every data-parallel rank's `values`, one for each of its items, in the items' order.

    Tensors come back detached, on the host.
    """
    mine = [trees.map_tensors(lambda t: t.detach().to("cpu", copy=True), v) for v in values]
    if not (engines := _engines(model)):
        return mine
    engines[0].session.meet("collect")
    shares = engines[0].session.group.gather(mine)[:: engines[0].topology.context]
    absent: Any = object()
    rounds = itertools.zip_longest(*shares, fillvalue=absent)
    return [value for values in rounds for value in values if value is not absent]


class _Block:
    """Inside a block ranks serve each other's passes. They meet only at the end of each round."""

    def __init__(self, session: Session, name: str, rounds: int) -> None:
        self._session = session
        self._name = name
        self._left = rounds
        session.meet(f"the start of {name}")
        session.flush()  # earlier gradients are scaled by the rule outside the block

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        session = self._session
        session.block, session.team.lenient = self._name, True
        session.renew()
        self._begin_round()
        try:
            yield
            while self._left:
                self.next_round()
        except BaseException:
            if session.block is not None:  # see Note [Lazy recovery]
                session.unfinished = self._abandon
            raise

    def next_round(self) -> None:
        """One process finishes a round's items before the next round's, and so must we."""
        session = self._session
        session.recover()
        session.crew.round.over = True
        failed = session.meet(f"the end of {self._name}").failed
        self._left -= 1
        if failed or not self._left:
            self._end()
        else:
            session.flush(everything=False)
            self._begin_round()
        if failed:
            raise PeerError(
                f"Another rank left `{self._name}` through an exception. Its output has the "
                "cause. To go on, clear the gradients on all ranks."
            )

    def _begin_round(self) -> None:
        self._session.crew.round = Round(
            in_block=self._name == "microbatches", last=self._left == 1
        )

    def _abandon(self) -> None:
        self._session.crew.round.over = True
        with contextlib.suppress(MismatchError):
            self._session.meet(f"the end of {self._name}", failed=True)
        self._end()

    def _end(self) -> None:
        session, self._left = self._session, 0
        session.crew.round.over = True
        try:
            session.flush()
        finally:
            session.block, session.team.lenient, session.crew.round = None, False, Round()
        session.call_hooks()


def _engines(model: nn.Module) -> list[Engine]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The first argument is the model; got a {type(model).__name__}.")
    engines = engines_of(model)
    if len({(engine.topology.ranks, engine.topology.context) for engine in engines}) > 1:
        raise ValueError("Parts of this model are sharded over different ranks. Use one mesh.")
    if engines and not engines[0].session.computing:
        engines[0].session.recover()
    return engines


def _seed_each(
    items: Sequence[T], indices: Iterable[int], seed: int | None
) -> Generator[T, None, None]:
    for index in indices:
        with contextlib.nullcontext() if seed is None else seeded(int(seed) * SEED_STRIDE + index):
            yield items[index]


def _check_same(session: Session, items: Sequence[Any], seed: int | None) -> None:
    if len(session.group.ranks) == 1:
        return
    # Reading a device's memory stalls the host, so only the first batch gets that far.
    mine = [len(items), _fingerprint(items, read_devices=not session.batches_checked), seed or 0]
    session.batches_checked = True
    record = np.array(mine, np.int64)
    highest, lowest = session.group.maximum(np.concatenate([record, -record])).reshape(2, -1)
    problems = "numbers of micro-batches", "batches", "seeds"
    for problem, differs in zip(problems, highest != -lowest, strict=True):
        if differs:
            raise MismatchError(
                f"Ranks passed different {problem} to microbatches, which gives each rank a share "
                "of one global batch and would drop the rest. Load the same data on all ranks (no "
                "DistributedSampler), or loop over per-rank batches without microbatches."
            )


def _fingerprint(items: Sequence[Any], *, read_devices: bool) -> int:
    digest = 0
    for leaf in trees.leaves(items):
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            data = leaf.flat[:: max(leaf.size // _SAMPLE, 1) | 1].tobytes()
        elif isinstance(leaf, Tensor):
            data = repr(leaf.shape).encode() if not leaf.is_nested else b""
            plain = type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested
            if plain and not leaf.is_meta and (leaf.is_cpu or read_devices):
                sample = leaf.detach().reshape(-1)[:: max(leaf.numel() // _SAMPLE, 1) | 1]
                copy = torch.empty(len(sample), dtype=leaf.dtype, device="cpu").copy_(sample)
                data += copy.view(torch.uint8).numpy().tobytes()
        else:
            simple = isinstance(leaf, str | bytes | int | float | range | slice | np.generic)
            data = (repr(leaf) if simple else type(leaf).__name__).encode()
        digest = zlib.crc32(data, digest)
    return digest
