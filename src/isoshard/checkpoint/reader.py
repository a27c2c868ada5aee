"""An open checkpoint: its values, its tensors, and the check of its files."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.checkpoint import manifest, tensorfile, values
from isoshard.checkpoint.errors import CheckpointError, agreed, damaged
from isoshard.checkpoint.stored import InFile, Joined, Source
from isoshard.checkpoint.values import Json
from isoshard.runtime import marks
from isoshard.transport import Group

ABSENT = object()


class Reader:
    def __init__(self, path: Path, content: Json, ranks: Group) -> None:
        self.folder, self.path = path.parent, path
        self.content = content
        self.same_ranks: bool = self.content["ranks"] == ranks.size
        self.ranks = ranks
        self._used_files: set[str] = set()
        self._sources: dict[str, Source] = {}
        self._header = functools.cache(tensorfile.read_header)
        self._paths = {name: self.folder / name for name in self.content["files"]}
        for name, file in self._paths.items():
            if not file.is_file():
                raise CheckpointError(
                    f"{file} is missing. Copy the whole folder, to a place that all ranks see."
                )
            if (size := file.stat().st_size) != (expected := self.content["files"][name]["bytes"]):
                raise damaged(file, f"it has {size} bytes, and should have {expected}")

    def mine(self, node: Json) -> Json:
        """This rank's node or ABSENT; or the first rank's, on another number of ranks."""
        if (nodes := values.by_rank(node)) is None:
            return node
        if not self.same_ranks:
            return nodes[min(nodes, key=lambda rank: (len(rank), rank))]
        return nodes.get(str(self.ranks.index), ABSENT)

    def source(self, name: str) -> Source:
        if name not in self._sources:
            if (tensor := self.content["tensors"].get(name)) is None:
                raise damaged(self.path, f"it has no tensor {name!r}")
            dtype = values.dtype_named(tensor["dtype"])
            parts = [(manifest.box_of(p), self._piece(name, dtype, p)) for p in tensor["pieces"]]
            self._sources[name] = Joined(tuple(tensor["shape"]), dtype, parts)
        return self._sources[name]

    def decode(self, node: Json, params: Mapping[str, Tensor] | None = None) -> Any:
        """A tensor that was cut like one of `params` is cut as that is now. Others are whole."""

        def read(name: str, like: str = "") -> Tensor:
            source, param = self.source(name), (params or {}).get(like)
            if not isinstance(param, DTensor) or param.shape != source.shape:
                return source.read_whole()
            result = torch.empty_like(param, dtype=source.dtype, requires_grad=False)
            marks.local(result).copy_(source.read_like(param))
            return result

        try:
            return values.decode(node, read)
        except (CheckpointError, torch.OutOfMemoryError):
            raise
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise damaged(self.path, f"a value is malformed ({error})") from None

    def extra(self, names: Mapping[Tensor, list[str]]) -> Any:
        found, params = {}, {name: param for param, each in names.items() for name in each}
        for key, node in self.content["extra"]["values"].items():
            if (nodes := values.by_rank(node)) is not None and not self.same_ranks:
                each = (nodes.get(str(rank)) for rank in range(self.content["ranks"]))
                found[key] = values.PerRank(map(self.decode, each))
            elif (mine := self.mine(node)) is not ABSENT:
                found[key] = self.decode(mine, params)
        return found if self.content["extra"]["keyed"] else found.get("")

    def verify(self) -> None:
        """Check every file that any rank is going to read. Ranks take a share each."""
        used = sorted(set().union(*self.ranks.gather(self._used_files)))
        files, share = self.content["files"], slice(self.ranks.index, None, self.ranks.size)
        blocks = [(name, index) for name in used for index in range(len(files[name]["crc32"]))]
        with agreed(self.ranks):
            for name, index in blocks[share]:
                path, file = self._paths[name], files[name]
                start = index * file["block_bytes"]
                stop = min(start + file["block_bytes"], file["bytes"])
                if tensorfile.checksum(path, start, stop) != file["crc32"][index]:
                    raise damaged(path, f"bytes {start} to {stop} fail their checksum")
            mine = set(used[share])
            for name, tensor in self.content["tensors"].items():
                for piece in tensor["pieces"]:
                    if piece["file"] in mine:
                        self._offset(name, piece)

    def _piece(self, name: str, dtype: torch.dtype, piece: Json) -> Source:
        self._used_files.add(piece["file"])
        offset = functools.partial(self._offset, name, piece)
        return InFile(tuple(piece["shape"]), dtype, self._paths[piece["file"]], offset)

    def _offset(self, name: str, piece: Json) -> int:
        """Where a piece is in its file. Raises unless the header agrees with the manifest."""
        path, box = self._paths[piece["file"]], manifest.box_of(piece)
        dtype = values.dtype_named(self.content["tensors"][name]["dtype"])
        entry = self._header(path).get(manifest.key_of(name, box))
        if entry is None or entry[:2] != tensorfile.stored_as(dtype, box.shape):
            raise damaged(path, f"it lacks {name!r} as the manifest has it")
        return entry.offset
