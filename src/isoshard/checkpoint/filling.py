"""Putting values into a model: every check comes first, and then the changes."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from isoshard import sharding
from isoshard.checkpoint import adapters, casting, huggingface
from isoshard.checkpoint.errors import CheckpointError, agreed, listing
from isoshard.checkpoint.names import Contents
from isoshard.checkpoint.stored import Source
from isoshard.runtime import internals, marks
from isoshard.transport import Group

# Their loading hooks only serve older state dicts and wrappers, which `load` handles by itself.
_KNOWN_PACKAGES = "torch", "isoshard", "transformers", "peft"


class Filling:
    """The checked values for one model. Making this changes nothing, and is not collective."""

    def __init__(
        self,
        model: nn.Module,
        contents: Contents,
        found: Mapping[str, Any],
        origin: str,
        strict: bool,
        optional: Callable[[str, Any], bool] = lambda name, value: False,
        generation_text: str | None = None,
    ) -> None:
        """`found` has a Source for each tensor, and other state as it is. Unless `strict` is off,
        it has no more than the model, and lacks only new adapters and what is `optional`.
        """
        if block := sharding.open_block(model.parameters()):
            raise RuntimeError(
                f"Weights can't be loaded inside `{block}`, where other ranks may be reading them. "
                "Load them before or after the block."
            )
        self._model, self._contents, self._origin = model, contents, origin
        self._generation = huggingface.generation_config(model, generation_text)
        self.sources: dict[str, Source] = {}
        self._others: dict[str, Any] = {}
        # A tied tensor's first name, its later name, the tensor, and the later name's source.
        self.tied: list[tuple[str, str, Tensor, Source]] = []
        targets = {**contents.state, **contents.transient}
        # peft's `modules_to_save` start as copies of the modules that they replace.
        copies = {name: found[old] for name, old, _ in adapters.copies(model) if old in found}
        found = {**copies, **found}
        first: dict[int, str] = {}
        for name, target in targets.items():
            if name not in found:
                continue
            value = found[name]
            if id(target) not in contents.owned or not isinstance(value, Source):
                self._others[name] = self._other(name, target, value)
            elif (earlier := first.setdefault(id(target), name)) == name:
                self._check_fit(name, target, value)
                self.sources[name] = value
            elif value is not self.sources[earlier]:
                self._check_fit(name, target, value)
                self.tied.append((earlier, name, target, value))
        lacking = {n: t for n, t in targets.items() if n not in found and id(t) not in first}
        filled = {id(targets[name]) for name in (*self.sources, *self._others)}
        tensors = [*model.named_parameters(), *model.named_buffers()]
        self.blank = {key: t for key, t in tensors if t.is_meta and id(t) not in filled}
        self._on_meta = {name for name in self.sources if targets[name].is_meta}
        new = adapters.adapter_names(model)
        missing = [
            name
            for name, target in lacking.items()
            if name in contents.state and name not in new and not optional(name, target)
        ]
        if strict:
            self._check_names(missing, [name for name in found if name not in targets])

    def check_ties(self) -> None:
        """One tensor can take two sets of values only if they are equal."""
        differing = [  # all are read before any raises, since a read may be a collective
            (earlier, name)
            for earlier, name, target, source in self.tied
            if not torch.equal(self.sources[earlier].read_like(target), source.read_like(target))
        ]
        if differing:
            raise CheckpointError(
                f"{listing(differing[0])} are tied in this model, and differ in {self._origin}. "
                "Build the model without the tie."
            )

    def allocate(self, ranks: Group) -> None:
        """Leave `meta`, and initialize what there are no values for. Collective."""
        model = self._model
        casting.widen(model, self._contents.state, self.sources)
        empty = set().union(*ranks.gather(set(self.blank)))
        if any(tensor.is_meta for tensor in _tensors_of(model)):
            sharding.allocate(model)
        missed = []
        if empty:
            # Ancestors too, since one may initialize its children's weights.
            paths = {key.rsplit(".", up)[0] for key in empty for up in range(key.count(".") + 1)}
            modules = {m for path, m in model.named_modules() if not path or path in paths}
            missed = sharding.fill(model, empty, adapters.initializer(model, modules), only=modules)
        for key, buffer in list(model.named_buffers()):
            if key in missed:  # so that the model still refuses to run
                owner, _, leaf = key.rpartition(".")
                internals.buffer_table(model.get_submodule(owner))[leaf] = buffer.to("meta")
        with agreed(ranks):
            if missed:
                raise CheckpointError(
                    f"In {self._origin} there is no {listing(missed)}, which the "
                    "model has on the meta device and does not initialize. Give the module a "
                    "`reset_parameters` method that fills it, or build it on a real device."
                )

    def write(self) -> None:
        if self._generation is not None:
            huggingface.pretrained(self._model).generation_config = self._generation
        contents = Contents.of(self._model)  # leaving `meta` has replaced the buffers
        targets = {**contents.state, **contents.transient}
        hooked = [module for module in self._model.modules() if _has_own_loading(module)]
        guarded = {id(sharding.as_parameter(t)) for m in hooked for t in _tensors_of(m)}
        state = self._model.state_dict() if hooked or self._others else {}
        loaded = {}  # by the target's id, for `load_state_dict`
        for name, source in self.sources.items():
            target = into = targets[name]
            if state and name in self._contents.keys:
                value = state[self._contents.keys[name]]
                # A hook may drop or edit a value, so the module keeps its own until then.
                if id(target) in guarded and name not in self._on_meta:
                    into = value = value.clone()
                loaded[id(target)] = value
            # A buffer that was made in inference mode, such as a cache, can be written only there.
            with torch.inference_mode(into.is_inference()), torch.no_grad():
                if tuple(target.shape) != source.shape:  # a cache that has grown
                    target.resize_(source.shape)
                source.read(marks.views_of(sharding.local_values(into), marks.part_of(target)))
            increment_version(target)
        if not (hooked or self._others):
            internals.run_load_post_hooks(self._model)
            return
        state.clear()  # it keeps its modules' versions
        for name, key in self._contents.keys.items():
            if name in self._others:
                state[key] = self._others[name]
            elif id(targets[name]) in loaded:
                state[key] = loaded[id(targets[name])]
        self._model.load_state_dict(state, strict=False)

    def _other(self, name: str, target: Any, value: Any) -> Any:
        """Modules' extra state, and whatever else they load by themselves."""
        if id(target) in self._contents.owned:
            if sharding.is_spread(target) or not isinstance(value, Tensor):
                raise CheckpointError(f"`{name}` is not an ordinary tensor in {self._origin}.")
            self._check_fit(name, target, value)
        return value.read_whole() if isinstance(value, Source) else value

    def _check_fit(self, name: str, target: Tensor, source: Source | Tensor) -> None:
        shape = list(target.shape)
        if shape != list(source.shape) and (
            name not in self._contents.transient or sharding.is_spread(target)
        ):
            raise CheckpointError(
                f"`{name}` has shape {shape} in this model, and {list(source.shape)} in "
                f"{self._origin}. Build the model with the sizes that were saved."
            )
        is_weight = isinstance(target, nn.Parameter)
        if is_weight and source.dtype != target.dtype and not converts(source.dtype, target.dtype):
            raise CheckpointError(
                f"`{name}` is {target.dtype} in this model, and {source.dtype} in {self._origin}. "
                "Quantized weights can't be converted by a cast: load unquantized ones."
            )
        if isinstance(source, Source) and sharding.local_values(target).layout is not torch.strided:
            raise CheckpointError(f"`{name}` is sparse in this model, but not in {self._origin}.")

    def _check_names(self, missing: Collection[str], unexpected: Collection[str]) -> None:
        problems = [f"lacks {listing(missing)}"] if missing else []
        problems += [f"has {listing(unexpected)}, which the model lacks"] if unexpected else []
        if problems:
            raise CheckpointError(
                f"Can't load {self._origin}: it {'; and '.join(problems)}. Build the model that "
                "was saved, or pass strict=False to load what matches."
            )


def fill(ranks: Group, fillings: Collection[Filling]) -> None:
    with agreed(ranks):
        for filling in fillings:
            filling.check_ties()
    for filling in fillings:
        filling.allocate(ranks)
    with agreed(ranks):
        for filling in fillings:
            filling.write()


def _has_own_loading(module: nn.Module) -> bool:
    """Whether a pre-hook or an override expects to see this module's state as it is loaded."""
    homes = (getattr(each, "__module__", "") for each in internals.loading_code(module))
    return any(str(home).partition(".")[0] not in _KNOWN_PACKAGES for home in homes)


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def converts(a: torch.dtype, b: torch.dtype) -> bool:
    alike = (a.is_floating_point and b.is_floating_point) or (a.is_complex and b.is_complex)
    return alike and min(a.itemsize, b.itemsize) > 1
