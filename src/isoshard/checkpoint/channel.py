"""Weights for rollout processes: each trainer rank sends them the parts that they ask for.

A rollout process sends its requests to every trainer rank. Each rank answers with a list of boxes
and then their values, as often as it needs. It ends with null or a refusal's text, which is
acknowledged. Messages are JSON, never pickles.
"""

import contextlib
import difflib
import json
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from numbers import Integral
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version

from isoshard import sharding
from isoshard.checkpoint.errors import listing
from isoshard.checkpoint.filling import converts
from isoshard.checkpoint.values import dtype_name, dtype_named
from isoshard.layout.boxes import Box
from isoshard.runtime import marks, network
from isoshard.runtime.absent import Absent
from isoshard.runtime.device import preferred_type
from isoshard.runtime.errors import PeerError, is_lost_peer, name_ranks
from isoshard.runtime.job import meet
from isoshard.transport import Group
from isoshard.transport.pair import Pair, Piece

_LEAST_BYTES = 1 << 20  # of a bucket. With 0, each element would be a message
T = TypeVar("T")
Weights = Mapping[str, Tensor]
# By the name of a weight: a request's number, its box of that weight, and the dtype that it wants.
Requests = dict[str, list[tuple[int, Box, torch.dtype]]]


class WeightChannel:
    """Joins a trainer's ranks to rollout processes, which need no process group. All make one.

    Args:
        store: Where they meet, such as a `TCPStore` or a `FileStore`.
        rank: The `trainers` come first, and the `rollouts` follow.
        device: Where weights travel: by default the current accelerator. If any process gives
            "cpu", all use the host, as processes that share an accelerator must.
        timeout: The seconds that a process waits for one that is alive.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        *,
        trainers: int,
        rollouts: int,
        device: torch.device | str | None = None,
        timeout: float = 600,
    ) -> None:
        everyone, patience = range(trainers + rollouts), timedelta(seconds=timeout)
        if min(trainers, rollouts) < 1 or rank not in everyone:
            raise ValueError(
                "trainers and rollouts must be positive, and rank must be below their sum; got "
                f"{trainers}, {rollouts} and {rank}."
            )
        device, address = torch.device(device or preferred_type()), network.address_for(store)
        own_rank = dist.get_rank() if dist.is_initialized() else rank
        entry = json.dumps([trainers, device.type, address, own_rank])
        store, entries = meet(dist.PrefixStore("weights", store), everyone, rank, patience, entry)
        counts, kinds, addresses, ranks = zip(*map(json.loads, entries), strict=True)
        if len(set(counts)) > 1:
            raise ValueError(f"All must pass one number of trainers; they passed {list(counts)}.")
        device = device if len(set(kinds)) == 1 else torch.device("cpu")
        listener = network.listener(network.reachable(address, addresses))
        self.trainer_ranks = tuple(sorted(ranks[:trainers]))  # in their own job
        self._most_peers, self._receives = max(trainers, rollouts), rank >= trainers
        self._pairs: dict[int, Pair] = {}
        self._lost: list[str] = []
        self._finalizer = weakref.finalize(self, _abort, self._pairs)
        for peer in everyone[:trainers] if self._receives else everyone[trainers:]:
            own = dist.PrefixStore(f"{min(rank, peer)}-{max(rank, peer)}", store)
            self._pairs[peer] = Pair(own, int(self._receives), listener, device, patience)

    def close(self) -> None:
        """Disconnect. Processes that wait for this one raise PeerError."""
        self._finalizer()

    @torch.inference_mode()  # which may write to any tensor
    def receive(self, wanted: Mapping[str, Tensor] | Iterable[tuple[Any, ...]]) -> None:
        """Fill tensors in place, while the trainer calls `stream_weights(model, to=channel)`.

        Args:
            wanted: A state dict, or tuples `(name, tensor)` and `(name, tensor, index)`. The tensor
                then gets `weight[index]`, for integers and slices. A DTensor gets this rank's part.
        """
        with self._in_use(receiving=True):
            entries = wanted.items() if isinstance(wanted, Mapping) else wanted
            try:
                asked = [pair for entry in entries for pair in _requests_for(*entry)]
                message: Any = [request for request, _ in asked]
            except TypeError as error:  # the trainer is waiting, and must hear of it
                message = f"something that can't be sent: {error}"
            self._tell(dict.fromkeys(self._pairs, message))
            while (answers := self._hear(self._pairs)) and not self._lost:
                if not isinstance(last := answers[0], list):
                    break
                transfers = {}
                for peer, (limit, boxes) in answers.items():
                    views = [asked[number][1][Box(*box).slices] for number, *box in boxes]
                    transfers[peer] = self._pairs[peer].transfer(
                        [(v, v.dtype) for v in views], limit
                    )
                self._run(transfers)
            if self._lost:
                raise PeerError(f"{self._lost[0]} The tensors may mix old and new weights.")
            self._tell(dict.fromkeys(self._pairs))
        if last is not None:
            raise ValueError(last)

    def serve(
        self, ranks: Group, blanks: Weights, stream: Iterable[Weights], bucket_bytes: int
    ) -> None:
        """A trainer rank's side. `blanks` has the shapes and dtypes of all that `stream` yields."""
        if ranks.ranks != self.trainer_ranks:
            self.close()
            raise ValueError(
                f"The model is on {name_ranks(ranks.ranks)}, and the channel's trainers are "
                f"{name_ranks(self.trainer_ranks)}. Make the channel on all of the model's ranks."
            )
        requests, refusals = {}, {}
        limit = max(bucket_bytes, _LEAST_BYTES) // self._most_peers
        with self._in_use(receiving=False):
            for peer, listed in self._hear(self._pairs).items():
                try:
                    requests[peer] = _checked(listed, blanks)
                except ValueError as error:
                    refusals[peer] = f"The channel's rank {peer} asks for {error}"
            self._tell(refusals)
            self._hear(refusals)
            # Tensors that are not spread may differ between ranks, until they have been gathered.
            holders = ranks.ranks[:1]
            for weights in stream:
                lists, transfers = {}, {}
                for peer in requests.keys() & self._pairs.keys():
                    boxes, pieces = _own_pieces(holders, weights, requests[peer], peer)
                    lists[peer] = limit, boxes
                    transfers[peer] = self._pairs[peer].transfer(pieces, limit)
                self._tell(lists)
                self._run(transfers)
                holders = ranks.ranks
            self._tell(dict.fromkeys(requests))
            self._hear(requests)
        if ranks.size > 1:
            sharding.meet("the end of stream_weights", ranks.ranks)
        for lost, refused in ranks.gather((self._lost, list(refusals.values()))):
            if lost or refused:
                raise PeerError(lost[0]) if lost else ValueError(refused[0])

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Around whatever the peers wait for."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _in_use(self, *, receiving: bool) -> contextlib.AbstractContextManager[None]:
        if receiving != self._receives or not self._finalizer.alive:
            raise RuntimeError(
                f"This channel {'is not for that side' if self._finalizer.alive else 'is closed'}. "
                "On an open one, trainers call stream_weights, and rollouts call receive."
            )
        return self.closed_on_error()

    def _with_each(self, peers: Iterable[int], call: Callable[[int], T]) -> dict[int, T]:
        """The results for the peers that are still there. All go by rank, so none deadlock."""
        results = {}
        for peer in sorted(self._pairs.keys() & peers):
            try:
                results[peer] = call(peer)
            except RuntimeError as error:
                if not is_lost_peer(error):
                    raise
                self._pairs.pop(peer).abort()
                self._lost.append(
                    f"The channel's rank {peer} has died, closed it, or not answered in time. Make "
                    "a new channel on all processes."
                )
        return results

    def _tell(self, messages: Mapping[int, Any]) -> None:
        self._with_each(messages, lambda p: self._pairs[p].send(json.dumps(messages[p]).encode()))

    def _hear(self, peers: Iterable[int]) -> dict[int, Any]:
        return self._with_each(peers, lambda peer: json.loads(self._pairs[peer].receive()))

    def _run(self, transfers: dict[int, Iterator[bool]]) -> None:
        while any(self._with_each(transfers, lambda peer: next(transfers[peer], False)).values()):
            pass


def _abort(pairs: dict[int, Pair]) -> None:
    while pairs:
        pairs.popitem()[1].abort()


def _requests_for(name: str, tensor: Tensor, index: Any = ()) -> list[tuple[Any, Tensor]]:
    """Requests as `_checked` reads them, each with the view that it fills."""
    if not isinstance(name, str) or not isinstance(tensor, Tensor) or tensor.is_meta:
        raise TypeError(f"`{name}` must be a name, with a tensor that is not on the meta device.")
    sharding.before_write([tensor])
    increment_version(tensor)
    items = [_encoded(name, each) for each in (index if isinstance(index, tuple) else [index])]
    if None in items:
        place, sliced = items.index(None), sum(isinstance(each, list) for each in items)
        items[place : place + 1] = [[None, None]] * (tensor.ndim - sliced)
    requests = []
    for box, view in marks.views_of(sharding.local_values(tensor), marks.part_of(tensor)):
        start = list(box.start)
        for dim, each in enumerate(items):
            if isinstance(each, int):  # boxes have all of the weight's dimensions
                view = view.unsqueeze(min(dim, view.ndim))
                start.insert(dim, 0)
        request = name, dtype_name(tensor.dtype), items, tensor.shape, start, view.shape
        requests.append((request, view))
    return requests


def _encoded(name: str, item: Any) -> int | list[int | None] | None:
    """One item of an index, for JSON: an integer, a slice's ends, or null for an ellipsis."""
    if item is ...:
        return None
    if isinstance(item, slice) and item.step in (None, 1):
        return [None if end is None else operator.index(end) for end in (item.start, item.stop)]
    if isinstance(item, Integral) and not isinstance(item, bool):
        return int(item)
    raise TypeError(f"index `{name}` by integers and slices with no step, and not by {item!r}.")


def _checked(listed: list[Any] | str, blanks: Weights) -> Requests:
    if isinstance(listed, str):
        raise ValueError(listed)
    requests: Requests = {}
    for number, (name, dtype, items, shape, start, lengths) in enumerate(listed):
        if (blank := blanks.get(name)) is None:
            nearest = listing(difflib.get_close_matches(name, blanks, cutoff=0))
            raise ValueError(f"`{name}`, which the trainer lacks. The nearest names are {nearest}.")
        if (dtype := dtype_named(dtype)) != blank.dtype and not converts(blank.dtype, dtype):
            raise ValueError(f"`{name}` in {dtype}, which no cast can make of {blank.dtype}.")
        index = tuple(slice(*each) if isinstance(each, list) else each for each in items)
        try:
            fits = None not in index and list(blank[index].shape) == shape
        except IndexError:
            fits = False
        if not fits:
            raise ValueError(
                f"`{name}` in a tensor of shape {shape}. It has shape {list(blank.shape)}, and "
                f"the index is {index}."
            )
        for dim, each in enumerate(index):
            chosen = range(blank.shape[dim])[each]
            start[dim] += chosen.start if isinstance(chosen, range) else chosen
        requests.setdefault(name, []).append((number, Box(tuple(start), tuple(lengths)), dtype))
    return requests


def _own_pieces(
    holders: tuple[int, ...], weights: Weights, requests: Requests, peer: int
) -> tuple[list[Any], list[Piece]]:
    """This rank's part of what `peer` asks for: where each piece goes, and its values."""
    boxes, pieces, rank = [], [], marks.this_rank()
    for name, weight in weights.items():
        if name not in requests or isinstance(weight, Absent):
            continue
        placement = sharding.placement_of(weight, holders)
        # Replicas share out the rollouts.
        if rank not in placement.sources(placement.ranks[peer % len(placement.ranks)]):
            continue
        for held, view in marks.views_of(sharding.local_values(weight), placement.part(rank)):
            for number, wanted, dtype in requests[name]:
                if (both := held.overlap(wanted)) is not None:
                    boxes.append((number, [s.start for s in both.within(wanted)], both.shape))
                    pieces.append((view[both.within(held)], dtype))
    return boxes, pieces
