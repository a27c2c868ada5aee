"""A recipe's data, and what the user is told about it."""

import itertools
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from isoshard.cli import models
from isoshard.cli.train import progress, text
from isoshard.cli.train.corpus import Corpus, Packed, Sequences
from isoshard.cli.train.examples import Encoder
from isoshard.cli.train.recipe import Packing, Recipe
from isoshard.cli.train.schema import Account, DataRecord


def read(recipe: Recipe, tokenizer: Any) -> tuple[Sequences, Sequences | None]:
    """The data to train on, and any to evaluate on."""
    corpus = _read(recipe, recipe.data, tokenizer)
    return corpus, _read(recipe, recipe.eval_data, tokenizer) if recipe.eval_data else None


def _read(recipe: Recipe, paths: Sequence[Path], tokenizer: Any) -> Sequences:
    scratch = tempfile.TemporaryFile(dir=recipe.out)  # noqa: SIM115
    accounts, encoder = [Account() for _ in paths], Encoder(tokenizer)

    def records() -> Iterator[DataRecord]:
        for path, account in zip(paths, accounts, strict=True):
            yield from text.records(path, recipe.encoding, account, plain=recipe.plain_text)
            progress.say(f"{path}: {account}")

    data: Sequences
    if recipe.packing is Packing.joined:
        data = Corpus(text.pieces(records()), tokenizer, recipe.length, scratch)
    else:
        examples = itertools.chain.from_iterable(map(encoder.examples, records()))
        data = Packed(examples, recipe.length, scratch, several=recipe.packing is Packing.apart)
        progress.describe(data, paths)
    weakref.finalize(data, scratch.close)
    if encoder.has_chats and not encoder.ends_turns:
        progress.say("Warning: the chat template ends an answer with no token to stop at.")
    models.check_token(recipe.model, tokenizer, data.highest_token)
    data.stops, data.reread = encoder.stops, any(account.reread for account in accounts)
    return data
