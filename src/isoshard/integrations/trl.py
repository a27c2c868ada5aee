"""TRL's trainers under `exact`: every rank count does what one process would.

Those that sample, such as GRPO, generate, pad, shuffle and sort all of a rank's rows together. Here
each micro-batch is sampled alone under its own seed, and the rest is done over all the ranks' rows.
"""

import contextlib
import itertools
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.integrations.exact import seed_at
from isoshard.integrations.ranks import RankView
from isoshard.integrations.seams import Call, Seam, replaced
from isoshard.runtime import seeding, trees
from isoshard.transport import Group

_SAMPLING = "GRPO", "RLOO", "Distillation"


def wrap(view: RankView, undo: contextlib.ExitStack) -> None:
    def handle(name: str, method: str, parameters: str, handler: Call) -> None:
        if (module := sys.modules.get(f"trl.trainer.{name.lower()}_trainer")) is not None:
            seam = Seam("trl", getattr(module, f"{name}Trainer"), method, parameters)
            seam.wrap(partial(handler, view), undo)

    for name in _SAMPLING:
        handle(name, "_prepare_inputs", "self generation_batch", _inputs)
    if view.exact:
        handle("GRPO", "_compute_loss", "self model inputs", _loss)
        handle("Distillation", "compute_loss", "self model inputs", _loss)
        handle("GRPO", "_calculate_rewards", "self", _rewards)
        handle("RLOO", "_calculate_rewards", "self", _rewards)
        handle("GRPO", "get_high_entropy_mask", "self entropies mask", _entropy_mask)
        handle("KTO", "_compute_loss", "self model inputs", _kto_loss)


def warn_if_unknown(view: RankView, trainer: Any) -> None:
    """Some experimental trainers copy GRPO's way of sampling."""
    kinds = {kind.__name__.removesuffix("Trainer") for kind in type(trainer).__mro__}
    if hasattr(trainer, "_buffered_inputs") and kinds.isdisjoint(_SAMPLING):
        view.conditions.warn(f"{type(trainer).__name__} samples all of a rank's rows together.")


def _is_exact(view: RankView, trainer: Any) -> bool:
    """Whether this is a training step that samples with the model's own `generate`."""
    options = "use_vllm", "use_transformers_continuous_batching", "rollout_func", "tools"
    used = next((name for name in options if getattr(trainer, name, None)), None)
    if view.peers > 1 and used not in (None, "tools"):
        raise ValueError(
            f"Tensor- and context-parallel ranks must sample the same tokens, which {used} doesn't "
            "promise. Use data parallelism with it."
        )
    if used:
        view.conditions.warn(f"with {used}, each rank samples all its rows together.")
    elif trainer.args.metric_for_best_model:
        view.conditions.warn("the best model is chosen by completions that each rank samples.")
    return view.exact and trainer.model.training and not used


def _as_one_process(view: RankView, args: Any) -> Any:
    names = [n for n in ("steps_per_generation", "gradient_accumulation_steps") if n in vars(args)]
    return replaced(args, **{name: getattr(args, name) * view.size for name in names})


def _inputs(view: RankView, original: Call, trainer: Any, rows: Any) -> Any:
    if not _is_exact(view, trainer):
        return original(trainer, rows)
    sample = partial(_sample, view, sys.modules[original.__module__], trainer)
    trainer._step *= view.size
    try:
        with (
            _as_one_process(view, trainer.args),
            replaced(trainer, _generate_and_score_completions=sample),
            seeding.seeded(0),  # only to restore the micro-batch's generators
        ):
            original(trainer, rows)
        index = (trainer._step + view.rank) % len(trainer._buffered_inputs)
    finally:
        trainer._step //= view.size
    return trainer._buffered_inputs[index]


def _sample(view: RankView, module: Any, trainer: Any, rows: list[Any]) -> dict[str, Any]:
    """The scored completions of all the ranks."""
    size, world = trainer.args.per_device_train_batch_size, Group.world()
    prompts: list[Any] = []
    starts, passes = range(0, len(rows), size), itertools.count()
    step = trainer.state.global_step, trainer._step % trainer.args.gradient_accumulation_steps

    def seed(purpose: object, number: int) -> None:
        place = view.rank * len(starts) + number
        seeding.seed_generators(seed_at(view.seed, step, purpose, place))

    def tokenize(original: Call, _: Any, given: list[Any]) -> Any:
        prompts[:] = given
        return original(trainer, given)

    def generate(original: Call, _: Any, ids: Any, images: Any, fields: Any, *more: Any) -> Any:
        completions, whole = [], list(prompts)
        for number, start in enumerate(starts):
            seed("generate", number)
            inputs = trainer._tokenize_prompts(whole[start : start + size])
            result = original(trainer, *inputs, *more)
            completions += result[0] if isinstance(result, tuple) else result
        Seam("trl", module, "pad", "tensors").wrap(pad, undo)
        undo.enter_context(trainer.model.register_forward_pre_hook(seed_dropout))
        return (completions, *result[1:]) if isinstance(result, tuple) else completions

    def pad(original: Call, tensors: list[Tensor], **how: Any) -> Any:
        (longest,) = world.highest([max(map(len, tensors))])
        return original([*tensors, tensors[0].new_zeros(longest)], **how)[:-1]

    def seed_dropout(*_: Any) -> None:
        seed(*divmod(next(passes), len(starts)))

    with contextlib.ExitStack() as undo:
        seam = partial(Seam, "trl", type(trainer))
        seam("_tokenize_prompts", "self prompts").wrap(tokenize, undo)
        seam("_generate_single_turn", "self prompt_ids images").wrap(generate, undo)
        # With a multiple, TRL pads a vision model's token types to the prompts' width.
        undo.enter_context(replaced(trainer, pad_to_multiple_of=trainer.pad_to_multiple_of or 1))
        mine = type(trainer)._generate_and_score_completions(trainer, rows)
    parts = world.gather(trees.map_tensors(Tensor.cpu, mine))[:: view.peers]
    seeding.seed_generators(seed_at(view.seed, step, "shuffle"))
    for name, value in mine.items():
        if isinstance(value, list):
            mine[name] = [each for part in parts for each in part[name]]
        elif value.ndim:
            mine[name] = torch.cat([part[name] for part in parts]).to(value.device)
    return dict(mine)


def _loss(view: RankView, original: Call, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """TRL divides a count of tokens by the number of ranks, which rounds."""
    if not _is_exact(view, trainer):
        return original(trainer, *args, **kwargs)
    steps = trainer.current_gradient_accumulation_steps * view.size
    with (
        _as_one_process(view, trainer.args),
        replaced(trainer, current_gradient_accumulation_steps=steps),
        replaced(view, size_shown=1),
    ):
        return original(trainer, *args, **kwargs) * view.size


def _rewards(view: RankView, original: Call, trainer: Any, *args: Any) -> Any:
    """They get all of a rank's rows, since they may compare the completions of one prompt."""
    states = seeding.generator_states()
    rewards = original(trainer, *args)
    if any(isinstance(each, nn.Module) for each in trainer.reward_funcs):
        view.conditions.warn("a reward model pads and scores all of a rank's rows together.")
    elif seeding.generator_states() != states:
        view.conditions.warn("a reward function drew random numbers. Seed it by the completion.")
    return rewards


def _entropy_mask(view: RankView, original: Call, *args: Any) -> Any:
    """The quantile is the micro-batch's. TRL gathers the lengths, and then the entropies."""
    with replaced(view, own_gathers=2):
        return original(*args)


def _kto_loss(view: RankView, original: Call, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """So is the estimate of the KL divergence, which is the first value that TRL gathers."""
    with replaced(view, own_gathers=int(trainer.calculate_KL)):
        return original(trainer, *args, **kwargs)
