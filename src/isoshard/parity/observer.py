"""The hooks that record a run from inside each rank. They never communicate."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import wrapt
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from isoshard.parity import pieces
from isoshard.parity.batches import BatchReplayer, LoaderHooks
from isoshard.parity.inputs import Forwards, Inputs
from isoshard.parity.names import Names
from isoshard.parity.noise import Shaker
from isoshard.parity.pieces import Place
from isoshard.parity.record import Key, RecordWriter
from isoshard.parity.substitutes.calls import suspended
from isoshard.runtime import internals, marks
from isoshard.runtime.absent import Absent
from isoshard.runtime.compiling import never_compiled
from isoshard.sharding import origin_of

_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps")


class Enough(BaseException):
    """Ends the script. It is not an Exception, so the script's own handlers let it through."""


class RecordingError(BaseException):
    """The check failed, not the script."""


class RunObserver:
    """A step lasts until some parameter is stepped again, so it may span several optimizers.

    If the writer has a leader, this run follows that record: see Note [One step at a time].
    """

    def __init__(
        self, writer: RecordWriter, steps: int, shaker: Shaker | None, loaders: LoaderHooks | None
    ) -> None:
        self._writer, self._last, self._shaker, self._loaders = writer, steps, shaker, loaders
        self._leader = leader = writer.leader
        self._rates: list[tuple[dict[str, Any], Any]] = []  # to put back after the step
        self._names = Names({} if leader is None else leader.shapes)
        self._inputs = Inputs()
        if loaders:
            loaders.on_batch = self._inputs.loaded
        self._step = 1
        self._finished = False
        self._stepped: set[str] = set()  # in this step
        self._ever_stepped: set[str] = set()  # in earlier ones
        self._depth = 0  # An optimizer may drive others. Only the outermost one counts.
        self._passes: Forwards | None = None  # None until this optimizer's gradients are recorded

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        wrapt.wrap_function_wrapper(torch.autograd, internals.RUN_BACKWARD, self._backward)
        with (
            register_optimizer_step_pre_hook(never_compiled(self._before_step)),
            register_optimizer_step_post_hook(never_compiled(self._after_step)),
            register_module_forward_pre_hook(self._before_forward),
            register_module_forward_hook(self._after_forward, with_kwargs=True),
        ):
            try:
                yield
            except BaseException:
                if not self._finished:  # Otherwise it is `Enough`, or the script's answer to that.
                    raise

    def _backward(self, run: Any, _: object, args: Any, kwargs: Any) -> Any:
        with contextlib.suppress(RuntimeError), torch.no_grad():
            self._inputs.differentiating(args[0])
        if self._loaders:
            self._loaders.training()
        return run(*args, **kwargs)

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if torch.is_grad_enabled():
            self._inputs.before(module)
        elif self._loaders:
            self._loaders.evaluating()

    def _after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if torch.is_grad_enabled():
            # Under torch.func, say, tensors have no values to read. They only explain a verdict.
            with contextlib.suppress(RuntimeError):
                self._inputs.after(module, (args, kwargs), output)
        return None if self._shaker is None else self._shaker.outputs(module, output)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        self._passes = None
        with _recording():
            self._begin(optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._gradients(optimizer)
            return None
        closure = functools.partial(self._run_closure, optimizer, closure)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure}
        return (args[0], closure, *args[2:]), kwargs

    def _run_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if self._passes is None:
            self._gradients(optimizer)
        return loss

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        settings = {}
        with _recording():
            if not self._stepped:
                self._buffers()
            for param, group in _trained(optimizer):
                key = Key(self._step, "weight", self._names[param])
                self._writer.tensor(key, param, param)
                self._follow(key, param, param)
                self._stepped.add(key.name)
                settings[key.name] = _settings(group)
            taken = self._loaders.taken if self._loaders else 0
            replayed = isinstance(self._loaders, BatchReplayer) and self._loaders.replayed > 0
            passes = self._passes or Forwards()
            self._writer.stepped(
                self._step, passes, settings=settings, batches=taken, replayed=replayed
            )
        while self._rates:
            group, group["lr"] = self._rates.pop()
        if self._loaders:
            self._loaders.steps += 1
        if self._step == self._last and self._ever_stepped and self._ever_stepped <= self._stepped:
            self._finish()

    def _begin(self, optimizer: Optimizer) -> None:
        params = [param for param, _ in _trained(optimizer)]
        facts = self._writer.facts
        for new in self._names.learn(params):
            param = new.param
            if param.requires_grad or _is_readable(param):
                facts.aliases |= dict.fromkeys(new.aliases, new.name)
                facts.exact[new.name] = _is_exact(param)
                self._writer.tensor(Key(0, "initial", new.name), param, param)
            if param.requires_grad:
                facts.trainable.add(new.name)
        if any(self._names[param] in self._stepped for param in params):
            self._ever_stepped |= self._stepped
            self._step, self._stepped = self._step + 1, set()
        if self._step > self._last:
            self._finish()

    def _buffers(self) -> None:
        for name, buffer in self._names.buffers():
            if buffer.is_floating_point() and _is_readable(buffer):
                self._writer.tensor(Key(self._step, "buffer", name), buffer, buffer)

    def _finish(self) -> NoReturn:
        self._finished, self._depth = True, 0
        raise Enough

    def _gradients(self, optimizer: Optimizer) -> None:
        self._passes = self._inputs.take()
        # Reading `.grad` may raise the script's own mistake, so that comes first.
        gradients = [(param, param.grad) for param, _ in _trained(optimizer)]
        with _recording():
            self._follow_wider_batch(optimizer)
            for param, gradient in gradients:
                key = Key(self._step, "gradient", self._names[param])
                self._writer.tensor(key, gradient, param)
                if gradient is not None and not gradient.is_sparse:
                    self._follow(key, gradient, param)

    def _follow_wider_batch(self, optimizer: Optimizer) -> None:
        """A script with a batch size per device may set its learning rate by the rank count."""
        leader, loaders = self._leader, self._loaders
        if not (leader and isinstance(loaders, BatchReplayer) and loaders.widened):
            return
        if (theirs := leader.steps.get(self._step)) is None:
            return
        if self._step == 1 and loaders.taken > theirs.batches:
            self._writer.tell("adapts", "It accumulates more batches when it has fewer ranks.")
            self._finish()
        note = "One process had the samples of all ranks: batches of {1}, for the script's {0}."
        self._writer.tell("note", note.format(*loaders.widened))
        for param, group in _trained(optimizer):
            rate = theirs.settings.get(self._names[param], {}).get("lr")
            if rate is not None and not math.isclose(rate, group["lr"], rel_tol=1e-9):
                self._writer.tell("note", "It had their learning rate too, not its own.")
                self._rates.append((group, group["lr"]))
                group["lr"] = rate

    def _follow(self, key: Key, tensor: Tensor, param: Tensor) -> None:
        """Replace the values of `tensor` by the leader's."""
        leader = self._leader
        if leader is None or key.step > leader.completed or isinstance(param, Absent):
            return
        place, own = Place.of(tensor), marks.local(tensor).detach()
        if not (leader.has_values(key) and leader.fits(key, place.shape)):
            return
        whole = leader.whole(key)
        values = place.cut(whole.values)
        if key.kind == "gradient" and whole.spread:  # The optimizer may be about to add them.
            distance = functools.partial(pieces.distance, own.cpu())
            values = min(values, place.cut(whole.summed()), key=distance)
        if key.kind == "gradient" and self._shaker:
            values = self._shaker.values(values)
        # A NaN would only set off the script's own checks.
        if values.sum().isfinite() or values.isfinite().all():
            own.data.copy_(values)


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    try:
        with torch.no_grad(), suspended():
            yield
    except Exception as error:
        raise RecordingError(f"{type(error).__name__}: {error}") from error


def _trained(optimizer: Optimizer) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    seen = set()
    for group in optimizer.param_groups:
        for param in group["params"]:
            # Master copies are given gradients without asking for them.
            if id(param) not in seen and (param.requires_grad or param.grad is not None):
                seen.add(id(param))
                yield param, group


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return list(map(plain, value)) if isinstance(value, tuple | list) else float(value)

    settings = {}
    for name in _SETTINGS:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            settings[name] = plain(group[name])
    return settings


def _is_exact(param: Tensor) -> bool | None:
    """Whether `exact=True` or `slices=` asks for one process's bits. None if a cut forbids them."""
    origin, split = origin_of(param), marks.split_of(param)
    if split and not split.strips:
        return None
    return origin.exact if origin else split is not None


def _is_readable(param: Tensor) -> bool:
    """Whether a frozen parameter has ordinary values, as a quantized one does not."""
    values = marks.local(param)
    if nn.parameter.is_lazy(param) or values.is_meta or values.itemsize == 1:
        return False
    return type(values.detach()) in (Tensor, Absent)
