"""Checking a converted module against the unconverted one.

Note [Oracle]: before its first call, and again from time to time, a module is run twice on copies
of its inputs and state: once as one process would run it, and once converted. The inputs and
outputs of all its submodules are compared. After each comparison the converted run takes over the
other's values, so rounding errors don't add up, and the first difference is where the fault is.

Equal values give equal gradients if no gradient crosses a border unseen, which `audit.py` checks.
"""

import collections
import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from isoshard.parallel import anatomy, collectives, randomness
from isoshard.parallel.functional import Parted
from isoshard.parallel.isolation import isolated
from isoshard.runtime import internals, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import ConversionError, is_lost_peer
from isoshard.runtime.wrapping import Call, wrap
from isoshard.transport import Group

# Takes a module, one of its tensors when unconverted, and that tensor when converted. Gives the
# part of the first that the second should equal, or None if it can't tell.
Selector = Callable[[nn.Module, Tensor, Tensor], Tensor | None]
Site = tuple[nn.Module, Literal["input", "output"]]

INTERVAL = 1000  # calls between checks, each of which costs two forward passes
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2  # as a share of a row's largest value
SPLIT = "_isoshard_split"  # on a tensor that a module has left split: the axis, and the dimension


class _Checking(threading.local):
    def __init__(self) -> None:
        self.checking: str | None = None  # the axis whose check is running
        self.unconverted: str | None = None  # the axis whose handlers must do as one process does


state = _Checking()


class Oracle:
    """The checks of one module. All ranks of `group` make the same calls."""

    def __init__(self, name: str, axis: str, group: Group, remedy: str) -> None:
        self.name, self.axis, self.group, self.remedy = name, axis, group, remedy
        self._calls_left: dict[Hashable, int] = {}
        self._has_spoken = False  # it has passed a check, or warned that it can't

    def is_due(self, kind: Hashable) -> bool:
        """Counts a call. Calls of each `kind`, such as the module's mode, are checked apart."""
        if state.checking or internals.graph_task() != -1:
            return False
        if left := self._calls_left.get(kind):
            self._calls_left[kind] = left - 1
            return False
        return not (self.group.simulated or internals.faking())

    def forget(self) -> None:
        """Make the next call due."""
        self._calls_left.clear()

    @never_compiled
    def check(
        self, module: nn.Module, inputs: Any, unconverted: Call, converted: Call, select: Selector
    ) -> "Verdict":
        """Raise `ConversionError` if the two calls differ on `inputs`, which is (args, kwargs)."""

        def compare(scale: float) -> _PairOfRuns:
            for training in True, False:  # dropout's masks differ between the two runs
                run = _PairOfRuns(self, module, select, scale, training)
                run.record(unconverted, inputs)
                if not self.group.any(run.drew):
                    break
            if run.failure is None:
                run.compare(converted, inputs)
            return run

        first = compare(1)
        if first.failure is not None:
            return Verdict({}, first.failure)
        if self.group.any(bool(first.rows)):
            # Rounding can flip a token's choice of expert. On other values it flips another's.
            again = compare(0.75).rows
            faults = [site for site, rows in first.rows.items() if rows & again.get(site, set())]
            found = [(first.order.index(site), first.describe(site)) for site in faults]
            if found := list(itertools.chain(*self.group.gather(found))):
                raise ConversionError(
                    f"Converted, the model differs from the unconverted one, first in "
                    f"{min(found)[1]}. {self.remedy}"
                )
        return first.verdict()

    @never_compiled
    def conclude(self, kind: Hashable, verdict: "Verdict", inputs: Any, output: Any) -> None:
        """The real call has succeeded too. Until then, each call is checked."""
        self._calls_left[kind] = INTERVAL
        if verdict.failure is not None and not self._has_spoken:
            warnings.warn(
                f"`{self.name or 'the model'}` could not be checked against the unconverted "
                f"model, which raised {verdict.failure}. If you have adapted its code or its "
                "inputs to the ranks, compare with one process yourself, as isoshard.check does.",
                stacklevel=1,
            )
        self._has_spoken = True
        # A later module may be given what this one has left split, and its check needs the whole.
        for index, tensor in enumerate(trees.tensors((output, inputs))):
            if index in verdict.split:
                vars(tensor)[SPLIT] = self.axis, verdict.split[index]

    def joined(self, tensor: Tensor) -> Tensor:
        """The whole, if an earlier module has left `tensor` split."""
        axis, dim = vars(tensor).get(SPLIT, (None, 0))
        if axis != self.axis:
            return tensor

        def gather(part: Tensor) -> Tensor:
            lengths = collectives.lengths_of(part, self.group, dim)
            return collectives.wait(collectives.all_gather(_values(part), self.group, dim, lengths))

        return tensor.per_part(gather) if isinstance(tensor, Parted) else gather(tensor)


class Verdict(NamedTuple):
    # Of the tensors in the result and then in the inputs, those that are split, and along what.
    split: dict[int, int]
    failure: str | None = None  # why the unconverted module could not run


def differing_rows(actual: Tensor, expected: Tensor, tolerance: float) -> set[int]:
    """Rows are judged alone, since a fault may touch only the tokens beside a cut."""
    if not expected.is_floating_point() or torch.equal(actual, expected):
        return set()
    actual, expected = (torch.atleast_2d(each).flatten(0, -2) for each in (actual, expected))
    finite = expected.isfinite()
    errors = (actual - expected).abs().where(finite, 0).amax(1)
    sizes = expected.abs().where(finite, 0).amax(1).float()
    within = errors <= tolerance * (sizes + sizes.median())
    return set(within.logical_not().nonzero().flatten().tolist())


def tolerance_of(module: nn.Module, tensor: Tensor) -> float:
    sizes = (each.itemsize for each in (tensor, *module.parameters()))
    is_half = torch.is_autocast_enabled(tensor.device.type) or min(sizes) <= 2
    return _HALF_TOLERANCE if is_half else _TOLERANCE


@dataclass
class _PairOfRuns:
    """One run of each kind. Both multiply the first submodule's result by `scale`."""

    oracle: Oracle
    module: nn.Module
    select: Selector
    scale: float
    training: bool  # if False, all submodules are put in evaluation mode
    failure: str | None = None
    drew: bool = False
    order: list[Site] = field(default_factory=list)
    rows: dict[Site, set[int]] = field(default_factory=dict)  # those that differ
    _expected: dict[Site, list[Tensor]] = field(default_factory=dict)
    _shapes: list[list[torch.Size]] = field(default_factory=list)
    _running: list[nn.Module] = field(default_factory=list)
    _is_scaled: bool = False

    def record(self, call: Call, inputs: Any) -> None:
        start = randomness.position()

        def keep(site: Site, tensors: list[Tensor]) -> None:
            self.order.append(site)
            self.drew = self.drew or randomness.position() != start
            if not self.drew:
                self._expected[site] = [_values(tensor).clone() for tensor in tensors]

        try:
            self._run(call, inputs, keep, unconverted=True)
        except Exception as error:  # the real call will say so, unless it expects split inputs
            if is_lost_peer(error):
                raise
            self.failure = repr(error)
        # The calls of a module that runs several times may not correspond.
        for site, count in collections.Counter(self.order).items():
            if count > 1:
                self._expected.pop(site, None)

    def compare(self, call: Call, inputs: Any) -> None:
        try:
            self._run(call, inputs, self._match, unconverted=False)
        except Exception as error:
            if is_lost_peer(error) or isinstance(error, ConversionError | torch.OutOfMemoryError):
                raise
            remedy = " ".join(getattr(error, "__notes__", ())) or self.oracle.remedy
            raise ConversionError(
                f"{self._name_of(self._running[-1])} runs in one process, but not once converted: "
                f"{str(error).rstrip('.')}. {remedy}"
            ) from error

    def verdict(self) -> Verdict:
        dims = {
            index: dim
            for index, (whole, own) in enumerate(zip(*self._shapes, strict=False))
            for dim in range(len(whole))
            if len(whole) == len(own) and whole[dim] != own[dim]
        }
        # A rank that holds all of a short tensor can't tell that it is split.
        return Verdict({i: d for each in self.oracle.group.gather(dims) for i, d in each.items()})

    def describe(self, site: Site) -> str:
        inside = "" if site[0] is self.module else f", inside {self._name_of(self.module)}"
        return f"the {site[1]} of {self._name_of(site[0])}{inside}"

    def _match(self, site: Site, tensors: list[Tensor]) -> None:
        for whole, actual in zip(self._expected.pop(site, ()), map(_values, tensors), strict=False):
            expected = self.select(site[0], whole, actual)
            if expected is None or expected.shape != actual.shape or not _is_writable(actual):
                continue
            if rows := differing_rows(actual, expected, tolerance_of(self.module, actual)):
                self.rows.setdefault(site, set()).update(rows)
            if not torch.equal(actual, expected):
                actual.copy_(expected)

    def _run(
        self, call: Call, inputs: Any, see: Callable[[Site, list[Tensor]], None], unconverted: bool
    ) -> None:
        self._running, self._is_scaled, axis = [self.module], False, self.oracle.axis
        trial = isolated(self.module, inputs, self.oracle.joined if unconverted else None)
        with trial as (args, kwargs), _checking(axis, unconverted):
            for part in self.module.modules():
                if unconverted and axis == "tensor":
                    anatomy.restore_heads(part)
                part.training = part.training and self.training
                if part is not self.module:
                    wrap(part, functools.partial(self._observe, see))
            output = call(*args, **kwargs)
            see((self.module, "output"), _activations(output))
        self._shapes.append([t.shape for t in trees.tensors((output, (args, kwargs)))])

    def _observe(self, see: Call, part: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        see((part, "input"), _activations((args, kwargs)))
        self._running.append(part)
        output = call(*args, **kwargs)
        self._running.pop()
        results = _activations(output)
        if self.scale != 1 and not self._is_scaled and results and results[0].is_floating_point():
            self._is_scaled = True
            output = trees.map_tensors(lambda t: t * self.scale if t is results[0] else t, output)
        see((part, "output"), _activations(output))
        return output

    def _name_of(self, part: nn.Module) -> str:
        named = self.module.named_modules(prefix=self.oracle.name)
        name = next(name for name, each in named if each is part)
        return f"`{name}`" if name else "the model"


@contextlib.contextmanager
def _checking(axis: str, unconverted: bool) -> Iterator[None]:
    state.checking, state.unconverted = axis, axis if unconverted else None
    try:
        yield
    finally:
        state.checking = state.unconverted = None


def _activations(tree: Any) -> list[Tensor]:
    """Without weights, masks of our own and the like, which have other classes."""
    return [t for t in trees.tensors(tree) if type(t) is Tensor or hasattr(type(t), "is_plain")]


def _values(tensor: Tensor) -> Tensor:
    """A plain alias, through which a write leaves the tensor's version as it is."""
    with internals.without_overrides():
        return tensor.data if tensor.layout is torch.strided else tensor.to_dense()


def _is_writable(tensor: Tensor) -> bool:
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    return bool(tensor.numel()) and all(stride or size == 1 for size, stride in strides)
