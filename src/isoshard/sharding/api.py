"""`shard`, and the checks that it makes before it changes anything."""

import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from isoshard.parallel import steps
from isoshard.runtime import internals, marks
from isoshard.runtime.absent import Absent, holder_of
from isoshard.runtime.errors import MismatchError
from isoshard.runtime.marks import CLAIM
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.core.session import Session
from isoshard.sharding.core.settings import DEFAULT_BUCKET_BYTES, STAGES, Controls, Settings
from isoshard.sharding.core.topology import Topology
from isoshard.sharding.module import fp8, methods, packed, whole
from isoshard.sharding.module import units as unit_rules
from isoshard.sharding.module.engine import Engine, engines_of
from isoshard.sharding.module.managed import state_of
from isoshard.sharding.module.optimizers import ShardGuard
from isoshard.sharding.module.partition import Partition, join
from isoshard.sharding.module.units import Precisions, Units
from isoshard.tensor.optimizers import StepHooks
from isoshard.transport import Group, Name

Model = TypeVar("Model", bound=nn.Module)
Ignored = Iterable[Tensor | nn.Module]
# For each buffer, where modules hold it: their table, its key there, and its full name.
Buffers = dict[Tensor, list[tuple[dict[str, Any], str, str]]]


def shard(
    model: Model,
    *,
    units: Units = None,
    mesh: DeviceMesh | None = None,
    stage: int = 3,
    reduce: Literal["mean", "sum"] = "mean",
    exact: bool = False,
    transport: Name = "auto",
    precision: Precisions = None,
    offload: bool = False,
    ignore: Ignored = (),
    bucket_bytes: int = DEFAULT_BUCKET_BYTES,
) -> Model:
    """Spread `model` over the ranks, in place, starting from the first rank's weights and buffers.

    The other ranks may build it on `meta`.

    Args:
        units: The modules whose parameters are gathered together: modules, classes or a
            predicate. By default, the repeated blocks. The model itself holds the rest.
        mesh: From `isoshard.mesh`. By default that of the model's converted or sharded parts, or
            else all ranks shard.
        stage: 0 replicates; 1 shards the optimizer's state; 2 also gradients; 3 also parameters.
        reduce: Whether ranks' gradients are averaged or summed, outside `microbatches`.
        exact: Add gradients in the order that one process would, to get its bits.
        transport: How bytes move. "auto" picks the fastest that can be used.
        precision: A `Precision`, or a dict from modules or classes to one.
        offload: Keep shards, their gradients and so the optimizer's state on the host.
        ignore: Parameters or modules to leave whole and unsynchronised.
        bucket_bytes: Neighbouring units travel together while they total no more than this.
    """
    _require_module(model)
    settings = Settings(
        stage=stage,
        reduce=reduce,
        exact=exact,
        transport=transport,
        offload=offload,
        bucket_bytes=bucket_bytes,
    )
    chosen = unit_rules.choose(model, units)
    start(prepare([model], chosen, precision, listed(ignore), mesh, settings), Controls())
    return model


def check(
    model: nn.Module, arguments: Mapping[str, Any], *, divides_products: bool = False
) -> None:
    """Raise for arguments that `shard` would refuse on any mesh. Nothing is sent or changed."""
    _require_module(model)
    if unknown := arguments.keys() - list(inspect.signature(shard).parameters):
        raise TypeError(f"`{min(unknown)}` is neither a part of a layout nor a setting of shard.")
    Settings(**{f.name: arguments[f.name] for f in fields(Settings) if f.name in arguments})
    unit_rules.choose(model, arguments.get("units"))
    precisions = unit_rules.precisions(model, arguments.get("precision"))
    if divides_products and precisions[model].matmul_format:
        raise ValueError(
            "matmul_format can't be combined with tensor or context parallelism, which would "
            "change the operands' scales. Use data or pipeline parallelism, or leave it out."
        )
    _ignored_parameters([model], listed(arguments.get("ignore", ())))
    _check_root(model)


def listed(ignore: Ignored | nn.Module) -> list[Tensor | nn.Module]:
    return [ignore] if isinstance(ignore, nn.Module | Tensor) else list(ignore)


class Prepared(NamedTuple):
    """A call that all ranks have checked and agree on. No weight has been sharded yet."""

    partition: Partition
    topology: Topology
    settings: Settings
    buffers: Buffers
    on_meta: set[str]  # names, on the first rank. Other ranks' tensors may be there in any case


def prepare(
    roots: Sequence[nn.Module],
    units: Sequence[nn.Module],
    precision: Precisions,
    ignore: Ignored,
    mesh: DeviceMesh | None,
    settings: Settings,
) -> Prepared:
    for root in roots:
        _check_root(root)
    precisions = {k: v for root in roots for k, v in unit_rules.precisions(root, precision).items()}
    ignored = _ignored_parameters(roots, ignore)
    if mesh is None:
        mesh = marks.remembered_mesh(roots[0])
    topology = Topology.of(mesh, offload=settings.offload)
    holders = (holder_of(param) for root in roots for param in root.parameters())
    if (holder := next(filter(None, holders), None)) and set(topology.ranks) - set(holder.peers):
        raise ValueError(
            "Each of this model's parameters belongs to one pipeline stage, and this mesh would "
            "shard it over several. Pass the mesh that pipeline_parallel was given, or none."
        )
    Group.of(topology.grid.ranks)  # first, so that any culprit in the mesh can be named
    with packed.packing(roots, ignored, topology.device):
        partition = Partition(roots, units, precisions, ignored)
        partition.find_experts(len(topology.shard_ranks))
        prepared = Prepared(partition, topology, settings, _buffers(partition, ignore), set())
        session = Session.of(topology.ranks)
        session.meet("shard")
        named = [(spec.name, original) for spec, original in partition.originals.items()]
        named += [(sites[0][2], buffer) for buffer, sites in prepared.buffers.items()]
        prepared.on_meta.update(session.group.broadcast({n for n, t in named if t.is_meta}))
        _compare(prepared, session.group)
        for spec, original in partition.originals.items():
            spec.is_meta = spec.name in prepared.on_meta
            _check_parameter(spec.name, original, topology)
        fp8.check(roots, partition.originals, topology)
        for root in roots:
            steps.check_batches(root, topology.batch_ranks)
        topology.route(settings.transport, sharded=STAGES[settings.stage].shards)
    return prepared


def start(prepared: Prepared, controls: Controls) -> None:
    partition, topology, settings, buffers, on_meta = prepared
    device, roots = topology.device, partition.roots

    def first_ranks(state: ParamState, original: Tensor) -> Tensor | None:
        return None if state.is_meta else state.own_rows(whole.broadcast(state, original))

    topology.connect(settings.transport, sharded=STAGES[settings.stage].shards)
    engine = Engine(partition, topology, settings, controls, first_ranks)
    everyone = topology.route(settings.transport, sharded=False).everyone
    for buffer, sites in buffers.items():
        if sites[0][2] not in on_meta:
            own = torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.detach()
            values = own.to(device, copy=True, memory_format=torch.contiguous_format)
            if values.numel() and not values.is_sparse:
                everyone.broadcast(values.view(-1))
            if buffer.device == device and buffer.is_contiguous():
                buffer.detach().copy_(values)
            else:  # an expanded buffer can't be written
                for table, key, _ in sites:
                    table[key] = values
    for root in roots:
        for inner in engines_of(root):
            inner.is_outermost = False
        marks.remember_mesh(root, topology.mesh)
    if len(roots) == 1:
        for name, param in roots[0].named_parameters():
            if state := state_of(param):
                state.name = name
    methods.attach(engine)
    StepHooks.install().guard_class = ShardGuard
    _warn_if_inexact(engine)


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"shard takes an nn.Module; got a {type(model).__name__}.")


def _check_root(root: nn.Module) -> None:
    if CLAIM in vars(root):
        raise ValueError(
            f"This {type(root).__name__} is already sharded. Shard each module once, and "
            "children before their parents."
        )
    for name, param in root.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"`{name}` belongs to a lazy module. Run one forward pass first.")


def _ignored_parameters(roots: Sequence[nn.Module], ignore: Ignored) -> set[Tensor]:
    inside = {id(each) for root in roots for each in (*root.modules(), *root.parameters())}
    for each in ignore:
        if id(each) not in inside:
            raise ValueError(
                f"ignore names a {type(each).__name__} that is not one of the model's parameters "
                "or modules. Choose from `model.parameters()` and `model.modules()`."
            )
    groups = (each.parameters() if isinstance(each, nn.Module) else [each] for each in ignore)
    ignored = set(itertools.chain.from_iterable(groups))
    if any(param.requires_grad and holder_of(param) for param in ignored):
        raise ValueError("A pipeline's parameters can be passed to `ignore` only if frozen.")
    return ignored | {p for root in roots for p in root.parameters() if isinstance(p, Absent)}


def _buffers(partition: Partition, ignore: Ignored) -> Buffers:
    ignored = {m for each in ignore if isinstance(each, nn.Module) for m in each.modules()}
    names = {module: name for root in partition.roots for name, module in root.named_modules()}
    found: Buffers = {}
    for module, name in names.items():
        table = internals.buffer_table(module)
        for key, buffer in table.items():
            if buffer is not None and module not in ignored and CLAIM not in vars(module):
                found.setdefault(buffer, []).append((table, key, join(name, key)))
    return found


def _compare(prepared: Prepared, group: Group) -> None:
    """Raise on all ranks if they differ in anything that decides what is sent."""

    def tensor(name: str, values: Tensor) -> str:
        place = " on meta" if values.is_meta and name in on_meta else ""
        return f"`{name}` of shape {list(values.shape)} and dtype {values.dtype}{place}"

    partition, topology, settings, buffers, on_meta = prepared
    facts = [tensor(spec.name, original) for spec, original in partition.originals.items()]
    facts += [f"the buffer {tensor(sites[0][2], buffer)}" for buffer, sites in buffers.items()]
    facts += [f"`{spec.name}` with strides {spec.strides}" for spec in partition.originals]
    layers = dict.fromkeys(filter(None, (spec.experts for spec in partition.originals)))
    facts += [f"the experts `{layer.name}` of size {layer.size}" for layer in layers]
    facts += [f"{name}={value!r}" for name, value in vars(settings).items()]
    facts += [
        f"the unit `{unit.name}` of {len(partition.uses[unit])} parameters, {unit.precision}"
        for unit in partition.units
    ]
    facts.append(f"the mesh {topology.grid.sizes}")
    if difference := group.first_difference(facts):
        raise MismatchError(
            f"Ranks differ in what they shard: {difference}. Build the same model, and pass the "
            "same arguments, on all ranks; or `ignore` the parameters that differ."
        )


def _check_parameter(name: str, original: Tensor, topology: Topology) -> None:
    split = marks.split_of(original)
    ordinary = type(original) is nn.Parameter or split is not None
    if isinstance(original, DTensor) and split is None:
        problem = "is already a DTensor. Use isoshard.tensor_parallel, or pass it to `ignore`"
    elif not (ordinary or internals.faking()) or original.layout is not torch.strided:
        problem = (
            f"is a {type(original).__name__} with layout {original.layout}. Pass it to `ignore`"
        )
    elif split and len(set(split.ranks) & set(topology.ranks)) > 1:
        problem = (
            "is a tensor-parallel slice, and differs between the ranks that would shard it. Pass "
            "the mesh whose tensor axis it is split over"
        )
    else:
        return
    raise ValueError(f"Can't shard `{name}`: it {problem}.")


def _warn_if_inexact(engine: Engine) -> None:
    if not engine.config.settings.exact:
        return
    warn = engine.session.executor.warn_inexact
    if any(unit.precision.reduce_format for unit in engine.units):
        warn("format", "reduce_format compresses each rank's gradients its own way.")
    splits = [marks.split_of(managed.state.param) for managed in engine.params]
    if any(split and len(split.ranks) > 1 and not split.strips for split in splits):
        warn("tensor", "tensor parallelism adds in its own order, unless you give it `slices`.")
    is_sliced = any(marks.CONTEXT_SLICES in managed.state.attributes for managed in engine.params)
    if engine.config.topology.grid.sizes["context"] > 1 and not is_sliced:
        warn("context", "context parallelism adds in its own order, without `context_slices`.")
    if not engine.session.group.all_equal((torch.__version__, torch.get_num_threads())):
        warn("ranks", "ranks differ in their torch build or thread count.")
