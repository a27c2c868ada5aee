"""Frozen quantized weights, such as QLoRA's base: torchao's tensors and bitsandbytes' 4-bit ones.

Such a weight is one large tensor of codes and a few small ones, such as scales. The bytes of the
large one become the parameter, which is sharded like any other. Those of the small ones become
buffers. While the parameter is unsharded, `module.weight` puts the quantized weight together again.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isoshard.runtime import internals, subclasses
from isoshard.runtime.absent import HOLDER, holder_of
from isoshard.runtime.marks import CLAIM, PACKED
from isoshard.sharding.module.managed import managed_param

Parts = dict[str, Tensor]
Build = Callable[[Parts], Tensor]


class _Blueprint(NamedTuple):
    build: Build
    forms: dict[str, tuple[torch.dtype, torch.Size]]  # of each part, the largest first


class Rebuilt(NamedTuple):
    """What a rebuilt weight was made from, so that autograd can save that in its place."""

    codes: Tensor
    rebuild: Callable[[Tensor], Tensor]


class _Table(dict[str, Any]):
    """A module's parameters. Attribute access looks them up, while `parameters()` iterates."""

    recipes: dict[str, _Blueprint]
    buffers: dict[str, Tensor]

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if key not in self.recipes or (managed := managed_param(value)) is None:
            return value
        if value is managed.state.param and managed.session.computing:
            value = managed.unshard()
        if value is not managed.state.unsharded:
            return value
        weight = self._rebuild(key, value)
        vars(weight)[PACKED] = Rebuilt(value, functools.partial(self._rebuild, key))
        return weight

    def _rebuild(self, key: str, codes: Tensor) -> Tensor:
        build, forms = self.recipes[key]
        flat = [codes, *(self.buffers[f"{key}_{name}"] for name in list(forms)[1:])]
        pairs = zip(forms.items(), flat, strict=True)
        return build({name: raw.view(dtype).view(shape) for (name, (dtype, shape)), raw in pairs})


def refuse_packed(module: nn.Module, call: str) -> None:
    """Raise if `call` would take the codes of a quantized weight for its values."""
    for name, param in module.named_parameters():
        if PACKED in vars(param):
            raise TypeError(
                f"{call} needs the values of `{name}`, which is quantized and sharded as bytes. "
                "Write the adapter alone, with isoshard.export(..., adapter=name), and merge it "
                "into a model that is not sharded."
            )


def stored_parts(module: nn.Module, key: str, param: Tensor) -> Parts:
    """The tensors that `shard` keeps, or would keep, of a parameter, by what it adds to `key`."""
    table = internals.parameter_table(module)
    if isinstance(table, _Table) and key in table.recipes:
        others = list(table.recipes[key].forms)[1:]
        return {"": param} | {f"_{name}": table.buffers[f"{key}_{name}"] for name in others}
    if managed_param(param) or not (taken := _take_apart(param, param.device)):
        return {"": param}
    (_, codes), *rest = sorted(taken[0].items(), key=lambda each: -each[1].nbytes)
    parts = {"": codes} | {f"_{name}": part for name, part in rest}
    return {suffix: internals.as_bytes(part.detach()) for suffix, part in parts.items()}


@contextlib.contextmanager
def packing(
    roots: Sequence[nn.Module], ignored: set[Tensor], device: torch.device
) -> Iterator[None]:
    """Take the quantized weights apart. If the block raises, they are put back."""
    modules = dict.fromkeys(m for root in roots for m in root.modules() if CLAIM not in vars(m))
    made: dict[Tensor, nn.Parameter] = {}  # tied weights stay tied
    with contextlib.ExitStack() as undo:
        for module in modules:
            found = {
                key: (param, *taken)
                for key, param in internals.parameter_table(module).items()
                if param is not None and param not in ignored
                if (taken := _take_apart(param, device))
            }
            if found:
                undo.callback(object.__setattr__, module, "__dict__", vars(module))
                _pack(module, found, made)
        yield
        undo.pop_all()


def _pack(
    module: nn.Module,
    found: dict[str, tuple[Tensor, Parts, Build]],
    made: dict[Tensor, nn.Parameter],
) -> None:
    table = _Table(internals.parameter_table(module))
    table.recipes, table.buffers = {}, dict(internals.buffer_table(module))
    for key, (param, parts, build) in found.items():
        names = sorted(parts, key=lambda name: -parts[name].nbytes)
        table.recipes[key] = _Blueprint(build, {n: (parts[n].dtype, parts[n].shape) for n in names})
        # As bytes, they are safe from `model.to(dtype)` and from a compute dtype.
        codes, *others = (internals.as_bytes(parts[name].detach()) for name in names)
        table[key] = parameter = made.setdefault(param, nn.Parameter(codes, requires_grad=False))
        vars(parameter)[PACKED] = True
        if holder := holder_of(param):
            vars(parameter)[HOLDER] = holder
        table.buffers.update(zip((f"{key}_{name}" for name in names[1:]), others, strict=True))
    object.__setattr__(module, "__dict__", internals.with_tables(module, table, table.buffers))
    if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would rewrite the weight
        vars(module)["support_avx512bf16_for_cpu"] = False


def _take_apart(param: Any, device: torch.device) -> tuple[Parts, Build] | None:
    """None for what is not a frozen quantized weight, which `shard` takes or refuses as usual."""
    if type(param) is nn.Parameter or param.requires_grad or param.is_meta:
        return None
    if type(param).__name__ == "Params4bit" and param.quant_state is not None:
        parts, build = _bitsandbytes(param)
    elif subclasses.is_wrapper(param):
        parts, build = _wrapper(param, device)
    else:
        return None
    plain = all(type(part) is Tensor and part.is_contiguous() for part in parts.values())
    return (parts, build) if parts and plain else None


def _wrapper(param: Any, device: torch.device) -> tuple[Parts, Build]:
    cls, (parts, _) = type(param), subclasses.flatten(param)
    _, rest = subclasses.flatten(param.to(device))  # it may record the device
    return parts, lambda parts: subclasses.unflatten(cls, parts, rest)


def _bitsandbytes(param: Any) -> tuple[Parts, Build]:
    cls, outer, inner = type(param), param.quant_state, param.quant_state.state2
    options = {k: v for k, v in vars(param).items() if k not in ("module", "quant_state")}

    def tensors(state: Any, prefix: str) -> Parts:
        return {prefix + k: v for k, v in vars(state).items() if isinstance(v, Tensor)}

    def refilled(state: Any, prefix: str, parts: Parts) -> Any:
        state = copy.copy(state)
        vars(state).update({k: parts[prefix + k] for k in tensors(state, "")})
        return state

    def build(parts: Parts) -> Tensor:
        state = refilled(outer, "", parts)
        if inner is not None:
            state.state2 = refilled(inner, "nested_", parts)
        return cls(parts["data"], quant_state=state, **options)

    nested = {} if inner is None else tensors(inner, "nested_")
    return {"data": param.data, **tensors(outer, ""), **nested}, build
