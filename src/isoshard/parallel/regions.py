"""The parts of a model in which ranks do different work.

Note [Partial gradients]: inside a border, a tensor that all ranks hold has a *partial* gradient:
the true one is the sum over the ranks. That is so whatever the code does with the tensor, so
nobody has to know which parameters see only some heads or tokens. The border sums the gradients of
all that enters, parameters included, and counts those of its outputs once. Outside, gradients are
complete on every rank.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from isoshard.parallel import moves
from isoshard.parallel.peers import Peers, finish
from isoshard.parallel.randomness import Detour
from isoshard.runtime import internals, marks, trees
from isoshard.runtime.wrapping import Call, wrap

TOKENS = -2  # activations are (..., tokens, features)
LAYER = "_isoshard_layer"  # in the attributes of a layer that tensor parallelism has cut
_SETTLED = "_isoshard_settled"  # the borders that a stand-in for a parameter has crossed


def recomputing() -> bool:
    """Whether this call is a checkpoint's, which may start anywhere inside the model."""
    return internals.graph_task() != -1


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
    """Change each tensor once, however often it appears."""
    changed: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in changed:
            changed[id(tensor)] = change(tensor)
        return changed[id(tensor)]

    return trees.map_tensors(once, tree)


@dataclass(frozen=True)
class Border:
    """See Note [Partial gradients]. On the context axis the truth is the *mean*, as in `shard`."""

    peers: Peers
    mean: bool = False

    @property
    def weight(self) -> int:
        return self.peers.size if self.mean else 1

    def enter(self, tensor: Tensor) -> Tensor:
        return moves.copy(moves.scale_gradient(tensor, 1 / self.weight), self.peers)

    def leave(self, tensor: Tensor) -> Tensor:
        return tensor if self.mean else moves.count_once(tensor, self.peers)

    def surround(self, module: nn.Module) -> None:
        """Make the module's parameters enter at each call.

        Its parts repeat that for whatever is left, since they may be recomputed or gathered alone.
        """
        for part in module.modules():
            if part is module or self._sites(part, frozen=True):
                wrap(part, self._lend)

    def _lend(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        sites = self._sites(module) if torch.is_grad_enabled() else {}
        try:
            for param, stand_in in zip(sites, self._stand_ins(list(sites)), strict=True):
                for table, key in sites[param]:
                    table[key] = stand_in
            return call(*args, **kwargs)
        finally:
            for param, places in sites.items():
                for table, key in places:
                    table[key] = param

    @torch.compiler.disable
    def _stand_ins(self, params: list[Tensor]) -> tuple[Tensor, ...]:
        stand_ins = _Summed.apply(self, *params) if params else ()
        for param, stand_in in zip(params, stand_ins, strict=True):
            vars(stand_in)[_SETTLED] = (*vars(param).get(_SETTLED, ()), self)
            vars(stand_in)[marks.SLOT] = vars(param).get(marks.SLOT)
            if split := marks.split_of(param):
                marks.set_split(stand_in, split)
        return stand_ins

    @torch.compiler.disable
    def _sites(
        self, module: nn.Module, *, frozen: bool = False
    ) -> dict[Tensor, list[tuple[dict[str, Any], str]]]:
        sites = defaultdict(list)
        for part in module.modules():
            if not self.mean and LAYER in vars(part):
                continue
            for key, param in (table := internals.parameter_table(part)).items():
                # A DTensor is at rest in a unit of its own, and enters when that runs.
                if param is None or isinstance(param, DTensor):
                    continue
                facts = vars(param)
                exempt = facts.get(marks.SLOT) if self.mean else marks.split_of(param)
                exempt = exempt or self in facts.get(_SETTLED, ())
                if (frozen or param.requires_grad) and not exempt:
                    sites[param].append((table, key))
        return sites


class _Summed(torch.autograd.Function):
    """Nothing; one all-reduce for all the parameters. Ranks may have used different ones."""

    @staticmethod
    def forward(ctx: Any, border: Border, *params: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.border, ctx.device = border, params[0].device
        ctx.kinds = [(param.shape, param.dtype) for param in params]
        return params

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        border = ctx.border
        used = border.peers.tell(*(gradient is not None for gradient in gradients))
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for index, (gradient, (shape, dtype)) in enumerate(zip(gradients, ctx.kinds, strict=True)):
            if gradient is not None:
                by_dtype[dtype][index] = gradient.to_dense()
            elif any(used[index]):
                by_dtype[dtype][index] = torch.zeros(shape, dtype=dtype, device=ctx.device)
        totals: dict[int, Tensor] = {}
        for own in by_dtype.values():
            flat = finish(border.peers.all_reduce(torch.cat([g.flatten() for g in own.values()])))
            pieces = flat.split([gradient.numel() for gradient in own.values()])
            for index, piece in zip(own, pieces, strict=True):
                totals[index] = piece.view_as(own[index]) / border.weight
        return None, *map(totals.get, range(len(gradients)))


class Region:
    """A module that needs all tokens: an attention, or one with column and row layers.

    If the sequence is split around it, its block is the border, and it gathers the tokens and
    keeps its own share of the result. Otherwise it is its own border.
    """

    def __init__(self, name: str, peers: Peers, *, gathers: bool) -> None:
        self._name, self._peers, self._gathers = name or "the model", peers, gathers
        self._run: _Run | None = None
        self._detour: Detour | None = None
        # The modes in which it has been seen to return its row layer's output as it is.
        self._direct: set[tuple[bool, bool]] = set()

    def attach(self, module: nn.Module, *, innermost: bool = False) -> None:
        if not self._gathers:
            Border(self._peers).surround(module)
        wrap(module, self._gathering if self._gathers else self._whole, innermost=innermost)

    @torch.compiler.disable
    def fan_out(self, layer: str) -> None:
        """A column layer runs: from here on, ranks hold different features."""
        self._check_running(layer)
        if self._run is not None:
            self._run.unreduced = layer
        if not (self._detour and self._detour.running):
            self._detour = Detour(self._peers, common=False)

    @torch.compiler.disable
    def fan_in(self, layer: str, addend: Tensor) -> Tensor:
        """Add up a row layer's output."""
        self._check_running(layer)
        self._end_detour()
        run = self._run
        if run is not None and run.lengths is not None:
            total = moves.reduce_scatter(addend, self._peers, TOKENS, run.lengths)
        else:
            total = moves.all_reduce(addend, self._peers, partial=True)
        if run is not None:
            run.unreduced, run.rows, run.last = None, run.rows + 1, (total, _history(total))
        return total

    def _whole(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        border, run = Border(self._peers), _Run()
        output = self._call(run, call, *replace((args, kwargs), border.enter))
        results = list(trees.tensors(output))
        if len(results) == 1 and run.ends_with(results[0]) and results[0].requires_grad:
            # The gradient arrives complete, so there is no need to count it once and sum it.
            moves.skip_backward(results[0])
            return output
        return replace(output, border.leave)

    def _gathering(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        peers, mode = self._peers, (module.training, torch.is_grad_enabled())
        part = hidden_states(self._name, (args, kwargs))
        lengths = moves.lengths_of(part, peers, TOKENS)
        whole = moves.all_gather(part, peers, TOKENS, lengths, partial=True)
        run = _Run(lengths if mode in self._direct else None)
        with Detour(peers, common=True):
            inputs = replace((args, kwargs), lambda t: whole if t is part else t)
            output = self._call(run, call, *inputs)
        result = hidden_states(self._name, output)
        direct = run.rows == 1 and run.ends_with(result)
        if run.lengths is not None and run.rows:
            if direct:
                return replace(output, lambda t: moves.pin(t, lengths) if t is result else t)
            self._direct.clear()
            raise RuntimeError(
                f"`{self._name}` used to return its row layer's output as it is, and now changes "
                "it. Run this forward pass again, or leave sequence_parallel off."
            )
        if result.shape[TOKENS] != sum(lengths):
            raise ValueError(
                f"Can't split the sequence around `{self._name}`: it turned {sum(lengths)} tokens "
                f"into the shape {list(result.shape)}, where they must be dimension {TOKENS}."
            )
        if direct and len(list(trees.tensors(output))) == 1 and not result.is_inference():
            self._direct.add(mode)  # next time a reduce-scatter will do
        own = peers.own(result, TOKENS, lengths).clone(memory_format=torch.contiguous_format)
        return replace(output, lambda t: moves.pin(own, lengths) if t is result else t)

    def _call(self, run: "_Run", call: Call, args: Any, kwargs: Any) -> Any:
        outer, self._run = self._run, run
        try:
            output = call(*args, **kwargs)
        finally:
            self._run = outer
            self._end_detour()
        if run.unreduced is not None:
            raise ValueError(
                f"`{run.unreduced}` is colwise, but no rowwise layer ran after it in "
                f"`{self._name}`, so its output stayed split. Make it 'colwise_gather_output'."
            )
        return output

    def _end_detour(self) -> None:
        if self._detour is not None:
            self._detour.end()
        self._detour = None

    def _check_running(self, layer: str) -> None:
        if self._run is None and not recomputing():
            raise RuntimeError(
                f"`{layer}` holds a slice, and works only within a call of `{self._name}`. Call "
                "that, or give the layer the style 'colwise_gather_output' or "
                "'rowwise_split_input'."
            )


@dataclass
class _Run:
    """One call of a region."""

    lengths: list[int] | None = None  # set if the row layer may reduce-scatter
    unreduced: str | None = None
    rows: int = 0
    last: tuple[Tensor, object] | None = None

    def ends_with(self, tensor: Tensor) -> bool:
        return self.last is not None and self.last[0] is tensor and self.last[1] == _history(tensor)


def _history(tensor: Tensor) -> object:
    """Changes when the tensor is edited in place."""
    return None if tensor.is_inference() else (tensor.grad_fn, internals.version(tensor))
