"""A call of a layer of experts, as one node of autograd whose forward and backward are turns."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.utils import parametrize

from isoshard.parallel.context import tokenwise
from isoshard.parallel.expert import Experts
from isoshard.runtime import internals
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.wrapping import Call
from isoshard.sharding.core.bucket import Bucket
from isoshard.sharding.core.experts import DTYPES, Kind, Request
from isoshard.sharding.core.session import Session
from isoshard.sharding.module.managed import managed_param
from isoshard.sharding.module.saved import modified_error


def forward(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Dispatch the tokens, unless the module holds other weights than its shards.

    It does inside `gathered`, and under `functional_call` or a parametrization.
    """
    if parametrize.is_parametrized(module):
        warnings.warn(
            f"A {type(module).__name__} has a parametrization, as peft's target_parameters adds, "
            "so its weights are gathered whole in spite of expert_parallel. Adapt other layers "
            "to keep the experts divided.",
            stacklevel=1,
        )
    params = list(module.parameters())
    managed = managed_param(params[0])
    layer = managed.state.experts if managed else None
    if not managed or not isinstance(layer, Experts):
        return call(*args, **kwargs)
    bucket, session = managed.bucket, managed.session
    if not layer.holds(module, [state.param for state in bucket.states]):
        return call(*args, **kwargs)
    send = functools.partial(_send, session, bucket, layer)
    exact = bucket.config.settings.exact
    return tokenwise(lambda *a, **k: layer.call(module, send, a, k, exact=exact), args, kwargs)


def _send(
    session: Session, bucket: Bucket, layer: Experts, rows: Tensor, counts: list[int]
) -> Tensor:
    device, differentiating = rows.device.type, torch.is_grad_enabled()
    autocast = -1
    if torch.is_autocast_enabled(device):
        autocast = DTYPES.index(torch.get_autocast_dtype(device))
    if bucket.config.settings.exact and (autocast >= 0 or bucket.states[0].precision.gather_format):
        why = "experts round differently under autocast or gather_format. Use Precision(compute=)."
        session.executor.warn_inexact("experts", why)
    if bucket.config.settings.exact and (doubt := layer.doubt(rows)):
        session.executor.warn_inexact("experts' kernels", doubt)
    weights = [state.unsharded for state in bucket.states]
    if hooked := next((s for s in bucket.states if internals.tensor_hooks(s.unsharded)), None):
        raise RuntimeError(
            f"`{hooked.name}` has a hook for its whole gradient, which no rank computes under "
            "expert_parallel. Use register_post_accumulate_grad_hook."
        )
    kind = Kind(rows.shape[1], DTYPES.index(rows.dtype), autocast, differentiating)
    with internals.without_overrides():
        return _Dispatch.apply(session, bucket, kind, counts, rows, *weights)


class _Dispatch(torch.autograd.Function):
    """The weights are inputs only so that autograd can say which of them it wants."""

    @staticmethod
    def forward(
        ctx: Any,
        session: Session,
        bucket: Bucket,
        kind: Kind,
        counts: list[int],
        rows: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.call = session, bucket, kind, counts, list(map(internals.version, weights))
        return session.dispatch(bucket, Request(kind, rows.detach(), counts))

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        session, bucket, kind, counts, versions = ctx.call
        session.begin_backward()
        (rows,), needs = ctx.saved_tensors, 0
        for index, (state, version) in enumerate(zip(bucket.states, versions, strict=True)):
            if internals.version(state.unsharded) != version:
                raise modified_error(f"`{state.name}`")
            needs |= (state.trainable and internals.will_run(state.accumulator)) << index
        kind = kind._replace(
            output_width=gradient.shape[1],
            output_dtype=DTYPES.index(gradient.dtype),
            needs=needs,
            ranks_per_item=session.scaling.ranks_per_item or 0,
        )
        result = session.dispatch(bucket, Request(kind, rows.detach(), counts, gradient))
        return None, None, None, None, result, *[None] * len(versions)
