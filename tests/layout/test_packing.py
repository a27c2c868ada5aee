import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import isoshard


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(0, 50)), st.integers(50, 120), st.integers(1, 4))
def test_each_example_is_in_one_batch_that_fits(lengths, limit, multiple):
    batches = isoshard.pack(lengths, limit, multiple_of=multiple)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(batch and sum(lengths[index] for index in batch) <= limit for batch in batches)
    assert len(batches) % multiple == 0 or len(batches) == len(lengths)


def test_few_batches_that_are_balanced_on_any_number_of_ranks():
    draw, limit = random.Random(0), 16384
    lengths = [min(int(draw.lognormvariate(7, 1)), limit) for _ in range(1024)]
    batches = isoshard.pack(torch.tensor(lengths), limit)
    assert len(batches) <= math.ceil(sum(lengths) / limit) + 1
    costs = [sum(lengths[i] * (12 * 4096 + lengths[i]) for i in batch) for batch in batches]
    for ranks in 2, 3, 8, 16:
        side_by_side = [costs[start : start + ranks] for start in range(0, len(costs), ranks)]
        assert sum(max(each) * len(each) for each in side_by_side) < 1.03 * sum(costs)


def test_refusals():
    with pytest.raises(ValueError, match="Example 1 has 9 tokens"):
        isoshard.pack([3, 9], 8)
    with pytest.raises(ValueError, match="must be positive"):
        isoshard.pack([], 0)
    with pytest.raises(TypeError):
        isoshard.pack([1.5], 8)
