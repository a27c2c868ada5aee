"""Splitting the tokens between ranks from the first of a model's blocks to the last."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.parallel import anatomy, audit, collectives, functional, oracle, randomness
from isoshard.parallel.borders import LAYER, Border, replace
from isoshard.parallel.collectives import divide
from isoshard.parallel.oracle import Oracle
from isoshard.parallel.regions import hidden_states, is_region, own_input
from isoshard.parallel.root import refuse_outputs
from isoshard.parallel.tokens import TOKENS, Counts, Tokens, recomputing
from isoshard.runtime import internals, trees
from isoshard.runtime.wrapping import Call, handlers, wrap
from isoshard.tensor import slices
from isoshard.transport import Group

Stacks = list[tuple[nn.Module, list[nn.Module]]]

_REMEDY = (
    "A block's own code runs on each rank's tokens, and must treat each token alone. Move what "
    "mixes them, or needs their positions, into a submodule that takes the hidden states as its "
    "only per-token input. Or leave sequence_parallel off."
)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def check_stacks(model: nn.Module, stacks: Stacks) -> None:
    if not stacks:
        lists = [f"`{name}`" if name else "the model" for name in anatomy.block_lists(model)]
        raise ValueError(
            "sequence_parallel splits the tokens over the blocks that have a colwise and a rowwise "
            "layer, and found none "
            + (
                f"among the children of {lists[0]}. Pass a plan that cuts both within each block, "
                "or leave sequence_parallel off."
                if lists
                else "in a list. Keep the blocks in an nn.ModuleList or an nn.Sequential."
            )
        )
    blocks = [block for _, stack in stacks for block in stack]
    if len(set(blocks)) < len(blocks):
        raise ValueError("sequence_parallel needs distinct blocks. Tie their parameters instead.")


def tokens_in(stacks: Stacks, group: Group) -> dict[nn.Module, Tokens]:
    """For each module in a block, the tokens of its stack."""
    found: dict[nn.Module, Tokens] = {}
    for _, blocks in stacks:
        tokens = Tokens(group)
        found |= {part: tokens for block in blocks for part in block.modules()}
    return found


def split_tokens(
    stacks: Stacks, names: dict[nn.Module, str], border: Border, tokens: dict[nn.Module, Tokens]
) -> None:
    for owner, blocks in stacks:
        stack = _Stack(border, tokens[blocks[0]], names[blocks[0]], names[blocks[-1]])
        for block in blocks:
            border.sum_parameter_gradients(block)
            wrap(block, _SplitBlock(stack, names[block]))
            for module in block.modules():
                if isinstance(module, nn.Dropout):
                    wrap(module, dropout)
                elif is_region(module):
                    for part in list(module.modules())[1:]:
                        if anatomy.is_experts(part):
                            wrap(part, RowShare(border.group))
        wrap(owner, stack.check_call)


def restack(blocks: list[nn.Module]) -> None:
    """Split the tokens at the first of these blocks, and gather them after the last."""
    own = [each for block in blocks for each in handlers(block) if isinstance(each, _SplitBlock)]
    if own:
        stack = _Stack(own[0].stack.border, own[0].stack.tokens, own[0].name, own[-1].name)
        for each in own:
            each.stack = stack


def splits_tokens(model: nn.Module) -> bool:
    return any(isinstance(each, _SplitBlock) for part in model.modules() for each in handlers(part))


@dataclass(frozen=True)
class RowShare:
    """Around experts in a region, which has all the tokens: each rank takes its share of them."""

    group: Group

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        group, rows = self.group, len(hidden_states("experts", (args, kwargs)))
        if rows < group.size or oracle.state.unconverted == "tensor":
            return call(*args, **kwargs)
        lengths = divide(rows, group.size)
        args, kwargs = replace((args, kwargs), lambda t: collectives.own_part(t, group, 0, lengths))
        return functional.all_gather(call(*args, **kwargs), group, 0, lengths, partial=True)


def dropout(module: nn.Dropout, call: Call, /, input: Tensor) -> Tensor:
    """Save a tensor even without tokens, for a checkpoint around a part of the block."""
    skipped = module.training and module.p and not input.numel()
    return functional.force_recompute(call(input)) if skipped else call(input)


@dataclass(eq=False)
class _Stack:
    border: Border
    tokens: Tokens
    first: str
    last: str
    # Set between the first block and the last. For checks only: it is unset in a recomputation.
    lengths: list[int] | None = None

    def check_call(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        refuse_outputs(module, kwargs, "output_hidden_states")
        self.lengths = None
        try:
            output = call(*args, **kwargs)
        finally:
            self.tokens.end()
        if self.lengths is not None:
            raise self.misuse(f"`{self.last}` never ran")
        if not self._release_router_logits(output):
            refuse_outputs(module, kwargs, "output_router_logits")
        self.tokens.resume_at(output)
        return output

    def _release_router_logits(self, output: Any) -> bool:
        """Take them across the border for a load-balancing loss, if routers saw all the tokens."""
        logits = output.get("router_logits") if isinstance(output, dict) else None
        tokens = hidden_states(self.last, output).shape[:-1].numel() if logits else None
        if not logits or any(each.shape[:-1].numel() != tokens for each in logits):
            return False
        output["router_logits"] = tuple(self.border.leave(t, "a router") for t in logits)
        return True

    def misuse(self, problem: str) -> RuntimeError:
        self.lengths = None
        return RuntimeError(
            f"Tokens are split from `{self.first}` to `{self.last}`, but {problem}. Those two must "
            "run first and last, and each block must take the output of the one before."
        )


class _SplitBlock:
    def __init__(self, stack: _Stack, name: str) -> None:
        self.stack, self.name = stack, name
        self._oracle = Oracle(name, "tensor", stack.border.group, _REMEDY, stack.border.doubts)
        self._per_token: set[int | str] = set()  # the other arguments that have a row a token
        self._split: dict[int, int] = {}  # the results that hold only this rank's part

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if oracle.state.unconverted == "tensor":
            return call(*args, **kwargs)
        given = hidden_states(self.name, (args, kwargs))
        part = self._enter(given)
        counts = self.stack.tokens.of_block(part)
        # With a token or none on some rank, code that mixes them may pass.
        kind = module.training, torch.is_grad_enabled(), min(counts.lengths) > 1
        verdict = None
        if self._oracle.is_due(kind):
            inputs = replace((args, kwargs), lambda t: part.view_as(part) if t is given else t)
            verdict = self._check(module, call, inputs, counts)
        start = internals.next_node_number()
        output = self._converted(module, call, (args, kwargs), given, part, counts)
        if not (counts.any_empty or oracle.state.checking or recomputing()):
            self._oracle.note_path(internals.next_node_number() - start)
        if verdict is not None:
            self._oracle.conclude(kind, verdict, (args, kwargs), output)
        return self._leave(output, counts)

    def _converted(
        self,
        module: nn.Module,
        call: Call,
        inputs: Any,
        given: Tensor,
        part: Tensor,
        counts: Counts,
    ) -> Any:
        border, label = self.stack.border, f"`{self.name}`"
        arguments = dict(enumerate(inputs[0])) | inputs[1]
        per_token = {id(arguments.get(key)) for key in self._per_token}

        def enter(tensor: Tensor) -> Tensor:
            if tensor is given:
                return part
            inside = border.enter(tensor, label)
            if id(tensor) in per_token and tensor.shape[TOKENS] == sum(counts.lengths):
                return collectives.own_part(inside, border.group, TOKENS, counts.lengths)
            return inside

        # Dropout draws nothing on a rank that has no tokens.
        is_uneven = counts.any_empty and any(each.training for each in module.modules())
        fork = randomness.ForkedRng(border.group, outermost=True, advance=is_uneven)
        with slices.scope("block"), fork:
            return border.call(label, call, inputs[0], inputs[1], enter)

    def _check(self, module: nn.Module, call: Call, inputs: Any, counts: Counts) -> oracle.Verdict:
        group, lengths = self.stack.border.group, counts.lengths

        def unconverted(*args: Any, **kwargs: Any) -> Any:
            part = hidden_states(self.name, (args, kwargs))
            whole = functional.all_gather(part, group, TOKENS, lengths, partial=True)
            with _Observer(whole, dict(enumerate(args)) | kwargs, part) as seen:
                args, kwargs = replace((args, kwargs), lambda t: whole if t is part else t)
                output = call(*args, **kwargs)
            self._per_token |= seen.per_token
            self.stack.tokens.may_be_selected |= group.any(seen.reads_values)
            return output

        def converted(*args: Any, **kwargs: Any) -> Any:
            part = hidden_states(self.name, (args, kwargs))
            return self._converted(module, call, (args, kwargs), part, part, counts)

        def own_tokens(owner: nn.Module, whole: Tensor, own: Tensor) -> Tensor | None:
            if not (owner is module or LAYER in vars(owner) or is_region(owner)):
                return None  # such as a part of an expert, whose tokens may come in any order
            if own.shape[-1:] != whole.shape[-1:]:
                whole = own_input(owner, whole, own)
            return _own_tokens(whole, own, counts, group.index)

        verdict = self._oracle.check(module, inputs, unconverted, converted, own_tokens)
        self._split = self._split if verdict.failure else verdict.split
        return verdict

    def _enter(self, hidden: Tensor) -> Tensor:
        stack, group, first = self.stack, self.stack.border.group, self.name == self.stack.first
        lengths = divide(hidden.shape[TOKENS], group.size)
        if not recomputing():
            if first != (stack.lengths is None):
                raise stack.misuse(f"`{self.name}` ran out of turn")
            if stack.lengths and hidden.shape[TOKENS] != stack.lengths[group.index]:
                raise stack.misuse(f"`{self.name}` was given the shape {list(hidden.shape)}")
            stack.lengths = stack.lengths or lengths
        checks = stack.border.audit
        if self.name in (stack.first, stack.last) and not recomputing():
            is_hidden = checks.has_hidden_crossings and not first
            checks.has_hidden_crossings = is_hidden or internals.in_custom_function()
        if not first:  # A reentrant checkpoint's input may be of a class of its own.
            return audit.owned(hidden) if recomputing() and not checks.is_inside(hidden) else hidden
        part = functional.split(hidden, group, TOKENS, lengths)
        stack.tokens.begin(part, lengths)
        return stack.border.audit.mark(part, "enter", f"`{self.name}`")

    def _leave(self, output: Any, counts: Counts) -> Any:
        """Results with this rank's tokens stay inside, until the last block gathers them."""
        stack, border, label = self.stack, self.stack.border, f"`{self.name}`"
        result = hidden_states(self.name, output)
        if counts.any_empty:
            output = replace(output, lambda t: functional.force_recompute(t) if t is result else t)
            result = hidden_states(self.name, output)
        tensors = list(trees.tensors(output))
        own = {i for i, tensor in enumerate(tensors) if tensor is result or i in self._split}
        output = border.release(label, output, own)
        if self.name != stack.last:
            return output
        stack.lengths, lengths = None, stack.tokens.ask(result).lengths
        stack.tokens.end()
        randomness.agree(border.group)  # a rank without tokens may have drawn nothing
        gathered = {
            id(tensors[index])
            for index in own
            if tensors[index] is result or self._split[index] == result.ndim + TOKENS
            if tensors[index].shape[:-1] == result.shape[:-1]
        }

        def gather(part: Tensor) -> Tensor:
            whole = functional.all_gather(part, border.group, TOKENS, lengths, partial=False)
            stack.tokens.resume_at(whole)
            return border.audit.mark(whole, "leave", label)

        return replace(output, lambda t: gather(t) if id(t) in gathered else t)


def _own_tokens(whole: Tensor, own: Tensor, counts: Counts, index: int) -> Tensor | None:
    """The rows of `whole` that `own` should have, if it has a row for each token."""
    total = sum(counts.lengths)
    if whole.ndim < 2 or (whole.ndim, whole.shape[-1]) != (own.ndim, own.shape[-1]):
        return whole
    if whole.ndim > 2 and whole.shape[TOKENS] == total:
        return whole if own.shape == whole.shape else whole.split(counts.lengths, TOKENS)[index]
    if whole.ndim > 2 or not 0 < len(whole) == counts.shape[:-1].numel() * total:
        return None
    # A mixture of experts flattens the tokens. If it does so first, they are gathered rank by rank.
    sequences = whole.unflatten(0, (-1, total))
    parts = [part.flatten(0, 1) for part in sequences.split(counts.lengths, 1)]
    if own.shape != whole.shape:
        return parts[index]
    return min(whole, torch.cat(parts), key=lambda rows: rows.double().dist(own.double()).item())


class _Observer(internals.DispatchMode):
    """Watches a block's own code run on all the tokens, for what splitting them must know."""

    def __init__(self, hidden: Tensor, arguments: dict[int | str, Any], part: Tensor) -> None:
        super().__init__()
        self.reads_values = False  # then it may select tokens
        self.per_token: set[int | str] = set()
        self._candidates = {
            id(value): key
            for key, value in arguments.items()
            if isinstance(value, Tensor) and value.shape[-3:-1] == hidden.shape[-3:-1]
            if value is not part
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tags = getattr(op, "tags", ())
        self.reads_values |= not _READS_VALUES.isdisjoint(tags)
        operands = list(trees.tensors(args))
        if torch.Tag.pointwise in tags and len(operands) > 1:
            found = (self._candidates.get(id(each)) for each in operands)
            self.per_token.update(key for key in found if key is not None)
        return op(*args, **kwargs or {})
