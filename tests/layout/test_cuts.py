import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from isoshard.layout import cuts

quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@quick
@given(rows=st.integers(1, 40), parts=st.integers(1, 9))
def test_parts_are_torch_chunks_and_then_empty(rows, parts):
    cut = cuts.Cut((rows, 3), (3, 1), parts)
    expected = [chunk.tolist() for chunk in torch.arange(rows).chunk(parts)]
    expected += [[]] * (parts - len(expected))
    assert [list(range(*cut.span(index))) for index in range(parts)] == expected
    assert cut.part == 3 * len(expected[0])


@quick
@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_row_major_keeps_each_row_in_one_range(shape, choose):
    tensor = torch.empty(shape).permute(choose.sample(range(len(shape)), len(shape)))
    shape = tuple(tensor.shape)
    strides = cuts.row_major(shape, tensor.stride())
    places = torch.arange(tensor.numel()).as_strided(shape, strides)
    assert places.reshape(shape[0], -1).sort().values.flatten().tolist() == [*range(tensor.numel())]


def test_channels_last_is_kept_and_gaps_are_not_dense():
    assert cuts.row_major((4, 3, 2, 2), (12, 1, 6, 3)) == (12, 1, 6, 3)
    assert not cuts.is_dense((4, 3), (6, 1))


def test_small_tensors_share_a_transfer():
    sizes = [8, cuts.ALONE_BYTES, 8, 8]
    assert cuts.segments(sizes, [False, False, False, True]) == [[0, 2], [1], [3]]


def test_only_neighbours_of_one_kind_merge_and_only_up_to_the_limit():
    groups = [("a", 4), ("b", 1), ("a", 4), ("b", 1), ("a", 4), ("a", 20), ("a", 1)]
    assert cuts.merge(groups, 10) == [[0, 2], [1, 3], [4], [5], [6]]
