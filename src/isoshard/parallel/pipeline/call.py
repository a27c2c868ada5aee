"""One stage's share of one call of `loss_fn`.

Every stage runs the model from the top, so masks and rotary tables need not travel. A stage records
the calls of its own parts: what each was given, what it returned, and what else it edited. Later
stages replay those records, and check that they would have given the same. After a stage's last
block, `EndOfStage` ends the call.

Note [Sampled checks]: edits are found and sent for every item. But the final stage compares
arguments only once a pass has changed some state, and a stage scans for escaped tensors only when
its count of autograd nodes is new. Globals give no such sign, so a sample of items gets both:
the last of each step, and all those of some steps.
"""

import traceback
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from isoshard.parallel.borders import Border
from isoshard.parallel.functional import Parted
from isoshard.parallel.pipeline import comparison, escapes
from isoshard.parallel.pipeline.line import Message, plain, put_together, take_apart
from isoshard.parallel.pipeline.ports import Label, Port, Ports
from isoshard.parallel.pipeline.stages import Stages
from isoshard.parallel.pipeline.state import States, describe, lightened
from isoshard.parallel.snapshot import Path, Snapshot, is_cache, version
from isoshard.runtime import internals, marks, trees, wrapping
from isoshard.runtime.absent import Absent, first_absent, in_stage, refusal
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import EndOfStage
from isoshard.runtime.seeding import generator_states, restore_generators
from isoshard.runtime.wrapping import Call

_ONCE = "Call the model once in loss_fn, and its blocks in order."

_COLLECTED = 1  # of a call's snapshots. The arguments come before it, and state after.


class Record(NamedTuple):
    name: str
    given: dict[Path, Any]  # the arguments, and the edits to the part since its last call
    skeleton: bytes  # of the output and the edits
    labels: list[Label]
    generators: Any  # their states afterwards; None if nothing has been drawn since the last record
    is_simple: bool  # it can be replayed without a look at its arguments or at any state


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
    def __init__(
        self,
        stages: Stages,
        states: States,
        border: Border | None,
        stage: int,
        received: Message | None,
        scanned: set[tuple[int, int]] | None,
    ) -> None:
        """`scanned` is `History.scanned`, or None for an item that is checked in full."""
        self.stages, self._states, self._border, self._stage = stages, states, border, stage
        self._is_final = stage == len(stages.holders) - 1
        self._scanned = scanned
        self._compares = self._is_final and (scanned is None or states.has_changed)
        self._differentiating = torch.is_grad_enabled()
        received = received or Message(Note([], [], []))
        received.arrival.wait()
        records, results, summed = received.note
        self._records: list[Record] = list(records)
        self.ports = Ports(dict(zip(results, received.tensors, strict=False)), border)
        sums = zip(summed, received.tensors[-1] if summed else (), strict=True)
        self._checksums = comparison.Checksums(dict(sums))
        self._count = 0  # of the calls so far
        self._block = ""  # the latest
        self.inside: str | None = None
        self._generators = None if records else generator_states()
        self._outer = states.outer()  # the modules around the parts
        self._spare: dict[Port, int | None] = {}  # see `_pass_on`
        self._seen = WeakIdKeyDictionary()  # the versions of the parts' arguments and results
        self.search = escapes.Search()
        self.verdicts: comparison.Verdicts = []

    def run(self, function: Callable[[], Any]) -> Any:
        """The result if this is the final stage, and otherwise the message for the next."""
        token = _current.set(self)
        try:
            with in_stage(), escapes.collector_paused():
                try:
                    result = function()
                except EndOfStage as end:
                    # A checkpoint's generator would keep its saved-tensor hooks in force.
                    traceback.clear_frames(end.__traceback__)
                if self._count < len(self._records):
                    raise refusal(f"not all stages reached `{self._records[self._count].name}`")
                self.search.after_unwinding(self._outer.refreshed().tensors().values())
        finally:
            _current.reset(token)
        if self._is_final:
            self.verdicts = self._checksums.verdicts(self._outer)
            return result
        results, sums = self.ports.take_outgoing(), self._checksums.sums
        tensors = [*results.values(), torch.stack([*sums.values()])] if sums else results.values()
        return Message(Note(self._records, list(results), list(sums)), list(tensors))

    @never_compiled
    def enter(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether this stage makes the call."""
        self._check_order(name)
        is_replayed = self._count < len(self._records)
        if is_replayed and (other := self._records[self._count].name) != name:
            raise refusal(f"one stage called `{other}` where another called `{name}`")
        if not is_replayed:
            self._check_stage(name)
            if (missing := first_absent(plain((args, kwargs)))) is not None:
                raise missing.error()
            self.inside = name
            self._states.runners.setdefault(name, self._stage)
        self._watched: Sequence[Snapshot] = ()
        if is_replayed and self._records[self._count].is_simple and not self._compares:
            return False
        if is_replayed or not self._is_final:
            with internals.unobserved():
                self._observe(name, (args, kwargs), is_replayed=is_replayed)
        return not is_replayed

    def _check_order(self, name: str) -> None:
        if name in (order := self.stages.order):
            if self.inside or order[name] <= order.get(self._block, -1):
                raise refusal(f"`{name}` was called after `{self._block}`", _ONCE)
            if self._differentiating and internals.in_custom_function():
                raise refusal(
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
            raise refusal(f"not all stages reached `{name}`")
        remedy = "Run at least one block on each stage, or rename it for its side of the blocks."
        is_again = any(record.name == name for record in self._records)
        raise refusal(
            f"`{name}` is on stage {stages[0]}, but stage {self._stage} calls it",
            _ONCE if is_again else remedy,
        )

    def _observe(self, name: str, arguments: Any, *, is_replayed: bool) -> None:
        """Note what a part is given, and all that it could edit."""
        after_call = self._states.after_call[self._stage]
        before, after_call[name] = after_call[name], after_call[name].refreshed()
        edits = {} if before is after_call[name] else before.edits()
        since = {describe((*path, key))[1:-1]: value for (path, key), value in edits.items()}
        self._is_simple = before is after_call[name]
        given = Snapshot({"args": arguments[0], "kwargs": arguments[1], "": since})
        self._given, tensors = comparison.outline(given), given.tensors()
        if is_replayed:
            comparison.require_same(name, self._records[self._count].given, self._given)
        for path, tensor in tensors.items():
            if is_new := self._seen.get(tensor) != version(tensor):
                self._seen[tensor] = version(tensor)
                if self._is_final:
                    self._checksums.compare(name, self._count, path, tensor)
                elif not is_replayed:
                    self._checksums.add((self._count, path), tensor)
            if self._differentiating and tensor.grad_fn is not None:
                self._is_simple &= not (is_new or internals.tensor_hooks(tensor))
                self.ports.connect((self._count, path), tensor, is_replayed=is_replayed)
        for port, needed_unless in self._spare.items():
            if needed_unless in (None, *map(id, tensors.values())):
                self.ports.withhold(port)
        self._outer = self._outer.refreshed()
        collected = Snapshot({"": internals.hugging_face_collected()})
        self._watched = given, collected, after_call[name], self._outer, self._states.hooks_of(name)
        self._first_node = internals.next_node_number()

    @never_compiled
    def leave(self, output: Any) -> Any:
        name, self.inside = self.inside, None
        assert name is not None
        if (missing := first_absent(plain(output))) is not None:
            raise missing.error()
        if self._is_final:
            return output
        with internals.unobserved():
            self._record(name, output)
        if name == self.stages.last_blocks[self._stage]:
            self._end(output)
        return output

    def _record(self, name: str, output: Any) -> None:
        given = self._watched[0].objects
        self.search.calls[range(self._first_node, internals.next_node_number())] = name
        self.search.holders += filter(is_cache, given.values())
        edits = {n: each.edits() for n, each in enumerate(self._watched) if not each.is_current()}
        if self._border and self._border.splits_tokens:
            for collected in trees.tensors(edits.get(_COLLECTED)):
                self._border.audit.mark(collected, "inside", f"`{name}`")
        for number in edits:
            if number > _COLLECTED:
                edits[number], stored = lightened(edits[number])
                self.search.stored += stored
        try:
            skeleton, tensors = take_apart(result := (output, edits), given)
        except TypeError as error:
            raise refusal(f"`{name}` returns or passes on what can't be sent ({error})") from None
        now = generator_states()
        drawn, self._generators = now if now != self._generators else None, now
        labels = list(map(self.ports.label, tensors))
        outputs = output if type(output) is tuple else [output]
        is_flat = all(each is None or isinstance(each, Tensor) for each in outputs)
        is_simple = self._is_simple and is_flat and not edits
        self._records.append(Record(name, self._given, skeleton, labels, drawn, is_simple))
        self._pass_on(name, result, tensors, is_replayed=False)

    @never_compiled
    def replay(self) -> Any:
        name, _, skeleton, labels, generators, _ = self._records[self._count]
        with internals.unobserved():
            tensors = [self.ports.arrive((self._count, n), x, name) for n, x in enumerate(labels)]
            given = self._watched[0].objects if self._watched else {}
            output, edits = result = put_together(skeleton, tensors, given)
            for number, each in edits.items():
                self._watched[number].apply(each)
            self._pass_on(name, result, tensors, is_replayed=True)
        if generators is not None:
            restore_generators(generators)
        if self._count == len(self._records):
            self._outer = self._outer.refreshed()
            self._generators = None if self._is_final else generator_states()
        return output

    def _pass_on(self, name: str, result: Any, tensors: list[Tensor], *, is_replayed: bool) -> None:
        """Once the next part is called, most of a block's output need not be sent.

        Numbers are, and so are the hidden states unless that part was given them as they are.
        """
        is_inner, self._spare = name in self.stages.inner, {}
        is_sent = not self._is_final and not all(isinstance(t, Absent) for t in tensors)
        if is_sent:
            output, edited = (set(map(id, plain(each))) for each in result)
            hidden = set(map(id, plain(next(trees.tensors(result[0]), None))))
        for tensor in trees.tensors(result):
            if isinstance(tensor, Parted):
                self._seen[tensor] = 0
        for number, tensor in enumerate(tensors):
            port, self._seen[tensor] = (self._count, number), version(tensor)
            if self._differentiating and tensor.requires_grad:
                self.ports.connect(port, tensor, is_replayed=is_replayed)
            if not is_sent or isinstance(tensor, Absent):
                continue
            # The model's own code may edit an embedding's output in place.
            self.ports.send(port, tensor if is_inner else tensor.detach().clone())
            if id(tensor) in output - edited:
                if is_inner and tensor.numel() > 1:
                    self._spare[port] = id(tensor) if id(tensor) in hidden else None
                if tensor.grad_fn is not None:
                    self.search.outputs.append((name, weakref.ref(tensor)))
        if result[1]:
            after_call = self._states.after_call[self._stage]
            after_call[name] = after_call[name].refreshed()
        self._count += 1

    def _end(self, output: Any) -> None:
        count = self._stage, sum(map(len, self.search.calls))
        if self._differentiating and (self._scanned is None or count not in self._scanned):
            self.search.scan(self._seen)
        if self._scanned is not None:
            self._scanned.add(count)
        self.search.holders += self._seen.keys()  # split tokens keep their gathered values
        raise EndOfStage(output)
