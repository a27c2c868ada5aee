"""State that a pipeline's forward passes change, such as batch norm's statistics.

Note [Repeated code]: every stage runs the code outside the blocks, which may count its calls or
update a table. A rank with several stages must do that once for each item. So it logs what each
call overwrites, and a later stage's call runs on the values that the item first met.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isoshard.parallel.pipeline.call import is_computing
from isoshard.parallel.pipeline.convert import Pipeline
from isoshard.parallel.pipeline.rehearsal import MISSING, assign
from isoshard.runtime import internals
from isoshard.runtime.absent import Absent

Site = tuple[str, str]  # a module's name, and a key

_COPIED_ELEMENTS = 1 << 20  # a larger buffer is compared by its sum


class Report(NamedTuple):
    """What one rank's stages did to buffers in a step."""

    changes: dict[Site, Tensor]
    reads: set[tuple[Site, int]]  # with the stage, and outside its own blocks
    writes: dict[tuple[Site, int], set[int]]  # the items in which a stage wrote


class _Overwritten(NamedTuple):
    stage: int
    item: int
    buffers: dict[Site, Any]
    attributes: dict[Site, Any]


class _Table(dict[str, Any]):
    """A module's buffers, which notes those that are read."""

    def __init__(self, table: dict[str, Any]) -> None:
        super().__init__(table)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if is_computing():
            self.read.add(key)
        return super().__getitem__(key)


class BufferWatch:
    """One step's. It gives all stages the same buffers afterwards."""

    def __init__(self, pipeline: Pipeline, model: nn.Module) -> None:
        self._modules, stages = dict(model.named_modules()), pipeline.stages
        self._own: dict[int, set[nn.Module]] = defaultdict(set)
        for name, stage in stages.blocks.items():
            self._own[stage].update(self._modules[name].modules())
        inner = set().union(*self._own.values())
        self._outer = {path: m for path, m in self._modules.items() if m not in inner}
        self._buffered = [path for path in self._modules if self._table(path)]
        self._prefix = set(stages.prefix)
        self._last = max(s for s, place in enumerate(stages.holders) if place == pipeline.place)
        # Versions miss writes through `.data`, and those of batch norm's kernels.
        self._before = {
            site: _signature(buffer)
            for site, buffer in self._buffers().items()
            if stages.modules.get(site[0], pipeline.place) == pipeline.place
        }
        self._log: list[_Overwritten] = []
        self._report = Report({}, set(), {})

    @contextlib.contextmanager
    def watching(self, stage: int, index: int) -> Iterator[None]:
        """Around a stage's forward pass of an item."""
        with self._rewound(stage, index), self._noting_reads(stage):
            buffers = self._buffers()
            versions = {site: _version(buffer) for site, buffer in buffers.items()}
            outer = self._outer if stage < self._last else {}
            copies = {site: b.clone() for site, b in buffers.items() if site[0] in outer}
            attributes = {path: dict(vars(module)) for path, module in outer.items()}
            yield
            for (path, key), now in self._buffers().items():
                if isinstance(now, Absent):  # the stage that has the value writes it
                    self._table(path)[key] = buffers.get((path, key))
            written = {
                site
                for site, now in self._buffers().items()
                if now is not buffers.get(site) or _version(now) != versions[site]
            }
            for site in written:
                self._report.writes.setdefault((site, stage), set()).add(index)
            kept = {site: copies.get(site) for site in written if site[0] in outer}
            kept |= {site: copy for site, copy in copies.items() if site[0] in self._prefix}
            self._log.append(_Overwritten(stage, index, kept, self._replaced(attributes)))
        if stage == self._last:
            self._log = [entry for entry in self._log if entry.item > index]

    def report(self) -> Report:
        now = self._buffers()
        changes = {
            site: now[site].detach()
            for site, before in self._before.items()
            if site in now and not _is_same(before, _signature(now[site]))
        }
        return self._report._replace(changes=changes)

    def adopt(self, changes: dict[Site, Tensor]) -> None:
        for (path, key), values in changes.items():
            table = self._table(path)
            present = table.get(key)
            if present is not None and _is_alike(present, values):
                present.detach().copy_(values)
            else:
                table[key] = values

    def _table(self, path: str) -> dict[str, Any]:
        return internals.buffer_table(self._modules[path])

    def _buffers(self) -> dict[Site, Tensor]:
        found = ((path, *item) for path in self._buffered for item in self._table(path).items())
        return {(path, key): buffer for path, key, buffer in found if buffer is not None}

    def _replaced(self, before: dict[str, dict[str, Any]]) -> dict[Site, Any]:
        return {
            (path, key): old
            for path, attributes in before.items()
            for key, old in attributes.items()
            if vars(self._modules[path]).get(key) is not old and _is_quantity(old)
        }

    @contextlib.contextmanager
    def _rewound(self, stage: int, index: int) -> Iterator[None]:
        """See Note [Repeated code]."""
        buffers, attributes = dict[Site, Any](), dict[Site, Any]()
        for entry in reversed(self._log):
            if entry.stage < stage and entry.item >= index:
                buffers |= entry.buffers
                attributes |= entry.attributes
        edits = [(vars(self._modules[path]), key, old) for (path, key), old in attributes.items()]
        for (path, key), old in buffers.items():
            edits.append((self._table(path), key, None if old is None else old.clone()))
        with contextlib.ExitStack() as stack:
            for table, key, value in edits:
                stack.callback(assign, table, key, table.get(key, MISSING))
                assign(table, key, value)
            yield

    @contextlib.contextmanager
    def _noting_reads(self, stage: int) -> Iterator[None]:
        paths = [path for path in self._buffered if self._modules[path] not in self._own[stage]]
        tables = {path: (self._table(path), _Table(self._table(path))) for path in paths}
        for path, (_, noting) in tables.items():
            internals.set_buffer_table(self._modules[path], noting)
        try:
            yield
        finally:
            for path, (table, noting) in tables.items():
                table.clear()
                table.update(noting)
                internals.set_buffer_table(self._modules[path], table)
                self._report.reads.update(((path, key), stage) for key in noting.read)


def stale_read(reports: Sequence[Report]) -> str | None:
    """Why the step is wrong, if a stage has read a buffer without seeing another's writes."""
    writes: dict[Site, dict[int, set[int]]] = defaultdict(dict)
    for (site, stage), items in (each for report in reports for each in report.writes.items()):
        writes[site][stage] = items
    for site, reader in sorted(each for report in reports for each in report.reads):
        for writer, items in writes[site].items():
            if not items <= writes[site].get(reader, set()):
                return (
                    f"pipeline_parallel can't divide this model: stage {reader} reads the buffer "
                    f"`{'.'.join(site).lstrip('.')}`, which stage {writer} writes. Return the "
                    "value from the block, update it between steps, or shard without a pipeline."
                )
    return None


def _is_quantity(value: object) -> bool:
    """Flags and new attributes are not rewound, since they record a setup that must not repeat."""
    return isinstance(value, int | float | Tensor) and not isinstance(value, bool)


def _version(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else internals.version(buffer)


def _signature(buffer: Tensor) -> Tensor:
    values = buffer.detach().to_dense()
    if values.numel() <= _COPIED_ELEMENTS:
        return values.clone()
    if not values.is_contiguous() or values.nbytes % 8 or values.storage_offset():
        return values.clone()
    return values.flatten().view(torch.int64).sum()


def _is_alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def _is_same(first: Tensor, second: Tensor) -> bool:
    return _is_alike(first, second) and first.device == second.device and first.equal(second)
