"""What can't be converted, or can't be run, fails on every rank with its cause and remedy."""

import pickle
from functools import partial

import pytest
import torch
from support import models
from support.models import build, data
from support.parallel import PLAN, FusedAttention, Transformer, tokens
from torch import nn

import isoshard
from isoshard.runtime.errors import MismatchError

pytestmark = pytest.mark.ranks(2)
PAIR = {"up": "colwise", "down": "rowwise"}


def test_bad_plans_leave_the_model_unchanged():
    fused = partial(Transformer, attention=FusedAttention)
    cases = [
        (Transformer, None, "carries no plan"),
        (Transformer, {"blocks.*.q": "colwise"}, r"'blocks\.\*\.q' matches nothing"),
        (Transformer, {"q": "columns"}, "unknown style 'columns'"),
        (Transformer, {"first_norm": "colwise"}, "is a LayerNorm, which can't be 'colwise'"),
        (Transformer, {"q.bias": "colwise"}, "can be cut only in a module that has"),
        (Transformer, {"embed": "rowwise", "head": "rowwise"}, "cuts in two ways"),
        (Transformer, PLAN | {"gate_up": "colwise"}, "looks fused"),
        (fused, {"qkv": (48, 24), "out": "rowwise"}, "don't add up to the 96 outputs"),
        (partial(Transformer, 9, 3), PLAN, "These rank counts would do: 1, 3"),
        (partial(Transformer, 4, 1), PLAN, r"would do: 1\."),
        (partial(models.Block, hidden=1), PAIR, "too small to give each of 2 ranks"),
    ]
    for make, plan, message in cases:
        model = build(make)
        with pytest.raises(ValueError, match=message):
            isoshard.tensor_parallel(model, plan=plan)
        torch.testing.assert_close(model.state_dict(), build(make).state_dict())
        assert not any("forward" in vars(module) for module in model.modules())


def test_calls_in_the_wrong_order_or_place():
    with pytest.raises(ValueError, match="already sharded"):
        isoshard.tensor_parallel(isoshard.shard(Transformer()), plan=PLAN)
    with pytest.raises(ValueError, match="already context-parallel"):
        isoshard.tensor_parallel(isoshard.context_parallel(Transformer()), plan=PLAN)
    with pytest.raises(ValueError, match="needs a mesh from"):
        isoshard.tensor_parallel(Transformer(), mesh=isoshard.mesh()["shard"], plan=PLAN)
    with pytest.raises(ValueError, match=r"found none .* Keep the blocks in an nn\.ModuleList"):
        isoshard.tensor_parallel(models.Block(), plan=PAIR, sequence_parallel=True)
    with pytest.raises(ValueError, match=r"children of `blocks`\. Pass a plan that cuts"):
        isoshard.tensor_parallel(models.Stack(), plan={"head": "colwise"}, sequence_parallel=True)
    with pytest.raises(ValueError, match=r"found none\. Keep the blocks in an nn\.ModuleList"):
        isoshard.context_parallel(models.Block())
    model = isoshard.tensor_parallel(Transformer(), plan=PLAN)
    with pytest.raises(ValueError, match="already tensor-parallel"):
        isoshard.tensor_parallel(model, plan=PLAN)
    with pytest.raises(RuntimeError, match=r"only within a call of `blocks\.0\.mlp`"):
        model.blocks[0].mlp.gate_up(torch.ones(1, 10).double())
    with pytest.raises(TypeError, match="can't be pickled"):
        pickle.dumps(model)


def test_ranks_that_differ(rank):
    with pytest.raises(MismatchError, match=r"`blocks\.0\.attention\.k\.weight` of shape"):
        isoshard.tensor_parallel(Transformer(24, 6 * (rank + 1)), plan=PLAN)
    for convert in partial(isoshard.tensor_parallel, plan=PLAN), isoshard.context_parallel:
        with pytest.raises(MismatchError, match="were given different inputs"):
            convert(Transformer())(tokens(rank))


def test_a_lone_strided_token_is_compared_too(rank):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4))
    isoshard.tensor_parallel(model, plan={"1": "colwise"})
    prompt = torch.tensor([[0, rank, 2]])
    with pytest.raises(MismatchError, match="were given different inputs"):
        model(prompt[:, 1])
    model(prompt[:, 2])


def test_an_output_that_would_stay_split():
    model = nn.Sequential(nn.Linear(7, 4), nn.Linear(4, 7), nn.Linear(7, 4))
    isoshard.tensor_parallel(model, plan={"0": "colwise", "1": "rowwise", "2": "colwise"})
    with pytest.raises(ValueError, match="`2` is colwise, but no rowwise layer ran after it"):
        model(data(0))


def test_the_first_and_last_blocks_must_run_so():
    model = isoshard.tensor_parallel(models.Routed(), plan=PAIR, sequence_parallel=True)
    for order, message in ([1, 2], "out of turn"), ([0, 0], "out of turn"), ([0, 1], "never ran"):
        with pytest.raises(RuntimeError, match=message):
            model(data(0), order)
    assert model(data(0), [0, 2]).isfinite()


def test_a_module_that_stops_returning_its_row_layers_output():
    model = isoshard.tensor_parallel(Transformer(), plan=PLAN, sequence_parallel=True)
    model(tokens(0))
    model.blocks[0].mlp.down.register_forward_hook(lambda module, args, output: output * 2)
    with pytest.raises(RuntimeError, match="Run this forward pass again"):
        model(tokens(0))
    assert model(tokens(0)).shape == (2, 7, 23)
