"""Each of torch's functions gives a slice the one-process value, or an error that names it."""

import inspect
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import models
from support.parallel import twins
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

import isoshard
from isoshard.parallel.slices import mark_of, ops

ARGUMENTS = {
    "none": lambda t: (),
    "0": lambda t: (0,),
    "-1": lambda t: (-1,),
    "a slice": lambda t: (t * 0.5 + 0.1,),
    "two slices": lambda t: (t * 0.5, t * t),
    "a matrix": lambda t: (torch.linspace(0.1, 0.9, 49).view(7, 7).double(),),
    "a row": lambda t: (torch.linspace(0.1, 0.9, 7).double(),),
}


def functions():
    """Everything that torch lets a subclass override, apart from questions about its memory."""
    found = torch.overrides.get_overridable_functions()
    spaces = torch, torch.Tensor, torch.linalg, torch.fft, torch.special, F
    every = {f for space in spaces for f in found.get(space, ())}
    every |= {getattr(torch.Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "data")}
    local = (
        ops.Op.LOCAL,
        ops.Op.EXPORT,
        ops.Op.POINTER,
        ops.Op.SIZE,
        ops.Op.NEW,
        ops.Op.DIFFERENTIATE,
        ops.Op.HOOK,
    )
    # These leave memory uninitialized, index by the values, or crash on arbitrary arguments.
    unsafe = "empty", "resize", "fbgemm", "mkldnn", "cudnn", "miopen", "batch_norm", "as_strided"
    unsafe += "quantize", "map_", "apply_", "map2_", "embedding", "segment_reduce", "_sym", "sym_"
    chosen = (f for f in every if ops.op_of(f) not in local)
    chosen = (f for f in chosen if not any(part in ops.name_of(f) for part in unsafe))
    return sorted(
        chosen,
        key=lambda f: (ops.name_of(f), getattr(f, "__qualname__", ""), str(inspect.getmodule(f))),
    )


def outcome(func, tensor, arguments):
    """The tensor after the call, and the call's results."""
    tensor = tensor.detach().clone()
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        result = func(tensor, *arguments(tensor))
    return [tensor, *(result if isinstance(result, tuple | list) else [result])]


def agrees(actual, expected):
    """`actual` is the whole value, or is marked as the part of it that it is."""
    if not isinstance(expected, torch.Tensor):
        return repr(actual) == repr(expected) or actual == pytest.approx(expected)
    if expected.layout is not torch.strided or expected.is_nested:
        return True
    mark = mark_of(actual)
    actual = actual.full_tensor() if isinstance(actual, DTensor) else actual
    actual = actual.as_subclass(torch.Tensor)
    if mark is not None and mark.dim is None:
        return actual.reshape(-1, 1).isclose(expected.flatten()).any(1).all()
    expected = expected if mark is None else mark.split_of(expected).cut(expected)
    alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return alike and actual.allclose(expected, equal_nan=True)


def verdict(func, arguments, sliced, whole):
    try:
        expected = outcome(func, whole, arguments)
    except Exception:
        return "invalid"
    try:
        actual = outcome(func, sliced, arguments)
    except Exception as error:
        return "refused" if f"`{mark_of(sliced).name}`" in str(error) else repr(error)[:150]
    same = [agrees(*pair) for pair in zip(actual, expected, strict=False)]
    return "right" if all(same) and len(actual) == len(expected) else "wrong"


def hunt(chosen):
    """Each call's verdict, on a weight that is cut by rows and a gradient cut by columns."""
    model, plain = twins(lambda: models.Stack(1, partial(models.Block, hidden=7)).double())
    plan = {"up": "colwise", "down": "rowwise"}
    isoshard.tensor_parallel(model, mesh=isoshard.mesh(tensor=2), plan=plan)
    if dist.get_world_size() > 2:
        isoshard.shard(model)
    for each in model, plain:
        each(models.data(0, (20, 7)).double()).backward()
        weight = each.blocks[0].down.weight
        weight.grad.add_(weight.detach())  # a singular matrix would magnify rounding
    blocks = model.blocks[0], plain.blocks[0]
    pairs = {"weight": [b.up.weight for b in blocks], "grad": [b.down.weight.grad for b in blocks]}
    return {
        f"{ops.name_of(func)} {index} of {kind} with {name}": verdict(func, arguments, *pair)
        for index, func in enumerate(chosen)
        for name, arguments in ARGUMENTS.items()
        for kind, pair in pairs.items()
    }


# On an accelerator, an invalid argument may be a device assertion.
@pytest.mark.ranks(2, 4, device="cpu")
def test_overridable_functions():
    verdicts = hunt([torch.where, *functions()[:: 3 if dist.get_world_size() == 2 else 19]])
    fine = "right", "refused", "invalid"
    assert {call: found for call, found in verdicts.items() if found not in fine} == {}
    counts = {word: list(verdicts.values()).count(word) for word in fine}
    assert counts["right"] > max(100, 5 * counts["refused"])
