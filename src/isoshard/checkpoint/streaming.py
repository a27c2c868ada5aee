"""Whole weights, a bucket at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from isoshard.checkpoint import adapters, conversions, huggingface, merging
from isoshard.checkpoint.arguments import without_autograd
from isoshard.checkpoint.casting import Cast
from isoshard.checkpoint.errors import agreed
from isoshard.checkpoint.names import Contents, Renamer
from isoshard.checkpoint.snapshot import require_values
from isoshard.checkpoint.transfer import wholes
from isoshard.runtime import internals, marks
from isoshard.sharding import as_parameter, by_placement, local_values, refuse_packed, together
from isoshard.transport import Group

BUCKET_BYTES = 64 << 20


@dataclass(eq=False)
class Item:
    """Tensors that are gathered together, and the weights that come of them."""

    inputs: list[Tensor]
    # By name: the input whose shape and dtype it has, and its key in a merged layer, if any.
    outputs: dict[str, tuple[Tensor, str | None]] = field(default_factory=dict)
    layer: tuple[str, nn.Module] | None = None  # whose adapters are merged, after its path

    @property
    def nbytes(self) -> int:
        return sum(t.shape.numel() * t.dtype.itemsize for t in self.inputs)


class AsSaved:
    """The weights that `save_pretrained` writes, or without `convert` the model's own."""

    def __init__(self, model: nn.Module, cast: Cast, *, convert: bool) -> None:
        self.items = items_of(model, merge=True)
        homes = {name: item for item in self.items for name in item.outputs}
        inner = huggingface.pretrained(model)
        ties = getattr(inner, "all_tied_weights_keys", None) or {}
        ties = {name: source for name, source in ties.items() if name in homes and source in homes}
        # `from_pretrained` ties weights again, unless an adapter has parted any.
        self.tied = all(homes[name] is homes[source] for name, source in ties.items())
        omitted = {
            *(ties if self.tied else ()),
            *(huggingface.never_saved(model) if convert else ()),
        }
        for name in omitted & homes.keys():
            del homes[name].outputs[name]
        # Widest first, as in a file: a mounted bucket can't seek while it writes.
        self.items.sort(key=lambda item: -_itemsize(item, cast))
        self._cast = cast
        self._state = {n: like for item in self.items for n, (like, _) in item.outputs.items()}
        self._to_files = conversions.ToFiles(inner, self._state) if inner and convert else iter

    def convert(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """From the stream of `items`."""
        return self._to_files(weights)

    def blanks(self) -> dict[str, Tensor]:
        """What `convert` will yield, in its order, on `meta`."""
        return dict(
            self.convert(
                (name, torch.empty(t.shape, dtype=self._cast(name, t), device="meta"))
                for name, t in self._state.items()
            )
        )


def _itemsize(item: Item, cast: Cast) -> int:
    return max((cast(name, like).itemsize for name, (like, _) in item.outputs.items()), default=0)


def stream_weights(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    dst: int | None = None,
    merge_lora: bool = False,
    original_format: bool = False,
    bucket_bytes: int = BUCKET_BYTES,
) -> Iterator[tuple[str, Tensor]]:
    """Yield each parameter and persistent buffer, whole, as `(name, tensor)`.

    All ranks iterate to the end. Names are those of the model without DDP, torch.compile or peft
    around it. Tensors are on the compute device, and are the consumer's to keep.

    Args:
        dtype: Cast floating-point tensors to this, but for those that `from_pretrained` would not.
        dst: Yield only on this rank. The others still iterate, and get nothing.
        merge_lora: Yield the base model's weights with the active adapters folded in.
        original_format: Yield the tensors that `export` writes, and so merge adapters too.
        bucket_bytes: Gather this much at a time, or one tensor if that is larger.
    """
    check_arguments(model, dtype)
    if dst is not None and dst not in range(dist.get_world_size() if dist.is_initialized() else 1):
        raise ValueError(f"dst must be the number of a rank, or None for all; got {dst!r}.")
    if bucket_bytes < 0:
        raise ValueError(f"bucket_bytes can't be negative; got {bucket_bytes}.")

    @without_autograd()
    def start() -> tuple[Iterator[tuple[str, Tensor]], AsSaved | None]:
        ranks = together("stream_weights", model.parameters()) or Group.alone()
        ranks.require_equal(
            (dtype, dst, merge_lora, original_format, bucket_bytes),
            "Ranks passed different arguments to stream_weights. Pass the same on all.",
        )
        with agreed(ranks):
            if dst is not None and ranks.size > 1 and dst not in ranks.ranks:
                raise ValueError(f"dst={dst} is not one of the ranks that hold this model.")
            cast = Cast(model, dtype)
            saved = AsSaved(model, cast, convert=True) if original_format else None
            items = saved.items if saved else items_of(model, merge=merge_lora)
        return stream(ranks, "stream_weights", model, items, cast, bucket_bytes), saved

    def generate() -> Iterator[tuple[str, Tensor]]:
        weights, saved = start()
        try:
            if dst in (None, marks.this_rank()):
                # Not `yield from`, which would close `weights`.
                for pair in saved.convert(weights) if saved else weights:  # noqa: UP028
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
    refuse_packed(model, "Writing or streaming whole weights")
    layers = merging.layers(model) if merge else {}
    contents, rename = Contents.of(model), Renamer(model)
    added = adapters.adapter_names(model) if merge else ()
    homes = {rename(path): _merged_item(path, rename(path), each) for path, each in layers.items()}
    items: dict[object, Item] = {}
    for name, value in adapters.active_state(model, contents.state).items():
        if not isinstance(value, Tensor) or name.endswith(internals.EXTRA_STATE_KEY):
            continue
        ancestors = itertools.accumulate(name.split("."), "{}.{}".format)
        if item := next((homes[path] for path in ancestors if path in homes), None):
            items[item] = item
        elif name not in added:
            items.setdefault(id(value), Item([value])).outputs[name] = value, None
    for item in items.values():
        for tensor in item.inputs:
            require_values(tensor, local_values(tensor), next(iter(item.outputs), ""))
    return list(items.values())


def _merged_item(path: str, name: str, layer: nn.Module) -> Item:
    inputs = [as_parameter(tensor) for tensor in (*layer.parameters(), *layer.buffers())]
    state = merging.base_state(layer)
    outputs = {f"{name}.{key}": (as_parameter(value), key) for key, value in state.items()}
    return Item(inputs, {**outputs}, (path, layer))


def stream(
    ranks: Group,
    call: str,
    model: nn.Module,
    items: Sequence[Item],
    cast: Cast,
    bucket_bytes: int,
) -> Iterator[tuple[str, Tensor]]:
    # Ranks meet before each bucket, for which one parameter of each placement is enough.
    samples = [group[0] for group in by_placement(model.parameters())]
    params, stepped = set(model.parameters()), False

    def notice(optimizer: Optimizer, *arguments: object) -> None:
        nonlocal stepped
        stepped |= any(p in params for group in optimizer.param_groups for p in group["params"])

    with register_optimizer_step_post_hook(notice):
        for number, bucket in enumerate(_buckets(items, bucket_bytes)):
            if stepped:
                raise RuntimeError(
                    f"An optimizer stepped inside the loop of {call}, which would mix old and new "
                    "weights. Finish the loop first."
                )
            together(f"{call} (bucket {number})", samples)
            ready = _gather(ranks, bucket, cast)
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
def _gather(ranks: Group, bucket: list[Item], cast: Cast) -> list[tuple[str, Tensor]]:
    """The bucket's weights, last first."""
    asked = []
    for item in bucket:
        for tensor in item.inputs:
            # Cast before sending, unless adapters are to be merged in the model's own precision.
            dtypes = {cast(name, tensor) for name in item.outputs}
            early = item.layer is None and len(dtypes) == 1
            asked.append((tensor, dtypes.pop() if early else tensor.dtype))
    gathered, ready = iter(wholes(ranks, asked)), []
    for item in bucket:
        inputs = {tensor: next(gathered) for tensor in item.inputs}
        merged = merging.merged(*item.layer, inputs) if item.layer is not None else {}
        for name, (like, key) in item.outputs.items():
            value = inputs[like] if key is None else merged[key]
            ready.append((name, value.to(cast(name, like))))
    return ready[::-1]
