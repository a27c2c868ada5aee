"""What happens when one of a model's methods is called.

Every module's `forward` runs its unit, so a child can be called alone. Other methods start nothing
until they touch a weight, since many never do and are called on one rank only.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.runtime import internals, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import EndOfStage
from isoshard.runtime.marks import CLAIM
from isoshard.sharding.core.bucket import Hold
from isoshard.sharding.core.session import Phase
from isoshard.sharding.module import saved
from isoshard.sharding.module.engine import Claim, Engine
from isoshard.sharding.module.managed import ManagedParam, managed_param

_FUNC_ADVICE = (
    "At stage 3, isoshard frees weights with saved-tensor hooks. To use torch.func inside a "
    "forward pass, run it inside `with isoshard.gathered(model):`, or shard with stage=2."
)


# Not recursive: a compiler that gets here goes on to compile the module's own code.
@torch.compiler.disable(recursive=False)
def run_unit(
    module: nn.Module, claim: Claim, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    frame = _Frame(claim)
    args, kwargs = frame.enter(module, args, kwargs)
    try:
        output = call(*args, **kwargs)
    except EndOfStage as end:
        frame.leave(end.output)
        raise
    except BaseException as error:
        frame.fail(error)
        raise
    return frame.leave(output)


class _Frame:
    """One call of a unit, or of a module inside a unit that isn't running."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._saving: saved.Saving | None = None

    @never_compiled
    def enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Swap the unit's parameters for unsharded ones, and gather their values."""
        with self._claim.engine.session.lock:
            self._hold(module)
            try:
                self._unshard()
                return self._prepare((args, kwargs))
            except BaseException as error:
                self.fail(error)
                raise

    @never_compiled
    def leave(self, output: Any) -> Any:
        engine, unit = self._claim.engine, self._claim.unit
        session = engine.session
        with session.lock:
            if self._saving is not None:
                unit.has_had_hooks = True
                self._saving.finish(output)
            if forward := session.phase is Phase.FORWARD:
                self._keep()
            self._release()
            if self._claim.starts_unit and unit.precision.output is not None:
                output = _cast(output, unit.precision.output)
            if forward and session.depth == 1:
                _watch(output, engine)
            session.end(failed=False)
        return output

    @never_compiled
    def fail(self, error: BaseException) -> None:
        if self._saving is not None and "saved tensor hooks" in str(error):
            error.add_note(_FUNC_ADVICE)
        with self._claim.engine.session.lock:
            self._release()
            self._claim.engine.session.end(failed=True)

    def _hold(self, module: nn.Module) -> None:
        engine, unit = self._claim.engine, self._claim.unit
        engine.session.begin(engine, self._claim.entry(local=self._is_gathered(module)))
        self._buckets = unit.buckets
        unit.threads.append(threading.get_ident())
        for bucket in self._buckets:
            bucket.hold(Hold.RUNNING)
        for state in unit.states:
            state.swap_in()

    def _unshard(self) -> None:
        session, config = self._claim.engine.session, self._claim.engine.config
        for bucket in self._buckets:
            session.unshard(bucket)
        if config.settings.exact and session.differentiating:
            session.executor.record_use(self._buckets)
        if config.stage.frees_weights and torch.is_grad_enabled():
            self._watch_saves()

    def _watch_saves(self) -> None:
        # Resident weights need no hooks. `torch.func` rejects hooks, so we install them once on
        # shared memory too: such a program then fails on a laptop as it would on a cluster.
        claim, unit = self._claim, self._claim.unit
        freed = [bucket for bucket in self._buckets if not bucket.is_held(Hold.GATHERED)]
        if freed and not (unit.has_had_hooks and all(bucket.is_resident for bucket in freed)):
            # See Note [Recorded slots]. The mesh that `shard` has may leave out the tensor axis.
            is_sliced = any(state.sliced for state in unit.states)
            has_peers = is_sliced or claim.engine.config.topology.shares_batch
            recording = unit.recording if claim.starts_unit and not has_peers else None
            self._saving = saved.Saving(claim.engine.session, unit.states, recording)

    def _prepare(self, inputs: Any) -> Any:
        device, precision = self._claim.engine.config.device, self._claim.unit.precision
        if device.type != "cpu" and self._is_outermost():
            inputs = trees.map_tensors(lambda tensor: _upload(tensor, device), inputs)
        if precision.cast_inputs and precision.compute is not None:
            inputs = _cast(inputs, precision.compute)
        return inputs

    def _keep(self) -> None:
        """Hold the weights that are not resharded after forward.

        By default those are the outermost unit's, which are the first that backward needs.
        """
        engine, outermost = self._claim.engine, self._is_outermost()
        controls = engine.config.controls
        reshards = controls.reshard_after_forward
        if engine.config.stage.frees_weights and (not outermost if reshards is None else reshards):
            if controls.exposes:
                for bucket in self._buckets:
                    bucket.release_kept()
            return
        for bucket in self._buckets:
            if engine.session.differentiating:
                bucket.keep_for_backward(outermost=outermost)
            if controls.exposes:
                bucket.hold(Hold.EXPOSED)
                if controls.reshard_after_backward:
                    bucket.release(Hold.RETAINED)

    def _release(self) -> None:
        if self._saving is not None:
            self._saving.close()
        self._claim.unit.threads.remove(threading.get_ident())
        for bucket in self._buckets:
            bucket.release(Hold.RUNNING)
        for state in self._claim.unit.states:
            state.swap_out()

    def _is_gathered(self, module: nn.Module) -> bool:
        """Whether `gathered` holds the unit's weights and, in the outermost call, all below."""
        if not all(bucket.is_held(Hold.GATHERED) for bucket in self._claim.unit.buckets):
            return False
        params = () if self._claim.engine.session.depth else map(managed_param, module.parameters())
        return all(managed.is_held(Hold.GATHERED) for managed in params if managed)

    def _is_outermost(self) -> bool:
        engine = self._claim.engine
        return engine.is_outermost and self._claim.unit is engine.root


@torch.compiler.disable(recursive=False)
def run_method(
    claim: Claim, name: str, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Call a method other than `forward`. Its first use of a weight opens a pass.

    That lasts until the method returns or writes to a weight.
    """
    engine, opened = claim.engine, False
    session, suppliers = engine.session, engine.suppliers
    if suppliers.method is not None or (session.depth and session.joins(claim.entry())):
        return call(*args, **kwargs)

    def supply(managed: ManagedParam) -> Tensor:
        nonlocal opened
        with session.lock:
            session.begin(engine, claim.entry()._replace(key=(claim.key, name)))
        opened = True
        return managed.unshard()

    def end_pass() -> None:
        nonlocal opened
        if opened and session.depth == 1 and internals.graph_task() == -1:
            opened = False
            session.end(failed=False)

    suppliers.method, suppliers.end_pass, failed = supply, end_pass, True
    try:
        output = call(*args, **kwargs)
        if opened:
            _watch(output, engine)
        failed = False
        return output
    except EndOfStage:
        failed = False
        raise
    finally:
        suppliers.method = suppliers.end_pass = None
        if opened:
            session.end(failed=failed)


def end_method_pass(model: nn.Module) -> None:
    """End the pass that a running method has opened, so that it can call backward or step."""
    claim: Claim | None = vars(model).get(CLAIM)
    if claim is not None and claim.engine.suppliers.end_pass:
        claim.engine.suppliers.end_pass()


def _watch(output: object, engine: Engine) -> None:
    """Open the backward pass as soon as it reaches `output`, so that it can prefetch."""
    session, controls = engine.session, engine.config.controls
    origin, trace = session.scaling.origin, session.trace.mark()

    def reach(_: Tensor) -> None:
        controls.awaits_backward = False
        session.reach_output(origin, trace)

    for tensor in trees.tensors(output):
        if tensor.grad_fn is not None:
            controls.awaits_backward = True
            tensor.register_hook(reach)


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Pageable memory is read before this returns. Pinned memory would be read after an edit."""
    queued = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_pinned()
    return tensor.to(device, non_blocking=queued)


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return trees.map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, tree)
