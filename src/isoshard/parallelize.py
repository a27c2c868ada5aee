"""`parallelize`: check a whole layout, and then convert the model, in the one right order.

`import isoshard` loads this module, or else a later import would put the module in the function's
place. So whatever needs torch is imported inside the functions.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from isoshard.layout.spec import Layout

if TYPE_CHECKING:
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh

    from isoshard.parallel.expert import Model, Selector
    from isoshard.parallel.plans import Plan


def parallelize(
    model: Model,
    *,
    pipeline: int = 1,
    replicate: int = 1,
    context: int = 1,
    tensor: int = 1,
    experts: bool | Selector | Iterable[Selector] = False,
    sequence_parallel: bool = False,
    slices: int | None = None,
    context_slices: int | None = None,
    plan: Plan | None = None,
    schedule: Literal["1f1b", "interleaved"] = "1f1b",
    **settings: Any,
) -> Model:
    """Spread `model` over all the ranks, in place. Those that the sizes leave over shard it.

    Args:
        pipeline, replicate, context, tensor: The number of ranks on each axis.
        experts: True for those of a transformers model, or else as for `expert_parallel`.
        sequence_parallel, slices, plan: As for `tensor_parallel`.
        context_slices: The `slices` of `context_parallel`.
        schedule: As for `pipeline_parallel`.
        settings: Those of `shard`.
    """
    from isoshard.parallel import context as contexts
    from isoshard.parallel import expert, plans, steps
    from isoshard.parallel.pipeline import convert as pipelines
    from isoshard.sharding import api

    settings = {name: _reusable(value) for name, value in settings.items()}
    selectors = None if isinstance(experts, bool) else _reusable(experts)
    layout = Layout(
        pipeline=pipeline,
        replicate=replicate,
        context=context,
        tensor=tensor,
        stage=settings.get("stage", 3),
        interleave=schedule == "interleaved",
        expert_parallel=experts is True or selectors is not None,
        sequence_parallel=sequence_parallel,
        slices=slices,
        context_slices=context_slices,
    )

    # Nothing changes until all of these pass. `tensor_parallel` runs first, and checks itself.
    api.check(model, settings, divides_products=layout.cuts_layers or layout.context > 1)
    mesh = steps.mesh_for(model, layout, settings.pop("mesh", None))
    if layout.cuts_tokens:
        contexts.check(model)
    if plan is not None:  # on one rank too, so that a laptop finds a mistake in it
        plans.resolve(model, plan)
    if layout.expert_parallel:
        expert.find(model, selectors, size=None)
    pipelines.check(model, layout.pipeline, schedule)

    names: dict[Any, str] = {param: name for name, param in model.named_parameters()}
    convert(model, layout, mesh, plan, selectors)
    # A pipeline has replaced other stages' parameters.
    ignored = api.listed(settings.pop("ignore", ()))
    ignored = [model.get_parameter(names[each]) if each in names else each for each in ignored]
    return api.shard(model, mesh=mesh, ignore=ignored, **settings)


def convert(
    model: nn.Module,
    layout: Layout,
    mesh: DeviceMesh | None,
    plan: Plan | None,
    experts: Selector | Iterable[Selector] | None = None,
) -> None:
    """All that comes before `shard`."""
    from isoshard import parallel

    if layout.cuts_layers:
        parallel.tensor_parallel(
            model,
            mesh=mesh,
            plan=plan,
            sequence_parallel=layout.sequence_parallel,
            slices=layout.slices,
        )
    if layout.cuts_tokens:
        parallel.context_parallel(model, mesh=mesh, slices=layout.context_slices)
    if layout.expert_parallel:
        parallel.expert_parallel(model, mesh=mesh, experts=experts)
    if layout.pipeline > 1:
        schedule: Any = "interleaved" if layout.interleave else "1f1b"
        parallel.pipeline_parallel(model, mesh=mesh, schedule=schedule)


def _reusable(value: Any) -> Any:
    """A check must not use up a generator, such as `module.parameters()`."""
    return list(value) if isinstance(value, Iterator) else value
