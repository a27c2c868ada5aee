"""The kinds of torch call, by how they treat a tensor's elements."""

import functools
import re
import sys
import traceback
from collections.abc import Callable
from enum import Enum, auto
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from isoshard.runtime import internals, trees


class Op(Enum):
    LOCAL = auto()  # about this rank's memory: metadata, printing and torch.distributed's calls
    EXPORT = auto()  # to values that can't be marked
    POINTER = auto()
    SIZE = auto()
    CAST = auto()  # of a second tensor, takes only the dtype and device
    TEMPLATE = auto()  # of a second tensor, takes only the shape
    NEW = auto()
    GRADIENT = auto()  # getting `.grad`
    DIFFERENTIATE = auto()
    HOOK = auto()
    SET_DATA = auto()
    ELEMENTWISE = auto()
    FOREACH = auto()  # elementwise, on lists
    UNSCALE = auto()  # GradScaler's search for overflows
    RANDOM = auto()
    COMPARE = auto()
    REDUCTION = auto()  # in which the order of the elements doesn't matter
    PRODUCT = auto()
    TRANSPOSE = auto()
    RESHAPE = auto()
    INDEX = auto()
    JOIN = auto()
    OTHER = auto()


_NAMES = {
    Op.LOCAL: """__dir__ __dlpack__ __dlpack_device__ __format__ __hash__ __len__
        __reduce_ex__ __repr__ __setstate__ dense_dim detach_ dim dim_order
        element_size get_device has_names is_coalesced is_complex is_conj is_contiguous
        is_distributed is_floating_point is_inference is_neg is_pinned is_same_size is_set_to
        is_shared is_signed ndimension record_stream
        register_post_accumulate_grad_hook requires_grad_ result_type retain_grad set_
        share_memory_ sparse_dim sparse_mask storage storage_offset storage_type stride
        untyped_storage""",
    Op.EXPORT: "__array__ numpy tolist",
    Op.POINTER: "const_data_ptr data_ptr",
    Op.SIZE: "nelement numel size",
    Op.CAST: "to type_as",
    Op.TEMPLATE: "expand_as reshape_as view_as",
    Op.NEW: "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
    Op.GRADIENT: "grad.get",
    Op.DIFFERENTIATE: "backward grad",
    Op.HOOK: "register_hook",
    Op.SET_DATA: "data.set",
    Op.ELEMENTWISE: """__and__ __eq__ __floordiv__ __ge__ __gt__ __iadd__ __iand__ __idiv__ __imul__
        __invert__ __ior__ __ipow__ __isub__ __itruediv__ __le__ __lt__ __mod__ __ne__ __or__
        __rdiv__ __rpow__ __rsub__ __rtruediv__ __xor__ absolute bfloat16 bool byte char clip clone
        conj constant contiguous copy cpu cuda data.get detach divide double empty_like fill float
        floor_divide full_like half imag.get int isclose isfinite long masked_fill multiply
        negative ones_like pin_memory real.get resolve_conj resolve_neg short square subtract type
        xpu zero zeros_like""",
    Op.OTHER: "frexp where",  # `frexp` has two results, and `where(x)` finds indices
    Op.RANDOM: """bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ rand_like
        randint_like randn_like random_ uniform_""",
    Op.COMPARE: "allclose equal",
    Op.REDUCTION: """all amax amin aminmax any count_nonzero dot linalg_norm linalg_vector_norm
        logsumexp max mean median min nanmean nansum norm prod std std_mean sum var var_mean""",
    Op.PRODUCT: "__matmul__ __rmatmul__ linear matmul mm",
    Op.TRANSPOSE: "T.get mT.get t",
    Op.RESHAPE: "flatten ravel reshape squeeze unflatten unsqueeze view view_as_real",
    Op.INDEX: "__getitem__ chunk narrow select split split_with_sizes unbind",
    Op.JOIN: "cat concat concatenate stack",
}
_OPS = {name: op for op, names in _NAMES.items() for name in names.split()}
_OPS |= dict.fromkeys(internals.METADATA_CALLS, Op.LOCAL)
_OPS |= {internals.UNSCALE_CALL: Op.UNSCALE, internals.NORMS_CALL: Op.REDUCTION}
_PROPERTIES = {"__get__": "get", "__set__": "set", "__delete__": "delete"}
_IN_PLACE = re.compile(r"__setitem__|module_load|__i(?!n|ter)[a-z]+__|.*[^_]_")
_DISTRIBUTED = ("torch.distributed", internals.FUNCTIONAL_COLLECTIVES)
# Modules whose frames lie between a caller and the dispatch of its call.
_DISPATCHING = (
    "isoshard.",
    "torch._",
    "torch.functional",
    "torch.nn.functional",
    "torch.overrides",
    "torch.utils._",
)


@functools.lru_cache(maxsize=4096)
def name_of(func: Callable[..., Any]) -> str:
    name = internals.call_name(func)
    if name in _PROPERTIES:
        return f"{getattr(func.__self__, '__name__', '')}.{_PROPERTIES[name]}"  # type: ignore[attr-defined]
    return name


@functools.lru_cache(maxsize=4096)
def op_of(func: Callable[..., Any]) -> Op:
    name = name_of(func)
    if name in _OPS:
        return _OPS[name]
    if "." in name or (getattr(func, "__module__", None) or "").startswith(_DISTRIBUTED):
        return Op.LOCAL
    if name.startswith(internals.FUSED_STEP_PREFIXES):
        return Op.FOREACH
    single = name.removeprefix(internals.FOREACH_PREFIX)
    base = single.removesuffix("_")
    if _OPS.get(base) is Op.ELEMENTWISE or (base not in _OPS and _is_pointwise(base)):
        return Op.ELEMENTWISE if single == name else Op.FOREACH
    return Op.OTHER


def written(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call writes to."""
    if kwargs.get("inplace") or _IN_PLACE.fullmatch(name_of(func)):
        return list(trees.tensors(args[0] if args else kwargs.get("tensor")))
    return list(trees.tensors(kwargs.get("out")))


def caller() -> str:
    """The module whose code made the call being dispatched.

    Some of torch's tools assume whole tensors, and have no hook to tell them otherwise.
    """
    return calling_frame().f_globals.get("__name__", "")


def calling_frame(skipped: tuple[str, ...] = _DISPATCHING) -> FrameType:
    frame = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(skipped) and frame.f_back:
        frame = frame.f_back
    return frame


def is_users_call() -> bool:
    """Whether the call being dispatched comes from neither torch's code nor ours."""
    frame, caller = sys._getframe(), calling_frame()
    while frame.f_back is not caller and frame.f_back:
        frame = frame.f_back
    ours = frame.f_globals["__name__"].startswith("isoshard.")
    entered_here = not ours or frame.f_code.co_name == "__torch_function__"
    module = caller.f_globals.get("__name__", "")
    if module == "torch.nn.utils.clip_grad":  # `get_total_norm` is there for its result
        return all(f.f_code.co_name != "clip_grad_norm_" for f, _ in traceback.walk_stack(caller))
    return entered_here and not module.startswith("torch.")


def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)
