"""`export`: a folder in Hugging Face's layout."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from isoshard.checkpoint import background, folder, huggingface, publishing, streaming, tensorfile
from isoshard.checkpoint.arguments import StrPath, folder_at, meet_ranks, without_autograd
from isoshard.checkpoint.casting import Cast
from isoshard.checkpoint.errors import agreed
from isoshard.checkpoint.extracting import PEFT_PREFIX, Adapter
from isoshard.checkpoint.huggingface import Stem
from isoshard.layout.boxes import Shape
from isoshard.runtime.compiling import never_compiled
from isoshard.transport import Group

Layout = dict[str, tuple[torch.dtype, Shape]]


class _Content(NamedTuple):
    stem: Stem
    files: dict[str, Layout]
    index_text: bytes | None  # if there are several files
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
        path: A folder. Its earlier export and files of the same names are replaced; others stay.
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
    with contextlib.ExitStack() as stack:
        with agreed(ranks):
            if ranks.index == 0:
                names = [*content.files, *([content.stem.index_file] if content.index_text else [])]
                configs, claim = _configs(content), stack.enter_context(publishing.claimed(target))
                publication = publishing.Publication(claim, content.stem, names, configs)
                writers = _writers(publication.folder, content)
                stack.enter_context(contextlib.closing(writers))
        failure = None
        for name, tensor in content.weights:
            if ranks.index == 0 and failure is None:
                try:
                    next(writers).write(name, tensor)
                except Exception as error:  # the others hear of it when they have sent the rest
                    failure = error
        with agreed(ranks), stack:
            if failure is not None:
                raise failure
            if ranks.index == 0:
                next(writers, None)
                publication.commit()


def _whole_model(
    ranks: Group, model: nn.Module, dtype: torch.dtype | None, limit: int, original_format: bool
) -> _Content:
    is_diffusion = original_format and huggingface.diffusion(model) is not None
    stem = Stem.diffusers if is_diffusion else Stem.transformers
    with agreed(ranks):
        cast = Cast(model, dtype)
        saved = streaming.AsSaved(model, cast, convert=original_format)
        files = _divide(_layout(saved.blanks()), limit, stem)
    weights = streaming.stream(ranks, "export", model, saved.items, cast, streaming.BUCKET_BYTES)
    return _Content(
        stem,
        files,
        _index(files, saved.items) if len(files) > 1 else None,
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
        state = dict(sorted(state.items(), key=lambda pair: -pair[1].itemsize))  # the file's order
        files = {Stem.peft.single: _layout(state)}  # peft reads no index
    return _Content(Stem.peft, files, None, iter(state.items()), adapter.write_config)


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


def _index(files: Mapping[str, Layout], items: Sequence[streaming.Item]) -> bytes:
    tensors = {like for item in items for like, _ in item.outputs.values()}
    params = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
    metadata = {
        **tensorfile.SIGNATURE,
        "total_parameters": sum(param.numel() for param in params),
        "total_size": sum(_nbytes(*entry) for each in files.values() for entry in each.values()),
    }
    homes = {name: file for file, layout in files.items() for name in layout}
    return json.dumps({"metadata": metadata, "weight_map": homes}, indent=2).encode() + b"\n"


def _configs(content: _Content) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        content.write_config(Path(scratch))
        return {path.name: path.read_bytes() for path in Path(scratch).iterdir()}


def _writers(home: Path, content: _Content) -> Generator[tensorfile.Writer, None, None]:
    """Yield each tensor's writer in turn. Exhausting the generator completes the files."""
    for file, layout in content.files.items():
        with tensorfile.Writer(home / file, layout) as writer:
            yield from itertools.repeat(writer, len(layout))
    if content.index_text:
        folder.write_synced(home / content.stem.index_file, content.index_text)
