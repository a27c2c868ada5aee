"""Running a script in fp32 that asks for bf16 or fp16, whose rounding would hide a small error."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy

from isoshard.parity.substitutes.calls import Call, edit_arguments, rewrite_calls
from isoshard.sharding import Precision

_LOW = (torch.bfloat16, torch.float16)
# For these a dtype says how to read bytes.
_REINTERPRETING = (Tensor.view, torch.frombuffer, torch.from_file, torch.asarray)


def lift_precision() -> None:
    edit_arguments(torch.autocast, "__init__", lambda given: given.update(enabled=False))
    # Engines size their buffers by these, so they must not see another dtype than they ask for.
    for policy in MixedPrecisionPolicy, Precision:
        edit_arguments(policy, "__init__", _lift_all)
    edit_arguments(torch, "set_default_dtype", _lift_all)
    rewrite_calls(_in_fp32)


def _lifted(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in _LOW else value


def _lift_all(given: dict[str, Any]) -> None:
    given.update({name: _lifted(value) for name, value in given.items()})


def _in_fp32(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if func is Tensor.bfloat16 or func is Tensor.half:
        return Tensor.float, args, kwargs
    if func in _REINTERPRETING:
        return func, args, kwargs
    return func, tuple(map(_lifted, args)), {name: _lifted(each) for name, each in kwargs.items()}
