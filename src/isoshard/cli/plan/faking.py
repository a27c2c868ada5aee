"""Running a model with no weights and no other ranks.

Note [Real indices]: models branch on tokens, positions and image grids, and transformers takes
other code paths if those are fake. So only weights are fake, and with them all that is computed
from a weight or is large. The rest is computed for real.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves, tree_map_only

from isoshard.cli.errors import InputError
from isoshard.runtime import internals
from isoshard.runtime.job import close_job

aten = torch.ops.aten
_LARGE = 1 << 20  # elements


@contextmanager
def fake_ranks(ranks: int) -> Iterator[None]:
    """Be the first of this many CPU ranks. The others always agree, and send nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        close_job()
        dist.destroy_process_group()


@contextmanager
def fake_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Give a model on `meta` fake tensors, as `shard` would give it whole ones in `dtype`."""
    with FakeTensorMode(allow_non_fake_inputs=True), _unlogged():
        fakes: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
        for module in model.modules():
            if internals.parameter_table(module):
                vars(module)[internals.CONVERT_METHOD] = partial(_convert, module)
            for table in internals.parameter_table(module), internals.buffer_table(module):
                for name, tensor in table.items():
                    if tensor is not None and tensor not in fakes:
                        fakes[tensor] = _fake(tensor, dtype)
                    table[name] = fakes.get(tensor)
        yield


@contextmanager
def _unlogged() -> Iterator[None]:
    """FakeTensorMode logs the traceback of each error that it raises."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def _convert(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """`module.to(...)` in a forward pass, where it doesn't change sharded weights either."""
    for param in module.parameters(recurse):
        if (dtype := fn(param).dtype) != param.dtype:
            raise InputError(
                f"The model casts a {type(module).__name__} to {dtype} in its forward pass, which "
                f"sharded weights don't follow. Pass --dtype {str(dtype).removeprefix('torch.')}, "
                "or change that dtype in its config.json."
            )
    return module


def _fake(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return nn.Parameter(torch.empty(tensor.shape, dtype=dtype), tensor.requires_grad)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class RealIndices(internals.DispatchMode):
    """See Note [Real indices]. Enter it inside `fake_weights`."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        if any(isinstance(tensor, FakeTensor) for tensor in inputs):
            return _STAND_INS.get(op, op)(*args, **kwargs)
        with internals.real_tensors():
            if op.is_view or not _grows_large(op, args, kwargs, inputs):
                return op(*args, **kwargs)
        return op(*args, **kwargs)


def _grows_large(op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> bool:
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    try:
        outputs = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    except RuntimeError:  # its result's shape depends on the values
        return False
    most = max([_LARGE, *(tensor.numel() for tensor in inputs)])
    return any(tensor.numel() > most for tensor in tensors_in(outputs))


def even_choices(like: Tensor, count: int) -> Tensor:
    """Real indices in the shape of `like`. A router gives each expert the same number of tokens."""
    shape = torch.Size(like.shape)
    with internals.real_tensors():
        return torch.arange(shape.numel()).remainder(count).view(shape)


def _topk(scores: Tensor, k: int, dim: int = -1, *rest: Any) -> tuple[Tensor, Tensor]:
    values, indices = aten.topk.default(scores, k, dim, *rest)
    return values, even_choices(indices, scores.shape[dim])


def _max(scores: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, indices = aten.max.dim(scores, dim, keepdim)
    return values, even_choices(indices, scores.shape[dim])


def _argmax(scores: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    indices = aten.argmax.default(scores, dim, keepdim)
    return even_choices(indices, 1 if dim is None else scores.shape[dim])


def _index(tensor: Tensor, indices: list[Tensor | None]) -> Tensor:
    """A real mask becomes positions, whose number the fake kernel can read from their shape."""
    positions: list[Tensor | None] = []
    for index in indices:
        if type(index) is Tensor and index.dtype == torch.bool:
            with internals.real_tensors():
                positions += index.nonzero(as_tuple=True)
        else:
            positions.append(index)
    return aten.index.Tensor(tensor, positions)


def _grouped_mm(left: Tensor, right: Tensor, *rest: Any, **options: Any) -> Tensor:
    """torch's fake kernel takes only bf16, though its real ones take fp32 too."""
    if left.ndim == right.ndim == 2:
        return left.new_empty(len(rest[0]), len(left), right.shape[1])
    return left.new_empty(*left.shape[left.ndim > right.ndim : -1], right.shape[-1])


_STAND_INS: dict[Any, Callable[..., Any]] = {
    aten.topk.default: _topk,
    aten.max.dim: _max,
    aten.argmax.default: _argmax,
    aten.index.Tensor: _index,
    aten._grouped_mm.default: _grouped_mm,
    # Models ask whether activations have overflowed, and the like.
    aten._local_scalar_dense.default: lambda x: False if x.dtype == torch.bool else 0,
}
