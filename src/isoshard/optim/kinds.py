"""How much of the model an optimizer must see at once."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from isoshard.runtime import internals, trees
from isoshard.tensor.optimizers import ELEMENTWISE

Factory = Callable[[list[dict[str, Any]]], optim.Optimizer]

_TENSORWISE = frozenset({optim.Adafactor, optim.Muon, optim.SparseAdam})
_TRIAL_STEPS = 4
_TRIAL_SIZE = 4


def class_of(factory: Any) -> Any:
    return class_of(factory.func) if isinstance(factory, functools.partial) else factory


def name_of(factory: Any) -> str:
    return getattr(class_of(factory), "__name__", repr(factory))


def refuse_closure_loops(kind: Any) -> None:
    """Refuse an optimizer that can't step without a closure, since it will want to call it."""
    if not (isinstance(kind, type) and issubclass(kind, optim.Optimizer)):
        return
    closure = inspect.signature(kind.step).parameters.get("closure")
    if issubclass(kind, optim.LBFGS) or (closure and closure.default is closure.empty):
        raise ValueError(
            f"{kind.__name__} needs all parameters at once and evaluates the model during its "
            "step, so it can't be sharded. Use it directly, on a model that is not sharded."
        )


def couples_tensors(factory: Factory, groups: Sequence[Mapping[str, Any]]) -> bool:
    """Whether one tensor's update depends on another's gradient, as under a global norm.

    Found by trial, on small stand-ins. An optimizer that can't run on them is taken to.
    """
    if class_of(factory) in ELEMENTWISE | _TENSORWISE:
        return False
    with contextlib.suppress(Exception), warnings.catch_warnings(), internals.real_tensors():
        warnings.simplefilter("ignore")
        first, second = (_trial(factory, groups, others) for others in (1e-3, -1e3))
        return len(first) != len(second) or not all(map(_same, first, second))
    return True


def _trial(factory: Factory, groups: Sequence[Mapping[str, Any]], others: float) -> list[Any]:
    """The first tensor, its state and the options, after steps with other gradients scaled."""
    copies = [
        {**options_of(group), "params": [_stand_in(group["params"][0]) for _ in range(2)]}
        for group in groups
        if group["params"]
    ]
    params = [param for group in copies for param in group["params"]]
    device = params[0].device
    with torch.random.fork_rng([device] if device.type != "cpu" else [], device_type=device.type):
        optimizer = factory(copies)
        if hasattr(optimizer, "train"):  # a schedule-free one refuses to step before that
            optimizer.train()
        for _ in range(_TRIAL_STEPS):
            for param in params:
                param.grad = param.detach() * (1.0 if param is params[0] else others)
            optimizer.step()
    options = [options_of(group) for group in optimizer.param_groups]
    return list(trees.leaves([params[0], optimizer.state[params[0]], options]))


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _stand_in(param: Tensor) -> Tensor:
    shape = (_TRIAL_SIZE,) * param.ndim
    values = torch.arange(1, _TRIAL_SIZE**param.ndim + 1, device="cpu").sin().view(shape)
    return torch.nn.Parameter(values.to("cpu" if param.is_meta else param.device, param.dtype))


def _same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and first.allclose(second, 0, 0, equal_nan=True)
    return not isinstance(first, int | float) or repr(first) == repr(second)
