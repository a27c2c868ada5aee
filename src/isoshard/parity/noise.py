"""Perturbations as large as rounding, to learn how far rounding can move each tensor."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isoshard.runtime import internals, trees

# Sums run in fp32 or wider, and adding in another order changes several of their last digits.
_SUM_ROUNDINGS = 8
_TF32_EPS = 2.0**-10
_SAMPLE = 1024


def roughness(dtype: torch.dtype) -> float:
    """The relative error that one operation may leave in a value of this dtype."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return max(torch.finfo(dtype).eps / 2, sum_roughness(dtype))


def sum_roughness(dtype: torch.dtype) -> float:
    """The error of a sum, relative to its terms."""
    wide = dtype in (torch.float64, torch.complex128)
    return _SUM_ROUNDINGS * torch.finfo(torch.float64 if wide else torch.float32).eps


def is_layer(module: nn.Module) -> bool:
    """Whether the module has weights of its own, and so computes rather than passes on."""
    return bool(internals.parameter_table(module))


class Shaker:
    """Trials 2k and 2k + 1 perturb in opposite directions.

    If rounding can push a value over a kink, such as ReLU's, one of the two then does.
    """

    def __init__(self, trial: int) -> None:
        self._generator = torch.Generator().manual_seed(trial // 2)  # The script's stays as it is.
        self._sign = -1 if trial % 2 else 1

    def outputs(self, module: nn.Module, output: Any) -> Any:
        """Perturb what a layer returns, and with it the gradient that comes back."""
        return trees.map_tensors(self._output, output) if is_layer(module) else output

    def values(self, tensor: Tensor) -> Tensor:
        amount = roughness(tensor.dtype)
        if tensor.dtype is torch.float32 and _uses_tf32(tensor.device):
            amount = _TF32_EPS
        return torch.addcmul(tensor, tensor, self._uniform(tensor) * amount)

    def _output(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            return DTensor.from_local(
                self._output(tensor.to_local()),
                tensor.device_mesh,
                tensor.placements,
                shape=tensor.shape,
                stride=tensor.stride(),
            )
        dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
        if not (dense and tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()):
            return tensor
        # A sum that nearly cancels keeps its terms' error. Exact zeros are left as they are.
        plain = tensor.detach()
        typical = plain.flatten()[:_SAMPLE].abs().nan_to_num(0, 0, 0).median()
        offsets = self._uniform(plain) * (typical * sum_roughness(plain.dtype)) * (plain != 0)
        return self.values(tensor) + offsets

    def _uniform(self, like: Tensor) -> Tensor:
        draws = torch.rand(like.shape, generator=self._generator, device="cpu")
        return torch.empty_like(like).copy_(draws.mul_(2).sub_(1).mul_(self._sign))


def _uses_tf32(device: torch.device) -> bool:
    return device.type != "cpu" and torch.get_float32_matmul_precision() != "highest"
