"""Autograd's calls on a slice.

Note [Slices are differentiated locally]: a slice's local tensor is the one in autograd's graph, and
has the gradient and the hooks. So its layer computes with an ordinary leaf, at no cost. The tensor
around it only mirrors `requires_grad`. A parameter of `shard` has the engine's leaf instead.
"""

from typing import Any

import torch
from torch import Tensor

from isoshard.runtime import internals
from isoshard.tensor import rows
from isoshard.tensor.rows import local_of, spec_of
from isoshard.tensor.uses import Func


def gradient_of(tensor: Any) -> Any:
    """The local tensor's gradient, in a wrapper that stays the same while that does."""
    local, held = local_of(tensor), tensor.grad
    gradient = local.grad
    if gradient is not (None if held is None else local_of(held)):
        if gradient is not None and gradient.is_sparse:
            local.grad = gradient = gradient.to_dense()
        tensor.grad = held = None if gradient is None else _like(gradient, tensor)
    return held


def set_gradient(tensor: Any, gradient: Any) -> None:
    tensor.grad = gradient
    local_of(tensor).grad = None if gradient is None else local_of(gradient)


def register(func: Func, tensor: Any, hook: Func, fit: Func) -> Any:
    """`fit(value, like, call)` places what the hook returns."""
    local, spec, kind = local_of(tensor), spec_of(tensor), type(tensor)

    def on_gradient(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        given = rows.wrap(gradient.to_dense(), rows.with_dtype(spec, gradient.dtype), kind)
        result = hook(given)
        with internals.without_overrides():
            return None if result is None else local_of(fit(result, given, "a hook"))

    def after_accumulation(_: Tensor) -> None:
        for each in internals.accumulation_hooks(tensor):
            each(tensor)

    if func is Tensor.register_hook:
        return local.register_hook(on_gradient)
    handle = func(tensor, hook)  # where `shard` looks for it
    if not internals.accumulation_hooks(local):
        local.register_post_accumulate_grad_hook(after_accumulation)
    return handle


def wrap_gradients(gradients: tuple[Any, ...], inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The results of `torch.autograd.grad`, which was given the local tensors of slices."""
    with internals.without_overrides(), torch.enable_grad():
        return tuple(
            _like(gradient.to_dense(), like)
            if gradient is not None and rows.is_slice(like)
            else gradient
            for gradient, like in zip(gradients, inputs, strict=True)
        )


def refuse_ddp(tensor: Any) -> None:
    """DDP would wait for a gradient on the tensor itself, and so never reduce it."""
    for param in internals.ddp_parameters():
        if param is tensor and local_of(tensor).requires_grad:
            raise RuntimeError(
                f"DistributedDataParallel can't reduce {rows.describe(spec_of(tensor))}. Use "
                "isoshard.shard(model, mesh=mesh, stage=0) in its place."
            )


def _like(gradient: Tensor, tensor: Any) -> Tensor:
    spec = rows.with_dtype(spec_of(tensor), gradient.dtype)
    if gradient.shape != local_of(tensor).shape:
        raise RuntimeError(f"Batched gradients can't be taken for {rows.describe(spec)}.")
    return rows.wrap(gradient, spec, type(tensor))
