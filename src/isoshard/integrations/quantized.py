"""torchao's quantized optimizer state in accelerate's checkpoints, which hold plain tensors."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from isoshard.runtime import internals

_HOOKED = "_isoshard_saves_values"


def save_as_values(optimizer: Optimizer) -> None:
    """Make `state_dict` dequantize the state, and `load_state_dict` quantize it again."""
    if not type(optimizer).__module__.startswith("torchao.") or _HOOKED in vars(optimizer):
        return
    vars(optimizer)[_HOOKED] = True
    replaced: dict[Tensor, dict[str, Any]] = {}

    def before_load(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        replaced.update(optimizer.state)  # torch's loader has taken a step, to create it

    def after_load(optimizer: Optimizer) -> None:
        for param, entries in replaced.items():
            loaded = optimizer.state[param]
            for key in (key for key in entries.keys() & loaded if _is_quantized(entries[key])):
                internals.local_tensor(entries[key]).copy_(internals.local_tensor(loaded[key]))
                loaded[key] = entries[key]
        replaced.clear()

    optimizer.register_state_dict_post_hook(_dequantize)
    optimizer.register_load_state_dict_pre_hook(before_load)
    optimizer.register_load_state_dict_post_hook(after_load)


def _is_quantized(value: object) -> bool:
    return isinstance(value, DTensor) and type(internals.local_tensor(value)) is not Tensor


def _dequantize(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    def values_of(value: Any) -> Any:
        if not _is_quantized(value):
            return value
        local = internals.local_tensor(value).dequantize().to(value.dtype)
        return internals.wrap_local(local, internals.dtensor_spec(value))

    saved["state"] = {
        number: {key: values_of(value) for key, value in entries.items()}
        for number, entries in saved["state"].items()
    }
