"""Where ranks begin and cease to do different work.

Note [Partial gradients]: inside a border, a tensor that all ranks hold has a *partial* gradient:
the true one is the sum over the ranks. That is so whatever the code does with the tensor, so
nobody has to know which parameters see only some heads or tokens. The border sums the gradients of
all that enters, parameters included, and counts those of its outputs once. Outside, gradients are
complete on every rank. A tensor that goes from one module's inside to another's, as shared keys and
values do, crosses nothing.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from isoshard.parallel import collectives, functional
from isoshard.parallel.audit import Audit, Doubts
from isoshard.parallel.collectives import wait
from isoshard.parallel.tokens import recomputing
from isoshard.runtime import internals, marks, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.wrapping import Call, handlers, wrap
from isoshard.tensor import ShardedTensor, rows, slices
from isoshard.transport import Group

LAYER = "_isoshard_layer"  # in the attributes of a layer that tensor parallelism has cut
_ENTERED = "_isoshard_entered"  # on a parameter's alias, whose gradient the border sums


def replace(tree: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply `change` to each tensor once, however often it appears."""
    changed: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in changed:
            changed[id(tensor)] = change(tensor)
        return changed[id(tensor)]

    return trees.map_tensors(once, tree)


class Border:
    """See Note [Partial gradients]."""

    def __init__(self, group: Group, *, splits_tokens: bool) -> None:
        self.group, self.splits_tokens, self.audit = group, splits_tokens, Audit()
        self.doubts = Doubts()

    def enter(self, tensor: Tensor, name: str) -> Tensor:
        if not tensor.requires_grad or self.audit.is_inside(tensor):
            return tensor
        return self.audit.mark(functional.copy(tensor, self.group), "enter", name)

    def leave(self, tensor: Tensor, name: str) -> Tensor:
        return self.audit.mark(functional.count_once(tensor, self.group), "leave", name)

    def call(
        self, name: str, call: Call, args: Any, kwargs: Any, enter: Callable[[Tensor], Tensor]
    ) -> Any:
        """`call` on entered arguments. What it adds to their lists and dicts stays inside."""
        given = (*args, *kwargs.values())
        pairs: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the one that is inside

        def note(tensor: Tensor) -> Tensor:
            inside = enter(tensor)
            pairs[id(inside)] = tensor, inside
            return inside

        def restore(tensor: Tensor) -> Tensor:
            if id(tensor) in pairs:
                return pairs[id(tensor)][0]
            return self.audit.mark(tensor, "inside", name)

        args, kwargs = replace((args, kwargs), note)
        output = call(*args, **kwargs)
        for own, passed in zip(given, (*args, *kwargs.values()), strict=True):
            if not isinstance(passed, Tensor | None):
                _assign(own, trees.map_tensors(restore, passed))
        return output

    def release(self, name: str, output: Any, split: Collection[int]) -> Any:
        """Take a module's results out, except those at the `split` places among its tensors."""
        kept = {id(t) for index, t in enumerate(trees.tensors(output)) if index in split}
        mark = self.audit.mark
        return replace(
            output, lambda t: mark(t, "inside", name) if id(t) in kept else self.leave(t, name)
        )

    def complete(self, call: Call, name: str) -> Call:
        """`call`, made to see the complete gradient of a tensor that all ranks hold."""
        return lambda tensor, *args: self.enter(call(self.leave(tensor, name), *args), name)

    def sum_parameter_gradients(self, module: nn.Module) -> None:
        """During each call, replace parameters by aliases whose backward is an all-reduce.

        Submodules do it too, since one may be recomputed alone, or be a unit of `shard`.
        """
        for part in module.modules():
            if part is module or self._sites(part, frozen=True):
                wrap(part, self._with_aliases)

    @never_compiled
    def aliases_in(self, module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor, Tensor]]:
        """(table, key, parameter, alias) for each parameter whose gradient is to be summed."""
        sites = self._sites(module) if torch.is_grad_enabled() else {}
        pairs = zip(sites, self._aliases(list(sites)) if sites else (), strict=True)
        return [(*site, param, alias) for param, alias in pairs for site in sites[param]]

    def _with_aliases(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        # A part that is called from outside the border gets complete gradients.
        inside = slices.running.where is not None or recomputing()
        sites = self.aliases_in(module) if inside else []
        try:
            for table, key, _, alias in sites:
                table[key] = self.audit.mark(alias, "enter", "")
            return call(*args, **kwargs)
        finally:
            for table, key, param, _ in sites:
                table[key] = param

    @never_compiled
    def _aliases(self, params: list[Tensor]) -> list[Tensor]:
        aliases = list(_Summed.apply(self, *map(marks.local, params)))
        for index, param in enumerate(params):
            if isinstance(param, DTensor):
                aliases[index] = rows.wrap(aliases[index], rows.spec_of(param), ShardedTensor)
            vars(aliases[index])[_ENTERED] = True
            vars(aliases[index])[marks.MANAGED] = vars(param).get(marks.MANAGED)
        return aliases

    def _sites(
        self, module: nn.Module, *, frozen: bool = False
    ) -> dict[Tensor, list[tuple[dict[str, Any], str]]]:
        sites, parts = defaultdict(list), [module]
        for part in parts:  # `modules()` would build every name, in every call
            parts += [each for each in internals.child_table(part).values() if each is not None]
            if LAYER in vars(part):
                continue
            for key, param in (table := internals.parameter_table(part)).items():
                # One that is still sharded gets its alias when its own unit runs.
                if param is None or (isinstance(param, DTensor) and not marks.cut_of(param)):
                    continue
                exempt = marks.split_of(param) or _ENTERED in vars(param)
                if (frozen or param.requires_grad) and not exempt:
                    sites[param].append((table, key))
        return sites


def _assign(own: Any, value: Any) -> None:
    """Give the caller's container what the callee has left in a copy of it."""
    if own is value:
        return
    if isinstance(own, list):
        own[:] = value
    elif isinstance(own, MutableMapping):
        for key in own.keys() - value.keys():
            del own[key]
        for key, item in value.items():
            own[key] = item
    elif isinstance(own, tuple):
        for pair in zip(own, value, strict=True):
            _assign(*pair)
    elif not isinstance(own, Tensor) and hasattr(own, "__dict__"):  # a dataclass
        vars(own).update(vars(value))


def border_around(module: nn.Module) -> Border | None:
    """The one that sums the gradients of the module's parameters."""
    owners = (getattr(handler, "__self__", None) for handler in handlers(module))
    return next((owner for owner in owners if isinstance(owner, Border)), None)


class _Summed(torch.autograd.Function):
    """Identity; one all-reduce for all the parameters. Ranks may have used different ones.

    Which they used travels with the gradients. Only a rank that lacks one waits to read that.
    """

    @staticmethod
    def forward(ctx: Any, border: Border, *params: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.border, ctx.device = border, params[0].device
        ctx.kinds = [(param.shape, param.dtype) for param in params]
        return params

    @staticmethod
    @never_compiled
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        group, totals = ctx.border.group, {}
        by_dtype: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
        for index, (gradient, (shape, dtype)) in enumerate(zip(gradients, ctx.kinds, strict=True)):
            if gradient is None:
                gradient = torch.zeros(shape, dtype=dtype, device=ctx.device)
            by_dtype[dtype][index] = gradient.to_dense()
        for dtype, own in by_dtype.items():
            used = [gradients[index] is not None for index in own]
            flags = torch.ones(len(own), dtype=dtype, device=ctx.device)
            flags = flags if all(used) else flags.new_tensor(used)
            flat = torch.cat([*(gradient.flatten() for gradient in own.values()), flags])
            flat = wait(collectives.all_reduce(flat, group))
            *pieces, flags = flat.split([*(each.numel() for each in own.values()), len(own)])
            if not (all(used) or group.simulated or internals.faking()):
                used = flags.bool().tolist()
            for index, piece in itertools.compress(zip(own, pieces, strict=True), used):
                totals[index] = piece.view_as(own[index])
        return None, *map(totals.get, range(len(gradients)))
