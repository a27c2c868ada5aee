"""Whole weights, a bucket at a time."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from isoshard.checkpoint import adapters, calls, conversions, huggingface, merging
from isoshard.checkpoint.casting import Cast
from isoshard.checkpoint.channel import WeightChannel, Weights
from isoshard.checkpoint.errors import agreed
from isoshard.checkpoint.names import Contents, Renamer
from isoshard.checkpoint.snapshot import require_values
from isoshard.checkpoint.transfer import wholes
from isoshard.layout import cuts
from isoshard.runtime import internals, marks
from isoshard.sharding import (
    as_parameter,
    by_placement,
    is_foreign,
    local_values,
    refuse_packed,
    together,
)
from isoshard.transport import Group

BUCKET_BYTES = 64 << 20
Stream = Iterator[tuple[str, Tensor]]


def stream_weights(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    dst: int | None = None,
    to: WeightChannel | None = None,
    merge_lora: bool | None = None,
    original_format: bool = False,
    bucket_bytes: int = BUCKET_BYTES,
) -> Stream:
    """Yield each parameter and persistent buffer, whole, as `(name, tensor)`.

    All ranks iterate to the end. Names are those of the model without DDP, torch.compile or peft
    around it. Tensors are on the compute device, and are the consumer's to keep.

    Args:
        dtype: Cast floating-point tensors to this, but for those that `from_pretrained` would not.
        dst: Yield only on this rank. The others still iterate, and get nothing.
        to: Send rollout processes what they ask for, in their dtypes, straight from the shards.
            The call then returns when they have it all, and yields nothing.
        merge_lora: Yield the base model's weights with the active adapters folded in. With `to`,
            a model that has adapters must say which it means.
        original_format: Yield the tensors that `export` writes, and so merge adapters too.
        bucket_bytes: Gather this much at a time, or one tensor if that is larger.
    """
    calls.check_model(model, dtype)
    if dst is not None and dst not in range(dist.get_world_size() if dist.is_initialized() else 1):
        raise ValueError(f"dst must be the number of a rank, or None for all; got {dst!r}.")
    if bucket_bytes < 0:
        raise ValueError(f"bucket_bytes can't be negative; got {bucket_bytes}.")
    if to is not None and not (isinstance(to, WeightChannel) and dtype is None and dst is None):
        raise TypeError("`to` takes a WeightChannel, and no dtype or dst: its rollouts choose.")

    def begin() -> tuple[Group, WholeWeights]:
        with calls.without_autograd():
            ranks = together("stream_weights", model.parameters()) or Group.alone()
            if to is not None and ranks.size == 1 < len(to.trainer_ranks):  # under DDP or FSDP2
                ranks = Group.of(to.trainer_ranks)
            ranks.require_equal(
                (dtype, dst, to is None, bool(merge_lora), original_format, bucket_bytes),
                "Ranks passed different arguments to stream_weights. Pass the same on all.",
            )
            with agreed(ranks):
                if dst is not None and ranks.size > 1 and dst not in ranks.ranks:
                    raise ValueError(f"dst={dst} is not one of the ranks that hold this model.")
                merge = True if original_format else merge_lora
                # A rollout that asks only for the base weights would never see any training.
                if to is not None and merge is None and adapters.adapter_names(model):
                    raise ValueError(
                        "This model has adapters. Pass merge_lora=True to fold them into the "
                        "weights, or False if the rollouts ask for them by name."
                    )
                weights = WholeWeights(model, dtype, merge=bool(merge))
                if original_format:
                    weights.as_in_files(convert=True)
        return ranks, weights

    def generate() -> Stream:
        ranks, weights = begin()
        yield from weights.stream(ranks, "stream_weights", bucket_bytes, dst)

    if to is None:
        return generate()
    with to.closed_on_error():
        ranks, weights = begin()
        blanks = weights.blanks()
    to.serve(ranks, blanks, weights.in_place(ranks, bucket_bytes), bucket_bytes)
    return iter(())


@dataclass(eq=False)
class _Item:
    """Tensors that are gathered together, and the weights that come of them."""

    inputs: list[Tensor]
    outputs: dict[str, Tensor]  # by name, the input whose shape and dtype each has
    layer: tuple[str, nn.Module] | None = None  # whose adapters are merged, after its name


class WholeWeights:
    """The whole weights that a model can give. Only `stream` and `in_place` are collective."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, *, merge: bool) -> None:
        self._model, self._cast = model, Cast(model, dtype)
        self._items = _items_of(model, merge)
        self._convert: Callable[[Stream], Stream] = iter
        self._only_renames: Callable[[str], bool] = lambda name: True
        self.tied = True  # whether `from_pretrained` may tie weights again

    @property
    def state(self) -> dict[str, Tensor]:
        return {name: like for item in self._items for name, like in item.outputs.items()}

    def as_in_files(self, *, convert: bool) -> None:
        """Leave out what files do, and with `convert` give the tensors of `save_pretrained`."""
        homes = {name: item for item in self._items for name in item.outputs}
        inner = huggingface.pretrained(self._model)
        ties = getattr(inner, "all_tied_weights_keys", None) or {}
        ties = {name: source for name, source in ties.items() if name in homes and source in homes}
        # An adapter may have parted them.
        self.tied = all(homes[name] is homes[source] for name, source in ties.items())
        omitted = set(ties) if self.tied else set()
        if convert:
            omitted.update(huggingface.never_saved(self._model))
        for name in omitted & homes.keys():
            del homes[name].outputs[name]
        # Widest first, as in a file: a mounted bucket can't seek while it writes.
        self._items.sort(key=lambda item: -max((d.itemsize for d in self._dtypes(item)), default=0))
        if inner is not None and convert:
            self._convert = to_files = conversions.ToFiles(inner, self.state)
            self._only_renames = to_files.only_renames

    def blanks(self) -> dict[str, Tensor]:
        """What `stream` will yield, in its order, on `meta`."""
        blanks = (
            (name, torch.empty(like.shape, dtype=self._cast(name, like), device="meta"))
            for name, like in self.state.items()
        )
        return dict(self._convert(blanks))

    def stream(self, ranks: Group, call: str, bucket_bytes: int, dst: int | None) -> Stream:
        """All ranks exhaust this. It yields on the rank `dst`, or on all."""
        weights = self._in_buckets(ranks, call, self._items, bucket_bytes)
        try:
            if dst in (None, marks.this_rank()):
                # Not `yield from`, which would close `weights`.
                for pair in self._convert(weights):  # noqa: UP028
                    yield pair
        except GeneratorExit:
            if dst is None:
                raise
        for _ in weights:  # the other ranks can't know that the consumer has stopped
            pass

    def in_place(self, ranks: Group, bucket_bytes: int) -> Iterator[Weights]:
        """First the weights that can stay sharded, and then buckets of whole, computed ones."""
        sharded, computed = {}, []
        for item in self._items:
            is_plain = item.layer is None and not is_foreign(item.inputs[0])
            if is_plain and all(map(self._only_renames, item.outputs)):
                sharded.update(item.outputs)
            else:
                computed.append(item)
        yield dict(self._convert(iter(sharded.items())))
        bucket, nbytes = {}, 0
        wholes = self._in_buckets(ranks, "stream_weights", computed, bucket_bytes)
        for name, tensor in self._convert(wholes):
            bucket[name], nbytes = tensor, nbytes + tensor.nbytes
            if nbytes >= bucket_bytes:
                yield bucket
                bucket, nbytes = {}, 0
        yield bucket

    def _in_buckets(self, ranks: Group, call: str, items: list[_Item], bucket_bytes: int) -> Stream:
        # Ranks meet before each bucket, for which one parameter of each placement is enough.
        samples = [group[0] for group in by_placement(self._model.parameters())]
        params, stepped = set(self._model.parameters()), False

        def notice(optimizer: Optimizer, *arguments: object) -> None:
            nonlocal stepped
            stepped |= any(p in params for group in optimizer.param_groups for p in group["params"])

        sizes = [sum(t.shape.numel() * t.dtype.itemsize for t in i.inputs) for i in items]
        with register_optimizer_step_post_hook(notice):
            for number, run in enumerate(cuts.merge([(None, n) for n in sizes], bucket_bytes)):
                if stepped:
                    raise RuntimeError(
                        f"An optimizer stepped inside the loop of {call}, which would mix old and "
                        "new weights. Finish the loop first."
                    )
                together(f"{call} (bucket {number})", samples)
                ready = self._gather(ranks, [items[index] for index in run])
                while ready:
                    yield ready.pop()

    @calls.without_autograd()
    def _gather(self, ranks: Group, bucket: list[_Item]) -> list[tuple[str, Tensor]]:
        """The bucket's weights, last first."""
        asked = []
        for item in bucket:
            # Cast before sending, unless adapters are to be merged in the model's own precision.
            dtypes = self._dtypes(item)
            early = dtypes.pop() if item.layer is None and len(dtypes) == 1 else None
            asked += [(tensor, early or tensor.dtype) for tensor in item.inputs]
        gathered, ready = iter(wholes(ranks, asked)), []
        for item in bucket:
            inputs = {tensor: next(gathered) for tensor in item.inputs}
            merged = merging.merged(*item.layer, inputs) if item.layer else {}
            for name, like in item.outputs.items():
                value = merged[name] if item.layer else inputs[like]
                ready.append((name, value.to(self._cast(name, like))))
        return ready[::-1]

    def _dtypes(self, item: _Item) -> set[torch.dtype]:
        return {self._cast(name, like) for name, like in item.outputs.items()}


def _items_of(model: nn.Module, merge: bool) -> list[_Item]:
    refuse_packed(model, "Writing or streaming whole weights")
    homes, added = {}, set()
    if merge:
        rename, added = Renamer(model), adapters.adapter_names(model)
        for path, layer in merging.layers(model).items():
            name, state = rename(path), merging.base_state(layer)
            inputs = [as_parameter(tensor) for tensor in (*layer.parameters(), *layer.buffers())]
            outputs = {f"{name}.{key}": as_parameter(value) for key, value in state.items()}
            homes[name] = _Item(inputs, outputs, (name, layer))
    state = Contents.of(model).state
    for name, original, is_active in adapters.copies(model):
        value = state.pop(name)
        if is_active:
            state[original] = value
    items: dict[object, _Item] = {}
    for name, value in state.items():
        if not isinstance(value, Tensor) or name.endswith(internals.EXTRA_STATE_KEY):
            continue
        ancestors = itertools.accumulate(name.split("."), "{}.{}".format)
        if item := next((homes[path] for path in ancestors if path in homes), None):
            items[item] = item
        elif name not in added:
            items.setdefault(id(value), _Item([value], {})).outputs[name] = value
    for item in items.values():
        for tensor in item.inputs:
            require_values(tensor, local_values(tensor), next(iter(item.outputs), ""))
    return list(items.values())
