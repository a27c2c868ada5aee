"""`torch.compile` around a whole training step trains as one process does."""

from functools import partial
from pathlib import Path

import pytest
import torch
from support import parallel
from support.models import Stack, data
from support.parity import STATELESS, both_transports
from support.pipelines import Chain
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator

import isoshard

pytestmark = pytest.mark.ranks(2)

# The other packages have layers' arithmetic and wrappers, which may be compiled.
NEVER_COMPILED = "checkpoint", "optim", "sharding", "transport"


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(7, 7) for _ in range(2))

    def forward(self, x):
        return self.experts[0](x) * self.experts[1](x)


def assert_steps_alike(convert, make, step, optimizer=STATELESS):
    """`step(model, optimizer)`, compiled on the converted model and eager on the plain one."""
    frames = []

    def backend(graph, inputs):
        code = InstructionTranslator.current_tx().f_code
        frames.append((Path(code.co_filename), code.co_name))
        return graph

    model, plain = parallel.twins(make)
    convert(model)
    torch.compiler.reset()
    for each, run in (model, torch.compile(step, backend=backend)), (plain, step):
        stepper = optimizer(each.parameters())
        for _ in range(2):
            run(each, stepper)
    parallel.assert_weights(model, plain)
    engine = [Path(isoshard.__file__).parent / package for package in NEVER_COMPILED]
    assert not [frame for frame in frames if any(map(frame[0].is_relative_to, engine))]


def plain_step(loss, model, optimizer):
    loss(model, 0).backward()
    optimizer.step()
    optimizer.zero_grad()


def vector_loss(model, item):
    return model(data(item))


@both_transports
def test_the_loop_and_its_blocks(transport):
    def step(model, optimizer):
        with isoshard.microbatches(model, [data(0), data(1), data(2)], seed=0) as share:
            for item in share:
                model(item).backward()
        with isoshard.uneven(model):
            vector_loss(model, 3).backward()
        with isoshard.no_sync(model):
            vector_loss(model, 4).backward()
        isoshard.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        isoshard.forward_backward(model, [5, 6], vector_loss)
        with isoshard.gathered(model):
            scale = model.head.weight.sum().item()
        with isoshard.gathered(model.stem, write=True), torch.no_grad():
            model.stem.weight.add_(scale)

    convert = partial(isoshard.shard, transport=transport, bucket_bytes=0)
    optimizer = partial(isoshard.ShardedOptimizer, optimizer_class=torch.optim.SGD, lr=0.1)
    assert_steps_alike(convert, Stack, step, optimizer)


def test_a_stock_optimizer_and_checkpoints(tmp_path):
    def step(model, optimizer):
        path = tmp_path / str(hasattr(model.stem.weight, "to_local"))
        vector_loss(model, 0).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        isoshard.save(path, model, optimizer)
        isoshard.load(path, model, optimizer)
        isoshard.load_full_state_dict(model, isoshard.full_state_dict(model))

    assert_steps_alike(partial(isoshard.shard, exact=True), partial(Stack, 1), step)


def test_reading_and_editing_sharded_tensors():
    def step(model, optimizer):
        vector_loss(model, 0).backward()
        weight = model.stem.weight
        weight.grad[0].zero_()
        weight.grad[-1] = 1
        torch.compile(lambda column: column.mul_(2), backend="eager")(weight.grad[:, 0])
        weight.grad.mul_(weight.detach().norm().item() * weight.norm().item())
        weight.grad.div_(weight.grad.detach().norm().item())
        weight.data.add_(weight.grad, alpha=-0.1)

    assert_steps_alike(isoshard.shard, partial(Stack, 0), step)


def test_one_graph_may_read_rows_but_not_edit_them():
    model, plain = parallel.twins(partial(Stack, 0))
    for each in isoshard.shard(model), plain:
        vector_loss(each, 0).backward()
    one_graph = partial(torch.compile, backend="aot_eager", fullgraph=True)
    gradient, expected = model.stem.weight.grad, plain.stem.weight.grad
    product = one_graph(lambda g: g.T @ g[:, :2] * g[0, 0])(gradient)
    torch.testing.assert_close(product.full_tensor(), expected.T @ expected[:, :2] * expected[0, 0])
    norm = one_graph(lambda g: g.detach().norm())(gradient)
    assert norm.item() == pytest.approx(expected.norm().item())
    totals = one_graph(lambda w, g: (w.norm(), (w * g).sum(), *torch._foreach_norm([g])))
    found, wanted = (totals(each.stem.weight, each.stem.weight.grad) for each in (model, plain))
    assert [x.item() for x in found] == pytest.approx([x.item() for x in wanted])
    with pytest.raises(torch._dynamo.exc.Unsupported):
        one_graph(lambda g: g[0].zero_())(gradient)


def test_a_gradient_scaler():
    def step(model, optimizer):
        scaler = torch.amp.GradScaler(isoshard.init().type)
        scaler.scale(vector_loss(model, 0)).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()

    assert_steps_alike(isoshard.shard, partial(Stack, 0), step)


@pytest.mark.parametrize("options", [{"sequence_parallel": True}, {"slices": 4}])
def test_tensor_parallelism(options):
    convert = partial(isoshard.tensor_parallel, plan=parallel.PLAN, **options)
    make = partial(parallel.Transformer, blocks=1)
    assert_steps_alike(convert, make, partial(plain_step, parallel.loss))


def test_context_parallelism():
    make = partial(parallel.Transformer, blocks=1)
    assert_steps_alike(isoshard.context_parallel, make, partial(plain_step, parallel.loss))


def test_experts():
    def convert(model):
        isoshard.shard(isoshard.expert_parallel(model, experts="experts"))

    assert_steps_alike(convert, partial(Stack, 1, Mixture), partial(plain_step, vector_loss))


def test_a_pipeline():
    def step(model, optimizer):
        isoshard.forward_backward(model, range(3), parallel.loss)
        optimizer.step()
        optimizer.zero_grad()

    assert_steps_alike(isoshard.pipeline_parallel, Chain, step)
