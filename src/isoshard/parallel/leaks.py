"""Refusing gradients that enter a region or a block anywhere but at its outputs.

An activation in there may hold only this rank's features or tokens, and its gradient is summed
over the ranks (see Note [Partial gradients]). A loss on one would be wrong. Hooks may look at such
activations, and change them. Modules without hooks pay nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.parallel import functional
from isoshard.runtime import internals, trees
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.wrapping import Call, wrap

_ORIGINAL = "_isoshard_original"  # on an alias: the activation that it stands for
_CHECK = "_isoshard_check"  # on an alias that is shown to hooks
_WATCHED = "_isoshard_watched"  # on a module


def original(tensor: Tensor) -> Tensor:
    return getattr(tensor, _ORIGINAL, tensor)


def watch(owner: nn.Module, prefix: str, inner: list[nn.Module], **exempt: nn.Module) -> None:
    """At each call of `owner`, look for hooks on the `inner` modules.

    Args:
        exempt: As `inputs=` and `outputs=`, modules where those are still outside the border.
    """
    paths = {module: path for path, module in owner.named_modules()}
    sides = {paths[m]: {"inputs", "outputs"} - {k for k in exempt if exempt[k] is m} for m in inner}
    tables = [table for module in inner for table in internals.forward_hooks(module)]
    wrap(owner, Watcher(prefix, sides, tables, stores=not exempt))


class Watcher:
    def __init__(
        self, prefix: str, sides: dict[str, set[str]], hook_tables: list[Any], *, stores: bool
    ) -> None:
        self._prefix, self._sides, self._hook_tables = prefix, sides, hook_tables
        # The attributes in which modules keep a loss, found in the first call with gradients.
        self._stored: list[tuple[str, str]] | None = None if stores else []

    def __call__(self, owner: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.before(owner)
        output = call(*args, **kwargs)
        self.after(owner)
        return output

    def before(self, owner: nn.Module) -> None:
        if any(self._hook_tables):
            self._surround_hooks(owner)

    def after(self, owner: nn.Module) -> None:
        if self._stored != [] and torch.is_grad_enabled():
            self._guard_stored_losses(owner)

    @never_compiled
    def _surround_hooks(self, owner: nn.Module) -> None:
        for path, module in owner.named_modules():
            hooked = path in self._sides and any(internals.forward_hooks(module))
            if hooked and _WATCHED not in vars(module):
                hooks = vars(module)[_WATCHED] = Hooks(self._name(path), self._sides[path])
                wrap(module, hooks.outside, method=internals.CALL_METHOD)
                wrap(module, hooks.inside)

    @never_compiled
    def _guard_stored_losses(self, owner: nn.Module) -> None:
        if self._stored is None:
            self._stored = [
                (path, key)
                for path, module in owner.named_modules()
                for key, value in vars(module).items()
                if _is_loss(value)
            ]
        for path, key in self._stored:
            attributes = vars(owner.get_submodule(path))
            value: Any = attributes.get(key)
            if _is_loss(value) and _CHECK not in vars(value):
                attributes[key] = _checked(value, f"`{self._name(path)}.{key}`", armed=True)

    def _name(self, path: str) -> str:
        return f"{self._prefix}.{path}".strip(".")


class Hooks:
    """Hooks are shown an alias, and the model goes on with an alias of that.

    If the first then gets another gradient than the second passed it, something else used it.
    """

    def __init__(self, name: str, sides: set[str]) -> None:
        self._name, self._sides = name, sides

    def outside(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._show(module, "inputs", (args, kwargs))
        return _each_once(_take_back, call(*args, **kwargs))

    def inside(self, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _each_once(_take_back, (args, kwargs))
        return self._show(module, "outputs", call(*args, **kwargs))

    def _show(self, module: nn.Module, side: str, tree: Any) -> Any:
        if side not in self._sides or not any(internals.forward_hooks(module)):
            return tree
        what = f"the {side} of `{self._name}`, taken out by a hook"
        return _each_once(lambda tensor: _checked(tensor, what, armed=False), tree)


class _Check:
    def __init__(self, what: str, source: Any, alias: Tensor, *, armed: bool) -> None:
        self.what, self.source, self.armed = what, source, armed
        self.version = internals.version(alias)
        self.passed: Tensor | None = None

    def record(self, gradient: Tensor) -> Tensor:
        self.passed = gradient  # while we hold it, autograd can't add to it in place
        return gradient

    def __call__(self, gradient: Tensor) -> None:
        passed, self.passed = self.passed, None
        same = passed is not None and passed.data_ptr() == gradient.data_ptr()
        if self.armed and not same and not functional.is_skipped(self.source):
            raise RuntimeError(
                f"The loss depends on {self.what}. That is inside a part of the model where each "
                "rank has only some of the features or tokens, so the gradient would be wrong. "
                "Use the output of the whole module, or leave that module out of the plan, and "
                "sequence and context parallelism off. To only look, call `.detach()`."
            )


def _checked(tensor: Tensor, what: str, *, armed: bool) -> Tensor:
    alias = _alias(tensor, lambda gradient: gradient)
    check = vars(alias)[_CHECK] = _Check(what, original(tensor).grad_fn, alias, armed=armed)
    alias.register_hook(check)
    return alias


def _take_back(tensor: Tensor) -> Tensor:
    """A hook that returns a new tensor, or edits this one, has made it part of the model."""
    check = vars(tensor).get(_CHECK)
    if check is None or check.armed or check.version != internals.version(tensor):
        return tensor
    check.armed = True
    return _alias(tensor, check.record)


def _alias(tensor: Tensor, backward: functional.Step) -> Tensor:
    alias = functional.apply(tensor, Tensor.detach, backward)
    vars(alias)[_ORIGINAL] = original(tensor)
    return alias


@never_compiled
def _each_once(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Change the activations that have gradients. One that appears twice stays one tensor."""
    if not torch.is_grad_enabled():
        return tree
    found = {id(t): t for t in trees.tensors(tree) if t.grad_fn and t.layout is torch.strided}
    changed = {key: change(tensor) for key, tensor in found.items()}
    return trees.map_tensors(lambda tensor: changed.get(id(tensor), tensor), tree)


def _is_loss(value: object) -> Any:
    return isinstance(value, Tensor) and value.grad_fn is not None and value.numel() == 1
