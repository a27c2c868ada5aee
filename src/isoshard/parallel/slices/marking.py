"""Making parameters slices, and keeping them so when torch replaces parameters."""

from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from isoshard.parallel.collectives import lengths_of, ranks_of, split_between
from isoshard.parallel.slices.by_hand import watch_collectives
from isoshard.parallel.slices.dispatch import Slice, SliceParameter, set_mark
from isoshard.parallel.slices.mark import Mark, mark_of
from isoshard.parallel.slices.saving import fit_state
from isoshard.runtime import internals, marks
from isoshard.runtime.wrapping import Call, wrap
from isoshard.transport import Group


def mark_sharded(param: Tensor, dim: int, group: ProcessGroup | None = None) -> None:
    """Declare `param` to be this rank's slice along `dim`, the ranks of `group` being in order.

    `shard`, clipping, checkpoints and `check` then treat the slices as one parameter. They may
    differ in length. All ranks of the group make the call, before `shard`.
    """
    if not isinstance(param, nn.Parameter) or isinstance(param, DTensor):
        raise TypeError(
            f"mark_sharded takes a plain nn.Parameter, before `shard`; got {type(param).__name__}."
        )
    ranks, dim = ranks_of(group), checked_dim(param, dim)
    if len(ranks) > 1:
        split = split_between(ranks, dim, [lengths_of(param, Group.of(ranks), dim)])
        make_slice(param, split, "a parameter given to mark_sharded", role="manual")


def make_slice(param: Tensor, split: marks.Slicing, name: str, **details: Any) -> None:
    if len(split.ranks) > 1:
        watch_collectives()
    _mark_parameter(param, Mark(name, split, split.dim - param.ndim, **details))


def _mark_parameter(param: Tensor, mark: Mark) -> None:
    marks.set_split(param, mark.split)
    if type(set_mark(param, mark)) is Slice:  # `nn.Parameter(a_slice)` keeps the class
        param.__class__ = SliceParameter


def checked_dim(tensor: Tensor, dim: int) -> int:
    if not isinstance(tensor, Tensor) or isinstance(tensor, DTensor):
        raise TypeError(f"Expected a plain tensor; got {type(tensor).__name__}.")
    if not -tensor.ndim <= dim < tensor.ndim:
        raise IndexError(f"A tensor of shape {list(tensor.shape)} has no dimension {dim}.")
    return dim % tensor.ndim


def keep_marks(module: nn.Module) -> None:
    """Carry the module's marks through `to_empty` and `load_state_dict(assign=True)`."""
    found = {name: mark_of(param) for name, param in module.named_parameters(recurse=False)}
    keeper = _Keeper({name: mark for name, mark in found.items() if mark is not None})
    wrap(module, keeper.convert, method=internals.CONVERT_METHOD)
    module.register_load_state_dict_pre_hook(fit_state)
    module.register_load_state_dict_post_hook(keeper.restore)


class _Keeper:
    def __init__(self, by_name: dict[str, Mark]) -> None:
        self._by_name = by_name

    def convert(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        self.restore(module)
        return result

    def restore(self, module: nn.Module, incompatible: object = None) -> None:
        for name, param in module.named_parameters(recurse=False):
            if mark := self._by_name.get(name):
                _mark_parameter(param, mark)
