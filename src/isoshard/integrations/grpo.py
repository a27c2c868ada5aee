"""TRL's `GRPOTrainer` under `exact`: every rank count does what one process would.

TRL samples, pads, shuffles and sorts all of a rank's rows together. Here each micro-batch is
sampled alone under its own seed, and the rest is done over the rows of all the ranks.
"""

import contextlib
import itertools
import sys
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from isoshard.integrations.exact import seed_at
from isoshard.integrations.ranks import RankView
from isoshard.integrations.seams import Call, Seam, replaced
from isoshard.runtime import seeding, trees
from isoshard.runtime.errors import ExactnessWarning
from isoshard.transport import Group

_MODULE = "trl.trainer.grpo_trainer"


def wrap(view: RankView, undo: contextlib.ExitStack) -> None:
    if (module := sys.modules.get(_MODULE)) is not None:
        seam = partial(Seam, "trl", module.GRPOTrainer)
        seam("_prepare_inputs", "self generation_batch").wrap(partial(_inputs, view), undo)
        seam("_compute_loss", "self model inputs").wrap(partial(_loss, view), undo)


def _is_exact(view: RankView, trainer: Any) -> bool:
    """Whether this is a training step that samples with the model's own `generate`."""
    elsewhere = trainer.use_vllm or trainer.use_transformers_continuous_batching
    if view.peers > 1 and (elsewhere or trainer.rollout_func):
        raise ValueError(
            "Tensor- and context-parallel ranks must sample the same tokens, which vLLM, "
            "continuous batching and rollout_func don't promise. Use data parallelism with those."
        )
    if not (view.exact and trainer.model.training):
        return False
    by_rank = bool(elsewhere or trainer.rollout_func or trainer.tools)
    if by_rank or trainer.top_entropy_quantile < 1:
        warnings.warn(
            "exact=True: vLLM, continuous batching, rollout_func, tools and top_entropy_quantile "
            "make GRPO's results depend on the number of ranks.",
            ExactnessWarning,
            stacklevel=1,
        )
    return not by_rank


def _as_one_process(view: RankView, args: Any) -> Any:
    return replaced(
        args,
        steps_per_generation=args.steps_per_generation * view.size,
        gradient_accumulation_steps=args.gradient_accumulation_steps * view.size,
    )


def _inputs(view: RankView, original: Call, trainer: Any, rows: Any) -> Any:
    if not _is_exact(view, trainer):
        return original(trainer, rows)
    trainer._step *= view.size
    try:
        with (
            _as_one_process(view, trainer.args),
            replaced(trainer, _generate_and_score_completions=partial(_sample, view, trainer)),
            seeding.seeded(0),  # only to restore the micro-batch's generators
        ):
            original(trainer, rows)
            index = (trainer._step + view.rank) % trainer.args.steps_per_generation
    finally:
        trainer._step //= view.size
    return trainer._buffered_inputs[index]


def _sample(view: RankView, trainer: Any, rows: list[Any]) -> dict[str, Any]:
    """The scored completions of all the ranks."""
    size, world = trainer.args.per_device_train_batch_size, Group.world()
    prompts: list[Any] = []
    starts, passes = range(0, len(rows), size), itertools.count()

    def seed(purpose: object, number: int) -> None:
        place = view.rank * len(starts) + number
        seeding.seed_generators(seed_at(view.seed, trainer._step, purpose, place))

    def tokenize(original: Call, _: Any, given: list[Any]) -> Any:
        prompts[:] = given
        return original(trainer, given)

    def generate(original: Call, _: Any, ids: Any, images: Any, fields: Any, count: int) -> Any:
        completions, whole = [], list(prompts)
        for number, start in enumerate(starts):
            seed("generate", number)
            inputs = trainer._tokenize_prompts(whole[start : start + size])
            completions += original(trainer, *inputs, count)[0]
        Seam("trl", sys.modules[_MODULE], "pad", "tensors").wrap(pad, undo)
        undo.enter_context(trainer.model.register_forward_pre_hook(seed_dropout))
        return completions, None, None

    def pad(original: Call, tensors: list[Tensor], **how: Any) -> Any:
        (longest,) = world.highest([max(map(len, tensors))])
        return original([*tensors, tensors[0].new_zeros(longest)], **how)[:-1]

    def seed_dropout(*_: Any) -> None:
        seed(*divmod(next(passes), len(starts)))

    with contextlib.ExitStack() as undo:
        seam = partial(Seam, "trl", sys.modules[_MODULE].GRPOTrainer)
        seam("_tokenize_prompts", "self prompts").wrap(tokenize, undo)
        seam("_generate_single_turn", "self prompt_ids images").wrap(generate, undo)
        # With a multiple, TRL pads a vision model's token types to the prompts' width.
        undo.enter_context(replaced(trainer, pad_to_multiple_of=trainer.pad_to_multiple_of or 1))
        mine = type(trainer)._generate_and_score_completions(trainer, rows)
    parts = world.gather(trees.map_tensors(Tensor.cpu, mine))[:: view.peers]
    seeding.seed_generators(seed_at(view.seed, trainer._step, "shuffle"))
    for name, value in mine.items():
        if isinstance(value, list):
            mine[name] = [each for part in parts for each in part[name]]
        elif value.ndim:
            mine[name] = torch.cat([part[name] for part in parts]).to(value.device)
    return dict(mine)


def _loss(view: RankView, original: Call, trainer: Any, *args: Any) -> Any:
    """TRL divides a count of tokens by the number of ranks, which rounds."""
    if not _is_exact(view, trainer):
        return original(trainer, *args)
    steps = trainer.current_gradient_accumulation_steps * view.size
    with (
        _as_one_process(view, trainer.args),
        replaced(trainer, current_gradient_accumulation_steps=steps),
        replaced(view, size_shown=1),
    ):
        return original(trainer, *args) * view.size
