"""Replacing parameters by slices, and giving a layer its own."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from isoshard.parallel import audit
from isoshard.parallel.collectives import lengths_of, ranks_of, split_between
from isoshard.runtime import internals, marks
from isoshard.tensor import UNFIT, ShardedTensor, Use, adopt, install, rows, slices
from isoshard.tensor.optimizers import StepHooks
from isoshard.transport import Group

_PRODUCTS = "Multiply by `weight.to_local()`, this rank's slice, or by `weight.full_tensor()`."


def mark_sharded(param: Tensor, dim: int, group: ProcessGroup | None = None) -> nn.Parameter:
    """A parameter to put in the place of `param`, which is this rank's slice along `dim`.

    It has the whole tensor's shape, and `to_local()` gives the slice. The ranks of `group` are in
    order, and their slices may differ in length. All of them make the call, before `shard`.
    """
    if not isinstance(param, nn.Parameter) or isinstance(param, DTensor):
        raise TypeError(
            f"mark_sharded takes a plain nn.Parameter, before `shard`; got {type(param).__name__}."
        )
    ranks, dim = ranks_of(group), checked_dim(param, dim)
    split = split_between(ranks, dim, [lengths_of(param, Group.of(ranks), dim)])
    return replace(param, param.detach(), split, "a parameter of mark_sharded", cut_by_hand)


def cut_by_hand(op: Any, func: Any, args: Any, kwargs: Any) -> Any:
    """The code that owns such a slice may mean this rank's share of a product."""
    if op.use is Use.PRODUCT:
        raise RuntimeError(f"`{op.name}` was given a weight that is sharded by hand. {_PRODUCTS}")
    return UNFIT


def new_slice(mine: Tensor, split: marks.Slicing, name: str, user: Any, trainable: bool) -> Any:
    """A parameter of which this rank holds `mine`. See `marks.Sliced` for `user`."""
    install()
    StepHooks.install()
    with internals.without_overrides():
        tensor = rows.wrap(mine, rows.unsharded_spec(mine, split, name, user), ShardedTensor)
    return nn.Parameter(tensor, trainable)


def replace(old: Tensor, mine: Tensor, split: marks.Slicing, name: str, user: Any) -> Any:
    """The slice that succeeds a parameter, with its attributes, hooks and gradient."""
    new = new_slice(mine, split, name, user, old.requires_grad)
    own = vars(mine)  # a FakeTensor's, which describe the tensor itself
    vars(new).update({key: value for key, value in vars(old).items() if key not in own})
    for hook in internals.tensor_hooks(old):
        new.register_hook(hook)
    for hook in internals.accumulation_hooks(old):
        new.register_post_accumulate_grad_hook(hook)
    if old.grad is not None and old.shape == new.shape:
        new.grad = old.grad
    if type(old) is nn.Parameter:
        old.grad, old.data = None, old.new_empty(0)
        old.__class__ = Replaced
    return new


class Replaced(nn.Parameter):
    """What a parameter turns into when a slice succeeds it, so that nothing trains it in vain."""

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise RuntimeError(
            "This parameter has been replaced by a tensor-parallel slice. Build the optimizer, and "
            "any other list of parameters, after isoshard.tensor_parallel; and keep the result of "
            "mark_sharded, as in `self.weight = mark_sharded(self.weight, 0)`."
        )


def cut_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    """Before `load_state_dict`, which with `assign=True` would put whole tensors in the layer."""
    for key, param in module.named_parameters(prefix.removesuffix("."), recurse=False):
        value: Any = state.get(key)
        is_whole = type(value) in (Tensor, nn.Parameter) and value.shape == param.shape
        if is_whole and rows.is_unsharded_slice(param):
            with internals.without_overrides():
                state[key] = adopt(rows.cut_like(value, rows.spec_of(param)))


def own_slice(weight: Any) -> Any:
    """This rank's slice as an ordinary tensor, inside autograd, for the layer that owns it."""
    if isinstance(weight, ShardedTensor):
        return audit.owned(weight.own_slice())
    if weight is not None and (cut := marks.cut_of(weight)):  # a whole copy that is being edited
        return audit.owned(slices.TakeSlice.apply(weight, cut.split))
    return audit.owned(weight)


def checked_dim(tensor: Tensor, dim: int) -> int:
    if not isinstance(tensor, Tensor) or isinstance(tensor, DTensor):
        raise TypeError(
            f"Expected a plain tensor; got {type(tensor).__name__}. Of a sharded one, pass its "
            "`to_local()` or its `full_tensor()`."
        )
    if not -tensor.ndim <= dim < tensor.ndim:
        raise IndexError(f"A tensor of shape {list(tensor.shape)} has no dimension {dim}.")
    return dim % tensor.ndim
