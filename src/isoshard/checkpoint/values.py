"""Python values as JSON and tensors, without pickle. docs/checkpoints.md has the table."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from isoshard.checkpoint.errors import CheckpointError
from isoshard.runtime import subclasses

# Keeps JSON parsers well within their stack, and ends the walk of a value that contains itself.
MAX_DEPTH = 64
Json = Any
# Takes a tensor and a name for it, and returns the id under which it is stored.
Keep = Callable[[Tensor, str], str]
# Takes the same for a DTensor, and returns the name of a parameter that is cut alike, if any.
CutLike = Callable[[Tensor, str], str | None]
# Takes an id, and the name of a parameter if the tensor is to be cut as that is.
Read = Callable[..., Tensor]


class PerRank(list[Any]):
    """A value that differed between ranks, loaded on another number of ranks: one item for each
    rank that saved it.
    """


def encode(value: Any, name: str, keep: Keep, cut_like: CutLike, depth: int = 0) -> Json:
    def inner(item: Any, suffix: str) -> Json:
        return encode(item, name + suffix, keep, cut_like, depth + 1)

    if depth > MAX_DEPTH:
        raise ValueError(f"{name[:80]}... contains itself, or is nested over {MAX_DEPTH} deep.")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        array = torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
        return {"ndarray" if isinstance(value, np.ndarray) else "numpy": keep(array, name)}
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if subclasses.is_wrapper(value):
        parts, rest = subclasses.flatten(value)
        ids = {key: keep(part, f"{name}.{key}") for key, part in parts.items()}
        return {"subclass": [subclasses.name_of(type(value)), ids, inner(rest, "'s context")]}
    if isinstance(value, Tensor):
        return _encode_tensor(value, name, keep, cut_like)
    if isinstance(value, bytes | bytearray):
        return {"bytes": keep(torch.from_numpy(np.frombuffer(value, np.uint8).copy()), name)}
    if isinstance(value, list | tuple):
        items = [inner(item, f"[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, set):
        ordered = enumerate(sorted(value, key=repr))  # alike on all ranks
        return {"set": [inner(item, f"[{index}]") for index, item in ordered]}
    if isinstance(value, Mapping):
        pairs = [[inner(k, f".{k!r}"), inner(v, f"[{k!r}]")] for k, v in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, str):  # such as `torch.__version__`
        return str.__str__(value)
    raise TypeError(
        f"Can't save {name}, a {type(value).__name__}: checkpoints hold no pickles. Pass its "
        "`state_dict()`, or build it from None, bool, int, float, str, bytes, tensors, NumPy "
        "arrays, lists, tuples, sets and dicts."
    )


def _encode_tensor(tensor: Tensor, name: str, keep: Keep, cut_like: CutLike) -> Json:
    if isinstance(tensor, DTensor):
        if (param := cut_like(tensor, name)) is None:
            raise TypeError(
                f"Can't save {name}, a DTensor that is not cut as any parameter of the saved "
                "models is. Pass its model too, or save its `full_tensor()`."
            )
        return {"sharded": [keep(tensor, name), param]}
    if tensor.is_sparse:
        tensor = tensor.detach().coalesce()
        indices = keep(tensor.indices(), f"{name}.indices")
        return {"sparse": [indices, keep(tensor.values(), f"{name}.values"), list(tensor.shape)]}
    return {"tensor": keep(tensor, name)}


def decode(node: Json, read: Read, depth: int = 0) -> Any:
    """Raises ValueError, TypeError, KeyError or RuntimeError if `node` is malformed."""
    if depth > MAX_DEPTH:
        raise ValueError("a value is nested too deeply")
    if isinstance(node, list):
        return [decode(item, read, depth + 1) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    match tag, body:
        case "tensor", str():
            return read(body)
        case "sharded", [str() as name, str() as param]:
            return read(name, param)
        case "ndarray", str():
            return read(body).numpy()
        case "numpy", str():
            return read(body).numpy()[()]
        case "bytes", str():
            return read(body).numpy().tobytes()
        case "float", "nan" | "inf" | "-inf":
            return float(body)
        case "dtype", str():
            return dtype_named(body)
        case "tuple", list():
            return tuple(decode(body, read, depth))
        case "set", list():
            return set(decode(body, read, depth))
        case "dict" | "counter", list():
            items = dict(decode(pair, read, depth) for pair in body)
            return items if tag == "dict" else Counter(items)
        case "subclass", [str() as name, dict() as ids, list() as rest]:
            inner = {key: read(each) for key, each in ids.items()}
            return subclasses.unflatten(subclass_named(name), inner, decode(rest, read, depth))
        case "sparse", [str() as indices, str() as values, list() as shape]:
            parts = read(indices), read(values), shape
            return torch.sparse_coo_tensor(
                *parts, device="cpu", check_invariants=True, is_coalesced=True
            )
    raise ValueError(f"{tag!r} is not a kind of value, or its content is wrong")


def tensor_id(node: Json) -> str | None:
    found = node.get("tensor") if isinstance(node, dict) else None
    return found if isinstance(found, str) else None


def subclass_named(name: str) -> type:
    if (cls := subclasses.named(name)) is None:
        raise CheckpointError(
            f"The checkpoint has a tensor of the class {name[:200]!r}, which this program has not "
            "defined. Import its library first."
        )
    return cls


def inner_ids(node: Json) -> list[str]:
    """If this is a tensor subclass, the ids of its inner tensors. Its class must be known."""
    match node:
        case {"subclass": [str() as name, dict() as ids, _]}:
            subclass_named(name)
            return list(map(str, ids.values()))
    return []


def merge(tables: Sequence[Mapping[str, Json]]) -> dict[str, Json]:
    """One table for all ranks' tables, in which each entry that differs is kept for each rank."""
    if tables and all(table is tables[0] for table in tables):
        return dict(tables[0])
    merged = {}
    for key in dict.fromkeys(key for table in tables for key in table):
        nodes = {str(rank): table[key] for rank, table in enumerate(tables) if key in table}
        # By `repr`, since 1 == 1.0 == True.
        alike = len(nodes) == len(tables) and len(set(map(repr, nodes.values()))) == 1
        merged[key] = nodes["0"] if alike else {"per_rank": nodes}
    return merged


def by_rank(node: Json) -> dict[str, Json] | None:
    """The ranks' own nodes, if they differed."""
    return node["per_rank"] if isinstance(node, dict) and "per_rank" in node else None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    # Not `getattr`, which imports some of torch's submodules on demand.
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"this version of torch has no dtype {name!r}")
    return dtype
