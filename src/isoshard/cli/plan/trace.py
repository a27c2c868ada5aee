"""What one micro-batch asks of a rank, found by running the real model on fake tensors.

The model is cut as `parallelize` cuts it, so what that refuses is never planned.
Sharding and pipelines leave its arithmetic alone, and are worked out from the trace.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel

from isoshard.cli.plan import experts, faking
from isoshard.cli.plan.meter import Meter, MeteredTransport
from isoshard.cli.plan.spans import Recorder, Span, hollow_out, twins_in
from isoshard.cli.plan.workload import Workload
from isoshard.layout import axes
from isoshard.layout.cuts import Shape
from isoshard.layout.spec import Layout
from isoshard.parallelize import convert
from isoshard.runtime import internals, marks
from isoshard.runtime.device import current_job
from isoshard.train import llama, models
from isoshard.transport import Group


class WeightInfo(NamedTuple):
    name: str
    shape: Shape  # of this rank's slice
    block: str  # or "", for the root unit
    trained: bool
    is_head: bool  # its gradient is complete before backward reaches the blocks
    is_tied: bool
    dispatched: bool = False  # it has a row for each expert, and is never gathered


@dataclass(frozen=True, eq=False)
class ModelTrace:
    model: nn.Module  # uncut
    spans: list[Span]  # in the order of the forward pass
    weights: list[WeightInfo]
    fixed: int  # the bytes of buffers and inputs
    fused_loss: bool
    math_attention: bool  # which holds a score for every pair of tokens


def trace_whole(workload: Workload, on_loop: Callable[[], None]) -> ModelTrace:
    """The uncut model's trace, which also settles the loss and the kernels for all others."""
    for math in False, True:
        model, meter = workload.build(), Meter(on_loop)
        with _faking(workload, model, ranks=1, math=math), faking.RealIndices():
            fused = workload.job.fused_loss and workload.can_fuse_loss(model)
            recorder = Recorder(model, meter)
            with meter:
                spans = recorder.backward(workload.loss(model, fused=fused))
        for name, param in model.named_parameters():
            if internals.storage_identity(param) in meter.written:
                raise models.written_weight_error(workload.job.model, name)
        if not (meter.needs_math_attention and workload.job.device == "cuda"):
            break
    fixed = sum(t.nbytes for t in (*model.buffers(), *faking.tensors_in(workload.inputs)))
    return ModelTrace(model, spans, _weights(model, recorder), fixed, fused, math)


def trace_variant(workload: Workload, whole: ModelTrace, variant: Layout) -> ModelTrace:
    """`variant` has only the axes that change what a rank computes."""
    job, model, meter = workload.job, workload.build(), Meter()
    twins = twins_in(whole.spans)
    for name in twins.keys() - twins.values():
        hollow_out(model.get_submodule(name))
    with _faking(workload, model, variant.ranks, math=whole.math_attention):
        _cut(model, variant, meter, llama.TENSOR_PLAN if job.built_in else None)
        owned = experts.dispatch(model, meter, exact=job.exact) if variant.expert_parallel else ()
        recorder = Recorder(model, meter, twins)
        with faking.RealIndices(), meter:
            spans = recorder.backward(workload.loss(model, fused=whole.fused_loss))
    params, weights = dict(model.named_parameters(remove_duplicate=False)), []
    for weight in whole.weights:
        twin = twins.get(weight.block, weight.block)
        param = params[twin + weight.name.removeprefix(weight.block)]
        shape = tuple(marks.local(param).shape)
        weights.append(weight._replace(shape=shape, dispatched=param in owned))
    return replace(whole, spans=spans, weights=weights)


def _weights(model: nn.Module, recorder: Recorder) -> list[WeightInfo]:
    block_of: dict[Tensor, str] = {}
    for name, block in recorder.blocks.items():
        block_of |= {param: "" if param in block_of else name for param in block.parameters()}
    uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))
    return [
        WeightInfo(
            name,
            tuple(param.shape),
            block_of.get(param, ""),
            trained=param.requires_grad,
            is_head=param in recorder.heads,
            is_tied=uses[id(param)] > 1,
        )
        for name, param in model.named_parameters()
    ]


@contextmanager
def _faking(workload: Workload, model: nn.Module, ranks: int, *, math: bool) -> Iterator[None]:
    with (
        warnings.catch_warnings(action="ignore"),
        sdpa_kernel(SDPBackend.MATH) if math else nullcontext(),
        faking.fake_ranks(ranks),
        faking.fake_weights(model, getattr(torch, workload.job.dtype)),
    ):
        yield


def _cut(model: nn.Module, variant: Layout, meter: Meter, plan: dict[str, str] | None) -> None:
    with internals.real_tensors():  # on the CPU, even beside an accelerator
        sizes = 1, 1, variant.context, variant.tensor
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=axes.NAMES[1:])
        ranks = {a: dist.get_process_group_ranks(mesh.get_group(a)) for a in ("tensor", "context")}
    convert(model, replace(variant, expert_parallel=False), mesh, plan)
    for param in model.parameters():  # `shard` will add up the context ranks' gradients
        vars(param)[marks.MANAGED] = lambda: None
    opened = current_job().once("parallel transports", dict)  # see `collectives.transport`
    for axis, peers in ranks.items():
        opened[tuple(peers), "cpu", "auto"] = MeteredTransport(Group.of(peers), meter, axis)
