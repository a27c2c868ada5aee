"""Whole weights outside a forward pass: `gathered`, `model.apply` and `materialize`."""

import contextlib
import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from isoshard.runtime import internals, marks
from isoshard.runtime.device import init as current_device
from isoshard.runtime.seeding import seeded
from isoshard.sharding import rebuild, whole
from isoshard.sharding.engine import Engine, bucket_of
from isoshard.sharding.session import Session, unobserved
from isoshard.sharding.slot import Site, Slot, slot_of


@contextlib.contextmanager
def gathered(module: nn.Module, *, write: bool = False) -> Iterator[None]:
    """Make the parameters of `module` and its children whole inside the block.

    They can be read and differentiated through, and forward passes don't gather them again. With
    `write`, they are private copies in the model's own dtype, and the first rank's edits are
    kept when the block ends without an error. All ranks enter the block.
    """
    slots = rebuild.slots_of(module)
    with contextlib.ExitStack() as stack:
        if write and slots:
            editor = stack.enter_context(_Editor(module, "gathered(write=True)").running())
            for slot in slots:
                editor.open(slot.param)
        elif not write:
            by_engine: dict[Engine | None, list[Slot]] = defaultdict(list)
            for slot in slots:
                by_engine[slot.engine()].append(slot)
            for engine, group in by_engine.items():
                if engine is not None:
                    stack.enter_context(_pinned(engine, group))
        yield


@contextlib.contextmanager
def _pinned(engine: Engine, slots: list[Slot]) -> Iterator[None]:
    session, buckets = engine.session, list(dict.fromkeys(map(bucket_of, slots)))
    for slot in slots:
        slot.hold()
    pinned = []
    try:
        with session.visit(engine, ("gathered", buckets[0].number), "gathered"):
            for bucket in buckets:
                session.demand(bucket)
                bucket.holds, bucket.pins = bucket.holds + 1, bucket.pins + 1
                pinned.append(bucket)
        yield
    finally:
        session.notice_freezing(slots)
        for slot in slots:
            slot.release()
        for bucket in pinned:
            bucket.holds, bucket.pins = bucket.holds - 1, bucket.pins - 1
    # In common memory, a rank that went on to write would change what the others still read.
    with session.visit(engine, "the end of gathered", "the end of gathered"):
        pass


def apply(module: nn.Module, original: Any, fn: Callable[[nn.Module], None]) -> nn.Module:
    """`module.apply(fn)`, with one module's weights whole at a time."""
    with _Editor(module, "model.apply", across_tensor=True).running() as editor:
        for each in _children_first(module, repeat=True):
            editor.visit(each, fn)
    return module


def materialize(
    model: nn.Module, *, init: Callable[[nn.Module], None] | None = None, seed: int = 0
) -> None:
    """Fill the parameters and buffers that are on `meta`, one module at a time.

    The values depend on `seed` and on modules' names, not on the layout. Others are kept.

    Args:
        init: Called on each module, children first, with its weights whole. By default modules'
            `reset_parameters` are called, and then a Hugging Face model's own initializer.
        seed: Seeds the random generators, which are restored afterwards.
    """
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    empty = {name for name, tensor in tensors.items() if tensor.is_meta}
    rebuild.allocate(model)
    if missed := fill(model, empty, init or default_initializer(model), seed=seed):
        raise ValueError(
            f"materialize left `{missed[0]}`{f' and {len(missed) - 1} more' * (len(missed) > 1)} "
            "without values. Give its module a `reset_parameters` method that fills it, or pass "
            "`init=`, a function that is called on each module."
        )


def fill(
    model: nn.Module,
    empty: Collection[str],
    init: Callable[[nn.Module], None],
    *,
    seed: int = 0,
    only: Collection[nn.Module] | None = None,
) -> list[str]:
    """Call `init` on all or `only` some modules, and keep what it gives the tensors named `empty`.

    Returns the names of those that it gave nothing.
    """
    params = {param: name for name, param in model.named_parameters() if name in empty}
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in empty}
    kept = [(buffer, buffer.clone()) for name, buffer in model.named_buffers() if name not in empty]
    versions = {name: internals.version(_poison(buffer)) for name, buffer in buffers.items()}
    names = {module: name for name, module in model.named_modules()}
    editor = _Editor(model, "materialize", across_tensor=True, blank=set(params))
    with editor.running(), torch.no_grad():
        for module in _children_first(model, repeat=False):
            if only is None or module in only:
                with seeded(zlib.crc32(f"{seed}:{names[module]}".encode())):
                    editor.visit(module, init)
        for buffer, values in kept:
            buffer.copy_(values)

    def is_unfilled(name: str) -> bool:
        if (buffer := model.get_buffer(name)).is_floating_point() or internals.faking():
            return _has_poison(buffer)
        # Integers have no NaN. An edit through `.data` leaves the version as it was.
        untouched = buffer is buffers[name] and internals.version(buffer) == versions[name]
        return untouched and bool(buffer.numel()) and not buffer.any()

    missed = [name for param, name in params.items() if param in editor.unfilled]
    return missed + list(filter(is_unfilled, buffers))


def default_initializer(model: nn.Module) -> Callable[[nn.Module], None]:
    return functools.partial(_initialize, _initializers(model))


class _Editor:
    """Lends out private whole copies of parameters, and writes them back."""

    def __init__(
        self,
        model: nn.Module,
        call: str,
        *,
        across_tensor: bool = False,
        blank: set[Tensor] | None = None,
    ) -> None:
        """With `blank`, only those parameters are written, and all ranks write the same values."""
        rebuild.hide_weights(model)
        self._call = call
        self._across_tensor = across_tensor
        self._writable = blank
        self._untouched = set(blank or ())
        self.unfilled = set(self._untouched)
        self._open: dict[Tensor, Tensor] = {}
        self._sites: dict[Tensor, list[Site]] = defaultdict(list)
        for table in map(internals.parameter_table, model.modules()):
            for key, param in table.items():
                if param is not None:
                    self._sites[param].append((table, key))
        engines = (slot.engine() for slot in rebuild.slots_of(model))
        self._sessions: list[Session] = list(dict.fromkeys(e.session for e in engines if e))

    @contextlib.contextmanager
    def running(self) -> Iterator["_Editor"]:
        if any(session.editor for session in self._sessions):  # nested: the outer one writes
            yield self._sessions[0].editor
            return
        for session in self._sessions:
            session.meet(self._call)
            if session.block or any(bucket.pins for bucket in session.crew.buckets()):
                raise RuntimeError(
                    f"{self._call} can't be used inside `{session.block or 'gathered'}`, where "
                    "other ranks may be reading the weights. Edit them outside that block."
                )
        for session in self._sessions:
            session.editor = self
        try:
            yield self
            self._commit()
        finally:
            self._close()
            for session in self._sessions:
                session.editor = None

    def visit(self, module: nn.Module, fn: Callable[[nn.Module], None]) -> None:
        already = bool(self._open)
        for param in list(module.parameters(recurse=False)):
            self.open(param)
        fn(module)
        if not already:
            self._commit()

    def open(self, param: Tensor) -> Tensor:
        """The whole copy of `param`, which its modules hold until it is written back."""
        slot, split = slot_of(param), marks.split_of(param) if self._across_tensor else None
        param = param if slot is None else slot.param
        if slot is None and split is None and self._writable is None:
            return param
        if param in self._open or any(param is lent for lent in self._open.values()):
            return self._open.get(param, param)
        with unobserved():
            copy = nn.Parameter(self._read(param, slot, split), param.requires_grad)
        copy.__dict__ = vars(param)
        if copy.requires_grad:
            copy.register_hook(_refuse_gradient)
        self._open[param] = copy
        self._place(param, copy)
        return copy

    def _read(self, param: Tensor, slot: Slot | None, split: marks.Split | None) -> Tensor:
        if param in self._untouched:
            self._untouched.remove(param)
            shape = marks.global_shape(param)
            return _poison(torch.empty(shape, dtype=param.dtype, device=current_device()))
        if slot is None:
            return whole.whole_of(param)
        bucket_of(slot)
        if (engine := slot.engine()) is not None:
            engine.session.meet(f"{self._call}, reading `{slot.name}`")
        return whole.whole_of(param, slot.plain) if split else whole.gather_rows(slot, slot.local)

    def _commit(self) -> None:
        for session in self._sessions if self._open and self._writable is None else ():
            session.meet(f"the end of {self._call}")
        for param, copy in self._open.items():
            if self._writable is None or param in self._writable:
                with torch.no_grad():
                    self._write(param, copy)
        self._close()

    def _write(self, param: Tensor, copy: Tensor) -> None:
        slot, split = slot_of(param), marks.split_of(param) if self._across_tensor else None
        sites = self._sites_of(param)
        values = next((table[key] for table, key in sites if table[key] is not copy), copy)
        shape = marks.global_shape(param) if split else param.shape
        if values is None or values.shape != shape or (values is not copy and slot_of(values)):
            raise RuntimeError(
                f"`{slot.name if slot else sites[0][1]}` was removed, tied or resized in "
                f"{self._call}, which can change only values. Do that before calling shard."
            )
        if self._writable is not None and not _has_poison(values):
            self.unfilled.discard(param)
        trainable, values = values.requires_grad, split.cut(values) if split else values
        if slot is None:
            param.copy_(values).requires_grad_(trainable)
            return
        if self._writable is None:  # ranks may have drawn different random numbers
            values = whole.broadcast(slot, values.to(slot.dtype), slot.leaf.device)
        slot.local.copy_(slot.own_rows(values))
        increment_version(slot.plain)
        if trainable != slot.trainable:
            param.requires_grad_(trainable)

    def _close(self) -> None:
        for param in self._open:
            self._place(param, param)
        self._open.clear()

    def _place(self, param: Tensor, tensor: Tensor) -> None:
        for table, key in self._sites_of(param):
            table[key] = tensor

    def _sites_of(self, param: Tensor) -> list[Site]:
        slot = slot_of(param)
        return self._sites[param] if slot is None else slot.sites


def _children_first(module: nn.Module, *, repeat: bool) -> list[nn.Module]:
    """The order of `nn.Module.apply`, which visits a shared module once for each parent."""
    order = [m for child in module.children() for m in _children_first(child, repeat=repeat)]
    return [*(order if repeat else dict.fromkeys(order)), module]


def _initializers(model: nn.Module) -> dict[nn.Module, Callable[[nn.Module], None]]:
    """For each module inside a Hugging Face model, that model's initializer."""
    return {
        inner: cast(Any, outer)._init_weights
        for outer in model.modules()
        if hasattr(type(outer), "_init_weights") and hasattr(type(outer), "from_pretrained")
        for inner in outer.modules()
    }


def _initialize(owners: dict[nn.Module, Callable[[nn.Module], None]], module: nn.Module) -> None:
    # torch's attention modules keep theirs private.
    for name in "reset_parameters", "_reset_parameters":
        if hasattr(type(module), name):
            getattr(module, name)()
            break
    if module in owners:
        owners[module](module)


def _poison(tensor: Tensor) -> Tensor:
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


def _has_poison(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not internals.faking() and bool(tensor.isnan().any())


def _refuse_gradient(gradient: Tensor) -> None:
    raise RuntimeError(
        "Gradients don't reach the model through weights that are being edited. Differentiate "
        "inside `isoshard.gathered(module)`, without write=True."
    )
