"""One of the oracle's two runs of a module. See Note [Oracle]."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.parallel import anatomy, audit, randomness
from isoshard.parallel.borders import LAYER
from isoshard.parallel.isolation import COPY, isolated
from isoshard.parallel.snapshot import Snapshot
from isoshard.runtime import internals, trees
from isoshard.runtime.wrapping import Call, wrap

Site = tuple[nn.Module, str]  # a module, and what of it is compared, such as "input"
STATE = "state"
_GRADIENT_OFFSET = 2**-10  # the upstream gradient is about one


class _Checking(threading.local):
    def __init__(self) -> None:
        self.checking: str | None = None  # the axis whose check is running
        self.unconverted: str | None = None  # the axis whose handlers must do as one process does


state = _Checking()


class Trial:
    """A call in which nothing is zero or random, and after which all is restored.

    Args:
        scale: Multiplies the first submodule's result, which gives another sample of roundings.
        is_random: Whether code other than a dropout layer draws, and must be given constants.
    """

    def __init__(self, axis: str, scale: float, *, is_random: bool) -> None:
        self._axis, self._scale, self._is_random = axis, scale, is_random
        self.running: list[nn.Module] = []  # after an error, the last one has raised it
        self.drew = False
        self.shapes: list[torch.Size] = []  # of the result's tensors, and then the inputs'
        self._columns: dict[nn.Module, Tensor] = {}  # the outputs that no row layer has followed

    def run(
        self,
        module: nn.Module,
        call: Call,
        inputs: Any,
        see: Callable[[Site, list[Tensor]], None],
        *,
        unconverted: bool,
    ) -> None:
        """Shows `see` the tensors at each site, as they come. It may write to them."""
        differentiating = torch.is_grad_enabled() and self._axis == "tensor"
        self.running, start = [module], randomness.position()
        with contextlib.ExitStack() as stack:
            (args, kwargs), snapshot = stack.enter_context(isolated(module, inputs))
            self._see = see
            stack.callback(delattr, self, "_see")  # or a cycle would keep the model alive
            state.checking, state.unconverted = self._axis, self._axis if unconverted else None
            stack.callback(state.__init__)  # type: ignore[misc]
            for part in module.modules():
                self._prepare(part)
                if part is not module:
                    wrap(part, self._observe)
            if self._is_random:
                stack.enter_context(_ConstantDraws())
            if differentiating:
                stack.enter_context(torch.enable_grad())
                stack.enter_context(audit.suspended())
                # In place of those of a checkpoint, which counts what is saved.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*[Tensor.detach] * 2))
            output = call(*args, **kwargs)
            self._see((module, "output"), _activations(output))
            self._show_statistics(module, snapshot)
            self.shapes = [tensor.shape for tensor in trees.tensors((output, (args, kwargs)))]
            self.drew = randomness.position() != start

    def _prepare(self, part: nn.Module) -> None:
        if state.unconverted == "tensor":
            anatomy.restore_heads(part)
        if type(part).__module__ == nn.Dropout.__module__:
            part.training = False
        for param in internals.parameter_table(part).values():
            if isinstance(param, nn.Parameter) and COPY in vars(param):
                param.copy_(nonzero(param.detach()))

    def _observe(self, part: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        layer = vars(part).get(LAYER)
        self._see((part, "input"), inputs := _activations((args, kwargs)))
        is_cut = layer and layer.region and inputs and torch.is_grad_enabled()
        style = layer.style if layer and is_cut else None
        if style == "rowwise":
            self._show_gradients(inputs[0])
        self.running.append(part)
        with torch.no_grad() if style else contextlib.nullcontext():
            output = call(*args, **kwargs)
        self.running.pop()
        results = _activations(output)
        if self._scale != 1 and results and results[0].is_floating_point():
            scale, self._scale = self._scale, 1
            output = trees.map_tensors(lambda t: t * scale if t is results[0] else t, output)
        self._see((part, "output"), _activations(output))
        if style is None:
            return output
        # The graph starts afresh at each cut layer, so backward runs only the model's own code.
        leaf = values_of(output).requires_grad_()
        if style == "colwise":
            self._columns[part] = leaf
        return leaf.clone()

    def _show_gradients(self, split: Tensor) -> None:
        """Code that mixes features may do so in backward alone, as a straight-through step does."""
        columns, self._columns = self._columns, {}
        if not columns or not split.requires_grad:
            return
        # An elementwise function gives each rank its slice of the same upstream gradient.
        upstream = (values_of(split) * 3 + 1).cos()
        with contextlib.suppress(RuntimeError):  # a reentrant checkpoint allows no `grad`
            leaves = list(columns.values())
            gradients = torch.autograd.grad(
                split, leaves, upstream, retain_graph=True, materialize_grads=True
            )
            for column, gradient in zip(columns, gradients, strict=True):
                # A lone query's gradient is zero but for rounding. The offset sets a scale for it.
                self._see((column, "output's gradient"), [gradient + _GRADIENT_OFFSET])

    def _show_statistics(self, module: nn.Module, snapshot: Snapshot) -> None:
        """Numbers and vectors that the call has left in attributes and buffers."""
        for (path, key), value in snapshot.edits().items():
            is_statistic = type(value) is Tensor and value.ndim <= 1 and not value.requires_grad
            if is_statistic and path[0] is not None:
                site = module.get_submodule(path[0]), f"{STATE} {path[1:]} {key}"
                self._see(site, [value.detach().float().flatten().sort().values])


def nonzero(tensor: Tensor) -> Tensor:
    """Zeros would hide what is done to them, so they give way to other numbers, always the same."""
    if not tensor.is_floating_point() or tensor.is_meta or tensor.any():
        return tensor
    numbers = torch.arange(tensor.numel(), device=tensor.device).remainder(1021).cos() / 4
    return numbers.view(tensor.shape).to(tensor.dtype)


def values_of(tensor: Tensor) -> Tensor:
    """A plain alias, through which a write leaves the tensor's version as it is."""
    with internals.without_overrides():
        return tensor.data if tensor.layout is torch.strided else tensor.detach().to_dense()


def _activations(tree: Any) -> list[Tensor]:
    """Without weights, masks of our own and the like, which have other classes."""
    return [t for t in trees.tensors(tree) if type(t) is Tensor or hasattr(type(t), "is_plain")]


class _ConstantDraws(internals.DispatchMode):
    """Ranks draw other numbers than one process does, so here every draw gives one constant."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs or {})
        given = dict(zip(names := internals.argument_names(op), args, strict=False)) | (
            kwargs or {}
        )
        rate = "p" if op is torch.ops.aten.native_dropout.default else "dropout_p"
        if rate in names:  # a fused kernel, whose result is not the draw itself
            return op(**given | {rate: 0.0})
        return trees.map_tensors(lambda drawn: drawn.fill_(0.5), op(*args, **kwargs or {}))
