"""Splitting the tokens between ranks from the first of a model's blocks to the last."""

import itertools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from isoshard.parallel import anatomy, functional, leaks, randomness
from isoshard.parallel.collectives import divide
from isoshard.parallel.regions import Border, hidden_states, replace
from isoshard.parallel.root import refuse_outputs
from isoshard.parallel.tokens import TOKENS, Tokens, may_draw_unevenly, recomputing
from isoshard.runtime.wrapping import Call, handlers, wrap
from isoshard.tensor import slices
from isoshard.transport import Group

Stacks = list[tuple[nn.Module, list[nn.Module]]]


def check_stacks(model: nn.Module, stacks: Stacks, option: str, wanted: str, remedy: str) -> None:
    """`wanted` is what makes a module a block, and `remedy` what to do if none has it."""
    if not stacks:
        lists = [f"`{name}`" if name else "the model" for name in anatomy.block_lists(model)]
        raise ValueError(
            f"{option} splits the tokens over the blocks that have {wanted}, and found none "
            + (
                f"among the children of {lists[0]}. {remedy}"
                if lists
                else "in a list. Keep the blocks in an nn.ModuleList or an nn.Sequential."
            )
        )
    blocks = [block for _, stack in stacks for block in stack]
    if len(set(blocks)) < len(blocks):
        raise ValueError(f"{option} needs distinct blocks. Tie their parameters instead.")
    for _, stack in stacks:
        starts_late = any(block.name != block.stack.first for block in _earlier(stack[0]))
        if starts_late or any(block.name != block.stack.last for block in _earlier(stack[-1])):
            raise ValueError(
                "To combine with sequence_parallel, context_parallel needs attention in the first "
                "and the last block. Leave sequence_parallel off."
            )


def tokens_in(stacks: Stacks, group: Group, mixers: set[nn.Module]) -> dict[nn.Module, Tokens]:
    """For each module in a block, the tokens of its stack."""
    found: dict[nn.Module, Tokens] = {}
    for _, blocks in stacks:
        # A rank that lacks a block's source can't tell.
        selected = group.any(any(anatomy.may_select_tokens(block, mixers) for block in blocks))
        tokens = Tokens(group, selected=selected)
        found |= {part: tokens for block in blocks for part in block.modules()}
    return found


def split_tokens(
    stacks: Stacks, names: dict[nn.Module, str], border: Border, tokens: dict[nn.Module, Tokens]
) -> None:
    for owner, blocks in stacks:
        stack = _Stack(border, tokens[blocks[0]], names[blocks[0]], names[blocks[-1]])
        for inner in (block.stack for block in _earlier(blocks[0])):
            rows = border.group.gather(inner.border.group.ranks)
            inner.tokens.all_axes = stack.tokens.all_axes = Group.of(sorted(itertools.chain(*rows)))
            inner.outermost = False
        for block in blocks:
            border.sum_parameter_gradients(block)
            wrap(block, _Block(stack, names[block], innermost=not _earlier(block)))
            leaks.watch(block, names[block], list(block.modules())[1:])
            for module in block.modules():
                if isinstance(module, nn.Dropout):
                    wrap(module, dropout)
        wrap(owner, stack.check_call)
        leaks.watch(owner, names[owner], blocks, inputs=blocks[0], outputs=blocks[-1])


def splits_tokens(model: nn.Module) -> bool:
    return any(map(_earlier, model.modules()))


def _earlier(block: nn.Module) -> list["_Block"]:
    """The handlers of the axes that already split this block's tokens."""
    return [handler for handler in handlers(block) if isinstance(handler, _Block)]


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
    outermost: bool = True  # otherwise another axis has split the tokens already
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
        output["router_logits"] = tuple(self.border.leave(leaks.original(t)) for t in logits)
        return True

    def misuse(self, problem: str) -> RuntimeError:
        self.lengths = None
        return RuntimeError(
            f"Tokens are split from `{self.first}` to `{self.last}`, but {problem}. Those two must "
            "run first and last, and each block must take the output of the one before."
        )


@dataclass(eq=False)
class _Block:
    stack: _Stack
    name: str
    innermost: bool  # otherwise another axis has split the tokens further

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        border = self.stack.border
        given = hidden_states(self.name, (args, kwargs))
        part = self._enter(given)
        args, kwargs = replace((args, kwargs), lambda t: part if t is given else border.enter(t))
        inside = slices.scope(None if border.mean else "block")
        counts = self.stack.tokens.of_block(part)
        fork = randomness.ForkedRng(
            border.group, outermost=self.stack.outermost, advance=may_draw_unevenly(module, counts)
        )
        with inside, fork:
            output = call(*args, **kwargs)
        result = hidden_states(self.name, output)
        passed = self._leave(functional.force_recompute(result) if counts.any_empty else result)
        return replace(output, lambda t: passed if t is result else border.leave(t))

    def _enter(self, hidden: Tensor) -> Tensor:
        stack, group, first = self.stack, self.stack.border.group, self.name == self.stack.first
        lengths = divide(hidden.shape[TOKENS], group.size)
        if not recomputing():
            if first != (stack.lengths is None):
                raise stack.misuse(f"`{self.name}` ran out of turn")
            expected = stack.lengths if self.innermost else None
            if expected and hidden.shape[TOKENS] != expected[group.index]:
                raise stack.misuse(f"`{self.name}` was given the shape {list(hidden.shape)}")
            stack.lengths = stack.lengths or lengths
        if not first:
            return hidden
        hidden = functional.scale_gradient(hidden, 1 / stack.border.weight)
        part = functional.split(hidden, group, TOKENS, lengths)
        stack.tokens.begin(part, lengths)
        return part

    def _leave(self, part: Tensor) -> Tensor:
        stack, group = self.stack, self.stack.border.group
        if self.name != stack.last:
            return part
        stack.lengths, lengths = None, stack.tokens.ask(part).lengths
        stack.tokens.end()
        randomness.agree(group)  # a rank without tokens may have drawn nothing
        part = functional.scale_gradient(part, stack.border.weight)
        whole = functional.all_gather(part, group, TOKENS, lengths, partial=False)
        stack.tokens.resume_at(whole)
        return whole
