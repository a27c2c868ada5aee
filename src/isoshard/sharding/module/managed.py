"""From a tensor to the engine's record of it.

Note [Who owns what]: modules hold their engine, which holds units, buckets and parameters' records.
Every reference back is weak, so deleting a model frees it without the cycle collector.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, cast

from torch import Tensor
from torch.autograd.graph import increment_version

from isoshard.runtime import internals
from isoshard.runtime.device import current_job
from isoshard.runtime.errors import WeightWriteError
from isoshard.runtime.marks import MANAGED
from isoshard.sharding.core.bucket import Bucket, Hold
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.session import Model, Session
from isoshard.sharding.module.assigned import Assignments


class Editor(Protocol):
    def open(self, param: Tensor) -> Tensor:
        """A writable whole copy of the parameter."""


class Suppliers(threading.local):
    """What supplies whole weights outside a pass, for a session's models on one thread."""

    editor: Editor | None = None  # set by `editing`
    method: Callable[["ManagedParam"], Tensor] | None = None  # set by `entry.run_method`
    end_pass: Callable[[], None] | None = None  # ends the pass that `method` has opened

    @staticmethod
    def of(session: Session) -> "Suppliers":
        return current_job().once(("suppliers", session), Suppliers)


class ManagedParam:
    """A parameter that `shard` has taken over. It stays the same object when its memory moves."""

    def __init__(
        self, state: ParamState, bucket: Bucket | None, session: Session, engine: Model
    ) -> None:
        self.state = state
        self._bucket = bucket  # None while the model is on `meta`
        self.session = session
        self.suppliers = Suppliers.of(session)
        self.config = engine.config
        self.aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.assigned: dict[str, Assignments] = cast(Any, engine).assigned
        self._engine: Any = weakref.ref(engine)
        # Fake tensors don't share the state's attributes.
        state.attributes[MANAGED] = vars(state.unsharded)[MANAGED] = weakref.ref(self)

    def move_to(self, state: ParamState, bucket: Bucket | None) -> None:
        self.state, self._bucket = state, bucket

    @property
    def name(self) -> str:
        return self.state.name

    @property
    def engine(self) -> Model:
        return self._engine()

    @property
    def has_bucket(self) -> bool:
        return self._bucket is not None

    @property
    def bucket(self) -> Bucket:
        if self._bucket is None:
            raise meta_error(self.name)
        return self._bucket

    def is_held(self, *reasons: Hold) -> bool:
        return self._bucket is not None and self._bucket.is_held(*reasons)

    def unshard(self) -> Tensor:
        """The unsharded weight, for a running pass that reached it from outside its unit."""
        session = self.session
        if not self.is_held(Hold.GATHERED):
            with session.lock, session.running(self.engine, (self.config.number, self.name)):
                session.unshard(self.bucket)
        return self.state.unsharded

    def unexpose(self) -> None:
        """Put the sharded parameter back, if torch's API has left the unsharded one in modules."""
        if self.is_held(Hold.EXPOSED):
            self.bucket.release_kept()

    def complete_gradient(self) -> None:
        if self._bucket is not None:
            self.session.complete_gradient(self.state, self._bucket)

    @property
    def version(self) -> int:
        return internals.version(self.state.plain)

    def before_write(self) -> None:
        """Raise if the shard may not be written to now."""
        if self.session.computing:
            raise WeightWriteError(self.name)
        self.session.recover()
        if block := self.open_block():
            raise RuntimeError(
                f"`{self.name}` was written to inside `{block}`, where other ranks may be "
                "reading it. Step the optimizer, or edit weights, after the block."
            )
        self.session.before_write()
        if self._bucket is not None:
            self._bucket.release_kept()

    def after_write(self) -> None:
        increment_version(self.state.plain)

    def open_block(self) -> str | None:
        """The name of a block in which other ranks may be reading this weight."""
        return self.session.block or ("gathered" if self.is_held(Hold.GATHERED) else None)


def managed_param(tensor: Any) -> ManagedParam | None:
    """The record behind any form of a parameter, if `shard` has taken it and its model lives."""
    reference = getattr(tensor, MANAGED, None)
    return None if reference is None else reference()


def state_of(tensor: Any) -> ParamState | None:
    managed = managed_param(tensor)
    return None if managed is None else managed.state


def managed_params(tensors: Iterable[Tensor]) -> list[ManagedParam]:
    return list(dict.fromkeys(filter(None, map(managed_param, tensors))))


def refuse_resize(managed: ManagedParam, value: Tensor) -> None:
    """`param.data = value`, as in Hugging Face's `resize_token_embeddings`."""
    if value.shape != (shape := managed.state.plain.shape):
        raise RuntimeError(
            f"`{managed.name}` can't be resized from {list(shape)} to "
            f"{list(value.shape)}, because isoshard.shard has fixed its shape. Resize it before "
            "calling shard. To resize a trained model, load isoshard.full_state_dict(model) into "
            "a new one, resize that, and shard it."
        )


def parked_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"`{name}` has been moved to the CPU, by to_host or model.cpu(). Call "
        "isoshard.to_device(model, optimizer) first, or shard with offload=True."
    )


def meta_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"`{name}` is still on the meta device. Fill the model with isoshard.materialize, "
        "isoshard.load or isoshard.load_full_state_dict before running it."
    )
