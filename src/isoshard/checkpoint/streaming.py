"""Whole weights, a bucket at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isoshard.checkpoint import adapters
from isoshard.checkpoint.arguments import without_autograd
from isoshard.checkpoint.errors import agreed
from isoshard.checkpoint.names import Contents, Renamer, is_adapted
from isoshard.checkpoint.snapshot import require_values
from isoshard.checkpoint.transfer import wholes
from isoshard.runtime import internals, marks
from isoshard.sharding import as_parameter, by_placement, local_values, together
from isoshard.transport import Group

BUCKET_BYTES = 64 << 20


@dataclass(eq=False)
class Item:
    """Tensors that are gathered together, and the weights that come of them."""

    inputs: list[Tensor]
    # By name: the input whose shape and dtype it has, and its key in a merged layer, if any.
    outputs: dict[str, tuple[Tensor, str | None]] = field(default_factory=dict)
    layer: nn.Module | None = None  # whose adapters are merged

    @property
    def nbytes(self) -> int:
        return sum(marks.global_shape(t).numel() * t.dtype.itemsize for t in self.inputs)


def stream_weights(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    dst: int | None = None,
    merge_lora: bool = False,
    bucket_bytes: int = BUCKET_BYTES,
) -> Iterator[tuple[str, Tensor]]:
    """Yield each parameter and persistent buffer, whole, as `(name, tensor)`.

    All ranks iterate to the end. Names are those of the model without DDP, torch.compile or peft
    around it. Tensors are on the compute device, and are the consumer's to keep.

    Args:
        dtype: Cast floating-point tensors to this.
        dst: Yield only on this rank. The others still iterate, and get nothing.
        merge_lora: Yield the base model's weights with the active adapters folded in.
        bucket_bytes: Gather this much at a time, or one tensor if that is larger.
    """
    check_arguments(model, dtype)
    if dst is not None and dst not in range(dist.get_world_size() if dist.is_initialized() else 1):
        raise ValueError(f"dst must be the number of a rank, or None for all; got {dst!r}.")
    if bucket_bytes < 0:
        raise ValueError(f"bucket_bytes can't be negative; got {bucket_bytes}.")

    @without_autograd()
    def start() -> Iterator[tuple[str, Tensor]]:
        ranks = together("stream_weights", model.parameters()) or Group.alone()
        ranks.require_equal(
            (dtype, dst, merge_lora, bucket_bytes),
            "Ranks passed different arguments to stream_weights. Pass the same on all.",
        )
        with agreed(ranks):
            if dst is not None and ranks.size > 1 and dst not in ranks.ranks:
                raise ValueError(f"dst={dst} is not one of the ranks that hold this model.")
            items = items_of(model, merge=merge_lora)
        return stream(ranks, "stream_weights", model, items, dtype, bucket_bytes)

    def generate() -> Iterator[tuple[str, Tensor]]:
        weights = start()
        try:
            if dst in (None, marks.this_rank()):
                for pair in weights:  # noqa: UP028  # `yield from` would close it
                    yield pair
        except GeneratorExit:
            if dst is None:
                raise
        for _ in weights:  # the other ranks can't know that the consumer has stopped
            pass

    return generate()


def check_arguments(model: nn.Module, dtype: torch.dtype | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got a {type(model).__name__}.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, or None; got {dtype!r}.")


def items_of(model: nn.Module, *, merge: bool) -> list[Item]:
    contents, rename = Contents.of(model), Renamer(model)
    state = {
        name: value
        for name, value in adapters.active_state(model, contents.state).items()
        if isinstance(value, Tensor) and not name.endswith(internals.EXTRA_STATE_KEY)
    }
    merging: dict[str, tuple[Item, str]] = {}
    if merge:
        for path, layer in model.named_modules(remove_duplicate=False):
            if not is_adapted(layer) or path.endswith("base_layer"):
                continue
            item = Item([as_parameter(param) for param in layer.parameters()], layer=layer)
            for key, _ in adapters.base_of(layer).named_parameters():
                merging[f"{rename(path)}.{key}"] = item, key
        added = adapters.adapter_names(model)
        state = {name: value for name, value in state.items() if name not in added}
    items: dict[object, Item] = {}
    for name, value in state.items():
        item, inner = merging.get(name) or (Item([value]), None)
        item = items.setdefault(id(value) if inner is None else item, item)
        item.outputs[name] = value, inner
        for tensor in item.inputs:
            require_values(local_values(tensor), name)
    return list(items.values())


def dtype_of(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype is not None and tensor.dtype.is_floating_point else tensor.dtype


def stream(
    ranks: Group,
    call: str,
    model: nn.Module,
    items: Sequence[Item],
    dtype: torch.dtype | None,
    bucket_bytes: int,
) -> Iterator[tuple[str, Tensor]]:
    # Ranks meet before each bucket, for which one parameter of each placement is enough.
    samples = [group[0] for group in by_placement(model.parameters())]
    for number, bucket in enumerate(_buckets(items, bucket_bytes)):
        together(f"{call} (bucket {number})", samples)
        ready = _gather(ranks, bucket, dtype)
        while ready:
            yield ready.pop()


def _buckets(items: Sequence[Item], limit: int) -> Iterator[list[Item]]:
    bucket: list[Item] = []
    total = 0
    for item in items:
        if bucket and total + item.nbytes > limit:
            yield bucket
            bucket, total = [], 0
        bucket.append(item)
        total += item.nbytes
    if bucket:
        yield bucket


@without_autograd()
def _gather(
    ranks: Group, bucket: list[Item], dtype: torch.dtype | None
) -> list[tuple[str, Tensor]]:
    """The bucket's weights, last first."""
    # Cast before sending, unless adapters are to be merged in the model's own precision.
    asked = [
        (t, t.dtype if i.layer is not None else dtype_of(t, dtype))
        for i in bucket
        for t in i.inputs
    ]
    gathered, ready = iter(wholes(ranks, asked)), []
    for item in bucket:
        inputs = {tensor: next(gathered) for tensor in item.inputs}
        merged = adapters.merged(item.layer, inputs) if item.layer is not None else {}
        for name, (like, key) in item.outputs.items():
            value = inputs[like] if key is None else merged[key].to(dtype_of(like, dtype))
            ready.append((name, value))
    return ready[::-1]
