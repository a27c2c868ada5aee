"""Both kernels, beside attention that is written out with a whole mask."""

import math
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from isoshard.attention import attention, attention_mask, flex, tiles


def positions_of(*rows):
    return torch.tensor([[i for length in row for i in range(length)] for row in rows])


def whole_mask(positions, keep=None, window=None, causal=True):
    example, index = (positions == 0).cumsum(1), torch.arange(positions.shape[1])
    distance = index[:, None] - index
    seen = example[:, :, None] == example[:, None]
    if causal:
        seen = seen & (distance >= 0)
    if window:
        seen = seen & (distance.abs() < window)
    return seen if keep is None else seen & keep[:, None]


def written_out(query, key, value, seen, scale=None, softcap=None, sinks=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~seen[:, None], -math.inf)
    last = torch.full((query.shape[1],), -1e4, dtype=query.dtype) if sinks is None else sinks
    scores = torch.cat([scores, last[:, None, None].expand_as(scores[..., :1])], -1)
    return scores.softmax(-1)[..., :-1] @ value


def inputs_for(batch, length, *, heads=4, groups=2, size=8, value_size=None, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = (heads, size), (groups, size), (groups, value_size or size)
    tensors = (torch.randn(batch, length, *shape, dtype=dtype) for shape in shapes)
    return [x.transpose(1, 2).requires_grad_() for x in tensors]


def with_gradients(output, inputs):
    weights = torch.arange(output.numel()).sin().view(output.shape).to(output.dtype)
    return output, *torch.autograd.grad(output, inputs, weights)


def compare(positions, *, mask=None, shape=None, sinks=False, **options):
    inputs = inputs_for(*positions.shape, **shape or {})
    leaves = [*inputs]
    if sinks:
        options["sinks"] = torch.randn(inputs[0].shape[1], requires_grad=True)
        leaves.append(options["sinks"])
    ours = attention(*inputs, attention_mask(positions, **mask or {}), **options)
    expected = written_out(*inputs, whole_mask(positions, **mask or {}), **options)
    torch.testing.assert_close(
        with_gradients(ours, leaves), with_gradients(expected, leaves), atol=5e-5, rtol=1e-4
    )


@st.composite
def batches(draw, longest):
    length, batch = draw(st.integers(1, longest)), draw(st.integers(1, 3))
    place = st.integers(0, length)
    rows, keep = [], torch.ones(batch, length, dtype=torch.bool)
    for row in keep:
        edges = sorted({0, length, *draw(st.lists(place, max_size=4))})
        rows.append(torch.tensor(edges).diff().tolist())
        for start, stop in draw(st.lists(st.tuples(st.just(0) | place, place), max_size=2)):
            row[start:stop] = False
        row[draw(st.just(length) | place) :] = False
    return positions_of(*rows), {
        "keep": draw(st.sampled_from([None, keep])),
        "window": draw(st.none() | st.integers(1, length)),
        "causal": draw(st.booleans()),
    }


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    batch=batches(20),
    softcap=st.sampled_from([None, 0.7]),
    sinks=st.booleans(),
    groups=st.sampled_from([1, 2, 4]),
    value_size=st.sampled_from([None, None, 6]),
)
def test_any_batch(batch, softcap, sinks, groups, value_size):
    shape = {"groups": groups, "value_size": value_size}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_TILE", 3)
        compare(batch[0], mask=batch[1], shape=shape, softcap=softcap, sinks=sinks, scale=0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_no_mask_it_is_causal(dtype, device):
    inputs = inputs_for(2, 70, dtype=dtype)
    expected = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    ours, expected = (with_gradients(each, inputs) for each in (attention(*inputs), expected))
    tolerance = {"atol": 0, "rtol": 0} if device.type == "cpu" else {"atol": 0.05, "rtol": 0.05}
    torch.testing.assert_close(ours, expected, **tolerance)


def test_autocast_and_strided_heads(device):
    query, key, value = inputs_for(1, 9)
    key = key.mT.contiguous().mT
    with torch.autocast(device.type, torch.bfloat16):
        ours = attention(query, key, value.bfloat16())
    expected = written_out(query, key, value, whole_mask(positions_of([9])))
    torch.testing.assert_close(ours, expected.bfloat16(), atol=0.03, rtol=0.03)


class Sizes(TorchDispatchMode):
    """Looks inside our operators, for the largest tensor and the pairs of tokens."""

    largest = pairs = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "isoshard":
            inner = tiles._backward if "backward" in op.name() else tiles._forward
            with self:
                return inner._init_fn(*args)
        result = op(*args, **kwargs or {})
        for each in result if isinstance(result, tuple) else [result]:
            self.largest = max(self.largest, each.numel() if torch.is_tensor(each) else 0)
        if "flash" in op.name():
            self.pairs += args[1].shape[2] * args[2].shape[2]
        return result


@pytest.mark.parametrize("options", [{}, {"window": 40}, {"softcap": 1.0}], ids=str)
def test_cost_on_cpu_grows_with_the_tokens(options):
    def measure(length):
        with torch.device("cpu"):
            inputs, positions = inputs_for(1, length), positions_of([512] * (length // 512))
            with Sizes() as sizes:
                mask = attention_mask(positions, window=options.get("window"))
                attention(*inputs, mask, softcap=options.get("softcap")).sum().backward()
        return sizes

    short, long = measure(512), measure(4096)
    assert long.pairs == 8 * short.pairs
    assert 512 * 32 <= short.largest <= long.largest <= max(short.largest, 4096 * 32)


def test_a_compiled_block_takes_any_packing():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    block = torch.compile(lambda *x: attention(*x).sin(), fullgraph=True, backend=backend)
    with torch.device("cpu"):
        inputs = inputs_for(1, 12)
        for lengths in [12], [5, 7], [1, 2, 3, 6]:
            mask = attention_mask(positions_of(lengths))
            ours, expected = block(*inputs, mask), attention(*inputs, mask).sin()
            torch.testing.assert_close(*(with_gradients(x, inputs) for x in (ours, expected)))
    assert len(graphs) == 1


def test_the_operator_agrees_with_its_fake():
    with torch.device("cpu"):
        mask, sinks = attention_mask(positions_of([2, 3])), torch.ones(4, requires_grad=True)
        arguments = *inputs_for(1, 5), sinks, mask.start, mask.stop, None, 0.5, None
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        results = torch.library.opcheck(tiles._forward, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda q, k, v: attention(q[0], k[0], v[0]), "must be .batch, heads"),
        (lambda q, k, v: attention(q[:, :3], k, v), "heads must divide"),
        (lambda q, k, v: attention(q, k, v.half()), "need one dtype"),
        (lambda q, k, v: attention(q[:, :, :1], k, v), "To decode with a cache"),
        (lambda q, k, v: attention(q, k, v, torch.ones(5, 5)), "must come from"),
        (lambda q, k, v: attention(q, k, v, attention_mask(torch.arange(4))), "is for 1 × 4"),
        (lambda q, k, v: attention(q, k, v, softcap=0), "must be positive"),
        (lambda q, k, v: attention(q, k, v, sinks=torch.ones(2)), "each of the 4 heads"),
        (lambda *_: attention_mask(torch.ones(5)), "must be integers"),
        (lambda *_: attention_mask(torch.arange(5), window=0), "at least 1"),
        (lambda *_: attention_mask(torch.arange(5), keep=torch.ones(2, 4) > 0), "need a `keep`"),
        (lambda *_: attention_mask(torch.arange(5), keep=torch.ones(2, 5)), "must be booleans"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call(*inputs_for(2, 5))


# The accelerator's kernel


@pytest.fixture
def flex_on_cpu(monkeypatch):
    """Compiled flex attention has no backward pass on CPU. Its reference has one."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(
        flex._attend.__wrapped__, backend=backend, fullgraph=True, dynamic=False
    )
    monkeypatch.setattr(flex, "runs_on", lambda device: True)
    monkeypatch.setattr(flex, "_attend", compiled)
    monkeypatch.setattr(torch.cpu, "get_device_properties", lambda _: None, raising=False)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    yield graphs
    torch._dynamo.reset()


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(batch=batches(500))
def test_blocks_cover_what_is_seen(batch):
    positions, options = batch
    mask = attention_mask(positions, **options)
    start, stop, keep, tables = flex.find_blocks(mask.start, mask.stop, mask.keys, mask.keep)
    seen, more = whole_mask(positions, **options), start.shape[1] - mask.keys
    seen = F.pad(seen, (0, more, 0, more, 0, len(start) - len(seen)))
    index = torch.arange(start.shape[1])
    within = (start[..., None] <= index) & (index < stop[..., None])
    assert torch.equal(within if keep is None else within & keep[:, None], seen)

    def table(counts, columns):
        listed = torch.arange(columns.shape[-1]) < counts[..., None]
        return torch.zeros_like(listed).scatter(-1, columns.long(), listed)[:, 0]

    partial, full, partial_back, full_back = map(table, tables[::2], tables[1::2])
    blocks = seen.unflatten(2, (-1, flex.BLOCK)).unflatten(1, (-1, flex.BLOCK))
    needed = blocks.any((2, 4)) & ~full
    assert torch.equal(full, blocks.all((2, 4)))
    assert not (needed & ~partial).any() and not (partial & full).any()
    assert keep is not None or (partial & ~needed).sum() <= more * len(partial) / flex.BLOCK
    assert torch.equal(partial_back, partial.mT) and torch.equal(full_back, full.mT)
    assert all(each.is_contiguous() and each.dtype == torch.int32 for each in tables)


def test_flex_attention_compiles_once_for_many_shapes(flex_on_cpu):
    for rows in [[60, 80]] * 5, [[20, 150], [170]] * 3, [[256]] * 6:
        compare(positions_of(*rows), mask={"window": 33}, shape={"size": 16})
    assert len(flex_on_cpu) == 1
    lengths = {flex.rounded_up(tokens, flex.BLOCK) for tokens in range(1, 2**17, 31)}
    assert len(lengths) == 20 and {128, 256, 384, 512, 768, 8192} < lengths


def test_flex_attention_with_padding_caps_and_sinks(flex_on_cpu):
    keep = torch.ones(2, 70, dtype=torch.bool)
    keep[0, :9] = keep[1, 30:34] = keep[1, 60:] = False
    options = {"shape": {"value_size": 20}, "softcap": 0.7, "sinks": True}
    compare(positions_of([70], [20, 50]), mask={"keep": keep}, **options)
    assert len(flex_on_cpu) == 1


@pytest.mark.parametrize(
    ("shared_memory", "size", "small"),
    [(232448, 256, False), (232448, 512, True), (101376, 128, False), (101376, 192, True)],
)
def test_wide_heads_get_tiles_that_fit(flex_on_cpu, monkeypatch, shared_memory, size, small):
    """The limits are an H100's and an L4's."""
    card = types.SimpleNamespace(shared_memory_per_block_optin=shared_memory)
    monkeypatch.setattr(torch.cpu, "get_device_properties", lambda _: card)
    with torch.device("cpu"), torch.no_grad():
        attention(*inputs_for(1, 3, size=size, dtype=torch.bfloat16))
    assert ("fwd_BLOCK_M" in flex_on_cpu[0].code) == small
