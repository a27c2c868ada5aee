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
    layer = expert.Experts(module)

    def send(rows: Tensor, counts: list[int], hidden: Tensor, tokens: Tensor) -> Tensor:
        """See Note [Owners' graphs]."""
        own = [w.detach()[:1].requires_grad_(w.requires_grad) for w in module.parameters()]
        received = _Exchange.apply(meter, rows, hidden.detach().clone())
        return _Exchange.apply(meter, layer.run(own, received, [[len(rows)]], exact=exact), None)

    def route(tensor: Tensor) -> Tensor:  # however the router chose
        return tensor if tensor.is_floating_point() else even_choices(tensor, layer.count)

    a, k = trees.map_tensors(route, (a, k))
    return layer.call(module, send, a, k, exact=exact)


class _Exchange(torch.autograd.Function):
    """An all-to-all in each direction. A source saves its tokens, in case an owner needs them."""

    @staticmethod
    def forward(ctx: Any, meter: Meter, rows: Tensor, saved: Tensor | None) -> Tensor:
        ctx.meter = meter
        ctx.save_for_backward(saved)
        meter.send("experts", rows.nbytes)
        return rows.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.meter.send("experts", gradient.nbytes)
        return None, gradient.clone(), None
