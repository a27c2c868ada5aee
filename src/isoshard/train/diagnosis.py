"""Why a run failed: where a value stopped being finite, and what would save memory."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import isoshard
from isoshard.data.corpus import Corpus
from isoshard.parallel.functional import Parted
from isoshard.runtime import internals, marks, trees
from isoshard.runtime.absent import Absent
from isoshard.runtime.inputs import InputError
from isoshard.train import models
from isoshard.train.progress import say
from isoshard.train.recipe import Dtype, Recipe
from isoshard.transport import Group

# Orders calls on any layout: a block's place in the model, and then a call's place in the block.
Place = tuple[int, int]


def not_finite(
    recipe: Recipe,
    model: nn.Module,
    corpus: Corpus,
    step: int,
    micro_batches: Sequence[Any],
    loss_of: Callable[[Any, Any], tuple[Tensor, Tensor]],
) -> InputError:
    """The error for a step whose loss or gradient is not finite, before its update.

    All ranks call this. It redoes the step's first micro-batches, which gives the same bits.
    """

    def redo(last: int) -> float:
        model.zero_grad()
        results = isoshard.forward_backward(
            model, micro_batches[: last + 1], loss_of, seed=recipe.seed_of(step)
        )
        return sum(loss.item() for loss, _ in results)

    def fails(last: int) -> bool:
        loss, norm = redo(last), isoshard.clip_grad_norm_(model.parameters(), math.inf).item()
        return not math.isfinite(loss + norm)

    problem, count = f"Step {step + 1} has a value that is not finite", len(micro_batches)
    say(f"{problem}. Redoing it to find the cause.")
    if (index := bisect.bisect_left(range(count), True, key=fails)) == count:
        suspect = "a device may be faulty" if recipe.exact else "--no-exact changed its rounding"
        return InputError(f"{problem}, but had none when it was redone, so {suspect}.")
    size = recipe.micro_batch_size
    rows = range(index * size, min(index * size + size, recipe.batch_size))
    origins = (corpus.origin(step, recipe.batch_size, recipe.seed, row) for row in rows)
    source = "; ".join(dict.fromkeys(origins))
    cause, is_weight = _first_cause(model, partial(redo, index))
    remedy = "Lower --lr, or raise --warmup."
    if step == 0 or (is_weight and recipe.pretrained):  # No update is to blame.
        remedy = f"Check the weights and the config of {recipe.model}."
    return InputError(
        f"{problem}, first in {cause}. It shows in micro-batch {index + 1} of {count}, from "
        f"{source}. The step was not applied or saved. {remedy}"
    )


def _first_cause(model: nn.Module, redo: Callable[[], float]) -> tuple[str, bool]:
    """What first had such a value, and whether that is a weight."""
    ranks, params = Group.world(), dict(model.named_parameters())

    def spoiled(tensors: Sequence[Tensor | None]) -> list[str]:
        flags = ranks.highest(_any(each, torch.isfinite) for each in tensors)
        return [name for name, flag in zip(params, flags, strict=True) if flag]

    if weights := spoiled([*params.values()]):
        return f"the weight `{weights[0]}`", True
    # Compiled code would not call new hooks.
    with _watching(model) as (calls, found), torch.compiler.set_stance("force_eager"):
        loss = redo()
    if not math.isfinite(loss):
        firsts = [each for theirs in ranks.gather(found) for each in theirs]
        return min(firsts)[1] if firsts else "the loss", False
    # The backward pass starts at the last call. A parameter that no call has comes before all.
    gradients = spoiled([param.grad for param in params.values()])
    places = [(calls.get(name.rpartition(".")[0], (-1, 0)), name) for name in gradients]
    if not places:
        return "the gradients' norm", False
    return f"the gradient of `{max(ranks.gather(max(places)))[1]}`", False


@contextmanager
def _watching(model: nn.Module) -> Iterator[tuple[dict[str, Place], list[tuple[Place, str]]]]:
    """The place of each innermost module's call on this rank, and the first bad value in one."""
    calls: dict[str, Place] = {}
    found: list[tuple[Place, str]] = []
    numbers = {module: number for number, module in enumerate(model.modules())}
    numbers |= {part: numbers[block] for block in models.blocks(model) for part in block.modules()}

    def look(name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        place = calls.setdefault(name, (numbers[module], len(calls)))
        for side, values in ("input", inputs), ("output", outputs):
            if not found and _any(values, lambda x: x < math.inf):  # Masks have -inf.
                found.append((place, f"the {side} of `{name}`"))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not [*module.children()] or [*module.parameters(recurse=False)]:
                hooks.enter_context(module.register_forward_hook(partial(look, name)))
        yield calls, found


def _any(values: Any, is_good: Callable[[Tensor], Tensor]) -> bool:
    """Whether this rank has a number in `values` that is not good. Nothing is gathered."""
    parts: list[Tensor] = []
    for tensor in trees.tensors(values):
        if not isinstance(tensor, Absent):
            parts += tensor.parts() if isinstance(tensor, Parted) else [marks.local(tensor)]
    with internals.without_overrides():
        return not all(is_good(part).all() for part in parts if part.is_floating_point())


@contextmanager
def advising_on_memory(recipe: Recipe) -> Iterator[None]:
    """Turn an allocator's error into one with the flags that would help."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # torch's allocator for the host has no class of error.
        on_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not on_host and not isinstance(error, torch.OutOfMemoryError):
            raise
        place = "the host" if on_host else str(isoshard.init())
        facts = str(error).partition(" If reserved")[0]  # The rest is torch's own advice.
        raise InputError(
            f"Rank {marks.this_rank()} ran out of memory on {place}. {facts}\n"
            + memory_advice(recipe, on_host=on_host)
        ) from error


def memory_advice(recipe: Recipe, *, on_host: bool) -> str:
    """The flags that would save memory, and that the recipe does not have yet."""
    same_bits = {
        "--checkpoint-activations": not recipe.checkpoint_activations,
        "--stage 3": recipe.stage < 3,
        "--replicate 1": recipe.replicate > 1,
        "--no-graph": recipe.graph,
        "--no-offload": on_host and recipe.offload,
        "more hosts" if on_host else "more ranks": True,
    }
    others = {
        "a lower --micro-batch-size": recipe.micro_batch_size > 1,
        "--fused-loss": not recipe.fused_loss,
        "--dtype bfloat16": not on_host and recipe.dtype is Dtype.float32,
        "--offload": not on_host and not recipe.offload,
        "--context 2": not on_host and recipe.context == 1,
        "--lora 16": recipe.pretrained and not recipe.lora,
        "a lower --length": True,
    }
    first, second = (", ".join(filter(flags.get, flags)) for flags in (same_bits, others))
    return (
        f"These save memory and keep the result: {first}. These change it: {second}. "
        "`isoshard plan` shows what fits."
    )
