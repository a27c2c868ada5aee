"""Sharded tensors in the savers of torch and Hugging Face."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.runtime import internals, marks
from isoshard.runtime.wrapping import Call
from isoshard.tensor import rows


def chunks(tensor: DTensor) -> dict[torch.Size, Tensor]:
    """Views of this rank's values, by their offsets in the whole tensor."""
    views = marks.views_of(rows.local_of(tensor).detach(), marks.part_of(tensor))
    return {torch.Size(box.start): view for box, view in views}


def chunk_list(tensor: DTensor) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return [ChunkStorageMetadata(start, view.shape) for start, view in chunks(tensor).items()]


def write_items(name: str, tensor: DTensor) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    properties = metadata.TensorProperties(tensor.dtype)
    return [
        planner.WriteItem(
            metadata.MetadataIndex(name, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in chunk_list(tensor)
    ]


def pickled(tensor: DTensor) -> Tensor:
    """What `torch.save` writes, which torch alone can load: a whole slice, or a plain DTensor."""
    spec = rows.spec_of(tensor)
    if not rows.is_slice(tensor):
        bare = internals.new_spec(spec.mesh, spec.placements, *spec.tensor_meta)
        return internals.wrap_local(rows.local_of(tensor).detach(), bare)
    # Beside it, a sharded model's other tensors would be one rank's rows, and a layer still cut.
    if spec.mesh.size() > 1 or isinstance(tensor, torch.nn.Parameter):
        raise TypeError(
            f"The model of {rows.describe(spec)} can't be pickled: each rank has only a part of "
            "it. Use isoshard.save, or save isoshard.full_state_dict(model)."
        )
    with torch.no_grad():
        return tensor.full_tensor().cpu()


def takes_state_dict(cls: type) -> bool:
    method = getattr(cls, "save_pretrained", None)
    return callable(method) and "state_dict" in inspect.signature(method).parameters


def save_pretrained(module: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Gather the weights on all ranks. Only the first one goes on to read them, and would hang."""
    given = inspect.signature(type(module).save_pretrained).bind(module, *args, **kwargs)
    if (state := given.arguments.get("state_dict")) is None:
        state = module.state_dict(keep_vars=True)  # so that tied weights stay one tensor
    sharded = {id(value): value for value in state.values() if isinstance(value, DTensor)}
    if not sharded:  # as when a trainer has gathered them, and calls this on one rank
        return call(*args, **kwargs)
    with internals.without_overrides(), torch.no_grad():
        specs = map(rows.spec_of, filter(rows.is_ours, sharded.values()))
        for spec in rows.one_of_each(filter(rows.is_partial, specs)):
            rows.meet(spec, "save_pretrained")
        wholes = {key: rows.gather(value).cpu() for key, value in sharded.items()}
    given.arguments["state_dict"] = {key: wholes.get(id(v), v) for key, v in state.items()}
    return call(*given.args[1:], **given.kwargs)
