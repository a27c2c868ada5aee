"""`fully_shard` and `replicate` with torch's signatures: each call makes an engine of one unit."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from isoshard.runtime import internals
from isoshard.runtime.marks import CLAIM
from isoshard.sharding import api, torch_state
from isoshard.sharding.core.bucket import Hold
from isoshard.sharding.core.param import ParamSpec
from isoshard.sharding.core.schedule import Direction
from isoshard.sharding.core.settings import Controls, Precision, Settings
from isoshard.sharding.module import methods
from isoshard.sharding.module.engine import Engine, engines_of
from isoshard.transport import Handle

# These tune torch's buffers and streams, or repair what an exception left. Here every backward
# pass finishes its own transfers, and unused parameters need no switch.
_WITHOUT_EFFECT = (
    "reset_iter_state",
    "set_allocate_memory_from_process_group_for_comm",
    "set_force_sum_reduction_for_comms",
    "set_is_last_backward",
    "set_keep_unsharded_storage",
    "set_manual_backward_finalization",
    "set_reduce_scatter_max_input_buffers",
    "set_separate_reduce_scatter_group",
    "set_symm_mem_for_comm",
    "set_unshard_in_current_stream",
)


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: fsdp.MixedPrecisionPolicy | None = None,
    offload_policy: fsdp.OffloadPolicy | None = None,
    ignored_params: set[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
    transport: str = "auto",
) -> Any:
    """Shard a module, or a list of modules, as one unit. Apply it to children first."""
    if not isinstance(reshard_after_forward, int | None):
        raise ValueError(
            f"reshard_after_forward takes a bool, an int or None; got {reshard_after_forward!r}."
        )
    settings = _settings(3, offload_policy, dp_mesh_dims, transport)
    # torch can reshard to fewer ranks, which saves traffic only. Here that reshards fully.
    reshards = None if reshard_after_forward is None else bool(reshard_after_forward)
    _apply(module, mesh, settings, mp_policy, ignored_params, shard_placement_fn, reshards)
    return module


def replicate(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    mp_policy: fsdp.MixedPrecisionPolicy | None = None,
    offload_policy: fsdp.OffloadPolicy | None = None,
    ignored_params: set[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
    transport: str = "auto",
) -> Any:
    """Replicate a module, or a list of modules, as one unit. Apply it to children first."""
    settings = _settings(0, offload_policy, dp_mesh_dims, transport)
    _apply(module, mesh, settings, mp_policy, ignored_params)
    return module


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Treat a method like `forward`: gather its unit first, and cast its inputs and outputs."""
    if CLAIM not in vars(module):
        return
    if not callable(getattr(module, method_name, None)):
        raise ValueError(f"{type(module).__name__} has no method named {method_name!r}.")
    methods.run_as_unit(module, method_name)


def precision_of(policy: fsdp.MixedPrecisionPolicy) -> Precision:
    return Precision(
        compute=policy.param_dtype,
        reduce=policy.reduce_dtype,
        output=policy.output_dtype,
        cast_inputs=policy.cast_forward_inputs,
    )


class UnshardHandle:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def wait(self) -> None:
        for bucket in self._engine.buckets:
            bucket.wait()
            if bucket.is_held(Hold.RETAINED):
                bucket.hold(Hold.EXPOSED)


class ShardedModule(fsdp.FSDPModule):
    """The methods that these calls add. torch's class is a base only for `isinstance`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Slicing an nn.Sequential makes a new one of its class, which is not a unit.
        return cls.__bases__[1](*args, **kwargs) if args or kwargs else object.__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        # torch's wrapper could not close our pass if the method raised, so ours takes its place.
        if internals.is_fsdp_forward_method(value):
            register_fsdp_forward_method(cast(nn.Module, self), name)
        else:
            super().__setattr__(name, value)

    def unshard(self, async_op: bool = False) -> Any:
        """Put unsharded parameters in this unit's modules, until `reshard` or the next pass."""
        engine = _engine(self)
        with engine.session.running(engine, ("unshard", engine.config.number), "unshard"):
            for bucket in engine.buckets:
                engine.session.unshard(bucket, async_op=True)
                bucket.hold(Hold.RETAINED)
        handle = UnshardHandle(engine)
        return handle if async_op else handle.wait()

    def reshard(self) -> None:
        engine = _engine(self)
        for bucket in engine.buckets:
            bucket.release_kept()
        engine.session.reshard_idle()

    def finalize_backward(self, *, async_op: bool = False) -> Any:
        """Reduce the gradients that were held back, and reshard. The handle is already done."""
        _state(cast(nn.Module, self)).end_step()
        return Handle() if async_op else None

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        _set(self, recurse, sync=requires_gradient_sync, all_reduce=requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        _set(self, recurse, all_reduce=requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(
                f"reshard_after_forward must be a bool; got {reshard_after_forward!r}."
            )
        _set(self, recurse, reshard_after_forward=reshard_after_forward)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        _set(self, recurse, reshard_after_backward=reshard_after_backward)
        if not reshard_after_backward and _engine(self).config.controls.awaits_backward:
            torch_state.unshard_for_backward(cast(nn.Module, self))

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        _set(self, False, unshard_in_backward=unshard_in_backward)

    def set_gradient_divide_factor(self, factor: float) -> None:
        if not factor > 0:
            raise ValueError(f"The gradient divide factor must be positive; got {factor!r}.")
        _set(self, False, divide_factor=factor)

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_modules_to_forward_prefetch(self, modules: Sequence[Any]) -> None:
        _prefetch(self, Direction.FORWARD, modules)

    def set_modules_to_backward_prefetch(self, modules: Sequence[Any]) -> None:
        _prefetch(self, Direction.BACKWARD, modules)

    def set_post_optim_event(self, event: torch.Event) -> None:
        """Make the next pass wait for `event` before it reads any weight."""
        _engine(self).before_forward.append(event.wait)


def _settings(stage: int, offload_policy: Any, dp_mesh_dims: Any, transport: str) -> Settings:
    if dp_mesh_dims is not None:
        raise ValueError(
            "isoshard does not take dp_mesh_dims. Pass a mesh from isoshard.mesh(...)."
        )
    offload = isinstance(offload_policy, fsdp.CPUOffloadPolicy)
    return Settings(stage=stage, offload=offload, transport=transport)


def _apply(
    module: Any,
    mesh: DeviceMesh | None,
    settings: Settings,
    policy: fsdp.MixedPrecisionPolicy | None,
    ignored: set[nn.Parameter] | None,
    placement_of: Callable[[nn.Parameter], Any] | None = None,
    reshard_after_forward: bool | None = None,
) -> None:
    given = [module] if isinstance(module, nn.Module) else list(module)
    if not given or not all(isinstance(each, nn.Module) for each in given):
        raise TypeError(f"Expected a module or a non-empty list of modules; got {module!r}.")
    if any(isinstance(each, nn.ModuleList | nn.ModuleDict) for each in given):
        raise ValueError("A ModuleList or ModuleDict has no forward. Pass the modules inside it.")
    inner = {each for outer in given for each in outer.modules() if each is not outer}
    roots = [each for each in dict.fromkeys(given) if each not in inner]
    precision = precision_of(policy or fsdp.MixedPrecisionPolicy())
    # Scripts pass one set for the whole model to every call.
    ignore = [p for root in roots for p in root.parameters() if p in (ignored or set())]
    prepared = api.prepare(roots, [], precision, ignore, mesh, settings)
    if placement_of is not None:
        _check_placements(prepared.partition.originals, placement_of)
    for root in roots:
        cls: type = type(root)
        root.__class__ = _with_methods(cls)
    api.start(prepared, Controls(exposes=True, reshard_after_forward=reshard_after_forward))
    for root in roots:
        table, key = internals.fsdp_states(root)
        table[key] = torch_state.RootState(root)
        # Under FSDP, transformers lets ranks generate different lengths. One pass does that here.
        if hasattr(root, "generation_config") and hasattr(root, "generate"):
            register_fsdp_forward_method(root, "generate")


def _check_placements(originals: Mapping[ParamSpec, Any], placement_of: Callable[..., Any]) -> None:
    for spec, original in originals.items():
        if (placement := placement_of(original)) not in (None, Shard(0)):
            raise ValueError(
                f"shard_placement_fn asks for {placement} for `{spec.name}`, and isoshard cuts "
                "along dim 0 only, at any size. Remove shard_placement_fn."
            )


@functools.cache
def _with_methods(cls: type) -> type:
    # Under the same name, since libraries look classes up by it.
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    theirs = [name for name, _ in inspect.getmembers(fsdp.FSDPModule) if not name.startswith("_")]
    others = {
        name: _accept if name in _WITHOUT_EFFECT else functools.partialmethod(_refuse, name)
        for name in theirs
        if name not in vars(ShardedModule)
    }
    private = {
        internals.CONVERT_METHOD: getattr(cls, internals.CONVERT_METHOD),
        internals.FSDP_STATE_METHOD: _state,
    }
    return type(cls.__name__, (ShardedModule, cls), names | others | private)


def _state(module: nn.Module) -> torch_state.RootState:
    table, key = internals.fsdp_states(module)
    return table[key]


def _accept(module: Any, *args: Any, **kwargs: Any) -> None:
    """See `_WITHOUT_EFFECT`."""


def _refuse(module: Any, name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"isoshard has no `{name}`, and ignoring it could change the result. Remove the call; "
        "docs/migration.md lists what replaces it."
    )


def _engine(module: Any) -> Engine:
    if CLAIM not in vars(module):
        raise TypeError(f"Expected a module given to fully_shard; got a {type(module).__name__}.")
    return vars(module)[CLAIM].engine


def _set(module: Any, recurse: bool, **values: Any) -> None:
    for engine in engines_of(module) if recurse else [_engine(module)]:
        vars(engine.config.controls).update(values)


def _prefetch(module: Any, direction: Direction, modules: Sequence[Any]) -> None:
    engines = [weakref.ref(_engine(each)) for each in modules]
    _engine(module).config.controls.prefetch[direction] = engines
