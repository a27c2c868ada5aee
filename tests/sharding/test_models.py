"""Ordinary models train unchanged: unusual parameters and unusual data flow."""

import contextlib
import copy
import dataclasses
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func, nop
from support.models import Block, Stack, build, data
from support.parity import assert_trains_alike, backward, both_transports, sharded, train_both
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import isoshard

pytestmark = [
    pytest.mark.ranks(2),
    both_transports,
    pytest.mark.usefixtures("collectives_like_nccl"),
]


@contextlib.contextmanager
def named(case):
    """Cases share a test, because a new process group costs as much as a case."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in the case {case}")
        raise


def stack_of(block):
    return partial(Stack, blocks=2, block=block)


class Scalars(Block):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.nothing = nn.Parameter(torch.empty(0, 3))

    def forward(self, x):
        return super().forward(x) * self.gain + self.nothing.sum()


class MixedDtypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(7, 7, dtype=torch.bfloat16).requires_grad_(False)
        self.codes = nn.Parameter(torch.randint(-3, 4, (7, 7), dtype=torch.int8), False)
        self.a, self.b = nn.Linear(7, 2), nn.Linear(2, 7)

    def forward(self, x):
        frozen = self.base(x.bfloat16()).float() + x @ self.codes.float() / 9
        return frozen + self.b(self.a(x))


class ChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(7, 7, (3, 2), padding="same").to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.conv(x.T.reshape(1, 7, 2, 2)).reshape(7, 4).T


class Transposed(Block):
    def __init__(self):
        super().__init__()
        self.up.weight = nn.Parameter(torch.randn(7, 13).T / 3)


class Complex(Block):
    def __init__(self):
        super().__init__()
        self.phase = nn.Parameter(torch.randn(7, dtype=torch.complex64))

    def forward(self, x):
        return (super().forward(x) * self.phase.conj()).real


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(7, 7)

    def forward(self, x):
        return self.lstm(x)[0]


class Attention(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(7, 1, 9)


class Normalised(Block):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.up)


class StaleList(Block):
    def __init__(self):
        super().__init__()
        self.weights = [self.up.weight, self.down.weight]

    def forward(self, x):
        return x + F.linear(F.linear(x, self.weights[0]), self.weights[1])


class InPlace(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.5).clone())[:, :]


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x.detach(), weight  # behind autograd's back
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, gradient.T @ ctx.x


class CustomFunction(Block):
    def forward(self, x):
        # Nothing is saved through autograd, so backward never asks for this unit's weights.
        return Stashing.apply(Stashing.apply(x, self.up.weight), self.down.weight)


class InnerGradient(Block):
    def forward(self, x):
        (force,) = torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)
        return x + force / 10


def checkpointing_inside(reentrant):
    class Inside(Block):
        def forward(self, x):
            weight = self.up.weight
            hidden = checkpoint(lambda t: F.linear(t, weight), x, use_reentrant=reentrant)
            hidden = checkpoint(lambda t: t * self.up.bias, hidden, use_reentrant=reentrant)
            return self.norm(x) + checkpoint(self.down, hidden, use_reentrant=reentrant)

    return Inside


def checkpointing_around(**options):
    class Around(Block):
        def __call__(self, x):
            return checkpoint(super().__call__, x, **options)

    return Around


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
BLOCKS = {
    **{
        block.__name__: block
        for block in (Scalars, MixedDtypes, ChannelsLast, Transposed, Complex, Recurrent, Attention)
    },
    **{b.__name__: b for b in (Normalised, StaleList, InPlace, CustomFunction, InnerGradient)},
    "inside": checkpointing_inside(False),
    "reentrant-inside": checkpointing_inside(True),
    "around": checkpointing_around(use_reentrant=False),
    "reentrant-around": checkpointing_around(use_reentrant=True),
    "selective-around": checkpointing_around(use_reentrant=False, context_fn=SELECTIVE),
}


class OneOfEach(Stack):
    def __init__(self):
        super().__init__(blocks=0)
        self.blocks.extend(block() for block in BLOCKS.values())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_blocks(transport):
    if transport == "shared":  # Weights are never freed, so a block's neighbours don't matter.
        assert_trains_alike(OneOfEach, transport=transport)
        return
    for name, block in BLOCKS.items():
        with named(name):
            assert_trains_alike(stack_of(block), transport=transport)


@pytest.mark.parametrize("block", [StaleList, Recurrent])
def test_a_copy_of_a_model_that_lists_its_own_weights(block, transport):
    model = sharded(stack_of(block), transport=transport, exact=True)
    train_both(copy.deepcopy(model), build(stack_of(block)))


def test_a_hook_in_backward_reads_current_weights_of_a_unit_that_did_not_run(transport):
    def work(model, item):
        hidden = model.trunk(data(item), [0, 1] if item < 4 else [0])
        hidden.register_hook(lambda gradient: gradient * model.blocks[1].norm.weight)
        hidden.square().mean().backward()

    assert_trains_alike(Stack, work, transport=transport, stage=2)


def test_reentrant_checkpoints_in_merged_units(transport):
    make = stack_of(BLOCKS["reentrant-around"])
    assert_trains_alike(make, transport=transport, bucket_bytes=1 << 20)


def test_gradients_have_their_parameters_strides(transport):
    model = sharded(stack_of(ChannelsLast), transport=transport)
    backward(model, 0)
    weight = model.blocks[0].conv.weight
    assert weight.to_local().is_contiguous(memory_format=torch.channels_last)
    assert weight.grad.to_local().stride() == weight.to_local().stride()


class TiedAcrossUnits(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[1].norm.bias = self.stem.bias


class SharedModule(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[2].down = self.blocks[0].down


class CalledTwice(Stack):
    def forward(self, x):
        return self.head(self.trunk(x, [0, 1, 0, 2, 1])).square().mean()


class ReachesIntoUnits(Stack):
    def forward(self, x):
        penalty = sum(block.up.weight.square().sum() for block in self.blocks)
        return super().forward(x @ self.blocks[1].down.weight[:, :7]) + penalty / 100


class Unused(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[1].spare = nn.Linear(3, 3)
        self.blocks.append(Block())

    def forward(self, x):
        return self.head(self.trunk(x, range(3))).square().mean()


class FrozenTrunk(Stack):
    def forward(self, x):
        with torch.no_grad():
            x = self.trunk(x, [0, 1])
        return self.head(self.blocks[2](x)).square().mean()


class SparseLookup(Stack):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 7, sparse=True)

    def forward(self, x):
        return super().forward(x + self.table(torch.tensor([0, 3, 1, 4])))


def test_models(transport):
    for make in TiedAcrossUnits, SharedModule, CalledTwice, ReachesIntoUnits, Unused, FrozenTrunk:
        with named(make.__name__):
            assert_trains_alike(make, transport=transport)


def test_sparse_gradients_become_dense(transport):
    train = {"optimizer": partial(torch.optim.SGD, lr=0.1)}
    assert_trains_alike(SparseLookup, transport=transport, bits=False, train=train)


@dataclasses.dataclass
class Box:
    value: torch.Tensor


@pytest.mark.parametrize("box", [Box, SimpleNamespace])
def test_objects_in_and_out(box, transport):
    class Boxed(Block):
        def forward(self, x):
            return box(value=super().forward(x.value))

    class Model(Stack):
        def forward(self, x):
            x = box(value=self.stem(x.value))
            for block in self.blocks:
                x = block(x)
            return box(value=self.head(x.value).square().mean())

    def work(model, item):
        model(box(value=data(item))).value.backward()

    assert_trains_alike(partial(Model, block=Boxed), work, transport=transport)


def test_a_loss_that_is_stored_and_never_returned(transport):
    class Auxiliary(Block):
        def forward(self, x):
            self.loss = self.up(x).square().mean()
            return self.norm(x)

    def work(model, item):
        model(data(item))
        sum(block.loss for block in model.blocks).backward()

    assert_trains_alike(stack_of(Auxiliary), work, transport=transport)


def two_forwards(model, item):
    (model(data(item)) * model(data(item + 100))).backward()


def interleaved(model, item):
    first, second = model(data(item)), model(data(item + 100))
    first.backward(retain_graph=True)
    second.backward()
    first.backward()


def chunked_head(model, item):
    hidden = model.trunk(data(item))
    detached = hidden.detach().requires_grad_()
    for chunk in detached.split(1):
        model.head(chunk).square().mean().backward()
    hidden.backward(detached.grad)


def gradient_penalty(model, item):
    x = data(item).requires_grad_()
    loss = model(x)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + slope.square().sum()).backward()


def some_inputs(model, item):
    model(data(item)).backward(inputs=list(model.blocks[1].parameters()))


def children_alone(model, item):
    before = model.blocks[1].up(data(item)).sum()
    (before + model(data(item)) + model.blocks[2](data(item)).sum()).mul(0.1).backward()


def whole_model_checkpointed(model, item):
    checkpoint(model, data(item), use_reentrant=False).backward()


def saved_on_the_host(model, item):
    with torch.autograd.graph.save_on_cpu():
        model(data(item)).backward()


def under_autocast(model, item):
    with torch.autocast(torch.get_default_device().type):
        loss = model(data(item))
    loss.backward()


def after_inference(model, item):
    with torch.inference_mode():
        model(data(item))
    model(data(item)).backward()


def fused_loss(model, item):
    hidden = model.trunk(data(item))
    with isoshard.gathered(model.blocks[0]):
        loss = (hidden * model.blocks[0].norm.weight) @ model.blocks[0].up.weight.T
    loss.square().mean().backward()


def test_loops(transport):
    for work in (
        two_forwards,
        gradient_penalty,
        some_inputs,
        children_alone,
        whole_model_checkpointed,
        saved_on_the_host,
        under_autocast,
        after_inference,
        fused_loss,
    ):
        with named(work.__name__):
            items = 2 if transport == "shared" else 4
            assert_trains_alike(Stack, work, transport=transport, train={"items": items})


@pytest.mark.parametrize("work", [interleaved, chunked_head])
def test_loop_with_several_backward_passes(work, transport):
    assert_trains_alike(Stack, work, transport=transport, bits=False, train={"items": 3})


def test_methods_need_no_registration(transport):
    class Model(Stack):
        def score(self, x):
            return (self.trunk(x) @ self.blocks[0].up.weight.T).square().mean()

    assert_trains_alike(Model, lambda m, item: m.score(data(item)).backward(), transport=transport)


@pytest.mark.parametrize(
    "how", ["wrapped-before", "method-before", "method-after", "wrapped-after"]
)
def test_compiled_blocks(how, transport):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile_blocks(model):
        for index, block in enumerate(model.blocks):
            if how.startswith("method"):
                block.compile(backend=backend, fullgraph=True)
            else:
                options = {"backend": backend, "fullgraph": how == "wrapped-before"}
                model.blocks[index] = torch.compile(block, **options)
        return model

    torch.compiler.reset()
    if how.endswith("before"):
        model = sharded(lambda: compile_blocks(Stack()), transport=transport)
    else:
        model = compile_blocks(sharded(Stack, transport=transport))
    plain = build(Stack)
    for each in model, plain, model, plain:
        backward(each, 0)
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(param.grad.full_tensor(), expected.grad)
    assert len(graphs) == 1


def test_compiled_blocks_free_their_weights(transport):
    storages = weakref.WeakSet()

    def forward(graph, inputs):
        def run(*args):
            storages.add(max(args, key=torch.numel).untyped_storage())
            return [each.data for each in graph(*args)]  # compiled code may save detached views

        return make_boxed_func(run)

    backend = aot_autograd(fw_compiler=forward, bw_compiler=nop)
    torch.compiler.reset()
    make = partial(Stack, blocks=8)
    model, plain = sharded(make, transport=transport), build(make)
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    for _ in range(2):
        loss = model(data(0))
        assert transport != "collective" or sum(each.nbytes() > 0 for each in storages) <= 3
        loss.backward()
        backward(plain, 0)
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(param.grad.full_tensor(), expected.grad)


@pytest.mark.parametrize("what", ["activation", "weight"])
def test_autograd_still_refuses_what_was_modified_in_place(what, transport):
    class Careless(Block):
        def forward(self, x):
            return torch.tanh(self.up(x)).add_(1)[:, :7]

    model = sharded(stack_of(Careless if what == "activation" else Block), transport=transport)
    for _ in range(2):
        loss = model(data(0))
        with torch.no_grad():
            model.blocks[1].up.weight.mul_(2 if what == "weight" else 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    model.zero_grad()  # ends the failed pass


def test_torch_func_is_refused_with_a_way_out(transport):
    class Slope(Block):
        def forward(self, x):
            return torch.func.grad(lambda t: Block.forward(self, t).square().sum())(x) / 10

    def work(model, item):
        with isoshard.gathered(model):
            loss = model(data(item))
        loss.backward()

    with pytest.raises(RuntimeError, match=r"isoshard\.gathered"):
        sharded(stack_of(Slope), transport=transport)(data(0))
    assert_trains_alike(stack_of(Slope), work, transport=transport)
    assert_trains_alike(stack_of(Slope), transport=transport, stage=2)


def test_naming_inputs_does_not_drop_a_term_that_uses_a_shard(transport):
    model = isoshard.shard(build(Stack), transport=transport)
    weight = model.blocks[1].up.weight
    for inputs in [weight], weight:
        with pytest.raises(RuntimeError, match=r"blocks.1.up.weight.*differentiated through"):
            (model(data(0)) + weight.square().sum().full_tensor()).backward(inputs=inputs)
        model.zero_grad()
