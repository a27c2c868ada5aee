"""What went into the forward passes of a step: which data, random numbers and precision."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d

from isoshard.parity import noise
from isoshard.runtime import marks, trees
from isoshard.runtime.device import accelerator_in_use

_MODULUS = 2**64


@dataclass
class Passes:
    """Adding these gives the same digest however a batch is ordered or cut, along any dimension."""

    count: int = 0
    values: int = 0
    digest: int = 0  # the sum of the values' hashes
    draws: list[str] = field(default_factory=list)  # generator state and data, where it was used
    batch_norm: bool = False
    roughness: float = 0.0  # of the coarsest dtype that a layer returned

    def __add__(self, other: "Passes") -> "Passes":
        return Passes(
            self.count + other.count,
            self.values + other.values,
            (self.digest + other.digest) % _MODULUS,
            sorted({*self.draws, *other.draws}),
            self.batch_norm or other.batch_norm,
            max(self.roughness, other.roughness),
        )

    def same_data(self, other: "Passes") -> bool:
        """Also true if one saw everything several times, as tensor-parallel ranks do."""
        return (self.digest * other.values - other.digest * self.values) % _MODULUS == 0


class Inputs:
    """Forward hooks. The first module that a step calls with autograd on stands for the model."""

    def __init__(self) -> None:
        self._passes = Passes()
        self._model: nn.Module | None = None
        self._state = b""

    def take(self) -> Passes:
        passes, self._passes, self._model = self._passes, Passes(), None
        return passes

    def before(self, module: nn.Module) -> None:
        self._model = module if self._model is None else self._model
        if module is self._model:
            self._state = _generator_state()

    def after(self, module: nn.Module, inputs: Any, output: Any) -> None:
        passes = self._passes
        if isinstance(module, BatchNorm1d | BatchNorm2d | BatchNorm3d) and module.training:
            passes.batch_norm = True
        if noise.is_layer(module):
            dtypes = (tensor.dtype for tensor in trees.tensors(output))
            passes.roughness = max([passes.roughness, *map(noise.roughness, dtypes)])
        if module is not self._model:
            return
        # Only the first tensor: masks and positions depend on how the batch is cut.
        first = next((each for each in trees.tensors(inputs) if _is_data(each)), None)
        values, digest = (0, 0) if first is None else _digest(marks.local(first))
        drawn = hashlib.sha256(self._state + str(digest).encode()).hexdigest()[:16]
        self._passes += Passes(1, values, digest, [drawn] * (_generator_state() != self._state))


def _is_data(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return dense and tensor.ndim > 0 and not tensor.is_complex()


def _digest(data: Tensor) -> tuple[int, int]:
    data = data.detach().cpu()
    if data.is_floating_point():  # Either side may have cast its inputs.
        data = data.to(torch.bfloat16).view(torch.int16)
    hashes = data.long().flatten().numpy().astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(31)
    return hashes.size, int(hashes.sum())


def _generator_state() -> bytes:
    states = [torch.get_rng_state()]
    if accelerator := accelerator_in_use():
        states.append(accelerator.get_rng_state())
    return b"".join(state.numpy().tobytes() for state in states)
