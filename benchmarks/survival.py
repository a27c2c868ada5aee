"""Kill and stop ranks and hosts at random, and compare the result with an unbroken run's.

    python benchmarks/survival.py ranks 100   # three ranks of `isoshard.spawn`
    unshare -rn python benchmarks/survival.py hosts 100   # torchrun in three network namespaces

The seed fixes the kinds, moments and victims of the faults. Where each lands depends on timing.
To save imports, each torchrun is a fork of one server, and forks its workers without an exec.
No host is lost while torchrun assigns ranks, which torchrun does not survive.
"""

import argparse
import contextlib
import ctypes
import ipaddress
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import torch
import torch.distributed as dist
import torch.distributed.run as torchrun
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from isoshard import Run, elastic, export, forward_backward, init, materialize, shard, spawn
from isoshard.launch.launcher import Launcher, set_environment
from isoshard.train import models
from isoshard.transport import Group

MOMENTS = "step", "snapshot", "save", "recovery"
PATIENCE_SECONDS = 180
# From the range that RFC 2544 reserves for benchmarks. It exists only inside the namespaces.
NETWORK = ipaddress.ip_network("198.18.0.0/24")
Progress = namedtuple("Progress", "pid ranks step")  # The process is the first rank's.


def build(name):
    if name != "mlp":
        with torch.device("meta"):
            model = models.build(name)
        materialize(shard(model, exact=True), seed=0)
        return model
    torch.manual_seed(0)
    layers = torch.nn.Embedding(256, 31), torch.nn.Dropout(0.1), torch.nn.Linear(31, 301)
    return shard(torch.nn.Sequential(*layers), exact=True)


def train(folder, name, steps=None):
    """Without `steps`, it goes on slowly until the file `finish` appears."""
    init(device="cpu")
    optimizer = torch.optim.AdamW((model := build(name)).parameters())
    options = {"save_every": 4, "keep": 2, "snapshot_seconds": 0, "say": lambda _: None}
    with Run(folder / "out", model, optimizer, resume=False, **options) as run:
        for step in run.steps(10**9):
            if Group.world().any(step == steps or (folder / "finish").exists()):
                break
            generator = torch.Generator().manual_seed(step)
            batch = list(torch.randint(256, (5, 1, 8), generator=generator))
            forward_backward(model, batch, lambda m, x: m(x)[0].square().mean(), seed=step)
            optimizer.step()
            optimizer.zero_grad()
            run.log(batch)
            if dist.get_rank() == 0:
                append(folder / "steps", os.getpid(), dist.get_world_size(), step + 1)
            time.sleep(0 if steps else 0.15)
        export(folder / "out" / "model", model)


def be_rank(folder, name, host=0, silence=60):
    append(folder / "ranks", os.getpid(), host)
    elastic(train, folder, name, max_silence=silence)


def be_torchrun(flags, variables, namespace, log, worker, _):
    def start(_, args, env):
        process = multiprocessing.get_context("fork").Process(target=be_worker, args=[env])
        process.start()
        return SimpleNamespace(pid=process.pid, poll=lambda: process.exitcode, wait=process.join)

    def be_worker(env):
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        set_environment(env)
        worker()

    if namespace and ctypes.CDLL(None).setns(os.open(namespace, os.O_RDONLY), 0):
        raise OSError(f"Can't enter {namespace}.")
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    os.environ.update(variables)
    SubprocessHandler._popen = start
    torchrun.main([*(f"--{name}={value}" for name, value in flags.items()), "worker"])


def append(path, *numbers):
    with path.open("a") as file:
        file.write(" ".join(map(str, numbers)) + "\n")


def rows(path):
    return [tuple(map(int, line.split())) for line in path.read_text().split("\n")[:-1]]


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

    def __init__(self, folder, memory, model="mlp"):
        self.folder, self.memory, self.model = folder, memory, model
        self._hosts = {}  # by rank, for all that the job has had
        self._started = self._broken = 0  # how many that is, and was at the last fault
        self._startup_seconds = 0
        for name in "steps", "ranks":
            (folder / name).touch()

    def latest(self):
        return Progress(*(rows(self.folder / "steps") or [(0, 0, 0)])[-1])

    def ranks(self, first=None):
        """Those that are alive, and by default have started since the last fault."""
        for pid, host in rows(self.folder / "ranks")[self._started :]:
            self._started += 1
            with contextlib.suppress(psutil.NoSuchProcess):
                self._hosts[psutil.Process(pid)] = self._started, host
        first = self._broken if first is None else first
        return living(rank for rank, (number, _) in self._hosts.items() if number > first)

    def until(self, condition, seconds=PATIENCE_SECONDS, tick=0.05):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            if self.has_ended():
                raise RuntimeError(f"The job ended early. See {self.folder}.")
            if time.monotonic() > deadline:
                raise TimeoutError(f"The job is stuck. See {self.folder}.")
            time.sleep(tick)
        return result

    def is_training(self):
        return self.latest().pid in {rank.pid for rank in self.ranks()}

    def await_training(self):
        self.until(self.ranks)
        start = time.monotonic()
        self.until(self.is_training)
        self._startup_seconds = max(time.monotonic() - start, self._startup_seconds / 2)

    def is_in(self, moment):
        if moment == "save":
            return (self.folder / "out" / ".isoshard" / "saving").exists()
        if moment == "snapshot":  # A slot has no record while it is written.
            names = [name for _, _, files in os.walk(self.memory) for name in files]
            slots, records = (sum(n.endswith(end) for n in names) for end in (".slot", ".record"))
            return slots > records
        return True

    def freeze_in(self, moment):
        """Stop all ranks and return them, if they are in that moment."""
        if self.is_in(moment):
            send(ranks := self.ranks(), signal.SIGSTOP)
            if self.is_in(moment):
                return ranks
            send(ranks, signal.SIGCONT)
        return []

    def strike(self, kind, moment, chance):
        """Wait for the moment, and inflict a fault. Returns the moment that it came in."""
        delay, choice = chance.random(), chance.random()
        if moment == "recovery":
            self.until(self.ranks)
            time.sleep(delay * self._startup_seconds)
        else:
            self.await_training()
            time.sleep(delay / 3)
        ranks = self.until(partial(self.freeze_in, moment), tick=0.002)
        if not self.is_training() or moment == "recovery":
            moment = "step" if self.is_training() else "recovery"
        victim = ranks[int(choice * len(ranks))]
        self._broken = self._started
        send(set(ranks) - set(self.inflict(kind, victim)), signal.SIGCONT)
        return moment

    def inflict(self, kind, victim):
        """Returns the processes that are to stay stopped."""
        if kind == "kill a rank":
            send([victim], signal.SIGKILL)
        return [victim]

    def suffer(self, faults):
        """Inflict each (kind, moment, generator), and then let the job finish."""
        counts = Counter()
        self.await_training()
        for number, (kind, moment, chance) in enumerate(faults, 1):
            counts[kind, moment := self.strike(kind, moment, chance)] += 1
            print(f"{number}: {kind} in a {moment}, after step {self.latest().step}", flush=True)
        self.await_training()
        (self.folder / "finish").touch()
        return counts


class Spawned(Job):
    KINDS = "kill a rank", "stop a rank"

    def run(self, faults):
        self._ended = False
        options = {"max_restarts": 2 * len(faults), "max_silence": 0.5, "process_group": False}
        variables = {"ISOSHARD_SNAPSHOTS": str(self.memory), "TMPDIR": str(self.memory)}
        with ThreadPoolExecutor(1) as pool, mock.patch.dict(os.environ, variables):
            counts = pool.submit(self.suffer, faults)
            # Or the job would go on for ever.
            counts.add_done_callback(lambda _: counts.exception() and self._abandon())
            try:
                spawn(be_rank, 3, self.folder, self.model, device="cpu", **options)
            finally:
                self._ended = True
        return counts.result()

    def has_ended(self):
        return self._ended

    def _abandon(self):
        while not self._ended:
            send(self.ranks(0), signal.SIGKILL)
            time.sleep(0.1)


class Elastic(Job):
    """A torchrun for each host, with the rendezvous store in this process.

    A host that is killed loses its memory. A host that is lost returns once the rest are training,
    and they may lose ranks before that.
    """

    KINDS = (*Spawned.KINDS, "kill a host", "stop a host", "end a host")

    def __init__(self, *job, workers=(2, 1, 1), namespaces=True, silence=6):
        super().__init__(*job)
        self._workers, self._has_namespaces, self._silence = workers, namespaces, silence
        self._agents, self._namespaces, self._absent = {}, {}, None

    def run(self, faults):
        with contextlib.ExitStack() as stack:
            self._launcher = stack.enter_context(Launcher.current())
            if self._has_namespaces:
                self._connect(stack)
            self._store = dist.TCPStore(self._address(-1), 0, None, True, wait_for_workers=False)
            stack.callback(lambda: [agent.close() for agent in self._agents.values()])
            for host in range(len(self._workers)):
                self._start(host)
            try:
                counts = self.suffer(faults)
            except BaseException:
                for agent in self._agents.values():
                    agent.kill()
                send(self.ranks(0), signal.SIGKILL)
                raise
            for agent in self._agents.values():
                if not agent.wait(PATIENCE_SECONDS) or agent.exitcode:
                    raise RuntimeError(f"A torchrun ended as {agent.exitcode}. See {self.folder}.")
        for logs in list(self.memory.glob("*/torchelastic_*")):  # torchrun never removes its logs.
            shutil.rmtree(logs)
        return counts

    def strike(self, kind, moment, chance):
        if kind.endswith("host"):
            self._bring_back()
        return super().strike(kind, moment, chance)

    def await_training(self):
        self._bring_back()
        super().await_training()
        self.until(lambda: self.is_training() and self.latest().ranks == sum(self._workers))

    def inflict(self, kind, victim):
        if kind in Spawned.KINDS:
            return super().inflict(kind, victim)
        _, host = self._hosts[victim]
        agent = self._agents[host]
        self._absent = host, kind, (process := psutil.Process(agent.pid))
        if kind == "end a host":  # as a scheduler does
            agent.signal(signal.SIGTERM)
            return []
        agent.signal(signal.SIGSTOP)
        send(workers := process.children(), signal.SIGSTOP)
        if kind == "kill a host":
            if self._has_namespaces:  # With no power, it can't even close its connections.
                ip("link", "set", f"host{host}", "down")
            send([process, *workers], signal.SIGKILL)
        return workers

    def has_ended(self):
        return all(agent.wait(0) for agent in self._agents.values())

    def _bring_back(self):
        if self._absent is None:
            return
        (host, kind, process), self._absent = self._absent, None
        self.until(self.is_training)
        self._broken = self._started
        if kind == "stop a host":
            send([*process.children(), process], signal.SIGCONT)
            return
        self.until(lambda: self._agents[host].wait(0))
        self._agents[host].close()
        shutil.rmtree(self.memory / str(host))
        self._start(host)

    def _address(self, host):
        return str(NETWORK[host + 2]) if self._has_namespaces else "127.0.0.1"

    def _connect(self, stack):
        if psutil.net_if_addrs().keys() - {"lo"}:
            sys.exit("Run this in a network namespace of its own: unshare -rn python ...")
        ip("link", "add", "name", "switch", "type", "bridge")
        ip("address", "add", f"{self._address(-1)}/24", "dev", "switch")
        for link in "lo", "switch":
            ip("link", "set", link, "up")
        for host in range(len(self._workers)):
            command = ["unshare", "--net", "sh", "-c", "echo; read _"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen(command, **pipes))
            holder.stdout.readline()
            self._namespaces[host] = f"/proc/{holder.pid}/ns/net"
            inside = ["nsenter", f"--net={self._namespaces[host]}"]
            peer = "peer", "name", "link0", "netns", str(holder.pid)
            ip("link", "add", f"host{host}", "master", "switch", "type", "veth", *peer)
            ip("address", "add", f"{self._address(host)}/24", "dev", "link0", inside=inside)
            for link in "lo", "link0":
                ip("link", "set", link, "up", inside=inside)

    def _start(self, host):
        if self._has_namespaces:
            ip("link", "set", f"host{host}", "up")
        quick = f"keep_alive_interval=1,keep_alive_max_attempt={self._silence},last_call_timeout=2"
        flags = {
            "nnodes": f"{len(self._workers) - 1}:{len(self._workers)}",
            "nproc-per-node": self._workers[host],
            "max-restarts": 10**6,
            "local-addr": self._address(host),
            "rdzv-backend": "c10d",
            "rdzv-endpoint": f"{self._address(-1)}:{self._store.port}",
            "rdzv-conf": f"is_host=0,{quick}",
        }
        (memory := self.memory / str(host)).mkdir()
        variables = {"ISOSHARD_SNAPSHOTS": str(memory), "TMPDIR": str(memory)}
        variables |= {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        worker = partial(be_rank, self.folder, self.model, host, self._silence)
        places = self._namespaces.get(host), self.folder / f"host{host}.log"
        main = partial(be_torchrun, flags, variables, *places, worker)
        self._agents[host] = self._launcher.start(host, main)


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
    spawn(train, 1, whole, job.model, job.latest().step, device="cpu")
    ours, theirs = (results(folder / "out") for folder in (job.folder, whole))
    wrong = [f"{name} differs" for name in ours | theirs if ours.get(name) != theirs.get(name)]
    left = [*job.ranks(0), *(path for path in job.memory.rglob("*") if not path.is_dir())]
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
    parser.add_argument("--model", default="mlp", help="or a built-in one, such as wide")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kind = Spawned if options.victims == "ranks" else Elastic
    folder = Path(tempfile.mkdtemp(prefix="survival-"))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory, Launcher(["survival"]):
        job = kind(folder, Path(memory), options.model)
        counts, wrong = soak(job, random_faults(kind.KINDS, options.faults, options.seed))
    for each in kind.KINDS:
        print(f"{each}:", ", ".join(f"{counts[each, moment]} in a {moment}" for moment in MOMENTS))
    if wrong:
        sys.exit("\n".join([*wrong, f"See {folder}."]))
    print(f"The unbroken run's bytes after {job.latest().step} steps, and nothing left behind.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    import survival  # Other processes find its functions under this name.

    survival.main()
