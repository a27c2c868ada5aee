"""The parts of a model in which ranks do different work.

Note [Partial gradients]: inside a border, a tensor that all ranks hold has a *partial* gradient:
the true one is the sum over the ranks. That is so whatever the code does with the tensor, so
nobody has to know which parameters see only some heads or tokens. The border sums the gradients of
all that enters, parameters included, and counts those of its outputs once. Outside, gradients are
complete on every rank.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from isoshard.parallel import collectives, functional, leaks
from isoshard.parallel.collectives import wait
from isoshard.parallel.randomness import CommonRng, ForkedRng
from isoshard.parallel.strips import Strips
from isoshard.parallel.tokens import TOKENS, Tokens, may_draw_unevenly, recomputing
from isoshard.runtime import internals, marks, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.wrapping import Call, handlers, wrap
from isoshard.tensor import ShardedTensor, rows, slices
from isoshard.transport import Group

LAYER = "_isoshard_layer"  # in the attributes of a layer that tensor parallelism has cut
_ENTERED = "_isoshard_entered"  # on a parameter's alias: the borders that sum its gradient


def hidden_states(name: str, tree: Any) -> Tensor:
    """The first floating-point tensor among a module's arguments or results."""
    for tensor in trees.tensors(tree):
        if tensor.is_floating_point() and tensor.ndim >= 2:
            return tensor
    raise ValueError(
        f"Can't split the sequence at `{name}`: it must take and return a tensor of shape "
        "(..., tokens, features), before any other floating-point tensor."
    )


def replace(tree: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply `change` to each tensor once, however often it appears."""
    changed: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in changed:
            changed[id(tensor)] = change(tensor)
        return changed[id(tensor)]

    return trees.map_tensors(once, tree)


class Border:
    """See Note [Partial gradients]. With `mean`, the true gradient is the mean over the ranks.

    The context axis uses that, since `shard` averages over it.
    """

    def __init__(self, group: Group, *, mean: bool = False) -> None:
        self.group, self.mean = group, mean

    @property
    def weight(self) -> int:
        return self.group.size if self.mean else 1

    def enter(self, tensor: Tensor) -> Tensor:
        return functional.copy(functional.scale_gradient(tensor, 1 / self.weight), self.group)

    def leave(self, tensor: Tensor) -> Tensor:
        return tensor if self.mean else functional.count_once(tensor, self.group)

    def complete(self, call: Call) -> Call:
        """`call`, made to see the complete gradient, for weights that can have no alias."""
        if self.mean:  # `shard` takes the mean of its weights' gradients
            return call
        return lambda tensor, *args: self.enter(call(self.leave(tensor), *args))

    def sum_parameter_gradients(self, module: nn.Module) -> None:
        """During each call, replace parameters by aliases whose backward is an all-reduce.

        Submodules do it too, since one may be recomputed alone, or be a unit of `shard`.
        """
        for part in module.modules():
            if part is module or self._sites(part, frozen=True):
                wrap(part, self._with_aliases)

    @never_compiled
    def aliases_in(self, module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor, Tensor]]:
        """(table, key, parameter, alias) for each parameter whose gradient is to be summed."""
        sites = self._sites(module) if torch.is_grad_enabled() else {}
        pairs = zip(sites, self._aliases(list(sites)) if sites else (), strict=True)
        return [(*site, param, alias) for param, alias in pairs for site in sites[param]]

    def _with_aliases(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        # A part that is called from outside the border gets complete gradients.
        inside = self.mean or slices.running.where is not None or recomputing()
        sites = self.aliases_in(module) if inside else []
        try:
            for table, key, _, alias in sites:
                table[key] = alias
            return call(*args, **kwargs)
        finally:
            for table, key, param, _ in sites:
                table[key] = param

    @never_compiled
    def _aliases(self, params: list[Tensor]) -> list[Tensor]:
        aliases = list(_Summed.apply(self, *map(marks.local, params)))
        for index, param in enumerate(params):
            if isinstance(param, DTensor):
                aliases[index] = rows.wrap(aliases[index], rows.spec_of(param), ShardedTensor)
            vars(aliases[index])[_ENTERED] = (*vars(param).get(_ENTERED, ()), self)
            vars(aliases[index])[marks.MANAGED] = vars(param).get(marks.MANAGED)
        return aliases

    @never_compiled
    def _sites(
        self, module: nn.Module, *, frozen: bool = False
    ) -> dict[Tensor, list[tuple[dict[str, Any], str]]]:
        sites = defaultdict(list)
        for part in module.modules():
            if not self.mean and LAYER in vars(part):
                continue
            for key, param in (table := internals.parameter_table(part)).items():
                # One that is still sharded gets its alias when its own unit runs.
                if param is None or (isinstance(param, DTensor) and not marks.cut_of(param)):
                    continue
                attributes = vars(param)
                exempt = attributes.get(marks.MANAGED) if self.mean else marks.split_of(param)
                exempt = exempt or self in attributes.get(_ENTERED, ())
                if (frozen or param.requires_grad) and not exempt:
                    sites[param].append((table, key))
        return sites


def borders_around(module: nn.Module) -> list[Border]:
    """The borders that sum the gradients of the module's parameters."""
    owners = (getattr(handler, "__self__", None) for handler in handlers(module))
    return [owner for owner in owners if isinstance(owner, Border)]


class _Summed(torch.autograd.Function):
    """Identity; one all-reduce for all the parameters. Ranks may have used different ones.

    Which they used travels with the gradients. Only a rank that lacks one waits to read that.
    """

    @staticmethod
    def forward(ctx: Any, border: Border, *params: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.border, ctx.device = border, params[0].device
        ctx.kinds = [(param.shape, param.dtype) for param in params]
        return params

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        group, totals = ctx.border.group, {}
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for index, (gradient, (shape, dtype)) in enumerate(zip(gradients, ctx.kinds, strict=True)):
            if gradient is None:
                gradient = torch.zeros(shape, dtype=dtype, device=ctx.device)
            by_dtype[dtype][index] = gradient.to_dense()
        for dtype, own in by_dtype.items():
            used = [gradients[index] is not None for index in own]
            flags = torch.ones(len(own), dtype=dtype, device=ctx.device)
            flags = flags if all(used) else flags.new_tensor(used)
            flat = torch.cat([*(gradient.flatten() for gradient in own.values()), flags])
            flat = wait(collectives.all_reduce(flat, group))
            *pieces, flags = flat.split([*(each.numel() for each in own.values()), len(own)])
            if not (all(used) or group.simulated or internals.faking()):
                used = flags.bool().tolist()
            for index, piece in itertools.compress(zip(own, pieces, strict=True), used):
                totals[index] = piece.view_as(own[index]) / ctx.border.weight
        return None, *map(totals.get, range(len(gradients)))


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
        self._run: _Run | None = None
        self._fork: ForkedRng | None = None
        # The (training, grad enabled) modes in which it returned its row layer's output unchanged.
        self._direct: set[tuple[bool, bool]] = set()

    def attach(self, module: nn.Module, *, innermost: bool = False) -> None:
        if self.tokens is None:
            self.border.sum_parameter_gradients(module)
        wrap(module, self._gathering if self.tokens else self._whole, innermost=innermost)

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
        entered.copies = entered.copies or self.strips.copies(entered.outside, partial=False)
        return entered.copies

    def _whole(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        border, run = self.border, _Run()

        def enter(outside: Tensor) -> Tensor:
            inside = border.enter(outside)
            if self.strips is not None:
                run.entered[id(inside)] = _Entered(outside, inside, _history(inside))
            return inside

        output = self._call(run, call, *replace((args, kwargs), enter))
        results = list(trees.tensors(output))
        if len(results) == 1 and run.ends_with(results[0]) and results[0].requires_grad:
            # The gradient arrives complete, so there is no need to count it once and sum it.
            functional.skip_backward(leaks.original(results[0]))
            return output
        return replace(output, border.leave)

    def _gathering(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        group, mode = self._group, (module.training, torch.is_grad_enabled())
        part = hidden_states(self.name, (args, kwargs))
        assert self.tokens is not None
        counts = self.tokens.of_module(self.name, part)
        lengths, any_empty = counts.lengths, counts.any_empty
        whole = functional.all_gather(part, group, TOKENS, lengths, partial=True)
        run = _Run(lengths if mode in self._direct else None)
        # Within the context axis's part of the tokens, each part has a stream of its own.
        stream = 0 if self.border.mean else self.tokens.all_axes.ranks.index(group.ranks[0])
        uneven = self.tokens.all_axes is not group and may_draw_unevenly(module, counts)
        with CommonRng(group, stream, ask=counts.asked, advance=uneven):
            inputs = replace((args, kwargs), lambda t: whole if t is part else t)
            try:
                output = self._call(run, call, *inputs)
            except RuntimeError as error:
                if any(t is not whole and t.shape == part.shape for t in trees.tensors(inputs)):
                    error.add_note(
                        f"`{self.name}` runs on all tokens, but only its first input is gathered. "
                        "Use any other, such as a residual, in the block's own code, or leave "
                        "sequence and context parallelism off."
                    )
                raise
        result = hidden_states(self.name, output)
        direct = run.rows == 1 and run.ends_with(result) and self.strips is None
        if run.lengths is not None and run.rows:
            if direct:
                own = functional.force_recompute(result) if any_empty else result
                return replace(output, lambda t: own if t is result else t)
            self._direct.clear()
            raise RuntimeError(
                f"`{self.name}` used to return its row layer's output as it is, and now changes "
                "it. Run this forward pass again, or leave sequence_parallel off."
            )
        if result.shape[TOKENS] != sum(lengths):
            raise ValueError(
                f"Can't split the sequence around `{self.name}`: it turned {sum(lengths)} tokens "
                f"into the shape {list(result.shape)}, where they must be dimension {TOKENS}."
            )
        if direct and len(list(trees.tensors(output))) == 1 and not result.is_inference():
            self._direct.add(mode)  # next time a reduce-scatter will do
        own = collectives.own_part(result, group, TOKENS, lengths).clone(
            memory_format=torch.contiguous_format
        )
        own = functional.force_recompute(own) if any_empty else own
        return replace(output, lambda t: own if t is result else t)

    def _call(self, run: "_Run", call: Call, args: Any, kwargs: Any) -> Any:
        outer, self._run = self._run, run
        try:
            with contextlib.nullcontext() if self.border.mean else slices.scope(self):
                output = call(*args, **kwargs)
        finally:
            self._run = outer
            self._end_fork()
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
                "can't be done strip by strip. Call the layer, or leave slices=None."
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
class _Run:
    """One call of a region."""

    lengths: list[int] | None = None  # set if the row layer may reduce-scatter
    unreduced: str | None = None  # a column layer that no row layer has followed yet
    rows: int = 0  # how many row layers have run
    last: tuple[Tensor, object] | None = None  # the last one's output, and its `_history`
    entered: dict[int, _Entered] = field(default_factory=dict)  # by the id of `inside`

    def ends_with(self, tensor: Tensor) -> bool:
        tensor = leaks.original(tensor)
        return self.last is not None and self.last[0] is tensor and self.last[1] == _history(tensor)


def _history(tensor: Tensor) -> object:
    """Changes when the tensor is edited in place."""
    return None if tensor.is_inference() else (tensor.grad_fn, internals.version(tensor))
