"""Private or version-dependent torch names, each with its reason."""

import ctypes
import functools
import inspect
import operator
import os
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils import _python_dispatch
from torch.utils.data import dataloader

F = TypeVar("F", bound=Callable[..., Any])

# Threads


def raise_in_main_thread(error: Exception) -> None:
    """Raise `error` there once it runs Python again. Only the C API can, and it takes a class."""
    base, namespace = type(error), {"__module__": type(error).__module__}
    kind: Any = type(base.__name__, (base,), namespace)
    kind.__init__ = lambda self, *_: base.__init__(self, *error.args)
    thread = ctypes.c_ulong(threading.main_thread().ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(kind))


def before_exit(method: Callable[[], None]) -> None:
    """Call `method` when the main thread ends, if its object and process are still the same.

    `atexit` is too late to start threads, and multiprocessing's forked children skip it.
    """
    reference, pid = weakref.WeakMethod(method), os.getpid()

    def call() -> None:
        if (alive := reference()) and os.getpid() == pid:
            alive()

    with suppress(RuntimeError):  # it has ended already
        cast(Any, threading)._register_atexit(call)


# Tensors

version: Callable[[Tensor], int] = operator.attrgetter("_version")
view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
set_data: Callable[[Tensor, Tensor], None] = Tensor.data.__set__  # type: ignore[attr-defined]
tensor_users: Callable[[Tensor], int] = operator.methodcaller("_use_count")
# Fake tensors have no data pointer, but do have this.
storage_address: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
# Runs torch calls as if no tensor subclass overrode them.
without_overrides = torch._C.DisableTorchFunctionSubclass
# One call for a list of tensors. torch documents them under these names, and has no others.
multiply_each_ = torch._foreach_mul_
copy_each_ = torch._foreach_copy_
norm_of_each = torch._foreach_norm
# torch 2.11's compiler knows this as a matrix product, and the public `F.scaled_mm` not yet.
scaled_mm = torch._scaled_mm
# Pads tensors, cuts each into chunks, and joins the nth chunks in row n: one kernel for all.
join_chunks = torch._chunk_cat
# Names that `__torch_function__` is called with. Optimizers, clipping and GradScaler use them.
FOREACH_PREFIX = "_foreach_"
FUSED_STEP_PREFIXES = ("_fused_adagrad", "_fused_adam", "_fused_sgd")
NORMS_CALL = "_foreach_norm"
UNSCALE_CALL = "_amp_foreach_non_finite_check_and_unscale_"
METADATA_CALLS = ("_has_compatible_shallow_copy_type", "_is_view", "_is_zerotensor", "_use_count")
# Turns overrides back on, inside `without_overrides`.
with_overrides = torch._C._EnableTorchFunction
# The `__torch_function__` of a subclass that only has `__torch_dispatch__`.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def call_name(func: Callable[..., Any]) -> str:
    """The name without an operator's overload. `torch.foreach.add` is `_foreach_add`."""
    name = getattr(func, "__name__", "").partition(".")[0]
    return FOREACH_PREFIX + name if getattr(func, "__module__", "") == "torch.foreach" else name


def never_compiled_alone(function: F) -> F:
    """Dynamo may inline the function, but compiles neither its frame nor those that it starts.

    A compiled `__torch_function__` has no guard on which property it reads, so `.device` would
    run the code that was compiled for `.dtype`.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# Not None inside a compiled function, even in a frame that dynamo has left to run eagerly.
compiler_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


@torch.compiler.disable(recursive=False)
def as_compiled_here(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled if this call would be, even when code that never is calls it."""
    frames: Any = torch._C._dynamo.eval_frame
    if not (compiler := frames.get_eval_frame_callback()):
        return function

    def run(*args: Any, **kwargs: Any) -> Any:
        outer = frames.set_eval_frame(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(outer)

    return run


def wants_one_graph() -> bool:
    """While dynamo traces: whether a graph break would be an error."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


def break_graph(func: Any, *, required: bool = True) -> None:
    """If the compiler is trying `func` on fake tensors, make it leave the call out of its graph.

    Under `fullgraph` that is an error, so a break that is not `required` is left out there.
    """
    from torch._dynamo.utils import get_current_node
    from torch._subclasses.fake_tensor import DataDependentOutputException

    if get_current_node() is None:
        return
    if required or not wants_one_graph():
        raise DataDependentOutputException(func)


def valueless(cls: Any, like: Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass, with a shape, a dtype and a device, and no memory."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
    )


def shaped(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """`valueless`, with the strides of a new tensor."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory. `view` alone refuses a lone element with a stride above 1."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def output_shapes(node: Any) -> list[Any]:
    """Of the forward operator that an autograd node stands for. A nested tensor's is left out."""
    return [each.shape for each in node._input_metadata if not each.is_nested_tensor]


def counter_of(tensor: Tensor) -> Tensor:
    """An empty tensor that shares the version counter of `tensor`."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def before_set_data(notify: Callable[[Tensor, Tensor], None]) -> object:
    """Call `notify(x, y)` before `x.data = y`, if either has `__torch_dispatch__`.

    `y` gets no say through `__torch_function__`, but torch asks this operator. Ordinary tensors
    don't have the key. The hook lasts while the result lives.
    """
    library, op = torch.library.Library("aten", "IMPL"), "_has_compatible_shallow_copy_type"

    def kernel(target: Tensor, value: Tensor) -> bool:
        notify(target, value)
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        return getattr(torch.ops.aten, op).default._op_dk(composite, target, value)

    library.impl(op, kernel, "PythonTLSSnapshot")
    return library


def faking() -> bool:
    """Whether FakeTensorMode is on, in which new tensors have no memory."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def profiled(name: str) -> AbstractContextManager[Any]:
    """A range in a profiler's trace. One that nobody records would still cost two dispatches."""
    recording = torch.autograd._profiler_enabled()
    return torch.profiler.record_function(f"isoshard::{name}") if recording else nullcontext()


def unobserved() -> AbstractContextManager[Any]:
    """Keep our own tensor operations out of the modes that the model runs under."""
    if torch.is_inference_mode_enabled():  # a parameter can't take an inference tensor's memory
        return _outside_inference()
    # A selective checkpoint expects the same operations when it recomputes.
    if type(_python_dispatch._get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint":
        return real_tensors()
    return nullcontext()


@contextmanager
def _outside_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


# Suspends dispatch modes, for host-side bookkeeping that must have real values.
real_tensors = _python_dispatch._disable_current_modes


def without_latest_mode() -> AbstractContextManager[Any]:
    """Suspends the innermost dispatch mode, if there is one."""
    is_on = _python_dispatch._get_current_dispatch_mode() is not None
    return _python_dispatch._pop_mode_temporarily() if is_on else nullcontext()


DispatchMode = _python_dispatch.TorchDispatchMode


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator writes to. The schema of batch norm omits its running statistics."""
    return [
        args[index] if index < len(args) else kwargs.get(each.name)
        for index, each in enumerate(op._schema.arguments)
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]


def argument_names(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments]


def call_composite(op: Any, /, **arguments: Any) -> Any:
    """torch's own kernel of a composite operator, from a kernel that has taken its place."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, **arguments)


# How `Module.to` reads its arguments.
parse_to = torch._C._nn._parse_to
# What iterating over any DataLoader makes.
LoaderIterator = dataloader._BaseDataLoaderIter


def storage_identity(tensor: Tensor) -> int:
    """Unlike an address, it tells empty and meta tensors apart."""
    return tensor.untyped_storage()._cdata


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors use this memory, plus one for `storage` itself."""
    return torch._C._storage_Use_Count(storage._cdata)


def tensor_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return _until_removed(tensor._backward_hooks or {})


def _until_removed(table: dict[int, Callable[..., Any]]) -> list[Callable[..., Any]]:
    """Hooks for another tensor, which the handles of the originals still remove."""

    def call(key: int, tensor: Tensor) -> Any:
        return table[key](tensor) if key in table else None

    return [functools.partial(call, key) for key in table]


@contextmanager
def without_hooks(tensor: Tensor) -> Iterator[None]:
    """`autograd.grad` calls the hooks of the leaves whose gradients it returns."""
    with without_overrides():
        hooks = tensor._backward_hooks or {}
    kept = dict(hooks)
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(kept)


def drop_hooks(tensor: Tensor) -> None:
    (tensor._backward_hooks or {}).clear()


def accumulation_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return _until_removed(tensor._post_accumulate_grad_hooks or {})


# DTensor. `to_local` and `from_local` go through autograd and cost ten times as much.

local_tensor: Callable[[DTensor], Tensor] = operator.attrgetter("_local_tensor")
SPEC = "_spec"
dtensor_spec: Callable[[DTensor], Any] = operator.attrgetter(SPEC)


def specs_or_none(tensors: list[Tensor]) -> list[Any]:
    return [getattr(tensor, SPEC, None) for tensor in tensors]


def local_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """An ordinary tensor stands for itself."""
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def new_spec(
    mesh: Any, placements: Any, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype
) -> Any:
    return DTensorSpec(mesh, placements, TensorMeta(shape, strides, dtype))


def lone_mesh() -> DeviceMesh:
    """This rank by itself, with no process group."""
    with real_tensors():
        rank = torch.tensor([dist.get_rank()], device="cpu")
        mesh = DeviceMesh("cpu", rank, _init_backend=False)
    mesh._dim_group_names = []  # the compiler reads it
    return mesh


def wrap_local(local: Tensor, spec: Any, cls: Any = DTensor) -> Any:
    return cls.__new__(cls, local, spec, requires_grad=False)


def set_local(tensor: DTensor, local: Tensor, spec: Any) -> None:
    tensor._local_tensor, tensor._spec = local, spec


def allow_foreach(cls: type[Tensor]) -> None:
    """Stock optimizers choose their multi-tensor kernels by exact type, and so does clipping."""
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    for known in optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types:
        if cls not in known:
            known.append(cls)


# Autograd

# The function of `torch.autograd` through which every backward pass starts.
RUN_BACKWARD = "_engine_run_backward"
graph_task: Callable[[], int] = torch._C._current_graph_task_id
running_node: Callable[[], Any] = torch._C._current_autograd_node
# Autograd numbers its nodes in the order in which a thread makes them.
node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
_untraced_node_number = torch.compiler.disable(lambda: torch.autograd._get_sequence_nr())


def next_node_number() -> int:
    is_traced = torch.compiler.is_dynamo_compiling()
    return _untraced_node_number() if is_traced else torch.autograd._get_sequence_nr()


# A node has such an attribute for each tensor, or list of them, that it may save.
SAVED_PREFIX = "_raw_saved_"


def in_custom_function() -> bool:
    """Whether the `forward` of an autograd Function is running, which turns off forward AD."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends. It is dropped if the pass fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def constant_factor(node: Any) -> float | None:
    """If this autograd node multiplies its one gradient by a number on the host, that number."""
    kind = node.name()
    if kind not in ("MulBackward0", "DivBackward0") or node.next_functions[1][0] is not None:
        return None
    if node._raw_saved_other.unpack_hook:  # it may be good for one call only; numbers have none
        return None
    if (other := node._saved_other).ndim or not other.is_cpu:
        return None
    return float(other if kind == "MulBackward0" else 1 / other.double())


def will_run(node: Any) -> bool:
    """Whether the running backward pass executes this gradient accumulator."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # autograd.grad captures the gradient and accumulates nothing
        return False


def outer_saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The pack and unpack hooks in force. Hooks don't nest unless the inner ones call these."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def hide_from_checkpoints(pack: Any, outer: object = None) -> None:
    """Make selective checkpoints look past this pack hook, to the user's `outer` hooks.

    In torch 2.16 they refuse to run under hooks that they don't know.
    """
    vars(pack).update(_checkpoint_internal=True, _user_hooks=outer)


def saved_tensor_hooks_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None


# Modules. The public setters cost microseconds a parameter, and drop duplicates when listing.

parameter_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
forward_hooks = operator.attrgetter("_forward_pre_hooks", "_forward_hooks")
child_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
BUFFERS = "_buffers"
STATE_TABLES = {BUFFERS, "_forward_pre_hooks", "_forward_hooks"}  # what a forward pass may edit


def loading_code(module: nn.Module) -> list[Callable[..., Any]]:
    """What `load_state_dict` runs for this module: its pre-hooks, and the method that copies."""
    hooks = [getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values()]
    return [*hooks, module._load_from_state_dict]


def run_load_post_hooks(module: nn.Module) -> None:
    """Those of `load_state_dict`, with which modules renew what they derive from their weights."""
    for child in module.children():
        run_load_post_hooks(child)
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, nn.modules.module._IncompatibleKeys([], []))


def has_hooks(module: nn.Module) -> bool:
    return any((*forward_hooks(module), module._backward_pre_hooks, module._backward_hooks))


def call_plainly(module: nn.Module) -> None:
    """Give the module empty tables of forward hooks, and undo `module.compile()`."""
    vars(module).update(_forward_pre_hooks=OrderedDict(), _forward_hooks=OrderedDict())
    vars(module)[COMPILED_CALL] = None


def set_tables(module: Any, parameters: dict[str, Any], children: dict[str, Any]) -> None:
    """Give a shallow copy of a module tables of its own."""
    vars(module).update(_parameters=parameters, _modules=children, _compiled_call_impl=None)


# The attribute that makes a tensor subclass pass `isinstance(..., nn.Parameter)`.
IS_PARAMETER = "_is_param"
# The methods with which torch's attention modules and Hugging Face models fill their weights.
RESET_METHOD = "_reset_parameters"
HUGGING_FACE_INIT_METHOD = "_init_weights"
# How transformers, diffusers and peft keep or apply their rules for weights in files.
HUGGING_FACE_CONVERSIONS = "_weight_conversions"
DIFFUSERS_RENAME_METHOD = "_fix_state_dict_keys_on_load"
DIFFUSERS_FP32_MODULES = "_keep_in_fp32_modules"
HUGGING_FACE_DTYPE_METHOD = "_get_dtype_plan"
PEFT_MERGE_CHECK = "_check_merge_allowed"
# The method behind `.to`, `.double` and `.to_empty`.
CONVERT_METHOD = "_apply"
# What `module(...)` calls: the hooks and `forward`, and the same after `module.compile()`.
CALL_METHOD = "_call_impl"
COMPILED_CALL = "_compiled_call_impl"
# The attributes under which torch.compile and checkpoint_wrapper keep the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")
# The last part of the key under which a state dict has a module's `get_extra_state()`.
EXTRA_STATE_KEY = "_extra_state"


def with_tables(module: nn.Module, parameters: Any, buffers: Any) -> dict[str, Any]:
    """A copy of the module's attributes, with other tables of parameters and buffers."""
    return {**vars(module), "_parameters": parameters, "_buffers": buffers}


def hugging_face_collected() -> dict[str, Any]:
    """The lists in which transformers collects router logits and hidden states, if it does."""
    module = sys.modules.get("transformers.utils.output_capturing")
    active = getattr(module, "_active_collector", None)
    return (active and active.get()) or {}


def ddp_parameters() -> Sequence[Any]:
    """Those that the DistributedDataParallel whose forward pass is running will reduce."""
    return getattr(nn.parallel.DistributedDataParallel._active_ddp_module, "_module_parameters", ())


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else `module`."""
    return child_table(module).get("_orig_mod", module)


def compile_error() -> type[Exception]:
    """The base class of torch.compile's errors."""
    return torch._dynamo.exc.TorchDynamoException


def compiler_is_off() -> bool:
    """Whether compiled functions run eagerly. `set_stance` has no getter."""
    stance = torch._dynamo.eval_frame._stance.stance
    return stance == "force_eager" or torch._dynamo.config.disable


# Called as (group, weights, gradients, *state), it fills these lists for a stock optimizer's step.
COLLECT_METHOD = "_init_group"


def unfuse(optimizer: torch.optim.Optimizer) -> None:
    """Make a stock optimizer step as if it had been built with `fused=False`."""
    for group in optimizer.defaults, *optimizer.param_groups:
        if group.get("fused"):
            group["fused"] = False
            vars(optimizer).pop("_step_supports_amp_scaling", None)


# torch's FSDP, for the functions of torch that reach into an `FSDPModule`.

FSDP_STATE_METHOD = "_get_fsdp_state"


class FSDPStateShape:
    """The names that pipelining and `share_comm_ctx` use of a state with no parameter groups."""

    _state_ctx = types.SimpleNamespace(all_states=())
    _fsdp_param_groups = ()
    end_step: Callable[[], None]

    def __init__(self) -> None:
        self._comm_ctx = object()  # `defer_reduce_grad_wait` refuses stages that share one

    def _root_post_backward_final_callback(self) -> None:
        self.end_step()


def fsdp_states(module: nn.Module) -> tuple[dict[Any, Any], object]:
    """The table in which `fully_shard.state(module)` looks, and its key there."""
    from torch.distributed._composable.contract import STATE_KEY
    from torch.distributed.fsdp import fully_shard

    return vars(module).setdefault(STATE_KEY, {}), inspect.unwrap(fully_shard)


def is_fsdp_forward_method(value: object) -> bool:
    """Whether this is the wrapper that torch's `register_fsdp_forward_method` sets on a module."""
    from torch.distributed.fsdp import register_fsdp_forward_method as register

    if not isinstance(value, types.MethodType):
        return False
    return getattr(value.__func__, "__code__", value) in register.__code__.co_consts
