"""A small loop on `isoshard.Run`, with dropout, a scheduler and state of its own."""

import json
import os

import torch
from torch import nn

import isoshard


class CrashError(Exception):
    pass


def train(folder, total=6, *, during=None, stage=3, kind=None, exact=True, **options):
    """Returns the step that it began at. `during(run)` is called inside each step."""
    device = isoshard.init()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.2), nn.Linear(7, 3), nn.Linear(3, 1))
    model[2].requires_grad_(False)
    isoshard.shard(model.to(device), exact=exact, stage=stage)
    first, last = (layer.parameters() for layer in (model[0], model[3]))
    optimizers = {"adam": torch.optim.AdamW(first), "sgd": torch.optim.SGD(last, 0.1, 0.9)}
    schedule = torch.optim.lr_scheduler.StepLR(optimizers["adam"], 2)
    generator, counts = torch.Generator().manual_seed(1), {"rows": 0}
    state = {"schedule": schedule, "data": generator, "counts": counts}
    with (kind or isoshard.Run)(folder, model, optimizers, state=state, **options) as run:
        start = run.step
        for step in run.steps(total):
            batch = torch.randn(4, 2, 5, generator=generator).to(device).unbind()
            losses = isoshard.forward_backward(
                model, batch, lambda model, rows: model(rows).square().mean(), seed=step
            )
            for optimizer in optimizers.values():
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
            counts["rows"] += 8
            run.log(batch, loss=torch.stack(losses).sum(), **counts)
            if during is not None:
                during(run)
    return start


def crash(folder, step, **options):
    """Fail inside the step after this one, with a snapshot of each step before."""

    def fail(run):
        if run.step == step:
            torch.zeros(1, device=isoshard.init()).item()  # so that the log's last line is here
            run._snapshots._work.result()
            raise CrashError

    try:
        train(folder, during=fail, **{"snapshot_seconds": 0} | options)
    except CrashError:
        torch.distributed.barrier()
    else:
        raise AssertionError("The run never came to that step.")


def log_of(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def on_hosts(root, hosts, function, *args, **options):
    """Call it as a rank of the host that `hosts` names for it. Each has a folder for memory."""
    memory = root / hosts[int(os.environ["RANK"])]
    memory.mkdir(exist_ok=True)
    os.environ["ISOSHARD_SNAPSHOTS"] = str(memory)
    return function(*args, **options)
