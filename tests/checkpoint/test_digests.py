"""`digest`: one value on every layout, which any bit changes."""

import copy
import functools
import itertools
import math
import weakref

import numpy as np
import pytest
import torch
import xxhash
from support import pipelines
from support.models import build
from support.parallel import PLAN, Transformer, hugging_face
from support.pipelines import Chain
from torch import nn
from torch.distributed.fsdp import fully_shard

import isoshard
from isoshard.checkpoint.digests import batch_digest
from isoshard.runtime import digests, marks
from isoshard.runtime.absent import Absent
from isoshard.runtime.digests import as_hex

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.complex128]
DTYPES += [torch.float8_e4m3fn, torch.uint8, torch.int64]
MIXTURE = hugging_face("qwen3_moe", **pipelines.MIXTURE)


def holding(**tensors):
    return nn.ParameterDict({k: nn.Parameter(v, requires_grad=False) for k, v in tensors.items()})


def noise(shape, dtype):
    """The same bytes with any version of torch."""
    data = xxhash.xxh3_128_digest(b"")
    while len(data) < (size := math.prod(shape) * dtype.itemsize):
        data += xxhash.xxh3_128_digest(data[-16:])
    return torch.tensor(list(data[:size]), dtype=torch.uint8).view(dtype).view(shape)


def by_definition(name, tensor):
    """Note [Digest], in Python's integers."""

    def key(dim, index):
        z = (dim + 1) * 2**48 + index
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31 | 1

    size = tensor.element_size()
    words = tensor.cpu().reshape(-1).view(torch.uint8).numpy().view(f"<i{min(size, 4)}")
    words = words.reshape((*tensor.shape, size // 4) if size > 4 else tensor.shape)
    terms = (int(w) * math.prod(map(key, itertools.count(), at)) for at, w in np.ndenumerate(words))
    label = f"{name} {tensor.dtype} {list(tensor.shape)}"
    return as_hex((sum(terms) + 1) * (xxhash.xxh3_64_intdigest(label.encode()) | 1))


@pytest.mark.parametrize("kernel", ["default", "large", "no numba", "pieces"])
def test_it_is_the_documented_function(kernel, monkeypatch):
    if kernel in ("large", "no numba"):
        monkeypatch.setattr(digests, "_LARGE", 0)
    if kernel == "no numba":
        monkeypatch.setattr(digests, "_host_kernel", lambda: digests._einsum)
    if kernel == "pieces":
        monkeypatch.setattr(digests, "_LONGEST", 2)
    for dtype, shape in itertools.product(DTYPES, [(), (5,), (3, 7), (2, 3, 4, 3)]):
        tensor = noise(shape, dtype)
        assert isoshard.digest(holding(w=tensor)) == by_definition("w", tensor), (dtype, shape)


def test_stored_values_stay_valid():
    model = holding(a=noise((3, 5), torch.float32), b=noise((4,), torch.bfloat16))
    assert isoshard.digest(model) == "8ac4280496569c44"
    batch = [{"tokens": torch.arange(6).view(2, 3), "name": "é", "weight": 0.5}, None]
    assert as_hex(batch_digest(batch)) == "88b8bf40956ca373"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_every_bit_every_swap_and_every_pair_of_signs_changes_it(dtype):
    weight = torch.arange(1, 7).to(dtype).view(2, 3)
    variants = [weight, -weight, weight.view(3, 2), torch.zeros_like(weight), weight[:1] * 0]
    for byte, bit in itertools.product(range(weight.nbytes), range(8)):
        variants.append(weight.clone())
        variants[-1].view(-1).view(torch.uint8)[byte] ^= 1 << bit
    for i, j in itertools.combinations(range(6), 2):
        swapped, negated = weight.clone(), weight.clone()
        swapped.view(-1)[[i, j]] = weight.view(-1)[[j, i]]
        negated.view(-1)[[i, j]] *= -1
        variants += [swapped, negated]
    assert len({isoshard.digest(holding(w=each)) for each in variants}) == len(variants)


def test_names_count_and_strides_and_wrappers_do_not():
    a, b = noise((2, 4, 4), torch.float32)
    expected = isoshard.digest(holding(a=a, b=b))
    assert isoshard.digest(holding(a=b, b=a)) != expected
    assert isoshard.digest(holding(b=b, a=a.T.contiguous().T)) == expected
    assert isoshard.digest(torch.compile(holding(a=a, b=b))) == expected
    with pytest.raises(ValueError, match="`a` is on the meta device"):
        isoshard.digest(holding(a=a.to("meta")))


def ignoring_the_head(model):
    return {"pipeline": 2, "ignore": [model.head.requires_grad_(False)]}


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (Transformer, {}),
        (Transformer, {"stage": 0, "transport": "p2p"}),
        (Transformer, {"stage": 1}),
        (Transformer, {"replicate": 2, "offload": True}),
        (Transformer, {"tensor": 2, "plan": PLAN}),
        (Transformer, {"tensor": 4, "plan": PLAN, "slices": 4}),
        (functools.partial(Chain, tied=True), {"pipeline": 2, "schedule": "interleaved"}),
        (Chain, ignoring_the_head),
        (MIXTURE, {"pipeline": 2, "experts": True}),
        (MIXTURE, {"tensor": 2, "context": 2}),
    ],
)
def test_every_layout_gives_one_value_that_every_rank_s_bits_change(make, layout, rank):
    model = build(make)
    expected = isoshard.digest(model)
    isoshard.parallelize(model, **(layout(model) if callable(layout) else layout))
    assert isoshard.digest(model) == expected
    held = [marks.local(p).detach() for p in model.parameters() if not isinstance(p, Absent)]
    held = [each for each in held if each.numel()]
    for culprit, index in itertools.product(range(4), [0, 1, -1]):
        last = held[index][(-1,) * held[index].ndim]
        if rank == culprit:
            last.neg_()
        assert isoshard.digest(model) != expected
        if rank == culprit:
            last.neg_()
    assert isoshard.digest(model) == expected


def test_a_batch_s_digest_has_all_of_its_values():
    tokens = torch.zeros(3, 9000, dtype=torch.int64)
    other = tokens.clone()
    other[1, 4321] = 1
    batches = [[tokens], [other], [tokens, other], [other, tokens], [tokens[:2]], [tokens.bool()]]
    batches += [[tokens, "a"], [tokens, "b"], [tokens, 1], [tokens, 1.0], [np.array(["a"])], []]
    assert len({as_hex(batch_digest(each)) for each in batches}) == len(batches)
    assert as_hex(batch_digest([other.cpu().numpy()])) == as_hex(batch_digest([other]))


def test_it_follows_changes_to_the_model_and_keeps_nothing_alive():
    model = holding(a=torch.ones(2, 3), b=torch.zeros(3))
    changes = [
        lambda: model.to(torch.float64),
        lambda: setattr(model["a"], "data", model["a"].data.view(3, 2)),
        lambda: model.update({"c": model.pop("b")}),
        lambda: model.update({"c": model["a"]}),
    ]
    for change in changes:
        before = isoshard.digest(model)
        change()
        assert before != isoshard.digest(model) == isoshard.digest(copy.deepcopy(model))
    weight = weakref.ref(model["a"])
    model.clear()
    assert weight() is None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [{}, {"pipeline": 2}])
def test_quantized_weights_count_with_their_scales(layout, rank):
    from torchao.quantization import to_nf4

    model = build(lambda: nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)))
    model[0].weight = nn.Parameter(to_nf4(model[0].weight.detach(), 64, 16), requires_grad=False)
    expected = isoshard.digest(model)
    assert isoshard.digest(isoshard.parallelize(model, **layout)) == expected
    if rank == 0:
        next(model.buffers())[0] ^= 1
    assert isoshard.digest(model) != expected


@pytest.mark.ranks(2)
def test_torch_s_own_shards():
    model = build(Chain)
    expected = isoshard.digest(model)
    assert isoshard.digest(fully_shard(model)) == expected


def test_an_accelerator_has_the_same_sums_in_few_launches(monkeypatch):
    graphs, launches = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: launches.append(graph) or graph(*args)

    shapes = [(9, 5), (7, 7), (2, 30), (2, 3), (1,), (2, 3, 2)] * 17 + [(1,)] * 60
    model = holding(**{f"w{i}": noise(s, torch.float32) * i for i, s in enumerate(shapes)})
    expected, keys = isoshard.digest(model), digests._keys
    kernel = torch.compile(digests.weighted_sums.__wrapped__, backend=backend, dynamic=True)
    monkeypatch.setattr(digests, "weighted_sums", kernel)
    monkeypatch.setattr(digests, "_keys", lambda *args: map(torch.as_tensor, keys(*args)))
    monkeypatch.setattr(digests, "_LARGE", 40)
    assert isoshard.digest(model) == expected
    assert (len(graphs), len(launches)) == (2, 3 * 3)


def test_the_host_reads_nothing_from_an_accelerator():
    """Tensors on `meta` have no values to wait for."""
    found = batch_digest([torch.empty(3, 4, 5, device="meta"), torch.ones(2, device="cpu"), "text"])
    assert (found.device.type, found.dtype, found.shape) == ("meta", torch.int64, ())
