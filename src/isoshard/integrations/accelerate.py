"""isoshard under accelerate, and so under `transformers.Trainer` and TRL.

accelerate is told that it runs FSDP2. Its data loaders, checkpoints and evaluation then work as
they are, on our DTensors, and only the few functions in `enable` are replaced. Nothing in torch is.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from typing import Any

import accelerate.accelerator as accelerator_module
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState, PartialState, is_initialized
from accelerate.utils import fsdp_utils
from torch import Tensor, nn

from isoshard import integrations, optim, sharding
from isoshard.integrations import plugin, quantized
from isoshard.integrations import settings as shared
from isoshard.integrations.seams import Seam
from isoshard.runtime import device, environment, versions

__all__ = ["enable"]

Call = Callable[..., Any]

_undo = contextlib.ExitStack()
_seam = functools.partial(Seam, "accelerate")
_RESET = _seam(AcceleratorState, "_reset_state", "")


def enable(**settings: Any) -> contextlib.ExitStack:
    """Make every model that accelerate prepares run on isoshard. Call it first in the script.

    The settings are those of `isoshard.shard`, and take precedence over the script's FSDP
    configuration. Under `exact`, transformers' models get `isoshard.nn.attention`, unless they are
    asked for another. To undo the call, close the result, or use it in a `with` statement.
    """
    global _undo
    shared.check("enable", settings)
    versions.require("accelerate")
    _undo.close()
    if is_initialized():
        raise RuntimeError(
            "An Accelerator or Trainer exists already, and has chosen how it runs. Call enable "
            "before making one."
        )
    for seam in _RESET, plugin.WRAP_POLICY, plugin.IGNORED:
        seam.find()
    with contextlib.ExitStack() as undo:
        handlers: dict[Seam, Call] = {
            _seam(PartialState, "__init__", "self cpu"): _join,
            _seam(AcceleratorState, "__init__", "self mixed_precision cpu"): _choose_fsdp,
            _seam(Accelerator, "__init__", "self"): functools.partial(_start, settings),
            _seam(Accelerator, "prepare", "self"): _prepare,
            _seam(Accelerator, "no_sync", "self model"): _no_sync,
            _seam(Accelerator, "clip_grad_norm_", "self parameters max_norm norm_type"): _clip,
            _seam(accelerator_module, "fsdp2_apply_ac", "accelerator model"): _checkpoint_blocks,
            _seam(accelerator_module, "_get_parameter_id", "param"): _parameter_id,
            _seam(fsdp_utils, "_get_model_state_dict", "model adapter_only"): _state_to_save,
            _seam(accelerator_module, "fsdp2_prepare_model", "accelerator model"): (
                functools.partial(_prepare_model, settings)
            ),
        }
        for seam, handler in handlers.items():
            seam.wrap(handler, undo)
        if _replaces_attention(settings):
            integrations.transformers.use_by_default(undo)
        undo.callback(_RESET.find())
        _undo = undo.pop_all()
    return _undo


def _replaces_attention(settings: Mapping[str, Any]) -> bool:
    """Exact runs need deterministic kernels, and with a mask SDPA's are very slow."""
    return bool(settings.get("exact")) and find_spec("transformers") is not None


# Starting


def _join(original: Call, state: PartialState, cpu: bool = False, **kwargs: Any) -> None:
    """accelerate runs distributed only under a launcher, and on CPU only if asked. We always do."""
    if state.initialized:
        return original(state, cpu, **kwargs)
    kind = device.current_device().type if dist.is_initialized() else device.preferred_type()
    cpu = cpu or kind == "cpu"
    if environment.launch() is None and not dist.is_initialized():
        device.init(device="cpu" if cpu else None, timeout=kwargs.get("timeout"))
    if "LOCAL_RANK" not in os.environ and dist.is_initialized() and dist.get_world_size() == 1:
        os.environ["LOCAL_RANK"] = "0"
    return original(state, cpu, **kwargs)


def _choose_fsdp(original: Call, state: AcceleratorState, *args: Any, **kwargs: Any) -> None:
    """accelerate drops the FSDP plugin on CPU ranks. A script that has none gets the default."""
    original(state, *args, **kwargs)
    if state.distributed_type == DistributedType.NO:
        raise RuntimeError(
            "accelerate was set up for a lone process before enable was called. Call enable before "
            "making TrainingArguments or a PartialState."
        )
    if state.distributed_type in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
        raise ValueError(
            f"isoshard can't run under {state.distributed_type.value}. Remove that configuration."
        )
    if getattr(state, "fsdp_plugin", None) is None:
        state.fsdp_plugin = kwargs.get("fsdp_plugin") or FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type="FULL_STATE_DICT"
        )
        if state.mixed_precision != "no":
            state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
    state.distributed_type = DistributedType.FSDP
    if state.fsdp_plugin.fsdp_version != 2:
        raise ValueError("isoshard stands in for FSDP2, not FSDP1. Set fsdp_version to 2.")
    if state.mixed_precision == "fp8":
        raise ValueError(
            "accelerate's fp8 mode makes weights that only torch's FSDP can gather. Use bf16, and "
            'pass precision=isoshard.Precision(matmul_format="fp8") to enable.'
        )
    if state.parallelism_config and state.parallelism_config.non_data_parallel_size > 1:
        raise ValueError(
            "isoshard can't run under accelerate's tensor, context or sequence parallelism. Set "
            "only dp_shard_size and dp_replicate_size."
        )


def _start(settings: Mapping[str, Any], original: Call, *args: Any, **kwargs: Any) -> None:
    """TRL shards a reference model by itself. By now its trainer's module has been imported."""
    original(*args, **kwargs)
    if (utils := sys.modules.get("trl.models.utils")) is None:
        return
    seam = Seam("trl", utils, "prepare_fsdp", "model accelerator")
    theirs = getattr(seam.find(), "__wrapped__", utils.prepare_fsdp)
    for name, module in list(sys.modules.items()):
        if name.startswith("trl.") and vars(module).get(seam.name) is theirs:
            seam._replace(owner=module).wrap(functools.partial(_prepare_reference, settings), _undo)


# Preparing


def _prepare(original: Call, accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, optim.ShardedOptimizer) for each in args):
        raise TypeError(
            "accelerate copies and saves an optimizer's state as if all ranks had a part of each "
            "tensor, which is not so in a ShardedOptimizer. Pass a stock one, such as AdamW."
        )
    result = original(accelerator, *args, **kwargs)
    prepared = result if len(args) > 1 else [result]
    optimizers = [_innermost(each) for each in prepared if isinstance(each, AcceleratedOptimizer)]
    shared.keep_exact(optimizers, accelerator.num_processes)
    for optimizer in optimizers:
        quantized.save_as_values(optimizer)
    return result


def _innermost(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _prepare_model(
    settings: Mapping[str, Any], original: Call, accelerator: Accelerator, model: nn.Module
) -> nn.Module:
    if _replaces_attention(settings) and not plugin.is_sharded(model):
        integrations.transformers.adopt(model)  # in case it was made before `enable`
    plugin.shard(accelerator, model, settings)
    return model


def _prepare_reference(
    settings: Mapping[str, Any], original: Call, model: nn.Module, accelerator: Accelerator
) -> nn.Module:
    # `units` and `ignore` may name parts of the trained model.
    general = {k: v for k, v in settings.items() if k not in ("units", "ignore")}
    return _prepare_model(general, original, accelerator, model).eval()


def _checkpoint_blocks(original: Call, accelerator: Accelerator, model: nn.Module) -> nn.Module:
    """Once only: Trainer prepares a model again if it has evaluated it."""
    return model if plugin.is_sharded(model) else original(accelerator, model)


def _parameter_id(original: Call, param: Tensor) -> int:
    """accelerate tells parameters apart by their addresses, which empty shards share."""
    return id(param) if sharding.is_sharded(param) else original(param)


def _state_to_save(
    original: Call, model: nn.Module, adapter_only: bool = False, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Prompt learning gives the frozen embedding a second name, on which torch's loader fails."""
    state = original(model, adapter_only, *args, **kwargs)
    if not (adapter_only and plugin.learns_prompts(model)):
        return state
    return {key: value for key, value in state.items() if not key.startswith("word_embeddings.")}


# Stepping


def _no_sync(original: Call, accelerator: Accelerator, model: nn.Module) -> Any:
    return sharding.no_sync(model)


def _clip(
    original: Call,
    accelerator: Accelerator,
    parameters: Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2,
) -> Tensor:
    accelerator.unscale_gradients()
    return optim.clip_grad_norm_(parameters, max_norm, norm_type)
