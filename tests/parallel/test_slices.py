"""A tensor-parallel slice gives the one-process value or an error that names it."""

import contextlib
import copy
import io
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import models
from support.models import build, data
from support.parallel import (
    PLAN,
    Transformer,
    assert_alike,
    assert_close,
    assert_gradients,
    assert_weights,
    backward,
    everyone,
    hugging_face,
    tokens,
    train,
    twins,
)
from support.parity import SGD
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.nn import BasicLinear
from isoshard.runtime.errors import MismatchError
from isoshard.runtime.marks import local

PAIR = {"up": "colwise", "down": "rowwise"}
# With 4 ranks, the model is sharded too.
with_and_without_shard = pytest.mark.ranks(2, 4)


def spread(make=Transformer, plan=PLAN, **options):
    model, plain = twins(make)
    isoshard.tensor_parallel(model, mesh=isoshard.mesh(tensor=2), plan=plan, **options)
    if dist.get_world_size() > 2:
        isoshard.shard(model, transport="p2p")
    return model, plain


def stack(block=models.Block):
    return lambda: models.Stack(2, block).double()


def vector_loss(model, item, length):
    return model(data(item, (length, 7)).double())


@with_and_without_shard
def test_numbers_read_from_weights_gradients_and_optimizer_state():
    model, plain = spread()
    readings = []
    for each in model, plain:
        backward(each, 0)
        optimizer = torch.optim.Adam(each.parameters())
        optimizer.step()
        layers = each.blocks[0].mlp.gate_up, each.blocks[1].attention.out, each.embed
        numbers = []
        for weight in (layer.weight for layer in layers):
            for tensor in weight.detach(), weight.grad, optimizer.state[weight]["exp_avg"]:
                numbers += [tensor.norm(), tensor.abs().max(), tensor.std(), (tensor > 0).sum()]
                numbers += [tensor.sum(0)[1], tensor.t().norm(1), tensor.argmax()]
        readings.append(
            [(n.full_tensor() if isinstance(n, DTensor) else n).item() for n in numbers]
        )
    assert readings[0] == pytest.approx(readings[1], abs=1e-9)


@pytest.mark.ranks(2)
def test_flattened_slices():
    model, plain = spread()
    for each in model, plain:
        backward(each, 0)
    flat = [torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, plain)]
    assert_close(flat[0].norm(), flat[1].norm())
    assert_close(flat[0].abs().mean(), flat[1].abs().mean())
    assert_close(flat[0][:5].sum(), flat[1][:5].sum())
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.clone(), model.parameters())
    assert_weights(model, plain)


@with_and_without_shard
def test_numpy_lists_and_new_tensors():
    model, plain = spread()
    readings = []
    for each in model, plain:
        backward(each, 0)
        weight = each.blocks[0].mlp.down.weight
        torch.manual_seed(1)
        with torch.no_grad():
            weight.add_(weight.new(weight.size()).normal_())
        numbers = [weight.grad.cpu().numpy().sum(), weight.tolist()[1][-1]]
        numbers += [weight.new_ones(weight.shape).sum().item(), weight.new_ones(3).sum().item()]
        readings.append(numbers)
    assert readings[0] == pytest.approx(readings[1], abs=1e-9)
    assert_weights(model, plain)
    with pytest.raises(ValueError, match="read-only"):
        model.embed.weight.detach().cpu().numpy()[0] = 0


@pytest.mark.ranks(2)
def test_slices_added_into_ordinary_tensors_and_edits_of_flattened_ones():
    model, plain = spread()
    norms = []
    for each in model, plain:
        backward(each, 0)
        gradients = [p.grad for p in each.parameters()]
        totals = [torch.zeros(g.shape, dtype=g.dtype, device=g.device) for g in gradients]
        torch._foreach_add_(totals, gradients)
        norms.append(torch.stack([total.norm() for total in totals]))
        each.embed.weight.data.view(-1).mul_(2)
        each.embed.weight.data.view(-1)[:3].zero_()
    assert_close(*norms)
    assert_weights(model, plain)


@pytest.mark.ranks(2)
def test_a_rank_that_asks_alone_gets_an_error(rank):
    model, _ = spread()
    with pytest.raises(MismatchError, match="on every rank"):
        model.embed.weight.norm() if rank == 0 else model(tokens(0))
    assert model(tokens(0)).isfinite().all()


@with_and_without_shard
@pytest.mark.parametrize("foreach", [False, True])
def test_stock_clipping(foreach):
    model, plain = spread()
    for each in model, plain:
        clip = partial(nn.utils.clip_grad_norm_, foreach=foreach)
        train(each, SGD(each.parameters(), foreach=foreach), [0, 1], clip)
    assert_weights(model, plain)


@with_and_without_shard
def test_an_overflow_in_one_slice_skips_the_step_on_all_ranks(rank, device):
    model, plain = spread(lambda: Transformer().float())
    optimizer, scaler = SGD(model.parameters()), torch.amp.GradScaler(device.type, init_scale=8)
    scaler.scale(model(tokens(0)).mean()).backward()
    model.blocks[0].mlp.down.weight.grad.mul_(torch.inf if rank % 2 else 1)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4
    assert_weights(model, plain)


@pytest.mark.ranks(2)
def test_a_fused_optimizer_steps_slices_beside_whole_weights():
    model, plain = spread(stack(), PAIR)
    for each in model, plain:
        vector_loss(each, 0, 4).backward()
        torch.optim.AdamW(each.parameters(), fused=True).step()
    assert_weights(model, plain)


@pytest.mark.ranks(4)
def test_ddp_is_refused():
    mesh = isoshard.mesh(tensor=2)
    model = isoshard.tensor_parallel(build(stack()), mesh=mesh, plan=PAIR)
    group = mesh.get_group("shard")
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=group, init_sync=False)
    with pytest.raises(RuntimeError, match=r"up\.weight`\. Use isoshard\.shard"):
        vector_loss(wrapped, 0, 4)


@pytest.mark.ranks(2)
def test_stock_optimizers():
    for name in [
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adamax",
        "AdamW",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    ]:
        model, plain = spread(stack(), PAIR)
        for each in model, plain:
            optimizer = getattr(torch.optim, name)(each.parameters())
            for item in range(2):
                vector_loss(each, item, 4).backward()
                optimizer.step()
        assert_weights(model, plain)


@pytest.mark.ranks(2)
def test_initializing_and_editing_after_the_conversion():
    model, plain = spread()
    edits = [
        nn.init.normal_,
        nn.init.kaiming_uniform_,
        nn.init.xavier_normal_,
        nn.init.trunc_normal_,
        lambda w: w.data[3].view(-1).zero_(),
        lambda w: w.data.add_(torch.randn_like(w)),
        lambda w: w.data.__setitem__((3, slice(1, None)), 0),
        lambda w: w.data.__setitem__(w > 1, 1),
        lambda w: setattr(w, "data", torch.rand(w.shape).double()),
    ]
    for edit in edits:
        for each in model, plain:
            torch.manual_seed(1)
            edit(each.blocks[0].mlp.gate_up.weight)
            edit(each.blocks[0].mlp.down.weight)
        assert_weights(model, plain)


@pytest.mark.ranks(4)
def test_random_numbers_after_shard():
    model, plain = spread()
    for each in model, plain:
        torch.manual_seed(1)
        weight = each.blocks[0].mlp.gate_up.weight
        weight.data.add_(torch.randn_like(weight))
        each.blocks[0].mlp.down.reset_parameters()
        nn.init.xavier_uniform_(each.blocks[1].mlp.gate_up.weight)
        with isoshard.gathered(each, write=True):
            nn.init.normal_(each.blocks[1].mlp.down.weight)
    assert_weights(model, plain)


@with_and_without_shard
@pytest.mark.filterwarnings("ignore:.*TypedStorage")
def test_torchs_checkpoints_hold_the_whole_tensors(tmp_path):
    model, plain = spread()
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "a")
    host = dist.new_group(backend="gloo")
    dcp.async_save(model.state_dict(), checkpoint_id=tmp_path / "b", process_group=host).result()
    for folder in "ab":
        for other in spread(partial(build, Transformer, seed=1)):
            dcp.load(state := other.state_dict(), checkpoint_id=tmp_path / folder)
            other.load_state_dict(state)
            assert_weights(other, plain)


@with_and_without_shard
def test_save_pretrained_writes_the_whole_model(tmp_path, rank):
    model, plain = spread(hugging_face("llama", tie_word_embeddings=True), None)
    model.save_pretrained(tmp_path)
    everyone().any(False)
    assert_weights(type(plain).from_pretrained(tmp_path), plain)


@pytest.mark.ranks(2)
def test_state_dicts_are_saved_whole_and_load():
    (model, plain), (other, _) = spread(), spread(partial(build, Transformer, seed=1))
    torch.save(model.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(saved, plain.state_dict(), rtol=0, atol=0, check_device=False)
    for state in plain.state_dict(), copy.deepcopy(model.state_dict()):
        for assign in False, True:
            loaded = copy.deepcopy(other)
            loaded.load_state_dict(state, assign=assign)
            assert_weights(loaded, plain)
            assert_close(loaded(tokens(0)), plain(tokens(0)))


@with_and_without_shard
def test_an_optimizer_of_replaced_parameters_is_refused():
    model, mesh = build(Transformer), isoshard.mesh(tensor=2)
    for convert in partial(isoshard.tensor_parallel, mesh=mesh, plan=PLAN), isoshard.shard:
        optimizer = SGD([model.embed.weight])
        backward(convert(model), 0)
        with pytest.raises(RuntimeError, match="Build the optimizer"):
            optimizer.step()


@pytest.mark.ranks(2)
def test_a_stock_optimizer_cuts_the_state_that_it_loads():
    model, plain = spread()
    for each in model, plain:
        optimizer = torch.optim.Adam(each.parameters())
        train(each, optimizer, [0])
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        train(each, optimizer, [1])
        weight = each.embed.weight
        assert local(optimizer.state[weight]["exp_avg"]).shape == local(weight).shape
    assert_weights(model, plain)


@with_and_without_shard
def test_a_loss_that_takes_the_heads_weight_sees_the_whole_vocabulary():
    class Chunked(Transformer):
        """As TRL's, which sizes its softmax by the weight."""

        def forward(self, tokens):
            def logits(x, weight):
                return x.new_zeros(*x.shape[:-1], weight.shape[0]) + x @ weight.t()

            return checkpoint(logits, self.embed(tokens), self.head.weight, use_reentrant=False)

    model, plain = spread(Chunked)
    for each in model, plain:
        train(each, SGD(each.parameters()), [0, 1])
    assert_weights(model, plain)


class Fused(models.Block):
    def forward(self, x):
        hidden = F.linear(self.norm(x), self.up.weight / self.up.weight.norm(), self.up.bias)
        return x + F.linear(hidden.tanh(), self.down.weight * 2, self.down.bias)


class Multiplied(models.Block):
    def __init__(self):
        super().__init__()
        self.down.bias = None

    def forward(self, x):
        def mlp(x):
            return (x @ self.up.weight.T + self.up.bias).tanh() @ self.down.weight.t()

        return x + checkpoint(mlp, self.norm(x), use_reentrant=False)


class FromOutside(nn.Module):
    """It uses a region's weights, but is not the region."""

    def __init__(self):
        super().__init__()
        self.mlp = models.Block()

    def forward(self, x):
        def twice(x):
            return F.linear(F.linear(x, self.mlp.up.weight).tanh(), self.mlp.down.weight)

        return self.mlp(x) + checkpoint(twice, x, use_reentrant=False)


@with_and_without_shard
@pytest.mark.parametrize("sequence", [False, True], ids=["whole", "sequence"])
def test_weights_that_the_models_code_uses_itself(sequence):
    for block in Fused, Multiplied, FromOutside:
        model, plain = spread(stack(block), PAIR, sequence_parallel=sequence)
        assert_alike(model, plain, lengths=(5, 1), loss=vector_loss)


@pytest.mark.ranks(2)
def test_compiled_code_that_uses_weights_itself():
    model, plain = spread(stack(Fused), PAIR)
    model.blocks[0].compile(backend="eager")
    assert_alike(model, plain, lengths=[3], loss=vector_loss)


@with_and_without_shard
def test_an_output_layers_weight_and_a_penalty_on_weights():
    class Direct(Transformer):
        def forward(self, tokens):
            x = F.embedding(tokens, self.embed.weight)
            penalty = sum(block.mlp.gate_up.weight.square().mean() for block in self.blocks)
            return self.blocks[0](x, self.rate) @ self.head.weight.T * penalty

    assert_alike(*spread(Direct), lengths=[3])


@pytest.mark.ranks(2)
def test_uses_that_cannot_be_completed_are_refused():
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight):
            return F.linear(hidden, weight)

    class Compiled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return torch.tensor(weight.contiguous().data_ptr())

    uses = [
        lambda hidden, down: Kernel.apply(hidden, down.weight),
        lambda hidden, down: Compiled.apply(down.weight),
        lambda hidden, down: torch.einsum("ti,oi->to", hidden, down.weight),
        lambda hidden, down: hidden @ down.weight.T + down.bias,
    ]
    for use in uses:

        class Block(models.Block):
            def forward(self, x, use=use):
                return use(self.up(x), self.down)

        with pytest.raises(RuntimeError, match=r"`blocks\.0\.down\.weight`.* Call its layer"):
            vector_loss(spread(stack(Block), PAIR)[0], 0, 4)


@pytest.mark.ranks(2)
def test_a_column_weight_in_other_products():
    def block(product):
        class Block(models.Block):
            def forward(self, x):
                return self.down(product(x, self.up))

        return stack(Block)

    for product in (
        lambda x, up: torch.einsum("...i,oi->...o", x, up.weight) + up.bias,
        lambda x, up: torch.addmm(up.bias, x, up.weight.t()),
    ):
        assert_alike(*spread(block(product), PAIR), lengths=[3], loss=vector_loss)
    for decode in (
        lambda hidden, weight: hidden @ weight,
        lambda hidden, weight: torch.einsum("to,o...->t...", hidden, weight),
        lambda hidden, weight: torch.einsum("to,oi", hidden, weight),
        lambda hidden, weight: torch.addmm(hidden.new_ones(7), hidden, weight),
    ):
        model, _ = spread(block(lambda x, up, decode=decode: up(decode(up(x), up.weight))), PAIR)
        with pytest.raises(RuntimeError, match=r"`blocks\.0\.up\.weight` .* this rank's share"):
            vector_loss(model, 0, 4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence", [False, True], ids=["whole", "sequence"])
def test_an_uncut_part_called_from_outside(sequence):
    def loss(model, item, length):
        return vector_loss(model, item, length) + model.blocks[0].norm(data(1).double()).sin().sum()

    assert_alike(*spread(stack(), PAIR, sequence_parallel=sequence), lengths=[3], loss=loss)


@pytest.mark.ranks(2)
def test_gradients_from_autograd_and_in_hooks_are_slices_too():
    found = []
    for each in spread(stack(), PAIR):
        weights, norms = [each.blocks[0].up.weight, each.blocks[0].down.weight], []
        weights[0].register_hook(lambda gradient, norms=norms: norms.append(gradient.norm()))
        loss = each.blocks[0](data(0).double()).square().sum()
        unused = each.blocks[1].up.weight
        gradients = torch.autograd.grad(loss, [*weights, unused], materialize_grads=True)
        vector_loss(each, 0, 4).backward(inputs=weights)
        found.append(torch.stack([*norms, *(g.norm() for g in (*gradients, weights[1].grad))]))
    assert_close(*found)


@pytest.mark.ranks(2)
def test_slices_cut_by_hand_are_whole_to_torchs_tools(rank, tmp_path):
    layer = build(partial(BasicLinear, 5, 7, tensor_parallel_mode="column"))
    dense = build(partial(nn.Linear, 5, 7, bias=False))
    for each in layer, dense:
        each(data(0, (3, 5))).square().sum().backward()
    mine = dense.weight.grad.tensor_split(2)[rank]
    assert_close(layer.weight.grad.to_local(), mine)
    assert_close(*(nn.utils.clip_grad_norm_(each.parameters(), 1) for each in (layer, dense)))
    dcp.save(layer.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := {"weight": torch.empty(7, 5)}, checkpoint_id=tmp_path)
    assert torch.equal(state["weight"], dense.weight)


def hooked_loss(model, name, side):
    taken = []
    handle = model.get_submodule(name).register_forward_hook(
        lambda _, x, y: taken.extend([x[0], y])
    )
    with contextlib.ExitStack() as stack:
        stack.callback(handle.remove)
        return model(tokens(0)).square().mean() + taken[side].square().mean()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence", [False, True], ids=["whole", "sequence"])
def test_a_loss_on_a_hooked_activation_is_right_or_refused(sequence):
    model, plain = spread(sequence_parallel=sequence)
    outside = [("blocks.0", 0), ("blocks.1", 1)]
    between = [("blocks.0", 1), ("blocks.0.mlp", 0), ("blocks.0.mlp.down", 1)]
    inside = [
        ("blocks.0.mlp.down", 0),
        ("blocks.1.attention.q_norm", 1),
        ("blocks.1.mlp.gate_up", 0),
    ]
    for name, side in outside + between * (not sequence):
        for each in model, plain:
            hooked_loss(each, name, side).backward()
        assert_gradients(model, plain)
    for name, side in inside + between * sequence:
        with pytest.raises(RuntimeError, match=f"from inside `{name[:8]}"):
            hooked_loss(model, name, side).backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence", [False, True], ids=["whole", "sequence"])
def test_hooks_may_look_and_edit(sequence):
    model, plain = spread(sequence_parallel=sequence)
    model(tokens(0))
    kept = []
    for each in model, plain:
        each.blocks[0].mlp.down.register_forward_hook(lambda _, x, y: kept.append(y))
        each.blocks[0].mlp.down.register_forward_pre_hook(lambda _, x: x[0] * 3)
        each.blocks[0].attention.v.register_forward_hook(lambda _, x, y: y.mul_(2))
        each.blocks[1].attention.q.register_forward_hook(lambda _, x, y: y.retain_grad())
        each.blocks[1].mlp.gate_up.register_full_backward_hook(lambda *_: None)
    assert_alike(copy.deepcopy(model), plain)


@pytest.mark.ranks(2)
def test_a_loss_kept_in_an_attribute_is_refused():
    class Sparse(models.Block):
        def forward(self, x):
            self.penalty = (hidden := self.up(x)).abs().mean()
            return self.down(hidden)

    model, _ = spread(stack(Sparse), PAIR)
    vector_loss(model, 0, 4).backward()
    with pytest.raises(RuntimeError, match=r"a tensor from inside `blocks\.1`"):
        (vector_loss(model, 0, 4) + model.blocks[1].penalty).backward()


@pytest.mark.ranks(2)
def test_a_plan_that_cuts_none_of_the_blocks_warns():
    with pytest.warns(UserWarning, match="but no layer in `blocks`"):
        spread(plan={"head": "colwise"})
    with warnings.catch_warnings(action="error"):
        spread(plan={"blocks.1.mlp.down": "rowwise"})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence", [False, True])
def test_a_penalty_on_the_gradient_of_a_rowwise_bias(sequence):
    model, plain = spread(stack(), PAIR, sequence_parallel=sequence)
    for each in model, plain:
        bias = each.blocks[0].down.bias
        (gradient,) = torch.autograd.grad(vector_loss(each, 0, 4), [bias], create_graph=True)
        gradient.square().sum().backward()
    assert_gradients(model, plain)


@with_and_without_shard
def test_compiled_clipping_by_hand():
    model, plain = spread(stack(), PAIR)

    def clip(params):
        norm = torch.stack([p.grad.norm() for p in params]).norm()
        for param in params:
            param.grad.mul_(0.1 / norm)

    for each in model, plain:
        vector_loss(each, 0, 4).backward()
    torch.compile(clip, backend="aot_eager")([model.stem.weight, model.blocks[0].up.weight])
    clip([plain.stem.weight, plain.blocks[0].up.weight])
    assert_gradients(model, plain)


def pair():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sharded", [False, True])
def test_a_step_by_hand_after_a_hook_and_a_gradient_from_before(sharded):
    def trained(convert):
        model, x = pair(), torch.ones(1, 4)
        if not sharded:
            model(x).sum().backward()
        handle = model[0].weight.register_hook(lambda gradient: gradient * 0)
        convert(model)
        handle.remove()
        model(x).square().sum().backward()
        for param in model.parameters():
            param.data -= 0.1 * (param.grad + 0.01 * param)
        return model(x)

    def convert(model):
        mesh = isoshard.mesh(tensor=2)
        isoshard.tensor_parallel(model, mesh=mesh, plan={"0": "colwise", "1": "rowwise"})
        if sharded:
            isoshard.shard(model)

    torch.testing.assert_close(trained(convert), trained(lambda model: None))
