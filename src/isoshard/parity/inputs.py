"""What went into the forward passes of a step: which data, random numbers and precision."""

import math
import pickle
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d

from isoshard.parity import noise
from isoshard.parity.substitutes.calls import suspended
from isoshard.runtime import internals, marks, trees
from isoshard.runtime.seeding import generator_states

_MODULUS = 2**64
_COMPUTING = re.compile("[mM]mBackward|Convolution|Embedding|(Layer|Rms|Group)Norm|Attention")


@dataclass
class Forwards:
    """Adding these gives the same digest however a batch is ordered or cut, along any dimension."""

    count: int = 0
    values: int = 0
    digest: int = 0  # the sum of the values' hashes
    batches: frozenset[int] = frozenset()  # the digests of the distinct micro-batches
    batch_norm: bool = False
    roughness: float = 0.0  # of the coarsest dtype that a layer returned
    rows: int = 0  # of the model's input
    losses: int = 0  # a digest of what was differentiated
    work: int = 0  # a measure that is smaller where layers have fewer weights or outputs
    total_loss: float = 0.0
    noise: frozenset[str] = frozenset()  # generators at a loss, if they were used for it

    def __add__(self, other: "Forwards") -> "Forwards":
        return Forwards(
            self.count + other.count,
            self.values + other.values,
            (self.digest + other.digest) % _MODULUS,
            self.batches | other.batches,
            self.batch_norm or other.batch_norm,
            max(self.roughness, other.roughness),
            self.rows + other.rows,
            (self.losses + other.losses) % _MODULUS,
            self.work + other.work,
            self.total_loss + other.total_loss,
            self.noise | other.noise,
        )

    def same_data(self, other: "Forwards", *, same_samples: bool = False) -> bool:
        """Also true if one saw everything several times, as tensor-parallel ranks do.

        If they had the `same_samples`, they may have padded them to other lengths.
        """
        same_rows = same_samples and self.rows and other.rows % self.rows == 0
        if same_rows and self.values * other.rows > other.values * self.rows:
            return True
        return (self.digest * other.values - other.digest * self.values) % _MODULUS == 0


class Inputs:
    """Forward hooks. The first module that a step calls with autograd on stands for the model."""

    def __init__(self) -> None:
        self._passes = Forwards()
        self._model: nn.Module | None = None
        self._since: str | None = None  # the generators at the last batch, or else forward pass

    def loaded(self) -> None:
        """What a DataLoader draws is in its samples, which one process is given."""
        self._since = _generators()

    def take(self) -> Forwards:
        passes, self._passes, self._model = self._passes, Forwards(), None
        return passes

    def before(self, module: nn.Module) -> None:
        self._model = module if self._model is None else self._model
        if module is self._model:
            self._since = self._since or _generators()

    def after(self, module: nn.Module, inputs: Any, output: Any) -> None:
        passes = self._passes
        if isinstance(module, BatchNorm1d | BatchNorm2d | BatchNorm3d) and module.training:
            passes.batch_norm = True
        if noise.is_layer(module):
            dtypes = (tensor.dtype for tensor in trees.tensors(output))
            passes.roughness = max([passes.roughness, *map(noise.roughness, dtypes)])
            if internals.graph_task() == -1:  # not a checkpoint's recomputation
                passes.work += _size(internals.parameter_table(module)) * _size(output)
        if module is not self._model:
            return
        # Only the first tensor: masks and positions depend on how the batch is cut.
        first = next((each for each in trees.tensors(inputs) if _is_data(each)), None)
        if first is None:
            self._passes += Forwards(1)
        else:
            values, digest = _digest(marks.local(first))
            self._passes += Forwards(1, values, digest, frozenset([digest]), rows=len(first))

    def differentiating(self, outputs: Any) -> None:
        for loss in trees.tensors(outputs):
            if loss.numel() == 1:
                value = marks.local(loss).item()
                digest = xxhash.xxh32_intdigest(repr(value).encode())
                self._passes += Forwards(losses=digest, total_loss=float(value.real))
        # Noise may be drawn outside the model: for the targets, or between two modules.
        if self._since and (now := _generators()) != self._since:
            self._passes += Forwards(noise=frozenset([now]))
        self._since = None
        self._passes.work += _computed([tensor.grad_fn for tensor in trees.tensors(outputs)])


def _computed(roots: list[Node | None]) -> int:
    """The values that a graph's products and norms made. A layer may divide its work inside."""
    seen, total = set(), 0
    while roots:
        if (node := roots.pop()) is not None and node not in seen:
            seen.add(node)
            roots += (each for each, _ in node.next_functions)
            if _COMPUTING.search(node.name()):
                total += sum(map(math.prod, internals.output_shapes(node)[:1]))
    return total


def _size(tree: Any) -> int:
    with internals.without_overrides():
        return sum(marks.local(tensor).numel() for tensor in trees.tensors(tree))


def _is_data(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return dense and tensor.ndim > 0 and not tensor.is_complex()


def _digest(data: Tensor) -> tuple[int, int]:
    data = data.detach().cpu()
    if data.is_floating_point():  # Either side may have cast its inputs.
        with suspended():
            data = data.to(torch.bfloat16).view(torch.int16)
    hashes = data.long().flatten().numpy().astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(31)
    return hashes.size, int(hashes.sum())


def _generators() -> str:
    """A digest of the global generators of torch, NumPy and Python."""
    return xxhash.xxh3_128_hexdigest(pickle.dumps(generator_states()))
