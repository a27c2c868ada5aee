"""Giving one process the samples that all the ranks had, whatever their samplers and batch sizes.

Each rank records the samples of every batch that a DataLoader hands out. The one-process run
collates those of all ranks together, and so pads them as its own batch. Ranks that had the same
samples, as tensor-parallel ones do, count once.

A rank has a folder for each pass over a DataLoader, with a file for each batch. Only the check's
own runs can write to these.
"""

import contextlib
import difflib
import io
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import wrapt
import xxhash
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from isoshard.parity import epochs
from isoshard.parity.record import RunRecord
from isoshard.runtime import internals, trees

_STREAM = "_isoshard_stream"
_NEXT_INDEX = "_next_index"
_LOADERS = 4  # whose passes are followed to the end


@dataclass
class _LoaderPass:
    """One pass over a DataLoader."""

    folder: Path
    loader: DataLoader[Any]
    position: int = 0
    pending: list[bytes] = field(default_factory=list)
    indices: list[Any] = field(default_factory=list)  # of each batch, as the sampler gave them
    hashes: list[list[int]] = field(default_factory=list)  # of each batch's samples


class LoaderHooks:
    """Sees every DataLoader's batches in this process."""

    def __init__(self, folder: Path) -> None:
        self.taken = self.steps = 0  # batches and optimizer steps so far
        self.on_batch: Callable[[], None] = lambda: None
        self._folder, self._numbers = folder, itertools.count()
        self._opening: _LoaderPass | None = None
        self._recent: dict[Path, Any] = {}  # the iterators whose batches the next loss may be of
        self._evaluated = False
        self._trained: dict[int, tuple[_LoaderPass, Any]] = {}  # each loader's first pass
        wrapt.wrap_function_wrapper(DataLoader, "__iter__", self._iterate)
        wrapt.wrap_function_wrapper(internals.LoaderIterator, "__next__", self._advance)
        wrapt.wrap_function_wrapper(internals.LoaderIterator, _NEXT_INDEX, self._sample)

    def evaluating(self) -> None:
        self._evaluated = True

    def training(self) -> None:
        while self._recent:
            stream = getattr(iterator := self._recent.popitem()[1], _STREAM)
            self._trained.setdefault(id(stream.loader), (stream, iterator))

    def finish_epochs(self, shares: int) -> None:
        """`shares` is the number of ranks whose passes this process stands for."""
        for stream, iterator in itertools.islice(self._trained.values(), _LOADERS):
            if stream.hashes:
                epoch = _finish_epoch(stream, iterator, epochs.SAMPLES * shares)
                (stream.folder / "epoch").write_bytes(pickle.dumps(epoch))

    def _iterate(self, call: Any, loader: DataLoader[Any], args: Any, kwargs: Any) -> Any:
        kind = self.steps, torch.is_grad_enabled(), type(loader.dataset), type(loader.sampler)
        folder = self._begin(loader, f"{kind}\n{_length(loader)}".encode())
        self._opening = stream = _LoaderPass(folder, loader)
        collate = loader.collate_fn
        loader.collate_fn = _Collate(collate, batched=loader.batch_sampler is not None)
        try:
            iterator = call()
        finally:
            loader.collate_fn, self._opening = collate, None
        setattr(iterator, _STREAM, stream)
        return iterator

    def _sample(self, call: Any, iterator: Any, args: Any, kwargs: Any) -> Any:
        indices = call()
        if stream := self._opening or getattr(iterator, _STREAM, None):
            stream.indices.append(indices)
        return indices

    def _advance(self, call: Any, iterator: Any, args: Any, kwargs: Any) -> Any:
        if (stream := getattr(iterator, _STREAM, None)) is None:
            return call()

        def fetch() -> _Collated:
            collated = call()
            stream.hashes.append(collated.hashes)
            return collated

        batch = self._next(stream, fetch)
        if self._evaluated:
            self._recent, self._evaluated = {}, False
        if torch.is_grad_enabled():
            self._recent[stream.folder] = iterator
        self.on_batch()
        return batch

    def _begin(self, loader: DataLoader[Any], kind: bytes) -> Path:
        """A new pass's folder. `kind` has a line of its time and types, and one of its length."""
        raise NotImplementedError

    def _next(self, stream: _LoaderPass, fetch: Callable[[], Any]) -> Any:
        raise NotImplementedError


def _finish_epoch(stream: _LoaderPass, iterator: Any, limit: int) -> epochs.Epoch:
    loader, flat = stream.loader, itertools.chain.from_iterable
    is_open = getattr(iterator, _STREAM) is stream  # Persistent workers' iterator is used again.
    setattr(iterator, _STREAM, None)
    first = stream.hashes[0]
    epoch = epochs.Epoch(_hash((first, stream.indices[:1])), _batch_size(loader) or len(first))
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        hashes = (each.hashes for each in epochs.reseeded(iterator if is_open else ()))
        epoch.samples.follow(flat(itertools.chain(stream.hashes, hashes)), limit)
        epoch.samples.drop_cycle()
    else:
        rest = iter(getattr(iterator, _NEXT_INDEX), None) if is_open else ()
        indices = flat(itertools.chain(stream.indices, rest))
        epoch.length = _length(loader)
        epoch.read_indexed(indices, lambda index: _hash(loader.dataset[index]), limit)
    return epoch


class _Collated(NamedTuple):
    samples: bytes  # empty if they can't be pickled
    batch: Any
    hashes: list[int]


@dataclass
class _Collate:
    """It may run in a worker process, so it returns the samples with the batch."""

    collate: Callable[[Any], Any]
    batched: bool

    def __call__(self, samples: Any) -> _Collated:
        pickled, hashes = _pickled(samples), []  # before `collate` can change them
        if pickled and self.batched and isinstance(samples, list):
            hashes = list(map(_hash, samples))
        batch = self.collate(samples)
        return _Collated(pickled, batch, hashes or _row_hashes(batch))


def _row_hashes(batch: Any) -> list[int]:
    """If the data set makes the batches, its samples are the rows of their largest tensor."""
    dense = [each for each in trees.tensors(batch) if each.ndim and each.layout is torch.strided]
    return list(map(_hash, max(dense, key=Tensor.numel, default=())))


def _hash(sample: Any) -> int:
    return xxhash.xxh3_64_intdigest(_pickled(sample))


def _pickled(samples: Any) -> bytes:
    try:
        _SamplePickler(stream := io.BytesIO()).dump(samples)
    except Exception:
        return b""
    return stream.getvalue()


class _SamplePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A row of a tensor would take the whole data set along. Equal rows get equal bytes."""
        if type(value) is not Tensor or value.layout is not torch.strided:
            return NotImplemented
        data = internals.as_bytes(value.detach().cpu().contiguous()).numpy().tobytes()
        return _tensor, (data, value.dtype, tuple(value.shape), value.device.type)


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    values = torch.empty(shape, dtype=dtype, device="cpu")
    internals.as_bytes(values).numpy().data[:] = data
    return values.to(device)


class BatchRecorder(LoaderHooks):
    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__(folder)
        self._rank = rank
        self._dispatching: list[_LoaderPass] | None = None
        wrapt.register_post_import_hook(self._follow_accelerate, "accelerate.data_loader")

    def _begin(self, loader: DataLoader[Any], kind: bytes) -> Path:
        if self._rank == 0 and (size := _size_of(loader)):
            with contextlib.suppress(TypeError):  # Its sampler has no length.
                (self._folder / size).write_text(str(len(loader)))
        (folder := self._folder / f"pass-{self._rank}-{next(self._numbers)}").mkdir(exist_ok=True)
        (folder / "kind").write_bytes(kind)
        return folder

    def _next(self, stream: _LoaderPass, fetch: Callable[[], Any]) -> Any:
        try:
            samples, batch, _ = fetch()
        except StopIteration:
            (stream.folder / "end").touch()
            raise
        stream.pending.append(samples)
        if self._dispatching is None:
            self._write(stream)
        elif len(stream.pending) == 1:
            self._dispatching.append(stream)
        return batch

    def _write(self, stream: _LoaderPass) -> None:
        (stream.folder / f"{stream.position}.batch").write_bytes(pickle.dumps(stream.pending))
        stream.position, stream.pending = stream.position + 1, []
        self.taken += 1

    def _follow_accelerate(self, module: Any) -> None:
        """Its dispatcher fetches a batch for each rank on the first, which make one batch."""

        def fetch(call: Any, _: object, args: Any, kwargs: Any) -> Any:
            self._dispatching = streams = list[_LoaderPass]()
            try:
                return call(*args, **kwargs)
            finally:
                self._dispatching = None
                for stream in streams:
                    self._write(stream)

        wrapt.wrap_function_wrapper(module.DataLoaderDispatcher, "_fetch_batches", fetch)


class BatchReplayer(LoaderHooks):
    def __init__(self, folder: Path, leader: Path, ranks: int) -> None:
        super().__init__(folder)
        self.replayed = 0
        self.widened: tuple[int, int] | None = None  # a loader's batch size, and what it was given
        self._leader, self._passes = leader, _match_passes(leader, ranks)
        self._to_come = [(name, (leader / name / "kind").read_bytes()) for name in self._passes]
        wrapt.wrap_function_wrapper(DataLoader, "__len__", self._length)

    def _begin(self, loader: DataLoader[Any], kind: bytes) -> Path:
        """Rank 0's next pass of this kind, or else its next: it may have filled a cache by one."""
        index = next((i for i, each in enumerate(self._to_come) if each[1] == kind), 0)
        name = self._to_come[index][0] if self._to_come else f"own-{next(self._numbers)}"
        del self._to_come[: index + 1]
        (folder := self._folder / name).mkdir(exist_ok=True)
        return folder

    def _length(self, call: Any, loader: DataLoader[Any], args: Any, kwargs: Any) -> int:
        """Trainers tell from it where an epoch ends."""
        path = self._leader / str(_size_of(loader))
        return int(path.read_text()) if path.exists() else call()

    def _next(self, stream: _LoaderPass, fetch: Callable[[], Any]) -> Any:
        theirs = self._passes.get(stream.folder.name, [])
        files = _existing(theirs, f"{stream.position}.batch")
        if not files and _existing(theirs, "end"):
            raise StopIteration
        stream.position += 1
        shares = [pickle.loads(data) for data in dict.fromkeys(map(Path.read_bytes, files))]
        parts, samples = list(itertools.chain.from_iterable(shares)), None
        batched = stream.loader.batch_sampler is not None
        if parts and all(parts):
            with contextlib.suppress(TypeError, RuntimeError):
                samples = _join(list(map(pickle.loads, parts)), batched=batched)
        if samples is None:
            batch = fetch().batch
        else:
            with contextlib.suppress(StopIteration):
                fetch()  # for the random numbers that it draws
            batch = stream.loader.collate_fn(samples)
            self.replayed += 1
            size = _batch_size(stream.loader) or 1
            count = len(samples) if batched and isinstance(samples, list) else len(parts) * size
            if count > size and torch.is_grad_enabled():  # not an evaluation's
                self.widened = self.widened or (size, count)
        self.taken += 1
        return batch


def read_epochs(
    ranks: RunRecord, alone: RunRecord
) -> Iterator[tuple[epochs.Epoch, list[epochs.Epoch]]]:
    """Each pass that one process followed to its end, with the ranks'."""
    for name, theirs in _match_passes(ranks.folder, ranks.ranks).items():
        if (alone.folder / name / "epoch").exists():
            files = _existing([alone.folder / name, *theirs], "epoch")
            own, *others = (pickle.loads(file.read_bytes()) for file in files)
            yield own, others


def _match_passes(folder: Path, ranks: int) -> dict[str, list[Path]]:
    """By each pass of rank 0, in order, the same pass on all ranks.

    A rank may make passes that others don't, to validate or to look at a batch. So their sequences
    are aligned, by when each pass began, over what, and how far it got.
    """
    ours, *others = (_passes_of(folder, rank) for rank in range(ranks))
    matched = {path.name: [path] for path in ours}
    for theirs in others:
        alignment = difflib.SequenceMatcher(None, [*ours.values()], [*theirs.values()], False)
        for _, start, stop, their_start, their_stop in alignment.get_opcodes():
            left, right = [*ours][start:stop], [*theirs][their_start:their_stop]
            if len(left) == len(right):
                for path, same in zip(left, right, strict=True):
                    matched[path.name].append(same)
    return dict(reversed(matched.items()))


def _passes_of(folder: Path, rank: int) -> dict[Path, object]:
    """The latest first, since a mere look comes early. Lengths may differ between ranks."""
    paths = (folder / f"pass-{rank}-{number}" for number in itertools.count())
    return {
        path: ((path / "kind").read_bytes().splitlines()[0], len([*path.glob("*.batch")]))
        for path in reversed([*itertools.takewhile(lambda path: (path / "kind").exists(), paths)])
    }


def _existing(folders: list[Path], name: str) -> list[Path]:
    return [folder / name for folder in folders if (folder / name).exists()]


def _batch_size(loader: DataLoader[Any]) -> int | None:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)


def _size_of(loader: DataLoader[Any]) -> str | None:
    """What tells a loader from the script's others, before it is iterated."""
    length = _length(loader)
    return None if length is None else f"length-{length}-{_batch_size(loader)}"


def _length(loader: DataLoader[Any]) -> int | None:
    with contextlib.suppress(TypeError):
        return len(loader.dataset)  # type: ignore[arg-type]
    return None


def _join(parts: list[Any], *, batched: bool) -> Any:
    """Lists of samples are chained. Batches that a data set has made are concatenated."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if batched and isinstance(first, list):
        return list(itertools.chain.from_iterable(parts))
    if isinstance(first, Mapping):
        return {key: _join([part[key] for part in parts], batched=False) for key in first}
    if isinstance(first, tuple | list):
        return [_join(list(same), batched=False) for same in zip(*parts, strict=True)]
    return torch.cat(list(map(torch.as_tensor, parts)))
