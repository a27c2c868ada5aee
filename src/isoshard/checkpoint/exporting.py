"""`export`: a folder in Hugging Face's layout."""

import contextlib
import itertools
import json
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from isoshard.checkpoint import background, folder, huggingface, publishing, streaming, tensorfile
from isoshard.checkpoint.arguments import StrPath, folder_at, meet_ranks, without_autograd
from isoshard.checkpoint.casting import Cast
from isoshard.checkpoint.errors import agreed
from isoshard.checkpoint.extracting import PEFT_PREFIX, Adapter
from isoshard.checkpoint.huggingface import WHOLE_MODELS, Stem
from isoshard.layout.boxes import Shape
from isoshard.runtime.compiling import never_compiled
from isoshard.transport import Group

Layout = dict[str, tuple[torch.dtype, Shape]]


class _Content(NamedTuple):
    stem: Stem
    files: dict[str, Layout]
    weights: Iterator[tuple[str, Tensor]]  # all ranks exhaust this, and the first gets the files'
    write_config: Callable[[Path], None]


@never_compiled
@without_autograd()
def export(
    path: StrPath,
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = 5_000_000_000,
    original_format: bool = True,
    adapter: str | None = None,
) -> None:
    """Write the model's weights as safetensors files that `from_pretrained` and `load` open.

    All ranks call this. The first one writes, a bucket at a time. peft's adapters are merged into
    the written weights, and the config of a transformers or diffusers model goes with them.

    Args:
        path: A folder. Weights and configs in it are replaced, and other files stay.
        dtype: Cast floating-point tensors to this, but for those that `from_pretrained` would not.
        max_file_bytes: Start a new file rather than put more tensor data than this in one.
        original_format: Write the names and shapes that `save_pretrained` does, not the model's.
        adapter: Write only the peft adapter of this name, for `PeftModel.from_pretrained`.
    """
    target = folder_at(path)
    streaming.check_arguments(model, dtype)
    if max_file_bytes <= 0:
        raise ValueError(f"max_file_bytes must be positive; got {max_file_bytes}.")
    background.wait()
    ranks = meet_ranks("export", [model])
    ranks.require_equal(
        (dtype, original_format, adapter),
        "Ranks passed different dtypes, formats or adapters to export. Pass the same on all.",
    )
    if adapter is None:
        content = _whole_model(ranks, model, dtype, max_file_bytes, original_format)
    else:
        content = _adapter_alone(ranks, model, dtype, adapter)
    with contextlib.ExitStack() as claim:
        with agreed(ranks):
            if ranks.index == 0:
                claim.enter_context(folder.claimed(target))
        failure, staging = None, target / f"{folder.new_prefix()}-export.tmp"
        writers = claim.enter_context(contextlib.closing(_writers(staging, content)))
        for name, tensor in content.weights:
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
                content.write_config(staging)
                replaced = WHOLE_MODELS if adapter is None else [Stem.peft]
                publishing.publish(staging, target, content.stem, replaced)
    if ranks.index == 0 and (target / Stem.peft.config).exists() and huggingface.entry_of(target):
        warnings.warn(
            f"{target} holds both a model and an adapter, so `from_pretrained` will apply the "
            "adapter even if it is merged already. Give each a folder of its own.",
            stacklevel=3,
        )


def _whole_model(
    ranks: Group, model: nn.Module, dtype: torch.dtype | None, limit: int, original_format: bool
) -> _Content:
    is_diffusion = original_format and huggingface.diffusion(model) is not None
    stem = Stem.diffusers if is_diffusion else Stem.transformers
    with agreed(ranks):
        saved = streaming.AsSaved(model, convert=original_format)
        cast = Cast(model, dtype)
        files = _divide(_layout(saved.blanks(cast)), limit, stem)
    weights = streaming.stream(ranks, "export", model, saved.items, cast, streaming.BUCKET_BYTES)
    return _Content(
        stem,
        files,
        saved.convert(weights) if ranks.index == 0 else weights,
        lambda path: huggingface.write_config(path, model, dtype, tied=saved.tied),
    )


def _adapter_alone(
    ranks: Group, model: nn.Module, dtype: torch.dtype | None, name: str
) -> _Content:
    adapter = Adapter(ranks, model, name)
    with agreed(ranks):
        cast = Cast(model, dtype)
        state = {k: t.to(cast(k.removeprefix(PEFT_PREFIX), t)) for k, t in adapter.state.items()}
        files = {Stem.peft.single: _layout(state)}  # peft reads no index
    return _Content(Stem.peft, files, iter(state.items()), adapter.write_config)


def _layout(tensors: Mapping[str, Tensor]) -> Layout:
    for name, tensor in tensors.items():
        if tensor.dtype not in tensorfile.CODES:
            raise TypeError(
                f"Can't export `{name}` as {tensor.dtype}. Cast it, or use isoshard.save."
            )
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}


def _nbytes(dtype: torch.dtype, shape: Shape) -> int:
    return torch.Size(shape).numel() * dtype.itemsize


def _divide(layout: Layout, limit: int, stem: Stem) -> dict[str, Layout]:
    files: list[Layout] = [{}]
    total = 0
    for name, entry in layout.items():
        if files[-1] and total + _nbytes(*entry) > limit:
            files.append({})
            total = 0
        files[-1][name] = entry
        total += _nbytes(*entry)
    if len(files) == 1:
        return {stem.single: files[0]}
    return {f"{stem}-{i:05}-of-{len(files):05}.safetensors": f for i, f in enumerate(files, 1)}


def _writers(staging: Path, content: _Content) -> Generator[tensorfile.Writer, None, None]:
    """Yield each tensor's writer in turn. Exhausting the generator completes the files."""
    staging.mkdir()
    stem, files = content.stem, content.files
    for file, layout in files.items():
        with tensorfile.Writer(staging / file, layout) as writer:
            yield from itertools.repeat(writer, len(layout))
    if stem.single not in files:
        total = sum(_nbytes(*entry) for layout in files.values() for entry in layout.values())
        homes = {name: file for file, layout in files.items() for name in layout}
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        folder.write_synced(staging / stem.index_file, json.dumps(index, indent=2).encode() + b"\n")
