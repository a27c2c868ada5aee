"""Tensor-parallel blocks compile into one graph, and give the one-process gradients."""

import copy
from functools import partial

import pytest
import torch
from support import models
from support.models import data
from support.parallel import PLAN, VOCABULARY, Transformer, assert_alike, hugging_face, twins
from torch import nn
from torch.nn import functional as F

import isoshard
from isoshard.parallel import collectives
from isoshard.train.llama import TENSOR_PLAN, Llama
from isoshard.train.shapes import Shape

PAIR = {"up": "colwise", "down": "rowwise"}
SIZES = {"width": 16, "blocks": 2, "heads": 4, "kv_heads": 2, "hidden": 21, "rotary_base": 1e4}


def compile_blocks(blocks, backend="aot_eager"):
    """Returns the list of the graphs that get compiled."""
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    for block in blocks:
        block.compile(backend=counting, fullgraph=True)
    return graphs


def vector_loss(model, item, length):
    return model(data(item, (length, 7)).double()).square().sum()


@pytest.mark.ranks(2)
def test_the_built_in_llama(monkeypatch):
    model, plain = twins(lambda: Llama(Shape(vocabulary=VOCABULARY, **SIZES)).double())
    graphs = compile_blocks(isoshard.tensor_parallel(model, plan=TENSOR_PLAN).layers)
    assert_alike(model, plain, lengths=[7])  # the first call is checked
    calls, call = [], collectives.all_reduce
    monkeypatch.setattr(collectives, "all_reduce", lambda *args: calls.append(0) or call(*args))
    assert_alike(model, plain, lengths=[7])
    assert len(calls) == 8  # as in eager mode: one each way for each region
    model.recompute = True
    assert_alike(copy.deepcopy(model), plain, lengths=[7])
    assert len(graphs) == 1


@pytest.mark.ranks(2)
def test_blocks_with_a_norm_on_each_head_share_a_graph():
    model, plain = twins(hugging_face("qwen3", use_cache=False))
    graphs = compile_blocks(isoshard.tensor_parallel(model).model.layers)
    assert_alike(model, plain, lengths=[7, 7])
    assert len(graphs) == 1


@pytest.mark.ranks(4)
def test_a_sharded_llama_of_transformers():
    model, plain = twins(hugging_face("llama", use_cache=False))
    isoshard.tensor_parallel(model, mesh=isoshard.mesh(tensor=2))
    isoshard.shard(model, transport="collective", bucket_bytes=0)
    graphs = compile_blocks(model.model.layers)
    assert_alike(model, plain, lengths=[7, 7])
    assert len(graphs) == 1


@pytest.mark.ranks(2)
def test_split_tokens_whose_number_changes():
    model, plain = twins(partial(Transformer, blocks=3))
    isoshard.tensor_parallel(model, plan=PLAN, sequence_parallel=True)
    graphs = compile_blocks(model.blocks)
    assert_alike(isoshard.shard(model), plain, lengths=[7, 10])
    graphs.clear()
    assert_alike(model, plain, lengths=[1, 13])
    assert not graphs


class Edited(models.Block):
    """It has a whole parameter among split features, and edits its row layer's output."""

    def __init__(self):
        super().__init__()
        self.slope, self.unused = nn.PReLU(), nn.Linear(7, 7)

    def forward(self, x):
        return self.down(self.slope(self.up(self.norm(x)))).mul_(x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("nested", [False, True], ids=["region", "around"])
def test_a_region_with_parameters_and_code_of_its_own(nested):
    model, plain = twins(lambda: nn.Sequential(nn.Linear(7, 7), Edited(), Edited()).double())
    isoshard.tensor_parallel(model, plan=PAIR)
    compile_blocks([model] if nested else model[1:])
    assert_alike(model, plain, lengths=[5], loss=vector_loss)


class Direct(models.Block):
    def forward(self, x):
        return F.linear(self.up(x), self.down.weight, self.down.bias)


class Noisy(models.Block):
    def forward(self, x):
        return self.down(F.dropout(self.up(x)))


class Normalized(models.Block):
    def forward(self, x):
        return self.down(self.up(x).softmax(-1))


class Stored(models.Block):
    def forward(self, x):
        self.penalty = (hidden := self.up(x)).sum()
        return self.down(hidden)


@pytest.mark.ranks(2)
def test_what_one_graph_would_get_wrong_is_refused():
    def compiled(block, backend="eager", **options):
        model = isoshard.tensor_parallel(nn.Sequential(block()), plan=PAIR, **options)
        compile_blocks([model], backend)
        return model

    x = data(0, (4, 7))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(Direct)(x)
    with torch.compiler.set_stance("force_eager"):
        compiled(Direct)(x)
    with pytest.raises(RuntimeError, match="draws random numbers"):
        compiled(Noisy)(x)
    with pytest.raises(RuntimeError, match="can't be traced"):
        compiled(models.Block, slices=2)(x)
    model = compiled(Stored)
    with pytest.raises(RuntimeError, match="The loss depends on"):
        (model(x).sum() + model[0].penalty).backward()
    model = compiled(Stored, "aot_eager")
    with pytest.raises(RuntimeError, match="The loss depends on"):
        model(x)
    model, gain = compiled(models.Block, "aot_eager"), nn.Parameter(torch.ones(()))
    model[0].up.register_forward_hook(lambda module, args, output: output * gain)
    with pytest.raises(RuntimeError, match="neither among its arguments"):
        model(x)
    with pytest.raises(RuntimeError, match=r"first in the input of `0\.down`"):
        compiled(Normalized)(x)
