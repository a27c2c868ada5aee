"""`context_parallel`: where a model's tokens are split, and which modules get plain parts."""

import contextlib
import re
import sys
import warnings
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from isoshard.parallel import anatomy, root, sequence
from isoshard.parallel.borders import LAYER
from isoshard.parallel.context import regions
from isoshard.parallel.context.chunks import Chunks
from isoshard.parallel.context.operations import SplitTensor, TokensNeeded, tokenwise
from isoshard.parallel.context.tensor import parts_along, running
from isoshard.parallel.oracle import Oracle
from isoshard.parallel.strips import Strips
from isoshard.runtime import internals, marks, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import ConversionError, ExactnessWarning
from isoshard.runtime.wrapping import Call, bypassed, handlers, wrap

Model = TypeVar("Model", bound=nn.Module)

_NORM = re.compile(r"LayerNorm|RMSNorm")
_TRIED_TOKENS = 16


def context_parallel(
    model: Model, *, mesh: DeviceMesh | None = None, plan: object = None, slices: int | None = None
) -> Model:
    """Split each sequence's tokens between the ranks of the context axis, in place.

    All those ranks pass the same whole inputs, and get outputs with the whole shapes. Call this
    after `tensor_parallel` and before `shard`, if they are used.

    Args:
        mesh: From `isoshard.mesh`. By default the model's, or all ranks on the context axis.
        plan: Has no effect, since no layer needs describing.
        slices: Compute as this many ranks would, which gives the same bits on any rank count that
            divides it, one included.
    """
    mesh, group = root.group_on(model, mesh, "context")
    root.compare(model, group, slices)
    if group.size > 1 or slices is not None:
        strips = Strips.checked(group.size if slices is None else slices, group, "context")
        check(model)
        exact, splits = slices is not None, filter(None, map(marks.split_of, model.parameters()))
        if not exact and any(split.strips for split in splits):
            warnings.warn(
                "slices: sums over tokens depend on the number of context-parallel ranks. For the "
                "same bits, give context_parallel `slices` too.",
                ExactnessWarning,
                stacklevel=2,
            )
        if exact and sequence.splits_tokens(model):
            root.warn_of_split_tokens("sequence_parallel")
            strips, exact = Strips(group.size, group), False
        _convert(model, Chunks(strips, exact))
    marks.remember_mesh(model, mesh)
    return model


def check(model: nn.Module) -> None:
    if not _stacks(model):
        raise ValueError(
            "context_parallel splits the tokens for the model's blocks, and found none. Keep the "
            "blocks in an nn.ModuleList or an nn.Sequential."
        )


def _stacks(module: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """The outermost lists of modules."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        return {name: module} if len(module) else {}
    found: dict[str, nn.Module] = {}
    for key, child in module.named_children():
        found |= _stacks(child, f"{name}.{key}".lstrip("."))
    return found


def _convert(model: nn.Module, chunks: Chunks) -> None:
    group, stacks = chunks.strips.group, _stacks(model)
    for _, tensor, kinds in root.real_on_first(model, group):
        if "meta" not in kinds:  # or `shard` sends it, and no other rank has it whole
            root.broadcast(tensor, group, kinds[0])
    if "transformers" in sys.modules:
        from isoshard.attention import huggingface

        huggingface.adopt(model)
    if chunks.exact:
        for param in model.parameters():
            vars(param)[marks.CONTEXT_SLICES] = marks.ContextSlices(chunks.strips.count, group.size)
    blocks = {block for stack in stacks.values() for block in stack.children()}
    children = {child for block in blocks for child in block.children()}
    regions.attach(blocks)
    for name, module in model.named_modules():
        if _is_tokenwise(module):
            oracle = None if anatomy.is_linear(module) else Oracle(name, "context", group, "")
            # The handlers of a cut layer and of experts must get plain tensors too.
            is_outside = LAYER in vars(module) or anatomy.is_experts(module)
            wrap(module, _Tokenwise(oracle), innermost=not is_outside)
        elif isinstance(module, nn.Embedding):
            wrap(module, _Embedding(chunks))
        elif module in blocks or module in children:
            wrap(module, _ContextBlock(name, chunks if module in blocks else None))
        if module in children and anatomy.is_feed_forward(module):
            wrap(module, _FeedForward(Oracle(name, "context", group, "")), innermost=True)
        if any(not name or f"{path}.".startswith(f"{name}.") for path in stacks):
            wrap(module, _Outermost(chunks))
    firsts = [next(stack.children()) for stack in stacks.values()]
    root.check_calls(model, group, "context", firsts)


def _is_tokenwise(module: nn.Module) -> bool:
    """Its code gets plain tensors, so it can be compiled, or call any kernel."""
    if anatomy.is_experts(module):
        return True
    if next(module.children(), None) is not None:
        return False
    is_norm = _NORM.search(type(module).__name__) and all(p.ndim == 1 for p in module.parameters())
    # A quantized layer has a kernel of its own. Any other subclass may be a router, with a loss.
    is_quantized = isinstance(module, nn.Linear) and not module.weight.is_floating_point()
    return bool(is_norm) or is_quantized or anatomy.is_linear(module)


@never_compiled
def _split(tensor: Tensor, axis: int, axis_chunks: Chunks) -> Tensor:
    chunks = axis_chunks.of(tensor.shape[axis])
    if chunks is None or type(tensor) is SplitTensor or tensor.layout is not torch.strided:
        return tensor
    return SplitTensor.of(chunks.split(tensor, axis), axis, chunks)


@never_compiled
def _whole(tensor: Tensor) -> Tensor:
    return tensor.whole() if isinstance(tensor, SplitTensor) else tensor


def _attributes(module: nn.Module) -> dict[int, Tensor]:
    values = [each for each in vars(module).values() if isinstance(each, Tensor | list | dict)]
    return {id(tensor): tensor for tensor in trees.tensors(values)}


@dataclass
class _Tokenwise:
    """A module runs on plain parts, unless the oracle finds that it mixes tokens after all."""

    oracle: Oracle | None
    mixes: bool = False

    @torch.compiler.disable(recursive=False)
    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._mixes(module, call, (args, kwargs)):
            return call(*args, **kwargs)
        return tokenwise(internals.as_compiled_here(call), args, kwargs, module.modules())

    @never_compiled
    def _mixes(self, module: nn.Module, call: Call, inputs: Any) -> bool:
        """Compare a call on a few tokens with calls on two halves of them."""
        like: Any = next(trees.tensors(inputs), None)
        is_split = isinstance(like, SplitTensor) and all(like.chunks.lengths)
        if self.oracle is None or self.mixes or not is_split or type(like.parts()[0]) is not Tensor:
            return self.mixes
        if not self.oracle.is_due(module.training):
            return False
        axis = like.axis
        if any(
            t.shape[axis : axis + 1] != like.shape[axis : axis + 1] for t in trees.tensors(inputs)
        ):
            self.mixes = True  # an argument is not for each token
            return True

        def few(tensor: Tensor) -> Tensor:
            part = parts_along(tensor.detach(), axis, like.chunks)[0]
            return part.narrow(axis, 0, min(part.shape[axis], _TRIED_TOKENS))

        def in_halves(*args: Any, **kwargs: Any) -> Tensor:
            kept = _attributes(module)
            halves = [
                trees.map_tensors(lambda t: t.tensor_split(2, axis)[index], (args, kwargs))  # noqa: B023
                for index in range(2)
            ]
            outputs = [call(*args, **kwargs) for args, kwargs in halves]
            if kept.keys() != _attributes(module).keys():
                raise ConversionError("It keeps a tensor, such as a loss, which needs all tokens.")
            return torch.cat(outputs, axis)

        try:
            tried = trees.map_tensors(few, inputs)
            verdict = self.oracle.check(module, tried, call, in_halves, lambda _, whole, __: whole)
        except ConversionError:
            self.mixes = True
            return True
        self.mixes = verdict.failure is not None
        if not self.mixes:
            self.oracle.conclude(module.training, verdict, (), ())
        return self.mixes


class _FeedForward(_Tokenwise):
    """In a compiled block, an MLP runs on plain parts, and so becomes one graph."""

    @torch.compiler.disable(recursive=False)
    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        compiled = internals.as_compiled_here(call)
        if compiled is call or len(args) != 1 or kwargs or not self._fits(module, call, args[0]):
            return call(*args, **kwargs)
        return self._run(module, compiled, args[0])

    @never_compiled
    def _fits(self, module: nn.Module, call: Call, hidden: object) -> bool:
        if not isinstance(hidden, SplitTensor) or hidden.axis == hidden.ndim - 1:
            return False
        # Hooks must see whole shapes, and other handlers may have a weight to fetch.
        for part in list(module.modules())[1:]:
            is_unit = internals.CALL_METHOD in vars(part)
            others = [each for each in handlers(part) if type(each) is not _Tokenwise]
            if is_unit or others or internals.has_hooks(part):
                return False
        if any(isinstance(param, DTensor) for param in module.parameters()):
            return False
        return all(hidden.chunks.lengths) and not self._mixes(module, call, ((hidden,), {}))

    @never_compiled
    def _run(self, module: nn.Module, compiled: Call, hidden: SplitTensor) -> Tensor:
        with contextlib.ExitStack() as stack:
            for part in filter(handlers, list(module.modules())[1:]):
                stack.enter_context(bypassed(part, lambda call: call))
            return tokenwise(hidden.chunks.drawing(compiled), (hidden,), {}, module.modules())


@dataclass(frozen=True)
class _Embedding:
    """Within a call of the model, an embedding looks up only this rank's tokens."""

    chunks: Chunks

    @never_compiled
    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        in_model = running.chunks is not None or internals.graph_task() != -1
        if in_model and args and isinstance(args[0], Tensor) and args[0].ndim == 2:
            args = _split(args[0], 1, self.chunks), *args[1:]
        return call(*args, **kwargs)


@dataclass
class _ContextBlock:
    """A block splits a whole input. It, or its child, gets all tokens if a kernel needs them."""

    name: str
    chunks: Chunks | None  # None for a child
    gathers: bool = False

    @torch.compiler.disable(recursive=False)
    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self.gathers:
            args, kwargs = trees.map_tensors(_whole, (args, kwargs))
        elif self.chunks and args and isinstance(args[0], Tensor) and args[0].ndim == 3:
            args = _split(args[0], 1, self.chunks), *args[1:]
        outer, running.module = running.module, self.name
        try:
            return call(*args, **kwargs)
        except TokensNeeded:
            if self.gathers:
                raise
            self.gathers = True
            return self(module, call, *args, **kwargs)
        finally:
            running.module = outer


@dataclass(frozen=True)
class _Outermost:
    """Around the model, and each module that holds its blocks."""

    chunks: Chunks

    @torch.compiler.disable(recursive=False)
    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if running.chunks is not None:
            return call(*args, **kwargs)
        running.chunks = self.chunks
        try:
            output = call(*args, **kwargs)
            # Outputs are what an inference is for, and one rank alone may go on to read them.
            has_loss = any(tensor.ndim == 0 for tensor in trees.tensors(output))
            is_inference = not (torch.is_grad_enabled() or has_loss)
            return trees.map_tensors(_whole, output) if is_inference else output
        finally:
            running.chunks = None
