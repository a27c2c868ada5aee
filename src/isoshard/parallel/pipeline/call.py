"""One stage's share of one call of `loss_fn`.

Every stage runs the model from the top, so masks and rotary tables need not travel. A stage records
the calls of its own parts: what each was given, what it returned, and what else it edited. Later
stages replay those records, and check that they would have given the same. After a stage's last
block, `EndOfStage` ends the call.

Note [Ports]: each tensor that enters or leaves a part has the same number on all stages. A stage
catches the gradients at the ports of replayed calls, and the stage that made the call goes on from
there. So code that several stages run is differentiated once, and sums keep one process's order.
"""

import functools
import traceback
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from isoshard.parallel.pipeline import escapes
from isoshard.parallel.pipeline.line import Form, Message, put_together, take_apart
from isoshard.parallel.pipeline.snapshot import SCALARS, Path, Snapshot, captured, is_cache, version
from isoshard.parallel.pipeline.stages import Stages
from isoshard.parallel.pipeline.state import States, describe, lightened
from isoshard.runtime import absent, internals, marks, trees, wrapping
from isoshard.runtime.absent import Absent, first_absent
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_device
from isoshard.runtime.errors import EndOfStage
from isoshard.runtime.seeding import generator_states, restore_generators
from isoshard.runtime.wrapping import Call

Port = tuple[int, Path | int]  # a call's number, and an argument's path or a result's number

_SAMPLED_ELEMENTS = 1 << 16
_ONCE = "Call the model once in loss_fn, and its blocks in order."
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Record(NamedTuple):
    name: str
    given: dict[Path, str]  # the arguments, and the edits to the part since its last call
    skeleton: bytes  # of the output and the edits
    forms: list[Form]
    generators: Any  # their states afterwards; None if nothing has been drawn since the last record


class Note(NamedTuple):
    """The message's tensors are these results, and then these arguments' checksums."""

    records: list[Record]
    results: list[Port]
    summed: list[Port]


_current: ContextVar["StageCall | None"] = ContextVar("stage call", default=None)


class Gate:
    """The handler around a part, which must be outside any other."""

    def __init__(self, stages: Stages, name: str) -> None:
        self._stages, self._name = stages, name

    def attach(self, module: nn.Module) -> None:
        vars(module)[marks.OUTERMOST] = self
        for method in "forward", internals.CALL_METHOD:
            wrapping.wrap(module, self, method=method)

    # Not recursive: the part's own code can still be compiled.
    @torch.compiler.disable(recursive=False)
    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if (stage := self._stage()) is None:
            return call(*args, **kwargs)
        if stage.enter(self._name, args, kwargs):
            return stage.leave(call(*args, **kwargs))
        return stage.replay()

    @never_compiled
    def _stage(self) -> "StageCall | None":
        """None inside a part's call, and in a checkpoint's recomputation."""
        stage, is_block = _current.get(), self._name in self._stages.blocks
        if stage is not None and stage.stages is self._stages:
            is_nested = stage.inside == self._name or (stage.inside and not is_block)
            return None if is_nested else stage
        if not is_block or internals.graph_task() != -1:
            return None
        raise RuntimeError(
            f"`{self._name}` is part of a pipeline, which only "
            "isoshard.forward_backward(model, batches, loss_fn) can run, one pipeline at a time. "
            "To evaluate, call that under torch.no_grad()."
        )


class StageCall:
    def __init__(self, stages: Stages, states: States, stage: int, received: Message | None):
        self.stages, self._states, self._stage = stages, states, stage
        self._is_final = stage == len(stages.holders) - 1
        self._differentiating = torch.is_grad_enabled()
        received = received or Message(Note([], [], []))
        received.arrival.wait()
        records, results, summed = received.note
        self._records: list[Record] = list(records)
        self._values: dict[Port, Tensor] = dict(zip(results, received.tensors, strict=False))
        self._sums = dict(zip(summed, received.tensors[-1] if summed else (), strict=True))
        self._count = 0  # of the calls so far
        self._block = ""  # the latest
        self.inside: str | None = None
        self._generators = generator_states()
        self._outgoing: dict[Port, tuple[Tensor, int]] = {}  # with their versions
        self._handed: list[Port] = []  # the latest output's, if the next part may use them up
        self._differences: dict[Port, Tensor] = {}  # from the checksums of earlier stages
        self._checked = WeakIdKeyDictionary()  # the versions of tensors that need no checksum
        self._outer: Snapshot | None = None  # before the code that no earlier stage runs
        self._is_blind = False  # whether an argument was computed from another stage's weight
        self._nodes: dict[range, str] = {}
        self._caches: list[Any] = []  # what these hold has not escaped
        self.stored: list[Tensor] = []  # nor have the tensors of edits
        self._results: escapes.Suspects = []
        self.suspects: escapes.Suspects = []
        self.comparisons: list[tuple[Callable[[], str], Tensor]] = []  # a refusal, and if it holds
        self.anchor = torch.empty(0, requires_grad=True)  # the received tensors' autograd leaf
        self.edges: dict[Port, GradientEdge] = {}
        self.gradients: dict[Port, Tensor] = {}

    def run(self, function: Callable[[], Any]) -> Any:
        """The result if this is the final stage, and otherwise the message for the next."""
        token = _current.set(self)
        try:
            with absent.in_stage(), escapes.collector_paused():
                try:
                    result = function()
                except EndOfStage as end:
                    # A checkpoint's generator would keep its saved-tensor hooks in force.
                    traceback.clear_frames(end.__traceback__)
                self._compare()
                return result if self._is_final else self._message()
        finally:
            _current.reset(token)

    @never_compiled
    def enter(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether this stage makes the call."""
        self._check_order(name)
        is_replayed = self._count < len(self._records)
        if is_replayed and (other := self._records[self._count].name) != name:
            raise _refusal(f"one stage called `{other}` where another called `{name}`")
        if not is_replayed:
            self._check_stage(name)
            if (missing := first_absent((args, kwargs))) is not None:
                raise missing.error()
            self.inside = name
            self._states.runners.setdefault(name, self._stage)
        if is_replayed or not self._is_final:
            with internals.unobserved():
                self._observe(name, (args, kwargs), is_replayed=is_replayed)
        return not is_replayed

    def _check_order(self, name: str) -> None:
        if name in (order := self.stages.order):
            if self.inside or order[name] <= order.get(self._block, -1):
                raise _refusal(f"`{name}` was called after `{self._block}`", _ONCE)
            if self._differentiating and internals.in_custom_function():
                raise _refusal(
                    f"`{name}` runs inside an autograd Function, such as a reentrant checkpoint",
                    "Pass use_reentrant=False.",
                )
            self._block = name

    def _check_stage(self, name: str) -> None:
        if self._stage in (stages := self.stages.parts[name]):
            return
        if self._block and self._stage < stages[-1]:  # the stage's last block was skipped
            self._end(None)
        if name in self.stages.blocks:
            raise _refusal(f"its stages did not all reach `{name}`")
        remedy = "Its name suggests the other side of the blocks. Give it another."
        is_again = any(record.name == name for record in self._records)
        raise _refusal(
            f"`{name}` is on stage {stages[0]}, but stage {self._stage} calls it",
            _ONCE if is_again else remedy,
        )

    def _observe(self, name: str, arguments: Any, *, is_replayed: bool) -> None:
        """Note what a part is given, and all that it could edit."""
        after_call = self._states.after_call[self._stage]
        since = {describe((*p, key))[1:-1]: v for (p, key), v in after_call[name].edits().items()}
        given = Snapshot({"args": arguments[0], "kwargs": arguments[1], "": since})
        self._given = {
            (*path, key): repr(value)
            for path, contents in given.contents.items()
            for key, value in contents.items()
            if type(value) in SCALARS and not isinstance(given.objects[path], Tensor)
        }
        for path, tensor in given.tensors().items():
            self._given[path] = f"a {tensor.dtype} tensor of shape {list(tensor.shape)}"
            self._note_argument((self._count, path), tensor, is_replayed=is_replayed)
        self._drop_used(set(map(id, given.tensors().values())))
        if is_replayed and (other := self._records[self._count].given) != self._given:
            path = next(p for p in other | self._given if other.get(p) != self._given.get(p))
            raise RuntimeError(_mismatch(name, path, []))
        hooks = {
            f"{owner}.<{getattr(hook, '__name__', 'hook')} {number}>": tuple(captured(hook))
            for owner, tables in self._states.hooks[name]
            if any(tables)
            for number, hook in enumerate(hook for table in tables for hook in table.values())
        }
        after_call[name] = after_call[name].refreshed()
        self._watched = (
            given,
            Snapshot({"": internals.hugging_face_collected()}),
            after_call[name],
            Snapshot(hooks),
        )
        self._first_node = internals.next_node_number()

    def _note_argument(self, port: Port, tensor: Tensor, *, is_replayed: bool) -> None:
        # The final stage alone has met every edit, so it is the one that compares.
        if self._checked.get(tensor) != version(tensor) and is_replayed == self._is_final:
            self._is_blind |= isinstance(tensor, Absent)
            if type(tensor) is Tensor and tensor.layout is torch.strided:
                checksum = _checksum(tensor)
                if not is_replayed:
                    self._sums[port] = checksum
                elif port in self._sums:
                    self._differences[port] = checksum != self._sums[port]
        self._checked[tensor] = version(tensor)
        if tensor.grad_fn is not None:
            self._connect(port, tensor, is_replayed=is_replayed)

    def _connect(self, port: Port, tensor: Tensor, *, is_replayed: bool) -> None:
        """See Note [Ports]."""
        if self._differentiating and tensor.requires_grad and not isinstance(tensor, Absent):
            edge = self.edges[port] = get_gradient_edge(tensor)
            if is_replayed:
                catch = functools.partial(_catch, self.gradients, port, edge.output_nr)
                edge.node.register_prehook(catch)

    def _drop_used(self, arguments: set[int]) -> None:
        """A block's output goes on only if it is a number, or the model's own code may read it."""
        for number, port in enumerate(self._handed):
            tensor, _ = self._outgoing[port]
            if tensor.numel() > 1 and (number or id(tensor) in arguments):
                del self._outgoing[port]

    @never_compiled
    def leave(self, output: Any) -> Any:
        name, self.inside = self.inside, None
        assert name is not None
        if (missing := first_absent(output)) is not None:
            raise missing.error()
        if self._is_final:
            return output
        with internals.unobserved():
            self._record(name, output)
        if name == self.stages.last_blocks[self._stage]:
            self._end(output)
        return output

    def _record(self, name: str, output: Any) -> None:
        self._nodes[range(self._first_node, internals.next_node_number())] = name
        edits = [snapshot.edits() for snapshot in self._watched]
        self._caches += filter(is_cache, self._watched[0].objects.values())
        for index in 2, 3:
            edits[index], stored = lightened(edits[index])
            self.stored += stored
        try:
            skeleton, tensors = take_apart((output, edits), self._watched[0].objects)
        except TypeError as error:
            raise _refusal(f"`{name}` returns or passes on what can't be sent ({error})") from None
        now = generator_states()
        drawn, self._generators = now if now != self._generators else None, now
        self._records.append(Record(name, self._given, skeleton, [*map(Form.of, tensors)], drawn))
        self._pass_on(name, (output, edits), tensors, is_replayed=False)

    @never_compiled
    def replay(self) -> Any:
        record = self._records[self._count]
        with internals.unobserved():
            tensors = [self._arrive(record, number) for number in range(len(record.forms))]
            output, edits = put_together(record.skeleton, tensors, self._watched[0].objects)
            for snapshot, each in zip(self._watched, edits, strict=True):
                snapshot.apply(each)
            self._pass_on(record.name, (output, edits), tensors, is_replayed=True)
        if record.generators is not None:
            restore_generators(record.generators)
        if self._count == len(self._records):
            self._generators, self._outer = generator_states(), self._states.outer()
        return output

    def _arrive(self, record: Record, number: int) -> Tensor:
        form, value = record.forms[number], self._values.pop((self._count, number), None)
        if value is None:
            return form.placeholder(f"the output of `{record.name}`")
        return _Arrival.apply(self.anchor, [value]) if form.requires_grad else value

    def _pass_on(self, name: str, result: Any, tensors: list[Tensor], *, is_replayed: bool) -> None:
        output, edited = (set(map(id, trees.tensors(each))) for each in result)
        is_inner, returned = name in self.stages.inner, output - edited
        self._handed = []
        for number, tensor in enumerate(tensors):
            port = self._count, number
            self._checked[tensor] = version(tensor)
            self._connect(port, tensor, is_replayed=is_replayed)
            if not (self._is_final or isinstance(tensor, Absent)):
                # The model's own code may edit an embedding's output in place.
                kept = tensor if is_inner else tensor.detach().clone()
                self._outgoing[port] = kept, version(kept)
                if is_inner and id(tensor) in returned:
                    self._handed.append(port)
                if tensor.grad_fn is not None and id(tensor) in returned:
                    self._results.append((name, weakref.ref(tensor)))
        after_call = self._states.after_call[self._stage]
        after_call[name] = after_call[name].refreshed()
        self._count += 1

    def _end(self, output: Any) -> None:
        if self._differentiating:
            found = escapes.made_in(self._nodes)
            self.suspects = [each for each in found if each[1]() not in self._checked]
        raise EndOfStage(output)

    def _message(self) -> Message:
        escapes.require_held(self.suspects)
        known = set(map(id, (*self.stored, *self._states.outer().tensors().values())))
        self.suspects = [
            each for each in self.suspects + self._results if id(each[1]()) not in known
        ]
        results = {p: t.detach() for p, (t, then) in self._outgoing.items() if version(t) == then}
        note = Note(self._records, list(results), list(self._sums))
        sums = [torch.stack(list(self._sums.values()))] if self._sums else []
        return Message(note, [*results.values(), *sums])

    def _compare(self) -> None:
        """Checksums are compared on the device, and read when the step ends."""
        if self._count < len(self._records):
            raise _refusal(f"its stages did not all reach `{self._records[self._count].name}`")
        late = []
        if self._is_final and self._outer is not None:
            late = [describe((*path, key)) for path, key in self._outer.edits()]
        if late and self._is_blind:
            raise _refusal(
                f"the code after the blocks changes {late[0]}, which the code before them may read",
                "Change it before the first block, or outside loss_fn.",
            )
        for (number, path), differs in self._differences.items():
            refusal = functools.partial(_mismatch, self._records[number].name, path, late)
            self.comparisons.append((refusal, differs))


def _mismatch(name: str, path: Any, late: list[str]) -> str:
    cause = f"`{name}` saw another {describe(path)} than in one process"
    if late:
        cause += f", and the code after the blocks changes {', '.join(late)}"
    remedy = (
        "Items overlap, so one can't use a counter, a generator or a memory as the item before "
        "left it. Change such state only before the first block, or only in one block."
    )
    return str(_refusal(cause, remedy))


def _refusal(cause: str, remedy: str = "Shard it without a pipeline.") -> RuntimeError:
    return RuntimeError(f"pipeline_parallel can't divide this model: {cause}. {remedy}")


def _checksum(tensor: Tensor) -> Tensor:
    """It depends on the elements' order. Of a large tensor, such as a mask, it takes a sample."""
    sample = tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED_ELEMENTS | 1]
    data = internals.as_bytes(sample.resolve_conj().contiguous())
    data = data.view(_INTEGERS.get(tensor.element_size(), torch.int64))
    weights = torch.arange(1, 2 * len(data) + 1, 2, device=data.device)
    return (data * weights).sum().to(current_device(), non_blocking=True)


@never_compiled
def _catch(found: dict[Port, Tensor], port: Port, place: int, gradients: Any) -> Any:
    if torch.is_grad_enabled() or port in found:
        raise RuntimeError(
            "loss_fn differentiates through the pipeline, which only forward_backward can do, "
            "and only once. Return the loss without calling backward or autograd.grad."
        )
    if gradients[place] is not None:
        found[port] = gradients[place]
    return *gradients[:place], None, *gradients[place + 1 :]


class _Arrival(torch.autograd.Function):
    """Puts a received tensor in the graph. The list keeps autograd from making it a view."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, value: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: None) -> tuple[None, None]:
        return None, None
