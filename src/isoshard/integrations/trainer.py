"""transformers' `Trainer`, which takes all of a step's batches before it computes the first."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from accelerate import ParallelismConfig
from accelerate.state import is_initialized
from accelerate.utils import parse_flag_from_env
from torch import Tensor

from isoshard.integrations import trl
from isoshard.integrations.loaders import Reading
from isoshard.integrations.ranks import RankView
from isoshard.integrations.seams import Call, Seam, replaced
from isoshard.runtime import seeding

_LABELS = "labels", "shift_labels"


def wrap_arguments(view: RankView, undo: contextlib.ExitStack) -> None:
    """See Note [Peers count once]. GRPO's configuration asks before there is an accelerator."""
    if (module := sys.modules.get("transformers.training_args")) is not None:
        seam = partial(Seam, "transformers", module.TrainingArguments)
        seam("world_size", "self").wrap(partial(_world_size, view), undo)
        seam("main_process_first", "self").wrap(view.entered_with_peers, undo)


def wrap(view: RankView, undo: contextlib.ExitStack) -> None:
    if (module := sys.modules.get("transformers.trainer")) is None:
        return
    seam = partial(Seam, "transformers", module.Trainer)
    seam("_validate_args", "self").wrap(partial(_validate, view), undo)
    if view.orders_data:
        seam("_save_rng_state", "self").wrap(view.with_peers, undo)
        seam("_load_rng_state", "self").wrap(view.with_peers, undo)
        seam("get_batch_samples", "self epoch_iterator").wrap(partial(_take_step, view), undo)
        seam("_get_num_items_in_batch", "self batch_samples").wrap(partial(_count, view), undo)
        seam("training_step", "self").wrap(partial(_step, view), undo)
        seam("evaluation_loop", "self").wrap(_evaluate, undo)
        trl.wrap(view, undo)
    if view.exact:
        seam("_get_train_sampler", "self").wrap(partial(_sampler, view), undo)


def _world_size(view: RankView, original: Call, args: Any) -> int:
    size, config = original(args), args.parallelism_config
    if config is None and parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        config = ParallelismConfig()
    if size > 1 and not is_initialized():
        view.adopt(config)
    return int(size // view.peers)


def _validate(view: RankView, original: Call, trainer: Any) -> None:
    if view.peers > 1 and getattr(trainer.args, "train_sampling_strategy", "") == "batch_rebalance":
        raise ValueError(
            "batch_rebalance would give tensor- or context-parallel ranks different rows. Choose "
            "another train_sampling_strategy."
        )
    if getattr(trainer.data_collator, "seed", None):
        view.conditions.warn("a collator with a seed has its own generator. Leave the seed out.")
    with replaced(trainer, is_fsdp_enabled=False):  # which would refuse `optimizers=`
        original(trainer)


def _sampler(view: RankView, original: Call, trainer: Any, *args: Any) -> Any:
    """`group_by_length` sizes its groups by a rank's share of a step."""
    strategy = trainer.args.train_sampling_strategy
    steps = trainer.args.gradient_accumulation_steps
    if strategy == "group_by_length":
        steps *= view.size
    elif strategy == "batch_rebalance":
        view.conditions.warn("batch_rebalance makes batches for that number. Use group_by_length.")
    with replaced(trainer.args, gradient_accumulation_steps=steps):
        return original(trainer, *args)


class _StepBatches(list[Any]):
    """A step's batches. The trainer's loop over them seeds each, as a loader would have."""

    def __init__(self, view: RankView, trainer: Any, batches: Any, readings: list[Reading]) -> None:
        super().__init__(batches)
        self._view, self._trainer, self._readings = view, trainer, readings

    def __iter__(self) -> Iterator[Any]:
        view, real = self._view, sum(reading.real for reading in self._readings)
        if real % view.size:  # the ranks' mean, which weighs the batches as one process does
            self._trainer.current_gradient_accumulation_steps = real / view.size
        for batch, reading in zip(super().__iter__(), self._readings, strict=True):
            seeding.seed_generators(reading.seed)
            with replaced(view, reading=reading):
                yield batch


def _take_step(view: RankView, original: Call, trainer: Any, iterator: Any, *args: Any) -> Any:
    readings: list[Reading] = []
    fillers: list[Any] = []

    def noting() -> Iterator[Any]:
        for batch in iterator:
            if view.reading is not None:
                readings.append(Reading(view.reading.seed, view.size, view.reading.real))
                if view.rank >= view.reading.real:
                    fillers.append(batch)
            view.reading = None  # the counts that are gathered next are those of the whole step
            yield batch

    trl.warn_if_unknown(view, trainer)
    with replaced(view, fillers=fillers):
        batches, count = original(trainer, noting(), *args)
    if count is not None and not trainer.args.average_tokens_across_devices:
        view.conditions.warn("each counts its own tokens. Set average_tokens_across_devices=True.")
    return _StepBatches(view, trainer, batches, readings) if readings else batches, count


def _count(view: RankView, original: Call, trainer: Any, batches: list[Any], *args: Any) -> Any:
    """A filler has no tokens: see Note [Fillers]."""
    if not trainer.args.average_tokens_across_devices:  # it would divide by its own count
        return original(trainer, batches, *args)

    def counted(batch: Any) -> Any:
        if not isinstance(batch, Mapping) or not any(batch is each for each in view.fillers or ()):
            return batch
        labels = (name for name in _LABELS if isinstance(batch.get(name), Tensor))
        return {**batch, **{name: torch.full_like(batch[name], -100) for name in labels}}

    return original(trainer, list(map(counted, batches)), *args)


def _evaluate(original: Call, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Each batch's loss is its own mean, as in one process."""
    with replaced(trainer.args, average_tokens_across_devices=False):
        return original(trainer, *args, **kwargs)


def _step(view: RankView, original: Call, *args: Any, **kwargs: Any) -> Any:
    """A filler has no loss in the log."""
    is_filler = view.reading is not None and view.rank >= view.reading.real
    loss = original(*args, **kwargs)
    return torch.zeros_like(loss) if is_filler else loss
