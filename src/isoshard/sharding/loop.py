"""The blocks of a training loop: `microbatches`, `uneven` and `no_sync`; and `collect`."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from isoshard.runtime import internals, streams, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_job
from isoshard.runtime.errors import MismatchError
from isoshard.runtime.seeding import generator_states, seeded
from isoshard.sharding.core import capture
from isoshard.sharding.core.assignment import Assignment, OpenAssignment
from isoshard.sharding.core.audited import AuditedRound
from isoshard.sharding.core.block import Block
from isoshard.sharding.core.session import Session
from isoshard.sharding.core.settings import Summing
from isoshard.sharding.fingerprint import fingerprint
from isoshard.sharding.module.engine import Engine, engines_of, modules_of
from isoshard.sharding.values import gather_values
from isoshard.transport import Group

T = TypeVar("T")

SEED_STRIDE = 1_000_003
SEEDS = 1 << 43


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
    items, engines = list(batches), recovered_engines(model)
    check_seed(seed)
    if not engines:
        with contextlib.closing(_seed_each(items, range(len(items)), seed)) as share:
            yield share
        return
    if name := next(filter(None, (engine.session.block for engine in engines)), None):
        raise RuntimeError(f"microbatches can't be used inside `{name}`. Move it outside.")
    widest = widest_of(engines)
    session, topology = widest.session, widest.config.topology
    if seed is not None and streams.capturing(topology.device):
        raise capture.refusal(
            "a replay would not apply the next step's seed. Leave `seed` out, or let "
            "forward_backward(graph=True) do the capturing."
        )
    assignment = Assignment(topology, len(items))
    shares = assignment.shares
    repeats = {each: assignment.ranks_per_item(each.group.ranks) for each in sessions_of(engines)}
    for each in repeats:
        assignment.require_equal_passes(each.group.ranks)
    block = Block("microbatches", repeats, max(-(-len(items) // shares), 1), engines)
    check_same(session.group, items, seed)

    def my_items() -> Iterator[int]:
        for index in range(assignment.first, len(items), shares):
            if index >= shares:
                block.next_round()
            assignment.in_item = True
            yield index
            assignment.in_item = False

    is_exact = widest.config.settings.exact
    versions = _buffer_versions(model) if is_exact else {}
    is_watched = seed is not None or (is_exact and not streams.capturing(topology.device))
    unseeded = generator_states() if is_watched else None
    with block.running(), OpenAssignment.of_job().holding(assignment):
        with contextlib.closing(_seed_each(items, my_items(), seed)) as share:
            yield share
        if seed is None and unseeded and generator_states() != unseeded:
            rank = dist.get_rank()  # The others that share its batch are given its generators.
            if rank == topology.grid.along(rank, lambda axis: not axis.divides_batch)[0]:
                session.executor.warn_inexact("seed", "random numbers were drawn with no `seed`.")
        if seed is not None and assignment.stray_passes and generator_states() != unseeded:
            raise RuntimeError(
                "A forward pass ran outside `for item in share:`, as after `list(share)`, and "
                "random numbers were drawn without a seed. Run each micro-batch in its own round "
                "of that loop, and anything else after the block; or leave `seed` out."
            )
    if written := {each for each in versions if internals.version(each) != versions[each]}:
        name = next((name for name, each in model.named_buffers() if each in written), "")
        session.executor.warn_inexact("buffer", f"a forward pass wrote to the buffer `{name}`.")


def _buffer_versions(model: nn.Module) -> dict[torch.Tensor, int]:
    return {
        buffer: internals.version(buffer)
        for table in map(internals.buffer_table, modules_of(model))
        for buffer in table.values()
        if buffer is not None and not buffer.is_inference()
    }


@contextlib.contextmanager
def uneven(model: nn.Module) -> Iterator[None]:
    """Let ranks run different numbers of forward and backward passes, of any sharded models.

    A rank that has finished joins the others' transfers until they have too. Step optimizers
    after the block.
    """
    sessions = [
        session for session in sessions_of(recovered_engines(model)) if session.block is None
    ]
    if len(sessions) > 1:
        raise ValueError(
            "Parts of this model are sharded over different ranks, so a rank that has finished "
            "could not tell which group to wait in. Use one mesh, or run equal numbers of passes."
        )
    with Block("uneven", dict.fromkeys(sessions), rounds=1).running():
        yield


@contextlib.contextmanager
def loose(model: nn.Module) -> Iterator[None]:
    """Let some ranks run more forward passes than others. See Note [Loose runs]."""
    sessions = sessions_of(recovered_engines(model))
    with contextlib.ExitStack() as stack:
        if len(sessions) == 1:  # or else a rank could not tell which group to wait in
            sessions[0].loosen(True)
            stack.callback(sessions[0].loosen, False)
        yield


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Keep the whole gradients of these backward passes on this rank, to be sent together later.

    They go with the next backward pass outside the block, or when `.grad` is next used. Under
    `exact` they are sent at once, since the order of additions matters.
    """
    controls = [engine.config.controls for engine in engines_of(model)]
    before = [each.sync for each in controls]
    for each in controls:
        each.sync = False
    try:
        yield
    finally:
        for each, sync in zip(controls, before, strict=True):
            each.sync = sync


@contextlib.contextmanager
def summing() -> Iterator[None]:
    """Every model adds the ranks' gradients of these backward passes, as with `reduce="sum"`."""
    Summing.depth += 1
    try:
        yield
    finally:
        Summing.depth -= 1


def collect(model: nn.Module, values: Iterable[T]) -> list[T]:
    """Every data-parallel rank's `values`, one for each of its items, in the items' order.

    Tensors come back detached, on the host.
    """
    return collect_on(torch.device("cpu"), model, values)


@never_compiled
def collect_on(device: torch.device | None, model: nn.Module, values: Iterable[T]) -> list[T]:
    """`collect`. Without a `device`, tensors stay on theirs, and the host does not wait for it."""
    mine = [trees.map_tensors(lambda t: t.detach().to(device=device, copy=True), v) for v in values]
    if not (engines := recovered_engines(model)):
        return mine
    widest = widest_of(engines)
    session, topology = widest.session, widest.config.topology
    session.meet("collect")
    everyone = topology.route(widest.config.settings.transport, sharded=False).everyone
    shares: dict[int, list[T]] = {}
    for rank, share in zip(session.group.ranks, gather_values(everyone, mine), strict=True):
        shares.setdefault(topology.grid.batch_index(rank), share)
    absent: Any = object()
    rounds = itertools.zip_longest(*shares.values(), fillvalue=absent)
    return [value for values in rounds for value in values if value is not absent]


@never_compiled
def recovered_engines(model: nn.Module) -> list[Engine]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The first argument is the model; got a {type(model).__name__}.")
    engines = engines_of(model)
    for session in sessions_of(engines):
        if not session.computing:
            session.recover()
    return engines


def sessions_of(engines: Sequence[Engine]) -> list[Session]:
    return list(dict.fromkeys(engine.session for engine in engines))


def widest_of(engines: Sequence[Engine]) -> Engine:
    """The engine whose mesh divides the batch: the largest, and the one with the fewest shares.

    Ranks that some part needs to have the same item, such as tensor-parallel ones, then do.
    """

    def width(engine: Engine) -> tuple[int, int]:
        topology = engine.config.topology
        return len(topology.grid.ranks), -len(topology.batch_ranks)

    return max(engines, key=width)


def check_seed(seed: object) -> None:
    if seed is not None and (not isinstance(seed, int | np.integer) or not 0 <= seed < SEEDS):
        raise ValueError(f"seed must be an integer from 0 to 2**43 - 1, or None; got {seed!r}.")


def _seed_each(
    items: Sequence[T], indices: Iterable[int], seed: int | None
) -> Generator[T, None, None]:
    for index in indices:
        if AuditedRound.open:
            AuditedRound.open.begin_item(index)
        with contextlib.nullcontext() if seed is None else seeded(int(seed) * SEED_STRIDE + index):
            yield items[index]


@never_compiled
def check_same(group: Group, items: Sequence[Any], seed: int | None) -> None:
    if group.size == 1:
        return
    # Reading a device's memory stalls the host, so only the first batch gets that far.
    first = not next(current_job().once(("batches checked", group), itertools.count))
    record = np.array([len(items), fingerprint(items, read_devices=first), seed or 0], np.int64)
    highest, lowest = group.maximum(np.concatenate([record, -record])).reshape(2, -1)
    problems = "numbers of micro-batches", "batches", "seeds"
    for problem, differs in zip(problems, highest != -lowest, strict=True):
        if differs:
            raise MismatchError(
                f"Ranks passed different {problem} to microbatches, which gives each rank a share "
                "of one global batch and would drop the rest. Load the same data on all ranks (no "
                "DistributedSampler), or loop over per-rank batches without microbatches."
            )
