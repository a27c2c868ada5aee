"""Which kernels a run uses: their dtype, whether they are compiled, and that their bits repeat."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.runtime import internals, wrapping
from isoshard.runtime.compiling import (
    REPEATABLE,
    compiler_problem,
    never_compiled,
    without_recompile_limits,
)
from isoshard.runtime.inputs import InputError
from isoshard.train import models, progress
from isoshard.train.recipe import Dtype, Recipe
from isoshard.transport import Group


@contextmanager
def chosen(recipe: Recipe) -> Iterator[Recipe]:
    """Set torch up for the run. Gives the recipe with `dtype` and `compile` settled."""
    device = isoshard.init()
    on_accelerator = device.type != "cpu"
    # These layouts run eager code between a block's operations, which leaves little to fuse.
    splits_blocks = recipe.layout.cuts_layers or recipe.layout.cuts_tokens
    compiles = on_accelerator and not splits_blocks if recipe.compile is None else recipe.compile
    problem = compiler_problem(device) if compiles or on_accelerator else None
    answers = Group.world().gather((_has_bfloat16(device), problem))
    dtype = recipe.dtype or (Dtype.bfloat16 if all(has for has, _ in answers) else Dtype.float32)
    how = "with compiled blocks" if compiles else "eagerly"
    with ExitStack() as stack:
        if problem := next((problem for _, problem in answers if problem), None):
            compiles, how = False, f"eagerly, since torch.compile does not work: {problem}"
            # A rank that has a compiler would round differently.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if compiles:
            stack.enter_context(without_recompile_limits())
        if recipe.exact:
            stack.enter_context(_deterministic())
        progress.say(f"Computing on {device.type} in {dtype}, {how}")
        try:
            yield dataclasses.replace(recipe, dtype=dtype, compile=compiles)
        except internals.compile_error() as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"torch.compile failed on {recipe.model}: {cause}\nPass --no-compile to run its "
                "blocks eagerly, or set TORCH_COMPILE_DISABLE=1 to compile nothing."
            ) from error


def compile_blocks(recipe: Recipe, model: nn.Module) -> None:
    """A block gets the same graphs with and without checkpoints and expert parallelism."""
    for block in models.blocks(model):
        for name, child in block.named_children():
            paths = [path for path, _ in child.named_modules(prefix=name)]
            if any("experts" in path or "router" in path for path in paths):
                wrapping.wrap(child, _eagerly)
        block.compile(**REPEATABLE)
        if recipe.checkpoint_activations:
            wrapping.wrap(block, _checkpointed, method=internals.COMPILED_CALL)


@never_compiled
def _eagerly(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs)


def _checkpointed(block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A model's own checkpoint would be inside the graph, and change how it is fused."""
    return checkpoint(call, *args, use_reentrant=False, **kwargs)


def _has_bfloat16(device: torch.device) -> bool:
    with suppress(AttributeError, TypeError):
        return torch.get_device_module(device).is_bf16_supported(including_emulation=False)
    return False


@contextmanager
def _deterministic() -> Iterator[None]:
    """Ask for kernels that give the same bits on every run."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    mode, fill = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    # Not "warn", under which attention keeps its nondeterministic backward kernels.
    torch.set_deterministic_debug_mode("error")
    settings.fill_uninitialized_memory = False  # It would write every new tensor twice.
    try:
        yield
    except RuntimeError as error:
        kernel, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise InputError(
            f"The model uses {kernel}, which has no deterministic kernel on this device. Pass "
            "--no-exact, and runs will differ by rounding."
        ) from error
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fill
