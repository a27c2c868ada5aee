"""How fast a run goes: a token's arithmetic, a device's peak, and the ranks that are late."""

import statistics
import time
from typing import Any

from torch import nn

from isoshard.runtime.errors import name_ranks
from isoshard.train import models
from isoshard.transport import Group

# The makers' dense bfloat16 TFLOP/s. The first key that is a word of the device's name applies.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_PEAKS |= {"A100": 312, "B200": 2250, "L40S": 362, "MI300X": 1307}
# What configs call the number of experts that a token visits.
_VISITS = "num_experts_per_tok", "top_k_experts", "moe_topk"
_LEAST_MILLISECONDS = 5000  # over which to compare the ranks


def peak_tflops(device_name: str) -> float | None:
    words = f" {device_name.replace('-', ' ')} "
    return next((peak for name, peak in _PEAKS.items() if f" {name} " in words), None)


def flops_per_token(model: Any, length: int) -> float:
    """Of a forward and a backward pass, as PaLM's paper counts them for MFU.

    Attention counts as unmasked, and what is recomputed does not count.
    """
    count, visits = len(models.blocks(model)), None
    if hasattr(model, "config"):
        config = model.config.get_text_config()
        # Gemma 4's layers differ, and its own config refuses to answer for them.
        is_mixed = getattr(config, "is_heterogeneous", False)
        layers = list(config.per_layer_config) if is_mixed else [config] * count
        widths = sum(map(_attention_width, layers))
        visits = next((n for c in layers for key in _VISITS if (n := getattr(c, key, None))), None)
    else:
        widths = count * model.shape.width
    total: float = 12 * widths * length
    for path, module in model.named_modules():
        for param in module.parameters(recurse=False):
            if param.ndim > 1 and not isinstance(module, nn.Embedding):
                size = param.numel()
                if path.endswith(".experts") and isinstance(visits, int):
                    size = size // len(param) * visits
                total += size * (6 if param.requires_grad else 4)
    return total


def _attention_width(config: Any) -> int:
    if not (heads := getattr(config, "num_attention_heads", None)):
        return 0
    return heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)


class Waits:
    """Finds the ranks that keep the others waiting: those that wait least themselves.

    It sees only the hosts. When an accelerator is slow, every host waits for its own.
    """

    def __init__(self) -> None:
        self._start: tuple[float, float] | None = None
        self._named: list[int] = []

    def check(self) -> str | None:
        """A warning, if other ranks are late than were before. All ranks call this."""
        ranks = Group.world()
        now, waited = time.perf_counter(), ranks.waited
        self._start = then, before = self._start or (now, waited)
        spans, waits = ranks.table(int((now - then) * 1000), int(max(waited - before, 0) * 1000))
        if (span := spans[0]) < _LEAST_MILLISECONDS:
            return None
        self._start, usual = (now, waited), statistics.median_high(waits)
        late = [rank for rank, own in enumerate(waits) if usual - own > span / 4]
        if not late or late == self._named:
            return None
        self._named = late
        return (
            f"Warning: {name_ranks(late)} kept the others waiting for "
            f"{(usual - min(waits)) / 1000:.1f} of the last {span / 1000:.1f} s. Look for a busy "
            "host or a slow disk, or for micro-batches or stages that divide unevenly."
        )
