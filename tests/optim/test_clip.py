"""`clip_grad_norm_` gives the true norm, with the same bits on every layout."""

import math
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.optimizers import ODD, Bag, backward
from support.parity import assert_same_gradients, whole
from torch import nn
from torch._inductor import metrics
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import isoshard
from isoshard import clip_grad_norm_
from isoshard.optim import rows
from isoshard.runtime.compiling import on_first_call

ORDERS = (2.0, 1.0, 2.5, math.inf)


def with_gradient(values):
    param = torch.zeros_like(values.to_dense(), requires_grad=True)
    param.grad = values
    return param


def true_norm(params, order=2.0):
    flat = [whole(param.grad).flatten().double() for param in params if param.grad is not None]
    return torch.linalg.vector_norm(torch.cat(flat), order)


def assert_clips_alike(make, orders=ORDERS, **options):
    model, plain = isoshard.shard(make(), exact=True, **options), make()
    for step, order in enumerate(orders):
        for each in (model, plain):
            each.zero_grad()
            backward(each, step, skip={1})
        expected = true_norm(plain.parameters(), order)
        norm = clip_grad_norm_(model.parameters(), 0.7, order)
        assert type(norm) is torch.Tensor
        assert norm.item() == clip_grad_norm_(plain.parameters(), 0.7, order).item()
        assert norm.item() == pytest.approx(expected.item(), rel=100 * torch.finfo(norm.dtype).eps)
        assert_same_gradients(model, plain, exact=True)
        assert true_norm(plain.parameters(), order).item() == pytest.approx(0.7, rel=0.01)


@pytest.mark.ranks(2, 3)
def test_the_bits_of_one_process():
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        assert_clips_alike(partial(Bag, [*ODD, (50, 333), (40_000,)], dtype))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("replicate", "stage"), [(1, 0), (2, 3), (4, 1)])
@pytest.mark.usefixtures("like_nccl")
def test_replicas_count_once(replicate, stage):
    assert_clips_alike(Bag, (2.0, math.inf), mesh=isoshard.mesh(replicate=replicate), stage=stage)


@pytest.mark.ranks(2, threads=2, device="cpu")
def test_a_shard_of_one_long_row():
    assert_clips_alike(partial(Bag, [(2, 70_001), (3,)], torch.float64))


class AcceleratorSums(TorchDispatchMode):
    """Like CUDA's, these reductions order a row's sum by the number of rows and by alignment."""

    def __init__(self):
        super().__init__()
        self.launches = self.largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        assert name != "_local_scalar_dense", "the host waited for the device"
        if (
            name in ("sum", "linalg_vector_norm")
            and args[0].ndim == 2
            and args[0].is_floating_point()
        ):
            terms = args[0]
            args = terms.roll(len(terms) + terms.data_ptr() % 16, 1), *args[1:]
        result = func(*args, **(kwargs or {}))
        self.launches += not func.is_view
        if name in ("cat", "pow", "_to_copy", "abs"):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(rows, "FIXED_ORDER", ())


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_the_bits_do_not_depend_on_a_kernels_order(rank):
    for shape in [(4096, 4096), (1024, 14336), (8, 8192), (6, 100_000), (64, 1001), (8, 128, 2048)]:
        torch.manual_seed(0)
        gradient = torch.randn(shape)
        model = isoshard.shard(nn.ParameterList([torch.zeros(shape)]))
        model[0].grad = torch.empty_like(model[0].detach())
        mine = model[0].grad.to_local().copy_(gradient.chunk(2)[rank])
        misaligned = torch.empty(mine.numel() + 1)[1:].view_as(mine).copy_(mine)
        plain, expected = with_gradient(gradient), gradient.double().norm().item()
        with AcceleratorSums():
            each_row = [next(rows.row_norms([x], 2.0)) for x in (gradient, mine, misaligned)]
            norms = [clip_grad_norm_(each, 1.0) for each in (plain, model[0])]
        assert torch.equal(each_row[0].chunk(2)[rank], each_row[1]), shape
        assert torch.equal(*each_row[1:]), shape
        assert norms[0].item() == norms[1].item() == pytest.approx(expected, rel=2e-7)


@pytest.mark.ranks(3)
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_an_accelerators_sum_on_every_shape_and_dtype(monkeypatch):
    monkeypatch.setattr(rows, "BATCH", 256)
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        shapes = [*ODD, (50, 333), (9, 13), (2, 700), (1000,)]
        assert_clips_alike(partial(Bag, shapes, dtype), (2.0, 1.0, math.inf))
    for gradient in torch.randn(5, 3, dtype=torch.complex64), torch.randn(4, 9).t():
        expected = torch.linalg.vector_norm(gradient, 2.5)
        torch.testing.assert_close(clip_grad_norm_(with_gradient(gradient), 1.0, 2.5), expected)


@pytest.mark.usefixtures("as_on_an_accelerator")
def test_an_accelerators_sum_takes_few_launches_and_bounded_memory(monkeypatch):
    def cost(shapes):
        params = [with_gradient(torch.ones(shape)) for shape in shapes]
        with AcceleratorSums() as mode:
            clip_grad_norm_(params, 1.0)
        return mode

    assert cost([(8, 64), (64,)] * 100).launches == cost([(8, 64), (64,)] * 2).launches
    monkeypatch.setattr(rows, "BATCH", 4096)
    assert cost([(100, 1000), (2, 50_000), *[(3, 500)] * 20]).largest <= 4096


@pytest.mark.usefixtures("as_on_an_accelerator")
def test_folding_wide_rows_changes_no_bit(monkeypatch):
    def norms(gradients):
        return torch.cat(list(rows.row_norms(gradients, 2.0))).sort().values

    torch.manual_seed(0)
    shapes = (9, 512), (3, 32 * 43), (5, 512), (2, 16, 64), (4, 520), (0, 512), (700,)
    dtypes = torch.float32, torch.bfloat16, torch.float64
    gradients = [torch.randn(shape).mul(3).exp().to(dtype) for shape in shapes for dtype in dtypes]
    folded = norms(gradients)
    monkeypatch.setattr(rows, "_FOLDED_WIDTH", math.inf)
    assert torch.equal(folded, norms(gradients))


def test_the_compiled_fold_is_one_kernel_with_the_eager_bits():
    torch.manual_seed(0)
    compiled = on_first_call(rows.fold_squares)
    metrics.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch.compile failed")
        for gradient in torch.randn(9, 32 * 43), torch.randn(20, 512):
            assert torch.equal(compiled(gradient), rows.fold_squares(gradient))
    assert metrics.generated_kernel_count == 1


@pytest.mark.ranks(2)
def test_any_mix_of_gradients(rank):
    sharded, replicated, plain = isoshard.shard(Bag()), isoshard.shard(Bag(), stage=0), Bag()
    foreign = nn.Parameter(
        distribute_tensor(torch.ones(3), sharded.weights[0].device_mesh, [Shard(0)])
    )
    foreign.grad = foreign.detach() * 40
    with isoshard.no_sync(sharded):
        sharded(rank).backward()
    replicated(2 + rank).backward()
    plain(4).backward()
    params = [*plain.parameters(), *sharded.parameters(), foreign, *replicated.parameters()]
    norm = clip_grad_norm_([*params, params[0]], math.inf)
    torch.testing.assert_close(norm, true_norm(params).float())
    clip_grad_norm_(params, 1.0)
    assert true_norm(params).item() == pytest.approx(1.0)


@pytest.mark.ranks(2)
def test_a_value_that_is_not_finite_reaches_every_rank(rank):
    model = isoshard.shard(Bag())
    model(rank).backward()
    for value in (math.inf, math.nan):
        if rank == 1:
            model.weights[0].grad.to_local()[0, 0] = value
        for order in (2.0, math.inf):
            with pytest.raises(RuntimeError, match=rf"non-finite \({value}\)"):
                clip_grad_norm_(model.parameters(), 1.0, order, error_if_nonfinite=True)
    assert clip_grad_norm_(model.parameters(), 1.0).isnan()


@pytest.mark.ranks(2)
def test_clipping_too_early_or_the_wrong_parameters_raises():
    model = Bag()
    before = list(model.parameters())
    isoshard.shard(model)
    with pytest.raises(RuntimeError, match="after calling shard"):
        clip_grad_norm_(before, 1.0)
    with isoshard.microbatches(model, range(2)) as share:
        for item in share:
            model(item).backward()
            with pytest.raises(RuntimeError, match="microbatches"):
                clip_grad_norm_(model.parameters(), 1.0)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1e300), min_size=1), st.randoms(use_true_random=False))
def test_the_sum_is_accurate_and_ignores_order(values, random):
    def total():
        gradient = torch.tensor(values, dtype=torch.float64)
        return clip_grad_norm_(with_gradient(gradient), math.inf, 1).item()

    first = total()
    random.shuffle(values)
    assert total() == first == pytest.approx(math.fsum(values), rel=1e-15, abs=1e-300)


def test_it_agrees_with_torch_in_one_process():
    gradients = [torch.randn(5, 3, dtype=torch.complex64), torch.randn(4, 2).t(), torch.tensor(3.0)]
    for max_norm in (0.5, 100.0):
        ours, theirs = ([with_gradient(x.clone()) for x in gradients] for _ in range(2))
        expected = nn.utils.clip_grad_norm_(theirs, max_norm)
        torch.testing.assert_close(clip_grad_norm_(iter(ours), max_norm), expected)
        torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


def test_a_sparse_gradient_has_the_norm_of_its_dense_form():
    embedding = nn.Embedding(9, 5, sparse=True)
    embedding(torch.tensor([1, 4, 1])).square().sum().backward()
    dense = with_gradient(embedding.weight.grad.to_dense())
    assert clip_grad_norm_(embedding.weight, 0.1) == clip_grad_norm_(dense, 0.1)
    torch.testing.assert_close(embedding.weight.grad.to_dense(), dense.grad)


def test_no_gradients():
    assert clip_grad_norm_([], 1.0) == clip_grad_norm_(torch.ones(2), 1.0, "inf") == 0


@pytest.mark.parametrize(("max_norm", "order"), [(-1, 2), (math.nan, 2), (1, 0), (1, -math.inf)])
def test_bad_arguments(max_norm, order):
    with pytest.raises(ValueError, match="must be"):
        clip_grad_norm_([], max_norm, order)
