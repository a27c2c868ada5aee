"""accelerate's FSDP checkpoints, where torch's functions fall short. The files are the same."""

import contextlib
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import constants, fsdp_utils, is_peft_model
from torch import Tensor, nn

from isoshard.checkpoint import load, load_full_state_dict
from isoshard.integrations import plugin
from isoshard.integrations import settings as shared
from isoshard.integrations.ranks import RankView
from isoshard.integrations.seams import Call, Seam, replaced
from isoshard.optim.state import Held, restore_state
from isoshard.runtime import marks
from isoshard.transport import Group


def wrap(view: RankView, undo: contextlib.ExitStack) -> None:
    for verb, handler in ("save", view.with_peers), ("load", partial(_load_files, view)):
        seam = Seam("accelerate", fsdp_utils, f"{verb}_fsdp_model", "fsdp_plugin accelerator model")
        seam.wrap_importers(handler, undo)
        parameters = "fsdp_plugin accelerator optimizer model"
        seam = Seam("accelerate", fsdp_utils, f"{verb}_fsdp_optimizer", parameters)
        seam.wrap_importers(partial(_with_optimizer, view, verb == "load"), undo)
    # peft cuts a whole adapter by torch's placements, which can't describe a slice.
    peft, name = sys.modules.get("peft.utils.save_and_load"), "_reshard_dtensor_values_for_load"
    if view.peers > 1 and hasattr(peft, name):
        Seam("peft", peft, name, "").wrap(lambda original, model, state: state, undo)


def innermost(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def save_state(original: Call, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """It keeps a count of micro-batches, which would put another layout's updates out of step."""
    with replaced(accelerator, step=accelerator.step % accelerator.gradient_accumulation_steps):
        return original(accelerator, *args, **kwargs)


def whole_state(view: RankView, original: Call, owner: Any, model: nn.Module, **how: Any) -> Any:
    """The first rank's peers have `process_index` 0 too, and must not save an empty dict."""
    state = original(owner, model, **how)
    if view.peers > 1:
        group = Group.of(range(view.rank * view.peers, (view.rank + 1) * view.peers))
        state = group.broadcast(state)
    return state


def model_state(
    original: Call, model: nn.Module, adapter_only: bool = False, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Prompt learning gives the frozen embedding a second name, on which torch's loader fails."""
    state = original(model, adapter_only, *args, **kwargs)
    if not (adapter_only and plugin.learns_prompts(model)):
        return state
    return {key: value for key, value in state.items() if not key.startswith("word_embeddings.")}


def load_model(
    original: Call, model: nn.Module, state: Any, adapter_only: bool, sd_options: Any
) -> Any:
    """torch can't cut a whole tensor into tensor-parallel slices."""
    if sd_options.full_state_dict and any(map(marks.split_of, model.parameters())):
        load_full_state_dict(model, state, strict=not (adapter_only and is_peft_model(model)))
        return nn.modules.module._IncompatibleKeys([], [])
    return original(model, state, adapter_only, sd_options)


def _load_files(
    view: RankView,
    original: Call,
    config: Any,
    accelerator: Any,
    model: nn.Module,
    folder: str,
    index: int = 0,
    **options: Any,
) -> Any:
    """A run under DDP, or with `save_only_model`, has written safetensors alone."""
    accelerator.wait_for_everyone()
    file = Path(folder, f"{constants.SAFE_MODEL_NAME}{_suffix(index)}.safetensors")
    is_plain = file.exists() and not any(Path(folder).glob(f"{constants.FSDP_MODEL_NAME}*"))
    if not Group.world().broadcast(is_plain):
        return view.with_peers(original, config, accelerator, model, folder, index, **options)
    return load(file, model)


def _suffix(index: int) -> str:
    return f"_{index}" if index else ""


def _with_optimizer(
    view: RankView,
    loads: bool,
    original: Call,
    config: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    folder: str,
    index: int = 0,
    **options: Any,
) -> None:
    inner = innermost(optimizer)
    params = [param for group in inner.param_groups for param in group["params"]]
    if not set(params) <= set(model.parameters()):  # accelerate pairs them by their order
        model = nn.ModuleList(accelerator._models)
    is_whole = config.state_dict_type.name == "FULL_STATE_DICT"
    if not (loads and is_whole) or type(inner).__module__.startswith("torchao."):
        view.with_peers(original, config, accelerator, optimizer, model, folder, index, **options)
        return
    # torch's loader fails on slices, and on parameters with no state, as under plain SGD.
    accelerator.wait_for_everyone()
    file = Path(folder, f"{constants.OPTIMIZER_NAME}{_suffix(index)}.bin")
    if not file.exists() and file.with_suffix(".pt").exists():  # Trainer's, under DDP
        file = file.with_suffix(".pt")
    saved = torch.load(file, "cpu", weights_only=True, mmap=True)
    inner.load_state_dict({"state": {}, "param_groups": saved["param_groups"]})
    shared.keep_exact([inner])  # the groups have come from the checkpoint
    names = [name for group in saved["param_groups"] for name in group["params"]]
    state = {
        param: {k: Held(v, param) if isinstance(v, Tensor) else v for k, v in entries.items()}
        for name, param in zip(names, params, strict=True)
        if (entries := saved["state"].get(name))
    }
    restore_state(inner, state)
    accelerator.wait_for_everyone()
