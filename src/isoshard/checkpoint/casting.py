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
        # No model can be built in FP8, which must keep at least what fp16 keeps.
        nearest, built = dtype if dtype.itemsize > 1 else torch.float16, set[nn.Module]()
        for prefix, inner in _models_in(model):
            if inner not in built and huggingface.pretrained(inner):
                # A subclass may need more than a config. The models inside it are built instead.
                with contextlib.suppress(Exception):
                    for name, each in _fixed_by_constructor(inner, nearest).items():
                        self._kept[prefix + name] = each
                    built.update(inner.modules())
        self._kept |= dict.fromkeys(_listed_as_fp32(model, nearest), torch.float32)

    def __call__(self, name: str, tensor: Tensor) -> torch.dtype:
        if self.dtype is None or not tensor.dtype.is_floating_point:
            return tensor.dtype
        return self._kept.get(name, self.dtype)


def widen(model: nn.Module, state: Mapping[str, Any], sources: Mapping[str, Source]) -> None:
    """Give fp32 values room, where a half-precision model asks for it. Collective.

    Only `from_pretrained` acts on the model's list. `from_config` does not.
    """
    chosen = set()
    for dtype in torch.float16, torch.bfloat16:
        for name in _listed_as_fp32(model, dtype) & sources.keys():
            if sources[name].dtype == torch.float32 and state[name].dtype == dtype:
                chosen.add(id(state[name]))
    for module in model.modules():
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if keys := [key for key, tensor in own if id(as_parameter(tensor)) in chosen]:
            _to_fp32(module, keys)


def _to_fp32(module: nn.Module, keys: Collection[str]) -> None:
    def convert(tensor: Tensor) -> Tensor:
        # Looked up now, since a sharded module converts stand-ins for its parameters.
        own = [getattr(module, key) for key in keys]
        return tensor.float() if any(tensor is t or tensor is t.grad for t in own) else tensor

    getattr(module, internals.CONVERT_METHOD)(convert, recurse=False)


def _models_in(model: nn.Module) -> list[tuple[str, Any]]:
    """Each transformers or diffusers model, outermost first, after the prefix of its names."""
    rename = Renamer(model)
    return [
        (f"{rename(path)}.".lstrip("."), module)
        for path, module in model.named_modules()
        if module is huggingface.pretrained(module) or module is huggingface.diffusion(module)
    ]


def _listed_as_fp32(model: nn.Module, dtype: torch.dtype) -> set[str]:
    """The names of the tensors that transformers and diffusers models ask to keep in fp32."""
    listed = set()
    for prefix, inner in _models_in(model):
        if huggingface.diffusion(inner):
            parts = getattr(inner, internals.DIFFUSERS_FP32_MODULES) or ()
            parts = [parts] if isinstance(parts, str) else parts
            patterns = [rf"(^|\.){re.escape(part)}(\.|$)" for part in parts]
        else:
            globs = getattr(inner, internals.HUGGING_FACE_DTYPE_METHOD)(dtype)
            patterns = [glob.replace("*", ".*") for glob in globs]
        if patterns:
            names = filter(re.compile("|".join(patterns)).search, Contents.of(inner).state)
            listed |= {prefix + name for name in names}
    return listed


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
