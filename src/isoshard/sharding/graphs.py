"""`forward_backward(graph=True)`: a step's passes and transfers, captured once and then replayed.

One graph holds all of a rank's micro-batches, so its kernels are an eager step's at every stage.
NCCL needs all ranks to capture and to replay together, so they agree before each step.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from isoshard.parallel.pipeline import loss_in, pipeline_of
from isoshard.runtime import internals, streams, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.seeding import generator_states
from isoshard.sharding import loop
from isoshard.sharding.access import as_parameter
from isoshard.sharding.core import capture
from isoshard.sharding.core.segment import KeptGradients
from isoshard.sharding.meeting import together
from isoshard.sharding.module.engine import Engine
from isoshard.sharding.module.managed import state_of

LossFunction = Callable[[Any, Any], Any]

# Like steps that run eagerly first. In them the schedule is learned, and kernels are compiled.
WARM_STEPS = 3
# A warning comes after this many steps with no replay.
PATIENCE = 20
_SIMPLE = (bool, int, float, str, type(None))
_HOLDERS = (dict, list, tuple, set, nn.Module)
_CALL = "forward_backward(graph=True)"
# Why a step runs eagerly.
_CAUSES = (
    "",
    "loss_fn is a new function. Define it once, and put whatever changes in the batches",
    "the batches differ in their number, their shapes, or values that are not tensors",
    "the model's attributes or frozen parameters change, or variables that loss_fn encloses",
    "`.grad` is not None when a step starts. Call zero_grad() with set_to_none=True",
    "a gradient of the last step is still referred to. Clone it, or delete the reference",
)
_HAS_GRADIENTS, _HELD = 4, 5


class _StepArguments:
    """One call's arguments."""

    def __init__(
        self, model: nn.Module, engine: Engine, items: list[Any], loss_fn: LossFunction
    ) -> None:
        self.model, self.items, self.loss_fn = model, items, loss_fn
        self.device, topology = engine.config.device, engine.config.topology
        first = topology.grid.batch_index(dist.get_rank())
        self.mine = range(first, len(items), len(topology.batch_ranks))
        self.params = list(model.parameters())
        with internals.without_overrides():
            trains = torch.is_grad_enabled()
            self.trained = [param for param in self.params if trains and param.requires_grad]

    def inputs(self) -> dict[int, Any]:
        """Copies of this rank's items, on the device."""

        def copy(tensor: Tensor) -> Tensor:
            return _upload(tensor, torch.empty_like(tensor, device=self.device))

        return {index: trees.map_tensors(copy, self.items[index]) for index in self.mine}

    def run(self, inputs: dict[int, Any], seed: int | None, around: Callable[[int], Any]) -> Any:
        results = []
        with loop.microbatches(self.model, range(len(self.items)), seed=seed) as share:
            for index in share:
                with around(index):
                    result = self.loss_fn(self.model, inputs[index])
                    if torch.is_grad_enabled():
                        self._check_leaves(loss := loss_in(result))
                        loss.backward()
                results.append(trees.map_tensors(Tensor.detach, result))
        return results

    @contextlib.contextmanager
    def refusing_host_draws(self, index: int) -> Iterator[None]:
        def states() -> object:
            python, numpy, torchs = generator_states()
            return python, numpy, self.device.type != "cpu" and torchs[0]

        before = states()
        yield
        if states() != before:
            raise capture.refusal(
                f"batch {index} draws random numbers on the host, and every replay would repeat "
                "them. Draw them on the device, or put them in the batches."
            )

    def _check_leaves(self, loss: Tensor) -> None:
        """Only the model's own gradients are put back in `.grad` after a replay."""
        nodes, known = [loss.grad_fn], set(map(id, self.trained))
        seen = {None, *nodes}
        for node in filter(None, nodes):
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, Tensor) and id(as_parameter(leaf)) not in known:
                raise capture.refusal(
                    f"a tensor of shape {list(leaf.shape)} gets a gradient, and is not one of the "
                    "model's parameters. Put it in the model before sharding, or detach it."
                )
            new = {child for child, _ in node.next_functions} - seen
            seen |= new
            nodes += new


class _CapturedStep:
    """A captured step, and the tensors that its replays read and write."""

    def __init__(self, step: _StepArguments, key: object, *, seeded: bool) -> None:
        module = torch.get_device_module(step.device)
        self.key, inputs = key, step.inputs()
        # Listed now, since `loss_fn` may pop or replace an item's entries.
        self._places = list(trees.tensors(inputs))
        self._graph = graph = capture.graph_class(step.device)()
        # A generator can't be seeded during capture, but it can switch between states.
        generator = module.default_generators[step.device.index or 0]
        own_state = generator.graphsafe_get_state()
        self._states = {index: generator.clone_state() for index in step.mine if seeded}
        for state in self._states.values():
            graph.register_generator_state(state)

        @contextlib.contextmanager
        def seeding(index: int) -> Iterator[None]:
            generator.graphsafe_set_state(self._states.get(index, own_state))
            try:
                yield
            finally:
                generator.graphsafe_set_state(own_state)

        try:
            # Other threads, such as a data loader's, may go on using the device.
            with module.graph(graph, capture_error_mode="thread_local"):
                torch.clear_autocast_cache()  # or every replay would read casts from before
                self._results = step.run(inputs, None, seeding)
        except RuntimeError as error:
            error.add_note(
                f"{_CALL} was capturing a CUDA graph. In one, the host can't read or wait for the "
                "device, as `.item()`, a boolean index and a copy from the host do. Change that "
                "line, or leave `graph` out."
            )
            raise
        with internals.without_overrides():
            self._reached = [param for param in step.trained if param.grad is not None]
            gradients = [param.grad for param in self._reached]
            for param in self._reached:
                param.grad = None
        self.kept = KeptGradients(gradients)

    def replay(self, step: _StepArguments, seed: int | None) -> list[Any]:
        tensors = trees.tensors([step.items[index] for index in step.mine])
        for tensor, place in zip(tensors, self._places, strict=True):
            _upload(tensor, place)
        for index, state in self._states.items():
            state.manual_seed(int(seed or 0) * loop.SEED_STRIDE + index)
        self._graph.replay()
        with internals.without_overrides():
            for param, gradient in zip(self._reached, self.kept.gradients, strict=True):
                param.grad = gradient
        return self._results


class _Replayer:
    """Decides, alike on all ranks, whether a step runs eagerly, is captured or is replayed."""

    def __init__(self) -> None:
        self._graph: _CapturedStep | None = None
        self._key: tuple[object, ...] = ()  # of the last step
        self._alike = 0  # steps in a row that had that key
        self._misses = 0  # steps since the last replay of an earlier step's graph
        self._cause = 0  # the last one, as an index in `_CAUSES`

    def run(self, step: _StepArguments, engines: list[Engine], seed: int | None) -> list[Any]:
        group = together(_CALL, step.params)
        assert group is not None
        loop.check_same(group, step.items, seed)
        with group.agreed():
            _check(step, engines)
            key = step.loss_fn, (_describe_items(step), seed is None), _describe(step, engines)
        cause = self._cause_of_eagerness(step, key)
        fits = self._graph is not None and self._graph.key == key and cause < _HAS_GRADIENTS
        misfit, cause = group.highest([not fits, cause])
        self._key, self._alike = key, 0 if cause else self._alike + 1
        if self._graph is not None and not misfit:
            self._misses = 0
            return self._graph.replay(step, seed)
        self._count_miss(cause)
        if cause == _HELD or self._alike >= WARM_STEPS:
            self._graph = None
        if self._alike < WARM_STEPS:
            return step.run(step.inputs(), seed, step.refusing_host_draws)
        if capture.graph_class(step.device) is None:
            self._misses = 0
            return step.run(step.inputs(), seed, step.refusing_host_draws)
        self._graph = _CapturedStep(step, key, seeded=seed is not None)
        return self._graph.replay(step, seed)

    def _cause_of_eagerness(self, step: _StepArguments, key: tuple[object, ...]) -> int:
        with internals.without_overrides():
            if any(param.grad is not None for param in step.trained):
                return _HAS_GRADIENTS
            if step.trained and self._graph and not self._graph.kept.is_abandoned():
                return _HELD
        changes = [new != old for new, old in zip(key, self._key or key, strict=True)]
        return 1 + changes.index(True) if any(changes) else 0 if self._key else 1

    def _count_miss(self, cause: int) -> None:
        self._misses, self._cause = self._misses + 1, cause or self._cause
        if self._misses == PATIENCE:
            warnings.warn(
                f"{_CALL} has replayed none of the last {PATIENCE} steps, since "
                f"{_CAUSES[self._cause]}.",
                stacklevel=2,
            )


@never_compiled
def run(model: nn.Module, items: list[Any], loss_fn: LossFunction, seed: int | None) -> list[Any]:
    """This rank's results. They are valid until the next call."""
    loop.check_seed(seed)
    if pipeline_of(model) is not None:
        raise capture.refusal("a pipeline's stages exchange messages on the host. Leave graph out.")
    if not (engines := loop.recovered_engines(model)):
        raise capture.refusal("the model is not sharded. Call isoshard.shard, on one rank too.")
    engine = loop.widest_of(engines)
    if streams.capturing(engine.config.device):
        raise capture.refusal("graph=True makes a graph of its own. Leave it out inside yours.")
    engine.replayer = engine.replayer or _Replayer()
    return engine.replayer.run(_StepArguments(model, engine, items, loss_fn), engines, seed)


def _check(step: _StepArguments, engines: list[Engine]) -> None:
    for engine in engines:
        if block := engine.session.block:
            raise RuntimeError(f"{_CALL} can't be used inside `{block}`. Move it outside.")
        engine.check()
        capture.check(engine.buckets)
    for state in filter(None, map(state_of, step.trained)):
        if state.after_hooks:
            raise capture.refusal(
                f"a replay would skip the post-accumulate hook of `{state.name}`. Do its work "
                "after forward_backward."
            )


def _describe_items(step: _StepArguments) -> str:
    """All that a graph fixes of the items: everything but their tensors' values."""

    def form(tensor: Tensor) -> str:
        return f"{tensor.shape} {tensor.stride()} {tensor.dtype}"

    forms = [trees.map_tensors(form, item) for item in step.items]
    for leaf in trees.leaves(forms):
        if not isinstance(leaf, _SIMPLE):
            raise capture.refusal(
                f"a batch holds a {type(leaf).__name__}, whose changes a replay would miss. Make "
                "batches of tensors, in tuples, lists, dicts or dataclasses."
            )
    if any(next(trees.tensors(item), None) is None for item in step.items):
        raise capture.refusal(
            "a batch has no tensor, so every replay would see the same data. Pass the data itself."
        )
    return repr(forms)


def _describe(step: _StepArguments, engines: list[Engine]) -> list[object]:
    """What a graph fixes of the model, of `loss_fn` and of torch's modes, as far as we can see."""
    kind = step.device.type
    facts: list[object] = [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        list(map(id, step.trained)),
        [[bucket.number for bucket in engine.buckets] for engine in engines],
    ]
    # A method's object, and the variables of a closure. Globals can't be told from a loop's own.
    cells = getattr(step.loss_fn, "__closure__", None) or ()
    values: list[Any] = [step.model, step.loss_fn, getattr(step.loss_fn, "__self__", None)]
    for cell in cells:
        with contextlib.suppress(ValueError):  # it has no value yet
            values.append(cell.cell_contents)
    values += [internals.tensor_hooks(s.unsharded) for s in map(state_of, step.trained) if s]
    seen: set[int] = set()
    for value in values:  # which grows
        if type(value) in _SIMPLE:
            facts.append(value)
        elif isinstance(value, _HOLDERS):
            held: Any = vars(value).values() if isinstance(value, nn.Module) else value
            if held and id(value) not in seen:
                seen.add(id(value))
                facts += type(value), len(held)
                values += [*held, *held.values()] if isinstance(held, dict) else held
        elif type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided:
            by_value = value.is_cpu and kind != "cpu" and not value.ndim  # as kernels take it
            facts.append((WeakIdRef(value), value.data_ptr(), by_value and value.item()))
        elif not isinstance(value, MethodType):  # such as a config, a hook or a shard
            facts.append(id(value))
            facts += [x for x in getattr(value, "__dict__", {}).values() if type(x) in _SIMPLE]
    return facts


def _upload(tensor: Tensor, place: Tensor) -> Tensor:
    """Pageable memory is read before this returns. Pinned memory would be read after an edit."""
    return place.copy_(tensor, non_blocking=not tensor.is_pinned())
