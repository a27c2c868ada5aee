"""Compiled functions stay compiled, however many shapes they see."""

import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from isoshard.runtime.compiling import repeatable


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that dynamo captures. They run without inductor, which is slow."""
    captured = []

    def backend(graph, inputs, **settings):
        captured.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    return captured


def test_repeatable_passes_both_of_dynamos_limits_and_restores_them(graphs):
    compiled, config = repeatable(lambda x, *, by: x + by), torch._dynamo.config
    with config.patch(recompile_limit=1, accumulated_recompile_limit=2):
        for length in 2, 3, 4, 5, 2:
            assert compiled(torch.zeros(length), by=1).tolist() == [1] * length
        assert (config.recompile_limit, config.accumulated_recompile_limit) == (1, 2)
    assert len(graphs) == 4


def test_repeatable_joins_the_callers_graph(graphs):
    inner = repeatable(lambda x: x + 1)
    assert torch.compile(lambda x: inner(x) * 2, fullgraph=True)(torch.ones(())) == 4
    assert len(graphs) == 1


def test_a_dispatch_mode_makes_one_call_eager_and_warns(graphs):
    compiled, x = repeatable(lambda x: x + torch.compiler.is_dynamo_compiling()), torch.zeros(())
    with FlopCounterMode(display=False), pytest.warns(UserWarning, match="runs eagerly"):
        assert compiled(x) == 0
    assert compiled(x) == 1
