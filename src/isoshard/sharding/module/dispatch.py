"""A call of a layer of experts, as one node of autograd whose forward and backward are turns."""

import functools
import itertools
import math
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.utils import parametrize

from isoshard.parallel import audit, expert_lora
from isoshard.parallel.context import SplitTensor, tokenwise
from isoshard.parallel.expert import Experts
from isoshard.runtime import internals, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.wrapping import Call
from isoshard.sharding.core.audited import AuditedRound
from isoshard.sharding.core.bucket import Bucket
from isoshard.sharding.core.expert_strips import WHOLE
from isoshard.sharding.core.experts import DTYPES, Kind, Request, Served
from isoshard.sharding.core.session import Session
from isoshard.sharding.module.managed import managed_param
from isoshard.sharding.module.saved import modified_error

# An owner's graphs live as long as the empty tensor that this rank's own call saved. So they
# are freed with the caller's graph, and a checkpoint hands over those that it has recomputed.
_served: weakref.WeakKeyDictionary[torch.UntypedStorage, Served | None] = (
    weakref.WeakKeyDictionary()
)


def forward(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Dispatch the tokens, unless the module holds other weights than its shards.

    It does inside `gathered`, and under `functional_call` or a parametrization.
    """
    if parametrize.is_parametrized(module):
        _warn_of_gathering(module, "a parametrization")
    call = functools.partial(expert_lora.on_whole_weights, module, call)
    params = list(module.parameters())
    managed = managed_param(params[0])
    layer = managed.state.experts if managed else None
    if not managed or not isinstance(layer, Experts):
        return call(*args, **kwargs)
    bucket, session = managed.bucket, managed.session
    if not layer.holds(module, [state.param for state in bucket.states]):
        return call(*args, **kwargs)
    if any(internals.has_hooks(part) for part in module.modules() if part is not module):
        _warn_of_gathering(module, "hooks on its parts, which must see this rank's tokens")
        return call(*args, **kwargs)
    adapters = expert_lora.active_code(module)
    if adapters is None or (adapters and bucket.config.topology.shares_batch):
        _warn_of_gathering(module, "several adapters, or one under tensor or context parallelism")
        return call(*args, **kwargs)
    inputs = [each for each in trees.tensors((args, kwargs)) if each.ndim]
    if AuditedRound.open and AuditedRound.open.in_first_round:  # See Note [Audits].
        rows = torch.empty((), dtype=inputs[0].dtype, device=inputs[0].device)
        if doubt := _doubt(bucket, layer, rows.expand(inputs[-1].numel())):
            raise ValueError(f"An audit gathers the experts, which would change the bits: {doubt}")
        return call(*args, **kwargs)
    length = max(map(len, inputs), default=0)
    chunks = next((each.chunks for each in inputs if isinstance(each, SplitTensor)), None)
    strips = itertools.count() if chunks and chunks.exact and all(chunks.lengths) else iter(())

    def source(*args: Any, **kwargs: Any) -> Tensor:
        strip = next(strips, WHOLE)
        given = session, bucket, layer, module.training, length, strip, adapters
        send = functools.partial(_send, *given)
        if adapters:
            send = functools.partial(expert_lora.send_with_factors, module, adapters, send)
        return layer.call(module, send, args, kwargs, exact=bucket.config.settings.exact)

    shared = layer.row_share and functools.partial(layer.row_share, module, source)
    return tokenwise(shared or source, args, kwargs)


def _warn_of_gathering(module: nn.Module, cause: str) -> None:
    warnings.warn(
        f"A {type(module).__name__} has {cause}, so its weights are gathered whole in spite of "
        "expert_parallel. Put that on other layers to keep the experts divided.",
        stacklevel=1,
    )


def _doubt(bucket: Bucket, layer: Experts, rows: Tensor) -> str | None:
    """Why divided experts may round otherwise than whole ones, with the remedy."""
    if torch.is_autocast_enabled(rows.device.type) or bucket.states[0].precision.gather_format:
        return "experts round differently under autocast or gather_format. Use Precision(compute=)."
    return layer.doubt(rows)


def _send(
    session: Session,
    bucket: Bucket,
    layer: Experts,
    training: bool,
    length: int,
    strip: int,
    adapters: int,
    rows: Tensor,
    counts: list[int],
    hidden: Tensor,
    tokens: Tensor,
) -> Tensor:
    device, differentiating = rows.device.type, torch.is_grad_enabled()
    autocast = -1
    if torch.is_autocast_enabled(device):
        autocast = DTYPES.index(torch.get_autocast_dtype(device))
    if bucket.config.settings.exact and (doubt := _doubt(bucket, layer, rows)):
        session.executor.warn_inexact("experts", doubt)
    weights = [audit.owned(state.unsharded) for state in bucket.states]
    if hooked := next((s for s in bucket.states if internals.tensor_hooks(s.unsharded)), None):
        raise RuntimeError(
            f"`{hooked.name}` has a hook for its whole gradient, which no rank computes under "
            "expert_parallel. Use register_post_accumulate_grad_hook."
        )
    kind = Kind(rows.shape[1], DTYPES.index(rows.dtype), autocast, training, differentiating)
    kind = kind._replace(strip=strip, adapters=adapters)
    if differentiating:
        pack, _ = internals.outer_saved_tensor_hooks() or (None, None)
        checkpointed = getattr(pack, "__module__", None) == "torch.utils.checkpoint"
        needs = sum(state.trainable << index for index, state in enumerate(bucket.states))
        kind = kind._replace(needs=needs, keeps=not checkpointed or internals.graph_task() != -1)
        hidden = hidden.detach().clone()  # the caller may write to it
    # Under context parallelism these are some of the `length` tokens that one process would have.
    busiest = math.ceil(max(counts) * length / max(len(hidden), 1))
    request = Request(kind, counts, max(len(hidden), busiest), rows.detach)
    with internals.without_overrides():
        return _Dispatched.apply(session, bucket, request, (hidden, tokens), rows, *weights)


class _Dispatched(torch.autograd.Function):
    """The weights are inputs only so that autograd can say which of them it wants."""

    @staticmethod
    def forward(
        ctx: Any,
        session: Session,
        bucket: Bucket,
        request: Request,
        origin: tuple[Tensor, Tensor],
        rows: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        result, ticket = session.dispatch(bucket, request), rows.new_empty(0)
        _served[ticket.untyped_storage()] = request.served
        ctx.save_for_backward(ticket, *origin)  # `hidden` is smaller than its top k copies
        versions = list(map(internals.version, weights))
        ctx.call = session, bucket, request.kind, request.counts, versions
        return result

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        session, bucket, kind, counts, versions = ctx.call
        session.begin_backward()
        (ticket, hidden, tokens), needs = ctx.saved_tensors, 0
        for index, (state, version) in enumerate(zip(bucket.states, versions, strict=True)):
            if internals.version(state.unsharded) != version:
                raise modified_error(f"`{state.name}`")
            needs |= (state.trainable and internals.will_run(state.accumulator)) << index
        kind = kind._replace(
            needs=needs & kind.needs,
            keeps=False,
            output_width=gradient.shape[1],
            output_dtype=DTYPES.index(gradient.dtype),
            ranks_per_item=session.scaling.ranks_per_item or 0,
        )
        request = Request(kind, counts, len(hidden), lambda: hidden[tokens], gradient)
        request.served = _served.pop(ticket.untyped_storage(), None)
        return None, None, None, None, session.dispatch(bucket, request), *[None] * len(versions)
