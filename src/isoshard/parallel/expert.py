"""`expert_parallel`: finding a model's experts, and what a source and an owner each compute.

The call only marks modules. `shard` then moves the tokens: see `sharding/core/experts.py`.
"""

import contextlib
import fnmatch
import inspect
import logging
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from types import MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from isoshard.parallel import anatomy, combining, expert_lora, randomness, steps
from isoshard.parallel.borders import border_around
from isoshard.parallel.expert_probe import ProbeResult, probe
from isoshard.parallel.isolation import isolated
from isoshard.parallel.sequence import RowShare
from isoshard.runtime import internals, marks, wrapping
from isoshard.runtime.errors import ConversionError, MissingArgumentError

Model = TypeVar("Model", bound=nn.Module)
Selector = str | nn.Module | type[nn.Module]

MAX_WEIGHTS = 60  # of one module: each is a bit of an agreement's integer
_MARK = "_isoshard_experts"
# An elementwise CPU kernel takes up to this many bytes at a time, and shares out more elements than
# this between threads. See Note [Vector tails].
_VECTOR_BYTES, _SERIAL = 128, 32768
_FEWEST_TOKENS = 32  # that a probe sends to one expert
# Behaviour may follow something that we can't watch, such as a global count of steps.
_CHECKS_BETWEEN_PROBES = 1024
_SCALARS = (bool, int, float, str, bytes, type(None))
# A module's tables and hooks, and what is wrapped around its `forward`.
_MACHINERY = {*vars(nn.Module()), "forward"} - {"training", "_buffers"}


class _Mark(NamedTuple):
    name: str
    size: int | None
    number: int | None  # its place in a list, if the module is a single expert


class _Passed(NamedTuple):
    """A probe that found no problem, and what it holds for."""

    situation: object
    tokens: int
    result: ProbeResult


def expert_parallel(
    model: Model,
    *,
    mesh: DeviceMesh | None = None,
    experts: Selector | Iterable[Selector] | None = None,
    size: int | None = None,
) -> Model:
    """Have `shard` send tokens to the ranks that hold their experts, and not gather the experts.

    Call this after `tensor_parallel` and `context_parallel`, if they are used, and before `shard`.

    Args:
        mesh: From `isoshard.mesh`, for `shard` to use. By default the model's, or all ranks.
        experts: Modules, their classes or patterns of their names. Each is an `nn.ModuleList` of
            experts, or has 3-D weights and is called as `experts(hidden, top_k_index,
            top_k_weights)`. By default, those of a transformers model.
        size: How many neighbouring ranks divide the experts. By default all that shard.
    """
    mesh = steps.check(model, "expert", mesh)
    for module, mark in find(model, experts, size).items():
        vars(module)[_MARK] = mark
    steps.record(model, "expert")
    if mesh is not None:
        marks.remember_mesh(model, mesh)
    return model


def find(
    model: nn.Module, experts: Selector | Iterable[Selector] | None, size: int | None
) -> dict[nn.Module, _Mark]:
    """The modules to mark. Raises for one that can't be divided, and changes nothing."""
    if size is not None and (type(size) is not int or size < 1):
        raise ValueError(f"size must be a positive integer or None; got {size!r}.")
    found: dict[nn.Module, _Mark] = {}
    for name, module in _choose(model, experts).items():
        if anatomy.is_list(module):
            for number, (key, child) in enumerate(module.named_children()):
                found[child] = _Mark(f"{name}.{key}", size, number)
        else:
            found[module] = _Mark(name, size, None)
    found = {module: mark for module, mark in found.items() if list(module.parameters())}
    seen: set[Tensor] = set()
    for module, mark in found.items():
        if problem := _problem(module, seen, fused=mark.number is None):
            raise ConversionError(_refusal(mark.name, f"it {problem}"))
        seen.update(module.parameters())
    return found


def is_marked(module: nn.Module) -> bool:
    return _MARK in vars(module)


class Experts:
    """A marked module. Its owners run a twin of it, which has their weights and no wrappers."""

    def __init__(self, module: nn.Module) -> None:
        self.name, self.size, number = vars(module)[_MARK]
        self.fused, self.number = number is None, number or 0
        self.count = len(next(module.parameters())) if self.fused else 1
        self.shapes = {key: param.shape for key, param in module.named_parameters()}
        places = {param: index for index, param in enumerate(module.parameters())}
        named = module.named_parameters(remove_duplicate=False)
        self._places = {key: places[param] for key, param in named}
        self._live, self._spare = weakref.ref(module), _twin(module, {})
        self.has_vacancies = False  # some call has left a top-k slot without an expert
        self._training, self._checks = module.training, 0
        self._passed: dict[tuple[bool, bool], _Passed] = {}  # by mode, and by grad mode
        self._order: combining.Order | None = "slots"  # None if we can't repeat the module's bits
        self._border = border = border_around(module)
        self.peers = border.group.ranks if border and border.splits_tokens else ()
        self.row_share = next((h for h in wrapping.handlers(module) if type(h) is RowShare), None)
        attributes = vars(module).items() if self.fused else ()
        self._counters = [k for k, v in attributes if "expert" in k and _is(v, self.count)]

    @property
    def _module(self) -> nn.Module:
        """As it is now, with its mode and attributes. A graph may outlive its model."""
        return self._spare if (module := self._live()) is None else module

    def holds(self, module: nn.Module, params: Sequence[Tensor]) -> bool:
        """Whether the module has exactly these parameters, under their original names."""
        held = [(key, id(param)) for key, param in module.named_parameters()]
        return held == list(zip(self.shapes, map(id, params), strict=True))

    def refusal(self, problem: str) -> Exception:
        return ConversionError(_refusal(self.name, problem))

    def check(self, rows: Tensor, tokens: int, *, training: bool) -> float:
        """Take on a source's mode, and raise unless owners are right on up to `tokens` such rows.

        It probes only if the module's attributes have changed, or the batch is the largest so far.
        Returns a signature of what the module computes.
        """
        self._training, self._checks = training, self._checks + 1
        period = self._checks // _CHECKS_BETWEEN_PROBES
        situation = _attributes(self._module), rows.shape[1], self.has_vacancies, period
        passed = self._passed.get(modes := (training, torch.is_grad_enabled()))
        if internals.faking():
            return 0.0
        if passed is None or passed.situation != situation or passed.tokens < tokens:
            tokens = max(_FEWEST_TOKENS, 1 << (tokens - 1).bit_length())
            passed = self._passed[modes] = _Passed(situation, tokens, self._probe(rows, tokens))
        self._order = passed.result.order
        return passed.result.signature

    def _probe(self, rows: Tensor, tokens: int) -> ProbeResult:
        hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        differentiating = torch.is_grad_enabled()
        try:
            with (
                internals.unobserved(),
                isolated(self._module, ()),
                torch.set_grad_enabled(differentiating),
                hooks,  # in place of a checkpoint's, which counts what is saved
            ):
                result = probe(self, rows, tokens)
        except ConversionError:
            raise
        except Exception as error:
            raise self.refusal(f"on random inputs and some experts it raised {error!r}") from error
        if result.problem:
            raise self.refusal(result.problem)
        return result

    def doubt(self, rows: Tensor) -> str | None:
        """Why the owners of these rows may round otherwise than one process, with the remedy."""
        module: Any = self._module
        if not self.fused or combining.loops(module):
            if self._order is not None:
                return None
            return (
                f"`{self.name}` rounds differently once it is divided. Have it run one expert "
                "after another, and add up their outputs with index_add_."
            )
        if (kind := combining.implementation(module)) not in ("grouped_mm", "auto"):
            return f"experts_implementation={kind!r} rounds by its batch. Use 'grouped_mm'."
        # transformers' own gate works on halves of rows, so its kernels start afresh in each row.
        by_row = module.has_gate and module._apply_gate.__name__ == "_default_apply_gate"
        width = self.shapes.get("down_proj", (0, 0, 0))[1 if module.is_transposed else 2]
        threaded = torch.get_num_threads() > 1 and len(rows) * width > _SERIAL
        if rows.is_cpu and (threaded or (not by_row and width * rows.itemsize % _VECTOR_BYTES)):
            return (
                f"on the CPU, the activation of `{self.name}` rounds by a token's place in its "
                "batch. Use experts_implementation='eager'."
            )
        return None

    def call(
        self, module: nn.Module, send: combining.Send, args: Any, kwargs: Any, *, exact: bool
    ) -> Tensor:
        """What the source does in place of the module's `forward`."""
        bound = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
        inputs = bound.args[1:]
        if self._border and not self.peers:
            send = self._border.complete(send, f"`{self.name}`")
        if bound.kwargs or len(inputs) != (3 if self.fused else 1) or inputs[0].ndim != 2:
            expected = "(hidden, top_k_index, top_k_weights)" if self.fused else "(hidden)"
            raise ValueError(
                f"expert_parallel needs `{self.name}` to be called with {expected} alone, where "
                "hidden is (tokens, features). Change the call, or leave it out of `experts`."
            )
        hidden = inputs[0]
        if not self.fused:
            tokens = torch.arange(len(hidden), device=hidden.device)
            return send(hidden, [len(hidden)], hidden, tokens)
        _, index, weights = inputs

        def dispatch(rows: Tensor, *rest: Any) -> Tensor:
            self.has_vacancies |= len(rows) < index.numel()
            return send(rows, *rest)

        if not (exact and combining.loops(module)):
            return combining.by_token(dispatch, self.count, hidden, index, weights)
        with contextlib.suppress(ConversionError):  # the dispatch raises it, on all ranks
            self.check(hidden, len(hidden), training=module.training)
        order = self._order or "slots"
        return combining.by_expert(dispatch, self.count, hidden, index, weights, order)

    def run(
        self,
        weights: list[Tensor],
        rows: Tensor,
        counts: list[list[int]],
        *,
        exact: bool = False,
        adapters: int = 0,
    ) -> Tensor:
        """What an owner does: each row through its own expert, with a routing weight of one.

        `counts` has, for each run of rows from one source, how many go to each expert in `weights`.
        """
        if adapters:
            named = dict(zip(self.shapes, weights, strict=True))
            run = partial(self.run, exact=exact)
            return expert_lora.run_with_factors(self._module, adapters, run, named, rows, counts)
        if not self.fused:
            return self.with_weights(weights, rows)
        lengths = torch.tensor(counts, device="cpu")
        index = torch.arange(lengths.shape[1], device="cpu").repeat(len(counts))
        index = index.repeat_interleave(lengths.flatten()).to(rows.device)
        routing = index[:, None], rows.new_ones(len(rows), 1)
        if not exact or combining.loops(self._module):
            return self.with_weights(weights, rows, *routing)
        # The module sorts its rows, and not stably. Shuffle them so that it restores their order.
        order = torch.sort(index).indices
        return self.with_weights(weights, rows[order.argsort()], *routing)[order]

    def with_weights(self, weights: list[Tensor], *inputs: Tensor) -> Tensor:
        twin = _twin(self._module, {key: weights[at] for key, at in self._places.items()})
        vars(twin).update(dict.fromkeys(self._counters, len(weights[0])))
        if twin.training != self._training:
            twin.train(self._training)
        position, before = randomness.position(), _attributes(twin)
        output = twin.forward(*inputs)  # the module's own hooks have run on the source
        if (after := _attributes(twin)) != before:
            name = next(key for key in after | before if after.get(key) != before.get(key))
            raise self.refusal(f"it writes to `{name}`, which the caller would not see")
        if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != len(inputs[0]):
            raise self.refusal("it does not return one row a token")
        # Another thread may have drawn, so a second call decides.
        if randomness.position() != position and not output.allclose(
            twin.forward(*inputs), equal_nan=True
        ):
            raise self.refusal("it draws random numbers, and other ranks would draw others")
        return output


def _refusal(name: str, problem: str) -> str:
    return (
        f"expert_parallel can't divide `{name}`: {problem}. Change that, or leave it out of "
        "`experts`, and `shard` will gather it."
    )


def _choose(
    model: nn.Module, experts: Selector | Iterable[Selector] | None
) -> dict[str, nn.Module]:
    modules = dict(model.named_modules())
    if experts is None:
        if found := {name: m for name, m in modules.items() if anatomy.is_experts(m)}:
            return found
        raise MissingArgumentError(
            f"expert_parallel found none of transformers' experts in this {type(model).__name__}.",
            "Name them, as in experts='blocks.*.experts'.",
        )
    found = {}
    for selector in [experts] if isinstance(experts, str | nn.Module | type) else experts:
        if not (matches := {n: m for n, m in modules.items() if _matches(selector, n, m)}):
            raise ValueError(
                f"experts names {selector!r}, which is none of the model's modules. Choose from "
                "`model.named_modules()`."
            )
        found |= matches
    return found


def _matches(selector: Selector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, str):
        patterns, parts = selector.split("."), name.split(".")
        pairs = zip(reversed(parts), reversed(patterns), strict=False)
        return len(parts) >= len(patterns) and all(fnmatch.fnmatchcase(*pair) for pair in pairs)
    return isinstance(module, selector) if isinstance(selector, type) else module is selector


def _problem(module: nn.Module, seen: set[Tensor], *, fused: bool) -> str | None:
    params, parts = list(module.parameters()), list(module.modules())
    problems = {
        "shares a parameter with other experts": not seen.isdisjoint(params),
        "has been cut by tensor_parallel": any(map(marks.split_of, params)),
        "has a `forward` that is not its class's": any(map(wrapping.is_patched, parts)),
        "has parameters of several dtypes": len({param.dtype for param in params}) > 1,
        "has a parameter that is not a floating-point array": not all(
            p.is_floating_point() and p.ndim and p.numel() for p in params
        ),
        f"has more than {MAX_WEIGHTS} parameters": len(params) > MAX_WEIGHTS,
        "has parameters whose first dimensions differ, where that must count the experts": (
            fused and len({param.shape[:1] for param in params}) > 1
        ),
    }
    return next((problem for problem, found in problems.items() if found), None)


def _attributes(module: nn.Module) -> dict[str, object]:
    """A value for each attribute of the module and its parts, which changes if that does."""
    return {
        f"{path}.{key}".lstrip("."): _snapshot(value, 3)
        for path, part in module.named_modules()
        for key, value in wrapping.untraceable_attributes(part).items()
        if key not in _MACHINERY and not key.startswith("_isoshard")
    }


def _snapshot(value: Any, depth: int) -> object:
    """It keeps the objects that it knows by id, so that no other can take that id."""
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or internals.version(value), value
    if isinstance(value, _SCALARS):
        return (value,)  # in which a NaN equals itself
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if not depth or callable(value) or isinstance(value, ModuleType | logging.Logger):
        return id(value), value
    if not isinstance(value, Collection):
        value = getattr(value, "__dict__", None) or [id(value)]
    items = value.values() if isinstance(value, Mapping) else value
    return [item if type(item) in _SCALARS else _snapshot(item, depth - 1) for item in items]


def _twin(module: nn.Module, weights: dict[str, Tensor], prefix: str = "") -> nn.Module:
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    for key, value in wrapping.untraceable_attributes(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            vars(twin)[key] = MethodType(value.__func__, twin)
        elif key not in _MACHINERY:
            vars(twin)[key] = value
    children = internals.child_table(module)
    internals.set_tables(
        twin,
        {key: weights.get(prefix + key) for key in internals.parameter_table(module)},
        {
            key: None if child is None else _twin(child, weights, f"{prefix}{key}.")
            for key, child in children.items()
        },
    )
    return twin


def _is(value: object, number: int) -> bool:
    return type(value) is int and value == number
