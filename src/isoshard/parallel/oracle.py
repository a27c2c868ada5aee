"""Checking a converted module against the unconverted one.

Note [Oracle]: before its first call, and again from time to time, a module is run twice, and its
state is restored: once as one process would run it, and once converted. Its submodules' inputs and
outputs are compared, and so are the gradients between cut layers. After each comparison the
converted run takes over the other's values, so rounding errors don't add up, and the first
difference is where the fault is. `audit.py` checks what happens to gradients at the borders.
"""

import collections
import itertools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isoshard.parallel import collectives
from isoshard.parallel.audit import Doubts
from isoshard.parallel.functional import Parted
from isoshard.parallel.trial import STATE, Site, Trial, state, values_of
from isoshard.runtime import internals, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import ConversionError, is_lost_peer
from isoshard.runtime.wrapping import Call
from isoshard.transport import Group

# Takes a module, one of its tensors when unconverted, and that tensor when converted. Gives the
# part of the first that the second should equal, or None if it can't tell.
Selector = Callable[[nn.Module, Tensor, Tensor], Tensor | None]

INTERVAL = 1000  # calls between checks, each of which costs about as much as a step
SPLIT = "_isoshard_split"  # on a tensor that a module has left split: the axis, and the dimension
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2  # as a share of a row's largest value
_MOST_PATHS = 8  # a loop over experts takes a new one in every call


class Oracle:
    """The checks of one module. All ranks of `group` make the same calls."""

    def __init__(
        self, name: str, axis: str, group: Group, remedy: str, doubts: Doubts | None = None
    ) -> None:
        self.name, self.axis, self.group, self.remedy = name, axis, group, remedy
        self._calls_left: dict[Hashable, int] = {}
        self.doubts, self._settled = doubts or Doubts(), 0
        self._paths: set[int] = set()
        self._has_spoken = False  # it has passed a check, or warned that it can't

    def is_due(self, kind: Hashable) -> bool:
        """Counts a call. Calls of each `kind`, such as the module's mode, are checked apart."""
        if state.checking or internals.graph_task() != -1:
            return False
        if self._settled != self.doubts.count:
            self._settled = self.doubts.count
            self.forget()
        if left := self._calls_left.get(kind):
            self._calls_left[kind] = left - 1
            return False
        return not (self.group.simulated or internals.faking())

    def note_path(self, nodes: int) -> None:
        """A call has added this many nodes to the graph. A new number means that new code ran."""
        if nodes not in self._paths and nodes and len(self._paths) < _MOST_PATHS:
            self.doubts.is_raised |= bool(self._paths)
            self._paths.add(nodes)

    def forget(self) -> None:
        """Make the next call due."""
        self._calls_left.clear()

    @never_compiled
    def check(
        self, module: nn.Module, inputs: Any, unconverted: Call, converted: Call, select: Selector
    ) -> "Verdict":
        """Raise `ConversionError` if the two calls differ on `inputs`, which is (args, kwargs)."""

        def compare(scale: float) -> _PairOfRuns:
            for is_random in False, True:
                runs = _PairOfRuns(self, module, select, scale, is_random=is_random)
                if not self.group.any(runs.record(unconverted, inputs)):
                    break
            if runs.failure is None:
                runs.compare(converted, inputs)
            return runs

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
            return collectives.wait(
                collectives.all_gather(values_of(part), self.group, dim, lengths)
            )

        return tensor.per_part(gather) if isinstance(tensor, Parted) else gather(tensor)


class Verdict(NamedTuple):
    # Of the tensors in the result and then in the inputs, those that are split, and along what.
    split: dict[int, int]
    failure: str | None = None  # why the unconverted module could not run


def _differing_rows(actual: Tensor, expected: Tensor, tolerance: float) -> set[int]:
    """Rows are judged alone, since a fault may touch only the tokens beside a cut."""
    if not expected.is_floating_point():
        return set()
    actual, expected = (torch.atleast_2d(each).flatten(0, -2) for each in (actual, expected))
    finite = expected.isfinite()
    errors = (actual - expected).abs().where(finite, 0).amax(1)
    sizes = expected.abs().where(finite, 0).amax(1).float()
    within = errors <= tolerance * (sizes + sizes.median())
    return set(within.logical_not().nonzero().flatten().tolist())


def _tolerance(module: nn.Module, tensor: Tensor) -> float:
    sizes = (each.itemsize for each in (tensor, *module.parameters()))
    is_half = torch.is_autocast_enabled(tensor.device.type) or min(sizes) <= 2
    return _HALF_TOLERANCE if is_half else _TOLERANCE


class _PairOfRuns:
    def __init__(
        self, oracle: Oracle, module: nn.Module, select: Selector, scale: float, *, is_random: bool
    ) -> None:
        self._oracle, self._module, self._select = oracle, module, select
        self._whole = Trial(oracle.axis, scale, is_random=is_random)
        self._own = Trial(oracle.axis, scale, is_random=is_random)
        self._expected: dict[Site, list[Tensor]] = {}
        self.failure: str | None = None
        self.order: list[Site] = []
        self.rows: dict[Site, set[int]] = {}  # those that differ

    def record(self, call: Call, inputs: Any) -> bool:
        """Run the unconverted module, and say whether it drew random numbers."""
        try:
            with torch.no_grad():
                inputs = trees.map_tensors(self._oracle.joined, inputs)
            self._whole.run(self._module, call, inputs, self._keep, unconverted=True)
        except Exception as error:  # the real call will say so, unless it expects split inputs
            if is_lost_peer(error):
                raise
            self.failure = repr(error)
        # The calls of a module that runs several times may not correspond.
        for site, count in collections.Counter(self.order).items():
            if count > 1:
                del self._expected[site]
        return self._whole.drew

    def compare(self, call: Call, inputs: Any) -> None:
        try:
            self._own.run(self._module, call, inputs, self._match, unconverted=False)
        except Exception as error:
            if is_lost_peer(error) or isinstance(error, ConversionError | torch.OutOfMemoryError):
                raise
            remedy = " ".join(getattr(error, "__notes__", ())) or self._oracle.remedy
            raise ConversionError(
                f"{self._name_of(self._own.running[-1])} runs in one process, but not once "
                f"converted: {str(error).rstrip('.')}. {remedy}"
            ) from error

    def verdict(self) -> Verdict:
        pairs = enumerate(zip(self._whole.shapes, self._own.shapes, strict=False))
        dims = {
            index: dim
            for index, (whole, own) in pairs
            for dim in range(len(whole))
            if len(whole) == len(own) and whole[dim] != own[dim]
        }
        # A rank that holds all of a short tensor can't tell that it is split.
        return Verdict({i: d for each in self._oracle.group.gather(dims) for i, d in each.items()})

    def describe(self, site: Site) -> str:
        part, side = site
        inside = "" if part is self._module else f", inside {self._name_of(self._module)}"
        side = "attributes or buffers" if side.startswith(STATE) else side
        return f"the {side} of {self._name_of(part)}{inside}"

    def _keep(self, site: Site, tensors: list[Tensor]) -> None:
        self.order.append(site)
        self._expected[site] = [values_of(each).to("cpu", copy=True) for each in tensors]

    def _match(self, site: Site, tensors: list[Tensor]) -> None:
        for kept, actual in zip(
            self._expected.pop(site, ()), map(values_of, tensors), strict=False
        ):
            whole = kept.to(actual.device)
            expected = whole if site[1].startswith(STATE) else self._select(site[0], whole, actual)
            if expected is None or expected.shape != actual.shape or not _is_writable(actual):
                continue
            if not torch.equal(actual, expected):
                if rows := _differing_rows(actual, expected, _tolerance(self._module, actual)):
                    self.rows.setdefault(site, set()).update(rows)
                actual.copy_(expected)

    def _name_of(self, part: nn.Module) -> str:
        named = self._module.named_modules(prefix=self._oracle.name)
        name = next(name for name, each in named if each is part)
        return f"`{name}`" if name else "the model"


def _is_writable(tensor: Tensor) -> bool:
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    return bool(tensor.numel()) and all(stride or size == 1 for size, stride in strides)
