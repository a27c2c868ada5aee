"""An open checkpoint: its values, its tensors, and the check of its files."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.checkpoint import manifest, tensorfile, values
from isoshard.checkpoint.errors import CheckpointError, agreed, damaged
from isoshard.checkpoint.stored import InFiles, Source
from isoshard.checkpoint.values import Json
from isoshard.runtime import marks
from isoshard.transport import Group

ABSENT = object()


class Reader:
    def __init__(self, path: Path, ranks: Group) -> None:
        self.folder, self._manifest = path.parent, path
        self.content = manifest.read(path)
        self.same_ranks: bool = self.content["ranks"] == ranks.size
        self.used_files: set[str] = set()
        self._ranks = ranks
        self._sources: dict[str, Source] = {}
        self._headers: dict[str, dict[str, tensorfile.Entry]] = {}
        self._paths = {name: self.folder / name for name in self.content["files"]}
        self._pieces: dict[str, list[tuple[str, Json]]] = defaultdict(list)
        for name, tensor in self.content["tensors"].items():
            for piece in tensor["pieces"]:
                self._pieces[piece["file"]].append((name, piece))
        for name, file in self.content["files"].items():
            self._check_size(self._paths[name], file["bytes"])

    def mine(self, node: Json) -> Json:
        """This rank's node or ABSENT; or the first rank's, on another number of ranks."""
        if (nodes := values.by_rank(node)) is None:
            return node
        if not self.same_ranks:
            return nodes[min(nodes, key=lambda rank: (len(rank), rank))]
        return nodes.get(str(self._ranks.index), ABSENT)

    def source(self, name: str) -> Source:
        if name not in self._sources:
            if (tensor := self.content["tensors"].get(name)) is None:
                raise damaged(self._manifest, f"it has no tensor {name!r}")
            places = []
            for piece in tensor["pieces"]:
                box, file = manifest.box_of(piece), piece["file"]
                offset = functools.partial(self._offset, file, manifest.key_of(name, box))
                places.append((box, self._paths[file], offset))
                self.used_files.add(file)
            dtype = values.dtype_named(tensor["dtype"])
            self._sources[name] = InFiles(tuple(tensor["shape"]), dtype, places)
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
            raise damaged(self._manifest, f"a value is malformed ({error})") from None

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
        used = sorted(set().union(*self._ranks.gather(self.used_files)))
        files = self.content["files"]
        blocks = [(name, index) for name in used for index in range(len(files[name]["crc32"]))]
        me, size = self._ranks.index, self._ranks.size
        with agreed(self._ranks):
            longest = max(
                (min(files[n]["block_bytes"], files[n]["bytes"]) for n in used), default=0
            )
            buffer = memoryview(bytearray(min(longest, 1 << 18)))  # stays in the cache
            for name, index in blocks[me::size]:
                self._check_block(name, index, buffer)
            for name in used[me::size]:
                self._header(name)

    def _check_size(self, path: Path, expected: int) -> None:
        if not path.is_file():
            raise CheckpointError(
                f"{path} is missing. Copy the whole folder, to a place that all ranks see."
            )
        if (size := path.stat().st_size) != expected:
            raise damaged(path, f"it has {size} bytes, and should have {expected}")

    def _check_block(self, name: str, index: int, buffer: memoryview) -> None:
        path, listed = self._paths[name], self.content["files"][name]
        start = index * listed["block_bytes"]
        stop, checksum = min(start + listed["block_bytes"], listed["bytes"]), 0
        with tensorfile.naming(path), path.open("rb", buffering=0) as file:
            file.seek(start)
            for position in range(start, stop, len(buffer)):
                tensorfile.read_into(file, data := buffer[: stop - position])
                checksum = zlib.crc32(data, checksum)
        if checksum != listed["crc32"][index]:
            raise damaged(path, f"bytes {start} to {stop} fail their checksum")

    def _offset(self, file: str, key: str) -> int:
        return self._header(file)[key].offset

    def _header(self, file: str) -> dict[str, tensorfile.Entry]:
        if file not in self._headers:
            header = tensorfile.read_header(self._paths[file])
            for name, piece in self._pieces[file]:
                box = manifest.box_of(piece)
                dtype = values.dtype_named(self.content["tensors"][name]["dtype"])
                entry = header.get(manifest.key_of(name, box))
                if entry is None or entry[:2] != tensorfile.stored_as(dtype, box.shape):
                    raise damaged(self._paths[file], f"it lacks {name!r} as the manifest has it")
            self._headers[file] = header
        return self._headers[file]
