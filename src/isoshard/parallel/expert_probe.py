"""Checking that owners, who each run a few experts, compute what the whole module does.

The weights and tokens are random and seeded, so all ranks reach one verdict, with or without
tokens of their own. A real batch would prove less: it may reach no capacity and miss some experts.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, get_args

import torch
from torch import Tensor

from isoshard.parallel import combining

_NUDGE = 2**-8  # of an input, which is enough to change its rounding to bf16
_LEAST_NOISE, _MARGIN = 2e-4, 4
_GAINS = 2**5, 2**24  # of routing weights and gradients; the first is within fp16's range
_WINDOW = 128  # elements between experts that share memory; kernels need aligned rows
_NOT_A_SUM = "it is not the sum of its experts' outputs times top_k_weights"


class Probed(Protocol):
    fused: bool
    count: int
    has_vacancies: bool
    shapes: dict[str, torch.Size]

    def with_weights(self, weights: list[Tensor], *inputs: Tensor) -> Tensor: ...
    def run(self, weights: list[Tensor], rows: Tensor, counts: list[list[int]]) -> Tensor: ...


class ProbeResult(NamedTuple):
    signature: float  # of the module's output, to compare between ranks
    order: combining.Order | None = None  # in which owners give its very bits
    problem: str | None = None


def probe(layer: Probed, rows: Tensor, tokens: int) -> ProbeResult:
    """Try the layer on inputs like `rows`, of which an expert gets `tokens` at once.

    fp32 shows small differences, and experts that share memory take little. A module that can't
    run so is given the real dtype, and a whole layer of weights.
    """
    try:
        with torch.autocast(rows.device.type, enabled=False):
            return _Probe(layer, rows, torch.float32, overlapping=True).run(tokens)
    except Exception:  # the second try runs once the traceback has let go of the tensors
        pass
    return _Probe(layer, rows, rows.dtype, overlapping=False).run(tokens)


class _Probe:
    def __init__(
        self, layer: Probed, rows: Tensor, dtype: torch.dtype, *, overlapping: bool
    ) -> None:
        self.layer, self.width, self.device = layer, rows.shape[1], rows.device
        generator = torch.Generator(rows.device).manual_seed(0)
        self.randn = functools.partial(
            torch.randn, generator=generator, dtype=dtype, device=rows.device
        )
        self.least_noise = max(_LEAST_NOISE, torch.finfo(dtype).eps / 2)
        self.weights = []
        for shape in layer.shapes.values():
            if overlapping and layer.fused:
                memory = self.randn(shape[1:].numel() + shape[0] * _WINDOW) / shape[-1] ** 0.5
                windows = memory.unfold(0, shape[1:].numel(), _WINDOW)[: shape[0]]
                self.weights.append(windows.view(shape))
            else:
                self.weights.append(self.randn(shape).div_(shape[-1] ** 0.5))

    def run(self, tokens: int) -> ProbeResult:
        layer, count = self.layer, self.layer.count
        whole = functools.partial(layer.with_weights, self.weights)
        if not layer.fused:  # its owner makes the very calls that the sources would
            return ProbeResult(self._signature(whole(self.randn(8, self.width))), "slots")

        # Each expert gets tokens. Then the first token is repeated, which fills any capacity.
        index, inputs = self._batch(count, top_k=2)
        signature = self._signature(whole(inputs[0], index, inputs[1]))
        if layer.has_vacancies:  # otherwise the module may index out of bounds
            index[-1, -1] = count
        picks = torch.arange(-tokens, len(index), device=self.device).clamp(min=0)
        owners = functools.partial(combining.by_token, self._send(self.weights), count)
        expected, tolerances = self._calibrate(whole, index, inputs)
        for call, problem in [
            (whole, "a token's result depends on the other tokens, as under a capacity limit"),
            (owners, _NOT_A_SUM),
        ]:
            actual = _outcome(call, index[picks], [each[picks] for each in inputs])
            if _differ(actual, [each[picks] for each in expected], tolerances):
                return ProbeResult(signature, problem=problem)
        return self._on_three_experts(signature)

    def _on_three_experts(self, signature: float) -> ProbeResult:
        """Compare the weights' gradients too, and look for the module's order of additions."""
        weights = [weight[:3].clone().requires_grad_() for weight in self.weights]
        count, whole = len(weights[0]), functools.partial(self.layer.with_weights, weights)
        index, inputs = self._batch(count, top_k=3)
        owners = functools.partial(combining.by_token, self._send(weights), count)
        for gain in _GAINS:  # a clamp of the sum, or of its gradient, shows only on large values
            large = [inputs[0], inputs[1] * gain, inputs[2] * gain]
            if whole(large[0], index, large[1]).isfinite().all() and _differ(
                _outcome(owners, index, large), *self._calibrate(whole, index, large)
            ):
                return ProbeResult(signature, problem=f"{_NOT_A_SUM} when that is large")
        expected, tolerances = self._calibrate(whole, index, inputs, weights)
        for order in get_args(combining.Order):
            owners = functools.partial(combining.by_expert, self._send(weights), count, order=order)
            actual = _outcome(owners, index, inputs, weights)
            if all(map(torch.equal, actual, expected)):
                return ProbeResult(signature, order)
        if _differ(actual, expected, tolerances):
            return ProbeResult(
                signature, problem="its gradients depend on which experts run together"
            )
        return ProbeResult(signature)

    def _batch(self, experts: int, top_k: int) -> tuple[Tensor, list[Tensor]]:
        """top_k_index; and the tokens, their top_k_weights and the output's gradient."""
        tokens = torch.arange(max(experts, 6), device=self.device)
        index = (tokens[:, None] + tokens[: min(top_k, experts)]) % experts
        hidden, routing = self.randn(len(index), self.width), self.randn(index.shape).sigmoid() ** 3
        output = self.layer.with_weights(self.weights, hidden, index, routing)
        return index, [hidden, routing, self.randn(output.shape)]

    def _send(self, weights: list[Tensor]) -> combining.Send:
        """Two owners: of the first expert, and of the rest. So each of those changes its number."""

        def send(rows: Tensor, counts: list[int], *origin: Tensor) -> Tensor:
            first = self.layer.run([w[:1] for w in weights], rows[: counts[0]], [counts[:1]])
            if len(counts) == 1:
                return first
            rest = self.layer.run([w[1:] for w in weights], rows[counts[0] :], [counts[1:]])
            return torch.cat([first, rest])

        return send

    def _calibrate(
        self,
        call: Callable[..., Tensor],
        index: Tensor,
        inputs: list[Tensor],
        weights: Sequence[Tensor] = (),
    ) -> tuple[list[Tensor], list[float]]:
        """The outcome, and for each of its tensors how far rounding may take another.

        The module may round more coarsely than its inputs do. A second difference shows how much.
        """
        expected, tolerances = _outcome(call, index, inputs, weights), []
        nudges = [each * _NUDGE * self.randn(each.shape) for each in inputs]
        above = _outcome(call, index, list(map(torch.add, inputs, nudges)), weights)
        below = _outcome(call, index, list(map(torch.sub, inputs, nudges)), weights)
        for high, middle, low in zip(above, expected, below, strict=True):
            noise = _size((high - middle) - (middle - low))
            tolerances.append(_MARGIN * max(noise, self.least_noise * _size(middle)))
        return expected, tolerances

    def _signature(self, output: Tensor) -> float:
        """A number that changes with the output's direction or length."""
        output = output.detach().float().nan_to_num(0, 0, 0)
        length = output.norm().item() or 1.0
        return (output * self.randn(output.shape)).sum().item() / length + math.log(length)


def _outcome(
    call: Callable[..., Tensor], index: Tensor, inputs: list[Tensor], weights: Sequence[Tensor] = ()
) -> list[Tensor]:
    """The output and, if gradients are enabled, those of the inputs and of `weights`."""
    hidden, routing = (each.detach().requires_grad_() for each in inputs[:2])
    results = [output := call(hidden, index, routing)]
    if torch.is_grad_enabled():
        leaves = hidden, routing, *weights
        results += torch.autograd.grad(output, leaves, inputs[2], materialize_grads=True)
    return [each.detach().nan_to_num(0, 0, 0) for each in results]


def _differ(actual: list[Tensor], expected: list[Tensor], tolerances: list[float]) -> bool:
    return any(_size(a - b) > most for a, b, most in zip(actual, expected, tolerances, strict=True))


def _size(tensor: Tensor) -> float:
    """The norm of the largest row."""
    return tensor.reshape(len(tensor), -1).float().norm(dim=1).max().item()
