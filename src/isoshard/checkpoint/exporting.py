"""`export`: a folder in Hugging Face's layout."""

import contextlib
import copy
import itertools
import json
import re
import shutil
from collections.abc import Generator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from isoshard.checkpoint import background, folder, huggingface, streaming, tensorfile
from isoshard.checkpoint.arguments import StrPath, folder_at, meet_ranks, without_autograd
from isoshard.checkpoint.errors import agreed
from isoshard.checkpoint.huggingface import INDEX, SINGLE
from isoshard.layout.boxes import Shape
from isoshard.runtime import marks

Layout = dict[str, tuple[torch.dtype, Shape]]
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


@without_autograd()
def export(
    path: StrPath,
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = 5_000_000_000,
) -> None:
    """Write the model's weights as safetensors files that `from_pretrained` and `load` open.

    All ranks call this. The first one writes, a bucket at a time. LoRA adapters are merged into
    the written weights, and a transformers model's config goes with them.

    Args:
        path: A folder. Weights and configs in it are replaced, and other files stay.
        dtype: Cast floating-point tensors to this.
        max_file_bytes: Start a new file rather than put more tensor data than this in one.
    """
    target = folder_at(path)
    streaming.check_arguments(model, dtype)
    if max_file_bytes <= 0:
        raise ValueError(f"max_file_bytes must be positive; got {max_file_bytes}.")
    background.wait()
    ranks = meet_ranks("export", [model])
    ranks.require_equal(dtype, "Ranks passed different dtypes to export. Pass the same on all.")
    with contextlib.ExitStack() as claim:
        with agreed(ranks):
            items = streaming.items_of(model, merge=True)
            still_tied = _drop_tied(model, items)
            files = _divide(_layout(items, dtype), max_file_bytes)
            if ranks.index == 0:
                claim.enter_context(folder.claimed(target))
        failure, staging = None, target / f"{folder.new_prefix()}-export.tmp"
        writers = claim.enter_context(contextlib.closing(_writers(staging, files)))
        weights = streaming.stream(ranks, "export", model, items, dtype, streaming.BUCKET_BYTES)
        for name, tensor in weights:
            if ranks.index == 0 and failure is None:
                try:
                    next(writers).write(name, tensor)
                except Exception as error:  # the others hear of it when they have sent the rest
                    failure = error
        with agreed(ranks), claim:
            if failure is not None:
                raise failure
            if ranks.index == 0:
                next(writers, None)
                _write_config(staging, model, dtype, still_tied)
                _publish(staging, target)


def _drop_tied(model: nn.Module, items: list[streaming.Item]) -> bool:
    """Leave out the weights that `from_pretrained` ties again, unless an adapter untied any."""
    ties = getattr(huggingface.pretrained(model), "all_tied_weights_keys", None) or {}
    homes = {name: item for item in items for name in item.outputs}
    ties = {name: source for name, source in ties.items() if name in homes and source in homes}
    if any(homes[name] is not homes[source] for name, source in ties.items()):
        return False
    for name in ties:
        del homes[name].outputs[name]
    return True


def _layout(items: list[streaming.Item], dtype: torch.dtype | None) -> Layout:
    layout = {
        name: (streaming.dtype_of(like, dtype), tuple(marks.global_shape(like)))
        for item in items
        for name, (like, _) in item.outputs.items()
    }
    for name, (each, _) in layout.items():
        if each not in tensorfile.CODES:
            raise TypeError(f"Can't export `{name}` as {each}. Cast it, or use isoshard.save.")
    return layout


def _nbytes(dtype: torch.dtype, shape: Shape) -> int:
    return torch.Size(shape).numel() * dtype.itemsize


def _divide(layout: Layout, limit: int) -> dict[str, Layout]:
    files: list[Layout] = [{}]
    total = 0
    for name, entry in layout.items():
        if files[-1] and total + _nbytes(*entry) > limit:
            files.append({})
            total = 0
        files[-1][name] = entry
        total += _nbytes(*entry)
    if len(files) == 1:
        return {SINGLE: files[0]}
    return {f"model-{i:05}-of-{len(files):05}.safetensors": f for i, f in enumerate(files, 1)}


def _writers(staging: Path, files: dict[str, Layout]) -> Generator[tensorfile.Writer, None, None]:
    """Yield each tensor's writer in turn. Exhausting the generator completes the files."""
    staging.mkdir()
    for file, layout in files.items():
        with tensorfile.Writer(staging / file, layout) as writer:
            yield from itertools.repeat(writer, len(layout))
    if SINGLE not in files:
        total = sum(_nbytes(*entry) for layout in files.values() for entry in layout.values())
        homes = {name: file for file, layout in files.items() for name in layout}
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        folder.write_synced(staging / INDEX, json.dumps(index, indent=2).encode() + b"\n")


def _write_config(staging: Path, model: nn.Module, dtype: torch.dtype | None, tied: bool) -> None:
    if (inner := huggingface.pretrained(model)) is None:
        return
    config: Any = copy.deepcopy(inner.config)
    config.architectures = [type(inner).__name__.removeprefix("FSDP")]
    for each in config, *(getattr(config, key, None) for key in config.sub_configs):
        if each is not None:
            each.dtype = dtype or inner.dtype
            if not tied:
                each.tie_word_embeddings = False
    if inner.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(inner, staging, config=config)
    config.save_pretrained(staging)
    if inner.can_generate() and inner.generation_config is not None:
        # Not `save_pretrained`, which refuses settings that many published models have.
        inner.generation_config.to_json_file(staging / "generation_config.json")


def _publish(staging: Path, target: Path) -> None:
    """The file that readers open first is removed first and added last, so none sees a mix."""
    new = sorted(staging.iterdir(), key=lambda path: path.name in (SINGLE, INDEX))
    for path in new:
        folder.sync(path)
    for name in INDEX, SINGLE:
        (target / name).unlink(missing_ok=True)
    folder.sync(target)
    for path in target.iterdir():
        if _SHARD.fullmatch(path.name):
            path.unlink()
    for path in new:
        if path is new[-1]:
            folder.sync(target)
        path.replace(target / path.name)
    shutil.rmtree(staging)
    folder.sync(target)
