import itertools

import pytest
import torch

from isoshard.layout.placement import Division, Placement
from isoshard.runtime import marks

FUSED = (((0, 1), (3, 5)), ((1, 3), (5, 7)))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("shards", [1, 2, 3, 5])
def test_parts_are_what_slicing_and_chunking_leave(dim, shards):
    whole = torch.arange(49).view(7, 7)
    ranks = tuple(range(100, 100 + 4 * shards))[::-1]  # 2 replicas × shards × 2 slices
    placement = Placement((7, 7), ranks, (Division(dim, 2, 1, FUSED), Division(0, shards, 2)))
    coordinates = itertools.product(range(2), range(shards), range(2))
    for rank, (replica, shard, index) in zip(ranks, coordinates, strict=True):
        sliced = torch.cat([whole.narrow(dim, a, b - a) for a, b in FUSED[index]], dim)
        expected = [*sliced.chunk(shards), *[sliced[:0]] * shards][shard]
        part = placement.part(rank)
        assert part.local_shape == expected.shape
        assert torch.equal(marks.cut_out(whole, part), expected)
        views = marks.views_of(expected, part)
        assert sum(box.numel for box, _ in views) == expected.numel()
        assert all(torch.equal(whole[box.slices], view) for box, view in views)
        assert placement.sources(rank) == ranks[replica * 2 * shards :][: 2 * shards]


def test_ranks_that_no_division_tells_apart_are_replicas():
    placement = Placement((4,), (0, 1, 2, 3), (Division(0, 2, 2),))
    assert placement.part(2) == placement.part(3) != placement.part(0)
    assert placement.sources(3) == (1, 3)
    scalar = Placement((), (0, 1))
    assert not scalar.is_cut
    assert [index for _, index in scalar.part(1).boxes()] == [()]
