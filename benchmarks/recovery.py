"""The time from a rank's kill to the next finished step on one host, and the work done again.

python benchmarks/recovery.py time     # beside FSDP2, which torchrun restarts from disk
python benchmarks/recovery.py redone   # at the default interval of snapshots, in three minutes
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

from isoshard.train import models

TOKENS = 128


def loss_of(model, step, device):
    generator = torch.Generator().manual_seed(step * 1000 + dist.get_rank())
    tokens = torch.randint(256, (1, TOKENS + 1), generator=generator).to(device)
    return torch.nn.functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:])


def take_step(folder, model, optimizer, step, device):
    """Returns whether this is the step after the kill, and so the last."""
    (loss := loss_of(model, step, device)).backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    if dist.get_rank() == 0:
        with (folder / "steps").open("a") as file:
            file.write(f"{os.getpid()} {step + 1} {time.time()}\n")
    dist.barrier()
    return len({pid for pid, _, _ in steps_in(folder)}) > 1


def with_isoshard(folder, name, snapshot_seconds):
    import isoshard

    device = isoshard.init()
    with torch.device("meta"):
        model = models.build(name)
    isoshard.materialize(isoshard.shard(model, exact=True), seed=0)
    optimizer = isoshard.ShardedOptimizer(model.parameters(), torch.optim.AdamW, fused=True)
    with isoshard.Run(folder / "out", model, optimizer, snapshot_seconds=snapshot_seconds) as run:
        for step in run.steps(10**6):
            if take_step(folder, model, optimizer, step, device):
                break


def with_fsdp2(folder, name, kind):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    if kind != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    mesh = dist.init_device_mesh(kind, (int(os.environ["WORLD_SIZE"]),))
    with torch.device("meta"):
        model = models.build(name)
    for module in *models.blocks(model), model:
        fully_shard(module, mesh=mesh)
    model.to_empty(device=kind)
    optimizer, first = torch.optim.AdamW(model.parameters(), fused=True), 0
    if (folder / "checkpoint").exists():
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optim": moments}, checkpoint_id=folder / "checkpoint")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        first = 1
    else:
        for param in model.parameters():
            torch.nn.init.constant_(param, 0.01)
    for step in range(first, 10**6):
        if take_step(folder, model, optimizer, step, kind):
            break
        if step == 0:
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optim": moments}, checkpoint_id=folder / "checkpoint")
    dist.destroy_process_group()


def steps_in(folder):
    lines = map(str.split, (folder / "steps").read_text().split("\n")[:-1])
    return [(int(pid), int(step), float(when)) for pid, step, when in lines]


def measure(run, is_time_to_kill):
    """The seconds from the kill to the next step's end, and those of the work that was lost."""

    def kill():
        while not (steps_in(folder) and is_time_to_kill(folder)):
            if not (folder / "running").exists():
                return None
            time.sleep(0.01)
        os.kill(steps_in(folder)[-1][0], signal.SIGKILL)
        return time.time()

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
        folder = Path(scratch)
        for name in "steps", "running":
            (folder / name).touch()
        killed = pool.submit(kill)
        try:
            run(folder)
        finally:
            (folder / "running").unlink()
        *before, (_, step, when) = steps_in(folder)
    return when - killed.result(), killed.result() - before[max(step - 2, 0)][2], step


def main():
    import isoshard
    from isoshard.run.memory import snapshots_of

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "redone"])
    parser.add_argument("--model", default="wide")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    def ours(snapshot_seconds):
        more = {"device": options.device, "max_restarts": 1}
        arguments = options.model, snapshot_seconds
        return lambda out: isoshard.spawn(with_isoshard, options.ranks, out, *arguments, **more)

    def theirs(folder):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={options.ranks}"]
        command += ["--max-restarts=1", __file__, "fsdp2", folder, options.model, options.device]
        # With its own store, a restarted Gloo would connect to the last attempt's addresses.
        variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TMPDIR": str(folder)}
        variables |= {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=os.environ | variables, check=True)

    def count_records(folder):
        counts.append(len(list(snapshots_of(folder / "out").glob("*.record"))))
        return counts[-1]

    def is_overwriting(folder):
        """The worst moment: the third snapshot has begun, in place of the first."""
        return count_records(folder) < 2 * options.ranks == max(counts)

    counts = []
    if options.what == "redone":
        _, lost, step = measure(ours(None), is_overwriting)
        print(f"Resumed at step {step}, and did {lost:.0f} s of work again.")
        return
    seconds, _, step = measure(ours(2), lambda out: count_records(out) >= options.ranks)
    peer, _, _ = measure(theirs, lambda out: len(steps_in(out)) > 1)
    print(f"isoshard, from a snapshot after step {step - 1}: {seconds:.1f} s")
    print(f"FSDP2 under torchrun, from disk: {peer:.1f} s. The ratio is {seconds / peer:.2f}.")


if __name__ == "__main__":
    with_fsdp2(Path(sys.argv[2]), *sys.argv[3:]) if sys.argv[1:2] == ["fsdp2"] else main()
