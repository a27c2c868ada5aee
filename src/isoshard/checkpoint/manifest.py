"""manifest.json, which says what a checkpoint holds. docs/checkpoints.md is its specification.

A release reads every earlier version. To change the format, raise VERSION, upgrade older content
in `read`, and add a checkpoint of the new version to tests/checkpoint/formats.
"""

import hashlib
import json
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypeVar

import pydantic
from pydantic import AfterValidator, FailFast, Field
from typing_extensions import TypedDict  # pydantic can't read `typing`'s before Python 3.12

from isoshard.checkpoint import folder, jsonfile, values
from isoshard.checkpoint.errors import CheckpointError, damaged
from isoshard.checkpoint.values import Json
from isoshard.layout import boxes
from isoshard.layout.boxes import Box

NAME = "manifest.json"
FORMAT = "isoshard"
VERSION = 2
LIMITS = jsonfile.Limits(1 << 30, word=f'"{FORMAT}"'.encode(), items=b"[{")
_OPENING = f'{{"format":"{FORMAT}",'.encode()
_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}\.safetensors")


def _check_value(node: Json) -> Json:
    if isinstance(node, dict) and "per_rank" in node:
        _require(isinstance(node["per_rank"], dict) and bool(node["per_rank"]), "it is for no rank")
    return node


_T = TypeVar("_T")
# Stopping at the first error keeps a malformed file from filling the memory with errors.
_List = Annotated[list[_T], FailFast()]
_Table = Annotated[dict[str, _T], FailFast()]
_Count = Annotated[int, Field(ge=0, lt=1 << 63)]
_Values = _Table[Annotated[Any, AfterValidator(_check_value)]]


class _File(TypedDict):
    bytes: _Count
    block_bytes: Annotated[int, Field(gt=0, le=1 << 28)]
    crc32: _List[_Count]


class _SavedPiece(TypedDict):
    file: str
    start: _List[_Count]
    shape: _List[_Count]


class _Tensor(TypedDict):
    dtype: str
    shape: Annotated[_List[_Count], Field(max_length=64)]
    pieces: _List[_SavedPiece]


class _SavedModel(TypedDict):
    trainable_only: bool
    frozen: NotRequired[_Table[_List[float | None]]]
    generation_config: NotRequired[str]
    state: _Values


class _ParamGroup(TypedDict):
    params: _List[str]
    options: _Values


_Optimizer = TypedDict(
    "_Optimizer", {"class": str, "groups": _List[_ParamGroup], "state": _Table[_Values]}
)


class _Extra(TypedDict):
    keyed: bool
    values: _Values


class _Manifest(TypedDict):
    version: Annotated[int, Field(ge=1)]
    ranks: Annotated[int, Field(gt=0, le=1 << 20)]
    files: _Table[_File]
    tensors: _Table[_Tensor]
    models: _Table[_SavedModel]
    optimizers: _Table[_Optimizer]
    extra: _Extra


_SCHEMA = pydantic.TypeAdapter(_Manifest)


def render(content: dict[str, Json]) -> bytes:
    content = {"format": FORMAT, "version": VERSION, **content}
    text = json.dumps({**content, "sha256": digest(content)}, separators=(",", ":")).encode()
    if len(text) >= LIMITS.max_bytes or jsonfile.excess([text], LIMITS):
        raise ValueError(
            "The manifest would be too large, or have too many small lists and dicts, to be "
            "loaded. Keep bulk data in tensors or bytes."
        )
    return text + b"\n"


def digest(content: dict[str, Json]) -> str:
    """Of the content and not of the text, so that reformatting the file does no harm."""
    rest = {key: value for key, value in content.items() if key != "sha256"}
    text = json.dumps(rest, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def stub(number: int) -> bytes:
    """Stands in for the manifest where that has a numbered name. No two folders' are equal."""
    return _OPENING + f'"version":{VERSION},"save":"{number:016x}"}}\n'.encode()


def stamp(text: bytes) -> bytes:
    """What a marker holds, given the manifest.json beside it."""
    return hashlib.sha256(text).hexdigest().encode() if text else b""


def markers(path: Path) -> list[Path]:
    """The files by which saves have committed where there is no rename, oldest first.

    They count until another manifest.json is copied in. A kill may leave either file empty.
    """
    found = list(folder.numbered(path, "committed"))
    if found and (path / NAME).is_file() and (now := stamp((path / NAME).read_bytes())):
        return [marker for marker in found if now.startswith(marker.read_bytes())]
    return found


def marked_by(marker: Path) -> Path:
    return marker.with_name(marker.name.replace("committed", NAME))


def find(path: Path) -> Path | None:
    """The manifest of the folder's checkpoint."""
    if found := markers(path):
        return marked_by(found[-1])
    return path / NAME if NAME in folder.names_in(path) else None


def is_foreign(path: Path) -> bool:
    """Whether another program wrote the folder's manifest.json. Ours may be damaged."""
    if not (path / NAME).is_file():
        return os.path.lexists(path / NAME)
    with (path / NAME).open("rb") as file:
        if _OPENING.startswith(file.read(len(_OPENING))):
            return False
    try:
        content = jsonfile.read(path / NAME, LIMITS)  # an editor may have reformatted it
    except CheckpointError:
        return True
    return not isinstance(content, dict) or content.get("format") != FORMAT


def read(path: Path) -> dict[str, Json]:
    """The content, once it is known to be well formed, apart from the inside of values."""
    content = jsonfile.read(path, LIMITS)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise damaged(path, "it is not an isoshard manifest")
    version = content.get("version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this isoshard reads versions up to "
            f"{VERSION}. Upgrade isoshard."
        )
    try:
        _require(content.get("sha256") == digest(content), "its checksum is wrong")
        _SCHEMA.validate_python(content, strict=True)
        for name, file in content["files"].items():
            _check_file(name, file)
        for name, tensor in content["tensors"].items():
            _check_tensor(name, tensor, content["files"])
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise damaged(path, f"at {list(first['loc'])}, {first['msg'].lower()}") from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from None
    return content


def box_of(piece: Json) -> Box:
    return Box(tuple(piece["start"]), tuple(piece["shape"]))


def key_of(tensor: str, box: Box) -> str:
    """The name of a piece in its safetensors file."""
    return f"{tensor}@{','.join(map(str, box.start))}"


def _check_file(name: str, file: Json) -> None:
    _require(
        _FILE_NAME.fullmatch(name) is not None,
        f"it points to {name!r}, which is outside its folder or not a safetensors file",
    )
    blocks = -(-file["bytes"] // file["block_bytes"])
    _require(len(file["crc32"]) == blocks, f"{name} has the wrong number of checksums")


def _check_tensor(name: str, tensor: Json, files: dict[str, Json]) -> None:
    shape, itemsize = tuple(tensor["shape"]), values.dtype_named(tensor["dtype"]).itemsize
    possible = math.prod(max(size, 1) for size in shape) < 1 << 56
    _require(possible, f"{name!r} has an impossible shape")
    cells = [box_of(piece) for piece in tensor["pieces"]]
    _require(boxes.is_grid(cells, shape), f"the pieces of {name!r} do not make up its shape")
    for cell, piece in zip(cells, tensor["pieces"], strict=True):
        file = files.get(piece["file"])
        _require(
            file is not None and cell.numel * itemsize < file["bytes"],
            f"{name!r} points to {piece['file']!r}, which is not listed or is too small for it",
        )


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
