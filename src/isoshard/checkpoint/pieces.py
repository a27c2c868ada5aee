"""Which boxes of a tensor this rank holds."""

from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.layout.boxes import Box
from isoshard.runtime import marks
from isoshard.sharding.slot import slot_of


def is_spread(tensor: Tensor) -> bool:
    """Whether ranks hold parts of one tensor. Otherwise each has its own, which may differ."""
    marked = slot_of(tensor) is not None or marks.split_of(tensor) is not None
    return marked or isinstance(tensor, DTensor)


def local_values(tensor: Tensor) -> Tensor:
    slot = slot_of(tensor)
    return marks.local(tensor).detach() if slot is None else slot.local


def pieces_of(tensor: Tensor, values: Tensor | None = None) -> list[tuple[Box, Tensor]]:
    """Views of this rank's part of `tensor`, or of `values` cut like it, each with its place in
    the tensor that one process would have. None is empty.
    """
    values = local_values(tensor) if values is None else values
    box, split = _data_parallel_box(tensor), marks.split_of(tensor)
    if split is None:
        return [(box, values)] if box.numel else []
    pieces, passed = [], 0
    for start, stop in split.mine:
        if part := box.overlap(box.along(split.dim, passed, stop - start)):
            first = start + part.start[split.dim] - passed
            place = part.along(split.dim, first, part.shape[split.dim])
            pieces.append((place, values[part.within(box)]))
        passed += stop - start
    return pieces


def _data_parallel_box(tensor: Tensor) -> Box:
    if (slot := slot_of(tensor)) is not None:
        start, stop = slot.cut.span(slot.route.shards.index)
        return Box.around(slot.shape).along(0, start, stop - start) if slot.shape else Box((), ())
    if isinstance(tensor, DTensor):  # FSDP2's, say: ask as torch's checkpoint planners do
        (chunk,) = tensor.__create_chunk_list__()
        return Box(tuple(chunk.offsets), tuple(chunk.sizes))
    return Box.around(tensor.shape)
