"""A tensor with the whole sequence's shape, of which this rank holds only its own tokens.

Autograd records what is done to the parts. The wrapper has a history too, which serves code that
bypasses torch's overrides, such as an autograd Function. Its gradient is another such tensor.
"""

import contextlib
import copy
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from isoshard.parallel import functional, oracle
from isoshard.parallel.context.aliases import Aliases, GatheredCopy
from isoshard.parallel.context.chunks import Chunks
from isoshard.runtime import internals
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import MismatchError
from isoshard.tensor.slices import GATHERING


class _Running(threading.local):
    def __init__(self) -> None:
        self.chunks: Chunks | None = None  # of the model that is being called
        self.module: str | None = None  # the name of the block that runs, or of its child


running = _Running()


class TokenParts(functional.Parted):
    """`axis` is the dimension that `chunks` cuts. A subclass adds the table of operations."""

    chunks: Chunks
    axis: int
    _parts: Sequence[Tensor]
    _node: Any = None  # the wrapper's `grad_fn` when it last agreed with the parts'
    aliases: Aliases
    _copy: GatheredCopy | None = None

    @classmethod
    def of(cls, parts: Sequence[Tensor], axis: int, chunks: Chunks) -> Self:
        shape = list(parts[0].shape)
        shape[axis] = chunks.size
        self = internals.shaped(cls, shape, parts[0].dtype, parts[0].device)
        self.chunks, self.axis, self._parts = chunks, axis, parts
        return self.join(Aliases(chunks.lengths)).record()

    def join(self, aliases: Aliases) -> Self:
        self.aliases = aliases
        aliases.tensors.append(weakref.ref(self))
        return self

    def record(self) -> Self:
        """Give the wrapper the parts' present history."""
        if torch.is_grad_enabled() and self._parts[0].requires_grad:
            with internals.without_overrides():
                self._node = _Wrap.apply(self, *self._parts).grad_fn
        return self

    def parts(self) -> Sequence[Tensor]:
        self.aliases.collect()
        with internals.without_overrides():
            node, tracked = self.grad_fn, self.requires_grad and torch.is_grad_enabled()
            if tracked and node is None:  # a leaf that kept these would be a cycle
                return _Unwrap.apply(self)
            if tracked and node is not self._node:
                self._parts, self._node, self._copy = _Unwrap.apply(self), node, None
        return self._parts

    def per_part(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self.of([function(part) for part in self.parts()], self.axis, self.chunks)

    def whole(self) -> Tensor:
        """All tokens, as an ordinary tensor. Writes pass between the two."""
        return self.lend(self.gathered())

    def gathered(self) -> GatheredCopy:
        """It is kept, for code that reads one token at a time."""
        parts, kept = self.parts(), self._copy
        tracked = parts[0].requires_grad and torch.is_grad_enabled()
        if kept is not None and kept.is_current() and kept.whole.requires_grad == tracked:
            return kept
        if running.chunks is None and internals.graph_task() == -1:
            self._meet()
        gathered = GatheredCopy(parts, self.axis, self.chunks, tracked)
        self._copy = kept if oracle.state.checking else gathered
        return gathered

    def lend(self, gathered: GatheredCopy) -> Tensor:
        if gathered not in self.aliases.lent and not oracle.state.checking:
            self.aliases.lent.append(gathered)
        return gathered.whole

    def follow_write(self, source: GatheredCopy | None) -> None:
        if self._copy is not source and self._copy not in self.aliases.lent:
            self._copy = None
        with internals.without_overrides():
            if self.grad_fn is self._node:  # or else an autograd Function has returned it
                self.record()

    def history(self) -> Any:
        """The node that gradients pass through."""
        parts = self.parts()
        with internals.without_overrides():
            node = self.grad_fn
        return (parts[0].grad_fn or node) if hasattr(node, "wraps_parts") else node

    def true_gradient(self, gradients: Sequence[Tensor]) -> Self:
        """The tensor's gradient, from those of its parts."""
        return _true_gradient(type(self), gradients, self.axis, self.chunks)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        if self.is_leaf:
            return super().register_hook(hook)
        parts, found, cut = self.parts(), {}, (self.axis, self.chunks)
        kind, count = type(self), len(parts)

        def arrive(index: int, gradient: Tensor) -> Tensor | None:
            found[index] = gradient
            if len(found) < count:
                return None
            changed = hook(_true_gradient(kind, [found.pop(i) for i in range(count)], *cut))
            if changed is not None and count > 1:
                raise RuntimeError(
                    "With several slices on a rank, a hook can't replace the gradient of split "
                    "tokens. Use an autograd Function, or leave slices=None."
                )
            return None if changed is None else _part_gradients(changed, *cut)[0]

        handles = contextlib.ExitStack()
        for index, part in enumerate(parts):
            handles.enter_context(part.register_hook(lambda g, i=index: arrive(i, g)))
        return types.SimpleNamespace(remove=handles.close)

    def retain_grad(self) -> None:
        reference = weakref.ref(self)

        def keep(gradient: Tensor) -> None:
            if (tensor := reference()) is not None and not tensor.is_leaf:
                earlier = vars(tensor).get("_retained")
                tensor.grad = vars(tensor)["_retained"] = (
                    gradient if earlier is None else earlier + gradient
                )

        self.register_hook(keep)

    def portable(self) -> tuple[Any, ...]:
        cut = self.axis, self.chunks.lengths, self.chunks.sequences
        return _arrived, (type(self), list(self.parts()), *cut)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.of(copy.deepcopy(self.parts(), memo), self.axis, self.chunks)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def _meet(self) -> None:
        """Raise, rather than hang, if the other ranks have gone on to the next forward pass."""
        group = self.chunks.strips.group
        if any(len(set(row)) > 1 for row in group.table(GATHERING, self.numel())):
            raise MismatchError(
                f"The context-parallel ranks {list(group.ranks)} each hold some tokens of this "
                "output, so all of them must read it. Compute on every rank, and print on one."
            )


def parts_along(tensor: Tensor, axis: int | None, chunks: Chunks) -> Sequence[Tensor]:
    """Any tensor's parts for this cut. With no `axis`, each part gets all of it."""
    if isinstance(tensor, TokenParts):
        if (tensor.axis, tensor.chunks) == (axis, chunks):
            return tensor.parts()
        tensor = tensor.gathered().whole
    return chunks.copies(tensor) if axis is None else chunks.split(tensor, axis)


def _arrived(
    kind: type[TokenParts], parts: list[Tensor], axis: int, lengths: tuple[int, ...], sequences: int
) -> Tensor:
    """On another pipeline stage, whose context ranks are others."""
    assert running.chunks is not None
    return kind.of(parts, axis, replace(running.chunks, lengths=lengths, sequences=sequences))


def _true_gradient(kind: Any, gradients: Sequence[Tensor], axis: int, chunks: Chunks) -> Any:
    return kind.of([gradient / chunks.factor for gradient in gradients], axis, chunks)


def _part_gradients(gradient: Tensor, axis: int, chunks: Chunks) -> list[Tensor]:
    return [part * chunks.factor for part in parts_along(gradient, axis, chunks)]


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapper: TokenParts, *parts: Tensor) -> Tensor:
        ctx.cut, ctx.wraps_parts = (wrapper.axis, wrapper.chunks), True
        ctx.mark_dirty(wrapper)
        return wrapper

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_part_gradients(gradient, *ctx.cut)


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapper: TokenParts) -> tuple[Tensor, ...]:
        ctx.kind, ctx.cut = type(wrapper), (wrapper.axis, wrapper.chunks)
        return tuple(part.detach() for part in wrapper.parts())

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _true_gradient(ctx.kind, gradients, *ctx.cut)
