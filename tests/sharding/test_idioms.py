"""What programs do around a model between passes gives the one-process result, or raises."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from support.models import Stack, build, data
from support.parity import (
    SGD,
    assert_same_gradients,
    assert_same_weights,
    backward,
    sharded,
    train_both,
)
from torch import nn

import isoshard

pytestmark = pytest.mark.ranks(2)


def twins():
    models = sharded(Stack), build(Stack)
    for each in models:
        backward(each, 0)
    return models


@pytest.mark.parametrize("write", [False, True])
def test_whole_weights_have_their_parameters_gradients(write):
    model, plain = twins()
    saliencies = []
    for each in model, plain:
        with isoshard.gathered(each, write=write):
            nn.utils.clip_grad_norm_(each.parameters(), 0.01)
            each.head.zero_grad()
            each.stem.bias.grad = data(1, (7,))
            saliencies.append((each.stem.weight * each.stem.weight.grad).abs().sum().item())
    assert saliencies[0] == pytest.approx(saliencies[1])
    assert_same_gradients(model, plain)


def test_hooks_that_are_put_on_whole_weights_stay():
    def register(module):
        if isinstance(module, nn.Linear):
            module.weight.register_hook(lambda gradient: gradient * 2)
            module.weight.register_hook(torch.neg).remove()
            module.bias.register_post_accumulate_grad_hook(scale)

    def scale(param):
        param.grad *= 3

    model, plain = sharded(Stack), build(Stack)
    for each in model, plain:
        each.blocks.apply(register)
        with isoshard.gathered(each):
            register(each.head)
        backward(each, 0)
    assert_same_gradients(model, plain)


def test_a_hook_on_a_sharded_slice_sees_the_whole_gradient():
    model, plain = build(Stack), build(Stack)
    isoshard.tensor_parallel(model, plan={"up": "colwise", "down": "rowwise"})
    norms = []
    for each in isoshard.shard(model), plain:
        each.blocks[0].up.weight.register_hook(lambda g: norms.append(g.norm().item()))
        backward(each, 0)
    assert norms[0] == pytest.approx(norms[1])


def test_an_optimizer_of_whole_weights_is_refused():
    model, collected = sharded(Stack), []
    model.head.apply(lambda module: collected.extend(module.parameters()))
    with isoshard.gathered(model):
        optimizers = SGD(model.head.parameters()), SGD(collected)
    for optimizer in optimizers:
        with pytest.raises(RuntimeError, match=r"holds a whole copy of `head.weight`"):
            optimizer.step()


def test_an_optimizer_refuses_outside_parameters_that_ranks_would_train_apart(rank):
    model, head = build(Stack), nn.Linear(7, 3)
    isoshard.shard(model, ignore=[model.head])
    (model(data(rank)) + head(data(0)).sum()).backward()
    both = [*model.parameters(), *head.parameters()]
    SGD(both, foreach=False).step()  # The head's gradients are equal, and ignored ones may differ.
    head(data(rank)).sum().backward()
    with pytest.raises(RuntimeError, match=r"2 parameter\(s\) outside .* shape \[3, 7\]"):
        SGD(both, foreach=False).step()


def test_a_model_is_copied_with_its_optimizer():
    copies = []
    for each in twins():
        optimizer = SGD(each.parameters())
        optimizer.step()
        stem, twin, optimizer = copy.deepcopy([each.stem, each, optimizer])
        backward(twin, 1)
        optimizer.step()
        assert stem is twin.stem
        copies.append(twin)
    assert_same_weights(*copies)
    with pytest.raises(RuntimeError, match="Put the model first"):
        copy.deepcopy([SGD(copies[0].parameters()), copies[0]])


def test_a_gradient_with_a_graph_can_be_stepped_and_not_differentiated():
    model, plain = sharded(Stack), build(Stack)
    with warnings.catch_warnings(action="ignore"):
        for each in model, plain:
            each(data(0)).backward(create_graph=True)
            SGD(each.parameters()).step()
    assert_same_weights(model, plain)
    with pytest.raises(RuntimeError, match=r"`head.bias.grad` has been reduced"):
        (torch.ones((), requires_grad=True) + model.head.bias.grad.sum()).backward()


def test_a_write_to_an_assigned_tensor_is_refused():
    model, flat = sharded(Stack), torch.zeros(16)
    optimizer = SGD(model.head.parameters())
    for param, piece in zip(model.head.parameters(), flat.split([14, 2]), strict=True):
        param.grad = piece.view(param.shape).add_(1)
    optimizer.step()
    flat.zero_()
    with pytest.raises(RuntimeError, match=r"written to after `head.weight.grad = x`"):
        optimizer.step()

    first, second = (block.up.weight for block in model.blocks[:2])
    for value, written in [(own := data(0, first.shape), own), (second.data, second)]:
        first.data = value
        model(data(0))
        with torch.no_grad():
            written.mul_(2)
        with pytest.raises(RuntimeError, match=r"written to after `blocks.0.up.weight.data = x`"):
            model(data(0))

    model, plain = sharded(Stack), build(Stack)
    for each in model, plain:
        first, second = (block.up.weight for block in each.blocks[:2])
        first.data, second.data = second.data, first.data
    train_both(model, plain, exact=False)


def test_an_ordinary_tensor_does_not_take_a_sharded_one_as_its_data():
    model, plain = twins()
    with pytest.raises(RuntimeError, match=r"ordinary tensor can't be .* `stem.weight`"):
        plain.stem.weight.data = model.stem.weight.detach() * 2
    plain.stem.weight.data.copy_(model.stem.weight.detach() * 2)
    assert torch.equal(plain.stem.weight, model.stem.weight * 2)


def test_the_rows_that_another_rank_saved_are_refused(rank):
    model, _ = twins()
    optimizer = SGD(model.parameters())
    optimizer.step()
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    dist.all_gather_object(files := [None, None], file.getvalue())
    weights, state = torch.load(io.BytesIO(files[1 - rank]), weights_only=False)
    optimizer.load_state_dict(state)
    for call in optimizer.step, lambda: model.load_state_dict(weights):
        with pytest.raises(RuntimeError, match=f"holds rank {1 - rank}'s rows"):
            call()
    with pytest.raises(RuntimeError, match=f"holds rank {1 - rank}'s rows"):
        model.load_state_dict(weights, assign=True)


@pytest.mark.ranks(device="cpu")  # on an accelerator, DTensor draws other numbers
def test_compiled_code_reduces_and_draws_over_the_whole_tensor():
    def update(weight, gradient):
        weight.sub_(gradient / (gradient.abs() + 1))
        return (gradient * 2).norm(), gradient + torch.randn_like(gradient)

    model, plain = twins()
    compiled, results = torch.compile(update, backend="aot_eager", fullgraph=True), []
    for each, call in (model, compiled), (plain, update):
        torch.manual_seed(0)
        norm, noisy = call(each.stem.weight.detach(), each.stem.weight.grad)
        results.append((norm.item(), noisy.std().item(), noisy.tolist()))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)
    assert_same_weights(model, plain)


def test_operators_that_bypass_torch_calls_reduce_over_the_whole_tensor():
    """TorchScript, in the versions of torch that have it. Otherwise, a graph of operators."""

    def doubled_norm(gradient):
        return torch.ops.aten.linalg_vector_norm(gradient * 2)

    model, plain = twins()
    with warnings.catch_warnings(action="ignore"):
        script = getattr(torch.jit, "script", lambda function: function)(doubled_norm)
    norms = [script(each.stem.weight.grad).item() for each in (model, plain)]
    assert norms[0] == pytest.approx(norms[1])
