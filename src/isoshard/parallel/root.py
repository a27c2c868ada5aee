"""What `tensor_parallel` and `context_parallel` both do to the model as a whole."""

import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from isoshard.parallel import anatomy, collectives, randomness, steps
from isoshard.parallel.audit import Doubts
from isoshard.parallel.tokens import recomputing
from isoshard.runtime import internals, marks, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import init, leave_meta
from isoshard.runtime.errors import ExactnessWarning, MismatchError
from isoshard.runtime.wrapping import Call, wrap
from isoshard.tensor import slices
from isoshard.transport import Group

_SAMPLE = 1024


def group_on(model: nn.Module, mesh: DeviceMesh | None, axis: str) -> tuple[DeviceMesh, Group]:
    """Check that the model can be spread over this axis, and return its ranks."""
    mesh = steps.mesh_with(model, axis, mesh)
    return mesh, Group.of(steps.along(mesh, axis))


def warn_of_split_tokens(option: str) -> None:
    """Strips fix the order of sums over features, and not of those over tokens."""
    warnings.warn(
        f"slices: with {option}, sums over tokens depend on how the ranks divide them. Results "
        f"are right, but may differ in their last bits between layouts. Leave {option} off for "
        "the same bits.",
        ExactnessWarning,
        stacklevel=3,
    )


def compare(model: nn.Module, group: Group, options: object) -> None:
    """Raise on all ranks if they differ in their model or their arguments."""
    facts, tensors = [f"the arguments {options}"], _tensors(model)
    on_meta = group.broadcast({name for name, tensor in tensors.items() if tensor.is_meta})
    for name, tensor in tensors.items():
        place = " on meta" if tensor.is_meta and name in on_meta else ""
        facts.append(f"`{name}` of shape {list(tensor.shape)}, {tensor.dtype}{place}")
    if difference := group.first_difference(facts):
        raise MismatchError(
            f"Ranks differ in what they convert: {difference}. Build the same model, and pass the "
            "same arguments, on all ranks."
        )


def real_on_first(model: nn.Module, group: Group) -> Iterator[tuple[str, Tensor, list[str]]]:
    """The weights and buffers that the first rank has values for, with each rank's device type.

    Slices that differ between these ranks by design are left out.
    """
    tensors = _tensors(model)
    places = group.gather({name: tensor.device.type for name, tensor in tensors.items()})
    for name, tensor in tensors.items():
        kinds, split = [each[name] for each in places], marks.split_of(tensor)
        if kinds[0] != "meta" and not (split and split.ranks == group.ranks):
            yield name, tensor, kinds


def broadcast(tensor: Tensor, group: Group, kind: str) -> None:
    """Give `tensor` the first rank's values. If it is on `meta`, it moves to the device `kind`."""
    if tensor.is_meta:
        leave_meta(tensor, kind)
    local, device = marks.local(tensor).detach(), init()
    if local.numel():
        values = torch.empty_like(local, device=device) if local.is_meta else local.to(device)
        values = values.contiguous()
        collectives.transport(group, device).broadcast(values.view(-1))
        local.copy_(values)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def check_calls(
    model: nn.Module,
    group: Group,
    axis: str,
    entries: Iterable[nn.Module] = (),
    doubts: Doubts | None = None,
) -> None:
    """From now on, check at each outermost call that the ranks were given the same inputs.

    A call may start at the model, at any module around its blocks, or at one of `entries`.
    """
    starts = {model, *entries}
    for name in anatomy.block_lists(model):
        module = model
        for part in name.split("."):
            if isinstance(module, nn.ModuleList | nn.Sequential):
                break  # what lies below is a block, which may be compiled
            if not anatomy.is_list(module := module.get_submodule(part)):
                starts.add(module)
    check = _Root(group, axis, doubts or Doubts())
    for module in starts:
        wrap(module, check)
    steps.record(model, axis, group.ranks)


def refuse_outputs(module: nn.Module, kwargs: dict[str, Any], *options: str) -> None:
    """Hugging Face models collect these from inside, where each rank has only its own part."""
    for option in options:
        if kwargs.get(option) or (
            kwargs.get(option) is None and getattr(vars(module).get("config"), option, False)
        ):
            raise ValueError(
                f"{option} would give only this rank's heads or tokens. Turn it off, or run a "
                "model that has the weights of isoshard.full_state_dict(model)."
            )


class _Root:
    def __init__(self, group: Group, axis: str, doubts: Doubts) -> None:
        self.axis, self._doubts = axis, doubts
        self._group = group
        self._called = False
        self._running = False

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._running or recomputing():
            return call(*args, **kwargs)
        refuse_outputs(module, kwargs, "output_attentions")
        self._check(list(trees.tensors((args, kwargs))))
        self._running = True
        try:
            return call(*args, **kwargs)
        finally:
            self._running = False

    @never_compiled
    def _check(self, inputs: list[Tensor]) -> None:
        group = self._group
        batches, doubts = group.table(self._digest(inputs), self._doubts.is_raised)
        if slices.GATHERING in batches:
            raise MismatchError(
                f"Rank {group.ranks[batches.index(slices.GATHERING)]} is computing with a whole "
                "tensor-parallel weight or gradient, such as its norm, and this rank is not. Do "
                "that on every rank, and print or save on one."
            )
        if len(set(batches)) > 1:
            raise MismatchError(
                f"The {self.axis}-parallel ranks {list(group.ranks)} were given different inputs. "
                "They share one computation: choose the batch by the data-parallel rank alone, "
                "as isoshard.microbatches does."
            )
        self._called, self._doubts.is_raised = True, False
        self._doubts.count += any(doubts)
        randomness.agree(group)

    def _digest(self, tensors: list[Tensor]) -> int:
        """Reading values would synchronize with an accelerator, so there it is done only once."""
        samples = [
            _sample(t)
            for t in tensors
            if t.layout is torch.strided and t.numel() and not (t.is_meta or internals.faking())
            if t.is_cpu or not self._called
        ]
        return zlib.crc32(repr([t.shape for t in tensors]).encode(), randomness.digest(samples))


def _sample(tensor: Tensor) -> Tensor:
    values = marks.local(tensor).detach().flatten()[:: tensor.numel() // _SAMPLE + 1].cpu()
    return internals.as_bytes(values.contiguous())
