"""Slices that have been through pickle or `torch.save`.

Only one rank may be saving, so the file holds that rank's values. It also holds their mark, in
plain types and under an attribute's name, so that loading it needs only torch. Here that attribute
is a property, which makes the tensor a `LoadedSlice`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isoshard.parallel.slices import ops
from isoshard.parallel.slices.dispatch import GO_FIRST, Slice
from isoshard.parallel.slices.mark import LOCAL_REMEDY, Mark, mark_of
from isoshard.parallel.slices.ops import Op
from isoshard.parallel.slices.saving import SAVED, Saved, saved_form
from isoshard.runtime import internals, marks, trees

_ABOUT_MEMORY = (Op.LOCAL, Op.SIZE, Op.POINTER, Op.GRADIENT)


class LoadedSlice(Slice):
    """It becomes a `Slice` when it meets one with the same spans, or is used on its own rank."""

    saved: Saved

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with internals.without_overrides():
            op, kwargs = ops.op_of(func), kwargs or {}
            if op in _ABOUT_MEMORY:
                return func(*args, **kwargs)
            tensors = [t for t in trees.tensors((args, kwargs)) if t.ndim]
            loaded = [t for t in tensors if isinstance(t, LoadedSlice)]
            if op in (Op.ELEMENTWISE, Op.CAST) and len(tensors) == 1:
                return as_loaded(func(*args, **kwargs), loaded[0].saved)
            if op is Op.JOIN and _are_all_slices(tensors):
                return func(*args, **kwargs)
            live = [mark for t in tensors if type(t) is not cls and (mark := mark_of(t))]
            strays = [tensor for tensor in loaded if not tensor.revive(live)]
            compares = op is Op.COMPARE or func in (torch.isclose, Tensor.isclose)
            if strays and compares and not live:  # the caller has cut the other tensor
                return func(*args, **kwargs)
        if strays:
            raise strays[0].error(ops.name_of(func))
        return func(*args, **kwargs)

    def revive(self, live: list[Mark]) -> bool:
        """A mark in use is better than an equal one, since the quick path compares identities."""
        if type(self) is not LoadedSlice:  # it is in the call twice
            return True
        saved = self.saved
        mark = next((each for each in live if saved.fits(each)), None)
        if mark is None and not saved.is_mine():
            return False
        del self.saved
        setattr(self, marks.SLICE, mark or saved.mark)
        self.__class__ = Slice  # type: ignore[assignment]
        return True

    def error(self, call: str) -> RuntimeError:
        return self.saved.mark.error(
            f"`{call}` was given the slice of it that rank {self.saved.rank} saved",
            f"Save with isoshard.save, or save isoshard.full_state_dict(model). {LOCAL_REMEDY}",
        )

    def __create_chunk_list__(self) -> list[Any]:
        if not self.saved.is_mine():
            raise self.error("torch.distributed.checkpoint")
        return super().__create_chunk_list__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self.as_subclass(Tensor).detach().requires_grad_(self.requires_grad)
        return saved_form(values, self.saved).__reduce_ex__(protocol)


def as_loaded(tensor: Any, saved: Saved) -> Any:
    if type(tensor) is Tensor:
        vars(tensor).update({"saved": saved, marks.SLICE: saved.mark})
        tensor.__class__ = LoadedSlice
    return tensor


def _are_all_slices(tensors: list[Tensor]) -> bool:
    """Whether the caller is joining the ranks' files."""
    saved = [tensor.saved for tensor in tensors if isinstance(tensor, LoadedSlice)]
    return len(saved) == len(tensors) and tuple(s.rank for s in saved) == saved[0].mark.split.ranks


def _on_load(tensor: Tensor, fields: Any) -> None:
    as_loaded(tensor, Saved.decode(fields))


GO_FIRST.add(LoadedSlice)
internals.allow_foreach(LoadedSlice)
setattr(Tensor, SAVED, property(fset=_on_load))
