"""Modules in which each rank has all the tokens, and between some layers its own features."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.parallel import collectives, functional, oracle
from isoshard.parallel.borders import LAYER, Border, replace
from isoshard.parallel.oracle import Oracle
from isoshard.parallel.randomness import CommonRng, ForkedRng
from isoshard.parallel.strips import Strips
from isoshard.parallel.tokens import TOKENS, Tokens, recomputing
from isoshard.runtime import internals, trees
from isoshard.runtime.wrapping import Call, handlers, wrap
from isoshard.tensor import slices

_REMEDY = (
    "Between a colwise and a rowwise layer each rank has only some features, so code there must "
    "treat each feature or head alone, and reshape with (-1, head_dim). Or give those layers the "
    "styles 'colwise_gather_output' and 'rowwise_split_input'."
)


def hidden_states(name: str, tree: Any) -> Tensor:
    """The first floating-point tensor among a module's arguments or results."""
    for tensor in trees.tensors(tree):
        if tensor.is_floating_point() and tensor.ndim >= 2:
            return tensor
    raise ValueError(
        f"Can't split the sequence at `{name}`: it must take and return a tensor of shape "
        "(..., tokens, features), before any other floating-point tensor."
    )


def own_input(module: nn.Module, whole: Tensor, own: Tensor) -> Tensor:
    """The oracle's selector for features. Only a cut layer knows which of them a rank has."""
    layer = vars(module).get(LAYER)
    if layer is None or layer.style not in ("colwise", "rowwise") or whole.shape == own.shape:
        return whole
    return layer.own_features(whole) if whole.shape[-1] == sum(map(sum, layer.sections)) else whole


def is_region(module: nn.Module) -> bool:
    return any(isinstance(getattr(each, "__self__", None), Region) for each in handlers(module))


class Region:
    """A module that needs all tokens: an attention, or one with column and row layers.

    If `tokens` are split around it, its block is the border, and it gathers the tokens and
    keeps its own share of the result. Otherwise it is its own border.
    """

    def __init__(
        self, name: str, border: Border, tokens: Tokens | None, strips: Strips | None = None
    ) -> None:
        self.name, self.tokens, self.strips = name or "the model", tokens, strips
        self.border, self._group = border, border.group
        self.oracle = Oracle(name, "tensor", border.group, _REMEDY, border.doubts)
        self.split: dict[int, int] = {}  # which of its results hold only this rank's features
        self._label = f"`{name}`" if name else "the model"
        self._run: _RegionCall | None = None
        self._fork: ForkedRng | None = None
        # The (training, grad enabled) modes in which it returned its row layer's output unchanged.
        self._direct: set[tuple[bool, bool]] = set()
        self._has_adapter = False  # on a row layer, whose output it changes only while it is on

    def attach(self, module: nn.Module) -> None:
        bases = [vars(m.base_layer) for m in module.modules() if hasattr(m, "base_layer")]
        self._has_adapter = any(LAYER in each and each[LAYER].style == "rowwise" for each in bases)
        if self.tokens is None:
            self.border.sum_parameter_gradients(module)
        wrap(module, self._gathering if self.tokens else self._whole)

    def fan_out(self, layer: str) -> None:
        """A column layer runs: from here on, ranks hold different features."""
        self._refuse_with_strips(layer)
        self.note_column(layer)
        if not (self._fork and self._fork.running):
            self._fork = ForkedRng(self._group)

    def fan_in(self, layer: str, addend: Tensor) -> Tensor:
        """Add up a row layer's output."""
        self._refuse_with_strips(layer)
        self._check_running(layer)
        self._end_fork()
        run = self._run
        if run is not None and run.lengths is not None:
            total = functional.reduce_scatter(addend, self._group, TOKENS, run.lengths)
        else:
            total = functional.all_reduce(addend, self._group, partial=True)
        return self.note_row(layer, total)

    def note_column(self, layer: str) -> None:
        self._check_running(layer)
        if self._run is not None:
            self._run.unreduced = layer

    def note_row(self, layer: str, total: Tensor) -> Tensor:
        """`total` is a row layer's output, from a collective whose backward is an all-reduce."""
        self._check_running(layer)
        if (run := self._run) is not None:
            run.unreduced, run.rows, run.last = None, run.rows + 1, (total, _history(total))
        return total

    def copies(self, input: Tensor) -> tuple[Tensor, ...]:
        """A column layer's input for each strip. Layers share those of the region's own inputs.

        These bypass the border, so that a typical region still has one collective in backward.
        """
        assert self.strips is not None
        run = self._run
        entered = run.entered.get(id(input)) if run and torch.is_grad_enabled() else None
        if entered is None or entered.history != _history(input):
            return self.strips.copies(input, partial=True)
        if not entered.copies:
            entered.copies = self.strips.copies(entered.outside, partial=False)
            self.border.audit.mark(entered.copies[0], "enter", self._label)
        return entered.copies

    def _whole(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if oracle.state.unconverted == "tensor":
            return call(*args, **kwargs)
        if not self.oracle.is_due(mode := (module.training, torch.is_grad_enabled())):
            return self._converted(call, args, kwargs)

        def unconverted(*args: Any, **kwargs: Any) -> Any:
            self._adopt_first_input(args, kwargs)
            return call(*args, **kwargs)

        def converted(*args: Any, **kwargs: Any) -> Any:
            return self._converted(call, args, kwargs)

        verdict = self.oracle.check(module, (args, kwargs), unconverted, converted, own_input)
        self.split = self.split if verdict.failure else verdict.split
        output = self._converted(call, args, kwargs)
        self.oracle.conclude(mode, verdict, (args, kwargs), output)
        return output

    def _adopt_first_input(self, *inputs: Any) -> None:
        """Ranks' inputs differ if code outside has used a split tensor. That must show too."""
        first = next((t for t in trees.tensors(inputs) if t.is_floating_point()), None)
        if first is not None and first.numel() and self._group.size > 1:
            values = first.contiguous()
            collectives.transport(self._group, values.device).broadcast(values.view(-1))
            first.copy_(values)

    def _converted(self, call: Call, args: Any, kwargs: Any) -> Any:
        border, run = self.border, _RegionCall()

        def enter(outside: Tensor) -> Tensor:
            inside = border.enter(outside, self._label)
            if self.strips is not None and inside is not outside:
                run.entered[id(inside)] = _Entered(outside, inside, _history(inside))
            return inside

        def inner(*args: Any, **kwargs: Any) -> Any:
            output = self._call(run, call, args, kwargs)
            results = [t for t in trees.tensors(output) if t.requires_grad]
            if len(results) == 1 and run.ends_with(results[0]):
                # The gradient arrives complete, so there is no need to count it once and sum it.
                functional.skip_backward(results[0])
                border.audit.mark(results[0], "leave", self._label)
                return output
            return border.release(self._label, output, self.split)

        return border.call(self._label, inner, args, kwargs, enter)

    def _gathering(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if oracle.state.unconverted == "tensor":
            with (
                internals.without_latest_mode()
            ):  # its block's code is being observed, and not its own
                return call(*args, **kwargs)
        group, mode = self._group, (module.training, torch.is_grad_enabled())
        part = hidden_states(self.name, (args, kwargs))
        assert self.tokens is not None
        counts = self.tokens.of_module(self.name, part)
        lengths, any_empty = counts.lengths, counts.any_empty
        whole = functional.all_gather(part, group, TOKENS, lengths, partial=True)
        run = _RegionCall(lengths if mode in self._direct and not oracle.state.checking else None)
        with CommonRng(group, ask=counts.asked):
            inputs = replace((args, kwargs), lambda t: whole if t is part else t)
            try:
                output = self._call(run, call, *inputs)
            except RuntimeError as error:
                if any(t is not whole and t.shape == part.shape for t in trees.tensors(inputs)):
                    error.add_note(
                        f"`{self.name}` runs on all tokens, but only its first input is gathered. "
                        "Use any other, such as a residual, in the block's own code, or leave "
                        "sequence_parallel off."
                    )
                raise
        result = hidden_states(self.name, output)
        direct = run.rows == 1 and run.ends_with(result) and self.strips is None
        direct = direct and result.ndim == part.ndim and not self._has_adapter
        if run.lengths is not None and run.rows:
            if direct:
                own = functional.force_recompute(result) if any_empty else result
                return replace(output, lambda t: own if t is result else t)
            self._direct.clear()
            raise RuntimeError(
                f"`{self.name}` used to return its row layer's output as it is, and now changes "
                "it. Run this forward pass again, or leave sequence_parallel off."
            )
        is_flat = result.ndim == 2 and len(result) == whole.shape[:-1].numel()
        shaped = result.unflatten(0, whole.shape[:-1]) if is_flat else result
        if shaped.shape[TOKENS] != sum(lengths):
            raise ValueError(
                f"Can't split the sequence around `{self.name}`: it turned {sum(lengths)} tokens "
                f"into the shape {list(result.shape)}, where they must be dimension {TOKENS}."
            )
        is_alone = len(list(trees.tensors(output))) == 1
        if direct and is_alone and not (result.is_inference() or oracle.state.checking):
            self._direct.add(mode)  # next time a reduce-scatter will do
        own = collectives.own_part(shaped, group, TOKENS, lengths)
        own = own.clone(memory_format=torch.contiguous_format)
        own = own.flatten(0, TOKENS) if is_flat else own
        own = functional.force_recompute(own) if any_empty else own
        return replace(output, lambda t: own if t is result else t)

    def _call(self, run: "_RegionCall", call: Call, args: Any, kwargs: Any) -> Any:
        outer, self._run, start = self._run, run, internals.next_node_number()
        try:
            with slices.scope(self):
                output = call(*args, **kwargs)
        finally:
            self._run = outer
            self._end_fork()
        if not (oracle.state.checking or recomputing()):
            self.oracle.note_path(internals.next_node_number() - start)
        if run.unreduced is not None:
            raise ValueError(
                f"`{run.unreduced}` is colwise, but no rowwise layer ran after it in "
                f"`{self.name}`, so its output stayed split. Make it 'colwise_gather_output'."
            )
        return output

    def _end_fork(self) -> None:
        if self._fork is not None:
            self._fork.end()
        self._fork = None

    def _refuse_with_strips(self, layer: str) -> None:
        if self.strips is not None:
            raise RuntimeError(
                f"The code of `{self.name}` multiplies by the weight of `{layer}` itself, which "
                "can't be done slice by slice. Call the layer, or leave slices=None."
            )

    def _check_running(self, layer: str) -> None:
        if self._run is None and not recomputing():
            raise RuntimeError(
                f"`{layer}` holds a slice, and works only within a call of `{self.name}`. Call "
                "that, or give the layer the style 'colwise_gather_output' or "
                "'rowwise_split_input'."
            )


@dataclass
class _Entered:
    """An input of a region, on both sides of the border."""

    outside: Tensor
    inside: Tensor
    history: object
    copies: tuple[Tensor, ...] = ()


@dataclass
class _RegionCall:
    """One call of a region."""

    lengths: list[int] | None = None  # set if the row layer may reduce-scatter
    unreduced: str | None = None  # a column layer that no row layer has followed yet
    rows: int = 0  # how many row layers have run
    last: tuple[Tensor, object] | None = None  # the last one's output, and its `_history`
    entered: dict[int, _Entered] = field(default_factory=dict)  # by the id of `inside`

    def ends_with(self, tensor: Tensor) -> bool:
        return self.last is not None and self.last[0] is tensor and self.last[1] == _history(tensor)


def _history(tensor: Tensor) -> object:
    """Changes when the tensor is edited in place."""
    return None if tensor.is_inference() else (tensor.grad_fn, internals.version(tensor))
