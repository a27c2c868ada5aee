"""Kill and stop ranks and hosts at random, and compare the result with an unbroken run's.

    python benchmarks/survival.py ranks 150   # three ranks of `isoshard.spawn`
    unshare -rn python benchmarks/survival.py hosts 50   # torchrun in three network namespaces

The seed fixes the kinds, moments and victims of the faults. Where each lands depends on timing.
"""

import argparse
import contextlib
import ipaddress
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist

import isoshard
from isoshard.transport import Group

MOMENTS = "step", "snapshot", "save", "recovery"
PATIENCE_SECONDS = 300
# From the range that RFC 2544 reserves for benchmarks. It exists only inside the namespaces.
NETWORK = ipaddress.ip_network("198.18.0.0/24")


def train(folder, steps=10**9):
    """It ends early if the file `finish` appears."""
    isoshard.init(device="cpu")
    torch.manual_seed(0)
    layers = torch.nn.Linear(9, 301), torch.nn.Dropout(0.1), torch.nn.Linear(301, 301)
    model = isoshard.shard(torch.nn.Sequential(*layers), exact=True)
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"save_every": 5, "keep": 2, "snapshot_seconds": 0, "say": lambda _: None}
    with isoshard.Run(folder / "out", model, optimizer, resume=False, **options) as run:
        for step in run.steps(steps + 1):
            if Group.world().any(step == steps or (folder / "finish").exists()):
                break
            batch = list(torch.randn(5, 2, 9, generator=torch.Generator().manual_seed(step)))
            isoshard.forward_backward(model, batch, lambda m, x: m(x).square().sum(), seed=step)
            optimizer.step()
            optimizer.zero_grad()
            run.log(batch)
            if dist.get_rank() == 0:
                with (folder / "steps").open("a") as file:
                    file.write(f"{os.getpid()} {dist.get_world_size()} {step + 1}\n")
        isoshard.export(folder / "out" / "model", model)


def send(processes, signum):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signum)


def living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Job:
    """A run in `folder`, and what can be seen of it from outside."""

    def __init__(self, folder, memory):
        self.folder, self.memory = folder, memory
        self.seen = set()  # every process that the job had
        self._broken = set()  # the ranks that were there at a fault
        (folder / "steps").touch()

    def latest(self):
        """The first rank's process, the number of ranks and the step."""
        *lines, _ = (self.folder / "steps").read_text()[-80:].split("\n")
        return tuple(map(int, lines[-1].split())) if lines else (0, 0, 0)

    def until(self, condition, seconds=PATIENCE_SECONDS):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            if self.has_ended():
                raise RuntimeError(f"The job ended early. See {self.folder}.")
            if time.monotonic() > deadline:
                raise TimeoutError(f"The job is stuck. See {self.folder}.")
            time.sleep(0.001)
        return result

    def is_training(self):
        pid, _, _ = self.latest()
        return pid and pid not in {rank.pid for rank in self._broken}

    def new_ranks(self):
        time.sleep(0.01)
        self.seen.update(ranks := living(self.ranks()))
        return [rank for rank in ranks if rank not in self._broken]

    def is_in(self, moment):
        if moment == "save":
            return (self.folder / "out" / ".isoshard" / "saving").exists()
        if moment == "snapshot":  # A slot has no record while it is written.
            names = [name for _, _, files in os.walk(self.memory) for name in files]
            return 2 * sum(name.endswith(".slot") for name in names) > len(names)
        return bool(self.is_training()) == (moment == "step")

    def strike(self, kind, moment, chance):
        """Wait for the moment, and inflict a fault. Returns the moment that it came in."""
        delay, choice = chance.random(), chance.random()
        if moment == "recovery":
            self.until(self.new_ranks)
            time.sleep(delay * self.STARTUP_SECONDS)
        else:
            self.until(self.is_training)
            time.sleep(delay / 5)
        ranks = self.until(self.new_ranks)
        with contextlib.suppress(TimeoutError):
            self.until(lambda: self.is_in(moment), 0 if moment == "recovery" else 2)
        if not self.is_in(moment):
            moment = "step" if self.is_training() else "recovery"
        victim = ranks[int(choice * len(ranks))]
        if kind.endswith("host"):
            self.strike_host(kind, victim)
        else:
            send([victim], signal.SIGKILL if kind == "kill a rank" else signal.SIGSTOP)
        self._broken.update(ranks)
        return moment

    def suffer(self, faults):
        """Inflict each (kind, moment, generator), and then let the job finish."""
        counts = Counter()
        for number, (kind, moment, chance) in enumerate(faults, 1):
            counts[kind, moment := self.strike(kind, moment, chance)] += 1
            print(f"{number}: {kind} in a {moment}, after step {self.latest()[2]}", flush=True)
        self.until(self.is_training)
        (self.folder / "finish").touch()
        return counts


class Spawned(Job):
    KINDS, STARTUP_SECONDS = ("kill a rank", "stop a rank"), 0.5

    def run(self, faults):
        self._others, self._ended = set(psutil.Process().children(recursive=True)), False
        variables = {"ISOSHARD_SNAPSHOTS": str(self.memory), "TMPDIR": str(self.memory)}
        options = {"device": "cpu", "max_restarts": len(faults), "max_silence": 0.3}
        with ThreadPoolExecutor(1) as pool, mock.patch.dict(os.environ, variables):
            counts = pool.submit(self.suffer, faults)
            # Or the job would go on for ever.
            counts.add_done_callback(lambda _: counts.exception() and self._abandon())
            try:
                isoshard.spawn(train, 3, self.folder, **options)
            finally:
                self._ended = True
        return counts.result()

    def ranks(self):
        """The children of the fork server."""
        me = psutil.Process()
        return sorted({*me.children(recursive=True)} - {*me.children()} - self._others, key=hash)

    def has_ended(self):
        return self._ended

    def _abandon(self):
        while not self._ended:
            send(self.ranks(), signal.SIGKILL)
            time.sleep(0.1)


class Elastic(Job):
    """A torchrun for each host, with the rendezvous store in this process.

    A host that is killed loses its memory. A host that is lost returns once the rest are training.
    """

    KINDS, STARTUP_SECONDS = (*Spawned.KINDS, "kill a host", "stop a host", "end a host"), 8

    def __init__(self, folder, memory, workers=(2, 1, 1), *, namespaces=True, silence=8):
        super().__init__(folder, memory)
        self._workers, self._namespaces, self._silence = workers, namespaces, silence
        self._launchers, self._holders, self._absent = {}, [], None

    def run(self, faults):
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: send([*self.ranks(), *self._launchers.values()], signal.SIGKILL))
            if self._namespaces:
                self._connect(stack)
            self._store = dist.TCPStore(self._address(-1), 0, None, True, wait_for_workers=False)
            for host in range(len(self._workers)):
                self._start(host)
            self.until(self._is_whole)
            counts = self.suffer(faults)
            statuses = [each.wait(PATIENCE_SECONDS) for each in self._launchers.values()]
            if any(statuses):
                raise RuntimeError(f"The launchers exited with {statuses}. See {self.folder}.")
        for host in self._launchers:  # torchrun never removes its own logs.
            for logs in (self.memory / str(host)).glob("torchelastic_*"):
                shutil.rmtree(logs)
        return counts

    def strike(self, *fault):
        moment = super().strike(*fault)
        if self._absent is not None:
            host, stopped = self._absent
            self.until(self.is_training)
            ranks, self._absent = self.new_ranks(), None
            send(stopped, signal.SIGCONT) if stopped else self._start(host)
            self._broken.update(ranks)
            self.until(self._is_whole)
        return moment

    def strike_host(self, kind, victim):
        host = next(host for host in self._launchers if victim in self._processes(host))
        processes = self._processes(host)
        self._absent = host, processes if kind == "stop a host" else None
        if kind == "stop a host":
            send(processes, signal.SIGSTOP)
            return
        if kind == "end a host":  # as a scheduler does
            send(processes[:1], signal.SIGTERM)
            self._launchers[host].wait(PATIENCE_SECONDS)
        elif self._namespaces:  # With no power, it can't even close its connections.
            ip("link", "set", f"host{host}", "down")
        send(processes, signal.SIGKILL)
        self._launchers[host].wait()
        self.until(lambda: not living(processes))
        shutil.rmtree(self.memory / str(host))

    def ranks(self):
        return [each for host in self._launchers for each in self._processes(host)[1:]]

    def has_ended(self):
        return all(each.poll() is not None for each in self._launchers.values())

    def _is_whole(self):
        return self.is_training() and self.latest()[1] == sum(self._workers)

    def _processes(self, host):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._launchers[host], *self._launchers[host].children(recursive=True)]
        return []

    def _address(self, host):
        return str(NETWORK[host + 2]) if self._namespaces else "127.0.0.1"

    def _connect(self, stack):
        if psutil.net_if_addrs().keys() - {"lo"}:
            sys.exit("Run this in a network namespace of its own: unshare -rn python ...")
        ip("link", "add", "switch", "type", "bridge")
        ip("address", "add", f"{self._address(-1)}/24", "dev", "switch")
        for link in "lo", "switch":
            ip("link", "set", link, "up")
        for host in range(len(self._workers)):
            command = ["unshare", "--net", "sh", "-c", "echo; read _"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen(command, **pipes))
            holder.stdout.readline()
            self._holders.append(inside := ["nsenter", "--net", f"--target={holder.pid}"])
            peer = "peer", "name", "link0", "netns", str(holder.pid)
            ip("link", "add", f"host{host}", "master", "switch", "type", "veth", *peer)
            ip("address", "add", f"{self._address(host)}/24", "dev", "link0", inside=inside)
            for link in "lo", "link0":
                ip("link", "set", link, "up", inside=inside)

    def _start(self, host):
        command = [sys.executable, "-m", "torch.distributed.run"]
        if self._namespaces:
            ip("link", "set", f"host{host}", "up")
            command = self._holders[host] + command
        quick = f"keep_alive_interval=1,keep_alive_max_attempt={self._silence},last_call_timeout=1"
        flags = {
            "nnodes": f"1:{len(self._workers)}",
            "nproc-per-node": self._workers[host],
            "max-restarts": 10**6,
            "local-addr": self._address(host),
            "rdzv-backend": "c10d",
            "rdzv-endpoint": f"{self._address(-1)}:{self._store.port}",
            "rdzv-conf": f"is_host=0,{quick}",
        }
        command += [f"--{name}={value}" for name, value in flags.items()]
        (memory := self.memory / str(host)).mkdir()
        variables = {
            "ISOSHARD_SNAPSHOTS": str(memory),
            "TMPDIR": str(memory),
            "OMP_NUM_THREADS": "1",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(self._silence),
        }
        with (self.folder / f"host{host}.log").open("a") as log:
            self._launchers[host] = psutil.Popen(
                [*command, __file__, "worker", self.folder, str(self._silence)],
                env=os.environ | variables,
                stdout=log,
                stderr=log,
            )


def ip(*arguments, inside=()):
    subprocess.run([*inside, "ip", *arguments], check=True)


def random_faults(kinds, count, seed):
    chance = random.Random(seed)
    pairs = list(itertools.product(kinds, MOMENTS))
    deck = [pair for _ in range(count) for pair in chance.sample(pairs, len(pairs))]
    return [(kind, moment, chance) for kind, moment in deck[:count]]


def soak(job, faults):
    """Returns the number of faults by kind and moment, and what is wrong with the result."""
    counts = job.run(faults)
    (whole := job.folder / "whole").mkdir()
    isoshard.spawn(train, 1, whole, job.latest()[2], device="cpu")
    ours, theirs = (results(folder / "out") for folder in (job.folder, whole))
    wrong = [f"{name} differs" for name in ours | theirs if ours.get(name) != theirs.get(name)]
    left = [*living(job.seen), *(path for path in job.memory.rglob("*") if not path.is_dir())]
    return counts, wrong + [f"{each} is left" for each in left]


def results(out):
    """The log and the model, and the other names. A checkpoint's files depend on the layout."""
    found = {str(path.relative_to(out)): None for path in [*out.glob("*"), *out.glob(".*/**/*")]}
    for path in out / "log.jsonl", *(out / "model").iterdir():
        found[str(path.relative_to(out))] = path.read_bytes()
    for folder in out.glob("checkpoint*"):
        found[folder.name] = len({path.name[:25] for path in folder.iterdir()})  # saves in it
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("victims", choices=["ranks", "hosts"])
    parser.add_argument("faults", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kind = Spawned if options.victims == "ranks" else Elastic
    folder = Path(tempfile.mkdtemp(prefix="survival-"))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        job = kind(folder, Path(memory))
        counts, wrong = soak(job, random_faults(kind.KINDS, options.faults, options.seed))
    for each in kind.KINDS:
        print(f"{each}:", ", ".join(f"{counts[each, moment]} in a {moment}" for moment in MOMENTS))
    if wrong:
        sys.exit("\n".join([*wrong, f"See {folder}."]))
    print(f"The unbroken run's bytes after {job.latest()[2]} steps, and nothing left behind.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        isoshard.elastic(train, Path(sys.argv[2]), max_silence=int(sys.argv[3]))
    else:
        main()
