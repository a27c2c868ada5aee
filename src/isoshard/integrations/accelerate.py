"""isoshard under accelerate, and so under `transformers.Trainer` and TRL.

accelerate is told that it runs FSDP2. Its data loaders, checkpoints and evaluation then work as
they are, on our DTensors, and only the few functions in `enable` are replaced. Nothing in torch is.
"""

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import accelerate.accelerator as accelerator_module
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState, PartialState, is_initialized
from accelerate.utils import fsdp_utils, operations
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from isoshard import integrations, optim, sharding
from isoshard.integrations import exact, loaders, plugin, quantized, saving, trainer
from isoshard.integrations import settings as shared
from isoshard.integrations.conditions import Conditions
from isoshard.integrations.ranks import RankView
from isoshard.integrations.seams import Call, Seam, replaced
from isoshard.runtime import device, environment, versions

__all__ = ["enable"]

_undo = contextlib.ExitStack()
_seam = partial(Seam, "accelerate")
_RESET = _seam(AcceleratorState, "_reset_state", "")
_replacements: Any = WeakIdKeyDictionary()  # of parameters, for optimizers that are prepared later


def enable(**settings: Any) -> contextlib.ExitStack:
    """Make every model that accelerate prepares run on isoshard. Call it first in the script.

    The settings are those of `isoshard.parallelize`, and take precedence over the script's FSDP and
    parallelism configuration. Under `exact`, transformers' models get `isoshard.nn.attention`,
    unless they are asked for another. To undo the call, close the result, or use it in `with`.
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
    view = RankView(settings, Conditions(bool(settings.get("exact"))))
    with contextlib.ExitStack() as undo:
        handlers: dict[Seam, Call] = {
            _seam(PartialState, "__init__", "self cpu"): partial(_join, view),
            _seam(AcceleratorState, "__init__", "self mixed_precision cpu"): (
                partial(_choose_fsdp, view)
            ),
            _seam(Accelerator, "__init__", "self"): partial(_start, view),
            _seam(Accelerator, "prepare", "self"): _prepare,
            _seam(Accelerator, "prepare_model", "self model"): _prepare_alone,
            _seam(Accelerator, "prepare_data_loader", "self"): partial(_prepare_loader, view),
            _seam(accelerator_module, "fsdp2_apply_ac", "accelerator model"): _checkpoint_blocks,
            _seam(accelerator_module, "fsdp2_prepare_model", "accelerator model"): (
                partial(_prepare_model, view)
            ),
            _seam(DataLoaderShard, "__iter__", "self"): partial(loaders.iterate, view),
            _seam(DataLoaderDispatcher, "__iter__", "self"): partial(loaders.iterate, view),
            _seam(DataLoaderDispatcher, "__len__", "self"): loaders.length,
            _seam(PartialState, "split_between_processes", "self inputs"): view.split,
            _seam(Accelerator, "num_processes", "self"): view.count,
            _seam(Accelerator, "process_index", "self"): view.index,
            _seam(Accelerator, "is_last_process", "self"): view.with_peers,
            _seam(Accelerator, "gather", "self tensor"): view.without_fillers,
            _seam(Accelerator, "gather_for_metrics", "self"): view.without_fillers,
            _seam(Accelerator, "reduce", "self tensor reduction scale"): view.reduce,
            _seam(operations, "_gpu_gather", "tensor"): view.gather,
            _seam(operations, "_gpu_gather_object", "object"): view.gather_objects,
            _seam(Accelerator, "no_sync", "self model"): _no_sync,
            _seam(Accelerator, "backward", "self loss"): partial(_backward, view),
            _seam(Accelerator, "clip_grad_norm_", "self parameters max_norm norm_type"): _clip,
            _seam(AcceleratedOptimizer, "step", "self"): partial(_step_optimizer, view),
            _seam(AcceleratedScheduler, "step", "self"): partial(_step_scheduler, view),
            _seam(Accelerator, "save_state", "self"): saving.save_state,
            _seam(Accelerator, "get_state_dict", "self model"): partial(saving.whole_state, view),
            _seam(fsdp_utils, "_get_model_state_dict", "model adapter_only"): saving.model_state,
            _seam(fsdp_utils, "_set_model_state_dict", "model state_dict"): saving.load_model,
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


def _join(
    view: RankView, original: Call, state: PartialState, cpu: bool = False, **kwargs: Any
) -> None:
    """accelerate runs distributed only under a launcher, and on CPU only if asked. We always do."""
    if state.initialized:
        return original(state, cpu, **kwargs)
    trainer.wrap_arguments(view, _undo)
    kind = device.current_device().type if dist.is_initialized() else device.preferred_type()
    cpu = cpu or kind == "cpu"
    if environment.launch() is None and not dist.is_initialized():
        device.init(device="cpu" if cpu else None, timeout=kwargs.get("timeout"))
    if "LOCAL_RANK" not in os.environ and dist.is_initialized() and dist.get_world_size() == 1:
        os.environ["LOCAL_RANK"] = "0"
    return original(state, cpu, **kwargs)


def _choose_fsdp(
    view: RankView, original: Call, state: AcceleratorState, *args: Any, **kwargs: Any
) -> None:
    """accelerate drops the FSDP plugin on CPU ranks. A script that has none gets the default."""
    config, is_new = kwargs.pop("parallelism_config", None), not is_initialized()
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
    if is_new:
        view.adopt(config)
        # With any other, accelerate would convert the model and cut the batches by itself.
        if config is not None and config.dp_shard_enabled and view.peers == 1:
            state.parallelism_config = config


def _start(view: RankView, original: Call, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    """By now the script has imported its trainer, which takes too long to do for nothing."""
    original(accelerator, *args, **kwargs)
    if view.orders_data:
        loaders.keep_epochs(accelerator)
    saving.wrap(view, _undo)
    trainer.wrap_arguments(view, _undo)
    trainer.wrap(view, _undo)
    if (utils := sys.modules.get("trl.models.utils")) is not None:
        seam = Seam("trl", utils, "prepare_fsdp", "model accelerator")
        seam.wrap_importers(partial(_prepare_reference, view), _undo)


# Preparing


def _prepare(original: Call, accelerator: Any, *args: Any, device_placement: Any = None) -> Any:
    """Any models and optimizers, together or apart, as under DDP."""
    if any(isinstance(each, optim.ShardedOptimizer) for each in args):
        raise TypeError(
            "accelerate copies and saves an optimizer's state as if all ranks had a part of each "
            "tensor, which is not so in a ShardedOptimizer. Pass a stock one, such as AdamW."
        )
    results = list(args)
    for index, each in enumerate(args):
        if isinstance(each, nn.Module):
            before = fsdp_utils.fsdp2_canonicalize_names(dict(each.named_parameters()))
            results[index] = model = original(accelerator, each)
            accelerator._models[:] = dict.fromkeys(accelerator._models)
            after = fsdp_utils.fsdp2_canonicalize_names(dict(model.named_parameters()))
            _replacements.update((p, after[n]) for n, p in before.items() if p is not after[n])
        elif isinstance(each, Optimizer):
            results[index] = accelerator.prepare_optimizer(each)
        elif isinstance(each, DataLoader):
            placement = device_placement and device_placement[index]
            results[index] = accelerator.prepare_data_loader(each, placement)
    for index, each in enumerate(args):
        if not isinstance(each, nn.Module | Optimizer | DataLoader):  # a scheduler comes last
            results[index] = original(accelerator, each)
        elif not isinstance(each, nn.Module):
            results[index]._is_accelerate_prepared = True
    for optimizer in map(saving.innermost, accelerator._optimizers):
        for group in optimizer.param_groups:
            group["params"][:] = [_replacements.get(param, param) for param in group["params"]]
        shared.keep_exact([optimizer])
        quantized.save_as_values(optimizer)
    return tuple(results) if len(results) > 1 else results[0]


def _prepare_alone(
    original: Call,
    accelerator: Accelerator,
    model: nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    if evaluation_mode:
        return original(accelerator, model, device_placement, evaluation_mode)
    return accelerator.prepare(model)


def _prepare_loader(view: RankView, original: Call, owner: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as undo:
        if view.orders_data:
            seam = _seam(accelerator_module, "prepare_data_loader", "dataloader")
            seam.wrap(partial(loaders.prepare, view, len(owner._dataloaders)), undo)
        return original(owner, *args, **kwargs)


def _prepare_model(
    view: RankView, original: Call, accelerator: Accelerator, model: nn.Module
) -> nn.Module:
    if _replaces_attention(view.settings) and not plugin.is_sharded(model):
        integrations.transformers.adopt(model)  # in case it was made before `enable`
    plugin.shard(accelerator, model, view.layout)
    return model


def _prepare_reference(
    view: RankView, original: Call, model: nn.Module, accelerator: Accelerator
) -> nn.Module:
    # `units` and `ignore` may name parts of the trained model.
    general = {k: v for k, v in view.settings.items() if k not in ("units", "ignore")}
    with replaced(view, settings=general):
        return _prepare_model(view, original, accelerator, model).eval()


def _checkpoint_blocks(original: Call, accelerator: Accelerator, model: nn.Module) -> nn.Module:
    """Once only: Trainer prepares a model again if it has evaluated it."""
    return model if plugin.is_sharded(model) else original(accelerator, model)


# Stepping


def _no_sync(original: Call, accelerator: Accelerator, model: nn.Module) -> Any:
    return sharding.no_sync(model)


def _backward(
    view: RankView, original: Call, accelerator: Any, loss: Tensor, **kwargs: Any
) -> None:
    weight = 1 / accelerator.gradient_accumulation_steps
    if (reading := view.reading) is not None:
        if reading.earlier_unused or reading.other_real not in (None, reading.real):
            reading.earlier_unused = True
            view.conditions.warn(
                "this loop took several batches for one backward pass, so it may repeat examples "
                "to fill an epoch's last step. Take one batch at a time, from one loader."
            )
        if view.rank >= reading.real_batches():
            weight = 0  # see Note [Fillers]
    if not view.exact:
        return original(accelerator, loss if weight else loss * 0, **kwargs)
    view.conditions.before_backward(accelerator._models, reading)
    loss = loss * weight
    with replaced(accelerator, gradient_accumulation_steps=1), exact.averaging(loss, view.size):
        return original(accelerator, loss, **kwargs)


def _step_optimizer(view: RankView, original: Call, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)  # its closure may call backward
    view.conditions.after_step(view.reading)
    return result


def _step_scheduler(view: RankView, original: Call, owner: Any, *args: Any, **kwargs: Any) -> None:
    """accelerate steps it once for each process. See Note [Peers count once]."""
    groups = [group for optimizer in owner.optimizers for group in optimizer.param_groups]
    rates = [group["lr"] for group in groups]
    with view.as_processes(AcceleratorState()), view.as_processes(PartialState()):
        original(owner, *args, **kwargs)
    is_repeated = owner.step_with_optimizer and not owner.split_batches and view.size > 1
    if view.exact and is_repeated and rates != [group["lr"] for group in groups]:
        view.conditions.warn(
            "accelerate steps a prepared scheduler once for each process. Count its steps in "
            "updates, don't prepare it, and step it if accelerator.sync_gradients."
        )


def _clip(
    original: Call,
    accelerator: Accelerator,
    parameters: Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2,
) -> Tensor:
    accelerator.unscale_gradients()
    return optim.clip_grad_norm_(parameters, max_norm, norm_type)
