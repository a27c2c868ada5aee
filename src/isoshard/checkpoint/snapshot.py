"""What one rank has to save, and which rank writes each piece."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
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

Files = dict[str, dict[str, Tensor]]


@dataclass
class Offer:
    """The boxes of one tensor that a rank could write."""

    part: str  # "weights" or "optimizer": separate files, so that one can be read alone
    dtype: torch.dtype
    shape: Shape
    boxes: list[Box] = field(default_factory=list)


class LocalViews:
    """Views of this rank's tensors, by id. Equal ids on different ranks mean one tensor."""

    def __init__(self, names: Mapping[Tensor, list[str]], ranks: Group) -> None:
        self.offers: dict[str, Offer] = {}
        self._views: dict[tuple[str, Box], Tensor] = {}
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

    def assign(self, offers: Sequence[dict[str, Offer]], prefix: str) -> tuple[Json, Files]:
        """The manifest's table of tensors, and this rank's files. Replicas share the work."""
        tensors: dict[str, Offer] = {}
        holders: dict[tuple[str, Box], list[int]] = defaultdict(list)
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
        table: Json = {
            name: {
                "dtype": values.dtype_name(offer.dtype),
                "shape": list(offer.shape),
                "pieces": [],
            }
            for name, offer in tensors.items()
        }
        files: Files = defaultdict(dict)
        for (name, box), rank in writers.items():
            file = f"{prefix}-{tensors[name].part}-{rank:05}.safetensors"
            table[name]["pieces"].append({"file": file, "start": box.start, "shape": box.shape})
            if rank == self._ranks.index:
                files[file][manifest.key_of(name, box)] = self._views[name, box]
        for name, offer in tensors.items():
            if not is_grid([manifest.box_of(each) for each in table[name]["pieces"]], offer.shape):
                raise MismatchError(
                    f"The ranks' parts of `{name}` don't make up one tensor. Pass the same models "
                    "and optimizers on all ranks, with the same parameters frozen."
                )
        return table, files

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
        if self._ranks.size > 1 and not is_spread(like):
            # Ranks may hold different values. With a checksum in the id, equal ones are saved once.
            name = f"{name}#{tensorfile.fingerprint(local)}"
        while name in self.offers:
            name += "'"
        offer = self.offers[name] = Offer(part, local.dtype, tuple(like.shape))
        for box, view in marks.views_of(local, marks.part_of(as_parameter(like))):
            offer.boxes.append(box)
            self._views[name, box] = view
        return name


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
