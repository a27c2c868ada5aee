"""The first step of any call that all ranks make together: an optimizer's, or a checkpoint's."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor

from isoshard.runtime import marks
from isoshard.runtime.absent import holder_of
from isoshard.runtime.collectives import CollectiveHooks
from isoshard.runtime.device import current_job
from isoshard.sharding.core.session import Session
from isoshard.sharding.module.managed import managed_param
from isoshard.transport import Group


def together(
    call: str, params: Iterable[Tensor], *, plain_spans_world: bool = False
) -> Group | None:
    """Wait until all ranks that hold these parameters are in `call`, and return their group.

    If some are in another isoshard call, all raise MismatchError. Afterwards gradients are
    complete and modules hold shards. Parameters that nothing has spread belong to this rank
    alone, which gives None, unless `plain_spans_world`.
    """
    sessions: dict[Session, None] = {}
    ranks: set[int] = set()
    pipelines: set[tuple[int, ...]] = set()
    for param in params:
        if (managed := managed_param(param)) is not None:
            managed.unexpose()
            if managed.session not in sessions:
                sessions[managed.session] = None
                ranks.update(managed.config.topology.grid.ranks)
        if (split := marks.split_of(param)) is not None:
            ranks.update(split.ranks)
        if (holder := holder_of(param)) is not None and holder.everyone not in pipelines:
            pipelines.add(holder.everyone)
            ranks.update(holder.everyone)
    if not ranks and plain_spans_world and dist.is_initialized():
        ranks.update(range(dist.get_world_size()))
    if not ranks:
        return None
    widest = Session.of(tuple(sorted(ranks)))
    for session in dict.fromkeys([*sessions, widest]):
        session.meet(call)
        if session.block is None:
            session.flush()
    return widest.group


def meet(call: str, ranks: tuple[int, ...]) -> Group:
    """Wait until all of `ranks` are in `call`, as `together` does, but leave gradients alone."""
    session = Session.of(ranks)
    session.meet(call)
    return session.group


def caught_up() -> Group:
    """All ranks, once none waits for this one in a pass. Call it as you would a collective."""
    group = Group.world()
    for hook in current_job().once("collectives", CollectiveHooks).hooks:
        hook(frozenset(group.ranks))
    return group
