"""Keeping a pipeline's buffers, such as batch norm's statistics, the same on all its stages."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from isoshard.parallel.pipeline.convert import Pipeline
from isoshard.runtime import internals

Changes = dict[tuple[str, str], Tensor]  # by module and key


class BufferWatch:
    """Finds the persistent buffers that this rank's stages change in one step."""

    def __init__(self, pipeline: Pipeline, model: nn.Module) -> None:
        self._model, places = model, pipeline.stages.modules
        self._before = {
            (path, key): (buffer, _version(buffer))
            for path, module in model.named_modules()
            if places.get(path, pipeline.place) == pipeline.place
            for key, buffer in internals.persistent_buffers(module).items()
        }
        prefix = set(pipeline.stages.prefix)
        self._prefix = [site for site in self._before if site[0] in prefix]

    @contextlib.contextmanager
    def repeating_prefix(self) -> Iterator[None]:
        """A later stage of the first rank's runs the code before the blocks again, on copies."""
        with contextlib.ExitStack() as stack:
            for path, key in self._prefix:
                table = self._table(path)
                stack.callback(table.update, {key: table[key]})
                table[key] = table[key].clone()
            yield

    def changes(self) -> Changes:
        found = {}
        for (path, key), (buffer, version) in self._before.items():
            now = self._table(path).get(key)
            # Batch norm's kernels leave the version as it was.
            hidden = key.startswith("running_") and self._model.get_submodule(path).training
            if now is not None and (hidden or now is not buffer or _version(now) != version):
                found[path, key] = now.detach()
        return found

    def adopt(self, changes: Changes) -> None:
        for (path, key), values in changes.items():
            table = self._table(path)
            present = table.get(key)
            if present is not None and (present.shape, present.dtype) == (
                values.shape,
                values.dtype,
            ):
                present.detach().copy_(values)
            else:
                table[key] = values

    def _table(self, path: str) -> dict[str, Tensor]:
        return internals.buffer_table(self._model.get_submodule(path))


def _version(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else internals.version(buffer)
