"""A recipe's data, and what the user is told about it."""

import os
from functools import partial
from typing import Any

import isoshard
from isoshard.data.cache import default_folder
from isoshard.train import models, progress
from isoshard.train.recipe import Recipe


def read(recipe: Recipe, tokenizer: Any) -> tuple[isoshard.Corpus, isoshard.Corpus | None]:
    """The data to train on, and any to evaluate on."""
    cache = default_folder().absolute()
    nearest = next(filter(os.path.exists, [cache, *cache.parents]))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        cache = recipe.out / ".tokens"  # A container may have no home to write to.
    prepare = partial(
        isoshard.Corpus,
        tokenizer=tokenizer,
        length=recipe.length,
        packing=recipe.packing and recipe.packing.value,
        vocabulary=models.vocabulary(recipe.model),
        encoding=recipe.encoding,
        plain_text=recipe.plain_text,
        cache=recipe.data_cache or cache,
    )
    corpus = prepare(recipe.data, weights=recipe.data_weight)
    held_out = prepare(recipe.eval_data) if recipe.eval_data else None
    for line in [*corpus.summary, *(held_out.summary if held_out else [])]:
        progress.say(line)
    return corpus, held_out
