"""`load`: open, check everything, and only then change the models."""

import errno
import itertools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isoshard.checkpoint import (
    adapters,
    calls,
    conversions,
    frozen,
    huggingface,
    manifest,
    optimizers,
    publishing,
    tensorfile,
    values,
)
from isoshard.checkpoint.calls import Models, Optimizers, StrPath
from isoshard.checkpoint.errors import CheckpointError, agreed, listing
from isoshard.checkpoint.filling import Filling, fill
from isoshard.checkpoint.huggingface import Stem
from isoshard.checkpoint.names import Contents, parameter_names
from isoshard.checkpoint.reader import ABSENT, Reader
from isoshard.checkpoint.stored import Source
from isoshard.layout.boxes import Box
from isoshard.runtime import internals
from isoshard.runtime.compiling import never_compiled
from isoshard.transport import Group

_VARIANTS = "safetensors.index.*.json", "*.safetensors"


@never_compiled
@calls.without_autograd()
def load(path: StrPath, model: Models, optimizer: Optimizers = None, *, strict: bool = True) -> Any:
    """Restore what `save` wrote on any layout, and return its `extra`. All ranks call this.

    Each rank reads its own part. Models may be on the meta device. If a file is damaged or does
    not fit, all ranks raise and nothing has changed.

    Args:
        path: A checkpoint or its manifest, a transformers or diffusers folder, or a safetensors
            file or index.
        model: A model, sharded or not, or a dict with some of the names that were saved.
        optimizer: An optimizer, or a dict of them. None loads only weights.
        strict: Whether tensors that only the model or only the checkpoint has are an error, and
            another base under a `trainable_only` checkpoint.
    """
    source, models = calls.folder_at(path), calls.by_name(model, nn.Module, "model")
    named = calls.by_name(optimizer, Optimizer, "optimizer")
    calls.wait_for_background()
    ranks = calls.meet_ranks("load", models.values())
    with agreed(ranks):
        entry = _entry_of(source)
        is_checkpoint = entry.name.endswith(manifest.NAME)
    ranks.require_equal(
        (is_checkpoint, [*models], [*named]),
        "Ranks passed different folders, models or optimizers to load. Pass the same on all.",
    )
    if not is_checkpoint:
        return _load_pretrained(ranks, entry, models, named, strict)
    with agreed(ranks):
        reader = Reader(entry, manifest.read(entry), ranks)
    ranks.require_equal(
        reader.content["sha256"],
        f"Ranks see different checkpoints at {source}. Pass one folder that they all see.",
    )
    return restore(reader, model, optimizer, strict=strict, beside_export=entry != source)


@calls.without_autograd()
def restore(
    reader: Reader,
    model: Models,
    optimizer: Optimizers,
    *,
    strict: bool = True,
    beside_export: bool = False,
) -> Any:
    """`load`, from an open checkpoint."""
    ranks, models = reader.ranks, calls.by_name(model, nn.Module, "model")
    named = calls.by_name(optimizer, Optimizer, "optimizer")
    with agreed(ranks):
        models = _as_saved(models, reader, "models", single=not isinstance(model, Mapping))
        named = _as_saved(named, reader, "optimizers", single=isinstance(optimizer, Optimizer))
        fillings = [_filling_for(reader, label, each, strict) for label, each in models.items()]
        names, saved = parameter_names(models), reader.content["optimizers"]
        restores = [optimizers.prepare(k, o, saved[k], names, reader) for k, o in named.items()]
        extra = reader.extra(names)
    reader.verify()
    with agreed(ranks):
        if ranks.index == 0 and len(fillings) == 1 and not named and beside_export:
            _refuse_if_superseded(reader.path, next(iter(models.values())), fillings[0].sources)
    was_on_meta = any(param.is_meta for param in names)
    fill(ranks, fillings)
    with agreed(ranks):
        if was_on_meta:  # and so was each tensor that is sharded like a parameter
            extra = reader.extra(parameter_names(models))
        for restore_optimizer in restores:
            restore_optimizer()
    for label, each in models.items():
        samples = reader.content["models"][label].get("frozen") if strict else None
        frozen.guard(ranks, each, samples, str(reader.folder))
    return extra


def _refuse_if_superseded(entry: Path, model: nn.Module, saved: Mapping[str, Source]) -> None:
    """Raise if other weights were exported to the folder after its checkpoint was saved."""
    later = huggingface.entry_of(publishing.whole_export(entry.parent))
    if later is None or _stamp(later)[1] < _stamp(entry)[1] or adapters.adapter_names(model):
        return  # an export merges adapters, so it can't take their checkpoint's place
    for name, theirs in huggingface.sources(later).items():
        if name in saved and saved[name].shape == theirs.shape and all(theirs.shape):
            row = (*(1 for _ in theirs.shape[:-1]), *(min(n, 256) for n in theirs.shape[-1:]))
            heads = [torch.empty(row, dtype=theirs.dtype, device="cpu") for _ in range(2)]
            for each, head in zip((saved[name], theirs), heads, strict=True):
                each.read([(Box.around(row), head)])
            if len(set(map(tensorfile.fingerprint, heads))) > 1:
                raise CheckpointError(
                    f"{entry.parent} has a checkpoint, and a later export with other weights. "
                    f"Pass {entry} for the one, or {later} for the other."
                )


def _entry_of(path: Path) -> Path:
    """A checkpoint's manifest, or else the file at which pretrained weights start."""
    if path.name.endswith(manifest.NAME) and path == manifest.find(path.parent):
        return path
    saved = manifest.find(path)
    weights = huggingface.entry_of(publishing.whole_export(path))
    if saved and not (weights and manifest.is_foreign(path)):
        return saved
    if weights:
        return weights
    if (path / "model_index.json").exists():
        raise CheckpointError(f"{path} is a diffusers pipeline. Pass one model's subfolder.")
    if (path / ".metadata").exists():
        raise CheckpointError(
            f"{path} was written by torch.distributed.checkpoint, whose files are pickles. If you "
            "trust it, read it with `torch.distributed.checkpoint.load`, which takes our models."
        )
    if (path / Stem.peft.single).exists():
        raise CheckpointError(
            f"{path} holds only a peft adapter. Add it with `PeftModel.from_pretrained` before "
            "calling shard, and load the base model's folder."
        )
    if path.is_file() or (path.is_dir() and any(path.glob("*pytorch_model*.bin"))):
        raise CheckpointError(
            f"{path} is neither a checkpoint's folder nor safetensors. Read a pickle that you "
            "trust with `torch.load`, and pass the result to isoshard.load_full_state_dict."
        )
    variants = (sorted(path.glob(f"*model.{name}")) for name in _VARIANTS)
    if variant := next(itertools.chain(*variants), None):
        raise CheckpointError(f"{path} has only variants. Pass the file of one, such as {variant}.")
    problem = f"No checkpoint ({manifest.NAME}) or {Stem.transformers.single} in"
    raise FileNotFoundError(errno.ENOENT, problem, str(path))


def _as_saved(given: dict[str, Any], reader: Reader, kind: str, *, single: bool) -> dict[str, Any]:
    """`given` under the checkpoint's names. A lone model needs no name."""
    saved = list(reader.content[kind])
    if single and len(saved) == 1:
        return dict(zip(saved, given.values(), strict=False))
    if absent := [name for name in given if name not in saved]:
        advice = f"Pass a dict of {kind} with keys from {saved}" if saved else f"Pass no {kind}"
        raise CheckpointError(f"{reader.folder} has no {listing(absent)}. {advice}.")
    return given


def _filling_for(reader: Reader, label: str, model: nn.Module, strict: bool) -> Filling:
    saved, contents, found = reader.content["models"][label], Contents.of(model), {}
    apart = []
    for name, node in saved["state"].items():
        is_weight = isinstance(contents.state.get(name), nn.Parameter)
        if is_weight and values.by_rank(node) and not reader.same_ranks:
            apart.append(name)
        if (node := reader.mine(node)) is not ABSENT:
            tensor = values.tensor_id(node)
            found[name] = reader.decode(node) if tensor is None else reader.source(tensor)
    if apart and strict:
        raise CheckpointError(
            f"{listing(apart)} differed between the {reader.content['ranks']} ranks that saved "
            "them. Load on as many ranks, or pass strict=False to give all the first one's values."
        )

    def left_out(name: str, value: Any) -> bool:
        frozen = isinstance(value, nn.Parameter) and not value.requires_grad
        return saved["trainable_only"] and frozen

    origin, text = str(reader.folder), saved.get("generation_config")
    filling = Filling(model, contents, found, origin, strict, left_out, text)
    if base := [name for name, value in filling.blank.items() if left_out(name, value)]:
        raise CheckpointError(
            f"{reader.folder} holds only trainable parameters, and {listing(base)} are still on "
            "the meta device. Load the base model's weights first."
        )
    return filling


def _load_pretrained(
    ranks: Group, path: Path, models: dict[str, nn.Module], named: dict[str, Any], strict: bool
) -> None:
    with agreed(ranks):
        if named or len(models) != 1:
            raise CheckpointError(f"{path} holds only weights. Pass one model and no optimizer.")
        (model,) = models.values()
        contents, before = Contents.of(model), _stamp(path)
        found: Mapping[str, Source] = huggingface.sources(path)
        if (inner := huggingface.diffusion(model)) is not None:
            getattr(inner, internals.DIFFUSERS_RENAME_METHOD)(found)
        if (inner := huggingface.pretrained(model)) is not None:
            found, rules = conversions.from_files(inner, contents.state, found)
        spare = [name for name in found if name not in contents.state]
        found = {name: source for name, source in found.items() if name in contents.state}
        if not found:
            raise CheckpointError(
                f"{path} has none of this model's tensors, such as {listing(contents.state)}; it "
                f"has {listing(spare) or 'none'}. Build the model that was saved."
            )

        def optional(name: str, value: Tensor) -> bool:
            is_extra_state = id(value) not in contents.owned
            return is_extra_state or huggingface.is_harmless(model, name, missing=True)

        text = None if inner is None else huggingface.generation_text_in(path.parent)
        filling = Filling(model, contents, found, str(path), strict, optional, text)
        spare = [name for name in spare if not huggingface.is_harmless(model, name, missing=False)]
        if strict and spare and ranks.index == 0:  # such as the head of another task
            warnings.warn(f"The model has no use for {listing(spare)} in {path}.", stacklevel=4)
    fill(ranks, [filling])
    with agreed(ranks):
        if _stamp(path) != before:  # unlike a checkpoint's, these files' names are used again
            raise CheckpointError(f"{path} was replaced while it was being read. Load it again.")
    if inner is not None:
        conversions.remember(inner, rules)


def _stamp(path: Path) -> tuple[int, int]:
    with path.open("rb") as file:  # opening refreshes a network cache
        status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
