"""manifest.json, which says what a checkpoint holds. docs/checkpoints.md is its specification.

A release reads every earlier version. To change the format, raise VERSION, upgrade older content
in `parse`, and add a checkpoint of the new version to tests/checkpoint/formats.
"""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

from isoshard.checkpoint import jsonfile, values
from isoshard.checkpoint.errors import CheckpointError, damaged
from isoshard.checkpoint.values import Json
from isoshard.layout import boxes
from isoshard.layout.boxes import Box

NAME = "manifest.json"
FORMAT = "isoshard"
VERSION = 1
LIMITS = jsonfile.Limits(1 << 30, word=f'"{FORMAT}"'.encode(), items=b"[{")
MAX_BLOCK_BYTES = 1 << 28
MAX_RANKS = 1 << 20
_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}\.safetensors")

# `int` is a count, `object` is a value, and a dict with the key `str` is a table of any keys.
_SCHEMA = {
    "ranks": int,
    "files": {str: {"bytes": int, "block_bytes": int, "crc32": [int]}},
    "tensors": {
        str: {
            "dtype": str,
            "shape": [int],
            "pieces": [{"file": str, "start": [int], "shape": [int]}],
        }
    },
    "models": {str: {"trainable_only": bool, "state": {str: object}}},
    "optimizers": {
        str: {
            "class": str,
            "groups": [{"params": [str], "options": {str: object}}],
            "state": {str: {str: object}},
        }
    },
    "extra": {"keyed": bool, "values": {str: object}},
}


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


def is_foreign(folder: Path) -> bool:
    """Whether another program wrote the folder's manifest.json. Ours may be damaged."""
    if not (folder / NAME).is_file():
        return False
    with (folder / NAME).open("rb") as file:
        text = file.read(1 << 20).replace(b"\0", b"")
    return bool(text) and FORMAT.encode() not in text


def read(folder: Path) -> dict[str, Json]:
    return parse(jsonfile.read(folder / NAME, LIMITS), folder / NAME)


def parse(content: Json, path: Path) -> dict[str, Json]:
    """Return `content` once it is known to be well formed, apart from the inside of values."""
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise damaged(path, "it is not an isoshard manifest")
    version = content.get("version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this isoshard reads versions up to "
            f"{VERSION}. Upgrade isoshard."
        )
    try:
        _require(type(version) is int and version >= 1, "it has no format version")
        _require(content.get("sha256") == digest(content), "its checksum is wrong")
        _check_schema(content, _SCHEMA, "manifest")
        _require(0 < content["ranks"] <= MAX_RANKS, "its number of ranks is impossible")
        for name, file in content["files"].items():
            _check_file(name, file)
        for name, tensor in content["tensors"].items():
            _check_tensor(name, tensor, content["files"])
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from None
    return content


def box_of(piece: Json) -> Box:
    return Box(tuple(piece["start"]), tuple(piece["shape"]))


def key_of(tensor: str, box: Box) -> str:
    """The name of a piece in its safetensors file."""
    return f"{tensor}@{','.join(map(str, box.start))}"


def _check_schema(node: Json, schema: Any, where: str) -> None:
    if schema is object:
        ranks = values.by_rank(node)
        if isinstance(node, dict) and "per_rank" in node:
            _require(isinstance(ranks, dict) and bool(ranks), f"{where} is for no rank")
    elif isinstance(schema, type):
        is_count = type(node) is int and 0 <= node < 1 << 63
        fits = is_count if schema is int else isinstance(node, schema)
        _require(fits, f"{where} is not a {'count' if schema is int else schema.__name__}")
    elif isinstance(schema, list):
        _require(isinstance(node, list), f"{where} is not a list")
        for item in node:
            _check_schema(item, schema[0], where)
    else:
        _require(isinstance(node, dict), f"{where} is not an object")
        for key, inner in (dict.fromkeys(node, schema[str]) if str in schema else schema).items():
            _require(key in node, f"{where} lacks {key!r}")
            _check_schema(node[key], inner, f"{where}[{key!r}]")


def _check_file(name: str, file: Json) -> None:
    _require(
        _FILE_NAME.fullmatch(name) is not None,
        f"it points to {name!r}, which is outside its folder or not a safetensors file",
    )
    _require(0 < file["block_bytes"] <= MAX_BLOCK_BYTES, f"{name} has an impossible block size")
    blocks = -(-file["bytes"] // file["block_bytes"])
    _require(len(file["crc32"]) == blocks, f"{name} has the wrong number of checksums")


def _check_tensor(name: str, tensor: Json, files: dict[str, Json]) -> None:
    shape, itemsize = tuple(tensor["shape"]), values.dtype_named(tensor["dtype"]).itemsize
    possible = len(shape) <= 64 and math.prod(max(size, 1) for size in shape) < 1 << 56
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
