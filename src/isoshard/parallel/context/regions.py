"""Showing tensor parallelism only ordinary tensors, which hold this rank's tokens.

They are unwrapped outside its handlers, and wrapped again inside them for the model's own code.
Under sequence parallelism the outside is a whole block, whose code treats each token alone.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from isoshard.parallel import oracle, sequence, strips
from isoshard.parallel.context.chunks import Chunks
from isoshard.parallel.context.operations import SplitTensor
from isoshard.parallel.context.tensor import parts_along
from isoshard.parallel.randomness import ForkedRng
from isoshard.parallel.regions import hidden_states, is_region
from isoshard.runtime import trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.wrapping import Call, wrap


def attach(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        regions = list(filter(is_region, block.modules()))
        if not sequence.splits_tokens(block):
            for region in regions:
                wrap(region, (plain := _Plain()).outside)
                wrap(region, plain.inside, innermost=True)
            continue
        wrap(block, (plain := _Plain(is_block=True)).outside)
        wrap(block, plain.draw_apart, innermost=True)
        for region in regions:
            wrap(region, plain.inside, innermost=True)


class _Plain:
    def __init__(self, *, is_block: bool = False) -> None:
        self._is_block = is_block
        self._chunks: Chunks | None = None  # of the call that runs, or that backward has reached
        self._keys: list[int | str] = []  # of the arguments that were unwrapped

    @never_compiled
    def outside(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        hidden, given = hidden_states("a block", (args, kwargs)), _by_key(args, kwargs)
        is_split = isinstance(hidden, SplitTensor) and hidden.axis == hidden.ndim - 2
        self._chunks = chunks = getattr(hidden, "chunks", None) if is_split else None
        if chunks is not None:
            self._keys = [key for key, value in given.items() if _is_cut_like(value, hidden)]
            parts = {id(given[key]): _joined(given[key]) for key in self._keys}
            given |= {key: parts[id(given[key])] for key in self._keys}
        if chunks is not None and self._is_block:
            gathering = {m for r in filter(is_region, module.modules()) for m in r.modules()}
            call = chunks.using([m for m in module.modules() if m not in gathering], call)
        output = call(*[given.pop(index) for index in range(len(args))], **given)
        result = hidden_states("a block", output)
        if self._is_block and result.requires_grad:  # for a checkpoint inside the block
            result.register_hook(lambda _: setattr(self, "_chunks", chunks))
        if chunks is None:
            return output
        # Between such blocks, the part has only this rank's share of its tokens.
        return trees.map_tensors(lambda t: _wrapped(t, chunks) if t is result else t, output)

    @never_compiled
    def draw_apart(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A rank's tokens get their own random numbers. A region goes back to common ones."""
        if self._chunks is None or oracle.state.checking:
            return call(*args, **kwargs)
        with ForkedRng(self._chunks.strips.group):
            return call(*args, **kwargs)

    @never_compiled
    def inside(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if (chunks := self._chunks) is None:
            return call(*args, **kwargs)
        hidden, given = hidden_states("a cut module", (args, kwargs)), _by_key(args, kwargs)
        keys = (
            [k for k, value in given.items() if value is hidden] if self._is_block else self._keys
        )
        wrapped = {id(given[key]): _wrapped(given[key], chunks) for key in keys}
        given |= {key: wrapped[id(given[key])] for key in keys}
        output = call(*[given.pop(index) for index in range(len(args))], **given)
        result = hidden_states("a cut module", output)
        own = _joined(result, chunks)
        return trees.map_tensors(lambda t: own if t is result else t, output)


def _by_key(args: Any, kwargs: Any) -> dict[Any, Any]:
    return dict(enumerate(args)) | kwargs


def _is_cut_like(value: object, hidden: Any) -> bool:
    return isinstance(value, SplitTensor) and (value.ndim, value.axis, value.chunks) == (
        hidden.ndim,
        hidden.axis,
        hidden.chunks,
    )


def _joined(tensor: Any, chunks: Chunks | None = None) -> Tensor:
    axis = tensor.ndim - 2
    chunks = chunks or tensor.chunks
    parts = parts_along(tensor, axis, chunks)
    return strips.join(parts, axis) if chunks.exact else parts[0]


def _wrapped(tensor: Tensor, chunks: Chunks) -> Tensor:
    lengths, axis = (
        [chunks.sequences * chunks.held_in(s) for s in chunks.strips.mine],
        tensor.ndim - 2,
    )
    return SplitTensor.of(
        strips.separate(tensor, axis, lengths) if chunks.exact else [tensor], axis, chunks
    )
