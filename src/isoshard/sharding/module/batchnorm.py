"""`nn.SyncBatchNorm` on CPU ranks. torch's own forward refuses CPU tensors."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isoshard.runtime.compiling import never_compiled


def forward(
    module: nn.SyncBatchNorm, original: Callable[[Tensor], Tensor], input: Tensor
) -> Tensor:
    group = module.process_group
    if not module.training or not input.is_cpu or dist.get_world_size(group) == 1:
        return original(input)
    dims = [0, *range(2, input.ndim)]
    shape = [1, -1, *[1] * (input.ndim - 2)]
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    count = values.new_full((1,), input.numel() // input.shape[1])
    total = _Sum.apply(torch.cat([values.sum(dims), count]), group)
    count, mean = total[-1].detach(), total[:-1] / total[-1].detach()
    centred = values - mean.view(shape)  # a second pass, since E[x²] - E[x]² cancels badly
    variance = _Sum.apply(centred.square().sum(dims), group) / count
    if module.running_mean is not None and module.running_var is not None:
        assert module.num_batches_tracked is not None
        module.num_batches_tracked.add_(1)
        weight = module.momentum
        weight = 1 / int(module.num_batches_tracked) if weight is None else weight
        with torch.no_grad():
            module.running_mean.lerp_(mean.to(module.running_mean.dtype), weight)
            unbiased = variance * count / (count - 1)
            module.running_var.lerp_(unbiased.to(module.running_var.dtype), weight)
    output = centred * (variance + module.eps).rsqrt().view(shape)
    if module.weight is not None:
        output = output * module.weight.view(shape)
    if module.bias is not None:
        output = output + module.bias.view(shape)
    return output.to(input.dtype)


class _Sum(torch.autograd.Function):
    """Forward: all-reduce. Backward: all-reduce, since each rank's loss uses the sum."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.group), None
