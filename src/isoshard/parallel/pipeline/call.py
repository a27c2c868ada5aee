"""One stage's share of one call of the model's own `forward`.

Every stage runs the model from the top, so masks and rotary tables need not travel. Earlier stages'
blocks are not run: they return placeholders, except the last, which returns what was received. The
call ends with `EndOfStage` when it reaches what a later stage has. See Note [Absent tensors].
"""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from isoshard.parallel.pipeline.line import Form, Message, put_together, take_apart
from isoshard.parallel.pipeline.rehearsal import collector, is_cache, rehearsed
from isoshard.runtime import internals, marks, trees, wrapping
from isoshard.runtime.absent import Absent, Watch, first_absent, watching
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import EndOfStage
from isoshard.runtime.seeding import generator_states, restore_generators
from isoshard.runtime.wrapping import Call


class Blocks(Protocol):
    names: list[str]
    stage_of: list[int]
    rehearsed: set[object]


class Replay(NamedTuple):
    """What later stages must know of a block's call, to seem to make it."""

    block: int
    skeleton: bytes
    forms: list[Form]
    generators: Any  # their states afterwards; None if nothing has been drawn since the last replay


class Note(NamedTuple):
    replays: list[Replay]
    entry: object  # the shapes and dtypes that the first block was given
    skeleton: bytes  # of the last output, and of what transformers has collected


_current: ContextVar["StageCall | None"] = ContextVar("stage call", default=None)


class Gate:
    """The handler around a block, which must be outside any other."""

    def __init__(self, blocks: Blocks, index: int) -> None:
        self._blocks, self._index = blocks, index

    def attach(self, module: nn.Module) -> None:
        vars(module)[marks.OUTERMOST] = self
        for method in "forward", internals.CALL_METHOD:
            wrapping.wrap(module, self, method=method)

    # Not recursive: the block's own code can still be compiled.
    @torch.compiler.disable(recursive=False)
    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if (stage := self._stage()) is None:
            return call(*args, **kwargs)
        if stage.enter(self._index, (args, kwargs)):
            return stage.leave(self._index, call(*args, **kwargs))
        return stage.replay(self._index, module, args, kwargs)

    @never_compiled
    def _stage(self) -> "StageCall | None":
        """None inside the block's own call, and in a checkpoint's recomputation."""
        stage = _current.get()
        if stage is not None and stage.blocks is self._blocks:
            return None if stage.in_block == self._index else stage
        if internals.graph_task() != -1:
            return None
        raise RuntimeError(
            f"`{self._blocks.names[self._index]}` is part of a pipeline, which only "
            "isoshard.forward_backward(model, batches, loss_fn) can run, one pipeline at a time. "
            "To evaluate, call that under torch.no_grad()."
        )


class StageCall:
    def __init__(self, blocks: Blocks, stage: int, received: Message | None, key: object) -> None:
        """`key` stands for what could change how data flows, other than the blocks' arguments."""
        self.blocks, self._stage, self._received, self._key = blocks, stage, received, key
        self.in_block: int | None = None
        note = received.note if received else Note([], None, b"")
        self._replays, self._entry = list(note.replays), note.entry
        self._pending = list(note.replays)  # yet to be replayed
        self._differentiating = torch.is_grad_enabled()
        self._generators = generator_states()
        self._last = -1  # the latest block
        self._carried: Any = None
        self._versions: list[int] = []
        self._is_final = False
        self.is_over = False
        self._rehearsed: set[object] = set()
        self._undo = contextlib.ExitStack()
        self.anchor = torch.empty(0, requires_grad=True)  # the received tensors' autograd leaf
        self.gradients: list[Tensor | None] = []  # of those tensors
        self.outputs: list[Tensor] = []

    def run(self, function: Callable[[], Any], *, final: bool) -> Any:
        """The result if this is the `final` stage, and otherwise the message for the next."""
        self._is_final = final
        with self._running():
            try:
                result = function()
            except EndOfStage as end:
                # A checkpoint's generator would keep its saved-tensor hooks in force.
                traceback.clear_frames(end.__traceback__)
                return self._message()
            if self._pending or self._last < 0:
                raise self._refusal("its stages did not all reach the same blocks")
            if final:
                _check_result(result)
            return result if final else self._message()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self._undo, watching(Watch(self._reach)):
                yield
            self.blocks.rehearsed |= self._rehearsed  # a refusal must come again
        finally:
            _current.reset(token)

    def _reach(self) -> None:
        if self.is_over and self.in_block is None:
            raise EndOfStage(self._carried)

    @never_compiled
    def enter(self, index: int, inputs: Any) -> bool:
        """Whether the block is this stage's."""
        name, stage = self.blocks.names[index], self.blocks.stage_of[index]
        if index <= self._last or self.in_block is not None:
            raise self._refusal(
                f"`{name}` was called after `{self.blocks.names[self._last]}`",
                "Call the model once in loss_fn, and its blocks in order.",
            )
        if self._differentiating and internals.in_custom_function():
            raise self._refusal(
                f"`{name}` runs inside an autograd Function, such as a reentrant checkpoint",
                "Pass use_reentrant=False.",
            )
        if self._last < 0:
            entry = [(tuple(t.shape), t.dtype) for t in trees.tensors(inputs)]
            if self._entry not in (None, entry):
                raise self._refusal(
                    f"stages gave `{name}` different tensors: {self._entry}, {entry}"
                )
            self._entry = entry
        self._last = index
        if (self._pending[0].block if self._pending else None) != (
            index if stage < self._stage else None
        ):
            raise self._refusal("its stages did not all reach the same blocks")
        if stage > self._stage:
            raise EndOfStage(self._carried)
        if stage == self._stage:
            if (absent := first_absent(inputs)) is not None:
                raise absent.error()
            self.in_block = index
        return stage == self._stage

    @never_compiled
    def leave(self, index: int, output: Any) -> Any:
        if (absent := first_absent(output)) is not None:
            raise absent.error()
        self.in_block = None
        if self._is_final:
            return output
        skeleton, tensors = self._take_apart(output)
        now = generator_states()
        drawn, self._generators = now if now != self._generators else None, now
        replay = Replay(index, skeleton, list(map(Form.of, tensors)), drawn)
        self._replays.append(replay)
        self._carry(output)
        self.is_over = self._stage not in self.blocks.stage_of[index + 1 :]
        return self._placeholder(replay) if self.is_over else output

    @never_compiled
    def replay(self, index: int, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        replay = self._pending.pop(0)
        options = [each for each in (*args, *kwargs.values()) if isinstance(each, bool | str)]
        key = self._key, self._stage, index, module.training, *kwargs, *options
        if key not in self.blocks.rehearsed:
            rehearsal = rehearsed(module, self.blocks.names[index], args, kwargs)
            if not self._undo.enter_context(rehearsal):
                self._rehearsed.add(key)
        if replay.generators is not None:
            restore_generators(replay.generators)
        if self._pending:
            return self._placeholder(replay)
        self._generators = generator_states()
        return self._arrive()

    def _arrive(self) -> Any:
        received = self._received
        assert received is not None
        received.arrival.wait()
        tensors, self._received = received.tensors, None
        self.gradients = [None] * len(tensors)
        wanted = [i for i, form in enumerate(received.forms) if form.requires_grad]
        if wanted:
            arrived = _Arrival.apply(
                self.anchor, [tensors[i] for i in wanted], wanted, self.gradients
            )
            tensors = [
                dict(zip(wanted, arrived, strict=True)).get(*each) for each in enumerate(tensors)
            ]
        output, collected = put_together(received.note.skeleton, tensors)
        for key, values in collected.items():
            collector()[key][:] = values
        self._carry(output)
        return output

    def _carry(self, output: Any) -> None:
        lists = {key: list(v) for key, v in collector().items() if isinstance(v, list)}
        self._carried = output, lists
        self._versions = self._present_versions()

    def _present_versions(self) -> list[int]:
        return [internals.version(t) for t in trees.tensors(self._carried) if not t.is_inference()]

    def _message(self) -> Message:
        if self._pending or self._carried is None:
            raise self._refusal("a stage reached none of its blocks")
        if self._versions != self._present_versions():
            raise self._refusal("it edits a stage's output in place")
        skeleton, self.outputs = self._take_apart(self._carried)
        self._carried = None
        return Message(Note(self._replays, self._entry, skeleton), self.outputs)

    def _take_apart(self, value: Any) -> tuple[bytes, list[Tensor]]:
        try:
            skeleton, tensors = take_apart(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise self._refusal(f"a block's output can't be sent ({error})") from error
        if (absent := first_absent(tensors)) is not None:
            raise absent.error()
        return skeleton, tensors

    def _placeholder(self, replay: Replay) -> Any:
        origin = f"the output of `{self.blocks.names[replay.block]}`"
        tensors = [Absent.like(form.empty("meta"), form.device, origin) for form in replay.forms]
        return put_together(replay.skeleton, tensors)

    def _refusal(self, cause: str, remedy: str = "Shard it without a pipeline.") -> RuntimeError:
        return RuntimeError(f"pipeline_parallel can't divide this model: {cause}. {remedy}")


def is_computing() -> bool:
    """Whether a stage's call is running, and its output is still to come."""
    return (stage := _current.get()) is not None and not stage.is_over


def _check_result(result: Any) -> None:
    """All ranks will be sent what `loss_fn` has returned."""
    if any(map(is_cache, trees.leaves(result))):
        raise TypeError(
            "loss_fn returned `past_key_values`, of which each pipeline stage has only its own "
            "part. Call the model with use_cache=False, or return only the logits."
        )
    try:
        _, tensors = take_apart(result)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"loss_fn returned a value that can't be sent to the other ranks ({error}). Return "
            "tensors, numbers and containers of them."
        ) from error
    if (absent := first_absent(tensors)) is not None:
        raise absent.error()


class _Arrival(torch.autograd.Function):
    """Puts received tensors in the graph, and keeps their gradients as they come."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, tensors: list[Tensor], places: list[int], found: list[Any]
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.places, ctx.found = places, found
        return tuple(tensors)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        if torch.is_grad_enabled() or any(each is not None for each in ctx.found):
            raise RuntimeError(
                "loss_fn differentiates through the pipeline, which only forward_backward can do, "
                "and only once. Return the loss without calling backward or autograd.grad."
            )
        for place, gradient in zip(ctx.places, gradients, strict=True):
            ctx.found[place] = gradient
        return None, None, None, None
