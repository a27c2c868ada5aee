"""`save`: capture, assign to files, write, commit."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, overload

from torch import Tensor, nn
from torch.optim import Optimizer

from isoshard.checkpoint import (
    background,
    committing,
    frozen,
    huggingface,
    manifest,
    optimizers,
    tensorfile,
    values,
)
from isoshard.checkpoint.arguments import (
    Models,
    Optimizers,
    StrPath,
    by_name,
    folder_at,
    meet_ranks,
    parameter_names,
    without_autograd,
)
from isoshard.checkpoint.errors import CheckpointError, agreed
from isoshard.checkpoint.folder import Claim
from isoshard.checkpoint.names import Contents
from isoshard.checkpoint.snapshot import Snapshot, assign
from isoshard.checkpoint.values import Json
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.errors import PeerError, name_ranks
from isoshard.transport import Group

Files = dict[str, dict[str, Tensor]]


@overload
def save(
    path: StrPath,
    model: Models,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    blocking: Literal[True] = True,
    trainable_only: bool = False,
) -> None: ...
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
    blocking: bool,
    trainable_only: bool = False,
) -> Future[None] | None: ...
@never_compiled
@without_autograd()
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
    target, models = folder_at(path), by_name(model, nn.Module, "model")
    named = by_name(optimizer, Optimizer, "optimizer")
    background.wait()
    ranks = meet_ranks("save", models.values())
    ranks.require_equal(
        ([*models], [(k, len(o.param_groups)) for k, o in named.items()], blocking, trainable_only),
        "Ranks passed different models, optimizers or options to save. Pass the same on all.",
    )
    with contextlib.ExitStack() as stack:
        names = parameter_names(models)
        snapshot = Snapshot(names, alone=ranks.size == 1)
        with agreed(ranks):
            states = {k: optimizers.capture(k, each, names, snapshot) for k, each in named.items()}
        left_out = _frozen(ranks, names, states) if trainable_only else set()
        with agreed(ranks):
            report = {
                "models": {k: _capture(k, each, left_out, snapshot) for k, each in models.items()},
                "frozen": {k: frozen.sample(each, left_out) for k, each in models.items()},
                "generation": {k: _generation(each) for k, each in models.items()},
                "trainable_only": bool(trainable_only),
                "optimizers": states,
                "extra": snapshot.value(extra, "extra"),
            }
            claim = stack.enter_context(committing.claimed(target)) if ranks.index == 0 else None
        reports, offers, (claim, *_) = zip(
            *ranks.gather((report, snapshot.offers, claim)), strict=True
        )
        tensors, files = _assign_files(offers, snapshot, claim.prefix, ranks.index)
        content = functools.partial(_merge, reports, tensors)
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

    return background.start(write_behind, f"The save to {target}")


def _frozen(ranks: Group, names: optimizers.Names, states: Json) -> set[int]:
    """Ids of the parameters that are not trained, and show no sign of having been."""
    stepped = set().union(*ranks.gather({n for each in states.values() for n in each["state"]}))
    return {id(p) for p, known in names.items() if not (p.requires_grad or known[0] in stepped)}


def _capture(label: str, model: nn.Module, skipped: set[int], snapshot: Snapshot) -> Json:
    return {
        name: snapshot.state(value, f"{label}/{name}")
        for name, value in Contents.of(model).state.items()
        if id(value) not in skipped
    }


def _generation(model: nn.Module) -> str | None:
    with contextlib.suppress(TypeError):  # a setting that JSON can't hold must not stop a save
        return huggingface.generation_text(huggingface.pretrained(model))
    return None


def _assign_files(
    offers: Sequence[Any], snapshot: Snapshot, prefix: str, me: int
) -> tuple[Json, Files]:
    """The manifest's table of tensors, and what goes into this rank's files."""
    tensors, writers = assign(offers)
    table: Json = {
        name: {"dtype": values.dtype_name(offer.dtype), "shape": list(offer.shape), "pieces": []}
        for name, offer in tensors.items()
    }
    files: Files = defaultdict(dict)
    for (name, box), rank in writers.items():
        file = f"{prefix}-{tensors[name].part}-{rank:05}.safetensors"
        piece = {"file": file, "start": list(box.start), "shape": list(box.shape)}
        table[name]["pieces"].append(piece)
        if rank == me:
            files[file][manifest.key_of(name, box)] = snapshot.views[name, box]
    return table, files


def _merge(reports: Sequence[Json], tensors: Json) -> Json:
    first, extras = reports[0], [report["extra"] for report in reports]
    keyed = all(
        isinstance(node, dict) and "dict" in node and all(type(k) is str for k, _ in node["dict"])
        for node in extras
    )
    tables = [dict(node["dict"]) if keyed else {"": node} for node in extras]
    states = {k: values.merge([report["models"][k] for report in reports]) for k in first["models"]}
    apart = {f"{k}/{name}" for k in states for name in states[k] if values.by_rank(states[k][name])}
    return {
        "ranks": len(reports),
        "tensors": tensors,
        "models": {label: _model(reports, label, state) for label, state in states.items()},
        "optimizers": {
            label: optimizers.merge([report["optimizers"][label] for report in reports], apart)
            for label in first["optimizers"]
        },
        "extra": {"keyed": keyed, "values": values.merge(tables)},
    }


def _model(reports: Sequence[Json], label: str, state: Json) -> Json:
    optional = {
        "frozen": frozen.merge([report["frozen"][label] for report in reports]),
        "generation_config": reports[0]["generation"][label],
    }
    given = {key: value for key, value in optional.items() if value}
    return {"trainable_only": reports[0]["trainable_only"], "state": state, **given}


def _write(
    ranks: Group,
    target: Path,
    claim: Claim,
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
    layout = {key: (piece.dtype, tuple(piece.shape)) for key, piece in pieces.items()}
    with tensorfile.Writer(path, layout) as writer:
        for key in writer.order:
            writer.write(key, pieces.pop(key))
    return {"bytes": writer.size, "block_bytes": tensorfile.BLOCK_BYTES, "crc32": writer.checksums}
