"""Weights, gradients and optimizer state between passes give the one-process value, or raise."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.models import Stack, build, data
from support.parity import (
    assert_same_gradients,
    assert_same_weights,
    backward,
    sharded,
    whole,
)
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

import isoshard
from isoshard.runtime.errors import MismatchError

pytestmark = pytest.mark.ranks(2)

LAYOUTS = [
    pytest.param({"stage": 0}, id="replicated"),
    pytest.param({}, marks=pytest.mark.ranks(3), id="uneven"),
    pytest.param({"replicate": 2}, marks=pytest.mark.ranks(4), id="hybrid"),
]
on_each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def options_of(layout):
    return {"mesh": isoshard.mesh(**layout)} if "replicate" in layout else layout


def with_gradients(**options):
    models = sharded(Stack, **options), build(Stack)
    for each in models:
        backward(each, 0)
    return models


@on_each_layout
def test_numbers_and_truth_values_are_the_whole_tensors(layout):
    def read(model):
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.step()
        weight, bias = model.stem.weight, model.head.bias
        weight.grad[-1, -1] = torch.inf
        tensors = weight, bias, bias.grad, model.state_dict()["stem.bias"]
        total = torch.zeros(())
        for tensor in (*tensors, optimizer.state[weight]["exp_avg"]):
            total += tensor.square().sum()
            yield tensor.norm().item(), float(tensor.detach().abs().max()), tensor.mean().item()
            yield tensor.std().item(), int((tensor > 0).sum()), tensor.argmin().tolist()
        yield total.item(), float(f"{bias.norm(1):.3f}"), bias.grad.numpy(force=True).tolist()
        yield bool(weight.grad.isfinite().all()), bool(weight.grad.isinf().any())
        yield torch.equal(weight.grad, weight.grad.nan_to_num())

    model, plain = with_gradients(**options_of(layout))
    torch.testing.assert_close(list(read(model)), list(read(plain)), rtol=1e-4, atol=1e-6)


def by_hand(params):
    norm = sum(p.grad.norm().item() ** 2 for p in params) ** 0.5
    for p in params:
        p.grad.data.mul_(0.01 / norm)


def by_stack(params):
    norm = torch.norm(torch.stack([torch.norm(p.grad.detach(), 3) for p in params]), 3)
    for p in params:
        p.grad = p.grad * (0.01 / norm).clamp(max=1)


def by_flat_vector(params):
    flat = torch.cat([p.grad.view(-1) for p in params])
    flat /= flat.abs().max()
    for p, piece in zip(params, flat.split([p.numel() for p in params]), strict=True):
        p.grad.data = piece.view_as(p)


def by_row(params):
    for p in params:
        p.grad /= p.grad.norm(dim=-1, keepdim=True) + 1
        p.grad[0].zero_()
        p.grad[p.grad > 0.01] = 0.01
        p.grad.mul_(data(1, p.shape) > 0)


@on_each_layout
def test_clipping(layout):
    def stock(order, foreach):
        return lambda params: nn.utils.clip_grad_norm_(params, 0.01, order, foreach=foreach).item()

    model, plain = with_gradients(**options_of(layout))
    stocks = stock(2, None), stock(torch.inf, True), stock(1, False)
    for clip in by_hand, by_stack, by_flat_vector, by_row, *stocks:
        for each in model, plain:
            backward(each, 1)
        found, expected = (clip(list(each.parameters())) for each in (model, plain))
        assert found == (expected and pytest.approx(expected, rel=1e-5))
        assert_same_gradients(model, plain)


def test_one_rank_alone_gets_an_error_and_may_print_a_result(rank):
    model, plain = with_gradients()
    norm = model.stem.weight.grad.norm()
    if rank == 0:
        assert norm.item() == pytest.approx(plain.stem.weight.grad.norm().item())
        assert model.stem.weight.grad != "anything"
    with pytest.raises(MismatchError, match=r"`norm` on a tensor .* like `stem.weight`"):
        model.stem.weight.grad.norm() if rank == 0 else model(data(0))
    with pytest.raises(MismatchError, match="compute on all"):
        (model.stem.bias, model.head.bias)[rank].tolist()
    assert norm.full_tensor().item() == norm.item()


def test_calls_that_would_mix_the_ranks_values_raise(rank):
    model, plain = with_gradients()
    weight = model.stem.weight
    own = data(rank, weight.shape)
    for write in weight.grad.add_, weight.data[:].T.T.copy_, lambda x: setattr(weight, "grad", x):
        with pytest.raises(MismatchError, match=r"`stem.weight` from an ordinary tensor that diff"):
            write(own)
    with pytest.raises(RuntimeError, match="already stands for all ranks"):
        dist.all_reduce(weight.grad.norm())
    with pytest.raises(ValueError, match="read-only"):
        weight.grad.numpy(force=True)[0] = 0
    assert_same_gradients(model, plain)
    assert_same_weights(model, plain, exact=True)
    assert torch.equal(own * weight, own * plain.stem.weight)
    model.head.register_forward_pre_hook(lambda *_, held=weight.grad: held.norm())
    with pytest.raises(RuntimeError, match="can't be called during a forward"):
        model(data(0))


def add_noise(model):
    with torch.no_grad():
        model.stem.weight.add_(torch.randn_like(model.stem.weight))
        model.stem.bias.grad.normal_()
        model.head.bias.copy_(torch.randn(2))
        nn.functional.dropout(model.head.weight.grad, inplace=True)
        model.head.weight.mul_(torch.bernoulli(model.head.weight.sigmoid()))
    nn.init.xavier_uniform_(model.blocks[0].up.weight)
    nn.init.trunc_normal_(model.blocks[1].up.weight)
    nn.init.orthogonal_(model.blocks[2].up.weight)


@on_each_layout
def test_random_draws_are_one_processes_and_replicas_stay_equal(layout, rank):
    model, plain = with_gradients(**options_of(layout))
    for each in model, plain:
        torch.manual_seed(1)
        add_noise(each)
    assert_same_weights(model, plain, exact=True)
    assert_same_gradients(model, plain)
    torch.manual_seed(rank)
    add_noise(model)
    mine = torch.cat([whole(t).flatten() for p in model.parameters() for t in (p, p.grad)])
    first = mine.clone()
    dist.broadcast(first, 0)
    assert torch.equal(mine, first)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_takes_one_processes_state_and_whole_gradients(options):
    model, plain = with_gradients()
    earlier = torch.optim.AdamW(build(Stack).parameters(), 0.1, **options)
    for index, param in enumerate(earlier.param_groups[0]["params"]):
        param.grad = data(index, param.shape)
    earlier.step()
    for each in plain, model:
        optimizer = torch.optim.AdamW(each.parameters(), **options)
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(earlier.state_dict()))
        each.stem.weight.grad = data(2, each.stem.weight.shape)
        optimizer.step()
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        optimizer.step()
    assert b"ShardedTensor" not in file.getvalue()
    assert optimizer.state[model.stem.weight]["exp_avg"].placements == model.stem.weight.placements
    assert_same_weights(model, plain)


def test_a_fused_kernel_given_whole_moments_steps_the_right_rows():
    model, plain = with_gradients()
    for weight in model.stem.weight, plain.stem.weight:
        moments = [data(1, weight.shape)], [data(2, weight.shape).abs()]
        options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0, "eps": 1e-8}
        with torch.no_grad():
            adamw(
                [weight], [weight.grad], *moments, [], [torch.ones(())], fused=True,
                amsgrad=False, maximize=False, **options,
            )  # fmt: skip
    assert_same_weights(model, plain)


@pytest.mark.filterwarnings("ignore:.*needs whole tensors")
def test_every_stock_optimizer_steps_as_in_one_process():
    names = "ASGD Adadelta Adafactor Adagrad Adamax Muon NAdam RAdam RMSprop Rprop"
    for name in names.split():
        for foreach in ({},) if name == "Muon" else ({"foreach": False}, {"foreach": True}):
            model, plain = with_gradients()
            for each in model, plain:
                optimizer = getattr(torch.optim, name)(
                    [each.stem.weight, each.head.weight], **foreach
                )
                optimizer.step()
                optimizer.step()
            assert_same_weights(model, plain)


def test_an_overflow_in_one_ranks_rows_skips_the_step_on_all(device):
    model, plain = with_gradients()
    scaler, optimizer = torch.GradScaler(device.type, 4.0), torch.optim.SGD(model.parameters())
    scaler.scale(model(data(0))).backward()
    model.stem.weight.grad[-1] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert_same_weights(model, plain, exact=True)


def test_held_gradients_and_views_of_them_stay_current():
    def make():
        model = Stack()
        model.stem.unused = nn.Parameter(torch.zeros(3))
        return model

    model, plain = sharded(make), build(make)
    seen = []
    for each in model, plain:
        backward(each, 0)
        each.head.bias.grad = each.head.bias.grad.clone()
        held = [each.stem.weight.grad, each.head.bias.grad.data, each.stem.bias.grad[1:4]]
        for item in 1, 2:
            each.zero_grad(set_to_none=False)
            backward(each, item)
            for tensor in held:
                tensor.mul_(3)
        assert each.stem.weight.grad is held[0]
        each.zero_grad(set_to_none=True)
        backward(each, 3)
        seen.append(list(map(whole, held)))
        held = each.stem.weight.grad.T
        backward(each, 4)
        held[2] += 1
    torch.testing.assert_close(*seen)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("stage", [0, 3])
def test_swapping_data_keeps_the_old_values_for_their_holders(stage):
    model, plain = sharded(Stack, stage=stage), build(Stack)
    for each in model, plain:
        weight = each.stem.weight
        before, row = weight.data, each.state_dict()["stem.weight"][3]
        weight.data = torch.zeros_like(weight)
        row.add_(1)
        assert not weight.any()
        weight.data = before
    assert_same_weights(model, plain, exact=True)


def test_a_write_through_an_alias_is_a_write_to_the_weight():
    model = sharded(Stack)
    loss = model(data(0))
    model.state_dict()["head.weight"][1].zero_()
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()
    model.zero_grad()
    with isoshard.microbatches(model, range(2)) as share:
        for _ in share:
            with pytest.raises(RuntimeError, match="written to inside `microbatches`"):
                model.stem.weight.detach().zero_()


def test_a_copy_of_a_weight_can_be_differentiated():
    gradients = []
    for each in sharded(Stack), build(Stack):
        leaf = each.stem.weight.detach().clone().requires_grad_()
        loss = leaf.norm() + (leaf.flip(0) * leaf).sum()
        loss += leaf.sin().mean() * leaf[1, 2]
        loss.backward()
        gradients.append(leaf.grad.sum(0).tolist())
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-6)


def test_a_hook_after_accumulation_may_reduce():
    def normalize(param):
        param.grad /= param.grad.norm()

    model, plain = sharded(Stack), build(Stack)
    for each in model, plain:
        for param in each.parameters():
            param.register_post_accumulate_grad_hook(normalize)
        backward(each, 0)
    assert_same_gradients(model, plain)


def test_state_dicts_under_inference_mode(tmp_path):
    model, plain = sharded(Stack), build(Stack)
    with torch.inference_mode():
        state = model.state_dict()
        assert state["stem.weight"][1].tolist() == plain.stem.weight[1].tolist()
        full = isoshard.full_state_dict(model)
        torch.testing.assert_close(full, dict(plain.state_dict()), check_device=False)
        isoshard.save(tmp_path / "ours", model)
    staged = DefaultStager(StagingOptions(False, False, False, False)).stage(state)
    dcp.save(staged, checkpoint_id=tmp_path / "torch")
    other = isoshard.shard(build(Stack, seed=1))
    dcp.load(other.state_dict(), checkpoint_id=tmp_path / "torch")
    assert all(isinstance(value, DTensor) for value in state.values())
    assert_same_weights(other, plain, exact=True)


def test_resizing_embeddings_names_a_remedy_that_works():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model = isoshard.shard(transformers.GPT2LMHeadModel(config))
    for mean in True, False:
        with pytest.raises(RuntimeError, match=r"wte.weight` can't be resized from \[11, 4\] to"):
            model.resize_token_embeddings(13, mean_resizing=mean)
    larger = transformers.GPT2LMHeadModel(config)
    larger.load_state_dict(isoshard.full_state_dict(model))
    larger.resize_token_embeddings(13)
    tokens = torch.tensor([[1, 2]])
    logits = isoshard.shard(larger).eval()(tokens).logits
    torch.testing.assert_close(logits[..., :11], model.eval()(tokens).logits)
