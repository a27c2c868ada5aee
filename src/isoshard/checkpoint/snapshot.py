"""What one rank has to save, and which rank writes each piece."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.checkpoint import manifest, tensorfile, values
from isoshard.checkpoint.values import Json
from isoshard.layout.boxes import Box, Shape, is_grid
from isoshard.runtime import marks
from isoshard.runtime.absent import Absent, holder_of
from isoshard.runtime.errors import MismatchError
from isoshard.sharding import as_parameter, is_spread, local_values
from isoshard.transport import Group

Piece = tuple[str, Box]  # of the tensor with this id


@dataclass
class Offer:
    """The boxes of one tensor that a rank could write."""

    part: str  # "weights" or "optimizer": separate files, so that one can be read alone
    dtype: torch.dtype
    shape: Shape
    boxes: list[Box] = field(default_factory=list)


class _Provisional(str):
    """The id of a tensor that may differ between ranks, until `settle` has read its values."""


class LocalViews:
    """Views of this rank's tensors, by id. Equal ids on different ranks mean one tensor."""

    def __init__(self, names: Mapping[Tensor, list[str]], ranks: Group) -> None:
        self.offers: dict[str, Offer] = {}
        self.views: dict[Piece, Tensor] = {}
        self._names = names  # of the saved parameters
        self._ranks = ranks
        self._seen: dict[int, tuple[Tensor, str]] = {}

    def value(self, value: object, name: str, part: str = "weights") -> Json:
        keep = functools.partial(self._keep, part=part)
        return values.encode(value, name, keep, self._cut_like)

    def state(self, value: object, name: str) -> Json:
        """An entry of a model's state dict."""
        if isinstance(value, Tensor) and is_spread(value):
            return {"tensor": self._keep(value, name, "weights")}
        return self.value(value, name)

    def like(self, param: Tensor, local: Tensor, name: str, part: str) -> Json:
        """A tensor that is cut as `param` is, given this rank's part."""
        if not is_spread(param):
            return self.value(local, name, part)
        return {"tensor": self._add(name, part, param, marks.local(local).detach())}

    def spread(self) -> dict[str, Offer]:
        """The offers whose ids need no settling."""
        return {k: offer for k, offer in self.offers.items() if not isinstance(k, _Provisional)}

    def settle(self, report: Json) -> Json:
        """Add checksums to the provisional ids, here and in `report`, so that ranks' equal tensors
        are saved once. Only this reads the views, and so waits for their device.
        """
        final = {}
        for name, offer in self.offers.items():
            if isinstance(name, _Provisional):
                whole = self.views.get((name, Box.around(offer.shape)))
                if whole is None:  # It has no elements.
                    whole = torch.empty(offer.shape, dtype=offer.dtype, device="cpu")
                final[name] = f"{name}#{tensorfile.fingerprint(whole)}"

        def renamed(node: Json) -> Json:
            if isinstance(node, dict):
                return {key: renamed(each) for key, each in node.items()}
            if isinstance(node, list):
                return list(map(renamed, node))
            return final[node] if isinstance(node, _Provisional) else node

        self.offers = {renamed(name): offer for name, offer in self.offers.items()}
        self.views = {(renamed(name), box): view for (name, box), view in self.views.items()}
        return renamed(report)

    def _cut_like(self, tensor: Tensor, name: str) -> str | None:
        """Parameters that are cut alike here may not be on another layout, so names count too."""
        alike = self._by_cut.get(_cut_of(tensor), [])
        named = (each for each in alike if repr(each.partition("/")[2]) in name)
        return next(named, alike[0] if alike else None)

    @functools.cached_property
    def _by_cut(self) -> dict[object, list[str]]:
        found: dict[object, list[str]] = defaultdict(list)
        for param, names in self._names.items():
            found[_cut_of(param)] += names
        return found

    def _keep(self, tensor: Tensor, name: str, part: str) -> str:
        if id(tensor) not in self._seen:
            self._seen[id(tensor)] = tensor, self._add(name, part, tensor, local_values(tensor))
        return self._seen[id(tensor)][1]

    def _add(self, name: str, part: str, like: Tensor, local: Tensor) -> str:
        require_values(like, local, name)
        while name in self.offers:
            name += "'"
        if self._ranks.size > 1 and not is_spread(like):
            name = _Provisional(name)
        offer = self.offers[name] = Offer(part, local.dtype, tuple(like.shape))
        for box, view in marks.views_of(local, marks.part_of(as_parameter(like))):
            offer.boxes.append(box)
            self.views[name, box] = view
        return name


def assign(offers: Sequence[dict[str, Offer]]) -> dict[Piece, int]:
    """The rank that writes each piece. Replicas share the work."""
    tensors: dict[str, Offer] = {}
    holders: dict[Piece, list[int]] = defaultdict(list)
    for rank, offered in enumerate(offers):
        for name, offer in offered.items():
            first = tensors.setdefault(name, offer)
            if (first.dtype, first.shape) != (offer.dtype, offer.shape):
                raise MismatchError(
                    f"`{name}` is {first.dtype} {[*first.shape]} on one rank and {offer.dtype} "
                    f"{[*offer.shape]} on another. Pass the same models on all ranks."
                )
            for box in offer.boxes:
                holders[name, box].append(rank)
    sizes = {(name, box): box.numel * tensors[name].dtype.itemsize for name, box in holders}
    loads, writers = [0] * len(offers), dict.fromkeys(holders, 0)
    for piece in sorted(holders, key=lambda piece: (len(holders[piece]), -sizes[piece])):
        writers[piece] = rank = min(holders[piece], key=loads.__getitem__)
        loads[rank] += sizes[piece]
    return writers


def table_of(offers: Sequence[dict[str, Offer]], file_of: Callable[[Piece, int], Json]) -> Json:
    """The manifest's table of tensors, given the file in which a rank would write a piece."""
    table: Json = {
        name: {"dtype": values.dtype_name(offer.dtype), "shape": list(offer.shape), "pieces": []}
        for offered in offers
        for name, offer in offered.items()
    }
    for (name, box), rank in assign(offers).items():
        file = file_of((name, box), rank)
        table[name]["pieces"].append({"file": file, "start": box.start, "shape": box.shape})
    for name, tensor in table.items():
        if not is_grid(list(map(manifest.box_of, tensor["pieces"])), tuple(tensor["shape"])):
            raise MismatchError(
                f"The ranks' parts of `{name}` don't make up one tensor. Pass the same models "
                "and optimizers on all ranks, with the same parameters frozen."
            )
    return table


def _cut_of(tensor: Tensor) -> object:
    spread = isinstance(tensor, DTensor) and (tensor.device_mesh, tensor.placements)
    return tensor.shape, spread


def require_values(tensor: Tensor, local: Tensor, name: str) -> None:
    """`local` is this rank's part of `tensor`."""
    if isinstance(local, Absent):
        if holder_of(tensor) is None:
            raise local.error()
        return
    if local.is_meta:
        raise ValueError(f"`{name}` is on the meta device. Materialize or load the model first.")
    plain = type(local) is Tensor
    if not plain or local.layout is not torch.strided or local.is_quantized or local.is_nested:
        raise TypeError(
            f"Can't save `{name}`, a {type(local).__name__} of dtype {local.dtype} and layout "
            f"{local.layout}. Convert it to an ordinary tensor."
        )
