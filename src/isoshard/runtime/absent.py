"""Tensors that other pipeline stages hold.

Note [Absent tensors]: a rank keeps a placeholder for each weight of another stage, with a shape and
no values, so names, parameter groups and the model's own code are the same on all ranks. What is
computed from a placeholder is another. Reading one raises, and so does writing it into a real
tensor. So nothing can take one stage's share of a sum for the whole.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from isoshard.runtime import internals, trees

HOLDER = "_isoshard_holder"  # on a pipeline's parameters, placeholders included, and its modules

_SHAPED_BY_VALUES = torch.Tag.dynamic_output_shape


class Holder(NamedTuple):
    """Which ranks hold a tensor. Ranks are global numbers."""

    place: int  # on the pipeline axis
    line: tuple[int, ...]  # the ranks along that axis, through this one
    peers: tuple[int, ...]  # the ranks at this one's place
    everyone: tuple[int, ...]


def holder_of(owner: object) -> Holder | None:
    return vars(owner).get(HOLDER)


_in_stage = ContextVar("in stage", default=False)


@contextlib.contextmanager
def in_stage() -> Iterator[None]:
    """Around a pipeline stage's call of the model."""
    token = _in_stage.set(True)
    try:
        yield
    finally:
        _in_stage.reset(token)


def refusal(cause: str, remedy: str = "Shard it without a pipeline.") -> RuntimeError:
    return RuntimeError(f"pipeline_parallel can't divide this model: {cause}. {remedy}")


class Absent(Tensor):
    """See Note [Absent tensors]. `origin` names what it was computed from."""

    origin: str
    __torch_function__ = internals.NO_TORCH_FUNCTION

    @staticmethod
    def like(tensor: Tensor, device: torch.device, origin: str) -> "Absent":
        absent = internals.valueless(Absent, tensor, device)
        absent.origin = origin
        return absent

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Inference mode leaves composite operators whole.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        return _operate(op, args, kwargs, cast(Absent, first_absent((args, kwargs))))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        same = value if isinstance(value, Absent) else Absent.like(value, self.device, self.origin)
        Tensor.data.__set__(self, same)  # type: ignore[attr-defined]

    def error(self) -> RuntimeError:
        if _in_stage.get():
            return refusal(
                f"a stage needs {self.origin}, which another stage has",
                "Use a weight only through its module, and pass a tensor on from block to block.",
            )
        return RuntimeError(
            f"This needs {self.origin}, which another pipeline stage has. Use isoshard's "
            "clip_grad_norm_, save, export and full_state_dict, which ask all the stages."
        )

    def data_ptr(self) -> int:
        if _in_stage.get():  # a kernel would be launched on a null pointer
            raise self.error()
        return 0

    def _read(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.error()

    tolist = numpy = __reduce_ex__ = _read

    def __deepcopy__(self, memo: dict[int, Any]) -> "Absent":
        twin = memo[id(self)] = Absent.like(self, self.device, self.origin)
        vars(twin).update(vars(self))
        twin.requires_grad_(self.requires_grad)
        return twin

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Absent({self.origin}, shape={list(self.shape)}, dtype={self.dtype})"


def first_absent(tree: Any) -> Absent | None:
    return next((t for t in trees.tensors(tree) if isinstance(t, Absent)), None)


def _operate(op: Any, args: Any, kwargs: Any, first: Absent) -> Any:
    name = op.overloadpacket.__name__
    if _in_stage.get() and (name.startswith("new_") or name.endswith("_like")):
        return _on_zeros(op, args, kwargs)  # masks, positions and noise, made from shapes alone
    if torch.Tag.nondeterministic_seeded in op.tags:
        _on_zeros(op, args, kwargs)  # so that the generator moves as in one process
    # Batch norm only seems to write to a real tensor: the stage that has its input updates that.
    if "batch_norm" not in name and (written := _written(op, args, kwargs)):
        if name.startswith(internals.FOREACH_PREFIX):
            return _on_present(op, args, kwargs)
        if not all(isinstance(t, Absent) for t in written):
            raise first.error()
        return written[0] if len(written) == 1 else tuple(written)
    if torch.Tag.data_dependent_output in op.tags:
        raise first.error()
    meta = trees.map_tensors(_on_meta, (args, kwargs))
    try:
        result = op(*meta[0], **meta[1] | ({"device": "meta"} if "device" in kwargs else {}))
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or _SHAPED_BY_VALUES in op.tags:
            raise first.error() from None
        raise
    # A view is an inference tensor only if its base is.
    with torch.inference_mode(first.is_inference()) if op.is_view else contextlib.nullcontext():
        return trees.map_tensors(lambda t: Absent.like(t, first.device, first.origin), result)


def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    return list(trees.tensors(internals.written_arguments(op, args, kwargs)))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_zeros(op: Any, args: Any, kwargs: Any) -> Any:
    def zeros(t: Tensor) -> Tensor:
        return torch.zeros_like(_on_meta(t), device=t.device) if isinstance(t, Absent) else t

    args, kwargs = trees.map_tensors(zeros, (args, kwargs))
    return op(*args, **kwargs)


def _on_present(op: Any, args: Any, kwargs: Any) -> None:
    """A foreach operator, on those of its targets that this rank has."""
    kept = [index for index, target in enumerate(args[0]) if not isinstance(target, Absent)]
    args = [[each[index] for index in kept] if isinstance(each, list) else each for each in args]
    if kept and (needed := first_absent((args, kwargs))) is not None:
        raise needed.error()
    if kept:
        op(*args, **kwargs)
