"""Kill a rank, stop one, or cut the link between two hosts, then resume on three ranks.

`python benchmarks/faults.py` needs root and iproute2. See hosts.py.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from hosts import LINK, ip, torchrun, two_hosts

import isoshard
from isoshard.runtime.errors import PeerError

TIMEOUT, STEPS, FAULT_STEP = 10, 12, 6


def train(folder, waits_for_fault):
    isoshard.init(timeout=TIMEOUT if waits_for_fault else None)
    rank = torch.distributed.get_rank()
    torch.manual_seed(0)
    model = isoshard.shard(torch.nn.Sequential(*(torch.nn.Linear(9, 9) for _ in "ab")), exact=True)
    optimizer, batches = torch.optim.AdamW(model.parameters()), torch.randn(STEPS, 5, 9)
    saved = folder / "checkpoint"
    for step in range(isoshard.load(saved, model, optimizer) if saved.exists() else 0, STEPS):
        if waits_for_fault and step == FAULT_STEP:
            (folder / f"pid{rank}").write_text(str(os.getpid()))
            while not (folder / "go").exists():
                time.sleep(0.01)
        try:
            with isoshard.microbatches(model, batches[step]) as share:
                for row in share:
                    model(row).square().sum().backward()
        except PeerError as error:
            (folder / f"error{rank}").write_text(str(error))
            raise
        optimizer.step()
        optimizer.zero_grad()
        isoshard.save(saved, model, optimizer, extra=step + 1)
    weights = isoshard.full_state_dict(model)
    (folder / "weights").write_text(str([tensor.tolist() for tensor in weights.values()]))


def finish(folder, ranks):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--nproc-per-node={ranks}", __file__, folder, "finish"]
    subprocess.run(command, check=True, capture_output=True)
    return (folder / "weights").read_text()


def read(path, seconds=120):
    deadline = time.monotonic() + seconds
    while not (path.exists() and path.read_text()):
        if time.monotonic() > deadline:
            raise TimeoutError(path)
        time.sleep(0.05)
    return path.read_text()


def inflict(fault, folder):
    with two_hosts("2gbit") as hosts:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        launchers = [torchrun(hosts, i, [__file__, folder, "wait"], **quiet) for i in range(2)]
        try:
            _, victim = (int(read(folder / f"pid{rank}")) for rank in range(2))
            if fault == "cut":
                ip("-n", hosts[1], "link", "set", LINK, "down")
            else:
                os.kill(victim, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            start = time.monotonic()
            (folder / "go").touch()
            for rank in range(2 if fault == "cut" else 1):
                message = read(folder / f"error{rank}")
                print(f"{fault}: rank {rank} after {time.monotonic() - start:.1f} s: {message}")
            if fault == "stop":  # torchrun would wait 30 s for it
                os.kill(victim, signal.SIGKILL)
        finally:
            for launcher in launchers:
                launcher.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    launcher.wait(10)
                launcher.kill()
        left = [subprocess.check_output(["ip", "netns", "pids", host]).split() for host in hosts]
        print(f"{fault}: {sum(map(len, left))} processes left")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in ("none", "kill", "stop", "cut")}
        for folder in folders.values():
            folder.mkdir()
        expected = finish(folders.pop("none"), ranks=1)
        for fault, folder in folders.items():
            inflict(fault, folder)
            print(f"{fault}: same bits after resuming on 3 ranks: {finish(folder, 3) == expected}")


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2] == "wait") if len(sys.argv) > 1 else main()
