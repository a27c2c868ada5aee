"""`block.compile(fullgraph=True)` on a tensor-parallel block.

The handlers around the block itself run eagerly, and its own `forward` is compiled. For each call,
the handlers inside it give way to plain functions that a compiler can trace, and that differ from
block to block only in their tensors, so that blocks share a graph. Slices stay in their modules:
any other use of one would break the graph, which `fullgraph` makes an error.
"""

import contextlib
import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isoshard.parallel import audit, operators, oracle, randomness, sequence
from isoshard.parallel.borders import LAYER, Border
from isoshard.parallel.collectives import divide
from isoshard.parallel.isolation import isolated
from isoshard.parallel.layers import Layer, matrix
from isoshard.parallel.oracle import Oracle
from isoshard.parallel.regions import Region, hidden_states
from isoshard.parallel.tokens import TOKENS
from isoshard.parallel.weights import own_slice
from isoshard.runtime import internals, trees, wrapping
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.wrapping import Call

_REMEDY = "Compile without fullgraph=True."


def prepare(model: nn.Module) -> None:
    """Take over `compile` on the modules that hold cut layers."""
    for module in model.modules():
        if _holds_layers(module):
            wrapping.wrap(module, _compile, method="compile")


def takes_over(module: nn.Module, options: dict[str, Any]) -> bool:
    """Whether `module.compile(**options)` is for this file to do."""
    return bool(options.get("fullgraph")) and _holds_layers(module)


def _holds_layers(module: nn.Module) -> bool:
    return any(LAYER in vars(part) for part in module.modules() if part is not module)


def _compile(module: nn.Module, original: Call, /, *args: Any, **options: Any) -> None:
    if not takes_over(module, options):
        original(*args, **options)
    elif earlier := [h for h in wrapping.handlers(module) if isinstance(h, _Compiled)]:
        earlier[0].compile(module, options)
    else:
        (handler := _Compiled()).compile(module, options)
        wrapping.wrap(module, handler, innermost=True)


class _Compiled:
    _schedule: Oracle | None = None

    def compile(self, module: nn.Module, options: dict[str, Any]) -> None:
        self._options, self._forward = options, torch.compile(type(module).forward, **options)

    @never_compiled
    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        trace = _CompiledCall(module)
        off = self._options.get("disable") or internals.compiler_is_off() or oracle.state.checking
        if off or not trace.count_tokens((args, kwargs)):
            return call(*args, **kwargs)
        if isinstance(call, functools.partial) and call.func is type(module).forward:
            compiled: Call = functools.partial(self._forward, module)
        else:  # another library has wrapped it
            compiled = torch.compile(call, **self._options)
        self._check_regions(module, call, trace, (args, kwargs))
        with contextlib.ExitStack() as stack:
            for part in trace.wrapped:
                stack.enter_context(wrapping.bypassed(part, functools.partial(trace.forward, part)))
            before = randomness.position()
            output = compiled(*args, **kwargs)
        if randomness.position() != before:
            raise RuntimeError(
                f"This {type(module).__name__} draws random numbers, and one graph can't make them "
                f"differ between tensor-parallel ranks only where features do. {_REMEDY}"
            )
        return output

    def _check_regions(
        self, module: nn.Module, call: Call, trace: "_CompiledCall", inputs: Any
    ) -> None:
        """Regions check themselves when they run eagerly, so from time to time they must."""
        regions = [region for region in trace.regions if region.tokens is None]
        if regions and self._schedule is None:
            self._schedule = copy.deepcopy(regions[0].oracle)
            self._schedule.forget()
        mode = module.training, torch.is_grad_enabled()
        if self._schedule is None or not self._schedule.is_due(mode):
            return
        for region in regions:
            region.oracle.forget()
        with isolated(module, inputs) as ((args, kwargs), _), torch.set_grad_enabled(mode[1]):
            call(*args, **kwargs)
        self._schedule.conclude(mode, oracle.Verdict({}), (), ())


@dataclass
class _RegionState:
    """Of a region, while it is traced."""

    running: bool
    unreduced: bool = False


# The tokens of all ranks, as the length of an empty tensor. A compiler takes what it finds through
# a module for a constant, and would compile again for each length.
_tokens = torch.empty(0, 0, device="cpu")


class _CompiledCall:
    """What stands in for the handlers during one call of a compiled module."""

    def __init__(self, module: nn.Module) -> None:
        self._names = {part: name for name, part in module.named_modules()}
        inner = [(p, h) for p in list(self._names)[1:] for h in wrapping.handlers(p)]
        self.wrapped = list(dict.fromkeys(part for part, _ in inner))
        own = map(_owner, wrapping.handlers(module))
        self.regions = [r for _, h in inner if isinstance(r := _owner(h), Region)]
        self._states = {r: _RegionState(running=False) for r in self.regions}
        self._states |= {r: _RegionState(running=True) for r in own if isinstance(r, Region)}

    def count_tokens(self, inputs: Any) -> bool:
        """False if a rank has none. Its graph would lack what a checkpoint needs saved."""
        global _tokens
        region = next((each for each in self.regions if each.tokens), None)
        if region is None or region.tokens is None:
            return True
        part = hidden_states("block", inputs)
        counts = region.tokens.of_module(f"around {region.name}", part, is_block=True)
        total = sum(counts.lengths)
        _tokens = torch.empty(total, counts.shape[-1], 0, device="cpu")
        return not counts.any_empty and counts.lengths == divide(total, len(counts.lengths))

    def forward(self, part: nn.Module, call: Call) -> Call:
        for handler in wrapping.handlers(part):
            owner = _owner(handler)
            if type(owner) is Layer and owner.region in self._states and owner.style in _STYLES:
                call = _STYLES[owner.style](part, owner, self._states[owner.region])
            elif isinstance(owner, Region) and owner.strips is None:
                call = _checked(call, self._states[owner])
                call = _gathering(call, owner) if owner.tokens else _whole(part, call, owner)
            elif not _is_idle(handler):
                raise RuntimeError(
                    f"`{self._names[part]}` can't be traced into one graph. That works for a block "
                    "with paired colwise and rowwise layers, and without `slices=` or "
                    f"context_parallel. {_REMEDY}"
                )
        return call


def _owner(handler: object) -> Any:
    return getattr(handler, "__self__", handler)


def _is_idle(handler: object) -> bool:
    """Whether a handler has nothing to do in the graph, or has its work done around it."""
    return handler is sequence.dropout or isinstance(_owner(handler), Border | _Compiled)


def _column(module: Any, layer: Layer, state: _RegionState) -> Call:
    weight, bias = matrix(module), own_slice(module.bias)

    def column(input: Tensor) -> Tensor:
        _check_running(state)
        state.unreduced = True
        return F.linear(input, operators.owned(weight), operators.owned(bias))

    return column


def _row(module: Any, layer: Layer, state: _RegionState) -> Call:
    weight, bias, ranks = matrix(module), audit.owned(module.bias), operators.name_of(layer.group)
    index, lengths = layer.group.index, layer.sections[0]
    start, width = sum(lengths[:index]), sum(lengths)
    if bias is not None and index:
        bias = bias - bias.detach()  # added by the first rank only, with a gradient on all

    def row(input: Tensor) -> Tensor:
        _check_running(state)
        state.unreduced = False
        if input.shape[-1] == width:
            input = input.narrow(-1, start, weight.shape[1])
        return operators.add_up(
            F.linear(input, operators.owned(weight), operators.owned(bias)), ranks
        )

    return row


_STYLES = {"colwise": _column, "packed_colwise": _column, "rowwise": _row}


def _check_running(state: _RegionState) -> None:
    if not state.running:
        raise RuntimeError("A cut layer works only inside the module that holds its partner.")


def _checked(call: Call, state: _RegionState) -> Call:
    def region(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():  # then no graph break would catch a use of a slice
            raise RuntimeError(f"The compiler has left this block to run eagerly. {_REMEDY}")
        state.running = True
        output = call(*args, **kwargs)
        state.running = False
        if state.unreduced:
            raise ValueError("No rowwise layer ran after a colwise one, whose output stayed split.")
        return output

    return region


def _whole(module: nn.Module, call: Call, region: Region) -> Call:
    ranks, sites = operators.name_of(region.border.group), region.border.aliases_in(module)
    split = tuple(region.split)

    def whole(*args: Any, **kwargs: Any) -> Any:
        inputs = [t for t in trees.tensors((args, kwargs)) if t.requires_grad]
        args, kwargs = _replace((args, kwargs), inputs, lambda t: operators.enter(t, ranks))
        for table, key, _, alias in sites:
            table[key] = operators.owned(alias)
        output = call(*args, **kwargs)
        for table, key, param, _ in sites:
            table[key] = param
        results = [t for i, t in enumerate(trees.tensors(output)) if i not in split]
        return _replace(output, results, lambda t: operators.leave(t, ranks, len(results) == 1))

    return whole


def _gathering(call: Call, region: Region) -> Call:
    ranks = operators.name_of(region.border.group)

    def gathering(*args: Any, **kwargs: Any) -> Any:
        part, (total, own, _) = hidden_states("a cut module", (args, kwargs)), _tokens.shape
        if part.shape[TOKENS] != own:
            raise ValueError(f"A cut module was given other tokens than its block. {_REMEDY}")
        args, kwargs = _replace((args, kwargs), [part], lambda t: operators.gather(t, ranks, total))
        output = call(*args, **kwargs)
        result = hidden_states("a cut module", output)
        if result.shape[TOKENS] != total:
            raise ValueError("Can't split the sequence around a module that changes its length.")
        complete = operators.count_once(result, ranks, len(list(trees.tensors(output))) == 1)
        return _replace(output, [result], lambda _: operators.split(complete, ranks, own))

    return gathering


def _replace(tree: Any, tensors: list[Tensor], change: Call) -> Any:
    """`regions.replace` for some tensors. A compiler can't take ids, nor compare containers'."""
    changed: list[tuple[Tensor, Tensor]] = []

    def once(tensor: Tensor) -> Tensor:
        for old, new in changed:
            if old is tensor:
                return new
        if not any(each is tensor for each in tensors):
            return tensor
        changed.append((tensor, change(tensor)))
        return changed[-1][1]

    def within(tree: Any) -> Any:
        if not any(found is each for found in trees.tensors(tree) for each in tensors):
            return tree
        if type(tree) is dict:
            return {key: within(value) for key, value in tree.items()}
        if type(tree) in (tuple, list):
            return type(tree)([within(item) for item in tree])
        return trees.map_tensors(once, tree)

    return within(tree)
