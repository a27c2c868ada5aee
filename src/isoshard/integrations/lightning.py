"""A Lightning strategy that shards the LightningModule.

Lightning's DDP strategy starts the ranks and divides the data; its wrapper is never made.
Checkpoints hold whole tensors, so any strategy and any number of ranks can load them.
"""

import contextlib
import sys
from collections.abc import Mapping
from importlib import import_module, util
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from isoshard import optim, sharding
from isoshard.checkpoint import full_state_dict, load_full_state_dict
from isoshard.integrations import settings as shared
from isoshard.integrations.seams import Seam
from isoshard.optim.state import Held, restore_state
from isoshard.parallelize import parallelize
from isoshard.runtime.marks import CLAIM

__all__ = ["Strategy"]


def _package() -> str:
    """Lightning has two names, whose classes don't mix. Prefer the one that is in use."""
    names = "lightning.pytorch", "pytorch_lightning"
    in_use = (name for name in names if name in sys.modules)
    return next(in_use, names[util.find_spec("lightning") is None])


_strategies = import_module(f"{_package()}.strategies")
_DDPStrategy: Any = _strategies.DDPStrategy
_PASSED_ON = ("checkpoint_io", "cluster_environment", "process_group_backend", "timeout")
_OVERRIDDEN = {
    "setup": "self trainer",
    "teardown": "self",
    "block_backward_sync": "self",
    "lightning_module_state_dict": "self",
    "load_model_state_dict": "self checkpoint strict",
    "optimizer_state": "self optimizer",
    "load_optimizer_state_dict": "self checkpoint",
}


class Strategy(_DDPStrategy):  # type: ignore[misc]
    """Takes the settings of `isoshard.shard`.

    `timeout`, `process_group_backend`, `cluster_environment` and `checkpoint_io` go to Lightning.
    """

    def __init__(self, **settings: Any) -> None:
        theirs = {name: settings.pop(name) for name in _PASSED_ON if name in settings}
        shared.check("Strategy", settings)
        for name, parameters in _OVERRIDDEN.items():
            Seam("pytorch-lightning", _DDPStrategy, name, parameters).find()
        super().__init__(**theirs)
        self._settings = settings

    def setup(self, trainer: Any) -> None:
        model, plugin = self.lightning_module, self.precision_plugin
        self.accelerator.setup(trainer)
        if CLAIM not in vars(model):  # else an earlier `fit` or `validate` has sharded it
            if self._layer_sync is not None:
                self._layer_sync.apply(model)
            plugin.convert_module(model)
            parallelize(model, **self._settings)
        self.model_to_device()  # what is not sharded, such as the state of metrics
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            shared.keep_exact(self.optimizers, self.world_size)
        self.setup_precision_plugin()
        Seam("pytorch-lightning", type(plugin), "clip_grad_by_norm", "self optimizer").find()
        plugin.clip_grad_by_norm = _clip

    def teardown(self) -> None:
        """Unlike Lightning's, this leaves the model on its device, where alone it can run."""
        for part in self.cluster_environment, self.precision_plugin, self.accelerator:
            part.teardown()
        self.checkpoint_io.teardown()

    def block_backward_sync(self) -> contextlib.AbstractContextManager[None]:
        """Holding gradients back would keep them whole, which stages 2 and 3 are meant to avoid."""
        if self._settings.get("stage", 3) >= 2:
            return contextlib.nullcontext()
        return sharding.no_sync(self.lightning_module)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return full_state_dict(self.lightning_module)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if any(map(sharding.is_spread, self.lightning_module.parameters())):
            load_full_state_dict(self.lightning_module, checkpoint["state_dict"], strict=strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved = super().optimizer_state(optimizer)
        if isinstance(optimizer, optim.ShardedOptimizer):  # Lightning has consolidated it
            return saved
        params, state = _numbered(optimizer, saved), {}
        sharding.together("saving a checkpoint", params.values())
        for number, entries in saved["state"].items():
            whole = {key: _whole(params[number], value) for key, value in entries.items()}
            if self.is_global_zero:
                state[number] = whole
        return {**saved, "state": state}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            if isinstance(optimizer, optim.ShardedOptimizer):
                optimizer.load_state_dict(saved)
                continue
            optimizer.load_state_dict({**saved, "state": {}})
            shared.keep_exact([optimizer], ranks=1)  # the groups have come from the checkpoint
            state = {
                param: {key: _stored(param, value) for key, value in saved["state"][number].items()}
                for number, param in _numbered(optimizer, saved).items()
                if number in saved["state"]
            }
            restore_state(optimizer, state)


def _clip(optimizer: Optimizer, clip_val: float) -> None:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    optim.clip_grad_norm_(params, clip_val)


def _numbered(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[int, Tensor]:
    """The optimizer's parameters, by their numbers in a state dict."""
    groups = zip(saved["param_groups"], optimizer.param_groups, strict=True)
    return {
        number: param
        for numbers, params in groups
        for number, param in zip(numbers["params"], params["params"], strict=True)
    }


@torch.no_grad()
def _whole(param: Tensor, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if sharding.is_spread(value):
        value = sharding.whole_of(param if value.shape == param.shape else value, value)
    return value.cpu()


def _stored(param: Tensor, value: Any) -> Any:
    return Held(value, param) if isinstance(value, Tensor) else value
