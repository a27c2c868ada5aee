"""Casting a model's tensors as `from_pretrained(dtype=...)` does, which keeps some in fp32."""

import contextlib
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.checkpoint import huggingface
from isoshard.checkpoint.names import Contents, Renamer
from isoshard.checkpoint.stored import Source
from isoshard.runtime import internals
from isoshard.sharding import as_parameter


class Cast:
    """The dtype of each tensor, by name, in a model of this `dtype`. None changes nothing."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self._kept: dict[str, torch.dtype] = {}
        if dtype is None:
            return
        rename, built = Renamer(model), set[nn.Module]()
        # No model can be built in FP8, which must keep at least what fp16 keeps.
        nearest = dtype if dtype.itemsize > 1 else torch.float16
        for path, module in model.named_modules():
            if not huggingface.is_model(module):
                continue
            kept = dict.fromkeys(_listed_as_fp32(module, nearest), torch.float32)
            if module not in built and huggingface.pretrained(module):
                # A subclass may need more than a config. The models inside it are built instead.
                with contextlib.suppress(Exception):
                    kept = _fixed_by_constructor(module, nearest) | kept
                    built.update(module.modules())
            for name, each in kept.items():
                self._kept.setdefault(f"{rename(path)}.{name}".lstrip("."), each)

    def __call__(self, name: str, tensor: Tensor) -> torch.dtype:
        if self.dtype is None or not tensor.dtype.is_floating_point:
            return tensor.dtype
        return self._kept.get(name, self.dtype)


def widen(model: nn.Module, sources: Mapping[str, Source]) -> None:
    """Give fp32 values room, where a half-precision model asks for it. Collective.

    Only `from_pretrained` acts on the model's list. `from_config` does not.
    """
    rename, chosen = Renamer(model), set()
    for path, module in model.named_modules():
        if not huggingface.is_model(module):
            continue
        state = Contents.of(module).state
        for dtype in torch.float16, torch.bfloat16:
            for name in _listed_as_fp32(module, dtype):
                source = sources.get(f"{rename(path)}.{name}".lstrip("."))
                if source and source.dtype == torch.float32 and state[name].dtype == dtype:
                    chosen.add(id(state[name]))
    for module in model.modules() if chosen else ():
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if keys := [key for key, tensor in own if id(as_parameter(tensor)) in chosen]:
            _to_fp32(module, keys)


def _to_fp32(module: nn.Module, keys: Collection[str]) -> None:
    def convert(tensor: Tensor) -> Tensor:
        # Looked up now, since a sharded module converts stand-ins for its parameters.
        own = [getattr(module, key) for key in keys]
        return tensor.float() if any(tensor is t or tensor is t.grad for t in own) else tensor

    getattr(module, internals.CONVERT_METHOD)(convert, recurse=False)


def _listed_as_fp32(model: Any, dtype: torch.dtype) -> list[str]:
    """The names of the tensors that a transformers or diffusers model asks to keep in fp32."""
    names = Contents.of(model).state
    if huggingface.diffusion(model):
        parts = model._keep_in_fp32_modules or ()
        parts = {parts} if isinstance(parts, str) else set(parts)
        return [name for name in names if not parts.isdisjoint(name.split("."))]
    patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
    return [name for name in names if any(re.search(pattern, name) for pattern in patterns)]


def _fixed_by_constructor(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Many routers are made with `dtype=torch.float32`, which only building the model shows."""
    from transformers.modeling_utils import local_torch_dtype

    config = huggingface.config_in(model, dtype)
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        with torch.device("meta"), local_torch_dtype(dtype):
            state = type(model)(config).state_dict()
    return {
        name: tensor.dtype
        for name, tensor in state.items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype != dtype
    }
