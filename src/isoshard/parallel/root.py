"""What `tensor_parallel` and `context_parallel` both do to the model as a whole."""

import warnings
import weakref
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from isoshard.parallel import collectives, randomness, slices
from isoshard.runtime import internals, marks, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.device import current_job, init
from isoshard.runtime.errors import ExactnessWarning, MismatchError
from isoshard.runtime.mesh import mesh as new_mesh
from isoshard.runtime.wrapping import Call, handlers, wrap
from isoshard.transport import Group

_SAMPLE = 1024


def group_on(model: nn.Module, mesh: DeviceMesh | None, axis: str) -> tuple[DeviceMesh, Group]:
    """Check that the model can be spread over this axis, and return its ranks."""
    call = f"{axis}_parallel"
    if not isinstance(model, nn.Module):
        raise TypeError(f"{call} takes an nn.Module; got a {type(model).__name__}.")
    if any(marks.CLAIM in vars(module) for module in model.modules()):
        raise ValueError(f"This model is already sharded. Call {call} first, and shard after it.")
    done = {h.axis for m in model.modules() for h in handlers(m) if isinstance(h, _Root)}
    if done & {axis, "context"}:
        raise ValueError(
            f"This model is already {'- and '.join(sorted(done))}-parallel. Call tensor_parallel, "
            "context_parallel and shard in that order, each at most once."
        )
    if mesh is None and (mesh := marks.remembered_mesh(model)) is None:
        mesh = current_job().once(("mesh", axis), lambda: new_mesh(shard=1, **{axis: -1}))
    if not isinstance(mesh, DeviceMesh) or axis not in (mesh.mesh_dim_names or ()):
        raise ValueError(f"{call} needs a mesh from isoshard.mesh({axis}=...); got {mesh!r}.")
    if mesh.get_coordinate() is None:
        raise ValueError(f"Rank {dist.get_rank()} is not in the mesh. Pass one that has it.")
    with internals.real_tensors():
        dim = (mesh.mesh_dim_names or ()).index(axis)
        rows = mesh.mesh.movedim(dim, -1).reshape(-1, mesh.size(dim)).tolist()
    group = Group.of(next(row for row in rows if dist.get_rank() in row))
    splits = filter(None, map(marks.split_of, model.parameters()))
    if axis == "context" and group.size > 1 and any(split.strips for split in splits):
        warn_of_split_tokens("context_parallel")
    return mesh, group


def warn_of_split_tokens(option: str) -> None:
    """Strips fix the order of sums over features, and not of those over tokens."""
    warnings.warn(
        f"slices: with {option}, sums over tokens depend on how the ranks divide them. Results "
        f"are right, but may differ in their last bits between layouts. Leave {option} off for "
        "the same bits.",
        ExactnessWarning,
        stacklevel=3,
    )


class OptimizerWatch:
    """Warns of a stock optimizer whose step on strips depends on the rank count."""

    def __init__(self) -> None:
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.close = register_optimizer_step_pre_hook(self._before_step).remove

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer in self._seen or type(optimizer).__module__.startswith("isoshard."):
            return
        self._seen.add(optimizer)
        if any(marks.tails_matter(p, own) for own in optimizer.param_groups for p in own["params"]):
            name = type(optimizer).__name__
            warnings.warn(
                f"slices: on the CPU, {name} rounds a slice's last elements differently if it is "
                "fused or has 16-bit weights. For the same bits on any rank count, use "
                f"isoshard.ShardedOptimizer(params, {name}, ...).",
                ExactnessWarning,
                stacklevel=4,
            )


def compare(model: nn.Module, group: Group, options: object) -> None:
    """Raise on all ranks if they differ in their model or their arguments."""
    facts = [f"the arguments {options}"]
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        facts.append(f"`{name}` of shape {list(tensor.shape)}, {tensor.dtype}")
        facts[-1] += " on meta" * tensor.is_meta
    if difference := group.first_difference(facts):
        raise MismatchError(
            f"Ranks differ in what they convert: {difference}. Build the same model, and pass the "
            "same arguments, on all ranks."
        )


def broadcast(model: nn.Module, group: Group) -> None:
    """Start from the first rank's weights and buffers. Slices that differ by design stay."""
    device = init()
    transport = collectives.transport(group, device)
    for tensor in (*model.parameters(), *model.buffers()):
        split = marks.split_of(tensor)
        if tensor.is_meta or not tensor.numel() or (split and split.ranks == group.ranks):
            continue
        local = marks.local(tensor).detach()
        values = local.to(device).contiguous()
        transport.broadcast(values.view(-1))
        local.copy_(values)


def check_calls(model: nn.Module, group: Group, axis: str) -> None:
    """From now on, check at each call that the ranks were given the same inputs."""
    wrap(model, _Root(group, axis))


def refuse_outputs(module: nn.Module, kwargs: dict[str, Any], *options: str) -> None:
    """Hugging Face models collect these from inside, where each rank has only its own part."""
    for option in options:
        if kwargs.get(option) or (
            kwargs.get(option) is None and getattr(vars(module).get("config"), option, False)
        ):
            raise ValueError(
                f"{option} would give only this rank's heads or tokens. Turn it off, or run a "
                "model that has the weights of isoshard.full_state_dict(model)."
            )


class _Root:
    def __init__(self, group: Group, axis: str) -> None:
        self.axis = axis
        self._group = group
        self._called = False

    def __call__(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        refuse_outputs(module, kwargs, "output_attentions")
        self._check(list(trees.tensors((args, kwargs))))
        output = call(*args, **kwargs)
        slices.running.last_whole = None
        return output

    @never_compiled
    def _check(self, inputs: list[Tensor]) -> None:
        group = self._group
        batches, _ = group.table(self._digest(inputs), 0)
        if slices.GATHERING in batches:
            raise MismatchError(
                f"Rank {group.ranks[batches.index(slices.GATHERING)]} is computing with a whole "
                "tensor-parallel weight or gradient, such as its norm, and this rank is not. Do "
                "that on every rank, and print or save on one."
            )
        if len(set(batches)) > 1:
            raise MismatchError(
                f"The {self.axis}-parallel ranks {list(group.ranks)} were given different inputs. "
                "They share one computation: choose the batch by the data-parallel rank alone, "
                "as isoshard.microbatches does."
            )
        self._called = True
        randomness.agree(group)

    def _digest(self, tensors: list[Tensor]) -> int:
        """Reading values would synchronize with an accelerator, so there it is done only once."""
        samples = [
            _sample(t)
            for t in tensors
            if t.layout is torch.strided and t.numel() and not (t.is_meta or internals.faking())
            if t.is_cpu or not self._called
        ]
        return zlib.crc32(repr([t.shape for t in tensors]).encode(), randomness.digest(samples))


def _sample(tensor: Tensor) -> Tensor:
    values = marks.local(tensor).detach().flatten()[:: tensor.numel() // _SAMPLE + 1].cpu()
    return internals.as_bytes(values.contiguous())
