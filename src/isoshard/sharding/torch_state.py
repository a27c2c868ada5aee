"""What torch's own functions find behind a module from our `fully_shard`.

They take any `FSDPModule` to have an `FSDPState`. The one here serves the pipelining schedules and
`share_comm_ctx`, and refuses the rest by name.
"""

import contextlib
import copy
import weakref
from typing import Any, NoReturn

from torch import nn

from isoshard.runtime import internals
from isoshard.sharding.core.bucket import Hold
from isoshard.sharding.meeting import together
from isoshard.sharding.module.engine import engines_of
from isoshard.sharding.module.forms import pop_gradient


class RootState(internals.FSDPStateShape):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module: Any = weakref.ref(module)

    @property
    def _fsdp_param_group(self) -> "RootState":
        """torch 2.11's `share_comm_ctx` only writes to it. With None, trackers would miscount."""
        return self

    def end_step(self) -> None:
        """Reduce the gradients of a step's micro-batches, and reshard."""
        module = self._module()
        engines = engines_of(module)
        for bucket in (bucket for engine in engines for bucket in engine.buckets):
            for state in bucket.states:
                # See `unshard_for_backward`.
                if (gradient := pop_gradient(state.unsharded)) is not None:
                    bucket.gradients.add(state, gradient)
            bucket.release_kept()
        together("finalize_backward, or the end of a pipeline's step", module.parameters())
        for engine in engines:
            engine.session.reshard_idle()

    def __deepcopy__(self, memo: dict[int, Any]) -> "RootState":
        return RootState(copy.deepcopy(self._module(), memo))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"Something asked for `{name}` of torch's FSDPState, as FSDPMemTracker does, and a "
            "module from isoshard has none. docs/migration.md lists what works on such modules."
        )


def unshard_for_backward(module: nn.Module) -> None:
    """Put unsharded parameters in a pipeline stage's modules, where they stay until the step ends.

    Zero-bubble schedules look for `module.parameters()` in the graph, and set their `.grad` by
    hand. They would not find sharded parameters there, and so would drop their gradients. They
    are known by calling `set_reshard_after_backward(False)` between forward and backward.
    """
    engines = engines_of(module)
    with contextlib.ExitStack() as stack:
        for engine in reversed(engines):
            stack.enter_context(engine.session.running(engine, "a pipeline's backward"))
            for bucket in engine.buckets:
                engine.session.unshard(bucket)
                bucket.hold(Hold.RETAINED)
                bucket.hold(Hold.EXPOSED)
