"""`export`: a folder in Hugging Face's layout."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Callable, Generator, Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from isoshard.checkpoint import (
    calls,
    extracting,
    folder,
    huggingface,
    publishing,
    streaming,
    tensorfile,
)
from isoshard.checkpoint.calls import StrPath
from isoshard.checkpoint.errors import agreed
from isoshard.checkpoint.huggingface import Stem
from isoshard.checkpoint.saving import Files
from isoshard.runtime.compiling import never_compiled


@never_compiled
@calls.without_autograd()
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
    target = calls.folder_at(path)
    calls.check_model(model, dtype)
    if max_file_bytes <= 0:
        raise ValueError(f"max_file_bytes must be positive; got {max_file_bytes}.")
    calls.wait_for_background()
    ranks = calls.meet_ranks("export", [model])
    ranks.require_equal(
        (dtype, original_format, adapter),
        "Ranks passed different dtypes, formats or adapters to export. Pass the same on all.",
    )
    write_config: Callable[[Path], None]
    if adapter is None:
        is_diffusion = original_format and huggingface.diffusion(model) is not None
        stem = Stem.diffusers if is_diffusion else Stem.transformers
        with agreed(ranks):
            whole = streaming.WholeWeights(model, dtype, merge=True)
            whole.as_in_files(convert=original_format)
            files = huggingface.divide(whole.blanks(), max_file_bytes, stem)
        index = _index(files, whole.state.values()) if len(files) > 1 else b""
        weights = whole.stream(ranks, "export", streaming.BUCKET_BYTES, ranks.ranks[0])
        write_config = partial(huggingface.write_config, model=model, dtype=dtype, tied=whole.tied)
    else:
        state, write_config = extracting.extract(ranks, model, adapter, dtype)
        stem, weights = Stem.peft, iter(state.items())
        files, index = {stem.single: state}, b""  # peft reads no index
    with contextlib.closing(_publish(target, stem, files, index, write_config)) as publisher:
        with agreed(ranks):
            if ranks.index == 0:
                next(publisher)
        failure = None
        for pair in weights:  # which only the first rank gets
            if failure is None:
                try:
                    publisher.send(pair)
                except Exception as error:  # the others hear of it when they have sent the rest
                    failure = error
        with agreed(ranks):
            if failure is not None:
                raise failure
            if ranks.index == 0:
                next(publisher, None)


def _publish(
    target: Path, stem: Stem, files: Files, index: bytes, write_config: Callable[[Path], None]
) -> Generator[None, tuple[str, Tensor], None]:
    """Checks the folder, is sent each tensor of `files` in order, and commits if resumed again."""
    for name, like in itertools.chain.from_iterable(each.items() for each in files.values()):
        if like.dtype not in tensorfile.CODES:
            raise TypeError(
                f"Can't export `{name}` as {like.dtype}. Cast it, or use isoshard.save."
            )
    with tempfile.TemporaryDirectory() as scratch:
        write_config(Path(scratch))
        configs = {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
    with publishing.claimed(target) as claim:
        names = [*files, stem.index_file] if index else [*files]
        publication = publishing.Publication(claim, stem, names, configs)
        for file, tensors in files.items():
            with tensorfile.FileWriter(publication.folder / file, tensors) as writer:
                for _ in tensors:
                    writer.write(*(yield))
        yield
        if index:
            folder.write_synced(publication.folder / stem.index_file, index)
        publication.commit()


def _index(files: Files, state: Iterable[Tensor]) -> bytes:
    metadata = {
        **tensorfile.SIGNATURE,
        "total_parameters": sum(t.numel() for t in set(state) if isinstance(t, nn.Parameter)),
        "total_size": sum(tensor.nbytes for each in files.values() for tensor in each.values()),
    }
    homes = {name: file for file, tensors in files.items() for name in tensors}
    return json.dumps({"metadata": metadata, "weight_map": homes}, indent=2).encode() + b"\n"
