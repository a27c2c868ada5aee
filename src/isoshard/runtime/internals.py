"""Every private torch name that isoshard uses, each with its reason."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist


def forget_meshes() -> None:
    """Clear what DTensor remembers of meshes, after their process groups were destroyed.

    Its caches are keyed by a mesh's shape, so they would answer a new mesh with the old one.
    """
    from torch.distributed.tensor import _random, _redistribute, debug

    debug._clear_sharding_prop_cache()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _random._rng_tracker = None


@contextmanager
def on_default_group_use(notify: Callable[[], object]) -> Iterator[None]:
    """Call `notify` whenever torch looks up the default process group. It has no hook for this."""
    look_up = dist.distributed_c10d._get_default_group

    def watched() -> dist.ProcessGroup:
        notify()
        return look_up()

    dist.distributed_c10d._get_default_group = watched
    try:
        yield
    finally:
        dist.distributed_c10d._get_default_group = look_up
