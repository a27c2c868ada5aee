"""Sharding a model as accelerate's FSDP plugin asks."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import fsdp_utils
from torch import Tensor, nn
from torch.distributed import fsdp

from isoshard import sharding
from isoshard.integrations import settings as shared
from isoshard.integrations.seams import Seam
from isoshard.parallel import steps
from isoshard.parallelize import parallelize
from isoshard.runtime import internals, marks
from isoshard.runtime.marks import CLAIM

WRAP_POLICY = Seam("accelerate", fsdp_utils, "fsdp2_prepare_auto_wrap_policy", "fsdp2_plugin model")
IGNORED = Seam("accelerate", fsdp_utils, "get_parameters_from_modules", "modules model device")


def is_sharded(model: nn.Module) -> bool:
    return CLAIM in vars(internals.uncompiled(model))


def shard(accelerator: Accelerator, model: nn.Module, settings: Mapping[str, Any]) -> None:
    """Shard `model`, unless the user has. `settings` take precedence over the plugin's."""
    root = internals.uncompiled(model)
    if any(isinstance(m, fsdp.FSDPModule) and CLAIM not in vars(m) for m in root.modules()):
        raise ValueError(
            "This model was sharded by torch's fully_shard, so isoshard can't run it. Import "
            "fully_shard from isoshard, or remove the calls and let the trainer shard it."
        )
    if not is_sharded(root):
        _shard(accelerator, root, {**_translate(accelerator, root), **settings})
    _check_peers(root, settings)
    if not hasattr(root, "no_sync"):  # as DDP has
        vars(root)["no_sync"] = functools.partial(sharding.no_sync, root)
    if callable(getattr(root, "generate", None)):
        # One pass for all its tokens, so that ranks may stop at different lengths.
        sharding.register_fsdp_forward_method(root, "generate")


def _check_peers(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """The data may have been divided already, by the settings alone."""
    mesh = marks.remembered_mesh(model)
    for axis in "pipeline", "context", "tensor":
        size = 1 if mesh is None else len(steps.along(mesh, axis))
        if size != settings.get(axis, 1):
            shared.check("enable", {axis: size})
            raise ValueError(
                f"This model has {size} ranks on its {axis} axis, and the data is divided for "
                f"{settings.get(axis, 1)}. Pass {axis}={size} to enable."
            )


def _translate(accelerator: Accelerator, model: nn.Module) -> dict[str, Any]:
    plugin = accelerator.state.fsdp_plugin
    plugin.set_auto_wrap_policy(model)
    return {
        "units": WRAP_POLICY.find()(plugin, model),
        "stage": 3 if plugin.reshard_after_forward else 2,
        "offload": isinstance(plugin.cpu_offload, fsdp.CPUOffloadPolicy),
    }


def _shard(accelerator: Accelerator, model: nn.Module, settings: dict[str, Any]) -> None:
    plugin, device = accelerator.state.fsdp_plugin, accelerator.device
    if plugin.cpu_ram_efficient_loading and not accelerator.is_main_process:
        _leave_meta(model)
    if accelerator.mixed_precision != "no":  # as accelerate does, keep master weights in fp32
        for param in model.parameters():
            if param.requires_grad and not sharding.is_sharded(param):
                param.data = param.data.float()
    ignored = IGNORED.find()(plugin.ignored_modules, model, None)
    given = settings.get("ignore", ())
    for each in [given] if isinstance(given, nn.Module | Tensor) else given:
        ignored.update(each.parameters() if isinstance(each, nn.Module) else [each])
    precision = _precision(model, settings.get("precision"), plugin.mixed_precision_policy)
    settings = {**settings, "precision": precision, "ignore": ignored}
    if learns_prompts(model):
        _replicate_prompts(model, settings)
    parallelize(model, **settings)
    for param in (param for param in model.parameters() if param in ignored):
        param.data = param.data.to(device)
        if plugin.cpu_ram_efficient_loading:
            dist.broadcast(param.data, 0)


def _replicate_prompts(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """peft saves a learned prompt by running its encoder, and Trainer saves on one rank alone."""
    precision = settings["precision"]
    for encoder in model.get_submodule("prompt_encoder").children():
        if is_sharded(encoder):
            continue
        own: dict[str, Any] = {
            "stage": 0,
            "units": (),
            "offload": False,
            "precision": precision.get(model) if isinstance(precision, Mapping) else precision,
            "ignore": [param for param in encoder.parameters() if param in settings["ignore"]],
        }
        kept = {name: value for name, value in settings.items() if name not in shared.LAYOUT}
        sharding.shard(encoder, **kept | own)


def learns_prompts(model: nn.Module) -> bool:
    is_peft = isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))
    return is_peft and "prompt_encoder" in dict(model.named_children())


def _precision(model: nn.Module, given: Any, policy: fsdp.MixedPrecisionPolicy | None) -> Any:
    """The trainer's mixed precision fills in the dtypes that `given` leaves open."""
    if policy is None:
        return given
    base = sharding.precision_of(policy)

    def fill(precision: sharding.Precision) -> sharding.Precision:
        if precision.compute is not None:
            return precision
        return dataclasses.replace(
            precision,
            compute=base.compute,
            reduce=precision.reduce or base.reduce,
            output=precision.output or base.output,
        )

    if isinstance(given, Mapping):
        return {model: base, **{key: fill(value) for key, value in given.items()}}
    return base if given is None else fill(given)


def _leave_meta(model: nn.Module) -> None:
    """Give a place to the first rank's values, which `shard` sends one tensor at a time.

    Memory that has never been written to is only address space, so the model is never whole here.
    """
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.is_meta:
            blank = torch.empty_like(tensor, device="cpu")
            if isinstance(tensor, nn.Parameter):
                blank = nn.Parameter(blank, tensor.requires_grad)
            vars(blank).update(vars(tensor))
            torch.utils.swap_tensors(tensor, blank)
