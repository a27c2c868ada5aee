"""`context_parallel`: ranks hold different tokens, and inside attention different heads.

The all-to-alls sit right after the query, key and value layers, and right before the output layer.
All that lies between (rotary positions, masks, the cache, any kernel) sees the whole sequence, and
so needs no change.
"""

import contextlib
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from isoshard.layout.spec import Layout
from isoshard.parallel import anatomy, collectives, functional, oracle, plans, root, sequence
from isoshard.parallel.borders import LAYER, Border, replace
from isoshard.parallel.plans import Entry, Plan
from isoshard.parallel.regions import Region, hidden_states
from isoshard.parallel.tokens import TOKENS, Tokens
from isoshard.runtime import internals, marks
from isoshard.runtime.wrapping import Call, wrap
from isoshard.transport import Group

Model = TypeVar("Model", bound=nn.Module)

_OUTPUT_LAYER = re.compile(r"(w_?|to_)?(o|out|output)(_proj)?|(c_)?proj|dense")


def context_parallel(
    model: Model, *, mesh: DeviceMesh | None = None, plan: Plan | None = None
) -> Model:
    """Split the tokens in the model's blocks between the ranks of the context axis, in place.

    All those ranks pass the same whole inputs and get the same whole outputs. Call this after
    `tensor_parallel` and before `shard`, if they are used.

    Args:
        mesh: From `isoshard.mesh`. By default the model's, or all ranks on the context axis.
        plan: As for `tensor_parallel`, but no weight is cut. It is needed only to describe an
            attention's fused projection, or an output layer with an unusual name.
    """
    mesh, group = root.group_on(model, mesh, "context")
    root.compare(model, group, plan)
    if group.size > 1:
        _convert(model, _planned(model, plan), group)
    marks.remember_mesh(model, mesh)
    return model


def check(model: nn.Module, plan: Plan | None, layout: Layout) -> None:
    """Raise now what `context_parallel` would once the layout's layers are cut."""
    _layers(model, _planned(model, plan), layout.context, layout.tensor)


def _planned(model: nn.Module, plan: Plan | None) -> dict[str, Entry]:
    if plan is not None:
        return plans.resolve(model, plan)
    entries: dict[str, Entry] = {}
    for pattern, style in plans.builtin_plan(model).items():
        with contextlib.suppress(ValueError):  # nothing is cut, so a layer need not fit its style
            entries |= plans.resolve(model, {pattern: style})
    return entries


def _layers(
    model: nn.Module, entries: dict[str, Entry], ranks: int, tensor: int = 1
) -> dict[nn.Module, list[Entry]]:
    """Each mixer's projections. `tensor` ranks have yet to divide the heads that `entries` cut."""
    names = {module: name for name, module in model.named_modules()}
    stacks = anatomy.attention_stacks(model)
    remedy = (
        "An attention is recognized as a module of its own with linear layers, and with "
        "`num_heads` or `head_dim` among its attributes, or Attention in its class's name."
    )
    sequence.check_stacks(model, stacks, "context_parallel", "attention", remedy)
    mixers = [m for _, blocks in stacks for block in blocks for m in anatomy.mixers(block)]
    layers = {mixer: _projections(mixer, plans.within(mixer, entries)) for mixer in mixers}
    for mixer, found in layers.items():
        if found:
            widths = [size for entry in found for size in entry.sections]
            is_cut = any(e.style == "rowwise" for e in plans.within(mixer, entries).values())
            if is_cut and tensor > 1:
                anatomy.check_heads(names[mixer], mixer, widths, tensor * ranks, "tensor × context")
            anatomy.check_heads(names[mixer], mixer, widths, ranks, "context")
    return layers


def _convert(model: nn.Module, entries: dict[str, Entry], group: Group) -> None:
    names = {module: name for name, module in model.named_modules()}
    stacks, layers = anatomy.attention_stacks(model), _layers(model, entries, group.size)
    if whole := [names[mixer] for mixer, found in layers.items() if not found]:
        warnings.warn(
            f"context_parallel can't divide `{whole[0]}`"
            f"{f' and {len(whole) - 1} more' * (len(whole) > 1)} by heads, so every rank will run "
            "it on all tokens. The result is right, but saves nothing there. An attention should "
            "be a module of its own, with `plan=` describing any fused projection.",
            stacklevel=3,
        )

    root.broadcast(model, group)
    border, tokens = Border(group, mean=True), sequence.tokens_in(stacks, group)
    for mixer, found in layers.items():
        if not found:
            Region(names[mixer], border, tokens[mixer]).attach(mixer, innermost=True)
            continue
        attention = _Attention(names[mixer], tokens[mixer])
        wrap(mixer, attention, innermost=True)
        for entry in found:
            exchange = _AllToAll(attention, group, entry.sections)
            wrap(
                entry.target, exchange.to_heads if entry.style == "colwise" else exchange.to_tokens
            )
        anatomy.divide_heads(mixer, group.size)
    sequence.split_tokens(stacks, names, border, tokens)
    for layer in filter(anatomy.is_linear, names.keys() - tokens.keys()):
        vars(layer)[marks.CONTEXT_RANKS] = group.ranks
    root.check_calls(model, group, "context", [blocks[0] for _, blocks in stacks])


def _projections(module: nn.Module, planned: dict[str, Entry]) -> list[Entry]:
    """An attention's input and output layers, or nothing if it can't be divided by heads."""
    children = dict(module.named_children())
    linear = {n: c for n, c in children.items() if anatomy.is_linear(getattr(c, "base_layer", c))}
    others = [child for name, child in children.items() if name not in linear]
    size = anatomy.head_size(module)
    if not anatomy.has_heads(module, own=True) or any(True for _ in module.parameters(False)):
        return []
    # Norms over one head are fine. Any other needs all features, or comes before the projections.
    if any(param.shape != (size,) for child in others for param in child.parameters()):
        return []
    by_layer = {entry.target: entry for entry in planned.values()}
    entries = {name: _describe(name, child, by_layer) for name, child in linear.items()}
    columns = [entry for entry in entries.values() if entry.style.endswith("colwise")]
    rows = [entry for entry in entries.values() if entry.style == "rowwise"]
    if len(rows) != 1 or not columns or len(columns) + 1 < len(entries):
        return []
    if len({anatomy.features(entry.target)[0] for entry in columns}) > 1:
        return []
    inner = anatomy.features(rows[0].target)[0]
    if any(e.style == "colwise" and not e.sections and plans.width(e) > inner for e in columns):
        return []  # a fused projection whose sections are unknown
    settled = plans.with_sections(module, entries)
    return [Entry(linear[name], entry.style, entry.sections) for name, entry in settled.items()]


def _describe(name: str, child: nn.Module, planned: dict[nn.Module, Entry]) -> Entry:
    """A layer's style: the one it was cut in, else the plan's, else a guess from its name."""
    layer = getattr(child, "base_layer", child)
    if cut := vars(layer).get(LAYER):
        return Entry(layer, cut.style, tuple(lengths[cut.group.index] for lengths in cut.sections))
    return planned.get(layer) or Entry(
        layer, "rowwise" if _OUTPUT_LAYER.fullmatch(name) else "colwise"
    )


@dataclass(frozen=True)
class _Input:
    placeholder: Tensor
    part: Tensor
    lengths: list[int]


class _Attention:
    """Calls the attention with a placeholder in the whole sequence's shape, to read sizes from.

    Its query, key and value layers replace the placeholder by this rank's tokens.
    """

    def __init__(self, name: str, stack: Tokens) -> None:
        self._name, self._stack = name, stack
        self._tokens: _Input | None = None

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if oracle.state.unconverted == "context":
            with internals.real_tensors():
                return call(*args, **kwargs)
        part = hidden_states(self._name, (args, kwargs))
        lengths = self._stack.of_module(self._name, part).lengths
        placeholder = part.new_full((), torch.nan).expand(
            *part.shape[:-2], sum(lengths), part.shape[-1]
        )
        args, kwargs = replace(
            (args, kwargs), lambda tensor: placeholder if tensor is part else tensor
        )
        self._tokens = _Input(placeholder, part, lengths)
        try:
            output = call(*args, **kwargs)
        finally:
            self._tokens = None
        # Sequence parallelism may have left fewer tokens still.
        if hidden_states(self._name, output).shape[TOKENS] > part.shape[TOKENS]:
            raise self.misuse()
        return output

    @property
    def tokens(self) -> _Input:
        if self._tokens is None:
            raise self.misuse()
        return self._tokens

    def misuse(self) -> RuntimeError:
        return RuntimeError(
            f"context_parallel needs `{self._name}` to hand its input straight to its projections, "
            "and to use it for nothing else. Move norms and residual sums to the block, and "
            "checkpoint the attention as a whole or between its projections."
        )


@dataclass(frozen=True)
class _AllToAll:
    """All-to-all between (own tokens, all heads) and (all tokens, own heads); the reverse."""

    attention: _Attention
    group: Group
    sections: tuple[int, ...]

    def to_heads(self, module: nn.Module, call: Call, /, input: Tensor, **kwargs: Any) -> Tensor:
        if oracle.state.unconverted == "context":
            return call(input, **kwargs)
        tokens = self.attention.tokens
        if input is not tokens.placeholder:
            raise self.attention.misuse()
        output = call(tokens.part, **kwargs)
        return functional.apply(output, *self._steps(tokens.lengths, output.shape[-1]))

    def to_tokens(self, module: nn.Module, call: Call, /, input: Tensor, **kwargs: Any) -> Tensor:
        if oracle.state.unconverted == "context":
            return call(input, **kwargs)
        lengths = self.attention.tokens.lengths
        to_heads, to_tokens = self._steps(lengths, input.shape[-1] * self.group.size)
        part = functional.apply(input, to_tokens, to_heads)
        return call(part if all(lengths) else functional.force_recompute(part), **kwargs)

    def _steps(self, lengths: list[int], width: int) -> tuple[functional.Step, functional.Step]:
        """The `width` is larger than the sections' while tensor parallelism is being checked."""
        group, sections = self.group, [n * width // sum(self.sections) for n in self.sections]
        shares = [size // group.size for size in sections]

        def by_heads(tensor: Tensor) -> list[Sequence[Tensor]]:
            """For each rank, its heads of every section."""
            parts = (part.chunk(group.size, -1) for part in tensor.split(sections, -1))
            return list(zip(*parts, strict=True))

        def by_tokens(tensor: Tensor) -> list[Sequence[Tensor]]:
            """For each rank, its tokens of every section."""
            return [part.split(shares, -1) for part in tensor.split(lengths, TOKENS)]

        def to_heads(tensor: Tensor) -> Tensor:
            result = tensor.new_empty(*tensor.shape[:TOKENS], sum(lengths), sum(shares))
            collectives.all_to_all(by_heads(tensor), by_tokens(result.detach()), group)
            return result

        def to_tokens(tensor: Tensor) -> Tensor:
            result = tensor.new_empty(*tensor.shape[:TOKENS], lengths[group.index], sum(sections))
            collectives.all_to_all(by_tokens(tensor), by_heads(result.detach()), group)
            return result

        return to_heads, to_tokens
