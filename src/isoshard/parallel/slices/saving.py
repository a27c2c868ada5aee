"""Slices in the savers and loaders of torch and Hugging Face."""

from typing import Any

import torch
from torch import Tensor, nn

from isoshard.parallel.slices.mark import Mark, gather, mark_of, meet
from isoshard.runtime import internals, marks
from isoshard.runtime.wrapping import Call

# On a slice that has been through `torch.save`: the spans of the whole that it holds.
_SAVED_SPANS = "_isoshard_saved_spans"


class Checkpointable:
    """The methods by which `torch.distributed.checkpoint` learns where a tensor's values belong."""

    def __create_write_items__(self, fqn: str, tensor: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        shape = _checked_mark(tensor).whole_shape(tensor)
        properties = metadata.TensorProperties(tensor.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(start, view.shape) for start, view in _chunks(self).items()]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return _chunks(self)[index.offset]


def saved_form(values: Tensor, mark: Mark | None) -> Tensor:
    """An ordinary tensor, which `torch.load` accepts, but which `fit_state` can still recognize."""
    if mark is not None and mark.dim is not None:
        vars(values)[_SAVED_SPANS] = mark.split.mine
    return values


def fit_state(module: nn.Module, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    """Let `load_state_dict` take whole tensors as well as slices, but not another rank's slices."""
    for key, param in module.named_parameters(prefix.removesuffix("."), recurse=False):
        mark, value = mark_of(param), state.get(key)
        if mark is None or not isinstance(value, Tensor):
            continue
        if value.shape != param.shape and value.shape == mark.whole_shape(param):
            state[key] = mark.split.cut(value)
        elif vars(value).get(_SAVED_SPANS, mark.split.mine) != mark.split.mine:
            raise mark.error(
                "this state dict holds another rank's slice of it",
                "Save with isoshard.save, or save isoshard.full_state_dict(model).",
            )


def save_pretrained(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Give a Hugging Face model's method the whole tensors."""
    state = dict(kwargs.get("state_dict") or module.state_dict())
    if found := next(filter(None, map(mark_of, state.values())), None):
        meet(found, "save_pretrained")
    wholes: dict[object, Tensor] = {}  # tied weights must stay one tensor
    with internals.without_overrides():
        for key, value in state.items():
            if (mark := mark_of(value)) is not None:
                if mark.name not in wholes:
                    wholes[mark.name] = gather(value, mark).cpu()
                state[key] = wholes[mark.name]
            elif hasattr(value, "full_tensor"):
                state[key] = value.full_tensor().cpu()
    return call(*args, **kwargs | {"state_dict": state})


def _chunks(tensor: Any) -> dict[torch.Size, Tensor]:
    """Views of this rank's values, by their offsets in the whole tensor."""
    part = marks.part_of(tensor, split=_checked_mark(tensor).split_of(tensor))
    views = marks.views_of(marks.local(tensor).detach(), part)
    return {torch.Size(each.start for each in box.slices): view for box, view in views}


def _checked_mark(tensor: Tensor) -> Mark:
    mark = mark_of(tensor)
    assert mark is not None
    if mark.dim is None:
        raise mark.error("a reshaped copy of it can't be saved", "Save it in its own shape.")
    return mark
