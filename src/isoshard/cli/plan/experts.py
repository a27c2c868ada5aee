"""Expert parallelism on one fake rank, which is sent as many tokens as it sends.

It computes them all with one expert. So a trace serves any rank count, and leaves out the weights
and gradients of the rank's other experts.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import isoshard
from isoshard.cli.plan.faking import even_choices
from isoshard.cli.plan.meter import Meter
from isoshard.parallel import anatomy, expert
from isoshard.runtime import trees
from isoshard.runtime.wrapping import Call, wrap


def count(model: nn.Module) -> set[int]:
    """The numbers of experts in the layers that `isoshard train --expert-parallel` would divide."""
    layers = filter(anatomy.is_experts, model.modules())
    return {len(next(layer.parameters())) for layer in layers}


def dispatch(model: nn.Module, meter: Meter, *, exact: bool) -> set[Tensor]:
    """Convert the model, and return the parameters of its experts."""
    isoshard.expert_parallel(model)
    modules = list(filter(expert.is_marked, model.modules()))
    for module in modules:
        wrap(module, partial(_forward, meter, exact), innermost=True)
    return {param for module in modules for param in module.parameters()}


def _forward(meter: Meter, exact: bool, module: nn.Module, _: Call, /, *a: Any, **k: Any) -> Tensor:
    if parametrize.is_parametrized(module):
        raise ValueError("--lora adapts the experts, so they would be gathered whole all the same.")
    layer, weights = expert.Experts(module), list(module.parameters())

    def send(rows: Tensor, counts: list[int], *origin: Tensor) -> Tensor:
        return _Dispatch.apply(meter, layer, rows, *weights)

    def route(tensor: Tensor) -> Tensor:  # however the router chose
        return tensor if tensor.is_floating_point() else even_choices(tensor, layer.count)

    a, k = trees.map_tensors(route, (a, k))
    return layer.call(module, send, a, k, exact=exact)


class _Dispatch(torch.autograd.Function):
    """Each clone is a buffer that receives."""

    @staticmethod
    def forward(
        ctx: Any, meter: Meter, layer: expert.Experts, rows: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.call = meter, layer, weights
        for _ in range(2):
            meter.send("experts", rows.nbytes)
        received = rows.clone()
        return layer.run([weight[:1] for weight in weights], received, [[len(rows)]]).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (meter, layer, weights), (rows,) = ctx.call, ctx.saved_tensors
        for _ in range(3):
            meter.send("experts", rows.nbytes)
        rows, gradient = rows.detach().clone().requires_grad_(), gradient.clone()
        own = [weight.detach()[:1].requires_grad_(weight.requires_grad) for weight in weights]
        with torch.enable_grad():
            output = layer.run(own, rows, [[len(rows)]])
        wanted = [tensor for tensor in (rows, *own) if tensor.requires_grad]
        found = torch.autograd.grad(output, wanted, gradient)[0]
        return None, None, found.clone(), *[None] * len(weights)
