"""The attributes, buffers and generators that a pipeline's passes change.

Note [A state for each stage]: every stage runs the code before its blocks, which may count its
calls or draw numbers. So a rank with several stages keeps a state for each, as if each were a
process. The final stage meets all edits in the order of one process, and after the step the others
take from it what the code after the blocks has changed.
"""

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isoshard.parallel.pipeline.line import plain, put_together, take_apart
from isoshard.parallel.pipeline.stages import Stages, within
from isoshard.parallel.snapshot import GENERATORS, STATE, Edits, Snapshot, captured
from isoshard.runtime import internals
from isoshard.runtime.absent import Absent, first_absent

OUTER = ""  # in the place of a part's name: the modules around the parts, and `loss_fn`
Site = tuple[str, str]  # a module's name, and a buffer's key

_COPIED_ELEMENTS = 1 << 20


class Changes(NamedTuple):
    """One rank's, in a step."""

    buffers: dict[Site, Tensor]
    edits: tuple[bytes, list[Tensor]]  # of the final stage, since each part's last replay


class History:
    """What earlier steps have found, which saves work. A copy of the model begins a new one."""

    def __init__(self) -> None:
        self.steps = 0
        self.scanned: set[tuple[int, int]] = set()  # a stage, and a count of its autograd nodes
        self._snapshots: dict[str, Snapshot] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return History, ()

    def snapshot(self, part: str, roots: dict[str, Any]) -> Snapshot:
        old = self._snapshots.pop(part, None)
        new = old.refreshed() if old and old.roots == roots else Snapshot(roots)
        if part != OUTER and not new.tensors():  # it must not keep memory alive
            self._snapshots[part] = new
        return new


class States:
    """One step's. Snapshots are kept by stage, and then by the name of the part."""

    def __init__(
        self, stages: Stages, place: int, history: History, model: nn.Module, loss_fn: Any
    ) -> None:
        self._stages, self._modules = stages, dict(model.named_modules())
        self._mine = [stage for stage, holder in enumerate(stages.holders) if holder == place]
        self._part_of = {name: within(name, stages.parts) for name in self._modules}
        roots: dict[str, dict[str, Any]] = {name: {} for name in (OUTER, *stages.parts)}
        self._hooks: dict[str, list[Any]] = {name: [] for name in roots}
        for name, module in self._modules.items():
            roots[self._part_of[name]][name] = module
            self._hooks[self._part_of[name]].append((name, internals.forward_hooks(module)))
        roots[OUTER]["<loss_fn>"] = carried_by(loss_fn)
        self._start = {name: history.snapshot(name, each) for name, each in roots.items()}
        self._copies: dict[int, Tensor] = {}  # by their ids
        self._edits: dict[str, Edits] = {}
        self._buffers = self._present_buffers()
        # Versions miss writes through `.data`, and those of batch norm's kernels.
        self._signatures = {site: _signature(buffer) for site, buffer in self._buffers.items()}
        self.runners: dict[str, int] = {}  # the first stage here that has called each part
        self._latest = {stage: self._first_state(stage) for stage in self._mine}
        self.after_call = {stage: dict(each) for stage, each in self._latest.items()}
        self._shown = self._mine[-1]
        self.has_changed = False  # whether a pass has changed anything
        self.reordered: str | None = None  # a module that was updated out of one process's order

    def _first_state(self, stage: int) -> dict[str, Snapshot]:
        """One stage keeps each tensor. The others get copies, which they may write to."""
        state, copies = dict(self._start), dict[int, Tensor]()
        for name, start in self._start.items():
            owner = self._stages.blocks.get(name)
            if stage == (owner if owner in self._mine else self._mine[-1]):
                continue
            for path, tensor in (tensors := start.tensors()).items():
                is_ours, holder = path[0] in self._modules, start.objects.get(path[:-1])
                if type(tensor) is not Tensor or tensor.requires_grad:
                    continue
                if owner is not None and tensor.numel() > _COPIED_ELEMENTS:
                    copies[id(tensor)] = Absent.like(tensor, tensor.device, describe(path))
                elif id(tensor) not in copies and (is_ours or tensor.numel() == 1):
                    copies[id(tensor)] = tensor.clone()
                if id(tensor) in copies and isinstance(holder, dict | types.CellType):
                    start.apply({(path[:-1], path[-1]): copies[id(tensor)]})
            if tensors:
                state[name] = start.refreshed()
                start.restore()
        self._copies |= {id(copy): copy for copy in copies.values()}
        return state

    @contextlib.contextmanager
    def of(self, stage: int, item: Any, *, backward: bool) -> Iterator[None]:
        """Around a pass. `loss_fn` may edit its item, which the rank's next stage must not see."""
        self._show(stage)
        given = Snapshot({"item": item})
        try:
            yield
        finally:
            for name, before in self._latest[stage].items():
                if backward and self._stages.blocks.get(name, stage) != stage:
                    continue
                self._latest[stage][name] = now = before.refreshed()
                self.has_changed |= now is not before
                if backward and now is not before:  # a checkpoint has run the part again
                    self.after_call[stage][name] = now
                    self._note_recomputed(stage, before)
            if stage != self._mine[-1]:
                given.restore()

    def _note_recomputed(self, stage: int, before: Snapshot) -> None:
        """Batch norm and spectral norm are updated again, after later items' forward passes."""
        for path, key in before.edits():
            is_torchs = type(self._modules.get(path[0])).__module__.startswith("torch.nn.")
            if is_torchs and key == STATE and stage < len(self._stages.holders) - 1:
                self.reordered = describe(path[:1])

    def _show(self, stage: int) -> None:
        present, self._shown = self._latest[self._shown], stage
        for name, snapshot in self._latest[stage].items():
            if snapshot is not present[name]:
                snapshot.restore()

    def outer(self) -> Snapshot:
        return self._latest[self._shown][OUTER].refreshed()

    def hooks_of(self, part: str) -> Snapshot:
        """What the part's forward hooks carry with them."""
        hooks = {
            f"{owner}.<{getattr(hook, '__name__', 'hook')} {number}>": tuple(captured(hook))
            for owner, tables in self._hooks[part]
            if any(tables)
            for number, hook in enumerate(hook for table in tables for hook in table.values())
        }
        return Snapshot(hooks)

    def close(self) -> Changes:
        """Leave each part as the stage that ran it has it."""
        buffers = {}
        for stage in self._mine:
            self._show(stage)
            for site, buffer in self._present_buffers().items():
                is_owner = self._stages.blocks.get(self._part_of[site[0]], stage) == stage
                if is_owner and not _is_same(self._signatures.get(site), _signature(buffer)):
                    buffers[site] = buffer.detach()
        if self._shown == len(self._stages.holders) - 1:
            found = ((name, each.edits()) for name, each in self.after_call[self._shown].items())
            self._edits = {name: edits for name, edits in found if edits}
        for name, stage in self.runners.items():
            self._latest[stage][name].restore()
        for (name, key), buffer in self._buffers.items():
            present = (table := internals.buffer_table(self._modules[name])).get(key)
            if isinstance(present, Absent) or id(present) in self._copies:
                table[key] = buffer
        skeleton, tensors = take_apart({n: lightened(e)[0] for n, e in self._edits.items()})
        return Changes(buffers, (skeleton, [tensor.detach() for tensor in tensors]))

    def adopt(self, reports: Sequence[Changes]) -> None:
        """`reports` ends with the final stage's."""
        for (name, key), values in (each for report in reports for each in report.buffers.items()):
            table = internals.buffer_table(self._modules[name])
            if table.get(key) is not None and _is_alike(table[key], values):
                table[key].detach().copy_(values)
            else:
                table[key] = values
        for name, edits in (self._edits or put_together(*reports[-1].edits)).items():
            snapshot = self.after_call[self.runners.get(name, self._shown)][name]
            # If this stage has set a tensor too, a placeholder must not take its place.
            kept = [site for site in snapshot.edits() if first_absent(edits.get(site)) is not None]
            with torch.no_grad():
                snapshot.apply({site: value for site, value in edits.items() if site not in kept})

    def _present_buffers(self) -> dict[Site, Tensor]:
        return {
            (name, key): buffer
            for name, module in self._modules.items()
            for key, buffer in internals.buffer_table(module).items()
            if buffer is not None and not isinstance(buffer, Absent)
        }


def lightened(edits: Edits) -> tuple[Edits, list[Tensor]]:
    """With placeholders for stored activations and for what doesn't pickle; and all the tensors."""
    light, found = dict(edits), []
    for (path, key), value in edits.items():
        origin = describe((*path, key))
        try:
            skeleton, tensors = take_apart(value)
        except TypeError:
            unknown = Absent.like(torch.empty(()), torch.device("cpu"), origin)
            light[path, key] = (value[0], [unknown] * len(value[1])) if key == STATE else unknown
            continue
        found += [*tensors, *plain(tensors)]
        if not (isinstance(value, Tensor) and (key == STATE or path[-1] == internals.BUFFERS)):
            with internals.without_overrides():
                small = [t if t.numel() <= 1 else Absent.like(t, t.device, origin) for t in tensors]
            light[path, key] = put_together(skeleton, small)
    return light, found


def describe(path: Sequence[Any]) -> str:
    keys = (str(key) for key in path if key not in ("", STATE, "__dict__", internals.BUFFERS))
    return f"`{'.'.join(keys)}`"


def carried_by(loss_fn: Any) -> dict[str, Any]:
    """Other code may write to its globals and its object meanwhile, so only generators count."""
    found = captured(loss_fn)
    shared = [each for each in found if isinstance(each, dict)]
    shared.append(getattr(getattr(loss_fn, "func", loss_fn), "__globals__", {}))
    generators = [v for each in shared for v in each.values() if issubclass(type(v), GENERATORS)]
    return {"<loss_fn>": (*(each for each in found if not isinstance(each, dict)), *generators)}


def _signature(buffer: Tensor) -> Tensor:
    values = buffer.detach().to_dense()
    is_dense = values.is_contiguous() and not values.nbytes % 8 and not values.storage_offset()
    if values.numel() > _COPIED_ELEMENTS and is_dense:
        return values.flatten().view(torch.int64).sum()
    return values.clone()


def _is_alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def _is_same(first: Tensor | None, second: Tensor) -> bool:
    if first is None or not _is_alike(first, second):
        return False
    return first.device == second.device and first.equal(second)
