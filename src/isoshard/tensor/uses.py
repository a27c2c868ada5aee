"""The kinds of torch call, by what they need of a tensor's elements."""

import functools
import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from isoshard.runtime import internals

Func = Callable[..., Any]

# What a route gives when it can't serve a call. A call's own result may be `NotImplemented`.
UNFIT: Any = object()


class Use(Enum):
    METADATA = auto()
    HISTORY = auto()  # the tensor's place in autograd's graph
    GRADIENT = auto()  # getting or setting `.grad`
    FREEZE = auto()
    HOOK = auto()
    DIFFERENTIATE = auto()
    DETACH = auto()
    SET_DATA = auto()
    CAST = auto()  # of a second tensor, takes only the dtype and device
    LIKE = auto()  # makes a constant of the same shape
    NEW = auto()  # makes a tensor of the same dtype and device
    DRAW = auto()  # random, and reads no element
    ELEMENTWISE = auto()
    FOREACH = auto()  # elementwise, on lists
    FUSED = auto()  # a fused optimizer's step
    UNSCALE = auto()  # GradScaler's search for overflows
    NORMS = auto()  # of a list
    REDUCTION = auto()
    PRODUCT = auto()  # of a weight and an activation
    TRANSPOSE = auto()
    RESHAPE = auto()
    JOIN = auto()
    COLLECTIVE = auto()
    OTHER = auto()


class Operation(NamedTuple):
    name: str
    use: Use
    in_place: bool  # by its name, it writes to its first argument


_NAMES = {
    Use.METADATA: """__dir__ __hash__ __len__ __setstate__ const_data_ptr data_ptr
        dim dim_order element_size get_device is_complex is_conj is_contiguous is_distributed
        is_floating_point is_inference is_neg is_pinned is_same_size is_shared
        is_signed ndimension nelement numel result_type share_memory_ size
        storage_offset stride untyped_storage""",
    Use.HISTORY: "detach_ grad_fn.__get__ is_leaf.__get__ retain_grad retains_grad.__get__",
    Use.GRADIENT: "grad.__get__ grad.__set__ grad.__delete__",
    Use.FREEZE: "requires_grad_ requires_grad.__set__",
    Use.HOOK: "register_hook register_post_accumulate_grad_hook",
    Use.DIFFERENTIATE: "backward grad",
    Use.DETACH: "data.__get__ detach",
    Use.SET_DATA: "data.__set__",
    Use.CAST: "to type_as",
    Use.LIKE: "empty_like full_like ones_like zeros_like",
    Use.NEW: "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
    Use.DRAW: """bernoulli_ cauchy_ exponential_ geometric_ kaiming_uniform_ log_normal_ normal_
        rand_like randint_like randn_like random_ uniform_""",
    # With those that torch tags as pointwise, and the in-place forms of both.
    Use.ELEMENTWISE: """__and__ __eq__ __floordiv__ __ge__ __gt__ __iadd__ __iand__ __idiv__
        __imul__ __invert__ __ior__ __ipow__ __isub__ __le__ __lt__ __mod__ __ne__ __or__ __rdiv__
        __rpow__ __rsub__ absolute bfloat16 bool byte char constant contiguous copy cpu cuda
        dense_dim divide double fill float floor_divide half int isclose long multiply negative
        pin_memory record_stream short sparse_dim subtract type xpu zero""",
    Use.REDUCTION: """all amax amin aminmax any count_nonzero linalg_norm linalg_vector_norm
        logsumexp max mean median min nanmean nansum norm prod std std_mean sum var var_mean""",
    Use.PRODUCT: """__matmul__ __rmatmul__ addmm addmv baddbmm bmm conv1d conv2d conv3d einsum
        embedding inner linear matmul mm mv""",
    Use.TRANSPOSE: "T.__get__ mT.__get__ t",
    Use.RESHAPE: """__getitem__ flatten ravel reshape reshape_as squeeze unflatten unsqueeze view
        view_as view_as_complex view_as_real""",
    Use.JOIN: "stack",
    # torch tags the first two as pointwise. The others are properties that have values.
    Use.OTHER: "equal rrelu H.__get__ imag.__get__ mH.__get__ real.__get__",
}
_USES = {name: use for use, names in _NAMES.items() for name in names.split()}
_USES |= dict.fromkeys(internals.METADATA_CALLS, Use.METADATA)
_USES |= {internals.UNSCALE_CALL: Use.UNSCALE, internals.NORMS_CALL: Use.NORMS}
_IN_PLACE = re.compile(r"__setitem__|data\.__set__|__i(?!n|ter)[a-z]+__|.*[^_]_")


@functools.lru_cache(maxsize=4096)
def operation_of(func: Func) -> Operation:
    name = internals.call_name(func)
    if name in ("__get__", "__set__", "__delete__"):
        name = f"{getattr(func.__self__, '__name__', '')}.{name}"  # type: ignore[attr-defined]
    module = getattr(func, "__module__", None) or ""
    collective = module.startswith("torch.distributed") or "c10d" in module
    use = Use.COLLECTIVE if collective else _USES.get(name) or _infer(name)
    return Operation(name, use, bool(_IN_PLACE.fullmatch(name)))


def _infer(name: str) -> Use:
    if "." in name:
        return Use.METADATA
    if name.startswith(internals.FUSED_STEP_PREFIXES):
        return Use.FUSED
    single = name.removeprefix(internals.FOREACH_PREFIX)
    base = single if single.endswith("__") else single.removesuffix("_")
    if _USES.get(base) is Use.ELEMENTWISE or (base not in _USES and _is_pointwise(base)):
        return Use.ELEMENTWISE if single == name else Use.FOREACH
    return Use.OTHER


def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)
