"""`save`: capture, assign to files, write, commit."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

from torch import Tensor, nn
from torch.optim import Optimizer

from isoshard.checkpoint import (
    calls,
    committing,
    frozen,
    huggingface,
    manifest,
    optimizers,
    tensorfile,
    values,
)
from isoshard.checkpoint.calls import Models, Optimizers, StrPath
from isoshard.checkpoint.errors import CheckpointError, agreed
from isoshard.checkpoint.folder import Reservation
from isoshard.checkpoint.names import Contents, parameter_names
from isoshard.checkpoint.snapshot import LocalViews, Piece, table_of
from isoshard.checkpoint.values import Json
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import PeerError, name_ranks
from isoshard.transport import Group

Files = dict[str, dict[str, Tensor]]
Sampler = Callable[[nn.Module, frozenset[int]], frozen.Samples]
_DIFFERENT = "Ranks passed different models, optimizers or options to save. Pass the same on all."


class Captured(NamedTuple):
    """This rank's state: a report in JSON, and views of the tensors that it names."""

    ranks: Group
    report: Json
    local: LocalViews


@overload
def save(
    path: StrPath,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    blocking: Literal[False],
    trainable_only: bool = False,
) -> Future[None]: ...
@overload
def save(
    path: StrPath,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    blocking: bool = True,
    trainable_only: bool = False,
) -> Future[None] | None: ...
@never_compiled
@calls.without_autograd()
def save(
    path: StrPath,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    blocking: bool = True,
    trainable_only: bool = False,
) -> Future[None] | None:
    """Write a checkpoint that loads on any layout. All ranks call this.

    Whatever happens meanwhile, the folder holds its earlier checkpoint or the complete new one.

    Args:
        path: A folder that all ranks see.
        model: A model, sharded or not, or a dict of them.
        optimizer: An optimizer, or a dict of them.
        extra: Anything else: nested JSON types, tuples, bytes and tensors. The entries of a dict
            may differ between ranks.
        blocking: If False, copy this rank's share to the host and return a Future of the rest.
        trainable_only: Leave out frozen parameters that have no optimizer state.
    """
    target = calls.folder_at(path)
    calls.wait_for_background()
    captured = capture(model, optimizer, extra, trainable_only)
    captured.ranks.require_equal(blocking, _DIFFERENT)
    return write(target, captured, blocking=blocking)


@calls.without_autograd()
def capture(
    model: Models,
    optimizer: Optimizers,
    extra: Any,
    trainable_only: bool,
    sample: Sampler = frozen.sample,
    base: frozen.Samples | None = None,
) -> Captured:
    """All ranks call this. It waits for a device only to sample the weights that it leaves out.

    A frozen weight that differs from its samples in `base`, as a moving average does, is kept.
    """
    models = calls.by_name(model, nn.Module, "model")
    named = calls.by_name(optimizer, Optimizer, "optimizer")
    ranks = calls.meet_ranks("save", models.values())
    groups = [(label, len(each.param_groups)) for label, each in named.items()]
    ranks.require_equal(([*models], groups, trainable_only), _DIFFERENT)
    names = parameter_names(models)
    local = LocalViews(names, ranks)
    with agreed(ranks):
        states = {k: optimizers.capture(k, each, names, local) for k, each in named.items()}
    left_out = _frozen(ranks, names, states, base or {}) if trainable_only else frozenset()
    with agreed(ranks):
        report = {
            "models": {k: _capture(k, each, left_out, local, sample) for k, each in models.items()},
            "optimizers": states,
            "extra": local.value(extra, "extra"),
            "trainable_only": bool(trainable_only),
        }
    return Captured(ranks, report, local)


@calls.without_autograd()
def write(
    target: Path, captured: Captured, *, blocking: bool, lock: bool = True
) -> Future[None] | None:
    ranks, local = captured.ranks, captured.local
    files: Files = defaultdict(dict)

    def file_of(piece: Piece, rank: int) -> str:
        file = f"{claim.prefix}-{offers[rank][piece[0]].part}-{rank:05}.safetensors"
        if rank == ranks.index:
            files[file][manifest.key_of(*piece)] = local.views[piece]
        return file

    with contextlib.ExitStack() as stack:
        with agreed(ranks):
            report = local.settle(captured.report)
            claiming = committing.claimed(target, lock=lock)
            mine = stack.enter_context(claiming) if ranks.index == 0 else None
        reports, offers, (claim, *_) = zip(*ranks.gather((report, local.offers, mine)), strict=True)
        content = functools.partial(merge, reports, table_of(offers, file_of))
        if blocking:
            _write(ranks, target, claim, files, content, stack)
            return None
        with agreed(ranks):
            for pieces in files.values():
                pieces.update({key: tensorfile.host_copy(view) for key, view in pieces.items()})
        behind = ranks.background()
        held = stack.pop_all()

    def write_behind() -> None:
        try:
            _write(behind, target, claim, files, content, held)
        except PeerError as error:
            raise PeerError(
                f"One of {name_ranks(ranks.ranks)} was lost during a background save. The folder "
                "holds the earlier checkpoint, if it had one, or else the complete new one."
            ) from error

    return calls.in_background(write_behind, f"The save to {target}")


def _frozen(
    ranks: Group, names: optimizers.Names, states: Json, base: frozen.Samples
) -> frozenset[int]:
    """Ids of the parameters that are not trained, and show no sign of having been."""
    if not ranks.any(not all(param.requires_grad for param in names)):
        return frozenset()
    now = frozen.by_name({p: n for p, n in names.items() if n[0] in base and not p.requires_grad})
    mine = {name for name, samples in now.items() if samples != base[name]}
    mine |= {name for each in states.values() for name in each["state"]}
    stepped = set().union(*ranks.gather(mine))
    return frozenset(
        id(p) for p, known in names.items() if not (p.requires_grad or known[0] in stepped)
    )


def _capture(
    label: str, model: nn.Module, left_out: frozenset[int], local: LocalViews, sample: Sampler
) -> Json:
    kept = {k: value for k, value in Contents.of(model).state.items() if id(value) not in left_out}
    state = {name: local.state(value, f"{label}/{name}") for name, value in kept.items()}
    report: Json = {"state": state, "frozen": sample(model, left_out)}
    with contextlib.suppress(TypeError):  # a setting that JSON can't hold must not stop a save
        report["generation"] = huggingface.generation_text(huggingface.pretrained(model))
    return report


def merge(reports: Sequence[Json], tensors: Json) -> Json:
    """The manifest's content, from all ranks' reports."""
    models: Json = {}
    apart = set()
    for label, first in reports[0]["models"].items():
        state = values.merge([report["models"][label]["state"] for report in reports])
        apart |= {f"{label}/{name}" for name, node in state.items() if values.by_rank(node)}
        models[label] = {"trainable_only": reports[0]["trainable_only"], "state": state}
        if samples := frozen.merge([report["models"][label]["frozen"] for report in reports]):
            models[label]["frozen"] = samples
        if text := first.get("generation"):
            models[label]["generation_config"] = text
    extras = [report["extra"] for report in reports]
    keyed = all(
        isinstance(node, dict) and "dict" in node and all(type(k) is str for k, _ in node["dict"])
        for node in extras
    )
    tables = [dict(node["dict"]) if keyed else {"": node} for node in extras]
    return {
        "ranks": len(reports),
        "tensors": tensors,
        "models": models,
        "optimizers": {
            label: optimizers.merge([report["optimizers"][label] for report in reports], apart)
            for label in reports[0]["optimizers"]
        },
        "extra": {"keyed": keyed, "values": values.merge(tables)},
    }


def _write(
    ranks: Group,
    target: Path,
    claim: Reservation,
    files: Files,
    content: Callable[[], Json],
    held: contextlib.ExitStack,
) -> None:
    with held:
        with agreed(ranks):
            # This host may remember that the folder did not exist, and a bucket has no empty ones.
            target.mkdir(parents=True, exist_ok=True)
            mine = {name: _write_file(target / name, files.pop(name)) for name in list(files)}
        written = {name: file for each in ranks.gather(mine) for name, file in each.items()}
        try:
            with agreed(ranks):
                if ranks.index == 0:
                    committing.check_files(claim, {k: file["bytes"] for k, file in written.items()})
        except CheckpointError:
            for name in mine:  # the first rank may not see them
                with contextlib.suppress(OSError):
                    (target / name).unlink()
            raise
        with agreed(ranks), held:
            if ranks.index == 0:
                committing.commit(claim, manifest.render({**content(), "files": written}))


def _write_file(path: Path, pieces: dict[str, Tensor]) -> Json:
    with tensorfile.FileWriter(path, pieces) as writer:
        for key in writer.order:
            writer.write(key, pieces.pop(key))
    return {"bytes": writer.size, "block_bytes": tensorfile.BLOCK_BYTES, "crc32": writer.checksums}
