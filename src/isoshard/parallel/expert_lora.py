"""peft's LoRA on experts' weights, which owners add to the experts that they hold.

peft would add the factors' product to the whole weight. Here each expert's factors travel to its
owner as a few more rows, ahead of its tokens, and their gradient comes back the same way. All
sources send equal factors, so a product of several sources' rows uses those of the first.
"""

import contextlib
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isoshard.parallel.combining import Send
from isoshard.runtime.wrapping import Call

_WRAPPERS = "_isoshard_lora_wrappers"  # on experts: peft's layer for each adapted weight
_ACTIVE = "_isoshard_lora_active"  # on experts: the calls of `_activate_lora` that are open
_DIGIT = 256  # an integer tells owners each weight's active adapter, in one digit


def is_wrapper(module: nn.Module) -> bool:
    return hasattr(type(module), "get_delta_factors")


def note_wrapper(wrapper: Any) -> None:
    wrappers = vars(wrapper.get_base_layer()).setdefault(_WRAPPERS, {})
    wrappers[wrapper.parameter_name] = weakref.ref(wrapper)


@contextlib.contextmanager
def defer(wrapper: Any, activate: Call, adapters: list[str]) -> Iterator[None]:
    """In place of peft's `_activate_lora`, until we know whether the tokens will be dispatched."""
    active = vars(wrapper.get_base_layer()).setdefault(_ACTIVE, {})
    if adapters := [name for name in adapters if name in wrapper.lora_A]:
        active[wrapper.parameter_name] = activate, adapters
    try:
        yield
    finally:
        active.pop(wrapper.parameter_name, None)


def on_whole_weights(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Do what was deferred."""
    with contextlib.ExitStack() as stack:
        for activate, adapters in vars(module).get(_ACTIVE, {}).values():
            stack.enter_context(activate(adapters))
        return call(*args, **kwargs)


def active_code(module: nn.Module) -> int | None:
    """Which adapters are on: 0 for none, and None if a weight has several."""
    code, active = 0, vars(module).get(_ACTIVE, {})
    for place, (name, wrapper) in enumerate(vars(module).get(_WRAPPERS, {}).items()):
        if name in active:
            first, *others = active[name][1]
            if others:
                return None
            code += (list(wrapper().lora_A).index(first) + 1) * _DIGIT**place
    return code


def _decoded(module: nn.Module, code: int) -> Iterator[tuple[str, Any, str]]:
    for name, wrapper in vars(module)[_WRAPPERS].items():
        code, digit = divmod(code, _DIGIT)
        if digit:
            yield name, wrapper(), list(wrapper().lora_A)[digit - 1]


def _places(counts: list[int], height: int, device: torch.device) -> Tensor:
    """Of the tokens' rows, and then of the factors'. A source that has made no call sends none."""
    runs = [n for count in counts if count for n in (height, count - height)]
    flags = torch.tensor([True, False] * (len(runs) // 2), device="cpu")
    is_factor = flags.repeat_interleave(torch.tensor(runs, device="cpu"))
    return is_factor.to(device).argsort(stable=True)


def send_with_factors(
    module: nn.Module,
    code: int,
    send: Send,
    rows: Tensor,
    counts: list[int],
    hidden: Tensor,
    tokens: Tensor,
) -> Tensor:
    pairs = [wrapper.get_delta_factors(key)[:2] for _, wrapper, key in _decoded(module, code)]
    flat, width = torch.cat([each.flatten(1) for pair in pairs for each in pair], 1), rows.shape[1]
    height = math.ceil(flat.shape[1] / width)
    factors = F.pad(flat, (0, -flat.shape[1] % width)).reshape(-1, width).to(rows.dtype)
    counts = [height + count for count in counts]
    places = _places(counts, height, rows.device)
    order, numbers = places.argsort(), torch.arange(len(factors), device=tokens.device)
    origin = torch.cat([hidden, factors]), torch.cat([tokens, len(hidden) + numbers])[order]
    return send(torch.cat([rows, factors])[order], counts, *origin)[places[: len(rows)]]


def run_with_factors(
    module: nn.Module,
    code: int,
    run: Call,
    weights: dict[str, Tensor],
    rows: Tensor,
    counts: list[list[int]],
) -> Tensor:
    """The owner's side of `send_with_factors`. `run` is that of `Experts`."""
    adapted, sizes = list(_decoded(module, code)), []
    for name, wrapper, key in adapted:
        sizes += [wrapper.r[key] * size for size in weights[name].shape[1:]]
    height, experts = math.ceil(sum(sizes) / rows.shape[1]), len(counts[0])
    places = _places([count for each in counts for count in each], height, rows.device)
    counts = [[max(count - height, 0) for count in each] for each in counts]
    if not (tokens := sum(map(sum, counts))):
        return torch.zeros_like(rows)
    flat = rows[places[tokens : tokens + experts * height]].view(experts, -1)
    factors = iter(flat[:, : sum(sizes)].split(sizes, 1))
    for name, wrapper, key in adapted:
        weight, rank = weights[name], wrapper.r[key]
        left = next(factors).unflatten(1, (-1, rank)).to(weight.dtype)
        right = next(factors).unflatten(1, (rank, -1)).to(weight.dtype)
        with torch.autocast(rows.device.type, enabled=False):
            weights[name] = torch.baddbmm(weight, left, right, alpha=wrapper.scaling[key])
    output = run(list(weights.values()), rows[places[:tokens]], counts)
    return output.new_zeros(len(rows), output.shape[1]).index_copy(0, places[:tokens], output)
