"""`pipeline_parallel`: keep this rank's stages, and leave placeholders for the rest."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from isoshard.parallel import root, sequence, steps
from isoshard.parallel.borders import Border, border_around
from isoshard.parallel.pipeline.call import Gate
from isoshard.parallel.pipeline.stages import CHUNKS, Stages, divide
from isoshard.parallel.pipeline.state import History
from isoshard.runtime import internals, marks, versions, wrapping
from isoshard.runtime.absent import HOLDER, Absent, Holder
from isoshard.runtime.device import init
from isoshard.tensor.optimizers import StepHooks
from isoshard.transport import Group

Model = TypeVar("Model", bound=nn.Module)

_PIPELINE = "_isoshard_pipeline"


def pipeline_parallel(
    model: Model,
    *,
    mesh: DeviceMesh | None = None,
    split: Sequence[int] | None = None,
    schedule: Literal["1f1b", "interleaved"] = "1f1b",
) -> Model:
    """Divide the model's repeated blocks between the ranks of the pipeline axis, in place.

    Call this after other conversions and before `shard`, and run the model with `forward_backward`.
    Ranks keep their own weights, so build the model with one seed, or on `meta`. If only the first
    rank has real weights, the others get theirs from it.

    Args:
        mesh: From `isoshard.mesh(pipeline=...)`. By default the model's, or else all ranks.
        split: Each stage's number of blocks. By default their costs are balanced.
        schedule: Under "interleaved" each rank has several stages: two, unless `split` has more.
    """
    mesh = steps.mesh_with(model, "pipeline", mesh)
    check(model, 1, schedule)
    if split is not None and not isinstance(split, Sequence):
        raise TypeError(f"split lists each stage's number of blocks; got {split!r}.")
    versions.require_for(model)  # an older transformers would lose the routers' losses
    if (holders := _holders(mesh))[1:]:
        everyone = Group.of(holders[0].everyone)
        everyone.require_equal(
            (schedule, split, [(n, p.shape) for n, p in model.named_parameters()]),
            "Ranks passed different models or arguments to pipeline_parallel. Pass the same.",
        )
        _convert(model, Pipeline(divide(model, len(holders), schedule, split), holders))
        steps.record(model, "pipeline")
    marks.remember_mesh(model, mesh)
    return model


def check(model: nn.Module, ranks: int, schedule: str) -> None:
    """Raise if the model's blocks can't be divided between this many ranks."""
    if schedule not in CHUNKS:
        raise ValueError(f"schedule must be '1f1b' or 'interleaved'; got {schedule!r}.")
    if ranks > 1:
        versions.require_for(model)
        divide(model, ranks, schedule, None)


class Pipeline:
    """A divided model's stages. It refers to modules by name, and so survives `deepcopy`."""

    def __init__(self, stages: Stages, holders: list[Holder]) -> None:
        self.stages, self.holders = stages, holders
        _, self.line, self.peers, self.everyone = holders[0]
        self.border: Border | None = None  # tensor parallelism's
        self.history = History()
        self.place = self.line.index(dist.get_rank())

    def mark(self, model: nn.Module) -> None:
        """Say on each parameter who holds it. Raises for one that was added since."""
        for path, module in model.named_modules():
            for key, param in internals.parameter_table(module).items():
                if param is None or HOLDER in vars(param):
                    continue
                name = f"{path}.{key}".lstrip(".")
                if self.stages.params.get(name) != self.place:
                    raise RuntimeError(
                        f"`{name}` was added or replaced after pipeline_parallel, and so is on no "
                        "stage. Finish the model, adapters included, before you divide it."
                    )
                _set_holder(param, self.holders[self.place])

    def after_conversion(self, model: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)  # `to_empty` makes new parameters
        self.mark(model)
        return result


def pipeline_of(model: nn.Module) -> tuple[Pipeline, nn.Module] | None:
    """The pipeline in `model`, and the module that was divided."""
    found = [(vars(m)[_PIPELINE], m) for m in model.modules() if _PIPELINE in vars(m)]
    if len(found) > 1:
        raise ValueError("This model has several pipelines in it. Divide it with one call.")
    return found[0] if found else None


def _holders(mesh: DeviceMesh) -> list[Holder]:
    if "pipeline" not in (names := mesh.mesh_dim_names or ()):
        return []
    with internals.real_tensors():
        grid = mesh.mesh.movedim(names.index("pipeline"), 0)
        rows = grid.reshape(len(grid), -1).tolist()
    peers = next(row for row in rows if dist.get_rank() in row)
    line = tuple(row[peers.index(dist.get_rank())] for row in rows)
    everyone = tuple(rank for row in rows for rank in row)
    return [Holder(index, line, tuple(peers), everyone) for index in range(len(rows))]


def _convert(model: nn.Module, pipeline: Pipeline) -> None:
    stages, device = pipeline.stages, init()
    pipeline.border = next(filter(None, map(border_around, model.modules())), None)
    line = Group.of(pipeline.line)
    for name, tensor, kinds in root.real_on_first(model, line):
        if "meta" in kinds:
            is_mine = stages.params.get(name, pipeline.place) == pipeline.place
            root.broadcast(tensor, line, kinds[0] if is_mine else "meta")
    placeholders: dict[Tensor, Tensor] = {}
    for path, module in model.named_modules():
        for key, param in (table := internals.parameter_table(module)).items():
            name = f"{path}.{key}".lstrip(".")
            if param is not None and (place := stages.params[name]) != pipeline.place:
                if param not in placeholders:
                    placeholders[param] = _placeholder(param, name, pipeline.holders[place], device)
                table[key] = placeholders[param]
        if (home := stages.modules.get(path)) is not None:
            vars(module)[HOLDER] = pipeline.holders[home]
            if home != pipeline.place:
                wrapping.unwrap(module)  # tensor parallelism's wrappers would communicate
    for stage in range(len(stages.holders)):
        sequence.restack([model.get_submodule(n) for n, s in stages.blocks.items() if s == stage])
    for name in stages.parts:
        Gate(stages, name).attach(model.get_submodule(name))
    vars(model)[_PIPELINE] = pipeline
    wrapping.wrap(model, pipeline.after_conversion, method=internals.CONVERT_METHOD)
    pipeline.mark(model)
    StepHooks.install()


def _placeholder(param: Tensor, name: str, holder: Holder, device: torch.device) -> Tensor:
    """It has the whole tensor's shape, even if the parameter is a tensor-parallel slice."""
    whole = torch.empty(param.shape, dtype=param.dtype, device="meta")
    placeholder = nn.Parameter(Absent.like(whole, device, f"`{name}`"), param.requires_grad)
    vars(placeholder)[HOLDER] = holder
    return placeholder


def _set_holder(param: Tensor, holder: Holder) -> None:
    vars(param)[HOLDER] = holder
    if type(param) is nn.Parameter:
        vars(param)["__deepcopy__"] = None  # Parameter's own drops attributes
