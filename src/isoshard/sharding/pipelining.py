"""`forward_backward`: one training step's passes, on any layout. A pipeline must own this loop.

Note [A failed stage]: its ranks go on through the timetable, and send a notice in place of each
message. Every stage that gets one does the same, so all reach the end, where they learn the cause.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from isoshard.layout import timetable
from isoshard.layout.timetable import Action, Do, Step
from isoshard.parallel import pipeline as pipelines
from isoshard.parallel.pipeline import Line, Message, Passes, Pipeline, loss_in
from isoshard.parallel.pipeline.state import Changes
from isoshard.runtime import marks, trees
from isoshard.runtime.absent import Absent
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_device, current_job
from isoshard.runtime.errors import PeerError, is_lost_peer, name_ranks
from isoshard.runtime.seeding import seeded
from isoshard.sharding import graphs, loop
from isoshard.sharding.auditing import Auditor
from isoshard.sharding.core.assignment import Assignment, OpenAssignment
from isoshard.sharding.core.audited import AuditedRound
from isoshard.sharding.core.block import Block
from isoshard.sharding.core.topology import Topology
from isoshard.sharding.meeting import meet
from isoshard.sharding.module.engine import Engine
from isoshard.sharding.values import gather_values
from isoshard.transport import Transport, open_transport

Model = TypeVar("Model", bound=nn.Module)
Item = TypeVar("Item")

_CALL = "forward_backward"


def forward_backward(
    model: Model,
    batches: Iterable[Item],
    loss_fn: Callable[[Model, Item], Any],
    *,
    seed: int | None = None,
    graph: bool = False,
    audit: bool = False,
) -> list[Any]:
    """Add up the gradients of a global batch, and return each item's loss, in order, on all ranks.

    All ranks pass the same `batches`. Under `torch.no_grad()` only the forward passes run.

    Args:
        loss_fn: Calls the model on one item. It returns the loss, or a tuple that starts with the
            loss, or without gradients anything. Tensors come back detached, and stay on the
            device, so that the host need not wait for it.
        seed: As for `microbatches`. A pipeline draws one from torch's generator if none is given.
        graph: Once steps are alike, capture one in a CUDA graph and replay it. Items' tensors are
            copied to the device first. No Python runs in a replay, so they must hold all that
            changes from step to step.
        audit: Have another rank redo each rank's first item. If the gradients differ, all are
            cleared, and all ranks raise `AuditError`. The step is not captured or replayed.
    """
    engines = loop.recovered_engines(model)
    if not callable(loss_fn):
        raise TypeError(f"loss_fn(model, batch) must be a function; got {type(loss_fn).__name__}.")
    items = list(batches)
    if graph and not audit:
        return loop.collect_on(None, model, graphs.run(model, items, loss_fn, seed))
    if graph:
        items = trees.map_tensors(lambda tensor: tensor.to(current_device(), copy=True), items)
    auditor = Auditor(model, items, loss_fn) if audit else None

    def run(items: list[Item]) -> list[Any]:
        if (found := pipelines.pipeline_of(model)) is not None:
            return _step(model, *found, engines, items, loss_fn, seed)
        results = []
        with loop.microbatches(model, items, seed=seed) as share:
            for item in share:
                result = loss_fn(model, item)
                if auditor:
                    auditor.watch(loss_in(result))
                if torch.is_grad_enabled():
                    loss_in(result).backward()
                results.append(trees.map_tensors(Tensor.detach, result))
        return loop.collect_on(None, model, results)

    return auditor.step(run) if auditor else run(items)


@never_compiled
def _step(*arguments: Any) -> list[Any]:
    """Outside inference mode, whose tensors have no versions by which to find edits."""
    is_training = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_training):
        return _PipelineStep(*arguments).run()


class _Notice(Exception):
    """Another stage has failed. See Note [A failed stage]."""


class _PipelineStep:
    def __init__(
        self,
        model: nn.Module,
        pipeline: Pipeline,
        divided: nn.Module,
        engines: list[Engine],
        items: list[Any],
        loss_fn: Callable[[Any, Any], Any],
        seed: int | None,
    ) -> None:
        loop.check_seed(seed)
        self._pipeline, self._engines, self._items = pipeline, engines, items
        self._topology = topology = Topology.of(marks.remembered_mesh(divided))
        self._sessions = loop.sessions_of(engines)
        self._check(divided)
        self._everyone = meet(_CALL, pipeline.everyone)
        loop.check_same(self._everyone, items, seed)
        if seed is None:  # stages work on several items at once, which can't share a generator
            seed = self._everyone.broadcast(int(torch.randint(loop.SEEDS, (), device="cpu")))
        self._seed = int(seed)
        self._assignment = Assignment(topology, len(items), pipeline.peers)
        self._line = current_job().once(("line", *pipeline.line), lambda: Line(pipeline.line))
        self._passes = Passes(pipeline, divided, loss_fn, len(items) - self._assignment.shares)
        self._run = functools.partial(loss_fn, model)
        self._absent = [param for param in divided.parameters() if isinstance(param, Absent)]
        self._training = torch.is_grad_enabled()
        stages, rounds = pipeline.stages, max(-(-len(items) // self._assignment.shares), 1)
        plan = pipeline.place, stages.holders, stages.costs, rounds
        self._steps = deque(timetable.steps_of(*plan, training=self._training))
        self._inputs: dict[Action, Message] = {}  # that have arrived, or have yet to be sent
        self._where = ""  # the pass that is running

    def run(self) -> list[Any]:
        try:
            try:
                failure = self._attempt()
            finally:
                changes = self._passes.states.close()
            self._line.finish()
            if self._everyone.any(failure is not None):
                self._raise(failure)
            return self._conclude(changes)
        except PeerError as error:
            places = ", ".join(map(self._describe, range(len(self._pipeline.line))))
            error.add_note(f"The pipeline has {places}.")
            raise

    def _check(self, divided: nn.Module) -> None:
        self._pipeline.mark(divided)
        if name := next(filter(None, (session.block for session in self._sessions)), None):
            raise RuntimeError(f"{_CALL} can't be used inside `{name}`. Move it outside.")
        if len(self._topology.ranks) > 1 and not self._engines:
            raise ValueError(
                f"The mesh gives each stage {len(self._topology.ranks)} data-parallel ranks, and "
                "the model is not sharded. Call isoshard.shard(model) after pipeline_parallel."
            )

    def _attempt(self) -> Exception | None:
        """Go through the timetable. Returns this rank's own error, or a `_Notice` of another's."""
        ranks_per_item = {s: self._assignment.ranks_per_item(s.group.ranks) for s in self._sessions}
        for session in self._sessions:
            self._assignment.require_equal_passes(session.group.ranks)
        computes = sum(step.do is Do.COMPUTE for step in self._steps)
        block = Block("microbatches", ranks_per_item, computes, self._engines)
        try:
            holding = OpenAssignment.of_job().holding(self._assignment)
            with block.running(), holding, _absent_in_compute_dtype(self._engines):
                while self._steps:
                    self._take(self._steps.popleft(), block)
        except Exception as error:
            if block.peer_failed or isinstance(error, _Notice):
                self._drain()
                return _Notice()
            if is_lost_peer(error):
                raise
            error.add_note(f"Raised in {self._where}.")
            # Peers with this item may be in a collective, which only this rank's exit would end.
            if len(self._pipeline.peers) > len(self._topology.batch_ranks):
                raise
            self._drain()
            return error
        return None

    def _take(self, step: Step, block: Block) -> None:
        action = step.action
        if step.do is Do.SEND:
            self._line.send(step.peer, self._inputs.pop(action))
        elif step.do is Do.RECEIVE:
            if (message := self._line.receive(step.peer)) is None:
                raise _Notice
            self._inputs[action] = message
        else:
            output = self._compute(action, self._inputs.pop(action, None))
            block.next_round()  # the stage's ranks finish their transfers before any sends
            stages = len(self._pipeline.stages.holders)
            if following := action.following(stages, training=self._training):
                self._inputs[following] = output

    def _compute(self, action: Action, received: Message | None) -> Message:
        index, stage = action.round * self._assignment.shares + self._assignment.first, action.stage
        if index >= len(self._items):
            return Message(None)
        if AuditedRound.open:
            AuditedRound.open.begin_item(index)
        direction = "backward" if action.backward else "forward"
        self._where = f"the {direction} pass of micro-batch {index}, on pipeline stage {stage}"
        for session in self._sessions:
            session.enter_stage(stage)
        with contextlib.ExitStack() as stack:
            self._assignment.in_item = True
            stack.callback(setattr, self._assignment, "in_item", False)
            item = self._items[index]
            stack.enter_context(self._passes.states.of(stage, item, backward=action.backward))
            if action.backward:
                return self._passes.backward(stage, index, received)
            stack.enter_context(seeded(self._seed * loop.SEED_STRIDE + index))
            return self._passes.forward(stage, index, functools.partial(self._run, item), received)

    def _drain(self) -> None:
        """See Note [A failed stage]."""
        for session in self._sessions:
            session.recover()
        arrived = list(self._inputs.values())
        for step in self._steps:
            if step.do is Do.SEND:
                self._line.send(step.peer, None)
            elif step.do is Do.RECEIVE and (message := self._line.receive(step.peer)):
                arrived.append(message)
        for message in arrived:
            message.arrival.wait()

    def _raise(self, failure: Exception | None) -> None:
        own = None if isinstance(failure, _Notice) else failure
        reports = self._everyone.gather(own and f"{self._where}: {type(own).__name__}: {own}")
        if own is not None:
            raise own
        rank, report = next(p for p in zip(self._everyone.ranks, reports, strict=True) if p[1])
        raise PeerError(
            f"Rank {rank} raised an exception in {report}\n"
            "Its output has the traceback. To go on, clear the gradients on all ranks."
        )

    def _conclude(self, changes: Changes) -> list[Any]:
        """Give all ranks the losses and the buffers."""
        pipeline, passes = self._pipeline, self._passes
        results = trees.map_tensors(Tensor.clone, passes.results)
        final = pipeline.stages.holders[-1]
        if pipeline.place == final and self._assignment.shares > 1:
            shares = gather_values(self._among_shares(), results)
            results = {index: result for share in shares for index, result in share.items()}
        # The transport that has carried the activations.
        line = open_transport("p2p", pipeline.line, current_device(), "pipeline")
        results = gather_values(line, results)[final]
        problems, reports = zip(*line.group.gather((passes.problem(), changes)), strict=True)
        problem = next(filter(None, problems), None)
        if len(pipeline.peers) > 1 and self._everyone.any(problem is not None):
            problem = next(filter(None, self._everyone.gather(problem)))
        if problem is not None:
            raise RuntimeError(problem)
        passes.states.adopt([*reports[:final], *reports[final + 1 :], reports[final]])
        for param in self._absent if self._training else ():
            if param.requires_grad and param.grad is None:
                param.grad = Absent.like(param, param.device, f"the gradient of {param.origin}")
        return [result for _, result in sorted(results.items())]

    def _among_shares(self) -> Transport:
        """The engine's own, so that no communicator is opened for the losses."""
        config = self._engines[0].config
        ranks = self._topology.batch_ranks
        return open_transport(config.settings.transport, ranks, config.device, "engine")

    def _describe(self, place: int) -> str:
        everyone, width = self._pipeline.everyone, len(self._pipeline.peers)
        stages = [str(s) for s, at in enumerate(self._pipeline.stages.holders) if at == place]
        ranks = name_ranks(everyone[place * width : (place + 1) * width])
        return f"stage{'s' * (len(stages) > 1)} {' and '.join(stages)} on {ranks}"


@contextlib.contextmanager
def _absent_in_compute_dtype(engines: list[Engine]) -> Iterator[None]:
    """Models make masks and rotary tables in the dtype of the embedding's output."""
    changed: dict[Tensor, torch.dtype] = {}
    for module, unit, _ in (member for engine in engines for member in engine.members()):
        if (dtype := unit.precision.compute) is not None:
            for param in module.parameters(recurse=False):
                if isinstance(param, Absent) and param.is_floating_point():
                    changed.setdefault(param, param.dtype)
                    param.data = param.detach().to(dtype)
    try:
        yield
    finally:
        for absent, dtype in changed.items():
            absent.data = absent.detach().to(dtype)
