"""`expert_parallel`: finding a model's experts, and what a source and an owner each compute.

The call only marks modules. `shard` then moves the tokens: see `sharding/core/experts.py`.
"""

import copy
import fnmatch
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from isoshard.parallel import anatomy, combining, randomness, steps
from isoshard.parallel.borders import borders_around
from isoshard.runtime import internals, marks, wrapping
from isoshard.runtime.errors import MissingArgumentError

Model = TypeVar("Model", bound=nn.Module)
Selector = str | nn.Module | type[nn.Module]

MAX_WEIGHTS = 60  # of one module: each is a bit of an agreement's integer
_MARK = "_isoshard_experts"
# An elementwise CPU kernel takes up to this many bytes at a time, and shares out more elements than
# this between threads. See Note [Vector tails].
_VECTOR_BYTES, _SERIAL = 128, 32768


class _Mark(NamedTuple):
    name: str
    size: int | None
    number: int | None  # its place in a list, if the module is a single expert
    order: combining.Order | None = "slots"  # None for a user's module whose bits we can't repeat


class _Trial(NamedTuple):
    problem: str | None
    order: combining.Order | None = None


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
    return _checked({module: mark for module, mark in found.items() if list(module.parameters())})


def is_marked(module: nn.Module) -> bool:
    return _MARK in vars(module)


class Experts:
    """A marked module. Its owners run a twin of it, which has their weights and no wrappers."""

    def __init__(self, module: nn.Module) -> None:
        self.name, self.size, number, self._order = vars(module)[_MARK]
        self.fused, self.number = number is None, number or 0
        self.count = len(next(module.parameters())) if self.fused else 1
        self._shapes = {key: param.shape for key, param in module.named_parameters()}
        places = {param: index for index, param in enumerate(module.parameters())}
        named = module.named_parameters(remove_duplicate=False)
        self._places = {key: places[param] for key, param in named}
        self._live, self._spare = weakref.ref(module), _twin(module, {})
        self._borders = borders_around(module)
        attributes = vars(module).items() if self.fused else ()
        self._counters = [k for k, v in attributes if "expert" in k and _is(v, self.count)]

    @property
    def _module(self) -> nn.Module:
        """As it is now, with its mode and attributes. A graph may outlive its model."""
        return self._spare if (module := self._live()) is None else module

    def holds(self, module: nn.Module, params: Sequence[Tensor]) -> bool:
        """Whether the module has exactly these parameters, under their original names."""
        held = [(key, id(param)) for key, param in module.named_parameters()]
        return held == list(zip(self._shapes, map(id, params), strict=True))

    def doubt(self, rows: Tensor) -> str | None:
        """Why the owners of these rows may round otherwise than one process, with the remedy."""
        module: Any = self._module
        if self._order is None:
            return (
                f"`{self.name}` rounds otherwise than its owners will. Have it run one expert "
                "after another, and add up their outputs with index_add_."
            )
        if not self.fused or combining.loops(module):
            return None
        if (kind := combining.implementation(module)) not in ("grouped_mm", "auto"):
            return f"experts_implementation={kind!r} rounds by its batch. Use 'grouped_mm'."
        # transformers' own gate works on halves of rows, so its kernels start afresh in each row.
        by_row = module.has_gate and module._apply_gate.__name__ == "_default_apply_gate"
        width = self._shapes.get("down_proj", (0, 0, 0))[1 if module.is_transposed else 2]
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
        inputs = inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:]
        for border in self._borders:
            send = border.complete(send)
        if self.fused and len(inputs) == 3 and inputs[0].ndim == 2:
            hidden, index, weights = inputs
            if exact and self._order and combining.loops(module):
                return combining.by_expert(send, self.count, hidden, index, weights, self._order)
            return combining.by_token(send, self.count, hidden, index, weights)
        if not self.fused and len(inputs) == 1 and inputs[0].ndim == 2:
            return send(inputs[0], [len(inputs[0])])
        expected = "(hidden, top_k_index, top_k_weights)" if self.fused else "(hidden)"
        raise ValueError(
            f"expert_parallel needs `{self.name}` to be called with {expected}, where hidden has "
            "the shape (tokens, features). Flatten the tokens, or leave it out of `experts`."
        )

    def run(
        self, weights: list[Tensor], rows: Tensor, counts: list[list[int]], *, exact: bool = False
    ) -> Tensor:
        """What an owner does: each row through its own expert, with a routing weight of one.

        `counts` has, for each run of rows from one source, how many go to each expert in `weights`.
        """
        if not self.fused:
            return self.with_weights(weights, rows)
        if not len(rows):
            return rows.clone()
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
        before = randomness.position()
        output = twin.forward(*inputs)  # the module's own hooks have run on the source
        if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != len(inputs[0]):
            raise ValueError(f"expert_parallel needs `{self.name}` to return one row a token.")
        # Another thread may have drawn, so a second call decides.
        if randomness.position() != before and not output.allclose(
            twin.forward(*inputs), equal_nan=True
        ):
            raise RuntimeError(
                f"expert_parallel can't divide `{self.name}`: it draws random numbers, as dropout "
                "does, and backward would draw others. Leave it out of `experts`."
            )
        return output


def _choose(
    model: nn.Module, experts: Selector | Iterable[Selector] | None
) -> dict[str, nn.Module]:
    modules = dict(model.named_modules())
    if experts is None:
        if found := {name: m for name, m in modules.items() if follows_transformers(m)}:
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


def follows_transformers(module: nn.Module) -> bool:
    """`use_experts_implementation` sets these, on modules that keep its calling convention."""
    return {"has_gate", "is_transposed", "config"} <= vars(module).keys()


def _checked(found: dict[nn.Module, _Mark]) -> dict[nn.Module, _Mark]:
    """Raise for a module that can't be divided, and add what a trial shows to the others' marks."""
    seen: set[Tensor] = set()
    trials: dict[type, _Trial] = {}
    for module, mark in found.items():
        problem = _problem(module, seen, fused=mark.number is None)
        seen.update(module.parameters())
        if not problem and mark.number is None and not follows_transformers(module):
            if type(module) not in trials:
                trials[type(module)] = _try(module, mark)
            problem, order = trials[type(module)]
            found[module] = mark._replace(order=order)
        if problem:
            raise ValueError(
                f"expert_parallel can't divide `{mark.name}`: it {problem}. Change that, or leave "
                "it out of `experts`, and `shard` will gather it."
            )
    return found


def _problem(module: nn.Module, seen: set[Tensor], *, fused: bool) -> str | None:
    params, parts = list(module.parameters()), list(module.modules())
    dropout = (nn.Dropout, nn.AlphaDropout)
    problems = {
        "shares a parameter with other experts": not seen.isdisjoint(params),
        "has buffers, which would differ between ranks": bool(list(module.buffers())),
        "has dropout, whose masks another rank would draw": any(
            isinstance(part, dropout) and part.p for part in parts
        ),
        "has been cut by tensor_parallel": any(map(marks.split_of, params)),
        "has a `forward` that is not its class's": any(
            "forward" in vars(part) and not wrapping.handlers(part) for part in parts
        ),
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


@torch.inference_mode(False)
@torch.enable_grad()
def _try(module: nn.Module, mark: _Mark) -> _Trial:
    """Check on three random experts that the module is a weighted sum of its experts' outputs.

    Also find the order of rows, if there is one, in which we get its very bits.
    """
    vars(clone := copy.copy(module))[_MARK] = mark
    layer, params = Experts(clone), list(module.parameters())
    with torch.random.fork_rng([]), torch.device("cpu"), internals.real_tensors():
        torch.default_generator.manual_seed(0)  # all ranks must reach one verdict
        weights = [torch.randn(3, *p.shape[1:]) / p.shape[-1] ** 0.5 for p in params]
        index, routing = torch.rand(6, 3).argsort(), torch.rand(6, 3)

        def send(rows: Tensor, counts: list[int]) -> Tensor:
            parts = enumerate(rows.split(counts))
            return torch.cat(
                [layer.run([w[[e]] for w in weights], t, [[len(t)]]) for e, t in parts]
            )

        def outcome(call: Callable[..., Tensor], hidden: Tensor) -> list[Tensor]:
            leaves = [leaf.requires_grad_() for leaf in (hidden, routing, *weights)]
            output = call(hidden, index, routing)
            loss = output.square().sum()
            return [output, *torch.autograd.grad(loss, leaves, materialize_grads=True)]

        cause = "gives other values"
        for width in sorted({length for param in params for length in param.shape[1:]}):
            hidden = torch.randn(6, width)
            try:
                expected = outcome(partial(layer.with_weights, weights), hidden)
                for order in get_args(combining.Order):
                    actual = outcome(partial(combining.by_expert, send, 3, order=order), hidden)
                    if all(map(torch.equal, actual, expected)):
                        return _Trial(None, order)
            except Exception as error:  # most widths are not the input's
                cause = f"raised {error!r}"
                continue
            if torch.allclose(actual[0], expected[0], rtol=1e-3, atol=1e-4):
                return _Trial(None)
            cause = "gave other values"
            break
    problem = (
        "is not a sum of its experts' outputs times top_k_weights, when called as (hidden, "
        f"top_k_index, top_k_weights) with three of its experts: it {cause}"
    )
    return _Trial(problem)


def _twin(module: nn.Module, weights: dict[str, Tensor], prefix: str = "") -> nn.Module:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    vars(twin).pop("forward", None)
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
