import itertools

import pytest

from isoshard import Layout


@pytest.mark.parametrize(
    ("asked", "ranks", "expected"),
    [
        (Layout(), 7, Layout(shard=7)),
        (Layout(replicate=4), 7, Layout(shard=7)),
        (Layout(replicate=4), 24, Layout(replicate=4, shard=6)),
        (Layout(pipeline=4), 3, Layout(pipeline=3)),
        (Layout(tensor=2), 5, Layout(tensor=2, shard=2)),
        (Layout(tensor=4, slices=4), 3, Layout(shard=3, slices=4)),
        (Layout(tensor=8, slices=8), 1023, Layout(tensor=8, shard=127, slices=8)),
        (Layout(context=4, context_slices=4), 2, Layout(context=2, context_slices=4)),
        (Layout(tensor=2, slices=2, context=2), 7, Layout(tensor=2, slices=2, context=2)),
    ],
)
def test_the_layout_for_the_ranks_that_are_left(asked, ranks, expected):
    assert asked.refit(asked.usable(ranks)) == expected


def test_every_usable_count_has_a_layout_that_cuts_sums_alike():
    for tensor, slices, context, pipeline in itertools.product((1, 4), (None, 8), (1, 2), (1, 3)):
        asked = Layout(tensor=tensor, slices=slices, context=context, pipeline=pipeline)
        assert asked.refit(asked.ranks) == asked
        for ranks in range(tensor * context, 40):
            layout = asked.refit(count := asked.usable(ranks))
            assert 0 < layout.ranks == count <= ranks
            assert (layout.context, layout.slices) == (context, slices)
            assert layout.tensor == tensor or (slices and slices % layout.tensor == 0)


@pytest.mark.parametrize("more", [{}, {"slices": 4, "sequence_parallel": True}])
def test_too_few_ranks_for_the_same_bits(more):
    with pytest.raises(
        ValueError, match="tensor=4 with context=1 needs 4 ranks, and the job has 3"
    ):
        Layout(tensor=4, pipeline=2, **more).usable(3)
