"""The arithmetic of `tensor_parallel(slices=n)`, which doesn't depend on the rank count.

Note [Strips]: a *strip* is the slice that a rank would hold if there were n ranks. With fewer, each
rank's slice is a run of strips. Every kernel that rounds is given one strip at a time, in the same
shape and memory layout whoever holds it, and the strips' terms are added in one binary tree.

Inside a region, a gradient that was summed in this way goes to the first rank, and the others get
zeros. That is a partial gradient (see Note [Partial gradients]) whose later sums don't round.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from isoshard.parallel import collectives, functional
from isoshard.parallel.collectives import divide, wait
from isoshard.parallel.products import as_matrix
from isoshard.runtime.compiling import never_compiled
from isoshard.transport import Addends, Group, Landing, Pool

Node = tuple[int, int]  # the sum of the strips in this range

_ALIGNMENT = 64  # in bytes. BLAS libraries choose their order of additions by it.


@dataclass(frozen=True)
class Strips:
    """`count` strips, which the ranks of `group` hold in equal runs."""

    count: int
    group: Group

    @staticmethod
    def checked(count: int, group: Group, axis: str) -> "Strips":
        """For a user's `slices` argument."""
        if type(count) is not int or count < 1:
            raise ValueError(f"slices must be a positive integer or None; got {count!r}.")
        if count % group.size:
            fitting = ", ".join(str(ranks) for ranks in range(1, count + 1) if count % ranks == 0)
            raise ValueError(
                f"{group.size} {axis}-parallel ranks can't divide slices={count}. Make it a "
                f"multiple of {group.size}, or use one of these rank counts: {fitting}."
            )
        return Strips(count, group)

    @property
    def mine(self) -> range:
        return self._held_by(self.group.index)

    def by_rank(self, lengths: Sequence[int]) -> list[list[int]]:
        """For each rank, the lengths of its strips."""
        return [[lengths[i] for i in self._held_by(index)] for index in range(self.group.size)]

    def total(self, term: Callable[[int], Tensor], *, new: bool = False) -> Tensor:
        """The sum over all ranks' strips, where `term(i)` is that of this rank's ith strip.

        Terms that are `new` may be overwritten.
        """
        mine, group = self.mine, self.group

        def own(node: Node) -> Tensor | None:
            return term(node[0] - mine.start) if node[1] - node[0] == 1 else None

        sums = [_add_up(node, own, new=new) for node in _subtrees((0, self.count), mine)]
        if group.size == 1:
            return sums[0]
        if group.size == 2:  # one addition, which commutes
            return wait(collectives.all_reduce(sums[0], group))
        return self._across_ranks(sums)

    def copies(self, whole: Tensor, *, partial: bool) -> tuple[Tensor, ...]:
        """An alias for each of this rank's strips. Backward is `total`."""
        whole = functional.count_once(whole, self.group) if partial else whole
        return _Copies.apply(whole, self)

    def _held_by(self, index: int) -> range:
        each = self.count // self.group.size
        return range(index * each, (index + 1) * each)

    def _across_ranks(self, sums: list[Tensor]) -> Tensor:
        """Each rank finishes the tree for a share of the elements, and they gather the result.

        A rank sends several subtrees if its run is not one, as with six strips on three ranks.
        """
        group, like = self.group, sums[0]
        held = [list(_subtrees((0, self.count), self._held_by(i))) for i in range(group.size)]
        share = divide(like.numel(), group.size)[0]
        sent = like.new_zeros(max(map(len, held)), group.size * share)
        for row, values in zip(sent, sums, strict=False):
            row[: like.numel()] = values.flatten()
        part = like.new_empty(share)

        def finish(received: Sequence[Addends]) -> None:
            known = {
                node: received[row][index]
                for index, nodes in enumerate(held)
                for row, node in enumerate(nodes)
            }
            part.copy_(_add_up((0, self.count), known.get))

        transport = collectives.transport(group, like.device)
        transport.scatter(sent.unbind(), finish, Landing(Pool(), ordered=True)).wait()
        whole = wait(collectives.all_gather(part, group, 0, [share] * group.size))
        return whole[: like.numel()].view(like.shape)


class GrowingSum:
    """The sums of `Strips.total`, for lists of terms that arrive one strip at a time."""

    def __init__(self, count: int) -> None:
        self._root = 0, count
        self._known: dict[Node, list[Tensor | None]] = {}

    def add(self, strip: int, terms: list[Tensor | None]) -> list[Tensor | None] | None:
        """Returns the sums with the last strip. A term of None stands for zeros."""
        self._known[strip, strip + 1] = terms
        return self._known.pop(self._root) if self._is_known(self._root) else None

    def _is_known(self, node: Node) -> bool:
        """Adds up whatever can be, to free its terms."""
        if node in self._known or node[1] - node[0] == 1:
            return node in self._known
        if all(list(map(self._is_known, _halves(node)))):
            pairs = zip(*map(self._known.pop, _halves(node)), strict=True)
            self._known[node] = [b if a is None else a if b is None else a + b for a, b in pairs]
        return node in self._known


def separate(tensor: Tensor, dim: int, lengths: Sequence[int]) -> tuple[Tensor, ...]:
    """The strips of a tensor, each laid out as if it were new. Backward joins their gradients."""
    return _Separate.apply(tensor, dim, lengths)


def join(strips: Sequence[Tensor], dim: int) -> Tensor:
    """The reverse of `separate`."""
    return _Join.apply(dim, *strips)


def broadcast(
    operand: Tensor, strips: Sequence[Tensor], shape: torch.Size, dim: int, lengths: Sequence[int]
) -> Tensor:
    """`operand.expand(shape)`. Backward sums each strip alone, for that one of `strips`."""
    return _Broadcast.apply(operand.detach(), shape, dim, lengths, *strips)


def each_strip(tensor: Tensor, dim: int, lengths: Sequence[int]) -> Iterator[Tensor]:
    """`separate` outside autograd, with one copy alive at a time."""
    return map(_as_new, tensor.split(list(lengths), dim))


def column(
    copies: Sequence[Tensor], weight: Tensor, bias: Tensor | None, lengths: Sequence[int]
) -> Tensor:
    """A column layer on `Strips.copies` of its input. `lengths` has every section's strips."""
    return _Column.apply(lengths, _autocast(weight), _autocast(bias), *copies)


def row(
    input: Tensor, weight: Tensor, bias: Tensor | None, lengths: Sequence[int], strips: Strips
) -> Tensor:
    """A row layer, with its sum over the ranks. Backward needs the complete gradient."""
    return _Row.apply(_autocast(input), _autocast(weight), _autocast(bias), lengths, strips)


def _halves(node: Node) -> tuple[Node, Node]:
    middle = sum(node) // 2
    return (node[0], middle), (middle, node[1])


def _subtrees(node: Node, run: range) -> Iterator[Node]:
    """The largest subtrees that lie within a run of strips."""
    if run.start <= node[0] and node[1] <= run.stop:
        yield node
    elif run.start < node[1] and node[0] < run.stop:
        for half in _halves(node):
            yield from _subtrees(half, run)


def _add_up(root: Node, known: Callable[[Node], Tensor | None], *, new: bool = False) -> Tensor:
    return _sum_below(root, known, new)[0]


def _sum_below(
    node: Node, known: Callable[[Node], Tensor | None], new: bool
) -> tuple[Tensor, bool]:
    """The sum, and whether it may be overwritten. A closure would hold the terms in a cycle."""
    if (value := known(node)) is not None:
        return value, new
    (left, ours), (right, _) = (_sum_below(half, known, new) for half in _halves(node))
    return left.add_(right) if ours else left + right, True


def _as_new(tensor: Tensor) -> Tensor:
    """With the strides and the alignment of a new tensor."""
    if not _is_as_new(tensor):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    # A dimension of size 1 may have any stride.
    return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape else tensor


def _is_as_new(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.storage_offset() * tensor.itemsize % _ALIGNMENT


def _product_into(place: Tensor, left: Tensor, right: Tensor) -> None:
    if _is_as_new(place) and 1 not in place.shape:
        torch.mm(left, right, out=place)
    else:
        place.copy_(left @ right)


def _joined(strips: Sequence[Tensor], dim: int) -> Tensor:
    return strips[0].contiguous() if len(strips) == 1 else torch.cat(list(strips), dim)


def _autocast(tensor: Any) -> Any:
    if tensor is None or tensor.dtype == torch.float64:
        return tensor
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, strips: Strips) -> tuple[Tensor, ...]:
        ctx.strips = strips
        # Views, so that `shard` knows a weight that is saved through one, and can free it.
        return tuple(whole.view_as(whole) for _ in strips.mine)

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.strips.total(gradients.__getitem__), None


class _Separate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dim: int, lengths: Sequence[int]) -> tuple[Tensor, ...]:
        ctx.dim = dim
        return tuple(strip.detach() for strip in each_strip(tensor, dim, lengths))

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _joined(gradients, ctx.dim), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dim: int, *strips: Tensor) -> Tensor:
        ctx.dim, ctx.lengths = dim, [strip.shape[dim] for strip in strips]
        return _joined(strips, dim).detach()

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *each_strip(gradient, ctx.dim, ctx.lengths)


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        operand: Tensor,
        shape: torch.Size,
        dim: int,
        lengths: Sequence[int],
        *strips: Tensor,
    ) -> Tensor:
        ctx.cut, ctx.shapes = (dim, lengths), [strip.shape for strip in strips]
        return operand.expand(shape).detach()

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sums = map(Tensor.sum_to_size, each_strip(gradient, *ctx.cut), ctx.shapes)
        return None, None, None, None, *sums


class _Column(torch.autograd.Function):
    """It saves the weight itself and not its strips, so that `shard` can free it."""

    @staticmethod
    def forward(
        ctx: Any, lengths: Sequence[int], weight: Tensor, bias: Tensor | None, *copies: Tensor
    ) -> Tensor:
        input = _as_new(as_matrix(_autocast(copies[0])))
        ctx.save_for_backward(input, weight)
        ctx.lengths, ctx.shape, ctx.count = lengths, copies[0].shape, len(copies)
        biases = [None] * len(lengths) if bias is None else each_strip(bias, 0, lengths)
        pairs = zip(each_strip(weight, 0, lengths), biases, strict=True)
        output = _joined([F.linear(input, *pair) for pair in pairs], 1)
        return output.view(*ctx.shape[:-1], len(weight)).detach()

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        _, for_weight, for_bias, for_input, *_ = ctx.needs_input_grad
        total = input.new_empty(weight.shape) if for_weight else None
        places = () if total is None else total.split(list(ctx.lengths))
        biases: list[Tensor] = []
        inputs: list[Any] = [None] * ctx.count
        factors = each_strip(weight, 0, ctx.lengths)
        for index, upstream in enumerate(each_strip(as_matrix(gradient), 1, ctx.lengths)):
            if for_input:
                term, strip = (upstream @ next(factors)).view(ctx.shape), index % ctx.count
                inputs[strip] = term if index == strip else inputs[strip].add_(term)
            if for_weight:
                _product_into(places[index], upstream.t(), input)
            if for_bias:
                biases.append(upstream.sum(0))
        return None, total, _joined(biases, 0) if biases else None, *inputs


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        lengths: Sequence[int],
        strips: Strips,
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.lengths = lengths = list(lengths)
        inputs, weights = as_matrix(input).split(lengths, 1), weight.split(lengths, 1)
        output = strips.total(lambda i: F.linear(_as_new(inputs[i]), _as_new(weights[i])), new=True)
        output = output if bias is None else output.add_(bias)
        return output.view(*input.shape[:-1], len(weight)).detach()

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        upstream = _as_new(as_matrix(gradient))
        results: list[Tensor | None] = [None] * 5
        if ctx.needs_input_grad[0]:
            terms = [upstream @ strip for strip in each_strip(weight, 1, ctx.lengths)]
            results[0] = _joined(terms, 1).view(input.shape)
        if ctx.needs_input_grad[1]:
            tokens = each_strip(as_matrix(input), 1, ctx.lengths)
            results[1] = _joined([upstream.t() @ strip for strip in tokens], 1)
        if ctx.needs_input_grad[2]:
            results[2] = upstream.sum(0)
        return tuple(results)
