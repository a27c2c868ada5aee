"""What happens when one of a model's methods is called.

Every module's `forward` runs its unit, so a child can be called alone. Other methods start nothing
until they touch a weight, since many never do and are called on one rank only.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isoshard.runtime import trees
from isoshard.sharding import saved
from isoshard.sharding.engine import Engine
from isoshard.sharding.slot import Slot
from isoshard.sharding.units import Unit

_FUNC_ADVICE = (
    "At stage 3, isoshard frees weights with saved-tensor hooks. To use torch.func inside a "
    "forward pass, run it inside `with isoshard.gathered(model):`, or shard with stage=2."
)


# Not recursive: a compiler that gets here goes on to compile the module's own code.
@torch.compiler.disable(recursive=False)
def run_unit(
    frame: "Frame", call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    args, kwargs = frame.enter(args, kwargs)
    try:
        output = call(*args, **kwargs)
    except BaseException as error:
        frame.fail(error)
        raise
    return frame.leave(output)


class Frame:
    """One call of a unit, or of a module inside a unit that isn't running."""

    def __init__(self, engine: Engine, unit: Unit, key: object, whole_unit: bool) -> None:
        self._engine = engine
        self._unit = unit
        self._key = key
        self._whole_unit = whole_unit
        self._hooks: Any = None

    @torch.compiler.disable
    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        engine, unit, session = self._engine, self._unit, self._engine.session
        session.begin(engine, self._key)
        self._buckets = unit.buckets
        unit.active = True
        for bucket in self._buckets:
            bucket.holds += 1
        for slot in unit.slots:
            slot.hold()
        try:
            for bucket in self._buckets:
                session.demand(bucket)
            if engine.settings.exact and session.differentiating:
                session.crew.round.ran.update(bucket.number for bucket in self._buckets)
            if engine.stage.frees_weights and torch.is_grad_enabled():
                self._push_hooks()
            return self._prepare((args, kwargs))
        except BaseException as error:
            self.fail(error)
            raise

    @torch.compiler.disable
    def leave(self, output: Any) -> Any:
        engine, unit, session = self._engine, self._unit, self._engine.session
        unit.rehearsed |= self._hooks is not None
        if not session.in_backward:
            self._keep()
        self._release()
        if self._whole_unit and unit.precision.output is not None:
            output = _cast(output, unit.precision.output)
        if session.depth == 1 and not session.in_backward:
            session.watch(output, engine)
        session.end(failed=False)
        return output

    @torch.compiler.disable
    def fail(self, error: BaseException) -> None:
        if self._hooks is not None and "saved tensor hooks" in str(error):
            error.add_note(_FUNC_ADVICE)
        self._release()
        self._engine.session.end(failed=True)

    def _push_hooks(self) -> None:
        # Resident weights need no hooks. They get them once, so that what hooks forbid on a
        # cluster fails on a laptop too.
        loose = [bucket for bucket in self._buckets if not bucket.pins]
        if loose and not (self._unit.rehearsed and all(bucket.is_resident for bucket in loose)):
            self._hooks = saved.hooks_for(whole_unit=self._whole_unit)
        if self._hooks is not None:
            self._hooks.__enter__()

    def _prepare(self, inputs: Any) -> Any:
        device, precision = self._engine.topology.device, self._unit.precision
        if device.type != "cpu" and self._unit is self._engine.root and self._engine.is_outermost:
            inputs = trees.map_tensors(lambda tensor: tensor.to(device), inputs)
        if precision.cast_inputs and precision.compute is not None:
            inputs = _cast(inputs, precision.compute)
        return inputs

    def _keep(self) -> None:
        """The outermost unit's weights are the first that backward needs, so they stay."""
        engine = self._engine
        outermost = engine.is_outermost and self._unit is engine.root
        reshards = engine.controls.reshard_after_forward
        if engine.stage.frees_weights and (not outermost if reshards is None else reshards):
            for bucket in self._buckets if engine.shows_weights else ():
                bucket.hide()
            return
        for bucket in self._buckets:
            bucket.outermost = outermost
            bucket.kept |= engine.session.differentiating
            if engine.shows_weights:
                bucket.show(trusted=bucket.trusted and not engine.controls.reshard_after_backward)

    def _release(self) -> None:
        if self._hooks is not None:
            self._hooks.__exit__()
        self._unit.active = False
        for bucket in self._buckets:
            bucket.holds -= 1
        for slot in self._unit.slots:
            slot.release()


@torch.compiler.disable(recursive=False)
def run_method(
    engine: Engine, key: object, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Call a method other than `forward`. Its first use of a weight opens a pass, to its end."""
    session, opened = engine.session, False
    if session.depth or session.on_demand is not None:
        return call(*args, **kwargs)

    def on_demand(slot: Slot) -> Tensor:
        nonlocal opened
        session.begin(engine, key)
        opened = True
        return (slot.engine() or engine).demand(slot)

    session.on_demand, failed = on_demand, True
    try:
        output = call(*args, **kwargs)
        if opened:
            session.watch(output, engine)
        failed = False
        return output
    finally:
        session.on_demand = None
        if opened:
            session.end(failed=failed)


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return trees.map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, tree)
